"""The inverse circular functions, and the hyperbolic ones."""

from __future__ import annotations

import math

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, Operand
from cancho_gpu.arrays.derivatives import elementwise_derivative
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.elementwise import in_wide_floats
from cancho_gpu.ops.arithmetic import copysign
from cancho_gpu.ops.precision import scale_for_squares

_LARGE = 1e9  # beyond it, x² ± 1 is x² even in f64


def _cosine_of_arcsine(x: Array) -> Array:
    return hlo.sqrt((1 - x) * (1 + x))


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g / _cosine_of_arcsine(x))
def asin(x: Array) -> Array:
    """The inverse sine"""
    return hlo.atan2(x, _cosine_of_arcsine(x))


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: -g / _cosine_of_arcsine(x))
def acos(x: Array) -> Array:
    """The inverse cosine"""
    return hlo.atan2(_cosine_of_arcsine(x), x)


@operator
def atan(x: Array) -> Array:
    """The inverse tangent"""
    return hlo.atan2(x, 1)


def _half_exponential(x: Array) -> Array:
    """eˣ / 2, which overflows only if that does."""
    root = hlo.exponential(x * 0.5)
    return root * 0.5 * root


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g * cosh(x))  # type: ignore[has-type]
def sinh(x: Array) -> Array:
    """The hyperbolic sine"""
    rise = hlo.exponential_minus_one(size := abs(x))
    near = (rise + rise / (rise + 1)) * 0.5
    return copysign(hlo.select(size < 20, near, _half_exponential(size)), x)


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g * sinh(x))
def cosh(x: Array) -> Array:
    """The hyperbolic cosine"""
    whole = hlo.exponential(size := abs(x))
    return hlo.select(size < 20, (whole + 1 / whole) * 0.5, _half_exponential(size))


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y))
def hypot(a: Operand, b: Operand) -> Array:
    """√(a² + b²), without overflow on the way"""
    scale = scale_for_squares(hlo.maximum(abs(a), abs(b)))
    length = hlo.sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return hlo.select(is_infinite, math.inf, length)


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g / hypot(x, 1))
def asinh(x: Array) -> Array:
    """The inverse hyperbolic sine"""
    size = abs(x)
    near = hlo.log_plus_one(size + x * x / (1 + hlo.sqrt(1 + x * x)))
    return copysign(hlo.select(size < _LARGE, near, hlo.log(size) + math.log(2)), x)


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g * hlo.rsqrt(x - 1) * hlo.rsqrt(x + 1))
def acosh(x: Array) -> Array:
    """The inverse hyperbolic cosine"""
    near = hlo.log_plus_one(x - 1 + hlo.sqrt(x - 1) * hlo.sqrt(x + 1))
    return hlo.select(x < _LARGE, near, hlo.log(x) + math.log(2))


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g / ((1 - x) * (1 + x)))
def atanh(x: Array) -> Array:
    """The inverse hyperbolic tangent"""
    return copysign(hlo.log_plus_one(2 * abs(x) / (1 - abs(x))) * 0.5, x)


def sine_of_half_turns(x: Array) -> Array:
    """sin(πx), with no error from rounding πx."""
    whole = hlo.round_nearest_even(x)
    sine = hlo.sine((x - whole) * math.pi)
    return hlo.select(hlo.floor(whole * 0.5) * 2 == whole, sine, -sine)


@operator
@in_wide_floats
def sinc(x: Array) -> Array:
    """sin(πx) / πx, and 1 at 0"""
    return hlo.select(x == 0, 1, sine_of_half_turns(x) / (hlo.select(x == 0, 1, x) * math.pi))
