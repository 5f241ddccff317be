"""Finds the calls that eager refuses although tracing accepts them, by making them on small tensors.

Tracing checks shapes, but leaves most checks of types and scalars to the kernels. A call that fails here is left to
PyTorch, which raises its own error.
"""

import contextlib
import functools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from weft._torch.nodes import obstacle
from weft._torch.sizes import SYMBOLIC, UNKNOWN_SIZE, may_overlap, plain, strides_of

# Gradients get their arguments from autograd. The others need arguments that fit their tensors' sizes or contents.
_UNTRIED = "backward", "_scatter", "repeat_interleave", "empty", "arange", "eye", "space", "_indices.default"
_INDICES = "index", "indices", "target", "sorter"
_OPERATORS: dict[Any, str] = {
    operator.iadd: "add_",
    operator.isub: "sub_",
    operator.imul: "mul_",
    operator.itruediv: "div_",
    operator.ipow: "pow_",
}
_ERRORS = RuntimeError, IndexError, ValueError, TypeError, AssertionError, AttributeError
_SMALL = 4  # extents up to this are kept
_LARGE = 2**31 - 1  # stands for an integer that changes between calls


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    is_index: bool


def is_refused(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not _is_tried(op):
        return False
    named = dict(zip((parameter.name for parameter in op._schema.arguments), arguments)) | dict(keywords)
    leaves = [item for value in named.values() for item in (value if isinstance(value, list | tuple) else [value])]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    devices = [tensor.device for tensor in tensors] + [named.get("device") or torch.device("cpu")]
    device = max(devices, key=lambda device: device.type != "cpu")
    # Extents keep their order, so that what was equal or smaller stays so.
    shapes = [*(tensor.shape for tensor in tensors), named.get("size")]
    sizes = [_hint(extent) for shape in shapes if isinstance(shape, list | tuple) for extent in shape]
    shrunk = {size: _SMALL + 1 + rank for rank, size in enumerate(sorted({n for n in sizes if n > _SMALL}))}
    scalars = {parameter.name for parameter in op._schema.arguments if "number" in str(parameter.type)}

    def describe(name: str, value: Any, extreme: int) -> Any:
        if isinstance(value, Tensor):
            shape = tuple(shrunk.get(size, size) for size in map(_hint, value.shape))
            return _Tensor(shape, value.dtype, value.device != device, name in _INDICES)
        if isinstance(value, list | tuple):
            items = (describe(name, item, extreme) for item in value)
            return tuple(shrunk.get(item, item) if name.endswith(("size", "shape")) else item for item in items)
        if name in scalars and isinstance(value, torch.SymInt) and not isinstance(plain(value), int):
            return _LARGE if plain(value).is_nonnegative else extreme
        return _hint(value)

    named.pop("pin_memory", None)
    calls = ({name: describe(name, value, extreme) for name, value in named.items()} for extreme in (_LARGE, -_LARGE))
    return any(_is_refused(op, device, **call) for call in calls)


def is_refused_write(node: Node) -> bool:
    """Whether a node of Dynamo's graph works in place on a tensor that cannot hold its result. Tracing hides that."""
    name = node.target if node.op == "call_method" else _OPERATORS.get(node.target, "")
    if is_list_op := (function := getattr(node.target, "__name__", "")).startswith("_foreach_"):
        name = function
    if not isinstance(name, str) or not name.endswith("_") or name.endswith("__"):
        return False
    arguments, keywords = map_arg((node.args, node.kwargs), lambda item: item.meta.get("example_value"))
    targets = tree_leaves(arguments[:1])
    if not all(isinstance(target, Tensor) and not obstacle(target) for target in targets):
        return False
    if all(target.is_floating_point() and not may_overlap(target) for target in targets):
        return False

    def shrink(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _hint(value)
        shape = [min(_hint(extent), 2) for extent in value.shape]
        stored = [1 if stride == 0 else extent for extent, stride in zip(shape, strides_of(value))]
        return torch.ones(stored, dtype=value.dtype, device="cpu").expand(shape)

    with _for_real():
        try:
            write = getattr(torch if is_list_op else Tensor, name)
            write(*tree_map(shrink, arguments), **tree_map(shrink, dict(keywords)))
        except _ERRORS as error:  # the small sizes may be at fault for any other
            return "can't be cast to the desired" in str(error) or "refers to a single memory location" in str(error)
    return False


def require_probabilities(name: str, *tensors: Tensor) -> None:
    """Traces the check that eager's kernel makes. On a GPU, both stop the device if it fails."""
    valid = functools.reduce(operator.and_, ((tensor >= 0) & (tensor <= 1) for tensor in tensors))
    torch.ops.aten._assert_async.msg(valid.all(), f"{name} takes only probabilities between 0 and 1")


@functools.cache
def _is_tried(op: OpOverload) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not (op.is_view or is_random or op._schema.is_mutable or any(part in str(op) for part in _UNTRIED))


def _hint(value: Any) -> Any:
    if not isinstance(value, SYMBOLIC):
        return value
    return value.node.pytype(UNKNOWN_SIZE if value.node.hint is None else value.node.hint)


@functools.lru_cache(maxsize=4096, typed=True)
def _is_refused(op: OpOverload, device: torch.device, /, **named: Any) -> bool:
    """The CPU answers where it can, since the first use of each of PyTorch's CUDA kernels takes long."""
    items = [item for value in named.values() for item in (value if type(value) is tuple else [value])]
    tensors = [item for item in items if isinstance(item, _Tensor)]
    # A bad index would stop the device, and a graph that is being captured would record the trial.
    asks_device = device.type == "cuda" and not any(tensor.is_index for tensor in tensors)
    asks_device = asks_device and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    types = {tensor.dtype for tensor in tensors}
    is_unusual = torch.Tag.pointwise not in op.tags and (len(types) > 1 or any(not t.is_floating_point for t in types))
    if asks_device and (is_unusual or _fails(op, torch.device("cpu"), named)):
        fails = _fails(op, device, named)
    else:
        fails = _fails(op, torch.device("cpu"), named)
    # If tracing fails too, the small sizes are at fault.
    return fails and not _fails(op, torch.device("meta"), named)


def _fails(op: OpOverload, device: torch.device, named: Mapping[str, Any]) -> bool:
    def make(value: Any) -> Any:
        if isinstance(value, _Tensor):
            fill = not value.is_index and value.dtype != torch.bool
            return torch.full(value.shape, fill, dtype=value.dtype, device="cpu" if value.on_host else device)
        return device if isinstance(value, torch.device) else list(map(make, value)) if type(value) is tuple else value

    with _for_real():
        try:
            op(**{name: make(value) for name, value in named.items()})
        except _ERRORS:
            return True
    return False


@contextlib.contextmanager
def _for_real() -> Iterator[None]:
    """Leaves tracing, and keeps the trial from drawing on the user's random numbers."""
    with (
        _disable_current_modes(),
        torch.random.fork_rng([]),
        torch._C._DisableAutocast(),
        torch._C._DisablePythonDispatcher(),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield
