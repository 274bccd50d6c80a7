"""Linear algebra.

Any dimensions before a matrix's two are a batch. A right-hand side `b` is a matrix, whose batch
broadcasts with a's, or one vector. A matrix that is singular, or not positive definite, where that
is needed fails the call; one that holds NaN or an infinity gives NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cancho_gpu import hlo, linalg, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Tensor
from cancho_gpu.ascend.matrices import (
    batched_together,
    real_matrices,
    square_matrices,
    transposed_matrices,
)
from cancho_gpu.ascend.positional import expanded, length, named, reshaped, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.linalg import systems
from cancho_gpu.linalg.operands import MatrixOperand

_SINGULAR = "a matrix is singular"
_DIVERGED = "the iteration did not converge"


def _unless_failed(results: Sequence[Array], message: str) -> list[Array]:
    """The results of `cg.linalg` before their status, which must show no failure."""
    require_all(results[-1] <= 0, message)
    return list(results[:-1])


def _system(a: Array, b: Array) -> tuple[Array, Array]:
    """a, and b with its right-hand sides along `side`."""
    a, b = batched_together(a, reshaped(b, [*shape_of(b), 1]) if b.ndim == 1 else b)
    rows = length(a, "row")
    require(length(b, "row") == rows, f"`b` has {length(b, 'row')} rows, but needs {rows}")
    return a, b.rename(column="side")


@operator("LinalgCholesky")
def cholesky(a: Tensor, upper: bool, out: Out) -> Array:
    """`torch.linalg.cholesky`"""
    a = square_matrices(transposed_matrices(a) if upper else a)
    (lower,) = _unless_failed(linalg.cholesky(a, status=True), "a matrix is not positive definite")
    return transposed_matrices(lower) if upper else lower


@operator("LinalgQr")
def qr(a: Tensor, mode: int, q: Out | None, r: Out) -> list[Array]:
    """`torch.linalg.qr`: reduced for the `mode` 0, and complete for 1. `q` may be null"""
    require(mode in (0, 1), f"`mode` is 0 or 1, not {mode}")
    return list(linalg.qr(real_matrices(a), full=mode == 1))


variant("Cholesky", cholesky, upper=False)
variant("Qr", qr, mode=0)


@operator("Lu")
def lu_factor(a: Tensor, factors: Out, pivots: Out) -> list[Array]:
    """`torch.linalg.lu_factor_ex`: L and U in one matrix, and the row from 1 of each exchange"""
    operand = MatrixOperand(real_matrices(a), None)
    both, exchanged, _ = systems.lu(operand.stack)
    return [operand.result(both, "row", "column"), operand.result(exchanged, "step") + 1]


def _rows_in_order(x: Array, order: Array) -> Array:
    return with_axes(hlo.gather(x, row=order.rename(row="new")).rename(new="row"), x.axes)


def _order_of_rows(pivots: Array, a: Array) -> Array:
    """The order that LAPACK's exchanges, one after another, leave the rows of a in."""
    require(type_of(pivots).is_integer, f"pivots are integers, not {type_of(pivots)}")
    rows = length(a, "row")
    require(pivots.shape[-1:] == (rows,), f"a matrix needs {rows} pivots")
    pivots = named(checked_indices(expanded(pivots, a.shape[:-1]) - 1, rows), "... step")
    place = with_axes(hlo.iota(row=rows), {axis: a._lengths[axis] for axis in a.axes[:-1]})

    def exchange(order: Array, pair: Sequence[Array]) -> tuple[Array, tuple[()]]:
        here, there = pair
        source = hlo.select(place == here, there, hlo.select(place == there, here, place))
        return _rows_in_order(order, source), ()

    order: Array = hlo.scan(exchange, place, [hlo.iota(step=rows), pivots], "step")[0]
    return order


@operator("LuSolve")
def lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, out: Out) -> Array:
    """`torch.linalg.lu_solve`"""
    a, b = _system(square_matrices(factors), b)
    b = _rows_in_order(b, _order_of_rows(pivots, a))
    b = linalg.solve_triangular(a, b, lower=True, unit_diagonal=True).rename(column="row")
    return _unless_failed(linalg.solve_triangular(a, b, lower=False, status=True), _SINGULAR)[0]


