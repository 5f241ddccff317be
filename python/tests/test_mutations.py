"""A custom op that writes its arguments gets the tensors themselves, unless their old contents are still needed."""

import copy

import pytest
import torch
from harness import Context, same, storages
from torch import Tensor
from weft.torch import explain

SEEN: list[int] = []


@torch.library.custom_op("weft_tests::store", mutates_args=["cache"])
def store(cache: Tensor, row: Tensor, index: int = 0) -> None:
    SEEN.append(cache.data_ptr())
    cache[index] += row


@torch.library.custom_op("weft_tests::bump", mutates_args=["tensors", "extra"])
def bump(tensors: list[Tensor], extra: Tensor | None, *, by: float) -> tuple[Tensor, Tensor]:
    for tensor in tensors if extra is None else [*tensors, extra]:
        SEEN.append(tensor.data_ptr())
        tensor += by
    return tensors[0] * 2, tensors[0].sum()


@torch.library.custom_op("weft_tests::flip_into", mutates_args=["out"])
def flip_into(out: Tensor, x: Tensor) -> Tensor:
    """Gives other values if its arguments share memory."""
    for i in range(len(x)):
        out[i] = x[-1 - i]
    return out * 3


bump.register_fake(lambda tensors, extra, by: (tensors[0] * 2, tensors[0].sum()))
flip_into.register_fake(lambda out, x: torch.empty_like(out))


def whole(a, b, x):
    store(a, x.sin())
    return x + 1


def twice_between_readers(a, b, x):
    before = a.sum(0) * x
    store(a, x, 1)
    between = a.cos()
    store(a, between[1], 2)
    return before + a[2], between, a.t()


def views(a, b, x):
    store(a[2:], x)
    store(b.t(), a[:, 0], 3)
    return a.as_strided((2,), (1,), 8) * 2, b.view(torch.int32)


def lists(a, b, x):
    return bump([a[0], a[3], b], None, by=2)[1], bump([b], x, by=1)[0]


def among_other_writes(a, b, x):
    a[1] = x
    old = a.sum()
    store(a, x * 2)
    a.mul_(3)
    store(a, x, 4)
    a[5] = b[0]
    return old, a + b


def run(function, inputs):
    """The results, the inputs' memory afterwards, and the place in that memory of each tensor that an op was given."""
    inputs = copy.deepcopy(inputs)
    SEEN.clear()
    with torch.no_grad():
        results = function(*inputs)
    places = [[(i, p - x.data_ptr()) for i, x in enumerate(inputs) if 0 <= p - x.data_ptr() < x.nbytes] for p in SEEN]
    return (results, storages(inputs)), places


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [whole, twice_between_readers, views, lists, among_other_writes])
def test_op_gets_the_callers_tensor(ctx: Context, fn, dynamic):
    inputs = ctx.randn(6, 4), ctx.randn(6, 4), ctx.randn(4)
    (got, places), (want, expected) = run(ctx.compile(fn, dynamic), inputs), run(fn, inputs)
    same(got, want)
    assert places == expected


def test_halves_of_one_buffer_at_any_offset(ctx: Context):
    def fn(keys, values, x):
        store(keys[1], x[0])
        store(values[1:], keys[1] + x)
        return values.sum()

    compiled = ctx.compile(fn)
    for start in 1, 2:
        both = ctx.randn(4, 3, 4)
        inputs = both[start], both[start + 1], ctx.randn(4)
        (got, places), (want, expected) = run(compiled, inputs), run(fn, inputs)
        same(got, want)
        assert places == expected


def test_no_kernel_touches_the_cache_or_an_empty_buffer(ctx: Context):
    def fn(cache, x):
        out = torch.empty_like(x)
        flip_into(out, x)
        store(cache, out)

    assert not explain(fn)(ctx.randn(6, 4), ctx.randn(4)).kernels


def test_old_contents_survive_where_they_are_needed(ctx: Context):
    def fn(x, w):
        kept, first, second = x.clone(), x.sin(), x.sin()
        store(kept, x[1])
        return (flip_into(first, second) * w).cos() + second + first, kept * w, x + 1

    x, w = ctx.randn(5, 4), ctx.randn(4).requires_grad_()
    results = [f(x.clone(), w) for f in (ctx.compile(fn), fn)]
    same(*((y, torch.autograd.grad(y[0].sum() + y[1].sum(), w)) for y in results))


def test_saved_tensor_is_not_the_callers(ctx: Context):
    """The backward pass may overwrite what it alone reads."""

    def fn(state, w):
        store(state, state[1] * 2)
        return (state * w).sin()

    state, w = ctx.randn(512, 512), ctx.randn(512, 512).requires_grad_()
    same(*((torch.autograd.grad(f(s := state.clone(), w).sum(), w), s) for f in (ctx.compile(fn), fn)))


@pytest.mark.parametrize("shape", [(9, 9), (5, 9), (9, 5)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_filled_diagonal_needs_no_copy(ctx: Context, shape: tuple[int, int], dynamic: bool) -> None:
    def nearest(x):
        return x.abs().fill_diagonal_(9).amin(1), (x * 2).t().fill_diagonal_(1).sum(0)

    ctx.agrees(ctx.compile(nearest, dynamic), ctx.randn(*shape))
    assert len(explain(lambda x: nearest(x)[0])(ctx.randn(9, 9)).kernels) == 1


@pytest.mark.parametrize("wrap", [False, True])
def test_diagonal_is_filled_wherever_an_input_lies(ctx: Context, wrap: bool) -> None:
    ctx.agrees(lambda x: x.fill_diagonal_(3).sum(1), ctx.randn(5, 5, 5))
    ctx.agrees(lambda x: (x * x).fill_diagonal_(3), ctx.randn(5, 6).requires_grad_(), grad=ctx.randn(5, 6))
    fn = ctx.compile(lambda x: x.fill_diagonal_(3, wrap=wrap) * 2)
    got, want = ctx.randn(40), ctx.randn(40)
    want.copy_(got)
    for view in lambda x: x[:16].view(4, 4), lambda x: x[3:19].view(4, 4), lambda x: x[2:35].view(11, 3):
        same(fn(view(got)), fn.eager(view(want)), exact=True)
        same(got, want, exact=True)


def add_to_row(x, i):
    x[5] += x[6]


def renew_rows(x, i):
    old = x[i]
    x[i] = old.softmax(1)
    return old


def wrap_edges(x, i):
    x[0], x[-1] = x[-2], x[1]
    x[:, 0] = x[:, -2]


def diffuse(x, i):
    x[1:-1, 1:-1] += x[2:, 1:-1] - x[1:-1, :-2]
    x[:, 32:] *= x[:, :32]


@pytest.mark.parametrize("fn", [add_to_row, renew_rows, wrap_edges, diffuse])
def test_part_of_an_input_is_rewritten_from_its_old_content(ctx: Context, fn) -> None:
    x, i = ctx.randn(200, 64), ctx.tensor([7, 199, 0])
    ctx.agrees(lambda x, i: (fn(x, i), x[3] * 2)[1], x, i)
    (program,) = explain(fn)(x, i).programs
    assert program.report["workspace_bytes"] <= (x.nbytes if fn is diffuse else x.nbytes / 10)
