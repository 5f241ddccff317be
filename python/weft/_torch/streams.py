"""Compiles a graph that uses streams or events in pieces, and runs each piece on its stream.

Traced whole, such a graph would lose its `wait_stream` calls, run on one stream and write its inputs only at the end.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves, tree_map_only

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def _handle(index: int) -> Any:
    """Finds a stream or an event by Dynamo's index. Only CUDA's own class of stream takes both classes of event."""
    found = get_external_object_by_index(index)
    if type(found) is torch.Stream and found.device.type == "cuda":
        return torch.cuda.Stream(
            stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type
        )
    return found


def _record(event: int, stream: int) -> None:
    _handle(stream).record_event(_handle(event))


def _wait(event: int, stream: int) -> None:
    _handle(stream).wait_event(_handle(event))


def _replacement(target: Any) -> Any:
    ops = {"streams.record_event": _record, "streams.wait_event": _wait}
    return _handle if target is get_external_object_by_index else ops.get(str(target).removesuffix(".default"), target)


def _is_handle(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Stream | torch.Event)


def _orders(node: Node) -> bool:
    """Whether the node is an op on a stream or an event."""
    waits = node.target in (torch.cuda.synchronize, torch.accelerator.synchronize)
    return waits or str(node.target).startswith("streams.") or any(map(_is_handle, node.all_input_nodes))


def _stream_of(node: Node) -> int | None:
    """The index that Dynamo gives the stream of the enclosing `with` statement."""
    return node.meta.get("custom", {}).get("stream")  # type: ignore[no-any-return]


def uses_streams(module: GraphModule) -> bool:
    return any(_orders(node) or _stream_of(node) is not None for node in module.graph.nodes if node.op != "output")


def _split(module: GraphModule) -> tuple[GraphModule, list[tuple[bool, int | None]]]:
    """A module that calls the pieces in turn, and of each piece whether it computes and on which stream."""
    module = GraphModule(module, copy.deepcopy(module.graph))
    kinds: list[tuple[bool, int | None]] = []
    numbers: dict[Node, int] = {}
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "get_attr", "output"):
            kind = not (_orders(node) or _is_handle(node)), _stream_of(node)
            kinds += [kind] if kinds[-1:] != [kind] else []
            numbers[node] = len(kinds) - 1
    for node in module.graph.nodes:
        # The splitter fails on a handle's value, and the tracer would add events of its own for a stream's mark.
        dropped = ("custom", "example_value") if _is_handle(node) else ("custom",)
        node.meta = {key: value for key, value in node.meta.items() if key not in dropped}
        node.target = _replacement(node.target) if node.op == "call_function" else node.target
    return split_module(module, module, numbers.__getitem__, keep_original_order=True), kinds


def compile_in_pieces(module: GraphModule, inputs: Sequence[Any], compile_piece: Compiler) -> Callable[..., Any]:
    whole, kinds = _split(module)
    pieces: dict[Any, tuple[Callable[..., Any], int | None]] = {}
    fake_mode: Any = torch._guards.TracingContext.get().fake_mode

    class Compile(Interpreter):
        def call_module(self, target: Any, arguments: Any, keywords: Any) -> Any:
            piece, (computes, stream) = self.fetch_attr(target), kinds[int(target.removeprefix("submod_"))]
            pieces[target] = piece.forward, stream
            if computes and all(map(_can_be_input, arguments)):
                with torch.set_grad_enabled(torch.is_grad_enabled()):
                    pieces[target] = _compile_flat(piece, arguments, compile_piece), stream
            if not computes:
                return map_arg(piece.graph.output_node().args[0], lambda node: node.meta.get("example_value"))
            with fake_mode, torch._dispatch.python.enable_python_dispatcher():
                return piece(*arguments)

    class Run(Interpreter):
        def call_module(self, target: Any, arguments: Any, keywords: Any) -> Any:
            function, stream = pieces[target]
            with contextlib.nullcontext() if stream is None else _handle(stream):
                return function(*arguments)

    with torch.set_grad_enabled(torch.is_grad_enabled()):
        Compile(whole).run(*tree_map_only(torch.Tensor, fake_mode.from_tensor, list(inputs)))

    def call(*arguments: Any) -> Any:
        # Nothing is freed early: another stream may still read a tensor after the host's last use of it.
        interpreter = Run(whole, garbage_collect_values=False)
        interpreter.extra_traceback = False
        return interpreter.run(*arguments)

    return call


def _compile_flat(piece: GraphModule, inputs: Sequence[Any], compile_piece: Compiler) -> Callable[..., Any]:
    """Tracing wants a tuple of results, which a piece has only if there are several."""
    if isinstance(piece.graph.output_node().args[0], tuple):
        return compile_piece(piece, inputs)
    flat = GraphModule(piece, copy.deepcopy(piece.graph))
    flat.graph.output_node().args = ((flat.graph.output_node().args[0],),)
    flat.recompile()
    compiled = compile_piece(flat, inputs)
    return lambda *arguments: compiled(*arguments)[0]


def _can_be_input(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor | torch.SymInt | int)
    return is_plain and not free_unbacked_symbols(tree_leaves(value))
