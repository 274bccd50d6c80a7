"""The operations that take axes away: reductions, also over windows, and products."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cancho_gpu.arrays.array import (
    Array,
    Axes,
    Operand,
    as_array,
    broadcast_together,
    element_type,
    number,
    require_equal_lengths,
    view,
    with_axes,
    with_common_dtype,
)  # fmt: skip
from cancho_gpu.arrays.graph import Node, fastest_axis, make
from cancho_gpu.arrays.operations.elementwise import add, convert
from cancho_gpu.arrays.operations.shaping import PerAxis, windows
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import cdiv, index

_SPLIT_LENGTH = 4096  # a long reduction to one value is first done in parallel parts of this length
_LONG_AXIS = 256  # from this length on, an axis is reduced in a step of its own


def reduce(x: Any, axes: Axes, body: Callable[..., Any], init: Any) -> Any:
    """Reduces by an associative and commutative `body(a, b)`, whose identity is `init`. All three
    may be of tuples"""
    if not isinstance(x, tuple | list):
        return reduce([x], axes, lambda a, b: [body(a[0], b[0])], [init])[0]
    arrays = broadcast_together(*map(as_array, x))
    over = arrays[0]._checked_axes(axes)
    dtypes = [each._node.dtype for each in arrays]
    parameters = [
        Array(make("parameter", position=n, dtype=t), ()) for n, t in enumerate(dtypes * 2)
    ]
    results = body(tuple(parameters[: len(x)]), tuple(parameters[len(x) :]))
    if not all(isinstance(each, tuple | list) and len(each) == len(x) for each in (results, init)):
        raise Refusal("usage", f"{len(x)} arrays need as many identities, and results of the body")
    if any(isinstance(value, Array) for value in init):
        raise Refusal("usage", "a reduction's identity is a number, not an array")
    bodies = [as_array(result, dtype)._node for result, dtype in zip(results, dtypes, strict=True)]
    inits = tuple(
        number(value, dtype).attrs["value"] for value, dtype in zip(init, dtypes, strict=True)
    )
    return tuple(
        _reduce_nodes(arrays, _fastest_last(arrays[0], over), bodies, inits) if over else arrays
    )


def _fastest_last(x: Array, axes: Sequence[str]) -> list[str]:
    """Orders `axes` so that the best to vectorise is last: a contiguous one, else the longest."""
    fastest = fastest_axis(x._node)

    def preference(axis: str) -> tuple[bool, int]:
        length = x._lengths[axis].interval[1]
        return length >= 16 and x.axes.index(axis) == fastest, length

    return sorted(axes, key=preference)


def _reduce_nodes(
    arrays: Sequence[Array], over: Sequence[str], bodies: Sequence[Node], inits: Sequence[float]
) -> list[Array]:
    """Makes the `reduce` nodes. A long reduction is cut into steps that have more parallelism."""
    last = over[-1]
    kept = arrays[0]._axes_except(*over)
    length = arrays[0]._lengths[last]
    if len(over) > 1 and length.interval[1] >= _LONG_AXIS:
        return _reduce_nodes(_reduce_nodes(arrays, [last], bodies, inits), over[:-1], bodies, inits)
    if length.is_constant and length.offset > 8 * _SPLIT_LENGTH and not kept:
        lengths = {last: cdiv(length, _SPLIT_LENGTH), "'": index(_SPLIT_LENGTH)}
        reads = {last: ({last: _SPLIT_LENGTH, "'": 1}, index(0))}
        parts = [
            view(x, lengths, reads, fill=as_array(init, x._node.dtype))
            for x, init in zip(arrays, inits, strict=True)
        ]
        return _reduce_nodes(parts, [last, "'"], bodies, inits)
    nodes = [with_axes(x, [*kept, *over])._node for x in arrays]
    made = (
        make("reduce", *nodes, *bodies, count=len(over), inits=inits, which=n)
        for n in range(len(nodes))
    )
    return [Array(node, kept) for node in made]


def wide_sum(x: Array, axes: Axes) -> Array:
    """A sum that is accumulated and returned in f32, if x is a narrower float."""
    result: Array = reduce(convert(x, x._node.dtype.compute), axes, add, 0)
    return result


def dot_general(
    a: Array, b: Array, contracting: Axes, batching: Axes = (), dtype: object = None
) -> Array:
    """Sums products over `contracting`. The result has `batching`, a's other axes and b's"""
    a, b = map(as_array, (a, b))
    summed = b._checked_axes(a._checked_axes(contracting))
    batch = b._checked_axes(a._checked_axes(batching))
    _require_one_role(a, b, summed, batch)
    require_equal_lengths(a, b)
    is_float = a._node.dtype.is_float and b._node.dtype.is_float
    if not is_float:
        with_common_dtype(a, b)  # only floats may differ in type
    result_type = element_type(dtype or max(a._node.dtype, b._node.dtype, key=lambda t: t.size))
    rows, columns = a._axes_except(*b.axes), b._axes_except(*a.axes)

    # A matmul pays where an operand's elements are used more than once. A batch of
    # matrix-vector products, or any product of two vectors, is a plain reduction.
    has_rows, has_columns = _is_nontrivial(a, rows), _is_nontrivial(b, columns)
    is_batched = _is_nontrivial(a, batch)
    suits_matmul = (has_rows and has_columns) if is_batched else (has_rows or has_columns)
    if summed and is_float and suits_matmul:
        summed = tuple(_fastest_last(a, summed))
        left = _dot_operand(a, [*batch, *rows, *summed])
        right = _dot_operand(b, [*batch, *columns, *summed])
        node = make("dot", left, right, batch=len(batch), depth=len(summed))
        return convert(Array(node, [*batch, *rows, *columns]), result_type)
    lengths = {axis: (a._lengths | b._lengths)[axis] for axis in (*batch, *rows, *columns, *summed)}
    a, b = (with_axes(convert(x, result_type.compute), lengths) for x in (a, b))
    return convert(wide_sum(a * b, summed), result_type)


def _is_nontrivial(x: Array, axes: Sequence[str]) -> bool:
    return any(x._lengths[axis] != 1 for axis in axes)


def _require_one_role(a: Array, b: Array, summed: Sequence[str], batch: Sequence[str]) -> None:
    """Refuses an axis that both operands have, unless it is either summed or a batch."""
    for axis in a.axes:
        if axis in b.axes and (axis in summed) == (axis in batch):
            roles = "a row of one operand and a column of the other"
            if axis in batch:
                roles = "contracting and batching"
            advice = "put it in just one of `contracting` and `batching`, or rename it on one side"
            message = f"the axis `{axis}` has two roles: {roles}"
            raise Refusal("axis", message, notes=[f"help: {advice}"])


def _dot_operand(x: Array, axes: Sequence[str]) -> Node:
    """Transposes x to `axes`. Constant weights are transposed now, once, and not by the kernel."""
    if x.axes != tuple(axes) and isinstance(values := x._node.attrs.get("values"), np.ndarray):
        values = np.ascontiguousarray(values.transpose([x.axes.index(axis) for axis in axes]))
        return make("constant", **{**x._node.attrs, "values": values})
    return with_axes(x, axes)._node


def reduce_window(
    x: Array,
    window: Mapping[str, int],
    body: Callable[..., Any],
    init: Operand,
    strides: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Array:
    """Reduces over windows. The last three are one value, or a dict by axis; padding may
    be `(low, high)`"""
    boxes = windows(as_array(x), window, init, strides, padding, dilation)
    result: Array = reduce(boxes, [f"{axis}'" for axis in window], body, init)
    return result
