"""The ways in which indices select elements of a tensor, to read them or to write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.effects import checked_indices
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.positional import (
    axis_at,
    broadcast,
    expanded,
    filled,
    length,
    numbered,
    shape_of,
    type_of,
)
from cancho_gpu.diagnostics import listed


class Selection(NamedTuple):
    """Some elements of x, which make a tensor with the axes `lengths`."""

    x: Array
    indices: dict[str, Array]  # as `hlo.gather` takes them
    lengths: dict[str, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.lengths.values())

    def read(self) -> Array:
        if 0 in self.shape:
            return filled(self.shape, 0, type_of(self.x))
        return numbered(with_axes(hlo.gather(self.x, **self.indices), list(self.lengths)))

    def written(self, updates: Array, combine: str = "set") -> Array:
        """x with `updates`, which have the selection's shape, in the selected elements."""
        dtype, found = type_of(self.x), type_of(updates)
        require(dtype.is_float or not found.is_float, f"a tensor of {dtype} cannot take {found}")
        require(
            updates.shape == self.shape,
            f"the indices select the shape {listed(self.shape)}, not {listed(updates.shape)}",
        )
        updates = Array(hlo.convert(updates, dtype)._node, list(self.lengths))
        return hlo.scatter(self.x, updates, combine, **self.indices)

    def filled_with(self, value: Array) -> Array:
        """x with one value in all the selected elements."""
        return self.written(filled(self.shape, value, type_of(self.x)))


def _lengths(x: Array, axes: Sequence[str]) -> dict[str, int]:
    return {axis: length(x, axis) for axis in axes}


def slices_at(
    x: Array, dim: int, *indices: Array, batch_dims: int = 0, wraps: bool = False
) -> Selection:
    """`x[:, ..., i, j]`, where the first index is for `dim`. The indices broadcast together, and
    their first `batch_dims` dimensions line up with x's."""
    first = x.axes.index(axis_at(x, dim))
    picked, after = x.axes[first : first + len(indices)], x.axes[first + len(indices) :]
    require(
        0 < len(indices) == len(picked),
        f"a tensor of shape {listed(x.shape)} cannot take {len(indices)} indices",
    )
    shape = max(map(shape_of, broadcast(*indices)), key=len)
    require(
        0 <= batch_dims <= first and shape[:batch_dims] == x.shape[:batch_dims],
        f"x and the indices must share {batch_dims} dimensions, before dimension {dim}",
    )
    own = {f"i{number}": n for number, n in enumerate(shape[batch_dims:])}
    checked = {
        axis: checked_indices(each, length(x, axis), wraps=wraps)
        for axis, each in zip(picked, indices, strict=True)
    }
    names = [*x.axes[:batch_dims], *own]
    return Selection(
        x,
        {axis: Array(expanded(each, shape)._node, names) for axis, each in checked.items()},
        _lengths(x, x.axes[:first]) | own | _lengths(x, after),
    )


def slices_at_tuples(x: Array, tuples: Array) -> Selection:
    """`x[i, j]` for each row `i, j` along the last dimension of `tuples`."""
    last = axis_at(tuples, -1)
    columns = (hlo.slice(tuples, **{last: at}) for at in range(length(tuples, last)))
    return slices_at(x, 0, *columns)


def elements_at(x: Array, dim: int, index: Array) -> Selection:
    """What `torch.gather` reads: an element for each of an index that has x's rank."""
    along = axis_at(x, dim)
    require(len(index.axes) == len(x.axes), f"the index needs {len(x.axes)} dimensions")
    indices, lengths = {}, {}
    for axis, n in zip(x.axes, shape_of(index), strict=True):
        require(axis == along or n <= length(x, axis), "the index is longer than the tensor")
        is_whole = axis != along and n == length(x, axis)
        lengths[axis if is_whole else f"{axis}'"] = n
        if not is_whole:
            indices[axis] = hlo.iota(**{f"{axis}'": n})
    indices[along] = Array(checked_indices(index, length(x, along))._node, list(lengths))
    return Selection(x, indices, lengths)


def elements_or_slices_at(x: Array, dim: int, index: Array) -> Selection:
    return (elements_at if len(index.axes) == len(x.axes) else slices_at)(x, dim, index)
