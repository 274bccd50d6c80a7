"""Statistics, and norms of vectors.

A variance divides by the count less `correction`, or less 1 where there is no such parameter.
"""

from __future__ import annotations

import functools
import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, as_array
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import DataType, FixedScalar, Ints, Out, Tensor, Tensors
from cancho_gpu.ascend.positional import axis_at, filled, flattened, named, type_of
from cancho_gpu.ascend.reducing import accumulable, reduced
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import in_place, variant
from cancho_gpu.ir.types import I32
from cancho_gpu.ops.precision import real, widened


@operator("VarCorrection")
def var(x: Tensor, dim: Ints | None, correction: int, keep_dim: bool, out: Out) -> Array:
    """`torch.var`"""
    return reduced(functools.partial(ops.var, ddof=correction), x, dim, keep_dim)


variant("Var", var, correction=1)


@operator("VarMean")
def var_mean(x: Tensor, dim: Ints | None, keep_dim: bool, out: Out, mean: Out) -> list[Array]:
    """`torch.var_mean`"""
    return [var(x, dim, 1, keep_dim, out), reduced(ops.mean, x, dim, keep_dim)]


@operator("StdMeanCorrection")
def std_mean(
    x: Tensor, dim: Ints | None, correction: int, keep_dim: bool, out: Out, mean: Out
) -> list[Array]:
    """`torch.std_mean`"""
    std = functools.partial(ops.std, ddof=correction)
    return [reduced(each, x, dim, keep_dim) for each in (std, ops.mean)]


variant("Std", std_mean, correction=1, mean=None)


@operator("LinalgVectorNorm")
def vector_norm(
    x: Tensor, p: float, dim: Ints | None, keep_dim: bool, dtype: DataType, out: Out
) -> Array:
    """`torch.linalg.vector_norm`"""
    return reduced(functools.partial(ops.vector_norm, p=p), accumulable(x, dtype), dim, keep_dim)


variant("Norm", vector_norm, dtype=None)


@operator("ForeachNorm")
def foreach_norm(x: Tensors, p: FixedScalar, out: Out) -> Array:
    """A vector with the norm of each member"""
    require(x, "`x` has no member")
    norms = [hlo.convert(ops.vector_norm(each, each.axes, p), out.dtype) for each in x]
    return ops.stack(norms, "member")


@operator("Renorm")
def renorm(x: Tensor, p: float, dim: int, max_norm: float, out: Out) -> Array:
    """`torch.renorm`"""
    require(p > 0 and max_norm >= 0, "`p` must be positive, and `max_norm` not negative")
    require(len(x.axes) >= 2, "`x` needs at least 2 dimensions")
    norms = ops.vector_norm(widened(x), x._axes_except(axis_at(x, dim)), p)
    return x * hlo.select(norms > max_norm, max_norm / (norms + 1e-7), 1)


in_place("InplaceRenorm", renorm)


def _counts(places: Array, bins: int) -> Array:
    """How often each place from 0 to below `bins` occurs. Others are not counted."""
    places = named(flattened(places), "element")
    zeros = named(filled([bins], 0, I32), "bin")
    return hlo.scatter(zeros, ops.ones_like(places), "add", bin=places)


@operator("Bincount")
def bincount(x: Tensor, classes: int, out: Out) -> Array:
    """How often each integer from 0 to below `classes` occurs. No other may"""
    require(classes >= 0, f"there cannot be {classes} classes")
    return _counts(checked_indices(x, classes), classes)


@operator("Histc")
def histc(x: Tensor, bins: int, low: FixedScalar, high: FixedScalar, out: Out) -> Array:
    """`torch.histc`. If the ends are equal, they are those of x"""
    require(bins > 0, f"there cannot be {bins} bins")
    require(low <= high and math.isfinite(high - low), f"there are no bins from {low} to {high}")
    x = real(x)
    first, last = as_array(low, type_of(x)), as_array(high, type_of(x))
    if low == high and 0 not in x.shape:
        require_all(hlo.is_finite(x), "the range of `x` is not finite")
        first, last = ops.min(x, x.axes), ops.max(x, x.axes)
        margin = hlo.convert(first == last, type_of(x))
        first, last = first - margin, last + margin
    places = hlo.minimum(hlo.convert((x - first) * bins / (last - first), I32), bins - 1)
    return _counts(hlo.select((x >= first) & (x <= last), places, -1), bins)
