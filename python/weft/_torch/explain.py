"""Shows what Weft makes of a function."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from weft._torch.backend import compile_module
from weft._torch.bodies import RUNNERS
from weft._torch.mutations import window
from weft._torch.nodes import is_item, is_number
from weft._torch.options import parse_options
from weft._torch.regions import Plan
from weft._torch.translate import Region
from weft._torch.wrapper import Wrapper


@dataclass(frozen=True)
class Program:
    """One region of a graph."""

    name: str  # starts with "inference", "forward" or "backward"
    ops: list[str]  # the ATen ops in it, without the views
    source: str  # its .weft text
    sizes: dict[str, int]  # the traced value of each symbol in that text
    report: dict[str, Any]  # as from `weft-opt --emit=report`
    calls: int = 1  # how many regions are this program, counting each body of a loop or a nested region once

    @property
    def kernels(self) -> list[dict[str, Any]]:
        return list(self.report["kernels"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for weft-bench, weft-opt and weft-run."""
        dims = "".join(f" --dim {name}={value}" for name, value in self.sizes.items())
        Path(path).write_text((f"// Traced with{dims}\n" if dims else "") + self.source)


@dataclass(frozen=True)
class Fallback:
    """An op that is left to PyTorch."""

    op: str
    reason: str


@dataclass
class Explanation:
    programs: list[Program] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    @property
    def kernels(self) -> list[dict[str, Any]]:
        """The report of each launch."""
        return [kernel for program in self.programs for kernel in program.kernels * program.calls]

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes each program into `folder`, under its name."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = [Path(folder, f"{program.name}.weft") for program in self.programs]
        for program, path in zip(self.programs, paths):
            program.save(path)
        return paths

    def __str__(self) -> str:
        lines = [f"kernels: {len(self.kernels)}, ops left to PyTorch: {len(self.fallbacks)}"]
        for program in self.programs:
            ops = ", ".join(_times(*item) for item in Counter(program.ops).items())
            lines.append(f"{_times(program.name, program.calls)}: {ops}")
            for kernel in program.kernels:
                lines.append(
                    f"  kernel: grid {kernel['grid']}, block {kernel['block']}, {kernel['shared_bytes']} shared bytes"
                )
            lines += [f"  cut at {cut['at']}: {cut['reason']}" for cut in program.report["cuts"]]
        lines += [f"PyTorch: {_times(item.op, n)}: {item.reason}" for item, n in Counter(self.fallbacks).items()]
        return "\n".join(lines)


def _times(name: str, count: int) -> str:
    return name if count == 1 else f"{name} x{count}"


def _name(target: Any) -> str:
    return (
        str(target) if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else str(target.__name__)
    )


def explain(
    function: Callable[..., Any], *, dynamic: bool | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Explanation]:
    """`explain(function)(*inputs)` compiles and runs `function`, and describes its forward and backward passes.

    Like `torch._dynamo.explain`, it resets the caches of `torch.compile`.
    """

    def run(*arguments: Any, **keywords: Any) -> Explanation:
        programs: dict[str, Program] = {}
        fallbacks: list[Fallback] = []

        def observe(kind: str, plan: Plan, wrapper: Wrapper) -> None:
            for region, made in zip([step for step in plan.steps if isinstance(step, Region)], wrapper.programs):
                if known := programs.get(made.source):
                    programs[made.source] = dataclasses.replace(known, calls=known.calls + 1)
                    continue
                ops = [_name(node.target) for node in region.nodes if not plan.is_view(node) and not is_item(node)]
                sizes = {f"n{i}": size for i, size in enumerate(made.sizes)}
                programs[made.source] = Program(f"{kind}_{len(programs)}", ops, made.source, sizes, made.report())
            for node, reason in plan.reasons.items():
                is_arithmetic = is_number(node) and all(map(is_number, node.all_input_nodes))
                if not (is_item(node) or is_arithmetic or node.target in (*RUNNERS, window, torch.empty_strided)):
                    fallbacks.append(Fallback(_name(node.target), reason))

        def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_module(module, inputs, parse_options(None, options), observe)

        torch.compiler.reset()
        try:
            torch.compile(function, backend=backend, dynamic=dynamic)(*arguments, **keywords)
        finally:
            torch.compiler.reset()
        return Explanation(list(programs.values()), fallbacks)

    return run
