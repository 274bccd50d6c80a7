"""The derivative of one turn of a loop, which is shared by `scan` and `while_loop`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cancho_gpu.arrays.autodiff.passes import NodeFunction, Path, path_through
from cancho_gpu.arrays.autodiff.rules import Linear, or_zeros, total
from cancho_gpu.arrays.bodies import Nodes
from cancho_gpu.arrays.graph import Node

ByPosition = dict[int, Node]


class Turn:
    """A loop's body: a function whose first arguments, and first results, are its `carries`.

    `varying` are the positions of the arguments that depend on a variable in some turn, and
    `varying_results` those of the results. `examples` have the arguments' types.
    """

    def __init__(
        self, body: NodeFunction, examples: Nodes, carries: int, varies: Sequence[bool]
    ) -> None:
        self._body, self._examples, self._carries = body, examples, carries
        self.varying = [n for n, each in enumerate(varies) if each]
        while True:
            self._example = path = self._traced(examples)
            self.varying_results = [n for n, y in enumerate(path.results) if path.varies(y)]
            if not (more := self._carried(self.varying_results) - {*self.varying}):
                break
            self.varying = sorted({*self.varying, *more})

    def _carried(self, positions: Collection[int]) -> set[int]:
        return {n for n in positions if n < self._carries}

    def _traced(self, arguments: Nodes) -> Path:
        return path_through(
            self._body, arguments, [n in self.varying for n in range(len(arguments))]
        )

    def needed(self, cotangents: Linear) -> list[int]:
        """The positions of the varying arguments that results with a cotangent depend on."""
        wanted = {n for n, g in enumerate(cotangents) if g}
        while True:
            reached = self._example.reaches([self._example.results[n] for n in wanted])
            found = {n for n, is_reached in zip(self.varying, reached, strict=True) if is_reached}
            if self._carried(found) <= wanted:
                return sorted(found | (self._carried(wanted) & {*self.varying}))
            wanted |= self._carried(found)

    def zeros(self, positions: Sequence[int], given: Linear = ()) -> list[Node]:
        """For each of some arguments, its entry of `given`, or zeros."""
        own = [given[n] if n < len(given) else None for n in positions]
        return or_zeros(own, (self._examples[n].types[0] for n in positions))

    def pull_back(self, arguments: Nodes, cotangents: ByPosition, sums: ByPosition) -> Linear:
        """The cotangent of each argument, plus its entry of `sums` if it has one.

        The cotangents count as masked, because the first ones may be zeros that stand for none.
        """
        path = self._traced(arguments)
        given = [cotangents.get(n) for n in range(len(path.results))]
        found = dict(zip(self.varying, path.pull_back(given, is_masked=True), strict=True))
        return [total([found.get(n), sums.get(n)]) for n in range(len(arguments))]

    def push_forward(self, arguments: Nodes, tangents: ByPosition) -> tuple[Nodes, Linear]:
        """The results, and their tangents."""
        path = self._traced(arguments)
        return path.results, path.push_forward([tangents[n] for n in self.varying], is_masked=True)


def by_position(positions: Sequence[int], nodes: Nodes) -> ByPosition:
    return dict(zip(positions, nodes, strict=True))


def in_order(found: ByPosition, count: int) -> Linear:
    return [found.get(n) for n in range(count)]
