"""The steps of a compiled program: kernels on arrays in memory, and control flow around them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from cancho_gpu.arrays.faults import RECORD, FaultTable
from cancho_gpu.arrays.graph import Node, ValueType
from cancho_gpu.arrays.kernel_files import Constants, Linkage
from cancho_gpu.ir.index import Index
from cancho_gpu.ir.tile_plan import Entry


@dataclass(frozen=True)
class Materialized:
    """An array in memory. `key` is the node that it is, or a call and one of its results."""

    key: Hashable
    kind: ValueType

    @property
    def op(self) -> str:
        return self.key.op if isinstance(self.key, Node) else "call"


FAULT_RECORD = Materialized("fault", RECORD)


@dataclass(frozen=True, eq=False)
class Stage:
    """One kernel of the program, and the arrays that are its tensors."""

    text: str
    constants: Constants
    function: Entry
    arrays: Sequence[Materialized]
    values: Sequence[Index | float]  # its run-time values, in declared order
    overwritten: Collection[Materialized]  # the arrays whose earlier contents do not matter
    linkage: Linkage = Linkage()  # noqa: RUF009 - it is a tuple
    is_copy: bool = False  # of its first array's bytes to its second
    faults: FaultTable | None = None  # what it may write to `FAULT_RECORD`

    @property
    def read(self) -> set[Materialized]:
        return {array for array in self.arrays if array not in self.overwritten}

    @property
    def written(self) -> set[Materialized]:
        pairs = zip(self.function.tensors, self.arrays, strict=True)
        return {array for tensor, array in pairs if tensor.is_written}


@dataclass(frozen=True, eq=False)
class Repeat:
    """A loop: its `steps` run so many times, or for as long as a bool array is true."""

    turns: Index | Materialized
    steps: Sequence[Step]


@dataclass(frozen=True, eq=False)
class Branches:
    """A choice: of the bool arrays `flags` exactly one is true, and its entry of `arms` runs."""

    flags: Sequence[Materialized]
    arms: Sequence[Sequence[Step]]


Step = Stage | Repeat | Branches


def blocks_of(step: Step) -> Sequence[Sequence[Step]]:
    """The lists of steps that are directly within a step."""
    if isinstance(step, Stage):
        return ()
    return [step.steps] if isinstance(step, Repeat) else step.arms


def flags_of(step: Step) -> Sequence[Materialized]:
    if isinstance(step, Repeat) and isinstance(step.turns, Materialized):
        return [step.turns]
    return step.flags if isinstance(step, Branches) else ()


def with_blocks(step: Step, change: Callable[[Sequence[Step]], Sequence[Step]]) -> Step:
    """The step, with `change` applied to each list of steps that is directly within it."""
    if isinstance(step, Repeat):
        return replace(step, steps=change(step.steps))
    return replace(step, arms=[*map(change, step.arms)]) if isinstance(step, Branches) else step


def steps_in(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, each before those within it."""
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from steps_in(block)


def stages_in(steps: Sequence[Step]) -> Iterator[Stage]:
    return (step for step in steps_in(steps) if isinstance(step, Stage))


def accesses_of(step: Step) -> tuple[set[Materialized], set[Materialized]]:
    """All that a step may read, and may write."""
    read, written = set[Materialized](), set[Materialized]()
    for each in steps_in([step]):
        read.update(each.read if isinstance(each, Stage) else flags_of(each))
        written.update(each.written if isinstance(each, Stage) else ())
    return read, written
