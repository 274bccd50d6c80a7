"""Norms."""

import math

import torch
from torch.nn import functional

from ascend.oracles import SHAPE, case, uniform

aten = torch.ops.aten
ROW = {"gamma": (6,), "beta": (6,)}


def rms_norm(x, gamma, eps):
    return functional.rms_norm(x, x.shape[-1:] if gamma is None else gamma.shape, gamma, eps)


def add_rms_norm(x, residual, gamma, eps):
    return rms_norm(x + residual, gamma, eps), x + residual


def add_rms_norm_cast(x, residual, gamma, eps):
    y, total = add_rms_norm(x, residual, gamma, eps)
    return y, y.half(), total


def layer_norm(x, shape, gamma, beta, eps):
    shape = shape or (x.shape[-1:] if gamma is None else gamma.shape)
    return torch.native_layer_norm(x, shape, gamma, beta, eps)


def deep_norm(x, residual, gamma, beta, eps, alpha=1):
    return functional.layer_norm(alpha * x + residual, [6], gamma, beta, eps)


for gamma in [(6,), (5, 6), None]:
    case("RmsNorm", rms_norm, gamma=gamma)
    case("LayerNorm", layer_norm, shape=list(gamma or [6]), gamma=gamma, beta=gamma)
case("LayerNormWithImplMode", layer_norm, shape=[6], **ROW, mode=0)
case(
    "GemmaRmsNorm",
    lambda x, gamma, eps: (rms_norm(x, 1 + gamma, eps), (x.square().mean(-1) + eps).rsqrt()),
    gamma=(6,),
)
case(
    "RmsNormGated",
    lambda x, gate, gamma, eps: rms_norm(x * functional.silu(gate), gamma, eps),
    gamma=(6,),
)
case("AddRmsNorm", add_rms_norm, gamma=(6,))
case("AddRmsNormCast", add_rms_norm_cast, gamma=(6,))
case(
    "AddLayerNorm",
    lambda x, residual, gamma, beta, eps: (deep_norm(x, residual, gamma, beta, eps), x + residual),
    **ROW,
)
case("DeepNorm", deep_norm, **ROW)
case(
    "AdaLayerNorm",
    lambda x, scale, shift, eps: functional.layer_norm(x, [6], eps=eps) * (1 + scale) + shift,
    scale=(3, 1, 6),
    shift=(3, 1, 6),
)
for p in (2.0, 1.5, math.inf):
    case("LpNormalize", lambda x, p, eps: functional.normalize(x, p, -1, eps), p=p, eps=1.5)

IMAGES = (2, 6, 3, 2)
POSITIVE = uniform(0.5, 2, (6,))
SAVED = {"x": IMAGES, "mean": (6,), "rstd": POSITIVE}


def group_norm(x, gamma, beta, groups, eps):
    return torch.native_group_norm(x, gamma, beta, *x.shape[:2], x[0, 0].numel(), groups, eps)


def group_norm_silu(x, gamma, beta, groups, eps, silu):
    y, mean, rstd = group_norm(x, gamma, beta, groups, eps)
    return functional.silu(y) if silu else y, mean, rstd


def group_norm_swish(x, gamma, beta, groups, eps, scale):
    y, mean, rstd = group_norm(x, gamma, beta, groups, eps)
    return y * torch.sigmoid(scale * y), mean, rstd


def ones_for(gamma):
    return torch.ones(6).double() if gamma is None else gamma


def group_norm_backward(grad_out, x, mean, rstd, gamma, groups):
    return aten.native_group_norm_backward(
        grad_out, x, mean, rstd, ones_for(gamma), 2, 6, 6, groups, [True] * 3
    )


def batch_norm_training(x, gamma, beta, running_mean, running_variance, momentum, eps):
    running = running_mean, running_variance
    return *running, *torch.native_batch_norm(x, gamma, beta, *running, True, momentum, eps)


