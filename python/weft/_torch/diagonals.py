"""Respells `fill_diagonal_` in Dynamo's graph.

PyTorch traces it as a write to the storage. That would hit the wrong elements of an input that lies elsewhere in its
storage on a later call, is refused on views, and needs the whole matrix in memory.
"""

from typing import Any, cast

import torch
from torch.fx import GraphModule, Proxy
from torch.fx.node import map_arg


def _fill(rank: int, x: Any, fill_value: Any, wrap: bool = False) -> None:
    if wrap and rank == 2:
        rows, columns = (torch.arange(x.size(axis), device=x.device) for axis in (0, 1))
        x.masked_fill_(rows[:, None] % (x.size(1) + 1) == columns, fill_value)
        return
    for _ in range(rank - 1):
        x = x.diagonal()
    x.fill_(fill_value)


def respell_filled_diagonals(module: GraphModule) -> None:
    for body in module.children():  # such as a function that is checkpointed
        if isinstance(body, GraphModule):
            respell_filled_diagonals(body)
    graph = module.graph
    for node in graph.find_nodes(op="call_method", target="fill_diagonal_"):
        matrix: Any = node.args[0]
        with graph.inserting_before(node):
            arguments, keywords = map_arg((node.args, node.kwargs), cast(Any, Proxy))
            _fill(matrix.meta["example_value"].dim(), *arguments, **keywords)
        node.replace_all_uses_with(matrix)
        graph.erase_node(node)
        module.recompile()
