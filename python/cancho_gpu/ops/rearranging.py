"""NumPy's ways to make, join, cut and repeat arrays."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    axis_name,
    element_type,
    is_number,
    view,
    with_axes,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import Length, as_index
from cancho_gpu.arrays.operations.shaping import fixed_int
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import index, maximum, minimum
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import BOOL


@operator
def full_like(x: Array, value: Operand, dtype: object = None) -> Array:
    """An array with x's axes and, by default, its type, in which every element is `value`"""
    x = as_array(x)
    kind = x._node.dtype if dtype is None else element_type(dtype)
    if not is_number(value) and as_array(value).axes:
        raise Refusal("axis", f"the value has no axes, but it is {value}")
    return with_axes(hlo.convert(as_array(value, kind), kind), x._lengths)


@operator
def zeros_like(x: Array, dtype: object = None) -> Array:
    """`full_like(x, 0)`"""
    return full_like(x, 0, dtype)


@operator
def ones_like(x: Array, dtype: object = None) -> Array:
    """`full_like(x, 1)`"""
    return full_like(x, 1, dtype)


@operator
def stack(arrays: Sequence[Array], axis: str) -> Array:
    """Joins arrays along a new first axis"""
    if not isinstance(arrays, tuple | list) or not arrays:
        raise Refusal("usage", "`stack` takes a list of arrays, with at least one")
    return hlo.concatenate([hlo.broadcast_in_dim(x, **{axis_name(axis): 1}) for x in arrays], axis)


@operator
def split(x: Array, axis: str, parts: int | Sequence[int | Length]) -> tuple[Array, ...]:
    """Cuts an axis into so many equal parts, or into parts of these lengths"""
    x = as_array(x)
    whole = x.size(axis)
    if not isinstance(parts, tuple | list):
        parts = [whole // fixed_int("the number of parts", parts)] * fixed_int("parts", parts)
    ends = list(itertools.accumulate(parts, initial=0))
    text = f"parts of {', '.join(map(str, parts))} make up `{axis}` of {x}"
    fits = Precondition.equal(text, as_index(ends[-1]), as_index(whole))
    x = view(x, x._lengths, preconditions=[fits])
    return tuple(hlo.slice(x, **{axis: pair}) for pair in itertools.pairwise(ends))


@operator
def roll(x: Array, axis: str, shift: Operand) -> Array:
    """Moves elements `shift` places on, and those that leave one end in at the other. The shift may
    be an array"""
    x = as_array(x)
    length = x.size(axis)
    if isinstance(shift, int) and isinstance(length, int):
        cut = -shift % length if length else 0
        return hlo.concatenate([x[{axis: slice(cut, None)}], x[{axis: slice(cut)}]], axis)
    if not (shift := as_array(shift))._node.dtype.is_integer:
        raise Refusal("type", f"a shift is an integer, not {shift}")
    shift = hlo.convert(hlo.convert(shift, "i64") % length, "i32")
    places = hlo.iota(**{axis: length})
    places = (with_axes(places, shift._lengths | places._lengths) - shift) % length
    never_empty = hlo.pad(x, 0, **{axis: (0, 1)})
    rolled = hlo.gather(never_empty, **{axis: places})
    return with_axes(rolled, [*x.axes, *rolled._axes_except(*x.axes)])


@operator
def pad(x: Array, widths: Mapping[str, tuple[int, int]], mode: str) -> Array:
    """Pads with x's own elements, by widths such as `{"h": (1, 2)}`, as NumPy's modes `edge`,
    `reflect` and `wrap` do. A negative width cuts. `hlo.pad` pads with one value"""
    if mode not in ("edge", "reflect", "wrap"):
        raise Refusal("usage", f'`mode` is "edge", "reflect" or "wrap", not {mode!r:.40}')
    if not isinstance(widths, Mapping) or any(
        not isinstance(pair, tuple | list) or len(pair) != 2 for pair in widths.values()
    ):
        raise Refusal("usage", f"`widths` has (low, high) for each axis, not {widths!r:.40}")
    x = as_array(x)
    sources = {}
    for axis in x._checked_axes(widths):
        (low, high), length = widths[axis], x.size(axis)
        places = hlo.iota(**{axis: low + length + high}) - low  # `gather` clamps them to the edges
        if mode == "wrap":
            places %= length
        elif mode == "reflect":
            last = hlo.maximum(as_array(length - 1), 1)
            places = last - abs(places % (2 * last) - last)
        sources[axis] = places
    return hlo.gather(x, **sources)


def _copies(x: Array, axis: str, count: int | Length, order: Sequence[str]) -> Array:
    copies = hlo.broadcast_in_dim(x, **{"'": count})
    return with_axes(hlo.reshape(copies, order, **{x._checked_axis(axis): None}), x.axes)


@operator
def repeat(x: Array, axis: str, count: int | Length) -> Array:
    """Repeats each element along an axis: a, a, b, b"""
    return _copies(as_array(x), axis, count, [axis, "'"])


@operator
def tile(x: Array, axis: str, count: int | Length) -> Array:
    """Repeats the whole of an axis: a, b, a, b"""
    return _copies(as_array(x), axis, count, ["'", axis])


@operator
def diagonal(x: Array, row: str, column: str, offset: int = 0) -> Array:
    """The main diagonal, or one `offset` places above it, along the axis `row`"""
    x = as_array(x)
    x._checked_axes([row, column])
    starts = {row: maximum(-as_index(offset), 0), column: maximum(as_index(offset), 0)}
    lengths = {axis: n for axis, n in x._lengths.items() if axis != column}
    lengths[row] = maximum(minimum(*(x._lengths[a] - start for a, start in starts.items())), 0)
    return view(x, lengths, {axis: ({row: 1}, start) for axis, start in starts.items()})


@operator
def diff(x: Array, axis: str) -> Array:
    """Each element less the one before it; for bool, whether they differ"""
    x = as_array(x)
    lengths = x._lengths | {axis: maximum(as_index(x.size(axis)) - 1, 0)}
    before, after = (view(x, lengths, {axis: ({axis: 1}, index(start))}) for start in (0, 1))
    return after != before if x._node.dtype is BOOL else after - before
