"""Splits a training graph into its forward and its backward pass."""

import dataclasses
import operator
from typing import Any
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch._functorch.compile_utils import get_aten_target, rand_ops
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from weft._torch.causal import mark_causal_attention
from weft._torch.contractions import MATMULS
from weft._torch.editing import insert
from weft._torch.nodes import has_effect, operand, storage_of, tensors_of, traced, written_by
from weft._torch.ops.table import translation_of
from weft._torch.options import Options
from weft._torch.rewrites import Rewriter
from weft._torch.translate import UPDATE

aten = torch.ops.aten


def partition(
    joint: GraphModule, inputs: Any, *, options: Options, num_fwd_outputs: int, **keywords: Any
) -> tuple[GraphModule, GraphModule]:
    """PyTorch's min-cut partitioner, told which further ops fuse and which are worth recomputing."""
    mark_causal_attention(joint.graph)
    Rewriter(joint.graph, options).run(training=True)
    # PyTorch's cache pickles the backward graph under fake mode, which fails if that holds a GPU's constant.
    for copy in joint.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        copy.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    nodes = (node for node in joint.graph.nodes if node.target not in MATMULS)
    ours = {get_aten_target(node): found for node in nodes if (found := translation_of(node.target))}
    stock = partitioners.get_default_op_list()
    ours = {op: found for op, found in ours.items() if op not in stock.compute_intensive_ops}
    views = [op for op, found in ours.items() if found.view and op is not operator.getitem]
    cheap = [op for op, found in ours.items() if found.cheap] + [aten._softmax, aten._safe_softmax]
    op_types = dataclasses.replace(
        stock,
        fusible_ops=stock.fusible_ops.union(ours),
        view_ops=stock.view_ops.union(views),
        recomputable_ops=stock.recomputable_ops.union(cheap),
    )
    # Equal nodes on either side of a call with side effects must stay apart, and so must equal draws.
    merges = config.cse and not any(has_effect(node) or _is_unlisted_draw(node) for node in joint.graph.nodes)
    with mock.patch.object(partitioners, "get_default_op_list", lambda: op_types), config.patch(cse=merges):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **keywords
        )
    _save_old_contents(forward.graph, backward.graph, num_fwd_outputs, _mutated_storages(joint.graph, forward.graph))
    return forward, backward


def _is_unlisted_draw(node: Node) -> bool:
    """Whether the node draws random numbers, and PyTorch would still merge it with an equal one."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and get_aten_target(node) not in rand_ops and "attention" not in str(node.target)


def _mutated_storages(joint: Graph, forward: Graph) -> set[int | None]:
    """Of the inputs that the forward pass writes, and those that PyTorch writes for it afterwards."""
    later = [getattr(result, "mutated_input", None) for result in joint.output_node().meta.get("desc", ())]
    nodes = [node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc", node) in later]
    nodes += [target for node in forward.nodes for target in written_by(node)]
    return {storage_of(tensor) for node in nodes for tensor in tensors_of(node)} - {None}


def _save_old_contents(forward: Graph, backward: Graph, results: int, mutated: set[int | None]) -> None:
    """The partitioner may recompute from an input that the forward pass overwrites, so that must be saved as a copy."""
    values: Any = forward.output_node().args[0]
    values = list(values)
    writes = {operand(write).name: write for write in backward.find_nodes(op="call_function", target=UPDATE)}
    for position in reversed(range(results, len(values))):
        saved = values[position]
        tensor = traced(saved)
        if isinstance(tensor, torch.Tensor) and storage_of(tensor) in mutated and not any(written_by(saved)):
            values[position] = insert(saved, aten.clone.default, saved)
            place = saved.next
            while place.op == "placeholder":
                place = place.next
            place.prepend(values[position])
            if write := writes.get(saved.name):  # The backward pass writes the input too, so it gets that as well.
                values.insert(position + 1, saved)
                with backward.inserting_after(operand(write)):
                    write.update_arg(0, backward.node_copy(operand(write)))
                operand(write).target = operand(write).name
    forward.output_node().args = (tuple(values),)
