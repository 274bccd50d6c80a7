"""Reverse mode and forward mode: one pass over the nodes between some variables and results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from cancho_gpu.arrays.autodiff.rules import DERIVATIVES, Linear, Visit, refusal, total
from cancho_gpu.arrays.graph import Node, loop_operands, topological_order
from cancho_gpu.arrays.marks import SiteParts, differentiating, variable
from cancho_gpu.ir.types import BOOL

NodeFunction = Callable[..., Sequence[Node]]


def sources(node: Node) -> Sequence[Node]:
    """The nodes that a derivative passes to from `node`."""
    match node.op:
        case "marked":
            return node.operands[-1:]
        case "site":
            site = SiteParts.of(node)
            return (*site.arguments, *site.captured)
        case "loop":
            return (*loop_operands(node.operands)[0], *loop_invariants(node))
    return node.arrays


def loop_invariants(loop: Node) -> list[Node]:
    """The nodes from outside a `loop` that its body uses."""

    def is_outside(node: Node) -> bool:
        return node.loops <= loop.loops

    nexts = loop_operands(loop.operands)[2]
    used = topological_order(nexts, lambda node: () if is_outside(node) else node.arrays)
    return list(filter(is_outside, used))


def _which(node: Node) -> int | None:
    """The result of its source that a node only reads, or None if it computes."""
    if node.op == "marked":
        return int(node.attrs["mark"].which)
    return int(node.attrs["which"]) if node.op == "result" else None


def _result_count(node: Node) -> int:
    return int(node.attrs["values"]) if node.op == "site" else len(node.types)


class Path:
    """The nodes through which `results` depend on `variables`, in order."""

    def __init__(self, variables: Sequence[Node], results: Sequence[Node]) -> None:
        self.results = results
        self._variables = variables
        self._sources: dict[Node, Sequence[Node]] = dict.fromkeys(variables, ())
        oldest = min((node.serial for node in variables), default=None)

        def recent_sources(node: Node) -> Sequence[Node]:
            if node not in self._sources:  # what is older than the variables cannot depend on them
                is_recent = oldest is not None and node.serial > oldest
                self._sources[node] = sources(node) if is_recent else ()
            return self._sources[node]

        order = topological_order(results, recent_sources)
        self._varying = self._find_varying(order)
        self._order = [node for node in order if node in self._varying and self._sources[node]]

    def _find_varying(self, order: Sequence[Node]) -> set[Node]:
        """The floats that depend on the variables, and the calls and loops that give them.

        An integer is piecewise constant, unless it holds a float's bits. What turns such bits into
        a float again is counted as varying, so that it is refused and not taken for a constant.
        """
        varying, bits = set(self._variables), set[Node]()
        for node in order:
            own = self._sources[node]
            is_bitcast = node.attrs.get("function") == "bitcast"
            varies, has_bits = not varying.isdisjoint(own), not bits.isdisjoint(own)
            if varies or (has_bits and (is_bitcast or node.op == "call")):
                if node.op == "site" or any(kind.dtype.is_float for kind in node.types):
                    varying.add(node)
            if has_bits or (varies and is_bitcast):
                if any(kind.dtype is not BOOL and kind.dtype.is_integer for kind in node.types):
                    bits.add(node)
        return varying

    def varies(self, node: Node) -> bool:
        return node in self._varying

    def reaches(self, results: Sequence[Node]) -> list[bool]:
        """For each variable, whether some of the results depend on it."""
        behind = topological_order(results, lambda n: self._sources[n] if self.varies(n) else ())
        return list(map(set(behind).__contains__, self._variables))

    def _visit(self, node: Node, is_masked: bool) -> tuple[Visit, bool]:
        """What a rule is told of a node, and whether what it gives is masked."""
        if node.op not in DERIVATIVES:
            raise refusal(node, f"the operation `{node.op}` has no derivative")
        visit = Visit(node, [source in self._varying for source in self._sources[node]], is_masked)
        return visit, is_masked or DERIVATIVES[node.op].masks(node)

    def pull_back(self, cotangents: Linear, *, is_masked: bool = False) -> Linear:
        """The variables' cotangents, given the results'."""
        terms: dict[tuple[Node, int], list[Node | None]] = defaultdict(list)
        for result, cotangent in zip(self.results, cotangents, strict=True):
            terms[result, 0].append(cotangent)
        masked = set(self.results if is_masked else ())
        for node in reversed(self._order):
            own = [total(terms.pop((node, n), ())) for n in range(_result_count(node))]
            if not any(own):
                continue
            found: Linear = own
            masks = node in masked
            if (which := _which(node)) is None:
                visit, masks = self._visit(node, masks)
                found = DERIVATIVES[node.op].backward(visit, own)
            for source, cotangent in zip(self._sources[node], found, strict=True):
                if cotangent and source in self._varying:
                    terms[source, which or 0].append(cotangent)
                    masked |= {source} if masks else set()
        return [total(terms[node, 0]) for node in self._variables]

    def push_forward(self, tangents: Linear, *, is_masked: bool = False) -> Linear:
        """The results' tangents, given the variables'."""
        found: dict[Node, Linear] = {v: [t] for v, t in zip(self._variables, tangents, strict=True)}
        masked = set(self._variables if is_masked else ())
        for node in self._order:
            own = self._sources[node]
            which = _which(node)
            given = [found[source][which or 0] if source in found else None for source in own]
            masks = not masked.isdisjoint(own)
            if which is not None:
                found[node] = given
            elif any(given) or not any(source in self._varying for source in own):
                visit, masks = self._visit(node, masks)
                found[node] = DERIVATIVES[node.op].forward(visit, given)
            masked |= {node} if masks else set()
        return [found[node][0] if node in found else None for node in self.results]


def path_through(function: NodeFunction, arguments: Sequence[Node], varies: Sequence[bool]) -> Path:
    """Traces a function of nodes, with those arguments that vary as its variables."""
    own = [variable(x) if v else x for x, v in zip(arguments, varies, strict=True)]
    with differentiating():
        results = function(*own)
    return Path([x for x, v in zip(own, varies, strict=True) if v], results)


def spread(values: Linear, varies: Sequence[bool]) -> Linear:
    """Puts the values in the places that vary, and None in the others."""
    remaining = iter(values)
    return [next(remaining) if each else None for each in varies]


def pull_back_through(
    function: NodeFunction, arguments: Sequence[Node], visit: Visit, cotangents: Linear
) -> Linear:
    """Reverse mode for a node that is equal to `function(*arguments)`."""
    path = path_through(function, arguments, visit.varies)
    return spread(path.pull_back(cotangents, is_masked=visit.is_masked), visit.varies)


def push_forward_through(
    function: NodeFunction, arguments: Sequence[Node], visit: Visit, tangents: Linear
) -> Linear:
    """Forward mode for a node that is equal to `function(*arguments)`."""
    path = path_through(function, arguments, [tangent is not None for tangent in tangents])
    return path.push_forward([t for t in tangents if t], is_masked=visit.is_masked)
