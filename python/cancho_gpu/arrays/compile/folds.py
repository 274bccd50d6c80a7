"""Writes reductions and matrix products within a fused kernel.

Both are folds: loops over the axes that they take away, with a tile's worth of the last axis done
at once along a lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, Protocol

from cancho_gpu.arrays.compile.chx_writer import Frame, Value, extents, width
from cancho_gpu.arrays.compile.tiles import TileWriter, apply_map, restricted
from cancho_gpu.arrays.compile.tiling import (
    CHUNK,
    NeedsMaterializing,
    NeedsRetiling,
    NotRectangular,
    Tiling,
    is_fixed_within,
)
from cancho_gpu.arrays.graph import Node, fastest_axis, topological_order
from cancho_gpu.arrays.lengths import Lengths, volume
from cancho_gpu.ir.index import Var, cdiv, index, minimum
from cancho_gpu.ir.types import F32, F64

_ROW_REDUCTIONS = {"add": "rowsum", "max": "rowmax"}
_MAX_MATMUL_DEPTH = 1 << 16  # the lowerings take a long product in pieces by themselves
_MIN_REUSE = 32  # of a factor's elements, from which it is worth a kernel of its own
_MIN_LANE = 8  # a shorter axis is not worth a lane
_SUM_BLOCK = 16  # steps of a long sum that are added plainly
_MAX_PLAIN_SUM = 1024  # elements of a lane that one `rowsum` or product takes
_MAX_TREE_LANE = 64  # for a body that the language has no operation for

Values = Sequence[Value]
# Gives the new accumulators from the old ones (None if there is only this one step), and the
# coordinates on the folded axes.
_FoldStep = Callable[[Values | None, Lengths], Values]


class FoldContext(Protocol):
    """What a fold needs of the kernel that it is part of. See `FusedKernelWriter`."""

    tiles: TileWriter
    tiling: Tiling
    results: Sequence[Node]
    frame: Frame
    whole_lane: Var | None
    is_gpu: bool

    def at(self, node: Node, coords: Lengths, frame: Frame) -> Value: ...
    def masked(
        self, value: Value, at: Lengths, shape: Lengths, frame: Frame, outside: Value
    ) -> Value: ...
    def lane(self, count: int) -> Var | None: ...
    def narrow(self, lane: Var, max_width: int = 1) -> None: ...
    def retile(self, **changes: int) -> NoReturn: ...


def _fold(
    tiles: TileWriter,
    coords: Lengths,
    lengths: Lengths,
    lane: Var | None,
    initial: Values,
    step: _FoldStep,
) -> Values:
    """Writes nested loops over axes of `lengths` that carry accumulators through `step`.

    The loops go in the outermost block that has `coords`. An axis of one step gets no loop.
    """
    strides = [*[1] * (len(lengths) - 1), width(lane)]
    block = tiles.block_for(coords)
    accumulators = initial
    loops = []
    at = []
    for length, stride in zip(lengths, strides, strict=True):
        if (count := cdiv(length, stride)) == 1:
            at.append(index(0))
            continue
        loops.append(loop := tiles.open_loop(block, count, accumulators))
        block, accumulators = loop.body, loop.carries
        assert block.var
        at.append(block.var.index * stride)
    if lane:
        at[-1] += lane
    accumulators = step(accumulators if loops else None, tuple(at))
    for loop in reversed(loops):
        pairs = zip(accumulators, initial, strict=True)
        accumulators = tiles.close_loop(loop, [tiles.broadcast(a, i.frame) for a, i in pairs])
    return accumulators


def _long_sum(
    tiles: TileWriter,
    coords: Lengths,
    lengths: Lengths,
    lane: Var | None,
    zero: Value,
    step: _FoldStep,
) -> Value:
    """Writes a fold that adds floats, with an error that does not grow with the number of steps.

    Blocks of a few steps are summed plainly, and the blocks' sums by Kahan's method.
    """
    *leading, last = lengths
    steps = cdiv(last, width(lane))
    count = volume([*leading, steps])
    if is_fixed_within(count, 2 * _SUM_BLOCK):
        return _fold(tiles, coords, lengths, lane, [zero], step)[0]
    span = width(lane) * _SUM_BLOCK

    def add_block(state: Values | None, at: Lengths) -> Values:
        assert state
        *outer, block = at
        start = block * span

        def add_step(sums: Values | None, within: Lengths) -> Values:
            return step(sums, (*outer, start + within[0]))

        length = index(span) if last.is_multiple_of(span) else minimum(last - start, span)
        (part,) = _fold(tiles, coords + at, (length,), lane, [zero], add_step)
        total, lost = state
        more = tiles.apply("add", part, lost)
        following = tiles.apply("add", total, more)
        lost = tiles.apply("sub", more, tiles.apply("sub", following, total))
        infinity, nothing = (tiles.number(n, zero.dtype) for n in (math.inf, 0))
        is_finite = tiles.apply("lt", tiles.apply("abs", following), infinity)
        return [following, tiles.apply("where", is_finite, lost, nothing)]

    return _fold(tiles, coords, (*leading, cdiv(last, span)), None, [zero, zero], add_block)[0]


def _padded(kernel: FoldContext, node: Node, at: Lengths, frame: Frame, outside: float) -> Value:
    """The elements of `node` at `at`, with the number `outside` past the end of its last axis."""
    try:
        value = kernel.at(node, at, frame)
    except NotRectangular:
        raise NeedsMaterializing(node) from None
    if outside == 0 and (at[-1], node.shape[-1]) in value.zero_padded:
        return value
    number = kernel.tiles.number(outside, node.dtype)
    return kernel.masked(value, at[-1:], node.shape[-1:], frame, number)


def _lanes_in(coords: Lengths, frame: Frame) -> list[Var]:
    """The lanes of `frame` that `coords` depend on."""
    return [lane for lane in frame if lane and any(lane in coord.vars for coord in coords)]


def _apply_body(tiles: TileWriter, bodies: Sequence[Node], arguments: Values) -> Values:
    """Writes a reduction's body, whose `arguments` are the left values and then the right."""
    values: dict[Node, Value] = {}
    for node in topological_order(bodies, lambda node: node.operands):
        if node.op == "map":
            values[node] = apply_map(tiles, node, [values[operand] for operand in node.operands])
        elif node.op == "number":
            values[node] = tiles.number(node.attrs["value"], node.dtype)
        else:
            values[node] = arguments[node.attrs["position"]]
    return [values[body] for body in bodies]


