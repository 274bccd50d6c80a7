"""The operations that write into an array at positions that other arrays hold."""

from __future__ import annotations

from collections.abc import Mapping

from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    require_equal_lengths,
    with_axes,
    with_common_dtype,
)
from cancho_gpu.arrays.graph import COMBINERS, make
from cancho_gpu.arrays.lengths import shown
from cancho_gpu.arrays.operations.indexing import as_indices, gathered_lengths, picking, starts_of
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.ir.index import Index, index
from cancho_gpu.ir.tile import Precondition


def scatter(x: Array, updates: Operand, /, combine: str = "set", **indices: Operand) -> Array:
    """x with `updates` put where `gather` would read, by `set`, `add`, `min`, `max` or `multiply`.
    An index out of range is dropped, and of duplicates the last is set"""
    if not isinstance(combine, str) or combine not in COMBINERS:
        message = f"`combine` is one of {', '.join(COMBINERS)}, not {combine!r:.40}"
        raise Refusal("usage", message, notes=suggestion(str(combine), COMBINERS))
    x, updates = with_common_dtype(as_array(x), updates)
    if not indices:
        raise Refusal("usage", "`scatter` needs indices, as in `scatter(x, updates, row=rows)`")
    arrays = {axis: as_indices(indices[axis]) for axis in x._checked_axes(indices)}
    lengths = gathered_lengths(x, arrays)
    node = make(
        "scatter",
        x._node,
        _spread(updates, lengths)._node,
        *(each._node for each in arrays.values()),
        **picking(x, arrays, list(lengths), is_slice=False),
        combine=combine,
        clamps=False,
    )
    return Array(node, x.axes)


def dynamic_update_slice(x: Array, update: Operand, /, **starts: Operand) -> Array:
    """x with `update` in it from `axis=start`, which is clamped to fit. Along such an axis, an
    update that lacks it has length 1"""
    x, update = with_common_dtype(as_array(x), update)
    arrays = starts_of(x, starts)
    lengths = x._lengths | {axis: update._lengths.get(axis, index(1)) for axis in arrays}
    fits = [
        Precondition(f"{shown(lengths[a])} fits in `{a}` of {x}", x._lengths[a] - lengths[a])
        for a in arrays
    ]
    node = make(
        "scatter",
        x._node,
        _spread(update, lengths)._node,
        *(each._node for each in arrays.values()),
        **picking(x, arrays, x.axes, is_slice=True),
        combine="set",
        clamps=True,
        preconditions=fits,
    )
    return Array(node, x.axes)


def _spread(updates: Array, lengths: Mapping[str, Index]) -> Array:
    """Broadcasts the updates to the axes of the elements that they go to."""
    places = with_axes(as_array(0, updates._node.dtype), lengths)
    require_equal_lengths(places, updates)
    if extra := updates._axes_except(*lengths):
        message = f"the updates go to {places}, which has no axis `{extra[0]}` for {updates}"
        raise Refusal("axis", message, notes=suggestion(extra[0], lengths))
    return with_axes(updates, lengths)
