"""Matmuls and attention: which of them Weft takes, their values, and what they fuse with."""

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, Context, on_gpu, same
from torch.nn.attention import SDPBackend, sdpa_kernel
from weft._torch import passes, rewrites, runtime
from weft.torch import explain

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
INVARIANT = {"batch_invariant": True}
sdpa = F.scaled_dot_product_attention


def left_to_pytorch(fn, *inputs, **settings):
    return [fallback.op for fallback in explain(fn, **settings)(*inputs).fallbacks]


def uses_tensor_cores(report):
    return any("mma" in kernel["choice"] for kernel in report.kernels)


# Matmuls


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
@pytest.mark.half_matmul
def test_every_form_of_matmul(ctx: Context, dtype):
    """Small whole numbers make the sums exact in any order."""

    def fn(a, b, c):
        return (
            a[0] @ b[0],
            b[0].T @ a[0].T,
            a @ b,
            a[0] @ b,
            a @ b[0],
            b[0].T @ a[0, 0],
            F.linear(a, b[0].T, c[0]),
            torch.addmm(c, a[0], b[0], beta=2, alpha=-0.5),
            torch.baddbmm(c, a, b, beta=0.5, alpha=2),
            torch.addbmm(c, a, b),
            torch.einsum("bmk,bkn->nbm", a, b),
        )

    a, b, c = (ctx.ints(-1, 2, *shape, dtype=dtype) for shape in ((2, 3, 21), (2, 21, 70), (3, 70)))
    ctx.agrees(fn, a, b, c, exact=True, strides=True)


@pytest.mark.half_matmul
def test_addend_is_added_before_the_rounding(ctx: Context):
    """The product is 257, which bfloat16 cannot hold."""
    a, b, c = ctx.tensor([[256, 1]], BF16), ctx.tensor([[1], [1]], BF16), ctx.tensor([-256], BF16)
    ctx.agrees(lambda *x: torch.addmm(*x), c, a, b, want=ctx.tensor([[1]], BF16), exact=True)


def test_operand_with_a_factor_of_zero_is_not_read(ctx: Context):
    def fn(bad, a):
        return torch.addmm(bad, a, a, beta=0), torch.addmm(a, bad, a, alpha=0)

    a = ctx.ints(-2, 3, 4, 4, dtype=F32)
    ctx.agrees(fn, torch.full_like(a, torch.nan), a, want=(a @ a, a), exact=True)


def test_matmul_with_an_empty_axis(ctx: Context):
    def fn(a, b, c):
        return torch.addmm(c, a[0], b[0]), a @ b, b.mT[:, :0] @ b

    ctx.agrees(fn, ctx.randn(2, 5, 0), ctx.randn(2, 0, 7), ctx.randn(7), exact=True)


def test_matmul_of_two_types_raises(ctx: Context):
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        ctx.compile(lambda a, b: a @ b)(ctx.randn(2, 8), ctx.randn(8, 8, dtype=BF16))


@pytest.mark.parametrize("left, right", [((2, 3, 4), (2, 1, 4)), ((2, 3, 4), (1, 3, 1)), ((1, 3, 1), (2, 3, 4))])
@pytest.mark.half_matmul
def test_repeated_matrices_are_read_in_place(ctx: Context, left, right):
    a, b = ctx.ints(-2, 3, *left, 2, 32, dtype=BF16), ctx.ints(-2, 3, *right, 32, 48, dtype=BF16)
    ctx.agrees(lambda a, b: a @ b, a, b, exact=True, strides=True)
    (program,) = explain(lambda a, b: a @ b)(a, b).programs
    assert (len(program.kernels), program.report["workspace_bytes"]) == (1, 0)


@pytest.mark.half_matmul
def test_only_matmuls_that_memory_bounds_are_taken(ctx: Context):
    def fallbacks(rows, depth, columns, dtype):
        a, b = ctx.randn(rows, depth, dtype=dtype), ctx.randn(depth, columns, dtype=dtype)
        return left_to_pytorch(lambda a, b: a @ b, a, b)

    assert fallbacks(64, 16, 65, BF16) == fallbacks(65, 16, 64, BF16) == []
    assert fallbacks(65, 16, 65, BF16) == fallbacks(64, 1024, 1024, F32) == ["aten.mm.default"]


