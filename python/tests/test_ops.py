"""Each family of ops agrees with PyTorch, forward and backward, and none of it is left to PyTorch."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from harness import Context, same
from torch import Tensor

# Functions of two [4, 6, 8] tensors and 6 distinct indices below 8.
Family = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]

DIFFERENTIABLE: dict[str, Family] = {
    "arithmetic": lambda x, y, i: (
        *(torch.add(x, y, alpha=2), 3 - x, x / (y * y + 1), x / 4, x**2, x**3, (y.abs() + 1) ** x, 2**x),
        *(torch.addcmul(x, y, y, value=0.5), x.lerp(y, 0.7), x.lerp(y, y), x.clamp(-0.5, 1), torch.maximum(x, y)),
    ),
    "functions": lambda x, y, i: (
        *(x.exp(), x.expm1(), (x * x).log1p(), x.sin(), x.atan(), x.tanh(), x.erf(), x.atan2(y), (x * x + 1).rsqrt()),
        *(x.round(), x.floor(), x.sign(), torch.logaddexp(x, y)),
    ),
    "special": lambda x, y, i: (
        *((x.abs() + 0.5).lgamma(), (y.abs() + 1).digamma(), (x.abs() + 1).polygamma(1), (x.tanh() * 0.9).erfinv()),
        *(torch.special.ndtri(y.sigmoid()), torch.special.log_ndtr(x), torch.special.erfcx(y.abs()), x.frexp()[0]),
        *(x.i0(), torch.special.i0e(y), torch.special.i1(x), torch.special.i1e(y)),
    ),
    "activations": lambda x, y, i: (
        *(F.gelu(x), F.gelu(y, approximate="tanh"), F.silu(x), x.sigmoid(), x.relu(), F.leaky_relu(x), F.elu(x)),
        *(F.softplus(x), F.mish(x), F.hardswish(x), F.glu(x)),
    ),
    "views": lambda x, y, i: (
        *(
            x.permute(2, 0, 1) * 2,
            x.transpose(0, 1).reshape(6, 32),
            x[1, :, 1:7:2] + 1,
            x[:, None].expand(4, 3, 6, 8) * 2,
        ),
        *(x.diagonal(1, 1, 2) * 2, x.unfold(2, 3, 2) * 2, x.split([1, 5], 1)[1] * y.unbind(1)[2][:, None]),
    ),
    "joins": lambda x, y, i: (
        *(torch.cat([x, y[:, :2]], 1), torch.stack([x, y], -1), F.pad(x, (1, -2, 2, 0), value=3), x.flip(0, 2)),
        *(x.roll((1, -3), (1, 2)), x.repeat(2, 1, 2), x.tril(1), F.pad(x, (2, 1), mode="reflect")),
    ),
    "reductions": lambda x, y, i: (
        *(x.sum((0, 2)), x.mean(), x.amax(1), x.min(2).values, x.var(1), x.std((1, 2), correction=0), x.logsumexp(0)),
        *(torch.linalg.vector_norm(x, dim=2), x.cumsum(1), x.logcumsumexp(2)),
    ),
    "softmax": lambda x, y, i: (
        x.softmax(-1),
        y.softmax(0),
        x.log_softmax(1),
        x.masked_fill(y > 2, -torch.inf).softmax(2),
    ),
    "norms": lambda x, y, i: (
        F.layer_norm(x, (8,), y[0, 0], y[0, 1]),
        F.layer_norm(x, (6, 8)),
        F.layer_norm(x[0, 1], (8,), y[0, 2], y[0, 3]),
        F.rms_norm(x, (8,), y[1, 0], 1e-5),
        *(torch._weight_norm(x, y[:, :1, :1].clone(), 0), torch._weight_norm(y, x[:1, :1].clone(), 2)),
        torch._weight_norm(x[0, 0], y[0, 0], 0),
        F.group_norm(x, 3, y[1, :, 1], y[1, :, 2]),
        F.batch_norm(x, None, None, y[2, :, 0], y[2, :, 1], training=True),
        F.batch_norm(x, y[3, :, 0].detach(), y[3, :, 1].detach().exp(), y[2, :, 2], y[2, :, 3]),
    ),
    "gathers": lambda x, y, i: (
        *(x[:, :, i], x[i % 4, :, -i - 1], x.index_select(1, i % 6), F.embedding(i % 6, x[0], padding_idx=1)),
        x.gather(2, i.view(1, 2, 3)),
    ),
    "scatters": lambda x, y, i: (
        *(x.index_copy(2, i, y[..., :6]), x.index_add(1, i % 3, y, alpha=2), x.index_fill(2, i, 5)),
        *(x.scatter(2, i.expand(4, 6, 6), y[..., :6]), x.scatter_add(0, (i % 2).view(3, 2, 1), y[:3, :2, :1])),
        *(x.slice_scatter(y[:, :, :3], 2, 1, 8, 3), x.select_scatter(y[:, 0], 1, -2)),
    ),
    "flat_scatters": lambda x, y, i: (
        *(x.put(i * 9, y[0, :, 0]), x.masked_scatter(y > 0, y), x.index_reduce(1, i % 3, y, "amax")),
        F.pad(x, (2, 1, 0, 3), mode="replicate"),
    ),
    "losses": lambda x, y, i: (
        F.cross_entropy(x[0], i),
        F.cross_entropy(x[1], i, y[0, 0].detach().abs(), ignore_index=3, reduction="none"),
        F.cross_entropy(x.transpose(1, 2), i.expand(4, 6), label_smoothing=0.1),
        *(F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.smooth_l1_loss(x, y, reduction="none", beta=0.3)),
    ),
    "resizing": lambda x, y, i: (
        *(F.interpolate(x, 13), F.interpolate(y, 5, mode="linear", align_corners=True)),
        *(F.interpolate(x[None], (9, 5), mode="bilinear"), F.interpolate(y[None], scale_factor=1.5, mode="bicubic")),
    ),
    "pooling": lambda x, y, i: (
        *(F.max_pool2d(x, 3, 2, 1), F.max_pool2d(y, 2), F.max_pool2d(x, (2, 3), (1, 2), 1, 2, ceil_mode=True)),
        F.max_pool2d(y, 2, 3),
    ),
    "pooling_with_indices": lambda x, y, i: (
        *F.max_pool2d(x, (2, 3), (1, 2), 1, 2, ceil_mode=True, return_indices=True),
        *F.max_pool3d(y[None], 2, return_indices=True),
        *(*F.adaptive_max_pool2d(x, (3, 2), True), *F.adaptive_max_pool2d(y, 1, True)),
        *(*F.adaptive_max_pool2d(y, (4, 11), True), *F.adaptive_max_pool3d(x[None], 3, True)),
    ),
    "averages": lambda x, y, i: (
        *(F.avg_pool2d(x, 2), F.avg_pool2d(y, 3, 1, 1, count_include_pad=False), F.avg_pool1d(x, 3, 2, 1)),
        *(F.avg_pool2d(x, (2, 3), (3, 2), 1, ceil_mode=True), F.avg_pool2d(y, 3, divisor_override=2)),
        *(F.avg_pool2d(y, 6), F.avg_pool3d(x[None], (2, 3, 2), 2)),
        *(F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool2d(y, (4, 11)), F.adaptive_avg_pool3d(x[None], 3)),
    ),
}

OTHERS: dict[str, Family] = {
    "integers": lambda x, y, i: (i << 2, i >> 1, ~i & 5, i // -3, i % -3, i**2, i / 2, i.to(torch.uint8) - 9, i.prod()),
    "truth": lambda x, y, i: (
        *(x > y, i == 2.0, (x > 0) + (y > 0), torch.logical_xor(x, i[:, None]), (x > 1).any(1), (x > -2).all()),
        *((x / 0).isinf(), x.log().isnan(), x.argmax(1), x.argmin()),
    ),
    "creation": lambda x, y, i: (
        *(
            torch.arange(2, 9, 3, device=x.device),
            torch.arange(0, 1, 0.25, device=x.device),
            torch.eye(3, device=x.device),
        ),
        *(x.new_full((2,), 7), torch.ones_like(i), torch.tensor([1.0, 2.0], device=x.device) * x[0, 0, :2]),
    ),
    "promotion": lambda x, y, i: (
        x.bfloat16() + i[:, None],
        x.half() * 0.1,
        x.bfloat16() > 0.1,
        x.view(torch.int32) & 255,
    ),
    "scatter_reduce": lambda x, y, i: tuple(
        x.scatter_reduce(2, (i % 3).expand(4, 6, 6), y, kind, include_self=include)
        for kind, include in (("amax", False), ("mean", True), ("prod", False))
    ),
    "searches": lambda x, y, i: (
        *(torch.searchsorted(x.abs().cumsum(2), y * 4), torch.bucketize(x * 4, i.cumsum(0), right=True)),
        *(*x.cummax(1), *(i % 3).cummin(0), torch.repeat_interleave(i, output_size=22)),
    ),
    "empty": lambda x, y, i: (*(x[:, :0] * 2).unbind(0), x[:0].sum(0), torch.cat([x[..., :0], y], 2)),
    "masks": lambda x, y, i: (x.index_put((y > 0,), torch.tensor(2.0, device=x.device)), torch.where(y > 0, x, 0)),
    "lists": lambda x, y, i: (
        *torch._foreach_addcdiv([x, y], [y, x], [y.exp(), x.exp()], [0.5, 2]),
        *torch._foreach_norm([x, y]),
    ),
}


def operands(ctx: Context) -> tuple[Tensor, Tensor, Tensor]:
    return ctx.randn(4, 6, 8), ctx.randn(4, 6, 8), ctx.tensor([3, 0, 7, 5, 1, 6])


@pytest.mark.parametrize("family", [*DIFFERENTIABLE, *OTHERS])
def test_values(ctx: Context, family: str) -> None:
    ctx.agrees((DIFFERENTIABLE | OTHERS)[family], *operands(ctx), strides=True)


@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_gradients(ctx: Context, family: str) -> None:
    def loss(x: Tensor, y: Tensor, i: Tensor) -> Any:
        return sum((result * 0.25).sin().sum() for result in DIFFERENTIABLE[family](x, y, i)) + y.sum()

    x, y, i = operands(ctx)
    ctx.agrees(loss, x.requires_grad_(), y.requires_grad_(), i, grad=ctx.tensor(0.5), tolerance=3e-4)


@pytest.mark.parametrize("family", ["views", "joins", "norms", "pooling", "pooling_with_indices", "averages"])
def test_symbolic_sizes(ctx: Context, family: str) -> None:
    ctx.agrees(ctx.compile(DIFFERENTIABLE[family], dynamic=True), *operands(ctx))


def test_pooling_gradient_of_infinite_window(ctx: Context) -> None:
    """The gradient goes to the window's first element, not to its padding."""
    x = torch.full((1, 4, 4), -torch.inf, device=ctx.device, requires_grad=True)
    ctx.agrees(lambda x: F.max_pool2d(x, 3, 2, 1), x, grad=ctx.randn(1, 2, 2))


