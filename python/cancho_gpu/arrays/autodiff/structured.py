"""The derivatives of `switch` and `scan`."""

from __future__ import annotations

import functools

from cancho_gpu.arrays import bodies
from cancho_gpu.arrays.autodiff.passes import pull_back_through, push_forward_through
from cancho_gpu.arrays.autodiff.rules import DERIVATIVES, Derivative, Linear, Visit, or_zeros
from cancho_gpu.arrays.autodiff.turns import Turn, by_position, in_order
from cancho_gpu.arrays.bodies import Body, Nodes
from cancho_gpu.arrays.graph import Node, make


def _switch(visit: Visit, linear: Linear, *, is_backward: bool) -> Linear:
    """A switch of the branches' derivatives. Each computes again what it needs of its branch."""
    node = visit.node
    index, *arguments = node.operands
    inner = visit._replace(varies=visit.varies[1:])
    kinds = [x.types[0] for x in arguments] if is_backward else node.types
    floats = [n for n, kind in enumerate(kinds) if kind.dtype.is_float]
    given = set[int]()

    def branch(body: Body) -> Nodes:
        if is_backward:
            found = pull_back_through(body, arguments, inner, linear)
        else:
            found = push_forward_through(body, arguments, inner, linear[1:])
        given.update(n for n in floats if found[n])
        return or_zeros([found[n] for n in floats], (kinds[n] for n in floats))

    branches = [functools.partial(branch, body) for body in node.attrs["bodies"]]
    results = bodies.switch(index, branches, node.attrs["speculates"]) if floats else []
    found = {n: result for n, result in zip(floats, results, strict=True) if n in given}
    return [*([None] if is_backward else []), *in_order(found, len(kinds))]


def _turn_of(visit: Visit) -> Turn:
    body = visit.node.attrs["body"]
    return Turn(body, body.parameters, visit.node.attrs["carries"], visit.varies)


def _every_carry(node: Node) -> Nodes:
    """The values of a scan's carries at the start of each turn, stacked.

    They come from a twin of the scan with more results. `pruning.py` leaves only one of the two,
    and only the stacks that are read.
    """
    body, count = node.attrs["body"], node.attrs["carries"]
    longer = Body(body.parameters, [*body.results, *body.parameters[:count]])
    twin = make("scan", *node.operands, **{**node.attrs, "body": longer})
    return [make("result", twin, which=len(body.results) + n) for n in range(count)]


def _scan_backward(visit: Visit, cotangents: Linear) -> Linear:
    """A scan the other way, which carries the cotangents of the carries and of the constants."""
    node, turn = visit.node, _turn_of(visit)
    count = node.attrs["carries"]
    sliced = count + node.attrs["xs"]
    if not (needed := turn.needed(cotangents)):
        return [None] * len(node.operands)
    carries = [n for n in needed if n < count]
    xs = [n for n in needed if count <= n < sliced]
    consts = [n for n in needed if n >= sliced]
    ys = {n: g for n, g in enumerate(cotangents) if g and n >= count}

    def step(state: Nodes, slices: Nodes) -> tuple[Nodes, Nodes]:
        given = by_position([*carries, *ys], [*state[: len(carries)], *slices[sliced:]])
        sums = by_position(consts, state[len(carries) :])
        found = turn.pull_back([*slices[:sliced], *node.operands[sliced:]], given, sums)
        return turn.zeros(carries + consts, found), turn.zeros(xs, found)

    finals, stacks = bodies.scan(
        step,
        turn.zeros(carries + consts, cotangents[:count]),
        [*_every_carry(node), *node.operands[count:sliced], *ys.values()],
        node.attrs["length"],
        not node.attrs["reverse"],
    )
    return in_order(by_position(carries + consts + xs, finals + stacks), len(node.operands))


def _scan_forward(visit: Visit, tangents: Linear) -> Linear:
    """A scan that carries the tangents beside the values."""
    node = visit.node
    turn = _turn_of(visit._replace(varies=[tangent is not None for tangent in tangents]))
    count = node.attrs["carries"]
    sliced = count + node.attrs["xs"]
    given = {n: tangent for n, tangent in enumerate(tangents) if tangent}
    carries = [n for n in turn.varying if n < count]
    xs = [n for n in turn.varying if count <= n < sliced]
    ys = [n for n in turn.varying_results if n >= count]

    def step(state: Nodes, slices: Nodes) -> tuple[Nodes, Nodes]:
        arguments = [*state[:count], *slices[: sliced - count], *node.operands[sliced:]]
        own = by_position(carries + xs, [*state[count:], *slices[sliced - count :]])
        results, found = turn.push_forward(arguments, given | own)
        stacked = or_zeros([found[n] for n in ys], (results[n].types[0] for n in ys))
        return [*results[:count], *turn.zeros(carries, found)], stacked

    if not carries + ys:
        return [None] * len(node.types)
    finals, stacks = bodies.scan(
        step,
        [*node.operands[:count], *turn.zeros(carries, tangents)],
        [*node.operands[count:sliced], *(given[n] for n in xs)],
        node.attrs["length"],
        node.attrs["reverse"],
    )
    return in_order(by_position(carries + ys, finals[count:] + stacks), len(node.types))


DERIVATIVES["switch"] = Derivative(
    functools.partial(_switch, is_backward=True), functools.partial(_switch, is_backward=False)
)
DERIVATIVES["scan"] = Derivative(_scan_backward, _scan_forward)
