"""A compiled function keeps eager's meaning whatever its arguments' signs, storage and tangents, and on any stream."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import weft.torch
from harness import Context, on_gpu, same
from torch import Tensor
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import _disable_current_modes

SIGNED: dict[str, Callable[[Tensor, int], Any]] = {
    "roll": lambda x, n: x.roll(n, 1) * 2,
    "select": lambda x, n: (x[n] * 2, x.select_scatter(x[0], 0, n)),
    "slice": lambda x, n: (x[n:] * 2, x[:, :n] + 1),
    "pad": lambda x, n: F.pad(x, (n, 1)) * 2,
    "diagonals": lambda x, n: (x.tril(n), x.diagonal(n) * 2),
    "number": lambda x, n: (x + n, torch.arange(n, 9, device=x.device)),
}


@pytest.mark.parametrize("name", SIGNED)
def test_integer_argument_changes_sign(ctx: Context, name: str) -> None:
    fn, x = ctx.compile(SIGNED[name], dynamic=None), ctx.randn(6, 9)
    for n in 2, 3, -4, 0, -2:
        same(fn(x, n), fn.eager(x, n), exact=True)


def test_symbolic_index_past_the_end_is_refused(ctx: Context) -> None:
    fn = ctx.compile(lambda x, n: x.select_scatter(x[0], 0, n), dynamic=True)
    ctx.agrees(fn, ctx.randn(6, 9), 5)
    ctx.rejects(fn, ctx.randn(6, 9), 6)


def test_slices_whose_length_depends_on_data(ctx: Context) -> None:
    fn, x = ctx.compile(lambda x, n: (x[:n] * 2, x[n:].sum(), x[x > 0][1:] + 1)), ctx.randn(9)
    for n in map(ctx.tensor, (2, 0, -3, 20)):
        same(fn(x, n), fn.eager(x, n))


def test_as_strided_counts_from_the_start_of_the_storage(ctx: Context) -> None:
    def write(x: Tensor) -> Tensor:
        x.as_strided((2, 2), (4, 1), 5).add_(100)
        return x * 2

    def read(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.as_strided((3,), (2,), 4) * 2, x[2:].slice_scatter(x[:1], 0, 1, 2).as_strided((3,), (1,), 5) + 1

    for function, starts in itertools.product((write, read), ((0, 3), (3, 0))):
        torch.compiler.reset()
        fn = ctx.compile(function)
        for start in starts:
            got, want = (torch.arange(14.0 + 2 * start, device=ctx.device) for _ in range(2))
            same((fn(got[start : start + 14]), got), (function(want[start : start + 14]), want), exact=True)


@pytest.mark.parametrize("starts", [(1, 3, 0, 2), (3, 1, 2)])
@pytest.mark.parametrize("detach", [False, True])
def test_inputs_overlap_in_some_calls(ctx: Context, starts: tuple[int, ...], detach: bool) -> None:
    def function(a: Tensor, b: Tensor) -> Tensor:
        a.mul_(2)
        return a + b

    def call(function: Callable[..., Tensor], matrix: Tensor, start: int) -> tuple[Tensor, Tensor]:
        views = matrix[:, :3], matrix[:, start : start + 3]
        return function(*(view.detach() if detach else view for view in views)), matrix

    fn, matrix = ctx.compile(function), ctx.randn(7, 6)
    for start in starts:
        same(call(fn, matrix.clone(), start), call(function, matrix.clone(), start), exact=True)


def test_result_is_a_view_of_overlapping_inputs(ctx: Context) -> None:
    def function(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a.mul_(2), b[1:]

    x = ctx.randn(7)
    same(*((f((y := x.clone())[2:6], y[:4]), y) for f in (ctx.compile(function), function)), exact=True)


def test_overlap_is_seen_after_a_tensor_subclass(ctx: Context) -> None:
    def function(pair: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return (pair * 2).a + b + a.add_(1) + b

    fn, pair, x = ctx.compile(function), TwoTensor(ctx.randn(4), ctx.randn(4)), ctx.randn(8)
    for start in 4, 1:
        same(*((f(pair, (y := x.clone())[:4], y[start : start + 4]), y) for f in (fn, function)))


def test_forward_mode_tangent_is_carried(ctx: Context) -> None:
    fn, x = ctx.compile(lambda x: x.sin() * 2), ctx.randn(5)
    fn(x)
    with forward_ad.dual_level():
        same(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, torch.ones_like(x)))).tangent, x.cos() * 2)


def test_unknown_mode_is_refused(ctx: Context) -> None:
    x = ctx.randn(3)
    same(torch.compile(lambda x: x + 1, backend="weft", mode="reduce-overhead")(x), x + 1)
    with pytest.raises(RuntimeError, match="reduce_overhaed"):
        torch.compile(lambda x: x + 2, backend="weft", mode="reduce_overhaed")(x)


# Side effects

WATCHED: list[Tensor] = []
NOTES: list[tuple[str, float]] = []


@torch.library.custom_op("weft_tests::look", mutates_args=())
def look() -> None:
    WATCHED.append(WATCHED[0].clone())


look.register_fake(lambda: None)
torch.fx.node.has_side_effect(torch.ops.weft_tests.look.default)


def test_nothing_crosses_a_side_effect(ctx: Context) -> None:
    def function(x: Tensor, big: Tensor) -> tuple[Tensor, Tensor]:
        y = big * 2
        x.add_(1)
        torch.ops.weft_tests.look.default()
        return y, (big @ big).sin()

    WATCHED[:] = [x := ctx.tensor([1.0])]
    programs = weft.torch.explain(function)(x, ctx.randn(4, 4)).programs
    assert WATCHED[1].item() == 2
    assert ["sin" in program.source for program in programs] == [False, True]
    assert "multiply" in programs[0].source


class Lane(torch.Stream):
    """A stream for the simulator, which notes each call and the value of a watched tensor at that time."""

    def note(self, call: str) -> None:
        with _disable_current_modes():  # tracing makes some of the calls too
            NOTES.append((call, WATCHED[0].item()))

    def __enter__(self) -> None:
        self.note("enter")

    def __exit__(self, *_: Any) -> None:
        self.note("exit")

    def wait_stream(self, stream: torch.Stream) -> None:
        self.note("wait_stream")

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        self.note("record")
        return event or torch.Event("cpu")

    def wait_event(self, event: torch.Event) -> None:
        self.note("wait")


@pytest.mark.parametrize("ctx", ["cpu"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_on_streams_keep_their_places(ctx: Context, dynamic: bool) -> None:
    def function(x: Tensor, count: Tensor) -> Tensor:
        y = x.sin()
        count.add_(1)
        side.wait_stream(main)
        with side:
            z = y.tanh() * x.shape[0]
            event.record(side)
            done = side.record_event()
            count.add_(1)
        count.add_(1)
        event.wait(main)
        count.add_(1)
        main.wait_event(done)
        return z + y

    main, side, event = Lane(device="cpu"), Lane(device="cpu"), torch.Event("cpu")
    x, WATCHED[:] = ctx.randn(6).requires_grad_(), [ctx.tensor([0.0])]
    fn = ctx.compile(function, dynamic)
    fn(x, WATCHED[0])
    NOTES.clear()
    got, want = ctx.fused(fn, x, WATCHED[0].zero_()), x.sin().tanh() * 6 + x.sin()
    same((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))
    assert NOTES[:2] == [("wait_stream", 1), ("enter", 1)]
    assert NOTES[NOTES.index(("exit", 2)) - 1] == ("enter", 1)
    assert [note for note in NOTES if note[0] in ("record", "wait")] == [*[("record", 1)] * 2, ("wait", 3), ("wait", 4)]


@on_gpu
@pytest.mark.parametrize("kind", [torch.Event, torch.cuda.Event])
def test_event_is_recorded_after_the_work_before_it(ctx: Context, kind: type) -> None:
    def function(x: Tensor, big: Tensor) -> tuple[Tensor, Tensor]:
        y = x * 2
        event.record()
        return y, (big @ big).sin()

    event, x, big = kind(), ctx.randn(5), ctx.randn(8, 8)
    programs = weft.torch.explain(function)(x, big).programs
    assert [("multiply" in p.source, "sin" in p.source) for p in programs] == [(True, False), (False, True)]
    same(ctx.compile(function)(x, big), function(x, big))


@on_gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_work_on_a_side_stream(ctx: Context, dynamic: bool, training: bool) -> None:
    def function(x: Tensor, total: Tensor) -> Tensor:
        y = (x @ x).sin()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = (y @ y).tanh() * x.shape[0]
            total.add_(z.detach().mean())
            done = side.record_event()
        torch.cuda.current_stream().wait_event(done)
        return z + y + total

    side, fn = torch.cuda.Stream(), torch.compile(function, backend="weft", dynamic=dynamic)
    for size in 64, 96:
        x, results = (ctx.randn(size, size) / size).requires_grad_(training), []
        for call in fn, function:
            y = call(x, total := ctx.tensor([1.0]))
            results.append((y, total, torch.autograd.grad(y.sum(), x) if training else ()))
        same(*results, tolerance=1e-2)
