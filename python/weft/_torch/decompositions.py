"""Which ops PyTorch breaks up while it traces."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, sym_eq
from torch.utils._pytree import tree_leaves

from weft._torch import norms
from weft._torch.corrections import CORRECTIONS
from weft._torch.distributions import DISTRIBUTIONS
from weft._torch.nodes import obstacle, runs_on
from weft._torch.ops.table import translation_of
from weft._torch.program import compute_type
from weft._torch.refusals import is_refused, require_probabilities
from weft._torch.resampling import RESIZES, grid_sample
from weft._torch.sizes import may_overlap

aten = torch.ops.aten

# By name, since releases of PyTorch differ in which they have.
_BATCH_NORMS = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update
""".split()
_ADDED = """
    native_layer_norm batch_norm_backward leaky_relu hardtanh elu linalg_vector_norm dist addmv tril_indices
    triu_indices rrelu_with_noise_backward permute_copy narrow_copy unbind_copy view_copy as_strided_copy
""".split()
# Library calls, which their decompositions would spell out.
_REMOVED = """
    _scaled_dot_product_flash_attention_for_cpu baddbmm _euclidean_dist _embedding_bag _fused_moving_avg_obs_fq_helper
""".split()
_IMAGE_OPS = """
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d max_unpool2d channel_shuffle
""".split()
_MOST_CANDIDATES = 128  # that `isin` compares with each element; eager's sort is quicker for many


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


def _binary_cross_entropy(stock: Callable[..., Tensor], x: Tensor, target: Tensor, *arguments: Any) -> Tensor:
    require_probabilities("binary_cross_entropy", x, target)
    return stock(x, target, *arguments)


def _isin(x: Any, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    """PyTorch's own searches a sorted list, in which NaN hides other candidates."""
    if not isinstance(x, Tensor) or not guard_or_false(candidates.numel() <= _MOST_CANDIDATES):
        return NotImplemented
    dtype = torch.result_type(x, candidates)
    found = (x.to(dtype).unsqueeze(-1) == candidates.to(dtype).flatten()).any(-1).contiguous()
    return ~found if invert else found


def _is_at_most(x: Tensor, limit: float) -> Tensor:
    """Only the GPU's kernel rounds the limit to a narrow float."""
    if not x.is_floating_point():
        return x.le(torch.sym_int(limit))
    return (x if x.is_cuda else x.to(compute_type(x.dtype))) <= limit


def _threshold(x: Tensor, limit: float, value: float) -> Tensor:
    return torch.where(_is_at_most(x, limit), x.new_full((), value), x)


def _threshold_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(_is_at_most(x, limit), 0, grad)


def _shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, grad)


def _soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """PyTorch's own subtracts a sigmoid from 1, which loses small gradients."""
    power, mean = (-target * x.to(compute_type(x.dtype))).exp(), 1
    slope = -target * power / (1 + power) * grad
    return (slope / x.numel() if reduction == mean else slope).to(x.dtype)


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    """PyTorch's own turns NaN into 0."""
    wide = x.to(compute_type(x.dtype))
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return torch.where((wide < low) | (wide > 1 - low), outside, grad / (wide * (1 - wide))).to(x.dtype)


