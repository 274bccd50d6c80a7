"""The derivatives of views and reshapes. A view's transpose is made of views and sums."""

from __future__ import annotations

from collections.abc import Mapping

from cancho_gpu.arrays.array import Array, as_array, view, with_axes
from cancho_gpu.arrays.autodiff.rules import (
    DERIVATIVES,
    Derivative,
    Linear,
    Visit,
    filled,
    fitted,
    named,
    or_zeros,
    rebuilt,
)
from cancho_gpu.arrays.graph import Node, ValueType, make
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.elementwise import select
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.arrays.operations.shaping import reshape
from cancho_gpu.ir.index import Index, cdiv, index
from cancho_gpu.ir.types import BOOL

Steps = dict[str, int]  # how far each axis of a view moves along one axis of its operand
Reads = dict[str, tuple[Mapping[str, int], Index]]


def _zero_padded(g: Array, lengths: Mapping[str, Index], reads: Reads) -> Array:
    return view(g, lengths, reads, as_array(0, g._node.dtype))


def _without(g: Array, *axes: str) -> dict[str, Index]:
    return {axis: g._lengths[axis] for axis in g._axes_except(*axes)}


def _transposed(g: Array, node: Node) -> Array:
    """Adds each element of g to the element of a view's operand that the view read there."""
    x = node.operands[0]
    steps = [
        {a: step for a, step in zip(g.axes, row, strict=True) if step and g._lengths[a] != 1}
        for row in node.attrs["steps"]
    ]
    g = _off_diagonals(g, steps)
    if repeats := g._axes_except(*(axis for row in steps for axis in row)):
        units = [axis for axis in repeats if g._lengths[axis] == 1]
        g = view(g, _without(g, *units)) if units else g
        g = wide_sum(g, [axis for axis in repeats if axis not in units])
    lengths = {f"x{n}": length for n, length in enumerate(x.shape)}
    reads: Reads = {}
    is_whole = True  # whether the view reads each element exactly once
    for axis, row, start in zip(lengths, steps, node.attrs["starts"], strict=True):
        g, main = _with_unit_step(g, row, axis)
        # From position = start + sign * main + the other axes' steps.
        sign = row.pop(main)
        reads[main] = {axis: sign, **{a: -sign * step for a, step in row.items()}}, start * -sign
        first = index(0) if sign > 0 else lengths[axis] - 1
        is_whole &= not row and start == first and g._lengths[main] == lengths[axis]
    overlaps = _without(g, *reads)
    if is_whole:
        return view(g, lengths, reads)
    return wide_sum(_zero_padded(g, lengths | overlaps, reads), list(overlaps))


def _off_diagonals(g: Array, steps: list[Steps]) -> Array:
    """Gives an axis that moves along several of the operand's a twin for each but the first."""
    seen = set[str]()
    for n, row in enumerate(steps):
        for axis in [axis for axis in row if axis in seen]:
            twin = f"{axis}_{n}"
            row[twin] = row.pop(axis)
            # The new axis of length 1 is in range only where the twins are equal.
            unit = with_axes(g, g._lengths | {"unit": index(1)})
            reads: Reads = {"unit": ({axis: 1, twin: -1}, index(0))}
            g = _zero_padded(unit, g._lengths | {twin: g._lengths[axis]}, reads)
        seen |= row.keys()
    return g


def _with_unit_step(g: Array, row: Steps, name: str) -> tuple[Array, str]:
    """Rearranges g until its longest axis in `row` has a step of 1 or -1, and names that axis.

    For a stride s, position s q + r is reached from each window q - j, by its element s j + r.
    So the sum over j has no terms that are only there to be zero.
    """
    if not row:
        row[unit := f"{name}_unit"] = 1
        return with_axes(g, g._lengths | {unit: index(1)}), unit
    main = max(row, key=lambda axis: g._lengths[axis].interval[1])
    if (stride := abs(row[main])) == 1:
        return g, main
    sign = row[main] // stride
    within = next((axis for axis in row if row[axis] == sign), f"{name}_within")
    if within not in row:
        g = with_axes(g, g._lengths | {within: index(1)})
    shifts = cdiv(g._lengths[within], stride)
    counts = {main: g._lengths[main] + shifts - 1, within: index(stride), "shift": shifts}
    reads: Reads = {
        main: ({main: 1, "shift": -1}, index(0)),
        within: ({"shift": stride, within: 1}, index(0)),
    }
    g = _zero_padded(g, g._lengths | counts, reads)
    g = view(g, _without(g, "shift")) if shifts == 1 else wide_sum(g, ["shift"])
    row.pop(within, None)
    row[main] = sign
    return reshape(g, [main, within], **{main: None}), main


def _view_backward(visit: Visit, cotangents: Linear) -> Linear:
    node, (cotangent,) = visit.node, cotangents
    assert cotangent
    x, *fill = node.operands
    if node.preconditions:  # a call must check them even if nothing but the gradient is left
        cotangent = make("reshape", cotangent, shape=node.shape, preconditions=node.preconditions)
    g = named(cotangent)
    found: list[Node | None] = [None] * len(node.operands)
    if visit.varies[0] and 0 not in (*x.shape, *node.shape):
        found[0] = fitted(named(_transposed(g, node)._node), named(x))
    if fill and visit.varies[1]:
        is_outside = rebuilt(node, filled(ValueType(BOOL, x.shape), 0), as_array(True)._node)
        found[1] = fitted(select(named(is_outside), g, 0), named(fill[0]))
    return found


def _linear_forward(visit: Visit, tangents: Linear) -> Linear:
    node = visit.node
    return [rebuilt(node, *or_zeros(tangents, (x.types[0] for x in node.operands)))]


def _view_masks(node: Node) -> bool:
    """Whether a view may do more than transpose and broadcast."""
    read = [
        [length for length, step in zip(node.shape, row, strict=True) if step]
        for row in node.attrs["steps"]
    ]
    lengths = zip(read, node.operands[0].shape, strict=True)
    return len(node.operands) > 1 or any(len(own) > 1 or volume(own) != n for own, n in lengths)


def _reshape_backward(visit: Visit, cotangents: Linear) -> Linear:
    node, (cotangent,) = visit.node, cotangents
    assert cotangent
    shape = node.operands[0].shape
    return [make("reshape", cotangent, shape=shape, preconditions=node.preconditions)]


DERIVATIVES["view"] = Derivative(_view_backward, _linear_forward, _view_masks)
DERIVATIVES["reshape"] = Derivative(_reshape_backward, _linear_forward, lambda _: False)
