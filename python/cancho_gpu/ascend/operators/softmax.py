"""Softmax.

A mask broadcasts to x. One of floats is added to the scores, and any other hides those where it is
not 0.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Tensor
from cancho_gpu.ascend.positional import axis_at, expanded, length, named, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant


@operator("Softmax")
def softmax(x: Tensor, dim: int, out: Out) -> Array:
    """`torch.softmax`"""
    return ops.softmax(x, [axis_at(x, dim)])


@operator("LogSoftmax")
def log_softmax(x: Tensor, dim: int, out: Out) -> Array:
    """`torch.log_softmax`"""
    return ops.log_softmax(x, [axis_at(x, dim)])


@operator("SoftmaxBackward")
def softmax_backward(grad_out: Tensor, result: Tensor, dim: int, grad_x: Out) -> Array:
    """The gradient of `Softmax`, from its result"""
    grad_out = expanded(grad_out, result.shape)
    return result * (grad_out - ops.sum(grad_out * result, [axis_at(result, dim)]))


@operator("LogSoftmaxBackward")
def log_softmax_backward(grad_out: Tensor, result: Tensor, dim: int, grad_x: Out) -> Array:
    """The gradient of `LogSoftmax`, from its result"""
    grad_out = expanded(grad_out, result.shape)
    return grad_out - hlo.exponential(result) * ops.sum(grad_out, [axis_at(result, dim)])


def _hidden(x: Array, mask: Array | None, causal: bool, filler: float) -> Array:
    """x, with `filler` wherever a score is hidden."""
    if mask is not None and not type_of(mask).is_float:
        x = hlo.select(hlo.convert(expanded(mask, x.shape), "bool"), filler, x)
    if causal:
        row, column = (hlo.iota(**{n: length(x, n)}) for n in (axis_at(x, -2), axis_at(x, -1)))
        x = hlo.select(with_axes(row, x._lengths) < column, filler, x)
    return x


def _masked(scores: Array, mask: Array | None, causal: bool = False) -> Array:
    if mask is not None and type_of(mask).is_float:
        scores = scores + expanded(mask, scores.shape)
    return _hidden(scores, mask, causal, -math.inf)


@operator("ScaledMaskedSoftmax")
def scaled_softmax(x: Tensor, mask: Tensor | None, scale: Double, causal: bool, out: Out) -> Array:
    """The softmax of `scale * x` over the last dimension. `causal` hides all above the diagonal"""
    return softmax(_masked(x * scale, mask, causal), -1, out)


@operator("ScaledMaskedSoftmaxBackward")
def scaled_softmax_backward(
    grad_out: Tensor, result: Tensor, mask: Tensor | None, scale: Double, causal: bool, grad_x: Out
) -> Array:
    """The gradient of `ScaledMaskedSoftmax`, from its result"""
    return _hidden(softmax_backward(grad_out, result, -1, grad_x) * scale, mask, causal, 0)


@operator("MaskedSoftmaxWithRelPosBias")
def biased_softmax(x: Tensor, mask: Tensor | None, bias: Tensor, scale: Double, out: Out) -> Array:
    """The softmax of `scale * x + bias` over the last dimension"""
    return softmax(_masked(x * scale + expanded(bias, x.shape), mask), -1, out)


@operator("MoeGatingTopKSoftmax")
def top_k_softmax(logits: Tensor, k: int, weights: Out, indices: Out) -> list[Array]:
    """The softmax of each token's `k` greatest logits, and their experts"""
    logits = named(logits, "... expert")
    experts = length(logits, "expert")
    require(0 < k <= experts, f"`k` is 1 to {experts}, not {k}")
    best, chosen = ops.top_k(logits, "expert", k)
    return [ops.softmax(best, "expert"), chosen]


variant("MoeGatingTopKSoftmaxV2 MoeGatingTopK MoeFusedTopk", top_k_softmax)
