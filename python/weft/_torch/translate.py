"""Writes ATen nodes as .weft text."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from weft._torch.contractions import is_large, is_library_matmul
from weft._torch.nodes import is_number, obstacle, operand, stored_layout, tensors_of, traced
from weft._torch.ops import complexes
from weft._torch.ops.complexes import Complex
from weft._torch.ops.table import Op, Unsupported, translation_of
from weft._torch.program import Program, Value
from weft._torch.refusals import is_refused
from weft._torch.sizes import Hints, may_overlap, plain, shape_of

UPDATE = torch.ops.aten.copy_.default
_LIBRARY = re.compile(r"mm\.|convolution|attention")


@dataclass
class Region:
    """The nodes of one Weft program."""

    device: torch.device
    nodes: list[Node]  # in the graph's order
    inputs: list[Node]
    outputs: list[Node]  # stored in new memory
    updates: dict[Node, Node] = field(default_factory=dict)  # the value that overwrites each of these inputs
    renamed: dict[Node, Node] = field(default_factory=dict)  # the input whose memory holds each of these afterwards


def _stand_in(program: Program, node: Node) -> Any:
    """Values with the node's shapes and types, which the program does not define."""

    def make(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        name, shape = f"{node.name}_{id(value)}", shape_of(value)
        if value.is_complex():
            return Complex(*(Value(program, f"{name}_{part}", shape, value.dtype.to_real()) for part in range(2)))
        return Value(program, name, shape, value.dtype)

    value = traced(node)
    return list(map(make, value)) if isinstance(value, list | tuple) else make(value)


def _is_host_scalar(argument: Any) -> bool:
    value = traced(argument) if isinstance(argument, Node) else argument
    return not isinstance(value, torch.Tensor) or (value.device.type == "cpu" and value.dim() == 0)


def _translate(program: Program, node: Node, values: Mapping[Node, Any], in_place: bool) -> Any:
    def argument(item: Any) -> Any:
        if not isinstance(item, Node):
            return plain(item)
        return plain(traced(item)) if is_number(item) else values[item] if item in values else _stand_in(program, item)

    def finish(value: Value, tensor: torch.Tensor | None) -> Value | None:
        return None if tensor is None else value.to(tensor.dtype).fit(shape_of(tensor))

    translation = translation_of(node.target)
    assert translation
    first, result = tensors_of(node)[0], traced(node)
    arguments: Any = map_aggregate(node.args, argument)
    keywords: Any = map_aggregate(node.kwargs, argument)
    scalars = tuple(map(_is_host_scalar, node.args))
    op = Op(
        program, result, shape_of(first), first.dtype, first.device.type == "cuda", scalars, in_place, is_large(node)
    )
    is_complex = any(tensor.is_complex() for item in (node, *node.all_input_nodes) for tensor in tensors_of(item))
    made = (complexes.function_for(node.target) if is_complex else translation.function)(op, *arguments, **keywords)
    return list(map(finish, made, result)) if isinstance(result, list | tuple) else finish(made, result)


def operands_read(node: Node, hints: Hints) -> list[Node]:
    """Tries the node's translation, to learn whose elements it needs. Raises `Unsupported` if there is none."""
    operands = [item for item in node.all_input_nodes if not is_number(item)]
    translation = translation_of(node.target)
    if is_library_matmul(node):
        raise Unsupported("a library call")
    if not (translation or node.target is UPDATE) or not tensors_of(node) or not all(map(tensors_of, operands)):
        raise Unsupported("a library call" if _LIBRARY.search(str(node.target)) else "Weft has no such op")
    for tensor in (tensor for item in (node, *operands) for tensor in tensors_of(item)):
        if reason := obstacle(tensor, allow_complex=True):
            raise Unsupported(reason)
    if not (translation and translation.view) and any(map(may_overlap, tensors_of(node))):
        raise Unsupported("a result whose elements overlap")
    if not (translation and translation.view) and any(tensor.is_conj() for tensor in tensors_of(node)):
        raise Unsupported("a result that is a lazy conjugate")
    if not translation:
        if operand(node).op != "placeholder" and operand(node).target is not UPDATE:
            raise Unsupported("a write to something other than an input")
        if traced(node).is_complex() != traced(operand(node, 1)).is_complex():
            raise Unsupported("a cast between complex and real numbers")
        return [operand(node, 1)]
    if is_refused(node.target, map_arg(node.args, traced), map_arg(node.kwargs, traced)):
        raise Unsupported("arguments that eager refuses")
    try:
        translation.signature.bind(None, *node.args, **node.kwargs)
    except TypeError:
        raise Unsupported("an overload that Weft lacks") from None
    program = Program(hints)
    values = {item: _stand_in(program, item) for item in operands}
    result = _translate(program, node, values, False)
    if translation.view:
        return [operand(node)]
    read = program.mentioned.union(*map(_parts, result if isinstance(result, list) else [result]))
    return [item for item, value in values.items() if isinstance(value, list) or not read.isdisjoint(_parts(value))]


def _parts(value: Any) -> list[Value]:
    return [value.real, value.imag] if isinstance(value, Complex) else [value]


def _stored(value: Value | Complex) -> Value:
    return value.pairs() if isinstance(value, Complex) else value


def translate(region: Region, hints: Hints, in_place: Container[Node]) -> Program:
    program = Program(hints)
    values: dict[Node, Any] = {}
    for node in region.inputs:
        tensor = traced(node)
        host = _is_host_scalar(node) and node not in region.updates and not tensor.is_complex()
        values[node] = program.input(node, *stored_layout(tensor), host)
        if tensor.is_complex():
            number = Complex.of(values[node])
            values[node] = Complex(number.real, -number.imag) if tensor.is_conj() else number
    for node in region.nodes:
        if node.target is not UPDATE:
            values[node] = _translate(program, node, values, node in in_place)
    for node in region.outputs:
        program.output(_stored(values[node]), stored_layout(traced(node))[2])
    for node, source in region.updates.items():
        tensor = traced(node)
        program.update(program.inputs[node], _stored(values[source].to(tensor.dtype).fit(shape_of(tensor))))
    return program
