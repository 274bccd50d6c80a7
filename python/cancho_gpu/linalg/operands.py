"""Brings a caller's arrays to stacks of matrices, and the results back to the caller's axes."""

from __future__ import annotations

from typing import Any

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Axes,
    as_array,
    axis_name,
    require_equal_lengths,
    with_axes,
    with_common_dtype,
)
from cancho_gpu.arrays.plan_writer import Group, merged, split
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.linalg.stacks import AXES
from cancho_gpu.ops.precision import widened


class MatrixOperand:
    """An array of matrices along `axes`, or its last two. Its other axes are a batch."""

    def __init__(self, a: Array, axes: Axes | None, *, square: bool = False) -> None:
        self._array = a = as_array(a)
        names = a.axes[-2:] if axes is None else a._checked_axes(axes)
        if len(names) != 2:
            raise Refusal("axis", f"a matrix has two axes, not {len(names)}: {a}")
        self.row, self.column = names
        if unknown := [axis for axis in names if not a._lengths[axis].is_constant]:
            message = f"a matrix has a fixed size, but `{unknown[0]}` of {a} may change"
            raise Refusal("shape", message, notes=["help: take the `?` off that axis"])
        if square and a._lengths[self.row] != a._lengths[self.column]:
            raise Refusal("shape", f"{a} is not square along `{self.row}` and `{self.column}`")
        self._batch = {axis: a._lengths[axis] for axis in a._axes_except(*names)}
        rows, columns = ({axis: a._lengths[axis]} for axis in names)
        self.stack = merged(widened(a), batch=self._batch, row=rows, column=columns)

    def new_axis(self, name: str) -> str:
        if axis_name(name) in self._array.axes:
            message = f"{self._array} has an axis `{name}` already"
            raise Refusal(
                "axis", message, notes=["help: give the new axis another name, in `inner`"]
            )
        return name

    def result(self, x: Array, *axes: str) -> Array:
        """A result with the batch's axes and then `axes`. Floats get the operand's type."""
        x = with_axes(x, [axis for axis in AXES if axis in x.axes])
        own = ({axis: n} for axis, n in zip(axes, x._node.shape[1:], strict=True))
        x = split(x, self._batch, *own)
        return hlo.convert(x, self._array.dtype) if x._node.dtype.is_float else x

    def returned(self, results: list[Array], status: Array | None) -> Any:
        """What a public function returns: the results, and then the status if there is one."""
        every = results if status is None else [*results, self.result(status)]
        return tuple(every) if every[1:] else every[0]

    def right_side(self, b: Array) -> Array:
        """b as a stack, whose columns are its axes that the matrices lack."""
        _, b = with_common_dtype(self._array, as_array(b))
        b._checked_axis(self.row)
        if self.column in b.axes:
            message = f"the solution gets the axis `{self.column}`, so {b} cannot have it"
            raise Refusal("axis", message, notes=["help: give it another name, with `.rename`"])
        require_equal_lengths(self._array, b)
        rows = {self.row: b._lengths[self.row]}
        return merged(widened(b), batch=self._batch, row=rows, column=self._sides(b))

    def solution(self, x: Array, b: Array) -> Array:
        """A stack of solutions with b's axes, after any of the batch's that b lacks."""
        b = as_array(b).rename(**{self.row: self.column})
        x = split(x, self._batch, {self.column: b._lengths[self.column]}, self._sides(b))
        return hlo.convert(with_axes(x, [*x._axes_except(*b.axes), *b.axes]), b.dtype)

    def _sides(self, b: Array) -> Group:
        return {axis: b._lengths[axis] for axis in b._axes_except(*self._array.axes)}
