"""Rewrites a graph for `stages.py`: bodies are inlined, and scatters become calls.

Each loop and each branch has an id, which is in the `loops` of the nodes that run within it.

A `scan` becomes a `loop` with a `count`, whose first carry is the turn. A `switch` becomes choices
between its branches' results if they are cheap, and otherwise `branches`. That node's operands are
a flag for each branch and then each one's results, and its `regions` are their ids.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cancho_gpu.arrays.array import Array, number
from cancho_gpu.arrays.bodies import (
    Body,
    Nodes,
    ScanParts,
    copy_of,
    copying_order,
    loop_ids,
    selected,
)
from cancho_gpu.arrays.compile.scatters import scatter_calls
from cancho_gpu.arrays.graph import Node, ValueType, make, topological_order, zeros
from cancho_gpu.ir.targets import Target
from cancho_gpu.ir.types import I32

_CHEAP_NODES = 16  # in a branch that costs less to compute than to skip
_FUSIBLE = ("argument", "constant", "number", "length", "iota", "map", "view", "reshape")

_Regions = frozenset[int]


def inlined(outputs: Nodes, target: Target) -> list[Node]:
    """Nodes with the values of `outputs`, and no `scan`, `switch` or `scatter` behind them."""
    return _Inliner(target).copies(outputs, {}, frozenset())


class _Inliner:
    """Copies graphs for one target. `within` are always the branches around the copy."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def copies(self, roots: Nodes, given: Mapping[Node, Node], within: _Regions) -> list[Node]:
        copies, results = dict(given), dict[Node, Nodes]()
        for node, loop in copying_order(roots, given):
            if node.op == "result" and node.operands[0] in results:
                copies[node] = results[node.operands[0]][node.attrs["which"]]
                continue
            copy = copy_of(node, copies, loop)
            if within:
                copy = replace(copy, loops=copy.loops | within)
            if node.op in ("scan", "switch"):
                results[node] = (self._scan if node.op == "scan" else self._switch)(copy, within)
            elif node.op == "scatter":
                copies[node] = self._scatter(copy, within)
            else:
                copies[node] = copy
        return [copies.get(node, node) for node in roots]

    def _body(self, body: Body, arguments: Nodes, within: _Regions) -> list[Node]:
        given = dict(zip(body.parameters, arguments, strict=True))
        return self.copies(body.results, given, within)

    def _scatter(self, node: Node, within: _Regions) -> Node:
        calls = scatter_calls(node, self._target)
        return self.copies([calls], {operand: operand for operand in node.operands}, within)[0]

    def _scan(self, node: Node, within: _Regions) -> Nodes:
        attrs, length = node.attrs, node.attrs["length"]
        parts = ScanParts.of(node.operands, attrs["carries"], attrs["xs"])
        count = len(parts.carries)
        firsts = [*parts.carries, *map(zeros, node.types[count:])]
        if length == 0:
            return firsts
        firsts.insert(0, make("length", value=length - 1) if attrs["reverse"] else number(0, I32))
        loop = next(loop_ids)
        turn, *carries = (
            replace(make("carry", loop=loop, dtype=x.dtype, shape=x.shape), loops=within | {loop})
            for x in firsts
        )
        slices = [_slice_at(x, turn) for x in parts.xs]
        nexts = self._body(attrs["body"], [*carries[:count], *slices, *parts.consts], within)
        nexts[count:] = (
            self._scatter(_with_slice_at(stack, y, turn), within)
            for stack, y in zip(carries[count:], nexts[count:], strict=True)
        )
        following = make("map", turn, number(-1 if attrs["reverse"] else 1, I32), function="add")
        operands = (*firsts, turn, *carries, following, *nexts)
        kinds = tuple(x.types[0] for x in firsts)
        whole = Node("loop", operands, {"loop": loop, "count": length}, kinds, (), node.loops)
        return _results(whole)[1:]

    def _switch(self, node: Node, within: _Regions) -> Nodes:
        index, *arguments = node.operands
        bodies: Sequence[Body] = node.attrs["bodies"]
        if node.attrs["speculates"] or len(bodies) == 1 or all(map(_is_cheap, bodies)):
            return selected(index, [self._body(body, arguments, within) for body in bodies])
        chosen, last = Array(index, ()), len(bodies) - 1
        flags = [*(chosen == n for n in range(last)), (chosen < 0) | (chosen >= last)]
        regions = [next(loop_ids) for _ in bodies]
        operands = [replace(flag._node, loops=flag._node.loops | within) for flag in flags]
        for body, region in zip(bodies, regions, strict=True):
            operands += self._body(body, arguments, within | {region})
        attrs = {"regions": regions}
        return _results(Node("branches", tuple(operands), attrs, node.types, (), node.loops))


def _is_cheap(body: Body) -> bool:
    nodes = topological_order(body.results, lambda node: node.operands)
    work = sum(node.op == "map" and bool(node.shape) for node in nodes)
    return work <= _CHEAP_NODES and all(node.op in _FUSIBLE for node in nodes)


def _results(whole: Node) -> list[Node]:
    return [make("result", whole, which=which) for which in range(len(whole.types))]


def _at_turn(kind: ValueType) -> dict[str, Any]:
    """The attributes of a `gather` or `scatter` of one slice of an array's first axis."""
    return {"along": (None, *range(len(kind.shape) - 1)), "picked": (0,), "places": ((),)}


def _slice_at(x: Node, turn: Node) -> Node:
    return make("gather", x, turn, shape=x.shape[1:], **_at_turn(x.types[0]))


def _with_slice_at(x: Node, y: Node, turn: Node) -> Node:
    return make("scatter", x, y, turn, **_at_turn(x.types[0]), combine="set", clamps=True)
