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
from cancho_gpu.arrays.derivatives import custom_vjp, stop_gradient, unless_zero
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.ir.types import I32
from cancho_gpu.ops.precision import cast_like, widened


def _masked(x: Array, mask: Array | None) -> Array:
    return widened(x) if mask is None else hlo.select(mask, widened(x), -math.inf)


def _peak(x: Array, axes: Axes) -> Array:
    """The maximum, as a shift on which no result depends. A NaN that it ignores spreads anyway."""
    peak: Array = hlo.reduce(x, axes, lambda a, b: map_op("max", a, b), -math.inf)
    return stop_gradient(peak)


def _minus_max(x: Array, axes: Axes) -> Array:
    return x - _peak(x, axes)


def _shares(x: Array, axes: Axes) -> Array:
    weights = hlo.exponential(_minus_max(x, axes))
    return weights * (1 / wide_sum(weights, axes))


def _log_shares(x: Array, axes: Axes) -> Array:
    shifted = _minus_max(x, axes)
    return shifted - hlo.log(wide_sum(hlo.exponential(shifted), axes))


def _less_shares(terms: Array, shares: Array, axes: Axes) -> Array:
    """Each of the terms less its share of their sum, which is the form of both gradients."""
    total = wide_sum(terms, axes)
    return terms - unless_zero(total, shares * total)


_softmax = custom_vjp(_shares, lambda g, y, x, axes: _less_shares(unless_zero(g, g * y), y, axes))
_log_softmax = custom_vjp(
    _log_shares, lambda g, y, x, axes: _less_shares(g, hlo.exponential(y), axes)
)


@operator
def softmax(x: Array, axes: Axes, mask: Array | None = None) -> Array:
    """The softmax over `axes`, of the elements where `mask` is true"""
    return cast_like(x, _softmax(_masked(x, mask), axes))


@operator
def log_softmax(x: Array, axes: Axes, mask: Array | None = None) -> Array:
    """The logarithm of `softmax`"""
    return cast_like(x, _log_softmax(_masked(x, mask), axes))


@operator
def logsumexp(x: Array, axes: Axes) -> Array:
    """log Σ eˣ, with no overflow"""
    wide = widened(x)
    peak = _peak(wide, axes)
    peak = hlo.select(hlo.is_finite(peak), peak, 0)
    return cast_like(x, hlo.log(wide_sum(hlo.exponential(wide - peak), axes)) + peak)


@operator
def cross_entropy(logits: Array, targets: Array, axis: str, ignore: int = -100) -> Array:
    """The loss at each target, which is a class or a distribution; 0 at `ignore`, NaN out
    of range"""
    shifted = _minus_max(widened(logits), [axis])
    targets = as_array(targets)
    log_sum = hlo.log(wide_sum(hlo.exponential(shifted), [axis]))
    if targets._node.dtype.is_float:
        return cast_like(logits, wide_sum((log_sum - shifted) * widened(targets), [axis]))
    targets = map_op("cast", targets, dtype=I32)
    loss = log_sum - hlo.gather(shifted, **{axis: targets})
    loss = hlo.select((targets >= 0) & (targets < shifted.size(axis)), loss, math.nan)
    return cast_like(logits, hlo.select(targets == ignore, 0, loss))
