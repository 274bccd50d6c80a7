"""Operators that choose among elements, by their values or by their places."""

from __future__ import annotations

import math

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    axis_name,
    map_op,
    require_equal_lengths,
    with_axes,
    with_common_dtype,
)
from cancho_gpu.arrays.custom_call import call, library
from cancho_gpu.arrays.graph import make
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import Length, volume
from cancho_gpu.arrays.operations.elementwise import sort_keys
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import I32


@operator
def where(condition: Array, a: Operand, b: Operand) -> Array:
    """a where the condition holds, and b elsewhere"""
    return hlo.select(condition, a, b)


@operator
def clip(x: Array, low: Operand = None, high: Operand = None) -> Array:
    """Limits x to a range, of which either end may be left out. NaN stays"""
    x = as_array(x)
    # Strict comparisons, so that at an end the gradient goes to x.
    if low is not None:
        x = hlo.select(hlo.compare(x, low, "LT") | _is_nan(low, x), low, x)
    if high is not None:
        x = hlo.select(hlo.compare(x, high, "GT") | _is_nan(high, x), high, x)
    return x


def _is_nan(limit: Operand, x: Array) -> Array:
    return isnan(as_array(limit, x._node.dtype))


@operator
def isnan(x: Array) -> Array:
    """Whether x is NaN"""
    return hlo.compare(x, x, "NE")


@operator
def isinf(x: Array) -> Array:
    """Whether x is infinite"""
    x = as_array(x)
    return abs(x) == math.inf if x._node.dtype.is_float else isnan(x)


def _offsets(x: Array, row: str, column: str) -> Array:
    """For each element of a matrix, how far it is above the main diagonal."""
    rows, columns = (hlo.iota(**{axis: x.size(axis)}) for axis in x._checked_axes([row, column]))
    return with_axes(columns, rows._lengths | columns._lengths) - rows


@operator
def tril(x: Array, row: str, column: str, diagonal: Operand = 0) -> Array:
    """x with zeros above a diagonal: the main one, or one so many places above it"""
    x = as_array(x)
    return with_axes(hlo.select(_offsets(x, row, column) <= diagonal, x, 0), x.axes)


@operator
def triu(x: Array, row: str, column: str, diagonal: Operand = 0) -> Array:
    """x with zeros below a diagonal, as for `tril`"""
    x = as_array(x)
    return with_axes(hlo.select(_offsets(x, row, column) >= diagonal, x, 0), x.axes)


@operator
def one_hot(ids: Array, axis: str, classes: int | Length, dtype: object = "f32") -> Array:
    """1 at each id along a new last axis, and 0 elsewhere. An id out of range gives only zeros"""
    if not (ids := as_array(ids))._node.dtype.is_integer:
        raise Refusal("type", f"ids are integers, not {ids}")
    if axis in ids.axes:
        raise Refusal("axis", f"{ids} has an axis `{axis}` already")
    places = hlo.iota(**{axis_name(axis): classes})
    places = with_axes(places, ids._lengths | places._lengths)
    return hlo.convert(places == map_op("cast", ids, dtype=I32), dtype)


@operator
def searchsorted(sorted: Array, values: Operand, axis: str, side: str = "left") -> Array:
    """The i32 place of each value along the rising `axis`: before its equals, or with `"right"`
    after them. NaN is the greatest, and the other axes of `sorted` are batches"""
    if side not in ("left", "right"):
        raise Refusal("usage", f'`side` is "left" or "right", not {side!r:.40}')
    sorted, values = with_common_dtype(sorted, values)
    batch = sorted._axes_except(sorted._checked_axis(axis))
    require_equal_lengths(sorted, values, axis)
    lengths = {a: sorted._lengths[a] for a in batch} | values._lengths
    rows = volume(lengths[a] for a in batch)
    queries = volume(n for a, n in lengths.items() if a not in batch)
    table = with_axes(sort_keys(sorted), [*batch, axis])._node
    wanted = with_axes(sort_keys(values), lengths)._node
    (counts,) = call(
        library("search_sorted", T=table.dtype, W=128, RIGHT=int(side == "right")),
        make("reshape", table, shape=(rows, table.shape[-1])),
        make("reshape", wanted, shape=(rows, queries)),
    )
    result = Array(make("reshape", counts, shape=wanted.shape), list(lengths))
    return with_axes(result, values.axes) if len(lengths) == values.ndim else result
