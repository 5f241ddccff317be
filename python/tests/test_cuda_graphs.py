"""The modes that replay CUDA graphs."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from harness import Context, on_gpu, same
from torch import nn
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.profiler import ProfilerActivity, profile
from weft._torch import cuda_graphs
from weft._torch.executable import Executable
from weft._torch.options import Options, parse_options
from weft._torch.regions import Plan

aten = torch.ops.aten


def test_only_the_modes_and_the_option_ask_for_graphs():
    modes = None, "default", "max-autotune-no-cudagraphs", "reduce-overhead", "max-autotune"
    assert [parse_options(mode, None).cuda_graphs for mode in modes] == [False, False, False, True, True]
    assert parse_options(None, {"triton.cudagraphs": True, "epilogue-fusion": True}) == Options(cuda_graphs=True)


def recording(function, *devices):
    """What Weft makes of a function of fake matrices."""
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        inputs = [torch.empty((4, 4) if device == "cuda" else (), device=device) for device in devices]
        plan = Plan(make_fx(function)(*inputs).graph, inference=True)
    context = torch._guards.TracingContext(mode)
    context.fw_metadata = type("Metadata", (), {"static_input_indices": [1]})
    with torch._guards.tracing(context):
        return cuda_graphs.recording_of("inference", plan, Executable("", {}, cuda_graphs.obstacle_in(plan)), None)


def test_what_can_be_recorded(monkeypatch):
    from torch._inductor.compile_fx import cudagraphify

    monkeypatch.delenv("WEFT_SIMULATE", raising=False)
    found = recording(lambda x, y: [aten.copy_(y, aten.mm(x, x))], "cuda", "cuda")
    assert (found.keywords["static_input_idxs"], found.keywords["mutated_input_idxs"]) == ([1], (1,))
    inspect.signature(cudagraphify).bind(None, device_index=0, constants=(), **found.keywords)
    assert not recording(lambda x, rate: [aten.mul(x, rate)], "cuda", "cpu"), "a host scalar would be frozen"
    assert not recording(lambda x: [aten.nonzero(x)], "cuda")
    assert not recording(lambda x: [aten._to_copy(x, device=torch.device("cpu"))], "cuda")
    assert not recording(lambda x: [aten.sin(aten.as_strided(x, [2], [1], 3))], "cuda")


def replays(call):
    """The result of the call, and how many graphs it launched."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True) as trace:
        result = call()
    return result, sum("GraphLaunch" in event.name for event in trace.events())


@on_gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_inference_with_a_static_cache_and_several_sizes(ctx: Context, mode):
    def function(cache, position, x):
        cache[position] = x.sum(0, True)
        return (x @ cache.t()).softmax(-1)

    ours, theirs = (torch.zeros(80, 16, device=ctx.device) for _ in range(2))
    torch._dynamo.mark_static_address(ours)
    for _ in "compiled", "from the cache":
        torch.compiler.reset()
        fn = torch.compile(function, backend="weft", mode=mode, dynamic=True)
        for step, rows in enumerate([3, 3, 3, 5, 5, 5, 3]):
            inputs = ctx.tensor([step]), ctx.randn(rows, 16)
            got, count = replays(lambda: fn(ours, *inputs))  # noqa: B023
            same((got, ours), (function(theirs, *inputs), theirs))
        assert count == 1


@on_gpu
def test_training(ctx: Context):
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 4)).to(ctx.device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="weft", mode="reduce-overhead")

    def step(forward, module, x):
        module.zero_grad()
        (loss := forward(x).square().mean()).backward()
        return [loss.detach(), *(p.grad for p in module.parameters()), *module.buffers()]

    for _ in range(5):
        x = ctx.randn(8, 16)
        got, count = replays(lambda: step(compiled, twin, x))  # noqa: B023
        same(got, step(model, model, x))
    assert count == 2


@on_gpu
def test_dropout_draws_anew(ctx: Context):
    fn = torch.compile(lambda x: F.dropout(x), backend="weft", mode="reduce-overhead")
    draws = [fn(torch.ones(4096, device=ctx.device)).clone() for _ in range(5)]
    assert 1800 < (draws[-1] != draws[-2]).sum() < 2300


@on_gpu
def test_calls_that_cannot_be_replayed(ctx: Context):
    functions = (
        lambda x, n: x * n,
        lambda x, n: x.add_(1),
        lambda x, n: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    )
    for function in functions:
        counters.clear()
        fn = torch.compile(function, backend="weft", mode="reduce-overhead", dynamic=True)
        for step in range(4):
            x, n = ctx.randn(9), torch.tensor(step + 0.5)
            same(*((f(y := x.clone(), n), y) for f in (fn, function)))
        assert counters["inductor"]["cudagraph_skips"]


@on_gpu
def test_misaligned_input_is_written_and_own_capture_works(ctx: Context):
    fn, x = torch.compile(lambda x: x.add_(1) * 2, backend="weft", mode="reduce-overhead"), ctx.tensor([0.0] * 9)[1:]
    torch._dynamo.mark_static_address(x)
    for _ in range(4):
        fn(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fn(x)
    graph.replay()
    same((x, y), (torch.full_like(x, 5), torch.full_like(x, 10)))
