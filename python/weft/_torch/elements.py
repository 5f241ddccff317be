"""Works out one element of a traced tensor, at a symbolic index, to prove facts about masks."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.fx import Node

from weft._torch.nodes import named_arguments, operand, traced
from weft._torch.sizes import Shape, Size, plain, shape_of

Index: TypeAlias = tuple[Size, ...]
# An integer is a SymPy expression, and a bool or a float is a Python constant. Any of them may be `Unknown`.
Element: TypeAlias = Any

# A float at or below this is tracked, as are 0 and 1. In every type of `_FLOATS`, rounding keeps it so low.
HUGELY_NEGATIVE = -65504.0

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_INTEGERS = torch.int32, torch.int64
_LARGEST_TERM = 2**24  # so that sums of positions do not wrap
_MOST_DEPTH, _MOST_STEPS = 64, 2000  # for each question
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Unknown(NamedTuple):
    """An element about which nothing is known, except that it is the same wherever it is read."""

    node: Node
    position: Index


class Elements:
    """Evaluates elements of a functional graph. `limits` maps some expressions to an extent that they are below."""

    def __init__(self, limits: Mapping[Size, Size]) -> None:
        self._limits = limits
        self._known: dict[tuple[Node, Index], Element] = {}
        self._depth = self._steps = 0
        rules: dict[str, Callable[[Node, Index], Element | None]] = {
            "alias detach clone expand _to_copy": lambda node, index: self._read(node.args[0], index),
            "view _unsafe_view unsqueeze squeeze": self._reshape,
            "permute transpose t": self._permute,
            "slice": self._slice,
            "constant_pad_nd": self._pad,
            "index": self._lookup,
            "arange": self._arange,
            "zeros zeros_like new_zeros": lambda *_: sympy.S.Zero,
            "ones ones_like new_ones": lambda *_: sympy.S.One,
            "full full_like new_full": lambda node, index: self._read(named_arguments(node)["fill_value"], index),
            "scalar_tensor": lambda node, index: self._read(node.args[0], index),
            "add sub": self._add,
            " ".join(_COMPARISONS): self._compare,
            "logical_and bitwise_and": functools.partial(self._connect, decisive=False),
            "logical_or bitwise_or": functools.partial(self._connect, decisive=True),
            "logical_not bitwise_not": self._negate,
            "where": lambda node, index: self._choose(index, *node.args),
            "masked_fill": lambda node, index: self._choose(index, node.args[1], node.args[2], node.args[0]),
            "tril triu": self._triangle,
        }
        self._rules = {f"aten::{name}": rule for names, rule in rules.items() for name in names.split()}

    def at(self, node: Node, index: Index) -> Element:
        """The element of `node`, broadcast to as many axes as `index` has. The index must be in range."""
        self._steps = 0
        return self._read(node, index)

    def _read(self, source: Any, index: Sequence[Size]) -> Element | None:
        """`source` is an argument of an op. Only a number that is not tracked gives None."""
        value = traced(source) if isinstance(source, Node) else source
        if not isinstance(value, torch.Tensor):
            return _number(value)
        places = zip(index[len(index) - value.dim() :], shape_of(value), strict=True)
        key = source, tuple(sympy.sympify(0 if extent == 1 else place) for place, extent in places)
        if key not in self._known:
            found = self._evaluate(*key)
            self._known[key] = Unknown(*key) if found is None else found
        return self._known[key]

    def _evaluate(self, node: Node, index: Index) -> Element | None:
        rule = self._rules.get(node.target._schema.name) if isinstance(node.target, torch._ops.OpOverload) else None
        if not rule or self._depth >= _MOST_DEPTH or self._steps >= _MOST_STEPS:
            return None
        self._steps += 1
        self._depth += 1
        found = rule(node, index)
        self._depth -= 1
        return _cast(found, traced(node).dtype)

    def _reshape(self, node: Node, index: Index) -> Element | None:
        """Only follows a view that adds or drops axes of one element."""
        source, shape = operand(node), _shape(node)
        if traced(source).dtype != traced(node).dtype:
            return None
        if [extent for extent in shape if extent != 1] != [extent for extent in _shape(source) if extent != 1]:
            return None
        places = (place for place, extent in zip(index, shape) if extent != 1)
        return self._read(source, [0 if extent == 1 else next(places) for extent in _shape(source)])

    def _permute(self, node: Node, index: Index) -> Element | None:
        if len(index) < 2:
            return self._read(node.args[0], index)
        arguments, order = named_arguments(node), list(range(len(index)))
        first, second = arguments.get("dim0", 0), arguments.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
        places = {axis % len(index): place for axis, place in zip(arguments.get("dims", order), index)}
        return self._read(node.args[0], [places[axis] for axis in range(len(index))])

    def _slice(self, node: Node, index: Index) -> Element | None:
        arguments, places = named_arguments(node), list(index)
        axis, start = arguments["dim"], _size(arguments["start"] or 0)
        if start.is_negative:
            start += _shape(operand(node))[axis]
        places[axis] = start + index[axis] * _size(arguments["step"])
        return self._read(node.args[0], places) if start.is_nonnegative else None

    def _pad(self, node: Node, index: Index) -> Element | None:
        """Only follows an index that lies before the padding."""
        widths = [_size(width) for width in named_arguments(node)["pad"]]
        for place, extent, before, after in zip(index[::-1], _shape(operand(node))[::-1], widths[::2], widths[1::2]):
            room = _size(extent - self._limits.get(place, place + 1))
            if before != 0 or not (after == 0 or room.is_nonnegative):
                return None
        return self._read(node.args[0], index)

    def _lookup(self, node: Node, index: Index) -> Element | None:
        """Only follows known positions on the leading axes."""
        lookups = named_arguments(node)["indices"]
        if not all(lookup is not None and traced(lookup).dtype in _INTEGERS for lookup in lookups):
            return None
        rank = max(traced(lookup).dim() for lookup in lookups)
        places: list[Any] = [self._read(lookup, index[:rank]) for lookup in lookups]
        if not all(isinstance(place, sympy.Expr) and place.is_nonnegative for place in places):
            return None
        return self._read(node.args[0], [*places, *index[rank:]])

    def _arange(self, node: Node, index: Index) -> Element | None:
        arguments = named_arguments(node)
        start, step = (self._read(arguments.get(name, default), ()) for name, default in (("start", 0), ("step", 1)))
        return start + index[0] * step if _are_integers(start, step) else None

    def _add(self, node: Node, index: Index) -> Element | None:
        if traced(node).dtype not in _INTEGERS or named_arguments(node)["alpha"] != 1:
            return None
        a, b = self._operands(node, index)
        return (a + b if _name(node) == "add" else a - b) if _are_integers(a, b) else None

    def _compare(self, node: Node, index: Index) -> Element | None:
        compare, (a, b) = _COMPARISONS[_name(node)], self._operands(node, index)
        if isinstance(a, Unknown) and a == b:
            dtype = traced(a.node).dtype
            return None if dtype.is_floating_point or dtype.is_complex else compare(0, 0)  # NaN differs from itself
        if _are_integers(a, b):
            outcomes = {compare(sign, 0) for sign in _possible_signs(a - b)}
            return outcomes.pop() if len(outcomes) == 1 else None
        a, b = _cast(a, torch.float64), _cast(b, torch.float64)
        return compare(a, b) if a in (0, 1) and b in (0, 1) else None

    def _connect(self, node: Node, index: Index, *, decisive: bool) -> Element | None:
        """An `and` if False decides the result, and an `or` if True does."""
        if traced(node).dtype != torch.bool:
            return None
        a, b = (_cast(element, torch.bool) for element in self._operands(node, index))
        if a is decisive or b is decisive:
            return decisive
        return b if isinstance(a, bool) else a if isinstance(b, bool) else None

    def _negate(self, node: Node, index: Index) -> Element | None:
        truth = _cast(self._read(node.args[0], index), torch.bool)
        return not truth if isinstance(truth, bool) and traced(node).dtype == torch.bool else None

    def _choose(self, index: Index, condition: Any, if_true: Any, if_false: Any) -> Element | None:
        truth = self._read(condition, index)
        if isinstance(truth, bool):
            return self._read(if_true if truth else if_false, index)
        a, b = self._read(if_true, index), self._read(if_false, index)
        return a if a == b else None

    def _triangle(self, node: Node, index: Index) -> Element | None:
        offset = index[-1] - index[-2] - _size(named_arguments(node)["diagonal"])
        is_kept = offset.is_nonpositive if _name(node) == "tril" else offset.is_nonnegative
        return None if is_kept is None else self._read(node.args[0] if is_kept else 0, index)

    def _operands(self, node: Node, index: Index) -> list[Any]:
        return [self._read(argument, index) for argument in node.args[:2]]


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _shape(node: Node) -> Shape:
    return shape_of(traced(node))


def _size(argument: Any) -> Size:
    return sympy.sympify(plain(traced(argument) if isinstance(argument, Node) else argument))


def _are_integers(*elements: Element) -> bool:
    return all(isinstance(element, sympy.Expr) for element in elements)


def _possible_signs(number: Size) -> list[int]:
    answers = {-1: number.is_negative, 0: number.is_zero, 1: number.is_positive}
    return [sign for sign, answer in answers.items() if answer is not False]


def _number(value: Any) -> Element | None:
    if isinstance(value, bool | float):
        return value
    return _cast(_size(value), torch.int64) if isinstance(value, int | torch.SymInt) else None


def _cast(element: Element | None, dtype: torch.dtype) -> Element | None:
    """The element in that type, or None if it could wrap or if its rounding could matter."""
    if element is None or isinstance(element, Unknown):
        return element if element and traced(element.node).dtype == dtype else None
    if dtype in _INTEGERS and isinstance(element, sympy.Expr):
        if dtype == torch.int32 and element.has(sympy.Mul):
            return None
        is_small = all(abs(term) <= _LARGEST_TERM for term in element.atoms(sympy.Number))
        return element if is_small and all(symbol.is_nonnegative for symbol in element.free_symbols) else None
    number = plain(element)
    if isinstance(number, sympy.Expr):
        return None
    if number in (0, 1):
        return bool(number) if dtype == torch.bool else float(number) if dtype in _FLOATS else _integer(number, dtype)
    return float(number) if dtype in _FLOATS and number <= HUGELY_NEGATIVE else None


def _integer(number: float, dtype: torch.dtype) -> Element | None:
    return sympy.Integer(int(number)) if dtype in _INTEGERS else None
