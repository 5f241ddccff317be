"""Writes the straight-line Python function that carries a plan out."""

import operator
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.utils._sympy.printers import PythonPrinter

from weft._torch import runtime
from weft._torch.bad_indices import losing_nan, traced_function
from weft._torch.executable import Executable
from weft._torch.nodes import is_item, is_number, numbers_in, obstacle, operand, stored_layout, traced
from weft._torch.ops.products import FLEX
from weft._torch.options import Options
from weft._torch.program import Program, scalar_type
from weft._torch.regions import Plan
from weft._torch.sizes import estimate, plain, shape_of, strides_of
from weft._torch.translate import Region, translate

aten = torch.ops.aten

# These take microseconds less than a call through `torch.ops`.
_SHORTCUTS: dict[Any, Any] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.convolution.default: torch.convolution,
}


def specialize(plan: Plan, region: Region, options: Options) -> tuple[Program, runtime.Specialization]:
    def describe(key: Any) -> runtime.Layout:
        if not isinstance(key, Node):
            return runtime.layout(scalar_type(key), True, (), ())
        dtype, *sizes = stored_layout(traced(key))
        shape, strides = ([estimate(n, plan.hints) for n in numbers] for numbers in sizes)
        return runtime.layout(dtype, traced(key).device.type == "cpu", shape, strides)

    program = translate(region, plan.hints, plan.in_place)
    layouts = tuple(map(describe, [*program.inputs, *region.outputs, *region.updates]))
    sizes = tuple(estimate(size, plan.hints) for size in program.symbols)
    known = all(size.free_symbols <= plan.hints.keys() for size in program.symbols)
    # A library would store the scores of `flex_attention`.
    library = not options.batch_invariant and not any(node.target in FLEX for node in region.nodes)
    return program, runtime.Specialization(program.source(), region.device, options, layouts, sizes, known, library)


