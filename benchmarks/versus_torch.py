"""Single kernels on two CPU threads, in turn with PyTorch's. Both sides allocate their results.

Words on the command line choose the cases that have them all.
"""

from __future__ import annotations

import ctypes
import platform
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cancho_gpu as cg
from cancho_gpu.ir.types import HostArray

ROOT = Path(__file__).parents[1]
ROWS, N, GEMM, HEADS, TOKENS, HEAD = 1024, 4096, 1024, 8, 1024, 64
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # of malloc.h

Work = Callable[[], object]
Case = tuple[str, Callable[..., Any], Callable[..., Any], list[HostArray]]


def keep_freed_memory() -> None:
    """Has glibc keep large blocks. Ours come from a pool, and a peer's would be fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)


def alternate(*sides: Work, rounds: int = 7, seconds: float = 0.1) -> list[float]:
    """Each side's median seconds a call."""
    keep_freed_memory()

    def timed(work: Work) -> float:
        time.sleep(0.05)  # until the other side's threads have stopped spinning
        work()
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds or not calls:
            work()
            calls += 1
        return elapsed / calls

    return [
        median(times)
        for times in zip(*([timed(side) for side in sides] for _ in range(rounds)), strict=True)
    ]


def normal(*shape: int) -> HostArray:
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def cases() -> Iterator[Case]:
    def ours(path: str, **constants: float) -> Callable[..., HostArray]:
        return cg.load(ROOT / path).specialize(**constants).compile("cpu", threads=2)

    x, kernels = normal(ROWS, N), "benchmarks/gpu_check/kernels"
    square = normal(GEMM, GEMM)
    yield (
        "GEMM, f32, 1024³",
        ours("benchmarks/gemm.chx", n=GEMM, k=GEMM),
        torch.matmul,
        [square, square.copy()],
    )
    yield "softmax", ours("examples/softmax.chx", n=N), lambda x: torch.softmax(x, -1), [x]
    yield (
        "RMS norm",
        ours(f"{kernels}/norm.chx", rows=ROWS, n=N),
        lambda x, w: functional.rms_norm(x, [N], w[0], 1e-5),
        [x, normal(1, N)],
    )
    yield (
        "SwiGLU",
        ours(f"{kernels}/swiglu.chx", rows=ROWS, n=N),
        lambda g, u: functional.silu(g) * u,
        [x, x.copy()],
    )
    yield (
        "causal attention",
        ours("examples/flash_attention.chx", d=HEAD),
        lambda *qkv: functional.scaled_dot_product_attention(
            *(t[None] for t in qkv), is_causal=True
        )[0],
        [normal(HEADS, TOKENS, HEAD) + shift for shift in (0, 0.1, 0.2)],
    )


def ordering_cases() -> Iterator[Case]:
    """Both sides give the values and their indices."""

    def sort(x: cg.Array) -> Any:
        return cg.hlo.sort((x, cg.hlo.iota(n=x.size("n"))), "n")

    for rows, n, k in ((1, 151_936, 50), (64, 50_257, 50), (4096, 128, 8), (1, 2**20, 1000)):
        own = cg.jit(partial(cg.ops.top_k, axis="n", k=k), x="row n", threads=2)
        yield f"top-k, {k} of {rows} by {n}", own, partial(torch.topk, k=k), [normal(rows, n)]
    for rows, n in ((1, 2**20), (64, 50_257), (1024, 1024), (16_384, 32)):
        own = cg.jit(sort, x="row n", threads=2)
        yield f"sort, {rows} by {n}", own, torch.sort, [normal(rows, n)]


def first(results: Any) -> HostArray:
    return np.asarray(results[0] if isinstance(results, tuple) else results)


def main() -> None:
    torch.set_num_threads(2)
    print("| Kernel | ms | PyTorch | Ratio |\n|---|---|---|---|")
    for name, own, peer, arrays in (*cases(), *ordering_cases()):
        if not all(word in name for word in sys.argv[1:]):
            continue
        tensors = list(map(torch.from_numpy, arrays))
        np.testing.assert_allclose(first(own(*arrays)), first(peer(*tensors)), rtol=1e-3, atol=1e-3)
        mine, theirs = alternate(partial(own, *arrays), partial(peer, *tensors))
        print(
            f"| {name} | {mine * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / mine:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
