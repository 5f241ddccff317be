"""Runs convolutions channels-last, the one layout of cuDNN's tensor-core kernels.

Otherwise cuDNN transposes every operand and result. Here each tensor that follows from a convolution gets a
channels-last twin, and the original becomes a copy of the twin. Views, results and PyTorch's other calls still see the
traced strides. Everything else reads the twin, so most of the copies are dead, and the others fuse.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from weft._torch.editing import ALIASES, faking, insert, redefine
from weft._torch.nodes import is_item, is_ours, operand, tensors_of, traced
from weft._torch.ops.table import translation_of
from weft._torch.sizes import dense_order, shape_of, strides_of

aten = torch.ops.aten

# How many of its first arguments are images or filters, and which argument counts the groups.
_CONVOLUTIONS: dict[Any, tuple[int, int]] = {
    aten.convolution.default: (2, 8),
    aten.convolution_backward.default: (3, 9),
}
_CHANNELS_LAST = (0, 2, 3, 1)


def prefer_channels_last(graph: Graph) -> None:
    twins: dict[Node, Node] = {}
    changed: set[Node] = set()  # nodes with several results

    def twin_of(node: Node, user: Node) -> Node:
        if node not in twins and not _is_channels_last(traced(node)):
            twins[node] = insert(user, aten.clone.default, node, like=_relaid(user, traced(node)))
        return twins.get(node, node)

    for node in list(graph.nodes):
        if node.target in _CONVOLUTIONS and _gains(node):
            count = _CONVOLUTIONS[node.target][0]
            node.args = (*(twin_of(operand(node, i), node) for i in range(count)), *node.args[count:])
        elif node.target in ALIASES and operand(node) in twins:
            twins[node] = twins[operand(node)]
            continue
        elif _takes_any_layout(node) and any(item in twins for item in node.all_input_nodes):
            node.args = map_arg(node.args, lambda item: twins.get(item, item))
        elif not (is_item(node) and operand(node) in changed):
            continue
        result = traced(node)
        if isinstance(result, list | tuple):
            node.meta["val"] = tuple(_relaid(node, item) if _is_other_image(item) else item for item in result)
            changed.add(node)
        elif _is_other_image(result):
            keywords: dict[str, Any] = node.kwargs
            like = None if node.target is operator.getitem else _relaid(node, result)
            twins[node] = insert(node, node.target, *node.args, like=like, **keywords)
            redefine(node, aten.clone.default, twins[node])


def _gains(convolution: Node) -> bool:
    count, groups = _CONVOLUTIONS[convolution.target]
    operands = [traced(operand(convolution, i)) for i in range(count)]
    weight = operands[-1]
    if not all(map(is_ours, operands)) or weight.dim() != 4 or weight.dtype not in (torch.float16, torch.bfloat16):
        return False
    outer, inner = shape_of(weight)[:2]
    aligned = outer % 8 == 0 and (inner % 8 == 0 if convolution.args[groups] == 1 else inner == 1)
    return bool(aligned) and any(map(_is_other_image, [*operands, *tensors_of(convolution)]))


def _takes_any_layout(node: Node) -> bool:
    translation = translation_of(node.target)
    return bool(translation and not translation.view and node.target is not aten.as_strided_scatter.default)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    shape, strides = ([sizes[axis] for axis in _CHANNELS_LAST] for sizes in (shape_of(tensor), strides_of(tensor)))
    return dense_order(tuple(shape), tuple(strides)) == [0, 1, 2, 3]


def _is_other_image(value: Any) -> bool:
    return is_ours(value) and value.dim() == 4 and not _is_channels_last(value)


def _relaid(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    with faking(node):
        return torch.empty_permuted(tensor.shape, _CHANNELS_LAST, dtype=tensor.dtype, device=tensor.device)
