"""Decides which matmuls and which calls of attention Weft computes. The rest are PyTorch's library calls.

Weft takes those that memory bounds, where fusion saves more than the libraries' tiling would. On sm_90 it also takes
the large ones that have neighbours to fuse with, and the compiler chooses between its own kernels and cuBLASLt.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import (
    StrictMinMaxConstraint,
    free_unbacked_symbols,
    guard_int,
    statically_known_true,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from weft._torch.nodes import SIZE_QUERIES, hints_of, is_ours, operand, tensors_of, traced
from weft._torch.ops import products
from weft._torch.ops.table import translation_of
from weft._torch.sizes import Hints, dense_order, estimate, plain, product, shape_of, strides_of

aten = torch.ops.aten

MATMULS = (
    aten.mm.default,
    aten.bmm.default,
    aten.addmm.default,
    aten.baddbmm.default,
    aten.addbmm.default,
    aten._int_mm.default,
)
ATTENTION = aten.scaled_dot_product_attention.default

_COPIES = aten._to_copy.default, aten.clone.default
_MOST_ROWS = 64
_WIDEST_HEAD = 256  # of which a warp can hold the sums
# Without the tensor cores, Weft does this many multiply-adds in the time that it takes to read a byte, and this many in
# the time that a separate library call costs.
_WORK_PER_BYTE, _WORK_PER_CALL = 3, 2**25
_TAKEN, _LARGE = "weft_takes", "weft_takes_large"
_HALVES = {torch.float16}, {torch.bfloat16}


def _has_declared_ranges(size: torch.SymInt) -> bool:
    contexts = (fake.symbolic_context for fake in size.node.shape_env.tracked_fakes or ())
    limits = (limit for context in contexts for limit in getattr(context, "constraint_sizes", None) or ())
    return any(isinstance(limit, StrictMinMaxConstraint) for limit in limits)


def _is_short(*sizes: Any) -> bool:
    """Whether one of the sizes is a few rows. If that rests on a symbol's traced value, a larger one traces again."""
    if any(statically_known_true(size <= _MOST_ROWS) for size in sizes):
        return True
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt) and size.node.hint is not None]
    # PyTorch refuses a guard that narrows a range which the user has declared.
    return any(size.node.hint <= _MOST_ROWS and (_has_declared_ranges(size) or size <= _MOST_ROWS) for size in symbolic)


# Matmuls


def _source_type(node: Node) -> torch.dtype:
    """The type of the node's values before they were widened."""
    copies = node.target in _COPIES or _is_view(node)
    if copies and isinstance(source := traced(operand(node)), Tensor) and source.itemsize <= traced(node).itemsize:
        return _source_type(operand(node))
    return traced(node).dtype  # type: ignore[no-any-return]


def is_skinny(matmul: Node, hints: Hints) -> bool:
    nodes = [operand(matmul, position) for position in (-2, -1)]
    a, b = map(traced, nodes)
    if a.is_floating_point() and a.itemsize == 1:
        return False  # Eager multiplies these only on the CPU.
    sizes = math.prod(a.shape[:-2]), *a.shape[-2:], b.shape[-1]
    count, rows, depth, columns = (estimate(plain(size), hints) for size in sizes)
    types = {a.dtype} if a.itemsize == 2 else set(map(_source_type, nodes))
    moved = count * (rows * depth + depth * columns + rows * columns) * a.itemsize
    work = count * rows * depth * columns * (2 if a.itemsize == 8 else 1)
    is_light = work <= moved * _WORK_PER_BYTE + _WORK_PER_CALL
    return (is_light or types in _HALVES) and _is_short(a.shape[-2], b.shape[-1])


def take(matmul: Node) -> None:
    matmul.meta[_TAKEN] = True


def is_taken(matmul: Node) -> bool:
    return _TAKEN in matmul.meta or is_large(matmul)


def is_library_matmul(node: Node) -> bool:
    is_outer = node.target in (aten.mm.default, aten.bmm.default) and shape_of(traced(operand(node)))[-1] == 1
    return node.target in MATMULS and not is_taken(node) and not is_outer


# Large matmuls


