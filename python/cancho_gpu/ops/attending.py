"""Attention, as flash attention wherever its kernels can take it."""

from __future__ import annotations

import functools
import math
import numbers

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, Operand, as_array, map_op, with_axes
from cancho_gpu.arrays.autodiff.transforms import vjp
from cancho_gpu.arrays.derivatives import custom_vjp, differentiated_as, stop_gradient
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.ir.types import BOOL, F64
from cancho_gpu.ops.flash_attention import FlashAttention
from cancho_gpu.ops.precision import cast_like, widened
from cancho_gpu.ops.products import matmul

_WIDEST = 1024  # of a head that the kernels hold in their tiles


@operator
def attention(
    q: Array,
    k: Array,
    v: Array,
    key: str,
    over: str,
    mask: Array | None = None,
    causal: str | None = None,
    scale: float | None = None,
) -> Array:
    """softmax(q·k) v along `key`, in linear memory. `causal` names the queries' axis, whose last
    sees every key. A query that sees none gives 0"""
    q, k, v = map(as_array, (q, k, v))
    if mask is not None and (mask := as_array(mask))._node.dtype is not BOOL:
        mask = hlo.convert(mask, widened(q)._node.dtype)
    # Recording the plain form checks the axes, and gives the result's order.
    scores = _scores(q, k, mask, key, over, causal, scale)
    plain = cast_like(q, _weighted(scores, v, key))
    factor: Operand = scale
    queries = q
    if scale is not None and not isinstance(scale, numbers.Real):
        if not {*as_array(scale).axes} <= {*q._axes_except(over)}:
            return plain
        queries, factor = widened(q) * scale, 1.0
    if not (flash := _as_flash(queries, k, v, scores, key, over, causal, factor)):
        return plain
    if queries._node.dtype is not F64:
        k, v = (hlo.convert(x, "f32") if x._node.dtype is F64 else x for x in (k, v))
    y, _ = custom_vjp(FlashAttention.forward, _backward)(flash, queries, k, v, mask)
    return with_axes(hlo.convert(y, q._node.dtype), plain.axes)


def _scores(
    q: Array, k: Array, mask: Array | None, key: str, over: str, causal: str | None, scale: Operand
) -> Array:
    """All the scores, with -inf for the keys that a query does not see."""
    scores = matmul(widened(q), k, [over])
    if scale is None:
        scale = hlo.rsqrt(as_array(q.size(over), scores._node.dtype))
    scores = scores * scale
    if mask is not None:
        scores = hlo.select(mask, scores, -math.inf) if mask._node.dtype is BOOL else scores + mask
    if causal is not None:
        keys, queries = (hlo.iota(**{a: scores.size(a)}) - scores.size(a) for a in (key, causal))
        is_seen = with_axes(keys, queries._lengths | keys._lengths) <= queries
        scores = hlo.select(is_seen, scores, -math.inf)
    return scores


def _weighted(scores: Array, v: Array, key: str) -> Array:
    """softmax(scores) v, or 0 where every score is -inf."""
    peak = hlo.reduce(stop_gradient(scores), [key], functools.partial(map_op, "max"), -math.inf)
    weights = hlo.exponential(scores - hlo.select(peak == -math.inf, 0, peak))
    total = wide_sum(weights, [key])
    return matmul(weights, v, [key]) / hlo.select(total == 0, 1, total)


def _as_flash(
    q: Array,
    k: Array,
    v: Array,
    scores: Array,
    key: str,
    over: str,
    causal: str | None,
    scale: float | None,
) -> FlashAttention | None:
    """The attention for the kernels, if a head's widths are fixed and no axis has two roles."""
    others = {axis: scores._lengths[axis] for axis in scores._axes_except(key)}
    heads = {axis: n for axis, n in others.items() if axis in k.axes or axis in v.axes}
    rows = {axis: others[axis] for axis in sorted(others, key=lambda a: a == causal)}
    rows = {axis: n for axis, n in rows.items() if axis not in heads}
    features = {axis: v._lengths[axis] for axis in v._axes_except(*scores.axes)}
    widths = q._lengths[over], volume(features.values())
    if not all(n.is_constant and 0 < n.offset <= _WIDEST for n in widths):
        return None
    if key in q.axes or key not in k.axes or over in scores.axes or causal not in (None, *rows):
        return None
    if 0 in scores._node.shape or not all(x._node.dtype.is_float for x in (k, v)):
        return None
    keys, depth = {key: k._lengths[key]}, {over: widths[0]}
    scale = widths[0].offset ** -0.5 if scale is None else float(scale)
    return FlashAttention(heads, rows, keys, depth, features, causal is not None, scale)


def _plain_gradients(
    q: Array, k: Array, v: Array, mask: Array | None, dy: Array, flash: FlashAttention
) -> tuple[Array, ...]:
    """What `FlashAttention.backward` gives, and the mask's gradient, by way of all the scores."""
    (key,), (over,) = flash.key, flash.over
    causal = [*flash.rows][-1] if flash.is_causal else None

    def plain(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        return _weighted(_scores(q, k, mask, key, over, causal, flash.scale), v, key)

    groups = (flash.rows, flash.over), (flash.key, flash.over), (flash.key, flash.features)
    operands = [
        with_axes(hlo.convert(x, dy._node.dtype), {**flash.heads, **a, **b})
        for x, (a, b) in zip((q, k, v), groups, strict=True)
    ]
    gradients: tuple[Array, ...] = vjp(plain, *operands, mask)[1](dy)
    return gradients


def _backward(
    cotangents: tuple[Array, Array],
    results: tuple[Array, Array],
    flash: FlashAttention,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
) -> tuple[Array | None, ...]:
    """The gradients. That of a mask needs all the scores, but is computed only if it is used."""
    dy, _ = cotangents

    def plain(q: Array, k: Array, v: Array, mask: Array | None, *more: Array) -> tuple[Array, ...]:
        return _plain_gradients(q, k, v, mask, more[-1], flash)[:3]

    dq, dk, dv = differentiated_as(flash.backward, plain)(q, k, v, mask, *results, dy)
    if mask is None or mask._node.dtype is BOOL:
        return None, dq, dk, dv
    return None, dq, dk, dv, _plain_gradients(q, k, v, mask, dy, flash)[3]
