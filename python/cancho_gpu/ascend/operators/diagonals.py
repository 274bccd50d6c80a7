"""Diagonals and triangles.

Matrices lie in the last two dimensions. `offset` counts diagonals above the main one.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import InOut, Out, Scalar, Stored, Tensor
from cancho_gpu.ascend.positional import filled, flattened, length, named, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import in_place


def _arguments(x: Array, offset: int) -> tuple[Array, str, str, int]:
    """The matrices, their axes and the offset, which is limited so that it fits an index."""
    x = named(x, "... row column")
    return x, "row", "column", max(-length(x, "row"), min(offset, length(x, "column")))


@operator("Tril")
def tril(x: Tensor, offset: int, out: Out) -> Array:
    """`torch.tril`"""
    return ops.tril(*_arguments(x, offset))


@operator("Triu")
def triu(x: Tensor, offset: int, out: Out) -> Array:
    """`torch.triu`"""
    return ops.triu(*_arguments(x, offset))


in_place("InplaceTril", tril)
in_place("InplaceTriu", triu)


@operator("Diagonal")
def diagonal(x: Stored, offset: int, out: Out) -> Array:
    """`torch.linalg.diagonal`"""
    return ops.diagonal(*_arguments(x, offset))


@operator("Trace")
def trace(x: Tensor, out: Out) -> Array:
    """`torch.trace`"""
    wide = x if type_of(x).is_float else hlo.convert(x, out.dtype)
    return ops.sum(ops.diagonal(named(wide, "row column"), "row", "column"), "row")


@operator("DiagFlat")
def diagflat(x: Tensor, offset: int, out: Out) -> Array:
    """`torch.diagflat`"""
    rows = hlo.pad(named(flattened(x), "row"), 0, row=(max(-offset, 0), max(offset, 0)))
    square = hlo.transpose(hlo.broadcast_in_dim(rows, column=length(rows, "row")), "row column")
    return ops.tril(ops.triu(square, "row", "column", offset), "row", "column", offset)


@operator("Diag")
def diag(x: Tensor, offset: int, out: Out) -> Array:
    """`torch.diag`"""
    require(len(x.axes) in (1, 2), "x must be a vector or a matrix")
    return (diagflat if len(x.axes) == 1 else diagonal)(x, offset, out)


@operator("InplaceFillDiagonal")
def fill_diagonal(x: InOut, value: Scalar, wrap: bool) -> Array:
    """`Tensor.fill_diagonal_`"""
    shape = shape_of(x)
    is_fit = len(shape) == 2 or (len(shape) > 2 and len(set(shape)) == 1)
    require(is_fit, "x must be a matrix, or have more dimensions that are all of one length")
    first, *others = (
        hlo.iota(**{axis: n}) + ops.zeros_like(x, "i32")
        for axis, n in zip(x.axes, shape, strict=True)
    )
    first = first % (shape[1] + 1) if wrap else first
    is_diagonal = first == others[0]
    for other in others[1:]:
        is_diagonal &= first == other
    return hlo.transpose(hlo.select(is_diagonal, hlo.convert(value, type_of(x)), x), x.axes)


@operator("Eye")
def eye(out: Out) -> Array:
    """`torch.eye`"""
    require(len(out.shape) == 2, "`out` must be a matrix")
    return tril(triu(filled(out.shape, 1, out.dtype.compute), 0, out), 0, out)
