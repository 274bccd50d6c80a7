"""`cg.linalg`, `cg.fft` and `cg.spatial` on two CPU threads, in turn with SciPy's.

Run it with OPENBLAS_NUM_THREADS=2. Words on the command line choose the cases that have them all.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.fft
import scipy.linalg
from scipy.spatial import cKDTree
from versus_torch import Work, alternate, normal

import cancho_gpu as cg

Case = tuple[str, Work, Work]  # a name; and ours and SciPy's


def cases(dtype: Any, threads: int) -> Iterator[Case]:
    def ours(function: Callable[..., Any], *arrays: Any, **axes: str) -> Work:
        return partial(cg.jit(function, threads=threads, **axes), *arrays)

    def theirs(name: str, *arrays: Any, **options: Any) -> Work:
        return partial(getattr(scipy.linalg, name), *arrays, check_finite=False, **options)

    a = normal(1024, 1024).astype(dtype)
    definite = a @ a.T + np.eye(1024, dtype=dtype)
    for name, matrix, options in (
        ("cholesky", definite, {"lower": True}),
        ("lu", a, {"p_indices": True}),
        ("qr", a, {}),
        ("inv", a, {}),
        ("eigh", definite[:256, :256].copy(), {"driver": "evd"}),
        ("svd", a[:256, :256].copy(), {}),
    ):
        own = ours(getattr(cg.linalg, name), matrix, a="i j")
        yield f"{name}, {len(matrix)}", own, theirs(name, matrix, **options)
    for n in (4, 8, 16):
        a, b = normal(10_000, n, n).astype(dtype), normal(10_000, n, 1).astype(dtype)
        own = ours(cg.linalg.solve, a, b, a="batch i j", b="batch i side")
        yield f"solve, 10,000 of {n}", own, theirs("solve", a, b, assume_a="general")
    for shape in ((1, 2**20), (1024, 1024)):
        re, im = normal(2, *shape).astype(dtype)
        peer = partial(scipy.fft.fft, re + 1j * im, workers=threads)
        yield f"fft, {shape[0]} of {shape[1]}", ours(cg.fft.fft, (re, im), x="batch t"), peer
    x = normal(2**20).astype(dtype)
    yield (
        f"rfft, {len(x)}",
        ours(cg.fft.rfft, x, x="t"),
        partial(scipy.fft.rfft, x, workers=threads),
    )


def spatial_cases(dtype: Any, threads: int) -> Iterator[Case]:
    """Each side builds its index in every call. A query has about 20 points within the radius."""
    points, queries = np.random.default_rng(0).random((2, 100_000, 3)).astype(dtype)
    radius = (20 / len(points) * 3 / (4 * np.pi)) ** (1 / 3)

    def ours(search: Callable[..., Any], *options: float) -> Work:
        def function(points: cg.Array, queries: cg.Array) -> Any:
            return search(points, queries, "point", "x", *options)

        axes = {"points": "point x", "queries": "query x"}
        return partial(cg.jit(function, threads=threads, axes=axes), points, queries)

    yield (
        "radius search, 100,000 points",
        ours(cg.spatial.within_radius, radius, 64),
        lambda: cKDTree(points).query_ball_point(
            queries, radius, workers=threads, return_sorted=False
        ),
    )
    yield (
        "8 nearest, 100,000 points",
        ours(cg.spatial.k_nearest, 8),
        lambda: cKDTree(points).query(queries, 8, workers=threads),
    )


def main() -> None:
    print("| Case | ms | SciPy | Speed against SciPy |\n|---|---|---|---|")
    for label, dtype in (("f32", np.float32), ("f64", np.float64)):
        for name, *sides in (*cases(dtype, threads=2), *spatial_cases(dtype, threads=2)):
            if all(word in f"{name}, {label}" for word in sys.argv[1:]):
                own, peer = alternate(*sides, rounds=3, seconds=0.03)
                figures = f"{own * 1e3:.2f} | {peer * 1e3:.2f} | {peer / own:.2f}"
                print(f"| {name}, {label} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
