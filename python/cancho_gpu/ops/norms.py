"""Normalisation layers."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Axes,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.shaping import fixed_int
from cancho_gpu.ops.precision import affine, cast_like, in_wide_floats, widened
from cancho_gpu.ops.reductions import deviations, mean


def _standardised(x: Array, axes: Axes, eps: float) -> Array:
    centred = deviations(x, axes)
    return centred * hlo.rsqrt(mean(centred * centred, axes) + eps)


@operator
def rms_norm(x: Array, axes: Axes, weight: Array | None = None, eps: float = 1e-5) -> Array:
    """Divides by the root mean square"""
    return in_wide_floats(x, lambda x: affine(x * hlo.rsqrt(mean(x * x, axes) + eps), weight, None))


@operator
def layer_norm(
    x: Array, axes: Axes, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Normalises to mean 0 and variance 1"""
    return in_wide_floats(x, lambda x: affine(_standardised(x, axes, eps), weight, bias))


@operator
def group_norm(
    x: Array,
    channel: str,
    groups: int,
    along: Axes = (),
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """Applies `layer_norm` over each group of channels, and the axes `along`"""
    wide = widened(x)
    split = hlo.reshape(wide, [channel], **{"'": fixed_int("groups", groups), channel: None})
    normal = _standardised(split, [channel, *wide._checked_axes(along)], eps)
    return cast_like(
        x, affine(hlo.reshape(normal, ["'", channel], **{channel: None}), weight, bias)
    )


@operator
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """Normalises by stored statistics, for inference"""
    scale = affine(hlo.rsqrt(widened(variance) + eps), weight, None)
    return in_wide_floats(x, lambda x: affine((x - widened(mean)) * scale, None, bias))
