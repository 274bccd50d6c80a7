"""The operations that move elements without computing: each is a view, or made of some."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cancho_gpu.arrays.array import (
    Array,
    Axes,
    Operand,
    as_array,
    element_type,
    require_equal_lengths,
    view,
    with_axes,
    with_common_dtype,
)  # fmt: skip
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import Length, as_index, shown, volume
from cancho_gpu.arrays.operations.elementwise import convert, select
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Index, cdiv, div, index, maximum
from cancho_gpu.ir.tile import Precondition

PerAxis = int | Mapping[str, Any]


def iota(dtype: object = "i32", /, **length: int | Length) -> Array:
    """0, 1, 2… along one new axis: `iota(position=8)`"""
    if len(length) != 1:
        raise Refusal("axis", "`iota` takes one axis and its length, such as `position=8`")
    ((axis, count),) = length.items()
    return convert(Array(make("iota", length=as_index(count)), [axis]), element_type(dtype))


def broadcast_in_dim(x: Operand, /, **lengths: int | Length) -> Array:
    """Repeats x along new axes, which come first"""
    x = as_array(x)
    if present := [axis for axis in lengths if axis in x.axes]:
        raise Refusal("axis", f"{x} has an axis `{present[0]}` already")
    return with_axes(x, {axis: as_index(n) for axis, n in lengths.items()} | x._lengths)


def transpose(x: Array, axes: Axes) -> Array:
    """Puts x's axes in this order"""
    x = as_array(x)
    if missing := x._axes_except(*x._checked_axes(axes)):
        raise Refusal("axis", f"the order leaves out the axis `{missing[0]}` of {x}")
    return with_axes(x, x._checked_axes(axes))


def reshape(x: Array, axes: Axes | None = None, /, **lengths: int | Length | None) -> Array:
    """Replaces `axes`, or all, by new ones in row-major order. One length may be None"""
    x = as_array(x)
    old = x.axes if axes is None else x._checked_axes(axes)
    at = min(map(x.axes.index, old), default=0)  # where the new axes go
    others = x._axes_except(*old)
    x = with_axes(x, [*others[:at], *old, *others[at:]])
    before = [x._lengths[axis] for axis in old]
    given = {axis: as_index(n) for axis, n in lengths.items() if n is not None}
    if len(lengths) - len(given) > 1:
        raise Refusal("shape", "only one of the new lengths may be left out")
    new = [
        given[axis] if axis in given else _inferred_length(before, list(given.values()))
        for axis in lengths
    ]
    text = f"{' and '.join(map(shown, new)) or 1} hold the elements of {', '.join(old)} in {x}"
    shape = (*x._node.shape[:at], *new, *x._node.shape[at + len(old) :])
    node = make(
        "reshape",
        x._node,
        shape=shape,
        preconditions=[Precondition.equal(text, volume(new), volume(before))],
    )
    return Array(node, [*others[:at], *lengths, *others[at:]])


def merged(x: Array, *groups: Mapping[str, Index]) -> Node:
    """Broadcasts x to the groups' axes, and makes one axis of each group, as a kernel takes it."""
    whole = with_axes(x, {axis: n for group in groups for axis, n in group.items()})
    return make("reshape", whole._node, shape=tuple(volume(group.values()) for group in groups))


def unmerged(node: Node, *groups: Mapping[str, Index]) -> Array:
    """The inverse of `merged`."""
    lengths = {axis: n for group in groups for axis, n in group.items()}
    return Array(make("reshape", node, shape=tuple(lengths.values())), list(lengths))


def _inferred_length(before: Sequence[Index], given: Sequence[Index]) -> Index:
    """The length that, with those `given`, holds as many elements as the lengths `before`."""
    left = list(before)
    divisor = index(1)
    for length in given:
        if length in left:
            left.remove(length)
        else:
            divisor = volume([divisor, length])
    if not divisor.is_constant or not divisor.offset:
        raise Refusal(
            "shape", f"the length that is left out cannot be found by dividing by {shown(divisor)}"
        )
    return div(volume(left), divisor)


def _with_defaults(axis: str, given: object, defaults: Sequence[object], form: str) -> list[Any]:
    """Completes a tuple of at least two values from `defaults`. `form` is how to write it."""
    if not isinstance(given, tuple | list) or not 2 <= len(given) <= len(defaults):
        raise Refusal("usage", f"`{axis}` takes {form}, not {given!r:.40}")
    return [*given, *defaults[len(given) :]]


def fixed_int(name: str, value: object, minimum: int = 1) -> int:
    """An option's value, which must be known when tracing and be at least `minimum`."""
    if not (found := as_index(value)).is_constant or found.offset < minimum:
        raise Refusal("shape", f"{name} must be a fixed number from {minimum} up, not {value}")
    return found.offset


