"""Attention."""

from __future__ import annotations

import math

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    as_array,
    with_axes,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.ir.types import BOOL
from cancho_gpu.ops.precision import affine, cast_like, widened
from cancho_gpu.ops.probabilities import minus_max
from cancho_gpu.ops.products import matmul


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
    """softmax(q·k) v along `key`. `causal` names the queries' axis, whose last sees every key"""
    scores = matmul(widened(q), k, [over])
    if scale is None:
        scores = scores * hlo.rsqrt(as_array(as_array(q).size(over), scores._node.dtype))
    else:
        scores = scores * scale
    if mask is not None:
        is_bool = as_array(mask)._node.dtype is BOOL
        scores = hlo.select(mask, scores, -math.inf) if is_bool else affine(scores, None, mask)
    if causal is not None:
        keys, queries = (hlo.iota(**{a: scores.size(a)}) - scores.size(a) for a in (key, causal))
        scores = hlo.select(
            with_axes(keys, queries._lengths | keys._lengths) <= queries, scores, -math.inf
        )
    weights = hlo.exponential(minus_max(scores, [key], None))
    return cast_like(q, matmul(weights, v, [key]) / wide_sum(weights, [key]))
