"""Takes an f32 or an f64 apart into integers, and rounds an exact result into one again."""

from __future__ import annotations

from typing import NamedTuple

from cancho_gpu.ir.loops import Const, Expr, Type
from cancho_gpu.ir.types import I32, U64, DType, unsigned
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.functions import FRACTION_BITS, exponent_bias, leading_zeros
from cancho_gpu.lower.helpers import helper_named

LEADING_BIT = 52  # of a normal number's significand, whichever type it comes from


def _infinity(dtype: DType) -> int:
    return 2 * exponent_bias(dtype) + 1 << FRACTION_BITS[dtype]


def as_bit(condition: Expr) -> Expr:
    return condition.select(Const(Type(U64), 1), 0)


def shifted_left(x: Expr, count: Expr) -> Expr:
    """A u64 shifted by an i32, modulo 64."""
    return x << (count & 63).convert(U64)


def shifted_right(x: Expr, count: Expr) -> Expr:
    """A u64 shifted by an i32, modulo 64."""
    return x >> (count & 63).convert(U64)


@helper_named("soft_shift")
def sticky_shift(b: Builder, x: Expr, count: Expr) -> Expr:
    """Shifts right by any count from 0 up, and sets the lowest bit if a set bit was lost."""
    places = b.let("places", (count < 63).select(count, 63).convert(U64))
    kept = b.let("kept", x >> places)
    return kept | as_bit((kept << places).compare("ne", x))


class FloatBits(NamedTuple):
    """A float as its sign, and the rest of its bits in a u64."""

    dtype: DType
    is_negative: Expr
    magnitude: Expr

    @classmethod
    def of(cls, b: Builder, x: Expr) -> FloatBits:
        dtype = x.type.dtype
        bits = b.let("bits", x.bitcast(unsigned(dtype.size)).convert(U64))
        magnitude = b.let("magnitude", bits & (1 << dtype.bits - 1) - 1)
        return cls(dtype, bits.compare("ne", magnitude), magnitude)

    @property
    def is_zero(self) -> Expr:
        return self.magnitude.compare("eq", 0)

    @property
    def is_infinite(self) -> Expr:
        return self.magnitude.compare("eq", _infinity(self.dtype))

    @property
    def is_nan(self) -> Expr:
        return self.magnitude > _infinity(self.dtype)

    def unpacked(self, b: Builder) -> tuple[Expr, Expr]:
        """The u64 `significand` and i32 `exponent` of a magnitude `significand * 2^exponent`."""
        width = FRACTION_BITS[self.dtype]
        field = b.let("field", (self.magnitude >> width).convert(I32))
        significand = self.magnitude & (1 << width) - 1 | as_bit(field > 0) << width
        if width < LEADING_BIT:
            significand <<= LEADING_BIT - width
        exponent = (field > 0).select(field, 1) - (exponent_bias(self.dtype) + LEADING_BIT)
        return b.let("significand", significand), b.let("exponent", exponent)

    def normalized(self, b: Builder) -> tuple[Expr, Expr]:
        """As `unpacked`, with the leading bit of a subnormal number at `LEADING_BIT` too."""
        significand, exponent = self.unpacked(b)
        count = b.let("count", leading_zeros(significand) - (63 - LEADING_BIT))
        return b.let("normal", shifted_left(significand, count)), b.let("scale", exponent - count)


@helper_named("soft_round")
def rounded_magnitude(b: Builder, significand: Expr, exponent: Expr, *, to: DType) -> Expr:
    """The bits of the float nearest to `significand * 2^exponent`, or the even one on a tie.

    An inexact significand has its lowest bit set, and at least two bits more than `to` keeps.
    """
    width, bias = FRACTION_BITS[to], exponent_bias(to)
    zeros = b.let("zeros", leading_zeros(significand))
    # One less than the exponent's field, to which the leading bit and any carry then add.
    field = b.let("field", exponent - zeros + (62 + bias))
    dropped = (61 - width) - (field < 0).select(field, 0)
    quarters = b.let("quarters", sticky_shift(shifted_left(significand, zeros), dropped))
    nearest = quarters + 1 + (quarters >> 2 & 1) >> 2
    bits = ((field < 0).select(0, field).convert(U64) << width) + nearest
    return significand.compare("eq", 0).select(0, (field < 2 * bias).select(bits, _infinity(to)))


def composed(
    dtype: DType,
    is_negative: Expr,
    magnitude: Expr,
    *,
    is_infinite: Expr | None = None,
    is_nan: Expr | None = None,
) -> Expr:
    """The float with this sign and these other bits, unless it is to be infinite or NaN."""
    if is_infinite:
        magnitude = is_infinite.select(_infinity(dtype), magnitude)
    bits = magnitude | as_bit(is_negative) << dtype.bits - 1
    if is_nan:
        bits = is_nan.select(_infinity(dtype) | 1 << FRACTION_BITS[dtype] - 1, bits)
    return bits.convert(unsigned(dtype.size)).bitcast(dtype)