def batch_norm_backward(grad_out, x, gamma, mean, rstd):
    return aten.native_batch_norm_backward(
        grad_out, x, ones_for(gamma), None, None, mean, rstd, True, 0.0, [True] * 3
    )


def batch_statistics(x, eps):
    return torch.native_batch_norm(x, None, None, None, None, True, 0.0, eps)[1:]


def batch_norm_sums(grad_out, x, mean, rstd):
    _, of_gamma, of_beta = batch_norm_backward(grad_out, x, None, mean, rstd)
    return of_beta, of_gamma / rstd, of_gamma, of_beta


for weights in (ROW, {"gamma": None, "beta": None}):
    case(
        "GroupNorm",
        lambda x, gamma, beta, groups, eps: functional.group_norm(x, groups, gamma, beta, eps),
        x=IMAGES,
        **weights,
        groups=3,
    )
    case("GroupNormSiluV2", group_norm_silu, x=IMAGES, **weights, groups=2, silu=weights is ROW)
    case(
        "GroupNormBackward",
        group_norm_backward,
        grad_out=IMAGES,
        x=IMAGES,
        mean=(2, 3),
        rstd=uniform(0.5, 2, (2, 3)),
        gamma=weights["gamma"],
        groups=3,
    )
    case(
        "BatchNormTraining",
        batch_norm_training,
        x=IMAGES,
        **weights,
        running_mean=weights["gamma"],
        running_variance=weights["gamma"] and POSITIVE,
        momentum=0.25,
    )
    case("BatchNormBackward", batch_norm_backward, grad_out=IMAGES, **SAVED, gamma=weights["gamma"])
case("GroupNormSwish", group_norm_swish, x=IMAGES, **ROW, groups=2)
case(
    "InstanceNorm",
    lambda x, gamma, beta, eps: functional.instance_norm(x, weight=gamma, bias=beta, eps=eps),
    x=IMAGES,
    **ROW,
)
case(
    "BatchNorm",
    lambda x, gamma, beta, mean, variance, eps: functional.batch_norm(
        x, mean, variance, gamma, beta, eps=eps
    ),
    x=(4, 6),
    **ROW,
    mean=(6,),
    variance=POSITIVE,
)
case("BatchNormStats", batch_statistics, x=IMAGES)
case(
    "BatchNormElemt",
    lambda x, gamma, beta, mean, rstd: functional.batch_norm(
        x, mean, rstd**-2 - 0.125, gamma, beta, eps=0.125
    ),
    **ROW,
    **SAVED,
)
case("BatchNormReduceBackward", batch_norm_sums, grad_out=IMAGES, **SAVED)
for size in (3, 4):
    case("LocalResponseNorm", functional.local_response_norm, x=SHAPE, size=size)

# PyTorch has the next two only for CUDA, so their inputs come from one batch, which it takes whole.
_generator = torch.Generator().manual_seed(0)
BATCH, ARRIVING = torch.randn(2, 5, 6, 3, generator=_generator).double()
MEAN, RSTD = batch_statistics(BATCH, 0.25)
PARTS = [batch_statistics(part, 0.25) for part in BATCH.split([2, 3])]
TOTAL, CENTRED_TOTAL, *_ = batch_norm_sums(ARRIVING, BATCH, MEAN, RSTD)
case(
    "BatchNormGatherStatsWithCounts",
    lambda: (MEAN, RSTD),
    means=torch.stack([mean for mean, _ in PARTS]),
    rstds=torch.stack([rstd for _, rstd in PARTS]),
    counts=torch.tensor([6, 9]),
    eps=0.25,
    dtypes=(torch.float32,),
)
case(
    "BatchNormElemtBackward",
    lambda grad_out, x, gamma, mean, rstd: batch_norm_backward(grad_out, x, gamma, mean, rstd)[0],
    grad_out=ARRIVING,
    x=BATCH,
    mean=MEAN,
    rstd=RSTD,
    gamma=(6,),
    total=TOTAL,
    centred_total=CENTRED_TOTAL,
    dtypes=(torch.float32,),
)
