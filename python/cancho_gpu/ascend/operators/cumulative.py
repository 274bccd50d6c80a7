"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import DataType, Out, Tensor
from cancho_gpu.ascend.positional import length, named, type_of
from cancho_gpu.ascend.reducing import accumulable, along
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import in_place, variant
from cancho_gpu.ir.types import F32
from cancho_gpu.ops.precision import real


def _split_cumsum(x: Array, axis: str) -> Array:
    """Running sums that keep their digits where terms cancel, as PyTorch's do by summing in f64.
    Each term is split into a part on a grid so coarse that its sums are exact, and a small rest."""
    ceiling = ops.sum(abs(x), [axis]) * 4
    coarse = hlo.select(hlo.is_finite(ceiling * 2), (x + ceiling) - ceiling, 0)
    return ops.cumsum(coarse, axis) + ops.cumsum(x - coarse, axis)


@operator("Cumsum")
def cumsum(x: Tensor, dim: int, dtype: DataType, out: Out) -> Array:
    """`torch.cumsum`"""
    x, axis = along(accumulable(x, dtype), dim)
    return (_split_cumsum if type_of(x) is out.dtype is F32 else ops.cumsum)(x, axis)


@operator("Cumprod")
def cumprod(x: Tensor, dim: int, dtype: DataType, out: Out) -> Array:
    """`torch.cumprod`"""
    return ops.cumprod(*along(accumulable(x, dtype), dim))


variant("CumsumV2", cumsum)
in_place("InplaceCumprod", cumprod)


@operator("Logcumsumexp")
def logcumsumexp(x: Tensor, dim: int, out: Out) -> Array:
    """`torch.logcumsumexp`"""
    return ops.logcumsumexp(*along(real(x), dim))


def _records(running: Callable[[Array, str], Array], x: Array, dim: int) -> list[Array]:
    """The running extremes, and where each was last seen."""
    x, axis = along(x, dim)
    values = running(x, axis)
    is_record = (x == values) | ops.isnan(x)
    places = hlo.select(is_record, hlo.iota(**{axis: length(x, axis)}), 0)
    return [values, ops.cummax(places, axis)]


@operator("Cummax")
def cummax(x: Tensor, dim: int, values: Out, indices: Out | None) -> list[Array]:
    """`torch.cummax`"""
    return _records(ops.cummax, x, dim)


@operator("Cummin")
def cummin(x: Tensor, dim: int, values: Out, indices: Out | None) -> list[Array]:
    """`torch.cummin`"""
    return _records(ops.cummin, x, dim)


@operator("ExpSegsum")
def exp_segsum(x: Tensor, out: Out) -> Array:
    """`out[..., i, j]` is `exp(sum(x[..., j + 1 : i + 1]))`, or 0 above the diagonal"""
    x = named(real(x), "... i")
    terms = hlo.transpose(hlo.broadcast_in_dim(x, j=length(x, "i")), [*x.axes, "j"])
    return ops.tril(hlo.exponential(ops.cumsum(ops.tril(terms, "i", "j", -1), "i")), "i", "j")


@operator("ExpSegsumBackward")
def exp_segsum_backward(grad_out: Tensor, result: Tensor, grad_x: Out) -> Array:
    """The gradient of `ExpSegsum`, from its result"""
    require(grad_out.shape == result.shape, "`grad_out` and `result` must have one shape")
    terms = named(grad_out * result, "... i j")
    require(length(terms, "i") == length(terms, "j"), "`result` must be square")
    from_below = hlo.reverse(ops.cumsum(hlo.reverse(terms, "i"), "i"), "i")
    return ops.sum(ops.tril(from_below, "i", "j", -1), "j")
