"""Embeddings.

`weight` has a row for each id. An id that is out of range is refused.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Stored, StoredInOut, Tensor
from cancho_gpu.ascend.positional import filled, flattened, length, named, type_of
from cancho_gpu.ascend.selections import Selection, slices_at
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward
from cancho_gpu.ops.precision import widened


def _rows(weight: Array, ids: Array) -> Selection:
    return slices_at(named(weight, "rows width"), 0, ids)


@operator("Embedding")
def embedding(weight: Stored, ids: Tensor, out: Out) -> Array:
    """`torch.nn.functional.embedding`"""
    return _rows(weight, ids).read()


backward("EmbeddingDenseBackward", embedding, "grad_out ids grad_weight")


@operator("EmbeddingBag")
def embedding_bag(weight: Stored, ids: Tensor, offsets: Tensor, mode: int, out: Out) -> Array:
    """`torch.nn.functional.embedding_bag`. `mode` is 0 for the sum, 1 for the mean and 2 for the
    maximum"""
    require(mode in (0, 1, 2), f"`mode` is 0, 1 or 2, not {mode}")
    rows = named(widened(_rows(weight, named(ids, "id")).read()), "id width")
    count = length(rows, "id")
    starts = checked_indices(named(offsets, "bag"), count + 1)
    sizes = ops.diff(hlo.pad(starts, count, bag=(0, 1)), "bag")
    require_all((sizes >= 0) & (ops.sum(sizes, "bag") == count), "`offsets` must rise from 0")
    bags = ops.searchsorted(starts, hlo.iota(id=count), "bag", "right") - 1
    shape = length(starts, "bag"), length(rows, "width")
    initial = named(filled(shape, -math.inf if mode == 2 else 0, type_of(rows)), "bag width")
    pooled = hlo.scatter(initial, rows, "max" if mode == 2 else "add", bag=bags)
    if mode == 1:
        pooled /= hlo.convert(sizes, type_of(rows))
    return hlo.transpose(hlo.select(sizes > 0, pooled, 0), "bag width")


@operator("EmbeddingRenorm")
def embedding_renorm(weight: StoredInOut, ids: Tensor, max_norm: Double, p: float) -> Array:
    """`torch.embedding_renorm_`, for a `p` above 0"""
    require(p > 0, f"`p` must be above 0, not {p}")
    require(type_of(weight).is_float, f"`weight` holds floats, not {type_of(weight)}")
    selection = _rows(weight, flattened(ids))
    rows = named(widened(selection.read()), "id width")
    sizes = abs(rows)
    norms = ops.max(sizes, "width") if p == math.inf else ops.sum(sizes**p, "width") ** (1 / p)
    return selection.written(rows * hlo.select(norms > max_norm, max_norm / (norms + 1e-7), 1))
