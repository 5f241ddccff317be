"""Whole training steps: random numbers, autocast, optimisers, memory and several processes."""

import copy
import os
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Context, on_gpu, same
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from weft._torch import reuse, rewrites
from weft.torch import explain


def step(model: nn.Module, forward: Any, *inputs: Tensor) -> list[Tensor]:
    model.zero_grad()
    (loss := forward(*inputs).float().square().mean()).backward()
    return [loss, *(p.grad for p in model.parameters()), *model.buffers()]


def steps_agree(model: nn.Module, *inputs: Tensor, tolerance: float | None = None, **options: Any) -> None:
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="weft", fullgraph=True, **options)
    for x in inputs:
        same(step(twin, compiled, x), step(model, model, x), tolerance=tolerance, strides=True)


def test_transformer_layer_with_dynamic_sizes(ctx: Context) -> None:
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=True, device=ctx.device)
    steps_agree(layer, ctx.randn(3, 5, 16), ctx.randn(2, 9, 16), dynamic=True)


@pytest.mark.half_matmul
def test_transformer_layer_under_autocast(ctx: Context) -> None:
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, device=ctx.device)
    with torch.autocast(ctx.device, torch.bfloat16):
        steps_agree(layer, ctx.randn(3, 8, 16), tolerance=2e-2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_convolutional_network(ctx: Context, layout: torch.memory_format) -> None:
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 4, 1),
        nn.AdaptiveAvgPool2d(1),
    )
    model, x = nn.Sequential(*layers, nn.Flatten()).to(ctx.device, memory_format=layout), ctx.randn(2, 3, 11, 9)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        steps_agree(model, x.contiguous(memory_format=layout), x.contiguous(memory_format=layout) * 2)
    left = {fallback.op for fallback in explain(model)(x).fallbacks}
    assert left <= {"aten.convolution.default", "aten.convolution_backward.default", "aten.as_strided.default"}


@pytest.mark.half_matmul
def test_half_precision_convolutions_run_channels_last(ctx: Context) -> None:
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, groups=16), nn.GroupNorm(2, 16)
    model = nn.Sequential(*layers, nn.ConvTranspose2d(16, 8, 2)).to(ctx.device, torch.float16)
    x = ctx.randn(2, 8, 9, 7, dtype=torch.float16)
    steps_agree(model, x, tolerance=5e-3)
    same(torch.compile(model, backend="weft")(x), model(x), tolerance=5e-3, strides=True)
    between = explain(model)(x).programs[1].source
    assert "f16[2, 16, 7, 5] order [0, 2, 3, 1]" in between
    assert "order=[0, 2, 3, 1]" in between


@pytest.mark.parametrize("foreach", [False, True])
def test_optimiser_step(ctx: Context, foreach: bool) -> None:
    ours = [ctx.randn(5, 7).requires_grad_(), ctx.randn(33).requires_grad_()]
    theirs = copy.deepcopy(ours)
    compiled = torch.compile(torch.optim.AdamW(ours, 0.1, foreach=foreach).step, backend="weft")
    eager = torch.optim.AdamW(theirs, 0.1, foreach=foreach).step
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = b.grad = torch.randn_like(a)
        compiled()
        eager()
    same(ours, theirs)


@pytest.mark.parametrize("foreach", [False, True])
def test_clipped_optimiser_step_writes_its_states_in_place(ctx: Context, foreach: bool) -> None:
    parameters = [ctx.randn(64 + 8 * i, 64).requires_grad_() for i in range(4)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    (optimiser := torch.optim.AdamW(parameters, foreach=foreach)).step()

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, 1, foreach=foreach)
        optimiser.step()

    report = explain(update)()
    assert not report.fallbacks
    assert sum(program.source.count("update(") for program in report.programs) >= 4 * len(parameters)
    assert not any("layout(" in program.source for program in report.programs), "a state is stored apart"


