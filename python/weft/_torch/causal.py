"""Tells PyTorch's attention kernels when a mask is causal, so that they skip the tiles above the diagonal."""

import math
from collections import defaultdict

import sympy
import torch
from torch.fx import Graph, Node

from weft._torch.editing import ALIASES
from weft._torch.elements import HUGELY_NEGATIVE, Elements
from weft._torch.nodes import is_ours, named_arguments, operand, traced
from weft._torch.sizes import Size, shape_of

aten = torch.ops.aten

_CUDNN = aten._scaled_dot_product_cudnn_attention.default, aten._scaled_dot_product_cudnn_attention_backward.default
# The ops that apply both a bias and `is_causal`, with their name for the bias.
_BIAS_NAMES = {
    **dict.fromkeys(_CUDNN, "attn_bias"),
    aten._scaled_dot_product_efficient_attention.default: "attn_bias",
    aten._scaled_dot_product_efficient_attention_backward.default: "attn_bias",
    aten._scaled_dot_product_flash_attention_for_cpu.default: "attn_mask",
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: "attn_mask",
}
_BATCH, _HEAD, _ROW, _GAP = (sympy.Dummy(name, integer=True, nonnegative=True) for name in "bhrg")
_LATER = _ROW + 1 + _GAP  # any column above the diagonal


def mark_causal_attention(graph: Graph) -> None:
    """Sets `is_causal` on each fused attention op whose bias provably excludes every key after the query.

    The bias stays, since it may exclude more. The calls that share a bias are decided together, so in a joint graph a
    forward op and its backward op always agree.
    """
    calls: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target in _BIAS_NAMES and (bias := named_arguments(node)[_BIAS_NAMES[node.target]]):
            while bias.target in ALIASES:
                bias = operand(bias)
            calls[bias].append(node)
    by_length: dict[Size, Elements] = {}  # Layers mostly derive their biases from one mask, which is evaluated once.
    for bias, nodes in calls.items():
        if not is_ours(traced(bias)) or not 2 <= traced(bias).dim() <= 4:
            continue
        length = shape_of(traced(bias))[-1]
        if not all(_can_be_causal(node, length) for node in nodes):
            continue
        if length not in by_length:
            by_length[length] = Elements({_ROW: length, _LATER: length})
        # Before cuDNN 9.10, its causal mask is a finite number, which would outweigh a row of -inf.
        if _is_causal(by_length[length], bias, allow_empty_rows=not any(node.target in _CUDNN for node in nodes)):
            for node in nodes:
                _set_causal(node)


def _can_be_causal(node: Node, length: Size) -> bool:
    arguments = named_arguments(node)
    scale = arguments["scale"]
    return (
        all(shape_of(traced(arguments[name]))[-2] == length for name in ("query", "key"))
        # The CPU's kernel scales the scores after it has set some to -inf.
        and (scale is None or (isinstance(scale, int | float) and scale > 0))
        # The tiles that are skipped would leave their part of the bias's gradient unwritten.
        and not ("grad_input_mask" in arguments and arguments["grad_input_mask"][3])
    )


def _is_causal(elements: Elements, bias: Node, *, allow_empty_rows: bool) -> bool:
    above = elements.at(bias, (_BATCH, _HEAD, _ROW, _LATER))
    if not isinstance(above, float) or above > HUGELY_NEGATIVE:
        return False
    if above == -math.inf and allow_empty_rows:
        return True
    # A finite number only excludes a key beside one that is not masked. A row without any attends to all keys.
    return bool(elements.at(bias, (_BATCH, _HEAD, _ROW, _ROW)) == 0)


def _set_causal(node: Node) -> None:
    position = list(named_arguments(node)).index("is_causal")
    if position < len(node.args):
        node.update_arg(position, True)
    else:
        node.update_kwarg("is_causal", True)
