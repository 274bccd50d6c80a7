"""One attempt at a GPU kernel's code, under a given placement of its tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from cancho_gpu.ir import loops
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index, Var, div, flatten, index, unflatten
from cancho_gpu.ir.loops import Expr, Memory, Region, Routine, call
from cancho_gpu.ir.prune import prune
from cancho_gpu.ir.targets import MatrixUnit
from cancho_gpu.ir.types import F32, I32, U32, DType, Space
from cancho_gpu.lower import arena
from cancho_gpu.lower.builder import at_least
from cancho_gpu.lower.elements import Coords
from cancho_gpu.lower.functions import MathLibrary
from cancho_gpu.lower.fuse import Reader
from cancho_gpu.lower.lowering import source_line
from cancho_gpu.lower.simt import atomics, column_reductions, debugging, reductions, scans, sorts
from cancho_gpu.lower.simt.byte_dots import ByteDots
from cancho_gpu.lower.simt.dependent_launch import await_previous_kernel
from cancho_gpu.lower.simt.dot_products import MatVec
from cancho_gpu.lower.simt.fetching import AsyncFetcher, Fetcher, RegisterFetcher
from cancho_gpu.lower.simt.grouped_products import FloatGroups
from cancho_gpu.lower.simt.integer_products import Dp4aMatMul
from cancho_gpu.lower.simt.matrix_cores import MatrixCores
from cancho_gpu.lower.simt.matrix_units import MatrixProduct
from cancho_gpu.lower.simt.outer_products import OuterProducts
from cancho_gpu.lower.simt.packed_products import DECODING_REGISTERS, PackedTensorCores
from cancho_gpu.lower.simt.pipelining import LoopPipeline, Pipelines, Transport
from cancho_gpu.lower.simt.placement import Placement, RegisterTile, TileStorage
from cancho_gpu.lower.simt.producers import Consumer, Producer
from cancho_gpu.lower.simt.scalar_math import APPROXIMATIONS
from cancho_gpu.lower.simt.simdgroup_matrices import SimdgroupMatrices
from cancho_gpu.lower.simt.staging import has_tensor_cores
from cancho_gpu.lower.simt.swizzling import SWIZZLE_ALIGNMENT, WARPGROUP, SwizzledTile
from cancho_gpu.lower.simt.tensor_cores import TensorCores
from cancho_gpu.lower.simt.threads import Threads
from cancho_gpu.lower.simt.warpgroup_products import WarpgroupProduct
from cancho_gpu.lower.simt.wide_access import WIDEST_COPY

MAX_GRID_Y = 65_535

# A target that has none of these multiplies in register blocks.
_MATRIX_PRODUCTS: dict[MatrixUnit | None, type[MatrixProduct]] = {
    MatrixUnit.TENSOR_CORES: TensorCores,
    MatrixUnit.SIMDGROUP: SimdgroupMatrices,
    MatrixUnit.MFMA: MatrixCores,
}

_LIGHT_VALUES = 72  # a thread with no more than these in its tiles fits in 128 registers
_LIGHT_THREADS = 512  # and so many such threads fit on a core


class _Copier(Threads):
    """A producer's threads, which only read picks and copy loads."""

    def lower_reduce_or_matmul(self, op: ir.Op) -> None:
        raise AssertionError("a producer computes nothing")

    sort = combining_store = lower_reduce_or_matmul


