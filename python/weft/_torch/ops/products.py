"""Matmuls and attention. `contractions` decides which of them are Weft's."""

import functools
import math
import operator

import torch

from weft._torch.ops.reductions import over
from weft._torch.ops.table import Op, translates
from weft._torch.program import Operand, Value, compute_type
from weft._torch.sizes import Shape, floor_div, product

# Matmuls


def _factors_by_axis(factors: Shape, shape: Shape) -> list[range] | None:
    """The positions in `factors` that make up each axis of `shape`, if those are runs of whole factors."""
    runs, end = [], 0
    for extent in shape:
        start = end
        while product(factors[start:end]) != extent:
            if (end := end + 1) > len(factors):
                return None
        runs.append(range(start, end))
    return runs


def _as_broadcast(x: Value) -> tuple[Value, Shape] | None:
    """A tensor, and a shape without ones to which it broadcasts, if that gives the elements of `x` in their order."""
    if x.op == "broadcast_to":
        source: Value = x.arguments[0]
        pairs = [pair for pair in zip((1,) * (x.rank - source.rank) + source.shape, x.shape) if pair[1] != 1]
        return source.reshape([stored for stored, _ in pairs]), tuple(extent for _, extent in pairs)
    if x.op not in ("reshape", "astype", "transpose") or not (found := _as_broadcast(x.arguments[0])):
        return None
    source, factors = found
    if x.op != "transpose":
        return source.to(x.dtype), factors
    if not (runs := _factors_by_axis(factors, x.arguments[0].shape)):
        return None
    order = [position for axis in x.arguments[1] for position in runs[axis]]
    return source.permute(order), tuple(factors[position] for position in order)


def _with_more_rows(a: Value, b: Value) -> Value | None:
    """If `b` repeats its matrices, as for grouped heads, the matrices of `a` that meet one of them become its rows."""
    if b.rank < 3 or a.shape[:-2] != b.shape[:-2] or 0 in b.shape or not (found := _as_broadcast(b)):
        return None
    source, factors = found
    runs = _factors_by_axis(factors, (product(b.shape[:-2]), *b.shape[-2:]))
    shared = [position for position in runs[0] if source.shape[position] == 1] if runs else []
    if not runs or not shared:
        return None
    count = len(runs[0])
    order = [*(position for position in runs[0] if position not in shared), *shared, count, count + 1]
    rows = a.reshape([*factors[:count], *a.shape[-2:]]).permute(order)
    batch, inner = rows.shape[: count - len(shared)], rows.shape[count - len(shared) : -1]
    distinct = source.broadcast([*source.shape[:count], *factors[count:]]).reshape([*batch, *b.shape[-2:]])
    result = _matmul(rows.reshape([*batch, product(inner), a.shape[-1]]), distinct)
    result = result.reshape([*batch, *inner, b.shape[-1]]).permute([order.index(axis) for axis in range(len(order))])
    return result.reshape([*a.shape[:-1], b.shape[-1]])


def _transposed(x: Value) -> Value:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _reshaped_once(x: Value) -> Value:
    """`einsum` moves axes of one element around, which would hide from Weft that `x` is a softmax along its rows."""

    def keeps_order(view: Value) -> bool:
        moved = [axis for axis, extent in zip(view.arguments[1], view.shape) if extent != 1]
        return moved == sorted(moved)

    source = x
    while source.op == "reshape" or (source.op == "transpose" and keeps_order(source)):
        source = source.arguments[0]
    return source.reshape(x.shape)


def _matmul(a: Value, b: Value) -> Value:
    """The operands have the same batch axes."""
    if (result := _with_more_rows(a, b)) is not None:
        return result
    if _as_broadcast(a) and (result := _with_more_rows(_transposed(b), _transposed(a))) is not None:
        return _transposed(result)
    return _reshaped_once(a).derive("matmul", b, shape=(*a.shape[:-1], b.shape[-1]))


def _unrounded(a: Value, b: Value) -> Value:
    """The sums as the accumulators hold them. Weft sees through these casts, and still uses the tensor cores."""
    return _matmul(a.widen(), b.widen())


@translates("mm.default bmm.default _int_mm.default")
def mm(op: Op, a: Value, b: Value) -> Value:
    a, b = a.to(op.dtype), b.to(op.dtype)
    return a.widen() * b if a.shape[-1] == 1 else _matmul(a, b)


@translates("addmm.default baddbmm.default")
def addmm(op: Op, addend: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    """An operand whose factor is 0 is not read, so NaN there does no harm."""
    if alpha == 0:
        total = op.program.full(op.shape, 0, op.dtype).widen()
    else:
        # cuBLASLt would multiply widened operands without the tensor cores, so a large product is rounded first.
        total = _matmul(a, b).widen() if op.is_large_matmul else _unrounded(a, b)
    total = total if alpha == 1 else total * alpha
    return total if beta == 0 else total + (addend if beta == 1 else addend.widen() * beta)


@translates("addbmm.default")
def addbmm(op: Op, addend: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    depth = product(b.shape[:2])
    a, b = a.permute([1, 0, 2]).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]])
    return addmm(op, addend, a, b, beta=beta, alpha=alpha)


