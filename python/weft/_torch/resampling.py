"""Decompositions of `interpolate` and `grid_sample` that weigh the same pixels as eager's kernels, in the same way.

A pixel with a weight of zero still matters if it is infinite or NaN, and a coordinate's last bit can choose the pixel.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false

from weft._torch.program import compute_type

aten = torch.ops.aten

Taps: TypeAlias = list[tuple[Tensor, Tensor]]  # the positions that an axis contributes, each with its weight

_CUBIC_SLOPE = -0.75
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _fma(x: Tensor, factor: Any, addend: float) -> Tensor:
    return torch.addcmul(x.new_full((), addend), x, x.new_full((), factor))


def _dot(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    (value, weight), *rest = pairs
    return functools.reduce(lambda total, pair: total.addcmul(*pair), rest, value * weight)


def _cubic_taps(place: Tensor) -> Taps:
    def near(distance: Tensor) -> Tensor:
        return _fma(distance, _CUBIC_SLOPE + 2, -_CUBIC_SLOPE - 3) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return (_fma(distance, _CUBIC_SLOPE, -5 * _CUBIC_SLOPE) * distance + 8 * _CUBIC_SLOPE) * distance + 3

    start = place.floor()
    part = place - start
    return [(start - 1, far(part + 1)), (start, near(part)), (start + 1, near(1 - part)), (start + 2, far(2 - part))]


# Resizing


def _step(before: int, after: int, factor: float | None, align_corners: bool = False) -> float:
    """The distance between neighbouring samples, in pixels of the input."""
    if align_corners:
        return (before - 1) / torch.sym_max(after - 1, 1) * torch.sym_min(after - 1, 1)  # type: ignore[no-any-return]
    return 1 / factor if factor is not None and factor > 0 else before / after


def _pick(x: Tensor, positions: Sequence[Tensor]) -> Tensor:
    return aten._unsafe_index(x, [None, None, *positions])  # type: ignore[no-any-return]


def _column(x: Tensor, size: Sequence[int], axis: int, dtype: torch.dtype) -> Tensor:
    return torch.arange(size[axis], device=x.device).to(dtype).view(-1, *[1] * (len(size) - 1 - axis))


def _is_unchanged(x: Tensor, size: Sequence[int]) -> bool:
    return all(guard_or_false(before == after) for before, after in zip(x.shape[2:], size))


def _is_resizable(x: Tensor, size: Sequence[int]) -> bool:
    return x.dim() == len(size) + 2 and not any(guard_or_false(extent <= 0) for extent in (*x.shape[1:], *size))


def _evident_factor(x: Tensor, size: Sequence[int], axis: int, factor: float, exact: bool) -> float:
    """Some of eager's kernels take the factor for 1 or 2 if the size comes out so."""
    has_shortcut = len(size) == 2 if x.is_cuda else len(size) > 1 and not exact
    for multiple in ([1] if x.is_cuda else [1, 2]) if has_shortcut else []:
        if multiple < factor < multiple + 1 and guard_or_false(size[axis] == multiple * x.shape[2 + axis]):
            has_inner_channels = x.movedim(1, -1).is_contiguous() and x.shape[1] > 3
            return multiple if x.is_cuda or has_inner_channels or (len(size) == 2 and sum(size) <= 128) else factor
    return factor


def _nearest(exact: bool, x: Tensor, size: Sequence[int], *factors: float | None) -> Any:
    if not _is_resizable(x, size) or not (x.is_floating_point() or x.dtype == torch.uint8):
        return NotImplemented
    positions = []
    for axis, (before, factor) in enumerate(zip(x.shape[2:], (*factors, None, None, None))):
        step = _step(before, size[axis], factor and _evident_factor(x, size, axis, factor, exact))
        place = _column(x, size, axis, torch.float32)
        place = (place + 0.5 if exact else place) * step
        positions.append(place.clamp_max(before - 1).long())
    result = _pick(x.to(compute_type(x.dtype)), positions)  # gradients are summed in the wider type
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _smooth(cubic: bool, x: Tensor, size: Sequence[int], align_corners: bool, *factors: float | None) -> Any:
    if not _is_resizable(x, size) or not x.is_floating_point():
        return NotImplemented
    layout = suggest_memory_format(x)
    if x.is_cuda and _is_unchanged(x, size):
        return x.clone(memory_format=layout)
    wide, axes = x.to(compute_type(x.dtype)), []
    for axis, (before, factor) in enumerate(zip(x.shape[2:], (*factors, None, None, None))):
        place, step = _column(x, size, axis, wide.dtype), _step(before, size[axis], factor, align_corners)
        if not x.is_cuda and not cubic and guard_or_false(before == size[axis]):
            axes.append([(place.long(), place.new_ones(())), (place.long(), place.new_zeros(()))])
            continue
        place = place * step if align_corners else _fma(place + 0.5, step, -0.5)
        if cubic:
            taps = _cubic_taps(place)
        else:
            place = place.clamp_min(0)
            start = place.floor()
            taps = [(start, 1 - (place - start)), (start + 1, place - start)]
        axes.append([(position.long().clamp(0, before - 1), weight) for position, weight in taps])

    def blend(*chosen: Tensor) -> Tensor:
        if len(chosen) == len(axes):
            return _pick(wide, chosen)
        return _dot((blend(*chosen, position), weight) for position, weight in axes[len(chosen)])

    return blend().to(x.dtype).contiguous(memory_format=layout)


