"""Questions about the nodes of a traced graph."""

import operator
import os
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from weft._torch.program import TYPE_NAMES
from weft._torch.sizes import SYMBOLIC, Hints, Shape, estimate, plain, shape_of, strides_of

aten = torch.ops.aten

SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)
WRITTEN = "weft_writes"  # the key under which a node's `meta` may list the tensors that it changes


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("WEFT_SIMULATE") == "1")


def obstacle(tensor: torch.Tensor, *, allow_complex: bool = False) -> str | None:
    """Why no kernel could read or write such a tensor, wherever it is."""
    if tensor.dtype not in TYPE_NAMES and not (allow_complex and tensor.dtype in (torch.complex64, torch.complex128)):
        return f"a tensor of type {tensor.dtype}"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor():
        return "a tensor that is not plain strided memory"
    return None


def is_ours(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and runs_on(value.device) and not obstacle(value)


def traced(node: Node) -> Any:
    """The fake tensor, number or tuple that the node gave."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = traced(node)
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, torch.Tensor)]


def is_number(node: Node) -> bool:
    return isinstance(traced(node), (*SYMBOLIC, int, float))


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def operand(node: Node, position: int = 0) -> Node:
    argument = node.args[position]
    assert isinstance(argument, Node)
    return argument


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument of an ATen op, defaults included, in the order of its schema."""
    assert isinstance(node.target, torch._ops.OpOverload)
    defaults = {parameter.name: parameter.default_value for parameter in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def storage_of(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def written_by(node: Node) -> Iterator[Node]:
    """The arguments that the node's op changes."""
    if WRITTEN in node.meta:
        yield from node.meta[WRITTEN]
    elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
        for position, parameter in enumerate(node.target._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                given = node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name)
                yield from (
                    item for item in (given if isinstance(given, list | tuple) else [given]) if isinstance(item, Node)
                )


def is_check(node: Node) -> bool:
    return str(node.target).startswith(("aten._assert", "aten.sym_constrain_range"))


def has_effect(node: Node) -> bool:
    """Whether the node does more than to compute its results, to write its arguments or to check them."""
    if node.op != "call_function" or is_check(node) or any(written_by(node)):
        return False
    return node.target is torch.ops.higher_order.with_effects or node.is_impure(impure_random=False)


def stored_layout(tensor: torch.Tensor) -> tuple[torch.dtype, Shape, Shape]:
    """The type, the shape and the strides with which a program takes the tensor."""
    shape, strides = shape_of(tensor), strides_of(tensor)
    if not tensor.is_complex():
        return tensor.dtype, shape, strides
    return tensor.dtype.to_real(), (*shape, 2), (*(2 * stride for stride in strides), 1)


def numbers_in(value: Any) -> Iterator[tuple[Any, str]]:
    """The symbolic numbers that a value reveals at run time, each with the Python suffix that reads it."""
    if isinstance(value, SYMBOLIC):
        yield value, ""
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from ((number, f"[{position}]{suffix}") for number, suffix in numbers_in(item))
    elif isinstance(value, torch.Tensor) and getattr(value, "_has_symbolic_sizes_strides", False):
        found = [(extent, f".size({axis})") for axis, extent in enumerate(value.shape)]
        if value.layout == torch.strided:
            found += [(stride, f".stride({axis})") for axis, stride in enumerate(value.stride())]
            found.append((value.storage_offset(), ".storage_offset()"))  # type: ignore[arg-type]
        yield from ((number, suffix) for number, suffix in found if isinstance(number, SYMBOLIC))


def hints_of(graph: Graph) -> Hints:
    hints = Hints()
    for node in graph.nodes:
        for number, _ in numbers_in(traced(node)) if node.op == "placeholder" or hints.shape_env is None else ():
            hints.shape_env = number.node.shape_env
            if isinstance(symbol := plain(number), sympy.Symbol) and number.node.hint is not None:
                hints[symbol] = number.node.hint
    return hints


def bytes_of(node: Node, hints: Hints) -> int:
    """Roughly the memory that its results take. A broadcast axis takes none."""
    total = 0
    for tensor in tensors_of(node):
        size = tensor.element_size()
        is_plain = not obstacle(tensor, allow_complex=True)
        for extent, stride in zip(shape_of(tensor), strides_of(tensor)) if is_plain else ():
            size *= estimate(extent, hints) if stride != 0 else 1
        total += size
    return total
