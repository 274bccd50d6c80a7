"""What every form of matrix product on a CPU shares: its factors, its sums and their edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index, Var, div, index, mod
from cancho_gpu.ir.loops import Condition, Const, Expr
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.types import BF16, DType
from cancho_gpu.lower.builder import at_least, equal
from cancho_gpu.lower.elements import within
from cancho_gpu.lower.layouts import Interleaved
from cancho_gpu.lower.simd.isa import Isa
from cancho_gpu.lower.simd.packed_weights import packed_weights
from cancho_gpu.lower.simd.vectors import AccessCost, AxisRange, ScratchTile, Vectors

Element = Callable[[Index, Index], Expr]  # a matrix's value at a row and a column


def weight_layout(isa: Isa, dtype: DType, shape: tuple[int, ...]) -> Interleaved | None:
    """The layout in which `matmul_nt` reads a matrix fastest, or None for row-major."""
    if isinstance(dtype, PackedType):
        return Interleaved(2 * isa.lanes, 1)  # of its words
    if len(shape) != 2 or not dtype.is_float or dtype.size == 1 or shape[0] < isa.lanes:
        return None
    return Interleaved(2 * isa.lanes, 2 if dtype is BF16 and shape[1] % 2 == 0 else 1)


class SimdMatMul:
    """The product of `a`, which is `m` by `k`, and `b`, which is `k` by `n`, into `storage`."""

    def __init__(
        self, kernel: Vectors, op: ir.MatMul, storage: ScratchTile, isa: Isa, math: str
    ) -> None:
        self.kernel, self.out, self.lanes = kernel, kernel.out, kernel.lanes
        self.op, self.storage = op, storage
        self.isa, self.math = isa, math
        self.m, self.n = op.result.shape
        self.k = op.depth
        self.type = kernel.type(op.result.dtype)
        self.has_addend = len(op.operands) == 3
        self.is_in_order = kernel.sums_in_order(op)
        self.rows = self.out.named("rows", kernel.live_rows(op.result))  # those to compute
        self.left_rows = index(self.m) if op.transpose_a else kernel.live_rows(op.operands[0])
        self.packed = packed_weights(kernel, op)
        self._ragged_windows = [
            load.window
            for leaf, _ in kernel.fusion.leaves(op.operands[1])
            if isinstance(load := kernel.fusion.inline_producer(leaf), ir.Load)
            and load.window.ragged
        ]

    def a(self, row: Index, k: Index) -> Expr:
        coords = (k, row) if self.op.transpose_a else (row, k)
        return self.kernel.element(self.op.operands[0], coords).convert(self.type.dtype)

    def b(self, k: Index, column: Index) -> Expr:
        coords = (column, k) if self.op.transpose_b else (k, column)
        return self.kernel.element(self.op.operands[1], coords).convert(self.type.dtype)

    def interleaved_load(self) -> ir.Load | None:
        """The load that `b` is, if it reads weights in the back end's layout."""
        load = self.kernel.fusion.inline_producer(self.op.operands[1])
        if isinstance(load, ir.Load) and self.kernel.weights.get(load.window.tensor.name):
            return load if self.op.transpose_b else None
        return None

    def addend(self, row: Index, column: Index) -> Expr:
        """What a sum starts from: the third operand, or zero."""
        if self.has_addend:
            return self.kernel.element(self.op.operands[2], (row, column))
        return Const(self.type, 0.0)

    def stored_sum(self, row: Index, column: Index) -> Expr:
        return self.kernel.fetch(self.storage, (row, column))

    def initialize_sums(self, columns: AxisRange) -> None:
        with self.out.loop("r", self.rows) as row:
            for column in self.kernel.for_each_vector("c", columns.length, columns.start):
                self.kernel.put(self.storage, (row, column), self.addend(row, column))

    def probe_b(self) -> tuple[AccessCost, AccessCost]:
        """The cost of reading `b` with the lanes along its columns, and along k."""
        b = self.op.operands[1]
        n_axis, k_axis = (0, 1) if self.op.transpose_b else (1, 0)
        return self.kernel.probe(b, n_axis), self.kernel.probe(b, k_axis)

    def b_in_bounds(self) -> Condition:
        """The condition that no window which `b` reads hangs over its edge."""
        inside = Condition()
        for window in self._ragged_windows:
            last = [at + n - 1 for at, n in zip(window.offsets, window.extents, strict=True)]
            inside += within(window.offsets, last, window)
        return inside

    @contextmanager
    def assuming_in_bounds(self) -> Iterator[None]:
        """Opens a scope in which `b` is read without testing edges."""
        self.kernel.windows_in_bounds.update(self._ragged_windows)
        yield
        self.kernel.windows_in_bounds.difference_update(self._ragged_windows)

    def row_blocks(self, max_height: int) -> Iterator[AxisRange]:
        """Yields the live rows: in a loop of whole blocks, and then in each possible remainder."""
        with self.out.loop("i", div(self.rows, max_height)) as block:
            yield AxisRange(block * max_height, max_height)
        for height in range(1, max_height):
            first = self.rows - height
            if not self.rows.is_constant:
                remains = equal(mod(self.rows, max_height), height) + at_least(self.rows, 1)
                with self.out.when(remains):
                    yield AxisRange(self.out.define(Var("first", 0, first), first), height)
            elif self.rows.offset % max_height == height and self.rows.offset > 0:
                yield AxisRange(first, height)
