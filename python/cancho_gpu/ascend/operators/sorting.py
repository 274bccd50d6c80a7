"""Sorting, ranks and searching.

NaN is the greatest value. Every sort is stable and every top-k is in order, which satisfies either
value of `stable` and of `is_sorted`.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, Operand
from cancho_gpu.arrays.operations.sorting import first_in_order, take_along
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Scalar, Tensor
from cancho_gpu.ascend.positional import flattened, length, named, promoted, shape_of
from cancho_gpu.ascend.reducing import along, kept, require_elements
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.ops.precision import widened


@operator("Sort")
def sort(
    x: Tensor, dim: int, descending: bool, stable: bool, values: Out, indices: Out | None
) -> list[Array]:
    """`torch.sort`"""
    x, axis = along(x, dim)
    order = hlo.argsort(x, axis, descending)
    return [take_along(x, axis, order), order]


variant("Argsort", sort, values=None, indices=Out)


@operator("Topk")
def top_k(
    x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool, values: Out, indices: Out | None
) -> list[Array]:
    """`torch.topk`"""
    x, axis = along(x, dim)
    require(0 <= k <= length(x, axis), f"{length(x, axis)} elements have no top {k}")
    order = first_in_order(x, axis, k, largest)
    return [take_along(x, axis, order), order]


def _at_rank(x: Array, axis: str, rank: Operand, keep_dim: bool) -> list[Array]:
    """The element that sorting would put at `rank` in each row, and where it is."""
    require_elements(x, [axis])
    place = hlo.gather(hlo.argsort(x, axis), **{axis: rank})
    return [kept(each, x, [axis], keep_dim) for each in (hlo.gather(x, **{axis: place}), place)]


@operator("Kthvalue")
def kth_value(x: Tensor, k: int, dim: int, keep_dim: bool, out: Out) -> Array:
    """The values of `torch.kthvalue`"""
    x, axis = along(x, dim)
    require(1 <= k <= length(x, axis), f"`k` is from 1 to {length(x, axis)}, not {k}")
    return _at_rank(x, axis, k - 1, keep_dim)[0]


@operator("MedianDim")
def median(x: Tensor, dim: int, keep_dim: bool, values: Out, indices: Out | None) -> list[Array]:
    """`torch.median` along a dimension"""
    x, axis = along(x, dim)
    count, numbers = length(x, axis), ops.sum(~ops.isnan(x), [axis])
    return _at_rank(x, axis, hlo.select(numbers < count, numbers, (count - 1) // 2), keep_dim)


variant("Median", median, indices=None)


@operator("NanMedianDim")
def nanmedian(x: Tensor, dim: int, keep_dim: bool, values: Out, indices: Out | None) -> list[Array]:
    """`torch.nanmedian` along a dimension"""
    x, axis = along(x, dim)
    numbers = ops.sum(~ops.isnan(x), [axis])
    return _at_rank(x, axis, (hlo.select(numbers > 0, numbers, length(x, axis)) - 1) // 2, keep_dim)


@operator("NanMedian")
def nanmedian_of_all(x: Tensor, out: Out) -> Array:
    """`torch.nanmedian`"""
    return nanmedian(flattened(x), 0, False, out, None)[0]


@operator("Quantile")
def quantile(x: Tensor, q: float, dim: int, keep_dim: bool, out: Out) -> Array:
    """`torch.quantile`, with linear interpolation"""
    require(0 <= q <= 1, f"`q` is from 0 to 1, not {q}")
    x, axis = along(widened(x), dim)
    require_elements(x, [axis])
    ordered, last = hlo.sort(x, axis), length(x, axis) - 1
    ranks = math.floor(q * last), math.ceil(q * last), last
    below, above, greatest = (hlo.slice(ordered, **{axis: rank}) for rank in ranks)
    between = ops.lerp(below, above, q * last - ranks[0])
    return kept(hlo.select(ops.isnan(greatest), greatest, between), x, [axis], keep_dim)


@operator("Mode")
def mode(x: Tensor, dim: int, keep_dim: bool, out: Out) -> Array:
    """The values of `torch.mode`: the least of the most frequent"""
    x, axis = along(x, dim)
    require_elements(x, [axis])
    ordered = hlo.sort(x, axis)
    equals_before = hlo.iota(**{axis: length(x, axis)}) - ops.searchsorted(ordered, ordered, axis)
    return kept(hlo.gather(ordered, **{axis: ops.argmax(equals_before, axis)}), x, [axis], keep_dim)


@operator("SearchSorted")
def search_sorted(boundaries: Tensor, x: Tensor, right: bool, out: Out) -> Array:
    """`torch.searchsorted`"""
    boundaries, x = promoted(named(boundaries, "... boundary"), x)
    if len(boundaries.axes) > 1:
        is_fit = shape_of(boundaries)[:-1] == shape_of(x)[:-1]
        require(is_fit, "`boundaries` and `x` may differ only in their last dimensions")
        x = named(x, "... value")
    return ops.searchsorted(boundaries, x, "boundary", "right" if right else "left")


variant("SearchSorteds", search_sorted, x=Scalar)
variant("Bucketize", search_sorted, "x boundaries right out")
