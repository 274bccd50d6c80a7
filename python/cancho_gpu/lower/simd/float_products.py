"""Products in floating point, blocked for registers and caches.

The usual form keeps a block of outputs in registers, and for each k adds a broadcast of `a` times
vectors of `b`. Each output is then one chain of sums in order of k, so its bits do not depend on
the blocking or on how many rows there are. `b` is read where it lies if its columns are adjacent
there, and is otherwise copied into a panel first. For a few rows against a `b` whose k is
adjacent, copying would cost more than the product, so that case takes dot products instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from cancho_gpu.ir.index import Index, Var, div, flatten, index
from cancho_gpu.ir.loops import Address, Call, Expr, Local, Memory, Region, Type, call
from cancho_gpu.ir.tile import Window
from cancho_gpu.ir.types import BF16, F32, F64, U32, DType
from cancho_gpu.lower.functions import fma
from cancho_gpu.lower.simd.dot_products import DOT_ROWS, lower_dots
from cancho_gpu.lower.simd.packed_weights import PackedWeights
from cancho_gpu.lower.simd.products import Element, SimdMatMul
from cancho_gpu.lower.simd.transposes import transpose_into
from cancho_gpu.lower.simd.upcoming import prefetch_part
from cancho_gpu.lower.simd.vectors import AxisRange, ScratchTile

_BLOCK_ROWS = 6
_DEPTH_IN_PLACE = 2048  # k in one pass over weights, which then stay in the L2 cache
_DEPTH_COPIED = 512  # k in one panel
_CACHE_LINE = 64
_L1_BYTES = 32 * 1024
_MANY_ROWS = 48  # from which a copy of `b` costs little beside the product
_FAR_BYTES = 1024  # rows this far apart evict each other, so are worth copying


@dataclass
class _RightReader:
    """How the innermost loop gets `b`. It takes `run` steps of k at a time."""

    element: Element  # at `(k, column)`
    run: int = 1
    address: Callable[[Index, Index], Address] | None = None  # where weights lie, to prefetch
    packed: PackedWeights | None = None  # or the packed weights, which prefetch themselves


class FloatMatMul:
    """Chooses a form for a product and prepares its left factor; `lower` then multiplies."""

    def __init__(self, product: SimdMatMul, upcoming: Sequence[Window] = ()) -> None:
        self.product = product
        self.kernel, self.out = product.kernel, product.out
        self._weights = product.interleaved_load()
        is_large = min(product.m, product.n, product.k) >= _MANY_ROWS
        self._upcoming = upcoming if is_large and not (self._weights or product.packed) else ()
        self._has_pairs = self._weights is not None and self.kernel.holds_pairs(
            self.kernel.tensors[self._weights.window.tensor]
        )
        # The registers that a vector takes.
        self._parts = 2 if product.type.dtype is F64 and not product.isa.is_halved else 1
        self._height = min(product.m, _BLOCK_ROWS)
        if self._has_pairs and product.isa.registers == 16:
            # Unpacking pairs of bf16 takes one more register than sixteen leave beside six rows.
            self._height = min(product.m, _BLOCK_ROWS - 1)
        self._by_dots, self._reads_in_place = self._choose_form()
        # With `dot_bf16`, a factor's lane is two bf16 values, and one instruction does two steps.
        self._uses_bf16_dot = self._reads_in_place and self._can_use_bf16_dot()
        with self.kernel.reusing(product.op.operands[0]):
            self._a = self._left_in_bf16() if self._uses_bf16_dot else self._left()

    def lower(self, *, at_edge: bool) -> None:
        """Writes the product. `at_edge` says that `b` may hang over its tensor's edge."""
        product = self.product
        if self._by_dots:
            lower_dots(product, self._a)
            return
        registers = product.isa.registers // self._parts
        vectors = max(1, min(4, (registers - 2) // (self._height + 1)))
        if vectors == 3:  # a panel of weights is two vectors wide
            vectors = 2
        packed = None if at_edge else product.packed
        for columns in self.kernel.for_each_piece("j", product.n, vectors * product.lanes):
            self._column_block(columns, packed, copies=at_edge or not self._reads_in_place)

    # Choosing a form

    def _choose_form(self) -> tuple[bool, bool]:
        """Whether to take dot products, and whether to read `b` where it lies."""
        product = self.product
        has_few_rows = product.m <= DOT_ROWS
        if product.packed:
            return False, has_few_rows
        with product.assuming_in_bounds():
            by_column, by_k = product.probe_b()
        is_along_k = by_column.goes_by_lane and not by_k.goes_by_lane
        if (product.n == 1 or (is_along_k and has_few_rows)) and not product.is_in_order:
            return True, False
        return False, not by_column.goes_by_lane and self._is_cheap_to_reread(by_column.memories)

    def _is_cheap_to_reread(self, memories: list[Memory]) -> bool:
        if self.product.m <= _BLOCK_ROWS or self._weights:
            return True
        if not self.kernel.fusion.is_plain_read(self.product.op.operands[1]):
            return False
        return all(
            memory.region is Region.SCRATCH or not self._crowds_cache(self._row_bytes(memory))
            for memory in memories
        )

    def _crowds_cache(self, row_bytes: int) -> bool:
        """Whether rows of `b` that are so far apart evict each other before they are read again."""
        is_long = self.product.m >= _MANY_ROWS and self.product.k * row_bytes > _L1_BYTES
        return row_bytes >= _FAR_BYTES or (is_long and row_bytes % (4 * _CACHE_LINE) == 0)

    def _row_bytes(self, memory: Memory) -> int:
        tensor = next(t for t, its in self.kernel.tensors.items() if its is memory)
        return tensor.shape[-1].interval[1] * tensor.dtype.size

    def _can_use_bf16_dot(self) -> bool:
        """Whether `fast` math can round `a` to bf16 and use the machine's bf16 dot product."""
        product = self.product
        if not (self._weights and self._has_pairs and product.isa.has_bf16_dot):
            return False
        is_aligned = self._weights.window.offsets[1].is_multiple_of(2) and product.k % 2 == 0
        return is_aligned and product.math == "fast" and product.type.dtype is F32

    # The left factor

    def _left(self) -> Element:
        """What reads `a`: where it lies if that is as good as a copy, else in a copy."""
        product, kernel = self.product, self.kernel
        a, dtype = product.op.operands[0], product.type.dtype
        k_axis = 0 if product.op.transpose_a else 1
        cost = kernel.probe(a, k_axis if self._by_dots else None)
        is_unconverted = a.dtype is dtype and all(x.dtype is dtype for x in cost.memories)
        if kernel.fusion.is_plain_read(a) and is_unconverted:
            if not (cost.tests_edges or cost.goes_by_lane):
                return product.a
        copy = self._copy_left(dtype, product.a)
        return lambda row, k: kernel.fetch(copy, (row, k))

    def _left_in_bf16(self) -> Element:
        """What reads two steps of `a` into every lane, from a copy that is rounded to bf16."""
        product = self.product
        halves, words = product.type.of(BF16), product.type.of(U32)
        copy = self._copy_left(BF16, lambda row, k: Call(halves, "to_bf16", (product.a(row, k),)))
        return lambda row, k: Call(words, "splat_word", (copy.address((row, k)),))

    def _copy_left(self, dtype: DType, element: Element) -> ScratchTile:
        product, kernel = self.product, self.kernel
        copy = kernel.buffer("left", dtype, (product.m, product.k))
        with self.out.loop("r", product.left_rows) as row:
            for k in kernel.for_each_vector("c", product.k):
                kernel.put(copy, (row, k), element(row, k))
        return copy

    # The right factor

    def _right_in_place(self, packed: PackedWeights | None, depth: int) -> _RightReader:
        kernel, load = self.kernel, self._weights
        if packed:
            return _RightReader(
                lambda k, c: packed.decoder(k, c).value(), packed.run, packed=packed
            )
        if load is None:
            return _RightReader(self.product.b)

        def address(k: Index, column: Index) -> Address:
            first = kernel.in_first_lane(column)
            memory, offset, _ = kernel.locate(load.window, (first, k), load.result)
            return Address(memory, offset)

        def pair(k: Index, column: Index) -> Expr:
            memory, offset, _ = address(k, column)
            return kernel.load_pairs(memory, offset)

        if self._uses_bf16_dot:
            return _RightReader(pair, 2, address)
        return _RightReader(self.product.b, 2 if self._has_pairs and depth % 2 == 0 else 1, address)

    def _right_in_panel(
        self, packed: PackedWeights | None, columns: AxisRange, steps: AxisRange
    ) -> _RightReader:
        """Copies a block of `b` to a panel with adjacent columns, and gives what reads that."""
        product, kernel = self.product, self.kernel
        width = max(2, columns.length)  # so that the padded axis is the last
        height, top = steps.length, index(0)
        is_kept = kernel.reuse and product.op in kernel.reuse.panelled and height == product.k
        if is_kept and not columns.start.is_constant:  # each block has its panel, below the last's
            height *= product.n // columns.length
            top = div(columns.start, columns.length) * steps.length
        with kernel.reusing(product.op.operands[1]) if is_kept else nullcontext():
            panel = kernel.buffer("panel", product.type.dtype, (height, width))
            if packed:
                self._decode_into(panel, packed, columns, steps)
            else:
                self._copy_into(panel, top, columns, steps)

        def element(k: Index, column: Index) -> Expr:
            return kernel.fetch(panel, (top + k - steps.start, column - columns.start))

        def pair(k: Index, column: Index) -> Expr:
            low = element(k, column).bitcast(U32) >> 16
            return low | element(k + 1, column).bitcast(U32) & 0xFFFF0000

        return _RightReader(pair, 2) if self._uses_bf16_dot else _RightReader(element)

    def _decode_into(
        self, panel: ScratchTile, packed: PackedWeights, columns: AxisRange, steps: AxisRange
    ) -> None:
        with self.out.loop("k", steps.length // packed.run) as run:
            first = run * packed.run
            for column in self.kernel.for_each_vector("c", columns.length):
                packed.prefetch(steps.start + first, columns.start + column, "prefetch")
                for k in (first + part for part in range(packed.run)):
                    value = packed.decoder(steps.start + k, columns.start + column).value()
                    self.kernel.put(panel, (k, column), value)

    def _copy_into(
        self, panel: ScratchTile, top: Index, columns: AxisRange, steps: AxisRange
    ) -> None:
        """Copies a block of `b` to the panel's rows from `top` on."""
        kernel = self.kernel

        def place(k: Index, column: Index) -> Index:
            return flatten((top + k, column), panel.padded)

        def element(k: Index, column: Index) -> Expr:
            return self.product.b(steps.start + k, columns.start + column)

        by_column, by_k = self.product.probe_b()
        if by_column.goes_by_lane and not by_k.goes_by_lane:
            shape = (steps.length, columns.length)
            transpose_into(kernel, panel.memory, place, shape, element)
            return
        with self.out.loop("k", steps.length) as k:
            for column in kernel.for_each_vector("c", columns.length):
                kernel.put(panel, (top + k, column), element(k, column))

    # Broadcasts of `a` times vectors of `b`

    def _column_block(
        self, columns: AxisRange, packed: PackedWeights | None, *, copies: bool
    ) -> None:
        """Goes over k in pieces that stay in cache while all the rows use them."""
        product = self.product
        if copies:
            max_depth = _DEPTH_COPIED
        elif product.m <= _BLOCK_ROWS:  # each weight is read only once
            max_depth = product.k
        else:
            max_depth = _DEPTH_IN_PLACE
        if packed and packed.max_depth:
            max_depth = min(max_depth, packed.max_depth)
        start: Element = product.addend
        if product.k > max_depth:  # each piece goes on from the sums that the last one stored
            product.initialize_sums(columns)
            start = product.stored_sum
        for steps in self.kernel.for_each_piece("piece", product.k, max_depth):
            if packed:
                packed.stage(columns, steps)
            if copies:
                right = self._right_in_panel(packed, columns, steps)
            else:
                right = self._right_in_place(packed, steps.length)
            for rows in product.row_blocks(self._height):
                self._prefetch_upcoming(rows, columns)
                self._register_block(right, start, rows, columns, steps)

    def _prefetch_upcoming(self, rows: AxisRange, columns: AxisRange) -> None:
        """Each whole register block prefetches its share of the windows that come next."""
        if rows.length < self._height or columns.length <= self.product.lanes:
            return
        tall, wide = self.product.m // rows.length, self.product.n // columns.length
        part = div(columns.start, columns.length) * tall + div(rows.start, rows.length)
        for window in self._upcoming:
            prefetch_part(self.kernel, window, part, tall * wide)

    def _register_block(
        self,
        right: _RightReader,
        start: Element,
        rows: AxisRange,
        columns: AxisRange,
        steps: AxisRange,
    ) -> None:
        """The microkernel: sets a block of sums to `start`, adds `steps` of k, and stores it."""
        product, kernel, out, parts = self.product, self.kernel, self.out, self._parts
        register = Type(product.type.dtype, product.lanes // parts)
        sums = out.array(
            "sums", register, (rows.length, -(-columns.length // product.lanes) * parts)
        )
        with out.loop("r", rows.length, unroll=True) as r:
            for v, column in kernel.block_vectors(*columns):
                for part, value in enumerate(self._in_registers(start(rows.start + r, column))):
                    out.assign(sums[r, v * parts + part], value)
        with out.loop("k", steps.length // right.run) as run:
            k = steps.start + run * right.run
            self._prefetch(right, k, columns)
            lanes = [(kernel.lane, column) for _, column in kernel.block_vectors(*columns)]
            for part in range(1 if self._uses_bf16_dot else right.run):
                self._multiply(right, sums, rows.start, lanes, k + part)
        with out.loop("r", rows.length, unroll=True) as r:
            for v, column in kernel.block_vectors(*columns):
                total: Expr = sums[r, v * parts]
                if parts == 2:
                    total = Call(product.type, "join_halves", (total, sums[r, v * parts + 1]))
                kernel.put(product.storage, (rows.start + r, column), total)

    def _in_registers(self, vector: Expr) -> list[Expr]:
        """A vector in pieces of one register. C compilers keep a wider one, of f64, in memory."""
        if self._parts == 1:
            return [vector]
        half = Type(F64, vector.type.lanes // 2)
        match vector:
            case Call(function="splat", args=args):
                return [Call(half, "splat", args)] * 2
            case Call(function="load", args=(Address(memory, offset),)):
                starts = (offset, offset + half.lanes)
                return [Call(half, "load", (Address(memory, start),)) for start in starts]
        whole = self.out.let("whole", vector)
        return [Call(half, "half", (whole, number)) for number in (0, 1)]

    def _multiply(
        self, right: _RightReader, sums: Local, top: Index, lanes: list[tuple[Var, Index]], k: Index
    ) -> None:
        """Adds one step of k. `lanes` has the lane variable and the columns of each vector."""
        out = self.out
        vectors = []
        for lane, column in lanes:
            with self.kernel.resume_lanes(lane):
                vectors += [out.let("b", b) for b in self._in_registers(right.element(k, column))]
        with out.loop("r", sums.shape[0], unroll=True) as r, self.kernel.active_lanes(1):
            a = out.let("a", self._in_registers(self._a(top + r, k))[0])
            for number, b in enumerate(vectors):
                total = sums[r, index(number)]
                added = call("dot_bf16", total, a, b) if self._uses_bf16_dot else fma(a, b, total)
                out.assign(total, added)

    def _prefetch(self, right: _RightReader, k: Index, columns: AxisRange) -> None:
        """Prefetches the weights that lie a little way after those at `k`."""
        if right.packed:
            for _, column in self.kernel.block_vectors(*columns):
                right.packed.prefetch(k, column, "prefetch_once")
        if right.address is None:
            return
        primitive = "prefetch_once" if self.product.m <= _BLOCK_ROWS else "prefetch"
        for _, column in self.kernel.block_vectors(*columns):
            memory, offset, _ = right.address(k, column)
            size = memory.dtype.size
            distance = offset - right.address(k, columns.start).offset
            if distance.offset * size % _CACHE_LINE == 0:
                ahead = Address(memory, offset + self.product.isa.prefetch_bytes // size)
                self.out.do(primitive, Type(memory.dtype), ahead)
