"""The function that `torch.compile` calls."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from weft._torch import caching, cuda_graphs
from weft._torch.corrections import corrected_decompositions
from weft._torch.decompositions import decompositions
from weft._torch.diagonals import respell_filled_diagonals
from weft._torch.guards import guarded, memory_check, overlapping
from weft._torch.nodes import runs_on
from weft._torch.options import Options, parse_options
from weft._torch.partition import partition
from weft._torch.passes import CompiledPass, Observer, PassCompiler
from weft._torch.refusals import is_refused_write
from weft._torch.streams import compile_in_pieces, uses_streams


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph for `torch.compile`."""
    return compile_module(module, inputs, parse_options(mode, options))


backend.reset = cuda_graphs.reset  # type: ignore[attr-defined]


def compile_module(
    module: GraphModule, inputs: Sequence[Any], options: Options, observe: Observer | None = None
) -> Callable[..., Any]:
    values = tree_leaves([inputs, [node.meta.get("example_value") for node in module.graph.nodes]])
    has_work = any(isinstance(value, torch.Tensor) and runs_on(value.device) for value in values)
    if not (has_work or observe or caching.is_ahead_of_time()):
        return module.forward
    if any(map(is_refused_write, module.graph.nodes)):
        return module.forward  # which raises eager's error
    respell_filled_diagonals(module)
    if uses_streams(module):
        # A CUDA graph would be replayed on the stream of its recording.
        options = dataclasses.replace(options, cuda_graphs=False)
        return compile_in_pieces(module, inputs, functools.partial(_compile_graph, options=options, observe=observe))
    return _compile_graph(module, inputs, options=options, observe=observe)


def _compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, options: Options, observe: Observer | None
) -> Callable[..., Any]:
    passes = PassCompiler(options, len(inputs), observe)
    is_cached = not observe and caching.is_enabled(module, inputs)

    def compiler(kind: str) -> Any:
        function = functools.partial(passes.compile, kind)
        return SerializableAOTDispatchCompiler(CompiledPass, function) if is_cached else function

    trace = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=functools.partial(partition, options=options),
        decompositions=decompositions(options.fallback_random),
        keep_inference_input_mutations=True,
    )
    try:
        with (
            caching.settings(module, inputs, options),
            corrected_decompositions(options),
            # With this, PyTorch keeps the draws that nothing uses, which advance the generator in eager too.
            torch._inductor.config.patch(fallback_random=options.fallback_random),
        ):
            compiled: Any = trace(module, inputs)
    except AssertionError as error:
        if "does not yet handle" in str(error) and overlapping(inputs):
            return module.forward  # PyTorch cannot trace writes to these aliases
        raise
    first = passes.first or compiled.serialize().compiled_fw.result
    fits = memory_check(module, inputs, first.written)
    if caching.is_ahead_of_time():
        return caching.SavedFunction(compiled, fits, module.forward)
    return guarded(compiled, fits, module.forward)
