"""`cg.vectorize` in turn with Numba's `vectorize`, on the same Python functions.

Every side allocates its results. With `--threads 1` the times are the process's own CPU time.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, cast

import numba
import numpy as np

import cancho_gpu as cg

Function = Callable[..., Any]

# With plain numbers, Numba would compute the f32 cases in f64.
ONE, THREE, FOUR = (cast(float, np.float32(n)) for n in (1, 3, 4))


def mandelbrot(cx: float, cy: float) -> int:
    x, y = cx, cy
    for n in range(256):
        if x * x + y * y > FOUR:
            return n
        x, y = x * x - y * y + cx, (x + x) * y + cy
    return 256


def newton(a: float, tolerance: float) -> float:
    """The root of x³ + x = a."""
    x = a
    while True:
        step = (x * x * x + x - a) / (THREE * x * x + ONE)
        x -= step
        if abs(step) <= tolerance * abs(x):
            return x


def cases() -> Iterator[tuple[str, Function, str, list[Any]]]:
    plane = np.meshgrid(np.linspace(-2, 0.6, 768), np.linspace(-1.2, 1.2, 512))
    targets = np.random.default_rng(0).uniform(-100, 100, 1 << 20)
    for dtype, tolerance in ("float64", 1e-12), ("float32", 1e-5):
        points = [axis.ravel().astype(dtype) for axis in plane]
        yield f"Mandelbrot, {dtype}", mandelbrot, f"int{dtype[-2:]}({dtype}, {dtype})", points
        arrays = [targets.astype(dtype), np.full(targets.shape, tolerance, dtype)]
        yield f"Newton, {dtype}", newton, f"{dtype}({dtype}, {dtype})", arrays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    numba.set_num_threads(options.threads)
    target = "cpu" if options.threads == 1 else "parallel"
    clock = time.process_time if options.threads == 1 else time.perf_counter
    print("| Function | ms | Numba, ms | Times Numba |")
    print("|---" * 4 + "|")
    for name, function, signature, arrays in cases():
        operation = cg.vectorize(function)
        own = cg.jit(lambda xs, f=operation: f(*xs), xs="n?", threads=options.threads)
        peer = numba.vectorize([signature], target=target)(function)
        np.testing.assert_allclose(own(arrays), peer(*arrays), rtol=1e-5)
        times: tuple[list[float], list[float]] = [], []
        for _ in range(options.rounds):
            for work, given, found in zip((own, peer), ([arrays], arrays), times, strict=True):
                time.sleep(0.02)  # until the other side's threads have stopped spinning
                start = clock()
                work(*given)
                found.append(clock() - start)
        ours, theirs = map(median, times)
        print(f"| {name} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
