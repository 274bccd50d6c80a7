"""Cholesky, LU, solves and determinants of stacks: the choice of kernels, and the derivatives."""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.derivatives import custom_vjp, stop_gradient
from cancho_gpu.linalg import elimination, small
from cancho_gpu.linalg.stacks import (
    MATRIX,
    below_diagonal,
    diagonal,
    first_bad_pivot,
    identity,
    limits,
    mirrored,
    nan_unless_zero,
    positions,
    product,
    resized,
    sizes,
    transposed,
    triangle,
)

Gradients = tuple[Array | None, ...]


def _solve_triangular(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    kernels = small if small.suits(a, b) else elimination
    x: Array = kernels.solve_triangular(a, b, upper, unit)
    return x


def _solve_triangular_backward(
    g: Array, x: Array, a: Array, b: Array, upper: bool, unit: bool
) -> Gradients:
    for_b = solve_triangular(transposed(a), g, not upper, unit)
    return triangle(-product(for_b, transposed(x)), upper=upper, strict=unit), for_b


solve_triangular = custom_vjp(_solve_triangular, _solve_triangular_backward)


def over_transpose(x: Array, a: Array, *, upper: bool) -> Array:
    """x a⁻ᵀ, for a triangular a."""
    return transposed(solve_triangular(a, transposed(x), upper, False))


def _cholesky(a: Array) -> list[Array]:
    """L, and the status."""
    if small.suits(a):
        return small.cholesky(a)
    status = first_bad_pivot(lower := elimination.cholesky(a))
    return [nan_unless_zero(status, lower), status]


def _cholesky_backward(g: list[Array], y: list[Array], a: Array) -> Gradients:
    upper = transposed(y[0])
    middle = mirrored(product(upper, triangle(g[0], upper=False))) * 0.5
    return (over_transpose(solve_triangular(upper, middle, True, False), upper, upper=True),)


cholesky = custom_vjp(_cholesky, _cholesky_backward)


def _lu(a: Array) -> list[Array]:
    """L and U in one matrix, the row that each step exchanged with, and the order of the rows."""
    return small.lu(a) if small.suits(a) else elimination.lu(a)


def lu_factors(both: Array) -> tuple[Array, Array]:
    m, n = sizes(both)
    lower, upper = resized(both, m, min(m, n)), resized(both, min(m, n), n)
    lower = hlo.select(below_diagonal(lower) == 0, 1, triangle(lower, upper=False))
    return lower, triangle(upper, upper=True)


def _in_first_order(x: Array, order: Array) -> Array:
    """Undoes `gather(x, row=order)`."""
    return hlo.gather(x, row=hlo.argsort(order, "row"))


def _lu_backward(g: list[Array], y: list[Array], a: Array) -> Gradients:
    """A rectangle is a square's factorisation, and a triangular solve for the rest."""
    (both, _, order), (m, n) = y, sizes(a)
    k = min(m, n)
    square, for_square = resized(both, k, k), resized(g[0], k, k)
    lower, upper = lu_factors(square)
    rest = []
    if m > n:
        rest = [over_transpose(hlo.slice(g[0], row=(k, m)), upper, upper=True)]
        for_upper = product(transposed(hlo.slice(both, row=(k, m))), rest[0])
        for_square -= triangle(for_upper, upper=True)
    elif m < n:
        rest = [solve_triangular(transposed(lower), hlo.slice(g[0], column=(k, n)), True, True)]
        for_lower = product(rest[0], transposed(hlo.slice(both, column=(k, n))))
        for_square -= triangle(for_lower, upper=False, strict=True)
    middle = hlo.select(
        below_diagonal(square) > 0,
        product(transposed(lower), triangle(for_square, upper=False, strict=True)),
        product(triangle(for_square, upper=True), transposed(upper)),
    )
    first = over_transpose(
        solve_triangular(transposed(lower), middle, True, True), upper, upper=True
    )
    return (_in_first_order(hlo.concatenate([first, *rest], "row" if m > n else "column"), order),)


lu = custom_vjp(_lu, _lu_backward)


def _solve_by_factors(a: Array, b: Array, both: Array, order: Array, transpose: bool) -> Array:
    """Solves with a, or its transpose, given its LU factors. The derivatives go to a itself."""
    if not transpose:
        halfway = _solve_triangular(both, hlo.gather(b, row=order), False, True)
        return _solve_triangular(both, halfway, True, False)
    halfway = _solve_triangular(flipped := transposed(both), b, False, False)
    return _in_first_order(_solve_triangular(flipped, halfway, True, True), order)


def _solve_by_factors_backward(
    g: Array, x: Array, a: Array, b: Array, both: Array, order: Array, transpose: bool
) -> Gradients:
    for_b = solve_by_factors(a, g, both, order, not transpose)
    left, right = (x, for_b) if transpose else (for_b, x)
    return -product(left, transposed(right)), for_b, None


solve_by_factors = custom_vjp(_solve_by_factors, _solve_by_factors_backward)


def _solve_small_backward(g: list[Array], y: list[Array], a: Array, b: Array) -> Gradients:
    for_b, _ = _solve_small(transposed(a), g[0])
    return -product(for_b, transposed(y[0])), for_b


_solve_small = custom_vjp(small.solve, _solve_small_backward)


def solve(a: Array, b: Array) -> list[Array]:
    """The solution, and the status."""
    if not sizes(a)[0]:
        return [b, first_bad_pivot(a)]
    if small.suits(a, b):
        return list(_solve_small(a, b))
    both, _, order = _lu(stop_gradient(a))
    status = first_bad_pivot(both)
    return [poisoned(status, solve_by_factors(a, b, both, order, False)), status]


def poisoned(status: Array, x: Array) -> Array:
    """x, with NaN in its values and in their derivatives where the status is not 0."""
    return x * hlo.convert(hlo.select(status == 0, 1.0, math.nan), x.dtype)


def _sign_and_log(both: Array, pivots: Array) -> tuple[Array, Array]:
    values = diagonal(both)
    is_exchanged = (pivots != positions(pivots, "row")).rename(row="column")
    signs = hlo.sign(hlo.select(is_exchanged, -values, values))
    return hlo.reduce(signs, "column", hlo.multiply, 1) + 0, ops.sum(hlo.log(abs(values)), "column")


def _inverse_transposed(a: Array, both: Array, order: Array) -> Array:
    return transposed(solve_by_factors(a, identity(a, *sizes(a)), both, order, False))


def _slogdet(a: Array, both: Array, pivots: Array, order: Array) -> tuple[Array, Array]:
    return _sign_and_log(both, pivots)


def _slogdet_backward(
    g: tuple[Array, Array], y: object, a: Array, both: Array, pivots: Array, order: Array
) -> Gradients:
    return nan_unless_zero(first_bad_pivot(both), _inverse_transposed(a, both, order)) * g[1], None


def slogdet(a: Array) -> tuple[Array, Array]:
    sign, log = custom_vjp(_slogdet, _slogdet_backward)(a, *_lu(stop_gradient(a)))
    return sign, log


def _det(a: Array, both: Array, pivots: Array, order: Array) -> Array:
    """The product of the pivots, by logarithms if a part of it leaves the type's range."""
    sign, log = _sign_and_log(both, pivots)
    size = hlo.reduce(abs(diagonal(both)), "column", hlo.multiply, 1)
    return sign * hlo.select(hlo.is_finite(size) & (size != 0), size, hlo.exponential(log))


def _det_backward(
    g: Array, y: Array, a: Array, both: Array, pivots: Array, order: Array
) -> Gradients:
    """The cofactors. A singular matrix has those of a neighbour, within rounding, that is not."""
    both = stop_gradient(both)
    largest = hlo.reduce(abs(both), MATRIX, hlo.maximum, 0)
    nudge = hlo.select(largest == 0, 1, largest) * limits(a)["EPS"]
    both = hlo.select((below_diagonal(both) == 0) & (both == 0), nudge, both)
    return _inverse_transposed(a, both, order) * (g * _det_by_factors(a, both, pivots, order)), None


_det_by_factors = custom_vjp(_det, _det_backward)


def det(a: Array) -> Array:
    result: Array = _det_by_factors(a, *_lu(stop_gradient(a)))
    return result
