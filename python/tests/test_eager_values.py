"""Decomposed ops give eager's values at infinities, NaNs, ties and unusual arguments, and refuse what eager refuses."""

import itertools
from collections.abc import Callable
from math import inf, nan
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from harness import Context, same
from torch import Tensor
from torch.utils.checkpoint import checkpoint

BF16 = torch.bfloat16
on_simulator = pytest.mark.parametrize("ctx", ["cpu"], indirect=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic"])
def test_interpolate_where_the_size_hides_the_factor(ctx: Context, mode: str) -> None:
    def resize(x: Tensor, factors: tuple[float, ...]) -> Tensor:
        name = ["linear", "bilinear", "trilinear"][len(factors) - 1] if mode == "linear" else mode
        return F.interpolate(x.view(1, 2, *x.shape[1:]), scale_factor=factors, mode=name)

    cases = [((4, 5), (1.2, 2.1)), ((4, 5), (1.2, 1.1)), ((4, 70), (1.2, 2.0))]
    cases += [] if mode == "bicubic" else [((4,), (1.2,)), ((4,), (2.2,)), ((4, 3, 4), (1.2, 1.5, 2.2))]
    images = [ctx.randn(2, *shape) for shape, _ in cases]
    ctx.agrees(lambda *images: [resize(x, factors) for x, (_, factors) in zip(images, cases)], *images)


@pytest.mark.parametrize("align_corners", [False, True])
def test_interpolate_beside_an_infinite_pixel(ctx: Context, align_corners: bool) -> None:
    def resize(x: Tensor) -> list[Tensor]:
        settings = itertools.product([(9, 8), (5, 3), (5, 6), (1, 1)], ["bilinear", "bicubic"])
        return [F.interpolate(x, size, mode=mode, align_corners=align_corners) for size, mode in settings]

    x = ctx.randn(1, 2, 5, 6)
    x[0, 0, 2, 3], x[0, 1, 4, 0] = inf, -inf
    ctx.agrees(resize, x, strides=True)


def test_interpolate_with_symbolic_sizes_in_each_mode_of_autograd(ctx: Context) -> None:
    def resize(x: Tensor) -> tuple[Tensor, ...]:
        corners = F.interpolate(x, (x.shape[2] + 2, 3), mode="bilinear", align_corners=True)
        return F.interpolate(x, scale_factor=2.0), F.interpolate(x, scale_factor=1.5, mode="bilinear"), corners

    fn = ctx.compile(resize, dynamic=True)
    for height in 5, 8:
        x = ctx.randn(2, 3, height, 7)
        ctx.agrees(fn, x.requires_grad_(), grad=tuple(map(torch.randn_like, resize(x))))
    with torch.inference_mode():
        ctx.agrees(fn, ctx.randn(2, 3, 5, 7))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mode", "rank"), [("nearest", 1), ("nearest-exact", 3), ("linear", 1), ("trilinear", 3), ("bicubic", 2)]
)
def test_the_gradient_of_interpolate(ctx: Context, mode: str, rank: int, dynamic: bool) -> None:
    def resize(x: Tensor) -> Tensor:
        return F.interpolate(x, [2 * x.shape[2] + 1, x.shape[-1], 3][:rank], mode=mode)

    fn = ctx.compile(resize, dynamic=dynamic)
    for length in (4, 7) if dynamic else (4,):
        x = ctx.randn(2, 3, *(length, 5, 5)[:rank])
        with torch._dynamo.config.patch(error_on_recompile=True):
            ctx.agrees(fn, x.requires_grad_(), grad=torch.randn_like(resize(x)))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolate_keeps_the_channels_last(ctx: Context, mode: str) -> None:
    def resize(x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=(2.1, 1.5), mode=mode)

    x = ctx.randn(2, 4, 6, 3).permute(0, 3, 1, 2)
    with torch.inference_mode():
        ctx.agrees(resize, x, strides=True)
    ctx.agrees(resize, x.requires_grad_(), grad=torch.randn_like(resize(x)), strides=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolate_an_empty_batch(ctx: Context, mode: str) -> None:
    x = ctx.randn(0, 3, 4, 4).requires_grad_()
    y = ctx.compile(lambda x: F.interpolate(x, scale_factor=2.0, mode=mode))(x)
    assert (y.shape, torch.autograd.grad(y.sum(), x)[0].shape) == ((0, 3, 8, 8), x.shape)


def test_interpolate_a_batch_that_depends_on_data(ctx: Context) -> None:
    fn, x = ctx.compile(lambda x, kept: F.interpolate(x[kept], scale_factor=1.5)), ctx.randn(3, 2, 4, 5)
    for kept in ctx.tensor([True, False, True]), ctx.tensor([False] * 3):
        same(fn(x, kept), fn.eager(x, kept), exact=True)


def test_interpolate_under_function_transforms(ctx: Context) -> None:
    def loss(x: Tensor) -> Tensor:
        return F.interpolate(x, (5, 7), mode="bilinear").square().sum()

    x = ctx.randn(2, 1, 2, 3, 4).requires_grad_()
    ctx.agrees(torch.vmap(torch.func.grad(loss)), x, grad=torch.randn_like(x))


def test_interpolate_under_autocast_has_eagers_type(ctx: Context) -> None:
    with torch.autocast(ctx.device, BF16):
        ctx.agrees(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), ctx.randn(1, 2, 3, 4, dtype=BF16))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_of_special_pixels_and_far_coordinates(ctx: Context, mode: str) -> None:
    def sample(x: Tensor, grid: Tensor) -> list[Tensor]:
        settings = ("zeros", False), ("border", True), ("reflection", False), ("reflection", True)
        return [F.grid_sample(x, grid, mode, padding, align_corners) for padding, align_corners in settings]

    x, places = ctx.randn(1, 3, 4, 8), ctx.tensor([0, 0.5, -1, 1, 0.3, 1.1, -3.2, 600.375, inf, nan])
    x[0, 0, 0, 0], x[0, 1, 3, 7] = nan, inf
    ctx.agrees(sample, x, torch.cartesian_prod(places, places).view(1, 10, 10, 2), tolerance=2e-3)


