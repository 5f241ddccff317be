"""Special functions keep their documented accuracy, from tiny operands to huge ones."""

import math
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from harness import Context, same
from torch import Tensor, special
from weft.torch import explain

# Each function's relative error, in units of the type's epsilon.
BOUNDS = {torch.float32: 32, torch.float64: 128}


def polygamma(order: int) -> tuple[Callable, Callable]:
    """PyTorch's trigamma has only nine digits, so the reference is its zeta."""
    factor = (-1) ** (order + 1) * math.factorial(order)
    return lambda x: x.polygamma(order), lambda x: factor * special.zeta(order + 1, x)


# The function, its reference, the operands, and by how much its conditioning widens the bound.
FUNCTIONS = {
    "erfcx": (special.erfcx, special.erfcx, (-9, 1e30), lambda x: 1 + x.clamp_max(0) ** 2 / 8),
    "erfinv": (torch.erfinv, torch.erfinv, (-2, 2), lambda x: 1),
    "ndtri": (special.ndtri, special.ndtri, (-1, 2), lambda x: 1),
    "i0": (torch.i0, torch.i0, (-88, 88), lambda x: 1 + x.abs() / 16),
    "i1": (special.i1, special.i1, (-88, 88), lambda x: 1 + x.abs() / 16),
    "i0e": (special.i0e, special.i0e, (-math.inf, math.inf), lambda x: 1),
    "i1e": (special.i1e, special.i1e, (-math.inf, math.inf), lambda x: 1),
    "digamma": (torch.digamma, torch.digamma, (0, math.inf), lambda x: 1 + 1 / x.digamma().abs()),
    "trigamma": (*polygamma(1), (0, 1e20), lambda x: 1),
    "mish": (F.mish, F.mish, (-80, math.inf), lambda x: 1 - x.clamp_max(0) / 16),
    "polygamma_4": (*polygamma(4), (0, 1e20), lambda x: 1),
    "polygamma_16": (*polygamma(16), (0, 1e10), lambda x: 4),
}


def operands(dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    every_size = torch.logspace(math.log10(limits.tiny) + 1, math.log10(limits.max) - 1, 1000, dtype=torch.float64)
    near_one = 1 - torch.logspace(math.log10(limits.eps), 0, 200, dtype=torch.float64)
    x = torch.cat([every_size, near_one, torch.rand(500), torch.rand(1000) * 30, torch.tensor([0, 1, math.inf])])
    return torch.cat([x, -x]).to(dtype)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(ctx: Context, name: str, dtype: torch.dtype) -> None:
    function, reference, (low, high), conditioning = FUNCTIONS[name]
    x, limits = operands(dtype), torch.finfo(dtype)
    x = x[(x >= low) & (x <= high) & ((x != 0) | (low < 0))]
    got, want = ctx.compile(lambda x: function(x))(x.to(ctx.device)).cpu(), reference(x.double())
    finite = want.to(dtype).isfinite()
    same(got[~finite], want[~finite].to(dtype), exact=True)
    error = (got - want).abs() / (want.abs().clamp_min(limits.tiny) * limits.eps * conditioning(x.double()))
    assert error[finite].max() <= BOUNDS[dtype]


def test_gamma_functions_of_negative_numbers(ctx: Context) -> None:
    x = ctx.tensor([-0.001, -0.25, -0.5, -0.75, -1.3, -7.5, -20.999, math.nan], torch.float64)
    want = [x.digamma(), *(polygamma(order)[1](x) for order in (1, 2, 5))]
    ctx.agrees(lambda x: [x.polygamma(order) for order in (0, 1, 2, 5)], x, want=want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_poles_of_gamma_functions(ctx: Context, dtype: torch.dtype) -> None:
    x = ctx.tensor([0.0, -0.0, -1, -2, -3, -7, -100, -1e6, -1e20, -math.inf, math.inf], dtype)
    ctx.agrees(lambda x: [x.polygamma(order) for order in (0, 2, 3)], x, exact=True)
    ctx.agrees(lambda x: x.polygamma(1), x)
    ctx.agrees(lambda x: x.digamma(), x.requires_grad_(), grad=torch.ones_like(x))


def test_trigamma_beside_its_poles(ctx: Context) -> None:
    ctx.agrees(lambda x: x.polygamma(1), ctx.tensor([-1.0001, -20.999, -1000.01]))


def test_polygamma_of_a_high_order_is_left_to_pytorch(ctx: Context) -> None:
    report = explain(lambda x: x.polygamma(17))(ctx.randn(4))
    assert [fallback.reason for fallback in report.fallbacks] == ["an order that is not a constant up to 16"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_frexp_is_exact(ctx: Context, dtype: torch.dtype) -> None:
    limits = torch.finfo(dtype)
    edges = [limits.tiny * limits.eps, -3 * limits.tiny * limits.eps, limits.tiny, limits.max, math.nan]
    x = torch.cat([operands(dtype), torch.tensor(edges, dtype=dtype)])
    ctx.agrees(lambda x: tuple(x.frexp()), x.to(ctx.device), want=[t.to(ctx.device) for t in x.frexp()], exact=True)
