"""The memory of causal attention with its gradients, at two lengths. It needs Linux.

Each figure is how far one call raises the peak resident memory of a fresh process. It counts the
results, and all that lies between the kernels.
"""

import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import cancho_gpu as cg

HEADS, HEAD = 2, 64


@cg.jit(q="h t? d", k="h s? d", v="h s? d", dy="h t? d", threads=2)
def with_gradients(q: cg.Array, k: cg.Array, v: cg.Array, dy: cg.Array) -> Any:
    y, pullback = cg.vjp(lambda q, k, v: cg.ops.attention(q, k, v, "s", "d", causal="t"), q, k, v)
    return y, *pullback(dy)


def peak_bytes() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def growth(tokens: int) -> int:
    arrays = np.random.default_rng(0).standard_normal((4, HEADS, tokens, HEAD), np.float32)
    with_gradients(*arrays[:, :, :8].copy())  # compiles
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    results = with_gradients(*arrays)  # noqa: F841  (they count until the peak is read)
    return peak_bytes() - before


def main() -> None:
    print(
        "| Tokens | MB | Bytes a token | MB of the scores, if they were kept |\n|---|---|---|---|"
    )
    for tokens in (1024, 16_384):
        with ProcessPoolExecutor(1) as fresh:
            used = fresh.submit(growth, tokens).result()
        scores = HEADS * tokens**2 * 4
        print(f"| {tokens} | {used / 1e6:.1f} | {used // tokens} | {scores / 1e6:.0f} |")


if __name__ == "__main__":
    main()