def test_training_leaves_matmuls_and_attention_to_pytorch(ctx: Context):
    x = ctx.randn(1, 2, 4, 16).requires_grad_()
    assert set(left_to_pytorch(lambda x: x @ x.mT, x)) == {"aten.bmm.default"}
    assert sum("attention" in op for op in left_to_pytorch(lambda x: sdpa(x, x, x), x)) == 2


def test_outer_product_is_taken_at_any_size_and_in_training(ctx: Context):
    a, b = ctx.randn(70, 1), ctx.randn(1, 70)
    ctx.agrees(lambda x, a, b: x * (a @ b), ctx.randn(70, 70).requires_grad_(), a, b, grad=ctx.randn(70, 70))


def test_symbolic_rows_go_to_pytorch_once_they_are_many(ctx: Context):
    fn, w = ctx.compile(lambda x, w: x @ w, dynamic=True), ctx.randn(16, 80)
    ctx.agrees(fn, ctx.randn(3, 16), w)
    with torch.compiler.set_stance("fail_on_recompile"):
        ctx.agrees(fn, ctx.randn(64, 16), w)
    ctx.agrees(fn, ctx.randn(65, 16), w, allow=["mm"])
    with pytest.raises(AssertionError, match="fell back to PyTorch for mm"):
        ctx.fused(fn, ctx.randn(65, 16), w)


def test_declared_range_of_rows_is_kept(ctx: Context):
    fn, x, w = ctx.compile(lambda x, w: x @ w, dynamic=None), ctx.randn(3, 16), ctx.randn(16, 80)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=100)
    same(fn(x, w), x @ w)
    with torch.compiler.set_stance("fail_on_recompile"):
        same(fn(x := ctx.randn(100, 16), w), x @ w)


# Large matmuls


@pytest.fixture
def sm_90(ctx: Context):
    if ctx.device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90")


@pytest.mark.half_matmul
def test_large_matmul_is_taken_only_with_an_epilogue(ctx: Context, sm_90):
    a, b = ctx.randn(72, 80, dtype=BF16), ctx.randn(80, 72, dtype=BF16)
    assert not left_to_pytorch(lambda a, b: (y := a @ b, y.t().relu(), y.sum(0)), a, b)
    for fn in lambda a, b: (a @ b).t(), lambda a, b: (y := a @ b).relu() + y.median():
        assert "aten.mm.default" in left_to_pytorch(fn, a, b)
    assert left_to_pytorch(lambda a, b: (a @ b @ a).relu(), a, b) == ["aten.mm.default"]
    assert left_to_pytorch(lambda a, b: (a @ b).relu(), a.float(), b.float()) == ["aten.mm.default"]


def gated_layer(x, gate, up, bias, down):
    normed = F.rms_norm(x, x.shape[-1:])
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up, bias), down)


@pytest.mark.half_matmul
@pytest.mark.parametrize("dynamic", [False, True])
def test_large_matmuls_join_their_readers_in_both_passes(ctx: Context, sm_90, dynamic):
    def fn(*inputs):
        return gated_layer(*(x.half() for x in inputs)).float()

    shapes = (2, 36, 80), (96, 80), (96, 80), (96,), (80, 96)
    inputs = [(ctx.randn(*shape) / 9).requires_grad_() for shape in shapes]
    ctx.agrees(ctx.compile(fn, dynamic), *inputs, grad=ctx.randn(2, 36, 80) / 9, tolerance=1e-2)
    forward = [program for program in explain(fn)(*inputs).programs if program.name.startswith("forward")]
    assert [program.source.count("matmul(") for program in forward] == [0, 2, 1]


