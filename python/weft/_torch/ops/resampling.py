"""`interpolate` and `grid_sample`: the places at which eager's kernels sample an image.

A coordinate's last bit can choose the pixel, so each is rounded where those kernels round it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._sympy.functions import IntTrueDiv

from weft._torch.ops.table import Op, Unsupported, translates
from weft._torch.program import Operand, Value, compute_type
from weft._torch.sizes import Shape, Size, dense_order, maximum, minimum, plain, strides_of

# The mode of each op that resizes.
MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], "linear"),
    "upsample_bicubic2d": "cubic",
}


def _ratio(a: Size, b: Size) -> Operand:
    return a / b if isinstance(a, int) and isinstance(b, int) else plain(IntTrueDiv(a, b))


def _step(before: Size, after: Size, factor: float | None, align_corners: bool) -> Operand:
    """The distance between neighbouring samples, in pixels of the input."""
    if align_corners:
        return _ratio((before - 1) * minimum(after - 1, 1), maximum(after - 1, 1))
    return 1 / factor if factor is not None and factor > 0 else _ratio(before, after)


def _places(op: Op, mode: str, source: Shape, target: Shape, settings: Sequence[Any]) -> list[Value | None]:
    """For each axis that is resized, where in `source` the pixels of `target` lie."""
    is_nearest, rank = mode.startswith("nearest"), len(source)
    if not (op.dtype.is_floating_point or (is_nearest and op.dtype == torch.uint8)) or 0 in (*source[1:], *target[1:]):
        raise Unsupported("an empty image, or resizing of integers")
    align_corners, *factors = (False, *settings) if is_nearest else settings

    def along(axis: int, factor: float | None) -> Value:
        place = op.program.iota(target[axis], axis, rank).to(torch.float32 if is_nearest else compute_type(op.dtype))
        step = _step(source[axis], target[axis], factor, align_corners)
        if is_nearest:
            return (place if mode == "nearest" else place + 0.5).apply("multiply", step).to(torch.int64)
        if align_corners:
            return place.apply("multiply", step)
        place = (place + 0.5).fma(step, -0.5)
        return place.apply("maximum", 0) if mode == "linear" else place

    def is_kept(axis: int) -> bool:
        return axis < 2 or (mode == "linear" and not op.on_gpu and source[axis] == target[axis])

    factors = [None, None, *factors, None, None, None]
    return [None if is_kept(axis) else along(axis, factors[axis]) for axis in range(rank)]


def _doubled(x: Value, places: Sequence[Value | None]) -> Value:
    """Along an axis that it keeps, the CPU's kernel takes each pixel twice, once with a weight of zero."""
    return x.fma(0, x) if any(place is None for place in places[2:]) else x


def _resizes(name: str, mode: str) -> None:
    kind = mode.removesuffix("-exact")

    @translates(f"{name}.default")
    def resize(op: Op, x: Value, size: Any, *settings: Any) -> Value:
        places = _places(op, mode, x.shape, op.shape, settings)
        return _doubled(x, places).derive("interpolate", places, mode=kind, shape=op.shape)

    @translates(f"{name}_backward.default")
    def resize_backward(op: Op, grad: Value, size: Any, input_size: Any, *settings: Any) -> Value:
        if torch.are_deterministic_algorithms_enabled():
            raise Unsupported("deterministic algorithms are on")
        places = _places(op, mode, op.shape, grad.shape, settings)
        # The sums are row-major, so the axes go in the order of the result's memory.
        order = dense_order(op.shape, strides_of(op.traced)) or range(grad.rank)
        shape = [op.shape[axis] for axis in order]
        stored = [place if (place := places[axis]) is None else place.permute(order) for axis in order]
        sums = _doubled(grad, places).permute(order).derive("splat", stored, shape, mode=kind, shape=shape)
        return sums.permute([order.index(axis) for axis in range(grad.rank)])


for _name, _mode in MODES.items():
    _resizes(_name, _mode)


@translates("grid_sampler_2d.default")
def grid_sample(op: Op, image: Value, grid: Value, interpolation: int, padding: int, align_corners: bool) -> Value:
    mode = ["linear", "nearest", "cubic"][interpolation]
    edge = ["zero", "border", "reflect" if align_corners else "symmetric"][padding]
    places = []
    for coordinate, extent in zip((1, 0), image.shape[2:]):
        shifted = grid.slice(3, coordinate, 1).permute([0, 3, 1, 2]).widen() + 1
        place = shifted * _ratio(extent - 1, 2) if align_corners else shifted.fma(_ratio(extent, 2), -0.5)
        if op.on_gpu and (mode, edge) == ("linear", "zero"):
            # The GPU's kernel skips a corner outside, where the CPU's multiplies zero by a weight that may be NaN.
            place = place.where(place.apply("abs") < math.inf, -2)
        places.append(place)
    return image.derive("interpolate", [None, None, *places], mode=mode, edge=edge, shape=op.shape)
