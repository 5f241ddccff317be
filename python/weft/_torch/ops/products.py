"""Matmuls and attention. `contractions` decides which of them are Weft's."""

import math

import torch

from weft._torch.ops.table import Op, translates
from weft._torch.program import Operand, Value, broadcast_shapes
from weft._torch.sizes import floor_div, product


def _matmul(a: Value, b: Value) -> Value:
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.derive("matmul", b, shape=shape)


def _unrounded(a: Value, b: Value) -> Value:
    """The sums as the accumulators hold them. Weft sees through these casts, and still uses the tensor cores."""
    return _matmul(a.widen(), b.widen())


def _transposed(x: Value) -> Value:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@translates("mm.default bmm.default _int_mm.default")
def mm(op: Op, a: Value, b: Value) -> Value:
    return _matmul(a.to(op.dtype), b.to(op.dtype))


@translates("addmm.default baddbmm.default")
def addmm(op: Op, addend: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    """Rounds once. An operand whose factor is 0 is not read, so NaN there does no harm."""
    total = op.program.full(op.shape, 0, op.dtype).widen() if alpha == 0 else _unrounded(a, b)
    total = total if alpha == 1 else total * alpha
    return total if beta == 0 else total + (addend if beta == 1 else addend.widen() * beta)


@translates("addbmm.default")
def addbmm(op: Op, addend: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    depth = product(b.shape[:2])
    a, b = a.permute([1, 0, 2]).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]])
    return addmm(op, addend, a, b, beta=beta, alpha=alpha)


def _by_groups(a: Value, b: Value) -> Value:
    """The heads of `a` that share a head of `b` become rows of one matrix, so that `b` is read once."""
    if min(a.rank, b.rank) < 3 or a.shape[-3] in (1, b.shape[-3]):
        return _matmul(a, b)
    *batch, heads, rows, depth = a.shape
    result = _matmul(a.reshape([*batch, b.shape[-3], floor_div(heads, b.shape[-3]) * rows, depth]), b)
    return result.reshape([*result.shape[:-3], heads, rows, b.shape[-1]])


@translates("weft.attention")
def attention(op: Op, q: Value, k: Value, v: Value, mask: Value | None, is_causal: bool, scale: float) -> Value:
    """Weft makes one pass of this form, and skips the keys that the `where` excludes."""
    scores = _by_groups(q.widen(), _transposed(k).widen()) * scale
    visible = mask if mask is not None and mask.dtype == torch.bool else None
    if is_causal:
        earlier = op.program.iota(k.shape[-2]) <= op.program.iota(q.shape[-2], 0, 2)
        visible = earlier if visible is None else visible & earlier
    if mask is not None and mask.dtype != torch.bool:
        scores = scores + mask
    if visible is not None:
        scores = scores.where(visible, -math.inf)
    result = _by_groups(scores.derive("softmax", scores.rank - 1).to(v.dtype), v)
    if mask is None:
        return result
    # A query that sees no key gives zeros.
    if mask.dtype != torch.bool:
        visible = mask.ne(-math.inf) if visible is None else visible & mask.ne(-math.inf)
    assert visible is not None
    return result.where(visible.reduce("any", [visible.rank - 1]) if visible.rank else visible, 0)
