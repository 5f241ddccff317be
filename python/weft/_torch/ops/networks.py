"""Layers of neural networks that are written here, not decomposed: that traces faster and saves less.

The plain functions are nodes that `rewrites` puts into the graph. Their bodies run on fake tensors, and under
compiled autograd, which takes no calls of methods.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from weft._torch.ops.table import Op, translates
from weft._torch.program import Value
from weft._torch.sizes import Size, floor_div, product

aten = torch.ops.aten

# Normalisation


def _share(like: Value, count: Size) -> Value:
    return like.like(1 / max(count, 1)) if isinstance(count, int) else 1 / like.like(count)


def _expanded_backward(
    scaled: Value, x: Value, mean: Value, rstd: Value, total: Value, weighted: Value, share: Value
) -> Value:
    """The input's gradient as `scaled + slope * x + offset`, which is NaN wherever two infinite terms cancel.

    `scaled` is the result's gradient times the weight and `rstd`. `total` sums the gradient times the weight, and
    `weighted` sums that times `x`.
    """
    slope = total.fma(mean, -weighted) * rstd * rstd * rstd * share
    return scaled + x.fma(slope, (-slope).fma(mean, -(total * rstd * share)))


@translates("native_layer_norm_backward")
def layer_norm_backward(
    op: Op, grad: Value, x: Value, shape: Sequence[Size], mean: Value, rstd: Value, weight: Value | None, *_: Any
) -> list[Value]:
    grad, split = grad.widen(), x.rank - len(shape)
    column = x.shape[:split] + (1,) * len(shape)
    x, axes = grad.like(x), range(split, x.rank)
    mean, rstd = (grad.like(statistic).reshape(column) for statistic in (mean, rstd))
    normalized = (x - mean) * rstd
    scaled = grad if weight is None else grad * weight
    if op.on_gpu:
        result = (scaled - scaled.reduce("mean", axes) - normalized * (scaled * normalized).reduce("mean", axes)) * rstd
    else:
        sums = scaled.sum(axes), (scaled * x).sum(axes)
        result = _expanded_backward(scaled * rstd, x, mean, rstd, *sums, _share(grad, product(shape)))
    return [result, *(part.sum(range(split)) for part in (grad * normalized, grad))]


@translates("native_group_norm_backward")
def group_norm_backward(
    op: Op,
    grad: Value,
    x: Value,
    mean: Value,
    rstd: Value,
    weight: Value | None,
    n: Size,
    c: Size,
    area: Size,
    groups: int,
    _: Any,
) -> list[Value]:
    shape = (n, groups, floor_div(c, groups), area)
    grad = grad.widen().reshape(shape)
    wide = grad.like(x).reshape(shape)
    mean, rstd = (grad.like(statistic).reshape((n, groups, 1, 1)) for statistic in (mean, rstd))
    # Both the channels' and the groups' sums follow from these two.
    total, weighted = grad.sum([3]), (grad * wide).sum([3])
    scale = grad.like(1) if weight is None else grad.like(weight).reshape((*shape[1:3], 1))
    sums = (total * scale).sum([2]), (weighted * scale).sum([2])
    result = _expanded_backward(grad * (rstd * scale), wide, mean, rstd, *sums, _share(grad, shape[2] * area))
    return [result.reshape(x.shape), ((-total).fma(mean, weighted) * rstd).sum([0]), total.sum([0])]


@translates("native_batch_norm_backward")
def batch_norm_backward(
    op: Op,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    rstd: Value,
    train: bool,
    eps: float,
    _: Any,
) -> list[Value]:
    grad, axes = grad.widen(), [0, *range(2, x.rank)]
    if not train:
        mean, rstd = running_mean, (grad.like(running_var) + eps).apply("rsqrt")
    mean, rstd = (grad.like(vector).along(1, x.rank) for vector in (mean, rstd))
    centered = grad.like(x) - mean
    total, weighted = grad.sum(axes), (grad * centered).sum(axes) * rstd
    if train:
        share = _share(grad, product([x.shape[axis] for axis in axes]))
        grad = grad - total * share - centered * (weighted * rstd * share)
    return [grad * (rstd if weight is None else rstd * weight.along(1, x.rank)), weighted, total]


@translates("_weight_norm_interface_backward")
def weight_norm_backward(op: Op, grad: Value, x: Value, gain: Value, norm: Value, dim: int) -> list[Value]:
    grad, axes = grad.widen(), [axis for axis in range(x.rank) if axis != dim]
    inverse = 1 / grad.like(norm).along(dim, x.rank)
    along = (grad * x).sum(axes) * inverse
    scale, slope = inverse * gain.along(dim, x.rank), along * inverse
    # The CPU's kernel scales each term, so an infinite gain gives NaN where they have the same sign.
    return [(grad - slope * x) * scale if op.on_gpu else grad * scale - slope * scale * x, along]


# Losses


@translates("smooth_l1_loss_backward.default")
def smooth_l1_backward(op: Op, grad: Value, x: Value, target: Value, reduction: int, beta: float) -> Value:
    """PyTorch's decomposition takes the difference's sign, which turns NaN into 0."""
    grad, mean = grad.widen(), 1
    slope = ((grad.like(x) - target) / beta).apply("maximum", -1).apply("minimum", 1)
    return slope * (grad * _share(grad, product(x.shape)) if reduction == mean else grad)


# Log-softmax in two steps, so that the backward pass can redo the second alone


def softmax_statistics(x: Tensor, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The maximum, and the logarithm of the sum of the exponentials relative to it."""
    wide = aten._to_copy(x, dtype=dtype)
    maximum = aten.amax(wide, [dim], True)
    return maximum, aten.logsumexp(wide - maximum, [dim], True)


