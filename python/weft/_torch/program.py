"""A builder of .weft text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy import functions

from weft._torch.sizes import Hints, Shape, Size, dense_order, maximum, plain, product

Operand: TypeAlias = Any  # a Value, a Python number or a SymPy expression

TYPE_NAMES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch does arithmetic on `dtype`."""
    if dtype == torch.bool:
        return torch.int32
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(next((extent for extent in column if extent != 1), 1) for column in columns)


def _binary(op: str, *, swap: bool = False, dtype: torch.dtype | None = None) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        operands = [self, self.like(other)]
        return self.program.map(op, *(operands[::-1] if swap else operands), dtype=dtype)

    return method


@dataclass(eq=False)
class Value:
    """A tensor of a program. Its operators broadcast, and give their right operand the left one's type."""

    program: Program
    name: str
    shape: Shape
    dtype: torch.dtype
    op: str = ""  # that defines it, unless it is an input
    arguments: tuple[Any, ...] = ()  # that op's positional ones
    is_elementwise: bool = False  # whether that op is
    constant: Any = None  # the number that fills it
    lone: tuple[int, Value] | None = None  # an axis along which it is zero but for one element, and that element
    update: Callable[[], tuple[Value, list[Value], Value]] | None = None  # the target, coordinates and values of a put

    __add__ = __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __mul__ = __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)
    __and__, __or__ = _binary("bitwise_and"), _binary("bitwise_or")
    __lt__, __le__ = _binary("less", dtype=torch.bool), _binary("less_equal", dtype=torch.bool)
    __gt__, __ge__ = _binary("greater", dtype=torch.bool), _binary("greater_equal", dtype=torch.bool)
    eq, ne = _binary("equal", dtype=torch.bool), _binary("not_equal", dtype=torch.bool)

    def __neg__(self) -> Value:
        return self.apply("negative")

    def __invert__(self) -> Value:
        return self.apply("invert")

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is not known while translating")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def like(self, other: Operand) -> Value:
        return self.program.convert(other, self.dtype)

    def apply(self, op: str, *others: Operand) -> Value:
        return self.program.map(op, self, *map(self.like, others))

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once, as the compilers of eager's kernels make it."""
        return self.apply("fma", factor, addend) if self.dtype.is_floating_point else self * factor + addend

    def where(self, condition: Value, otherwise: Operand) -> Value:
        return self.program.map("where", condition, self, self.like(otherwise), dtype=self.dtype)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == torch.uint8 and self.dtype.is_floating_point:
            return self.to(torch.int64).to(dtype)  # as eager does, so it wraps where Weft's own cast would saturate
        if dtype == self.dtype:
            return self
        result = self.derive("astype", dtype, dtype=dtype)
        result.is_elementwise, result.lone = True, self.lone and (self.lone[0], self.lone[1].to(dtype))
        return result

    def widen(self) -> Value:
        return self.to(compute_type(self.dtype))

    def derive(self, op: str, /, *arguments: Any, **keywords: Any) -> Value:
        """Applies `op` to this tensor. The keywords `shape` and `dtype` describe a result that differs from it."""
        shape, dtype = keywords.pop("shape", self.shape), keywords.pop("dtype", self.dtype)
        return self.program.emit(op, shape, dtype, self, *arguments, **keywords)

    def reshape(self, shape: Sequence[Size]) -> Value:
        return self if tuple(shape) == self.shape else self.derive("reshape", shape, shape=shape)

    def broadcast(self, shape: Sequence[Size]) -> Value:
        return self if tuple(shape) == self.shape else self.derive("broadcast_to", shape, shape=shape)

    def fit(self, shape: Shape) -> Value:
        """Reshapes or broadcasts, whichever leads to `shape`."""
        same_count = self.rank > len(shape) or product(self.shape) == product(shape)
        return self.reshape(shape) if same_count else self.broadcast(shape)

    def unsqueeze(self, axis: int) -> Value:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def along(self, axis: int, rank: int) -> Value:
        """This vector as a tensor of `rank` that varies along `axis`."""
        return self.reshape([product(self.shape) if d == axis else 1 for d in range(rank)])

    def permute(self, axes: Sequence[int]) -> Value:
        if list(axes) == list(range(self.rank)):
            return self
        return self.derive("transpose", axes, shape=[self.shape[axis] for axis in axes])

    def slice(self, axis: int, start: Size, extent: Size, step: int = 1) -> Value:
        if (start, extent, step) == (0, self.shape[axis], 1):
            return self
        shape = replaced(self.shape, axis, extent)
        offsets, steps = replaced([0] * self.rank, axis, start), replaced([1] * self.rank, axis, step)
        return (
            self.program.full(shape, 0, self.dtype)
            if 0 in shape
            else self.derive("slice", offsets, steps, shape, shape=shape)
        )

    def pad(self, axis: int, before: Size, after: Size, fill: Operand = 0) -> Value:
        return self.pad_all(replaced([(0, 0)] * self.rank, axis, (before, after)), fill)

    def pad_all(self, widths: Sequence[tuple[Size, Size]], fill: Operand = 0) -> Value:
        if all(width == (0, 0) for width in widths):
            return self
        shape = [extent + before + after for extent, (before, after) in zip(self.shape, widths)]
        return self.derive("pad", widths, self.like(fill), shape=shape)

    def reduce(self, op: str, axes: Sequence[int], dtype: torch.dtype | None = None, **keywords: Any) -> Value:
        """Keeps the reduced axes, with an extent of 1."""
        shape = [1 if axis in axes else extent for axis, extent in enumerate(self.shape)]
        return self.derive(op, axis=axes, keepdims=True, shape=shape, dtype=dtype or self.dtype, **keywords)

    def sum(self, axes: Sequence[int]) -> Value:
        if self.lone and list(axes) == [self.lone[0]] and self.dtype.is_floating_point:
            return self.lone[1]
        return self.reduce("sum", axes, self.dtype if self.dtype.is_floating_point else torch.int64)


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


