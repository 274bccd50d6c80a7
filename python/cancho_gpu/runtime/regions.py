"""Control flow in a plan: regions of launches that run if, while or as often as something says."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cancho_gpu import _native
from cancho_gpu.ir.index import Index, Var


@dataclass(frozen=True, eq=False)
class Flagged:
    """A region that runs `if`, or `while`, the first byte of `flag` is not 0."""

    kind: Literal["if", "while"]
    flag: _native.Buffer


@dataclass(frozen=True, eq=False)
class Counted:
    """A region that runs `count` times, which is over the plan's parameters."""

    count: Index


Region = Flagged | Counted


class Nested(NamedTuple):
    """A region and what is in it."""

    region: Region
    parts: Outline


Outline = Sequence["list[int] | Nested"]  # a list has the positions of launches that run together


def outline_of(paths: Mapping[int, Sequence[Region]], depth: int = 0) -> Outline:
    """The structure of a plan, from the regions around each launch, outermost first."""
    parts: list[list[int] | Nested] = []
    for around, alike in itertools.groupby(paths, lambda at: paths[at][depth : depth + 1]):
        if around:
            parts.append(Nested(around[0], outline_of({at: paths[at] for at in alike}, depth + 1)))
        else:
            parts.append(list(alike))
    return parts


def flattened(outline: Outline) -> Iterator[int | Region | None]:
    """The launches' positions, with each region before its own and None after them."""
    for part in outline:
        yield from [part.region, *flattened(part.parts), None] if isinstance(part, Nested) else part


def stretches(
    outline: Outline, sizes: Mapping[Var, int], is_set: Callable[[_native.Buffer], bool]
) -> Iterator[list[int]]:
    """Goes through one run. The caller runs each list of launches before it asks for the next."""
    for part in outline:
        if not isinstance(part, Nested):
            yield part
        elif isinstance(region := part.region, Counted):
            for _ in range(region.count.evaluate(sizes)):
                yield from stretches(part.parts, sizes, is_set)
        else:
            while is_set(region.flag):
                yield from stretches(part.parts, sizes, is_set)
                if region.kind == "if":
                    break
