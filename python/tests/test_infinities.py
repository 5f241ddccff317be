"""Norms, moments and their gradients have eager's pattern of infinities and NaNs."""

import copy
import itertools
from collections.abc import Callable
from math import inf

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, Context, same
from torch import Tensor

on_simulator = pytest.mark.parametrize("ctx", ["cpu"], indirect=True)

# Each takes an input with four channels, a weight, a bias and the running statistics.
NORMS: dict[str, Callable[..., Tensor]] = {
    "layer": lambda x, w, b, *_: F.layer_norm(x.movedim(1, -1), (4,), w, b),
    "rms": lambda x, w, b, *_: F.rms_norm(x.movedim(1, -1), (4,), w) + b,
    "group": lambda x, w, b, *_: F.group_norm(x, 2, w, b),
    "group_of_vectors": lambda x, w, b, *_: F.group_norm(x.movedim(1, -1).reshape(-1, 4), 1, w, b),
    "batch": lambda x, w, b, *_: F.batch_norm(x, None, None, w, b, training=True),
    "batch_in_evaluation": lambda x, w, b, mean, variance: F.batch_norm(x, mean, variance, w, b),
    "instance": lambda x, w, b, *_: F.instance_norm(x, weight=w, bias=b),
    "weight": lambda x, w, b, *_: torch._weight_norm(x.movedim(1, 0).flatten(1).contiguous(), w[:, None]) + b[:, None],
}
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
}
OPERANDS = "input", "weight", "bias", "mean", "variance", "gradient"


def results(fn: Callable, *operands: Tensor) -> tuple[Tensor, ...]:
    *inputs, grad = copy.deepcopy(operands)
    variables = [tensor.requires_grad_() for tensor in inputs[:3]]
    return (result := fn(*inputs)), *torch.autograd.grad(result, variables, grad)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NORMS)
def test_norm_with_infinite_operands(ctx: Context, name: str, layout: str) -> None:
    fn = ctx.compile(NORMS[name])
    for chosen, sign in itertools.product(itertools.combinations_with_replacement(OPERANDS, 2), (1, -1)):
        inputs = [LAYOUTS[layout](ctx.randn(2, 4, 3, 7)), *ctx.randn(3, 4).unbind(), ctx.randn(4).abs() + 0.5]
        operands = dict(zip(OPERANDS, [*inputs, torch.randn_like(fn.eager(*inputs))]))
        for which in set(chosen):
            tensor = operands[which]
            tensor[tuple(extent // 2 for extent in tensor.shape)] = inf if which == "variance" else sign * inf
        # PyTorch's own kernels are the reference, since cuDNN does not say what it computes.
        with torch.backends.cudnn.flags(enabled=False):
            same(results(fn, *operands.values()), results(fn.eager, *operands.values()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [7, 8])
def test_rms_norm_of_an_infinite_input(ctx: Context, width: int, dtype: torch.dtype) -> None:
    x = ctx.randn(3, width, dtype=dtype)
    x[1, 2] = inf
    ctx.agrees(lambda x: F.rms_norm(x, (width,)), x.requires_grad_(), grad=torch.randn_like(x))


def moments(ctx: Context, dim: int | tuple[int, ...] | None, dynamic: bool = False) -> Compiled:
    return ctx.compile(lambda x: (torch.var_mean(x, dim, correction=0), torch.std_mean(x, dim, correction=0)), dynamic)


@pytest.mark.parametrize("inference", [False, True])
def test_mean_is_nan_after_a_step_past_an_infinity(ctx: Context, inference: bool) -> None:
    x = ctx.randn(4, 8)
    x[0, 0], x[1], x[2, 0], x[2, -1] = inf, -inf, inf, -inf
    with torch.inference_mode(inference):
        ctx.agrees(moments(ctx, 1), x)
        ctx.agrees(moments(ctx, 1), x[:, :1])


@on_simulator  # on a GPU the shape of eager's launch decides which element comes last
@pytest.mark.parametrize("dim", [1, (0, 2), None], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_mean_keeps_an_infinity_that_comes_last(ctx: Context, dim: int | tuple[int, ...] | None, dynamic: bool) -> None:
    fn = moments(ctx, dim, dynamic)
    for place in itertools.product((0, -1), repeat=3):
        x = ctx.randn(3, 4, 5)
        x[place] = -inf
        same(fn(x), fn.eager(x))


@on_simulator  # on a GPU eager's mean depends on the place of the infinity
def test_running_mean_of_a_long_channel_keeps_an_infinity(ctx: Context) -> None:
    """The channels are long enough for the kernel to carry its moments through a loop."""
    x = ctx.randn(40_000, 32)
    x[0, 0], x[20_000, 1], x[0, 2], x[-1, 2] = inf, -inf, inf, -inf
    statistics = ctx.tensor([0.0] * 32), ctx.tensor([1.0] * 32)
    ctx.agrees(lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True), x, *statistics)


def test_layer_norm_of_one_infinite_element(ctx: Context) -> None:
    ctx.agrees(lambda x: torch.native_layer_norm(x, (1,), None, None, 1e-5), ctx.tensor([[inf], [2.0]]))
