"""Views, joins and new tensors."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from weft._torch.ops.table import Op, Unsupported, translates
from weft._torch.program import Operand, Value, compute_type, replaced, scalar_type
from weft._torch.sizes import Size, maximum, minimum, plain, shape_of

_DEEPEST_EXTENSION = 64  # ops


def position(x: Value, axis: int, index: Size, *, clamp: bool = False) -> Size:
    """Resolves an index that may count from the end."""
    hints, extent = x.program.hints, x.shape[axis]
    if hints.is_within(index, 0, math.inf):
        return minimum(index, extent) if clamp and index != 0 else index
    if hints.is_within(index, -math.inf, -1):
        return maximum(plain(index + extent), 0) if clamp else plain(index + extent)
    index = plain(index + extent * minimum(maximum(-index, 0), 1))
    return minimum(maximum(index, 0), extent) if clamp else index


def static(step: Size) -> int:
    if not isinstance(step, int):
        raise Unsupported("a symbolic step")
    return step


@translates(operator.getitem, view=True)
def getitem(op: Op, values: Sequence[Value], index: int) -> Value:
    return values[index]


@translates("view _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh prims.view_of", view=True)
def reshape(op: Op, x: Value, *_: Any) -> Value:
    return x.reshape(op.shape)


@translates("view.dtype", view=True)
def bitcast(op: Op, x: Value, dtype: torch.dtype) -> Value:
    return x.derive("view", dtype, shape=op.shape, dtype=dtype)


@translates("expand", view=True)
def expand(op: Op, x: Value, size: Any, implicit: bool = False) -> Value:
    return x.broadcast(op.shape)


@translates("prims.broadcast_in_dim", view=True)
def broadcast_in_dim(op: Op, x: Value, shape: Any, dims: Sequence[int]) -> Value:
    extents = dict(zip(dims, x.shape))
    return x.reshape([extents.get(axis, 1) for axis in range(len(op.shape))]).broadcast(op.shape)


@translates("permute", view=True)
def permute(op: Op, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.axis(dim) for dim in dims])


@translates("t transpose.int", view=True)
def transpose(op: Op, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swap.get(axis, axis) for axis in range(x.rank)])


@translates("slice.Tensor", view=True)
def slice_(op: Op, x: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> Value:
    axis = x.axis(dim)
    return x.slice(axis, position(x, axis, start or 0, clamp=True), op.shape[axis], static(step))


@translates("select.int", view=True)
def select(op: Op, x: Value, dim: int, index: Size) -> Value:
    return x.slice(x.axis(dim), position(x, x.axis(dim), index), 1)


@translates("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", view=True)
def split(op: Op, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    extents = [shape_of(piece)[dim] for piece in op.traced]
    starts = itertools.accumulate(extents, initial=0)
    return [x.slice(x.axis(dim), start, extent) for start, extent in zip(starts, extents)]


@translates("unbind.int", view=True)
def unbind(op: Op, x: Value, dim: int = 0) -> list[Value]:
    return [x.slice(x.axis(dim), i, 1) for i in range(len(op.traced))]


@translates("diagonal.default", view=True)
def diagonal(op: Op, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    return x.derive("diagonal", offset, x.axis(first), x.axis(second), shape=op.shape)


@translates("unfold", view=True)
def unfold(op: Op, x: Value, dim: int, size: Size, step: Size) -> Value:
    if 0 in op.shape:
        return op.program.full(op.shape, 0, op.dtype)
    if not x.rank:
        return x
    axis = x.axis(dim)
    count, order = op.shape[axis], [*(d for d in range(x.rank) if d != axis), axis]
    x = x.permute(order)
    windows = x.derive("windows", [size], [step], counts=[count], shape=(*x.shape[:-1], count, size))
    return windows.permute([*map(order.index, range(len(order))), len(order)])


@translates("flip prims.rev", cheap=True)
def flip(op: Op, x: Value, dims: Sequence[int]) -> Value:
    return x.derive("flip", [x.axis(dim) for dim in dims]) if x.rank and dims else x


@translates("roll")
def roll(op: Op, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if 0 in x.shape or not x.rank:
        return x
    return x.derive("roll", shifts, [x.axis(dim) for dim in dims]) if dims else x.derive("roll", shifts[0])


@translates("repeat", cheap=True)
def repeat(op: Op, x: Value, repeats: Sequence[Size]) -> Value:
    extents = (1,) * (len(repeats) - x.rank) + x.shape
    return (
        x.reshape([n for e in extents for n in (1, e)])
        .broadcast([n for p in zip(repeats, extents) for n in p])
        .reshape(op.shape)
    )


@translates("cat.default")
def cat(op: Op, pieces: Sequence[Value], dim: int = 0) -> Value:
    pieces = [piece.to(op.dtype) for piece in pieces if 0 not in piece.shape]
    if len(pieces) < 2:
        return pieces[0] if pieces else op.program.full(op.shape, 0, op.dtype)
    return op.program.emit("concatenate", op.shape, op.dtype, pieces, dim % len(op.shape))


@translates("stack")
def stack(op: Op, pieces: Sequence[Value], dim: int = 0) -> Value:
    return cat(op, [piece.unsqueeze(dim % len(op.shape)) for piece in pieces], dim)


@translates("constant_pad_nd", cheap=True)
def constant_pad(op: Op, x: Value, pad: Sequence[Size], value: Operand = 0) -> Value:
    widths = list(zip(pad[::2], pad[1::2]))
    changed = [(-1 - position, *width) for position, width in enumerate(widths) if width != (0, 0)]
    if len(changed) == 1 and changed[0][1] == 0:
        axis, _, more = changed[0]
        if (whole := _before_slicing(x, axis, plain(x.shape[axis] + more))) is not None:
            inside = op.program.iota(whole.shape[axis], x.axis(axis), x.rank) < x.shape[axis]
            return whole.where(inside, value)
    return x.pad_all([(0, 0)] * (x.rank - len(widths)) + widths[::-1], value)


def _before_slicing(x: Value, axis: int, extent: Size) -> Value | None:
    """If `x` is an elementwise function of the starts of axes of this extent, the same function of the whole axes.

    The compiler can write that over its operand, which it cannot do with a pad. The axis counts from the end.
    """
    sliced: list[Value] = []

    @functools.cache
    def extend(y: Value, depth: int) -> Value:
        if y.rank < -axis or y.shape[axis] == 1:
            return y
        shape = replaced(y.shape, y.axis(axis), extent)
        source: Any = y.arguments[0] if y.arguments else None
        if y.op == "slice" and source.shape == shape and not any(y.arguments[1]) and set(y.arguments[2]) == {1}:
            sliced.append(y)
            return source  # type: ignore[no-any-return]
        if y.op == "arange":
            return y.program.iota(extent, dtype=y.dtype)
        if y.constant is not None:
            return y.program.full(shape, y.constant, y.dtype)
        if depth and y.op == "reshape" and source.shape[axis:] == y.shape[axis:]:
            return extend(source, depth - 1).reshape(shape)
        if depth and y.op == "broadcast_to":
            return extend(source, depth - 1).broadcast(shape)
        if depth and y.is_elementwise:
            operands = (extend(item, depth - 1) if isinstance(item, Value) else item for item in y.arguments)
            return y.program.emit(y.op, shape, y.dtype, *operands)
        raise Unsupported

    try:
        whole = extend(x, _DEEPEST_EXTENSION) if x.shape[axis] != 1 else None
    except Unsupported:
        return None
    return whole if sliced else None


def spread(x: Value, axis: int, extent: Size, start: Size, step: int, fill: Operand = 0) -> Value:
    """The inverse of a slice: puts `x` at every `step`th place from `start` of an axis that holds `fill`."""
    count = x.shape[axis]
    if count == 0:
        return x.program.full(replaced(x.shape, axis, extent), fill, x.dtype)
    if step > 1 and count != 1:
        count = count * step
        x = x.unsqueeze(axis + 1).pad(axis + 1, 0, step - 1, fill).reshape(replaced(x.shape, axis, count))
    return x.pad(axis, start, plain(extent - start - count), fill)


@translates("slice_backward", cheap=True)
def slice_backward(op: Op, grad: Value, sizes: Any, dim: int, start: Size, end: Size, step: Size) -> Value:
    whole, axis = op.program.full(op.shape, 0, op.dtype), grad.axis(dim)
    return spread(grad, axis, op.shape[axis], position(whole, axis, start or 0, clamp=True), static(step))


@translates("select_backward", cheap=True)
def select_backward(op: Op, grad: Value, sizes: Any, dim: int, index: Size) -> Value:
    whole = op.program.full(op.shape, 0, op.dtype)
    axis = whole.axis(dim)
    return spread(grad.unsqueeze(axis), axis, op.shape[axis], position(whole, axis, index), 1)


def _triangle(op: Op, x: Value) -> Value:
    return op.program.iota(x.shape[-1]) - op.program.iota(x.shape[-2], 0, 2)


@translates("tril", cheap=True)
def tril(op: Op, x: Value, diagonal: Size = 0) -> Value:
    return x.where(_triangle(op, x) <= diagonal, 0)


@translates("triu", cheap=True)
def triu(op: Op, x: Value, diagonal: Size = 0) -> Value:
    return x.where(_triangle(op, x) >= diagonal, 0)


@translates("empty empty_like empty_strided empty_permuted new_empty new_empty_strided", cheap=True)
@translates("zeros zeros_like new_zeros zero", cheap=True)
def zeros(op: Op, *_: Any, **__: Any) -> Value:
    return op.program.full(op.shape, 0, op.dtype)


@translates("ones ones_like new_ones", cheap=True)
def ones(op: Op, *_: Any, **__: Any) -> Value:
    return op.program.full(op.shape, 1, op.dtype)


@translates("full full_like new_full scalar_tensor", cheap=True)
def full(op: Op, *arguments: Any, **_: Any) -> Value:
    return op.program.full(op.shape, arguments[-1], op.dtype)


def _progression(op: Op, start: Operand, step: Operand) -> Value:
    whole = all(scalar_type(number) == torch.int64 for number in (start, step))
    values = op.program.iota(op.shape[0]).to(
        torch.int64 if whole or not op.dtype.is_floating_point else compute_type(op.dtype)
    )
    values = values if step == 1 else values * step
    return values if start == 0 else values + start


@translates("arange", cheap=True)
def arange(op: Op, start: Operand, end: Operand = None, step: Operand = 1, **_: Any) -> Value:
    if op.dtype == torch.bool:
        raise Unsupported("arguments that eager refuses")
    return _progression(op, 0 if end is None else start, step)


@translates("prims.iota", cheap=True)
def iota(op: Op, length: Size, *, start: Operand, step: Operand, **_: Any) -> Value:
    return _progression(op, start, step)
