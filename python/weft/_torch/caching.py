"""Keeps compiled graphs for other processes, in AOTAutograd's cache and for `aot_compile`.

An entry holds the programs as text. Their kernels are in Weft's own disk cache, or are compiled again.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable, SerializableCallable
from torch._functorch import config
from torch.fx import GraphModule

from weft import Error, __version__
from weft._torch.guards import Check, guarded, overlapping
from weft._torch.nodes import runs_on
from weft._torch.options import Options


def is_ahead_of_time() -> bool:
    """Whether the caller is `aot_compile`."""
    return bool(config.bundled_autograd_cache and config.strict_autograd_cache)


def _has_symbolic_floats(module: GraphModule) -> bool:
    """Tracing may fix such a float's value, and an entry keeps no guard for that."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return any(isinstance(node.meta.get("example_value"), torch.SymFloat) for graph in graphs for node in graph.nodes)


def is_enabled(module: GraphModule, inputs: Sequence[Any]) -> bool:
    # For nested inputs, PyTorch returns a function through which the cached entry cannot be reached.
    is_flat = not any(isinstance(value, list | tuple | dict) for value in inputs)
    is_wanted = os.environ.get("WEFT_CACHE_DIR") != "" and not _has_symbolic_floats(module)
    return is_flat and (is_wanted or is_ahead_of_time())


@functools.cache
def _backend_digest() -> str:
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _tag(inputs: Sequence[Any], options: Options) -> str:
    """What a trace depends on, and some release of PyTorch leaves out of its key."""
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled, cuda.math_sdp_enabled
    parts = (
        torch.compiler.config.cache_key_tag,
        _backend_digest(),
        options,
        overlapping(inputs),
        runs_on(torch.device("cpu")),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        autocast,
        [is_on() for is_on in attention],
        torch._C._get_sdp_priority_order(),
        torch.backends.cudnn.enabled,
    )
    return repr(parts)


@contextlib.contextmanager
def settings(module: GraphModule, inputs: Sequence[Any], options: Options) -> Iterator[None]:
    """An entry is stored once both passes are compiled, which must be while these settings hold."""
    # `aot_compile` needs an entry even so, but must not find an earlier one.
    tag = uuid.uuid4().hex if _has_symbolic_floats(module) else _tag(inputs, options)
    with (
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
    ):
        yield


def _refuse(*_: Any) -> NoReturn:
    raise Error("a saved function cannot serve this call, whose inputs have a tangent or overlap in a new way")


class SavedFunction(SerializableCallable):
    def __init__(self, compiled: Any, fits: Check | None, uncompiled: Callable[..., Any] = _refuse) -> None:
        self._compiled, self._fits = compiled, fits
        self._call = guarded(compiled, fits, uncompiled)

    def __call__(self, *arguments: Any) -> Any:
        return self._call(*arguments)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Any) -> bytes:
        if not getattr(fn._compiled, "serialize", None):
            raise Error("this function cannot be saved, because AOTAutograd's cache is turned off")
        bundle = BundledAOTAutogradSerializableCallable(fn._compiled)
        return pickle.dumps((bundle.serialize_compile_artifacts(bundle), fn._fits))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Any:
        bundle, fits = pickle.loads(data)
        return cls(BundledAOTAutogradSerializableCallable.deserialize_compile_artifacts(bundle).compiled_fn, fits)
