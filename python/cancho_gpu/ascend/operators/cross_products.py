"""Cross products."""

from __future__ import annotations

from cancho_gpu import ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.positional import axis_at, broadcast, length, promoted
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant


@operator("LinalgCross")
def cross(x: Tensor, other: Tensor, dim: int, out: Out) -> Array:
    """`torch.linalg.cross`"""
    require(len(x.axes) == len(other.axes), "the tensors' ranks differ")
    axis = axis_at(x, dim)
    require(length(x, axis) == length(other, axis) == 3, f"dimension {dim} must have a length of 3")
    a, b = broadcast(*promoted(x, other))
    return ops.roll(a, axis, 2) * ops.roll(b, axis, 1) - ops.roll(a, axis, 1) * ops.roll(b, axis, 2)


variant("Cross", cross, dim=-1)
