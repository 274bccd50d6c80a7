"""IEEE 754's operations on scalar f32 and f64, rounded to nearest even, subnormals included.

None has a branch or a loop, so the threads of a wave stay together. Division and the square root
guess some 18 bits at a time in f32, and keep an exact remainder in integers. So their results do
not depend on how the machine rounds, as long as it is within a few units in the last place.
"""

from __future__ import annotations

from typing import NamedTuple

from cancho_gpu.ir.loops import Const, Expr, Type, call
from cancho_gpu.ir.types import BOOL, F32, I32, I64, U64, DType
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.functions import FRACTION_BITS, leading_zeros, unsigned_mulhi
from cancho_gpu.lower.helpers import helper_named
from cancho_gpu.lower.softfloat.fields import (
    LEADING_BIT,
    FloatBits,
    as_bit,
    composed,
    rounded_magnitude,
    shifted_left,
    shifted_right,
    sticky_shift,
)

_DIGIT_BITS = 19  # of a quotient, for each guess
_BELOW_ALL = -10_000  # the exponent that a zero is given, so that it never leads a sum


@helper_named("soft_add")
def add(b: Builder, x: Expr, y: Expr) -> Expr:
    dtype, swaps = x.type.dtype, FloatBits.of(b, x).magnitude < FloatBits.of(b, y).magnitude
    swaps = b.let("swaps", swaps)
    large, small = FloatBits.of(b, swaps.select(y, x)), FloatBits.of(b, swaps.select(x, y))
    (leading, exponent), (other, other_exponent) = large.unpacked(b), small.unpacked(b)
    aligned = b.let("aligned", sticky_shift(other << 10, exponent - other_exponent))
    subtracts = b.let("subtracts", large.is_negative ^ small.is_negative)
    total = b.let("total", (leading << 10) + subtracts.select(0 - aligned, aligned))
    return composed(
        dtype,
        large.is_negative & ~(subtracts & total.compare("eq", 0)),
        rounded_magnitude(total, exponent - 10, to=dtype),
        is_infinite=large.is_infinite,
        is_nan=large.is_nan | (small.is_infinite & subtracts),
    )


class _DoubleWord(NamedTuple):
    """An integer of 128 bits, as two u64."""

    high: Expr
    low: Expr

    def named(self, b: Builder, name: str) -> _DoubleWord:
        return _DoubleWord(b.let(f"{name}_high", self.high), b.let(f"{name}_low", self.low))

    def unless(self, condition: Expr, other: _DoubleWord) -> _DoubleWord:
        return _DoubleWord(*map(condition.select, other, self))

    def negated(self) -> _DoubleWord:
        return _DoubleWord(~self.high + as_bit(self.low.compare("eq", 0)), 0 - self.low)

    def plus(self, b: Builder, other: _DoubleWord) -> _DoubleWord:
        low = b.let("low", self.low + other.low)
        return _DoubleWord(b.let("high", self.high + other.high + as_bit(low < self.low)), low)

    def sticky_shifted(self, count: Expr) -> _DoubleWord:
        high, low = self
        near = shifted_left(high << 1, 63 - count) | sticky_shift(low, count)
        far = sticky_shift(high, count - 64) | as_bit(low.compare("ne", 0))
        is_near = count < 64
        return _DoubleWord(is_near.select(shifted_right(high, count), 0), is_near.select(near, far))


def _exact_product(b: Builder, x: FloatBits, y: FloatBits) -> tuple[_DoubleWord, Expr]:
    """The product's significand, which is zero or has 125 or 126 bits, and its exponent."""
    (left, left_exponent), (right, right_exponent) = x.normalized(b), y.normalized(b)
    left, right = b.let("left", left << 10), b.let("right", right << 10)
    product = _DoubleWord(unsigned_mulhi(left, right), left * right).named(b, "product")
    return product, b.let("exponent", left_exponent + right_exponent - 20)


def _is_nan_product(x: FloatBits, y: FloatBits) -> Expr:
    return x.is_nan | y.is_nan | (x.is_infinite & y.is_zero) | (x.is_zero & y.is_infinite)