@pytest.mark.parametrize("size", [1, 3, 4])
def test_adaptive_pooling_picks_the_first_maximum_and_the_last_nan(ctx: Context, size: int) -> None:
    x = ctx.ints(0, 3, 4, 8, 8, dtype=torch.float32)
    x[1], x[2] = -torch.inf, x[2].masked_fill(x[3] > 1, torch.nan)
    ctx.agrees(lambda x: F.adaptive_max_pool2d(x, size, True), x, exact=True)


def test_running_logsumexp_of_infinities(ctx: Context) -> None:
    x = ctx.tensor([[-torch.inf, -torch.inf, 1e4, -1e4, torch.inf, 2, torch.inf], [1, 2, torch.nan, 3, 4, 5, 6]])
    ctx.agrees(lambda x: x.logcumsumexp(1), x)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_multilabel_loss_stops_at_the_first_negative_label(ctx: Context, reduction: str) -> None:
    labels = ctx.tensor([[1, 3, -1, 0, 2], [-1, 2, 2, 2, 2], [4, 4, 0, 1, 2]])
    for rows in slice(None), 0:
        x, target = ctx.randn(3, 5)[rows].requires_grad_(), labels[rows]
        grad = torch.ones_like(F.multilabel_margin_loss(x, target, reduction=reduction))
        ctx.agrees(lambda x, target: F.multilabel_margin_loss(x, target, reduction=reduction), x, target, grad=grad)


