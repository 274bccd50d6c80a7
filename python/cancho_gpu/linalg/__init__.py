"""Linear algebra on batches of matrices, within `cg.jit` or directly on tensors with named axes.

`axes` names a matrix's rows and columns, which are by default the array's last two axes. A matrix
that cannot be factored gives NaN. With `status=True`, an i32 for each matrix follows the results:
0 for success, -1 if it held NaN or an infinity, and otherwise the position from 1 of the pivot that
failed, or 1 if an iteration did not converge.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, Axes, with_axes
from cancho_gpu.arrays.jit import operator
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.linalg import functions, orthogonal, stacks, systems
from cancho_gpu.linalg.operands import MatrixOperand

__all__ = [
    "cholesky",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "lu",
    "matrix_exp",
    "matrix_power",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
]


@operator
def cholesky(a: Array, axes: Axes | None = None, *, status: bool = False) -> Any:
    """The lower triangular L with L Lᵀ = a. Only a's lower triangle is read."""
    x = MatrixOperand(a, axes, square=True)
    lower, code = systems.cholesky(x.stack)
    code = stacks.with_input_checked(stacks.triangle(x.stack, upper=False), code)
    return x.returned([x.result(lower, x.row, x.column)], code if status else None)


@operator
def lu(a: Array, axes: Axes | None = None, *, inner: str = "k", status: bool = False) -> Any:
    """`order`, L and U, where L U is a with its rows in that order, by partial pivoting.

    A singular matrix has factors too, and its status is the position of U's first zero pivot.
    """
    x = MatrixOperand(a, axes)
    both, _, order = systems.lu(x.stack)
    code = stacks.with_input_checked(x.stack, stacks.first_bad_pivot(both))
    damage = hlo.minimum(code, 0)
    lower, upper = (systems.poisoned(damage, factor) for factor in systems.lu_factors(both))
    order = hlo.select(
        with_axes(damage, order._lengths) == 0, order, stacks.positions(order, "row")
    )
    factors = [x.result(lower, x.row, x.new_axis(inner)), x.result(upper, inner, x.column)]
    return x.returned([x.result(order, x.row), *factors], code if status else None)


@operator
def qr(
    a: Array,
    axes: Axes | None = None,
    *,
    inner: str = "k",
    full: bool = False,
    status: bool = False,
) -> Any:
    """Orthonormal columns Q and the upper triangular R, with Q R = a. If `full`, Q is square."""
    x = MatrixOperand(a, axes)
    q, r, code = orthogonal.qr(x.stack, full)
    factors = [x.result(q, x.row, x.new_axis(inner)), x.result(r, inner, x.column)]
    return x.returned(factors, code if status else None)


@operator
def solve(a: Array, b: Array, axes: Axes | None = None, *, status: bool = False) -> Any:
    """The x with a x = b. b has a's row axis, and x has a's column axis in its place."""
    x = MatrixOperand(a, axes, square=True)
    solution, code = systems.solve(x.stack, x.right_side(b))
    code = stacks.with_input_checked(x.stack, code)
    return x.returned([x.solution(solution, b)], code if status else None)


@operator
def solve_triangular(
    a: Array,
    b: Array,
    axes: Axes | None = None,
    *,
    lower: bool,
    unit_diagonal: bool = False,
    status: bool = False,
) -> Any:
    """As `solve`, with only one triangle of a, and with `unit_diagonal` ones for its diagonal."""
    x = MatrixOperand(a, axes, square=True)
    solution = systems.solve_triangular(x.stack, x.right_side(b), not lower, unit_diagonal)
    read = stacks.triangle(x.stack, upper=not lower, strict=unit_diagonal)
    code = stacks.with_input_checked(read, 0 if unit_diagonal else stacks.first_bad_pivot(x.stack))
    return x.returned([x.solution(systems.poisoned(code, solution), b)], code if status else None)


@operator
def inv(a: Array, axes: Axes | None = None, *, status: bool = False) -> Any:
    """The inverse. Its rows are along a's column axis, so its product with b is `solve(a, b)`."""
    x = MatrixOperand(a, axes, square=True)
    inverse, code = systems.solve(x.stack, stacks.identity(x.stack, *stacks.sizes(x.stack)))
    code = stacks.with_input_checked(x.stack, code)
    return x.returned([x.result(inverse, x.column, x.row)], code if status else None)