@pytest.mark.half_matmul
def test_large_matmuls_do_not_raise_the_peak(ctx: Context, sm_90, monkeypatch):
    """The report stands for a compiler that keeps the product, with much else, in its workspace."""
    monkeypatch.setattr(passes, "_NOTABLE_BYTES", 2**20)
    inputs = ctx.randn(72, 80, dtype=BF16), ctx.randn(80, 72, dtype=BF16)
    for size, expected in (0, []), (2**21, ["aten.mm.default"]):

        def report(program, size=size):
            return {"kernels": [], "workspace_bytes": size * ("matmul(" in program.source)}

        monkeypatch.setattr(runtime.Specialization, "report", report)
        assert left_to_pytorch(lambda a, b: (a @ b).relu(), *inputs) == expected


@pytest.mark.half_matmul
@pytest.mark.parametrize("length", [72, 77])
def test_long_spelled_out_attention_is_one_program(ctx: Context, sm_90, length, monkeypatch):
    monkeypatch.setattr(rewrites, "_PADDING_COST", 0)
    monkeypatch.setattr(rewrites, "_PADDING_COST_EACH", 0)

    def fn(q, k, v):
        visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril()
        return (q @ k.mT / 9).masked_fill(~visible, -torch.inf).softmax(-1, dtype=F32).to(q.dtype) @ v

    inputs = [ctx.randn(1, 2, length, 80, dtype=BF16) for _ in range(3)]
    ctx.agrees(fn, *inputs)
    (program,) = explain(fn)(*inputs).programs
    assert program.source.count("matmul(") == 2 and "pad(" not in program.source


@on_gpu
@pytest.mark.half_matmul
def test_large_matmul_in_a_captured_graph(ctx: Context, sm_90):
    """The compiler may give the one with few tiles to cuBLASLt."""
    fn = ctx.compile(lambda a, b: ((a @ b).relu(), (b @ a).relu()))
    a, b = ctx.ints(-1, 2, 128, 4096, dtype=F16), ctx.ints(-1, 2, 4096, 128, dtype=F16)
    fn(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = fn(a, b)
    a.neg_()
    graph.replay()
    same(got, fn.eager(a, b), exact=True)


# Attention


def heads(ctx, dtype=BF16, queries=2, keys=75, group=3, batch=2):
    q = ctx.randn(batch, queries, 2 * group, 32, dtype=dtype).transpose(1, 2)
    return q, ctx.randn(batch, 2, keys, 32, dtype=dtype), ctx.randn(batch, 2, keys, 32, dtype=dtype)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
@pytest.mark.half_matmul
def test_attention_of_each_type(ctx: Context, dtype):
    ctx.agrees(lambda *x: sdpa(*x, enable_gqa=True, scale=0.3), *heads(ctx, dtype), strides=True)


@pytest.mark.parametrize("mask", ["none", "causal", "bools", "length", "window", "bias", "bias of bools", "column"])
@pytest.mark.half_matmul
def test_attention_under_each_mask(ctx: Context, mask):
    """Wherever the mask can, it hides every key from some query."""

    def fn(q, k, v, bools, bias, lengths):
        places = torch.arange(k.shape[2], device=k.device)
        masks = {
            "bools": bools,
            "length": places < lengths,
            "window": (places < lengths) & (places >= lengths - 9),
            "bias": bias.masked_fill(~bools, -torch.inf),
            "bias of bools": torch.where(bools, 0, -torch.inf).to(q.dtype),
            "column": lengths > 0,
        }
        return sdpa(q, k, v, masks.get(mask), is_causal=mask == "causal")

    bools, lengths = ctx.ints(0, 2, 2, 1, 2, 75).bool(), ctx.tensor([0, 41]).view(2, 1, 1, 1)
    bools[1, :, 1] = False
    inputs = *heads(ctx, group=1), bools, ctx.randn(2, 2, 75, dtype=BF16), lengths
    # On a GPU, eager's fused kernels fault on a mask of one column.
    ctx.agrees(Compiled(sdpa_kernel(SDPBackend.MATH)(fn), ctx.compile(fn).compiled), *inputs)


@pytest.mark.half_matmul
def test_attention_hides_nan_only_where_it_is_masked(ctx: Context):
    q, k, v = heads(ctx, group=1)
    visible = (torch.arange(75, device=ctx.device) < 40)[None]
    k[0, :, 3] = torch.nan
    want = sdpa(q, k, v, visible)
    want[0], k[:, :, 40:] = torch.nan, torch.nan
    ctx.agrees(lambda *x: sdpa(*x), q, k, v, visible, want=want)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 16), (40, 16), (40, 8)],
        [(2, 3, 16), (40, 16), (2, 40, 24)],
        [(1, 1, 3, 16), (2, 3, 40, 16), (2, 1, 40, 16)],
        [(2, 2, 2, 1, 16), (2, 1, 2, 1, 16), (2, 2, 2, 1, 16)],
    ],
)
def test_attention_broadcasts(ctx: Context, shapes):
    ctx.agrees(lambda *x: sdpa(*x), *(ctx.randn(*shape) for shape in shapes), strides=True)


