"""Decompositions of the norms.

Equal formulas differ where an operand is infinite, so each follows the one in eager's kernel for the same device.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false

from weft._torch.program import compute_type
from weft._torch.sizes import dense_order, shape_of, strides_of

Decomposition = Callable[..., Any]

_RMS_VECTOR = 4  # elements that the GPU's faster kernel for RMS norms reads at once


def _folded(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`(x - mean) * scale + bias` as one multiply-add. An infinite scale gives NaN where `x` has the mean's sign."""
    return torch.addcmul(-mean * scale if bias is None else torch.addcmul(bias, -mean, scale), x, scale)


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, c: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's own has `as_strided` in it on the CPU."""
    wide = x.to(compute_type(x.dtype)).reshape(n, groups, c // groups, area)
    variance, mean = torch.var_mean(wide, (2, 3), correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    weight, bias = (item if item is None else item.reshape(1, groups, c // groups, 1) for item in (weight, bias))
    if weight is not None and not (x.is_cuda and guard_or_false(area == 1)):
        result = _folded(wide, mean, rstd * weight, bias)
    else:
        result = (wide - mean) * rstd
        result = result if weight is None else result * weight
        result = result if bias is None else result + bias
    return result.reshape(x.shape).to(x.dtype), mean.reshape(n, groups).to(x.dtype), rstd.reshape(n, groups).to(x.dtype)


def weight_norm(x: Tensor, gain: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """PyTorch's own reduces a vector over no axes, which means all of them."""
    wide, axes = x.to(compute_type(x.dtype)), [axis for axis in range(x.dim()) if axis != dim]
    norm = torch.linalg.vector_norm(wide, dim=axes, keepdim=True) if axes else wide.abs()
    return (wide * (gain.reshape(norm.shape) / norm)).to(x.dtype), norm.reshape(gain.shape)


# These take the decomposition that they amend.


def _with_wide_statistics(stock: Decomposition, x: Tensor, *arguments: Any) -> Any:
    """Beside parameters in f32, eager saves the statistics of a narrower input in f32 too."""
    is_mixed = any(isinstance(item, Tensor) and item.dtype == compute_type(x.dtype) != x.dtype for item in arguments)
    result, *statistics = stock(x.float() if is_mixed else x, *arguments)
    return result.to(x.dtype), *statistics


def row_norm(stock: Decomposition, x: Tensor, *arguments: Any) -> Any:
    """Layer and group norms. Their kernels for the GPU refuse parameters of another type."""
    if x.is_cuda and any(isinstance(item, Tensor) and item.dtype != x.dtype for item in arguments):
        return NotImplemented
    result, mean, rstd = _with_wide_statistics(stock, x, *arguments)
    # Eager updates the mean step by step, which turns an infinity into NaN. On a GPU one element takes a single step.
    is_single = x.is_cuda and guard_or_false(mean.numel() == x.numel())
    return result, mean if is_single else mean + (mean - mean), rstd


def _is_packed(x: Tensor) -> bool:
    """Whether `x` is contiguous or channels-last."""
    axes = list(range(x.dim()))
    orders = [axes, [0, *axes[2:], 1]] if x.dim() in (4, 5) else [axes]
    shape, strides = shape_of(x), strides_of(x)
    layouts = ((tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)) for order in orders)
    return any(dense_order(*layout) == axes for layout in layouts)


def batch_norm(op: Any, stock: Decomposition, x: Tensor, *arguments: Any) -> Any:
    """Also serves instance norms. The CPU's kernel folds the weight into the statistics if all tensors are packed."""
    result, *statistics = _with_wide_statistics(stock, x, *arguments)
    if not x.is_cuda and not _is_packed(x):
        return result.contiguous(memory_format=suggest_memory_format(x)), *statistics
    given = dict(zip((parameter.name for parameter in op._schema.arguments), (x, *arguments)))
    tensors = (item for item in given.values() if isinstance(item, Tensor))
    if x.is_cuda or given["weight"] is None or not all(map(_is_packed, tensors)):
        return result, *statistics
    wide, column = x.to(compute_type(x.dtype)), [-1] + [1] * (x.dim() - 2)
    vectors = (given.get(name) for name in ("weight", "bias", "running_mean", "running_var"))
    weight, bias, mean, variance = (item if item is None else item.to(wide.dtype).reshape(column) for item in vectors)
    if given.get("training", "with_update" in op.name()):
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0, keepdim=True)
    assert weight is not None and mean is not None and variance is not None
    return _folded(wide, mean, torch.rsqrt(variance + given["eps"]) * weight, bias).to(x.dtype), *statistics


def rms_norm(stock: Decomposition, x: Tensor, shape: list[int], *arguments: Any) -> Any:
    """Where the GPU's faster kernel does not apply, the other takes a variance, so an infinity makes its row NaN."""
    if not x.is_cuda or (x.dtype != torch.float64 and guard_or_false(math.prod(shape) % _RMS_VECTOR == 0)):
        return stock(x, shape, *arguments)
    wide = x.to(compute_type(x.dtype))
    result, rstd = stock(torch.addcmul(wide, wide, wide.new_zeros(())), shape, *arguments)
    return result.to(x.dtype), rstd
