"""Reductions.

A null or empty `dim` stands for every dimension. The input is first converted to `dtype`, unless
that is `ACL_DT_UNDEFINED`.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.kinds import DataType, Ints, Out, Tensor
from cancho_gpu.ascend.positional import type_of
from cancho_gpu.ascend.reducing import (
    Reduction,
    accumulable,
    along,
    kept,
    reduced,
    require_elements,
)
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.ops.precision import real


@operator("ReduceSum")
def reduce_sum(x: Tensor, dim: Ints | None, keep_dim: bool, dtype: DataType, out: Out) -> Array:
    """`torch.sum`"""
    return reduced(ops.sum, accumulable(x, dtype), dim, keep_dim)


variant("Sum", reduce_sum, dim=None, keep_dim=False)


@operator("Mean")
def mean(x: Tensor, dim: Ints | None, keep_dim: bool, dtype: DataType, out: Out) -> Array:
    """`torch.mean`"""
    return reduced(ops.mean, accumulable(x, dtype), dim, keep_dim)


variant("MeanV2", mean)


@operator("Prod")
def prod(x: Tensor, dim: Ints | None, keep_dim: bool, dtype: DataType, out: Out) -> Array:
    """The product of the elements along `dim`"""
    return reduced(ops.prod, accumulable(x, dtype), dim, keep_dim)


@operator("ProdDim")
def prod_dim(x: Tensor, dim: int, keep_dim: bool, dtype: DataType, out: Out) -> Array:
    """`torch.prod`"""
    return prod(x, (dim,), keep_dim, dtype, out)


@operator("Nansum")
def nansum(x: Tensor, dim: Ints | None, keep_dim: bool, dtype: DataType, out: Out) -> Array:
    """`torch.nansum`"""
    x = hlo.select(ops.isnan(x), 0, x) if type_of(x).is_float else x
    return reduce_sum(x, dim, keep_dim, dtype, out)


variant("ReduceNansum", nansum)


@operator("Nanmean")
def nanmean(x: Tensor, dim: Ints | None, keep_dim: bool, dtype: DataType, out: Out) -> Array:
    """`torch.nanmean`"""
    total = real(nansum(x, dim, keep_dim, dtype, out))
    return total / hlo.convert(reduced(ops.sum, ~ops.isnan(x), dim, keep_dim), type_of(total))


@operator("ReduceLogSum")
def reduce_log_sum(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out) -> Array:
    """The logarithm of the sum"""
    return hlo.log(reduced(ops.sum, real(x), dim, keep_dim))


@operator("LogSumExp")
def logsumexp(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out) -> Array:
    """`torch.logsumexp`"""
    return reduced(ops.logsumexp, real(x), dim, keep_dim)


@operator("All")
def all_true(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out) -> Array:
    """`torch.all`"""
    return reduced(ops.all, x, dim, keep_dim)


@operator("Any")
def any_true(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out) -> Array:
    """`torch.any`"""
    return reduced(ops.any, x, dim, keep_dim)


@operator("CountNonzero")
def count_nonzero(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out) -> Array:
    """`torch.count_nonzero`"""
    return reduced(ops.sum, hlo.convert(x, "bool"), dim, keep_dim)


def _of_some(extreme: Reduction) -> Reduction:
    """The reduction, refused where it would have no element to choose."""

    def checked(x: Array, axes: list[str]) -> Array:
        require_elements(x, axes)
        return extreme(x, axes)

    return checked


@operator("Amax")
def amax(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out) -> Array:
    """`torch.amax`"""
    return reduced(_of_some(ops.max), x, dim, keep_dim)


@operator("Amin")
def amin(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out) -> Array:
    """`torch.amin`"""
    return reduced(_of_some(ops.min), x, dim, keep_dim)


@operator("Aminmax")
def aminmax(x: Tensor, dim: Ints | None, keep_dim: bool, least: Out, greatest: Out) -> list[Array]:
    """`Amin` and `Amax`"""
    return [amin(x, dim, keep_dim, least), amax(x, dim, keep_dim, greatest)]


@operator("AminmaxDim")
def aminmax_dim(x: Tensor, dim: int, keep_dim: bool, least: Out, greatest: Out) -> list[Array]:
    """`torch.aminmax`"""
    return aminmax(x, (dim,), keep_dim, least, greatest)


variant("Max MaxV2", amax, dim=None, keep_dim=False)
variant("Min", amin, dim=None, keep_dim=False)
variant("AminmaxAll", aminmax, dim=None, keep_dim=False)


@operator("ArgMax")
def argmax(x: Tensor, dim: int, keep_dim: bool, out: Out) -> Array:
    """`torch.argmax`"""
    x, axis = along(x, dim)
    require_elements(x, [axis])
    return kept(ops.argmax(x, axis), x, [axis], keep_dim)


@operator("ArgMin")
def argmin(x: Tensor, dim: int, keep_dim: bool, out: Out) -> Array:
    """`torch.argmin`"""
    x, axis = along(x, dim)
    require_elements(x, [axis])
    return kept(ops.argmin(x, axis), x, [axis], keep_dim)


@operator("MaxDim")
def max_dim(x: Tensor, dim: int, keep_dim: bool, values: Out, indices: Out | None) -> list[Array]:
    """`torch.max` along a dimension"""
    return [amax(x, (dim,), keep_dim, values), argmax(x, dim, keep_dim, values)]


@operator("MinDim")
def min_dim(x: Tensor, dim: int, keep_dim: bool, values: Out, indices: Out | None) -> list[Array]:
    """`torch.min` along a dimension"""
    return [amin(x, (dim,), keep_dim, values), argmin(x, dim, keep_dim, values)]
