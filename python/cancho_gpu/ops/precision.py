"""Converts operands to the type that they are computed in, and results back."""

from __future__ import annotations

import math
from collections.abc import Callable

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    with_axes,
)
from cancho_gpu.arrays.operations.elementwise import sort_keys
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import BOOL, F32, F64, I32


def widened(x: Operand) -> Array:
    """Converts floats to the type that they are computed in."""
    if not (dtype := (x := as_array(x))._node.dtype).is_float:
        raise Refusal("type", f"it takes floats, not {x}")
    return hlo.convert(x, dtype.compute)


def cast_like(x: Operand, result: Array) -> Array:
    """Rounds a result to x's type, and puts it in x's order if it has the same axes."""
    x = as_array(x)
    result = hlo.convert(result, x._node.dtype)
    return with_axes(result, x.axes) if {*x.axes} == {*result.axes} else result


def in_wide_floats(x: Array, function: Callable[[Array], Array]) -> Array:
    return cast_like(x, function(widened(x)))


def scale_for_squares(size: Array) -> Array:
    """A power of two, times which numbers up to `size` have a sum of squares that is in range."""
    edge, factor = (2.0**400, 2.0**600) if size._node.dtype is F64 else (2.0**40, 2.0**88)
    one = as_array(1, size._node.dtype)
    return hlo.select(size > edge, 1 / factor, hlo.select(size < 1 / edge, factor, one))


def lowest(x: Array) -> float:
    dtype = x._node.dtype
    return -math.inf if dtype.is_float else dtype.lowest


def affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * hlo.convert(weight, x._node.dtype)
    return x if bias is None else hlo.add(x, hlo.convert(bias, x._node.dtype))


def highest(x: Array) -> float:
    dtype = x._node.dtype
    return math.inf if dtype.is_float else True if dtype is BOOL else dtype.highest


def countable(x: Operand) -> Array:
    """Converts bool to i32, and leaves numbers."""
    x = as_array(x)
    return hlo.convert(x, I32) if x._node.dtype is BOOL else x


def real(x: Operand) -> Array:
    """Converts integers and bool to f32, and leaves floats."""
    x = as_array(x)
    return x if x._node.dtype.is_float else hlo.convert(x, F32)


def rank_keys(x: Operand, *, is_falling: bool = False) -> Array:
    """Integers that rise as x rises, or as it falls. Either way NaN has the greatest."""
    x = as_array(x)
    if not is_falling:
        return sort_keys(x)
    return sort_keys(-x) if x._node.dtype.is_float else ~sort_keys(x)
