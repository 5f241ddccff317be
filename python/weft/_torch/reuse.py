"""Lowers a plan's peak memory by writing results over tensors that die in the same region."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

import torch
from torch.fx import Node

from weft._torch.nodes import bytes_of, is_item, operand, storage_of, tensors_of, traced
from weft._torch.regions import Plan
from weft._torch.sizes import dense_order, product, shape_of, strides_of
from weft._torch.translate import Region

_SMALLEST = 2**20  # bytes that are worth a trial
_MOST_TRIALS = 8


def reuse_memory(plan: Plan, donated: Collection[Node], count_kernels: Callable[[Region], int]) -> None:
    """Works on the step with the most memory in use for as long as that helps, and never adds a kernel.

    `donated` are the graph's inputs that nobody else will read again.
    """
    end = len(plan.steps)
    born: dict[int | None, int] = {}
    dies: dict[int | None, int] = {}
    sizes: dict[int | None, int] = {}

    def note(nodes: Collection[Node], time: int, *, ours: bool = True) -> None:
        for node in map(plan.root, nodes):
            for storage in map(storage_of, tensors_of(node)):
                born.setdefault(storage, time)
                dies[storage] = max(dies.get(storage, 0), time if ours else end)
                if isinstance(traced(node), torch.Tensor):
                    sizes.setdefault(storage, bytes_of(node, plan.hints))

    note(donated, 0)
    note([n for n in plan.graph.nodes if n.op in ("placeholder", "get_attr") and n not in donated], 0, ours=False)
    for time, step in enumerate(plan.steps):
        if isinstance(step, Region):
            note([*step.inputs, *step.outputs], time)
            note(step.renamed, time, ours=False)
        else:
            note(step.all_input_nodes, time, ours=_is_aten(step))
            note([step], time, ours=_is_aten(step))
    note(plan.graph.output_node().all_input_nodes, end)
    changes = [0] * (end + 2)
    for storage, size in sizes.items():
        changes[born[storage]] += size
        changes[dies[storage] + 1] -= size
    in_use = list(itertools.accumulate(changes))[:end]

    def options(region: Region, time: int) -> Iterator[tuple[Node, Node]]:
        storages = [storage_of(traced(node)) for node in region.inputs]
        for old, storage in zip(region.inputs, storages):
            free = dies[storage] == time and storages.count(storage) == 1 and old not in region.updates
            if free and sizes[storage] == bytes_of(old, plan.hints) >= _SMALLEST:
                yield from ((old, new) for new in region.outputs if _fits(traced(old), traced(new)))

    refused: set[tuple[Node, Node]] = set()
    for _ in range(_MOST_TRIALS if end else 0):
        time = in_use.index(max(in_use))
        region = plan.steps[time]
        if not isinstance(region, Region) or not (pairs := [p for p in options(region, time) if p not in refused]):
            return
        old, new = max(pairs, key=lambda pair: bytes_of(pair[0], plan.hints))
        trial = dataclasses.replace(
            region,
            outputs=[node for node in region.outputs if node is not new],
            updates=region.updates | {old: new},
            renamed=region.renamed | {new: old},
        )
        if count_kernels(trial) > count_kernels(region):
            refused.add((old, new))
        else:
            plan.steps[time] = trial
            in_use[time] -= bytes_of(old, plan.hints)


def _is_aten(call: Node) -> bool:
    """Other ops, such as collectives, may hold on to their tensors."""
    return _is_aten(operand(call)) if is_item(call) else getattr(call.target, "namespace", None) == "aten"


def _fits(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether the elements of both lie at the same addresses, in row-major order of their indices."""
    shapes = shape_of(old), shape_of(new)
    orders = [dense_order(shape, strides_of(tensor)) for shape, tensor in zip(shapes, (old, new))]
    if old.dtype != new.dtype or product(shapes[0]) != product(shapes[1]) or None in orders:
        return False
    return orders[0] == orders[1] if shapes[0] == shapes[1] else all(order == sorted(order or ()) for order in orders)
