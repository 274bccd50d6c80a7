"""Filling with one value."""

from __future__ import annotations

from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Outs, Scalar, Tensor
from cancho_gpu.ascend.positional import filled, reshaped, shape_of
from cancho_gpu.ascend.table import elementwise, operator
from cancho_gpu.ascend.variants import foreach, variant


@elementwise("InplaceFillScalar")
def fill(x: Out, value: Scalar) -> Array:
    """`Tensor.fill_`"""
    return filled(x.shape, value, x.dtype)


@operator("InplaceFillTensor")
def fill_from_tensor(x: Out, value: Tensor) -> Array:
    """`Tensor.fill_`, from a tensor of one element"""
    require(set(shape_of(value)) <= {1}, "`value` must have one element")
    return filled(x.shape, reshaped(value, ()), x.dtype)


variant("InplaceOne", fill, value=1)
variant("InplaceZero", fill, value=0)
foreach("ForeachZeroInplace", fill, x=Outs, value=0)
