"""Draws follow the same distributions as PyTorch's, and stay inside their supports."""

import pytest
import torch
from harness import Context, same
from weft._torch import distributions
from weft.torch import explain

DRAWS = {
    "uniform": lambda x: torch.empty_like(x).uniform_(-3, 5),
    "normal": lambda x: torch.empty_like(x).normal_(2, 0.5),
    "normal_around": lambda x: torch.normal(x, 3),
    "new_normal": lambda x: torch.normal(-1, 2, x.shape, dtype=x.dtype, device=x.device),
    "log_normal": lambda x: torch.empty_like(x).log_normal_(),
    "exponential": lambda x: torch.empty_like(x).exponential_(4),
    "geometric": lambda x: torch.empty_like(x).geometric_(0.2),
    "cauchy": lambda x: torch.empty_like(x).cauchy_(1, 2),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", DRAWS)
def test_distribution(ctx: Context, name: str, dtype: torch.dtype) -> None:
    x, compiled = torch.ones(1 << 15, dtype=dtype, device=ctx.device), ctx.compile(DRAWS[name])
    compiled(x)
    got = ctx.fused(compiled, x, allow=frozenset({"randint"}))
    assert (got.shape, got.dtype) == (x.shape, dtype)
    # Kolmogorov and Smirnov: by chance, the distance passes 0.025 once in 400 million.
    ours, theirs = (draw.double().sort().values for draw in (got, DRAWS[name](x.double()).to(dtype)))
    below = [torch.searchsorted(draw, torch.cat([ours, theirs]), right=True) for draw in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() / len(x) < 0.025


def test_rounding_does_not_reach_the_end_of_a_range(ctx: Context) -> None:
    x = torch.empty(4096, dtype=torch.bfloat16, device=ctx.device)
    same(ctx.compile(lambda x: x.uniform_(128, 131))(x).unique(), ctx.tensor([128, 129, 130], x.dtype), exact=True)


def test_exponential_is_never_zero(ctx: Context, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(distributions, "_unit", lambda x: torch.zeros_like(x, dtype=torch.float32))
    got = ctx.compile(lambda x: x.exponential_())(ctx.randn(1, dtype=torch.float16))
    assert got.item() == 2**-24


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.uniform_(1, 0),
        lambda x: x.normal_(0, -1),
        lambda x: x.log_normal_(0, 0),
        lambda x: x.exponential_(0),
        lambda x: x.geometric_(1),
        lambda x: x.cauchy_(0, -1),
        lambda x: x.long().exponential_(),
        lambda x: (x > 0).long().bernoulli(),
        lambda x: x.clone().bernoulli_(x.sigmoid().expand(2, 8)),
    ],
)
def test_bad_parameters_are_refused(ctx: Context, draw) -> None:
    with pytest.raises(RuntimeError):
        ctx.compile(draw)(ctx.randn(8))


def test_layout_of_bernoulli(ctx: Context) -> None:
    def fn(p):
        return p.bernoulli(), torch.empty_like(p).bernoulli_(p), torch.empty_like(p).bernoulli_(1.0)

    p = ctx.ints(0, 2, 3, 4, dtype=torch.float32).t()
    ctx.agrees(fn, p, strides=True, allow=["randint", "_assert_async"])


def test_gumbel_softmax_is_fused(ctx: Context) -> None:
    report = explain(lambda x: torch.nn.functional.gumbel_softmax(x))(ctx.randn(4, 64))
    assert (len(report.kernels), [fallback.op for fallback in report.fallbacks]) == (1, ["aten.randint.low"])


INTEGERS = {
    "randint": (lambda x: torch.randint(-3, 4, x.shape, device=x.device), -3, 4),
    "below a size": (lambda x: torch.randint(x.shape[1], x.shape, device=x.device), 0, 7),
    "like floats": (lambda x: torch.randint_like(x, 2, 9), 2, 9),
    "bytes": (lambda x: torch.randint_like(x, 249, 256, dtype=torch.uint8), 249, 256),
    "wide": (lambda x: torch.randint(7 << 40, x.shape, device=x.device) >> 40, 0, 7),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_uniform_and_fuse(ctx: Context, name: str) -> None:
    (draw, low, high), x = INTEGERS[name], ctx.randn(4000, 7)
    first, second = ctx.compile(lambda x: (draw(x), draw(x)), dynamic=True)(x)
    values, counts = first.unique(return_counts=True)
    same(values, torch.arange(low, high).to(draw(x)))
    assert ((counts - 4000).abs() < 350).all()  # six deviations
    assert abs((first == second).sum() - 4000) < 350
    report = explain(lambda x: draw(x.sin()) + x.sin(), dynamic=True)(x)
    assert (len(report.kernels), [fallback.op for fallback in report.fallbacks]) == (1, ["aten.randint.low"])


def test_integers_that_the_type_cannot_hold_are_refused(ctx: Context) -> None:
    with pytest.raises(RuntimeError, match="out of bounds"):
        ctx.compile(lambda x: torch.randint_like(x, 300, dtype=torch.uint8))(ctx.randn(8))


@pytest.mark.parametrize("training", [False, True])
def test_option_draws_eagers_numbers(ctx: Context, training: bool) -> None:
    def function(x):
        torch.rand(3, device=x.device)  # unused, but it advances the generator
        y = torch.nn.functional.dropout(x.sin().t(), 0.3) + torch.randn_like(x.t()) - torch.randn_like(x.t())
        y = torch.nn.functional.dropout(y, 0.5) * torch.randint(9, y.shape, device=x.device)
        return y + sum(DRAWS[name](y.detach()) for name in ("uniform", "exponential", "exponential", "normal_around"))

    def run(fn):
        torch.manual_seed(1)
        y = fn(x)
        return y, torch.autograd.grad(y.sum(), x) if training else (), torch.rand(2, device=ctx.device)

    x = ctx.randn(24, 40).requires_grad_(training)
    same(run(torch.compile(function, backend="weft", options={"fallback_random": True})), run(function))
