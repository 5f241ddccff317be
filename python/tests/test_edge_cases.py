"""Corners where fusion compilers go wrong. Each docstring states the right behaviour."""

from concurrent.futures import ThreadPoolExecutor
from math import inf, nan
from typing import Any

import torch
import torch.nn.functional as F
from harness import Context, on_gpu, same
from torch import Tensor

# Empty, size-1 and 0-dim tensors


def test_reduce_tensor_with_empty_axis(ctx: Context) -> None:
    """Reducing over an empty axis gives the identity; reducing beside one gives an empty result."""
    want = ctx.tensor([[0.0] * 3] * 6), ctx.tensor([[1.0] * 3] * 6), ctx.randn(6, 0)
    ctx.agrees(lambda x: (x.exp().sum(1), x.prod(1), x.sum(2)), ctx.randn(6, 0, 3), want=want)


def test_cat_with_empty_pieces(ctx: Context) -> None:
    """Empty pieces, first, between or last, add nothing to a cat and are never read."""
    ctx.agrees(lambda a, e: torch.cat([e, a * 3, e + 1, -a, e], -1), ctx.randn(7, 13), ctx.randn(7, 0), exact=True)


def test_zero_dim_tensors_and_scalars_promote_weakly(ctx: Context) -> None:
    """A 0-dim float64 does not widen a float32 tensor, and `where` over two Python floats is float32."""
    x, scale = ctx.randn(37), ctx.tensor(0.3, torch.float64)
    ctx.agrees(lambda x, s: (x * s, torch.where(x > s, 1.5, -2.5), s.sum() + 1), x, scale)


# Pad, slice, flip and reshape


def test_pad_of_size_one_axis(ctx: Context) -> None:
    """The padding holds the fill value, not copies of the axis's only element."""
    want = ctx.tensor([[9.0, 9.0], [2.0, 4.0], [9.0, 9.0], [9.0, 9.0]])
    ctx.agrees(lambda x: F.pad(x * 2, (0, 0, 1, 2), value=9.0), ctx.tensor([[1.0, 2.0]]), want=want)


def test_negative_pad_to_one_then_broadcast(ctx: Context) -> None:
    """An axis cropped to one element broadcasts that element."""
    ctx.agrees(lambda a, b: F.pad(a, (-3, -1)) * b, ctx.randn(6, 5), ctx.randn(6, 19), exact=True)


def test_crop_then_pad_same_side(ctx: Context) -> None:
    """Cropping and then padding do not cancel: the cropped elements stay gone."""
    want = ctx.tensor([0, 0, 7, 8, 9])
    ctx.agrees(lambda x: F.pad(F.pad(x + 4, (-2, 0)), (2, 0)), ctx.tensor([1, 2, 3, 4, 5]), want=want)


def test_slice_bounds_are_clamped(ctx: Context) -> None:
    """Bounds outside the axis are clamped, and a slice wholly outside it is empty."""
    ctx.agrees(lambda x: (x[:, 5:400] + 1, x[-90:3] * 2, x[:, 50:60] - 1, (-x)[2:99:4] * 2), ctx.randn(11, 21))


def test_pad_before_and_after_nonzero_preserving_ops(ctx: Context) -> None:
    """Padding before exp shows as exp(0); padding after a reciprocal or exp shows as 0."""

    def fn(x: Tensor) -> Any:
        return F.pad(x, (2, 3)).exp(), F.pad(1 / x, (2, 3)).flatten() * 2, F.pad(x.exp(), (1, 1)).sum(1)

    ctx.agrees(fn, ctx.randn(5, 27).abs() + 0.5)


def test_reduction_ignores_lanes_past_the_end(ctx: Context) -> None:
    """Lanes past a ragged extent contribute the identity, not f(0)."""
    ctx.agrees(lambda x: ((1 / x).sum(1), x.cos().sum(0), (-x).amax(1), x.amin()), ctx.randn(35, 1031).abs() + 1)


