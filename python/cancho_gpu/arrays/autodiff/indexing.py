"""The derivatives of `gather` and `scatter`, each of which is the other's transpose."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cancho_gpu.arrays.array import Array, as_array, map_op, with_axes
from cancho_gpu.arrays.autodiff.rules import (
    DERIVATIVES,
    Derivative,
    Linear,
    Visit,
    filled,
    named,
    or_zeros,
    rebuilt,
    widened,
)
from cancho_gpu.arrays.derivatives import unless_zero
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.elementwise import convert, select
from cancho_gpu.arrays.operations.indexing import in_range
from cancho_gpu.ir.types import I32

Scaling = Callable[[Array], Array]


def _picking(node: Node) -> dict[str, Any]:
    return {name: node.attrs[name] for name in ("along", "picked", "places")}


def _full_like(x: Array, value: float) -> Array:
    return named(filled(x._node.types[0], value))


def _one_hot(node: Node, g: Node) -> Node | None:
    """The transpose of a gather that picks one element from each row, as a `select` that fuses."""
    x, *indices = node.operands
    along = node.attrs["along"]
    if len(set(along) - {None}) < len(node.shape) or any(
        along[axis] is not None for axis in node.attrs["picked"]
    ):
        return None
    lengths = named(x)._lengths
    axes = list(lengths)
    own = [axes[along.index(axis)] for axis in range(len(node.shape))]
    spread = with_axes(Array(g, own), lengths)
    for array, axis, places in zip(
        indices, node.attrs["picked"], node.attrs["places"], strict=True
    ):
        at = map_op("min", Array(array, [own[n] for n in places]), as_array(x.shape[axis] - 1))
        here = with_axes(Array(make("iota", length=x.shape[axis]), [axes[axis]]), lengths)
        spread = select(here == map_op("max", at, as_array(0)), spread, 0)
    return spread._node


def _gather_backward(visit: Visit, cotangents: Linear) -> Linear:
    node, (g,) = visit.node, cotangents
    assert g
    x, *indices = node.operands
    if not (found := _one_hot(node, g)):
        zeros, wide = widened(_full_like(named(x), 0))._node, widened(named(g))._node
        sums = make("scatter", zeros, wide, *indices, **_picking(node), combine="add", clamps=True)
        found = convert(named(sums), x.dtype)._node
    return [found, *(None for _ in indices)]


def _gather_forward(visit: Visit, tangents: Linear) -> Linear:
    assert tangents[0]
    return [rebuilt(visit.node, tangents[0], *visit.node.operands[1:])]


class _ScatterPlaces:
    """A scatter's places, to which other arrays of its shapes are moved and from which they are
    read."""

    def __init__(self, node: Node) -> None:
        self._node, self.indices = node, node.operands[2:]
        self.y, self.x, self.updates = (widened(named(n)) for n in (node, *node.operands[:2]))

    def scatter(self, x: Array, updates: Array, combine: str = "add") -> Array:
        attrs = {**self._node.attrs, "combine": combine}
        return named(make("scatter", x._node, updates._node, *self.indices, **attrs))

    def gather(self, x: Array) -> Array:
        shape = self.updates._node.shape
        return named(make("gather", x._node, *self.indices, shape=shape, **_picking(self._node)))

    def applied(self, updates: Array) -> Array:
        """The updates, with zeros for those that are dropped."""
        clamps = self._node.attrs["clamps"]
        return updates if clamps else select(named(in_range(self._node)), updates, 0)

    def sums(self, updates: Array) -> Array:
        return self.scatter(convert(_full_like(self.x, 0), updates._node.dtype), updates)


def _for_set(places: _ScatterPlaces) -> tuple[Scaling, Scaling]:
    """Only the last update of an element counts."""

    def if_kept(g: Array) -> Array:
        return places.scatter(g, _full_like(places.updates, 0), "set")

    def if_last(g: Array) -> Array:
        if not any(each.shape for each in places.indices):
            return g
        shape = places.updates._node.shape
        turns = named(make("reshape", make("iota", length=volume(shape)), shape=shape))
        last = places.scatter(convert(_full_like(places.x, 0), I32), turns, "set")
        return select(places.gather(last) == turns, g, 0)

    return if_kept, if_last


def _for_extremum(places: _ScatterPlaces) -> tuple[Scaling, Scaling]:
    """Equal candidates for an element share it evenly."""
    x, updates, dtype = places.x, places.updates, places.x._node.dtype
    is_own = (x == places.y) | (x != x)
    is_update = (updates == places.gather(places.y)) | (updates != updates)
    ties = places.scatter(convert(is_own, dtype), convert(is_update, dtype))
    return (
        lambda g: select(is_own, g / ties, 0),
        lambda g: select(is_update, g / places.gather(ties), 0),
    )


def _for_product(places: _ScatterPlaces) -> tuple[Scaling, Scaling]:
    """The product of the other factors, with those that are zero kept out of the division.

    A lone zero among the others is a factor still, so that second derivatives are right.
    """
    x, updates = places.x, places.updates
    product = functools.partial(places.scatter, combine="multiply")
    is_zero = updates == 0
    factors, zeros = select(is_zero, 1, updates), select(is_zero, updates, 0)
    count = convert(is_zero, I32)
    other_count = places.gather(places.sums(count)) - count
    other_zero = places.gather(places.sums(zeros)) - zeros
    others = places.gather(product(x, factors)) / factors
    others = others * select(other_count == 0, 1, select(other_count == 1, other_zero, 0))
    every = product(_full_like(x, 1), updates)
    return lambda g: unless_zero(g, g * every), lambda g: unless_zero(g, g * others)


# What multiplies the derivative of x, and that of the updates, in that of the result.
_SCALINGS: dict[str, Callable[[_ScatterPlaces], tuple[Scaling, Scaling]]] = {
    "add": lambda _: (lambda g: g, lambda g: g),
    "set": _for_set,
    "min": _for_extremum,
    "max": _for_extremum,
    "multiply": _for_product,
}


def _scatter_backward(visit: Visit, cotangents: Linear) -> Linear:
    node, (cotangent,) = visit.node, cotangents
    assert cotangent
    places, g = _ScatterPlaces(node), widened(named(cotangent))
    if 0 in node.shape:
        return [None] * len(node.operands)
    of_x, of_updates = _SCALINGS[node.attrs["combine"]](places)
    found = of_x(g), places.applied(of_updates(places.gather(g)))
    return [*(convert(each, node.dtype)._node for each in found), *(None for _ in places.indices)]


def _scatter_forward(visit: Visit, tangents: Linear) -> Linear:
    node = visit.node
    places = _ScatterPlaces(node)
    x, updates = or_zeros(tangents[:2], (each.types[0] for each in node.operands[:2]))
    if node.attrs["combine"] in ("add", "set") or 0 in node.shape:
        return [rebuilt(node, x, updates, *places.indices)]
    of_x, of_updates = _SCALINGS[node.attrs["combine"]](places)
    found = places.scatter(of_x(widened(named(x))), of_updates(widened(named(updates))))
    return [convert(found, node.dtype)._node]


DERIVATIVES["gather"] = Derivative(_gather_backward, _gather_forward)
DERIVATIVES["scatter"] = Derivative(_scatter_backward, _scatter_forward)
