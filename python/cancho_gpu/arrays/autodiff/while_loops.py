"""The derivatives of a `loop`, whose number of turns is not known until it has run.

Reverse mode needs the state before each turn, last first, and no buffer can be sized for them all.
So it keeps 32 checkpoints: the state after p turns goes in the slot whose number is how many bits
of p are set. Once p has been written, the slots hold the states for each prefix of p's bits. The
state before that is found by running on from `p & (p - 1)`, which is such a prefix. For n turns
that repeats about n log₂(n) / 2 of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cancho_gpu.arrays.array import Array, as_array
from cancho_gpu.arrays.autodiff.passes import loop_invariants
from cancho_gpu.arrays.autodiff.rules import (
    DERIVATIVES,
    Derivative,
    Linear,
    Visit,
    filled,
    named,
)
from cancho_gpu.arrays.autodiff.turns import Turn, by_position, in_order
from cancho_gpu.arrays.bodies import Nodes, loop_ids, substituted
from cancho_gpu.arrays.graph import Node, ValueType, loop_operands, make
from cancho_gpu.arrays.operations.elementwise import popcnt
from cancho_gpu.ir.index import index

_SLOTS = 32  # enough for as many turns as an i32 counts


def _repeat(step: Callable[..., Nodes], *initial: Node) -> Nodes:
    """A loop that replaces its state by `step(*state)` while the first of that is true."""
    loop = next(loop_ids)
    carries = [make("carry", loop=loop, dtype=x.dtype, shape=x.shape) for x in initial]
    whole = make("loop", *initial, *carries, *step(*carries), loop=loop)
    return [make("result", whole, which=which) for which in range(len(initial))]


class _WhileLoop:
    """A `loop` node, whose body is a function of its carries and of what it uses from outside."""

    def __init__(self, node: Node, varies: Sequence[bool]) -> None:
        self.initial, carries, self._nexts = loop_operands(node.operands)
        self.count = len(carries)
        self.invariants = loop_invariants(node)
        self._parameters = [*carries, *self.invariants]
        self.turn = Turn(self._body, [*self.initial, *self.invariants], self.count, varies)

    def _body(self, *arguments: Node) -> Nodes:
        return substituted(self._nexts, dict(zip(self._parameters, arguments, strict=True)))

    def checkpointed(
        self, start: Array, state: Nodes, slots: Nodes, stop: Array | None = None
    ) -> tuple[Array, Nodes, Nodes]:
        """Runs on from the state after `start` turns, until `stop` or the loop's end, and writes
        each state to its slot. It gives the last number of turns, state and slots."""

        def goes_on(done: Array, state: Nodes) -> Node:
            return state[0] if stop is None else (done < stop)._node

        def step(_: Node, done: Node, *rest: Node) -> Nodes:
            after, state = named(done) + 1, self._body(*rest[: self.count], *self.invariants)
            return (
                goes_on(after, state),
                after._node,
                *state,
                *_saved(rest[self.count :], after, state),
            )

        _, done, *rest = _repeat(step, goes_on(start, state), start._node, *state, *slots)
        return named(done), rest[: self.count], rest[self.count :]


def _in_slot(x: Node) -> dict[str, Any]:
    return {"along": (None, *range(len(x.shape) - 1)), "picked": (0,), "places": ((),)}


def _saved(slots: Nodes, done: Array, state: Nodes) -> Nodes:
    at = popcnt(done)._node
    pairs = zip(slots, state, strict=True)
    return [make("scatter", s, x, at, **_in_slot(s), combine="set", clamps=True) for s, x in pairs]


def _restored(slots: Nodes, done: Array) -> Nodes:
    at = popcnt(done)._node
    return [make("gather", each, at, shape=each.shape[1:], **_in_slot(each)) for each in slots]


def _loop_backward(visit: Visit, cotangents: Linear) -> Linear:
    loop = _WhileLoop(visit.node, visit.varies)
    count, turn = loop.count, loop.turn
    if not (needed := turn.needed(cotangents)):
        return [None] * len(visit.varies)

    def step(_: Node, left: Node, *rest: Node) -> Nodes:
        own = by_position(needed, rest[count:])
        before = named(left) - 1
        prefix = named(left) & before
        start = _restored(rest[:count], prefix)
        state, slots = loop.checkpointed(prefix, start, rest[:count], before)[1:]
        given = {n: g for n, g in own.items() if n < count}
        sums = {n: g for n, g in own.items() if n >= count}
        found = turn.pull_back([*state, *loop.invariants], given, sums)
        return (before > 0)._node, before._node, *slots, *turn.zeros(needed, found)

    empty = [filled(ValueType(x.dtype, (index(_SLOTS), *x.shape)), 0) for x in loop.initial]
    zero = as_array(0)
    turns, _, slots = loop.checkpointed(zero, loop.initial, _saved(empty, zero, loop.initial))
    finals = _repeat(step, (turns > 0)._node, turns._node, *slots, *turn.zeros(needed, cotangents))
    return in_order(by_position(needed, finals[2 + count :]), len(visit.varies))


def _loop_forward(visit: Visit, tangents: Linear) -> Linear:
    loop = _WhileLoop(visit.node, [tangent is not None for tangent in tangents])
    count, turn = loop.count, loop.turn
    given = {n: tangent for n, tangent in enumerate(tangents) if tangent}
    carries = [n for n in turn.varying if n < count]

    def step(*state: Node) -> Nodes:
        own = given | by_position(carries, state[count:])
        results, found = turn.push_forward([*state[:count], *loop.invariants], own)
        return *results, *turn.zeros(carries, found)

    finals = _repeat(step, *loop.initial, *turn.zeros(carries, tangents))
    return in_order(by_position(carries, finals[count:]), count)


DERIVATIVES["loop"] = Derivative(_loop_backward, _loop_forward)