@operator
def det(a: Array, axes: Axes | None = None) -> Array:
    """The determinant."""
    x = MatrixOperand(a, axes, square=True)
    return x.result(systems.poisoned(stacks.with_input_checked(x.stack, 0), systems.det(x.stack)))


@operator
def slogdet(a: Array, axes: Axes | None = None) -> tuple[Array, Array]:
    """The determinant's sign, and the logarithm of its size: 0 and -inf for a singular matrix."""
    x = MatrixOperand(a, axes, square=True)
    code = stacks.with_input_checked(x.stack, 0)
    sign, log = (x.result(systems.poisoned(code, part)) for part in systems.slogdet(x.stack))
    return sign, log


@operator
def eigh(a: Array, axes: Axes | None = None, *, inner: str = "k", status: bool = False) -> Any:
    """A symmetric matrix's eigenvalues in rising order, and its eigenvectors as columns.

    Only a's lower triangle is read.
    """
    x = MatrixOperand(a, axes, square=True)
    values, vectors, code = orthogonal.eigh(x.stack, True)
    results = [x.result(values, x.new_axis(inner)), x.result(vectors, x.row, inner)]
    return x.returned(results, code if status else None)


@operator
def eigvalsh(a: Array, axes: Axes | None = None, *, inner: str = "k", status: bool = False) -> Any:
    """The eigenvalues of `eigh` alone."""
    x = MatrixOperand(a, axes, square=True)
    values, code = orthogonal.eigh(x.stack, False)
    return x.returned([x.result(values, x.new_axis(inner))], code if status else None)


@operator
def svd(
    a: Array,
    axes: Axes | None = None,
    *,
    inner: str = "k",
    full: bool = False,
    status: bool = False,
) -> Any:
    """U, the falling singular values s, and Vᵀ, with U s Vᵀ = a. If `full`, U and V are square."""
    x = MatrixOperand(a, axes)
    m, n = stacks.sizes(x.stack)
    if m >= n:
        values, u, v, code = orthogonal.svd(x.stack, True, full)
    else:
        values, v, u, code = orthogonal.svd(stacks.transposed(x.stack), True, full)
    left, right = x.result(u, x.row, x.new_axis(inner)), stacks.transposed(v)
    results = [left, x.result(values, inner), x.result(right, inner, x.column)]
    return x.returned(results, code if status else None)


@operator
def svdvals(a: Array, axes: Axes | None = None, *, inner: str = "k", status: bool = False) -> Any:
    """The singular values of `svd` alone."""
    x = MatrixOperand(a, axes)
    m, n = stacks.sizes(x.stack)
    values, code = orthogonal.svd(x.stack if m >= n else stacks.transposed(x.stack), False, False)
    return x.returned([x.result(values, x.new_axis(inner))], code if status else None)


@operator
def pinv(a: Array, axes: Axes | None = None, *, status: bool = False) -> Any:
    """The pseudo-inverse, with its rows along a's column axis. A singular value counts as 0 unless
    it exceeds the greatest, times the longer side, times the precision of the computation."""
    x = MatrixOperand(a, axes)
    inverse, code = functions.pseudo_inverse(x.stack)
    return x.returned([x.result(inverse, x.column, x.row)], code if status else None)


@operator
def matrix_power(a: Array, exponent: int, axes: Axes | None = None, *, status: bool = False) -> Any:
    """a to a whole power. A negative one is a power of the inverse."""
    if not isinstance(exponent, Integral):
        raise Refusal("usage", f"a matrix's exponent is a Python integer, not {exponent!r:.40}")
    x = MatrixOperand(a, axes, square=True)
    base, code = x.stack, stacks.with_input_checked(x.stack, 0)
    if exponent < 0:
        base, code = systems.solve(base, stacks.identity(base, *stacks.sizes(base)))
        code = stacks.with_input_checked(x.stack, code)
    power = systems.poisoned(code, functions.power(base, abs(int(exponent))))
    return x.returned([x.result(power, x.row, x.column)], code if status else None)


@operator
def matrix_exp(a: Array, axes: Axes | None = None) -> Array:
    """The matrix exponential, I + a + a² / 2 + …"""
    x = MatrixOperand(a, axes, square=True)
    code = stacks.with_input_checked(x.stack, 0)
    return x.result(systems.poisoned(code, functions.exponential(x.stack)), x.row, x.column)
