"""Average pooling."""

import math
from typing import Any

import torch

from weft._torch.ops.table import Op, Unsupported, translates
from weft._torch.ops.windows import (
    Window,
    adaptive_ranges,
    adaptive_tiles,
    even_window,
    gather_windows,
    is_small,
    is_static,
    settings,
    window_of,
)
from weft._torch.program import Value, compute_type
from weft._torch.sizes import Shape, Size


def _plain_window(rank: int, pooled: Value | Op, size: Any, stride: Any, padding: Any) -> Window:
    """The window of an average, if Weft has a way to sum it."""
    window = window_of(rank, size, stride, padding)
    if not is_static(window) or not pooled.dtype.is_floating_point:
        raise Unsupported("a symbolic window, or an average of integers")
    window = [(n, n if count == 1 else s, p, 1) for (n, s, p, _), count in zip(window, pooled.shape[-rank:])]
    if not is_small(window) and any(w[0] != w[1] for w in window):
        raise Unsupported("large windows that overlap or leave gaps")
    return window


def _sum_windows(x: Value, window: Window, shape: Shape) -> Value:
    wide = compute_type(x.dtype)
    return x.derive("sum_pool", *settings(window, shape), wide, shape=shape, dtype=wide)


def _divided(sums: Value, window: Window, source: Shape, ceil: bool, with_padding: bool, divisor: Size) -> Value:
    """`sums`, each over the number of elements in its window."""
    count: Any = math.prod(size for size, *_ in window)
    if ceil or (not with_padding and any(padding for _, _, padding, _ in window)):
        pooled, arguments = sums.shape[-len(window) :], settings(window, sums.shape)
        count = sums.program.emit("window_counts", pooled, torch.int64, source, *arguments, with_padding)
    return sums * (1 / sums.like(count if divisor is None else divisor))


def _adaptive_sum(x: Value, rank: int, shape: Shape) -> Value:
    tiles = adaptive_tiles(x, rank, shape)
    return tiles.terms.widen().where(tiles.inside, 0).sum(tiles.axes).reshape(shape)


def _adaptive_divided(sums: Value, rank: int, source: Shape) -> Value:
    axes = range(sums.rank - rank, sums.rank)
    lengths = [sums.like(adaptive_ranges(sums, a, sums.rank, sums.shape[a], source[a])[1]) for a in axes]
    return sums * (1 / math.prod(lengths[1:], start=lengths[0]))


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
        return gather_windows(_divided(grad.widen(), window, op.shape, *counting), window, op.shape)

    @translates(f"_adaptive_avg_pool{rank}d.default")
    def adaptive(op: Op, x: Value, output_size: Any) -> Value:
        window = even_window(rank, op.shape, x.shape)
        sums = _sum_windows(x, window, op.shape) if window else _adaptive_sum(x, rank, op.shape)
        return _adaptive_divided(sums, rank, x.shape)

    @translates(f"_adaptive_avg_pool{rank}d_backward.default")
    def adaptive_backward(op: Op, grad: Value, x: Value) -> Value:
        window = even_window(rank, grad.shape, op.shape)
        shares = _adaptive_divided(grad.widen(), rank, op.shape)
        return gather_windows(shares, window, op.shape) if window else _adaptive_sum(shares, rank, op.shape)


_averages(2)
_averages(3)
