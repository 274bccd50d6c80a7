"""Compressed and deformable attention."""

from __future__ import annotations

import itertools

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.positional import length, named, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward


@operator("NsaCompress")
def block_means(x: Tensor, block_size: int, out: Out) -> Array:
    """The mean of each block of rows, for x `[row, feature]`"""
    x = named(x, "row feature")
    rows = length(x, "row")
    require(
        block_size > 0 and rows % block_size == 0, f"{rows} rows make no blocks of {block_size}"
    )
    return ops.mean(hlo.reshape(x, "row", block=rows // block_size, row=block_size), "row")


backward("NsaCompressGrad", block_means, "grad_out block_size grad_x")


def _neighbours(location: Array, size: Array) -> list[tuple[Array, Array]]:
    """The two pixels about a location from 0 to 1, each with its share, which is 0 outside."""
    last = hlo.convert(size - 1, type_of(location))
    place = location * (last + 1) - 0.5
    low = hlo.floor(place)
    return [
        (
            hlo.convert(ops.clip(pixel, 0, last), "i32"),
            hlo.select((pixel < 0) | (pixel > last), 0, share),
        )
        for pixel, share in ((low, low + 1 - place), (low + 1, place - low))
    ]


@operator("MultiScaleDeformableAttnFunction")
def deformable_attention(
    values: Tensor, sizes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, out: Out
) -> Array:
    """Sums bilinear samples of `values [batch, pixel, head, feature]` by
    `weights [batch, query, head, level, point]`. Each level has a height and width in `sizes`, and
    its first pixel in `starts`. `locations` gives each weight an x and a y, from 0 to 1"""
    values = named(values, "batch pixel head feature")
    locations = named(locations, "batch query head level point pair")
    pixels = length(values, "pixel")
    sizes = checked_indices(named(sizes, "level pair"), pixels + 1)
    require(length(sizes, "pair") == length(locations, "pair") == 2, "levels have two dimensions")
    starts = checked_indices(named(starts, "level"), pixels)
    height, width = (hlo.slice(sizes, pair=at) for at in (0, 1))
    is_inside = (height > 0) & (width > 0) & (height <= (pixels - starts) / width)
    require_all(is_inside, "a level is empty, or lies outside `values`")
    columns = _neighbours(hlo.slice(locations, pair=0), width)
    rows = _neighbours(hlo.slice(locations, pair=1), height)
    first, *others = (
        hlo.gather(values, pixel=row * width + column + starts) * (of_row * of_column)
        for (row, of_row), (column, of_column) in itertools.product(rows, columns)
    )
    weighted = sum(others, first) * named(weights, "batch query head level point")
    total = with_axes(ops.sum(weighted, "level point"), ["batch", "query", "head", "feature"])
    is_merged = len(out.shape) == 3
    return hlo.reshape(total, "head feature", feature=None) if is_merged else total


backward(
    "MultiScaleDeformableAttentionGrad",
    deformable_attention,
    "values sizes starts locations weights grad_out grad_values grad_locations grad_weights",
)