class SimtGenerator(Threads):
    """Writes a kernel's routine, which is valid only if `findings` needs no revision."""

    def __init__(
        self,
        function: ir.Function,
        tier: str,
        library: MathLibrary,
        threads: int,
        placement: Placement,
        pipelines: Pipelines,
    ) -> None:
        super().__init__(function, library, threads, placement)
        self._pipelines, self._streamed = pipelines, pipelines.streamed
        self._consumers: dict[ir.Loop, Consumer] = {}
        self._warpgroup = index(0)  # this thread's, where there is a producer
        self.ring_memories: set[Memory] = set()  # which mbarriers keep in order
        self._tier = tier
        self._working_values = 0  # that a product keeps in registers, besides any tile
        self._is_chained = any(
            isinstance(op, ir.Reduce | ir.MatMul) and op.operands[0] in placement.product_results
            for op in ir.walk(function.body)
        )

    def routine(self) -> Routine:
        """The kernel's code, with its buffers placed, and as yet without barriers."""
        blocks, instance = self._enter_grid()
        producer = self._start_producer()
        if not producer and self.function.target.has_dependent_launch:
            await_previous_kernel(self, prefetches=True)
        self.block(self.function.body)
        body = self.out.body
        prune(body)
        alignment = SWIZZLE_ALIGNMENT if producer else WIDEST_COPY
        shared_bytes = arena.place(body, Region.SHARED, alignment)
        scratch_bytes = arena.place(body, Region.SCRATCH, WIDEST_COPY)
        for statement in loops.walk(body):
            if isinstance(statement, loops.Reserve) and statement.memory.region is Region.SCRATCH:
                statement.base = instance * scratch_bytes
        return Routine(
            self.function.name,
            self.function.span,
            list(self.tensors.values()),
            self.function.dyn,
            {"thread": producer.block_thread if producer else self.thread, **blocks},
            body,
            self.threads + (WARPGROUP if producer else 0),
            shared_bytes,
            scratch_bytes,
            shared_alignment=alignment,
            tensor_maps=producer.tensor_maps if producer else [],
            is_dependent=self.function.target.has_dependent_launch,
        )

    def _start_producer(self) -> Producer | None:
        """Writes the producer's part of the kernel, if any loop has one."""
        pipelines = self._pipelines.by_producer
        if not pipelines:
            return None
        copier = _Copier(self.function, self.library, WARPGROUP, self.placement)
        copier.write_for(self)
        producer = Producer(self, copier, pipelines)
        producer.initialize()
        if self.function.target.has_dependent_launch:
            await_previous_kernel(self, prefetches=False)
        # The shuffle tells the assembler that a whole warp has one value.
        number = call("shuffle", self.number(div(producer.block_thread, WARPGROUP), I32), index(0))
        group = self.out.define(Var("group", 0, self.threads // WARPGROUP), number)
        producer.branch_off(group)
        if self.threads > WARPGROUP:
            self._warpgroup = self.out.define(
                Var("warpgroup", 0, self.threads // WARPGROUP - 1), group
            )
        for loop, ring in producer.rings.items():
            self._consumers[loop] = Consumer(self, ring)
            self.ring_memories.update(ring.memories)
        return producer

    def iterate(self, loop: ir.Loop, storages: Sequence[TileStorage]) -> None:
        """Writes a loop. A pipelined one waits for each step's streams before its product."""
        pipelines = self._pipelines.of_loop.get(loop)
        if not pipelines:
            super().iterate(loop, storages)
            return
        fetchers = [self._fetcher(pipeline) for pipeline in pipelines]
        if loop in self._consumers and self._pipelines.resident:
            self.out.do("barrier", self.type(I32))  # here, so that the loop itself needs none
        for fetcher in fetchers:
            fetcher.before_loop()
        with self.out.over(loop.var, unroll=1):
            for op in loop.body.ops:
                for fetcher in fetchers:
                    for number, step in enumerate(fetcher.pipeline.steps):
                        if step.product is op:
                            fetcher.before_step(number)
                if self._streamed.isdisjoint(op.made):
                    self.block(ir.Block([op]))
            for fetcher in fetchers:
                fetcher.after_steps()
            self.update_carries(loop, storages)
        for fetcher in fetchers:
            fetcher.after_loop()

    def _fetcher(self, pipeline: LoopPipeline) -> Fetcher:
        if pipeline.transport is Transport.PRODUCER:
            return self._consumers[pipeline.loop]
        is_async = pipeline.transport is Transport.ASYNC
        return AsyncFetcher(self, pipeline) if is_async else RegisterFetcher(self, pipeline)

    def materialize(self, op: ir.Compute) -> None:
        tile = op.result
        if tile not in self._pipelines.swizzled:
            super().materialize(op)
            return
        rows, columns = tile.shape
        shape = (self._pipelines.swizzled[tile], columns)  # sums of the further rows are never used
        memory = self.buffer(tile.name or "t", self._pipelines.resident[tile], shape).memory
        buffer = self.storage_of[tile] = SwizzledTile(memory, shape)
        with self.out.phase(source_line(op)):
            buffer.fill(self, rows, lambda *coords: self.compute(op, coords), tile.dtype)

    def compute(self, op: ir.Compute, coords: Coords) -> Expr:
        """An element. In `fast`, a product's result gets NVIDIA's quick `exp` and division."""
        if isinstance(op, ir.Map) and op.function in APPROXIMATIONS and op.result.dtype is F32:
            is_allowed = self._tier == "fast" and has_tensor_cores(self.function.target)
            if is_allowed and op.result in self.placement.product_results:
                args = (
                    self.element(x, ir.broadcast(coords, x.shape, index(0))) for x in op.operands
                )
                return APPROXIMATIONS[op.function](*args)
        return super().compute(op, coords)

    def resident_blocks(self) -> int:
        """How many blocks should share a core: several for one matrix product with few sums."""
        products = [op for op in self.fusion.producer.values() if isinstance(op, ir.MatMul)]
        arrays = {
            storage.array
            for storage in self.storage_of.values()
            if isinstance(storage, RegisterTile)
        }
        values = self._working_values + sum(math.prod(array.shape) for array in arrays)
        is_light = values <= _LIGHT_VALUES
        is_lone = len(products) == 1 and self._on_matrix_unit(products[0]) and not self._consumers
        return max(1, _LIGHT_THREADS // self.threads) if is_light and is_lone else 1

    def _enter_grid(self) -> tuple[dict[str, Var], Index]:
        """Defines the grid's variables, and returns the launch's own and the instance's number.

        A launch may have spare blocks, which leave at once, and may fold a tall grid into z.
        """
        function, out = self.function, self.out
        width, height = function.launch_grid
        x = Var("block_x", 0, width - 1) if width.is_constant else Var("block_x")
        is_tall = height.interval[1] > MAX_GRID_Y
        if height.is_constant and not is_tall:
            y = Var("block_y", 0, height - 1)
        else:
            y = Var("block_y", 0, MAX_GRID_Y**2 if height.interval[1] > 2**30 else 2**31 - 1)
        for block, extent in ((x, width), (y, height)):
            if not (extent.is_constant and block.high == extent - 1):
                with out.when(at_least(block, extent)):
                    out.add(loops.Return())
        if function.grid:
            first, *others = function.grid
            out.define(first, x.index)
            extents = function.grid_extents[:0:-1]
            for axis, position in zip(reversed(others), unflatten(y.index, extents), strict=True):
                out.define(axis, position)
        instance = flatten((y.index, x.index), (height, width))
        return {"block_x": x, "block_yz" if is_tall else "block_y": y}, instance

    def _on_matrix_unit(self, op: ir.MatMul) -> MatrixProduct | None:
        if grid := self._pipelines.on_warpgroups.get(op):
            consumer = next(each for loop, each in self._consumers.items() if op in loop.body.ops)
            return WarpgroupProduct(self, op, self._tier, grid, self._warpgroup, consumer)
        form = _MATRIX_PRODUCTS.get(self.function.target.matrix_unit)
        if form is None or form.wave != self.wave or self.sums_in_order(op):
            return None
        product = form(self, op, self._tier)
        return product if product.applies else None

    def allocate(self, tile: ir.Tile) -> TileStorage:
        """Reserves storage: shared memory in their own type, if only matrix units read `tile`."""
        # A product's result is better left in the registers from which the next product takes it.
        prefers_registers = (
            tile in self.placement.product_results and tile.space is not Space.SHARED
        )
        if tile in self.fusion.materialized and not prefers_registers:
            dtypes = {self._factor_type(tile, reader) for reader in self.fusion.readers[tile]}
            if len(dtypes) == 1 and (dtype := dtypes.pop()):
                return self.in_memory(tile, dtype)
        return super().allocate(tile)

    def _factor_type(self, tile: ir.Tile, reader: Reader) -> DType | None:
        """The type in which `reader` takes `tile`, if it is a matrix unit and `tile` a factor."""
        op = reader.root
        if not isinstance(op, ir.MatMul):
            return None
        # A path leaves out elementwise steps, so it alone does not show that this is a factor.
        if not any(reader.path == (None, op, n) and op.operands[n] is tile for n in (0, 1)):
            return None
        product = self._on_matrix_unit(op)
        if product is None:
            return None
        return product.factor_type(product.a if tile is op.operands[0] else product.b)

    def loop_result_storage(self, storage: TileStorage, result: ir.Tile) -> TileStorage:
        """Copies a spilled result to memory, so that its carry can stay in registers."""
        if not isinstance(storage, RegisterTile):
            return storage
        if result not in self.placement.in_memory:
            return replace(storage, tile=result)
        copy = self.in_memory(result, result.dtype)
        with self.out.phase():
            for coords in self.for_each_held(storage.layout, once=True):
                self.put(copy, coords, self.fetch(storage, coords))
        return copy

    def store(self, op: ir.Store) -> None:
        """Stores a tile. A reshaped one is stored from the registers that its source is in."""
        (tile,) = op.operands
        view = self.fusion.inline_producer(tile)
        if not (isinstance(view, ir.Reshape) and self.layout_for(view.operands[0]).is_fixed):
            super().store(op)
            return
        (source,) = view.operands
        with self.out.phase(source_line(op)):
            for coords in self.for_each_element(source):
                moved = unflatten(flatten(coords, source.shape), tile.shape)
                self.write(*self.locate(op.window, moved, tile), self.stored(source, coords))

    def uniform(self, value: Expr) -> Expr:
        if not self.function.target.checks_uniformity:
            return value
        word = value if value.type.dtype.size == 8 else value.bitcast(U32)
        agreed = reductions.shuffled("of_first_thread", self.out.let("own", word), self.thread)
        return self.out.let("agreed", agreed).bitcast(value.type.dtype)

    def combining_store(self, op: ir.CombiningStore) -> None:
        atomics.combining_store(self, op)

    def debug(self, op: ir.Print | ir.Assert) -> None:
        if isinstance(op, ir.Print):
            debugging.print_line(self, op)
        else:
            debugging.assertion(self, op)

    def sort(self, op: ir.Sort) -> None:
        self.storage_of[op.result] = sorts.sort(self, op)

    def lower_reduce_or_matmul(self, op: ir.Reduce | ir.Scan | ir.MatMul) -> None:
        if isinstance(op, ir.Reduce) and (matrix := column_reductions.transposed_source(self, op)):
            storage = column_reductions.reduce_columns(self, op, matrix)
        elif isinstance(op, ir.Reduce):
            storage = reductions.reduce(self, op)
        elif isinstance(op, ir.Scan):
            storage = scans.scan(self, op)
        else:
            storage = self._matmul(op)
        self.storage_of[op.result] = storage

    def _matmul(self, op: ir.MatMul) -> TileStorage:
        """Lowers a product in the first form that applies to it."""
        if self._tier == "fast" and self.function.target.has_byte_dot:
            if integers := Dp4aMatMul.of(self, op):
                return integers.lower()
        elif self._tier == "fast" and (grouped := FloatGroups.of(self, op)):
            return grouped.lower()
        if matrices := self._on_matrix_unit(op):
            if isinstance(matrices, TensorCores) and (dtype := matrices.narrow_type):
                if packed := PackedTensorCores.of(self, op, dtype):
                    self._working_values = DECODING_REGISTERS
                    return packed.lower()
            return matrices.lower(is_chained=self._is_chained)
        dots = MatVec(self, op)
        if dots.is_matrix_vector and not self.sums_in_order(op):
            return dots.lower()
        has_byte_dot = op.result.dtype.is_integer and self.function.target.has_byte_dot
        return (ByteDots if has_byte_dot else OuterProducts)(self, op).lower()

    def copy_to_carry(
        self, source: ir.Tile, carry: ir.Tile, storage: TileStorage, comment: str = ""
    ) -> None:
        """Sets a carry. With no test for its overhang, the old value need not outlive the new."""
        if isinstance(storage, RegisterTile) and storage.layout_is_fixed:
            if self.is_from_registers(source, storage.layout):
                with self.out.phase(comment):
                    for coords in self.for_each_held(storage.layout.with_overhang):
                        self.put(storage, coords, self.element(source, coords))
                return
        super().copy_to_carry(source, carry, storage, comment)

    def update_carries(self, loop: ir.Loop, storages: Sequence[TileStorage]) -> None:
        for carry, use in zip(loop.carries, loop.body.yields, strict=True):
            layout, is_fixed = self.layout_for(use.tile)
            if is_fixed:
                self.findings.carry_layouts[carry] = layout
        super().update_carries(loop, storages)
