"""Special functions: the complementary and inverse error functions, and those of gamma."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, map_op
from cancho_gpu.arrays.derivatives import elementwise_derivative
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.elementwise import in_wide_floats
from cancho_gpu.ir.types import F64
from cancho_gpu.ops.arithmetic import copysign
from cancho_gpu.ops.trigonometry import sine_of_half_turns

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0
_ERFC_END = 26.0  # beyond it, erfc is below f64's normal numbers
_ASYMPTOTIC = 8  # from here on, the series over these Bernoulli numbers serve
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule. The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial that meets `function` at Chebyshev's points, over its range mapped to ±1."""
    interpolate, exact = np.polynomial.Chebyshev.interpolate, np.vectorize(function)
    series = interpolate(exact, degree, [low, high])
    series += interpolate(lambda x: exact(x) - series(x), degree, [low, high])  # its rounding error
    return [float(each) for each in np.polynomial.chebyshev.cheb2poly(series.coef)]


def _fitted(function: Callable[[float], float], x: Array, low: float, high: float) -> Array:
    """A smooth function, from the standard library's, for x within a range."""
    coefficients = _fit(function, low, high, 23 if x._node.dtype is F64 else 11)
    return _polynomial((x - (low + high) / 2) * (2 / (high - low)), coefficients)


def _scaled_erfc(t: float) -> float:
    """erfc(x) exp(x²) / t, where t is 3 / (3 + x)."""
    x = 3 / t - 3
    head = round(x * 1024) / 1024  # whose square is exact
    return math.erfc(x) * math.exp(head * head) * math.exp((x - head) * (x + head)) / t


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g * -_ERF_SLOPE * hlo.exponential(-x * x))
def erfc(x: Array) -> Array:
    """1 - erf(x), accurate where that is small"""
    size = hlo.minimum(x, _ERFC_END + 2)
    t, square = 3 / (3 + size), size * size
    decay = hlo.exponential(-square) * (1 - map_op("fma", size, size, -square))
    tail = _fitted(_scaled_erfc, t, 3 / (3 + _ERFC_END), 1) * t * decay
    return hlo.select(x < 0.5, 1 - hlo.erf(x), tail)


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g / _ERF_SLOPE * hlo.exponential(y * y))
def erfinv(x: Array) -> Array:
    """The inverse of the error function"""
    size = abs(x)
    # Winitzki's approximation has two digits, and each of Halley's steps triples them.
    depth = -hlo.select(size < 0.5, hlo.log_plus_one(-x * x), hlo.log((1 - size) * (1 + size)))
    shift = 2 / (math.pi * 0.147) - depth * 0.5
    y = hlo.sqrt(depth / 0.147 / (hlo.sqrt(shift * shift + depth / 0.147) + shift))
    for _ in range(3 if x._node.dtype is F64 else 2):
        error = hlo.select(size < 0.5, hlo.erf(y) - size, 1 - size - erfc(y))
        y = y - error / (hlo.exponential(-y * y) * _ERF_SLOPE + y * error)
    return copysign(hlo.select(size == 1, math.inf, y), x)


def _lgamma_over_its_roots(log_x: float) -> float:
    x = math.exp(log_x)
    return math.lgamma(x) / ((x - 1) * (x - 2))


def _lgamma_of_positive(x: Array) -> Array:
    log_x, is_small = hlo.log(x), x < 1  # lgamma(x) is lgamma(x + 1) - log(x)
    place = hlo.select(is_small, hlo.log_plus_one(x), log_x)
    roots = (x - 1) * hlo.select(is_small, x, x - 2)
    near = _fitted(_lgamma_over_its_roots, place, -0.2, math.log(_ASYMPTOTIC)) * roots
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    far = (x - 0.5) * (log_x - 1) + (math.log(2 * math.pi) - 1) / 2
    far = far + _polynomial(1 / (x * x), terms) / x
    return hlo.select(x < _ASYMPTOTIC, hlo.select(is_small, near - log_x, near), far)


@operator
@in_wide_floats
def digamma(x: Array) -> Array:
    """The derivative of `lgamma`"""
    positive = hlo.select(x < 0, 1 - x, x)
    far = positive + _ASYMPTOTIC
    terms = [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]
    inverse_square = 1 / (far * far)
    total = hlo.log(far) - 0.5 / far - _polynomial(inverse_square, terms) * inverse_square
    for step in reversed(range(_ASYMPTOTIC)):
        total = total - 1 / (positive + step if step else positive)
    angle = hlo.select(x < 0, x - hlo.round_nearest_even(x), 0.5) * math.pi
    reflected = hlo.select(angle == 0, math.nan, total - math.pi / hlo.tan(angle))
    return hlo.select(x < 0, reflected, total)


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g * digamma(x))
def lgamma(x: Array) -> Array:
    """log |Γ(x)|"""
    direct = _lgamma_of_positive(abs(x))
    reflected = hlo.log(math.pi / abs(sine_of_half_turns(x))) - hlo.log(-x) - direct
    is_pole = (x <= 0) & (x == hlo.floor(x))
    return hlo.select(is_pole, math.inf, hlo.select(x < 0, reflected, direct))