def test_pad_after_split_reduction(ctx: Context) -> None:
    """Padding the result of one long reduction gives the fill value beside it, not the sum again."""
    flags = ctx.tensor(True).repeat(1, 70001)
    ctx.agrees(lambda f: F.pad(f.sum(1), (2, 1)), flags, want=ctx.tensor([0, 0, 70001, 0]))


def test_flip_through_repeat_and_flatten(ctx: Context) -> None:
    """Reversed indices stay right through the divisions and remainders of reshapes, at dynamic sizes."""
    fn = ctx.compile(lambda x: (x.t() + 1).flatten().repeat_interleave(3).flip(0) * 2, dynamic=True)
    for shape in (4, 4), (7, 7), (5, 18):
        ctx.agrees(fn, ctx.randn(*shape), exact=True)


def test_expand_reshape_transpose(ctx: Context) -> None:
    """A vector access never spans elements that an expand and a reshape have made non-adjacent."""

    def fn(x: Tensor) -> Any:
        return (x[:, None].expand(-1, 5, -1).reshape(-1, 4, 5).transpose(0, 1) + 1).reshape(-1, 5)

    ctx.agrees(fn, ctx.randn(768, 4), exact=True)


def test_value_plus_its_own_transpose(ctx: Context) -> None:
    """One value can be read along two different axis orders in the same kernel."""
    ctx.agrees(lambda x: (y := x * 2) - y.t() + x.t(), ctx.randn(97, 97))


def test_batch_beyond_grid_limit(ctx: Context) -> None:
    """A batch of more than 65535 launches and is computed in full."""
    ctx.agrees(lambda x: (x.sum(1), (x + 1).t().contiguous()), ctx.randn(70003, 2))


# Layouts


def test_flat_argmin_of_transposed_view(ctx: Context) -> None:
    """A flat argmin counts in the logical row-major order, not in memory order."""
    x = ctx.randn(9, 40)
    x[2, 31] = -50
    ctx.agrees(lambda x: (x.t() * 2).argmin(), x, want=ctx.tensor(31 * 9 + 2))


def test_output_strides_follow_eager(ctx: Context) -> None:
    """With mixed input layouts, the result has the strides that eager gives it."""
    a, b = ctx.randn(34, 21).t(), ctx.randn(21, 34)
    ctx.agrees(lambda a, b: (a * b, b - a, a.abs().contiguous()), a, b, strides=True)


def test_channels_last_is_kept(ctx: Context) -> None:
    """A channels-last input normalised per channel gives a channels-last result."""
    x = ctx.randn(3, 10, 7, 9).contiguous(memory_format=torch.channels_last)
    ctx.agrees(lambda x, w: (x - x.mean((0, 2, 3), keepdim=True)) * w[:, None, None], x, ctx.randn(10), strides=True)


def test_identity_result_is_a_new_tensor(ctx: Context) -> None:
    """`x * 1`, `x + 0` and `clone` each return fresh memory, shared with neither the input nor each other."""
    fn, x = ctx.compile(lambda x: (x * 1, x + 0, x.clone())), ctx.randn(50)
    ctx.agrees(fn, x, exact=True)
    results = fn(x)
    assert len({t.untyped_storage().data_ptr() for t in (x, *results)}) == 4, "results share memory"


# One compiled function, different inputs


def test_misaligned_pointer_on_cache_hit(ctx: Context) -> None:
    """A kernel first used on aligned memory is right for the same shape at any element offset."""
    fn, buffer = ctx.compile(lambda x: x * x + 1), ctx.randn(4200, dtype=torch.float16)
    for offset in 0, 1, 2, 4, 7:
        ctx.agrees(fn, buffer[offset : offset + 4096])


def test_stride_zero_input_on_cache_hit(ctx: Context) -> None:
    """After a dense input, an expanded one of the same shape is read through its own strides."""
    fn = ctx.compile(lambda x: x.tanh() + x.sum(1, keepdim=True))
    for shape in (12, 20), (12, 1), (1, 20), ():
        ctx.agrees(fn, ctx.randn(*shape).expand(12, 20))