class Wrapper:
    def __init__(self, module: GraphModule, plan: Plan, *, options: Options, any_strides: bool) -> None:
        """With `any_strides`, no guard sees to it that the inputs have the strides that they were traced with."""
        self.programs: list[runtime.Specialization] = []
        self._plan, self._options = plan, options
        self._constants: dict[str, Any] = {}
        self._allocators: dict[torch.device, str] = {}
        self._label, self._losing_nan = traced_function(), losing_nan(plan.graph)
        self._names: dict[Node, str] = {}
        self._lines: list[str] = []
        self._last_use: dict[str, int] = {}  # the line after which each variable can go
        # Lines that are kept only if something relies on them.
        self._optional: dict[int, Any] = {}
        self._relied_on: set[Any] = set()
        self._numbers: dict[sympy.Basic, sympy.Symbol] = {}

        inputs = plan.graph.find_nodes(op="placeholder")
        self._lines += [f"[{', '.join(map(self._define, inputs))}] = arguments", "arguments.clear()"]
        for node in sorted(inputs, key=lambda node: not is_number(node)):
            self._read_numbers(node)
        for node in inputs if any_strides else ():
            self._conform(node)
        for node in plan.graph.find_nodes(op="get_attr"):
            if node.users:
                self._names[node] = self._constant(operator.attrgetter(node.target)(module))
        with runtime.compiling() as start:
            for step in plan.steps:
                self._run(step, start) if isinstance(step, Region) else self._call(step)
        results = plan.graph.output_node().args[0]
        self._results = self._argument(list(results) if isinstance(results, tuple) else results, fresh=True)

    def build(self, capture_obstacle: str | None) -> Executable:
        dying: dict[int, list[str]] = {}
        for name, number in self._last_use.items():
            dying.setdefault(number, []).append(name)
        body = []
        for number, line in enumerate(self._lines):
            if number not in self._optional or self._optional[number] in self._relied_on:
                body.append(line)
            if number in dying:
                body.append(f"del {', '.join(dying[number])}")
        source = "\n    ".join(["def call(arguments):", *body, f"return {self._results}"])
        if os.environ.get("WEFT_DEBUG") in ("2", "3"):
            print(source, file=sys.stderr)
        allocators = (f"empty{i} = allocator({device})\n" for i, device in enumerate(self._allocators.values()))
        return Executable("".join([*allocators, source]), self._constants, capture_obstacle)

    # Expressions. Each is for the line that is added next.

    def _define(self, node: Node) -> str:
        self._names[node] = f"t{len(self._names)}"
        self._last_use[self._names[node]] = max(len(self._lines), 1)
        return self._names[node]

    def _variable(self, node: Node) -> str:
        name = self._names[node]
        if name in self._last_use:
            self._last_use[name] = len(self._lines)
        return name

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _number(self, number: Any) -> str:
        number = plain(number)
        if not isinstance(number, sympy.Basic):
            return str(number) if isinstance(number, int) else self._constant(number)
        # A backward graph may be given a product of sizes, and not its factors.
        bound = all(symbol in self._numbers for symbol in number.free_symbols)
        number = number.xreplace(self._numbers) if bound else number.subs(self._numbers, simultaneous=True)
        self._relied_on |= number.free_symbols
        return str(PythonPrinter().doprint(number))

    def _tuple(self, numbers: Iterable[Any]) -> str:
        return f"({''.join(f'{self._number(number)}, ' for number in numbers)})"

    def _argument(self, item: Any, fresh: bool = False) -> str:
        """With `fresh`, a view is a new object even if it changes nothing."""
        if isinstance(item, list | tuple):
            items = "".join(f"{self._argument(element, fresh)}, " for element in item)
            return f"[{items}]" if isinstance(item, list) else f"({items})"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{self._constant(k)}: {self._argument(v)}' for k, v in item.items())}}}"
        if not isinstance(item, Node):
            return "None" if item is None else self._number(item)
        if item in self._plan.known:
            return self._number(traced(item))
        root = self._plan.root(item)
        if root is item:
            return self._variable(item)
        tensor, base = traced(item), traced(root)
        shape, strides = shape_of(tensor), strides_of(tensor)
        unit = min(tensor.itemsize, base.itemsize)
        start, base_start = (plain(x.storage_offset()) * (x.itemsize // unit) for x in (tensor, base))
        offset = start - base_start
        text = self._unconjugated(root)
        if (tensor.dtype, shape, strides, offset) != (base.dtype, shape_of(base), strides_of(base), 0):
            self._relied_on.add(root)
            layout = f"{self._tuple(shape)}, {self._tuple(strides)}, {self._number(offset)}"
            if tensor.dtype == base.dtype:
                text = f"view({text}, {layout})"
            else:
                text = f"retype({text}, {self._constant(tensor.dtype)}, {layout})"
        elif fresh:
            text += ".detach()"
        return f"{text}.conj()" if tensor.is_conj() else text

    def _unconjugated(self, node: Node) -> str:
        """The tensor as it lies in memory. A gradient may be a lazy conjugate where the traced one was not."""
        tensor, text = traced(node), self._variable(node)
        return f"{text}{'.conj()' if tensor.is_conj() else ''}.resolve_conj()" if tensor.is_complex() else text

    # Statements

    def _read_numbers(self, node: Node) -> None:
        for number, suffix in numbers_in(traced(node)):
            expression = plain(number)
            if (
                isinstance(expression, sympy.Basic)
                and expression not in self._numbers
                and not expression.free_symbols <= self._numbers.keys()
            ):
                symbol = sympy.Symbol(f"n{len(self._numbers)}", **{"integer": True} if expression.is_integer else {})
                self._numbers[expression] = self._optional[len(self._lines)] = symbol
                self._lines.append(f"{symbol} = {self._variable(node)}{suffix}")

    def _conform(self, node: Node) -> None:
        tensor = traced(node)
        if isinstance(tensor, torch.Tensor) and tensor.dim() and not obstacle(tensor, allow_complex=True):
            name, strides = self._variable(node), self._tuple(strides_of(tensor))
            self._optional[len(self._lines)] = node
            self._lines.append(f"if {name}.stride() != {strides}: {name} = conform({name}, {strides})")

    def _call(self, node: Node) -> None:
        if is_item(node) and operand(node) in self._plan.reads:  # a result that was not asked for
            text = "None"
        elif is_item(node):
            text = f"{self._argument(node.args[0])}[{self._argument(node.args[1])}]"
        else:
            arguments = [
                *map(self._argument, node.args),
                *([f"**{self._argument(node.kwargs)}"] if node.kwargs else []),
            ]
            text = f"{self._constant(_SHORTCUTS.get(node.target, node.target))}({', '.join(arguments)})"
        self._lines.append(f"{self._define(node)} = {text}")
        self._read_numbers(node)
        self._conform(node)

    def _run(self, region: Region, start: Callable[[runtime.Specialization], None]) -> None:
        program, specialization = specialize(self._plan, region, self._options)
        traps = not self._losing_nan.isdisjoint([*region.outputs, *region.renamed, *region.updates.values()])
        specialization = replace(specialization, label=self._label, traps=traps)
        function = self._constant(specialization)
        self.programs.append(specialization)
        start(specialization)

        if region.device not in self._allocators:
            self._allocators[region.device] = self._constant(region.device)
        empty = f"empty{list(self._allocators).index(region.device)}"
        for node in region.outputs:
            tensor = traced(node)
            layout = (
                f"{self._tuple(shape_of(tensor))}, {self._tuple(strides_of(tensor))}, {self._constant(tensor.dtype)}"
            )
            self._lines.append(f"{self._define(node)} = {empty}({layout})")
        self._relied_on.update(region.updates)  # a program adapts to other strides, but views of what it leaves do not
        keys = [*program.inputs, *region.outputs, *region.updates, *program.symbols]
        arguments = [self._tensor(key) if isinstance(key, Node) else self._scalar(key) for key in keys]
        self._lines.append(f"{function}({', '.join(arguments)})")
        for node, holder in region.renamed.items():
            tensor = traced(node)
            if shape_of(tensor) == shape_of(traced(holder)):
                self._names[node] = self._names[holder]
            else:
                layout = f"{self._tuple(shape_of(tensor))}, {self._tuple(strides_of(tensor))}"
                self._lines.append(f"{self._define(node)} = view({self._variable(holder)}, {layout}, 0)")

    def _tensor(self, node: Node) -> str:
        return f"as_real({self._unconjugated(node)})" if traced(node).is_complex() else self._variable(node)

    def _scalar(self, number: sympy.Basic) -> str:
        text = self._number(number)
        return f"float({text})" if scalar_type(number) == torch.float64 else text