def log_softmax_from(x: Tensor, maximum: Tensor, log_sum: Tensor, dtype: torch.dtype) -> Any:
    return aten._to_copy(x - maximum - log_sum, dtype=dtype, memory_format=torch.contiguous_format)


@translates(softmax_statistics)
def _softmax_statistics(op: Op, x: Value, dim: int, dtype: torch.dtype) -> list[Value]:
    x = x.to(dtype)
    maximum = x.reduce("max", [x.axis(dim)])
    return [maximum, (x - maximum).apply("exp").sum([x.axis(dim)]).apply("log")]


@translates(log_softmax_from, cheap=True)
def _log_softmax_from(op: Op, x: Value, maximum: Value, log_sum: Value, dtype: torch.dtype) -> Value:
    return x.widen() - maximum - log_sum


# Random numbers


def _in_memory_order(shape: Sequence[Size], order: Sequence[int], draw: Callable[[list[Size]], Value]) -> Value:
    """Neighbours in memory share one round of the generator."""
    return draw([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


@translates("weft.seeded")
def seeded(op: Op, seed: Value, stream: int, distribution: str, _: Any, order: Sequence[int], dtype: Any) -> Value:
    return _in_memory_order(
        op.shape, order, lambda sizes: seed.derive(distribution, sizes, dtype, stream, shape=sizes, dtype=dtype)
    )


@translates("weft.seeded_integers")
def seeded_integers(
    op: Op, seed: Value, stream: int, low: Size, high: Size, is_wide: bool, _: Any, order: Sequence[int], dtype: Any
) -> Value:
    """A remainder favours small results, by under 2^-16 for a range of up to 2^48."""

    def word(stream: int) -> Value:
        return _in_memory_order(
            op.shape, order, lambda sizes: seed.derive("random_bits", sizes, stream, shape=sizes, dtype=torch.uint32)
        )

    bits = word(stream)
    if is_wide:
        bits = bits.to(torch.uint64).apply("left_shift", 32) | word(stream + 1)
    return bits.apply("remainder", high - low).to(torch.int64).apply("add", low)
