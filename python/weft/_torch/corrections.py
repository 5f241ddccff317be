"""Replaces faulty decompositions that PyTorch applies above autograd, where a backend's table has no say."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx.experimental.symbolic_shapes import guard_or_false

from weft._torch.contractions import ATTENTION, attention
from weft._torch.nodes import is_ours
from weft._torch.options import Options
from weft._torch.program import compute_type
from weft._torch.refusals import is_refused
from weft._torch.resampling import RESIZES

aten = torch.ops.aten

# Losses and labels


def _hinge(margins: Tensor, counted: Tensor) -> Tensor:
    """Only a positive margin counts, so NaN adds nothing, and a margin of zero has no gradient."""
    return torch.where(counted & (margins > 0), margins, 0)


def _multi_margin_loss(
    x: Tensor, target: Tensor, p: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = 1
) -> Any:
    scores, labels = torch.atleast_2d(x.to(compute_type(x.dtype))), target.reshape(-1, 1)
    fits = scores.dim() == 2 and target.dim() <= 1 and labels.shape[0] == scores.shape[0] and scores.shape[1] > 0
    if not fits or p not in (1, 2) or not (weight is None or weight.shape == scores.shape[1:]):
        return NotImplemented
    others = torch.arange(scores.shape[1], device=x.device) != labels
    terms = _hinge(margin - scores.gather(1, labels) + scores, others) ** p
    losses = (terms if weight is None else terms * weight[labels]).mean(1)
    return [losses.reshape(target.shape), losses.mean(), losses.sum()][reduction].to(x.dtype)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Any:
    """PyTorch's own counts each label after the first negative one as class 0."""
    scores, labels = torch.atleast_2d(x.to(compute_type(x.dtype)), target)
    if scores.dim() != 2 or labels.shape != scores.shape or scores.shape[1] == 0 or target.dim() > max(x.dim(), 1):
        return NotImplemented
    classes, listed = scores.shape[1], (labels < 0).cumsum(1) == 0
    # The CPU's kernel also refuses a bad label that is not listed. The scatter reports it.
    labels = torch.where(listed if x.is_cuda else listed | (labels != -1), labels, 0)
    is_target = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) > 0
    margins = 1 - scores.gather(1, labels)[:, :, None] + scores[:, None]
    losses = _hinge(margins, listed[:, :, None] & ~is_target[:, None]).sum((1, 2)) / classes
    loss = [losses.reshape(x.shape[:-1]), losses.mean(), losses.sum()][reduction]
    return loss.to(x.dtype), is_target.to(x.dtype).reshape(target.shape)


def _one_hot(labels: Tensor, classes: int = -1) -> Any:
    """Unlike the comparison that PyTorch traces, a scatter checks the labels."""
    if guard_or_false(classes < 1):
        return NotImplemented
    torch._check(labels.dtype == torch.int64, lambda: "one_hot is only applicable to index tensor of type LongTensor.")
    return labels.new_zeros((*labels.shape, classes)).scatter(-1, labels.unsqueeze(-1), 1)


# Products. Eager divides by each factor unless one is zero. Tracing cannot ask, and so takes other formulas.


def _products_before(x: Tensor, dim: int) -> Tensor:
    ones = torch.ones_like(x.narrow(dim, 0, 1))
    return torch.cat([ones, x.narrow(dim, 0, x.shape[dim] - 1)], dim).cumprod(dim)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, dim: int | None) -> Tensor:
        result = x.prod() if dim is None else x.prod(dim, True)
        context.save_for_backward(x, result)
        context.dim = dim
        return result

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, result = context.saved_tensors
        factors, dim = (x.flatten(), 0) if context.dim is None else (x, context.dim)
        others = _products_before(factors, dim) * _products_before(factors.flip(dim), dim).flip(dim)
        zeros = (x == 0).sum()
        gradient = grad * torch.where(zeros == 0, result / x, others.reshape(x.shape))
        return torch.where(zeros > 1, 0, gradient) if context.dim is None else gradient, None


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    if not (x.requires_grad and torch.is_grad_enabled()) or not x.dim() or guard_or_false(x.numel() == 0):
        return NotImplemented
    if torch._C._are_functorch_transforms_active():  # which cannot take a custom gradient from within an op
        return NotImplemented
    result = _Product.apply(x.to(dtype or x.dtype), dim)
    return result if dim is None or keepdim else result.squeeze(dim)


def _cumprod_backward(grad: Tensor, x: Tensor, dim: int, result: Tensor) -> Tensor:
    if not x.dim() or guard_or_false(x.numel() == 0) or guard_or_false(x.shape[dim] == 1):
        return grad
    zeros = (x == 0).cumsum(dim)
    is_first_zero = (x == 0) & (zeros == 1)
    before = torch.where(zeros == 0, result * grad, 0).flip(dim).cumsum(dim).flip(dim) / x
    # The first zero's gradient comes from the results up to the second. Later factors have none.
    following = torch.where((zeros == 1) & ~is_first_zero, x, 1).cumprod(dim)
    at_zero = (following * torch.where(zeros == 1, grad, 0)).sum(dim, True) * _products_before(x, dim)
    return torch.where(zeros == 0, before, torch.where(is_first_zero, at_zero, 0))


# Activations


def _whole(*_: Any, **__: Any) -> Any:
    """Keeps the op's own gradient, which that of its decomposition is not."""
    return NotImplemented


# Each may return `NotImplemented`, for the op as eager has it.
CORRECTIONS: dict[Any, Callable[..., Any]] = RESIZES | {
    aten.multi_margin_loss.default: _multi_margin_loss,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    aten.one_hot.default: _one_hot,
    aten.prod.default: _prod,
    aten.prod.dim_int: _prod,
    aten.cumprod_backward.default: _cumprod_backward,
    aten.hardshrink.default: _whole,
    aten.softshrink.default: _whole,
}


def _stock_key(op: Any) -> DispatchKey:
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd)
    return DispatchKey.CompositeImplicitAutograd if is_composite else DispatchKey.Autograd


def _dispatch(op: Any, correct: Callable[..., Any], x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    if is_ours(x) and not is_refused(op, (x, *arguments), keywords):
        if (result := correct(x, *arguments, **keywords)) is not NotImplemented:
            return result
    elif op._overloadname == "vec":  # it only finds the size, and eager's cannot take a symbolic one
        return correct(x, *arguments, **keywords)
    return op._op_dk(_stock_key(op), x, *arguments, **keywords)


@contextlib.contextmanager
def corrected_decompositions(options: Options) -> Iterator[None]:
    corrections = CORRECTIONS | {ATTENTION: functools.partial(attention, any_size=options.batch_invariant)}
    with contextlib.ExitStack() as stack:
        for op, correct in corrections.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels))
            op._dispatch_cache.clear()
            op.py_kernels.pop(DispatchKey.CompositeImplicitAutograd, None)
            op.py_kernels.update(
                dict.fromkeys([DispatchKey.Autograd, _stock_key(op)], functools.partial(_dispatch, op, correct))
            )
        yield
