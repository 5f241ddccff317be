"""Spells `flex_attention` out as a matmul, the score function, the mask, a softmax and a matmul.

The compiler makes one pass of that form. This runs after partitioning, so the backward pass stays one op of PyTorch's.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from weft._torch.editing import ALIASES, insert, redefine
from weft._torch.nodes import hints_of, is_number, is_ours, operand, tensors_of, traced
from weft._torch.ops import products
from weft._torch.sizes import Hints, estimate, shape_of

aten = torch.ops.aten

# On scalars, these change nothing.
_VIEWS = *ALIASES, aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.squeeze.default
# These are elementwise or ignore their operand's values, and PyTorch has no tag that says so.
_UNTAGGED = """
    _to_copy convert_element_type clone lift_fresh_copy floor_divide masked_fill where __and__ __or__ __xor__
    __lshift__ __rshift__ rsub full_like ones_like zeros_like new_full new_ones new_zeros
""".split()
# Eager maps the functions with `vmap`, which promotes the operands of these as the scalars that they were traced with.
_PROMOTING = """
    add sub rsub mul div floor_divide remainder fmod pow maximum minimum fmax fmin clamp_min clamp_max
    atan2 hypot copysign bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    __and__ __or__ __xor__ __lshift__ __rshift__
""".split()
_TERM_READERS = "add", "sub", "rsub", "where", "masked_fill"


def inline_flex_attention(module: GraphModule, graph: Graph) -> None:
    for node in list(graph.nodes):
        if isinstance(node.target, HigherOrderOperator) and node.target.name() == "flex_attention":
            arguments: Any = node.args
            functions = [operator.attrgetter(item.target)(module) for item in (arguments[3], arguments[4][-1])]
            tensors = [traced(item) for item in arguments[:3]]
            is_usual = all(is_ours(x) and x.itemsize > 1 and 0 not in shape_of(x) for x in tensors)
            is_usual = is_usual and _has_fitting_values(tensors, hints_of(graph))
            if is_usual and _is_elementwise(functions[0], 5) and _is_elementwise(functions[1], 4):
                _inline(module, node, *functions)


def _has_fitting_values(tensors: Sequence[torch.Tensor], hints: Hints) -> bool:
    """Eager repeats the heads of the values as often as those of the keys. Tracing does not check that they fit."""
    queries, keys, values = (estimate(shape_of(x)[1], hints) for x in tensors)
    return values * (queries // keys) in (1, queries)


def _is_lookup(node: Node) -> bool:
    """Whether it indexes the leading axes of a tensor with scalars."""
    if node.target is aten.select.int:
        return bool(node.args[1] == 0) and isinstance(node.args[2], int)
    indices: Any = node.args[1] if node.target is aten.index.Tensor else [None]
    return all(index is not None and traced(index).dim() == 0 for index in indices)


def _is_elementwise(function: GraphModule, count: int) -> bool:
    """Whether the function, which was traced on `count` scalars and some tables, can take whole tensors for those."""
    varying = set(function.graph.find_nodes(op="placeholder")[:count])
    for node in function.graph.nodes:
        operands = [item for item in node.all_input_nodes if not is_number(item)]
        if node.op == "call_function" and not varying.isdisjoint(operands):
            varying.add(node)
            op = node.target
            is_pointwise = isinstance(op, OpOverload) and (
                torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED or op in _VIEWS
            )
            on_scalars = all(len(tensors_of(x)) == 1 and traced(x).dim() == 0 for x in (node, *operands))
            if not (_is_lookup(node) or (is_pointwise and on_scalars)):
                return False
    return True


def _apply(module: GraphModule, before: Node, function: GraphModule, arguments: Sequence[Node], count: int) -> Any:
    """Copies the function into the graph, and returns what each of its nodes has become."""
    inputs = function.graph.find_nodes(op="placeholder")
    made: dict[Node, Any] = dict(zip(inputs, arguments))
    varying = set(inputs[:count])
    rows: dict[
        Node, tuple[Node, list[Node]]
    ] = {}  # the table and the indices of a lookup that a later one goes on with
    for node in function.graph.nodes:
        if node.op == "get_attr":
            name = f"_constant_of_{before.name}_{id(function)}_{node.name}"
            setattr(module, name, operator.attrgetter(node.target)(function))
            with before.graph.inserting_before(before):
                made[node] = before.graph.create_node("get_attr", name)
            made[node].meta.update(node.meta)
        elif node.op == "output":
            (result,) = node.all_input_nodes
            made[node] = made[result]
        elif node.op == "call_function" and varying.isdisjoint(node.all_input_nodes):
            with before.graph.inserting_before(before):
                made[node] = before.graph.node_copy(node, made.__getitem__)
        elif node.op == "call_function":
            varying.add(node)
            if _is_lookup(node):
                table, indices = rows.get(operand(node)) or (made[operand(node)], [])
                if node.target is aten.select.int:
                    place = {"dtype": torch.int64, "device": traced(table).device}
                    indices = [*indices, insert(before, aten.full.default, [], node.args[2], **place)]
                else:
                    indices = [*indices, *map(made.__getitem__, node.args[1])]
                rows[node] = table, indices
                made[node] = None if traced(node).dim() else insert(before, aten.index.Tensor, table, indices)
            elif node.target in _VIEWS:
                made[node] = made[operand(node)]
            else:
                positional, keywords = map_arg((node.args, node.kwargs), made.__getitem__)
                if _name(node) in _PROMOTING:
                    positional = _promoted(before, *positional[:2]) + positional[2:]
                made[node] = insert(before, node.target, *positional, **keywords)
    return made


def _promoted(before: Node, a: Any, b: Any) -> tuple[Any, Any]:
    """A captured scalar widens another scalar, but would not widen the whole tensor that now stands for it."""
    if not all(isinstance(item, Node) and tensors_of(item) for item in (a, b)):
        return a, b
    narrow, wide = torch.result_type(traced(a), traced(b)), torch.promote_types(traced(a).dtype, traced(b).dtype)
    if narrow == wide or narrow.itemsize >= 4:
        return a, b
    a, b = (insert(before, aten._to_copy.default, item, dtype=wide) for item in (a, b))
    return a, b


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def _takes_logarithm(node: Node) -> bool:
    return _name(node) in ("log", "log2", "log10", "log1p")


def _is_term(node: Node) -> bool:
    """Whether it is added or chosen as it is, unlike a slope or a cap."""
    return any(
        _is_term(user) if user.target in _VIEWS or _name(user) == "_to_copy" else _name(user) in _TERM_READERS
        for user in node.users
    )


def _may_give_infinity(node: Node, made: Node | None) -> bool:
    """Whether a node of the score function may exclude keys by itself."""
    if not made or not tensors_of(made) or not traced(made).is_floating_point():
        return False
    if node.op == "placeholder":
        return traced(made).dim() == 0 and _is_term(node)
    varies_by_key = shape_of(traced(made))[-1:] not in ((), (1,))
    reads_bias = node.op == "get_attr" or (_is_lookup(node) and (varies_by_key or _is_term(node)))
    numbers = (*node.args, *node.kwargs.values())
    return reads_bias or _takes_logarithm(node) or any(isinstance(x, float) and abs(x) > 1e38 for x in numbers)


def _excludes_by_score(function: GraphModule) -> bool:
    """Whether the score itself, and not only the positions, may decide that a key is excluded."""
    reached = function.graph.find_nodes(op="placeholder")[:1]
    for node in reached:
        reached += (user for user in node.users if user not in reached and tensors_of(user))
    return any(_takes_logarithm(node) or not traced(node).is_floating_point() for node in reached)


def _inline(module: GraphModule, node: Node, score_function: GraphModule, mask_function: GraphModule) -> None:
    arguments: Any = node.args
    q, k, v, _, _, scale, _, score_tables, mask_tables = arguments

    def add(target: Any, *operands: Any, **keywords: Any) -> Node:
        return insert(node, target, *operands, **keywords)

    def modified(scores: Node) -> tuple[Node, dict[Node, Node]]:
        made = _apply(module, node, score_function, [scores, *places, *score_tables], 5)
        return add(aten._to_copy.default, made[score_function.graph.output_node()], dtype=traced(raw).dtype), made

    raw = add(aten.mul.Tensor, add(products.attention_scores, q, k), scale)
    shape, device = list(traced(raw).shape), traced(raw).device
    places = [
        add(aten.view.default, add(aten.arange.default, extent, device=device), [extent] + [1] * (3 - axis))
        for axis, extent in enumerate(shape)
    ]
    visible = _apply(module, node, mask_function, [*places, *mask_tables], 4)[mask_function.graph.output_node()]
    scores, made = modified(raw)
    nothing = add(aten.full.default, [], -math.inf, dtype=traced(raw).dtype, device=device)
    scores = add(aten.expand.default, add(aten.where.self, visible, scores, nothing), shape)

    # A query that sees no key gives zeros. A second reader would make the compiler store the scores, so where the
    # positions alone decide, a score of zero stands in for them.
    if any(_may_give_infinity(*pair) for pair in made.items()):
        zero = add(aten.full.default, [1] * 4, 0, dtype=traced(raw).dtype, device=device)
        probe = scores if _excludes_by_score(score_function) else modified(zero)[0]
        visible = add(aten.bitwise_and.Tensor, visible, add(aten.ne.Scalar, probe, -math.inf))
    results = [
        add(products.attention_result, scores, v, visible),
        add(aten.div.Tensor, add(aten.logsumexp.default, scores, [-1]), math.log(2)),
        add(aten.div.Tensor, add(aten.amax.default, scores, [-1]), math.log(2)),
    ]
    for item in list(node.users):
        position: Any = item.args[1]
        redefine(item, aten._to_copy.default, results[position], dtype=traced(item).dtype)  # for the traced strides
    node.graph.erase_node(node)
