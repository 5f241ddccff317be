"""How the translation of an ATen op is declared."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from weft._torch.program import Program
from weft._torch.sizes import Shape


class Unsupported(Exception):
    """Leaves a node to PyTorch, for the reason given."""


@dataclass(frozen=True)
class Op:
    """The node being translated. Each result is afterwards cast, and reshaped or broadcast, to what was traced."""

    program: Program
    traced: Any  # the fake tensor or tensors that it gave
    shape: Shape  # of the first
    dtype: torch.dtype
    on_gpu: bool  # eager's kernels for the GPU and the CPU round in different places
    scalars: tuple[bool, ...]  # which positional arguments are numbers, or tensors of rank 0 on the host
    in_place: bool  # its result is copied back to the input that it started from
    is_large_matmul: bool


@dataclass(frozen=True)
class Translation:
    """Takes an `Op` and the node's arguments."""

    function: Callable[..., Any]
    signature: inspect.Signature
    view: bool  # its results share the memory of its first argument
    cheap: bool  # doing it again costs less than storing its result


# By an op's name, as in "sum", by one overload's, as in "max.dim", or by a function that `rewrites` introduces.
TRANSLATIONS: dict[Any, Translation] = {}

F = TypeVar("F", bound=Callable[..., Any])


def translates(names: str | Callable[..., Any], *, view: bool = False, cheap: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        for key in names.split() if isinstance(names, str) else [names]:
            TRANSLATIONS[key] = Translation(function, inspect.signature(function), view, view or cheap)
        return function

    return register


def translation_of(target: Any) -> Translation | None:
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = str(target).removeprefix("aten.")
        packet = name.rpartition(".")[0] if isinstance(target, torch._ops.OpOverload) else name
        return TRANSLATIONS.get(name) or TRANSLATIONS.get(packet)
    return None if isinstance(target, str) else TRANSLATIONS.get(target)  # An input may be named like an op.