def test_extent_one_then_larger(ctx: Context) -> None:
    """An axis first seen with one element is not assumed to broadcast later."""
    fn = ctx.compile(lambda a, b: (a + b).sum(1), dynamic=True)
    for rows_a, rows_b in (1, 1), (1, 6), (6, 6), (9, 1):
        ctx.agrees(fn, ctx.randn(rows_a, 24), ctx.randn(rows_b, 24))


def test_cat_of_dynamic_widths(ctx: Context) -> None:
    """The boundaries of a cat follow each call's sizes."""
    fn = ctx.compile(lambda a, b: torch.cat([a + 1, torch.cat([b, -a], 1)], 1) * 2, dynamic=True)
    for left, right in (16, 8), (3, 29), (33, 2):
        ctx.agrees(fn, ctx.randn(5, left), ctx.randn(5, right), exact=True)


def test_new_sizes_do_not_recompile(ctx: Context) -> None:
    """With dynamic shapes a new size is not traced again."""
    fn = ctx.compile(lambda x: x.sin() + torch.full_like(x, -7.5), dynamic=True)
    ctx.agrees(fn, ctx.randn(3, 40))
    with torch.compiler.set_stance("fail_on_recompile"):
        for width in range(41, 72):
            x = ctx.randn(3, width)
            same(fn(x), fn.eager(x))


def test_reused_values_compile_in_linear_time(ctx: Context) -> None:
    """Forty steps that each use the last value three times compile as 40 steps, not as 3**40 paths."""

    def fn(x: Tensor) -> Any:
        for _ in range(40):
            x = (x * x + x + 7) & 1023
        return x

    ctx.agrees(fn, ctx.ints(0, 1000, 130))


# Writes to inputs


def test_flip_in_place(ctx: Context) -> None:
    """Every element is read before the flipped copy overwrites it."""
    ctx.agrees(lambda x: x.copy_(x.flip(1) + 1), ctx.randn(2, 40001), exact=True)


def test_shift_in_place(ctx: Context) -> None:
    """Shifting a buffer onto itself moves the old values."""

    def fn(x: Tensor) -> Any:
        x[:, 3:] = x[:, :-3].clone()
        return x

    ctx.agrees(fn, ctx.randn(5, 12007), exact=True)


def test_copy_taken_before_source_changes(ctx: Context) -> None:
    """A copy of an input holds the values from before a later write to that input."""

    def fn(state: Tensor, saved: Tensor) -> Any:
        saved[:] = state[:]
        state.mul_(3)
        return saved + state

    ctx.agrees(fn, ctx.ints(-99, 99, 6, 45), ctx.ints(-99, 99, 6, 45))


def test_scatter_tail_writes_nothing(ctx: Context) -> None:
    """Lanes past the last index add nothing, inside the target or around it."""
    target = ctx.ints(0, 9, 90, dtype=torch.int32)[16:66]
    index, values = ctx.ints(1, 50, 261), ctx.ints(0, 9, 261, dtype=torch.int32)
    ctx.agrees(lambda t, i, v: t.index_add_(0, i, v + 1), target, index, values)


# Indices and integers


def test_gather_out_of_range_is_an_error(ctx: Context) -> None:
    """An index past the end raises; it does not return whatever lies behind the tensor."""
    fn, table = ctx.compile(lambda t, i: t.index_select(0, i) * 2), ctx.randn(20, 8)[:10]
    ctx.agrees(fn, table, ctx.tensor([9, 0, 4]), exact=True)
    ctx.rejects(fn, table, ctx.tensor([9, 10, 4]))


def test_offsets_beyond_32_bits_in_a_small_view(ctx: Context) -> None:
    """A view with few elements but offsets past 2**31 is addressed in 64 bits (the gaps are never touched)."""
    step, values = 2**30 + 64, ctx.ints(-50, 50, 3, 40, dtype=torch.int8)
    view = torch.empty_strided((3, 40), (step, 1), dtype=torch.int8, device=ctx.device).copy_(values)
    fn = ctx.compile(lambda x: x + 1)
    same(fn(view), values + 1)
    same(ctx.fused(fn, view), values + 1)


