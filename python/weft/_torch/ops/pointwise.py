"""Elementwise ops, with PyTorch's type promotion made explicit."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch

from weft._torch.ops.table import Op, Unsupported, translates
from weft._torch.program import Operand, Value, compute_type, scalar_type

Formula = Callable[..., Value]


def common_type(*operands: Operand) -> torch.dtype:
    """Of the highest kind, the widest type of the tensors with axes, else of the others, else the default."""

    def rank(operand: Operand) -> tuple[int, int, torch.dtype]:
        if isinstance(operand, Value):
            dtype, priority = operand.dtype, 2 if operand.rank else 1
        elif scalar_type(operand) == torch.float64:
            dtype, priority = torch.get_default_dtype(), 0
        else:
            dtype, priority = torch.int64 if type(operand) is int or isinstance(operand, sympy.Expr) else torch.bool, 0
        return 2 if dtype.is_floating_point else int(dtype != torch.bool), priority, dtype

    ranks = [rank(operand) for operand in operands]
    best = max(r[:2] for r in ranks)
    return functools.reduce(torch.promote_types, [r[2] for r in ranks if r[:2] == best])


def widened(op: Op, operand: Operand) -> Value:
    """An operand of arithmetic. Only scalars skip the rounding to the result's type."""
    if not op.dtype.is_floating_point or (isinstance(operand, Value) and operand.rank):
        operand = op.program.convert(operand, op.dtype)
    return op.program.convert(operand, compute_type(op.dtype))


def rounded(op: Op, operand: Operand) -> Value:
    """An operand of an op for which eager rounds scalars too. Those ops magnify the difference."""
    return op.program.convert(operand, op.dtype).widen()