def test_hardtanh_gradient_does_not_round_its_bounds(ctx: Context) -> None:
    x = ctx.tensor([-0.71, -0.7, 0.7, 0.71], torch.bfloat16).requires_grad_()  # 0.7 rounds to 0.699
    y = ctx.compile(lambda x: F.hardtanh(x, -0.7, 0.7))(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_floats_wrap_into_uint8(ctx: Context, dtype: torch.dtype) -> None:
    def casts(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.byte(), torch.empty_like(x, dtype=torch.uint8).copy_(x)

    x = ctx.tensor([-100, -1.5, -0.5, 255, 256, 300, 2.0**33], dtype)
    ctx.agrees(casts, x, want=(ctx.tensor([156, 255, 0, 255, 0, 44, 0], torch.uint8),) * 2)


def test_smooth_l1_gradient_keeps_nan(ctx: Context) -> None:
    """A gradient scaler looks for it."""
    x, target = ctx.tensor([torch.nan, torch.inf, -3, 0.25]).requires_grad_(), ctx.tensor([0.0] * 4)
    loss = ctx.compile(lambda x, target: F.smooth_l1_loss(x, target, beta=0.5))(x, target)
    same(torch.autograd.grad(loss, x)[0], ctx.tensor([torch.nan, 0.25, -0.25, 0.125]))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_index_fill_gradient_counts_each_index_once(ctx: Context, fullgraph: bool) -> None:
    fill = torch.compile(lambda x, i, value: (x * 2).index_fill(1, i, value), backend="weft", fullgraph=fullgraph)
    x, value = ctx.randn(4, 5).requires_grad_(), ctx.randn().requires_grad_()
    total = fill(x, ctx.tensor([0, 3, 1, 3]), value).sum()
    same(torch.autograd.grad(total, (x, value)), (ctx.tensor([[0.0, 0, 2, 0, 2]] * 4), ctx.tensor(12.0)))


def test_alpha_scales_a_number_that_changes(ctx: Context) -> None:
    fn = ctx.compile(lambda x, y: (x.add(y, alpha=3), x.sub(y, alpha=0.5), torch.add(y, x, alpha=2)), dynamic=True)
    for y in 0.5, -4.0:
        ctx.agrees(fn, ctx.randn(7), y)
        ctx.agrees(fn, ctx.tensor([-100, 3, 127], torch.int8), y)


@pytest.mark.parametrize("alpha", [-1, 0, 2, 2**32])
def test_alpha_is_a_truth_value_beside_bools(ctx: Context, alpha: int) -> None:
    x, y, i = ctx.tensor([0, 0, 1, 1], torch.bool), ctx.tensor([0, 1, 0, 1], torch.bool), ctx.tensor([0, 1, 2, 3])
    want = x | y if alpha else x
    ctx.agrees(lambda x, y, i: (x.add(y, alpha=alpha), x.index_add(0, i, y, alpha=alpha)), x, y, i, want=(want, want))


@pytest.mark.parametrize(("number", "want"), [(float("inf"), 2**31 - 1), (-1e30, -(2**31)), (-2.7, -2)])
def test_a_number_is_cast_like_a_tensor(ctx: Context, number: float, want: int) -> None:
    copy = ctx.compile(lambda x: x.clone().copy_(number))
    same(copy(ctx.tensor([1, 2], torch.int32)), ctx.tensor([want] * 2, torch.int32))


def test_remainders_round_a_scalar_first(ctx: Context) -> None:
    x = ctx.tensor([100, -100], torch.bfloat16)  # 143 times 0.69921875, which is 0.7 in that type, and 3 / 256
    want = ctx.tensor([3 / 256, -3 / 256], x.dtype), ctx.tensor([3 / 256, 0.6875], x.dtype)
    ctx.agrees(lambda x: (x.fmod(0.7), x % 0.7), x, want=want, exact=True)
