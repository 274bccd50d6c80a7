"""The elementary functions that NumPy has and StableHLO lacks, on f32 and f64 of any size."""

from __future__ import annotations

import math
from collections.abc import Callable

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.derivatives import stop_gradient
from cancho_gpu.arrays.operations.elementwise import is_negative
from cancho_gpu.ops.precision import scale_for_squares

_LN_2 = math.log(2)
_LARGE = 2.0**30  # from here on, 1 is lost beside the square


def _half_exp(x: Array) -> Array:
    """eˣ / 2, which is finite a little further than eˣ."""
    root = hlo.exponential(x / 2)
    return root / 2 * root


def sinh(x: Array) -> Array:
    near = (hlo.exponential_minus_one(x) - hlo.exponential_minus_one(-x)) / 2
    return hlo.select(abs(x) < 20, near, _half_exp(x) - _half_exp(-x))


def cosh(x: Array) -> Array:
    return _half_exp(x) + _half_exp(-x)


def arcsin(x: Array) -> Array:
    return hlo.atan2(x, hlo.sqrt((1 - x) * (1 + x)))


def arccos(x: Array) -> Array:
    return hlo.atan2(hlo.sqrt((1 - x) * (1 + x)), x)


def arcsinh(x: Array) -> Array:
    size = hlo.select(is_negative(x), -x, x)  # unlike `abs`, it has a slope at 0
    near = hlo.log_plus_one(size + x * x / (1 + hlo.sqrt(1 + x * x)))
    angle = hlo.select(size < _LARGE, near, hlo.log(size) + _LN_2)
    return hlo.select(is_negative(x), -angle, angle)


def arccosh(x: Array) -> Array:
    near = hlo.log_plus_one(x - 1 + hlo.sqrt(x - 1) * hlo.sqrt(x + 1))
    return hlo.select(x < _LARGE, near, hlo.log(x) + _LN_2)


def arctanh(x: Array) -> Array:
    return (hlo.log_plus_one(x) - hlo.log_plus_one(-x)) / 2


def log10(x: Array) -> Array:
    """It is exact at the powers of ten, since programs count digits with it."""
    result = hlo.log(x) / math.log(10)
    whole = hlo.round_nearest_even(result)
    is_power = (10**whole == x) & hlo.is_finite(whole)
    return result + stop_gradient(hlo.select(is_power, whole - result, 0))


def hypot(a: Array, b: Array) -> Array:
    scale = scale_for_squares(hlo.maximum(abs(a), abs(b)))
    length = hlo.sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale
    return hlo.select((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)


def logaddexp(a: Array, b: Array) -> Array:
    apart = hlo.maximum(a, b) + hlo.log_plus_one(hlo.exponential(-abs(a - b)))
    return hlo.select(a == b, a / 2 + b / 2 + _LN_2, apart)  # equal infinities have no difference


def copysign(a: Array, b: Array) -> Array:
    return hlo.select(is_negative(b), -abs(a), abs(a))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{f.__name__: f for f in (sinh, cosh, arcsin, arccos, arcsinh, arccosh, arctanh, log10)},
    **{f.__name__: f for f in (hypot, logaddexp, copysign)},
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
}
