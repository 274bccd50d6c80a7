"""What one instance computes for the next: the work on a product's factor, once for a thread.

Instances are ordered so that neighbours differ in the grid axis that only the right factor
follows. A thread that runs them in turn keeps whatever does not depend on that axis. The product
may be in loops, as a grouped one is: what they keep serves as long as each makes one trip.

Where the left factor is read as it lies, the work is the copying of the right one into panels, and
the two change roles.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeGuard

from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index, Var
from cancho_gpu.lower.fuse import Fusion

_MAX_PANEL_BYTES = 256 << 10  # of a right factor that is kept, which must stay in the L2 cache


class Reuse(NamedTuple):
    """A grid axis, and the tiles that neighbours along it can share."""

    axis: Var
    tiles: set[ir.Tile]  # that are the same all along it
    block: ir.Block  # the one with the product
    loops: Sequence[ir.Loop]  # those around that, outermost first
    panelled: Container[ir.MatMul]  # the products that keep their right factor's panels


def find_reuse(
    function: ir.Function, fusion: Fusion, rows: Mapping[ir.Tile, Index], weights: Container[str]
) -> Reuse | None:
    """The first axis along which one of the first product's factors varies, and not the other."""
    loops, product = _first_product(function.body)
    if product is None:
        return None
    blocks = [function.body, *(loop.body for loop in loops)]
    overwritten = {tile for op in fusion.in_place for tile in (op.operands[2], op.result)}
    ops = [op for block in blocks for op in block.ops]
    small = [op for op in ops if not loops and _has_small_right_factor(op, fusion, weights)]
    left, right = product.operands[:2]
    choices = [(left, right)]
    if product in small:
        choices.insert(0 if _is_read_as_it_lies(left, fusion) else 1, (right, left))
    for kept, other in choices:
        for axis in (axis for axis in function.grid if axis.interval[1] > 0):
            invariant, varying = _invariant_tiles(ops, axis, rows)
            invariant -= overwritten
            is_shared = kept in invariant and other not in invariant
            if is_shared and varying.isdisjoint(loop.var for loop in loops):
                panelled = [op for op in small if kept is right and op.operands[1] in invariant]
                return Reuse(axis, invariant, blocks[-1], loops, panelled)
    return None


def _is_read_as_it_lies(tile: ir.Tile, fusion: Fusion) -> bool:
    load = fusion.inline_producer(tile)
    return isinstance(load, ir.Load) and load.window.tensor.dtype is tile.dtype.compute


def _has_small_right_factor(
    op: ir.Op, fusion: Fusion, weights: Container[str]
) -> TypeGuard[ir.MatMul]:
    """Whether `op` multiplies by row-major floats, whose panels would all fit in the cache."""
    if not isinstance(op, ir.MatMul) or not op.result.dtype.is_float:
        return False
    load = fusion.inline_producer(op.operands[1])
    if not isinstance(load, ir.Load) or load.window.tensor.name in weights:
        return False
    return math.prod(load.result.shape) * op.result.dtype.size <= _MAX_PANEL_BYTES


def _first_product(block: ir.Block) -> tuple[list[ir.Loop], ir.MatMul | None]:
    """The block's first product; or else that of a loop which may well make one trip."""
    for op in block.ops:
        if isinstance(op, ir.MatMul):
            return [], op
    for loop in (op for op in block.ops if isinstance(op, ir.Loop) and not op.carries):
        is_long = (loop.var.high - loop.var.low).interval[0] > 0
        if not is_long and not any(isinstance(op, ir.Break) for op in loop.body.ops):
            loops, product = _first_product(loop.body)
            if product:
                return [loop, *loops], product
    return [], None


def _invariant_tiles(
    ops: Iterable[ir.Op], axis: Var, rows: Mapping[ir.Tile, Index]
) -> tuple[set[ir.Tile], set[Var]]:
    """The tiles that do not depend on `axis`, and the variables that do."""
    varying = {axis}
    invariant: set[ir.Tile] = set()

    def is_invariant(values: Iterable[Index]) -> bool:
        return all(varying.isdisjoint(value.vars) for value in values)

    def is_unchanged(window: ir.Window) -> bool:
        return not window.tensor.is_written and is_invariant([*window.offsets, *window.edges])

    for op in ops:
        if isinstance(op, ir.Loop) and not is_invariant([op.var.low, op.var.high]):
            varying.add(op.var)
        if isinstance(op, ir.Pick) and not (
            is_unchanged(op.window) and is_invariant([op.var.high])
        ):
            varying.add(op.var)
        if isinstance(op, ir.TilePick) and not (
            op.operands[0] in invariant and is_invariant([op.var.high])
        ):
            varying.add(op.var)
        if not isinstance(op, ir.Compute) or not invariant.issuperset(op.operands):
            continue
        indices = [rows[op.result]] if op.result in rows else []
        if isinstance(op, ir.Slice):
            indices += op.offsets
        elif isinstance(op, ir.Fill) and isinstance(op.value, Index):
            indices.append(op.value)
        is_reread = not isinstance(op, ir.Load | ir.SparseLoad) or is_unchanged(op.window)
        if is_invariant(indices) and is_reread:
            invariant.add(op.result)
    return invariant, varying
