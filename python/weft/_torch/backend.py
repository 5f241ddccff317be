"""The function that `torch.compile` calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import list_mode_options
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from weft._torch.corrections import corrected_decompositions
from weft._torch.decompositions import decompositions
from weft._torch.guards import guarded, have_overlap
from weft._torch.nodes import runs_on
from weft._torch.options import Options, parse_options
from weft._torch.partition import partition
from weft._torch.refusals import is_refused_write
from weft._torch.regions import Plan
from weft._torch.reuse import reuse_memory
from weft._torch.rewrites import Rewriter
from weft._torch.streams import compile_in_pieces, uses_streams
from weft._torch.wrapper import Wrapper, specialize

Observer = Callable[[str, Plan, Wrapper], None]


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph for `torch.compile`. Every `mode` gives the same code."""
    list_mode_options(mode)  # raises if PyTorch has no such mode
    return compile_module(module, inputs, options)


def compile_module(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None, observe: Observer | None = None
) -> Callable[..., Any]:
    settings = parse_options(options)
    values = tree_leaves([inputs, [node.meta.get("example_value") for node in module.graph.nodes]])
    if not observe and not any(isinstance(value, torch.Tensor) and runs_on(value.device) for value in values):
        return module.forward
    if any(map(is_refused_write, module.graph.nodes)):
        return module.forward  # which raises eager's error
    compile_graph = functools.partial(_compile_graph, options=settings, observe=observe)
    if uses_streams(module):
        return compile_in_pieces(module, inputs, compile_graph)
    return compile_graph(module, inputs)


def _compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, options: Options, observe: Observer | None
) -> Callable[..., Any]:
    written: list[int] | None = []

    def compile_pass(kind: str, graph_module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        nonlocal written
        if kind != "backward":
            written = _written_inputs(len(inputs))
        if kind == "inference":
            Rewriter(graph_module.graph, options).run(training=False)
        plan = Plan(graph_module.graph, inference=kind == "inference")
        donated = _donated_inputs(graph_module) if kind == "backward" else []
        reuse_memory(plan, donated, lambda region: len(specialize(plan, region, options)[1].report()["kernels"]))
        wrapper = Wrapper(graph_module, plan, options=options, backward=kind == "backward")
        if observe:
            observe(kind, plan, wrapper)
        return wrapper.build()

    trace = aot_autograd(
        inference_compiler=functools.partial(compile_pass, "inference"),
        fw_compiler=functools.partial(compile_pass, "forward"),
        bw_compiler=functools.partial(compile_pass, "backward"),
        partition_fn=functools.partial(partition, options=options),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    try:
        with corrected_decompositions(options):
            compiled = trace(module, inputs)
    except AssertionError as error:
        if "does not yet handle" in str(error) and have_overlap(inputs):
            return module.forward  # PyTorch cannot trace writes to these aliases
        raise
    return guarded(compiled, module, inputs, written)


def _written_inputs(count: int) -> list[int] | None:
    """The positions of the inputs that the graph writes, or None if it has fewer than `count`, as some were merged."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    assert metadata
    written = [position for position, info in enumerate(metadata.input_info) if info.mutates_data]
    return None if written and len(metadata.input_info) < count else written


def _donated_inputs(backward: GraphModule) -> list[Node]:
    """The saved tensors that only this pass will read. PyTorch refuses to run it twice if there are any."""
    context = torch._guards.TracingContext.try_get()
    positions = context.fw_metadata.bw_donated_idxs if context and context.fw_metadata else None
    inputs = backward.graph.find_nodes(op="placeholder")
    return [inputs[position] for position in positions or ()]
