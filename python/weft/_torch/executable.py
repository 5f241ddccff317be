"""A compiled graph as data: the text of a Python function, and the values that it names."""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import unset_fake_temporarily

from weft._torch import runtime

Boxed = Callable[[list[Any]], Any]  # empties the list of its arguments, so that they can be freed early

_PRELUDE = """\
import math, torch
from weft._torch.runtime import allocator, as_real, conform, retype, view
"""


@dataclass(frozen=True, eq=False)
class Executable:
    source: str  # defines `call`
    constants: dict[str, Any]  # A `Specialization` or an `Executable` stands for its function.
    capture_obstacle: str | None  # why a CUDA graph cannot replay it, if one was asked for

    def load(self, label: str) -> Boxed:
        """`label` names the function in the report of a bad index. If it is empty, the traced one's name stays."""
        with runtime.compiling() as start:
            return self._bind(label, start)

    def tensors(self) -> Iterator[torch.Tensor]:
        return (value for value in self.constants.values() if isinstance(value, torch.Tensor))

    def _bind(self, label: str, start: Callable[[runtime.Specialization], None]) -> Boxed:
        scope = dict(self.constants)
        for name, value in self.constants.items():
            if isinstance(value, Executable):
                scope[name] = value._bind(label, start)
            elif isinstance(value, runtime.Specialization):
                program = replace(value, label=label or value.label)
                scope[name] = program.function.call
                start(program)
        exec(compile(_PRELUDE + self.source, "<weft>", "exec"), scope)
        return scope.pop("call")  # type: ignore[no-any-return]


def _find_op(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, HigherOrderOperator):
            if value.name().startswith("triton_kernel"):
                raise BypassAOTAutogradCache("a Triton kernel is named by an index that only this process knows")
            return _find_op, (f"higher_order.{value.name()}",)
        return (_find_op, (str(value),)) if isinstance(value, OpOverload | OpOverloadPacket) else NotImplemented


def serialize(executable: Executable) -> bytes:
    """Fake mode is turned off, because pickling copies a GPU's constant tensors to the host."""
    stream = io.BytesIO()
    with unset_fake_temporarily():
        _Pickler(stream).dump(executable)
    return stream.getvalue()


def deserialize(data: bytes) -> Executable:
    with unset_fake_temporarily():
        return pickle.loads(data)  # type: ignore[no-any-return]
