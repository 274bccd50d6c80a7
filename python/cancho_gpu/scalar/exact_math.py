"""The rest of `math`: its functions of integers, and of a float's exponent and digits."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from cancho_gpu.scalar.intrinsics import intrinsic
from cancho_gpu.scalar.library import by_squaring, truncated_remainder
from cancho_gpu.scalar.math_library import defines, domain_error_if, range_error_if

ON_INTEGERS = (math.comb, math.factorial, math.gcd, math.isqrt, math.lcm, math.perm)

_WRAPPED = 66  # a product of so many integers in a row has wrapped to 0 in every type


@defines
def frexp(x: float) -> tuple[float, int]:
    size, exponent = math.fabs(x), 0
    top = 512 if intrinsic.is_f64(size) else 64
    for step in (top, *[top >> n for n in range(top.bit_length())]):
        if size >= 2.0**step:
            size, exponent = size * 2.0**-step, exponent + step
        elif size < 2.0**-step:
            size, exponent = size * 2.0**step, exponent - step
    if size >= 1:
        size, exponent = size / 2, exponent + 1
    return math.copysign(size, x), exponent if 0 < size < math.inf else 0


def _scaled(x: float, exponent: int) -> Any:
    """x * 2**exponent, for x near 1. Only the second product rounds."""
    base, size = intrinsic.widened(0.5 if exponent < 0 else 2.0, x), abs(exponent)
    return x * by_squaring(base, size >> 1) * by_squaring(base, size - (size >> 1))


@defines
def ldexp(x: float, i: int) -> Any:
    if isinstance(i, float):
        intrinsic.refuse("`ldexp` with a float for its exponent", "use `int(...)`")
    if not 0 < abs(x) < math.inf:
        return float(x)
    fraction, exponent = frexp(x)
    exponent += max(-4000, min(int(i), 4000))
    range_error_if(exponent > 1024)
    return _scaled(fraction, max(exponent, -1100))


@defines
def ulp(x: float) -> Any:
    if not (size := math.fabs(x)) < math.inf:
        return size
    digits, least = (53, -1074) if intrinsic.is_f64(size) else (24, -149)
    exponent = max(frexp(size)[1] - digits, least) if size else least
    return _scaled(intrinsic.widened(1.0, size), exponent)


@defines
def nextafter(x: float, y: float) -> Any:
    size = math.fabs(x)
    if not (x < y or x > y):
        return float(y) if x == y else math.nan
    if size == 0:
        return math.copysign(ulp(size), y)
    if (x < y) == (x > 0):
        return math.copysign(size + ulp(size), x)
    if size == math.inf:
        largest = (2 - 2**-52) * 2.0**1023 if intrinsic.is_f64(size) else (2 - 2**-23) * 2.0**127
        return math.copysign(largest, x)
    # Below a power of two, floats are twice as close.
    return math.copysign(size - ulp(size / 2 if frexp(size)[0] == 0.5 else size), x)


@defines
def remainder(x: float, y: float) -> float:
    domain_error_if((y == 0 and x == x) or (math.isinf(x) and y == y))
    size = math.fabs(y)
    rest = truncated_remainder(math.fabs(x), 2 * size)
    is_odd = rest >= size  # the quotient, rounded towards zero
    rest -= size if is_odd else 0.0
    if rest > size - rest or (rest == size - rest and is_odd):
        rest -= size
    return -rest if intrinsic.has_sign(x) else rest


@defines
def prod(values: Iterable[Any], *, start: Any = 1) -> Any:
    for value in values:
        start = start * value
    return start


@defines
def gcd(*integers: int) -> int:
    result = 0
    for other in integers:
        while other:
            result, other = other, result % other
    return abs(result)


@defines
def lcm(*integers: int) -> int:
    result = 1
    for other in integers:
        result = abs(result // gcd(result, other) * other)
    return result


@defines
def isqrt(n: int) -> int:
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root, lower = n, (n >> 1) + (n & 1)
    while lower < root:  # Newton's method, from above
        root = lower
        lower = (root + n // root) >> 1
    return root


@defines
def factorial(n: int) -> Any:
    if n < 0:
        raise ValueError("factorial() not defined for negative values")
    return _falling(n, n)


def _falling(n: int, k: int) -> Any:
    """The product of the k integers from n down."""
    result = intrinsic.widened(1, n)
    for step in range(min(k, _WRAPPED)):
        result *= n - step
    return result


@defines
def perm(n: int, k: int | None = None) -> Any:
    if k is None:
        return factorial(n)
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    return _falling(n, k) if k <= n else 0


@defines
def comb(n: int, k: int) -> Any:
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    result = intrinsic.widened(int(k <= n), n)
    for step in range(min(k, n - k) if k <= n else 0):
        shared = gcd(result, step + 1)  # dividing first keeps each product within the result
        factor = (n - step) // ((step + 1) // shared)
        part = result // shared
        result = part * factor
        if result // factor != part:
            raise OverflowError("the result of `comb` does not fit in its type")
    return result
