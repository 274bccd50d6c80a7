"""Running sums, products and extremes."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    as_array,
)
from cancho_gpu.arrays.custom_call import library
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.indexing import call_on_rows
from cancho_gpu.ir.types import BOOL, I32
from cancho_gpu.ops.precision import cast_like


@operator
def cumsum(x: Array, axis: str) -> Array:
    """Running sums"""
    x = as_array(x)
    wide = hlo.convert(x, I32 if x._node.dtype is BOOL else x._node.dtype.compute)
    sums = call_on_rows(
        library("running_sum", T=wide._node.dtype, W=256), wide, x._checked_axis(axis)
    )
    return sums if x._node.dtype is BOOL else cast_like(x, sums)
