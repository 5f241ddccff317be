"""Cuts a graph into Weft programs and the PyTorch calls between them.

PyTorch's calls keep their order. Every other node waits until one of them, or the end of the graph, needs it. It then
goes into a region with whatever else is best done while the same tensors are being read. No node
crosses a call that has side effects, and none moves ahead of an assertion.

A large matmul that Weft takes keeps its place among the calls: its operands are stored before that place, and it joins
the next region. So a region, whose tensors all stay allocated until it ends, never spans a chain of them.

A tensor that is stored has the strides it was traced with, so that any traced view of it is a change of metadata.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from weft._torch.contractions import is_large
from weft._torch.nodes import (
    SIZE_QUERIES,
    bytes_of,
    has_effect,
    hints_of,
    is_check,
    is_item,
    is_number,
    operand,
    runs_on,
    storage_of,
    tensors_of,
    traced,
    written_by,
)
from weft._torch.ops.table import Unsupported, translation_of
from weft._torch.sizes import SYMBOLIC, dense_order, plain, product, shape_of, strides_of
from weft._torch.translate import UPDATE, Region, operands_read

aten = torch.ops.aten

_VIEW_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default)
# These copy the whole storage of their first operand, where Weft makes only the result's elements.
_STORAGE_COPIES = (*_VIEW_SCATTERS, aten.diagonal_scatter.default, aten.as_strided_scatter.default, aten.copy.default)
_STORAGE_READERS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
_LOOKAHEAD = 8  # PyTorch calls whose operands one region may prepare
_LONGEST_REDO = 24  # nodes
# A store and a load move each byte twice. A reload moves it once, and keeps it allocated for longer.
_STORE_COST, _RELOAD_COST = 2, 1.25


def _aliases_operand(node: Node) -> bool:
    return is_item(node) or getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _fills_storage(tensor: torch.Tensor) -> bool:
    shape = shape_of(tensor)
    is_dense = dense_order(shape, strides_of(tensor)) is not None and plain(tensor.storage_offset()) == 0
    return is_dense and plain(product(shape) * tensor.element_size()) == plain(tensor.untyped_storage().nbytes())


def _values_read(node: Node) -> list[Any]:
    return [
        value for item in node.all_input_nodes for value in ([traced(item)] if is_number(item) else tensors_of(item))
    ]


class Plan:
    def __init__(self, graph: Graph, *, inference: bool) -> None:
        self.graph = graph
        self.hints = hints_of(graph)
        self.steps: list[Region | Node] = []
        self.reasons: dict[Node, str] = {}  # why each of PyTorch's calls is one
        self.known: set[Node] = set()  # numbers that follow from the inputs' sizes
        self.reads: dict[Node, list[Node]] = {}  # for each node that Weft computes, the operands that it needs
        self.in_place: set[Node] = set()

        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._bytes = functools.cache(functools.partial(bytes_of, hints=self.hints))
        self._update_before_effects()
        self._classify()
        self.large_matmuls = list(filter(is_large, self.reads))
        self._calls = sorted([*self.reasons, *self.large_matmuls], key=self._order.__getitem__)
        self._results = {self.root(node) for node in graph.output_node().all_input_nodes}
        self._operands = {self.root(node) for call in self._calls for node in call.all_input_nodes}
        self._drop_dead_nodes()
        # Autograd may keep a result for later, so only in inference can it share an input's memory.
        self._unshared = set() if inference else self._results
        self._order_writes()
        self._due = self._due_before_effects()
        self._operands.update(*self._due.values())
        self._stored: set[Node] = set()
        self._computed: set[Node] = set()
        self._schedule()

    def is_view(self, node: Node) -> bool:
        if node not in self.reads:
            return False
        translation = translation_of(node.target)
        return self.is_view(operand(node)) if is_item(node) else bool(translation and translation.view)

    def root(self, node: Node) -> Node:
        while self.is_view(node):
            node = operand(node)
        return node

    # Who computes what

    def _classify(self) -> None:
        floating = set()  # arithmetic on host scalars, which each kernel that needs it can do
        partial = self._partial_storages()
        for node in self.graph.nodes:
            if is_number(node) and self._is_known(node):
                self.known.add(node)
            elif node.op == "call_function":
                try:
                    if node in partial:
                        raise Unsupported("as_strided sees the storage around it")
                    self.reads[node] = self._try(node)
                    if not runs_on(self._device(node)):
                        floating.add(node)
                except Unsupported as reason:
                    self.reasons[node] = str(reason)
        written = {
            storage_of(tensor) for node in self.graph.nodes for item in written_by(node) for tensor in tensors_of(item)
        }
        for node in sorted(floating, key=self._order.__getitem__, reverse=True):
            stale = any(storage_of(traced(item)) in written for item in self.reads[node] if not is_item(node))
            if stale or node.target is UPDATE or any(user not in self.reads or is_item(user) for user in node.users):
                self.reasons[node] = "a tensor on the host"
                del self.reads[node]
        self._floating = floating & self.reads.keys()

    def _partial_storages(self) -> set[Node]:
        """The copies of a storage that `as_strided` looks into, if that may hold more than the copied tensor."""
        written = {operand(node) for node in self.graph.find_nodes(op="call_function", target=UPDATE)}
        partial: set[Node] = set()
        for node in (node for node in self.graph.nodes if node.target in _STORAGE_READERS):
            copies = []
            while node.target in _STORAGE_COPIES or node.target in _STORAGE_READERS or _aliases_operand(node):
                copies += [node] if node.target in _STORAGE_COPIES else []
                node = operand(node)
            # `guards` sees to it that an input which is written fills its storage.
            is_foreign = node.op != "call_function" and node not in written
            if is_foreign or not all(_fills_storage(traced(operand(copy))) for copy in copies):
                partial.update(copies)
        return partial

    def _is_known(self, node: Node) -> bool:
        number = traced(node)
        if node.op == "placeholder":
            return True
        if isinstance(number, SYMBOLIC) and free_unbacked_symbols(number.node._expr):
            return False
        return node.target in SIZE_QUERIES or all(item in self.known for item in node.all_input_nodes)

    def _try(self, node: Node) -> list[Node]:
        if is_item(node) and (operand(node) not in self.reads or not tensors_of(node)):
            raise Unsupported("part of a result")
        if free_unbacked_symbols(tensors_of(node)) - free_unbacked_symbols(_values_read(node)):
            raise Unsupported("a size that depends on data")
        reads, device = operands_read(node, self.hints), self._device(node)
        for tensor in tensors_of(node) + [tensor for item in reads for tensor in tensors_of(item)]:
            host_scalar = tensor.device.type == "cpu" and tensor.dim() == 0 and not tensor.is_complex()
            if not host_scalar and not (tensor.device == device and runs_on(device)):
                raise Unsupported(f"a tensor on {tensor.device}")
        if not runs_on(device) and (isinstance(traced(node), list | tuple) or is_item(node)):
            raise Unsupported("a tensor on the host")
        if node.kwargs.get("pin_memory"):
            raise Unsupported("pinned memory")
        return reads

    @staticmethod
    def _device(node: Node) -> torch.device:
        return tensors_of(node)[0].device

    def _drop_dead_nodes(self) -> None:
        self._users: dict[Node, list[Node]] = defaultdict(list)
        wanted = {item for node in (*self._calls, self.graph.output_node()) for item in node.all_input_nodes}
        for node in reversed(list(self.reads)):
            if node in wanted or node in self._users or node.target is UPDATE:
                for item in self.reads[node]:
                    self._users[item].append(node)
            else:
                del self.reads[node]

    # Side effects

    def _update_before_effects(self) -> None:
        """Tracing puts each write to an input at the end. This moves it back before the effects that followed it."""
        effects = list(filter(has_effect, self.graph.nodes))
        for update in self.graph.find_nodes(op="call_function", target=UPDATE) if effects else ():
            target = set(map(storage_of, tensors_of(operand(update))))
            last = max(
                self._order[node]
                for node in self.graph.nodes
                if node is operand(update, 1)
                or (
                    self._order[node] < self._order[update]
                    and target & {storage_of(tensor) for item in node.all_input_nodes for tensor in tensors_of(item)}
                )
            )
            if effect := next((node for node in effects if last < self._order[node] < self._order[update]), None):
                effect.prepend(update)
                self._order.update((node, position) for position, node in enumerate(self.graph.nodes))

    def _due_before_effects(self) -> dict[Node, list[Node]]:
        """For each call with side effects, the earlier values that something after it needs."""
        due: dict[Node, list[Node]] = {}
        start = -1
        for effect in filter(has_effect, self._calls):
            end = self._order[effect]
            nodes = [node for node in self.reads if start < self._order[node] < end and node not in self._floating]
            needed = [node for node in nodes if self._is_required(node)]
            for node in nodes:
                if any(self._order[user] > end for user in self._users.get(node, ())):
                    needed += self._users[node] if self._is_tuple(node) else [self.root(node)]
            due[effect], start = needed, end
        return due

    def _is_tuple(self, node: Node) -> bool:
        return isinstance(traced(node), list | tuple) and not self.is_view(node)

    # Writes to inputs

    def _owner(self, node: Node) -> Node:
        """Like `root`, but also through the views that PyTorch makes."""
        node = self.root(node)
        storages = set(map(storage_of, tensors_of(node))) if node in self.reasons else set()
        for item in node.all_input_nodes:
            if storages and storages.intersection(map(storage_of, tensors_of(item))):
                return self._owner(item)
        return node

    def _order_writes(self) -> None:
        """Finds what has to come before each write, and the last PyTorch call that each node waits for."""
        writes = {node: [self._owner(item) for item in written_by(node)] for node in (*self.reads, *self._calls)}
        writes = {node: targets for node, targets in writes.items() if targets}
        for call in writes.keys() & self.reasons.keys():
            # A value that has been written to an input may live on in that input's memory.
            writes[call] += [self._owner(operand(target, 1)) for target in writes[call] if target.target is UPDATE]
        readers: dict[Node, list[Node]] = {target: [] for targets in writes.values() for target in targets}
        aliased = set()
        for node in (*self.reads, *self._calls) if readers else ():
            for item in () if self.is_view(node) else self.reads.get(node, node.all_input_nodes):
                if (owner := self._owner(item)) in readers:
                    readers[owner].append(node)
                    if owner is not self.root(item) and node in self.reads:
                        aliased.add(owner)
        self._once = {node for nodes in readers.values() for node in nodes}  # what they read will be gone
        self._before: dict[Node, list[Node]] = defaultdict(list)
        after: dict[Node, list[Node]] = defaultdict(list)
        for write, targets in writes.items():
            for reader in (reader for target in targets for reader in readers[target] if reader is not write):
                if write in self.reads or self._order[reader] < self._order[write]:
                    self._before[write].append(reader)
                else:
                    after[reader].append(write)

        end, effects = len(self._calls), list(filter(has_effect, self._calls))
        self._waits = {call: position for position, call in enumerate(self._calls)}
        barrier: list[Node] = []
        for node in self.graph.nodes:
            if node in self.reasons and (has_effect(node) or is_check(node)):
                barrier = [node]
            elif node not in self.reasons and node not in self.known:
                earlier = (*node.all_input_nodes, *after.get(node, ()), *(barrier if node in self.reads else ()))
                self._waits[node] = max(self._waits.get(item, -1) for item in (node, *earlier))
        for write in (write for write in writes if write in self.reads):
            last = next((self._waits[call] for call in effects if self._order[call] > self._order[write]), end) - 1
            waits = [last if other.target is UPDATE else self._waits[other] for other in self._before[write]]
            # One program cannot take a tensor that it writes and a second tensor in the same memory.
            self._waits[write] = max([self._waits[write], *waits, end if operand(write) in aliased else -1])
            chain = [operand(write, 1)]
            for node in chain:
                if node.target in _VIEW_SCATTERS:
                    if not self._rewrites_most(node, operand(write)):
                        self.in_place.add(node)
                    chain += [operand(node), operand(node, 1)]
                elif (
                    node in self.reads
                    and self.reads[node]
                    and node.target is not UPDATE
                    and self._bytes(node) == self._bytes(self.reads[node][0])
                ):
                    chain.append(self.reads[node][0])

    def _rewrites_most(self, node: Node, target: Node) -> bool:
        """Whether a write to a view computes half of `target` or more from `target` itself.

        To write only that part, its new content would first have to be stored elsewhere.
        """
        while node.target in _VIEW_SCATTERS:
            node = operand(node, 1)
        stack, seen = [node] if 2 * self._bytes(node) >= self._bytes(target) else [], set()
        while stack and target not in seen:
            if (item := stack.pop()) not in seen:
                seen.add(item)
                stack += self.reads.get(item, ())
        return target in seen

    # Regions

    def _pending(self, node: Node) -> bool:
        return node in self.reads and node not in self._stored

    def _needs(self, call: Node) -> list[Node]:
        earlier = [node for node in self._before.get(call, ()) if node not in self._computed]
        operands = map(self.root, call.all_input_nodes)
        return [node for node in (*operands, *earlier, *self._due.get(call, ())) if self._pending(node)]

    def _schedule(self) -> None:
        updates = [node for node in self.reads if node.target is UPDATE]
        # Results that follow from PyTorch's calls are best finished early, which frees what those calls returned.
        self._sinks = [node for node in self.reads if node in self._results - self._operands or node.target is UPDATE]
        self._sinks += filter(self._pending, self.large_matmuls)  # which frees their operands
        self._sinks = sorted(
            (node for node in self._sinks if self._waits[node] >= 0), key=self._waits.__getitem__, reverse=True
        )
        for now, call in enumerate(self._calls):
            if targets := self._needs(call):
                for later in [node for node in self._calls[now + 1 : now + 8 * _LOOKAHEAD] if not is_item(node)][
                    :_LOOKAHEAD
                ]:
                    if any(self._waits[node] >= now for node in self._needs(later)):
                        break
                    targets += self._needs(later)
                self._flush(targets, now)
            if call in self.reasons:
                self.steps.append(call)
        end = len(self._calls)
        late = [node for node in updates if self._waits[node] == end]
        first = [item for node in late for item in (self.root(operand(node, 1)), *self._before[node])]
        self._operands |= {self.root(operand(node, 1)) for node in late}
        first = [
            node
            for node in first
            if node.target is not UPDATE and (node in self._operands or node not in self._computed)
        ]
        self._flush([*self._needs(self.graph.output_node()), *updates, *first], end)
        self._flush([*late, *self._needs(self.graph.output_node())], end + 1)

    def _flush(self, targets: list[Node], now: int) -> None:
        """Adds regions for those of `targets` that are ready once `now` of PyTorch's calls have been made."""
        targets = [node for node in targets if self._pending(node) and self._waits[node] < now]
        while targets and self._sinks and self._waits[self._sinks[-1]] < now:
            targets.append(self._sinks.pop())
        for device in dict.fromkeys(map(self._device, targets)):
            members = self._closure([node for node in targets if self._device(node) == device], set())
            if members:
                self._closure(
                    [node for node in self._neighbours(members, now) if self._device(node) == device], members
                )
                self._add_region(device, members)

    def _closure(self, targets: Iterable[Node], members: set[Node]) -> set[Node]:
        stack = list(targets)
        while stack:
            node = stack.pop()
            if self._pending(node) and node not in members:
                members.add(node)
                stack += self.reads[node]
                stack += (reader for reader in self._before.get(node, ()) if reader not in self._computed)
                if self._is_tuple(node):
                    stack += self._users[node]
        return members

    def _neighbours(self, members: set[Node], now: int) -> list[Node]:
        """What must be stored at some time, or is small, and follows from a large tensor that `members` touch."""
        touched = members | {item for node in members for item in self.reads[node]}
        large = max(map(self._bytes, touched)) // 8
        stack, seen, found = [node for node in touched if self._bytes(node) >= large], set(members), []
        while stack:
            for user in self._users.get(stack.pop(), ()):
                if user not in seen and self._pending(user) and self._waits[user] < now and user not in self._floating:
                    seen.add(user)
                    stack.append(user)
                    shrinks = 8 * self._bytes(user) < max(map(self._bytes, self.reads[user]))
                    if self._is_required(user) or (shrinks and not self.is_view(user) and user not in self._computed):
                        found.append(user)
        return found

    def _is_required(self, node: Node) -> bool:
        return node in self._results or node in self._operands or node.target is UPDATE

    def _add_region(self, device: torch.device, members: set[Node]) -> None:
        nodes = sorted(members, key=self._order.__getitem__)
        stores = {node for node in nodes if self._is_required(node)}
        self._store_for_later(nodes, members, stores)
        region = Region(device, nodes, [], [])
        for write in (node for node in nodes if node.target is UPDATE):
            target, source = operand(write), operand(write, 1)
            region.updates[target], region.renamed[write] = source, target
            a, b = traced(target), traced(source)
            alike = a.dtype == b.dtype and shape_of(a) == shape_of(b) and strides_of(a) == strides_of(b)
            if alike and source in stores and source not in self._unshared:
                region.renamed.setdefault(source, target)
        region.outputs = [node for node in nodes if node in stores and node not in region.renamed]
        read = [item for node in nodes for item in self.reads[node] if item not in members]
        region.inputs = list(dict.fromkeys([*read, *region.updates]))
        self._stored |= stores
        self._computed |= members
        if stores:
            self.steps.append(region)

    def _store_for_later(self, nodes: list[Node], members: set[Node], stores: set[Node]) -> None:
        """Adds to `stores` the cheapest values from which later regions can carry on."""

        @functools.cache
        def is_awaited(node: Node) -> bool:
            if node in members or node in self._stored:
                return False
            return node not in self._computed or any(map(is_awaited, self._users.get(node, ())))

        def cost(sources: frozenset[Node]) -> float:
            return sum(
                self._bytes(n) * (_STORE_COST if n in members and n not in stores else _RELOAD_COST) for n in sources
            )

        sources: dict[Node, frozenset[Node]] = {}  # what a later region would load to get each node
        length: dict[Node, int] = {}
        for node in nodes:
            translation, reads = translation_of(node.target), self.reads[node]
            itself = frozenset([node])
            redone = frozenset().union(*(sources.get(item, frozenset([item])) for item in reads))
            steps = 1 + sum(length.get(item, 0) for item in reads)
            cheap = translation and translation.cheap and not is_item(node) and node not in self._once
            if self.is_view(node) or node in self._floating:
                sources[node], length[node] = redone, steps - 1
            elif cheap and node not in stores and steps <= _LONGEST_REDO and cost(redone) <= cost(itself):
                sources[node], length[node] = redone, steps
            else:
                sources[node] = itself
            if any(map(is_awaited, self._users.get(node, ()))):
                stores |= sources[node] & members