class Program:
    """One function. Its names depend only on its ops, so regions that do the same have the same text."""

    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.parameters: list[str] = []
        self.inputs: dict[Any, Value] = {}  # by what the caller is to pass
        self.symbols: dict[sympy.Basic, str] = {}  # likewise
        self.lines: list[str] = []
        self.results: list[str] = []
        self.mentioned: set[Value] = set()
        self._known: dict[str, Value] = {}

    def input(self, key: Any, dtype: torch.dtype, shape: Shape, strides: Shape, host: bool = False) -> Value:
        if key not in self.inputs:
            name = f"x{len(self.inputs)}"
            keyword, axes = self._layout(shape, strides)
            layout = (
                " host"
                if host
                else ""
                if keyword == "order" and axes == sorted(axes)
                else f" {keyword} {self._text(axes)}"
            )
            self.parameters.append(f"{name}: {TYPE_NAMES[dtype]}{self._text(shape)}{layout}")
            self.inputs[key] = Value(self, name, shape, dtype)
        return self.inputs[key]

    def output(self, value: Value, strides: Shape) -> None:
        keyword, axes = self._layout(value.shape, strides)
        self.results.append(f"layout({value.name}, {keyword}={self._text(axes)})")

    def update(self, target: Value, value: Value) -> None:
        self.results.append(f"update({target.name}, {value.name})")

    def source(self) -> str:
        parameters = ",\n    ".join(self.parameters + [f"{name}: size" for name in self.symbols.values()])
        body = "".join(f"  {line}\n" for line in self.lines)
        results = ",\n    ".join(self.results)
        return f"func region({parameters}) {{\n{body}  return {results}\n}}\n"

    def emit(self, op: str, shape: Sequence[Size], dtype: torch.dtype, /, *arguments: Any, **keywords: Any) -> Value:
        return self.emit_several(op, [(shape, dtype)], *arguments, **keywords)[0]

    def emit_several(
        self, op: str, results: Sequence[tuple[Sequence[Size], torch.dtype]], /, *arguments: Any, **keywords: Any
    ) -> list[Value]:
        texts = [*map(self._text, arguments), *(f"{key}={self._text(item)}" for key, item in keywords.items())]
        call = f"{op}({', '.join(texts)})"
        keys = [f"{call}{i}" for i in range(len(results))]
        if keys[0] not in self._known:
            for key, (shape, dtype) in zip(keys, results):
                self._known[key] = Value(self, f"_{len(self._known)}", tuple(map(plain, shape)), dtype, op, arguments)
            self.lines.append(f"{', '.join(self._known[key].name for key in keys)} = {call}")
        return [self._known[key] for key in keys]

    def map(self, op: str, *operands: Value, dtype: torch.dtype | None = None) -> Value:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        result = self.emit(op, shape, dtype or operands[0].dtype, *operands)
        result.is_elementwise = True
        return result

    def full(self, shape: Sequence[Size], fill: Operand, dtype: torch.dtype) -> Value:
        fill = plain(fill)
        if not isinstance(fill, int | float):
            return self.convert(fill, dtype).broadcast(shape)
        if dtype.is_floating_point:
            fill = float(fill)
        elif dtype == torch.bool:
            fill = bool(fill)
        elif isinstance(fill, float) and not torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max:
            return self.full(shape, fill, torch.float64).to(dtype)
        else:
            lowest = torch.iinfo(dtype).min
            fill = (int(fill) - lowest) % 2 ** (8 * dtype.itemsize) + lowest
        value = self.emit("full", shape, dtype, shape, fill, dtype)
        value.constant = fill
        return value

    def convert(self, operand: Operand, dtype: torch.dtype) -> Value:
        operand = plain(operand)
        if isinstance(operand, sympy.Basic):
            operand = self.input(operand, scalar_type(operand), (), (), host=True)
        return operand.to(dtype) if isinstance(operand, Value) else self.full((), operand, dtype)

    def iota(self, extent: Size, axis: int = 0, rank: int = 1, dtype: torch.dtype = torch.int64) -> Value:
        return self.emit("arange", [extent], dtype, extent, dtype=dtype).along(axis, rank)

    def _layout(self, shape: Shape, strides: Shape) -> tuple[str, list[Size]]:
        order = dense_order(shape, strides)
        return ("strides", list(strides)) if order is None else ("order", order)

    def _text(self, item: Any) -> str:
        if isinstance(item, Value):
            self.mentioned.add(item)
            return item.name
        if isinstance(item, list | tuple | range):
            return f"[{', '.join(map(self._text, item))}]"
        if isinstance(item, torch.dtype):
            return TYPE_NAMES[item]
        item = plain(item)
        if isinstance(item, sympy.Basic):
            return self._size(item)
        return hex(item) if isinstance(item, int) and item >= 2**63 else str(item).lower()

    def _size(self, size: sympy.Basic) -> str:
        if size.is_Integer:
            return str(size)
        if size.is_Pow and size.args[1].is_Integer and size.args[1] > 0:
            return f"({' * '.join([self._size(size.args[0])] * int(size.args[1]))})"
        if all(argument.is_integer for argument in size.args):
            for kind, pattern in _SIZE_OPERATORS:
                if isinstance(size, kind):
                    text, *rest = map(self._size, size.args)
                    for operand in rest:
                        text = pattern.format(text, operand)
                    return text
        # The caller computes the rest. Weft's symbols are not negative, so one of unknown sign is a difference.
        if self.hints.is_within(size, 0, math.inf):
            return self._symbol(size)
        if self.hints.is_within(size, -math.inf, 0):
            return f"(-{self._symbol(-size)})"
        return f"({self._symbol(maximum(size, 0))} - {self._symbol(maximum(-size, 0))})"

    def _symbol(self, size: sympy.Basic) -> str:
        return self.symbols.setdefault(size, f"n{len(self.symbols)}")


_SIZE_OPERATORS = [
    (sympy.Add, "({} + {})"),
    (sympy.Mul, "({} * {})"),
    (functions.FloorDiv, "({} / {})"),
    ((functions.Mod, functions.PythonMod, sympy.Mod), "({} % {})"),
    ((functions.Max, sympy.Max), "max({}, {})"),
    ((functions.Min, sympy.Min), "min({}, {})"),
]


def scalar_type(scalar: Any) -> torch.dtype:
    """The type in which a Python number or an expression reaches a kernel."""
    if isinstance(scalar, float) or (isinstance(scalar, sympy.Expr) and not scalar.is_integer):
        return torch.float64
    return torch.int64
