"""Runs a Python function on arrays that stand for its arguments, and keeps what it does."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.array import Array, as_array, captured
from cancho_gpu.arrays.bodies import with_inner_nodes
from cancho_gpu.arrays.derivatives import nodes_in, with_nodes
from cancho_gpu.arrays.graph import Node, make, topological_order
from cancho_gpu.arrays.lengths import AxisSize, in_sizes
from cancho_gpu.arrays.operations import elementwise  # noqa: F401 - it gives arrays their operators
from cancho_gpu.arrays.origins import users_line_in
from cancho_gpu.arrays.pruning import pruned
from cancho_gpu.diagnostics import Refusal, listed
from cancho_gpu.ir.index import Index, Var, index
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.runtime.arguments import ArraySpec
from cancho_gpu.runtime.tensors.tensor import axis_names

MAX_RANK = 8


class Axis(NamedTuple):
    """An argument's axis, as `cg.jit` declares it: `row`, `row=64` or `row?`."""

    name: str
    length: int | None = None  # if the declaration fixes it
    is_dynamic: bool = False  # its length may change from call to call


class Argument(NamedTuple):
    """A parameter of a traced function, and the array that stands for it."""

    name: str
    array: Array


@dataclass(frozen=True)
class Graph:
    """A traced function: its arguments, its results, and so the nodes between them."""

    name: str
    arguments: Sequence[Argument]
    results: Any  # a tree of arrays
    donated: tuple[int, ...] = ()  # the positions of the arguments that a call may overwrite

    def __post_init__(self) -> None:
        inputs = [each.array for each in self.arguments]
        outputs = trees.leaves(self.results)
        for array in inputs + outputs:
            if len(array.axes) > MAX_RANK:
                raise Refusal("limit", f"{array} has more than {MAX_RANK} axes")
        for array in outputs:
            axis_names(array.axes)
        outside_bodies = topological_order(self.outputs, lambda node: node.arrays)
        leaks_parameter = any(node.op in ("parameter", "argument") for node in outside_bodies)
        if leaks_parameter or any(node.loops for node in self.outputs):
            raise Refusal("usage", "a value from within a loop or a reduction is used outside it")
        used = {node for node in self.nodes if node.op == "input"}
        sizes = {v for node in self.nodes for n in node.shape for v in in_sizes(n).vars}
        if used - {x._node for x in inputs} or sizes - {*self.sizes}:
            raise Refusal("usage", "a value from another recording is used in this one")

    @property
    def signature(self) -> str:
        arguments = ", ".join(f"{name}: {array}" for name, array in self.arguments)
        return f"{self.name}({arguments}) -> {self.results}"

    @functools.cached_property
    def outputs(self) -> list[Node]:
        return [array._node for array in trees.leaves(self.results)]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its operands and the nodes of its bodies."""
        inputs = [argument.array._node for argument in self.arguments]
        return with_inner_nodes(inputs + self.outputs)

    @property
    def donated_inputs(self) -> list[Node]:
        """The donated arguments, but for those of rank 0: NumPy's scalars cannot change."""
        nodes = (self.arguments[position].array._node for position in self.donated)
        return [node for node in nodes if node.shape]

    @functools.cached_property
    def sizes(self) -> list[AxisSize]:
        """The arguments' lengths that are known only at run time."""
        atoms = (n.atom for each in self.arguments for n in each.array._node.shape)
        return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, AxisSize)))

    @functools.cached_property
    def preconditions(self) -> list[Precondition]:
        """The preconditions of all the nodes, in terms of `sizes`."""
        return [
            *dict.fromkeys(
                Precondition(t, in_sizes(s)) for node in self.nodes for t, s in node.preconditions
            )
        ]

    @functools.cached_property
    def _fixed_specs(self) -> list[tuple[object, ...]]:
        """Each argument's type, shape and axes, or nothing for one with a run-time length."""
        return [
            (x._node.dtype, x.shape, x.axes) if all(n.is_constant for n in x._node.shape) else ()
            for _, x in self.arguments
        ]

    def sizes_of(self, given: Sequence[ArraySpec]) -> dict[Var, int]:
        """Checks a call's arrays against the arguments, and returns the run-time sizes."""
        sizes: dict[Var, int] = {}
        triples = zip(self.arguments, self._fixed_specs, given, strict=True)
        for (name, array), fixed, (dtype, shape, axes, _) in triples:
            if fixed == (dtype, shape, array.axes if axes is None else axes):
                continue
            if dtype is not array._node.dtype:
                raise Refusal("type", f"`{name}` is {array}, but its array holds {dtype}")
            if axes is not None and axes != array.axes:
                raise Refusal("axis", f"`{name}` is {array}, but its array has {', '.join(axes)}")
            lengths = zip(array._node.shape, shape, strict=False)
            needed = tuple(
                sizes.setdefault(n.atom, found) if isinstance(n.atom, Var) else n.offset
                for n, found in lengths
            )
            if needed != shape or len(shape) != len(array.axes):
                here = f", here {listed(needed)}" if sizes and len(shape) == len(array.axes) else ""
                raise Refusal(
                    "axis", f"`{name}` is {array}{here}, but its array is {listed(shape)}"
                )
        for text, slack in self.preconditions:
            if slack.evaluate(sizes) < 0:
                when = ", ".join(f"{size.axis} = {sizes[size]}" for size in self.sizes)
                raise Refusal("require", f"it must be that {text}, but {when}")
        return sizes


