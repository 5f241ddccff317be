"""Lowers a plan's peak memory by writing results over tensors that die in the same region."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from weft._torch.nodes import bytes_of, is_item, operand, storage_of, tensors_of, traced
from weft._torch.regions import Plan
from weft._torch.runtime import Specialization
from weft._torch.sizes import dense_order, product, shape_of, strides_of
from weft._torch.translate import UPDATE, Region

_SMALLEST = 2**20  # bytes that are worth a trial
_MOST_TRIALS = 8
_WORTH_A_KERNEL = 0.05  # the share of the peak that a region must save by being cut in two


class Peak(NamedTuple):
    size: int
    large_matmuls: list[Node]  # of the step at which it is reached


def reuse_memory(plan: Plan, donated: Collection[Node], specialize: Callable[[Region], Specialization]) -> Peak:
    """Works on the step with the most memory in use, its workspace included, for as long as that helps.

    `donated` are the graph's inputs that nobody else will read again. The peak leaves workspaces out if there
    is nothing to decide.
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
    # The regions into which each step has been cut. Only the first overwrites.
    pieces = {time: [step] for time, step in enumerate(plan.steps) if isinstance(step, Region)}
    refused: set[tuple[Node, Node]] = set()
    report = functools.cache(Specialization.report)

    def options(time: int) -> Iterator[tuple[Node, Node]]:
        region = pieces[time][0]
        storages = [storage_of(traced(node)) for piece in pieces[time] for node in piece.inputs]
        for old, storage in zip(region.inputs, storages):
            free = dies[storage] == time and storages.count(storage) == 1 and old not in region.updates
            if free and sizes[storage] == bytes_of(old, plan.hints) >= _SMALLEST:
                fitting = (new for new in region.outputs if _fits(traced(old), traced(new)))
                yield from ((old, new) for new in fitting if (old, new) not in refused)

    def measure(regions: Iterable[Region]) -> tuple[int, int]:
        """Their kernels, and their largest workspace."""
        reports = [report(specialize(region)) for region in regions]
        return sum(len(r["kernels"]) for r in reports), max(r["workspace_bytes"] for r in reports)

    if not plan.large_matmuls and not any(any(options(time)) for time in pieces):
        return Peak(max(in_use, default=0), [])
    # Scheduling a region takes time, so a bound stands for its workspace until that bound would make the peak.
    workspace = {time: _largest_workspace(plan, regions[0]) for time, regions in pieces.items()}
    unmeasured = set(pieces)

    def peak() -> int:
        while (time := max(range(end), key=lambda t: in_use[t] + workspace.get(t, 0))) in unmeasured:
            unmeasured.remove(time)
            workspace[time] = measure(pieces[time])[1]
        return time

    for _ in range(_MOST_TRIALS):
        if (time := peak()) not in pieces or not (pairs := list(options(time))):
            break
        old, new = max(pairs, key=lambda pair: bytes_of(pair[0], plan.hints))
        refused.add((old, new))
        size, (region, *rest) = bytes_of(old, plan.hints), pieces[time]
        kernels = measure(pieces[time])[0]
        trial = [_overwriting(region, old, new), *rest]
        count, needed = measure(trial)
        # The compiler keeps an update in its workspace while other kernels need the value. A later program need not.
        if needed >= size and (halves := _cut_after(plan, region, new)) and old not in halves[1].inputs:
            cut = [_overwriting(halves[0], old, new), halves[1], *rest]
            if min(needed, workspace[time] + size) - measure(cut)[1] > _WORTH_A_KERNEL * in_use[time]:
                trial, (kernels, needed), count = cut, measure(cut), 0
        if count <= kernels and needed < workspace[time] + size:
            pieces[time], workspace[time] = trial, needed
            in_use[time] -= size
    plan.steps = [piece for time, step in enumerate(plan.steps) for piece in pieces.get(time, [step])]
    time = peak()
    matmuls = [node for region in pieces.get(time, ()) for node in region.nodes if node in plan.large_matmuls]
    return Peak(in_use[time] + workspace.get(time, 0), matmuls)


def _largest_workspace(plan: Plan, region: Region) -> int:
    return sum(bytes_of(node, plan.hints) for node in region.nodes if not plan.is_view(node))


def _overwriting(region: Region, old: Node, new: Node) -> Region:
    outputs = [node for node in region.outputs if node is not new]
    return dataclasses.replace(
        region, outputs=outputs, updates=region.updates | {old: new}, renamed=region.renamed | {new: old}
    )


def _cut_after(plan: Plan, region: Region, value: Node) -> tuple[Region, Region] | None:
    """A region that stores `value`, and one for the outputs that follow from that."""
    following = {value}
    for node in region.nodes:
        if not following.isdisjoint(plan.reads[node]):
            following.add(node)
    late = [node for node in region.outputs if node in following and node is not value]
    early = [node for node in region.outputs if node not in late]
    if not late or region.updates or any(node.target is UPDATE for node in region.nodes):
        return None

    def part(outputs: list[Node], stored: list[Node]) -> Region:
        needed = set(outputs)
        for node in reversed(region.nodes):
            if node in needed and node not in stored:
                needed.update(plan.reads[node])
        nodes = [node for node in region.nodes if node in needed and node not in stored]
        return Region(region.device, nodes, [node for node in (*region.inputs, *stored) if node in needed], outputs)

    return part(early, []), part(late, early)


def _is_aten(call: Node) -> bool:
    """Other ops, such as collectives, may hold on to their tensors."""
    return _is_aten(operand(call)) if is_item(call) else getattr(call.target, "namespace", None) == "aten"


def _fits(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether the elements of both lie at the same addresses, in row-major order of their indices."""
    shapes = shape_of(old), shape_of(new)
    orders = [dense_order(shape, strides_of(tensor)) for shape, tensor in zip(shapes, (old, new))]
    if old.dtype != new.dtype or old.is_conj() or product(shapes[0]) != product(shapes[1]) or None in orders:
        return False
    return orders[0] == orders[1] if shapes[0] == shapes[1] else all(order == sorted(order or ()) for order in orders)