@helper_named("soft_mul")
def mul(b: Builder, x: Expr, y: Expr) -> Expr:
    dtype, first, second = x.type.dtype, FloatBits.of(b, x), FloatBits.of(b, y)
    (high, low), exponent = _exact_product(b, first, second)
    return composed(
        dtype,
        first.is_negative ^ second.is_negative,
        rounded_magnitude(high | as_bit(low.compare("ne", 0)), exponent + 64, to=dtype),
        is_infinite=first.is_infinite | second.is_infinite,
        is_nan=_is_nan_product(first, second),
    )


@helper_named("soft_fma")
def fma(b: Builder, x: Expr, y: Expr, z: Expr) -> Expr:
    dtype = x.type.dtype
    first, second, third = (FloatBits.of(b, operand) for operand in (x, y, z))
    product, product_exponent = _exact_product(b, first, second)
    significand, exponent = third.normalized(b)
    addend = _DoubleWord(b.let("addend", significand << 9), Const(Type(U64), 0))
    exponents = (
        b.let("of_product", (first.is_zero | second.is_zero).select(_BELOW_ALL, product_exponent)),
        b.let("of_addend", third.is_zero.select(_BELOW_ALL, exponent - 73)),
    )
    swaps = b.let("swaps", exponents[0] < exponents[1])
    exponent = b.let("leading", swaps.select(exponents[1], exponents[0]))
    distance = b.let("distance", exponent - swaps.select(*exponents))
    other = addend.unless(swaps, product).named(b, "other")
    aligned = other.sticky_shifted(distance).named(b, "aligned")
    subtracts = b.let("subtracts", first.is_negative ^ second.is_negative ^ third.is_negative)
    term = aligned.unless(subtracts, aligned.negated())
    total = product.unless(swaps, addend).named(b, "large").plus(b, term)
    flips = b.let("flips", total.high.bitcast(I64) < 0)
    high, low = total.unless(flips, total.negated()).named(b, "size")

    excess = b.let("excess", high.compare("eq", 0).select(0, 64 - leading_zeros(high)))
    leading = b.let("leading", shifted_left(high << 1, 63 - excess) | sticky_shift(low, excess))
    overflows = b.let("overflows", first.is_infinite | second.is_infinite)
    product_wins = overflows | (~(swaps ^ flips) & ~third.is_infinite)
    cancels = subtracts & leading.compare("eq", 0) & ~(overflows | third.is_infinite)
    return composed(
        dtype,
        (third.is_negative ^ (subtracts & product_wins)) & ~cancels,
        rounded_magnitude(leading, exponent + excess, to=dtype),
        is_infinite=overflows | third.is_infinite,
        is_nan=_is_nan_product(first, second)
        | third.is_nan
        | (overflows & third.is_infinite & subtracts),
    )


def _roughly(x: Expr, dropped: int) -> Expr:
    """A signed number in a u64, less its low bits, as an f32. What is left must fit an i32."""
    return (x >> dropped).convert(I32).convert(F32)


def _digit(b: Builder, guess: Expr) -> Expr:
    return b.let("digit", guess.convert(I32).convert(I64).bitcast(U64))


