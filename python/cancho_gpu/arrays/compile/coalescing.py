"""Removes copies, by giving both of a copy's arrays one place wherever their lives do not clash.

An update in place is written as a copy and then a kernel that changes the copy, and a loop copies
each next value to its carry. So this is what makes a scatter, or a turn of a loop, cost no more
than the elements that it changes. It is register coalescing, as in Chaitin's allocator.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from cancho_gpu.arrays.compile.steps import (
    Branches,
    Materialized,
    Repeat,
    Stage,
    Step,
    accesses_of,
    blocks_of,
    flags_of,
    stages_in,
    steps_in,
    with_blocks,
)
from cancho_gpu.arrays.graph import ValueType

_Arrays = set[Materialized]
_Results = Mapping[Materialized, ValueType]  # with the type that the caller gets each as


def coalesced(
    steps: Sequence[Step], results: _Results, donated: Collection[Materialized]
) -> tuple[Sequence[Step], list[Materialized]]:
    """The steps with fewer copies, and where the results then are.

    Of the program's arguments only the `donated` may change, and a result may be left in one.
    """
    if not any(stage.is_copy for stage in stages_in(steps)):
        return steps, list(results)
    steps = _with_readers_first(steps)
    places = _Places(steps, results, donated)
    for copy in _copies_from_within(steps):
        places.merge(*copy.arrays)
    return places.renamed(steps), [*map(places.place_of, results)]


def _copies_from_within(steps: Sequence[Step]) -> Iterator[Stage]:
    """The copies, with those in a loop before those around it, since they cost more."""
    for step in steps:
        for block in blocks_of(step):
            yield from _copies_from_within(block)
    yield from (step for step in steps if isinstance(step, Stage) and step.is_copy)


def _with_readers_first(steps: Sequence[Step]) -> list[Step]:
    """Moves each copy after the other readers of its source, if none of them needs it first."""
    order = [with_blocks(step, _with_readers_first) for step in steps]
    accesses = {step: accesses_of(step) for step in order}
    for copy in [step for step in order if isinstance(step, Stage) and step.is_copy]:
        source, start = copy.arrays[0], order.index(copy)
        stop = max(at for at, step in enumerate(order) if source in accesses[step][0]) + 1
        ahead, delayed = list[Step](), list[Step]([copy])
        read, written = map(set, accesses[copy])
        for step in order[start + 1 : stop]:
            reads, writes = accesses[step]
            if reads & written or writes & (read | written):
                delayed.append(step)
                read |= reads
                written |= writes
            else:
                ahead.append(step)
        if not any(source in accesses[step][0] for step in delayed[1:]):
            order[start:stop] = ahead + delayed
    return order


class _Places:
    """Groups of arrays that share a place in memory."""

    def __init__(
        self,
        steps: Sequence[Step],
        results: _Results,
        donated: Collection[Materialized],
    ) -> None:
        self._results, self._donated = results, donated
        self._flags = {flag for step in steps_in(steps) for flag in flags_of(step)}
        self._groups: dict[Materialized, _Arrays] = {}
        self._leaders: dict[Materialized, Materialized] = {}
        self._clashes = defaultdict[Materialized, _Arrays](set)
        self._live_before(steps, set(results))

    def _live_before(self, steps: Sequence[Step], live: _Arrays) -> _Arrays:
        """The arrays that are live before the steps, given those after. It records the clashes."""
        for step in reversed(steps):
            if isinstance(step, Stage):
                others = live.union(step.arrays)
                if step.is_copy:
                    others.discard(step.arrays[0])
                for array in step.written:
                    self._clashes[array] |= others - {array}
                live = live.difference(step.overwritten) | step.read
            elif isinstance(step, Branches):
                after = live.union(step.flags)  # a later arm's flag is read after this one's steps
                live = after.intersection(step.flags).union(
                    *(self._live_before(arm, after) for arm in step.arms)
                )
            else:
                live = live.union(flags_of(step))
                while not (needed := self._live_before(step.steps, live)) <= live:
                    live |= needed
        return live

    def _group(self, array: Materialized) -> _Arrays:
        return self._groups.get(array, {array})

    def merge(self, source: Materialized, target: Materialized) -> None:
        both = self._group(source) | self._group(target)
        given = [array for array in both if array.op in ("input", "constant")]
        results = both.intersection(self._results)
        outside = {*given, *results}  # they are in the caller's memory
        if (
            len(given) <= 1
            and len(results) <= 1
            and all(array in self._donated for array in given)
            and len({self._results.get(array, array.kind) for array in outside}) <= 1
            and not (outside and both & self._flags)
            and not any(self._clashes[array] & both for array in both)
        ):
            self._groups |= dict.fromkeys(both, both)
            self._leaders |= dict.fromkeys(both, [*given, *results, self.place_of(source)][0])

    def place_of(self, array: Materialized) -> Materialized:
        """The array that stands for a group: its argument or its result, if it has one."""
        return self._leaders.get(array, array)

    def renamed(self, steps: Sequence[Step]) -> list[Step]:
        """The steps on the groups' places, without the copies that then do nothing."""
        kept: list[Step] = []
        for step in steps:
            if isinstance(step, Stage):
                arrays = [*map(self.place_of, step.arrays)]
                if not (step.is_copy and arrays[0] == arrays[1]):
                    overwritten = [*map(self.place_of, step.overwritten)]
                    kept.append(replace(step, arrays=arrays, overwritten=overwritten))
                continue
            if isinstance(step, Branches):
                step = replace(step, flags=[*map(self.place_of, step.flags)])
            elif isinstance(step.turns, Materialized):
                step = Repeat(self.place_of(step.turns), step.steps)
            kept.append(with_blocks(step, self.renamed))
        return kept
