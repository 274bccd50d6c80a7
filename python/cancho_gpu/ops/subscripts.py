"""`x[...]`: NumPy's subscripts, in the order of x's axes or in a dict by their names."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, as_array, map_op, view
from cancho_gpu.arrays.lengths import Length, as_index, shown
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import SIZE_MAX, Index, cdiv, index, maximum, minimum
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import BOOL, I32


def subscripted(x: Array, key: Any) -> Array:
    """x at whole numbers, slices, lists and arrays of indices."""
    by_axis = _by_axis(x, key)
    indices = {}
    if sum(isinstance(each, list | np.ndarray) for each in by_axis.values()) > 1:
        notes = ["help: make them arrays with named axes, which say whether they pair up"]
        raise Refusal("axis", "only one subscript may be a list", notes=notes)
    for axis, subscript in by_axis.items():
        if isinstance(subscript, slice):
            x = _sliced(x, axis, subscript)
        elif isinstance(subscript, numbers.Integral | Length) and not isinstance(subscript, bool):
            position = _from_the_start(subscript, x._lengths[axis])
            x = _in_range(x, axis, position, position, subscript)
            x = hlo.slice(x, **{axis: position})  # type: ignore[arg-type]
        else:
            if isinstance(subscript, list | np.ndarray):
                x, subscript = _listed(x, axis, subscript)
            indices[axis] = _wrapped(subscript, x._lengths[axis])
    return hlo.gather(x, **indices) if indices else x


def _by_axis(x: Array, key: Any) -> Mapping[str, Any]:
    if isinstance(key, Mapping):
        x._checked_axes(key)
        return key
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(part is None for part in parts):
        notes = ["help: operands line up by name; `cg.hlo.broadcast_in_dim` adds a named axis"]
        raise Refusal("axis", "`None` would add an axis that has no name", notes=notes)
    gaps = [at for at, part in enumerate(parts) if part is ...]
    if len(gaps) > 1:
        raise Refusal("usage", "a subscript has at most one `...`")
    if len(parts) - len(gaps) > x.ndim:
        raise Refusal("axis", f"{x} has fewer axes than these {len(parts) - len(gaps)} subscripts")
    if gaps:
        parts[gaps[0] : gaps[0] + 1] = [slice(None)] * (x.ndim - len(parts) + 1)
    return dict(zip(x.axes, parts, strict=False))


def _from_the_start(position: object, length: Index) -> Index:
    """A position, which counts from the end if it is negative."""
    at = as_index(position)
    return at + length if at.interval[0] < 0 and at.interval[1] <= 0 else at


def _in_range(x: Array, axis: str, low: Index, high: Index, given: object) -> Array:
    text = f"{given} is within `{axis}` of {x}"
    slacks = (low, x._lengths[axis] - 1 - high)
    return view(x, x._lengths, preconditions=[Precondition(text, slack) for slack in slacks])


def _sliced(x: Array, axis: str, given: slice) -> Array:
    length = x._lengths[axis]
    if any(isinstance(end, Array) for end in (given.start, given.stop, given.step)):
        notes = ["help: `cg.hlo.dynamic_slice` takes a start that is an array, and a length"]
        raise Refusal("shape", "a slice's length cannot depend on an array", notes=notes)
    step = as_index(1 if given.step is None else given.step)
    if not step.is_constant or not step.offset:
        raise Refusal("shape", f"a step is a fixed number other than 0, not {shown(step)}")
    is_forward = step.offset > 0
    low, high = (index(0), length) if is_forward else (index(-1), length - 1)
    preconditions = []

    def end(position: object, default: Index) -> Index:
        if position is None:
            return default
        if isinstance(position, numbers.Integral):
            position = max(-SIZE_MAX, min(int(position), SIZE_MAX))
        elif (at := as_index(position)).interval[1] > 0:
            preconditions.append(Precondition(f"the slice's end {position} is not negative", at))
        elif at.interval[0] < 0:
            preconditions.append(Precondition(f"the slice's end {position} is negative", -1 - at))
        return minimum(maximum(_from_the_start(position, length), low), high)

    start = end(given.start, low if is_forward else high)
    stop = end(given.stop, high if is_forward else low)
    span = stop - start if is_forward else start - stop
    count = cdiv(maximum(span, 0), abs(step.offset))
    if start == 0 and count == length and step == 1 and not preconditions:
        return x
    reads = {axis: ({axis: step.offset}, start)}
    return view(x, x._lengths | {axis: count}, reads, preconditions=preconditions)


def _listed(x: Array, axis: str, given: Any) -> tuple[Array, Array]:
    """x with a check of the listed positions, and those as an array along `axis`."""
    positions = np.asarray(given) if len(given) else np.zeros(0, np.int32)
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise Refusal("type", f"a list in a subscript holds whole numbers, not {given!r:.40}")
    for position in map(int, {positions.min(), positions.max()} if len(given) else ()):
        at = _from_the_start(position, x._lengths[axis])
        x = _in_range(x, axis, at, at, position)
    return x, hlo.constant(positions.astype(np.int32), [axis])


def _wrapped(given: Any, length: Index) -> Array:
    """An array of indices as i32, with the negative ones counted from the end."""
    if isinstance(given, str):
        notes = [f'help: to go by name, use a dict, as in `x[{{"{given}": 0}}]`']
        raise Refusal("type", "a subscript is no string", notes=notes)
    indices = as_array(given)
    if indices._node.dtype is BOOL:
        notes = ["help: keep the shape, with `cg.ops.where(mask, x, 0)`"]
        raise Refusal("shape", "a mask would give a length that depends on values", notes=notes)
    if not indices._node.dtype.is_integer:
        raise Refusal("type", f"indices are integers, not {indices._node.dtype}")
    indices = map_op("cast", indices, dtype=I32)
    return hlo.select(indices < 0, indices + length, indices)
