"""A whole kernel for a CPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from cancho_gpu.ir import loops
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Var, div, flatten, index, minimum, unflatten
from cancho_gpu.ir.loops import Condition, Memory, Region, Routine, Test, Type
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.prune import prune
from cancho_gpu.ir.types import I64
from cancho_gpu.lower import arena, functions
from cancho_gpu.lower.elements import Coords
from cancho_gpu.lower.functions import MathLibrary
from cancho_gpu.lower.layouts import Interleaved
from cancho_gpu.lower.long_products import join_products
from cancho_gpu.lower.lowering import source_line
from cancho_gpu.lower.simd import products, reductions, sorts, windows
from cancho_gpu.lower.simd.bf16_products import Bf16MatMul
from cancho_gpu.lower.simd.byte_products import ByteMatMul
from cancho_gpu.lower.simd.float_products import FloatMatMul
from cancho_gpu.lower.simd.hoist import hoist_broadcasts
from cancho_gpu.lower.simd.i8mm_products import I8mmByteMatMul, I8mmPackedMatMul, suits_i8mm
from cancho_gpu.lower.simd.integer_products import IntegerMatMul
from cancho_gpu.lower.simd.isa import Isa
from cancho_gpu.lower.simd.lookahead import CACHE_LINE, is_short, look_ahead
from cancho_gpu.lower.simd.quantized_products import QuantizedMatMul
from cancho_gpu.lower.simd.reuse import Reuse, find_reuse
from cancho_gpu.lower.simd.streamed_products import StreamedMatMul
from cancho_gpu.lower.simd.sub_scale_products import SubScaleMatMul
from cancho_gpu.lower.simd.upcoming import upcoming_windows
from cancho_gpu.lower.simd.vectors import ScratchTile, Vectors
from cancho_gpu.lower.simd.wide_products import WideMatMul

# The first of these that can do a product is used.
_FAST_FORMS = (SubScaleMatMul, WideMatMul, I8mmPackedMatMul, IntegerMatMul, Bf16MatMul)
_FEW_ROWS = 8
_SLAB_BYTES = 32 << 10


def lower_simd(
    function: ir.Function,
    isa: Isa,
    math: str,
    weights: Mapping[str, Interleaved | None],
    *,
    reuses: bool,
    library: MathLibrary | None = None,
) -> Routine:
    """Lowers a kernel for a CPU. `weights` has the layouts of the tensors that are not row-major.

    With `reuses`, an instance may use what the last one on its thread left in scratch. The caller
    must then zero the scratch's first word for each launch, and leave the rest alone. `library`
    replaces the instruction set's own functions.
    """
    if not function.target.is_strict:
        function = join_products(function, only_low_bit=True)
    packed = (tensor for tensor in function.tensors if isinstance(tensor.dtype, PackedType))
    packed_layouts = {
        tensor.name: products.weight_layout(isa, tensor.dtype, ()) for tensor in packed
    }
    kernel = _SimdGenerator(function, isa, math, {**weights, **packed_layouts})
    kernel.library = library or kernel.library
    instance = kernel.enter_grid(reuses=reuses)
    kernel.block(function.body)
    kernel.out.body[:0] = kernel.persistent
    prune(kernel.out.body)
    hoist_broadcasts(kernel.out.body)
    return Routine(
        function.name,
        function.span,
        list(kernel.tensors.values()),
        function.dyn,
        {"instance": instance},
        kernel.out.body,
        scratch_bytes=arena.place(kernel.out.body, Region.SCRATCH, CACHE_LINE),
    )


class _SimdGenerator(Vectors):
    def __init__(
        self, function: ir.Function, isa: Isa, math: str, weights: Mapping[str, Interleaved | None]
    ) -> None:
        super().__init__(function, isa, weights)
        self._math = math
        self._instance = Var("instance", 0, 2**62)
        self._reusable: Reuse | None = None
        self._block = function.body  # the innermost that is being lowered, and likewise the loop
        self._open_loop: ir.Loop | None = None

    def enter_grid(self, *, reuses: bool) -> Var:
        """Finds this instance's place in the grid."""
        function = self.function
        laid_out = {name for name, layout in self.weights.items() if layout}
        reuse = find_reuse(function, self.fusion, self._rows, laid_out) if reuses else None
        self._reusable = reuse
        axes = sorted(function.grid, key=lambda axis: bool(reuse and axis is reuse.axis))
        places = unflatten(self._instance.index, [axis.high + 1 for axis in axes])
        for axis, position in zip(axes, places, strict=True):
            self.out.define(axis, position)
        return self._instance

    def _test_staleness(self, reuse: Reuse) -> None:
        """Finds whether the last work on this thread serves, by a stamp that is never zero.

        Instances that differ only in the axis of reuse have the same turn. After a loop's first
        trip, the stamp that is left is not the one that is looked for.
        """
        out = self.out
        stamp = Memory("note", I64, Region.SCRATCH, 1, is_persistent=True)
        self.persistent.insert(0, loops.Reserve(stamp))
        turn = out.named("turn", div(self._instance, reuse.axis.high + 1) + 1)
        trips = (loop.var.index - loop.var.low for loop in reuse.loops)
        is_later = minimum(sum(trips, index(0)), 1)
        last = out.define(Var("last_turn", 0, 2**62), loops.cell(stamp, index(0)))
        mark = turn if is_later == 0 else turn * 3 + is_later
        out.assign(loops.cell(stamp, index(0)), loops.Scalar(Type(I64), mark))
        self.is_stale = Condition((Test(last, "!=", mark + is_later),))

    def block(self, block: ir.Block) -> None:
        outer, reusable = self.reuse, self._reusable
        # Any other loop may not have run in the last instance.
        self.reuse = reusable if reusable and block is reusable.block else None
        if self.reuse:
            self._test_staleness(self.reuse)
        around, self._block = self._block, block
        super().block(block)
        self.reuse, self._block = outer, around

    def iteration(self, loop: ir.Loop, storages: Sequence[ScratchTile]) -> None:
        inherits = isinstance(loop, ir.If) or (self.lookahead.streams and is_short(loop))
        outer, self._open_loop = self._open_loop, loop
        with self.prefetching(self.lookahead if inherits else look_ahead(self, loop)):
            super().iteration(loop, storages)
        self._open_loop = outer

    def prefetch(self, load: ir.Load, block: ir.Block) -> None:
        """Prefetches a loop's next row, or a small contiguous slab for a product of few rows.

        That is too short for the processor to notice a stream, and there is too little arithmetic
        to hide the wait.
        """
        window, tensor = load.window, load.window.tensor
        self.lookahead.prefetch_row(self.out, self.tensors[tensor], window)
        count = math.prod(window.extents)
        is_factor = any(
            isinstance(op, ir.MatMul)
            and op.operands[1] is load.result
            and op.result.shape[0] <= _FEW_ROWS
            and op not in self.lookahead.next_slabs
            for op in block.ops
        )
        is_slab = math.prod(window.extents[:-2]) == 1 and tensor.shape[-1] == window.extents[-1]
        is_small = count * tensor.dtype.size <= _SLAB_BYTES
        if is_factor and is_slab and is_small and not self.weights.get(tensor.name):
            start = flatten(window.offsets, tensor.shape)
            step = CACHE_LINE // tensor.dtype.size
            with self.out.loop("line", count // step) as line:
                address = loops.Address(self.tensors[tensor], start + line * step)
                self.out.do("prefetch", Type(tensor.dtype), address)

    def materialize(self, op: ir.Compute) -> None:
        if self.reuse and op.result in self.reuse.tiles:
            with self.reusing(op.result):
                super().materialize(op)
        else:
            super().materialize(op)

    def lower_reduce_or_matmul(self, op: ir.Reduce | ir.Scan | ir.MatMul) -> None:
        in_place = op in self.fusion.in_place
        storage = self.storage_of[op.operands[2]] if in_place else self.allocate(op.result)
        self.storage_of[op.result] = storage
        with self.out.phase(source_line(op)):
            if isinstance(op, ir.Reduce):
                reductions.reduce(self, op, storage)
            elif isinstance(op, ir.Scan):
                reductions.scan(self, op, storage)
            else:
                self._matmul(products.SimdMatMul(self, op, storage, self.isa, self._math))

    def sort(self, op: ir.Sort) -> None:
        storage = self.storage_of[op.result] = self.allocate(op.result)
        with self.out.phase(source_line(op)):
            sorts.sort(self, op, storage)

    def for_each_in_window(
        self,
        tile: ir.Tile,
        window: ir.Window,
        indices: ir.Tile | None,
        storage: ScratchTile | None = None,
    ) -> Iterator[tuple[Coords, Coords]]:
        return windows.for_each_in_window(self, tile, window, indices, locks=False)

    def combining_store(self, op: ir.CombiningStore) -> None:
        tile, window = op.operands[0], op.window
        indices = None if window.indexed_axis is None else op.operands[1]
        locks = bool(self.function.grid) and not op.is_exclusive
        with self.out.phase(source_line(op)):
            for coords, at in windows.for_each_in_window(self, tile, window, indices, locks=locks):
                place = self.locate_position(window, at)
                value = self.element(tile, coords)
                self.write(*place, functions.combined(op.kind, self.read(*place, None), value))

    def _matmul(self, product: products.SimdMatMul) -> None:
        """Writes a product twice if need be: for where `b` is in bounds, and for its edges."""
        in_bounds = product.b_in_bounds()
        forms = _FAST_FORMS if self._math == "fast" else ()
        integers = next(filter(None, (form.of(product) for form in forms)), None)
        ahead = None if product.is_in_order else self.lookahead.next_slabs.get(product.op)
        interior: ByteMatMul | QuantizedMatMul | FloatMatMul | StreamedMatMul
        if product.type.dtype.is_integer:
            interior = I8mmByteMatMul(product) if suits_i8mm(product) else ByteMatMul(product)
        elif ahead:
            interior = StreamedMatMul(product, ahead)
        else:
            upcoming = upcoming_windows(self, product.op, self._block, self._open_loop)
            interior = integers or FloatMatMul(product, upcoming)
        edge = interior
        if in_bounds and (ahead or (integers and not integers.reads_edges)):
            edge = FloatMatMul(product)
        with self.out.when(in_bounds), product.assuming_in_bounds():
            interior.lower(at_edge=False)
        if in_bounds:
            with self.out.otherwise():
                edge.lower(at_edge=True)