def _has_warpgroup_mma(device: torch.device) -> bool:
    """The simulator is an sm_90."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) == (9, 0)


def _suits_tensor_cores(node: Node) -> bool:
    if node.target not in (aten.mm.default, aten.bmm.default, aten.addmm.default) or not is_ours(traced(node)):
        return False
    operands = [operand(node, position) for position in (-2, -1)]
    types = {traced(node).dtype} if traced(node).itemsize == 2 else set(map(_source_type, operands))
    is_sized = not free_unbacked_symbols(list(map(traced, operands)))
    return types in _HALVES and is_sized


def _is_view(node: Node) -> bool:
    translation = translation_of(node.target)
    return bool(translation and translation.view)


def _readers(node: Node) -> Iterator[Node]:
    """The ops that read its elements, through any views."""
    for user in node.users:
        if _is_view(user):
            yield from _readers(user)
        elif user.op != "output" and user.target not in SIZE_QUERIES:
            yield user


def _can_be_epilogue(node: Node) -> bool:
    is_product = node.target in (*MATMULS, torch.ops.weft.attention.default, *products.FLEX)
    return bool(translation_of(node.target)) and not is_product


def take_large_matmuls(graph: Graph) -> None:
    """Takes those whose result is read, and only by ops that Weft translates."""
    hints = hints_of(graph)
    for node in graph.nodes:
        if is_library_matmul(node) and _suits_tensor_cores(node) and traced(node).itemsize == 2:
            readers = list(_readers(node))
            is_wide = all(estimate(size, hints) > _MOST_ROWS for size in shape_of(traced(node))[-2:])
            if is_wide and _has_warpgroup_mma(traced(node).device) and readers and all(map(_can_be_epilogue, readers)):
                node.meta[_LARGE] = True


def is_large(node: Node) -> bool:
    """Whether Weft has taken it for the sake of its epilogue."""
    return bool(node.meta.get(_LARGE))


def set_large(matmuls: Sequence[Node], taken: bool) -> None:
    for matmul in matmuls:
        matmul.meta[_LARGE] = taken


def take_spelled_out_attention(graph: Graph) -> None:
    """Takes each matmul of a softmax, and the matmul that gives the scores."""
    for second in graph.nodes:
        if second.target is aten.addmm.default or not _suits_tensor_cores(second):
            continue
        weights, width = operand(second), shape_of(traced(second))[-1]
        while len(weights.users) == 1 and (_is_view(weights) or weights.target in _COPIES):
            weights = operand(weights)
        is_softmax = weights.target is aten._softmax.default and weights.args[1] in (-1, traced(weights).dim() - 1)
        fits = isinstance(width, int) and width <= _WIDEST_HEAD
        if is_softmax and fits and len(weights.users) == 1 and (firsts := _products_behind(weights)):
            for matmul in *firsts, second:
                take(matmul)


def _products_behind(softmax: Node) -> list[Node]:
    """The matmuls of which its operand is an elementwise function."""
    count, found, seen = product(shape_of(traced(softmax))), [], [operand(softmax)]
    for node in seen:
        if len(tensors_of(node)) != 1 or product(shape_of(tensors_of(node)[0])) != count:
            continue
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _COPIES
        if _suits_tensor_cores(node):
            found.append(node)
        elif _is_view(node) or (is_pointwise and translation_of(node.target)):
            seen += (item for item in node.all_input_nodes if item not in seen)
    return found


# Attention


@torch.library.custom_op("weft::attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    """Stands for attention in the traced graph. This body runs only where PyTorch does, as in a branch of `cond`."""
    is_grouped = min(q.dim(), k.dim(), v.dim()) > 2 and q.shape[-3] > min(k.shape[-3], v.shape[-3])
    result: Tensor = ATTENTION(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    return result.contiguous()


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    any_size: bool,
) -> Any:
    """Replaces `scaled_dot_product_attention`, before PyTorch picks a kernel and makes a mask of bools additive."""
    tensors = [x for x in (q, k, v, attn_mask) if x is not None]
    if (
        not all(is_ours(x) and x.device == q.device and not is_traceable_wrapper_subclass(x) for x in tensors)
        or torch._C._are_functorch_transforms_active()
        or not q.is_floating_point()
        or min(q.dim(), k.dim(), v.dim()) < 2
        or any(0 in shape_of(x) for x in tensors)
    ):
        return NotImplemented
    is_training = dropout_p != 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    if not any_size and (is_training or free_unbacked_symbols(tensors) or not _has_short_query(q, k, v)):
        return NotImplemented
    keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    order = _eager_order((q, k, v, attn_mask), dropout_p, is_causal, **keywords)
    if is_training:
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, q.new_zeros(()), -math.inf)
        result = aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **keywords)[0]
    else:
        result = _trace_attention(q, k, v, attn_mask, is_causal, scale, enable_gqa)
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _eager_order(tensors: Sequence[Tensor | None], *settings: Any, **keywords: Any) -> list[int]:
    """The order in memory of the result's axes, which depends on the kernel that PyTorch picks. Raises its errors."""
    with disable_proxy_modes_tracing():
        # Reading a view whose base was written remakes that view, which must not happen outside the trace.
        blanks = [
            x if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in tensors
        ]
        result = ATTENTION._op_dk(DispatchKey.CompositeImplicitAutograd, *blanks, *settings, **keywords)
    return dense_order(shape_of(result), strides_of(result)) or list(range(result.dim()))


def _trace_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, is_grouped: bool
) -> Any:
    # The one-pass form needs the width of a head, and the size of a group, to be constants.
    for size in v.shape[-1], *(x.shape[-3] for x in (q, k, v) if is_grouped):
        guard_int(size)
    others = ((*x.shape[:-3], 1) if is_grouped else x.shape[:-2] for x in (k, v))
    q = q.expand(*torch.broadcast_shapes(q.shape[:-2], *others), -1, -1)
    return _attention(q, k, v, mask, is_causal, guard_int(q.shape[-1]) ** -0.5 if scale is None else scale)


def _has_short_query(q: Tensor, k: Tensor, v: Tensor) -> bool:
    group = q.shape[-3] // k.shape[-3] if min(q.dim(), k.dim()) > 2 and q.shape[-3] > k.shape[-3] else 1
    return _is_short(q.shape[-2] * group) and bool(q.shape[-1] <= _WIDEST_HEAD and v.shape[-1] <= _WIDEST_HEAD)