@operator("Solve")
def solve(a: Tensor, b: Tensor, out: Out) -> Array:
    """`torch.linalg.solve`"""
    return _unless_failed(linalg.solve(*_system(square_matrices(a), b), status=True), _SINGULAR)[0]


@operator("TriangularSolve")
def triangular_solve(
    a: Tensor, b: Tensor, upper: bool, transpose: bool, unitriangular: bool, out: Out
) -> Array:
    """`torch.triangular_solve`"""
    a, b = _system(square_matrices(transposed_matrices(a) if transpose else a), b)
    results = linalg.solve_triangular(
        a, b, lower=upper == transpose, unit_diagonal=unitriangular, status=True
    )
    return _unless_failed(results, _SINGULAR)[0]


@operator("Inverse")
def inverse(a: Tensor, out: Out) -> Array:
    """`torch.linalg.inv`"""
    return _unless_failed(linalg.inv(square_matrices(a), status=True), _SINGULAR)[0]


@operator("Det")
def determinant(a: Tensor, out: Out) -> Array:
    """`torch.linalg.det`"""
    return linalg.det(square_matrices(a))


@operator("Slogdet")
def signed_log_determinant(a: Tensor, sign: Out, log_size: Out) -> list[Array]:
    """`torch.linalg.slogdet`"""
    return list(linalg.slogdet(square_matrices(a)))


@operator("Logdet")
def log_determinant(a: Tensor, out: Out) -> Array:
    """`torch.logdet`"""
    sign, log_size = linalg.slogdet(square_matrices(a))
    return hlo.log(sign) + log_size


@operator("Eigh")
def eigh(a: Tensor, values: Out, vectors: Out) -> list[Array]:
    """`torch.linalg.eigh`"""
    return _unless_failed(linalg.eigh(square_matrices(a), status=True), _DIVERGED)


@operator("Svd")
def svd(a: Tensor, u: Out, values: Out, vt: Out) -> list[Array]:
    """`torch.linalg.svd`, with full matrices if both u and vt are square"""
    is_full = all(len(set(each.shape[-2:])) == 1 for each in (u, vt))
    return _unless_failed(linalg.svd(real_matrices(a), full=is_full, status=True), _DIVERGED)


@operator("Pinverse")
def pseudo_inverse(a: Tensor, out: Out) -> Array:
    """`torch.linalg.pinv`"""
    return _unless_failed(linalg.pinv(real_matrices(a), status=True), _DIVERGED)[0]


@operator("Lstsq")
def least_squares(a: Tensor, b: Tensor, out: Out) -> Array:
    """The solution of `torch.linalg.lstsq`, and of several the shortest"""
    a, b = _system(a, b)
    return hlo.dot_general(pseudo_inverse(a, out), b, "row", a.axes[:-2])


@operator("MatrixRank")
def matrix_rank(a: Tensor, tolerance: Double, out: Out) -> Array:
    """The number of singular values above `tolerance`. If that is not positive, it is
    `torch.linalg.matrix_rank`'s default"""
    values, status = linalg.svdvals(real_matrices(a), status=True)
    require_all(status == 0, f"a matrix is not finite, or {_DIVERGED}")
    rounding = ops.max(values, "k") * max(shape_of(a)[-2:]) * float(np.finfo(values.dtype).eps)
    return ops.sum(values > hlo.select(tolerance > 0, tolerance, rounding), "k")


@operator("MatrixPower")
def matrix_power(a: Tensor, exponent: int, out: Out) -> Array:
    """`torch.linalg.matrix_power`"""
    results = linalg.matrix_power(square_matrices(a), exponent, status=True)
    return _unless_failed(results, _SINGULAR)[0]


@operator("MatrixExp")
def matrix_exp(a: Tensor, out: Out) -> Array:
    """`torch.linalg.matrix_exp`"""
    return linalg.matrix_exp(square_matrices(a))
