"""The plans of blocked Cholesky, LU and triangular solves."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.plan_writer import PlanWriter
from cancho_gpu.ir.types import I32
from cancho_gpu.linalg.stacks import (
    KERNELS,
    below_diagonal,
    positions,
    resized,
    rounded_up,
    sizes,
    triangle,
)

SKEW = 16  # added to a row's length, so that rows do not compete for one set of a cache


def _block_size(n: int) -> int:
    return 32 if n <= 256 else 64


def cholesky(a: Array) -> Array:
    n, _ = sizes(a)
    block = _block_size(n)
    size = rounded_up(n, block)
    plan = PlanWriter(KERNELS / "elimination.chx", "cholesky")
    plan.update(a=resized(a, size, size + SKEW))
    for k in range(blocks := size // block):
        plan.launch("cholesky_diagonal", "-> a", NB=block, k=k)
        if k + 1 < blocks:
            plan.launch("cholesky_panel", "-> a", NB=block, k=k)
            plan.launch("update_trailing", "-> a", NB=block, LOWER=True, k=k, columns=blocks)
    return triangle(resized(plan.run()[0], n, n), upper=False)


def lu(a: Array) -> list[Array]:
    """L and U in one matrix, the row that each step exchanged with, and the order of the rows."""
    m, n = sizes(a)
    block = _block_size(min(m, n))
    chunk = 32 if m <= 128 else 128
    height, width = rounded_up(m, block), rounded_up(n, block)
    steps, columns, batch = min(height, width), width // block, a.size("batch")
    plan = PlanWriter(KERNELS / "elimination.chx", "lu")
    plan.update(a=resized(a, height, width + SKEW), order=positions(resized(a, height, 1), "row"))
    plan.write("pivots", I32, batch=batch, row=steps)
    plan.temporary("p", a._node.dtype, batch=batch, row=block, column=height + chunk + SKEW)
    for k in range(steps // block):
        plan.launch("lu_panel", "-> a, order, pivots, p", NB=block, C=chunk, k=k)
        if columns > 1:
            plan.launch("lu_row", "pivots -> a", NB=block, k=k, columns=columns)
        if k + 1 < steps // block:
            plan.launch("update_trailing", "-> a", NB=block, LOWER=False, k=k, columns=columns)
    both, order, pivots = plan.run()
    pivots, order = hlo.slice(pivots, row=(0, min(m, n))), hlo.slice(order, row=(0, m), column=0)
    return [resized(both, m, n), pivots, order]


def solve_triangular(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    n, count = sizes(a)[0], b.size("column")
    block = _block_size(n)
    size = rounded_up(n, block)
    strip = 32 if not isinstance(count, int) or count > 8 else 8 if count > 1 else 1
    padded = resized(a, size, size + SKEW)
    is_added = (below_diagonal(padded) == 0) & (positions(padded, "row") >= n)
    plan = PlanWriter(KERNELS / "elimination.chx", "solve")
    plan.read(t=hlo.select(is_added, 1, padded))
    plan.update(x=resized(b, size, rounded_up(count, strip) + (SKEW if strip > SKEW else 0)))
    plan.launch("solve_triangular", "t -> x", NB=block, W=strip, UPPER=upper, UNIT=unit)
    return resized(plan.run()[0], n, count)
