"""Stacks of matrices: arrays with the axes `batch`, `row` and `column`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, Operand, view, with_axes
from cancho_gpu.ir.index import index
from cancho_gpu.ir.types import unsigned

KERNELS = Path(__file__).parent / "kernels"
AXES = ("batch", "row", "column")
MATRIX = AXES[1:]


def sizes(a: Array) -> tuple[int, int]:
    """The numbers of rows and columns, which must be fixed."""
    return int(a.size("row")), int(a.size("column"))


def rounded_up(n: Any, multiple: int) -> Any:
    """A length as a whole number of blocks. A fixed one has at least one."""
    return ((max(n, 1) if isinstance(n, int) else n) + multiple - 1) // multiple * multiple


def limits(a: Array) -> dict[str, float]:
    """The kernels' constants for a's type: its epsilon, and the least safe sum of squares."""
    kind = np.finfo(a.dtype)
    return {"EPS": float(kind.eps), "TINY": float(kind.tiny / kind.eps)}


def transposed(a: Array) -> Array:
    return with_axes(a.rename(row="column", column="row"), AXES)


def product(a: Array, *others: Array) -> Array:
    for b in others:
        a = hlo.dot_general(a.rename(column="sum"), b.rename(row="sum"), "sum", "batch")
    return a


def resized(a: Array, rows: Any, columns: Any) -> Array:
    """The matrices cut, or padded with zeros, at the bottom and on the right."""
    widths = {"row": (0, rows - a.size("row")), "column": (0, columns - a.size("column"))}
    return hlo.pad(a, 0, **widths)


def positions(a: Array, axis: str) -> Array:
    return with_axes(hlo.iota(**{axis: a.size(axis)}), a._lengths)


def below_diagonal(a: Array) -> Array:
    """How far each entry is below the diagonal."""
    return positions(a, "row") - positions(a, "column")


def triangle(a: Array, *, upper: bool, strict: bool = False) -> Array:
    distance = -below_diagonal(a) if upper else below_diagonal(a)
    return hlo.select(distance >= int(strict), a, 0)


def mirrored(a: Array) -> Array:
    """The symmetric matrices that have a's lower triangles."""
    return hlo.select(below_diagonal(a) >= 0, a, transposed(a))


def identity(like: Array, rows: Any, columns: Any) -> Array:
    shaped = hlo.broadcast_in_dim(0, batch=like.size("batch"), row=rows, column=columns)
    return hlo.convert(below_diagonal(shaped) == 0, like.dtype)


def diagonal(a: Array) -> Array:
    """The diagonals, along `column`."""
    lengths = {"batch": a._lengths["batch"], "column": index(min(sizes(a)))}
    return view(a, lengths, {"row": ({"column": 1}, index(0))})


def first_bad_pivot(a: Array) -> Array:
    """The position, from 1, of the first diagonal entry that is zero or not finite; else 0."""
    pivots = diagonal(a)
    end = pivots.size("column") + 1
    places = hlo.select(hlo.is_finite(pivots) & (pivots != 0), end, positions(pivots, "column") + 1)
    first = hlo.reduce(places, "column", hlo.minimum, end)
    return hlo.select(first == end, 0, first)


def with_input_checked(a: Array, status: Operand) -> Array:
    """-1 for each matrix that holds NaN or an infinity, and `status` for the others."""
    return hlo.select(hlo.is_finite(ops.sum(a * 0, MATRIX)), status, -1)


def nan_unless_zero(status: Array, x: Array) -> Array:
    return hlo.select(with_axes(status, x._lengths) == 0, x, math.nan)


def normalized(a: Array, axes: tuple[str, ...]) -> tuple[Array, Array]:
    """a over the power of two that brings its largest entry along `axes` near 1; and that power.

    Where an entry is not finite, the power is infinite and the quotient is zeros.
    """
    kind, bits = np.finfo(a.dtype), unsigned(a.dtype.itemsize)
    largest = hlo.maximum(hlo.reduce(abs(a), axes, hlo.maximum, 0), float(kind.tiny))
    exponent = hlo.bitcast_convert(largest, bits) & ((1 << int(kind.nexp)) - 1 << int(kind.nmant))
    scale = hlo.bitcast_convert(exponent, a.dtype)
    return hlo.select(with_axes(hlo.is_finite(scale), a._lengths), a / scale, 0), scale
