"""Max pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from weft._torch.ops.indexing import put
from weft._torch.ops.table import Op, Unsupported, translates
from weft._torch.ops.windows import (
    Window,
    adaptive_tiles,
    corners,
    even_window,
    gather_windows,
    is_small,
    place_of,
    row_major,
    settings,
    spans,
    window_of,
)
from weft._torch.program import Value, compute_type
from weft._torch.sizes import Shape, Size

# A form that remembers a byte for each window, rather than its input and 8-byte indices


def _with_places(op: Op, x: Value, window: Window) -> list[Value]:
    results = [(op.shape, x.dtype), (op.shape, torch.int32)]
    return op.program.emit_several("max_pool", results, x, *settings(window, op.shape))


def _unflatten(window: Sequence[int]) -> Window:
    return list(zip(*(window[setting::4] for setting in range(4))))


@translates("weft.max_pool")
def max_pool(op: Op, x: Value, window: Sequence[int], ceil_mode: bool) -> list[Value]:
    return _with_places(op, x, _unflatten(window))


@translates("weft.max_pool_backward")
def max_pool_backward(op: Op, grad: Value, places: Value, window: Sequence[int], *layout: Any) -> Value:
    return gather_windows(grad, _unflatten(window), op.shape, places)


# PyTorch's forms, whose indices count the elements of an image


def _digits(number: Value, extents: Sequence[Size]) -> list[Value]:
    """The inverse of `row_major`."""
    digits: list[Value] = []
    for extent in reversed(extents[1:]):
        number, digits = number.apply("floor_divide", extent), [number.apply("remainder", extent), *digits]
    return [number, *digits]


def _with_indices(op: Op, x: Value, window: Window) -> list[Value]:
    if not is_small(window) or not x.dtype.is_floating_point:
        raise Unsupported("a large or symbolic window, or pooling of integers")
    best, place = _with_places(op, x, window)
    steps = _digits(place, spans(window))
    return [best, row_major([a + b for a, b in zip(corners(best, window), steps)], x.shape[-len(window) :])]


def _indexed_backward(grad: Value, indices: Value, window: Window, shape: Shape) -> Value:
    steps = [a - b for a, b in zip(_digits(indices, shape[-len(window) :]), corners(grad, window))]
    return gather_windows(grad, window, shape, place_of(steps, window))


def _maxima(rank: int) -> None:
    @translates(f"max_pool{rank}d_with_indices.default")
    def pool(op: Op, x: Value, *given: Any) -> list[Value]:
        return _with_indices(op, x, window_of(rank, *given[:4]))

    @translates(f"max_pool{rank}d_with_indices_backward.default")
    def pool_backward(op: Op, grad: Value, x: Value, *given: Any) -> Value:
        if not is_small(window := window_of(rank, *given[:4])):
            raise Unsupported("a large or symbolic window")
        return _indexed_backward(grad, given[-1], window, op.shape)

    @translates(f"adaptive_max_pool{rank}d.default")
    def adaptive(op: Op, x: Value, output_size: Any) -> list[Value]:
        if not x.dtype.is_floating_point:
            raise Unsupported("pooling of integers")
        if (window := even_window(rank, op.shape, x.shape)) and is_small(window):
            return _with_indices(op, x, window)
        tiles, image = adaptive_tiles(x, rank, op.shape), x.shape[-rank:]
        terms, index = tiles.terms.where(tiles.inside, -math.inf), row_major(tiles.coordinates, image)
        # The first of equal maxima wins, but the last NaN. A term outside never precedes the first inside.
        state = [terms, (~index).where(terms.ne(terms), index)]
        best = op.program.emit("reduce", op.shape, x.dtype, "argmax", state, tiles.axes)
        key = op.program.emit("reduce", op.shape, torch.int64, "argmax", state, tiles.axes, component=1)
        return [best, key.apply("maximum", ~key)]

    @translates(f"adaptive_max_pool{rank}d_backward.default")
    def adaptive_backward(op: Op, grad: Value, x: Value, indices: Value) -> Value:
        if window := even_window(rank, grad.shape, op.shape):
            return _indexed_backward(grad, indices, window, op.shape)
        # Gathering from windows that overlap irregularly would cost several lookups for every element.
        images = [op.program.iota(extent, axis, x.rank) for axis, extent in enumerate(x.shape[:-rank])]
        zeros = op.program.full(x.shape, 0, compute_type(x.dtype))
        return put(zeros, [*images, *_digits(indices, x.shape[-rank:])], grad, "add")


_maxima(2)
_maxima(3)
