"""How a kernel's results are cut into tiles, and the ways in which an attempt to write it ends."""

from __future__ import annotations

from dataclasses import dataclass

from cancho_gpu.arrays.graph import Node
from cancho_gpu.arrays.lengths import Lengths
from cancho_gpu.ir.index import Index

MAX_WHOLE_AXIS = 16_384  # an axis of a fixed length up to this can lie in one tile
CHUNK = 256  # the extent of a tile along a longer axis
_FEW_TILES = 3


class NeedsMaterializing(Exception):  # noqa: N818 - it is no error
    """Ends an attempt to write a kernel: it can be written once `node` is in memory."""

    def __init__(self, node: Node) -> None:
        self.node = node


class NeedsRetiling(Exception):  # noqa: N818
    """Ends an attempt to write a kernel: it must be written again with `tiling`."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling


class NotRectangular(Exception):  # noqa: N818
    """The elements that a reduction's lane reads are not a box, so no `load` can fetch them."""


def is_fixed_within(length: Index, limit: int = MAX_WHOLE_AXIS) -> bool:
    """Whether a length is known when compiling, and is at most `limit`."""
    return length.is_constant and length.offset <= limit


@dataclass(frozen=True)
class Tiling:
    """The constraints on a kernel's tile shape that earlier attempts have found.

    Each retry changes a field in one direction only, so the retries end. Finding a product starts
    them afresh, once.
    """

    row_axes_skipped: int = 0  # how many axes were tried for the rows, and would not do
    max_rows: int = MAX_WHOLE_AXIS
    max_columns: int = MAX_WHOLE_AXIS
    has_matmul: bool = False
    loops_columns: bool = False  # so that a row's reductions are done once, and not by each tile

    def axes(self, shape: Lengths) -> tuple[int | None, int | None]:
        """The axes that a tile's rows and columns run along. Axes of length 1 are passed over."""
        axes = [axis for axis, length in enumerate(shape) if length != 1][::-1]
        return next(iter(axes[1 + self.row_axes_skipped :]), None), next(iter(axes), None)

    def widths(self, rows: Index, columns: Index, size: Index, *, is_gpu: bool) -> tuple[int, int]:
        """The tile's shape, given the lengths of its two axes, and the size of a result."""
        if self.has_matmul:
            tile_rows = tile_columns = 64 if is_gpu else 128
            if is_fixed_within(size, _FEW_TILES * tile_rows * tile_columns):
                tile_rows = 64  # or some threads would have nothing to do
            tile_columns = 8 if is_gpu and is_fixed_within(rows, 4) else tile_columns
        else:
            tile_columns = columns.offset if is_fixed_within(columns) else CHUNK
            elements = 1024 if is_gpu or not is_fixed_within(columns) else 4096
            tile_rows = max(1, elements // tile_columns)
        tile_rows = min(tile_rows, self.max_rows)
        tile_columns = min(tile_columns, self.max_columns)
        return (
            rows.offset if is_fixed_within(rows, tile_rows) else tile_rows,
            columns.offset if is_fixed_within(columns, tile_columns) else tile_columns,
        )
