"""Gathers and scatters."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from weft._torch.ops.pointwise import common_type, widened
from weft._torch.ops.shapes import position, spread, static
from weft._torch.ops.table import Op, Unsupported, translates
from weft._torch.program import Operand, Value, broadcast_shapes, replaced
from weft._torch.sizes import Shape, Size, dense_order, product, shape_of, strides_of

Indices: TypeAlias = Sequence[Value | None]


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.reshape([1])


def _on_axis(axis: int, index: Value) -> Indices:
    return [*[None] * axis, index]


def _require_elements(x: Value, indices: Indices) -> None:
    """No kernel would check an index into an empty axis, since it has nothing to read or write."""
    if any(index is not None and extent == 0 and 0 not in index.shape for extent, index in zip(x.shape, indices)):
        raise Unsupported("an index into an empty axis")


def _selection(x: Value, indices: Indices) -> tuple[Shape, list[int], int]:
    """The shape of `x[indices]`, the axes of `x` that stay, and how many of those precede the indices' axes."""
    picked = [axis for axis, index in enumerate(indices) if index is not None]
    kept = [axis for axis in range(x.rank) if axis not in picked]
    before = picked[0] if picked[-1] - picked[0] == len(picked) - 1 else 0
    extents = [x.shape[axis] for axis in kept]
    common = broadcast_shapes(*(index.shape for index in indices if index is not None))
    return (*extents[:before], *common, *extents[before:]), kept, before


def _collisions(x: Value, combine: str) -> dict[str, Any]:
    """PyTorch leaves open the order of updates to one element, unless it has been asked not to."""
    ordered = torch.are_deterministic_algorithms_enabled()
    if ordered and combine in ("add", "multiply") and x.dtype.is_floating_point:
        raise Unsupported("deterministic algorithms are on")
    return {"op": combine, "unique": combine == "set" and not ordered}


def put(x: Value, indices: Indices, values: Value, combine: str = "set", wrap: bool = False) -> Value:
    _require_elements(x, indices)
    shape, kept, before = _selection(x, indices)
    values = values.to(x.dtype).fit(shape)
    result = x.derive("index_put", indices, values, wrap=wrap, **_collisions(x, combine))

    def update() -> tuple[Value, list[Value], Value]:
        after = len(kept) - before
        coordinates = {a: i.reshape(i.shape + (1,) * after) for a, i in enumerate(indices) if i is not None}
        for n, axis in enumerate(kept):
            coordinates[axis] = x.program.iota(
                x.shape[axis], n if n < before else len(shape) - len(kept) + n, len(shape)
            )
        checked = [c.derive("wrap_index", x.shape[a], wrap, dtype=torch.int64) for a, c in sorted(coordinates.items())]
        return x, checked, values

    if combine == "set":
        result.update = update
    return result


@translates("index.Tensor _unsafe_index")
def index(op: Op, x: Value, indices: Indices) -> Value:
    if any(map(_is_mask, indices)):
        raise Unsupported("a mask selects a number of elements that depends on data")
    _require_elements(x, indices)
    return x.derive("index", indices, shape=op.shape)


@translates("embedding")
def embedding(op: Op, table: Value, indices: Value, *_: Any) -> Value:
    _require_elements(table, [indices])
    return table.derive("index", [indices], wrap=False, shape=op.shape)


@translates("index_select.default")
def index_select(op: Op, x: Value, dim: int, index: Value) -> Value:
    x, index = _at_least_1d(x), _at_least_1d(index)
    _require_elements(x, _on_axis(x.axis(dim), index))
    shape = replaced(x.shape, x.axis(dim), index.shape[0])
    return x.derive("index", _on_axis(x.axis(dim), index), wrap=False, shape=shape)


def _cropped(x: Value, shape: Shape, skip: int | None = None) -> Value:
    for axis, extent in enumerate(shape):
        x = x if axis == skip else x.slice(axis, 0, extent)
    return x


