"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from weft._torch.ops.table import Op, translates
from weft._torch.program import Operand, Value, compute_type
from weft._torch.sizes import product

Dims: TypeAlias = int | Sequence[int] | None


def over(x: Value, dims: Dims) -> tuple[Value, list[int]]:
    """The operand, with at least one axis, and the axes to reduce. No axes means all."""
    x = x if x.rank else x.reshape([1])
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return x, sorted(x.axis(dim) for dim in dims)


def _accumulated(op: Op, x: Value) -> Value:
    return x.to(op.dtype).to(compute_type(op.dtype) if op.dtype.is_floating_point else torch.int64)


def _reduction(names: str, reduce: Callable[[Op, Value, list[int]], Any]) -> None:
    @translates(names)
    def translate(op: Op, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Any:
        return reduce(op, *over(x, dim))


def _truth(name: str, x: Value, axes: Sequence[int]) -> Value:
    return x.to(torch.bool).reduce(name, axes)


def _place(name: str, x: Value, axes: Sequence[int]) -> Value:
    if len(axes) > 1:
        x, axes = x.reshape([product(x.shape)]), [0]
    return x.reduce(name, axes, torch.int64)


_reduction("sum prims.sum", lambda op, x, axes: _accumulated(op, x).sum(axes))
_reduction("prod prims.prod", lambda op, x, axes: _accumulated(op, x).reduce("prod", axes))
_reduction("mean", lambda op, x, axes: _accumulated(op, x).reduce("mean", axes))
_reduction("logsumexp", lambda op, x, axes: _accumulated(op, x).reduce("logsumexp", axes))
_reduction("amax max.default prims.amax", lambda op, x, axes: x.reduce("max", axes))
_reduction("amin min.default prims.amin", lambda op, x, axes: x.reduce("min", axes))
_reduction("argmax", lambda op, x, axes: _place("argmax", x, axes))
_reduction("argmin", lambda op, x, axes: _place("argmin", x, axes))
_reduction("max.dim", lambda op, x, axes: (x.reduce("max", axes), _place("argmax", x, axes)))
_reduction("min.dim", lambda op, x, axes: (x.reduce("min", axes), _place("argmin", x, axes)))


@translates("any")
def any_(op: Op, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return x.to(torch.bool) if dim == [] else _truth("any", *over(x, dim))


@translates("all")
def all_(op: Op, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return x.to(torch.bool) if dim == [] else _truth("all", *over(x, dim))


@translates("var_mean.correction")
def var_mean(op: Op, x: Value, dim: Dims = None, *, correction: Operand = None, keepdim: bool = False) -> list[Value]:
    x, axes = over(x.widen(), dim)
    result = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)], x.dtype
    correction = 1 if correction is None else correction
    ddof = int(correction) if correction in (0, 1) else 0
    variance, mean = op.program.emit_several("var_mean", [result, result], x, axis=axes, keepdims=True, ddof=ddof)
    if correction != ddof:
        count = x.like(product([x.shape[axis] for axis in axes]))
        variance = variance * (count / (count - correction).apply("maximum", 0))
    return [variance, mean]


# Two forms of `var_mean` that `rewrites` chooses between. They differ in the mean of elements that are not all finite.


def running_moments(x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Eager updates the mean step by step, so any step after an infinity makes it NaN."""
    return torch.ops.aten.var_mean.correction(x, *arguments, **keywords)


def summed_moments(x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """The mean is a sum, so an infinity stays."""
    return torch.ops.aten.var_mean.correction(x, *arguments, **keywords)


def _unless_special(mean: Value, x: Value, specials: Value, axes: Sequence[int]) -> Value:
    """The sum of `specials` over the elements of `x` that are not finite, or `mean` if there are none."""
    total = specials.where(~x.program.map("isfinite", x, dtype=torch.bool), 0).sum(axes)
    return mean.where(total.eq(0), total)


@translates(running_moments)
def _running_moments(op: Op, x: Value, dim: Dims = None, **keywords: Any) -> list[Value]:
    variance, mean = var_mean(op, x, dim, **keywords)
    x, axes = over(x.widen(), dim)
    if op.on_gpu:
        # Which element comes last depends on the shape of eager's launch, so all count as followed by another.
        return [variance, mean if all(x.shape[axis] == 1 for axis in axes) else mean + (mean - mean)]
    last = x
    for axis in axes:
        last = last.where(op.program.iota(x.shape[axis], axis, x.rank).eq(x.shape[axis] - 1), math.nan)
    return [variance, _unless_special(mean, x, last, axes)]


@translates(summed_moments)
def _summed_moments(op: Op, x: Value, dim: Dims = None, **keywords: Any) -> list[Value]:
    variance, mean = var_mean(op, x, dim, **keywords)
    x, axes = over(x.widen(), dim)
    return [variance, _unless_special(mean, x, x, axes)]


@translates("var.correction")
def var(op: Op, x: Value, dim: Dims = None, *, correction: Operand = None, keepdim: bool = False) -> Value:
    return var_mean(op, x, dim, correction=correction)[0]


@translates("prims.var")
def prims_var(op: Op, x: Value, dims: Dims, correction: Operand = 1, **_: Any) -> Value:
    return var(op, x, dims, correction=correction)


@translates("cumsum.default")
def cumsum(op: Op, x: Value, dim: int, **_: Any) -> Value:
    x, axes = over(_accumulated(op, x), dim)
    return x.derive("cumsum", axes[0])


@translates("cumprod.default")
def cumprod(op: Op, x: Value, dim: int, **_: Any) -> Value:
    x, axes = over(_accumulated(op, x), dim)
    return x.derive("cumprod", axes[0])


@translates("logcumsumexp.default")
def logcumsumexp(op: Op, x: Value, dim: int) -> Value:
    x, (axis,) = over(x.widen(), dim)
    terms = [x, op.program.full(x.shape, 1, x.dtype)]
    top, total = (op.program.emit("scan", x.shape, x.dtype, "max_sum_exp", terms, axis, part) for part in range(2))
    return (top + total.apply("log")).where(top.apply("abs") < math.inf, top)


def _running(name: str, x: Value, dim: int) -> list[Value]:
    """The extreme so far, and the last place that holds it."""
    x, (axis,) = over(x, dim)
    extreme = x.derive(name, axis)
    places = x.program.iota(x.shape[axis], axis, x.rank).where(x.eq(extreme) | x.ne(x), 0)
    return [extreme, places.derive("cummax", axis)]


translates("cummax.default")(lambda op, x, dim: _running("cummax", x, dim))
translates("cummin.default")(lambda op, x, dim: _running("cummin", x, dim))


@translates("_softmax")
def softmax(op: Op, x: Value, dim: int, half_to_float: bool) -> Value:
    x, axes = over(x.widen(), dim)
    return x.derive("softmax", axes[0])


@translates("_safe_softmax")
def safe_softmax(op: Op, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x, axes = over(x.to(op.dtype).widen(), dim)
    return softmax(op, x, dim, False).where(x.reduce("max", axes).ne(-math.inf), 0)


@translates("_log_softmax")
def log_softmax(op: Op, x: Value, dim: int, half_to_float: bool) -> Value:
    x, axes = over(x.widen(), dim)
    return x.derive("log_softmax", axes[0])


@translates("_softmax_backward_data")
def softmax_backward(op: Op, grad: Value, output: Value, dim: int, input_dtype: torch.dtype) -> Value:
    weighted, axes = over(grad.widen() * output, dim)
    return (grad.widen() - weighted.sum(axes)) * output


@translates("_log_softmax_backward_data")
def log_softmax_backward(op: Op, grad: Value, output: Value, dim: int, input_dtype: torch.dtype) -> Value:
    wide, axes = over(grad.widen(), dim)
    total = grad.sum(axes) if grad.lone else wide.sum(axes)
    return wide - output.widen().apply("exp") * total
