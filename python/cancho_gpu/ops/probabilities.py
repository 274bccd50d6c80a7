"""Softmax, its logarithms, and the loss that is built on them."""

from __future__ import annotations

import math

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Axes,
    as_array,
    map_op,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.ir.types import I32
from cancho_gpu.ops.precision import cast_like, widened


def minus_max(x: Array, axes: Axes, mask: Array | None) -> Array:
    """Masked logits less their maximum. That may ignore a NaN, which spreads through the sum."""
    x = widened(x) if mask is None else hlo.select(mask, widened(x), -math.inf)
    result: Array = x - hlo.reduce(x, axes, lambda a, b: map_op("max", a, b), -math.inf)
    return result


@operator
def softmax(x: Array, axes: Axes, mask: Array | None = None) -> Array:
    """The softmax over `axes`, of the elements where `mask` is true"""
    weights = hlo.exponential(minus_max(x, axes, mask))
    return cast_like(x, weights * (1 / wide_sum(weights, axes)))


@operator
def log_softmax(x: Array, axes: Axes, mask: Array | None = None) -> Array:
    """The logarithm of `softmax`"""
    shifted = minus_max(x, axes, mask)
    return cast_like(x, shifted - hlo.log(wide_sum(hlo.exponential(shifted), axes)))


@operator
def logsumexp(x: Array, axes: Axes) -> Array:
    """log Σ eˣ, with no overflow"""
    wide = widened(x)
    peak = hlo.reduce(wide, axes, lambda a, b: map_op("max", a, b), -math.inf)
    peak = hlo.select(hlo.is_finite(peak), peak, 0)
    return cast_like(x, hlo.log(wide_sum(hlo.exponential(wide - peak), axes)) + peak)


@operator
def cross_entropy(logits: Array, targets: Array, axis: str, ignore: int = -100) -> Array:
    """The loss at each target, which is a class or a distribution; 0 at `ignore`, NaN out
    of range"""
    shifted = minus_max(logits, [axis], None)
    targets = as_array(targets)
    log_sum = hlo.log(wide_sum(hlo.exponential(shifted), [axis]))
    if targets._node.dtype.is_float:
        return cast_like(logits, wide_sum((log_sum - shifted) * widened(targets), [axis]))
    targets = map_op("cast", targets, dtype=I32)
    loss = log_sum - hlo.gather(shifted, **{axis: targets})
    loss = hlo.select((targets >= 0) & (targets < shifted.size(axis)), loss, math.nan)
    return cast_like(logits, hlo.select(targets == ignore, 0, loss))
