"""Checks on each call what tracing assumed and PyTorch does not guard. A call that breaks it runs uncompiled."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _storage_address  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.fx import GraphModule

from weft._torch.nodes import storage_of
from weft._torch.runtime import GUARDS

Check = Callable[[Sequence[Any]], bool]


def memory_check(module: GraphModule, inputs: Sequence[Any], written: Collection[int] | None) -> Check | None:
    """`written` has the positions of the inputs that `module` writes, or is None if tracing merged some into one."""
    return _Memory(module, inputs, written).fits if written is None or written else None


def guarded(compiled: Callable[..., Any], fits: Check | None, uncompiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if (forward_ad._current_level >= 0 and any(map(_has_tangent, arguments))) or (fits and not fits(arguments)):
            return uncompiled(*arguments)
        return compiled(*arguments)

    return call


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _has_storage(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def overlapping(inputs: Sequence[Any]) -> list[tuple[list[int], Any]]:
    """The positions and the places of each group of inputs that tracing merges into one, if it sees a write to them."""
    groups = _sharing(inputs, [position for position, value in enumerate(inputs) if _has_storage(value)])
    return [(group, _places(inputs, group)) for group in groups if any(_overlaps(inputs, [group]))]


class _Memory:
    """How the inputs must lie in memory, for a graph that writes to some."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], written: Collection[int] | None) -> None:
        self._tensors = [position for position, value in enumerate(inputs) if _has_storage(value)]
        self._written = set(self._tensors if written is None else written)
        # Tracing has made inputs that overlap into views of one base, at fixed offsets.
        self._merged = [group for group, _ in overlapping(inputs)] if written is None else []
        self._places = [_places(inputs, group) for group in self._merged]
        # `as_strided` counts from the start of the storage, and tracing sees only the input's part of that.
        viewed = {_traced_storage(node) for node in module.graph.nodes if "as_strided" in str(node.target)} - {None}
        parameters = module.graph.find_nodes(op="placeholder")
        self._whole = [i for i in self._tensors if i in self._written and _traced_storage(parameters[i]) in viewed]
        # PyTorch would take a result that is a view of a merged input from the base instead.
        returned = set(map(_traced_storage, module.graph.output_node().all_input_nodes))
        self._usable = (
            None not in self._places
            and all(_fills_storage(inputs[i]) for i in self._whole)
            and returned.isdisjoint(_traced_storage(parameters[group[0]]) for group in self._merged)
        )
        self._accepted: Any = None  # the last layout of inputs with a common storage that was found safe

    def fits(self, arguments: Sequence[Any]) -> bool:
        if not self._usable or not all(_fills_storage(arguments[i]) for i in self._whole):
            return False
        if any(_places(arguments, group) != places for group, places in zip(self._merged, self._places)):
            return False
        if len({_storage_address(arguments[i]) for i in self._tensors}) == len(self._tensors):
            return True
        groups = [g for g in _sharing(arguments, self._tensors) if g not in self._merged and self._written & set(g)]
        layout = [(i, (x := arguments[i]).data_ptr(), x.shape, x.stride()) for group in groups for i in group]
        if layout != self._accepted and any(self._written & pair for pair in _overlaps(arguments, groups)):
            return False
        self._accepted = layout
        return True


def _traced_storage(node: torch.fx.Node) -> int | None:
    value = node.meta.get("example_value")
    return storage_of(value) if isinstance(value, Tensor) else None


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.storage_offset() == 0 and tensor.nbytes == tensor.untyped_storage().nbytes()


def _places(arguments: Sequence[Any], group: list[int]) -> Any:
    """Where the tensors lie in their common base. Without one, PyTorch makes up a base of the wrong length."""
    tensors = [arguments[position] for position in group]
    base, *others = (tensor if tensor._base is None else tensor._base for tensor in tensors)
    if any(other is not base for other in others) or not _fills_storage(base):
        return None
    return base.shape, base.stride(), [(tensor.storage_offset(), tensor.shape, tensor.stride()) for tensor in tensors]


def _sharing(arguments: Sequence[Any], positions: list[int]) -> list[list[int]]:
    """The groups of tensors that have a storage in common."""
    groups = defaultdict(list)
    for position in positions:
        groups[_storage_address(arguments[position])].append(position)
    return [group for group in groups.values() if len(group) > 1]


def _overlaps(arguments: Sequence[Any], groups: list[list[int]]) -> Iterator[set[int]]:
    """The pairs within each group that may have an element in common."""
    for group in groups:
        reaching: list[tuple[int, int]] = []  # the last byte and the position of each earlier tensor that gets this far
        for position in sorted((i for i in group if arguments[i].numel()), key=lambda i: arguments[i].data_ptr()):
            x = arguments[position]
            reaching = [(last, other) for last, other in reaching if last >= x.data_ptr()]
            for _, other in reaching:
                if x.dtype != arguments[other].dtype or GUARDS.compute_overlapping_tensors(
                    [x, arguments[other]], False
                ):
                    yield {position, other}
            span = 1 + sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride()))
            reaching.append((x.data_ptr() + span * x.element_size() - 1, position))