@helper_named("soft_divide")
def divide(b: Builder, x: Expr, y: Expr) -> Expr:
    dtype, top, bottom = x.type.dtype, FloatBits.of(b, x), FloatBits.of(b, y)
    (rest, exponent), (divisor, divisor_exponent) = top.normalized(b), bottom.normalized(b)
    divisor = b.let("divisor", divisor | 1 << LEADING_BIT)  # which changes only a zero
    inverse = b.let("inverse", 2.0**_DIGIT_BITS / _roughly(divisor, 24))
    steps = -(-(FRACTION_BITS[dtype] + 4) // _DIGIT_BITS)
    quotient: Expr = Const(Type(U64), 0)
    for _ in range(steps):  # each leaves a remainder within twice the divisor, of either sign
        digit = _digit(b, _roughly(rest, 24) * inverse)
        rest = b.let("rest", (rest << _DIGIT_BITS) - digit * divisor)
        quotient = b.let("quotient", (quotient << _DIGIT_BITS) + digit)
    is_over = b.let("is_over", rest.bitcast(I64) < 0)
    rest = b.let("rest", is_over.select(rest + (divisor << 1), rest))
    quotient = is_over.select(quotient - 2, quotient) + as_bit(rest >= divisor)
    quotient |= as_bit(rest.compare("ne", 0) & rest.compare("ne", divisor))
    size = rounded_magnitude(quotient, exponent - divisor_exponent - steps * _DIGIT_BITS, to=dtype)
    is_undefined = (top.is_zero & bottom.is_zero) | (top.is_infinite & bottom.is_infinite)
    return composed(
        dtype,
        top.is_negative ^ bottom.is_negative,
        bottom.is_infinite.select(0, size),
        is_infinite=top.is_infinite | bottom.is_zero,
        is_nan=top.is_nan | bottom.is_nan | is_undefined,
    )


@helper_named("soft_sqrt")
def sqrt(b: Builder, x: Expr) -> Expr:
    dtype, number = x.type.dtype, FloatBits.of(b, x)
    significand, exponent = number.normalized(b)
    square = b.let("square", shifted_left(significand | 1 << LEADING_BIT, exponent & 1))
    guess = b.let("guess", call("sqrt", _roughly(square, 24)) * 2.0**12)
    inverse = b.let("inverse", 2.0**11 / guess)
    root, scale = _digit(b, guess), 0
    # Newton's steps. Each scales the root up, and leaves it within 3 of the true one; the last, 2.
    for bits in (12, 17) if FRACTION_BITS[dtype] > 23 else (2,):
        digit = _digit(b, _roughly(square - root * root, 12) * inverse * 2.0 ** (bits - scale))
        root, square = b.let("root", (root << bits) + digit), b.let("square", square << 2 * bits)
        scale += bits
    root = b.let("root", root - 2)
    rest = b.let("rest", square - root * root)
    for _ in range(3):
        is_short = b.let("is_short", rest > root << 1)
        rest = b.let("rest", is_short.select(rest - (root << 1) - 1, rest))
        root = b.let("root", root + as_bit(is_short))
    root |= as_bit(rest.compare("ne", 0))
    return composed(
        dtype,
        number.is_negative,
        number.is_zero.select(0, rounded_magnitude(root, (exponent >> 1) - scale, to=dtype)),
        is_infinite=number.is_infinite,
        is_nan=number.is_nan | (number.is_negative & ~number.is_zero),
    )


@helper_named("soft")
def compare(b: Builder, x: Expr, y: Expr, *, relation: str) -> Expr:
    """Whether one of the six relations holds. With NaN only `ne` does."""
    numbers = FloatBits.of(b, x), FloatBits.of(b, y)
    left, right = (n.is_negative.select(0 - n.magnitude, n.magnitude).bitcast(I64) for n in numbers)
    holds, is_unordered = left.compare(relation, right), numbers[0].is_nan | numbers[1].is_nan
    return holds | is_unordered if relation == "ne" else holds & ~is_unordered


@helper_named("soft_to")
def convert(b: Builder, x: Expr, *, to: DType) -> Expr:
    """Converts between floats, from an integer, or to an integer that can hold the result."""
    source = x.type.dtype
    if source.is_integer:
        is_negative = x < 0 if source.kind == "int" else Const(Type(BOOL), False)
        whole = b.let("whole", x.convert(I64 if source.kind == "int" else U64).bitcast(U64))
        size = rounded_magnitude(is_negative.select(0 - whole, whole), Const(Type(I32), 0), to=to)
        return composed(to, is_negative, size)
    number = FloatBits.of(b, x)
    significand, exponent = number.unpacked(b)
    if to.is_integer:
        truncated = (exponent > -64).select(shifted_right(significand, -exponent), 0)
        size = b.let("size", (exponent < 0).select(truncated, shifted_left(significand, exponent)))
        return number.is_negative.select(0 - size, size).convert(to)
    size = rounded_magnitude(significand, exponent, to=to)
    return composed(
        to, number.is_negative, size, is_infinite=number.is_infinite, is_nan=number.is_nan
    )
