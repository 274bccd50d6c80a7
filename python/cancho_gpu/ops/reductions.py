"""Sums, extremes and statistics over axes."""

from __future__ import annotations

import math

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, Axes, as_array, view
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.ir.index import SIZE_MAX
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import BOOL
from cancho_gpu.ops.precision import (
    cast_like,
    countable,
    highest,
    in_wide_floats,
    lowest,
    rank_keys,
    real,
    scale_for_squares,
)


@operator
def sum(x: Array, axes: Axes) -> Array:
    """The sum, in x's type; bool gives i32"""
    x = countable(x)
    return cast_like(x, wide_sum(x, axes))


@operator
def prod(x: Array, axes: Axes) -> Array:
    """The product, in x's type; bool gives i32"""
    x = countable(x)
    return cast_like(x, hlo.reduce(hlo.convert(x, x._node.dtype.compute), axes, hlo.multiply, 1))


def _count(x: Array, axes: Axes) -> Array:
    """How many elements a reduction takes, in x's type."""
    return as_array(volume(x._lengths[axis] for axis in x._checked_axes(axes)), x._node.dtype)


@operator
def mean(x: Array, axes: Axes) -> Array:
    """The mean; integers and bool give f32"""
    return in_wide_floats(real(x), lambda x: wide_sum(x, axes) / _count(x, axes))


def deviations(x: Array, axes: Axes) -> Array:
    """x less its mean. A second pass takes away the mean's rounding error, which matters beside a
    large offset, and makes the deviations of equal elements exactly 0."""
    rough = x - mean(x, axes)
    return rough - mean(rough, axes)


def _without_offset(x: Array, axes: Axes) -> Array:
    """x as floats with the same spread. Large integers would lose it in the conversion."""
    if (dtype := (x := as_array(x))._node.dtype).is_integer and dtype.size >= 4:
        x = hlo.convert(x - min(x, axes), f"u{dtype.bits}")
    return real(x)


def _variance(centred: Array, axes: Axes, ddof: float) -> Array:
    return wide_sum(centred * centred, axes) / hlo.maximum(_count(centred, axes) - ddof, 0)


@operator
def var(x: Array, axes: Axes, ddof: float = 0) -> Array:
    """The variance, which divides by the count less `ddof`; PyTorch's default is `ddof=1`"""
    x = _without_offset(x, axes)
    return in_wide_floats(x, lambda x: _variance(deviations(x, axes), axes, ddof))


def _power(x: Array, exponent: float) -> Array:
    """A power whose gradient at 0 is 0, as in PyTorch's norms."""
    at_zero = 0 if exponent > 0 else math.inf
    return hlo.select(x == 0, at_zero, hlo.select(x == 0, 1, x) ** exponent)


@operator
def std(x: Array, axes: Axes, ddof: float = 0) -> Array:
    """The standard deviation: the square root of `var`"""

    def root(x: Array) -> Array:
        centred = deviations(x, axes)
        scale = scale_for_squares(max(abs(centred), axes))
        return _power(_variance(centred * scale, axes, ddof), 0.5) / scale

    return in_wide_floats(_without_offset(x, axes), root)


@operator
def max(x: Array, axes: Axes) -> Array:
    """The maximum, or NaN if there is one"""
    result: Array = hlo.reduce(x, axes, hlo.maximum, lowest(as_array(x)))
    return result


@operator
def min(x: Array, axes: Axes) -> Array:
    """The minimum, or NaN if there is one"""
    result: Array = hlo.reduce(x, axes, hlo.minimum, highest(as_array(x)))
    return result


@operator
def vector_norm(x: Array, axes: Axes, p: float = 2) -> Array:
    """(Σ abs(x)ᵖ)^(1/p). For an infinite `p` it is the extreme magnitude, and for 0 the count of
    elements that are not 0"""

    def norm(x: Array) -> Array:
        if math.isinf(p):
            return hlo.maximum(max(abs(x), axes), 0) if p > 0 else min(abs(x), axes)
        if p in (0, 1):
            return wide_sum(abs(x) if p else hlo.convert(x != 0, x._node.dtype), axes)
        if p == 2:
            scale = scale_for_squares(max(abs(x), axes))
            return _power(wide_sum((x * scale) ** 2, axes), 0.5) / scale
        return _power(wide_sum(_power(abs(x), p), axes), 1 / p)

    return in_wide_floats(real(x), norm)


@operator
def any(x: Array, axes: Axes) -> Array:
    """Whether some element is not 0"""
    result: Array = hlo.reduce(hlo.convert(x, BOOL), axes, hlo.or_, False)
    return result


@operator
def all(x: Array, axes: Axes) -> Array:
    """Whether no element is 0"""
    result: Array = hlo.reduce(hlo.convert(x, BOOL), axes, hlo.and_, True)
    return result


def _first_greatest(keys: Array, axis: str) -> Array:
    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> list[Array]:
        wins = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
        return [hlo.select(wins, *pair) for pair in zip(a, b, strict=True)]

    length = keys.size(axis)
    places = hlo.iota(**{axis: length})
    places = view(
        places,
        places._lengths,
        preconditions=[Precondition(f"`{axis}` is not empty", keys._lengths[axis] - 1)],
    )
    result: Array = hlo.reduce((keys, places), [axis], better, (lowest(keys), SIZE_MAX))[1]
    return result


@operator
def argmax(x: Array, axis: str) -> Array:
    """The i32 index of the maximum: the first of equals, with NaN as the greatest"""
    return _first_greatest(rank_keys(x), axis)


@operator
def argmin(x: Array, axis: str) -> Array:
    """The i32 index of the minimum: the first of equals, with NaN as the least"""
    return _first_greatest(rank_keys(x, is_falling=True), axis)
