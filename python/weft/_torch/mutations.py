"""Gives an op that writes its arguments the tensors themselves.

Tracing wraps such an op so that it works on copies, and the graph copies those back to its inputs at the end. Here the
op is called directly. It gets a copy only if the old contents are still needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import auto_functionalize
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only, tree_unflatten

from weft._torch.editing import faking, insert, redefine
from weft._torch.nodes import SIZE_QUERIES, WRITTEN, hints_of, is_item, operand, storage_of, tensors_of, traced
from weft._torch.ops.table import Unsupported
from weft._torch.program import replaced
from weft._torch.sizes import plain, shape_of, strides_of
from weft._torch.translate import UPDATE, operands_read

aten = torch.ops.aten

_WRAPPER = torch.ops.higher_order.auto_functionalized_v2
_UNFILLED = aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, aten.empty_permuted.default


def window(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Unlike `as_strided`, this counts from the start of the tensor, whose place in its storage is not guarded."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def write_in_place(module: GraphModule, graph: Graph, *, shares_results: bool) -> None:
    """With `shares_results`, a result of the graph may lie in the memory of an input that it writes."""
    calls = graph.find_nodes(op="call_function", target=_WRAPPER)
    if calls := [call for call in calls if call.kwargs.get("_all_bases")]:
        unwrapper = _Unwrapper(graph, shares_results)
        for call in calls:
            unwrapper.unwrap(module, call)


def _layout(tensor: Tensor) -> Any:
    return tensor.dtype, tensor.device, shape_of(tensor), strides_of(tensor)


def _shares(node: Node, other: Node) -> bool:
    storages = set(map(storage_of, tensors_of(node))) - {None}
    return not storages.isdisjoint(map(storage_of, tensors_of(other)))


def _owner(node: Node) -> Node:
    """The node that is no view. A write to an input starts a new version of it, which is its own owner."""
    if node.target is not UPDATE and not (is_item(node) and _makes_tensors(operand(node))):
        for item in node.all_input_nodes:
            if _shares(node, item):
                return _owner(item)
    return node


def _makes_tensors(node: Node) -> bool:
    return not any(_shares(node, item) for item in node.all_input_nodes)


def _aliases(owner: Node) -> list[Node]:
    found = [owner]
    for node in found:
        found += (user for user in node.users if user.target is not UPDATE and _shares(user, node))
    return found


def _bases(call: Node) -> list[Node]:
    return call.kwargs["_all_bases"]  # type: ignore[return-value]


def _new_versions(call: Node, position: int) -> list[Node]:
    """The nodes that give what the call has made of one of its bases."""
    index = len(traced(call)) - len(_bases(call)) + position
    return [item for item in call.users if item.args[1] == index]


class _Unwrapper:
    def __init__(self, graph: Graph, shares_results: bool) -> None:
        self._graph, self._shares_results = graph, shares_results
        self._hints = hints_of(graph)
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        # For each input that is written, the final write; and for each base that leads to one, that write.
        self._final = {operand(write): write for write in graph.find_nodes(op="call_function", target=UPDATE)}
        self._leads_to: dict[tuple[Node, int], Node] = {}
        for write in self._final.values():
            node: Any = operand(write, 1)
            while node.op == "call_function" and node.args and isinstance(node.args[0], Node):
                if is_item(node) and (call := operand(node)).target is _WRAPPER:
                    position = node.args[1] - len(traced(call)) + len(_bases(call))
                    if position < 0:
                        break
                    self._leads_to[call, position] = write
                    node = _bases(call)[position]
                else:
                    node = operand(node)

    def unwrap(self, module: GraphModule, call: Node) -> None:
        op: Any = call.args[0]
        keywords: dict[str, Any] = {key: value for key, value in call.kwargs.items() if key != "_all_bases"}
        holder = keywords.pop("_op_schema", None)  # A higher-order op has a schema for each call.
        schema = tree_unflatten([], getattr(module, holder.target)).schema if holder else op._schema
        names, types = auto_functionalize.get_mutable_args_from_schema(schema)
        others: Any = dict(map_arg(keywords, traced))
        views = auto_functionalize.read_view_information_from_args(names, types, others, [])
        keywords = {key: keywords[key] for key in others}
        old = list(map(traced, _bases(call)))
        memory: list[Node] = []
        for position in range(len(old)):
            memory.append(self._memory_for(call, position, memory, keywords))

        def argument(view: Any) -> Node:
            index: int = view.base_index
            base, tensor = memory[index], old[index]
            with faking(base):
                part = view.regenerate_view(old)
                if isinstance(
                    view, auto_functionalize.SliceViewInfo
                ):  # Its bounds count from the start of the storage.
                    shape = replaced(tensor.shape, int(view.dim), view.end - view.start)
                    part = tensor.as_strided(shape, tensor.stride(), view.start * tensor.stride(view.dim))
            offset = part.storage_offset() - tensor.storage_offset()
            if _layout(part) == _layout(tensor) and plain(offset) == 0:
                return base
            return self._insert(call, window, base, list(part.shape), list(part.stride()), offset)

        keywords |= tree_map_only(auto_functionalize.ViewInfo, argument, views)
        for position, base in enumerate(memory):
            for item in _new_versions(call, position):
                self._replace(item, base)
        self._call_directly(call, op, schema, keywords, traced(call)[: -len(memory)])
        call.meta[WRITTEN] = memory
        for base in memory:
            self._drop_copy_back(_owner(base))

    def _insert(self, call: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
        node = insert(call, target, *arguments, **keywords)
        self._order[node] = self._order[call] - 1
        return node

    def _memory_for(self, call: Node, position: int, taken: list[Node], keywords: dict[str, Any]) -> Node:
        base = _bases(call)[position]
        owner, tensor = _owner(base), traced(base)
        read: list[Node] = []
        map_arg(keywords, read.append)
        may_be_input = self._shares_results or not any(map(_escapes, _new_versions(call, position)))
        if self._is_dead_after(owner, call) and owner not in map(_owner, taken):
            if owner in self._final and may_be_input:
                return base
            # PyTorch merges equal tensors, so these may have been two.
            if owner.op == "call_function" and owner.target is not UPDATE and owner not in map(_owner, read):
                write = self._leads_to.get((call, position))
                if write and may_be_input and self._can_store_early(write, base, call):
                    return self._store_early(write, base, call)
                if base.target in _UNFILLED and len(base.users) == 1:  # Weft would fill it with zeros.
                    place = {"dtype": tensor.dtype, "device": tensor.device}
                    redefine(base, torch.empty_strided, list(tensor.shape), list(tensor.stride()), **place)
                return base
        return self._insert(call, aten.clone.default, base, like=tensor)

    def _is_dead_after(self, owner: Node, call: Node) -> bool:
        aliases = _aliases(owner)
        for alias in aliases:
            for user in alias.users:
                # In training, a nested region may return its operand, to be saved for the backward pass.
                may_keep = isinstance(user.target, HigherOrderOperator) and user.target is not _WRAPPER
                is_later = self._order[user] > self._order[call] or (may_keep and not self._shares_results)
                only_overwrites = user.target is UPDATE and operand(user, 1) is not alias
                if is_later and not (user in aliases or user.target in SIZE_QUERIES or only_overwrites):
                    return False
        return True

    def _can_store_early(self, write: Node, base: Node, call: Node) -> bool:
        """Whether `base` can go into the input that `write` ends up overwriting."""
        target = operand(write)
        if self._final.get(target) is not write or _layout(traced(target)) != _layout(traced(base)):
            return False
        if not self._is_dead_after(target, call) or target in map(_owner, call.all_input_nodes):
            return False
        try:  # A write waits until the end if Weft reads the input through a view that PyTorch makes.
            for view in _aliases(target)[1:]:
                if view.target is not window:
                    operands_read(view, self._hints)
        except Unsupported:
            return False
        return True

    def _store_early(self, write: Node, base: Node, call: Node) -> Node:
        early = self._insert(call, UPDATE, operand(write), base)
        self._final[early] = self._final.pop(operand(write))
        write.update_arg(0, early)
        return early

    def _replace(self, item: Node, base: Node) -> None:
        """The views of `item` get traced values that lie in the storage of `base`."""
        storage, shift = traced(base).untyped_storage(), traced(base).storage_offset() - traced(item).storage_offset()

        def move(view: Tensor) -> Tensor:
            offset = view.storage_offset() + shift * traced(base).itemsize // view.itemsize
            return view.new_empty(0).set_(storage, offset, view.shape, view.stride())

        with faking(base):
            for view in _aliases(item)[1:]:
                view.meta["val"] = tree_map_only(Tensor, move, traced(view))
        item.replace_all_uses_with(base)
        self._graph.erase_node(item)

    def _call_directly(self, call: Node, op: Any, schema: Any, keywords: dict[str, Any], results: Any) -> None:
        arguments = [keywords.pop(parameter.name) for parameter in schema.arguments if not parameter.kwarg_only]
        if getattr(schema, "tree_spec", None) is not None:
            arguments, keywords = tree_unflatten(arguments, schema.tree_spec)
        redefine(call, op, *arguments, **keywords)
        call.meta["val"] = results
        if isinstance(op, OpOverload) and len(schema.returns) < 2:
            call.meta["val"] = results[0]
            for item in list(call.users):
                item.replace_all_uses_with(call)
                self._graph.erase_node(item)

    def _drop_copy_back(self, target: Node) -> None:
        """Removes the final write to an input if it now copies that input to itself."""
        if write := self._final.get(target):
            old, new = traced(target), traced(operand(write, 1))
            is_same = _layout(old) == _layout(new) and plain(old.storage_offset()) == plain(new.storage_offset())
            if is_same and _owner(operand(write, 1)) is target:
                write.replace_all_uses_with(target)
                self._graph.erase_node(write)
                del self._final[target]


def _escapes(node: Node) -> bool:
    return any(user.op == "output" for alias in _aliases(node) for user in alias.users)