def parsed_axes(name: str, text: object) -> tuple[Axis, ...]:
    """Parses the declaration of an argument's axes, such as `batch? row column=64`."""
    words = text.replace(",", " ").split() if isinstance(text, str) else ["?"]
    found = [re.fullmatch(r"(\w+)(?:(\?)|=(\d{1,10}))?", word) for word in words]
    if not all(found):
        raise Refusal(
            "usage", f'the axes of `{name}` must be such as "batch? d=64", not {text!r:.40}'
        )
    axes = [Axis(m[1], int(m[3]) if m[3] else None, bool(m[2])) for m in found if m]
    axis_names([axis.name for axis in axes])
    return tuple(axes)


def placeholders(given: Sequence[tuple[str, Sequence[Axis], ArraySpec]]) -> list[Argument]:
    """Makes an `input` node for each argument. An axis that has `?` in one has it in all."""
    sizes = {
        axis.name: AxisSize(axis.name).index
        for _, axes, _ in given
        for axis in axes
        if axis.is_dynamic
    }
    arguments = []
    for position, (name, axes, (dtype, shape, _, _)) in enumerate(given):
        if len(axes) != len(shape):
            names = ", ".join(axis.name for axis in axes)
            raise Refusal(
                "axis", f"`{name}` has the axes [{names}], but its array is {listed(shape)}"
            )
        lengths = tuple(_length(axis, n, sizes) for axis, n in zip(axes, shape, strict=True))
        node = make("input", position=position, dtype=dtype, shape=lengths)
        arguments.append(Argument(name, Array(node, [axis.name for axis in axes])))
    return arguments


def _length(axis: Axis, found: int, sizes: Mapping[str, Index]) -> Index:
    if axis.length is not None:
        return index(axis.length)
    return sizes[axis.name] if axis.name in sizes else index(int(found))


def record(
    name: str, arguments: Sequence[Argument], run: Callable[[], Any], donated: tuple[int, ...] = ()
) -> Graph:
    """Traces `run`, which calls the user's function on the arrays of `arguments`."""
    token = captured.set({})
    try:
        with _at_the_users_line():
            results = run()
            if any(leaf is None for leaf in trees.leaves(results)):
                raise Refusal("usage", f"`{name}` must return arrays, not None")
            results = trees.tree_map(as_array, results)
            return Graph(name, arguments, with_nodes(results, pruned(nodes_in(results))), donated)
    finally:
        captured.reset(token)


@contextmanager
def _at_the_users_line() -> Iterator[None]:
    """Points a refusal that has no place at the innermost line of the user's Python."""
    try:
        yield
    except Refusal as refusal:
        if not refusal._span and (origin := users_line_in(refusal)):
            refusal._span = origin.span()
        raise