@translates("gather.default")
def gather(op: Op, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return op.program.full(index.shape, 0, x.dtype)
    x, index = _at_least_1d(x), _at_least_1d(index)
    axis = x.axis(dim)
    _require_elements(x, _on_axis(axis, index))
    return _cropped(x, index.shape, axis).derive("take_along_axis", index, axis, wrap=False, shape=index.shape)


@translates("index_put.default _unsafe_index_put")
def index_put(op: Op, x: Value, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    if not any(map(_is_mask, indices)):
        return put(x, indices, values, "add" if accumulate else "set", wrap=True)
    masks = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(masks) > 1 or any(extent != 1 for extent in values.shape):
        raise Unsupported("a mask selects a number of elements that depends on data")
    axis, mask = masks[0]
    mask = mask.to(torch.bool).reshape(mask.shape + (1,) * (x.rank - axis - mask.rank))
    value = x.like(values.reshape([]))
    return (x.widen() + value if accumulate else value).to(x.dtype).where(mask, x)


@translates("index_add.default")
def index_add(op: Op, x: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1) -> Value:
    x, source = _at_least_1d(x), source if alpha == 1 else source.widen() * widened(op, alpha)
    return put(x, _on_axis(x.axis(dim), _at_least_1d(index)), source, "add")


@translates("index_copy.default")
def index_copy(op: Op, x: Value, dim: int, index: Value, source: Value) -> Value:
    x = _at_least_1d(x)
    return put(x, _on_axis(x.axis(dim), _at_least_1d(index)), source)


@translates("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(op: Op, x: Value, dim: int, index: Value, value: Operand) -> Value:
    x = _at_least_1d(x)
    return put(x, _on_axis(x.axis(dim), _at_least_1d(index)), x.like(value), wrap=True)


@translates("embedding_dense_backward")
def embedding_backward(op: Op, grad: Value, indices: Value, rows: Size, padding: Size, by_frequency: bool) -> Value:
    grad, column = grad.widen(), (*indices.shape, 1)
    if by_frequency:
        counts = put(op.program.full([rows], 0, grad.dtype), [indices], grad.like(1), "add")
        grad = grad / counts.derive("index", [indices], shape=indices.shape).reshape(column)
    if padding != -1:
        grad = grad.where(indices.ne(padding).reshape(column), 0)
    return put(op.program.full(op.shape, 0, grad.dtype), [indices], grad, "add")


def _scatter(x: Value, dim: int, index: Value, update: Operand, combine: str) -> Value:
    if 0 in index.shape:
        return x
    x, index = _at_least_1d(x), _at_least_1d(index)
    axis, source = x.axis(dim), x.like(update)
    _require_elements(x, _on_axis(axis, index))
    source = _cropped(source, index.shape) if source.rank else source
    if combine in ("set", "add") and x.constant == 0 and index.shape == replaced(x.shape, axis, 1):
        # One element a row, as in the gradient of a loss: a comparison needs no memory.
        place = index.derive("wrap_index", x.shape[axis], False, dtype=torch.int64)
        result = source.where(x.program.iota(x.shape[axis], axis, x.rank).eq(place), 0)
        result.lone = axis, source.where(place >= 0, 0)  # a sum, too, must check the indices
        return result
    if replaced(index.shape, axis, 1) == replaced(x.shape, axis, 1):
        values = source.broadcast(index.shape)
        return x.derive("put_along_axis", index, values, axis, wrap=False, **_collisions(x, combine))
    indices = [index if d == axis else x.program.iota(extent, d, x.rank) for d, extent in enumerate(index.shape)]
    return put(x, indices, source, combine)


@translates("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(op: Op, x: Value, dim: int, index: Value, source: Operand, *, reduce: str = "set") -> Value:
    return _scatter(x, dim, index, source, reduce)


@translates("scatter_add.default")
def scatter_add(op: Op, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(x, dim, index, source, "add")


@translates("scatter_reduce.two")
def scatter_reduce(
    op: Op, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    x = x.widen()
    lowest, highest = (
        (-torch.inf, torch.inf) if x.dtype.is_floating_point else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    )
    forms = {
        "sum": ("add", 0),
        "mean": ("add", 0),
        "prod": ("multiply", 1),
        "amax": ("max", lowest),
        "amin": ("min", highest),
    }
    combine, identity = forms[reduce]
    result = _scatter(x if include_self else _scatter(x, dim, index, identity, "set"), dim, index, source, combine)
    if reduce != "mean":
        return result
    counts = _scatter(op.program.full(x.shape, int(include_self), x.dtype), dim, index, 1, "add").apply("maximum", 1)
    return result.apply("divide" if x.dtype.is_floating_point else "floor_divide", counts)


@translates("index_reduce.default")
def index_reduce(
    op: Op, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    x, source = _at_least_1d(x), _at_least_1d(source)
    index = index.along(x.axis(dim), x.rank).broadcast(source.shape)
    return scatter_reduce(op, x, dim, index, source, reduce, include_self=include_self)


def _flat(x: Value) -> Value:
    return x.reshape([product(x.shape)])


@translates("put.default")
def put_flat(op: Op, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    return put(_flat(x), [_flat(index)], _flat(source), "add" if accumulate else "set", wrap=True)


def _ranks(mask: Value) -> Value:
    """For each element of a flat mask, how many before it are set."""
    ones = mask.to(torch.int64)
    return ones.derive("cumsum", 0) - ones


@translates("masked_scatter.default")
def masked_scatter(op: Op, x: Value, mask: Value, source: Value) -> Value:
    if 0 in source.shape:
        raise Unsupported("an empty source")
    if mask.dtype != torch.bool:
        raise Unsupported("arguments that eager refuses")
    mask = _flat(mask.broadcast(op.shape))
    picked = _flat(source).derive("index", [_ranks(mask).where(mask, 0)], shape=mask.shape)
    return picked.where(mask, _flat(x.broadcast(op.shape)))


@translates("masked_scatter_backward")
def masked_scatter_backward(op: Op, grad: Value, mask: Value, sizes: Any) -> Value:
    mask, count = _flat(mask.broadcast(grad.shape)), product(op.shape)
    spare = op.program.full([count + 1], 0, grad.dtype)  # its last element takes what the mask leaves out
    return put(spare, [_ranks(mask).where(mask, count)], _flat(grad)).slice(0, 0, count)


@translates("repeat_interleave.Tensor")
def repeat_interleave(op: Op, repeats: Value, *, output_size: Size = None) -> Value:
    if output_size is None:
        raise Unsupported("a size that depends on data")
    ends = repeats.to(torch.int64).derive("cumsum", 0)
    is_last = op.program.iota(ends.shape[0]).eq(ends.shape[0] - 1)
    ends = ends.where((repeats >= 0) & (~is_last | ends.eq(output_size)), -1)  # an index that is reported
    marks = put(op.program.full([output_size + 1], 0, torch.int64), [ends], ends.like(1), "add")
    return marks.slice(0, 0, output_size).derive("cumsum", 0)


@translates("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    op: Op,
    table: Value,
    values: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    **_: Any,
) -> Value:
    """A binary search, unrolled."""
    length, dtype, axis = table.shape[-1], common_type(table, values), table.rank - 1
    if not isinstance(length, int):
        raise Unsupported("a table of symbolic length")
    table = (table if sorter is None else gather(op, table, axis, sorter)).to(dtype)
    values = table.like(values)
    values = values if axis else _flat(values)
    count = op.program.full(values.shape, 0, torch.int64)
    for step in (2**bit for bit in reversed(range(length.bit_length()))):
        further = (count + step).apply("minimum", length)
        entry = gather(op, table, axis, further - 1)
        count = count.where(entry > values if right or side == "right" else entry >= values, further)
    return count


@translates("bucketize.Tensor bucketize.Scalar")
def bucketize(op: Op, values: Operand, boundaries: Value, *, right: bool = False, **_: Any) -> Value:
    return searchsorted(op, boundaries, values, right=right)


@translates("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad_backward(op: Op, grad: Value, x: Value, padding: Sequence[Size]) -> Value:
    count = len(padding) // 2
    indices: list[Value | None] = [None] * (x.rank - count)
    for i, before in enumerate(reversed(padding[::2])):
        source = op.program.iota(grad.shape[i - count], i, count) - before
        indices.append(source.apply("maximum", 0).apply("minimum", x.shape[i - count] - 1))
    return put(op.program.full(op.shape, 0, grad.widen().dtype), indices, grad, "add")


def _overwrite(op: Op, x: Value, source: Value, axis: int, start: Size, step: int, dropped: bool) -> Value:
    """Replaces a slice of `x`. In place that touches only the slice; otherwise a choice fuses better."""
    window = source.unsqueeze(axis) if dropped else source
    count = window.shape[axis]
    if window.shape == x.shape:
        return source
    present = x.slice(axis, start, count, step).reshape(source.shape) if 0 not in window.shape else source
    if source is present:  # as `x[i] += y` assigns in the end
        return x
    if not op.in_place:
        inside = spread(op.program.full([count], True, torch.bool), 0, x.shape[axis], start, step)
        return spread(window.to(x.dtype), axis, x.shape[axis], start, step).where(inside.along(axis, x.rank), x)
    if source.update:
        target, coordinates, values = source.update()
        if target is present:  # an update within this very slice
            if dropped:
                coordinates.insert(axis, op.program.convert(start, torch.int64))
            else:
                inner = coordinates[axis]
                coordinates[axis] = (inner * step + start).where(inner >= 0, -1)
            return put(x, coordinates, values)
    return put(x, _on_axis(axis, op.program.iota(count) * step + start), window)


@translates("slice_scatter")
def slice_scatter(
    op: Op, x: Value, source: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Value:
    axis = x.axis(dim)
    return _overwrite(op, x, source, axis, position(x, axis, start or 0, clamp=True), static(step), False)


@translates("select_scatter")
def select_scatter(op: Op, x: Value, source: Value, dim: int, index: Size) -> Value:
    return _overwrite(op, x, source, x.axis(dim), position(x, x.axis(dim), index), 1, True)


@translates("diagonal_scatter")
def diagonal_scatter(op: Op, x: Value, source: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    steps = op.program.iota(source.shape[-1])
    picked = {x.axis(first): steps, x.axis(second): steps}
    if offset:
        picked[x.axis(second if offset > 0 else first)] += abs(offset)
    indices = [picked.get(axis) for axis in range(max(picked) + 1)]
    before = _selection(x, indices)[2]
    return put(x, indices, source.permute([*range(before), source.rank - 1, *range(before, source.rank - 1)]))


@translates("as_strided_scatter")
def as_strided_scatter(
    op: Op, x: Value, source: Value, size: Sequence[Size], stride: Sequence[Size], offset: Size = None
) -> Value:
    # The result was traced with the layout of `x`, against whose storage the arguments count.
    order = dense_order(shape_of(op.traced), strides_of(op.traced))
    if order is None:
        raise Unsupported("a write to the storage around a tensor")
    place = op.program.convert(offset or 0, torch.int64)
    for axis, (extent, step) in enumerate(zip(size, stride)):
        place = place + op.program.iota(extent, axis, len(size)) * step
    stored = x.permute(order)
    flat = put(_flat(stored), [place], source)
    return flat.reshape(stored.shape).permute([order.index(axis) for axis in range(x.rank)])
