"""The plans that reduce matrices by Householder reflections, and diagonalise what those leave."""

from __future__ import annotations

from typing import NamedTuple

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.plan_writer import PlanWriter
from cancho_gpu.ir.types import I32
from cancho_gpu.linalg.elimination import SKEW
from cancho_gpu.linalg.stacks import KERNELS, identity, limits, resized, rounded_up, sizes

_BLOCK = 32  # reflections that are applied together


def _chunk(a: Array) -> int:
    """The entries of a vector that the kernels take at a time."""
    return 32 if max(sizes(a)) <= 128 else 128


class Reflections(NamedTuple):
    """An orthogonal matrix as a product of reflections I - tau v vᵀ, with each v in a row."""

    vectors: Array
    tau: Array
    size: int
    chunk: int

    def first_columns(self, count: int) -> Array:
        dtype, (steps, _) = self.vectors._node.dtype, sizes(self.vectors)
        width, blocks = rounded_up(count, _BLOCK), steps // _BLOCK
        length = rounded_up(self.size, _BLOCK)
        plan = PlanWriter(KERNELS / "householder.chx", "orthogonal_factor")
        plan.read(v=self.vectors, tau=self.tau)
        plan.update(q=identity(self.vectors, length + self.chunk, width + SKEW))
        plan.temporary("t", dtype, batch=self.tau.size("batch"), row=steps, column=_BLOCK)
        tiles = {"NB": _BLOCK, "C": self.chunk, "length": length}
        plan.launch("block_reflector", "v, tau -> t", **tiles, k=0, count=blocks)
        for k in reversed(range(blocks)):
            part = {"first": k * _BLOCK, "strips": width // _BLOCK - k}
            plan.launch("reflect", "v, t -> q", **tiles, W=_BLOCK, REVERSED=True, k=k, **part)
        return resized(plan.run()[0], self.size, count)


def _write_reflections(plan: PlanWriter, name: str, a: Array, count: int, size: int) -> None:
    """Adds the results `name` and `name_tau`, for `count` reflections of vectors of that size."""
    rows = {"batch": a.size("batch"), "row": rounded_up(count, _BLOCK)}
    plan.write(name, a._node.dtype, **rows, column=rounded_up(size, _BLOCK) + _chunk(a) + SKEW)
    plan.write(f"{name}_tau", a._node.dtype, **rows)


def qr(a: Array) -> tuple[Reflections, Array]:
    """Q, and a matrix whose upper triangle is R."""
    (m, n), chunk = sizes(a), _chunk(a)
    length, width = rounded_up(m, _BLOCK), rounded_up(n, _BLOCK)
    steps, tiles = min(length, width), {"NB": _BLOCK, "C": chunk, "length": length}
    plan = PlanWriter(KERNELS / "householder.chx", "qr")
    plan.update(a=resized(a, length + chunk, width + SKEW))
    _write_reflections(plan, "v", a, steps, m)
    plan.temporary("t", a._node.dtype, batch=a.size("batch"), row=steps, column=_BLOCK)
    for k in range(steps // _BLOCK):
        plan.launch("qr_panel", "-> a, v, v_tau", **tiles, TINY=limits(a)["TINY"], k=k)
        if strips := width // _BLOCK - k - 1:
            part = {"first": (k + 1) * _BLOCK, "strips": strips}
            plan.launch("block_reflector", "v, v_tau -> t", **tiles, k=k, count=1)
            plan.launch("reflect", "v, t -> a", **tiles, W=_BLOCK, REVERSED=False, k=k, **part)
    r, vectors, tau = plan.run()
    return Reflections(vectors, tau, m, chunk), resized(r, m, n)


def _reduction(name: str, a: Array, **sizes_of_vectors: int) -> PlanWriter:
    """A plan whose results are a, each set of reflections, and the diagonals d and e."""
    (m, n), dtype, batch = sizes(a), a._node.dtype, a.size("batch")
    width = rounded_up(n, _BLOCK) + _chunk(a) + SKEW
    plan = PlanWriter(KERNELS / "householder.chx", name)
    plan.update(a=resized(a, m, width))
    for vectors, size in sizes_of_vectors.items():
        _write_reflections(plan, vectors, a, n, size)
    plan.write("d", dtype, batch=batch, column=n)
    plan.write("e", dtype, batch=batch, column=n + 1)
    plan.temporary("w", dtype, batch=batch, row=1, column=width)
    return plan


def _iterate(algo: str, d: Array, e: Array, bases: list[Array]) -> list[Array]:
    """The values that the QR iteration leaves in d, its status, and the rotated bases."""
    n = int(d.size("column"))
    width = 1 if not bases else 32 if n <= 128 else 128
    counts = [rounded_up(sizes(basis)[0], width) // width for basis in bases]
    padded = [resized(basis, count * width, n) for basis, count in zip(bases, counts, strict=True)]
    stacked = hlo.concatenate(padded or [identity(d, 1, n)], "row")
    strips = sum(counts) or 1
    z = hlo.reshape(stacked, "row", strip=strips, row=width)
    d, e = (hlo.broadcast_in_dim(x, strip=strips) for x in (d, e))
    plan = PlanWriter(KERNELS / "iteration.chx", "diagonalize")
    plan.update(
        d=hlo.transpose(d, "batch strip column"),
        e=hlo.transpose(e, "batch strip column"),
        z=hlo.transpose(z, "batch strip column row"),
    )
    plan.write("status", I32, batch=d.size("batch"), strip=strips)
    sides = {"lefts": sum(counts[:1])} if algo == "bidiagonal_qr" else {}
    plan.launch(algo, "-> d, e, z, status", **limits(d), **sides)
    d, _, z, status = plan.run()
    stacked = hlo.reshape(z, "strip row", row=strips * width)
    starts = [sum(counts[:which]) * width for which in range(len(bases))]
    rotated = [
        hlo.slice(stacked, row=(start, start + sizes(basis)[0]))
        for start, basis in zip(starts, bases, strict=True)
    ]
    return [hlo.slice(d, strip=0), hlo.slice(status, strip=0), *rotated]


def eigh(a: Array, *, vectors: bool) -> list[Array]:
    """The eigenvalues in any order, the status, and if asked the eigenvectors."""
    (n, _), chunk = sizes(a), _chunk(a)
    plan = _reduction("to_tridiagonal", a, v=n)
    settings = {"C": chunk, "TINY": limits(a)["TINY"], "length": rounded_up(n, _BLOCK)}
    plan.launch("tridiagonalize", "-> a, v, v_tau, d, e, w", **settings)
    _, v, tau, d, e = plan.run()
    bases = [Reflections(v, tau, n, chunk).first_columns(n)] if vectors else []
    return _iterate("tridiagonal_qr", d, e, bases)


def svd(a: Array, columns: int | None) -> list[Array]:
    """For m >= n: the singular values in any order and with any sign, and the status.

    With `columns`, then also so many columns of U, and V.
    """
    (m, n), chunk = sizes(a), _chunk(a)
    plan = _reduction("to_bidiagonal", a, u=m, v=n)
    settings = {"C": chunk, "TINY": limits(a)["TINY"], "tall": rounded_up(m, _BLOCK)}
    plan.launch("bidiagonalize", "-> a, u, u_tau, v, v_tau, d, e, w", **settings)
    _, u, u_tau, v, v_tau, d, e = plan.run()
    if columns is None:
        return _iterate("bidiagonal_qr", d, e, [])
    left = Reflections(u, u_tau, m, chunk).first_columns(columns)
    right = Reflections(v, v_tau, n, chunk).first_columns(n)
    d, status, u, v = _iterate("bidiagonal_qr", d, e, [resized(left, m, n), right])
    return [d, status, hlo.concatenate([u, hlo.slice(left, column=(n, columns))], "column"), v]
