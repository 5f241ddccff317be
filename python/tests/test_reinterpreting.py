"""Views as another type, and complex numbers."""

import itertools

import pytest
import torch
from harness import Context, same
from weft.torch import explain

WIDTHS = torch.uint8, torch.int16, torch.int32, torch.int64


def is_one_kernel(fn, *inputs):
    report = explain(fn)(*inputs)
    return (len(report.kernels), report.fallbacks) == (1, [])


@pytest.mark.parametrize("dynamic", [False, True])
def test_view_between_any_widths(ctx: Context, dynamic):
    def fn(*tensors):
        return [(x + 1)[1:].view(dtype) ^ 5 for x, dtype in itertools.product(tensors, WIDTHS)]

    ctx.agrees(ctx.compile(fn, dynamic), *(ctx.ints(0, 255, 3, 48, dtype=torch.uint8).view(t) for t in WIDTHS))


def test_view_that_is_stored_or_returned(ctx: Context):
    def fn(words, halves):
        y = words * 3
        return y, y[1:].view(torch.uint8)[:, 3::2], y[:, 2:].view(torch.int64), halves[1:].view(torch.float32) * 2

    inputs = ctx.ints(0, 2**20, 4, 8, dtype=torch.int32), ctx.randn(5, 8, dtype=torch.bfloat16)[1:, 2:]
    y, narrow, wide, _ = ctx.agrees(fn, *inputs, exact=True, strides=True)
    assert (narrow.data_ptr() - y.data_ptr(), wide.data_ptr() - y.data_ptr()) == (35, 8)


def test_unpacking_weights_is_one_kernel(ctx: Context):
    def fn(words, scales):
        packed = words.view(torch.uint8)
        return (torch.stack([packed & 15, packed >> 4], -1).flatten(1) - 8.0) * scales

    inputs = ctx.ints(0, 2**31, 4, 8, dtype=torch.int32), ctx.randn(4, 1)
    ctx.agrees(fn, *inputs)
    assert is_one_kernel(fn, *inputs)


def test_write_through_a_view_of_another_width(ctx: Context):
    def fn(words, flags):
        words.view(torch.uint8)[:, 1] = flags.view(torch.uint8)
        return words + 1

    ctx.agrees(fn, ctx.ints(0, 2**31, 4, 2, dtype=torch.int32), ctx.ints(0, 2, 4).bool())


def rotate(x, table, positions):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)).transpose(1, 2)
    turned = pairs * table[positions][None, None]
    return torch.view_as_real(turned.transpose(1, 2)).flatten(3).to(x.dtype)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary_embedding_and_its_gradient(ctx: Context, dynamic):
    x, table = ctx.randn(2, 5, 3, 16, dtype=torch.bfloat16), torch.polar(ctx.randn(9, 8).abs(), ctx.randn(9, 8))
    inputs = table, ctx.ints(0, 9, 5)
    assert dynamic or is_one_kernel(rotate, x, *inputs)
    ctx.agrees(ctx.compile(rotate, dynamic), x.requires_grad_(), *inputs, grad=torch.randn_like(x), allow=["conj"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_complex_arithmetic(ctx: Context, dtype):
    def fn(z, w, x):
        product = z * w.conj() - torch.polar(x.abs(), x) * 2j + torch.complex(x, -x) * x
        joined = torch.cat([product.t()[1:].t(), x, torch.where(x > 0, z, -w)], 1)
        return product, joined.sum(0), torch.add(z, w, alpha=0.5).abs(), product.angle(), z.real * w.imag, x.to(z.dtype)

    z, w = (torch.view_as_complex(ctx.randn(4, 3, 2, dtype=dtype)) for _ in range(2))
    ctx.agrees(fn, z, w.t().contiguous().t(), ctx.randn(4, 3, dtype=dtype), strides=True, allow=["view_as_real"])


def test_view_as_a_complex_type_and_exponential(ctx: Context):
    def fn(x, angles):
        turned = (x * 2).view(torch.complex64) * torch.exp(1j * angles)
        return turned.view(torch.int16).view(torch.float32) + 1

    inputs = ctx.randn(3, 8), ctx.randn(4)
    ctx.agrees(fn, *inputs)
    assert is_one_kernel(fn, *inputs)
    extremes = ctx.tensor([[torch.inf, 0], [-torch.inf, 1], [89, 1.5], [torch.nan, 0]])

    def real_part(x):
        return torch.view_as_real(torch.view_as_complex(x).exp())[:, 0]

    # On a GPU, eager overflows where exp(89) does, although the result is finite.
    ctx.agrees(real_part, extremes, want=real_part(extremes.cpu()).to(ctx.device))


def test_lazy_conjugates(ctx: Context):
    def fn(z, w):
        w.mul_(z)
        return (z * 2).conj()[1:], torch.fft.fft((z + w).conj()) * z

    z, w = (torch.view_as_complex(ctx.randn(6, 2)) for _ in range(2))
    same(*((f(z.conj(), v := w.clone()), v) for f in (ctx.compile(fn), fn)), tolerance=1e-5)

    def square(z):
        return z * z

    z.requires_grad_()
    same(*(torch.autograd.grad(f(z), z, w.conj()) for f in (ctx.compile(square), square)))
