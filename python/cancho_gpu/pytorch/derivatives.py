"""A traced function that can still be differentiated, and the programs for its derivatives.

The user's function runs once. Every derivative comes from that trace, so it belongs to the values
that were computed, whatever Python state has changed since.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cancho_gpu.arrays.autodiff.transforms  # noqa: F401 - it fills the table of rules
from cancho_gpu.arrays import trees
from cancho_gpu.arrays.array import Array, as_array
from cancho_gpu.arrays.autodiff.passes import Path
from cancho_gpu.arrays.autodiff.rules import or_zeros
from cancho_gpu.arrays.graph import make
from cancho_gpu.arrays.marks import differentiating, variable
from cancho_gpu.arrays.recorded import Recorded
from cancho_gpu.arrays.tracing import Argument, record

Positions = tuple[int, ...]


class Direction(NamedTuple):
    """Which derivative is wanted: of the results at `results`, by the arguments at `arguments`."""

    is_reverse: bool
    arguments: Positions
    results: Positions


def _as_variable(x: Array) -> Array:
    return Array(variable(x._node), x.axes) if x._node.dtype.is_float else x


class Differentiable:
    """A program, with the marks that its derivatives need.

    A derivative's program takes the same arguments, and then the cotangents or tangents. It
    computes again what it needs of the values, so nothing but the arguments is saved.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        function: Callable[[Sequence[Array]], Any],
        shared: Sequence[Array] = (),
    ) -> None:
        """`shared` has the variables of the first arguments, if another trace has made them."""
        self._name, self._arguments = name, arguments
        self._variables = [*shared, *(_as_variable(x) for _, x in arguments[len(shared) :])]
        self._derivatives: dict[Direction, Differentiable] = {}

        def traced() -> Any:
            with differentiating():
                results = function(self._variables)
                results = trees.tree_map(lambda x: x if x is None else as_array(x), results)
            self._results: list[Array] = trees.leaves(results)
            return results

        self.graph = record(name, arguments, traced)
        self.recorded = Recorded(self.graph)

    def derivative(self, direction: Direction) -> Differentiable:
        if direction not in self._derivatives:
            self._derivatives[direction] = self._derive(direction)
        return self._derivatives[direction]

    def _derive(self, direction: Direction) -> Differentiable:
        variables = [self._variables[at] for at in direction.arguments]
        results = [self._results[at] for at in direction.results]
        taken, given = (results, variables) if direction.is_reverse else (variables, results)
        arguments = list(self._arguments)
        for x in taken:
            node = make("input", position=len(arguments), dtype=x._node.dtype, shape=x._node.shape)
            arguments.append(Argument(f"d{len(arguments)}", Array(node, x.axes)))

        def function(every: Sequence[Array]) -> list[Array]:
            path = Path([x._node for x in variables], [x._node for x in results])
            run = path.pull_back if direction.is_reverse else path.push_forward
            found = run([x._node for x in every[len(self._variables) :]])
            nodes = or_zeros(found, (x._node.types[0] for x in given))
            return [Array(node, x.axes) for node, x in zip(nodes, given, strict=True)]

        suffix = "backward" if direction.is_reverse else "tangents"
        return Differentiable(f"{self._name}_{suffix}", arguments, function, self._variables)
