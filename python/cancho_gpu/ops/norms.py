"""Normalisation layers."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Axes,
)
from cancho_gpu.arrays.derivatives import custom_vjp, is_zero, unless_zero
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.arrays.operations.shaping import fixed_int
from cancho_gpu.ops.precision import affine, cast_like, in_wide_floats, widened
from cancho_gpu.ops.reductions import deviations, mean

Pair = tuple[Array, Array]


def _scaled(x: Array, axes: Axes, eps: float | Array, centres: bool) -> Pair:
    """x over its root mean square, less its mean first if it `centres`; and that factor."""
    x = deviations(x, axes) if centres else x
    factor = hlo.rsqrt(mean(x * x, axes) + eps)
    return x * factor, factor


def _scaled_backward(
    cotangents: Pair, results: Pair, x: Array, axes: Axes, eps: float | Array, centres: bool
) -> tuple[Array, None, Array]:
    """The gradients of x and of `eps`. Each row needs only two sums, so it is one kernel."""
    (g, of_factor), (y, factor) = cotangents, results
    count = volume(x._lengths[axis] for axis in x._checked_axes(axes))
    along_y = wide_sum(unless_zero(g, g * y), axes)
    along_y = along_y if is_zero(of_factor) else along_y + of_factor * factor
    rest = (g - mean(g, axes) if centres else g) - unless_zero(along_y, y * (along_y / count))
    of_eps = along_y * factor * factor * -0.5
    return unless_zero(rest, rest * factor), None, unless_zero(along_y, of_eps)


_normalised = custom_vjp(_scaled, _scaled_backward)


def _standardised(x: Array, axes: Axes, eps: float | Array) -> Array:
    return _normalised(x, axes, eps, True)[0]


@operator
def rms_norm(x: Array, axes: Axes, weight: Array | None = None, eps: float | Array = 1e-5) -> Array:
    """Divides by the root mean square"""
    return in_wide_floats(x, lambda x: affine(_normalised(x, axes, eps, False)[0], weight, None))


@operator
def layer_norm(
    x: Array,
    axes: Axes,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float | Array = 1e-5,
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
    eps: float | Array = 1e-5,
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
    eps: float | Array = 1e-5,
) -> Array:
    """Normalises by stored statistics, for inference"""
    scale = affine(hlo.rsqrt(widened(variance) + eps), weight, None)
    return in_wide_floats(x, lambda x: affine((x - widened(mean)) * scale, None, bias))