def reduction(kernel: FoldContext, node: Node, coords: Lengths, frame: Frame) -> Value:
    """Writes a `reduce` node: accumulates along a lane, and then reduces across that lane."""
    tiles = kernel.tiles
    arrays = node.arrays
    bodies = node.operands[len(arrays) :]
    inits = node.attrs["inits"]
    which: int = node.attrs["which"]
    lengths = arrays[0].shape[len(coords) :]
    identities = [tiles.number(init, x.dtype) for init, x in zip(inits, arrays, strict=True)]
    if 0 in lengths:
        return identities[which]
    kept_lanes = _lanes_in(coords, frame)
    lane = _reduction_lane(kernel, node, frame, kept_lanes)
    inner: Frame = (next(iter(kept_lanes), None), lane) if lane else restricted(frame, kept_lanes)

    def step(accumulators: Values | None, at: Lengths) -> Values:
        pairs = zip(arrays, inits, strict=True)
        more = [_padded(kernel, x, coords + at, inner, init) for x, init in pairs]
        return _apply_body(tiles, bodies, [*accumulators, *more]) if accumulators else more

    initial = [tiles.broadcast(identity, inner) for identity in identities]
    if _row_reduction(node) == "rowsum":
        partials: Values = [_long_sum(tiles, coords, lengths, lane, initial[0], step)]
    else:
        partials = _fold(tiles, coords, lengths, lane, initial, step)
    partials = [tiles.broadcast(partial, inner) for partial in partials]
    return tiles.oriented(_across_lane(kernel, node, partials, lane)[which], frame)


