"""Decompositions of random ops into `rand_like` and `randn_like`.

Parameters that are out of range leave the op to PyTorch, which raises its own error.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_expandable_to

from weft._torch.program import compute_type
from weft._torch.refusals import require_probabilities

aten = torch.ops.aten


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) >= p  # a narrower draw would skew the rate
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _bernoulli(x: Tensor, p: Any = None, *, generator: Any = None) -> Any:
    if generator is not None or (isinstance(p, int | float) and not 0 <= p <= 1):
        return NotImplemented
    p, layout = (x, torch.contiguous_format) if p is None else (p, torch.preserve_format)
    if isinstance(p, Tensor):
        if not p.is_floating_point() or not is_expandable_to(p.shape, x.shape) or (p.dim() and p.device != x.device):
            return NotImplemented
        require_probabilities("bernoulli", p)
    return (torch.rand_like(x, dtype=torch.float32, memory_format=layout) < p).to(x.dtype)


def _draw(formula: Callable[..., Tensor | None], x: Tensor, *parameters: Any, generator: Any = None) -> Any:
    """`formula` draws a tensor like `x`, in the type of arithmetic on it."""
    result = formula(x, *parameters) if generator is None and x.is_floating_point() else None
    return NotImplemented if result is None else result.to(x.dtype)


def _unit(x: Tensor) -> Tensor:
    return torch.rand_like(x, dtype=compute_type(x.dtype))


def _uniform(x: Tensor, low: float = 0, high: float = 1) -> Tensor | None:
    limit = torch.finfo(x.dtype).max
    if not (-limit <= low <= high <= limit and high - low <= limit):
        return None
    result = (_unit(x) * (high - low) + low).to(x.dtype)
    return result.masked_fill(result == high, low)  # rounding must not reach the open end


def _normal(x: Tensor, mean: float | Tensor = 0, std: float = 1) -> Tensor | None:
    return torch.randn_like(x, dtype=compute_type(x.dtype)) * std + mean if std >= 0 else None


def _log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Tensor | None:
    return (torch.randn_like(x, dtype=compute_type(x.dtype)) * std + mean).exp() if std > 0 else None


def _exponential(x: Tensor, rate: float = 1) -> Tensor | None:
    """Never zero, since samplers divide by it or take its logarithm."""
    least = torch.finfo(compute_type(x.dtype)).eps / 2
    return (-_unit(x).clamp_min(least)).log1p() / -rate if rate > 0 else None


def _geometric(x: Tensor, p: float) -> Tensor | None:
    return ((-_unit(x)).log1p() / math.log1p(-p)).floor() + 1 if 0 < p < 1 else None


def _cauchy(x: Tensor, median: float = 0, sigma: float = 1) -> Tensor | None:
    return ((_unit(x) - 0.5) * math.pi).tan() * sigma + median if sigma > 0 else None


def _normal_around(mean: Tensor, std: float = 1, *, generator: Any = None) -> Any:
    return _draw(_normal, mean.new_empty(mean.shape), mean, std, generator=generator)


def _new_normal(mean: float, std: float, size: Any, *, generator: Any = None, **options: Any) -> Any:
    return _draw(_normal, torch.empty(size, **options), mean, std, generator=generator)


DISTRIBUTIONS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    aten.uniform.default: functools.partial(_draw, _uniform),
    aten.normal_functional.default: functools.partial(_draw, _normal),
    aten.normal.Tensor_float: _normal_around,
    aten.normal.float_float: _new_normal,
    aten.log_normal.default: functools.partial(_draw, _log_normal),
    aten.exponential.default: functools.partial(_draw, _exponential),
    aten.geometric.default: functools.partial(_draw, _geometric),
    aten.cauchy.default: functools.partial(_draw, _cauchy),
}
