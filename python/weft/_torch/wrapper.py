"""Writes the straight-line Python function that carries a plan out."""

import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.utils._sympy.printers import PythonPrinter

from weft._torch import runtime
from weft._torch.bad_indices import losing_nan, traced_function
from weft._torch.nodes import is_item, is_number, numbers_in, obstacle, operand, traced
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


def conform(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Gives a tensor the strides it was traced with, which an op or a saved-tensor hook may have changed."""
    if tensor.numel() == 0 or all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides)):
        return tensor
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    result[distinct] = tensor[distinct]
    return result


def specialize(plan: Plan, region: Region, options: Options) -> tuple[Program, runtime.Specialization]:
    def describe(key: Any) -> runtime.Layout:
        if not isinstance(key, Node):
            return runtime.layout(scalar_type(key), True, (), ())
        tensor = traced(key)
        shape, strides = ([estimate(n, plan.hints) for n in sizes] for sizes in (shape_of(tensor), strides_of(tensor)))
        return runtime.layout(tensor.dtype, tensor.device.type == "cpu", shape, strides)

    program = translate(region, plan.hints, plan.in_place)
    layouts = tuple(map(describe, [*program.inputs, *region.outputs, *region.updates]))
    sizes = tuple(estimate(size, plan.hints) for size in program.symbols)
    known = all(size.free_symbols <= plan.hints.keys() for size in program.symbols)
    return program, runtime.Specialization(program.source(), region.device, options, layouts, sizes, known)


class Wrapper:
    def __init__(self, module: GraphModule, plan: Plan, *, options: Options, backward: bool) -> None:
        self.programs: list[runtime.Specialization] = []
        self._plan, self._options = plan, options
        self._globals: dict[str, Any] = {
            "torch": torch,
            "math": math,
            "view": runtime.GUARDS._reinterpret_tensor,
            "conform": conform,
        }
        self._label, self._losing_nan = traced_function(), losing_nan(module.graph)
        self._names: dict[Node, str] = {}
        self._lines: list[str] = []
        self._last_use: dict[str, int] = {}  # the line after which each variable can go
        # Lines that are kept only if something relies on them.
        self._optional: dict[int, Any] = {}
        self._relied_on: set[Any] = set()
        self._numbers: dict[sympy.Basic, sympy.Symbol] = {}
        self._compiling: dict[runtime.Specialization, Future[None]] = {}

        inputs = module.graph.find_nodes(op="placeholder")
        self._lines += [f"[{', '.join(map(self._define, inputs))}] = arguments", "arguments.clear()"]
        for node in sorted(inputs, key=lambda node: not is_number(node)):
            self._read_numbers(node)
        for node in inputs if backward else ():
            self._conform(node)
        for node in module.graph.find_nodes(op="get_attr"):
            self._names[node] = self._constant(operator.attrgetter(node.target)(module))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as self._pool:
            for step in plan.steps:
                self._run(step) if isinstance(step, Region) else self._call(step)
        for compiled in self._compiling.values():
            compiled.result()
        self._results = f"list({self._argument(module.graph.output_node().args[0], fresh=True)})"

    def build(self) -> Callable[[list[Any]], list[Any]]:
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
        exec(compile(source, "<weft>", "exec"), self._globals)
        call: Any = self._globals.pop("call")
        call._boxed_call = True
        return call  # type: ignore[no-any-return]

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
        name = f"c{len(self._globals)}"
        self._globals[name] = value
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
        offset = plain(tensor.storage_offset()) - plain(base.storage_offset())
        text = self._variable(root)
        if (shape, strides, offset) != (shape_of(base), strides_of(base), 0):
            self._relied_on.add(root)
            text = f"view({text}, {self._tuple(shape)}, {self._tuple(strides)}, {self._number(offset)})"
        elif fresh:
            text += ".detach()"
        return text if tensor.dtype == base.dtype else f"{text}.view({self._constant(tensor.dtype)})"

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
        if isinstance(tensor, torch.Tensor) and tensor.dim() and not obstacle(tensor):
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

    def _run(self, region: Region) -> None:
        program, specialization = specialize(self._plan, region, self._options)
        traps = not self._losing_nan.isdisjoint([*region.outputs, *region.renamed, *region.updates.values()])
        specialization = replace(specialization, label=self._label, traps=traps)
        function = self._constant(specialization.function.call)
        self.programs.append(specialization)
        if specialization.representative and specialization not in self._compiling:
            self._compiling[specialization] = self._pool.submit(specialization.compile)

        empty = self._constant(runtime.allocator(region.device))
        for node in region.outputs:
            tensor = traced(node)
            layout = (
                f"{self._tuple(shape_of(tensor))}, {self._tuple(strides_of(tensor))}, {self._constant(tensor.dtype)}"
            )
            self._lines.append(f"{self._define(node)} = {empty}({layout})")
        self._relied_on.update(region.updates)  # a program adapts to other strides, but views of what it leaves do not
        keys = [*program.inputs, *region.outputs, *region.updates, *program.symbols]
        arguments = [self._variable(key) if isinstance(key, Node) else self._scalar(key) for key in keys]
        self._lines.append(f"{function}({', '.join(arguments)})")
        for node, holder in region.renamed.items():
            tensor = traced(node)
            if shape_of(tensor) == shape_of(traced(holder)):
                self._names[node] = self._names[holder]
            else:
                layout = f"{self._tuple(shape_of(tensor))}, {self._tuple(strides_of(tensor))}"
                self._lines.append(f"{self._define(node)} = view({self._variable(holder)}, {layout}, 0)")

    def _scalar(self, number: sympy.Basic) -> str:
        text = self._number(number)
        return f"float({text})" if scalar_type(number) == torch.float64 else text
