"""Norms over channels.

x is `[batch, channel, ...]`, and `gamma` and `beta` have one element for each channel. `rstd` is
`1 / sqrt(variance + eps)`. The group and instance norms compute in the type that `LayerNorm` does.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, InOut, Out, Stored, Tensor
from cancho_gpu.ascend.operators.norms import statistics, with_spare_digits
from cancho_gpu.ascend.positional import length, named, reshaped, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.diagnostics import listed
from cancho_gpu.ops.precision import affine

_OF_A_CHANNEL = "batch place"
_OF_A_GROUP = "channel place"


def _by_channel(x: Array) -> Array:
    """x as `[batch, channel, place]`."""
    batch, channels, *rest = shape_of(named(x, "batch channel ..."))
    return named(reshaped(x, [batch, channels, math.prod(rest)]), "batch channel place")


def _gradient_by_channel(grad_out: Array, x: Array) -> Array:
    require(grad_out.shape == x.shape, f"`grad_out` needs the shape {listed(x.shape)}")
    return _by_channel(grad_out)


def _vector(x: Array) -> Array:
    return named(x, "channel")


def _weights(*weights: Array | None) -> list[Array | None]:
    return [None if each is None else _vector(each) for each in weights]


def _grouped(x: Array, groups: int) -> Array:
    """Splits the channels into groups."""
    channels = length(x, "channel")
    require(groups > 0 and channels % groups == 0, f"{channels} channels make no {groups} groups")
    return hlo.reshape(x, "channel", group=groups, channel=channels // groups)


def _group_norm(
    x: Array, gamma: Array | None, beta: Array | None, groups: int, eps: Array
) -> list[Array]:
    """The result, the mean and `rstd`."""
    flat, (gamma, beta) = _by_channel(with_spare_digits(x)), _weights(gamma, beta)
    eps = hlo.convert(eps, type_of(flat))
    moments = statistics(_grouped(flat, groups), _OF_A_GROUP, eps)
    normal = ops.group_norm(flat, "channel", groups, "place", gamma, beta, eps)
    return [hlo.convert(y, type_of(x).compute) for y in (reshaped(normal, shape_of(x)), *moments)]


@operator("GroupNorm")
def group_norm(
    x: Stored, gamma: Tensor | None, beta: Tensor | None, groups: int, eps: Double, out: Out
) -> Array:
    """`torch.nn.functional.group_norm`"""
    return _group_norm(x, gamma, beta, groups, eps)[0]


@operator("InstanceNorm")
def instance_norm(
    x: Stored, gamma: Tensor | None, beta: Tensor | None, eps: Double, out: Out
) -> Array:
    """`torch.nn.functional.instance_norm`"""
    return group_norm(x, gamma, beta, length(_by_channel(x), "channel"), eps, out)


@operator("GroupNormSiluV2")
def group_norm_silu(
    x: Stored,
    gamma: Tensor | None,
    beta: Tensor | None,
    groups: int,
    eps: Double,
    silu: bool,
    out: Out,
    mean: Out | None,
    rstd: Out | None,
) -> list[Array]:
    """`torch.native_group_norm`, and then SiLU if `silu` is set"""
    normal, *moments = _group_norm(x, gamma, beta, groups, eps)
    return [ops.silu(normal) if silu else normal, *moments]


@operator("GroupNormSwish")
def group_norm_swish(
    x: Stored,
    gamma: Tensor | None,
    beta: Tensor | None,
    groups: int,
    eps: Double,
    scale: Double,
    out: Out,
    mean: Out | None,
    rstd: Out | None,
) -> list[Array]:
    """`y * sigmoid(scale * y)`, for the y of `torch.native_group_norm`"""
    normal, *moments = _group_norm(x, gamma, beta, groups, eps)
    return [normal * hlo.logistic(normal * scale), *moments]


variant("GroupNormSilu", group_norm_silu, silu=True)


@operator("GroupNormBackward")
def group_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    gamma: Tensor | None,
    groups: int,
    grad_x: Out | None,
    grad_gamma: Out | None,
    grad_beta: Out | None,
) -> list[Array]:
    """The gradients of `GroupNorm`, from its saved statistics"""
    arriving, split = (
        _grouped(each, groups) for each in (_gradient_by_channel(grad_out, x), _by_channel(x))
    )
    mean, rstd = (
        named(reshaped(each, [length(split, "batch"), groups]), "batch group")
        for each in (mean, rstd)
    )
    normal = (split - mean) * rstd
    g = arriving if gamma is None else arriving * _grouped(_vector(gamma), groups)
    of_x = (g - ops.mean(g, _OF_A_GROUP) - normal * ops.mean(g * normal, _OF_A_GROUP)) * rstd
    sums = [ops.sum(each, _OF_A_CHANNEL) for each in (arriving * normal, arriving)]
    return [reshaped(of_x, shape_of(x)), *(reshaped(each, shape_of(x)[1:2]) for each in sums)]


@operator("BatchNormStats")
def batch_statistics(x: Tensor, eps: Double, mean: Out, rstd: Out) -> list[Array]:
    """`torch.batch_norm_stats`: each channel's mean and `rstd`"""
    return statistics(_by_channel(x), _OF_A_CHANNEL, eps)


