"""Rounding to the narrow types that quantised tensors hold, and the choice of their scales."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import require_all
from cancho_gpu.ascend.encodings import POWERS_OF_TWO
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import OutputSpec
from cancho_gpu.ascend.positional import (
    axis_at,
    expanded,
    length,
    named,
    numbered,
    reshaped,
    shape_of,
    type_of,
)
from cancho_gpu.ir.types import F32, FP8_LARGEST, I8, I32, U8
from cancho_gpu.ops.precision import real

_FRACTION_MASK, _EXPONENT_MASK = 0x007F_FFFF, 0x7F80_0000  # of f32
_LEAST_NORMAL = 2.0**-126
_WHOLE_UP_TO = 2**24  # f32 has every integer that far


def _type_name(out: OutputSpec) -> str:
    return out.encoding.name if out.encoding else out.dtype.name


def _require_narrow(out: OutputSpec) -> None:
    is_narrow = out.dtype in FP8_LARGEST or (out.dtype.is_integer and out.dtype.size <= 2)
    is_narrow = out.encoding is not POWERS_OF_TWO if out.encoding else is_narrow
    require(is_narrow, f"{_type_name(out)} is no type to quantise to")


def _largest_code(out: OutputSpec) -> float:
    """The greatest value of a quantised tensor's type."""
    _require_narrow(out)
    if out.encoding:
        return max(out.encoding.values)
    return FP8_LARGEST.get(out.dtype) or out.dtype.highest


def rounded(x: Array, out: OutputSpec) -> Array:
    """x, to be stored as the nearest value of a quantised tensor's type. That saturates."""
    _require_narrow(out)
    return x if out.dtype.is_float else hlo.convert(hlo.round_nearest_even(x), out.dtype)


def summable(x: Array) -> Array:
    """Narrow integers as i32, in which they are summed."""
    return hlo.convert(x, I32) if type_of(x).is_integer and type_of(x).size < 4 else x


def exact_product(multiply: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """`multiply(a, b)`, which sums over the axis `inner`, with integers summed exactly in i32.

    Bytes are multiplied as f32, which is much faster, in parts too short for a sum to round.
    """
    types, depth = (type_of(a), type_of(b)), length(a, "inner")
    if not (all(each in (I8, U8) for each in types) and 0 < depth == length(b, "inner")):
        return multiply(summable(a), summable(b))
    step = _WHOLE_UP_TO // math.prod(max(-each.lowest, each.highest) for each in types)

    def part(start: int) -> Array:
        left, right = (real(hlo.slice(x, inner=(start, min(start + step, depth)))) for x in (a, b))
        return hlo.convert(multiply(left, right), I32)

    return functools.reduce(hlo.add, map(part, range(0, depth, step)))


def checked_scale(scale: Array) -> Array:
    require(type_of(scale).is_float, f"a scale holds floats, not {type_of(scale)}")
    return scale


def checked_step(scale: Array) -> Array:
    """A scale that values are divided by."""
    require_all(checked_scale(scale) > 0, "`scale` must be above 0")
    return scale


def scaled(x: Array, scale: Array) -> Array:
    """`x * scale`, where the scale broadcasts to x."""
    x = real(numbered(x))
    return x * expanded(hlo.convert(checked_scale(scale), type_of(x)), x.shape)


def shifted(x: Array, offset: Array | None, sign: int = 1) -> Array:
    """`x + sign * offset` as floats, where the offset broadcasts to x."""
    x = real(numbered(x))
    return x if offset is None else x + sign * expanded(hlo.convert(offset, type_of(x)), x.shape)


def in_blocks(x: Array, size: int) -> Array:
    """x with its last dimension cut into blocks, of which the last is filled up with zeros."""
    require(size > 0, f"a block cannot have {size} elements")
    x = named(x, "... column")
    *rest, columns = shape_of(x)
    size = min(size, max(columns, 1))
    whole = hlo.pad(x, 0, column=(0, -columns % size)) if columns % size else x
    return reshaped(whole, [*rest, math.ceil(columns / size), size])


def from_blocks(blocks: Array, columns: int) -> Array:
    """Undoes `in_blocks`, for a last dimension of this length."""
    *rest, count, size = shape_of(blocks)
    return hlo.slice(reshaped(blocks, [*rest, count * size]), _1=(0, columns))


def _power_above(x: Array) -> Array:
    """The least normal power of two that is not below the positive x. NaN stays."""
    bits = hlo.bitcast_convert(hlo.convert(x, F32), I32)
    power = hlo.bitcast_convert((bits + _FRACTION_MASK) & _EXPONENT_MASK, F32)
    return hlo.select(ops.isnan(x), x, hlo.convert(power, type_of(x)))


def row_scales(x: Array, out: OutputSpec, scales: OutputSpec, *, is_mx: bool = False) -> Array:
    """What to divide each row by, so that its largest magnitude becomes the largest of `out`.
    With `is_mx` that is rounded up to a power of two. A row of zeros has the scale 1."""
    require(out.dtype.kind != "uint", f"symmetric quantisation needs signs, not {out.dtype}")
    is_exact = is_mx if scales.encoding is POWERS_OF_TWO else not scales.encoding
    is_exact = is_exact and scales.dtype.is_float and scales.dtype.size >= 4
    require(is_exact, f"these scales cannot be held in {_type_name(scales)}")
    last = axis_at(x, -1)
    require(length(x, last), "a row with no elements has no scale")
    largest = ops.max(abs(real(x)), [last])
    scale = hlo.select(largest == 0, 1, hlo.maximum(largest / _largest_code(out), _LEAST_NORMAL))
    return _power_above(scale) if is_mx else scale


def laid_out(scale: Array, scales: OutputSpec) -> Array:
    """Scales in the shape of their output, which may also be a vector of them all."""
    is_vector = scales.shape == (math.prod(shape_of(scale)),)
    return reshaped(scale, scales.shape) if is_vector else scale


def by_rows(x: Array, out: OutputSpec, scales: OutputSpec, *, is_mx: bool = False) -> list[Array]:
    """x quantised with a scale for each row, and those scales."""
    scale = row_scales(x, out, scales, is_mx=is_mx)
    return [rounded(real(x) / scale, out), laid_out(scale, scales)]


def by_blocks(
    x: Array, size: int, out: OutputSpec, scales: OutputSpec, *, is_mx: bool = False
) -> list[Array]:
    """x quantised with a scale for each block of its last dimension, and those scales."""
    codes, scale = by_rows(in_blocks(x, size), out, scales, is_mx=is_mx)
    return [from_blocks(codes, shape_of(x)[-1]), scale]
