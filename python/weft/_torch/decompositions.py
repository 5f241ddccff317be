"""Which ops PyTorch breaks up while it traces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.utils._pytree import tree_leaves

from weft._torch.distributions import DISTRIBUTIONS
from weft._torch.nodes import obstacle, runs_on
from weft._torch.ops.table import translation_of
from weft._torch.program import compute_type
from weft._torch.sizes import may_overlap

aten = torch.ops.aten

# By name, since releases of PyTorch differ in which they have.
_ADDED = """
    native_layer_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_with_update_functional
    _batch_norm_no_update batch_norm_backward leaky_relu hardtanh elu linalg_vector_norm dist addmv tril_indices
    triu_indices rrelu_with_noise_backward softshrink_backward hardshrink_backward permute_copy narrow_copy
    unbind_copy view_copy upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    as_strided_copy grid_sampler_2d
""".split()
# Library calls, which their decompositions would spell out.
_REMOVED = """
    _scaled_dot_product_flash_attention_for_cpu baddbmm _euclidean_dist _embedding_bag _fused_moving_avg_obs_fq_helper
    view_as_complex
""".split()


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    """Ends in a scatter of one value a row into zeros, whose row sums are known without summing."""
    counted, mean, axis = target != ignored, 1, min(x.dim() - 1, 1)
    target = torch.where(counted, target, 0).long()
    grad = -grad / total_weight if reduction == mean else -grad
    grad = grad if weight is None else grad * weight[target.reshape(-1)].reshape(target.shape)
    zeros = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return zeros.scatter(axis, target.unsqueeze(axis), torch.where(counted, grad, 0).unsqueeze(axis))


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, c: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's own has `as_strided` in it on the CPU."""
    wide = x.to(compute_type(x.dtype)).reshape(n, groups, c // groups, area)
    variance, mean = torch.var_mean(wide, (2, 3), correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    result, column = ((wide - mean) * rstd).reshape(x.shape), [c] + [1] * (x.dim() - 2)
    result = result if weight is None else result * weight.reshape(column)
    result = result if bias is None else result + bias.reshape(column)
    return result.to(x.dtype), mean.reshape(n, groups).to(x.dtype), rstd.reshape(n, groups).to(x.dtype)


def _weight_norm(x: Tensor, gain: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """PyTorch's own reduces a vector over no axes, which means all of them."""
    wide, axes = x.to(compute_type(x.dtype)), [axis for axis in range(x.dim()) if axis != dim]
    norm = torch.linalg.vector_norm(wide, dim=axes, keepdim=True) if axes else wide.abs()
    return (wide * (gain.reshape(norm.shape) / norm)).to(x.dtype), norm.reshape(gain.shape)


def _norms(tensors: Sequence[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    """The gradient of `index_fill` calls it. PyTorch traces it on zeros, and so expects a single element."""
    return aten._unique2(x, sorted, return_inverse)[:2]


def _on_own_memory(op: Callable[..., Tensor], x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """These ops are traced with the strides of their first operand, even if it is a broadcast."""
    return op(x.contiguous(), *arguments, **keywords) if may_overlap(x) else NotImplemented


def _without_alpha(op: Callable[..., Tensor], x: Any, y: Any, *, alpha: Any = None) -> Any:
    """PyTorch loses `alpha` when it turns a Python float that changes between calls into a tensor."""
    symbolic = isinstance(x, torch.SymFloat) or isinstance(y, torch.SymFloat)
    # With a float for a factor, a tensor of integers cannot wrap.
    return op(x, y * (alpha * 1.0)) if symbolic and alpha is not None else NotImplemented


def _only_for_weft(decompose: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Leaves an op whole if PyTorch is going to run it."""
    tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
    devices = [tensor.device for tensor in tensors] or [keywords.get("device") or torch.device("cpu")]
    if any(map(runs_on, devices)) and not any(map(obstacle, tensors)):
        return decompose(*arguments, **keywords)
    return NotImplemented


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = dict(core_aten_decompositions())
    table |= get_decompositions([getattr(aten, name) for name in _ADDED if hasattr(aten, name)])
    table = {op: f for op, f in table.items() if not translation_of(op) and op.overloadpacket.__name__ not in _REMOVED}
    table |= DISTRIBUTIONS | {
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten.native_group_norm.default: _group_norm,
        aten._weight_norm_interface.default: _weight_norm,
        aten._foreach_norm.Scalar: _norms,
        aten._unique.default: _unique,
    }
    for op in aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default, aten.copy.default:
        table[op] = functools.partial(_on_own_memory, op)
    table = {op: functools.partial(_only_for_weft, decompose) for op, decompose in table.items()}
    return table | {op: functools.partial(_without_alpha, op) for op in (aten.add.Tensor, aten.sub.Tensor)}
