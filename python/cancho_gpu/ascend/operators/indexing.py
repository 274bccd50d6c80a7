"""Gathering and scattering.

An index that is out of range is refused. It may count from the end only where PyTorch's may. Of
several writes to one element, the last stays.

`Gather` and `Scatter` take two kinds of index. One with x's rank selects elements, as in
`torch.gather`. Any other selects whole slices along `dim`, as in `numpy.take`.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import (
    Double,
    InOuts,
    Out,
    Scalar,
    Stored,
    StoredInOut,
    Tensor,
    Tensors,
)
from cancho_gpu.ascend.positional import (
    axis_at,
    broadcast,
    expanded,
    filled,
    flattened,
    length,
    named,
    reshaped,
    shape_of,
    type_of,
)
from cancho_gpu.ascend.selections import (
    Selection,
    elements_at,
    elements_or_slices_at,
    slices_at,
    slices_at_tuples,
)
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, in_place, variant

_COMBINERS = ("set", "add", "multiply", "max", "min")


def _combiner(reduce: int) -> str:
    require(0 <= reduce < len(_COMBINERS), f"`reduce` is from 0 to 4, not {reduce}")
    return _COMBINERS[reduce]


def _vector(index: Array) -> Array:
    require(len(index.axes) <= 1, "the index must be a vector")
    return flattened(index)


@operator("Gather")
def gather(x: Stored, dim: int, index: Tensor, out: Out) -> Array:
    """`torch.gather` or `numpy.take`"""
    return elements_or_slices_at(x, dim, index).read()


variant("GatherV3", gather)
backward("GatherBackward", gather, "grad_out dim index grad_x")


@operator("GatherV2")
def batched_gather(x: Stored, batch_dims: int, dim: int, index: Tensor, out: Out) -> Array:
    """`numpy.take`, for each place in the first `batch_dims` dimensions of x and of the index"""
    return slices_at(x, dim, index, batch_dims=batch_dims).read()


@operator("IndexSelect")
def index_select(x: Stored, dim: int, index: Tensor, out: Out) -> Array:
    """`torch.index_select`"""
    return slices_at(x, dim, _vector(index)).read()


@operator("Index")
def subscript(x: Stored, indices: Tensors, out: Out) -> Array:
    """`x[i, j, ...]`, for tensors of integers"""
    return slices_at(x, 0, *indices, wraps=True).read()


@operator("GatherNd")
def gather_nd(x: Stored, indices: Tensor, out: Out) -> Array:
    """`x[i, j, ...]`, where `i, j, ...` lie along the last dimension of `indices`"""
    return slices_at_tuples(x, indices).read()


@operator("Take")
def take(x: Stored, index: Tensor, out: Out) -> Array:
    """`torch.take`"""
    return slices_at(flattened(x), 0, index, wraps=True).read()


@operator("TakeAlongDim")
def take_along_dim(x: Stored, index: Tensor, dim: int, out: Out) -> Array:
    """`torch.take_along_dim`"""
    require(len(index.axes) == len(x.axes), f"the index needs {len(x.axes)} dimensions")
    along = axis_at(x, dim)
    common = [m if n == 1 else n for n, m in zip(shape_of(x), shape_of(index), strict=True)]
    x, index = (
        expanded(
            each, [length(each, a) if a == along else common[at] for at, a in enumerate(x.axes)]
        )
        for each in (x, index)
    )
    return elements_at(x, dim, index).read()


@operator("Scatter")
def scatter(x: Stored, dim: int, index: Tensor, source: Stored, reduce: int, out: Out) -> Array:
    """x with `source` where `Gather` would read. `reduce` is 0 to replace, 1 to add, 2 to multiply,
    3 for the maximum and 4 for the minimum"""
    if len(index.axes) == len(x.axes) == len(source.axes):  # then the source may be the larger
        pairs = zip(source.axes, shape_of(index), strict=True)
        source = hlo.slice(source, **{a: (0, min(n, length(source, a))) for a, n in pairs})
    return elements_or_slices_at(x, dim, index).written(source, _combiner(reduce))


in_place("InplaceScatter", scatter)
in_place("InplaceScatterUpdate", variant("ScatterUpdate", scatter, dim=0, reduce=0))
variant("ScatterAdd TfScatterAdd", scatter, dim=0, reduce=1)
variant("ScatterMul", scatter, dim=0, reduce=2)
variant("ScatterMax", scatter, dim=0, reduce=3)
variant("ScatterMin", scatter, dim=0, reduce=4)


@operator("ScatterValue")
def scatter_value(x: Stored, dim: int, index: Tensor, value: Scalar, out: Out) -> Array:
    """x with `value` where `Gather` would read"""
    return elements_or_slices_at(x, dim, index).filled_with(value)


in_place("InplaceScatterValue", scatter_value)


@operator("ScatterList")
def scatter_list(
    x: InOuts, indices: Tensors, sources: Tensors, mask: Tensor | None, reduce: int
) -> list[Array]:
    """`InplaceScatter` along the first dimension of each member. `mask` must be null"""
    require(mask is None, "`mask` must be null")
    require(len(x) == len(indices) == len(sources), "the lists' lengths differ")
    return [
        elements_or_slices_at(each, 0, index).written(source, _combiner(reduce))
        for each, index, source in zip(x, indices, sources, strict=True)
    ]


@operator("ScatterNdUpdate")
def scatter_nd_update(x: Stored, indices: Tensor, source: Stored, out: Out) -> Array:
    """x with `source` where `GatherNd` would read"""
    return slices_at_tuples(x, indices).written(source)


@operator("ScatterNd")
def scatter_nd(indices: Tensor, source: Tensor, out: Out) -> Array:
    """Zeros, with `source` added where `GatherNd` would read"""
    return slices_at_tuples(filled(out.shape, 0, type_of(source)), indices).written(source, "add")


@operator("IndexAdd")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Double, out: Out) -> Array:
    """`torch.index_add`"""
    scaled = source * hlo.convert(alpha, type_of(source))
    return slices_at(x, dim, _vector(index)).written(scaled, "add")


@operator("IndexCopy")
def index_copy(x: Stored, dim: int, index: Tensor, source: Stored, out: Out) -> Array:
    """`torch.index_copy`"""
    return slices_at(x, dim, _vector(index)).written(source)


@operator("IndexFill")
def index_fill(x: Stored, dim: int, index: Tensor, value: Double, out: Out) -> Array:
    """`torch.index_fill`"""
    return slices_at(x, dim, _vector(index), wraps=True).filled_with(reshaped(value, ()))


variant("IndexAddV2", index_add)
in_place("InplaceIndexCopy", index_copy)
in_place("InplaceIndexFill", index_fill)
in_place("InplaceIndexFillTensor", variant("IndexFillTensor", index_fill, value=Tensor))


@operator("IndexPutImpl")
def index_put(
    x: StoredInOut, indices: Tensors, source: Stored, accumulate: bool, unsafe: bool
) -> Array:
    """`Tensor.index_put_`, for tensors of integers. They are checked even if `unsafe` is set"""
    selection = slices_at(x, 0, *indices, wraps=True)
    return selection.written(expanded(source, selection.shape), "add" if accumulate else "set")


@operator("Put")
def put(x: Stored, index: Tensor, source: Stored, accumulate: bool, out: Out) -> Array:
    """`torch.put`"""
    selection = slices_at(flattened(x), 0, flattened(index), wraps=True)
    result = selection.written(flattened(source), "add" if accumulate else "set")
    return reshaped(result, shape_of(x))


in_place("InplacePut", put)


def _ranks(mask: Array, room: int, name: str) -> tuple[Array, Array]:
    """For each element of a mask, in one row: how many before it are set, or -1 if it is not. And
    the count of all that are set, for which the tensor `name` must have `room`."""
    require(not type_of(mask).is_float, f"a mask holds bool or integers, not {type_of(mask)}")
    is_set = hlo.convert(flattened(mask), "bool")
    ones = hlo.convert(is_set, "i32")
    count = ops.sum(ones, ones.axes)
    require_all(count <= room, f"the mask selects more than the {room} elements of `{name}`")
    return hlo.select(is_set, ops.cumsum(ones, ones.axes[0]) - 1, -1), count


@operator("MaskedSelect")
def masked_select(x: Stored, mask: Tensor, out: Out, count: Out) -> tuple[Array, Array]:
    """`torch.masked_select`, followed by zeros, and the count of the elements selected"""
    shape = max(map(shape_of, broadcast(x, mask)), key=len)
    room = math.prod(out.shape)
    ranks, total = _ranks(expanded(mask, shape), room, "out")
    zeros = named(filled([room], 0, type_of(x)), "place")
    return hlo.scatter(zeros, flattened(expanded(x, shape)), place=ranks), total


@operator("MaskedScatter")
def masked_scatter(x: Stored, mask: Tensor, source: Stored, out: Out) -> Array:
    """`Tensor.masked_scatter`"""
    require(type_of(source) == type_of(x), "x and `source` must have one type")
    source = named(flattened(source), "place")
    ranks, _ = _ranks(expanded(mask, x.shape), length(source, "place"), "source")
    taken = hlo.gather(source, place=ranks) if length(source, "place") else 0
    return reshaped(hlo.select(ranks >= 0, taken, flattened(x)), shape_of(x))


in_place("InplaceMaskedScatter", masked_scatter)


def _slots(cache: Array, slots: Array, rank: int) -> Selection:
    """The rows of a cache, which has blocks if its rank is one more than that of the rows."""
    if len(cache.axes) != rank + 1:
        return slices_at(cache, 0, _vector(slots))
    blocks, block_size = shape_of(named(cache, "blocks block_size ..."))[:2]
    slots = checked_indices(_vector(slots), blocks * block_size)
    return slices_at(cache, 0, slots // block_size, slots % block_size)


@operator("ScatterPaCache")
def scatter_cache(rows: Stored, cache: StoredInOut, slots: Tensor) -> Array:
    """Writes rows to their slots in a cache, which is [slots, ...] or [blocks, block size, ...]"""
    return _slots(cache, slots, len(rows.axes)).written(rows)


@operator("ScatterPaKvCache")
def scatter_kv_cache(
    key: Stored, value: Stored, key_cache: StoredInOut, value_cache: StoredInOut, slots: Tensor
) -> tuple[Array, Array]:
    """`ScatterPaCache` for keys and for values"""
    return scatter_cache(key, key_cache, slots), scatter_cache(value, value_cache, slots)


@operator("GatherPaKvCache")
def gather_kv_cache(
    key_cache: Stored, value_cache: Stored, slots: Tensor, key: Out, value: Out
) -> tuple[Array, Array]:
    """Reads the rows that `ScatterPaKvCache` would write"""
    return (
        _slots(key_cache, slots, len(key.shape)).read(),
        _slots(value_cache, slots, len(value.shape)).read(),
    )
