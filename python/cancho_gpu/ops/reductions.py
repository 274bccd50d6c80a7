"""Sums, extremes and statistics over axes."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Axes,
    as_array,
    view,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.elementwise import sort_keys
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.ir.index import SIZE_MAX
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import BOOL, I32
from cancho_gpu.ops.precision import cast_like, in_wide_floats, lowest


@operator
def sum(x: Array, axes: Axes) -> Array:
    """The sum, in x's type; bool gives i32"""
    x = as_array(x)
    return (
        wide_sum(hlo.convert(x, I32), axes)
        if x._node.dtype is BOOL
        else cast_like(x, wide_sum(x, axes))
    )


@operator
def mean(x: Array, axes: Axes) -> Array:
    """The mean, of floats"""
    return in_wide_floats(
        x, lambda x: wide_sum(x, axes) / volume(x._lengths[axis] for axis in x._checked_axes(axes))
    )


@operator
def max(x: Array, axes: Axes) -> Array:
    """The maximum, or NaN if there is one"""
    result: Array = hlo.reduce(x, axes, hlo.maximum, lowest(as_array(x)))
    return result


@operator
def argmax(x: Array, axis: str) -> Array:
    """The i32 index of the maximum: the first of equals, with NaN as the greatest"""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> list[Array]:
        wins = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
        return [hlo.select(wins, *pair) for pair in zip(a, b, strict=True)]

    keys = sort_keys(as_array(x))
    places = hlo.iota(**{axis: keys.size(axis)})
    places = view(
        places,
        places._lengths,
        preconditions=[Precondition(f"`{axis}` is not empty", keys._lengths[axis] - 1)],
    )
    result: Array = hlo.reduce((keys, places), [axis], better, (lowest(keys), SIZE_MAX))[1]
    return result
