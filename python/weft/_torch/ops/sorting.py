"""Sorts and selections. Weft's are always stable and sorted, which every call allows."""

import torch

from weft._torch.ops.reductions import over
from weft._torch.ops.table import Op, translates
from weft._torch.program import Value
from weft._torch.sizes import Size


@translates("argsort.default argsort.stable")
def argsort(op: Op, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Value:
    x, (axis,) = over(x, dim)
    return x.derive("argsort", axis, descending, dtype=torch.int64)


@translates("sort.default sort.stable")
def sort(op: Op, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Value]:
    x, (axis,) = over(x, dim)
    return [x.derive("sort", axis, descending), argsort(op, x, axis, descending)]


@translates("topk.default")
def topk(op: Op, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    x, (axis,) = over(x, dim)
    # A tensor of rank 0 gives its element, also for a k of 0.
    k = k if op.shape else 1
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return op.program.emit_several("top_k", [(shape, x.dtype), (shape, torch.int64)], x, k, axis, largest)
