"""PyTorch's fused attention gets `is_causal` if, and only if, its mask is provably causal."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from harness import Context, on_gpu, same
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from weft._torch import causal, partition, passes
from weft._torch.nodes import named_arguments

aten = torch.ops.aten

LENGTH = 203  # several tiles, and rows that the efficient kernel pads
LOWEST = torch.finfo(torch.bfloat16).min
KERNELS = [("cpu", "FLASH"), ("cuda", "CUDNN"), ("cuda", "EFFICIENT")]
each_kernel = pytest.mark.parametrize(("ctx", "kernel"), KERNELS, indirect=True)


@pytest.fixture
def kernel(ctx: Context, request: pytest.FixtureRequest) -> Iterator[str]:
    with sdpa_kernel(getattr(SDPBackend, f"{request.param}_ATTENTION")):
        yield request.param


@pytest.fixture
def flags(monkeypatch: pytest.MonkeyPatch) -> list[bool]:
    """Collects `is_causal` of each fused attention op that is compiled."""
    found: list[bool] = []

    def watch(graph: Graph) -> None:
        causal.mark_causal_attention(graph)
        found.extend(flags_of(graph))

    for module in partition, passes:
        monkeypatch.setattr(module, "mark_causal_attention", watch)
    return found


def flags_of(graph: Graph) -> list[bool]:
    return [named_arguments(node)["is_causal"] for node in graph.nodes if "_scaled_dot_product" in str(node.target)]


# A mask is a function of `ids`, which has a row for each sequence. Its zeros are padding.
def columns(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device)


def rows(ids: Tensor) -> Tensor:
    return columns(ids)[:, None]


def lower(ids: Tensor) -> Tensor:
    return columns(ids) <= rows(ids)


def square(ids: Tensor, value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return ids.new_full((ids.shape[1], ids.shape[1]), value, dtype=dtype)


def padded(ids: Tensor) -> Tensor:
    return lower(ids) & (ids != 0)[:, None, None, :]


def packed(ids: Tensor) -> Tensor:
    batch = torch.arange(ids.shape[0], device=ids.device).view(-1, 1, 1, 1)
    return lower(ids) & (ids[batch, rows(ids)] == ids[batch, columns(ids)])


def additive(mask: Tensor, value: float) -> Tensor:
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill(~mask, value)


def shifted_down(ids: Tensor) -> Tensor:
    return F.pad(lower(ids), (0, 0, 0, 1), value=True)[1:]


def sparse(ids: Tensor) -> Tensor:
    return torch.arange(0, ids.shape[1] * 2**24, 2**24, device=ids.device).int()


def compares_floats(ids: Tensor) -> Tensor:
    ratios = ids / ids
    return additive(lower(ids) & (ratios[:, None, :, None] == ratios[:, None, None, :]), LOWEST)


CAUSAL: dict[str, Callable[[Tensor], Tensor]] = {
    "comparison": lower,
    "packed": packed,
    "packed_finite": lambda ids: additive(packed(ids), -65504.0),
    "window": lambda ids: lower(ids) & (columns(ids) > rows(ids) - 5),
    "tril": lambda ids: square(ids, 1, torch.bool).tril(),
    "triu": lambda ids: square(ids, -math.inf).triu(1),
    "masked_fill": lambda ids: square(ids, 0).masked_fill(square(ids, 1).tril() == 0, LOWEST),
    "transposed": lambda ids: (columns(ids) >= rows(ids)).t().contiguous(),
    "pad_and_slice": lambda ids: F.pad(lower(ids), (0, 5), value=True)[:, : ids.shape[1]],
    "padding_or_diagonal": lambda ids: additive(padded(ids) | (columns(ids) == rows(ids)), LOWEST),
}
WITH_EMPTY_ROWS: dict[str, Callable[[Tensor], Tensor]] = {
    "padding": padded,
    "strict": lambda ids: columns(ids) < rows(ids),
}
NOT_CAUSAL: dict[str, Callable[[Tensor], Tensor]] = {
    "finite_padding": lambda ids: additive(padded(ids), -65504.0),
    "finite_strict": lambda ids: additive(columns(ids) < rows(ids), LOWEST),
    "mild": lambda ids: additive(lower(ids), -5.0),
    "off_by_one": lambda ids: columns(ids) <= rows(ids) + 1,
    "tril_off_by_one": lambda ids: square(ids, 1, torch.bool).tril(1),
    "upper": lambda ids: lower(ids).t().contiguous(),
    "shifted": shifted_down,
    "padding_is_read": lambda ids: F.pad(lower(ids)[:, :-8], (0, 8), value=True),
    "prefix": lambda ids: lower(ids) | (columns(ids) < 4),
    "given_positions": lambda ids: ids[:, None, None, :] <= ids[:, None, :, None],
    "wrapping": lambda ids: columns(ids).to(torch.int8) <= rows(ids).to(torch.int8),
    "overflowing": lambda ids: columns(ids) + (2**63 - 9) <= rows(ids) + (2**63 - 9),
    "narrowed": lambda ids: sparse(ids) <= sparse(ids)[:, None],
    "rounding": lambda ids: columns(ids) + 2.0**24 <= rows(ids) + 2.0**24,
    "nan": compares_floats,
}


def attend(mask: Callable[[Tensor], Tensor], **keywords: Any) -> Callable[..., Tensor]:
    def function(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        bias = mask(ids)
        bias = bias.to(q.dtype) if bias.is_floating_point() else bias
        return F.scaled_dot_product_attention(q, k, v, bias, **keywords)

    return function


def inputs(ctx: Context, length: int = LENGTH, queries: int | None = None) -> list[Tensor]:
    dtype = torch.bfloat16 if ctx.device == "cuda" else torch.float32
    tensors = [ctx.randn(2, 3, n, 16, dtype=dtype).requires_grad_() for n in (queries or length, length, length)]
    return [*tensors, ((torch.arange(length) + torch.tensor([[0], [50]])) // 40).to(ctx.device)]


def check(eager: Callable[..., Tensor], compiled: Callable[..., Tensor], arguments: list[Tensor]) -> None:
    grad, results = torch.randn_like(arguments[0]), []
    for function in compiled, eager:
        result = function(*arguments)
        results.append((result, torch.autograd.grad(result, [x for x in arguments if x.requires_grad], grad)))
    same(*results)


def check_training(ctx: Context, function: Callable[..., Tensor], arguments: list[Tensor]) -> None:
    check(function, ctx.compile(function), arguments)


@each_kernel
@pytest.mark.parametrize("name", CAUSAL | WITH_EMPTY_ROWS | NOT_CAUSAL)
def test_both_passes_follow_the_mask(ctx: Context, kernel: str, flags: list[bool], name: str) -> None:
    check_training(ctx, attend((CAUSAL | WITH_EMPTY_ROWS | NOT_CAUSAL)[name]), inputs(ctx))
    assert flags == [name in CAUSAL or (name in WITH_EMPTY_ROWS and kernel != "CUDNN")] * 2


@each_kernel
def test_inference(ctx: Context, kernel: str, flags: list[bool]) -> None:
    function, arguments = attend(packed), [x.detach() for x in inputs(ctx)]
    same(ctx.compile(function)(*arguments), function(*arguments))
    assert flags == [True]


@each_kernel
@pytest.mark.parametrize("name", ["packed_finite", "tril", "off_by_one"])
def test_dynamic_shapes(ctx: Context, kernel: str, flags: list[bool], name: str) -> None:
    function = attend((CAUSAL | NOT_CAUSAL)[name])
    compiled = ctx.compile(function, dynamic=True)
    for length in LENGTH, 75:
        check(function, compiled, inputs(ctx, length))
    assert set(flags) == {name in CAUSAL}


@each_kernel
def test_unequal_lengths(ctx: Context, kernel: str, flags: list[bool]) -> None:
    check_training(ctx, attend(lambda ids: lower(ids)[:72]), inputs(ctx, queries=72))
    assert flags == [False, False]


@pytest.mark.parametrize(("ctx", "kernel"), KERNELS[:1], indirect=True)
def test_negative_scale(ctx: Context, kernel: str, flags: list[bool]) -> None:
    check_training(ctx, attend(lower, scale=-0.25), inputs(ctx))
    assert flags == [False, False]


@pytest.mark.parametrize(("ctx", "kernel"), KERNELS[1:], indirect=True)
def test_dropout_keeps_its_draws(ctx: Context, kernel: str, flags: list[bool]) -> None:
    function = attend(packed, dropout_p=0.25)
    compiled, arguments = ctx.compile(function), inputs(ctx)

    def seeded(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *given: (torch.manual_seed(1), call(*given))[1]

    check(seeded(function), seeded(compiled), arguments)
    assert flags == [True, True]


@on_gpu
@pytest.mark.parametrize("kernel", ["EFFICIENT"], indirect=True)
def test_bias_with_a_gradient(ctx: Context, kernel: str, flags: list[bool]) -> None:
    def function(q: Tensor, k: Tensor, v: Tensor, ids: Tensor, bias: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(~lower(ids), -math.inf))

    bias = ctx.randn(2, 3, LENGTH, LENGTH, dtype=torch.bfloat16).requires_grad_()
    check_training(ctx, function, [*inputs(ctx), bias])
    assert flags == [False, False]


@pytest.mark.parametrize("ctx", ["cpu"], indirect=True)
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    ("op", "mask", "learned", "want"),
    [
        (aten._scaled_dot_product_cudnn_attention, packed, False, True),
        (aten._scaled_dot_product_cudnn_attention, padded, False, False),
        (aten._scaled_dot_product_efficient_attention, padded, False, True),
        (aten._scaled_dot_product_efficient_attention, padded, True, False),
    ],
)
def test_gpu_ops_on_fake_tensors(ctx: Context, mode: str, op: Any, mask: Callable, learned: bool, want: bool) -> None:
    def joint(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Any:
        bias = torch.where(mask(ids), q[..., :1] if learned else 0.0, -math.inf)
        bias = F.pad(bias, (0, 5))[..., : ids.shape[1]].expand(-1, q.shape[1], -1, -1)
        result = op(q, k, v, bias, True)[0]
        return torch.autograd.grad(result, (q, k, v), result)

    graph = make_fx(joint, tracing_mode=mode)(*inputs(ctx)).graph
    causal.mark_causal_attention(graph)
    assert flags_of(graph) == [want, want]


@pytest.mark.parametrize("ctx", ["cpu"], indirect=True)
def test_long_chain_is_given_up(ctx: Context) -> None:
    def mask(ids: Tensor) -> Tensor:
        result = lower(ids)
        for _ in range(400):
            result = result | result
        return result

    graph = make_fx(attend(mask), tracing_mode="fake")(*inputs(ctx)).graph
    causal.mark_causal_attention(graph)
    assert flags_of(graph) == [False]


@each_kernel
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_decoders_of_transformers(ctx: Context, kernel: str, flags: list[bool], name: str) -> None:
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 16, "use_cache": False}
    if name == "llama":
        groups = 2 if kernel == "EFFICIENT" else 1  # Eager passes `enable_gqa`, which that kernel lacks.
        model = hf.LlamaModel(hf.LlamaConfig(**sizes, intermediate_size=32, num_key_value_heads=groups))
    else:
        model = hf.GPT2Model(hf.GPT2Config(**sizes))
    model.to(ctx.device).eval()

    def function(x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=ctx.device == "cuda"):
            return model(inputs_embeds=x).last_hidden_state

    x = ctx.randn(2, 16, 32)
    same(ctx.compile(function)(x), function(x), tolerance=5e-2 if ctx.device == "cuda" else None)
    assert flags == [True, True]
