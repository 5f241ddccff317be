"""Sorts and top-k agree with PyTorch, and none of them is left to it."""

import pytest
import torch
from harness import Context, same
from torch import Tensor
from weft.torch import explain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_sort_is_stable_and_keeps_the_sign_of_zero(ctx: Context, dtype: torch.dtype) -> None:
    def fn(x: Tensor) -> tuple[Tensor, ...]:
        values, order = x.sort(stable=True, descending=True)
        return values, order, 1 / values, x.argsort(dim=0, stable=True)

    x = ctx.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0], dtype)[ctx.ints(0, 6, 5, 45)]
    ctx.agrees(fn, x, want=[y.to(ctx.device) for y in fn(x.cpu())], exact=True)


def test_results_have_the_strides_of_eager(ctx: Context) -> None:
    x = ctx.randn(6, 9).t()
    ctx.agrees(lambda x: (*x.sort(0), *x.topk(2, largest=False), x.msort()), x, exact=True, strides=True)


def test_top_k_of_none_one_and_all(ctx: Context) -> None:
    fn = ctx.compile(lambda x: [tuple((x + 1).topk(k)) for k in (0, 1, 13)])
    for rows in 3, 0:
        ctx.agrees(fn, ctx.randn(rows, 13), exact=True)


def test_a_tensor_of_rank_zero_sorts(ctx: Context) -> None:
    ctx.agrees(lambda x: (*x.sort(), *x.topk(1)), ctx.randn(), exact=True)


def test_length_and_k_may_change(ctx: Context) -> None:
    fn = ctx.compile(lambda x, k: tuple(x.topk(k)), dynamic=True)
    for length, k in (20, 3), (27, 27), (5000, 9):
        ctx.agrees(fn, torch.randperm(2 * length).view(2, length).to(ctx.device), k, exact=True)


def test_gradient_goes_to_the_chosen_elements(ctx: Context) -> None:
    x = ctx.randn(4, 20).requires_grad_()
    ctx.agrees(lambda x: x.topk(3).values * x.sort().values[:, :3], x, grad=ctx.randn(4, 3))


def test_routing_is_one_kernel(ctx: Context) -> None:
    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        gates, experts = logits.softmax(-1).topk(4)
        return gates / gates.sum(-1, keepdim=True), experts

    logits = ctx.randn(33, 64)
    report = explain(route)(logits)
    assert (len(report.kernels), report.fallbacks) == (1, [])
    same(ctx.compile(route)(logits), route(logits))
