"""What a program must know of its graph to report an index out of range."""

from pathlib import Path

import torch
from torch.fx import Graph, Node

from weft._torch.nodes import tensors_of


def traced_function() -> str:
    """The name and place of the Python function that is being compiled, or nothing outside `torch.compile`."""
    dynamo = Path(torch._dynamo.__file__).parent  # has the wrappers of functions that cannot be traced themselves
    for code in torch._guards.TracingContext.get_traced_code() or ():
        if not Path(code.co_filename).is_relative_to(dynamo):
            return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
    return ""


def losing_nan(graph: Graph) -> set[Node]:
    """The nodes whose NaN may not reach the results, because integers or bools are computed from them."""
    losing: set[Node] = set()
    for node in reversed(graph.nodes):
        # An op with several results is judged by those that are used, each of which is a node of its own.
        if tensors_of(node) and (node in losing or not _holds_floats(node)):
            losing.update(operand for operand in node.all_input_nodes if _holds_floats(operand))
    return losing


def _holds_floats(node: Node) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_of(node))
