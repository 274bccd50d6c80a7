"""Gives the arrays between kernels their buffers. Those that are never live together share one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from cancho_gpu.arrays.compile.steps import (
    Branches,
    Materialized,
    Stage,
    Step,
    accesses_of,
    flags_of,
)
from cancho_gpu.arrays.lengths import in_sizes
from cancho_gpu.ir.index import Index, product


def size_in_bytes(array: Materialized) -> Index:
    return product(map(in_sizes, array.kind.shape)) * array.kind.dtype.size


def shrinking_first(steps: Sequence[Step], results: Collection[Materialized]) -> list[Step]:
    """Moves each kernel that reads more temporary bytes than it writes to just after its inputs.

    The gradient of a weight is one. Left until the end, it would keep every layer's arrays alive.
    """

    def temporary_bytes(arrays: Iterable[Materialized]) -> int:
        own = (x for x in arrays if x.op not in ("input", "constant") and x not in results)
        return sum(size_in_bytes(x).interval[1] for x in own)

    turns: list[list[Step]] = []  # a step that stays, and then those that are moved up to it
    last_use, last_write = dict[Materialized, int](), dict[Materialized, int]()
    for step in steps:
        read, written = accesses_of(step)
        waits = [last_write.get(x, -1) for x in read] + [last_use.get(x, -1) for x in written]
        turn = max(waits, default=-1)
        shrinks = isinstance(step, Stage) and temporary_bytes(read) > temporary_bytes(written)
        if turn < 0 or not shrinks:
            turn = len(turns)
            turns.append([])
        turns[turn].append(step)
        last_write |= dict.fromkeys(written, turn)
        last_use |= {x: max(turn, last_use.get(x, -1)) for x in read | written}
    return [step for turn in turns for step in turn]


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