@pytest.mark.half_matmul
def test_attention_has_the_layout_of_the_chosen_kernel(ctx: Context):
    def fn(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            math = sdpa(*inputs)
        return math, sdpa(*inputs)

    with torch.inference_mode():
        inputs = heads(ctx, group=1)
        compiled = ctx.compile(fn)
        compiled(*inputs)
        same(ctx.fused(compiled, *inputs), fn(*inputs), strides=True)


@pytest.mark.half_matmul
def test_attention_with_symbolic_sizes(ctx: Context):
    fn = ctx.compile(lambda *x: sdpa(*x, enable_gqa=True), dynamic=True)
    ctx.agrees(fn, *heads(ctx, queries=1, batch=3))
    with torch.compiler.set_stance("fail_on_recompile"):
        ctx.agrees(fn, *heads(ctx, queries=1, batch=4, keys=130))


def test_attention_in_a_branch(ctx: Context):
    def fn(flag, *inputs):
        return torch.cond(flag, lambda *x: sdpa(*x, enable_gqa=True).contiguous(), lambda q, k, v: q * 2, inputs)

    inputs = ctx.tensor(True), *(x.contiguous() for x in heads(ctx, F32))
    same(ctx.compile(fn)(*inputs), fn(*inputs))


@pytest.mark.half_matmul
def test_long_queries_and_dropout_are_left_to_pytorch(ctx: Context):
    assert not left_to_pytorch(lambda *x: sdpa(*x, enable_gqa=True), *heads(ctx, queries=16, group=4))
    assert left_to_pytorch(lambda *x: sdpa(*x, enable_gqa=True), *heads(ctx, queries=17, group=4))
    inputs = heads(ctx, F32, group=1)
    fn = ctx.compile(lambda *x: sdpa(*x, dropout_p=0.5))
    assert not torch.equal(fn(*inputs), fn(*inputs))


# A decoder layer


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def repeat_heads(x, count):
    return x[:, :, None].expand(-1, -1, count, -1, -1).flatten(1, 2)


def by_index_copy(cache, position, new):
    cache.index_copy_(2, position, new)


def by_index_put(cache, position, new):
    cache[:, :, position] = new


def by_slice(cache, position, new):
    cache[:, :, 70:71] = new


def plain_attention(q, k, v, visible):
    scores = (q @ repeat_heads(k, 4).mT * 32**-0.5).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1, dtype=F32).to(q.dtype) @ repeat_heads(v, 4)


def repeated_attention(q, k, v, visible):
    return sdpa(q, repeat_heads(k, 4), repeat_heads(v, 4), visible)


def grouped_attention(q, k, v, visible):
    return sdpa(q, k, v, visible, enable_gqa=True)


