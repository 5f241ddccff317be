"""Special functions. Each is a closed form, times or plus a smooth function that a Chebyshev series stands for."""

import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor, special
from torch.utils._python_dispatch import _disable_current_modes

from weft._torch.ops.pointwise import arithmetic
from weft._torch.ops.table import Unsupported
from weft._torch.program import Value

Smooth = Callable[[Tensor], Tensor]

_SAMPLES = 96
_NOISE = 1e-15  # of the samples
_HIGHEST_ORDER = 16  # of polygamma; its constants soon overflow f32


def _series(function: Smooth, t: Value) -> Value:
    """`function(t)` on [-1, 1], sampled with PyTorch in f64, with as many terms as the type of `t` resolves."""
    with _disable_current_modes():
        orders = torch.arange(_SAMPLES, dtype=torch.float64, device="cpu")
        cosines = (orders.outer(2 * orders + 1) % (4 * _SAMPLES) * (math.pi / (2 * _SAMPLES))).cos()
        weights: list[float] = (cosines @ function(cosines[1]) * (2 / _SAMPLES)).tolist()
    mean = weights[0] / 2
    least = abs(mean) * max(torch.finfo(t.dtype).eps / 2, _NOISE)
    count = next(n for n in range(_SAMPLES) if max(map(abs, weights[n : n + 3])) < least)
    twice, this, last = t + t, t.like(weights[count - 1]), t.like(0)
    for weight in reversed(weights[1 : count - 1]):  # Clenshaw's recurrence
        this, last = twice.fma(this, weight - last), this
    return t.fma(this, mean - last)


def _on_half_line(function: Smooth, x: Value, middle: float) -> Value:
    """`function(x)` from 0 to infinity, where it must have a limit. `middle` is chosen for a short series."""
    return _series(lambda t: function(middle * (1 + t) / (1 - t)), 1 - 2 * middle / (x + middle))


def _erfcx(x: Value) -> Value:
    size = x.apply("abs")
    result = _on_half_line(lambda x: special.erfcx(x) * (1 + x), size, 3) / (1 + size)
    return ((x * x).apply("exp") * 2 - result).where(x < 0, result)


def _erfinv(x: Value, gap: Value, least_gap: float) -> Value:
    """`gap` is 1 - x * x, which the caller has without cancellation."""
    shift, depth = 4, -gap.apply("log")
    scale = 2 / math.log1p(-math.log(least_gap) / shift)

    def ratio(t: Tensor) -> Tensor:
        depth = shift * ((t + 1) / scale).expm1()
        x = (-(-depth).expm1()).sqrt()
        tail = -special.ndtri((-depth).exp() / (2 + 2 * x)) * math.sqrt(0.5)
        return torch.where(depth < 1, x.erfinv(), tail) / (x * (depth + shift).sqrt())

    series = _series(ratio, (depth * (1 / shift) + 1).apply("log").fma(scale, -1))
    return x * (depth + shift).apply("sqrt") * series.where(gap.ne(0), 1)


def _ndtri(p: Value) -> Value:
    limits = torch.finfo(p.dtype)
    least = max(limits.tiny * limits.eps, sys.float_info.min)  # subnormal samples would be inexact
    return _erfinv(p * 2 - 1, p * 4 * (1 - p), least) * math.sqrt(2)


def _i0e(x: Value) -> Value:
    size = x.apply("abs")
    return _on_half_line(lambda x: special.i0e(x) * (1 + x).sqrt(), size, 5) * (1 + size).apply("rsqrt")


def _i1e(x: Value) -> Value:
    size, finite = x.apply("abs"), x.apply("minimum", 1e30).apply("maximum", -1e30)
    series = _on_half_line(lambda x: special.i1e(x) * (1 + x) ** 1.5 / x, size, 5)
    return series * (finite / (1 + finite.apply("abs"))) * (1 + size).apply("rsqrt")


def _cotangent(x: Value) -> Value:
    """Of pi * x. It is reduced exactly, to the nearest pole or zero."""
    offset = x - x.apply("rint")
    size = offset.apply("abs")
    tangent = (size.apply("minimum", 0.5 - size) * math.pi).apply("tan")
    return (1 / tangent).where(size < 0.25, tangent).apply("copysign", offset)


def _cotangent_derivative(order: int, x: Value) -> Value:
    """Of pi * cot(pi * x). It is a polynomial in the cotangent, with every other power."""
    weights = {1: math.pi}
    for _ in range(order):
        slopes = {power - 1: -math.pi * power * weight for power, weight in weights.items() if power}
        powers = sorted({*slopes, *(power + 2 for power in slopes)})
        weights = {power: slopes.get(power, 0) + slopes.get(power - 2, 0) for power in powers}
    cotangent = _cotangent(x)
    result, *lower = map(x.like, reversed(weights.values()))
    for weight in lower:
        result = result.fma(cotangent * cotangent, weight)
    return result if order % 2 else result * cotangent


def _digamma(x: Value) -> Value:
    a = (1 - x).where(x < 0, x)
    result = (a + 1).apply("log") - 1 / a + _on_half_line(lambda x: special.digamma(x + 1) - x.log1p(), a, 1)
    reflected = (result - _cotangent_derivative(0, x)).where(x.ne(x.apply("rint")), math.nan)
    return reflected.where(x < 0, result)


def _polygamma(order: Value, x: Value) -> Value:
    if order.constant not in range(_HIGHEST_ORDER + 1):
        raise Unsupported(f"an order that is not a constant up to {_HIGHEST_ORDER}")
    if not (n := int(order.constant)):
        return _digamma(x)
    a, factor = x.apply("abs") + (x < 0), math.factorial(n)
    rest = _on_half_line(lambda x: factor * special.zeta(n + 1, x + 1) * (1 + x) ** n, a, 2)
    size = math.prod([1 / a] * (n + 1), start=x.like(factor)) + math.prod([1 / (1 + a)] * n, start=rest)
    if n == 1:
        # Eager rounds pi * x, so the sine is not quite 0 at a pole and the result is finite.
        sine = (x.apply("minimum", 0) * math.pi).apply("sin")
        return (math.pi**2 / (sine * sine) - size).where(x < 0, size)
    result = (-size - _cotangent_derivative(n, x)).where(x < 0, size if n % 2 else -size)
    # Eager's series multiplies infinity by 0, and takes -infinity for a pole.
    return result.where(x < math.inf, math.nan).where(x.ne(-math.inf), math.inf if n % 2 else -math.inf)


arithmetic("special_erfcx", _erfcx)
arithmetic("erfinv", lambda x: _erfinv(x, (1 - x) * (1 + x), torch.finfo(x.dtype).eps))
arithmetic("special_ndtri", _ndtri)
arithmetic("special_i0e", _i0e)
arithmetic("special_i1e", _i1e)
arithmetic("i0 special_modified_bessel_i0", lambda x: _i0e(x) * x.apply("abs").apply("exp"))
arithmetic("special_i1 special_modified_bessel_i1", lambda x: _i1e(x) * x.apply("abs").apply("exp"))
arithmetic("digamma", _digamma)
arithmetic("polygamma", _polygamma)