@on_gpu
def test_more_than_2_to_31_elements(ctx: Context) -> None:
    """Element counts past 2**31 are indexed in 64 bits."""
    x = torch.randint(-50, 50, (2**31 + 4099,), dtype=torch.int8, device=ctx.device)
    ctx.agrees(lambda x: x + 3, x)


def test_int64_iota_is_64_bits_wide(ctx: Context) -> None:
    """Arithmetic on an int64 arange is done in 64 bits even when the kernel indexes in 32."""
    want = ctx.tensor([i * 700_000_001 for i in range(23)])
    ctx.agrees(lambda x: torch.arange(23, device=x.device) * 700_000_001 + x, ctx.tensor([0] * 23), want=want)


def test_narrow_integers_wrap_before_widening(ctx: Context) -> None:
    """uint8 arithmetic wraps at 8 bits before a cast or a comparison sees it."""
    want = ctx.tensor([0, 9, 44, 253], torch.int32), ctx.tensor([False, True, True, False])
    ctx.agrees(lambda x: ((x * 3).int(), -x > 100), ctx.tensor([0, 3, 100, 255], torch.uint8), want=want)


def test_integer_division_signs(ctx: Context) -> None:
    """`//` and `%` round down as in Python; trunc division and `fmod` round towards zero as in C."""

    def fn(a: Tensor, b: Tensor) -> Any:
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b)

    want = [ctx.tensor(row) for row in ([2, -3, -3, 2, -2], [3, 1, -1, -3, 0], [2, -2, -2, 2, -2], [3, -3, 3, -3, 0])]
    ctx.agrees(fn, ctx.tensor([11, -11, 11, -11, -8]), ctx.tensor([4, 4, -4, -4, 4]), want=want)


def test_max_of_bools_finds_first_true(ctx: Context) -> None:
    """The index of a boolean max is the first True, or 0 if there is none."""
    mask = torch.arange(70, device=ctx.device) >= ctx.tensor([[0], [33], [69], [70]])
    want = ctx.tensor([True, True, True, False]), ctx.tensor([0, 33, 69, 0])
    ctx.agrees(lambda m: tuple(m.max(1)), mask, want=want)


# Floating point


def test_nan_wins_max_and_argmax(ctx: Context) -> None:
    """max, min, maximum and relu propagate NaN, and argmax points at the first NaN."""
    x = ctx.randn(4, 300)
    x[0, 0] = x[1, 299] = x[2, 77] = x[2, 200] = nan
    ctx.agrees(lambda x: (x.amax(1), x.amin(1), x.argmax(1), torch.maximum(x[3], x[2]), x.relu()), x, exact=True)


def test_softmax_of_large_scaled_scores(ctx: Context) -> None:
    """The row maximum minus itself is exactly 0; contracting `x * s - max` to an FMA would give NaN."""
    ctx.agrees(lambda x, s: (x * s).softmax(-1), ctx.randn(24, 75), ctx.tensor([3.3e12]))


def test_softmax_with_infinite_entries(ctx: Context) -> None:
    """-inf entries get weight 0 however long their run; a row of only -inf, or with +inf, is NaN."""
    x = ctx.randn(4, 9000)
    x[0, :8990] = x[1, 5:] = x[2] = -inf
    x[3, 4000] = inf
    ctx.agrees(lambda x: (x * 0.5).softmax(-1), x)


def test_variance_with_large_mean(ctx: Context) -> None:
    """A mean of 3000 does not cancel a variance of 1, as E[x*x] - E[x]**2 would."""
    x = ctx.randn(6, 5000) + 3000
    ctx.agrees(lambda x: x.var(1), x, want=x.double().var(1).float(), tolerance=2e-3)


