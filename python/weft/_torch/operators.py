"""The operators `torch.ops.weft.*`, which `rewrites` puts into a graph and ATen has no match for.

Compiled autograd copies the nodes of a backward pass into a graph of its own, and hands that to any backend or to none.
So PyTorch must be able to trace and to run each of them. Here each function only allocates the results. The values
come from the operator's translation, either within a region or as a program of its own.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from weft._torch.options import Options
from weft._torch.runtime import Specialization
from weft._torch.sizes import Hints
from weft._torch.translate import Region, translate


def _fill(op: Any, arguments: Sequence[Any], results: Any) -> None:
    """Computes `results` with a program that holds only this call."""
    graph = Graph()

    def holding(node: Node, value: Any) -> Node:
        node.meta["val"] = value
        return node

    operands = [holding(graph.placeholder("x"), item) if isinstance(item, Tensor) else item for item in arguments]
    call = holding(graph.call_function(op, tuple(operands)), results)
    parts = results if isinstance(results, tuple) else ()
    items = [holding(graph.call_function(operator.getitem, (call, i)), part) for i, part in enumerate(parts)]
    region = Region(arguments[0].device, [call, *items], call.all_input_nodes, items or [call])
    source = translate(region, Hints(), ()).source()
    program = Specialization(source, region.device, Options(), layouts=(), sizes=(), representative=False)
    program.function.call(*(item for item in arguments if isinstance(item, Tensor)), *tree_leaves(results))


def _operator(allocate: Callable[..., Any]) -> Any:
    def run(*arguments: Any) -> Any:
        results = allocate(*arguments)
        _fill(op, arguments, results)
        return results

    name = f"weft::{allocate.__name__}"
    torch.library.define(name, torch.library.infer_schema(allocate, mutates_args=()))
    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, allocate)
    op = getattr(torch.ops.weft, allocate.__name__).default
    return op


# An `order` lists the axes of a result from outermost to innermost. A `window` is a flat `windows.Window`.


def _empty(like: Tensor, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(list(shape), list(order), dtype=dtype, device=like.device)


@_operator
def seeded(
    seed: Tensor, stream: int, distribution: str, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Random numbers as a pure function of the seed, which can be redone and captured."""
    return _empty(seed, shape, order, dtype)


@_operator
def seeded_integers(
    seed: Tensor,
    stream: int,
    low: int,
    high: int,
    is_wide: bool,
    shape: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """With `is_wide`, each number takes 64 bits from two streams, and otherwise 32."""
    return _empty(seed, shape, order, dtype)


@_operator
def max_pool(x: Tensor, window: Sequence[int], ceil_mode: bool) -> tuple[Tensor, Tensor]:
    """The maxima, and the place of each in its window."""
    pool = getattr(torch.ops.aten, f"max_pool{len(window) // 4}d_with_indices")
    unread = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    like = pool(unread, *(window[setting::4] for setting in range(4)), ceil_mode)[0]
    maxima = x.new_empty_strided(like.shape, like.stride())
    return maxima, torch.empty_like(maxima, dtype=torch.int8)


@_operator
def max_pool_backward(
    grad: Tensor, places: Tensor, window: Sequence[int], image: Sequence[int], order: Sequence[int]
) -> Tensor:
    """`image` has the extents of the input's pooled axes."""
    return _empty(grad, [*grad.shape[: -len(image)], *image], order, grad.dtype)
