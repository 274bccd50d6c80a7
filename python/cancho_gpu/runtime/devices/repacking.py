"""Moves weights from a file's order to a device's: the bits in a packed row, and rows in panels."""

from __future__ import annotations

import functools
import math

import numpy as np

from cancho_gpu import _native
from cancho_gpu.ir.index import index
from cancho_gpu.ir.packed import PackedType, Plane
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.types import U32, HostArray
from cancho_gpu.lower.layouts import Interleaved
from cancho_gpu.lower.packed import PackedRow, entry_position

_WORD_BITS = 32


def repacked(weights: Packed, layout: Interleaved | None) -> HostArray:
    """A packed matrix's rows as the words that kernels read, before any interleaving."""
    count = PackedRow(weights._type, weights.shape[-1], layout).words.offset
    words = np.empty((len(weights._parts[0]), count), np.uint32)
    _native.repack(words, *_source(weights, layout), 1, count * U32.size, 0)
    return words


def write_interleaved(
    to: _native.Buffer | HostArray, layout: Interleaved, rows: HostArray | Packed, first: int
) -> int:
    """Writes `rows` as rows `first` onwards of an interleaved matrix. Returns how many they are."""
    if isinstance(rows, Packed):
        (parts, rearrangement), size = _source(rows, layout), U32.size
    else:
        parts, rearrangement, size = [_row_bytes(rows)], None, rows.itemsize
    _native.repack(to, parts, rearrangement, layout.rows, layout.run * size, first)
    return len(parts[0])


def upload_interleaved(
    to: _native.Buffer, layout: Interleaved, rows: HostArray | Packed, first: int
) -> int:
    """`write_interleaved` for a buffer that is not the host's, through a copy of its panels."""
    if isinstance(rows, Packed):
        count = len(rows._parts[0])
        row_bytes = PackedRow(rows._type, rows.shape[-1], layout).words.offset * U32.size
    else:
        count, row_bytes = len(rows), rows[:1].nbytes
    skipped = first % layout.rows
    panels = np.empty(-(-(skipped + count) // layout.rows) * layout.rows * row_bytes, np.uint8)
    to.read((first - skipped) * row_bytes, panels)
    write_interleaved(panels, layout, rows, skipped)
    to.write((first - skipped) * row_bytes, panels)
    return count


def _row_bytes(array: HostArray) -> HostArray:
    flat = np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:]))
    return flat.view(np.uint8)


def _source(
    weights: Packed, layout: Interleaved | None
) -> tuple[list[HostArray], _native.Rearrangement]:
    """A packed matrix's arrays as rows of bytes, and what makes a device's row of those."""
    parts = weights._blocks()
    shapes = tuple(part.shape[1:] for part in parts)
    rearrangement = _rearrangement(weights._type, weights.shape[-1], shapes, layout)
    return list(map(_row_bytes, parts)), rearrangement


@functools.lru_cache(maxsize=64)
def _rearrangement(
    dtype: PackedType, columns: int, shapes: tuple[tuple[int, int], ...], layout: Interleaved | None
) -> _native.Rearrangement:
    """Where each bit of a device's row comes from. `shapes` are each array's blocks and their size.

    Any order of bits will do, and the fewer distances that a word's bits move, the faster.
    """
    row = PackedRow(dtype, columns, layout)
    part_words = [-(-blocks * size // U32.size) for blocks, size in shapes]
    sources = np.full(row.words.offset * _WORD_BITS, -1, np.int64)
    for (field, number), start in row.starts.items():
        plane, (blocks, size) = field.planes[number], shapes[field.part]
        block_starts = sum(part_words[: field.part]) * _WORD_BITS + 8 * size * np.arange(blocks)
        origins = np.add.outer(block_starts, plane.at).reshape(-1, 1)
        places = start.offset * _WORD_BITS + _places(plane, len(origins))[:, None]
        bits = np.arange(plane.bits)
        sources[places + bits] = origins + bits
    return _native.Rearrangement(sources)


def _places(plane: Plane, count: int) -> HostArray:
    """The first bit, within the plane's words, of each of its first `count` entries."""
    period = _first_places(plane)
    repeats, within = np.divmod(np.arange(count), len(period))
    return np.asarray(repeats * len(period) * plane.bits + period[within])


@functools.cache
def _first_places(plane: Plane) -> HostArray:
    """`_places` for the fewest blocks that fill whole words, after which they repeat."""
    count = math.lcm(len(plane.at), _WORD_BITS // plane.bits)
    positions = (entry_position(plane, index(entry)) for entry in range(count))
    return np.array(
        [
            _WORD_BITS * word.offset + shift.offset + 8 * byte.offset
            for word, shift, byte in positions
        ]
    )