def test_grid_sample_of_any_size_and_layout(ctx: Context) -> None:
    def sample(x: Tensor, grid: Tensor) -> list[Tensor]:
        return [F.grid_sample(x, grid, "bilinear", "reflection", corners) for corners in (False, True)]

    fn = ctx.compile(sample, dynamic=True)
    for height in 4, 7:
        x, grid = ctx.randn(2, height, 5, 3).permute(0, 3, 1, 2), ctx.randn(2, 2, 6, height).permute(0, 2, 3, 1)
        ctx.agrees(fn, x, grid, strides=True)


def test_isin_with_nans(ctx: Context) -> None:
    x, candidates = ctx.tensor([3, 29, 30, nan]), ctx.tensor([*range(30), *[nan] * 50])
    ctx.agrees(lambda x, c: (torch.isin(x, c), torch.isin(x, c[:0], invert=True)), x, candidates)
    ctx.agrees(lambda x, c: torch.isin(x, c), x, candidates.repeat(3), allow=["isin"])


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_activations_at_their_limits(ctx: Context, dtype: torch.dtype) -> None:
    x = ctx.tensor([0.3, -0.3, 0.25, 0.5, -0.0, inf, -inf, nan], dtype).requires_grad_()
    for activation in lambda x: F.threshold(x, 0.3, -1.0), lambda x: F.hardshrink(x, 0.3), lambda x: F.softshrink(x):
        ctx.agrees(activation, x, grad=torch.ones_like(x), exact=True)


def test_fraction_of_negative_zero(ctx: Context) -> None:
    ctx.agrees(lambda x: (x.frac(), x.frac().signbit()), ctx.tensor([-0.0, -2, -2.5]), exact=True)


@pytest.mark.parametrize("p", [1, 2])
def test_margin_losses_at_ties_and_infinities(ctx: Context, p: int) -> None:
    x = ctx.tensor([[2, 1, 0.5, 3], [inf, inf, 0, 1], [0, nan, 1, -inf], [-inf, 1, -inf, 2]]).requires_grad_()
    labels, lists = ctx.tensor([0] * 4), ctx.tensor([[0, -1, 0, 0]] * 4)
    ctx.agrees(lambda x, t: F.multi_margin_loss(x, t, p, reduction="none"), x, labels, grad=ctx.randn(4))
    ctx.agrees(lambda x, t: F.multilabel_margin_loss(x, t, reduction="none"), x, lists, grad=ctx.randn(4))
    ctx.agrees(lambda x, t: F.soft_margin_loss(x, t), x, torch.ones_like(x), grad=ctx.tensor(1.0))


