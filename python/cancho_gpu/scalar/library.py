"""Python's operators and built-in functions, in the Python that `vectorize` compiles.

Within this package's functions an operator on numbers is the machine's own, which never raises.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cancho_gpu.scalar.intrinsics import intrinsic

_MULTIPLIED_POWERS = 4  # up to here, multiplying is as accurate as `pow`


def divide(a: float, b: float) -> float:
    if b == 0:
        raise ZeroDivisionError("division by zero")
    return a / b


def truncated_remainder(a: float, b: float) -> float:
    """C's `fmod`, by long division, in which every step is exact."""
    rest, size = abs(a), abs(b)
    if not rest < math.inf or size != size:
        return math.nan
    step = size
    while step * 2 <= rest:
        step *= 2
    while size <= rest:
        if step <= rest:
            rest -= step
        step *= 0.5
    return math.copysign(rest, a)


def divmod_(a: Any, b: Any) -> tuple[Any, Any]:
    if b == 0:
        raise ZeroDivisionError("division or modulo by zero")
    if isinstance(a, int) and isinstance(b, int):
        return a // b, a % b
    rest = truncated_remainder(float(a), float(b))
    quotient = (a - rest) / b
    if rest == 0:
        rest = math.copysign(0.0, b)
    elif (b < 0) != (rest < 0):
        rest += b
        quotient -= 1
    return intrinsic.round(quotient) if quotient else math.copysign(0.0, a / b), rest


def floor_divide(a: Any, b: Any) -> Any:
    return divmod_(a, b)[0]


def modulo(a: Any, b: Any) -> Any:
    return divmod_(a, b)[1]


def shift_left(a: int, count: int) -> int:
    if count < 0:
        raise ValueError("negative shift count")
    return a << count


def shift_right(a: int, count: int) -> int:
    if count < 0:
        raise ValueError("negative shift count")
    return a >> count


def by_squaring(base: Any, exponent: int, result: Any = 1) -> Any:
    """A power by squaring. For a constant exponent the loop is unrolled."""
    if intrinsic.is_constant(exponent):
        for bit in tuple(range(exponent.bit_length())):
            if exponent >> bit & 1:
                result = base if exponent % (1 << bit) == 0 else result * base
            base *= base
        return result
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def real_power(base: float, exponent: float) -> float:
    is_whole = isinstance(exponent, int) or intrinsic.floor(exponent) == exponent
    if not is_whole and -math.inf < base < 0 and exponent == exponent:
        raise ValueError("a negative number to a fractional power is not real")
    if intrinsic.is_constant(exponent) and is_whole and 0 <= exponent <= _MULTIPLIED_POWERS:
        result = float(by_squaring(base, int(exponent)))
    else:
        result = intrinsic.pow(base, exponent)
    if intrinsic.is_f64(result) and math.isinf(result):
        if math.isfinite(base) and math.isfinite(exponent):
            raise OverflowError("the power is too large for a float")
    return result


def power(base: Any, exponent: Any, mod: Any = None) -> Any:
    if mod is not None:
        intrinsic.refuse("`pow` with a modulus", "write the loop that squares and reduces")
    if isinstance(base, ComplexNumber):
        return base**exponent
    is_real = isinstance(base, float) or isinstance(exponent, float)
    if is_real or (intrinsic.is_constant(exponent) and exponent < 0):
        if -math.inf < exponent < 0 and base == 0:
            raise ZeroDivisionError("0.0 cannot be raised to a negative power")
        return real_power(float(base), exponent)
    if exponent < 0:
        raise ValueError("an integer to a negative power is a float; write `float(a) ** b`")
    return by_squaring(intrinsic.widened(base, exponent), exponent)


def abs_(x: Any) -> Any:
    return intrinsic.abs(x)


def int_(x: Any = 0) -> Any:
    if isinstance(x, float):
        if x != x:
            raise ValueError("cannot convert float NaN to integer")
        if not -intrinsic.int_limit() <= x < intrinsic.int_limit():
            raise OverflowError("the float is too large for an integer")
    return intrinsic.as_int(x)


def round_(number: Any, ndigits: Any = None) -> Any:
    if ndigits is not None:
        intrinsic.refuse("`round` to a number of digits", "write `round(x * 100) / 100`")
    return int(intrinsic.round(number) if isinstance(number, float) else number)


def range_length(start: int, stop: int, step: int) -> Any:
    if step == 0:
        raise ValueError("range() arg 3 must not be zero")
    if (stop <= start) if step > 0 else (start <= stop):
        return 0
    distance = stop - start if step > 0 else start - stop
    if intrinsic.is_constant(step) and abs(step) == 1:
        return distance if distance > 0 else 2**31 - 1  # it wrapped, so no loop may finish
    # The distance may have wrapped, and its half has not.
    size, half = abs(step), (distance - 1) >> 1 & (int(intrinsic.int_limit()) - 1)
    rest = half % size
    count = half // size * 2 + (rest + ((distance - 1) & 1) >= size - rest) + 1
    return count if count > 0 else 2**31 - 1


def sum_(values: Iterable[Any], /, start: Any = 0) -> Any:
    for value in values:
        start = start + value
    return start


def any_(values: Iterable[Any], /) -> bool:
    for value in values:  # noqa: SIM110 - this is `any`
        if value:
            return True
    return False


