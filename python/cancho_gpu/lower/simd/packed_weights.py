"""Low-bit weights as a product reads them: a vector of rows at a time, each from its own words."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index, cdiv, div, flatten, index, mod
from cancho_gpu.ir.loops import Address, Call, Expr, Type
from cancho_gpu.ir.packed import Field, PackedType, of_dequant
from cancho_gpu.ir.types import U32
from cancho_gpu.lower import layouts
from cancho_gpu.lower.layouts import Interleaved
from cancho_gpu.lower.packed import Decoder, PackedRow, RowWords, has_zeros_outside, packed_factor
from cancho_gpu.lower.simd.transposes import transpose_into
from cancho_gpu.lower.simd.vectors import AxisRange, Vectors

_LINE_BYTES = 64
_STAGED_DEPTH = 1024


class PackedWeights(ABC):
    """The right factor of a product, where that is low-bit weights."""

    is_byte_interleaved = True
    lies_in_panels = False  # in its tensor, or else `stage` makes them
    reads_edges = False  # its decoder is right beyond a ragged edge too
    max_depth: int | None = None  # that one `stage` may cover

    def __init__(self, kernel: Vectors, dtype: PackedType, k: int) -> None:
        self.kernel, self.dtype = kernel, dtype
        self.run = math.gcd(32, k)  # the steps of k to unroll, so that every shift is a constant

    def starts_at_multiple_of(self, steps: int) -> bool:
        """Whether the product's first step of k is known to be such a step of the weights' rows."""
        return False

    @abstractmethod
    def stage(self, columns: AxisRange, steps: AxisRange) -> None:
        """Prepares a block of the weights, before its decoders or prefetches are asked for."""

    @abstractmethod
    def decoder(self, k: Index, column: Index) -> Decoder: ...

    @abstractmethod
    def prefetch_codes(self, k: Index, column: Index, primitive: str, lead: int = 0) -> None:
        """Prefetches as many bytes as a run of one vector has, at least `lead` steps on."""

    @abstractmethod
    def prefetch_factors(self, steps: AxisRange, column: Index, primitive: str) -> None:
        """Prefetches as many scales and offsets as `steps` of one vector have."""

    def prefetch(self, k: Index, column: Index, primitive: str) -> None:
        self.prefetch_codes(k, column, primitive)
        self.prefetch_factors(AxisRange(k, self.run), column, primitive)


def packed_weights(kernel: Vectors, op: ir.MatMul) -> PackedWeights | None:
    """The right factor of `op` as packed weights, if a product can read it so."""
    producer = packed_factor(kernel.fusion, op)
    if not isinstance(producer, ir.Dequant):
        return _PackedTensor(kernel, producer) if producer else None
    codes = kernel.fusion.inline_producer(producer.operands[0])
    if (
        isinstance(codes, ir.Load)
        and not kernel.sums_in_order(op)  # this form multiplies the scale by the gain first
        and producer.group % 16 == 0
        and _STAGED_DEPTH % producer.group == 0
    ):
        return _Dequantised(kernel, producer, codes)
    return None


class _PackedTensor(PackedWeights):
    """A tensor of a packed type."""

    lies_in_panels = True

    def __init__(self, kernel: Vectors, load: ir.Load) -> None:
        assert isinstance(load.window.tensor.dtype, PackedType)
        super().__init__(kernel, load.window.tensor.dtype, load.result.shape[1])
        layout = kernel.weights[load.window.tensor.name]
        assert layout
        self._load, self._layout = load, layout
        self.reads_edges = has_zeros_outside(kernel.fusion, load)

    def starts_at_multiple_of(self, steps: int) -> bool:
        return self._load.window.offsets[-1].is_multiple_of(steps)

    def stage(self, columns: AxisRange, steps: AxisRange) -> None:
        self._width = columns.length

    def decoder(self, k: Index, column: Index) -> Decoder:
        return self.kernel.decoder(self._load, (column, k))

    def prefetch_codes(self, k: Index, column: Index, primitive: str, lead: int = 0) -> None:
        """Past the end of a row, it goes on in the same panel of the next block of columns."""
        code, length, rows = self.dtype.code, self._load.window.tensor.shape[-1], self._layout.rows
        words = self.kernel.isa.prefetch_bytes // U32.size // rows
        lead = max(lead, words * code.values_per_word(code.planes[0]))
        wraps = div(self._load.window.offsets[-1] + k + lead, length)
        for number, plane in enumerate(code.planes):
            steps_per_word = code.values_per_word(plane)
            rest = self._block_words - cdiv(length, steps_per_word) * rows
            ahead = wraps * rest + lead // steps_per_word * rows
            self._prefetch(code, number, AxisRange(k, self.run), column, primitive, ahead)

    def prefetch_factors(self, steps: AxisRange, column: Index, primitive: str) -> None:
        """Their planes are short, so it fetches those of the next block of columns."""
        for field in self.dtype.fields[1:]:
            for number in range(len(field.planes)):
                self._prefetch(field, number, steps, column, primitive, self._block_words)

    @property
    def _block_words(self) -> Index:
        """The words of the block of columns that was staged, in whole panels."""
        row = PackedRow(self.dtype, self._load.window.tensor.shape[-1], self._layout)
        return row.words * (self._width + -self._width % self._layout.rows)

    def _prefetch(
        self, field: Field, plane: int, steps: AxisRange, column: Index, primitive: str, by: Index
    ) -> None:
        """Prefetches what lies `by` words after the entries that `steps` have in a plane."""
        kernel, window = self.kernel, self._load.window
        first = kernel.in_first_lane(column)
        row = mod(window.offsets[-2] + first, _LINE_BYTES // U32.size)
        if row.is_constant and row != 0:
            return  # the vector before this one shares its lines
        decoders = [self.decoder(steps.start + part, first) for part in range(0, steps.length, 4)]
        for offset in dict.fromkeys(decoder.address(field, plane) for decoder in decoders):
            kernel.out.do(primitive, Type(U32), Address(kernel.tensors[window.tensor], offset + by))


class _Dequantised(PackedWeights):
    """A `dequant_*` of row-major codes. Each block is turned into a panel, still packed."""

    max_depth = _STAGED_DEPTH

    def __init__(self, kernel: Vectors, op: ir.Dequant, codes: ir.Load) -> None:
        super().__init__(kernel, of_dequant(op.scheme.code, op.group), op.result.shape[1])
        self._op, self._codes = op, codes
        self.is_byte_interleaved = op.scheme.codes_per_byte == 1

    def stage(self, columns: AxisRange, steps: AxisRange) -> None:
        kernel, op = self.kernel, self._op
        self._columns, self._steps = columns, steps
        first, width = columns
        k_first, depth = steps
        self._layout = layout = Interleaved(width + -width % kernel.lanes, 1)
        self._row = row = PackedRow(self.dtype, depth, layout)
        self._panel = kernel.buffer("words", U32, (row.words.offset * layout.rows,)).memory
        scales = row.starts[self.dtype.scales[0], 0]

        def place(word: Index, column: Index) -> Index:
            return layouts.offset(layout, (column, word), (index(0), row.words))

        def codes(word: Index, column: Index) -> Expr:
            byte = div(k_first, op.scheme.codes_per_byte) + kernel.in_first_lane(word) * 4
            load = self._codes
            memory, offset, _ = kernel.locate(load.window, (first + column, byte), load.result)
            at = Address(memory, offset)
            if (count := kernel.lane.high + 1) == kernel.lanes:
                return Call(kernel.type(U32), "load", (at,))
            return Call(kernel.type(U32), "load_part", (at, index(0), count))

        def scale(group: Index, column: Index) -> Expr:
            group_scale = kernel.group_scale(op, first + column, div(k_first, op.group) + group)
            return group_scale * kernel.element(op.operands[2], (first + column,))

        transpose_into(kernel, self._panel, place, (scales.offset, width), codes)
        groups = (depth // op.group, width)
        transpose_into(kernel, self._panel, lambda g, c: place(scales + g, c), groups, scale)

    def decoder(self, k: Index, column: Index) -> Decoder:
        number = column - self._columns.start
        words = RowWords(
            self.dtype,
            self._panel,
            self._layout,
            self._row,
            number,
            is_byte_interleaved=self.is_byte_interleaved,
        )
        return Decoder(self.kernel, words, k - self._steps.start)

    def prefetch_factors(self, steps: AxisRange, column: Index, primitive: str) -> None:
        pass  # they come with the codes

    def prefetch_codes(self, k: Index, column: Index, primitive: str, lead: int = 0) -> None:
        """Prefetches the next block's rows, front to back."""
        kernel = self.kernel
        first, width = self._columns
        if kernel.in_first_lane(column) != first:
            return
        for tile in self._op.operands[:2]:
            load = kernel.fusion.inline_producer(tile)
            if not isinstance(load, ir.Load):
                continue
            tensor = load.window.tensor
            sharing = self._op.result.shape[1] // tile.shape[1]  # the weights to an element
            next_block = load.window.position((first + width, index(0)), tile.shape)
            start = flatten(next_block, tensor.shape) + div(k * width, sharing)
            count = max(1, self.run * width // sharing)
            for done in range(0, count, _LINE_BYTES // tensor.dtype.size):
                ahead = Address(kernel.tensors[tensor], start + done)
                kernel.out.do("prefetch_far", Type(tensor.dtype), ahead)