def test_margin_loss_keeps_the_batch_symbolic(ctx: Context) -> None:
    fn = ctx.compile(lambda x, t: F.multi_margin_loss(x, t), dynamic=True)
    for rows in 3, 6:
        with torch._dynamo.config.patch(error_on_recompile=True):
            ctx.agrees(fn, ctx.randn(rows, 4), ctx.ints(0, 4, rows))


def test_product_under_function_transforms(ctx: Context) -> None:
    ctx.agrees(torch.func.grad(lambda x: x.prod() + x.prod(1).sum()), ctx.tensor([[2.0, 0, 3], [4, 5, 6]]))


def test_gradients_of_products(ctx: Context) -> None:
    for product in lambda x: x.prod(), lambda x: x.prod(1), lambda x: x.cumprod(1):
        fn = ctx.compile(product)
        for row in [2, 3, 4, 5], [2, inf, 3, 1], [2, 0, 3, 4], [0, 2, 0, 3], [2, 0, inf, 0], [nan, 1, 2, 3]:
            x = ctx.tensor([row, [1.5, 2, -1, 3]], torch.float32).requires_grad_()
            ctx.agrees(fn, x, grad=torch.ones_like(product(x)))


@pytest.mark.parametrize("norm", ["batch", "instance", "layer", "group"])
def test_statistics_stay_wide_beside_f32_parameters(ctx: Context, norm: str) -> None:
    function = {
        "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        "layer": lambda x, w, b: F.layer_norm(x, (8,), w, b),
        "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    }[norm]
    x, weight, bias = (t.requires_grad_() for t in ((ctx.randn(4, 8, 8) + 60).to(BF16), ctx.randn(8), ctx.randn(8)))
    if ctx.device == "cuda" and norm in ("layer", "group"):  # eager refuses the mixture
        ctx.rejects(ctx.compile(function), x, weight, bias)
        return
    grad = ctx.randn(4, 8, 8, dtype=BF16)
    got = torch.autograd.grad(ctx.compile(function)(x, weight, bias), (x, weight, bias), grad)
    want = torch.autograd.grad(function(x.float(), weight, bias), (x, weight, bias), grad.float())
    same(got, want, tolerance=1e-2)


def test_running_statistics_of_an_infinite_input(ctx: Context) -> None:
    x = ctx.randn(6, 4, 5)
    x[0, 0, 0], x[3, 1, 2], x[1, 2, 1], x[2, 2, 2] = inf, -inf, inf, -inf
    statistics = ctx.tensor([0.0] * 4), ctx.tensor([1.0] * 4)
    ctx.agrees(lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True), x, *statistics)
    ctx.agrees(lambda x: (torch.var_mean(x), torch.native_layer_norm(x, (5,), None, None, 1e-5)[1]), x[0, 0])


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_scalars_round_as_on_the_device(ctx: Context, dtype: torch.dtype) -> None:
    def fn(x: Tensor) -> tuple[Tensor, ...]:
        return *(x.round(decimals=n) for n in (1, 3, -1)), x / 127, x / 0.3, torch.div(x, 0.1, rounding_mode="trunc")

    x = (ctx.randn(999) * 40).to(dtype)
    same(torch.compile(fn, backend="weft", options={"strict": True})(x), fn(x), exact=True)


