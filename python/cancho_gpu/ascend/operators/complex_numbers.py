"""Complex numbers.

They are real tensors whose last dimension holds the real and the imaginary part.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.positional import broadcast, promoted
from cancho_gpu.ascend.table import operator


def parts_of(x: Array) -> list[Array]:
    require(x.shape[-1:] == (2,), "the last dimension must have length 2")
    return [hlo.slice(x, **{x.axes[-1]: part}) for part in (0, 1)]


@operator("Complex")
def from_parts(real: Tensor, imaginary: Tensor, out: Out) -> Array:
    """`torch.complex`"""
    real, imaginary = broadcast(*promoted(real, imaginary))
    return hlo.transpose(ops.stack([real, imaginary], "part"), [*real.axes, "part"])


@operator("Polar")
def from_polar(magnitude: Tensor, angle: Tensor, out: Out) -> Array:
    """`torch.polar`"""
    magnitude, angle = broadcast(*promoted(magnitude, angle))
    return from_parts(magnitude * hlo.cosine(angle), magnitude * hlo.sine(angle), out)


@operator("Real")
def real_part(x: Tensor, out: Out) -> Array:
    """`torch.real`"""
    return parts_of(x)[0]


@operator("AngleV2")
def angle_of(x: Tensor, out: Out) -> Array:
    """`torch.angle`"""
    real, imaginary = parts_of(x)
    return hlo.atan2(imaginary, real)
