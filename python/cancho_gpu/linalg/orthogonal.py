"""QR, symmetric eigenproblems and the SVD of stacks: the choice of kernels, and the derivatives.

Each first scales its matrices to near 1 by powers of two, so that no square overflows.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.arrays.derivatives import custom_vjp, is_zero
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.linalg import householder, small
from cancho_gpu.linalg.stacks import (
    AXES,
    MATRIX,
    below_diagonal,
    diagonal,
    mirrored,
    nan_unless_zero,
    normalized,
    product,
    resized,
    sizes,
    transposed,
    triangle,
)
from cancho_gpu.linalg.systems import Gradients, over_transpose


def _no_derivative(name: str) -> Refusal:
    message = (
        f"the complete `{name}` of a rectangle has no derivative: its extra vectors are arbitrary"
    )
    return Refusal("usage", message, notes=["help: leave out `full=True`"])


def _qr(a: Array, full: bool) -> list[Array]:
    """Q, R and the status."""
    m, n = sizes(a)
    k = m if full else min(m, n)
    scaled, scales = normalized(a, ("row",))
    if small.suits(a):
        q, r = small.qr(scaled)
    else:
        reflections, r = householder.qr(scaled)
        q = reflections.first_columns(k)
    status = hlo.select(hlo.is_finite(ops.sum(scales * 0, "column")), 0, -1)
    factors = resized(q, m, k), triangle(resized(r, k, n), upper=True) * scales
    return [*(nan_unless_zero(status, x) for x in factors), status]


def _qr_backward(g: list[Array], y: list[Array], a: Array, full: bool) -> Gradients:
    """A wide matrix is a square's factorisation, and Qᵀ times the rest."""
    (q, r, _), (m, n) = y, sizes(a)
    if full and m > n:
        raise _no_derivative("qr")
    k = min(m, n)
    for_q, for_r, rest = g[0], triangle(g[1], upper=True), []
    if m < n:
        for_rest = hlo.slice(for_r, column=(k, n))
        for_q += product(hlo.slice(a, column=(k, n)), transposed(for_rest))
        r, for_r, rest = resized(r, k, k), resized(for_r, k, k), [product(q, for_rest)]
    middle = mirrored(product(r, transposed(for_r)) - product(transposed(for_q), q))
    first = over_transpose(for_q + product(q, middle), r, upper=True)
    return (hlo.concatenate([first, *rest], "column"),)


qr = custom_vjp(_qr, _qr_backward)


def _unscaled(values: Array, scale: Array, status: Array, vectors: list[Array]) -> list[Array]:
    """The values at the matrix's own scale, the vectors, and the status."""
    status = hlo.select(hlo.is_finite(scale), status, -1)
    return [*(nan_unless_zero(status, x) for x in (values * scale, *vectors)), status]


def _columns_in(order: Array, x: Array) -> Array:
    if order.size("column") == 0:
        return x
    return with_axes(hlo.gather(x, column=order), [axis for axis in AXES if axis in x.axes])


def _lengths(x: Array) -> Array:
    return hlo.sqrt(ops.sum(x * x, "row"))


def _eigh(a: Array, vectors: bool) -> list[Array]:
    """The eigenvalues in rising order, if asked the eigenvectors, and the status."""
    scaled, scale = normalized(mirrored(a), MATRIX)
    if small.suits(a):
        av, v, status = small.jacobi(scaled, symmetric=True)
        values, bases = ops.sum(av * v, "row") / ops.sum(v * v, "row"), [v] if vectors else []
    else:
        values, status, *bases = householder.eigh(scaled, vectors=vectors)
    order = hlo.argsort(values, "column")
    return _unscaled(
        _columns_in(order, values), scale, status, [_columns_in(order, v) for v in bases]
    )


def _over_gaps(x: Array, values: Array) -> Array:
    """x[i, j] / (values[j] - values[i]), with zeros on the diagonal."""
    gaps = with_axes(values, x._lengths) - values.rename(column="row")
    is_diagonal = below_diagonal(x) == 0
    return hlo.select(is_diagonal, 0, x / hlo.select(is_diagonal, 1, gaps))


def _skew(v: Array, for_v: Array) -> Array:
    inner = product(transposed(v), for_v)
    return inner - transposed(inner)


def _eigh_backward(g: list[Array], y: list[Array], a: Array, vectors: bool) -> Gradients:
    values, v, _ = y if vectors else eigh(a, True)
    left = v * g[0]
    if vectors and not is_zero(g[1]):
        left += product(v, _over_gaps(_skew(v, g[1]), values) * 0.5)
    return (product(left, transposed(v)),)


eigh = custom_vjp(_eigh, _eigh_backward)


def _small_svd(a: Array, columns: int | None) -> list[Array]:
    """As `householder.svd`. U comes from a QR factorisation, so it is whole at any rank."""
    m, n = sizes(a)
    q, r = small.qr(a) if m > n else (None, a)
    av, v, status = small.jacobi(resized(r, n, n), symmetric=False)
    values = _lengths(av) / _lengths(v)
    if columns is None:
        return [values, status]
    order = hlo.argsort(values, "column", descending=True)
    values, av, v = (_columns_in(order, x) for x in (values, av, v))
    av = av if q is None else product(resized(q, m, n), av)
    u, r = small.qr(normalized(av, ("row",))[0])
    return [hlo.select(diagonal(r) < 0, -values, values), status, resized(u, m, columns), v]


def _svd(a: Array, vectors: bool, full: bool) -> list[Array]:
    """For m >= n: the singular values in falling order, if asked U and V, and the status."""
    m, n = sizes(a)
    scaled, scale = normalized(a, MATRIX)
    columns = (m if full else n) if vectors else None
    values, status, *bases = (_small_svd if small.suits(a) else householder.svd)(scaled, columns)
    order = hlo.argsort(abs(values), "column", descending=True)
    if vectors:
        u, v = bases
        v = hlo.select(with_axes(values, v._lengths) < 0, -v, v)
        first = _columns_in(order, resized(u, m, n))
        rest = hlo.slice(u, column=(n, u.size("column")))
        bases = [hlo.concatenate([first, rest], "column"), _columns_in(order, v)]
    return _unscaled(_columns_in(order, abs(values)), scale, status, bases)


def _svd_backward(g: list[Array], y: list[Array], a: Array, vectors: bool, full: bool) -> Gradients:
    m, n = sizes(a)
    values, u, v, _ = y if vectors else svd(a, True, False)
    u = resized(u, m, n)
    left = u * g[0]
    if vectors and not is_zero(g[1]):
        if full and m > n:
            raise _no_derivative("svd")
        left += product(u, _over_gaps(_skew(u, g[1]), values * values) * values)
        if m > n:
            left += (g[1] - product(u, product(transposed(u), g[1]))) / values
    if vectors and not is_zero(g[2]):
        left += product(u * values, _over_gaps(_skew(v, g[2]), values * values))
    return (product(left, transposed(v)),)


svd = custom_vjp(_svd, _svd_backward)
