"""The kernels for small matrices, which take one matrix in each lane or thread."""

from __future__ import annotations

from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.plan_writer import PlanWriter
from cancho_gpu.ir.types import I32
from cancho_gpu.linalg.stacks import KERNELS, limits, sizes, transposed

_LARGEST = 16  # rows or columns
_LANES = 32  # the most matrices in an instance
_CACHED_BYTES = 20 << 10  # of an instance's matrices, so that they stay in the L1 cache
_VECTOR_BYTES = 64


def suits(*stacks: Array) -> bool:
    lengths = (n for a in stacks for n in a.shape[1:])
    return all(isinstance(n, int) and 0 < n <= _LARGEST for n in lengths)


def _plan(name: str, columns: int, **inputs: Array) -> PlanWriter:
    """A plan whose `w` has room for so many columns of each matrix."""
    a = inputs["a"]
    plan = PlanWriter(KERNELS / "small.chx", name)
    plan.read(**inputs)
    lanes, size = _LANES, a.dtype.itemsize
    while lanes * size > _VECTOR_BYTES and lanes * size * columns * sizes(a)[0] > _CACHED_BYTES:
        lanes //= 2
    groups = (a.size("batch") + lanes - 1) // lanes
    plan.temporary("w", a._node.dtype, group=groups, column=columns, row=a.size("row"), lane=lanes)
    return plan


def cholesky(a: Array) -> list[Array]:
    """L, and the status."""
    plan = _plan("cholesky", sizes(a)[1], a=a)
    plan.write("l", a._node.dtype, **a._lengths)
    plan.write("status", I32, batch=a.size("batch"))
    plan.launch("small_cholesky", "a -> w, l, status")
    return plan.run()


def lu(a: Array) -> list[Array]:
    """L and U in one matrix, the row that each step exchanged with, and the order of the rows."""
    m, n = sizes(a)
    plan = _plan("lu", n, a=a)
    plan.write("lu", a._node.dtype, **a._lengths)
    plan.write("pivots", I32, batch=a.size("batch"), row=min(m, n))
    plan.write("order", I32, batch=a.size("batch"), row=m)
    plan.launch("small_lu", "a -> w, lu, pivots, order")
    return plan.run()


def solve(a: Array, b: Array) -> list[Array]:
    """The solution, and the status."""
    plan = _plan("solve", sum(sizes(b)), a=a, b=b)
    plan.write("x", a._node.dtype, **b._lengths)
    plan.write("status", I32, batch=a.size("batch"))
    plan.launch("small_solve", "a, b -> w, x, status")
    return plan.run()


def solve_triangular(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    plan = _plan("solve_triangular", sum(sizes(b)), a=a, b=b)
    plan.write("x", a._node.dtype, **b._lengths)
    plan.launch("small_triangular", "a, b -> w, x", UPPER=upper, UNIT=unit)
    return plan.run()[0]


def qr(a: Array) -> tuple[Array, Array]:
    """The square Q, and R of a's shape."""
    m, n = sizes(a)
    plan = _plan("qr", m + n, a=a)
    plan.write("r", a._node.dtype, **a._lengths)
    plan.write("qt", a._node.dtype, batch=a.size("batch"), row=m, column=m)
    plan.launch("small_qr", "a -> w, r, qt", TINY=limits(a)["TINY"])
    r, qt = plan.run()
    return transposed(qt), r


def jacobi(a: Array, *, symmetric: bool) -> list[Array]:
    """A V, V and the status: V holds eigenvectors if `symmetric`, else right singular vectors."""
    plan = _plan("diagonalize", 2 * sizes(a)[1], a=a)
    plan.write("av", a._node.dtype, **a._lengths)
    plan.write("v", a._node.dtype, **a._lengths)
    plan.write("status", I32, batch=a.size("batch"))
    plan.launch("jacobi", "a -> w, av, v, status", SYMMETRIC=symmetric, **limits(a))
    return plan.run()