def _declare(names: str, formula: Formula, promote: Callable[[Op, Operand, list[Operand]], Value], cheap: bool) -> None:
    def translate(op: Op, *arguments: Any, **keywords: Any) -> Value:
        operands = [a for a in arguments if a is not None and not isinstance(a, str)]
        if keywords.get("alpha", 1) != 1:  # an operand too, and so a truth value beside bools
            keywords["alpha"] = promote(op, keywords["alpha"], operands)
        return formula(
            *(a if a is None or isinstance(a, str) else promote(op, a, operands) for a in arguments), **keywords
        )

    signature = inspect.signature(formula)
    first = inspect.Parameter("op", inspect.Parameter.POSITIONAL_ONLY)
    translate.__dict__["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    translates(names, cheap=cheap)(translate)


def arithmetic(names: str, formula: Formula, *, cheap: bool = False) -> None:
    """Computes in the result's type, or in f32 if that is a narrower float."""
    _declare(names, formula, lambda op, operand, _: widened(op, operand), cheap)


def selection(names: str, formula: Formula) -> None:
    """Needs no rounding, and so no wider type."""
    _declare(names, formula, lambda op, operand, _: op.program.convert(operand, op.dtype), True)


def predicate(names: str, formula: Formula) -> None:
    _declare(names, formula, lambda op, operand, operands: op.program.convert(operand, common_type(*operands)), True)


def unary(name: str) -> Formula:
    return lambda x: x.apply(name)


def binary(name: str) -> Formula:
    return lambda x, y: x.apply(name, y)


def _scaled(x: Value, factor: Operand) -> Value:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _plus(x: Value, y: Value, factor: Operand) -> Value:
    return x + y if isinstance(factor, int | float) and factor == 1 else y.fma(factor, x)


def _minus(x: Value, y: Value, factor: Operand) -> Value:
    return x - y if isinstance(factor, int | float) and factor == 1 else (-y).fma(factor, x)


def _rounding(name: str) -> Formula:
    return lambda x: x.apply(name) if x.dtype.is_floating_point else x


def _test(name: str, otherwise: bool = False) -> Formula:
    def formula(x: Value) -> Value:
        if x.dtype.is_floating_point:
            return x.program.map(name, x, dtype=torch.bool)
        return x.program.full((), otherwise, torch.bool)

    return formula


@translates("div true_divide", cheap=True)
def divide(op: Op, dividend: Operand, divisor: Operand, *, rounding_mode: str | None = None) -> Value:
    x, y = widened(op, dividend), widened(op, divisor)
    if rounding_mode == "trunc" and x.dtype.is_floating_point and not op.scalars[1]:
        return (x / y).to(op.dtype).apply("trunc")  # eager rounds a narrow quotient first, perhaps up to a whole one
    # On a GPU eager multiplies by the reciprocal of a scalar. For a power of two that changes nothing.
    is_power = bool(y.constant) and math.frexp(y.constant)[0] == 0.5 and 1e-30 < y.constant < 1e30
    if not x.dtype.is_floating_point or rounding_mode == "floor" or not (is_power or (op.on_gpu and op.scalars[1])):
        return x.apply({None: "divide", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], y)
    quotient = x * (1 / divisor if y.constant else 1 / op.program.convert(divisor, torch.float64))
    return quotient.apply("trunc") if rounding_mode else quotient


@translates("pow")
def power(op: Op, base: Operand, exponent: Operand) -> Value:
    x = rounded(op, base)
    # PyTorch does not hand these exponents to `pow` either.
    forms: dict[Any, Callable[[], Value]] = {0: lambda: x.like(1), 1: lambda: x, 2: lambda: x * x, 3: lambda: x * x * x}
    if x.dtype.is_floating_point:
        forms |= {
            0.5: lambda: x.apply("sqrt"),
            -0.5: lambda: x.apply("rsqrt"),
            -1: lambda: 1 / x,
            -2: lambda: 1 / (x * x),
        }
    return forms.get(widened(op, exponent).constant, lambda: x.apply("power", rounded(op, exponent)))()


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else x.apply("maximum", min)
    return x if max is None else x.apply("minimum", max)


@translates("round")
def round_(op: Op, x: Value, *, decimals: int = 0) -> Value:
    if not x.dtype.is_floating_point:
        return x
    if not isinstance(decimals, int):
        raise Unsupported("a symbolic number of decimals")
    if not decimals:
        return x.widen().apply("rint")

    def rounded(value: Value) -> Value:
        """Eager's kernel for the GPU takes each step in the tensor's own type."""
        return value.to(x.dtype).widen() if op.on_gpu else value

    scale = rounded(x.widen().like(10.0 ** abs(decimals) if abs(decimals) <= sys.float_info.max_10_exp else math.inf))
    if decimals < 0:
        return rounded(x.widen() / scale).apply("rint") * scale
    return rounded(x.widen() * scale).apply("rint") / scale


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """Starts from the nearer end, so that both ends are exact."""
    step = end - start
    if weight.constant is not None:
        return step.fma(weight, start) if abs(weight.constant) < 0.5 else step.fma(weight - 1, end)
    return step.fma(weight, start).where(weight.apply("abs") < 0.5, step.fma(weight - 1, end))


_TANH_GELU_SLOPE, _TANH_GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _tanh_gelu_gate(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper."""
    return (x * (x * x).fma(_TANH_GELU_SLOPE * _TANH_GELU_CUBIC, _TANH_GELU_SLOPE)).apply("sigmoid")


def _gelu_backward(grad: Value, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        gate = _tanh_gelu_gate(x)
        slope = (x * x).fma(3 * _TANH_GELU_SLOPE * _TANH_GELU_CUBIC, _TANH_GELU_SLOPE)
        return grad * (x * gate * (1 - gate)).fma(slope, gate)
    density = (x * x * (-0.5 * math.log2(math.e))).apply("exp2") * (1 / math.sqrt(2 * math.pi))
    return grad * x.fma(density, (x * math.sqrt(0.5)).apply("erf").fma(0.5, 0.5))


def _silu_backward(grad: Value, x: Value) -> Value:
    gate = x.apply("sigmoid")
    return grad * gate * x.fma(1 - gate, 1)


def _mish(x: Value) -> Value:
    """tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and rounds to 1 from x = 20 on."""
    power = x.apply("minimum", 20).apply("exp")
    top = power * (power + 2)
    return x * (top / (top + 2))


for _name in "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid silu erf erfc lgamma".split():
    arithmetic(_name, unary(_name))
for _name in "sin cos tan sinh cosh tanh".split():
    arithmetic(_name, unary(_name))
    arithmetic(f"a{_name}", unary(f"arc{_name}"))
for _name in "floor_divide hypot".split():
    arithmetic(_name, binary(_name))
for _name in "remainder fmod".split():
    _declare(_name, binary(_name), lambda op, operand, _: rounded(op, operand), False)
for _name in "floor ceil trunc".split():
    selection(_name, _rounding(_name))
for _name in "maximum minimum fmax fmin copysign nextafter".split():
    selection(_name, binary(_name))

arithmetic("add", lambda x, y, alpha=1: _plus(x, y, alpha), cheap=True)
arithmetic("sub", lambda x, y, alpha=1: _minus(x, y, alpha), cheap=True)
arithmetic("rsub", lambda x, y, alpha=1: _minus(y, x, alpha), cheap=True)
arithmetic("mul", lambda x, y: x * y, cheap=True)
arithmetic("prims.div", lambda x, y: x.apply("divide" if x.dtype.is_floating_point else "trunc_divide", y))
arithmetic("prims.fma", lambda x, y, z: x.fma(y, z), cheap=True)
arithmetic("atan2", binary("arctan2"))
arithmetic("angle", lambda x: x.where(x.ne(x), x.like(math.pi).where(x < 0, 0)))
arithmetic("frac", lambda x: x - x.apply("trunc"))
arithmetic("lerp", _lerp)
arithmetic("addcmul", lambda x, y, z, value=1: _scaled(y, value).fma(z, x), cheap=True)
arithmetic("addcdiv", lambda x, y, z, value=1: _plus(x, y / z, value))
arithmetic("gelu", lambda x, approximate="none": x * _tanh_gelu_gate(x) if approximate == "tanh" else x.apply("gelu"))
arithmetic("gelu_backward", _gelu_backward)
arithmetic("mish", _mish)
arithmetic("silu_backward", _silu_backward)
arithmetic("native_dropout_backward", lambda grad, mask, scale: grad * mask * scale, cheap=True)
arithmetic("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
arithmetic("hardtanh_backward", lambda grad, x, low, high: grad.where(~((x <= low) | (x >= high)), 0), cheap=True)
arithmetic("tanh_backward", lambda grad, y: grad * (-y).fma(y, 1))

selection("max.other", binary("maximum"))
selection("min.other", binary("minimum"))
selection("neg", unary("negative"))
selection("abs", lambda x: x if x.dtype == torch.bool else x.apply("abs"))
selection("sign sgn", lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
selection("relu", lambda x: x.apply("maximum", 0))
selection("clamp", _clamp)
selection("clamp_min", binary("maximum"))
selection("clamp_max", binary("minimum"))
selection("bitwise_and __and__", binary("bitwise_and"))
selection("bitwise_or __or__", binary("bitwise_or"))
selection("bitwise_xor __xor__", binary("bitwise_xor"))
selection("bitwise_not", unary("invert"))
selection("bitwise_left_shift __lshift__", binary("left_shift"))
selection("bitwise_right_shift __rshift__", binary("right_shift"))

predicate("eq", lambda x, y: x.eq(y))
predicate("ne", lambda x, y: x.ne(y))
predicate("lt", lambda x, y: x < y)
predicate("le", lambda x, y: x <= y)
predicate("gt", lambda x, y: x > y)
predicate("ge", lambda x, y: x >= y)
predicate("isnan", _test("isnan"))
predicate("isinf", _test("isinf"))
predicate("isfinite", _test("isfinite", True))
predicate("signbit", lambda x: _test("signbit")(x) if x.dtype.is_floating_point else x < 0)
selection("logical_not", unary("invert"))
selection("logical_and", binary("bitwise_and"))
selection("logical_or", binary("bitwise_or"))
selection("logical_xor", binary("bitwise_xor"))


@translates("frexp.Tensor")
def frexp(op: Op, x: Value) -> list[Value]:
    x, limits = x.widen(), torch.finfo(compute_type(x.dtype))
    digits, size = -int(math.log2(limits.eps)), x.apply("abs")
    integer = torch.int64 if limits.bits == 64 else torch.int32
    subnormal, ordinary = size < limits.tiny, (size > 0) & (size < math.inf)
    bits = (size * 2.0**digits).where(subnormal, size).derive("bitcast", integer, dtype=integer)
    exponent = bits.apply("right_shift", digits) + int(math.log2(limits.tiny))
    mantissa = (bits - exponent.apply("left_shift", digits)).derive("bitcast", x.dtype, dtype=x.dtype)
    exponent = (exponent - digits).where(subnormal, exponent)
    return [mantissa.apply("copysign", x).where(ordinary, x), exponent.where(ordinary, 0)]


@translates("where.self", cheap=True)
def where(op: Op, condition: Value, x: Value, y: Value) -> Value:
    return x.to(op.dtype).where(condition.to(torch.bool), y)


@translates("masked_fill", cheap=True)
def masked_fill(op: Op, x: Value, mask: Value, value: Operand) -> Value:
    return x.like(value).where(mask, x)


@translates("_to_copy prims.convert_element_type clone lift_fresh_copy", cheap=True)
def copy(op: Op, x: Value, *_: Any, **__: Any) -> Value:
    return x


@translates("copy fill", cheap=True)
def overwrite(op: Op, _: Value, source: Operand, non_blocking: bool = False) -> Value:
    return op.program.convert(source, op.dtype)
