"""The two factors of a product: their types, and copying blocks of them to shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index
from cancho_gpu.ir.loops import Condition, Expr, Memory
from cancho_gpu.ir.targets import Target
from cancho_gpu.ir.types import BF16, F16, F32, FP8_LARGEST, DType
from cancho_gpu.lower.simt.placement import MemoryTile
from cancho_gpu.lower.simt.staging import (
    Place,
    copy_alignment,
    copy_async,
    has_tensor_cores,
    write_rounded_run,
)
from cancho_gpu.lower.simt.threads import Threads
from cancho_gpu.lower.simt.wide_access import WIDEST_COPY

T = TypeVar("T")
Producers = Mapping[ir.Tile, ir.Compute]


def zero_filled_load(tile: ir.Tile, producers: Producers) -> ir.Load | None:
    """The load that `tile` is, if it has zeros for whatever is outside."""
    if not isinstance(load := producers.get(tile), ir.Load):
        return None
    fills = [producers[outside] for outside in load.operands]
    has_zeros = all(isinstance(f, ir.Fill) and repr(f.value) in ("0.0", "0") for f in fills)
    return load if has_zeros else None


def stored_type(tile: ir.Tile, producers: Producers) -> DType:
    """The narrowest type that holds a tile's values exactly."""
    load = zero_filled_load(tile, producers)
    stored = load.window.tensor.dtype if load else tile.dtype
    return stored if stored.is_storage_only else tile.dtype


def takes_bytes(target: Target, *stored: DType) -> bool:
    """Whether a matrix unit reads factors of the `stored` types as the bytes that they are."""
    return all(dtype in target.matrix_byte_types for dtype in stored)


def narrow_type(target: Target, tier: str, *stored: DType) -> DType | None:
    """The 16-bit type in which a matrix unit may multiply factors of the `stored` types."""
    if takes_bytes(target, *stored) or any(dtype.is_integer for dtype in stored):
        return None
    kinds = set(stored) - FP8_LARGEST.keys() or {F16}  # either 16-bit type holds any fp8 number
    if kinds in ({F16}, {BF16}):
        narrow = kinds.pop()
    elif tier != "fast":
        return None
    else:  # bf16 has f32's range, so it is the choice unless f16 values would lose by it
        narrow = F16 if kinds == {F16, F32} else BF16
    return narrow if narrow in target.matrix_types else None


def rows_from(top: Index, buffer: MemoryTile) -> Place:
    """The place of a block that starts at row `top` of `buffer`."""
    return lambda row, column: buffer.offset(top + row, column)


class Factor:
    """An operand of a product, seen as `[outer, k]` whichever way round its tile is."""

    def __init__(self, kernel: Threads, op: ir.MatMul, position: int) -> None:
        self.kernel = kernel
        self.tile = op.operands[position]
        self.k_is_last = op.transpose_b if position else not op.transpose_a
        self.outer, self.depth = self.arrange(*self.tile.shape)
        self._load = zero_filled_load(self.tile, kernel.fusion.producer)
        self.is_load = self._load is not None
        self.stored = stored_type(self.tile, kernel.fusion.producer)

    def arrange(self, outer: T, k: T) -> tuple[T, T]:
        """Puts a pair for `outer` and k in the order of the tile's axes, or back again."""
        return (outer, k) if self.k_is_last else (k, outer)

    def __call__(self, outer: Index, k: Index) -> Expr:
        return self.kernel.element(self.tile, self.arrange(outer, k))

    def can_copy_async(self, dtype: DType) -> bool:
        """Whether it is aligned 16-byte runs of a `dtype` tensor, none of them across an edge."""
        kernel, load = self.kernel, self._load
        if not (load and kernel.fusion.is_inline(self.tile)):
            return False
        return copy_alignment(kernel.function.target, load, dtype) == Condition()

    def copy(
        self, buffer: Memory, first: tuple[Index, Index], size: tuple[int, int], place: Place
    ) -> None:
        """Copies a block of `size` at `first` to `buffer`, padding with zeros.

        The copy is asynchronous if `can_copy_async` says so.
        """
        kernel, dtype = self.kernel, buffer.dtype
        shape, origin = self.arrange(*size), self.arrange(*first)
        needs_rounding = dtype in (F16, BF16) and self.stored is not dtype
        is_paired = self.tile.shape[1] % 2 == 0 and kernel.packed_run(self.tile) == 1
        if self._load and self.can_copy_async(dtype):
            copy_async(kernel, self._load, buffer, origin, shape, place)
        elif has_tensor_cores(kernel.function.target) and needs_rounding and is_paired:
            self._round_in_pairs(buffer, origin, shape, place)
        else:
            self._copy_elements(buffer, origin, shape, place)

    def stage(
        self, buffer: MemoryTile, first: tuple[Index, Index], size: tuple[int, int], top: Index
    ) -> None:
        """Copies a block of `size` at `first` to `buffer`, from row `top`, never asynchronously."""
        origin, shape = self.arrange(*first), self.arrange(*size)
        self._copy_elements(buffer.memory, origin, shape, rows_from(top, buffer))

    def _copy_elements(
        self, buffer: Memory, origin: tuple[Index, Index], shape: tuple[int, int], place: Place
    ) -> None:
        """Copies a block through registers."""
        kernel, dtype = self.kernel, buffer.dtype
        widest = max(WIDEST_COPY // dtype.size, kernel.packed_run(self.tile))
        run = math.gcd(widest, self.tile.shape[1], shape[1])
        for row, column in kernel.for_each_held(kernel.blocked(shape, run), once=True):
            value = kernel.element_or_zero(self.tile, (origin[0] + row, origin[1] + column))
            kernel.write(buffer, place(row, column), Condition(), value.convert(dtype.compute))

    def _round_in_pairs(
        self, buffer: Memory, origin: tuple[Index, Index], shape: tuple[int, int], place: Place
    ) -> None:
        """Copies a block to a 16-bit buffer, with one instruction to round each two values."""
        kernel = self.kernel
        run = math.gcd(WIDEST_COPY // buffer.dtype.size, self.tile.shape[1], shape[1])

        def run_at(row: Index, column: Index) -> Callable[[Index], Expr]:
            top, left = origin
            return lambda e: kernel.element_or_zero(self.tile, (top + row, left + column + e))

        layout = kernel.blocked((shape[0], shape[1] // run))
        for row, number in kernel.for_each_held(layout, once=True):
            column = number * run
            write_rounded_run(kernel, buffer, place(row, column), run, run_at(row, column))
