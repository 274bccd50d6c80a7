"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Mapping

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    as_array,
    with_axes,
)
from cancho_gpu.arrays.derivatives import differentiated_as, stop_gradient
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.convolution import window_length
from cancho_gpu.arrays.operations.shaping import PerAxis, edge_pair, fixed_int, per_axis, windows
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ops.precision import affine, cast_like, lowest, widened


@operator
def conv(
    x: Array,
    weight: Array,
    channel: str,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Convolves along the axes that both have besides `channel`, in any number of dimensions. The
    weight's own axis becomes `channel`"""
    sums = hlo.convolution(widened(x), weight, channel, stride, padding, dilation, groups)
    return cast_like(x, Array(affine(sums, None, bias)._node, as_array(x).axes))


@operator
def conv_transpose(
    x: Array,
    weight: Array,
    channel: str,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """The transpose of `conv`, which spreads each element over a window. As in PyTorch, the weight
    has all of x's channels, and its own axis has one group's"""
    wide, weight = widened(x), as_array(weight)
    spatial = [a for a in wide._axes_except(wide._checked_axis(channel)) if a in weight.axes]
    if len(extra := weight._axes_except(weight._checked_axis(channel), *spatial)) != 1:
        raise Refusal("axis", f"the weight {weight} must have just one axis that {wide} lacks")
    (own,) = extra
    options = zip(
        spatial,
        per_axis("stride", stride, spatial, 1),
        per_axis("padding", padding, spatial, 0),
        per_axis("output_padding", output_padding, spatial, 0),
        per_axis("dilation", dilation, spatial, 1),
        strict=True,
    )
    # Results that lie a stride apart meet the same taps. So each such phase is a plain convolution
    # with a part of the weight, and no product with an inserted zero is computed.
    phases, margins, cuts = {}, {}, {}
    for axis, step, edges, more, gap in options:
        low, high = edge_pair(edges)
        phases[f"{axis}''"] = step = fixed_int("a stride", step)
        span = (window_length(weight, axis) - 1) * fixed_int("a dilation", gap) + 1
        weight = hlo.pad(weight, 0, **{axis: (0, -span % step, gap - 1)})
        weight = hlo.reshape(weight, [axis], **{axis: None, f"{axis}''": step})
        margins[axis] = (span - 1) // step
        cuts[axis] = -low, fixed_int("output padding", more, 0) - high - (-span % step)
    group = {"'": fixed_int("groups", groups)}
    weight = hlo.reshape(hlo.reverse(weight, spatial), [channel], **group, **{channel: None})
    own_lengths = {own: weight.size(own) * groups} | phases
    weight = hlo.reshape(weight, ["'", own, *phases], **{own: None})
    sums = hlo.convolution(wide, weight, channel, padding=margins, groups=groups)
    sums = hlo.reshape(sums, [own], **own_lengths)
    for axis in spatial:
        sums = hlo.reshape(sums, [axis, f"{axis}''"], **{axis: None})
    sums = with_axes(hlo.pad(sums, 0, **cuts), [own if a == channel else a for a in wide.axes])
    return cast_like(x, Array(affine(sums, None, bias)._node, wide.axes))


def _greatest(x: Array, window: Mapping[str, int], *options: PerAxis) -> Array:
    return hlo.reduce_window(x, window, hlo.maximum, lowest(x), *options)


def _first_greatest(x: Array, window: Mapping[str, int], *options: PerAxis) -> Array:
    """The same, as just one element of each window: the first of equals has all the gradient."""
    within = [f"{axis}'" for axis in window]
    boxes = windows(x, window, 0, *options)
    is_inside = windows(with_axes(as_array(True), x._lengths), window, False, *options)
    greatest = stop_gradient(_greatest(x, window, *options))
    is_greatest = is_inside & ((boxes == greatest) | (boxes != boxes))
    count = math.prod(window.values())
    places = hlo.reshape(hlo.iota(place=count), **{axis: boxes.size(axis) for axis in within})
    first = hlo.reduce(hlo.select(is_greatest, places, count), within, hlo.minimum, count)
    is_first = with_axes(places, boxes._lengths) == first
    result: Array = hlo.reduce(hlo.select(is_first, boxes, 0), within, hlo.add, 0)
    return result


_pooled = differentiated_as(_greatest, _first_greatest)


@operator
def max_pool(
    x: Array,
    window: Mapping[str, int],
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Array:
    """The maximum over windows, such as `{"h": 2, "w": 2}`. By default they do not overlap"""
    strides = window if stride is None else stride
    return _pooled(as_array(x), window, strides, padding, dilation)


@operator
def avg_pool(
    x: Array, window: Mapping[str, int], stride: PerAxis | None = None, padding: PerAxis = 0
) -> Array:
    """The mean over windows, as for `max_pool`. Padding counts as zeros"""
    sums = hlo.reduce_window(
        widened(x), window, hlo.add, 0, window if stride is None else stride, padding
    )
    return cast_like(x, sums / math.prod(window.values()))