@pytest.mark.half_matmul
def test_unaligned_matmul_is_padded(ctx: Context, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(rewrites, "_PADDING_COST", 0)
    monkeypatch.setattr(rewrites, "_PADDING_COST_EACH", 0)
    layer, x = nn.Linear(13, 21, device=ctx.device, dtype=torch.float16), ctx.randn(2, 5, 13, dtype=torch.float16)
    steps_agree(nn.Sequential(nn.LayerNorm(13).to(x), layer), x)
    assert any("f16[10, 24]" in program.source for program in explain(layer)(x).programs)


@pytest.mark.half_matmul
def test_gradient_of_loss_overwrites_the_logits(ctx: Context) -> None:
    """Nothing else of their size is saved or made."""

    def loss(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy((x @ w).float().flatten(0, 1), labels)

    x, w = ctx.randn(4, 16, 8).half().requires_grad_(), ctx.randn(8, 8192).half().requires_grad_()
    inputs = x, w, ctx.ints(0, 8192, 64)
    forward, backward = explain(loss)(*inputs).programs
    assert all(output["shape"][-1:] != [8192] for output in forward.report["outputs"])
    assert "update(" in backward.source
    ctx.agrees(loss, *inputs, grad=ctx.tensor(1.0), allow=["mm"], tolerance=2e-3)


@pytest.mark.half_matmul
@pytest.mark.parametrize("wide_softmax", [False, True])
def test_padded_logits_with_a_bias_are_overwritten_too(
    ctx: Context, wide_softmax: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(rewrites, "_PADDING_COST", 0)
    monkeypatch.setattr(rewrites, "_PADDING_COST_EACH", 0)

    def loss(x: Tensor, w: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(x, w, bias).flatten(0, 1)
        return F.nll_loss(logits.log_softmax(1, torch.float32 if wide_softmax else None).float(), labels)

    parameters = (ctx.randn(*shape).half().requires_grad_() for shape in ((4, 16, 8), (8197, 8), (8197,)))
    inputs = *parameters, ctx.ints(0, 8197, 64)
    for program in explain(loss)(*inputs).programs:
        assert program.report["workspace_bytes"] < 64 * 8197
        assert "layout(" not in program.source or [64, 8200] not in (out["shape"] for out in program.report["outputs"])
    ctx.agrees(loss, *inputs, grad=ctx.tensor(1.0), allow=["mm", "addmm"], tolerance=2e-3)


def test_pad_of_a_function_of_a_slice(ctx: Context) -> None:
    def fn(x: Tensor, row: Tensor) -> Any:
        y, steps = x[:, :5], torch.arange(5, device=x.device)
        parts = y.exp() * steps + x[:, :1], y * row, y + x[:, 1:6], y.cumsum(1), y / y.sum(1, True), y.t() * 2
        return [F.pad(part, (0, 3), value=2) for part in parts], F.pad(x[:3].sin(), (0, 0, 0, 2))

    x = ctx.randn(5, 8)
    x[:, 6:] = torch.nan
    ctx.agrees(fn, x, ctx.randn(5))


@pytest.mark.parametrize("differentiable_write", [False, True])
def test_gradient_sees_an_input_from_before_its_write(ctx: Context, differentiable_write: bool) -> None:
    def fn(x: Tensor, state: Tensor) -> Tensor:
        y = (state.t().sin() * x).cos()
        state.add_(x if differentiable_write else 1)
        return y

    x, state = ctx.randn(5, 5).requires_grad_(), ctx.randn(5, 5)
    same(*(torch.autograd.grad(f(x, state.clone()).sum(), x) for f in (ctx.compile(fn), fn)))


class TrackMaximum(torch.autograd.Function):
    """Keeps a statistic of the gradient in a buffer, as delayed scaling does."""

    @staticmethod
    def forward(context: Any, x: Tensor, largest: Tensor) -> Tensor:
        context.largest = largest
        return x * 2

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.largest.add_(gradient.amax(0))
        return gradient * 2, None


@pytest.mark.parametrize("in_both_passes", [False, True])
def test_backward_pass_writes_an_input(ctx: Context, in_both_passes: bool) -> None:
    def fn(x: Tensor, largest: Tensor) -> Tensor:
        if in_both_passes:
            x = x * largest.sin()
            largest.mul_(0.5)
        return TrackMaximum.apply(x, largest).sin()

    ctx.agrees(fn, ctx.randn(3, 4).requires_grad_(), ctx.randn(4), grad=ctx.randn(3, 4))


def test_ordered_effect_gives_the_backward_pass_nothing_of_the_callers(
    ctx: Context, monkeypatch: pytest.MonkeyPatch
) -> None:
    def fn(x: Tensor, scale: Tensor) -> Tensor:
        torch.ops.aten._print("step")
        return (x * scale).sin()

    monkeypatch.setattr(reuse, "_SMALLEST", 1)
    ctx.agrees(fn, ctx.randn(4).requires_grad_(), ctx.randn(4), grad=ctx.randn(4), allow=["_print"])


def test_backward_twice(ctx: Context) -> None:
    x, w = ctx.randn(64, 8).requires_grad_(), ctx.randn(8, 4096)
    loss = ctx.compile(lambda x: (x @ w).sin().mean())(x)
    same(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x), exact=True)
    assert "update(" in explain(lambda x: (x @ w).sin().mean())(x).programs[-1].source, "nothing was at stake"


def test_saved_tensors_come_back_in_another_layout(ctx: Context) -> None:
    fn, x = ctx.compile(lambda x: (x.t().exp() @ x).sin().sum()), ctx.randn(5, 7).mul(0.3).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.contiguous, lambda saved: saved):
        loss = fn(x)
    same(torch.autograd.grad(loss, x), torch.autograd.grad(fn.eager(x), x))


# Random numbers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_rate_and_gradient(ctx: Context, dtype: torch.dtype) -> None:
    count = 1 << 20  # the rate's deviation is 0.0003, and a draw in bfloat16 is off by 0.002
    x = torch.ones(count, dtype=dtype, device=ctx.device, requires_grad=True)
    y = ctx.compile(lambda x: F.dropout(x, 0.1))(x)
    assert (y == 0).sum().item() / count == pytest.approx(0.1, abs=0.001)
    same(y.unique(), ctx.tensor([0, 1 / 0.9], dtype), exact=True)
    same(torch.autograd.grad(y.sum(), x), y.detach(), exact=True)


def test_draws_differ_and_follow_the_seed(ctx: Context) -> None:
    fn, x = (
        ctx.compile(lambda x: (F.dropout(x), F.dropout(x), torch.randn_like(x))),
        torch.ones(4096, device=ctx.device),
    )
    torch.manual_seed(5)
    first, second = fn(x), fn(x)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[0], second[0])
    same(torch.std_mean(first[2]), (ctx.tensor(1.0), ctx.tensor(0.0)), tolerance=0.06)
    torch.manual_seed(5)
    same(ctx.fused(fn, x, allow=frozenset({"randint"})), first, exact=True)


@pytest.mark.parametrize("inside", [True, False])
def test_dropout_repeats_under_checkpointing(ctx: Context, inside: bool) -> None:
    def block(x: Tensor) -> Tensor:
        return F.dropout(x.exp())  # its own derivative

    x = ctx.randn(1000).requires_grad_()
    if inside:
        y = ctx.compile(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    else:
        y = checkpoint(ctx.compile(block), x, use_reentrant=False)
    assert 400 < (y == 0).sum() < 600
    same(torch.autograd.grad(y.sum(), x), y.detach())


@on_gpu
def test_dropout_draws_anew_on_each_replay(ctx: Context) -> None:
    fn, x, graph = ctx.compile(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device=ctx.device), torch.cuda.CUDAGraph()
    fn(x)
    with torch.cuda.graph(graph):
        y = fn(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert 1800 < (y != first).sum() < 2300


# Several processes


def train_one_rank(rank: int, folder: str) -> None:
    os.environ["WEFT_SIMULATE"] = "1"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 640), nn.LayerNorm(640), nn.GELU(), nn.Linear(640, 640), nn.SiLU(), nn.Linear(640, 4)
    )
    twin, batch = copy.deepcopy(model), torch.randn(2, 6, 8)
    # Small buckets make PyTorch split the graph.
    compiled = torch.compile(nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=1), backend="weft")
    for _ in range(2):
        same(step(twin, compiled, batch[rank])[1:], step(model, model, batch)[1:])
    dist.destroy_process_group()


def test_distributed_data_parallel(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_one_rank, (str(tmp_path),), nprocs=2)


def test_gradients_whose_values_are_not_in_memory(ctx: Context) -> None:
    x = torch.ones(1, device=ctx.device, requires_grad=True)
    compiled = torch.compile(lambda x: x * x * 3, backend="weft", fullgraph=True)
    negated = torch.tensor([1 + 2j], device=ctx.device).conj().imag
    assert torch.autograd.grad(compiled(x), x, negated)[0].item() == -12
    assert torch.autograd.grad(compiled(x).sgn().sum(), x)[0].item() == 0
