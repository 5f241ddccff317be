"""Complex numbers, as a real and an imaginary part. In memory the two lie along a last axis."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_aggregate

from weft._torch.ops.table import TRANSLATIONS, Op, Unsupported, translates, translation_of
from weft._torch.program import Operand, Value
from weft._torch.sizes import Shape


@dataclasses.dataclass(eq=False)
class Complex:
    real: Value
    imag: Value

    @staticmethod
    def of(pairs: Value) -> Complex:
        return Complex(*(pairs.slice(pairs.rank - 1, part, 1).reshape(pairs.shape[:-1]) for part in range(2)))

    def pairs(self) -> Value:
        shape = self.real.shape
        parts = [part.unsqueeze(len(shape)) for part in (self.real, self.imag)]
        return self.real.program.emit("concatenate", (*shape, 2), self.real.dtype, parts, len(shape))

    def to(self, dtype: torch.dtype) -> Complex:
        return Complex(self.real.to(dtype.to_real()), self.imag.to(dtype.to_real()))

    def fit(self, shape: Shape) -> Complex:
        return Complex(self.real.fit(shape), self.imag.fit(shape))


def _lift(op: Op, x: Operand) -> Complex:
    dtype = op.dtype.to_real()
    if isinstance(x, Complex):
        return x.to(dtype)
    parts = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    real, imag = (op.program.convert(part, dtype) for part in parts)
    return Complex(real, imag.broadcast(real.shape))


def _partwise(function: Callable[..., Any], promotes: bool, op: Op, *arguments: Any, **keywords: Any) -> Any:
    """Applies a linear op to each part. Unless it `promotes`, its real operands are indices or masks."""

    def part(name: str, item: Any) -> Any:
        return getattr(_lift(op, item), name) if isinstance(item, Complex | (Value if promotes else Complex)) else item

    if not op.dtype.is_complex:
        raise Unsupported("a cast of complex numbers to real ones")
    on_reals = dataclasses.replace(op, dtype=op.dtype.to_real())
    real, imag = (
        function(on_reals, *map_aggregate(arguments, functools.partial(part, name)), **keywords)
        for name in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


def _multiply(op: Op, x: Operand, y: Operand) -> Complex:
    a, b = _lift(op, x), _lift(op, y)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _add(op: Op, x: Operand, y: Operand, alpha: Operand = 1, *, name: str = "add") -> Complex:
    a, b = _lift(op, x), _lift(op, y) if alpha == 1 else _multiply(op, y, alpha)
    return Complex(a.real.apply(name, b.real), a.imag.apply(name, b.imag))


def _where(op: Op, condition: Value, x: Operand, y: Operand) -> Complex:
    a, b = _lift(op, x), _lift(op, y)
    return Complex(a.real.where(condition, b.real), a.imag.where(condition, b.imag))


def _exp(op: Op, z: Complex) -> Complex:
    """The factor comes in two halves, since it may overflow where the result does not."""
    half, is_real = (z.real * 0.5).apply("exp"), z.imag.eq(0)
    real, imag = (z.imag.apply(name) * half * half for name in ("cos", "sin"))
    vanishes = z.real.eq(-math.inf)
    return Complex(real.where(~vanishes, 0), z.imag.where(is_real, imag.where(~vanishes, 0)))


def _bitcast(op: Op, x: Value | Complex, dtype: torch.dtype) -> Value | Complex:
    if not op.shape:
        raise Unsupported("a view of a complex scalar as another type")
    if isinstance(x, Complex):
        x = x.pairs().reshape((*x.real.shape[:-1], 2 * x.real.shape[-1]))
    shape = (*op.shape[:-1], op.shape[-1] * (2 if dtype.is_complex else 1))
    viewed = x.derive("view", dtype.to_real(), shape=shape, dtype=dtype.to_real())
    return Complex.of(viewed.reshape((*op.shape, 2))) if dtype.is_complex else viewed


translates("view_as_complex", view=True)(lambda op, x: Complex.of(x))
translates("view_as_real", view=True)(lambda op, z: z.pairs())
translates("_conj", view=True)(lambda op, z: Complex(z.real, -z.imag))
translates("conj_physical.default _conj_physical.default", cheap=True)(lambda op, z: Complex(z.real, -z.imag))
translates("complex.default", cheap=True)(lambda op, real, imag: Complex(real, imag))
translates("polar.default")(lambda op, size, angle: Complex(size * angle.apply("cos"), size * angle.apply("sin")))

_OWN = "view_as_complex view_as_real _conj conj_physical _conj_physical complex polar".split()
_PROMOTING = "cat stack clone _to_copy lift_fresh_copy copy slice_scatter select_scatter sum mean zeros".split()
_MOVING = """
    neg flip roll repeat index index_select embedding gather slice_backward select_backward zeros_like new_zeros
""".split()
_FORMULAS: dict[str, Callable[..., Any]] = {
    "mul": _multiply,
    "add": _add,
    "sub": functools.partial(_add, name="subtract"),
    "where": _where,
    "exp": _exp,
    "abs": lambda op, z: z.real.apply("hypot", z.imag),
    "angle": lambda op, z: z.imag.apply("arctan2", z.real),
}


def function_for(target: Any) -> Callable[..., Any]:
    """The translation of an op that has one for real numbers, where it takes or gives complex ones."""
    translation, name = translation_of(target), getattr(target, "overloadpacket", target).__name__
    assert translation
    if translation is TRANSLATIONS["view.dtype"]:
        return _bitcast
    if name in _OWN or name in _FORMULAS:
        return _FORMULAS.get(name, translation.function)
    if name in _PROMOTING or name in _MOVING or translation.view:
        return functools.partial(_partwise, translation.function, name in _PROMOTING)
    raise Unsupported("an op that Weft has only for real numbers")
