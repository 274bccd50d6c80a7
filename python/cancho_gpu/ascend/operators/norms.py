"""Norms over the last dimensions.

`gamma` and `beta` have the shape of the dimensions that are normalised: the last, if neither they
nor a `shape` say otherwise. `rstd` is `1 / sqrt(variance + eps)`. On a device that has f64,
`LayerNorm` computes f32 tensors in it, so that results near 0 keep their relative accuracy.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, Axes
from cancho_gpu.ascend.effects import current_trace
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Ints, Out, Stored, Tensor
from cancho_gpu.ascend.positional import axis_at, expanded, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, in_place, variant
from cancho_gpu.diagnostics import listed
from cancho_gpu.ir.types import F32, F64
from cancho_gpu.ops.precision import widened


def _last_axes(x: Array, shape: tuple[int, ...] | None, *weights: Array | None) -> tuple[str, ...]:
    """The axes that are normalised, whose lengths `shape` and the weights must all have."""
    shapes = [shape] * (shape is not None) + [shape_of(w) for w in weights if w is not None]
    for each in shapes:
        is_fit = each and each == shapes[0] == x.shape[-len(each) :]
        require(is_fit, f"{listed(each or ())} is not the shape to normalise in {listed(x.shape)}")
    return x.axes[-len(shapes[0] or ()) :] if shapes else (axis_at(x, -1),)


def with_spare_digits(x: Array) -> Array:
    """Stored floats in a wider type than their own, if the device has one."""
    is_doubled = type_of(x) is F32 and current_trace.get().has_f64
    return hlo.convert(x, F64) if is_doubled else widened(x)


def statistics(x: Array, axes: Axes, eps: Array) -> list[Array]:
    """The mean and `rstd`."""
    return [ops.mean(x, axes), hlo.rsqrt(ops.var(x, axes) + eps)]


def _plus(x: Array, residual: Array) -> Array:
    return x + expanded(residual, x.shape)


@operator("RmsNorm")
def rms_norm(x: Tensor, gamma: Tensor | None, eps: Double, out: Out) -> Array:
    """`torch.nn.functional.rms_norm`"""
    return ops.rms_norm(x, _last_axes(x, None, gamma), gamma, eps)


@operator("GemmaRmsNorm")
def gemma_rms_norm(
    x: Tensor, gamma: Tensor, eps: Double, out: Out, rstd: Out | None
) -> list[Array]:
    """`RmsNorm` with the weight `1 + gamma`, and the reciprocal of the root mean square"""
    squares = ops.mean(x * x, _last_axes(x, None, gamma))
    return [rms_norm(x, 1 + gamma, eps, out), hlo.rsqrt(squares + eps)]


@operator("RmsNormGated")
def gated_rms_norm(x: Tensor, gate: Tensor, gamma: Tensor | None, eps: Double, out: Out) -> Array:
    """`RmsNorm` of `x * silu(gate)`"""
    return rms_norm(x * ops.silu(expanded(gate, x.shape)), gamma, eps, out)


@operator("AddRmsNorm")
def add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor | None, eps: Double, out: Out, total: Out | None
) -> list[Array]:
    """`RmsNorm` of `x + residual`, and that sum"""
    x = _plus(x, residual)
    return [rms_norm(x, gamma, eps, out), x]


@operator("AddRmsNormCast")
def add_rms_norm_cast(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    eps: Double,
    out: Out,
    cast: Out,
    total: Out | None,
) -> list[Array]:
    """`AddRmsNorm`, with the result also in the type of `cast`"""
    normal, x = add_rms_norm(x, residual, gamma, eps, out, total)
    return [normal, normal, x]


in_place("InplaceAddRmsNorm", add_rms_norm)
backward("RmsNormGrad RmsNormBackward", rms_norm, "grad_out x gamma eps grad_x grad_gamma")


@operator("LayerNorm")
def layer_norm(
    x: Stored,
    shape: Ints | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: Double,
    out: Out,
    mean: Out | None,
    rstd: Out | None,
) -> list[Array]:
    """`torch.native_layer_norm`"""
    axes, wide = _last_axes(x, shape, gamma, beta), with_spare_digits(x)
    eps = hlo.convert(eps, type_of(wide))
    results = ops.layer_norm(wide, axes, gamma, beta, eps), *statistics(wide, axes, eps)
    return [hlo.convert(each, type_of(x).compute) for each in results]


@operator("LayerNormWithImplMode")
def layer_norm_with_mode(
    x: Stored,
    shape: Ints | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: Double,
    out: Out,
    mean: Out | None,
    rstd: Out | None,
    mode: int,
) -> list[Array]:
    """`LayerNorm`. The only `mode` is 0, for full precision"""
    require(mode == 0, f"the only `mode` is 0, not {mode}")
    return layer_norm(x, shape, gamma, beta, eps, out, mean, rstd)


@operator("AddLayerNorm")
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: Double,
    out: Out,
    total: Out | None,
) -> list[Array]:
    """`LayerNorm` of `x + residual`, and that sum"""
    x = _plus(x, residual)
    return [ops.layer_norm(x, _last_axes(x, None, gamma, beta), gamma, beta, eps), x]


@operator("DeepNorm")
def deep_norm(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    alpha: Double,
    eps: Double,
    out: Out,
) -> Array:
    """`LayerNorm` of `alpha * x + residual`"""
    return add_layer_norm(x * alpha, residual, gamma, beta, eps, out, None)[0]


@operator("AdaLayerNorm")
def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: Double, out: Out) -> Array:
    """`layer_norm(x) * (1 + scale) + shift` over the last dimension, where both broadcast to x"""
    normal = ops.layer_norm(x, [axis_at(x, -1)], eps=eps)
    return _plus(normal * (1 + expanded(scale, x.shape)), shift)


variant("LayerNorm_noFunctional LayerNorm_withFunctional", layer_norm)
variant("FastLayerNorm", layer_norm, shape=None)
variant("AdaLayerNormV2", adaptive_layer_norm)
backward("LayerNormBackward", layer_norm, "grad_out x gamma shape eps grad_x grad_gamma grad_beta")
_GRADIENTS = "grad_x grad_residual grad_gamma grad_beta"
backward("AddLayerNormGrad", add_layer_norm, f"grad_out x residual gamma eps {_GRADIENTS}")
backward("DeepNormGrad", deep_norm, f"grad_out x residual gamma alpha eps {_GRADIENTS}")
backward(
    "AdaLayerNormBackward", adaptive_layer_norm, "grad_out x scale eps grad_x grad_scale grad_shift"
)


@operator("LpNormalize")
def lp_normalize(x: Tensor, p: float, eps: Double, out: Out) -> Array:
    """`torch.nn.functional.normalize` over the last dimension"""
    require(p > 0, f"`p` must be positive, not {p}")
    last = [axis_at(x, -1)]
    norm = ops.max(abs(x), last) if p == math.inf else ops.sum(abs(x) ** p, last) ** (1 / p)
    return x / hlo.maximum(norm, eps)
