"""Compiles the bodies of nested regions, branches and loops, and replaces each such op by a function that runs them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node

from weft._torch.editing import faking, insert, redefine
from weft._torch.executable import Boxed, Executable
from weft._torch.nodes import operand, tensors_of, traced
from weft._torch.sizes import shape_of
from weft._torch.translate import UPDATE

Edit = Callable[[Graph], None]


def call(body: Boxed, *operands: Any) -> Any:
    return body(list(operands))


def _is_true(condition: Any) -> bool:
    return bool(condition.item() if isinstance(condition, Tensor) else condition)


def branch(condition: Any, then: Boxed, otherwise: Boxed, operands: Sequence[Any]) -> Any:
    return (then if _is_true(condition) else otherwise)(list(operands))


def repeat(test: Boxed, body: Boxed, copy: Boxed, start: Sequence[Any], fixed: Sequence[Any], keeps_all: bool) -> Any:
    """With `keeps_all`, it stacks the results of all iterations, which the backward pass needs."""
    carried, history = start, []
    while _is_true(test([*carried, *fixed])):
        carried = body([*carried, *fixed])
        history += [carried] if keeps_all else []
    if keeps_all:
        return [torch.stack(values) for values in zip(*history or [start])]
    return copy([*start, *fixed]) if carried is start else carried  # A result must not share an operand's memory.


def scan(body: Boxed, carried: Sequence[Any], rows: Sequence[Tensor], fixed: Sequence[Any], layouts: Any) -> Any:
    """The body takes a row of each stacked result after its own arguments, and writes to that."""
    results = [layout and torch.empty(layout[0], dtype=layout[1], device=layout[2]) for layout in layouts]
    stacked = [result for result in results if result is not None]
    for index in range(len(rows[0])):
        carried = body([*carried, *(x[index] for x in rows), *fixed, *(y[index] for y in stacked)])
    return [*carried, *results]


BRANCHING = branch, repeat
RUNNERS = call, scan, *BRANCHING


def compile_bodies(module: GraphModule, graph: Graph, lower: Callable[[GraphModule, Edit | None], Executable]) -> None:
    """`lower` compiles a body, after it has applied the edit to a copy of its graph."""
    compiled: dict[GraphModule, Executable] = {}

    def body_of(node: Node, position: int, edit: Edit | None = None) -> Executable:
        body = operator.attrgetter(str(operand(node, position).target))(module)
        if edit:
            return lower(body, edit)
        if body not in compiled:
            compiled[body] = lower(body, None)
        return compiled[body]

    for node in graph.nodes:
        name = node.target.name() if isinstance(node.target, HigherOrderOperator) else None
        arguments: Any = node.args
        if name == "invoke_subgraph":
            redefine(node, call, body_of(node, 0), *arguments[2:])
        elif name == "cond":
            redefine(node, branch, arguments[0], body_of(node, 1), body_of(node, 2), arguments[3])
        elif name in ("while_loop", "while_loop_stack_output"):
            copy = body_of(node, 1, functools.partial(_copy_inputs, count=len(arguments[2])))
            redefine(node, repeat, body_of(node, 0), body_of(node, 1), copy, *arguments[2:4], name != "while_loop")
        elif name in ("scan", "map_impl"):
            start, rows, fixed = arguments[1:4] if name == "scan" else ([], *arguments[1:3])
            if rows and shape_of(traced(rows[0]))[0] != 0:
                results = traced(node)[len(start) :]
                layouts = [(list(y.shape), y.dtype, y.device) if isinstance(y, Tensor) else None for y in results]
                body = body_of(node, 0, functools.partial(_store_rows, carried=len(start), layouts=layouts))
                redefine(node, scan, body, start, rows, fixed, layouts)


def _copy_inputs(graph: Graph, count: int) -> None:
    """Makes the graph return copies of its first inputs, and do nothing else."""
    output = graph.output_node()
    output.args = ((),)
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output"):
            graph.erase_node(node)
    inputs = graph.find_nodes(op="placeholder")[:count]
    output.args = ([_after(x, torch.ops.aten.clone.default, x) if tensors_of(x) else x for x in inputs],)


def _store_rows(graph: Graph, carried: int, layouts: Sequence[Any]) -> None:
    """Turns the results that follow the carried ones into writes to further inputs."""
    output = graph.output_node()
    results: Any = output.args[0]
    output.args = (results[:carried],)
    for result in (result for result, layout in zip(results[carried:], layouts) if layout):
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            row = graph.placeholder("row")
        with faking(result):
            row.meta["val"] = traced(result).new_empty(traced(result).shape)
        _after(result, UPDATE, row, result)


def _after(sample: Node, target: Any, *arguments: Any) -> Node:
    """Adds a node at the end of the graph of `sample`, which gives a tensor."""
    node = insert(sample, target, *arguments)
    sample.graph.output_node().prepend(node)
    return node