REFUSED: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "bound_outside_the_type": lambda x, i: i.to(torch.int8).clamp(-500, 500),
    "fill_outside_the_type": lambda x, i: x.half().masked_fill(x > 0, 1e9),
    "negative_power_of_integers": lambda x, i: i**-1,
    "activation_of_integers": lambda x, i: F.hardswish(i),
    "resized_integers": lambda x, i: F.interpolate(i[None, None], scale_factor=2.0),
    "quotient_into_integers": lambda x, i: i.clone().div_(2),
    "products_into_integers": lambda x, i: torch._foreach_mul_([x.clone(), i.clone()], 0.5),
    "write_to_a_broadcast": lambda x, i: x[:1].expand(3, 4).add_(1),
    "view_past_the_end": lambda x, i: x.select(0, 3),
    "row_past_the_end": lambda x, i: x.select_scatter(x[0], 0, 3),
    "slice_of_another_size": lambda x, i: x.slice_scatter(x[:1], 0, 0, 2),
}
# On a GPU these stop the device, as in eager.
BAD_INDICES = {
    "class_past_the_end": lambda x, i: F.one_hot(i, 4),
    "summed_scatter_past_the_end": lambda x, i: torch.zeros_like(x).scatter(1, i[:, None], x[:, :1]).sum(1),
    "wrong_total_of_repeats": lambda x, i: torch.repeat_interleave(i, output_size=9),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused(ctx: Context, name: str) -> None:
    ctx.rejects(ctx.compile(REFUSED[name]), ctx.randn(3, 4), ctx.tensor([1, 4, 2]))


def test_log_softmax_of_integers_is_refused_in_training(ctx: Context) -> None:
    ctx.rejects(ctx.compile(lambda x, i: x * i.log_softmax(0)), ctx.randn(3).requires_grad_(), ctx.tensor([1, 4, 2]))


@on_simulator
@pytest.mark.parametrize("name", BAD_INDICES)
def test_bad_index_is_refused(ctx: Context, name: str) -> None:
    ctx.rejects(ctx.compile(BAD_INDICES[name]), ctx.randn(3, 4), ctx.tensor([1, 4, 2]))


@on_simulator  # on a GPU the failure stops the device, as in eager
def test_probabilities_are_checked(ctx: Context) -> None:
    p, loss = ctx.tensor([0.9, 0.2]).requires_grad_(), ctx.compile(lambda p, t: F.binary_cross_entropy(p, t))
    ctx.agrees(loss, p, ctx.tensor([1.0, 0.5]), grad=ctx.tensor(1.0), allow=["_assert_async"])
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        loss(p, ctx.tensor([255.0, 0.5]))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        ctx.compile(lambda p: p.bernoulli())(ctx.tensor([1.5, 0.5]))


def test_op_whose_size_is_one_number(ctx: Context) -> None:
    ctx.agrees(lambda x: torch.unfold_copy(x, 0, 3, 2), ctx.randn(9))


def test_one_hot(ctx: Context) -> None:
    ctx.agrees(lambda i: (F.one_hot(i, 5), F.one_hot(i[0, 0], 5) * 2.0), ctx.ints(0, 5, 3, 2))


@on_simulator
def test_layouts_of_the_cpus_kernels(ctx: Context) -> None:
    def fn(x: Tensor, volume: Tensor) -> tuple[Tensor, ...]:
        padded = [F.pad(x, (1,) * 4, mode) for mode in ("reflect", "replicate")]
        padded += [F.pad(t, (1,) * 6, mode) for mode in ("reflect", "replicate") for t in (x, volume)]
        unpooled = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        normed = F.batch_norm(x.mT, None, None, training=True)
        return *padded, unpooled, normed, F.logsigmoid(x), F.channel_shuffle(x, 2)

    inputs = [ctx.randn(2, *shape, 4).movedim(-1, 1) for shape in ((4, 6), (2, 3, 4))]
    same(ctx.compile(fn)(*inputs), fn(*inputs), strides=True)


def test_filled_diagonal_in_a_checkpoint(ctx: Context) -> None:
    def fn(x: Tensor) -> Any:
        return checkpoint(lambda y: (y * 2)[1:].fill_diagonal_(0).sin(), x, use_reentrant=False)

    ctx.agrees(fn, ctx.randn(4, 3).requires_grad_(), grad=ctx.randn(3, 3))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_narrow_quotient_rounds_before_it_is_truncated(ctx: Context, dtype: torch.dtype) -> None:
    x, y = ctx.randn(4096, dtype=dtype) * 8, ctx.randn(4096, dtype=dtype)
    ctx.agrees(lambda x, y: [torch.div(x, by, rounding_mode="trunc") for by in (y, 0.3)], x, y, exact=True)


def test_a_power_rounds_its_python_number(ctx: Context) -> None:
    ctx.agrees(lambda x, y: (x**0.3, 0.3**y), ctx.tensor([1e30, 2.0], BF16), ctx.tensor([-20.0, 2.0], BF16))
    ctx.agrees(lambda x: x**0.5, ctx.tensor([-inf, 4.0], BF16))
