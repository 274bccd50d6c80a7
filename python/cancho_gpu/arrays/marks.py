"""Marks: the nodes that tell differentiation what the primitives alone do not.

A `marked` node has the value of its first operand. Alone, it is a variable that a derivative is
taken with respect to. With a `site` as its second operand, it is a result of a function that has a
derivative rule of its own. At the end of recording, `pruning.py` removes them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from cancho_gpu.arrays.graph import Node, ValueType, make, rule
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import BOOL

# Whether a derivative may be taken of the nodes that are being made.
is_differentiating: ContextVar[bool] = ContextVar("is_differentiating", default=False)


@contextmanager
def differentiating(is_on: bool = True) -> Iterator[None]:
    token = is_differentiating.set(is_on)
    try:
        yield
    finally:
        is_differentiating.reset(token)


@dataclass(frozen=True)
class Mark:
    """Which of its site's results a `marked` node is."""

    which: int = 0


class SiteParts(NamedTuple):
    """The operands of a `site` node: one call of a function that has its own rule."""

    arguments: Sequence[Node]
    captured: Sequence[Node]  # what the function used without taking it
    values: Sequence[Node]

    @classmethod
    def of(cls, node: Node) -> SiteParts:
        arguments, values = node.attrs["arguments"], len(node.operands) - node.attrs["values"]
        operands = node.operands
        return cls(operands[:arguments], operands[arguments:values], operands[values:])

    def node(self, derivative: object) -> Node:
        operands = (*self.arguments, *self.captured, *self.values)
        counts: dict[str, Any] = {"arguments": len(self.arguments), "values": len(self.values)}
        return make("site", *operands, derivative=derivative, mark=Mark(), **counts)


def _require_unsaved(mark: object) -> None:
    if not isinstance(mark, Mark):
        raise Refusal("program", "a saved program holds no marks")


@rule
def _marked(value: Node, *site: Node, mark: Mark) -> ValueType:
    _require_unsaved(mark)
    return value.types[0]


@rule
def _site(*_: Node, mark: Mark, **__: object) -> ValueType:
    _require_unsaved(mark)
    return ValueType(BOOL, ())  # it has no value


def variable(value: Node) -> Node:
    """A node with the same value, which can be told apart from every other use of that value."""
    return make("marked", value, mark=Mark())


def results_of(site: Node) -> list[Node]:
    """A site's values, with the floats marked as its results."""
    return [
        make("marked", value, site, mark=Mark(which)) if value.dtype.is_float else value
        for which, value in enumerate(SiteParts.of(site).values)
    ]


def unmarked(node: Node) -> Node:
    while node.op == "marked":
        node = node.operands[0]
    return node
