"""Compiled autograd takes over a backward pass that Weft has rewritten, and gives the same gradients."""

import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from harness import Context, same
from torch import Tensor
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

# Weft fuses its own ops again. Any other backend calls them one by one.
each_backend = pytest.mark.parametrize("backend", ["weft", "eager"])
each_shape_mode = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
SHAPES = (2, 4, 6, 10), (3, 4, 9, 7)


def checkpointed(fn: Callable) -> Callable:
    return lambda x: checkpoint(fn, x, use_reentrant=False)


def gradient(result: Tensor, x: Tensor, grad: Tensor, backend: str) -> Any:
    x.grad, before = None, counters["compiled_autograd"]["captures"]
    torch._dynamo.compiled_autograd.reset()
    with torch._dynamo.compiled_autograd._enable(functools.partial(torch.compile, backend=backend, fullgraph=True)):
        result.backward(grad)
    assert counters["compiled_autograd"]["captures"] > before
    return x.grad


def test_backward_pass_from_the_cache(ctx: Context) -> None:
    def fn(x: Tensor) -> Tensor:
        return F.max_pool2d(F.log_softmax(x.sin(), -1) * torch.var_mean(x, 1, keepdim=True)[1], 2)

    x, grad = ctx.randn(1, 4, 6).requires_grad_(), ctx.randn(1, 2, 3)
    for _ in "compiled", "from the cache":
        torch.compiler.reset()
        same(gradient(ctx.compile(fn)(x), x, grad, "weft"), torch.autograd.grad(fn(x), x, grad))


POOLS = {
    "uneven": lambda x: F.max_pool2d(x.sin(), (3, 2), (2, 1), 1, (1, 2), ceil_mode=True),
    "channels_last": lambda x: F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2),
    "volume": lambda x: F.max_pool3d(x, 2),
    "checkpointed": checkpointed(lambda x: F.max_pool2d(x.sin(), 3, 2, 1).cos()),
}


@each_backend
@each_shape_mode
@pytest.mark.parametrize("name", POOLS)
def test_max_pooling(ctx: Context, name: str, dynamic: bool, backend: str) -> None:
    fn = ctx.compile(POOLS[name], dynamic)
    for shape in SHAPES:
        x = ctx.randn(*shape).requires_grad_()
        grad = torch.randn_like(eager := fn.eager(x))
        same(gradient(fn(x), x, grad, backend), torch.autograd.grad(eager, x, grad))


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "transposed_dropout": lambda x: F.dropout(x.mT, 0.5).mT,
    "normal": lambda x: x * torch.randn(x.shape[-1] * 2, device=x.device)[::2],
    "integers": lambda x: x * torch.randint(1, x.shape[-1], x.shape, device=x.device),
}


@each_backend
@each_shape_mode
@pytest.mark.parametrize("name", DRAWS)
def test_checkpoint_draws_the_same_numbers_again(ctx: Context, name: str, dynamic: bool, backend: str) -> None:
    """Each function multiplies by its draws, so the result shows what the gradient must be."""
    fn = ctx.compile(checkpointed(DRAWS[name]), dynamic)
    for shape in SHAPES:
        x, grad = ctx.randn(*shape).requires_grad_(), ctx.randn(*shape)
        result = fn(x)
        same(gradient(result, x, grad, backend), grad * result / x)
