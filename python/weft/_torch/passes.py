"""Compiles each ATen graph that AOTAutograd hands over: one for inference, or a forward and a backward pass."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._inductor.output_code import OutputCode
from torch.fx import Graph, GraphModule, Node

from weft._torch import contractions, cuda_graphs
from weft._torch.bad_indices import traced_function
from weft._torch.bodies import compile_bodies
from weft._torch.causal import mark_causal_attention
from weft._torch.executable import Boxed, Executable, deserialize, serialize
from weft._torch.flex import inline_flex_attention
from weft._torch.mutations import write_in_place
from weft._torch.nodes import tensors_of
from weft._torch.options import Options
from weft._torch.regions import Plan
from weft._torch.reuse import Peak, reuse_memory
from weft._torch.rewrites import Rewriter
from weft._torch.translate import Region
from weft._torch.wrapper import Wrapper, specialize

Observer = Callable[[str, Plan, Wrapper], None]

# A saving of memory that is worth a fusion. The compiler's scratch space for cuBLASLt stays below it.
_NOTABLE_BYTES, _NOTABLE_SHARE = 48 * 2**20, 0.01


class CompiledPass(OutputCode):
    """A graph's function, in the form that AOTAutograd can cache."""

    def __init__(
        self,
        executable: Executable,
        recording: cuda_graphs.Recording | None,
        written: list[int] | None,
        overwritten: list[int],
        gradients: list[int],
    ) -> None:
        self.written = written  # as `guards` takes it
        self._executable: Executable | bytes = executable
        self._recording = recording
        self._overwritten = overwritten  # the positions of the saved tensors whose memory is reused
        self._gradients = gradients  # the positions of those that a backward pass is given
        self._boxed_call = True
        self._run: Any = self._load()

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        if isinstance(self._executable, Executable):
            self._executable = serialize(self._executable)
        self._run = None

    def post_compile(self, *_: Any, **__: Any) -> None:
        self._run = self._load()

    def _load(self) -> Boxed:
        executable = deserialize(self._executable) if isinstance(self._executable, bytes) else self._executable
        run: Boxed = executable.load(traced_function())
        if self._recording:
            run = self._recording.wrap(run, executable.tensors())
        if self._overwritten or self._gradients:
            run = functools.partial(_run_backward, run, self._overwritten, self._gradients)
        return run


def _run_backward(run: Boxed, overwritten: list[int], gradients: list[int], inputs: list[Any]) -> Any:
    # Under `retain_graph`, a later call needs the saved tensors again.
    if torch._C._autograd._get_current_graph_task_keep_graph():
        for position in overwritten:
            inputs[position] = inputs[position].clone()
    # No guard checks a gradient, and these kinds do not have their values in memory.
    for position in gradients:
        if inputs[position].is_neg() or inputs[position]._is_zerotensor():
            inputs[position] = inputs[position].clone()
    return run(inputs)


class PassCompiler:
    """Compiles the passes of one of Dynamo's graphs, which has `input_count` inputs."""

    def __init__(self, options: Options, input_count: int, observe: Observer | None) -> None:
        self.first: CompiledPass | None = None  # stays so if the passes come from the cache
        self._options, self._input_count, self._observe = options, input_count, observe
        self._recording: cuda_graphs.Recording | None = None

    def compile(self, kind: str, module: GraphModule, _: Sequence[Any]) -> CompiledPass:
        inputs = module.graph.find_nodes(op="placeholder")
        donated = [inputs[position] for position in _take_donated()] if kind == "backward" else []
        if kind == "inference":
            mark_causal_attention(module.graph)
            Rewriter(module.graph, self._options).run(training=False)
        plan, executable = self._lower(kind, module, module.graph, donated, is_body=False)
        if self._options.cuda_graphs:
            self._recording = cuda_graphs.recording_of(kind, plan, executable, self._recording)
        updated = {node for step in plan.steps if isinstance(step, Region) for node in step.updates}
        overwritten = [inputs.index(node) for node in donated if node in updated]
        gradients = [
            i for i, node in enumerate(inputs) if node.name.startswith("tangents") and node.users and tensors_of(node)
        ]
        written = _written_inputs(inputs, self._input_count)
        compiled = CompiledPass(executable, self._recording, written, overwritten, gradients)
        self.first = self.first or compiled
        return compiled

    def _lower(
        self, kind: str, module: GraphModule, graph: Graph, donated: Collection[Node], *, is_body: bool
    ) -> tuple[Plan, Executable]:
        """`module` has the attributes that `graph` refers to."""

        def lower_body(body: GraphModule, edit: Callable[[Graph], None] | None) -> Executable:
            # Both passes may call one body, so each works on a copy.
            own = copy.deepcopy(body.graph)
            Rewriter(own, self._options).run(training=kind != "inference")
            if edit:
                edit(own)
            return self._lower(kind, body, own, (), is_body=True)[1]

        shares_results = kind == "inference" and not is_body
        inline_flex_attention(module, graph)
        write_in_place(module, graph, shares_results=shares_results)
        compile_bodies(module, graph, lower_body)
        contractions.take_large_matmuls(graph)
        plan = self._plan(graph, donated, shares_results)
        wrapper = Wrapper(module, plan, options=self._options, any_strides=is_body or kind == "backward")
        if self._observe:
            self._observe(kind, plan, wrapper)
        return plan, wrapper.build(cuda_graphs.obstacle_in(plan) if self._options.cuda_graphs else None)

    def _plan(self, graph: Graph, donated: Collection[Node], shares_results: bool) -> Plan:
        """A region holds all its tensors at once, so PyTorch gets large matmuls back if that lowers the peak."""

        def attempt() -> tuple[Plan, Peak]:
            plan = Plan(graph, inference=shares_results)
            return plan, reuse_memory(plan, donated, lambda region: specialize(plan, region, self._options)[1])

        plan, peak = attempt()
        while peak.large_matmuls and peak.size > _NOTABLE_BYTES:
            contractions.set_large(peak.large_matmuls, False)
            other, lower = attempt()
            if peak.size - lower.size < max(_NOTABLE_BYTES, _NOTABLE_SHARE * peak.size):
                contractions.set_large(peak.large_matmuls, True)
                break
            plan, peak = other, lower
        return plan


def _metadata() -> Any:
    return torch._guards.TracingContext.get().fw_metadata


def _written_inputs(inputs: Sequence[Node], count: int) -> list[int] | None:
    """Which of Dynamo's `count` inputs the graph writes, or None if it has fewer, as some were merged."""
    infos = _metadata().input_info
    written = [position for position, info in enumerate(infos) if info.mutates_data]
    if len(infos) > count:  # A tensor subclass has been taken apart.
        origins = [node.meta.get("desc") for node in inputs[len(_metadata().tokens) :]]
        return [origin.idx for i, origin in enumerate(origins) if i in written and isinstance(origin, PlainAOTInput)]
    return None if written and len(infos) < count else written


def _take_donated() -> list[int]:
    """The positions of the saved tensors that only the backward pass reads.

    PyTorch would refuse `retain_graph` while its own list has any.
    """
    listed = _metadata().bw_donated_idxs or []
    positions = [] if _metadata().tokens else list(listed)  # The tokens of ordered effects shift PyTorch's list.
    listed.clear()
    return positions
