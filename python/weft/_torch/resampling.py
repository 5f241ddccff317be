"""Keeps `interpolate` and `grid_sample` whole while PyTorch traces, and settles what needs a guard or the strides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false

from weft._torch.ops.resampling import MODES
from weft._torch.sizes import plain

aten = torch.ops.aten


def _evident_factor(x: Tensor, size: Sequence[int], axis: int, factor: float, exact: bool) -> float:
    """Some of eager's kernels take the factor for 1 or 2 if the size comes out so."""
    has_shortcut = len(size) == 2 if x.is_cuda else len(size) > 1 and not exact
    for multiple in ([1] if x.is_cuda else [1, 2]) if has_shortcut else []:
        if multiple < factor < multiple + 1 and guard_or_false(size[axis] == multiple * x.shape[2 + axis]):
            has_inner_channels = x.movedim(1, -1).is_contiguous() and x.shape[1] > 3
            return multiple if x.is_cuda or has_inner_channels or (len(size) == 2 and sum(size) <= 128) else factor
    return factor


def _resize(op: Any, mode: str, x: Tensor, size: Sequence[int], *settings: Any) -> Any:
    """Calls `op` again with arguments that its translation can take at face value, unless these are such."""
    if x.dim() != len(size) + 2 or not (x.is_floating_point() or mode.startswith("nearest")):
        return NotImplemented
    layout, given = suggest_memory_format(x), [*map(plain, size), *settings]
    if mode.startswith("nearest"):
        settings = tuple(f and _evident_factor(x, size, axis, f, mode != "nearest") for axis, f in enumerate(settings))
        if not guard_or_false(x.shape[0] > 0):  # PyTorch cannot trace the whole op on a batch that may be empty
            return decomposition_table[op](x, size, *settings)
    elif x.is_cuda and all(guard_or_false(before == after) for before, after in zip(x.shape[2:], size)):
        return x.clone(memory_format=layout)
    elif not x.is_cuda and mode == "linear":
        size = [before if guard_or_false(before == after) else after for before, after in zip(x.shape[2:], size)]
    if layout != torch.contiguous_format:
        # PyTorch would trace an image with few channels as contiguous on a GPU, where eager keeps its layout.
        return op(x.clone(memory_format=torch.contiguous_format), size, *settings).contiguous(memory_format=layout)
    return NotImplemented if given == [*map(plain, size), *settings] else op(x, size, *settings)


def _with_size(op: Callable[..., Tensor], x: Tensor, size: Sequence[int] | None, *arguments: Any) -> Tensor:
    """The overload that takes either a size or factors. Autocast acts only on the other."""
    *settings, factors = arguments
    torch._check(
        (size is None) != (factors is None), lambda: "Must specify exactly one of output_size and scale_factors"
    )
    if size is None:
        size = [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in zip(x.shape[2:], factors, strict=True)]
    return op(x, size, *settings, *(factors or ()))


def _traced_gradient(grad: Tensor, size: Sequence[int], input_size: Sequence[int], *_: Any) -> Tensor:
    """PyTorch's own rules for these results are mostly in C++, and cannot take symbolic sizes."""
    return torch.empty(input_size, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


RESIZES: dict[Any, Callable[..., Any]] = {}
for _name, _mode in MODES.items():
    _packet, _gradient = getattr(aten, _name), getattr(aten, f"{_name}_backward").default
    RESIZES[_packet.default] = functools.partial(_resize, _packet.default, _mode)
    RESIZES[_packet.vec] = functools.partial(_with_size, _packet.default)
    if DispatchKey.Meta not in _gradient.py_kernels:
        _gradient.py_impl(DispatchKey.Meta)(_traced_gradient)


def grid_sample(image: Tensor, grid: Tensor, *settings: Any) -> Any:
    """Eager's result is contiguous, but the traced one would follow the operands."""
    if image.is_contiguous() and grid.is_contiguous():
        return NotImplemented
    return aten.grid_sampler_2d(image.contiguous(), grid.contiguous(), *settings)
