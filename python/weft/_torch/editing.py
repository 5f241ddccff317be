"""Changes a traced graph without tracing it again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import map_arg

from weft._torch.nodes import tensors_of, traced
from weft._torch.sizes import shape_of

ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_CHECKPOINT_MARKS = ("recompute", "ac_graph_id", "partitioner_tag")


@contextlib.contextmanager
def faking(node: Node) -> Iterator[None]:
    """Lets ops run on the fake tensors of the node's graph."""
    tensor: Any = tensors_of(node)[0]
    with tensor.fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def insert(before: Node, target: Any, *arguments: Any, like: torch.Tensor | None = None, **keywords: Any) -> Node:
    """Adds a node, which is checkpointed if `before` is. Its result has the layout of `like`, if that is given."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target)
    redefine(node, target, *arguments, **keywords)  # which, unlike that call, takes a symbolic size as it is
    node.meta.update({key: before.meta[key] for key in _CHECKPOINT_MARKS if key in before.meta})
    # `before` itself may give no tensor.
    with faking(next(item for item in (before, *before.all_input_nodes) if tensors_of(item))):
        if like is None:
            node.meta["val"] = target(*map_arg(arguments, traced), **map_arg(keywords, traced))
        else:
            node.meta["val"] = like.new_empty_strided(like.shape, like.stride())
    return node


def sizes_of(source: Node, before: Node, start: int = 0) -> list[int | Node]:
    """The extents from axis `start` on, as arguments. Only a node carries a symbolic one into compiled autograd."""

    def query(axis: int) -> Node:
        node = insert(before, torch.ops.aten.sym_size.int, source, axis)
        node.meta.pop("recompute", None)  # To redo the query, the backward pass would need the tensor.
        return node

    extents = list(enumerate(shape_of(traced(source))))[start:]
    return [extent if isinstance(extent, int) else query(axis) for axis, extent in extents]


def redefine(node: Node, target: Any, *arguments: Any, **keywords: Any) -> None:
    """Turns `node` into another op that makes a new tensor. It keeps its traced value, which views refer to."""
    node.target, node.args, node.kwargs = target, arguments, keywords