def slice(x: Array, /, **ranges: int | Length | tuple[int | Length, ...]) -> Array:
    """Slices by `axis=(start, limit)` or `(start, limit, stride)`; `axis=i` takes the axis away"""
    x = as_array(x)
    lengths = x._lengths
    reads = {}
    preconditions = []
    for axis in x._checked_axes(ranges):
        given: Any = ranges[axis]
        is_range = isinstance(given, tuple | list)
        bounds = given if is_range else (given, as_index(given) + 1)
        *ends, stride = _with_defaults(axis, bounds, (0, 0, 1), "(start, limit, stride)")
        start, limit = map(as_index, ends)
        stride = fixed_int("a stride", stride)
        text = f"0 <= {shown(start)} <= {shown(limit)} <= {shown(lengths[axis])}, on `{axis}`"
        preconditions += [
            Precondition(text, slack) for slack in (start, limit - start, lengths[axis] - limit)
        ]
        reads[axis] = {axis: stride}, start
        lengths[axis] = cdiv(limit - start, stride)
        if not is_range:
            del lengths[axis]
    return view(x, lengths, reads, preconditions=preconditions)


def reverse(x: Array, axes: Axes) -> Array:
    """Reverses x along `axes`"""
    x = as_array(x)
    return view(x, x._lengths, {a: ({a: -1}, x._lengths[a] - 1) for a in x._checked_axes(axes)})


def pad(x: Array, value: Operand, /, **widths: tuple[int | Length, ...]) -> Array:
    """Pads by `axis=(low, high)` or `(low, high, interior)`. A negative edge cuts"""
    x, value = with_common_dtype(x, value)
    for axis in x._checked_axes(widths):
        *edges, interior = _with_defaults(axis, widths[axis], (0, 0, 0), "(low, high, interior)")
        low, high = map(as_index, edges)
        length = x._lengths[axis]
        if fixed_int("interior padding", interior, 0):
            # Pad after every element along a new axis, merge the two, and cut the last padding.
            inner = f"{axis}'"
            spaced = view(x, x._lengths | {inner: index(1)})
            spaced = view(spaced, x._lengths | {inner: index(1 + interior)}, fill=value)
            x = reshape(spaced, [axis, inner], **{axis: None})
            length = maximum(x._lengths[axis] - interior, 0)
            x = view(x, x._lengths | {axis: length})
        x = view(x, x._lengths | {axis: low + length + high}, {axis: ({axis: 1}, -low)}, value)
    return x


def concatenate(arrays: Sequence[Array], axis: str) -> Array:
    """Joins arrays along an axis. Their other axes must agree"""
    if isinstance(arrays, Array) or not len(arrays):
        raise Refusal("usage", "`concatenate` takes a list of arrays, with at least one")
    first, *_ = arrays = with_common_dtype(*arrays)
    for x in arrays:
        x._checked_axes([axis, *first._axes_except(axis)])
        first._checked_axes(x.axes)
        require_equal_lengths(first, x, axis)
    # Each array is shifted to its place in the result, and `select` chooses among them.
    total = sum((x._lengths[axis] for x in arrays), index(0))
    start = index(0)
    result = None
    for x in arrays:
        moved = view(x, first._lengths | {axis: total}, {axis: ({axis: 1}, -start)})
        places = Array(make("iota", length=total), [axis])
        result = moved if result is None else select(places < start, result, moved)
        start += x._lengths[axis]
    assert result is not None
    return result


def per_axis(name: str, given: PerAxis, axes: Sequence[str], default: int) -> list[Any]:
    """An option's value for each of `axes`, from one value for all or from a dict by axis."""
    if not isinstance(given, Mapping):
        return [given] * len(axes)
    if unknown := [axis for axis in given if axis not in axes]:
        raise Refusal("axis", f"`{name}` has `{unknown[0]}`, which is not one of {', '.join(axes)}")
    return [given.get(axis, default) for axis in axes]


def edge_pair(padding: object) -> tuple[int, int]:
    """An axis's padding as `(low, high)`, from that or from one number for both."""
    pair = padding if isinstance(padding, tuple | list) else (padding, padding)
    low, high = _with_defaults("padding", pair, (0, 0), "(low, high)")
    return fixed_int("padding", low, 0), fixed_int("padding", high, 0)


def windows(
    x: Array,
    sizes: Mapping[str, Any],
    fill: Operand,
    strides: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
) -> Array:
    """A view of x's sliding windows, as in im2col.

    Each axis `h` of `sizes` then counts windows, and a new axis `h'` runs within a window.
    """
    axes = x._checked_axes(sizes)
    lengths = x._lengths
    reads = {}
    preconditions = []
    options = {"strides": (strides, 1), "padding": (padding, 0), "dilation": (dilation, 1)}
    columns = (per_axis(name, given, axes, default) for name, (given, default) in options.items())
    for axis, stride, edges, step in zip(axes, *columns, strict=True):
        low, high = edge_pair(edges)
        size, stride = fixed_int("a window", sizes[axis]), fixed_int("a stride", stride)
        slack = lengths[axis] + low + high - (size - 1) * fixed_int("a dilation", step) - 1
        preconditions.append(
            Precondition(f"a window fits in the padded axis `{axis}` of {x}", slack)
        )
        lengths |= {axis: div(slack, stride) + 1, f"{axis}'": index(size)}
        reads[axis] = {axis: stride, f"{axis}'": step}, index(-low)
    return view(x, lengths, reads, as_array(fill, x._node.dtype), preconditions)
