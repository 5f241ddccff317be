"""The bodies of nested regions, branches and loops are compiled."""

import pytest
import torch
import torch.nn.functional as F
from harness import Context, same
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.compiler import nested_compile_region
from weft.torch import explain


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_region_in_training(ctx: Context, dynamic):
    block = nested_compile_region(lambda x, w: F.log_softmax(F.layer_norm(F.gelu(x), x.shape[-1:]) * w, -1) + x)
    fn = ctx.compile(lambda x, w: block(block(x.t(), w) * 2, w.cos()), dynamic)
    inputs = ctx.randn(7, 5).requires_grad_(), ctx.randn(7).requires_grad_()
    ctx.agrees(fn, *inputs, grad=ctx.randn(5, 7))


def test_nested_region_is_compiled_once(ctx: Context):
    block = nested_compile_region(lambda x: F.silu(x).softmax(-1))
    report = explain(lambda x: block(block(block(x))))(ctx.randn(3, 8))
    assert ([program.calls for program in report.programs], report.fallbacks) == ([1], [])


def test_nested_region_writes_its_input(ctx: Context):
    @nested_compile_region
    def layer(cache, position, x):
        cache[position] = x.sin()
        return cache.sum(0, True)

    def fn(first, second, position, x):
        return layer(second, position, layer(first, position, x))

    inputs = ctx.randn(9, 4), ctx.randn(9, 4), ctx.tensor([3]), ctx.randn(1, 4)
    with torch.no_grad():
        ctx.agrees(fn, *inputs)
        assert len(explain(fn)(*inputs).programs) == 1, "a cache is copied"


def test_nested_region_draws_anew_in_each_call(ctx: Context):
    block = nested_compile_region(lambda x: F.dropout(x.exp()))  # its own derivative
    x, y = (torch.zeros(1000, device=ctx.device, requires_grad=True) for _ in range(2))
    results = ctx.compile(lambda x, y: (block(x), block(y)))(x, y)
    assert 400 < (results[0] != results[1]).sum() < 600
    same(torch.autograd.grad(sum(results).sum(), (x, y)), results)


@pytest.mark.parametrize("training", [False, True])
def test_branches(ctx: Context, training):
    def inner(y):
        return torch.cond(y.amax() > 3, lambda z: z.exp(), lambda z: z.softmax(-1), (y,))

    fn = ctx.compile(lambda x: torch.cond(x.sum() > 0, inner, lambda y: y.cos(), (x * 2,)) + 1)
    for values in [1.0, 2.0], [1.0, 0.5], [1.0, -2.0]:
        x = ctx.tensor(values).requires_grad_(training)
        ctx.agrees(fn, x, grad=ctx.randn(2) if training else None)


def test_branch_on_a_size(ctx: Context):
    fn = ctx.compile(lambda x: torch.cond(len(x) > 4, lambda: x.t().sin(), lambda: x.t() / len(x), ()), dynamic=True)
    for rows in 3, 6:
        ctx.agrees(fn, ctx.randn(rows, 7))


def test_while_loop(ctx: Context):
    def function(count, x, w):
        return while_loop(lambda i, y: i < count, lambda i, y: (i + 1, (y @ w).tanh()), (torch.zeros_like(count), x))

    fn, x, w = ctx.compile(function), ctx.randn(3, 8), ctx.randn(8, 8)
    for count in 3, 0:
        ctx.agrees(fn, ctx.tensor(count), x, w)
    assert fn(ctx.tensor(0), x, w)[1].data_ptr() != x.data_ptr()


def test_while_loop_with_an_integer_and_a_gradient(ctx: Context):
    def counted(x):
        steps, y = while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin() + i), (0, x))
        return y * steps

    ctx.agrees(counted, ctx.randn(5))

    def doubled(x):
        return while_loop(lambda y: y.abs().sum() < 40, lambda y: (y * 2 + y.sin(),), (x,))[0]

    x = ctx.randn(5).requires_grad_()
    same(*((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (ctx.compile(doubled), doubled)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_scan(ctx: Context, dynamic):
    def function(state, xs, decay):
        def step(h, x):
            h = (h * decay + x).tanh()
            return h, (h.sum(-1), h.t() * 2)

        return scan(step, state, xs)

    ctx.agrees(ctx.compile(function, dynamic), ctx.randn(3, 5), ctx.randn(4, 3, 5), ctx.randn(5))


def test_scan_and_map_in_training(ctx: Context):
    def function(state, xs):
        last, ys = scan(lambda h, x: ((h * x).sin(), h + x), state, xs, dim=1, reverse=True)
        return map_rows(lambda y: y.softmax(-1) * last.sum(), ys)

    inputs = ctx.randn(3, 5).requires_grad_(), ctx.randn(3, 4, 5).requires_grad_()
    same(*((y := f(*inputs), torch.autograd.grad(y.square().sum(), inputs)) for f in (ctx.compile(function), function)))
    assert not explain(function)(*inputs).fallbacks