def all_(values: Iterable[Any], /) -> bool:
    for value in values:  # noqa: SIM110 - this is `all`
        if not value:
            return False
    return True


def _best(given: Any, key: Any, default: Any, beats: Callable[[Any, Any], bool]) -> Any:
    values = given[0] if len(given) == 1 else given
    is_found, best, least = False, intrinsic.absent(), intrinsic.absent()
    for value in values:
        rank = value if key is None else key(value)
        if not is_found or beats(rank, least):
            best, least = value, rank
        is_found = True
    if is_found:
        return best
    if default is None:
        raise ValueError("the sequence is empty")
    return default


def min_(*values: Any, key: Any = None, default: Any = None) -> Any:
    return _best(values, key, default, lambda a, b: a < b)


def max_(*values: Any, key: Any = None, default: Any = None) -> Any:
    return _best(values, key, default, lambda a, b: a > b)


def sorted_(values: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    pairs = [(value if key is None else key(value), value) for value in values]
    for end in tuple(range(len(pairs) - 1, 0, -1)):
        for at in tuple(range(end)):
            left, right = pairs[at], pairs[at + 1]
            if left[0] < right[0] if reverse else right[0] < left[0]:
                pairs[at], pairs[at + 1] = right, left
    return [value for _, value in pairs]


def contains(values: Iterable[Any], wanted: Any) -> bool:
    return any(value == wanted for value in values)


def reduce(function: Any, values: Iterable[Any], *initial: Any) -> Any:
    has_total, total = bool(initial), initial[0] if initial else intrinsic.absent()
    for value in values:
        total = function(total, value) if has_total else value
        has_total = True
    if not has_total:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def get(mapping: Any, key: Any, default: Any = None, /) -> Any:
    try:
        return mapping[key]
    except KeyError:
        return default


def count(values: Iterable[Any], wanted: Any, /) -> int:
    return sum(value == wanted for value in values)


def index(values: Iterable[Any], wanted: Any, /) -> int:
    for at, value in enumerate(values):
        if value == wanted:
            return at
    raise ValueError("the value is not in the sequence")


def reverse(values: list[Any], /) -> None:
    values[:] = reversed(values)


def sort(values: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    values[:] = sorted_(values, key=key, reverse=reverse)


def bit_length(n: int) -> int:
    count = 0
    while n:
        count += 1
        n = (n >> 1) + (n < 0 and n & 1)  # half of it, towards zero
    return count


def bit_count(n: int) -> int:
    count, n = 0, abs(n)
    while n:
        count += 1
        n &= n - 1
    return count


def is_integer(x: float) -> bool:
    return isinstance(x, int) or (math.isfinite(x) and intrinsic.floor(x) == x)


class ComplexNumber(NamedTuple):
    """Python's `complex`."""

    real: Any
    imag: Any

    def __add__(self, other: Any) -> Any:
        return ComplexNumber(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> Any:
        return ComplexNumber(self.real - other.real, self.imag - other.imag)

    def __rsub__(self, other: Any) -> Any:
        return complex_(other) - self

    def __mul__(self, other: Any) -> Any:
        (a, b), c, d = self, other.real, other.imag
        return ComplexNumber(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Any) -> Any:
        """Smith's division, which does not square the divisor."""
        (a, b), c, d = self, other.real, other.imag
        if abs(c) < abs(d):
            a, b, c, d = b, -a, d, -c
        ratio = divide(d, c)
        size = c + d * ratio
        return ComplexNumber((a + b * ratio) / size, (b - a * ratio) / size)

    def __rtruediv__(self, other: Any) -> Any:
        return complex_(other) / self

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, int):
            intrinsic.refuse("a complex number to a power that is no `int`", "use polar form")
        result = by_squaring(self, abs(exponent), complex_(1))
        return 1 / result if exponent < 0 else result

    def __neg__(self) -> Any:
        return ComplexNumber(-self.real, -self.imag)

    def __abs__(self) -> float:
        return math.hypot(self.real, self.imag)

    def __eq__(self, other: Any) -> Any:
        return self.real == other.real and self.imag == other.imag

    def __bool__(self) -> bool:
        return bool(self.real or self.imag)

    def conjugate(self) -> Any:
        return ComplexNumber(self.real, -self.imag)

    def __radd__(self, other: Any) -> Any:
        return self + other

    def __rmul__(self, other: Any) -> Any:
        return self * other


def complex_(real: Any = 0.0, imag: Any = 0.0) -> Any:
    if isinstance(real, ComplexNumber) or isinstance(imag, ComplexNumber):
        return ComplexNumber(real.real - imag.imag, real.imag + imag.real)
    return ComplexNumber(float(real), float(imag))


BUILTINS: dict[object, Callable[..., Any]] = {
    abs: abs_,
    all: all_,
    any: any_,
    complex: complex_,
    divmod: divmod_,
    int: int_,
    max: max_,
    min: min_,
    pow: power,
    round: round_,
    sorted: sorted_,
    sum: sum_,
    functools.reduce: reduce,
}
LIST_METHODS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (count, index, reverse, sort)
}
NUMBER_METHODS: dict[str, Callable[..., Any]] = {
    "bit_length": bit_length,
    "bit_count": bit_count,
    "is_integer": is_integer,
}