@operator("BatchNormElemt")
def batch_norm_elements(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, mean: Tensor, rstd: Tensor, out: Out
) -> Array:
    """`(x - mean) * rstd * gamma + beta`"""
    normal = (_by_channel(x) - _vector(mean)) * _vector(rstd)
    return reshaped(affine(normal, *_weights(gamma, beta)), shape_of(x))


@operator("BatchNorm")
def batch_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: Double,
    out: Out,
) -> Array:
    """`torch.nn.functional.batch_norm`, for inference"""
    return batch_norm_elements(x, gamma, beta, mean, hlo.rsqrt(variance + eps), out)


@operator("BatchNormTraining")
def batch_norm_training(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running_mean: InOut | None,
    running_variance: InOut | None,
    momentum: Double,
    eps: Double,
    out: Out,
    mean: Out | None,
    rstd: Out | None,
) -> list[Array | None]:
    """`torch.native_batch_norm`, for training"""
    flat = _by_channel(x)
    count = length(flat, "batch") * length(flat, "place")
    require(count > 1, "training needs more than one value in each channel")
    centre, factor = statistics(flat, _OF_A_CHANNEL, eps)
    news = centre, ops.var(flat, _OF_A_CHANNEL, ddof=1)
    running = [
        None if old is None else old * (1 - momentum) + new * momentum
        for old, new in zip(_weights(running_mean, running_variance), news, strict=True)
    ]
    return [*running, batch_norm_elements(x, gamma, beta, centre, factor, out), centre, factor]


@operator("BatchNormGatherStatsWithCounts")
def gather_statistics(
    means: Tensor, rstds: Tensor, counts: Tensor, eps: Double, mean: Out, rstd: Out
) -> list[Array]:
    """The `BatchNormStats` of a whole batch, from `[part, channel]` of its parts and their sizes"""
    means, rstds = named(means, "part channel"), named(rstds, "part channel")
    counts = hlo.convert(named(counts, "part"), type_of(means))

    def average(x: Array) -> Array:
        return ops.sum(hlo.select(counts == 0, 0, x * counts), "part") / ops.sum(counts, "part")

    centre = average(means)
    variance = average(1 / (rstds * rstds) - eps + (means - centre) ** 2)
    return [centre, hlo.rsqrt(variance + eps)]


def _gradient_sums(grad_out: Array, x: Array, mean: Array, rstd: Array) -> list[Array]:
    arriving = _gradient_by_channel(grad_out, x)
    total = ops.sum(arriving, _OF_A_CHANNEL)
    centred = ops.sum(arriving * (_by_channel(x) - _vector(mean)), _OF_A_CHANNEL)
    return [total, centred, centred * _vector(rstd), total]


@operator("BatchNormReduceBackward")
def batch_norm_sums(
    grad_out: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    total: Out | None,
    centred_total: Out | None,
    grad_gamma: Out | None,
    grad_beta: Out | None,
) -> list[Array]:
    """Each channel's sums of `grad_out` and of `grad_out * (x - mean)`, and the weights'
    gradients"""
    return _gradient_sums(grad_out, x, mean, rstd)


@operator("BatchNormElemtBackward")
def batch_norm_elements_backward(
    grad_out: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    gamma: Tensor | None,
    total: Tensor,
    centred_total: Tensor,
    grad_x: Out,
) -> Array:
    """The gradient of x in `BatchNormTraining`, from `BatchNormReduceBackward`'s sums over x"""
    flat, rstd = _by_channel(x), _vector(rstd)
    along_x = (flat - _vector(mean)) * (rstd * rstd * _vector(centred_total))
    shared = (along_x + _vector(total)) / (length(flat, "batch") * length(flat, "place"))
    of_x = (_gradient_by_channel(grad_out, x) - shared) * rstd
    return reshaped(affine(of_x, *_weights(gamma, None)), shape_of(x))


@operator("BatchNormBackward")
def batch_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    grad_x: Out,
    grad_gamma: Out | None,
    grad_beta: Out | None,
) -> list[Array]:
    """The gradients of `BatchNormTraining`, from its saved statistics"""
    total, centred, *of_weights = _gradient_sums(grad_out, x, mean, rstd)
    of_x = batch_norm_elements_backward(grad_out, x, mean, rstd, gamma, total, centred, grad_x)
    return [of_x, *of_weights]


variant("SyncBatchNormGatherStats", gather_statistics)
variant("BatchNormReduce", batch_norm_sums)
variant("FastBatchNormBackward", batch_norm_backward)


@operator("LocalResponseNorm")
def local_response_norm(
    x: Tensor, size: int, alpha: Double, beta: Double, k: Double, out: Out
) -> Array:
    """`torch.nn.functional.local_response_norm`"""
    require(size > 0, f"`size` must be positive, not {size}")
    flat = _by_channel(x)
    squares = hlo.pad(flat * flat, 0, channel=(size // 2, (size - 1) // 2))
    nearby = ops.avg_pool(squares, {"channel": size}, stride=1)
    return reshaped(flat / (nearby * alpha + k) ** beta, shape_of(x))