def _with_size(op: Callable[..., Tensor], x: Tensor, size: Sequence[int] | None, *arguments: Any) -> Tensor:
    """The overload that takes either a size or factors. Autocast acts only on the other."""
    *settings, factors = arguments
    torch._check(
        (size is None) != (factors is None), lambda: "Must specify exactly one of output_size and scale_factors"
    )
    if size is None:
        size = [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in zip(x.shape[2:], factors, strict=True)]
    return op(x, size, *settings, *(factors or ()))


_RESIZES = {
    **{getattr(aten, f"upsample_nearest{rank}d"): functools.partial(_nearest, False) for rank in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{rank}d"): functools.partial(_nearest, True) for rank in (1, 2, 3)},
    aten.upsample_linear1d: functools.partial(_smooth, False),
    aten.upsample_bilinear2d: functools.partial(_smooth, False),
    aten.upsample_trilinear3d: functools.partial(_smooth, False),
    aten.upsample_bicubic2d: functools.partial(_smooth, True),
}
RESIZES: dict[Any, Callable[..., Any]] = {packet.default: resize for packet, resize in _RESIZES.items()}
RESIZES |= {packet.vec: functools.partial(_with_size, packet.default) for packet in _RESIZES}


# Sampling on a grid


def _folded(place: Tensor, extent: int, padding: int, align_corners: bool) -> Tensor:
    """Brings a coordinate into the image, unless that is padded with zeros. NaN becomes 0."""
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION:
        edge, period = (0, 2 * extent - 2) if align_corners else (-0.5, 2 * extent)
        phase = (place - edge).abs().fmod(period)
        place = torch.minimum(phase, period - phase) + edge
    return torch.where(place > 0, place, 0).clamp_max(extent - 1)


def grid_sample(image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    if image.dim() != 4 or grid.dim() != 4 or grid.shape[3] != 2 or grid.shape[0] != image.shape[0]:
        return NotImplemented
    wide, extents = image.to(compute_type(image.dtype)), image.shape[2:]
    batch = torch.arange(image.shape[0], device=image.device).view(-1, 1, 1, 1)
    channel = torch.arange(image.shape[1], device=image.device).view(-1, 1, 1)
    fold = functools.partial(_folded, padding=padding, align_corners=align_corners)

    def read(*places: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels at whole coordinates, or zero, and which of them lie in the image."""
        inside = functools.reduce(operator.and_, ((p >= 0) & (p < n) for p, n in zip(places, extents)))
        pixels = aten._unsafe_index(wide, [batch, channel, *(torch.where(inside, p, 0).long() for p in places)])
        return torch.where(inside, pixels, 0), inside

    shifted = (grid[:, None, :, :, axis].to(wide.dtype) + 1 for axis in (1, 0))
    places = [s * ((n - 1) / 2) if align_corners else _fma(s, n / 2, -0.5) for s, n in zip(shifted, extents)]
    if mode == _BICUBIC:
        rows, columns = ([(fold(p, n), w) for p, w in _cubic_taps(place)] for place, n in zip(places, extents))
        result = _dot((_dot((read(y, x)[0], across) for x, across in columns), down) for y, down in rows)
    elif mode == _NEAREST:
        result = read(*(fold(place, n).round() for place, n in zip(places, extents)))[0]
    else:
        places = [fold(place, n) for place, n in zip(places, extents)]
        rows, columns = ([(p.floor(), 1 - (p - p.floor())), (p.floor() + 1, p - p.floor())] for p in places)
        corners = [(*read(y, x), down * across) for y, down in rows for x, across in columns]
        # The GPU's kernel skips a corner outside, where the CPU's multiplies zero by a weight that may be NaN.
        result = _dot((pixels, torch.where(inside, w, 0) if image.is_cuda else w) for pixels, inside, w in corners)
    return result.to(image.dtype).contiguous()
