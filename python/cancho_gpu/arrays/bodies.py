"""Bodies, which are graphs with parameters, and the primitives that run them: `switch` and `scan`.

A body is closed. Whatever it uses from outside is an operand of the node that holds it, so a walk
over operands never enters one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cancho_gpu.arrays.graph import (
    Node,
    ValueType,
    make,
    next_serial,
    require,
    rule,
    topological_order,
    with_operands,
)
from cancho_gpu.arrays.lengths import Lengths
from cancho_gpu.ir.index import Index
from cancho_gpu.ir.types import I32, DType

Nodes = Sequence[Node]

loop_ids = itertools.count()  # a loop within another has the greater id

_LITERALS = ("constant", "number", "length", "iota")  # bodies share these with their surroundings


class Body:
    """A function from `argument` nodes to results. Calling it inlines a copy."""

    def __init__(self, parameters: Nodes, results: Nodes) -> None:
        self.parameters, self.results = tuple(parameters), tuple(results)
        self.nodes = topological_order([*parameters, *results], lambda node: node.operands)
        taken = [node for node in self.nodes if node.op in ("argument", "input")]
        is_closed = taken == list(parameters) and all(p.op == "argument" for p in parameters)
        is_closed &= not any(node.loops for node in results)
        require(is_closed, "a value from within a loop or a branch is used outside it", "usage")

    def __call__(self, *arguments: Node) -> list[Node]:
        require(_kinds(arguments) == _kinds(self.parameters), "a body's arguments differ")
        return substituted(self.results, dict(zip(self.parameters, arguments, strict=True)))


class ScanParts(NamedTuple):
    """A scan's operands, or its body's parameters, by their roles."""

    carries: Nodes
    xs: Nodes
    consts: Nodes

    @classmethod
    def of(cls, nodes: Nodes, carries: int, xs: int) -> ScanParts:
        return cls(nodes[:carries], nodes[carries : carries + xs], nodes[carries + xs :])


def bodies_of(node: Node) -> Sequence[Body]:
    if node.op == "scan":
        return [node.attrs["body"]]
    return node.attrs["bodies"] if node.op == "switch" else ()


def with_inner_nodes(roots: Iterable[Node]) -> list[Node]:
    """A topological order of `roots` and all that they depend on, within bodies too."""

    def sources(node: Node) -> list[Node]:
        inner = (each for body in bodies_of(node) for each in (*body.parameters, *body.results))
        return [*node.operands, *inner]

    return topological_order(roots, sources)


def copying_order(roots: Nodes, given: Mapping[Node, Node]) -> Iterator[tuple[Node, int | None]]:
    """The nodes from `given` to `roots`, each with the new id of its loop if that is among them."""
    order = topological_order(roots, lambda node: () if node in given else node.arrays)
    order = [node for node in order if node not in given and node.op not in _LITERALS]
    own = sorted({node.attrs["loop"] for node in order if node.op == "loop"})
    renamed = {loop: next(loop_ids) for loop in own}
    return ((node, renamed.get(node.attrs.get("loop", -1))) for node in order)


def substituted(roots: Nodes, given: Mapping[Node, Node]) -> list[Node]:
    """A copy of the graph behind `roots`, in which the keys of `given` are their values."""
    copies = dict(given)
    for node, loop in copying_order(roots, given):
        copies[node] = copy_of(node, copies, loop)
    return [copies.get(node, node) for node in roots]


def copy_of(node: Node, copies: Mapping[Node, Node], loop: int | None) -> Node:
    """A node over the `copies` of its operands. A program's or a body's argument stays itself."""
    if not node.operands and loop is None:
        return node
    operands = [copies.get(operand, operand) for operand in node.arrays]
    operands += node.operands[len(operands) :]
    return with_operands(node, operands, {} if loop is None else {"loop": loop})


def switch(
    index: Node, branches: Sequence[Callable[[], Nodes]], speculates: bool = False
) -> list[Node]:
    """The results of the branch that an i32 chooses, or of the last if it is out of range.

    With `speculates`, all the branches are computed, so that the host need not read `index`.
    """
    bodies, captured = _traced(branches, [])
    if _is_in_reduction([index, *captured]):  # whose body holds only elementwise work
        return selected(index, [body(*captured) for body in bodies])
    # A branch that is not taken must not raise.
    speculates &= not any(
        "faults" in node.attrs for body in bodies for node in with_inner_nodes(body.results)
    )
    return _results(make("switch", index, *captured, bodies=bodies, speculates=speculates))


def selected(index: Node, branches: Sequence[Nodes]) -> list[Node]:
    """The results of a `switch`, from those of every branch."""
    results = list(branches[-1])
    for number, branch in enumerate(branches[:-1]):
        is_taken = make("map", index, make("number", value=number, dtype=I32), function="eq")
        pairs = zip(branch, results, strict=True)
        results = [make("map", is_taken, a, b, function="where") for a, b in pairs]
    return results


def _is_in_reduction(nodes: Nodes) -> bool:
    behind = topological_order(nodes, lambda node: () if node.shape else node.arrays)
    return any(node.op == "parameter" for node in behind)


def scan(
    step: Callable[[Nodes, Nodes], tuple[Nodes, Nodes]],
    carries: Nodes,
    xs: Nodes,
    length: Index,
    reverse: bool = False,
) -> tuple[list[Node], list[Node]]:
    """Runs `step(carries, slices) -> (carries, slices)` along the first axis of `xs`.

    It gives the last carries, and the slices of every turn stacked.
    """
    count = len(carries)

    def flat_step(*parameters: Node) -> Nodes:
        nexts, ys = step(parameters[:count], parameters[count:])
        return [*nexts, *ys]

    (body,), consts = _traced([flat_step], [*_kinds(carries), *map(_slice_kind, xs)])
    attrs: dict[str, Any] = {
        "body": body,
        "carries": count,
        "xs": len(xs),
        "length": length,
        "reverse": reverse,
    }
    results = _results(make("scan", *carries, *xs, *consts, **attrs))
    return results[:count], results[count:]


def _traced(
    functions: Sequence[Callable[..., Nodes]], kinds: Sequence[ValueType]
) -> tuple[tuple[Body, ...], list[Node]]:
    """A body for each function, and the older nodes that they use, which are further parameters."""
    start = next_serial()

    def is_outside(node: Node) -> bool:
        whole = node.operands[0] if node.op == "result" else node
        return whole.serial < start and node.op not in _LITERALS

    parameters = _arguments(kinds)
    results = [function(*parameters) for function in functions]
    used = topological_order(itertools.chain(*results), lambda n: () if is_outside(n) else n.arrays)
    captured = list(filter(is_outside, used))
    stand_ins = dict(zip(captured, _arguments(_kinds(captured)), strict=True))
    parameters += stand_ins.values()
    return tuple(Body(parameters, substituted(each, stand_ins)) for each in results), captured


def _arguments(kinds: Sequence[ValueType]) -> list[Node]:
    return [make("argument", dtype=dtype, shape=shape) for dtype, shape in kinds]


def _results(whole: Node) -> list[Node]:
    return [make("result", whole, which=which) for which in range(len(whole.types))]


def _kinds(nodes: Nodes) -> list[ValueType]:
    return [node.types[0] for node in nodes]


def _slice_kind(node: Node) -> ValueType:
    return ValueType(node.dtype, node.shape[1:])


@rule
def _argument(*, dtype: DType, shape: Lengths) -> ValueType:
    """A parameter of a `Body`."""
    return ValueType(dtype, shape)


@rule
def _switch(
    index: Node, *arguments: Node, bodies: Sequence[Body], speculates: bool
) -> list[ValueType]:
    """Runs body number `index` on the other operands, or the last if there is no such body."""
    require(index.types[0] == (I32, ()), "a branch is chosen by one i32", "type")
    kinds = _kinds(bodies[0].results)
    for body in bodies:
        require(_kinds(body.parameters) == _kinds(arguments), "a body's arguments differ")
        require(_kinds(body.results) == kinds, "the branches must be alike", "carry")
    return kinds


@rule
def _scan(
    *operands: Node, body: Body, carries: int, xs: int, length: Index, reverse: bool
) -> list[ValueType]:
    """A loop of `length` turns. Its operands are `ScanParts`, and its results the carries and ys.

    The body takes one slice of each of the xs, and gives one of each of the ys after the carries.
    """
    require(isinstance(length, Index), "a length is a whole number")
    require(min(carries, xs, len(operands) - carries - xs) >= 0, "there are not so many operands")
    parts = ScanParts.of(operands, carries, xs)
    require(all(x.shape[:1] == (length,) for x in parts.xs), "the scanned lengths differ")
    taken = [*_kinds(parts.carries), *map(_slice_kind, parts.xs), *_kinds(parts.consts)]
    require(_kinds(body.parameters) == taken, "a body's arguments differ")
    kept, ys = _kinds(body.results[:carries]), body.results[carries:]
    require(kept == _kinds(parts.carries), "a loop must keep its types", "carry")
    return kept + [ValueType(y.dtype, (length, *y.shape)) for y in ys]
