"""The data types that the language lacks. A tensor of one is bytes, which are decoded as an
operator reads them and encoded as it writes them.

Two 4-bit elements share a byte, the first in its low bits. A 6-bit element has a byte to itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.positional import flattened, named, reshaped, shape_of
from cancho_gpu.ir.types import F32, I8, I32, U8, DType

_FRACTION_BITS, _BIAS = 23, 127  # of f32


class Encoding(NamedTuple):
    """A data type whose few values are listed."""

    name: str
    dtype: DType  # which an operator sees
    values: Sequence[float]  # by code
    codes_of: Callable[[Array], Array]  # the i32 code of the value that is nearest

    @property
    def is_paired(self) -> bool:
        return len(self.values) == 16

    def byte_count(self, elements: int) -> int:
        return (elements + 1) // 2 if self.is_paired else elements

    def decoded(self, stored: Array, shape: Sequence[int]) -> Array:
        """The tensor that a vector of bytes holds."""
        codes = hlo.convert(named(stored, "element"), I32)
        if self.is_paired:
            pairs = hlo.broadcast_in_dim(codes, half=2)
            halves = hlo.transpose(pairs >> hlo.iota(half=2) * 4, "element half")
            codes = hlo.slice(named(flattened(halves), "element"), element=(0, math.prod(shape)))
        table = hlo.constant(np.array(self.values, self.dtype.numpy), "code")
        return reshaped(hlo.gather(table, code=codes & (len(self.values) - 1)), shape)

    def encoded(self, x: Array) -> Array:
        """The vector of bytes that holds a tensor."""
        codes = named(flattened(self.codes_of(hlo.convert(x, F32))), "element")
        if self.is_paired:
            even = hlo.pad(codes, 0, element=(0, shape_of(codes)[0] % 2))
            pairs = hlo.reshape(even, element=self.byte_count(shape_of(codes)[0]), half=2)
            codes = hlo.slice(pairs, half=0) | hlo.slice(pairs, half=1) << 4
        return hlo.convert(codes, U8)


def _small_float(exponent_bits: int, fraction_bits: int) -> Encoding:
    """A float with no infinity or NaN. It rounds to even and saturates, and NaN becomes 0."""
    least, steps = 2 - 2 ** (exponent_bits - 1), 2**fraction_bits  # the least normal's exponent
    magnitudes = [
        math.ldexp(bool(exponent) + fraction / steps, max(exponent - 1, 0) + least)
        for exponent in range(2**exponent_bits)
        for fraction in range(steps)
    ]

    def codes_of(x: Array) -> Array:
        size = hlo.minimum(hlo.select(ops.isnan(x), 0, abs(x)), magnitudes[-1])
        exponent = hlo.maximum((hlo.bitcast_convert(size, I32) >> _FRACTION_BITS) - _BIAS, least)
        per_step = hlo.bitcast_convert((_BIAS + fraction_bits - exponent) << _FRACTION_BITS, F32)
        code = (exponent - least) * steps + hlo.convert(
            hlo.round_nearest_even(size * per_step), I32
        )
        return hlo.select(hlo.bitcast_convert(x, I32) < 0, code + len(magnitudes), code)

    name = f"f{1 + exponent_bits + fraction_bits}e{exponent_bits}m{fraction_bits}"
    return Encoding(name, F32, [*magnitudes, *(-each for each in magnitudes)], codes_of)


def _power_codes(x: Array) -> Array:
    """The nearest power of two, with ties upwards. Only positive numbers have one."""
    nearest = (hlo.bitcast_convert(x, I32) + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
    nearest = hlo.select(x < 1.5 * 2.0**-_BIAS, 0, nearest)
    return hlo.select(x > 0, nearest, 255)


def _int4_codes(x: Array) -> Array:
    return ops.clip(hlo.convert(x, I32), -8, 7) & 15


INT4 = Encoding("i4", I8, [*range(8), *range(-8, 0)], _int4_codes)
POWERS_OF_TWO = Encoding(
    "f8e8m0", F32, [2.0 ** (n - _BIAS) for n in range(255)] + [math.nan], _power_codes
)
# By their values of `aclDataType`.
ENCODINGS = {
    67: INT4,
    70: POWERS_OF_TWO,
    72: _small_float(2, 3),
    73: _small_float(3, 2),
    74: _small_float(2, 1),
}