def _reduction_lane(
    kernel: FoldContext, node: Node, frame: Frame, kept_lanes: Sequence[Var]
) -> Var | None:
    """Chooses the lane for a reduction's last axis, or None to take an element at a time.

    `kept_lanes` run along axes of the result. They may be narrowed, to keep tiles small.
    """
    array = node.arrays[0]
    length = array.shape[-1]
    is_built_in = _row_reduction(node) is not None
    # Where the kernel holds whole rows anyway, as a softmax does, sharing the lane shares loads.
    column = frame[1]
    is_free = column and column is kernel.whole_lane and column not in kept_lanes
    fits_a_lane = is_fixed_within(length) and _sum_parts(kernel, node, length.offset) is not None
    if is_built_in and is_free and fits_a_lane and length == width(column):
        return column
    is_contiguous = fastest_axis(array) == len(array.shape) - 1
    if kept_lanes and (is_fixed_within(length, _MIN_LANE - 1) or not is_contiguous):
        for lane, max_width in zip(frame, (4, CHUNK), strict=True):
            if lane and lane in kept_lanes:
                kernel.narrow(lane, max_width)
        return None
    if len(kept_lanes) > 1:  # a tile has two lanes, and the reduction needs one
        kernel.narrow(kept_lanes[0])
    if kept_lanes and not kernel.tiling.has_matmul:
        kernel.narrow(kept_lanes[0], 4 if kernel.is_gpu else 16)
    if is_built_in:
        return kernel.lane(length.offset if fits_a_lane else CHUNK)
    if is_fixed_within(length, _MAX_TREE_LANE):
        return kernel.lane(1 << (length.offset - 1).bit_length())  # so that it halves down to 1
    return kernel.lane(_MAX_TREE_LANE)


