"""Norms and activations fused with quantisation.

Each is the operator that it names and then [quantisation](#quantisation). With `scales`, each row
of the result gets its own. With `scale` and `offset`, `out` is `result / scale + offset`, rounded.
"""

from __future__ import annotations

import math

from cancho_gpu import ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Integer, Out, Tensor
from cancho_gpu.ascend.operators.activations import swiglu
from cancho_gpu.ascend.operators.channel_norms import batch_norm_elements, group_norm
from cancho_gpu.ascend.operators.norms import (
    adaptive_layer_norm,
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    rms_norm,
)
from cancho_gpu.ascend.positional import reshaped, shape_of
from cancho_gpu.ascend.quantizing import by_rows, checked_step, rounded, scaled, shifted
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.ops.precision import real


@operator("RmsNormQuant")
def rms_norm_static(
    x: Tensor, gamma: Tensor | None, scale: Double, offset: Double, eps: Double, out: Out
) -> Array:
    """`RmsNorm`"""
    return rounded(rms_norm(x, gamma, eps, out) / checked_step(scale) + offset, out)


@operator("RmsNormDynamicMxQuant")
def rms_norm_mx(x: Tensor, gamma: Tensor | None, eps: Double, out: Out, scales: Out) -> list[Array]:
    """`RmsNorm`, with powers of two as scales"""
    return by_rows(rms_norm(x, gamma, eps, out), out, scales, is_mx=True)


@operator("AddRmsNormQuant")
def add_rms_norm_static(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    scale: Double,
    offset: Double,
    eps: Double,
    out: Out,
    total: Out | None,
) -> list[Array]:
    """`AddRmsNorm`"""
    normal, x = add_rms_norm(x, residual, gamma, eps, out, total)
    return [rounded(normal / checked_step(scale) + offset, out), x]


@operator("AddRmsNormDynamicQuant")
def add_rms_norm_dynamic(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    eps: Double,
    out: Out,
    scales: Out,
    total: Out | None,
) -> list[Array]:
    """`AddRmsNorm`"""
    normal, x = add_rms_norm(x, residual, gamma, eps, out, total)
    return [*by_rows(normal, out, scales), x]


@operator("AddRmsNormDynamicMxQuant")
def add_rms_norm_mx(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    eps: Double,
    out: Out,
    scales: Out,
    total: Out | None,
) -> list[Array]:
    """`AddRmsNorm`, with powers of two as scales"""
    normal, x = add_rms_norm(x, residual, gamma, eps, out, total)
    return [*by_rows(normal, out, scales, is_mx=True), x]


@operator("LayerNormQuant")
def layer_norm_dynamic(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: Double, out: Out, scales: Out
) -> list[Array]:
    """`FastLayerNorm`"""
    return by_rows(layer_norm(x, None, gamma, beta, eps, out, None, None)[0], out, scales)


@operator("AddLayerNormQuant")
def add_layer_norm_dynamic(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: Double,
    out: Out,
    scales: Out,
    total: Out | None,
) -> list[Array]:
    """`AddLayerNorm`"""
    normal, x = add_layer_norm(x, residual, gamma, beta, eps, out, total)
    return [*by_rows(normal, out, scales), x]


@operator("AdaLayerNormQuant")
def adaptive_layer_norm_dynamic(
    x: Tensor, scale: Tensor, shift: Tensor, eps: Double, out: Out, scales: Out
) -> list[Array]:
    """`AdaLayerNorm`, whose `scale` this is"""
    return by_rows(adaptive_layer_norm(x, scale, shift, eps, out), out, scales)


@operator("GroupNormSiluQuant")
def group_norm_silu_dynamic(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    groups: int,
    eps: Double,
    out: Out,
    scales: Out,
) -> list[Array]:
    """`GroupNorm` and SiLU, with a scale for each group"""
    result = ops.silu(group_norm(x, gamma, beta, groups, eps, out))
    batch, *rest = shape_of(x)
    rows = reshaped(result, [batch, groups, math.prod(rest) // groups])
    codes, scale = by_rows(rows, out, scales)
    return [reshaped(codes, shape_of(x)), scale]


@operator("QuantizedBatchNorm")
def batch_norm_static(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    scale: Double,
    offset: Integer,
    eps: float,
    out: Out,
) -> Array:
    """`BatchNormElemt`. `eps` must be 0, since `rstd` has it already"""
    require(eps == 0, f"`eps` must be 0, not {eps}, since `rstd` has it already")
    normal = batch_norm_elements(x, gamma, beta, mean, rstd, out)
    return rounded(shifted(normal / checked_step(scale), offset), out)


@operator("GeluQuant")
def gelu_dynamic(x: Tensor, out: Out, scales: Out) -> list[Array]:
    """`Gelu`"""
    return by_rows(ops.gelu(x), out, scales)


@operator("DequantSwigluQuant")
def swiglu_dynamic(x: Tensor, x_scales: Tensor | None, out: Out, scales: Out) -> list[Array]:
    """`SwiGlu` of x, whose rows are first multiplied by `x_scales`"""
    if x_scales is not None:
        x = scaled(x, reshaped(x_scales, [*shape_of(x)[:-1], 1]))
    return by_rows(swiglu(real(x), out), out, scales)


@operator("SwigluMxQuant")
def swiglu_mx(x: Tensor, out: Out, scales: Out) -> list[Array]:
    """`SwiGlu`, with powers of two as scales"""
    return by_rows(swiglu(x, out), out, scales, is_mx=True)


variant("AddRmsNormQuantV2", add_rms_norm_static)
variant("AddRmsNormDynamicQuantV2", add_rms_norm_dynamic)
variant("DequantSwigluQuantV2", swiglu_dynamic)
variant("SwiGluQuant SwiGluQuantV2", swiglu_dynamic, x_scales=None)