def test_narrowing_cast_rounds(ctx: Context) -> None:
    """An explicit cast to bfloat16 rounds to nearest even, also when it is widened again at once."""
    x, want = ctx.tensor([257.0, 259.0, 1.001, -1027.0]), ctx.tensor([512.0, 520.0, 2.0, -2048.0])
    ctx.agrees(lambda x: x.bfloat16().float() * 2, x, want=want, exact=True)


def test_stored_value_equals_its_recomputed_twin(ctx: Context) -> None:
    """A returned bfloat16 value is the same value that its consumers saw."""

    def fn(a: Tensor, b: Tensor) -> Any:
        y = a * b
        return y, y.float().amax(0), y.float().t().contiguous()

    ctx.agrees(fn, ctx.randn(48, 80, dtype=torch.bfloat16), ctx.randn(48, 80, dtype=torch.bfloat16), exact=True)


def test_inverse_functions_do_not_cancel(ctx: Context) -> None:
    """log(exp(x)) overflows and underflows as written, and x - x and x * 0 keep NaN."""
    x = ctx.tensor([120.0, -200.0, 1.0, inf])
    want = ctx.tensor([inf, -inf, 1.0, inf]), ctx.tensor([0.0, 0.0, 0.0, nan]), ctx.tensor([0.0, 0.0, 0.0, nan])
    ctx.agrees(lambda x: (x.exp().log(), x - x, x * 0.0), x, want=want)


# Gradients


def test_gradient_arrives_non_contiguous(ctx: Context) -> None:
    """The backward pass accepts a transposed, an expanded and a stepped output gradient."""
    fn = ctx.compile(lambda x, w: (x * w).tanh())
    x, w = ctx.randn(14, 22).requires_grad_(), ctx.randn(22).requires_grad_()
    for grad in ctx.randn(22, 14).t(), ctx.randn().expand(14, 22), ctx.randn(14, 44)[:, ::2]:
        ctx.agrees(fn, x, w, grad=grad)


def test_gradient_of_overwritten_slice(ctx: Context) -> None:
    """Overwritten elements get no gradient and the others keep theirs, though the sum's gradient is a broadcast."""
    x, patch = ctx.randn(5, 17).requires_grad_(), ctx.randn(5, 4).requires_grad_()
    ctx.agrees(lambda x, p: x.slice_scatter(p, 1, 9, 13).sum(1), x, patch, grad=ctx.randn(5))


# Threads, streams and CUDA graphs


def test_call_from_a_new_thread(ctx: Context) -> None:
    """A compiled function runs on a thread that has made no CUDA call before."""
    fn, x = ctx.compile(lambda x: x.sigmoid() * x), ctx.randn(999)
    ctx.agrees(fn, x)
    with ThreadPoolExecutor(1) as pool:
        same(pool.submit(fn, x).result(), fn.eager(x))


@on_gpu
def test_first_call_at_a_size_inside_graph_capture(ctx: Context) -> None:
    """A size first met during CUDA graph capture is captured, and each replay reads the current input."""
    fn, x = ctx.compile(lambda x: (x * 2).sum(1), dynamic=True), ctx.randn(7, 3001)
    ctx.agrees(fn, ctx.randn(48, 2048))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fn(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        same(result, fn.eager(x), tolerance=1e-3)


@on_gpu
def test_streams_do_not_share_scratch(ctx: Context) -> None:
    """The same whole-tensor reduction, in flight on four streams, keeps its partial sums apart."""
    fn, inputs = ctx.compile(lambda x: (x + 1).sum()), [ctx.ints(0, 99, 1 << 19) for _ in range(4)]
    ctx.agrees(fn, inputs[0])
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # lets the queues fill, so that the streams do overlap
    for stream, x in list(zip(streams, inputs)) * 50:
        with torch.cuda.stream(stream):
            results.append(fn(x))
    torch.cuda.synchronize()
    same(results, [fn.eager(x) for x in inputs] * 50)
