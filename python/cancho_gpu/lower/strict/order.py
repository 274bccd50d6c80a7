"""Rewrites the tile IR so that it leaves a back end no choice that could show in a result.

Sums of floats become elementwise additions of slices, in a tree that follows from the length
alone. A maximum has one zero, and a NaN has one form wherever its bits can be seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cancho_gpu.diagnostics import Span
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import index
from cancho_gpu.ir.tile import Tile, Use
from cancho_gpu.ir.types import F32, F64, DType, Shape, Space
from cancho_gpu.lower.fuse import VIEWS
from cancho_gpu.lower.strict.operations import CANONICAL

_PARTS = 8  # that a row is cut into, for each level of the tree that is kept in a tile

_MOVES = (*VIEWS, ir.Concat, ir.Gather, ir.Sort)


def in_fixed_order(function: ir.Function) -> ir.Function:
    return replace(function, body=_rewritten(function.body, set()))


def _rewritten(block: ir.Block, given: set[Tile]) -> ir.Block:
    """`given` collects the float tiles whose NaNs are as a tensor or an integer gave them."""
    ops: list[ir.Op] = []
    for op in block.ops:
        if isinstance(op, ir.Compute) and _keeps_bits(op, given):
            given.add(op.result)
        if isinstance(op, ir.Loop):
            ops.append(replace(op, body=_rewritten(op.body, given)))
        elif isinstance(op, ir.Scan | ir.Reduce) and op.result.dtype.is_float:
            ops += _Expansion(op.span).of_sum_or_max(op)
        elif _shows_bits(op) and op.operands[0].dtype.is_float and op.operands[0] not in given:
            ops += _Expansion(op.span).with_canonical_nan(op)
        else:
            ops.append(op)
    return replace(block, ops=ops)


def _shows_bits(op: ir.Op) -> bool:
    return isinstance(op, ir.Store) or (isinstance(op, ir.Map) and op.function == "bitcast")


def _keeps_bits(op: ir.Compute, given: set[Tile]) -> bool:
    """Whether `op` only moves floats that are `given`. Narrower ones are widened as they load."""
    if op.result.dtype not in (F32, F64):
        return False
    match op:
        case ir.Fill(value=value):
            return not isinstance(value, ir.Real) and value == value
        case ir.Load() | ir.SparseLoad():
            moves = op.window.tensor.dtype is op.result.dtype
        case ir.Map():
            moves = op.function in ("where", "bitcast")
        case _:
            moves = isinstance(op, _MOVES)
    return moves and all(tile in given for tile in op.operands if tile.dtype.is_float)


class _Expansion:
    """The operations that stand for one."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._ops: list[ir.Op] = []

    def with_canonical_nan(self, op: ir.Op) -> list[ir.Op]:
        (tile,) = op.operands
        settled = self._map(CANONICAL, tile.dtype, tile)
        return [*self._ops, replace(op, args=self._uses(settled))]

    def of_sum_or_max(self, op: ir.Scan | ir.Reduce) -> list[ir.Op]:
        (source,), dtype = op.operands, op.result.dtype
        if isinstance(op, ir.Reduce) and op.kind == "max":  # adding +0 turns -0 into +0
            peak = self._emit(replace(op, result=replace(op.result)))
            zero = self._emit(ir.Fill(self._span, (), self._tile(dtype, ()), 0.0))
            return [*self._ops, ir.Map(self._span, self._uses(peak, zero), op.result, "add")]
        wide = self._map("cast", dtype.compute, source) if dtype.size < 4 else source
        sums = self._running_sums(wide) if isinstance(op, ir.Scan) else self._row_sums(wide)
        sums = self._map("cast", dtype, sums) if dtype.size < 4 else sums
        return [*self._ops, ir.Reshape(self._span, self._uses(sums), op.result)]

    def _row_sums(self, rows: Tile) -> Tile:
        """Adds eight equal parts of the rows until one column is left, and then what was over."""
        length = rows.shape[-1]
        if length <= _PARTS:
            return self._tree([self._columns(rows, at, 1) for at in range(length)])
        width, over = divmod(length, _PARTS)
        parts = [self._columns(rows, at * width, width) for at in range(_PARTS)]
        sums = self._row_sums(self._tree(parts))
        if not over:
            return sums
        return self._tree([sums, self._row_sums(self._columns(rows, length - over, over))])

    def _tree(self, terms: Sequence[Tile]) -> Tile:
        """The sum of the first half of the terms, which has any odd one, and that of the rest."""
        if len(terms) == 1:
            return terms[0]
        half = (len(terms) + 1) // 2
        return self._map("add", terms[0].dtype, self._tree(terms[:half]), self._tree(terms[half:]))

    def _running_sums(self, rows: Tile) -> Tile:
        """Adds at distances 1, 2, 4 and so on, as the language's `scan` does."""
        length = rows.shape[-1]
        for level in range((length - 1).bit_length()):
            distance = 1 << level
            pair = [self._columns(rows, start, length - distance) for start in (0, distance)]
            pieces = self._uses(self._columns(rows, 0, distance), self._tree(pair))
            joined = self._tile(rows.dtype, rows.shape)
            rows = self._emit(ir.Concat(self._span, pieces, joined, len(rows.shape) - 1))
        return rows

    def _columns(self, tile: Tile, start: int, count: int) -> Tile:
        *leading, _ = tile.shape
        offsets = (*(index(0) for _ in leading), index(start))
        result = self._tile(tile.dtype, (*leading, count))
        return self._emit(ir.Slice(self._span, self._uses(tile), result, offsets))

    def _map(self, function: str, dtype: DType, *operands: Tile) -> Tile:
        result = self._tile(dtype, operands[0].shape)
        return self._emit(ir.Map(self._span, self._uses(*operands), result, function))

    def _tile(self, dtype: DType, shape: Shape) -> Tile:
        return Tile(dtype, shape, Space.REG, self._span)

    def _uses(self, *tiles: Tile) -> tuple[Use, ...]:
        return tuple(Use(tile, self._span, borrowed=True) for tile in tiles)

    def _emit(self, op: ir.Compute) -> Tile:
        self._ops.append(op)
        return op.result
