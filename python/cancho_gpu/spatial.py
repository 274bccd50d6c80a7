"""Neighbours among points, by Euclidean distance, within `cg.jit` or on tensors with named axes.

`among` is the axis that counts the points, and `over` that of their coordinates, whose length is
fixed. The queries have `over` too, and any other axes. An axis that both have is a batch of sets.
A result has the queries' axes and then `among`, which counts neighbours. The index -1 means none.
"""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, NamedTuple

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    map_op,
    require_equal_lengths,
    with_axes,
    with_common_dtype,
)
from cancho_gpu.arrays.custom_call import call_library
from cancho_gpu.arrays.derivatives import stop_gradient
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.arrays.operations.shaping import fixed_int, merged, unmerged
from cancho_gpu.arrays.operations.sorting import order_of_rows
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import index
from cancho_gpu.ops.precision import widened

__all__ = ["Neighbors", "k_nearest", "within_radius"]

_TREE_DIMENSIONS = 8  # with more, bounding boxes rule out too few points


class Neighbors(NamedTuple):
    """What `within_radius` finds."""

    indices: Array  # for each query up to `most`, in no particular order, and then -1
    counts: Array  # how many each query has, even if that is more than `most`
    overflowed: Array  # one bool: whether any query has more, so that `indices` lacks some


class _Search:
    """The points and the queries as the kernels take them: [set, point, coordinate]."""

    def __init__(self, points: Array, queries: Array, among: str, over: str) -> None:
        points, queries = map(widened, with_common_dtype(as_array(points), as_array(queries)))
        points._checked_axes([among, queries._checked_axis(over)])
        if among in queries.axes:
            notes = [f'help: call theirs something else, as in `rename({among}="query")`']
            raise Refusal("axis", f"the queries {queries} have the axis `{among}`", notes=notes)
        require_equal_lengths(points, queries)
        self._among, self._axes = among, queries._axes_except(over)
        self._sets = {a: points._lengths[a] for a in points._axes_except(among, over)}
        queries._checked_axes(self._sets)
        self._own = {a: queries._lengths[a] for a in queries._axes_except(over, *self._sets)}
        self.dimensions = fixed_int(f"the length of `{over}`", points.size(over))
        coordinates = {over: index(self.dimensions)}
        self.points = merged(
            stop_gradient(points), self._sets, {among: points._lengths[among]}, coordinates
        )
        self.queries = merged(stop_gradient(queries), self._sets, self._own, coordinates)

    def launch(self, file: str, entry: str, *operands: Node, **constants: Any) -> list[Node]:
        dtype = self.points.dtype
        return call_library(file, entry, *operands, T=dtype, d=self.dimensions, **constants)

    def named(self, node: Node) -> Array:
        """A result [set, query], or [set, query, neighbour], with the caller's axes."""
        last = {self._among: node.shape[2]} if node.shape[2:] else {}
        return with_axes(unmerged(node, self._sets, self._own, last), [*self._axes, *last])


@operator
def k_nearest(points: Array, queries: Array, among: str, over: str, k: int) -> tuple[Array, Array]:
    """The distances to each query's k nearest points, in rising order, and their i32 indices.
    Of equally near points the first is taken. Where there are too few, the distance is infinite"""
    search, k = _Search(points, queries, among, over), fixed_int("k", k)
    if search.dimensions <= _TREE_DIMENSIONS:
        found = search.launch("nearest", "search_tree", *_tree(search), search.queries, k=k)
    else:
        found = search.launch("nearest", "search_all", search.points, search.queries, k=k)
    indices = search.named(found[0])
    # The distances are computed again here, so that they have derivatives. The padding keeps the
    # axis from being empty.
    chosen = hlo.gather(hlo.pad(widened(points), 0, **{among: (0, 1)}), **{among: indices})
    squares = wide_sum(
        (gaps := hlo.select(indices < 0, 0, chosen - widened(queries))) * gaps, [over]
    )
    roots = hlo.select(squares == 0, 0, hlo.sqrt(hlo.select(squares == 0, 1, squares)))
    distances = with_axes(hlo.select(indices < 0, math.inf, roots), indices.axes)
    return hlo.convert(distances, as_array(points)._node.dtype), indices


def _tree(search: _Search) -> list[Node]:
    """Bounding boxes over the points in Morton order, and that order."""
    points = Array(search.points, ["set", "point", "coordinate"])
    corners = [
        hlo.reduce(
            hlo.select(abs(points) < math.inf, points, start),
            "point",
            functools.partial(map_op, extreme),
            start,
        )._node
        for extreme, start in (("min", math.inf), ("max", -math.inf))
    ]
    (keys,) = search.launch("nearest", "morton_keys", search.points, *corners)
    order = order_of_rows(keys)
    return [*search.launch("nearest", "build_tree", search.points, order), order]


@operator
def within_radius(
    points: Array, queries: Array, among: str, over: str, radius: Operand, most: int
) -> Neighbors:
    """The points at no more than `radius` from each query: `indices`, `counts`, and whether they
    `overflowed` the `most` that there is room for"""
    search, most = _Search(points, queries, among, over), fixed_int("most", most)
    if isinstance(radius, numbers.Real) and not float(radius) >= 0:
        raise Refusal("usage", f"a radius is a number from 0 up, not {radius}")
    if (reach := as_array(radius, search.points.dtype)).axes:
        raise Refusal("axis", f"a radius is one number, not {reach}")
    limit = stop_gradient(hlo.convert(reach, search.points.dtype))._node
    limit = make("reshape", limit, shape=(index(1),))

    launch = functools.partial(search.launch, "radius_search")
    (keys,) = launch("point_slots", search.points, limit)
    order = order_of_rows(keys)
    coordinates, in_order = launch("arrange", search.points, keys, order)
    (starts,) = call_library("radius_search", "slot_starts", in_order)
    found = launch("search", coordinates, order, starts, search.queries, limit, most=most)
    indices, counts = map(search.named, found)
    return Neighbors(indices, counts, hlo.reduce(counts > most, counts.axes, hlo.or_, False))
