"""Replays compiled graphs through PyTorch's CUDA graph trees, as Inductor does.

The modules of that machinery take long to import, so only a function that asks for it does so.
"""

import itertools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from weft._torch import runtime
from weft._torch.bodies import BRANCHING
from weft._torch.executable import Boxed, Executable
from weft._torch.nodes import has_effect, operand, storage_of, tensors_of, traced, written_by
from weft._torch.regions import Plan
from weft._torch.sizes import Hints, estimate, shape_of, strides_of

_TREES = "torch._inductor.cudagraph_trees"
_ALIGNMENT = 16  # The trees replace an input that lacks it by a copy, and so would lose a write.


@dataclass(frozen=True)
class Recording:
    """What the trees must know of a pass. Without `keywords`, it is a backward pass that runs as it is."""

    device: torch.device
    keywords: dict[str, Any] | None

    def wrap(self, run: Boxed, constants: Iterable[torch.Tensor]) -> Boxed:
        from torch._inductor.compile_fx import cudagraphify
        from torch._inductor.cudagraph_trees import get_manager

        def run_directly(inputs: list[Any]) -> Any:
            # The trees keep a forward pass's results until they hear of its backward pass.
            if is_backward and (manager := get_manager(self.device.index, create_if_none_exists=False)):
                manager.set_to_running_backward()
            return run(inputs)

        is_backward = not self.keywords or self.keywords["is_backward"]
        if not self.keywords:
            return run_directly
        written = self.keywords["mutated_input_idxs"]
        replay = cudagraphify(run, device_index=self.device.index, constants=tuple(constants), **self.keywords)

        def call(inputs: list[Any]) -> Any:
            if torch.cuda.is_current_stream_capturing() or any(inputs[i].data_ptr() % _ALIGNMENT for i in written):
                return run_directly(inputs)
            runtime.raise_bad_index(self.device)  # which a replay would never do
            return replay(inputs)

        return call


def recording_of(kind: str, plan: Plan, executable: Executable, forward: Recording | None) -> Recording | None:
    """Logs the reason if a pass on a GPU cannot be recorded."""
    from torch._inductor.cudagraph_utils import get_placeholder_info, log_cudagraph_skip_and_bump_counter
    from torch._inductor.utils import count_tangents

    devices = {tensor.device for node in plan.graph.nodes for tensor in tensors_of(node) if tensor.is_cuda}
    is_backward = kind == "backward"
    # The saved tensors keep their addresses only if the forward pass is replayed.
    unrecorded = Recording(forward.device, None) if forward else None
    if not devices or not plan.steps or (is_backward and not forward):
        return unrecorded
    if reason := "several devices" if len(devices) > 1 else executable.capture_obstacle or _obstacle_at_the_ends(plan):
        log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs due to {reason}")
        return unrecorded

    inputs = plan.graph.find_nodes(op="placeholder")
    targets = {storage_of(traced(target)) for node in plan.graph.nodes for target in written_by(node)}
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    module: Any = plan.graph.owning_module
    results: Any = plan.graph.output_node().args[0]
    keywords = {
        "static_input_idxs": list(range(count_tangents(module)) if is_backward else metadata.static_input_indices),
        "mutated_input_idxs": tuple(i for i, node in enumerate(inputs) if _storages(node) & targets),
        "is_backward": is_backward,
        "is_inference": kind == "inference",
        "placeholders": tuple(get_placeholder_info(plan.graph)),
        "stack_traces": [result.stack_trace if isinstance(result, Node) else None for result in results],
    }
    return Recording(devices.pop(), keywords)


def _storages(node: Node) -> set[int | None]:
    return set(map(storage_of, tensors_of(node)))


def obstacle_in(plan: Plan) -> str | None:
    """Why a replay would not do what PyTorch's calls in the plan do."""
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    inputs = set().union(*map(_storages, plan.graph.find_nodes(op="placeholder")))
    for call in plan.reasons:
        tensors = [tensor for node in (call, *call.all_input_nodes) for tensor in tensors_of(node)]
        if not all(tensor.is_cuda for tensor in tensors):
            return f"a tensor on the host ({call.name})"
        if call.target in BRANCHING or free_unbacked_symbols(tree_leaves(traced(call))):
            return f"an op that waits for the device ({call.name})"
        # The trees copy only an input's elements, and `as_strided` sees the storage around them.
        sees_storage = "as_strided" in str(call.target) and _storages(operand(call)) & inputs
        if sees_storage or has_effect(call) or is_cudagraph_unsafe_fx_node(call):
            return f"an incompatible op ({call.name})"
        for argument in call.args:
            if isinstance(argument, Executable) and argument.capture_obstacle:
                return argument.capture_obstacle
    return None


def _obstacle_at_the_ends(plan: Plan) -> str | None:
    """A replay has the host scalars of its recording. The trees record anew only for other integers."""
    for node in *plan.graph.find_nodes(op="placeholder"), *plan.graph.output_node().all_input_nodes:
        value = traced(node)
        if not isinstance(value, torch.Tensor | torch.SymInt | torch.Generator | int | None):
            return f"an input or a result that is not a tensor ({node.name})"
        if isinstance(value, torch.Tensor) and not (value.is_cuda and value.layout == torch.strided):
            return f"an input or a result that is not plain memory on the GPU ({node.name})"
        if isinstance(value, torch.Tensor) and node.op == "placeholder" and not _can_be_copied(value, plan.hints):
            return f"an input that cannot be copied ({node.name})"
    return None


def _can_be_copied(tensor: torch.Tensor, hints: Hints) -> bool:
    """The trees copy an input into plain memory with the same strides, whose axes must nest unless they broadcast."""
    axes = ((estimate(a, hints), estimate(b, hints)) for a, b in zip(strides_of(tensor), shape_of(tensor)))
    stored = sorted((stride, extent) for stride, extent in axes if stride and extent > 1)
    nests = all(stride * extent <= outer for (stride, extent), (outer, _) in itertools.pairwise(stored))
    return nests and not tensor.is_conj() and not tensor.is_neg()


def reset() -> None:
    """Frees the recordings. `torch.compiler.reset` calls it."""
    if _TREES in sys.modules:
        sys.modules[_TREES].reset_cudagraph_trees()