# Attention


def _for_each_head(x: Value, batch: Shape) -> Value:
    """Repeats each head of the keys or the values for the queries' heads that it serves."""
    if x.rank > 2 and x.shape[-3] not in (1, batch[-1]):
        heads, *matrix = x.shape[-3:]
        grouped = x.unsqueeze(x.rank - 2).broadcast([*batch[:-1], heads, floor_div(batch[-1], heads), *matrix])
        return grouped.reshape([*batch, *matrix])
    return x.broadcast([*batch, *x.shape[-2:]])


def _beneath_views(x: Value) -> Value:
    """Looks through the views that keep the last axis."""
    while x.op in ("reshape", "broadcast_to") and x.arguments[0].shape[-1:] == x.shape[-1:]:
        x = x.arguments[0]
    return x


def _is_same_in_a_row(x: Value) -> bool:
    return x.shape[-1:] in ((), (1,))


def _counts_up(x: Value) -> bool:
    x = _beneath_views(x)
    if x.op == "add":
        return any(_counts_up(a) and _is_same_in_a_row(b) for a, b in (x.arguments, x.arguments[::-1]))
    return x.op == "arange"


def _is_prefix(mask: Value) -> bool:
    """Whether each row is known to be true up to some place, and false from there on."""
    mask = _beneath_views(mask)
    if mask.op == "bitwise_and":
        return all(map(_is_prefix, mask.arguments))
    if mask.op in ("less", "less_equal", "greater", "greater_equal"):
        low, high = mask.arguments if mask.op.startswith("less") else reversed(mask.arguments)
        return _counts_up(low) and _is_same_in_a_row(high)
    return _is_same_in_a_row(mask)


def _as_bools(mask: Value) -> Value | None:
    """The positions that an additive mask keeps, if it is known to hold only 0 and -inf."""
    if mask.dtype == torch.bool:
        return mask
    if mask.op == "astype":
        return _as_bools(mask.arguments[0]) if mask.arguments[0].dtype.is_floating_point else None
    if mask.op in ("reshape", "broadcast_to"):
        visible = _as_bools(mask.arguments[0])
        return None if visible is None else visible.fit(mask.shape)
    if mask.op != "where":
        return None
    condition: Value = mask.arguments[0]
    constants = [choice.constant for choice in mask.arguments[1:]]
    if constants not in ([0, -math.inf], [-math.inf, 0]):
        return None
    return (condition if constants[0] == 0 else ~condition).broadcast(mask.shape)


@translates("weft.attention")
def attention(op: Op, q: Value, k: Value, v: Value, mask: Value | None, is_causal: bool, scale: float) -> Value:
    """Weft makes one pass of this form, and skips the keys that the `where` excludes."""
    k, v = (_for_each_head(x, q.shape[:-2]) for x in (k, v))
    scores = _unrounded(q, _transposed(k)) * scale
    conditions = [op.program.iota(k.shape[-2]) <= op.program.iota(q.shape[-2], 0, 2)] if is_causal else []
    if mask is not None:
        if (kept := _as_bools(mask)) is None:
            scores, kept = scores + mask, mask.ne(-math.inf)
        conditions.append(kept)
    if conditions:
        visible = functools.reduce(operator.and_, conditions)
        scores = scores.where(visible, -math.inf)
    return _weighted(scores, v, None if mask is None else visible)


def _weighted(scores: Value, v: Value, visible: Value | None) -> Value:
    result = _matmul(scores.derive("softmax", scores.rank - 1).to(v.dtype), v)
    if visible is None or visible.constant:
        return result
    # A query that sees no key gives zeros. Where the first key tells, that takes no reduction and so no launch.
    visible, (axis,) = over(visible, -1)
    return result.where(visible.slice(axis, 0, 1) if _is_prefix(visible) else visible.reduce("any", [axis]), 0)


# The two matmuls of `flex_attention`, which `flex` puts into the graph. These bodies run only on fake tensors.


def attention_scores(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return q.new_empty((*q.shape[:-1], k.shape[-2]), dtype=compute_type(q.dtype))


def attention_result(scores: torch.Tensor, v: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    return v.new_empty((*scores.shape[:-1], v.shape[-1]))


FLEX = attention_scores, attention_result


@translates(attention_scores)
def _attention_scores(op: Op, q: Value, k: Value) -> Value:
    return _unrounded(q, _transposed(_for_each_head(k, q.shape[:-2])))


@translates(attention_result)
def _attention_result(op: Op, scores: Value, v: Value, visible: Value) -> Value:
    return _weighted(scores, _for_each_head(v, scores.shape[:-2]), visible)
