"""The last pass of recording: it removes marks, and what loops and branches compute for nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from cancho_gpu.arrays.bodies import Body, Nodes
from cancho_gpu.arrays.graph import Node, make, topological_order, with_operands


class _Kept(NamedTuple):
    """What is left of a `scan` or a `switch`."""

    operands: Nodes
    results: list[int]
    attrs: dict[str, Any]


def pruned(roots: Nodes) -> list[Node]:
    """The same values. A node with nothing to remove behind it is left as it is."""
    order = topological_order(roots, _unmarked_operands)
    twins = _fullest_twins(order)

    def sources(node: Node) -> Nodes:
        return [twins.get(source, source) for source in _unmarked_operands(node)]

    order = topological_order(roots, sources) if twins else order
    live, used, kept = set(roots), defaultdict[Node, set[int]](set), dict[Node, _Kept]()
    for node in filter(live.__contains__, reversed(order)):
        if node.op in ("scan", "switch"):
            kept[node] = (_kept_of_scan if node.op == "scan" else _kept_of_switch)(node, used[node])
        elif node.op == "result":
            used[sources(node)[0]].add(node.attrs["which"])
        live.update(kept[node].operands if node in kept else sources(node))

    new: dict[Node, Node] = {}
    for node in filter(live.__contains__, order):
        own = kept[node].operands if node in kept else sources(node)
        operands = tuple(new[source] for source in own)
        if node.op == "marked":
            new[node] = operands[0]
        elif node in kept:
            attrs = {**node.attrs, **kept[node].attrs}
            new[node] = make(node.op, *operands, preconditions=node.preconditions, **attrs)
        elif node.op == "result" and own[0] in kept:
            which = kept[own[0]].results.index(node.attrs["which"])
            new[node] = make("result", *operands, which=which)
        else:
            new[node] = node if operands == node.operands else with_operands(node, operands, {})
    return [new[root] for root in roots]


def _unmarked_operands(node: Node) -> Nodes:
    return node.operands[:1] if node.op == "marked" else node.operands


def _fullest_twins(order: Nodes) -> dict[Node, Node]:
    """For each scan, the one that can stand for it. A gradient makes a twin with more results."""
    twins = defaultdict[object, list[Node]](list)
    for node in order:
        if node.op == "scan":
            twins[node.operands, node.attrs["body"].results[: node.attrs["carries"]]].append(node)
    return {
        node: max(alike, key=lambda twin: len(twin.types))
        for scans in twins.values()
        for node in scans
        if (alike := [other for other in scans if _extends(other, node)])[1:]
    }


def _extends(twin: Node, scan: Node) -> bool:
    own, other = (dict(node.attrs) for node in (scan, twin))
    body, longer = own.pop("body"), other.pop("body")
    has_results = longer.results[: len(body.results)] == body.results
    return bool(own == other and has_results and longer.parameters == body.parameters)


def _read_by(results: Nodes, body: Body) -> set[int]:
    """The positions of the body's parameters on which some results depend."""
    behind = set(topological_order(results, lambda node: node.operands))
    return {n for n, parameter in enumerate(body.parameters) if parameter in behind}


def _at(nodes: Nodes, positions: Sequence[int]) -> list[Node]:
    return [nodes[n] for n in positions]


def _kept_of_scan(node: Node, used: set[int]) -> _Kept:
    body, carries, xs = (node.attrs[name] for name in ("body", "carries", "xs"))
    while True:
        results = pruned(_at(body.results, sorted(used)))
        read = _read_by(results, body) | {n for n in used if n < carries}
        if not (more := {n for n in read if n < carries} - used):
            break
        used = used | more
    attrs = {
        "body": Body(_at(body.parameters, sorted(read)), results),
        "carries": sum(n < carries for n in read),
        "xs": sum(carries <= n < carries + xs for n in read),
    }
    return _Kept(_at(node.operands, sorted(read)), sorted(used), attrs)


def _kept_of_switch(node: Node, used: set[int]) -> _Kept:
    index, *arguments = node.operands
    branches = [(body, pruned(_at(body.results, sorted(used)))) for body in node.attrs["bodies"]]
    read = sorted({n for body, results in branches for n in _read_by(results, body)})
    bodies = tuple(Body(_at(body.parameters, read), results) for body, results in branches)
    return _Kept([index, *_at(arguments, read)], sorted(used), {"bodies": bodies})
