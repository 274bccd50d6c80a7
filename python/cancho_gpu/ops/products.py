"""Matrix products."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Axes,
    as_array,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.ops.precision import affine


@operator
def matmul(a: Array, b: Array, over: Axes, bias: Array | None = None) -> Array:
    """The product summed `over`; other shared axes are batches. Weights may be packed, and axes
    in any order"""
    a, b = as_array(a), as_array(b)
    batch = [axis for axis in a._axes_except(*a._checked_axes(over)) if axis in b.axes]
    sums = hlo.dot_general(a, b, over, batch, a._node.dtype.compute)
    return hlo.convert(affine(sums, None, bias), a._node.dtype)
