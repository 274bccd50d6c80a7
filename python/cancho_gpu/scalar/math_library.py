"""The `math` module, with its exceptions, in the Python that `vectorize` compiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from cancho_gpu.scalar.intrinsics import intrinsic
from cancho_gpu.scalar.library import real_power, truncated_remainder

F = TypeVar("F", bound=Callable[..., Any])

MATH: dict[object, Callable[..., Any]] = {}

_LOG_LARGEST = 709.782712893384  # of f64. An f32 result past its own largest is infinite.
_ROOT_3 = math.sqrt(3)
# Taylor's series of atan(t) / t in t², and Stirling's series in 1 / x², highest term first.
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in reversed(range(14)))
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def defines(function: F) -> F:
    MATH[getattr(math, function.__name__.rstrip("_"))] = function
    return function


def domain_error_if(test: bool) -> None:
    if test:
        raise ValueError("math domain error")


def range_error_if(test: bool) -> None:
    if test:
        raise OverflowError("math range error")


def _polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@defines
def isnan(x: float) -> bool:
    return x != x


@defines
def isinf(x: float) -> bool:
    return abs(x) == math.inf


@defines
def isfinite(x: float) -> bool:
    return abs(x) < math.inf


@defines
def isclose(a: float, b: float, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    gap = abs(float(a) - b)
    return a == b or (gap < math.inf and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


@defines
def fabs(x: float) -> float:
    return abs(float(x))


@defines
def copysign(x: float, y: float) -> float:
    return -fabs(x) if intrinsic.has_sign(y) else fabs(x)


@defines
def floor(x: float) -> int:
    return int(intrinsic.floor(x) if isinstance(x, float) else x)


@defines
def ceil(x: float) -> int:
    return int(-intrinsic.floor(-x) if isinstance(x, float) else x)


@defines
def trunc(x: float) -> int:
    return int(x)


@defines
def modf(x: float) -> tuple[float, float]:
    whole = copysign(intrinsic.floor(fabs(x)), x)
    return copysign(0.0 if isinf(x) else x - whole, x), whole


@defines
def fmod(x: float, y: float) -> float:
    domain_error_if((y == 0 and x == x) or (isinf(x) and y == y))
    return truncated_remainder(float(x), float(y))


@defines
def degrees(x: float) -> float:
    return x * (180 / math.pi)


@defines
def radians(x: float) -> float:
    return x * (math.pi / 180)


@defines
def sqrt(x: float) -> Any:
    domain_error_if(x < 0)
    return intrinsic.sqrt(x)


@defines
def cbrt(x: float) -> float:
    root = intrinsic.pow(fabs(x), 1 / 3)
    if 0 < root < math.inf:
        root -= (root - fabs(x) / (root * root)) / 3
    return copysign(root, x)


@defines
def hypot(*sides: float) -> Any:
    largest = max([0.0] + [fabs(x) for x in sides])
    # Scaling by a power of two is exact, and keeps the squares in range.
    edge = 2.0**500 if intrinsic.is_f64(largest) else 2.0**50
    scale = 1 / edge / 2**40 if largest > edge else edge * 2**40 if largest < 1 / edge else 1.0
    if intrinsic.is_f64(largest) and scale != 1:
        scale *= 2.0**60 if scale > 1 else 2.0**-60
    total = sum((x * scale) * (x * scale) for x in sides)
    return largest if largest == math.inf else intrinsic.sqrt(total) / scale


@defines
def dist(p: Iterable[float], q: Iterable[float]) -> Any:
    return hypot(*[float(a) - b for a, b in zip(p, q, strict=True)])


@defines
def pow_(x: float, y: float) -> float:
    domain_error_if(-math.inf < y < 0 and x == 0)
    return real_power(float(x), y)


@defines
def exp(x: float) -> Any:
    range_error_if(_LOG_LARGEST < x < math.inf)
    return intrinsic.exp(x)


@defines
def exp2(x: float) -> Any:
    range_error_if(1024 <= x < math.inf)
    return intrinsic.exp2(x)


@defines
def expm1(x: float) -> Any:
    range_error_if(_LOG_LARGEST < x < math.inf)
    return intrinsic.expm1(x)


@defines
def log(x: float, base: float | None = None) -> Any:
    domain_error_if(x <= 0)
    if base is None:
        return intrinsic.log(x)
    domain_error_if(base <= 0)
    if base == 1:
        raise ZeroDivisionError("division by zero")
    return intrinsic.log(x) / intrinsic.log(base)


@defines
def log2(x: float) -> Any:
    domain_error_if(x <= 0)
    return intrinsic.log2(x)


@defines
def log10(x: float) -> Any:
    """It is exact at the powers of ten that are, since programs count digits with it."""
    result = log(x) / math.log(10)
    whole, power = intrinsic.round(result), 1.0
    for bit in range(5):
        if intrinsic.as_int(whole) >> bit & 1:
            power *= 10.0 ** (1 << bit)
    return result + intrinsic.detach(whole - result) if 0 <= whole <= 22 and power == x else result


@defines
def log1p(x: float) -> Any:
    domain_error_if(x <= -1)
    return intrinsic.log1p(x)


@defines
def sin(x: float) -> Any:
    domain_error_if(isinf(x))
    return intrinsic.sin(x)


@defines
def cos(x: float) -> Any:
    domain_error_if(isinf(x))
    return intrinsic.cos(x)


@defines
def tan(x: float) -> Any:
    return sin(x) / intrinsic.cos(x)


@defines
def atan2(y: float, x: float) -> float:
    rise, run = fabs(y), fabs(x)
    is_steep = rise > run
    ratio = run / rise if is_steep else rise / run
    if rise == run and not 0 < rise < math.inf:
        ratio = 1.0 if rise else 0.0
    start = 0.0
    if ratio > 2 - _ROOT_3:
        start, ratio = math.pi / 6, (ratio * _ROOT_3 - 1) / (ratio + _ROOT_3)
    angle = start + ratio * _polynomial(ratio * ratio, _ATAN)
    if is_steep:
        angle = math.pi / 2 - angle
    return copysign(math.pi - angle if intrinsic.has_sign(x) else angle, y)


@defines
def atan(x: float) -> Any:
    return atan2(x, 1.0)


@defines
def asin(x: float) -> Any:
    return atan2(x, sqrt((1.0 - x) * (1.0 + x)))


@defines
def acos(x: float) -> Any:
    return atan2(sqrt((1.0 - x) * (1.0 + x)), x)


def _half_exp(size: float) -> Any:
    """exp(size) / 2, which is finite a little further than exp(size)."""
    range_error_if(_LOG_LARGEST + math.log(2) < size < math.inf)
    root = intrinsic.exp(size / 2)
    return root / 2 * root


@defines
def sinh(x: float) -> Any:
    size = fabs(x)
    grown = intrinsic.expm1(size)
    return copysign(_half_exp(size) if size > 40 else (grown + grown / (grown + 1)) / 2, x)


@defines
def cosh(x: float) -> Any:
    grown = intrinsic.exp(fabs(x))
    return _half_exp(fabs(x)) if fabs(x) > 40 else (grown + 1 / grown) / 2


@defines
def tanh(x: float) -> Any:
    return intrinsic.tanh(x)


@defines
def asinh(x: float) -> Any:
    size = fabs(x)
    if size > 2**28:
        return copysign(intrinsic.log(size) + math.log(2), x)
    return copysign(intrinsic.log1p(size + size * size / (1 + intrinsic.sqrt(1 + size * size))), x)


@defines
def acosh(x: float) -> Any:
    domain_error_if(x < 1)
    if x > 2**28:
        return intrinsic.log(x) + math.log(2)
    over = x - 1.0
    return intrinsic.log1p(over + intrinsic.sqrt(over * (over + 2)))


@defines
def atanh(x: float) -> Any:
    size = fabs(x)
    domain_error_if(size >= 1)
    return copysign(intrinsic.log1p(2 * size / (1 - size)) / 2, x)


@defines
def erf(x: float) -> Any:
    return intrinsic.erf(x)


@defines
def erfc(x: float) -> Any:
    if not x > 1:
        return 1 - intrinsic.erf(x)
    fraction = float(x)
    for n in range(240, 0, -1):  # Laplace's continued fraction
        fraction = x + n / 2 / fraction
    return intrinsic.exp(-float(x) * x) / math.sqrt(math.pi) / fraction


def _stirling(x: float) -> tuple[float, float, float]:
    """For a positive x: x + n of 10 or more, gamma(x + n) / gamma(x), and the series at x + n."""
    product = 1.0
    while x < 10:
        product *= x
        x += 1
    return x, product, _polynomial(1 / (x * x), _STIRLING) / x


def _reflection(x: float) -> Any:
    """gamma(x) * gamma(-x), for a negative x."""
    nearest = intrinsic.round(x)
    sine = intrinsic.sin(math.pi * (x - nearest))
    return math.pi / (x * (-sine if intrinsic.floor(nearest / 2) * 2 == nearest else sine))


@defines
def gamma(x: float) -> Any:
    domain_error_if(x <= 0 and intrinsic.floor(x) == x)
    range_error_if(171.62437695630272 < x < math.inf)
    shifted, product, series = _stirling(fabs(x))
    root = intrinsic.pow(shifted, shifted / 2 - 0.25)
    result = root * intrinsic.exp(-shifted) * root * intrinsic.exp(series)
    result = math.inf if shifted > 172 else result * math.sqrt(math.tau) / product
    return _reflection(x) / result if x < 0 else result


@defines
def lgamma(x: float) -> Any:
    if isinf(x):
        return math.inf
    domain_error_if(x <= 0 and intrinsic.floor(x) == x)
    shifted, product, series = _stirling(fabs(x))
    result = (shifted - 0.5) * intrinsic.log(shifted) - shifted + math.log(math.tau) / 2 + series
    result -= intrinsic.log(product)
    return intrinsic.log(abs(_reflection(x))) - result if x < 0 else result
