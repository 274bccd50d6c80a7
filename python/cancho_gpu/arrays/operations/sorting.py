"""The operations that put elements in order. They work on integer keys, in `kernels/sort.chx`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from cancho_gpu.arrays.array import Array, as_array, broadcast_together, with_axes
from cancho_gpu.arrays.custom_call import call_library
from cancho_gpu.arrays.derivatives import differentiated_as
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import Length, as_index, volume
from cancho_gpu.arrays.operations.elementwise import sort_keys
from cancho_gpu.arrays.operations.indexing import gather_node
from cancho_gpu.arrays.operations.shaping import slice
from cancho_gpu.ir.index import Index, index, maximum
from cancho_gpu.ir.tile import Precondition

_SHORT = 128  # up to this length, one sorting network is the fastest on every target
_CHUNK = 2048  # the most keys that a GPU sorts in one tile
_WORTH_GROUPING = 16  # times k: from this length on, top-k sorts only some groups of a row
_GROUP = 8
_MOST_SELECTED = 1 << 14  # a greater k sorts the whole row


def _keys(x: Array, axis: str, descending: bool) -> Array:
    """Integers that rise in the wanted order, with `axis` last."""
    keys = with_axes(sort_keys(x), [*x._axes_except(x._checked_axis(axis)), axis])
    return ~keys if descending else keys


def _order(keys: Array) -> Array:
    """The stable order along the last axis."""
    return _like(keys, order_of_rows(_rows(keys)))


def _rows(x: Array, *preconditions: Precondition) -> Node:
    """The matrix of x's rows, which lie along its last axis."""
    *leading, length = x._node.shape
    return make("reshape", x._node, shape=(volume(leading), length), preconditions=preconditions)


def _like(x: Array, rows: Node) -> Array:
    """The inverse of `_rows`, for rows of any length."""
    return Array(make("reshape", rows, shape=(*x._node.shape[:-1], rows.shape[1])), x.axes)


def order_of_rows(rows: Node) -> Node:
    """The stable order of each row of a matrix of i32 or i64."""
    longest = rows.shape[1].interval[1]
    width = power_of_two(max(longest, 8))
    if longest > _SHORT:
        bits, chunk = rows.dtype.bits, min(width, _CHUNK)
        return call_library("sort", "any_rows", rows, K=rows.dtype, bits=bits, chunk=chunk)[0]
    height = max(1, 256 // width)
    return call_library("sort", "short_rows", rows, K=rows.dtype, height=height, width=width)[0]


def power_of_two(least: int) -> int:
    """The first power of two from `least` up."""
    return 1 << max(least - 1, 0).bit_length()


def argsort(x: Array, axis: str, descending: bool = False) -> Array:
    """The i32 indices that `sort` would gather"""
    x = as_array(x)
    return with_axes(_order(_keys(x, axis, descending)), x.axes)


def sort(x: Any, axis: str, descending: bool = False) -> Any:
    """Sorts stably, with NaN as the greatest; a tuple is sorted by its first array"""
    if not isinstance(x, tuple | list):
        return sort([x], axis, descending)[0]
    arrays = broadcast_together(*map(as_array, x))
    order = argsort(arrays[0], axis, descending)
    return tuple(take_along(each, axis, order) for each in arrays)


def _gathered(x: Array, axis: str, places: Array) -> Array:
    return gather_node(x, {axis: places}, places._lengths, [], is_slice=False)


@functools.partial(differentiated_as, reference=_gathered)
def _taken(x: Array, axis: str, places: Array) -> Array:
    x, in_rows = (with_axes(each, [*x._axes_except(axis), axis]) for each in (x, places))
    (taken,) = call_library("sort", "take", _rows(x), _rows(in_rows), T=x._node.dtype)
    return with_axes(_like(in_rows, taken), places.axes)


def take_along(x: Array, axis: str, places: Array) -> Array:
    """The elements of x at `places`, which have all x's axes and are in range."""
    if x._lengths[axis] == 0:
        return x
    is_short = places._lengths[axis].interval[1] < _SHORT
    return (_gathered if is_short else _taken)(x, axis, places)


def first_in_order(x: Array, axis: str, k: int | Length, descending: bool) -> Array:
    """The first `k` indices of `argsort`, without sorting all of a long row."""
    keys = _keys(x, axis, descending)
    count, length = as_index(k), x._lengths[axis]
    longest = length.interval[1] // _WORTH_GROUPING
    if not count.is_constant or not 0 < count.offset <= min(longest, _MOST_SELECTED):
        return with_axes(slice(_order(keys), **{axis: (0, k)}), x.axes)
    rows = _rows(keys, Precondition(f"{k} elements fit in `{axis}` of {x}", length - count))
    return with_axes(_like(keys, _first_of_rows(rows, count.offset, index(1))), x.axes)


def _first_of_rows(rows: Node, k: int, is_needed: Index) -> Node:
    """Finds the k groups with the least minima, in the same way, and then sorts only their keys."""
    length = rows.shape[1]
    if length.interval[1] > _GROUP * k:
        (minima,) = call_library("top_k", "group_minima", rows, K=rows.dtype)
        best_groups = _first_of_rows(minima, k, maximum(length - _GROUP * k, 0))
    else:
        best_groups = make("constant", values=np.zeros((1, k), np.int32))  # which is not read
    given = {"is_needed": is_needed}
    return call_library("top_k", "first_keys", rows, best_groups, given=given, K=rows.dtype, k=k)[0]
