"""The windows of pooling. A gradient that gathers from those that hold an element needs no atomics."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weft._torch.ops.table import Unsupported
from weft._torch.program import Value
from weft._torch.sizes import Shape, Size, floor_div, plain

# For each of the last axes: the kernel's size, stride, padding and dilation.
Window = Sequence[tuple[int, int, int, int]]

_LARGEST_WINDOW = 27  # elements, each of which is a load in the code of the gradient


def window_of(rank: int, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Window:
    def each_axis(setting: Any) -> list[Any]:
        values = list(setting) if isinstance(setting, list | tuple) else [setting]
        return values * rank if len(values) == 1 else values

    return list(zip(*map(each_axis, (size, stride or size, padding, dilation))))


def is_static(window: Window) -> bool:
    return all(isinstance(number, int) for axis in window for number in axis)


def spans(window: Window) -> list[int]:
    return [(size - 1) * dilation + 1 for size, _, _, dilation in window]


def is_small(window: Window) -> bool:
    return is_static(window) and math.prod(axis[0] for axis in window) <= _LARGEST_WINDOW


def row_major(coordinates: Sequence[Any], extents: Sequence[Size]) -> Any:
    number = coordinates[0]
    for coordinate, extent in zip(coordinates[1:], extents[1:]):
        number = number * extent + coordinate
    return number


def place_of(displacements: Sequence[Any], window: Window) -> Any:
    """Numbers the elements that a window spans."""
    return row_major(displacements, spans(window))


def corners(pooled: Value, window: Window) -> list[Value]:
    """The coordinates at which each window starts."""
    axes = enumerate(window, pooled.rank - len(window))
    return [pooled.program.iota(pooled.shape[a], a, pooled.rank) * stride - pad for a, (_, stride, pad, _) in axes]


def settings(window: Window, shape: Shape) -> tuple[Any, ...]:
    """The arguments of Weft's pooling ops, for a result of `shape`."""
    return *zip(*window), shape[-len(window) :]


def gather_windows(grad: Value, window: Window, shape: Shape, places: Value | None = None) -> Value:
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
            hit = hit & place_of(displacements, window).to(torch.int32).eq(places.pad_all(widths).reshape(split))
        total = total + grad.pad_all(widths).reshape(split).widen().where(hit, 0)
    total = total.reshape((*grad.shape[:first], *(count * w[1] for count, w in zip(groups, window))))
    for axis in range(first, grad.rank):
        total = total.slice(axis, 0, shape[axis])
    return total


# Adaptive windows, whose lengths differ


def adaptive_ranges(like: Value, axis: int, rank: int, count: Size, extent: Size) -> tuple[Value, Value]:
    """Where each of `count` windows over `extent` elements starts, and its length.

    With the two swapped, it gives the windows that hold each element.
    """
    scaled = like.program.iota(count, axis, rank) * extent
    start = scaled.apply("floor_divide", count)
    return start, (scaled + plain(extent + count - 1)).apply("floor_divide", count) - start


def even_window(rank: int, pooled: Shape, source: Shape) -> Window | None:
    """What adaptive windows come to, if they are all alike."""
    if 0 in pooled or 0 in source:
        raise Unsupported("an empty image")
    pairs = list(zip(source[-rank:], pooled[-rank:]))
    even = all(isinstance(n, int) and isinstance(count, int) and n % count == 0 for n, count in pairs)
    return window_of(rank, [n // count for n, count in pairs]) if even else None


@dataclass(frozen=True)
class Tiles:
    """A tensor in which each pooled axis has become two: the windows, and the elements of one."""

    terms: Value
    inside: Value  # false past the end of a shorter window
    coordinates: list[Value]  # of each term, along each pooled axis

    @property
    def axes(self) -> range:
        return range(self.terms.rank - 2 * len(self.coordinates) + 1, self.terms.rank, 2)


def adaptive_tiles(x: Value, rank: int, shape: Shape) -> Tiles:
    """The windows over `x` of a result of `shape`."""
    even, coordinates = even_window(rank, shape, x.shape), []
    inside, split = x.program.full((), True, torch.bool), list(shape[:-rank])
    for i, (count, extent) in enumerate(zip(shape[-rank:], x.shape[-rank:])):
        start, length = adaptive_ranges(x, 2 * i, 2 * rank, count, extent)
        longest = even[i][0] if even else floor_div(extent + 2 * count - 2, count)
        step = x.program.iota(longest, 2 * i + 1, 2 * rank)
        coordinates.append((start + step).apply("minimum", extent - 1))
        inside, split = inside & (step < length), [*split, count, longest]
    indices = [None] * (x.rank - rank) + coordinates
    return Tiles(x.reshape(split) if even else x.derive("index", indices, wrap=False, shape=split), inside, coordinates)
