"""Changes to the traced graph, made before it is cut into a forward and a backward pass."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from weft._torch import contractions, operators
from weft._torch.editing import ALIASES, insert, redefine, sizes_of
from weft._torch.layouts import prefer_channels_last
from weft._torch.nodes import has_effect, hints_of, is_item, is_ours, named_arguments, operand, tensors_of, traced
from weft._torch.ops import networks, reductions, windows
from weft._torch.ops.table import translation_of
from weft._torch.options import Options
from weft._torch.program import compute_type
from weft._torch.sizes import dense_order, estimate, plain, shape_of, strides_of

aten = torch.ops.aten

_DISTRIBUTIONS = {
    aten.rand.default: "uniform",
    aten.rand_like.default: "uniform",
    aten.randn.default: "normal",
    aten.randn_like.default: "normal",
}
_INTEGER_DRAWS = aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype
_POOLS = {
    aten.max_pool2d_with_indices.default: (2, aten.max_pool2d_with_indices_backward.default),
    aten.max_pool3d_with_indices.default: (3, aten.max_pool3d_with_indices_backward.default),
}
_PADDED = aten.mm.default, aten.bmm.default, aten.addmm.default
# cuBLAS is several times slower on rows that do not start at multiples of 16 bytes. Padding them costs about as much as
# this many slow multiply-adds for each element that is copied, and this many for the launches.
_PADDING_COST_EACH, _PADDING_COST = 128, 10**9


class Rewriter:
    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._hints = hints_of(graph)
        self._seeds: dict[torch.device, Node] = {}
        self._streams = 0
        self._padded: dict[tuple[Node, tuple[int, ...]], Node] = {}

    def run(self, *, training: bool) -> None:
        rules: dict[Any, Callable[[Node], None]] = {
            **dict.fromkeys(_POOLS, self._pool_with_places),
            **dict.fromkeys(contractions.MATMULS, functools.partial(self._assign_matmul, training=training)),
            aten.convolution.default: self._split_bias,
            aten.convolution_backward.default: self._split_bias_gradient,
        }
        if not self._options.fallback_random:
            rules |= dict.fromkeys(_DISTRIBUTIONS, self._seed_random)
            rules |= dict.fromkeys(_INTEGER_DRAWS, self._seed_integers)
        if training:
            rules[aten._log_softmax.default] = self._split_log_softmax
        else:
            contractions.take_spelled_out_attention(self._graph)
        for node in list(self._graph.nodes):
            if has_effect(node):
                self._padded.clear()
            is_list_op = isinstance(node.target, torch._ops.OpOverload) and node.target.name().startswith(
                "aten::_foreach_"
            )
            if node.target is aten.var_mean.correction and is_ours(traced(operand(node))):
                self._follow_eagers_mean(node)
            if self._options.batch_invariant and node.target in contractions.MATMULS:
                contractions.take(node)
                continue
            rule = self._split_list_op if is_list_op else rules.get(node.target)
            if (
                rule
                and tensors_of(node)
                and all(map(is_ours, tensors_of(node)))
                and not free_unbacked_symbols(tensors_of(node))
            ):
                rule(node)
        prefer_channels_last(self._graph)

    def _split_list_op(self, node: Node) -> None:
        name = str(node.target).split(".")[1].removeprefix("_foreach_")
        packet, has_value = getattr(aten, name, None), name in ("addcmul", "addcdiv")
        if (
            not translation_of(packet)
            or not all(map(is_item, node.users))
            or (has_value and str(node.target).endswith(".Tensor"))
        ):
            return
        for item in list(node.users):
            position: Any = item.args[1]
            arguments = [a[position] if isinstance(a, list | tuple) else a for a in node.args]
            keywords = {"value": arguments.pop()} if has_value and len(arguments) == 4 else node.kwargs
            redefine(item, packet, *arguments, **keywords)
        self._graph.erase_node(node)

    def _seed_random(self, node: Node) -> None:
        self._draw(node, operators.seeded, 1, _DISTRIBUTIONS[node.target])  # type: ignore[index]

    def _seed_integers(self, node: Node) -> None:
        """PyTorch keeps a range that the type cannot hold, which it refuses, and one as wide as a seed's."""
        named = named_arguments(node)
        ends = named.get("low", 0), named["high"]
        low, high = (traced(end) if isinstance(end, Node) else end for end in ends)
        least, most = _whole_numbers(traced(node).dtype)
        conditions = [low < high]
        if traced(node).dtype != torch.int64 or (isinstance(low, int) and isinstance(high, int)):
            conditions += [least <= low, high - 1 <= most, high - low < 2**63]
        if all(map(statically_known_true, conditions)):
            # Compiled autograd may know the range better, and must still draw the same numbers.
            is_wide = not self._hints.is_within(plain(high - low), 1, 2**16)
            self._draw(node, operators.seeded_integers, 2, *ends, is_wide)

    def _draw(self, node: Node, function: Callable[..., Any], streams: int, *parameters: Any) -> None:
        """PyTorch draws one seed for the graph, on the device, so CUDA graph replays and checkpoints behave."""
        result = traced(node)
        if result.device not in self._seeds:
            seed = insert(node, aten.randint.low, -(2**63), 2**63 - 1, [], dtype=torch.int64, device=result.device)
            seed.meta = {"val": traced(seed)}
            self._seeds[result.device] = seed
        named = named_arguments(node)
        shape = named["size"] if "size" in named else sizes_of(operand(node), node)
        arguments = self._streams + 1, *parameters, shape, _order_of(result), result.dtype
        self._streams += streams
        redefine(node, function, self._seeds[result.device], *arguments)

    def _split_log_softmax(self, node: Node) -> None:
        x = operand(node)
        if traced(x).is_floating_point() and traced(x).dim() and 0 not in shape_of(traced(x)):
            statistics = insert(node, networks.softmax_statistics, x, node.args[1], compute_type(traced(x).dtype))
            parts = [insert(node, operator.getitem, statistics, i) for i in range(2)]
            redefine(node, networks.log_softmax_from, x, *parts, traced(node).dtype)

    def _follow_eagers_mean(self, node: Node) -> None:
        """Picks the form of `var_mean` whose mean treats infinities as eager's does.

        A norm's result is NaN either way, so of the norms only the CPU's running statistics need one.
        """
        origin, keywords = str(node.meta.get("original_aten")), dict(node.kwargs)
        if "_norm" not in origin:
            redefine(node, reductions.running_moments, *node.args, **keywords)
        elif "batch_norm" in origin and not traced(operand(node)).is_cuda:
            redefine(node, reductions.summed_moments, *node.args, **keywords)

    def _pool_with_places(self, node: Node) -> None:
        rank, backward = _POOLS[node.target]  # type: ignore[index]
        window = windows.window_of(rank, *node.args[1:5])
        indices = [item for item in node.users if item.args[1] == 1]
        gradients = [user for item in indices for user in _users_through_aliases(item)]
        if (
            not windows.is_small(window)
            or not traced(operand(node)).is_floating_point()
            or math.prod(windows.spans(window)) > 127
            or any(user.target is not backward for user in gradients)
        ):
            return
        maxima = traced(node)[0]
        flat = [setting for axis in window for setting in axis]
        image = sizes_of(operand(node), node, start=maxima.dim() - rank) if gradients else []
        redefine(node, operators.max_pool, node.args[0], flat, named_arguments(node)["ceil_mode"])
        with maxima.fake_mode:
            node.meta["val"] = maxima, maxima.new_empty_strided(maxima.shape, maxima.stride(), dtype=torch.int8)
        for item in indices:
            item.meta["val"] = traced(node)[1]
        for user in gradients:
            redefine(user, operators.max_pool_backward, user.args[0], indices[0], flat, image, _order_of(traced(user)))

    def _split_bias(self, node: Node) -> None:
        """PyTorch adds a convolution's bias in a pass of its own, which Weft can fuse."""
        x, weight, bias, *settings = node.args
        if bias is not None:
            result = traced(node)
            unbiased = insert(node, node.target, x, weight, None, *settings, like=result)
            column = insert(node, aten.view.default, bias, [-1] + [1] * (traced(operand(node, 1)).dim() - 2))
            redefine(node, aten.add.Tensor, unbiased, column)

    def _split_bias_gradient(self, node: Node) -> None:
        mask: Any = node.args[-1]
        if mask[2] and any(mask[:2]):
            node.update_arg(len(node.args) - 1, [*mask[:2], False])
            node.meta["val"] = (*traced(node)[:2], None)
            for item in [item for item in node.users if item.args[1] == 2]:
                redefine(item, aten.sum.dim_IntList, node.args[0], [0, *range(2, traced(operand(node)).dim())])

    def _assign_matmul(self, node: Node, *, training: bool) -> None:
        # In training the backward pass needs the operands in memory, so little would fuse.
        if not training and contractions.is_skinny(node, self._hints):
            contractions.take(node)
        elif node.target in _PADDED and not contractions.is_taken(node):
            self._align_matmul(node)

    def _align_matmul(self, node: Node) -> None:
        *bias, a, b = (operand(node, i) for i in range(len(node.args)))
        left, result = traced(a), traced(node)
        fast = left.dtype in (torch.float16, torch.bfloat16) or (
            left.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        *batch, m, k = shape_of(left)
        n = shape_of(result)[-1]
        more_m, more_k, more_n = (-e % (16 // left.element_size()) if isinstance(e, int) else 0 for e in (m, k, n))
        if strides_of(left)[-1] == 1:
            more_m = 0
        if not fast or not (more_m or more_k or more_n) or any(shape_of(traced(vector)) != (n,) for vector in bias):
            return
        count, m, k, n = (estimate(plain(e), self._hints) for e in (math.prod(batch), m, k, n))
        copied = m * k * bool(more_m or more_k) + k * n * bool(more_k or more_n) + m * n * bool(more_n)
        if count * m * k * n < count * copied * _PADDING_COST_EACH + _PADDING_COST:
            return
        operands = [self._pad(node, vector, [more_n]) for vector in bias]
        operands += [
            self._pad(node, x, [0] * len(batch) + more) for x, more in ((a, [more_m, more_k]), (b, [more_k, more_n]))
        ]
        scales: dict[str, Any] = node.kwargs
        product = insert(node, node.target, *operands, **scales)
        for axis, more, extent in (-2, more_m, m), (-1, more_n, n):
            product = insert(node, aten.slice.Tensor, product, axis, 0, extent) if more else product
        redefine(node, aten.clone.default, product)  # restores the traced strides, and fuses into its readers

    def _pad(self, before: Node, x: Node, more: list[int]) -> Node:
        """Pads beneath any transposes, so that the three products of a layer's training step share their copies."""
        if not any(more):
            return x
        if x.target is aten.t.default:
            return insert(before, x.target, self._pad(before, operand(x), more[::-1]))
        if (x, tuple(more)) not in self._padded:
            tensor = traced(x)
            order = dense_order(shape_of(tensor), strides_of(tensor)) or sorted(
                range(len(more)), key=lambda d: strides_of(tensor)[d] == 1
            )
            with tensor.fake_mode:
                shape = [extent + extra for extent, extra in zip(tensor.shape, more)]
                like = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
            widths = [width for extra in reversed(more) for width in (0, extra)]
            self._padded[x, tuple(more)] = insert(before, aten.constant_pad_nd.default, x, widths, like=like)
            _reduce_from_padded(x, self._padded[x, tuple(more)], more)
        return self._padded[x, tuple(more)]


def _order_of(tensor: torch.Tensor) -> list[int]:
    return dense_order(shape_of(tensor), strides_of(tensor)) or list(range(tensor.dim()))


def _whole_numbers(dtype: torch.dtype) -> tuple[int, int]:
    """The ends of the range in which the type holds every integer."""
    if dtype.is_floating_point:
        most = round(2 / torch.finfo(dtype).eps)
        return -most, most
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _reduce_from_padded(x: Node, padded: Node, more: list[int]) -> None:
    """Later sums of `x`, such as a bias's gradient, read the padded copy, so that `x` itself need not be stored."""
    for user in [user for user in x.users if user.target is aten.sum.dim_IntList and user > padded]:
        part = padded
        for axis in (axis for axis, extra in enumerate(more) if extra):
            part = insert(user, aten.slice.Tensor, part, axis, 0, traced(x).shape[axis])
        user.replace_input_with(x, part)


def _users_through_aliases(node: Node) -> list[Node]:
    return [end for user in node.users for end in (_users_through_aliases(user) if user.target in ALIASES else [user])]
