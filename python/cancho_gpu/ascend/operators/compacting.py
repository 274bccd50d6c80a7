"""Results whose lengths depend on values.

`count` gets the length. An output may have any length that is at least that, as the input's always
is, and the rest of it is filled with zeros.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, OutputSpec, Tensor
from cancho_gpu.ascend.positional import (
    flattened,
    length,
    named,
    reshaped,
    shape_of,
)
from cancho_gpu.ascend.reducing import along
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant


def _room(out: OutputSpec, dim: int = 0) -> int:
    require(-len(out.shape) <= dim < len(out.shape), f"an output has no dimension {dim}")
    return out.shape[dim]


def _vector(x: Array) -> Array:
    return named(flattened(x), "row")


def _places(is_chosen: Array, room: int, spare: int = 0) -> Array:
    """The chosen rows' numbers, filled up to `room + spare` with the number past the last row."""
    if room < length(is_chosen, "row"):
        require_all(ops.sum(is_chosen, "row") <= room, f"there are more than {room} results")
    return ops.searchsorted(
        ops.cumsum(is_chosen, "row"), hlo.iota(result=room + spare), "row", "right"
    )


def _chosen(x: Array, is_chosen: Array, room: int) -> Array:
    """The chosen rows of x, and then zeros."""
    return hlo.gather(hlo.pad(x, 0, row=(0, 1)), row=_places(is_chosen, room))


@operator("Nonzero")
def nonzero(x: Tensor, out: Out, count: Out | None) -> list[Array]:
    """`torch.nonzero`; or if `out` is a vector, the places in row-major order"""
    is_chosen = _vector(hlo.convert(x, "bool"))
    places = _places(is_chosen, _room(out))
    places = hlo.select(places < length(is_chosen, "row"), places, 0)
    if len(out.shape) > 1 and x.axes:
        shape = [max(n, 1) for n in shape_of(x)]
        columns = [places // math.prod(shape[dim + 1 :]) % n for dim, n in enumerate(shape)]
        places = hlo.transpose(ops.stack(columns, "dim"), ["result", "dim"])
    return [places, ops.sum(is_chosen, "row")]


variant("NonzeroV2", nonzero)


def _runs(rows: Array, room: int) -> list[Array]:
    """For the runs of equal rows: their rows, their number, each row's run, and their lengths."""
    before = hlo.pad(rows, 0, row=(1, -1))
    differs = ops.any(rows != before, rows._axes_except("row"))
    is_first = differs | (hlo.iota(row=length(rows, "row")) == 0)
    return [
        _chosen(rows, is_first, room),
        ops.sum(is_first, "row"),
        ops.cumsum(is_first, "row") - 1,
        ops.diff(_places(is_first, room, spare=1), "result"),
    ]


def _distinct(rows: Array, order: Array, room: int) -> list[Array]:
    """`_runs` of the rows in an order, with each row's run at the row's own place."""
    values, count, runs, counts = _runs(_in_order(rows, order), room)
    inverse = hlo.scatter(ops.zeros_like(runs), named(runs, "rank"), row=named(order, "rank"))
    return [values, count, inverse, counts]


def _in_order(rows: Array, order: Array) -> Array:
    return hlo.gather(rows, row=order) if length(rows, "row") else rows


@operator("UniqueConsecutive")
def unique_consecutive(
    x: Tensor, values: Out, count: Out | None, inverse: Out | None, counts: Out | None
) -> list[Array]:
    """`torch.unique_consecutive`"""
    distinct, number, runs, lengths = _runs(_vector(x), _room(values))
    return [distinct, number, reshaped(runs, shape_of(x)), lengths]


def _require_as_asked(name: str, is_asked: bool, out: OutputSpec | None) -> None:
    require(is_asked == (out is not None), f"`{name}` is given if and only if `return_{name}` is")


@operator("Unique")
def unique(
    x: Tensor, values: Out, count: Out | None, inverse: Out | None, counts: Out | None
) -> list[Array]:
    """`torch.unique`, in rising order"""
    rows = _vector(x)
    distinct, number, runs, lengths = _distinct(rows, hlo.argsort(rows, "row"), _room(values))
    return [distinct, number, reshaped(runs, shape_of(x)), lengths]


@operator("Unique2")
def unique_as_asked(
    x: Tensor,
    is_sorted: bool,
    return_inverse: bool,
    return_counts: bool,
    values: Out,
    count: Out | None,
    inverse: Out | None,
    counts: Out | None,
) -> list[Array]:
    """`Unique`, whose order satisfies either value of `is_sorted`"""
    _require_as_asked("inverse", return_inverse, inverse)
    _require_as_asked("counts", return_counts, counts)
    return unique(x, values, count, inverse, counts)


def _lexical_order(rows: Array) -> Array:
    """The order of a matrix's rows, by a stable sort on each column from the last to the first."""

    def refined(order: Array, column: Array) -> tuple[Array, None]:
        return _in_order(order, hlo.argsort(_in_order(column, order), "row")), None

    as_given = hlo.iota(row=length(rows, "row"))
    order: Array = hlo.scan(refined, as_given, rows, "column", reverse=True)[0]
    return order


@operator("UniqueDim")
def unique_dim(
    x: Tensor,
    dim: int,
    is_sorted: bool,
    return_inverse: bool,
    return_counts: bool,
    values: Out,
    count: Out | None,
    inverse: Out | None,
    counts: Out | None,
) -> list[Array]:
    """`torch.unique` of the slices along a dimension, in rising order"""
    _require_as_asked("inverse", return_inverse, inverse)
    _require_as_asked("counts", return_counts, counts)
    x, axis = along(x, dim)
    others = x._axes_except(axis)
    shape = [length(x, axis), math.prod(length(x, each) for each in others)]
    matrix = named(reshaped(hlo.transpose(x, [axis, *others]), shape), "row column")
    rows = Array(x._node, ["row" if each == axis else each for each in x.axes])
    return _distinct(rows, _lexical_order(matrix), _room(values, dim))
