"""The table of the primitives' derivative rules, and what the rules share.

Rules take and give nodes. To use the operations, they name a node's axes by their positions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cancho_gpu.arrays.array import Array, number, with_axes
from cancho_gpu.arrays.graph import Node, ValueType, make
from cancho_gpu.arrays.operations.elementwise import convert
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.diagnostics import Refusal

Linear = Sequence[Node | None]  # tangents or cotangents, where None is zero


class Visit(NamedTuple):
    """A node that a derivative passes through."""

    node: Node
    varies: Sequence[bool]  # for each of its sources, whether that depends on a variable
    is_masked: bool  # whether the derivative may have zeros for elements that were left out


class Derivative(NamedTuple):
    """A primitive's rules. `backward` takes a cotangent for each result and gives one for each
    source; `forward` takes a tangent for each source and gives one for each result."""

    backward: Callable[[Visit, Linear], Linear]
    forward: Callable[[Visit, Linear], Linear]
    masks: Callable[[Node], bool] = lambda _: True  # whether it may leave elements out


DERIVATIVES: dict[str, Derivative] = {}


def refusal(node: Node, message: str, *advice: str) -> Refusal:
    """A refusal at the line of the user's that made `node`."""
    span = node.origin.span() if node.origin else None
    return Refusal("derivative", message, span, notes=[f"help: {each}" for each in advice])


def axes_of(rank: int) -> list[str]:
    return [f"a{n}" for n in range(rank)]


def named(node: Node) -> Array:
    return Array(node, axes_of(len(node.shape)))


def filled(kind: ValueType, value: float) -> Node:
    scalar = number(value, kind.dtype)
    return make("view", scalar, shape=kind.shape, steps=(), starts=()) if kind.shape else scalar


def or_zeros(nodes: Linear, kinds: Iterable[ValueType]) -> list[Node]:
    return [node or filled(kind, 0) for node, kind in zip(nodes, kinds, strict=True)]


def total(nodes: Linear) -> Node | None:
    """The sum of those that are not None. Narrow floats are rounded once."""
    terms = [node for node in nodes if node]
    if len(terms) < 2:
        return terms[0] if terms else None
    first, *rest = (widened(named(term)) for term in terms)
    return convert(sum(rest, first), terms[0].dtype)._node


def widened(x: Array) -> Array:
    dtype = x._node.dtype
    return convert(x, dtype.compute) if dtype.is_float else x


def fitted(x: Array, like: Array) -> Node:
    """Gives x the axes and the type of `like`, by summing over any others and by broadcasting."""
    if extra := x._axes_except(*like.axes):
        x = wide_sum(x, extra)
    return with_axes(convert(x, like._node.dtype), like._lengths)._node


def rebuilt(node: Node, *operands: Node) -> Node:
    """The same primitive on other operands."""
    return make(node.op, *operands, preconditions=node.preconditions, **node.attrs)
