"""The derivatives of reductions and matrix products."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cancho_gpu.arrays.array import Array, as_array, view
from cancho_gpu.arrays.autodiff.passes import pull_back_through, push_forward_through
from cancho_gpu.arrays.autodiff.rules import (
    DERIVATIVES,
    Derivative,
    Linear,
    Visit,
    fitted,
    named,
    rebuilt,
    total,
    widened,
)
from cancho_gpu.arrays.graph import Node, fastest_axis, topological_order
from cancho_gpu.arrays.marks import SiteParts, unmarked
from cancho_gpu.arrays.operations.elementwise import convert, select
from cancho_gpu.arrays.operations.reductions import dot_general, wide_sum
from cancho_gpu.ir.index import Index, cdiv, index

_EXTREMA = ("max", "min", "maximum", "minimum")


def _combiner(node: Node) -> str | None:
    """The name of a reduction's body, if it is one operation on both of its parameters."""
    body = node.operands[-1]
    if len(node.arrays) > 1:
        return None
    name, operands = body.attrs.get("function"), body.operands
    if body.op == "marked" and len(operands) > 1:
        derivative = operands[1].attrs["derivative"]
        name = derivative.name if derivative.partials else None
        operands = tuple(SiteParts.of(operands[1]).arguments)
    positions = {unmarked(operand).attrs.get("position") for operand in operands}
    return name if positions == {0, 1} else None


def _ties(node: Node) -> Array:
    """For each element of a maximum's or minimum's operand, how many equal elements it stands for.

    That is 0 or 1, but for a long reduction, which is done in steps that share a body.
    """
    (x,) = node.arrays
    array = named(x)
    is_hit = (array == named(node)) | (array != array)
    behind = x
    while behind.op == "view" and len(behind.operands) == 1:  # the steps may transpose
        behind = behind.operands[0]
    if behind.op != "reduce" or behind.operands[-1] is not node.operands[-1]:
        return convert(is_hit, x.dtype.compute)
    counts = wide_sum(ties := _ties(behind), ties.axes[len(behind.shape) :])._node
    return select(is_hit, named(_through_views(x, behind, counts)), 0)


def _through_views(x: Node, behind: Node, other: Node) -> Node:
    """The views that lead from `behind` to x, taken of `other`."""
    return other if x is behind else rebuilt(x, _through_views(x.operands[0], behind, other))


def _tie_shares(node: Node, g: Array) -> Array:
    """g shared evenly among the elements that are the maximum or the minimum, and 0 elsewhere."""
    ties = _ties(node)
    return select(ties > 0, widened(g) / wide_sum(ties, ties.axes[len(node.shape) :]) * ties, 0)


def apply_body(node: Node, left: Sequence[Node], right: Sequence[Node]) -> list[Node]:
    """A reduction's body, applied elementwise to whole arrays."""
    bodies = node.operands[len(node.arrays) :]
    values: dict[Node, Node] = {}
    for each in topological_order(bodies, lambda each: each.operands):
        if each.op == "parameter":
            values[each] = (*left, *right)[each.attrs["position"]]
        else:
            values[each] = rebuilt(each, *(values[operand] for operand in each.operands))
    return [fitted(named(values[body]), named(x)) for body, x in zip(bodies, left, strict=True)]


def _as_tree(node: Node, *arrays: Node) -> list[Node]:
    """A reduction as a tree of elementwise steps, each of which halves the last axis."""
    identities = [as_array(n, x.dtype) for n, x in zip(node.attrs["inits"], arrays, strict=True)]

    def part(nodes: Sequence[Node], start: Index, length: Index | None) -> list[Node]:
        *kept, (last, _) = named(nodes[0])._lengths.items()
        lengths = dict(kept) if length is None else dict(kept) | {last: length}
        pairs = zip(nodes, identities, strict=True)
        return [view(named(x), lengths, {last: ({last: 1}, start)}, i)._node for x, i in pairs]

    nodes = list(arrays)
    for _ in range(node.attrs["count"]):
        while (length := nodes[0].shape[-1]).interval[1] > 1:
            half = cdiv(length, 2)
            nodes = apply_body(node, part(nodes, index(0), half), part(nodes, half, half))
        nodes = part(nodes, index(0), None)
    return [nodes[node.attrs["which"]]]


def _reduce_backward(visit: Visit, cotangents: Linear) -> Linear:
    node, (cotangent,) = visit.node, cotangents
    assert cotangent
    x, combiner = named(node.arrays[0]), _combiner(node)
    if combiner == "add":
        return [fitted(named(cotangent), x)]
    if combiner in _EXTREMA:
        return [fitted(_tie_shares(node, named(cotangent)), x)]
    return pull_back_through(functools.partial(_as_tree, node), node.arrays, visit, cotangents)


def _reduce_forward(visit: Visit, tangents: Linear) -> Linear:
    node = visit.node
    if (combiner := _combiner(node)) not in ("add", *_EXTREMA):
        return push_forward_through(functools.partial(_as_tree, node), node.arrays, visit, tangents)
    assert tangents[0]
    tangent = named(tangents[0])
    return [fitted(tangent if combiner == "add" else _tie_shares(node, tangent), named(node))]


def _narrowed(x: Array) -> Array:
    """The narrow floats that x was widened from, which a product can take as they are."""
    node = x._node
    if node.attrs.get("function") != "cast" or not (behind := node.operands[0]).dtype.is_float:
        return x
    return Array(behind, x.axes) if behind.dtype.size < node.dtype.size else x


def _dot_backward(visit: Visit, cotangents: Linear) -> Linear:
    node, (cotangent,) = visit.node, cotangents
    assert cotangent
    batch = [f"batch{n}" for n in range(node.attrs["batch"])]
    summed = [f"depth{n}" for n in range(node.attrs["depth"])]
    rows, columns = (
        [f"{side}{n}" for n in range(len(x.shape) - len(batch) - len(summed))]
        for side, x in zip(("row", "column"), node.operands, strict=True)
    )
    a = Array(node.operands[0], [*batch, *rows, *summed])
    b = Array(node.operands[1], [*batch, *columns, *summed])
    g = _narrowed(Array(cotangent, [*batch, *rows, *columns]))

    def gradient(own: Array, other: Array, over: Sequence[str]) -> Node:
        """It is laid out as `own` is in memory, so that an update reads both in one order."""
        fastest = fastest_axis(own._node)
        factors = (g, other) if fastest is None or own.axes[fastest] in summed else (other, g)
        return fitted(dot_general(*factors, over, batch, node.dtype), own)

    return [
        gradient(a, b, columns) if visit.varies[0] else None,
        gradient(b, a, rows) if visit.varies[1] else None,
    ]


def _dot_forward(visit: Visit, tangents: Linear) -> Linear:
    node, (da, db) = visit.node, tangents
    a, b = node.operands
    return [total([da and rebuilt(node, da, b), db and rebuilt(node, a, db)])]


DERIVATIVES["reduce"] = Derivative(
    _reduce_backward, _reduce_forward, lambda node: _combiner(node) != "add"
)
DERIVATIVES["dot"] = Derivative(_dot_backward, _dot_forward, lambda _: False)