def _linspace(stock: Callable[..., Tensor], *arguments: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """For integers, each of eager's kernels rounds the ends and the step in its own way."""
    return stock(*arguments, dtype=dtype, **options) if dtype is None or dtype.is_floating_point else NotImplemented


def _keeping_channels_last(stock: Callable[..., Tensor], x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Only the CPU's kernels of these ops do."""
    result = stock(x, *arguments, **keywords)
    return result if x.is_cuda else result.contiguous(memory_format=suggest_memory_format(x))


def _log_sigmoid(stock: Callable[..., Any], x: Tensor, **keywords: Any) -> Any:
    """The CPU's kernel gives a contiguous result."""
    return stock(x if x.is_cuda else x.contiguous(), **keywords)


def _norms(tensors: Sequence[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    """The gradient of `index_fill` calls it. PyTorch traces it on zeros, and so expects a single element."""
    return aten._unique2(x, sorted, return_inverse)[:2]


def _select(x: Tensor, dim: int, index: int) -> Any:
    """Tracing does not check the index."""
    if guard_or_false(index >= x.shape[dim]) or guard_or_false(index < -x.shape[dim]):
        raise IndexError(f"select(): index {index} is out of range for a tensor of size {x.shape} at dimension {dim}")
    return NotImplemented


def _view_scatter(op: Any, view: Callable[..., Tensor], x: Tensor, source: Tensor, *arguments: Any) -> Any:
    """Tracing does not check that the view exists and that `source` fits it."""
    shape = view(x, *arguments).shape
    if not free_unbacked_symbols([shape, source.shape]):
        torch._check(sym_eq(shape, source.shape), lambda: f"{op} expected src of size {shape}, but got {source.shape}")
    return _on_own_memory(op, x, source, *arguments)


def _on_own_memory(op: Callable[..., Tensor], x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """These ops are traced with the strides of their first operand, even if it is a broadcast."""
    return op(x.contiguous(), *arguments, **keywords) if may_overlap(x) else NotImplemented


def _without_alpha(op: Callable[..., Tensor], x: Any, y: Any, *, alpha: Any = None) -> Any:
    """PyTorch loses `alpha` when it turns a Python float that changes between calls into a tensor."""
    symbolic = isinstance(x, torch.SymFloat) or isinstance(y, torch.SymFloat)
    # With a float for a factor, a tensor of integers cannot wrap.
    return op(x, y * (alpha * 1.0)) if symbolic and alpha is not None else NotImplemented


def _only_for_weft(op: Any, decompose: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Leaves an op whole if PyTorch is going to run it, or to refuse it."""
    tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
    devices = [tensor.device for tensor in tensors] or [keywords.get("device") or torch.device("cpu")]
    if any(map(runs_on, devices)) and not any(map(obstacle, tensors)) and not is_refused(op, arguments, keywords):
        return decompose(*arguments, **keywords)
    return NotImplemented


@functools.cache
def decompositions(fallback_random: bool) -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = dict(core_aten_decompositions())
    table |= get_decompositions([getattr(aten, name) for name in _BATCH_NORMS + _ADDED if hasattr(aten, name)])
    table = {op: f for op, f in table.items() if not translation_of(op) and op.overloadpacket.__name__ not in _REMOVED}
    table |= DISTRIBUTIONS | {
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten.native_group_norm.default: norms.group_norm,
        aten._weight_norm_interface.default: norms.weight_norm,
        aten._foreach_norm.Scalar: _norms,
        aten._unique.default: _unique,
        aten.grid_sampler_2d.default: grid_sample,
        aten.soft_margin_loss_backward.default: _soft_margin_loss_backward,
        aten.logit_backward.default: _logit_backward,
        aten.isin.Tensor_Tensor: _isin,
        aten.isin.Scalar_Tensor: _isin,
        aten.threshold.default: _threshold,
        aten.threshold_backward.default: _threshold_backward,
        aten.hardshrink_backward.default: _shrink_backward,
        aten.softshrink_backward.default: _shrink_backward,
    }
    if fallback_random:
        table = {op: f for op, f in table.items() if torch.Tag.nondeterministic_seeded not in op.tags}
    # These take the decomposition that they amend.
    amendments: dict[str, Callable[..., Any]] = {
        "binary_cross_entropy": _binary_cross_entropy,
        **dict.fromkeys(["linspace", "logspace"], _linspace),
        **dict.fromkeys(["native_layer_norm", "native_group_norm"], norms.row_norm),
        "_fused_rms_norm": norms.rms_norm,
        "log_sigmoid_forward": _log_sigmoid,
        **dict.fromkeys(_IMAGE_OPS, _keeping_channels_last),
    }
    for op, decompose in table.items():
        if amend := amendments.get(op.overloadpacket.__name__):
            table[op] = functools.partial(amend, decompose)
        elif op.overloadpacket.__name__ in _BATCH_NORMS:
            table[op] = functools.partial(norms.batch_norm, op, decompose)
    # Inference mode skips the dispatch to autograd, where the corrections act.
    table |= {op: correction for op, correction in CORRECTIONS.items() if op in RESIZES or "margin" in str(op)}
    for view in aten.slice, aten.select, aten.diagonal:
        scatter = getattr(aten, f"{view.__name__}_scatter").default
        table[scatter] = functools.partial(_view_scatter, scatter, view)
    table[aten.copy.default] = functools.partial(_on_own_memory, aten.copy.default)
    table = {op: functools.partial(_only_for_weft, op, decompose) for op, decompose in table.items()}
    table[aten.select.int] = _select
    return table | {op: functools.partial(_without_alpha, op) for op in (aten.add.Tensor, aten.sub.Tensor)}
