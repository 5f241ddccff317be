"""Sizes as plain integers or SymPy expressions.

Unlike PyTorch's `SymInt`, these compare by structure, so that looking at one never adds a guard.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Max, Min

Size: TypeAlias = Any  # int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
UNKNOWN_SIZE = 1024  # stands in for a size that depends on data


class Hints(dict[sympy.Symbol, int]):
    """The value that each symbol had while tracing, unless it depends on data."""

    shape_env: ShapeEnv | None = None

    def is_within(self, size: Size, low: float, high: float) -> bool:
        """Whether PyTorch's guards keep `size` in this range on every call."""
        if isinstance(size, int):
            return low <= size <= high
        if (low, high) == (0, math.inf) and size.is_nonnegative:
            return True
        if self.shape_env is None:
            return False
        bounds = self.shape_env.bound_sympy(size)
        return bool((low == -math.inf or bounds.lower >= low) and (high == math.inf or bounds.upper <= high))


def plain(value: Any) -> Any:
    """A number as a Python one if it is constant, else as an expression. Anything else stays."""
    if isinstance(value, SYMBOLIC):
        value = value.node.expr
    if not isinstance(value, sympy.Basic):
        return value
    if value in (sympy.true, sympy.false):
        return bool(value)
    if value.is_Number:
        return int(value) if value.is_Integer else float(value)
    return value


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(plain, tensor.shape))


def strides_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(plain, tensor.stride()))


def product(sizes: Sequence[Size]) -> Size:
    return plain(math.prod(sizes))


def floor_div(a: Size, b: Size) -> Size:
    return a // b if isinstance(a, int) and isinstance(b, int) else plain(FloorDiv(a, b))


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else plain(Max(*sympy.sympify((a, b))))


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else plain(Min(*sympy.sympify((a, b))))


def estimate(size: Size, hints: Hints) -> int:
    """The value that `size` had while tracing."""
    if isinstance(size, int):
        return size
    return int(size.xreplace({s: sympy.Integer(hints.get(s, UNKNOWN_SIZE)) for s in size.free_symbols}))


def dense_order(shape: Shape, strides: Shape) -> list[int] | None:
    """The axes from outermost to innermost, if the layout has neither gaps nor overlap."""
    order = [axis for axis, extent in enumerate(shape) if extent == 1]
    if 0 in shape:
        return list(range(len(shape)))
    inner: list[int] = []
    step: Size = 1
    while len(order) + len(inner) < len(shape):
        left = (axis for axis in reversed(range(len(shape))) if axis not in order and axis not in inner)
        axis = next((axis for axis in left if _same_stride(strides[axis], step)), None)
        if axis is None:
            return None
        inner.insert(0, axis)
        step = step * shape[axis]
    return list(range(len(shape))) if inner == sorted(inner) else order + inner


def _same_stride(stride: Size, step: Size) -> bool:
    if stride == step or isinstance(stride, int):
        return bool(stride == step)
    # PyTorch keeps the strides of an empty tensor positive, but then they do not matter.
    stride = stride.replace(lambda e: isinstance(e, Max) and len(e.args) == 2 and e.args[0] == 1, lambda e: e.args[1])
    return bool(sympy.expand(stride - step) == 0)


def may_overlap(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and extent != 1 for extent, stride in zip(shape_of(tensor), strides_of(tensor)))
