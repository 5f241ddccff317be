"""Pooling. Each gradient gathers from the windows that hold an element, so none needs atomics.

The plain functions are nodes that `rewrites` puts into the graph. Their bodies run only on fake tensors.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from weft._torch.ops.table import Op, Unsupported, translates
from weft._torch.program import Value
from weft._torch.sizes import Shape, Size, floor_div, plain

# For each of the last axes: the kernel's size, stride, padding and dilation.
Window = Sequence[tuple[int, int, int, int]]

LARGEST_WINDOW = 27  # elements, each of which is a load in the kernel's code


def window_of(rank: int, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Window:
    def each_axis(setting: Any) -> list[Any]:
        values = list(setting) if isinstance(setting, list | tuple) else [setting]
        return values * rank if len(values) == 1 else values

    return list(zip(*map(each_axis, (size, stride or size, padding, dilation))))


def is_static(window: Window) -> bool:
    return all(isinstance(number, int) for axis in window for number in axis)


def spans(window: Window) -> list[int]:
    return [(size - 1) * dilation + 1 for size, _, _, dilation in window]


def _place(displacements: Sequence[Any], window: Window) -> Any:
    """Numbers the elements that a window spans, in row-major order."""
    place = displacements[0]
    for displacement, span in zip(displacements[1:], spans(window)[1:]):
        place = place * span + displacement
    return place


def _covered(x: Value, window: Window, shape: Shape, fill: float) -> Value:
    """`x`, padded or cut to what the windows of a result of `shape` cover."""
    first = x.rank - len(window)
    widths = [
        (padding, plain((count - 1) * stride + span - padding - extent))
        for count, extent, (_, stride, padding, _), span in zip(shape[first:], x.shape[first:], window, spans(window))
    ]
    return x.pad_all([(0, 0)] * first + widths, fill)


def _taps(x: Value, window: Window, shape: Shape, fill: float) -> Iterator[tuple[int, Value]]:
    """Each place in a window, and the element that every window has there."""
    covered = _covered(x, window, shape, fill)
    for displacements in itertools.product(*(range(0, span, w[3]) for w, span in zip(window, spans(window)))):
        tap = covered
        for axis, displacement, w in zip(range(x.rank - len(window), x.rank), displacements, window):
            tap = tap.slice(axis, displacement, shape[axis], w[1])
        yield _place(displacements, window), tap


def _gather_windows(grad: Value, window: Window, shape: Shape, places: Value | None = None) -> Value:
    """For each element, the sum over its windows, or over those that chose its place.

    Element `stride * u + r` lies in the windows `u + shift`, for a few shifts.
    """
    first, rank = grad.rank - len(window), grad.rank + len(window)
    groups = [floor_div(extent + w[1] - 1, w[1]) for extent, w in zip(shape[first:], window)]
    shifts = [range(-((span - 1 - p) // s), (s - 1 + p) // s + 1) for (_, s, p, _), span in zip(window, spans(window))]
    split = (*grad.shape[:first], *(n for count in groups for n in (count, 1)))
    total = grad.widen().like(0)
    for shift in itertools.product(*shifts):
        widths = [(0, 0)] * first + [(-d, plain(n + d - m)) for d, n, m in zip(shift, groups, grad.shape[first:])]
        displacements = [
            grad.program.iota(stride, first + 2 * i + 1, rank) + (padding - stride * d)
            for i, (d, (_, stride, padding, _)) in enumerate(zip(shift, window))
        ]
        hit = grad.program.full((), True, torch.bool)
        for displacement, span in zip(displacements, spans(window)):
            hit = hit & (displacement >= 0) & (displacement < span)
        if places is not None:
            hit = hit & _place(displacements, window).to(torch.int32).eq(places.pad_all(widths).reshape(split))
        total = total + grad.pad_all(widths).reshape(split).widen().where(hit, 0)
    total = total.reshape((*grad.shape[:first], *(count * w[1] for count, w in zip(groups, window))))
    for axis in range(first, grad.rank):
        total = total.slice(axis, 0, shape[axis])
    return total


# Max pooling that remembers a byte for each window, rather than its input and 8-byte indices


def max_pool(x: Tensor, window: Window, shape: Sequence[Size], strides: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """The maxima, and the `place` of each."""
    return x.new_empty_strided(shape, strides), x.new_empty_strided(shape, strides, dtype=torch.int8)


def max_pool_backward(
    grad: Tensor, places: Tensor, window: Window, shape: Sequence[Size], strides: Sequence[Size]
) -> Tensor:
    return grad.new_empty_strided(shape, strides)


@translates(max_pool)
def _max_pool(op: Op, x: Value, window: Window, *layout: Any) -> list[Value]:
    starts = []
    for axis, (_, stride, padding, dilation) in enumerate(window, x.rank - len(window)):
        outside = (padding - op.program.iota(op.shape[axis], axis, x.rank, torch.int32) * stride).apply("maximum", 0)
        starts.append((outside + (dilation - 1)).apply("floor_divide", dilation) * dilation)
    best, place = x.like(-math.inf), _place(starts, window)  # the first element that is not padding
    for here, tap in _taps(x, window, op.shape, -math.inf):
        place = place.like(here).where((tap > best) | tap.ne(tap), place)
        best = best.apply("maximum", tap)
    return [best, place]


@translates(max_pool_backward)
def _max_pool_backward(op: Op, grad: Value, places: Value, window: Window, *layout: Any) -> Value:
    return _gather_windows(grad, window, op.shape, places)


# Average pooling


def _plain_window(rank: int, pooled: Value | Op, size: Any, stride: Any, padding: Any) -> Window:
    """The window of an average, if Weft has a way to sum it."""
    window = window_of(rank, size, stride, padding)
    if not is_static(window) or not pooled.dtype.is_floating_point:
        raise Unsupported("a symbolic window, or an average of integers")
    window = [(n, n if count == 1 else s, p, 1) for (n, s, p, _), count in zip(window, pooled.shape[-rank:])]
    if math.prod(w[0] for w in window) > LARGEST_WINDOW and any(w[0] != w[1] for w in window):
        raise Unsupported("large windows that overlap or leave gaps")
    return window


def _sum_windows(x: Value, window: Window, shape: Shape) -> Value:
    if math.prod(w[0] for w in window) <= LARGEST_WINDOW:
        first, *others = (tap.widen() for _, tap in _taps(x, window, shape, 0))
        return sum(others, first)
    first_axis = x.rank - len(window)
    split = (*shape[:first_axis], *(n for count, w in zip(shape[first_axis:], window) for n in (count, w[0])))
    return _covered(x, window, shape, 0).reshape(split).widen().sum(range(first_axis + 1, len(split), 2)).reshape(shape)


def _divided(sums: Value, window: Window, source: Shape, ceil: bool, with_padding: bool, divisor: Size) -> Value:
    """`sums`, each over the number of elements in its window."""
    count: Any = 1
    for axis, (size, stride, padding, _) in enumerate(window, sums.rank - len(window)):
        if ceil or (padding and not with_padding):
            margin = padding if with_padding else 0
            start = sums.program.iota(sums.shape[axis], axis, sums.rank) * stride - padding
            end = (start + size).apply("minimum", source[axis] + margin)
            count *= sums.like(end - start.apply("maximum", -margin))
        else:
            count *= size
    return sums * (1 / sums.like(count if divisor is None else divisor))


def _adaptive_ranges(like: Value, axis: int, rank: int, count: Size, extent: Size) -> tuple[Value, Value]:
    """Where each of `count` windows over `extent` elements starts, and its length.

    With the two swapped, it gives the windows that hold each element.
    """
    scaled = like.program.iota(count, axis, rank) * extent
    start = scaled.apply("floor_divide", count)
    return start, (scaled + plain(extent + count - 1)).apply("floor_divide", count) - start


def _adaptive_sum(x: Value, rank: int, shape: Shape) -> Value:
    indices: list[Value | None] = [None] * (x.rank - rank)
    inside, split = x.program.full((), True, torch.bool), list(shape[:-rank])
    for i, (count, extent) in enumerate(zip(shape[-rank:], x.shape[-rank:])):
        start, length = _adaptive_ranges(x, 2 * i, 2 * rank, count, extent)
        longest = floor_div(extent + 2 * count - 2, count)
        step = x.program.iota(longest, 2 * i + 1, 2 * rank)
        indices.append((start + step).apply("minimum", extent - 1))
        inside, split = inside & (step < length), [*split, count, longest]
    terms = x.derive("index", indices, wrap=False, shape=split).widen().where(inside, 0)
    return terms.sum(range(x.rank - rank + 1, len(split), 2)).reshape(shape)


def _adaptive_divided(sums: Value, rank: int, source: Shape) -> Value:
    axes = range(sums.rank - rank, sums.rank)
    lengths = [sums.like(_adaptive_ranges(sums, a, sums.rank, sums.shape[a], source[a])[1]) for a in axes]
    return sums * (1 / math.prod(lengths[1:], start=lengths[0]))


def _even_window(rank: int, pooled: Shape, source: Shape) -> Window | None:
    """What adaptive windows come to, if they are all alike."""
    if 0 in pooled or 0 in source:
        raise Unsupported("an empty image")
    pairs = list(zip(source[-rank:], pooled[-rank:]))
    even = all(isinstance(n, int) and isinstance(count, int) and n % count == 0 for n, count in pairs)
    return window_of(rank, [n // count for n, count in pairs]) if even else None


def _averages(rank: int) -> None:
    @translates(f"avg_pool{rank}d.default")
    def average(
        op: Op,
        x: Value,
        size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil: bool = False,
        with_padding: bool = True,
        divisor: Size = None,
    ) -> Value:
        window = _plain_window(rank, op, size, stride, padding)
        return _divided(_sum_windows(x, window, op.shape), window, x.shape, ceil, with_padding, divisor)

    @translates(f"avg_pool{rank}d_backward.default")
    def average_backward(op: Op, grad: Value, x: Value, size: Any, stride: Any, padding: Any, *counting: Any) -> Value:
        window = _plain_window(rank, grad, size, stride, padding)
        return _gather_windows(_divided(grad.widen(), window, op.shape, *counting), window, op.shape)

    @translates(f"_adaptive_avg_pool{rank}d.default")
    def adaptive(op: Op, x: Value, output_size: Any) -> Value:
        window = _even_window(rank, op.shape, x.shape)
        sums = _sum_windows(x, window, op.shape) if window else _adaptive_sum(x, rank, op.shape)
        return _adaptive_divided(sums, rank, x.shape)

    @translates(f"_adaptive_avg_pool{rank}d_backward.default")
    def adaptive_backward(op: Op, grad: Value, x: Value) -> Value:
        window = _even_window(rank, grad.shape, op.shape)
        shares = _adaptive_divided(grad.widen(), rank, op.shape)
        return _gather_windows(shares, window, op.shape) if window else _adaptive_sum(shares, rank, op.shape)


_averages(2)
_averages(3)
