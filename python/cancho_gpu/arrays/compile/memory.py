"""Gives the arrays between kernels their buffers. Those that are never live together share one."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cancho_gpu.arrays.compile.steps import Branches, Materialized, Stage, Step, flags_of
from cancho_gpu.arrays.lengths import in_sizes
from cancho_gpu.ir.index import Index, product


def size_in_bytes(array: Materialized) -> Index:
    return product(map(in_sizes, array.kind.shape)) * array.kind.dtype.size


def shared_buffers(
    steps: Sequence[Step], results: Collection[Materialized]
) -> list[list[Materialized]]:
    """Groups the temporary arrays into buffers: each takes the free one nearest its size."""
    lives: dict[Materialized, list[int]] = {}
    _record_lifetimes(steps, lives, 0)
    buffers: list[list[Materialized]] = []
    for array, (first, _) in lives.items():
        if array.op not in ("input", "constant") and array not in results:
            size = size_in_bytes(array).interval[1]
            free = [buffer for buffer in buffers if lives[buffer[-1]][1] < first]
            if not free:
                buffers += (free := [[]])
            nearest = min(
                free,
                key=lambda b: abs(max((size_in_bytes(h).interval[1] for h in b), default=0) - size),
            )
            nearest.append(array)
    return buffers


def _record_lifetimes(
    steps: Sequence[Step], lives: dict[Materialized, list[int]], time: int
) -> int:
    """Records in `lives` the first and last launch that uses each array. Returns the end time."""
    for step in steps:
        if isinstance(step, Stage):
            time += 1
            for array in step.arrays:
                lives.setdefault(array, [time, time])[1] = time
            continue
        start = time
        for block in step.arms if isinstance(step, Branches) else [step.steps]:
            time = _record_lifetimes(block, lives, time)
        for flag in flags_of(step):
            lives[flag][1] = time
        if isinstance(step, Branches):
            continue
        for life in lives.values():
            if life[0] <= start < life[1]:  # the next iteration reads it again
                life[1] = max(life[1], time)
    return time
