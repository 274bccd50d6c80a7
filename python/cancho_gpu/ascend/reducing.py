"""What the operators that reduce, accumulate or sort have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.positional import axes_at, axis_at, length, reshaped, type_of
from cancho_gpu.ir.types import I64, DType

Reduction = Callable[[Array, list[str]], Array]


def with_an_axis(x: Array) -> Array:
    """x, or a vector of one element if it has rank 0. So, as in PyTorch, it has a dimension 0."""
    return x if x.axes else reshaped(x, [1])


def along(x: Array, dim: int) -> tuple[Array, str]:
    """x with at least one axis, and the name of a dimension."""
    x = with_an_axis(x)
    return x, axis_at(x, dim)


def kept(result: Array, x: Array, axes: Sequence[str], keep_dim: bool) -> Array:
    """A reduction of x, with the reduced axes back at a length of 1 if `keep_dim`."""
    result = hlo.transpose(result, [axis for axis in x.axes if axis not in axes])
    if not keep_dim:
        return result
    return reshaped(result, [1 if axis in axes else length(x, axis) for axis in x.axes])


def reduced(reduction: Reduction, x: Array, dims: Sequence[int] | None, keep_dim: bool) -> Array:
    x = with_an_axis(x)
    axes = axes_at(x, dims)
    return kept(reduction(x, axes), x, axes, keep_dim)


def require_elements(x: Array, axes: Sequence[str]) -> None:
    require(all(length(x, axis) for axis in axes), "it cannot reduce a dimension of length 0")


def accumulable(x: Array, dtype: DType | None) -> Array:
    """x rounded to `dtype`, in the type that it accumulates in. By default integers become i64."""
    if dtype is None:
        return x if type_of(x).is_float else hlo.convert(x, I64)
    return hlo.convert(hlo.convert(x, dtype), dtype.compute)
