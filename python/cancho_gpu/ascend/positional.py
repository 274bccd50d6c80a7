"""Arrays whose axes go by position, as the C API's do, over those whose axes go by name.

A tensor's axes are called `_1` for the last, `_2` for the one before, and so on, so that lining
them up by name aligns them on the right. A result's axes count by their order alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, Operand, as_array, element_type, view, with_axes
from cancho_gpu.arrays.lengths import as_index
from cancho_gpu.ascend.failures import require
from cancho_gpu.diagnostics import listed
from cancho_gpu.ir.index import index
from cancho_gpu.ir.types import I64, DType


def numbered_axes(rank: int) -> list[str]:
    return [f"_{number}" for number in range(rank, 0, -1)]


def numbered(x: Array) -> Array:
    """Names x's axes by their positions."""
    return Array(x._node, numbered_axes(len(x.axes)))


def named(x: Array, axes: str) -> Array:
    """Names x's axes, as in "n c h w". A "..." stands for any number, called `b2`, `b1`."""
    names = axes.split()
    spare = len(x.axes) - len(names) + ("..." in names)
    is_fit = spare >= 0 if "..." in names else spare == 0
    require(is_fit, f"a tensor of shape {listed(x.shape)} is not [{', '.join(names)}]")
    batch = " ".join(f"b{number}" for number in range(spare, 0, -1))
    return Array(x._node, axes.replace("...", batch).split())


def shape_of(x: Array) -> tuple[int, ...]:
    """x's shape. Only an elementwise operator meets a length that is not an `int`."""
    return cast(tuple[int, ...], x.shape)


def length(x: Array, axis: str) -> int:
    return cast(int, x.size(axis))


def type_of(x: Array) -> DType:
    return x._node.dtype


def axis_at(x: Array, dim: int) -> str:
    """The name of a dimension, which may count from the end."""
    rank = len(x.axes)
    require(-rank <= dim < rank, f"a tensor of shape {listed(x.shape)} has no dimension {dim}")
    return x.axes[dim]


def axes_at(x: Array, dims: Sequence[int] | None) -> list[str]:
    """The names of some dimensions. None, or no dimension, stands for all."""
    names = [axis_at(x, dim) for dim in dims] if dims else list(x.axes)
    require(len(set(names)) == len(names), f"{listed(dims or ())} names a dimension twice")
    return names


def reshaped(x: Array, shape: Sequence[int]) -> Array:
    """x's elements in row-major order, in another shape."""
    if x.shape == tuple(shape):
        return numbered(x)
    is_fit = math.prod(shape_of(x)) == math.prod(shape) and min(shape, default=0) >= 0
    require(is_fit, f"the shape {listed(x.shape)} cannot become {listed(shape)}")
    return hlo.reshape(x, **dict(zip(numbered_axes(len(shape)), shape, strict=True)))


def flattened(x: Array) -> Array:
    return reshaped(x, [math.prod(shape_of(x))])


def permuted(x: Array, dims: Sequence[int]) -> Array:
    require(len(dims) == len(x.axes), f"{listed(dims)} is no order of {len(x.axes)} dimensions")
    return numbered(with_axes(x, axes_at(x, dims)))


def expanded(x: Array, shape: Sequence[Any]) -> Array:
    """Broadcasts x to a shape, as NumPy does."""
    x = numbered(x)
    lengths = dict(zip(numbered_axes(len(shape)), map(as_index, shape), strict=True))
    if x._lengths == lengths:
        return x
    is_fit = all(a in lengths and n in (1, lengths[a]) for a, n in x._lengths.items())
    require(is_fit, f"the shape {listed(x.shape)} does not broadcast to {listed(shape)}")
    return view(x, lengths, {a: ({}, index(0)) for a, n in x._lengths.items() if n == 1})


def broadcast(*arrays: Array) -> list[Array]:
    """Broadcasts arrays to one shape, as NumPy does. Those of rank 0 stay so."""
    lengths: dict[str, Any] = {}
    for x in sorted(map(numbered, arrays), key=lambda x: -len(x.axes)):
        lengths |= {a: n for a, n in x._lengths.items() if lengths.get(a, 1) == 1}
    return [expanded(x, list(lengths.values())) if x.axes else x for x in arrays]


def promoted(*arrays: Array) -> list[Array]:
    """Converts arrays to one type: the widest float, where one of rank 0 counts only if no other
    is a float; or else an integer that holds them all."""
    floats = [x for x in arrays if type_of(x).is_float]
    if floats:
        deciding = [x for x in floats if x.axes] or floats
        dtype = max((type_of(x).compute for x in deciding), key=lambda each: each.size)
    elif arrays:
        common = np.result_type(*(x.dtype for x in arrays))
        dtype = I64 if common.kind == "f" else element_type(common)
    return [hlo.convert(x, dtype) for x in arrays]


def filled(shape: Sequence[int], value: Operand, dtype: DType) -> Array:
    """An array that has one value everywhere."""
    return expanded(hlo.convert(as_array(value, dtype), dtype), shape)


def fitted(x: Array, shape: Sequence[int], name: str) -> Array:
    """A result in the shape of the parameter `name`. They may differ only by lengths of 1."""
    found, wanted = ([n for n in map(as_index, each) if n != 1] for each in (x.shape, shape))
    require(found == wanted, f"`{name}` has the shape {listed(shape)}, but needs {listed(x.shape)}")
    if x._node.shape == tuple(map(as_index, shape)):
        return numbered(x)
    return hlo.reshape(x, **dict(zip(numbered_axes(len(shape)), shape, strict=True)))