def _sum_parts(kernel: FoldContext, node: Node, length: int) -> int | None:
    """Into how many equal parts a lane is cut, since a CPU's `rowsum` keeps running sums, whose
    error grows with the length. None if no such number divides it."""
    if kernel.is_gpu or _row_reduction(node) != "rowsum" or length <= _MAX_PLAIN_SUM:
        return 1
    return next((length // n for n in range(2 * CHUNK, 127, -16) if length % n == 0), None)


def _across_lane(kernel: FoldContext, node: Node, partials: Values, lane: Var | None) -> Values:
    """Reduces tiles along their columns' `lane`: by the language's operation, or by halving."""
    tiles = kernel.tiles
    row = partials[0].frame[0]
    if lane and (word := _row_reduction(node)):
        text, parts = "{}", _sum_parts(kernel, node, width(lane)) or 1
        if parts > 1:
            split = f"reshape({{}}, [{width(row) * parts}, {width(lane) // parts}])"
            text = f"reshape(rowsum({split}), [{width(row)}, {parts}])"
        text = f"reshape({word}({text}), {extents((row, None))})"
        return [tiles.value(text, partials[0].dtype, (row, None), partials[0])]
    bodies = node.operands[len(node.arrays) :]
    while lane:
        lane = kernel.lane(width(lane) // 2)
        lefts, rights = zip(*(tiles.halves(each, lane) for each in partials), strict=True)
        combined = _apply_body(tiles, bodies, lefts + rights)
        partials = [tiles.broadcast(each, (row, lane)) for each in combined]
    return partials


def _row_reduction(node: Node) -> str | None:
    """The language's own operation for a reduction's body, if it has one."""
    body = node.operands[-1]
    positions = [operand.attrs.get("position") for operand in body.operands]
    is_plain = len(node.arrays) == 1 and node.dtype in (F32, F64) and positions == [0, 1]
    return _ROW_REDUCTIONS.get(body.attrs["function"]) if is_plain else None


def _is_gathered_piecemeal(x: Node, dot: Node) -> bool:
    """Whether a factor is a gather of less than whole matrices, so that no tile is one load."""
    matrices = volume(dot.shape[: dot.attrs["batch"]]).interval[1]
    return x.op == "gather" and any(
        volume(at.shape).interval[1] > matrices for at in x.operands[1:]
    )


def costly_factors(node: Node) -> Iterator[Node]:
    """The work behind a large product's operands, which is better done once than by each tile."""
    if node.op != "dot":
        return
    sides = [volume(x.shape[node.attrs["batch"] : -node.attrs["depth"]]) for x in node.operands]
    for x, own, other in zip(node.operands, sides, sides[::-1], strict=True):
        user = x
        while x.op in ("view", "reshape") or x.attrs.get("function") in ("cast", "copy"):
            user, x = x, x.operands[0]
        is_work = x.op == "map" or _is_gathered_piecemeal(x, node)
        if is_work and min(own.interval[1], other.interval[0]) >= _MIN_REUSE:
            yield user if user.dtype.size < x.dtype.size else x  # after any cast that narrows it


def matmul(kernel: FoldContext, node: Node, coords: Lengths, frame: Frame) -> Value:
    """Writes a `dot` node as a sum of tile products along its contracted axes."""
    tiles = kernel.tiles
    lengths = node.operands[0].shape[-node.attrs["depth"] :]
    zero = tiles.number(0, node.dtype)
    if 0 in lengths:
        return zero
    if not kernel.tiling.has_matmul:
        raise NeedsRetiling(Tiling(has_matmul=True))  # the other constraints may no longer hold
    row, column = result = restricted(kernel.frame, _lanes_in(coords, kernel.frame))
    (left, left_at), (right, right_at) = _factors(kernel, node, coords, result)
    lane = kernel.lane(_product_depth(kernel, node))
    # The right operand is read in the order that it has in memory.
    is_transposed = fastest_axis(right) == len(right.shape) - 1
    right_frame: Frame = (column, lane) if is_transposed else (lane, column)
    text = "matmul_nt({}, {})" if is_transposed else "matmul({}, {})"

    def step(sums: Values | None, at: Lengths) -> Values:
        x = tiles.broadcast(_padded(kernel, left, left_at + at, (row, lane), 0), (row, lane))
        y = tiles.broadcast(_padded(kernel, right, right_at + at, right_frame, 0), right_frame)
        more = tiles.value(text, node.dtype, result, x, y)
        return [tiles.apply("add", sums[0], more) if sums else more]

    (total,) = _fold(tiles, coords, lengths, lane, [tiles.broadcast(zero, result)], step)
    return tiles.oriented(total, frame)


def _product_depth(kernel: FoldContext, node: Node) -> int:
    """How much of the last contracted axis one tile product takes.

    A product keeps one running sum for each element, whose error grows with the depth. So a CPU
    adds up shallower products, as a BLAS does. Constant weights are laid out for whole rows.
    """
    length = node.operands[0].shape[-1]
    if not is_fixed_within(length, _MAX_MATMUL_DEPTH):
        return CHUNK
    if kernel.is_gpu or length.offset <= 2 * _MAX_PLAIN_SUM or any(map(_is_weight, node.operands)):
        return length.offset
    parts = math.ceil(length.offset / _MAX_PLAIN_SUM)
    return math.ceil(length.offset / parts / 32) * 32


def _is_weight(node: Node) -> bool:
    is_moved = node.op in ("view", "reshape") or node.attrs.get("function") in ("copy", "cast")
    return _is_weight(node.operands[0]) if is_moved else node.op == "constant"


def _factors(
    kernel: FoldContext, node: Node, coords: Lengths, frame: Frame
) -> list[tuple[Node, Lengths]]:
    """A product's left and right operands, each with its coordinates on the axes that are kept.

    The left one may depend only on the row lane of `frame`, and the right only on the column lane.
    """
    a, b = node.operands
    split = len(a.shape) - node.attrs["depth"]
    factors = [(a, coords[:split]), (b, coords[: node.attrs["batch"]] + coords[split:])]
    row, column = frame
    if column in _lanes_in(factors[0][1], frame):
        factors.reverse()
    (_, left_at), (_, right_at) = factors
    if column and column in _lanes_in(left_at, frame):
        if node not in kernel.results:
            raise NeedsMaterializing(node)
        kernel.narrow(column)
    if row and row in _lanes_in(right_at, frame):
        kernel.narrow(row)
    return factors
