"""The operations that choose elements by their values, or by another array's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    map_op,
    require_equal_lengths,
    with_axes,
)
from cancho_gpu.arrays.custom_call import call
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import Length, as_index, shown, volume
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Index, index
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import I32


def as_indices(given: Operand) -> Array:
    if not (x := as_array(given))._node.dtype.is_integer:
        raise Refusal("type", f"indices are integers, not {x._node.dtype}")
    return map_op("cast", x, dtype=I32)


def gather_node(
    x: Array,
    indices: Mapping[str, Array],
    lengths: Mapping[str, Index],
    preconditions: list[Precondition],
    *,
    is_slice: bool,
) -> Array:
    """A `gather` node with the axes `lengths`, which reads x at `indices` on their axes.

    With `is_slice`, each index is the start of a run along its axis, and not a single position.
    """
    node = make(
        "gather",
        x._node,
        *(each._node for each in indices.values()),
        shape=tuple(lengths.values()),
        **picking(x, indices, list(lengths), is_slice=is_slice),
        preconditions=preconditions,
    )
    return Array(node, list(lengths))


def picking(
    x: Array, indices: Mapping[str, Array], axes: Sequence[str], *, is_slice: bool
) -> dict[str, Any]:
    """The attributes that say which element of x each element of an array with `axes` is."""
    along = (None if axis in indices and not is_slice else axes.index(axis) for axis in x.axes)
    return {
        "along": tuple(along),
        "picked": tuple(map(x.axes.index, indices)),
        "places": tuple(tuple(map(axes.index, each.axes)) for each in indices.values()),
    }


def positions(scatter: Node, axis: int) -> tuple[Array, Array | None]:
    """Where a scatter's updates go on one axis of x, and a test of that if they may be dropped.

    Both have some of the updates' axes, which are named by their numbers.
    """
    x, updates, *indices = scatter.operands
    attrs, own = scatter.attrs, scatter.attrs["along"][axis]
    at, extent = as_array(0), index(1)
    if own is not None:
        extent = updates.shape[own]
        at = Array(make("iota", length=extent), [str(own)])
    if axis not in attrs["picked"]:
        return at, None
    which = attrs["picked"].index(axis)
    start = Array(indices[which], [str(place) for place in attrs["places"][which]])
    last, is_inside = as_array(x.shape[axis] - extent), None
    if attrs["clamps"]:
        start = map_op("max", map_op("min", start, last), as_array(0))
    else:
        is_inside = (start >= 0) & (start <= last)
    if own is None:
        return start, is_inside
    return with_axes(start, start._lengths | at._lengths) + at, is_inside


def in_range(scatter: Node) -> Node:
    """Whether each of a scatter's updates is applied, rather than dropped."""
    lengths = {str(axis): length for axis, length in enumerate(scatter.operands[1].shape)}
    mask = with_axes(as_array(True), lengths)
    for axis in scatter.attrs["picked"]:
        if (is_inside := positions(scatter, axis)[1]) is not None:
            mask &= is_inside
    return mask._node


def gathered_lengths(x: Array, arrays: Mapping[str, Array]) -> dict[str, Index]:
    """The axes of x, with those of an array of indices in place of each that it picks from."""
    lengths: dict[str, Index] = {}
    for axis, length in x._lengths.items():
        if axis not in arrays:
            lengths[axis] = length
            continue
        require_equal_lengths(x, arrays[axis], *arrays)
        for other in arrays.values():
            require_equal_lengths(other, arrays[axis])
        lengths |= {
            a: n for a, n in arrays[axis]._lengths.items() if a not in x._axes_except(*arrays)
        }
    return lengths


def starts_of(x: Array, starts: Mapping[str, Operand]) -> dict[str, Array]:
    """The start of a slice on each of some axes of x."""
    arrays = {axis: as_indices(starts[axis]) for axis in x._checked_axes(starts)}
    if any(start.axes for start in arrays.values()):
        message = "a slice's start has no axes; for many starts, use `gather` or `scatter`"
        raise Refusal("axis", message)
    return arrays


def gather(x: Array, /, **indices: Operand) -> Array:
    """Reads x at indices, which are clamped. `axis=indices` puts their axes in its place, and
    those that x has too line up"""
    x = as_array(x)
    arrays = {axis: as_indices(indices[axis]) for axis in x._checked_axes(indices)}
    lengths = gathered_lengths(x, arrays)
    preconditions = [
        Precondition(f"`{axis}` of {x} is not empty", x._lengths[axis] - 1) for axis in arrays
    ]
    return gather_node(x, arrays, lengths, preconditions, is_slice=False)


def dynamic_slice(x: Array, /, **ranges: tuple[Operand, int | Length]) -> Array:
    """Slices by `axis=(start, length)`. The start may be an array of rank 0, clamped to fit"""
    x = as_array(x)
    starts = starts_of(x, {axis: start for axis, (start, _) in ranges.items()})
    lengths = x._lengths | {axis: as_index(length) for axis, (_, length) in ranges.items()}
    preconditions = [
        Precondition(f"{shown(lengths[a])} fits in `{a}` of {x}", x._lengths[a] - lengths[a])
        for a in ranges
    ]
    return gather_node(x, starts, lengths, preconditions, is_slice=True)


def call_on_rows(text: str, x: Array, axis: str) -> Array:
    """Runs the kernel `text`, which maps a matrix to a matrix, with `axis` along its rows."""
    rows = with_axes(x, [*x._axes_except(axis), axis])
    *leading, length = shape = rows._node.shape
    (result,) = call(text, make("reshape", rows._node, shape=(volume(leading), length)))
    return with_axes(Array(make("reshape", result, shape=shape), rows.axes), x.axes)