@pytest.mark.half_matmul
@pytest.mark.parametrize(
    "store, attend",
    [(by_index_copy, repeated_attention), (by_index_put, plain_attention), (by_slice, grouped_attention)],
)
def test_decoder_layer_is_one_program(ctx: Context, store, attend):
    def layer(x, weights, keys, values, position, cos, sin):
        normed = F.rms_norm(x, [128])
        q, k, v = (F.linear(normed, w).unflatten(-1, (-1, 32)).transpose(1, 2) for w in weights[:3])
        store(keys, position, rotate(k, cos, sin))
        store(values, position, v)
        visible = torch.arange(keys.shape[2], device=x.device) <= position[:, None]
        mixed = attend(rotate(q, cos, sin), keys, values, visible)
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), weights[3])
        normed = F.rms_norm(x, [128])
        return x + F.linear(F.silu(F.linear(normed, weights[4])) * F.linear(normed, weights[5]), weights[6])

    shapes = (256, 128), (64, 128), (64, 128), (128, 256), (192, 128), (192, 128), (128, 192)
    weights = [ctx.randn(*shape, dtype=BF16) * shape[1] ** -0.5 for shape in shapes]
    keys, values, angles = (ctx.randn(*shape, dtype=BF16) for shape in ((1, 2, 256, 32), (1, 2, 256, 32), (32,)))
    inputs = ctx.randn(1, 1, 128, dtype=BF16), weights, keys, values, ctx.tensor([70]), angles.cos(), angles.sin()
    ctx.agrees(layer, *inputs, strides=True)
    report = explain(layer)(*inputs)
    (program,) = report.programs
    assert not report.fallbacks and program.calls == 1
    assert len(report.kernels) <= 6
    assert program.report["workspace_bytes"] < keys.nbytes, "a cache is copied"


@pytest.mark.half_matmul
def test_attention_by_einsum_is_one_pass(ctx: Context):
    def fn(q, k, v):
        return torch.einsum("bhgs,bhsd->bhgd", torch.einsum("bhgd,bhsd->bhgs", q, k).softmax(-1), v)

    _, k, v = heads(ctx, keys=256)
    inputs = ctx.randn(2, 2, 4, 32, dtype=BF16) / 6, k, v
    ctx.agrees(fn, *inputs, strides=True)
    assert len(explain(fn)(*inputs).kernels) == 1


@pytest.mark.half_matmul
def test_attention_over_the_written_part_of_a_cache(ctx: Context):
    def fn(q, keys, values, length):
        keys[:, :, length - 1], values[:, :, length - 1] = q[:, :2, 0], q[:, 2:4, 0]
        return sdpa(q, keys[:, :, :length], values[:, :, :length], enable_gqa=True)

    compiled = ctx.compile(fn, dynamic=None)
    for length in 5, 40, 64:
        q, keys, values = heads(ctx, queries=1)
        keys[:, :, length - 1 :] = values[:, :, length - 1 :] = torch.nan
        ctx.agrees(compiled, q, keys, values, length)


def test_bias_keeps_the_tensor_cores(ctx: Context):
    inputs = (ctx.randn(*shape, dtype=BF16) for shape in ((64, 1024), (512, 1024), (512,)))
    report = explain(lambda *x: F.linear(*x).relu())(*inputs)
    assert len(report.kernels) == 1 and uses_tensor_cores(report)


# Batch invariance


def test_row_has_the_same_bits_in_any_batch(ctx: Context):
    def fn(x, w, k, v):
        return sdpa(F.linear(x, w)[None, None], k, v)[0, 0] @ w[:, :72]

    compiled = torch.compile(fn, backend="weft", dynamic=False, options=INVARIANT)
    x, *others = ctx.randn(70, 200), ctx.randn(16, 200) / 9, ctx.randn(1, 1, 90, 16), ctx.randn(1, 1, 90, 16)
    whole = compiled(x, *others)
    same(ctx.fused(compiled, x, *others), fn(x, *others))
    for rows in 1, 5:
        same(compiled(x[:rows], *others), whole[:rows], exact=True)


def test_batch_invariant_training_calls_no_library(ctx: Context):
    def fn(x, visible):
        return sdpa(x, x @ (x.mT @ x) / 70, x, visible)

    x, visible = ctx.randn(1, 1, 70, 8).requires_grad_(), ctx.ints(0, 2, 70, 70).bool()
    visible[3] = False
    assert not left_to_pytorch(fn, x, visible, options=INVARIANT)
    results = [f(x, visible) for f in (torch.compile(fn, backend="weft", options=INVARIANT), fn)]
    same(*((y, torch.autograd.grad(y.sum(), x)) for y in results))
