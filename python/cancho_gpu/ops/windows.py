"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Mapping

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    as_array,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.shaping import PerAxis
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
def max_pool(
    x: Array,
    window: Mapping[str, int],
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Array:
    """The maximum over windows, such as `{"h": 2, "w": 2}`. By default they do not overlap"""
    strides = window if stride is None else stride
    return hlo.reduce_window(
        x, window, hlo.maximum, lowest(as_array(x)), strides, padding, dilation
    )


@operator
def avg_pool(
    x: Array, window: Mapping[str, int], stride: PerAxis | None = None, padding: PerAxis = 0
) -> Array:
    """The mean over windows, as for `max_pool`. Padding counts as zeros"""
    sums = hlo.reduce_window(
        widened(x), window, hlo.add, 0, window if stride is None else stride, padding
    )
    return cast_like(x, sums / math.prod(window.values()))
