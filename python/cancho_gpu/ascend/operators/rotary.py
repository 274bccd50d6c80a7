"""Rotary embeddings.

`cos` and `sin` broadcast to the tensor that is rotated. `mode` 0 pairs the two halves of its last
dimension, and 1 pairs neighbours.
"""

from __future__ import annotations

from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.positional import axis_at, expanded
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.ops.embeddings import quarter_turn


@operator("RotaryPositionEmbedding")
def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: int, out: Out) -> Array:
    """`x * cos + y * sin`, where y has `(-b, a)` for each pair `(a, b)` of x"""
    require(mode in (0, 1), f"`mode` is 0 or 1, not {mode}")
    turned = quarter_turn(x, axis_at(x, -1), interleaved=mode == 1)
    return x * expanded(cos, x.shape) + turned * expanded(sin, x.shape)


@operator("ApplyRotaryPosEmb")
def rotate_both(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mode: int, q_out: Out, k_out: Out
) -> list[Array]:
    """`RotaryPositionEmbedding` of queries and of keys"""
    return [rotate(q, cos, sin, mode, q_out), rotate(k, cos, sin, mode, k_out)]


variant("RotaryPositionEmbeddingV2 RopeWithSinCosCache RopeWithSinCosCacheV2", rotate)
variant("InterleaveRope", rotate, mode=1)
variant("ApplyRotaryPosEmbV2", rotate_both)
backward("RotaryPositionEmbeddingGrad", rotate, "grad_out cos sin mode grad_x")
backward("ApplyRotaryPosEmbGrad", rotate_both, "grad_q_out grad_k_out cos sin mode grad_q grad_k")
