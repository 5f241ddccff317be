"""Indices out of range, and CUDA contexts. Each docstring states the right behaviour."""

import subprocess
import sys
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from harness import Context, on_gpu, same
from torch import Tensor
from weft._torch import runtime


def in_new_process(body: str) -> subprocess.CompletedProcess[str]:
    """A trap ends the CUDA context, and with it every later test of the process."""
    script = "import torch, weft.torch\n" + textwrap.dedent(body)
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)


def lookup(table: Tensor, index: Tensor) -> Tensor:
    return table[index] * 2


def test_index_error_names_the_function_at_fault(ctx: Context) -> None:
    """On a GPU another function raises it, and the context stays usable."""
    fn, other, table = ctx.compile(lookup), ctx.compile(torch.sin), ctx.randn(10, 8)
    other(table)
    with pytest.raises(IndexError, match=r"in 'lookup \(.*test_host.py:\d+\)'"):
        rows = fn(table, ctx.tensor([9, 10]))
        assert rows.isnan().all(1).tolist() == [False, True]
        other(table)
    ctx.agrees(fn, table, ctx.tensor([9, 0]), exact=True)


def test_bad_label_gives_no_plausible_loss(ctx: Context) -> None:
    """The loss is NaN until the error is raised."""
    fn = ctx.compile(lambda x, labels: F.cross_entropy(x, labels))
    x, labels = ctx.randn(4, 10), ctx.tensor([1, 2, 3, 4])
    with pytest.raises(IndexError, match="a gather or scatter in '<lambda> "):
        assert fn(x, ctx.tensor([1, 2, 3, 10])).isnan()
        fn(x, labels)
    ctx.agrees(fn, x, labels)


@pytest.mark.parametrize("ctx", ["cpu"], indirect=True)  # on a GPU, eager stops the context for some of these
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.index_put((i,), i),
        lambda x, i: x.scatter(0, i[None], 1),
    ],
)
def test_index_into_an_empty_axis_is_an_error(ctx: Context, use: Callable[[Tensor, Tensor], Tensor]) -> None:
    """No index is in range, although there is nothing to read or write."""
    ctx.rejects(ctx.compile(use), ctx.randn(0, 3).long(), ctx.tensor([0]))


@pytest.mark.parametrize(
    ("after", "traps"),
    [(torch.sin, False), (lambda y: y.sort().values, False), (torch.argmax, True), (lambda y: y.sort().indices, True)],
)
def test_program_traps_if_a_later_op_would_lose_its_nan(
    ctx: Context, monkeypatch: pytest.MonkeyPatch, after: Callable[[Tensor], Tensor], traps: bool
) -> None:
    """The lookup's own program cannot see what follows the product."""
    seen, load = {}, runtime._load

    def watch(source: str, *arguments: Any) -> Any:
        seen[source] = arguments[-1]
        return load(source, *arguments)

    monkeypatch.setattr(runtime, "_load", watch)
    ctx.compile(lambda t, i: after(t[i] @ t))(ctx.randn(65, 65), ctx.ints(0, 65, 65))
    assert [flag for source, flag in seen.items() if "index(" in source] == [traps]


@on_gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("result", ["x.index_copy_(0, i, x[:1] + 1)", "x.long()[i]", "x[i] > 0", "(x[i] @ x).argmax()"])
def test_bad_index_that_leaves_no_nan_stops_the_context(
    ctx: Context, result: str, captured: bool, pytestconfig: pytest.Config
) -> None:
    """The read fails, as in eager, and the function is named."""
    if pytestconfig.getoption("--sanitized", False):
        pytest.skip("compute-sanitizer counts a trap as an error")
    done = in_new_process(f"""
        @torch.compile(backend="weft")
        def culprit(x, i):
            return {result}
        x, i = torch.randn(8, 8, device="cuda"), torch.tensor([3], device="cuda")
        culprit(x, i).cpu()
        if {captured}:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = culprit(x, i)
        print("ready", flush=True)
        i.fill_(8)
        if {captured}:
            graph.replay()
        else:
            y = culprit(x, i)
        print(y.cpu())
    """)
    assert done.stdout == "ready\n", done.stderr
    assert "a gather or scatter in 'culprit " in done.stderr


@on_gpu
@pytest.mark.cluster_of_16
def test_calls_follow_a_green_context(ctx: Context) -> None:
    """A call is ordered with the current context's work, and its clusters fit that context."""
    fn, x = ctx.compile(lambda x: x.softmax(-1)), ctx.randn(8, 1 << 18)
    ctx.agrees(fn, x)
    for multiprocessors in 16, 8, 64:
        green = torch.cuda.GreenContext.create(multiprocessors, 0)
        green.set_context()
        try:
            fn(x)
            torch.cuda._sleep(50_000_000)  # type: ignore[no-untyped-call]
            same(fn(x.normal_()), x.softmax(-1))
        finally:
            green.pop_context()
        del green
        torch.cuda.synchronize()
        with ThreadPoolExecutor(1) as pool:
            same(pool.submit(fn, x).result(), x.softmax(-1))
