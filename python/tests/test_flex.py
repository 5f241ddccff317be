"""The forward pass of `flex_attention`."""

import pytest
import torch
from harness import Context, on_gpu, same
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from weft.torch import explain

pytestmark = [pytest.mark.half_matmul, pytest.mark.filterwarnings("ignore:flex_attention called without")]
QUERIES, KEYS = 40, 200


def operands(ctx, dtype=torch.bfloat16, queries=QUERIES, keys=KEYS):
    q = ctx.randn(2, queries, 4, 32, dtype=dtype).transpose(1, 2)
    return q, ctx.randn(2, 2, keys, 32, dtype=dtype), ctx.randn(2, 2, keys, 16, dtype=dtype)


def variant(ctx, name):
    """Each that can hides every key from some query."""
    slopes, documents = ctx.randn(4).abs(), torch.arange(KEYS, device=ctx.device) // 30
    bias = ctx.randn(4, QUERIES, KEYS)
    bias[:, 7] = -torch.inf
    score, mask = {
        "plain": (None, None),
        "capped window": (lambda s, *_: torch.tanh(s / 5) * 5, lambda b, h, i, j: (j < 4 * i) & (4 * i - j < 50)),
        "slopes in documents": (
            lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
            lambda b, h, i, j: documents[i] == documents[j] + b,
        ),
        "bias": (lambda s, b, h, i, j: s + bias[h][i, j], None),
        "mask in the score": (lambda s, b, h, i, j: torch.where(j < i, s, -torch.inf), None),
        "threshold": (lambda s, *_: torch.where((s > -0.01) & (s < 0.01), s, -torch.inf), None),
    }[name]
    blocks = mask and create_block_mask(mask, 2, 4, QUERIES, KEYS, device=ctx.device)
    return lambda q, k, v, **more: flex_attention(q, k, v, score, blocks, enable_gqa=True, **more)


@pytest.mark.parametrize("name", ["plain", "capped window", "slopes in documents", "bias", "mask in the score"])
def test_scores_are_not_stored(ctx: Context, name):
    fn, inputs = variant(ctx, name), operands(ctx)
    ctx.agrees(fn, *inputs, strides=True)
    (program,) = explain(fn)(*inputs).programs
    assert program.report["workspace_bytes"] < 2 * 4 * QUERIES * KEYS * 2


def test_score_that_decides_on_its_own_exclusion(ctx: Context):
    got = ctx.agrees(variant(ctx, "threshold"), *operands(ctx, torch.float32))
    assert (got == 0).all(-1).any()


HIDDEN_QUERIES = {
    "captured infinity": lambda t: lambda s, b, h, i, j: torch.where(j < i, s, t["infinity"]),
    "bias of a query": lambda t: lambda s, b, h, i, j: s + t["bias"][i],
    "subtracted infinity": lambda _: lambda s, b, h, i, j: s - torch.where(j < i, 0, torch.inf),
    "logarithm": lambda _: lambda s, b, h, i, j: s + (j < i).float().log10(),
}


@pytest.mark.parametrize("name", HIDDEN_QUERIES)
def test_query_whose_scores_are_all_excluded(ctx: Context, name):
    score = HIDDEN_QUERIES[name]({"infinity": ctx.tensor(-torch.inf), "bias": ctx.tensor([-torch.inf, 0, 1])})
    got = ctx.agrees(lambda *x: flex_attention(*x, score, enable_gqa=True), *operands(ctx, torch.float32, 3, 5))
    assert not got[:, :, 0].any()


@pytest.mark.parametrize("op", [torch.add, torch.maximum, torch.clamp_min, torch.remainder, torch.bitwise_xor])
def test_captured_scalar_widens_a_lookup(ctx: Context, op):
    table, offset = ctx.tensor([1, 250, 3, 200, 7], torch.uint8), ctx.tensor(300)

    def fn(*inputs):
        return flex_attention(*inputs, lambda s, b, h, i, j: s + op(table[j], offset) * j / 500, enable_gqa=True)

    ctx.agrees(fn, *operands(ctx, torch.float32, 3, 5))


def test_values_with_other_heads_than_the_keys_are_refused(ctx: Context):
    q, _, v = operands(ctx, torch.float32, 5, 5)
    ctx.rejects(ctx.compile(lambda *x: flex_attention(*x, enable_gqa=True)), q, q.clone(), v)


def test_log_sum_exp(ctx: Context):
    attend = variant(ctx, "capped window")

    def fn(*inputs):
        result, others = attend(*inputs, return_aux=AuxRequest(lse=True))
        return result, others.lse

    assert ctx.agrees(fn, *operands(ctx, torch.float32))[1].isinf().any()
    (program,) = explain(fn)(*operands(ctx)).programs
    assert program.report["workspace_bytes"] < 2 * 4 * QUERIES * KEYS * 2


def test_symbolic_lengths(ctx: Context):
    def function(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (i - j) / k.shape[2], enable_gqa=True)

    fn = ctx.compile(function, dynamic=True)
    for queries, keys in (5, 70), (9, 45):
        ctx.agrees(fn, *operands(ctx, torch.float32, queries, keys))


@on_gpu
def test_gradient(ctx: Context):
    fn, inputs = variant(ctx, "capped window"), [x.requires_grad_() for x in operands(ctx, torch.float32)]
    results = (f(*inputs) for f in (ctx.compile(fn), fn))
    same(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in results), tolerance=1e-3)
