"""Losses.

They are those of `torch.nn.functional`, with its defaults for what the signature lacks. A
`reduction` is 0 for none, 1 for the mean and 2 for the sum.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Tensor
from cancho_gpu.ascend.loss_reduction import alike, reduced_loss, spread_gradient
from cancho_gpu.ascend.positional import axis_at, expanded, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * hlo.convert(expanded(weight, x.shape), type_of(x))


def _difference(x: Array, target: Array) -> Array:
    return hlo.subtract(*alike(x, target))


@operator("MseLoss")
def mse_loss(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`mse_loss`"""
    return reduced_loss(_difference(x, target) ** 2, reduction)


@operator("L1Loss")
def l1_loss(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`l1_loss`"""
    return reduced_loss(abs(_difference(x, target)), reduction)


def _smoothed(difference: Array, beta: Array) -> Array:
    """The magnitude, with a parabola within `beta` of zero."""
    size = abs(difference)
    parabola = 0.5 * size * size / hlo.select(beta == 0, 1, beta)
    return hlo.select(size < beta, parabola, size - 0.5 * beta)


@operator("SmoothL1Loss")
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: Double, out: Out) -> Array:
    """`smooth_l1_loss`"""
    require_all(beta >= 0, "`beta` cannot be negative")
    return reduced_loss(_smoothed(_difference(x, target), beta), reduction)


@operator("HuberLoss")
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: Double, out: Out) -> Array:
    """`huber_loss`"""
    require_all(delta > 0, "`delta` must be positive")
    return reduced_loss(delta * _smoothed(_difference(x, target), delta), reduction)


@operator("SoftMarginLoss")
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`soft_margin_loss`"""
    return reduced_loss(-ops.log_sigmoid(hlo.multiply(*alike(x, target))), reduction)


variant("MseLossOut", mse_loss)
backward("MseLossBackward", mse_loss, "grad_out x target reduction grad_x")
backward("L1LossBackward", l1_loss, "grad_out x target reduction grad_x")
backward("SmoothL1LossBackward", smooth_l1_loss, "grad_out x target reduction beta grad_x")
backward("SoftMarginLossBackward", soft_margin_loss, "grad_out x target reduction grad_x")


@operator("BinaryCrossEntropy")
def binary_cross_entropy(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`binary_cross_entropy`"""
    x, target = alike(x, target)
    for name, each in {"x": x, "target": target}.items():
        require_all((each >= 0) & (each <= 1), f"`{name}` holds probabilities, from 0 to 1")
    yes, no = (hlo.maximum(each, -100) for each in (hlo.log(x), hlo.log_plus_one(-x)))
    return reduced_loss((target - 1) * no - target * yes, reduction)


@operator("BinaryCrossEntropyBackward")
def binary_cross_entropy_backward(
    grad_out: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, grad_x: Out
) -> Array:
    """The gradient of `binary_cross_entropy`"""
    x, target = alike(x, target)
    slope = _weighted((x - target) / hlo.maximum(x * (1 - x), 1e-12), weight)
    return slope * spread_gradient(grad_out, slope, reduction)


def _logistic_loss(x: Array, target: Array) -> Array:
    x, target = alike(x, target)
    return (target - 1) * ops.log_sigmoid(-x) - target * ops.log_sigmoid(x)


@operator("BinaryCrossEntropyWithLogits")
def logistic_loss(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`binary_cross_entropy_with_logits`"""
    return reduced_loss(_logistic_loss(x, target), reduction)


@operator("BinaryCrossEntropyWithLogitsBackward")
def logistic_loss_backward(
    grad_out: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: int,
    grad_x: Out,
) -> Array:
    """The gradient of `binary_cross_entropy_with_logits`"""
    x, target = alike(x, target)
    slope = (1 - target) * hlo.logistic(x) - _weighted(target * hlo.logistic(-x), pos_weight)
    return _weighted(slope, weight) * spread_gradient(grad_out, slope, reduction)


@operator("BinaryCrossEntropyWithLogitsTargetBackward")
def logistic_loss_target_backward(
    grad_out: Tensor,
    x: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: int,
    grad_target: Out,
) -> Array:
    """The gradient of `binary_cross_entropy_with_logits` for the target, in which it is linear"""
    x, _ = alike(x, x if target is None else target)
    slope = ops.log_sigmoid(-x) - _weighted(ops.log_sigmoid(x), pos_weight)
    return _weighted(slope, weight) * spread_gradient(grad_out, slope, reduction)


@operator("MultiLabelSoftMarginLoss")
def multilabel_soft_margin_loss(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`multilabel_soft_margin_loss`"""
    losses = _logistic_loss(x, target)
    return reduced_loss(ops.mean(losses, axis_at(losses, -1)), reduction)


@operator("KlDiv")
def kl_div(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`kl_div`. Its mean is over all the elements"""
    x, target = alike(x, target)
    return reduced_loss(ops.xlogy(target, target) - target * x, reduction)


@operator("KlDivBackward")
def kl_div_backward(
    grad_out: Tensor, x: Tensor, target: Tensor, reduction: int, log_target: bool, grad_x: Out
) -> Array:
    """The gradient of `kl_div`"""
    _, target = alike(x, target)
    slope = -(hlo.exponential(target) if log_target else target)
    return slope * spread_gradient(grad_out, slope, reduction)


@operator("KlDivTargetBackward")
def kl_div_target_backward(
    grad_out: Tensor, x: Tensor, target: Tensor, reduction: int, log_target: bool, grad_target: Out
) -> Array:
    """The gradient of `kl_div` for the target, taken as 0 where that is a probability of 0"""
    x, target = alike(x, target)
    if log_target:
        slope = hlo.exponential(target) * (target - x + 1)
    else:
        slope = hlo.select(target == 0, 0, hlo.log(target) - x + 1)
    return slope * spread_gradient(grad_out, slope, reduction)


@operator("PoissonNllLoss")
def poisson_nll_loss(x: Tensor, target: Tensor, log_input: bool, reduction: int, out: Out) -> Array:
    """`poisson_nll_loss`"""
    x, target = alike(x, target)
    rate, log_rate = (hlo.exponential(x), x) if log_input else (x, hlo.log(x + 1e-8))
    return reduced_loss(rate - target * log_rate, reduction)


@operator("GaussianNllLoss")
def gaussian_nll_loss(
    x: Tensor, target: Tensor, variance: Tensor, reduction: int, out: Out
) -> Array:
    """`gaussian_nll_loss`. The variance broadcasts as any tensor does"""
    x, target, variance = alike(x, target, variance)
    require_all(~(variance < 0), "a variance cannot be negative")
    variance = hlo.maximum(variance, 1e-6)
    return reduced_loss(0.5 * (hlo.log(variance) + (x - target) ** 2 / variance), reduction)


@operator("MarginRankingLoss")
def margin_ranking_loss(
    x: Tensor, other: Tensor, target: Tensor, margin: Double, reduction: int, out: Out
) -> Array:
    """`margin_ranking_loss`"""
    x, other, target = alike(x, other, target)
    return reduced_loss(ops.relu(margin - target * (x - other)), reduction)


@operator("HingeEmbeddingLoss")
def hinge_embedding_loss(
    x: Tensor, target: Tensor, margin: Double, reduction: int, out: Out
) -> Array:
    """`hinge_embedding_loss`"""
    x, target = alike(x, target)
    apart = hlo.select(target == 1, 0, ops.relu(margin - x))
    return reduced_loss(hlo.select(target == -1, 0, x) + apart, reduction)


@operator("CosineEmbeddingLoss")
def cosine_embedding_loss(
    x: Tensor, other: Tensor, target: Tensor, margin: Double, reduction: int, out: Out
) -> Array:
    """`cosine_embedding_loss`"""
    x, other = alike(x, other)
    axis = axis_at(x, -1)
    first, second = (hlo.sqrt(ops.sum(each * each, axis) + 1e-12) for each in (x, other))
    cosine, target = alike(ops.sum(x * other, axis) / first / second, target)
    apart = hlo.select(target == -1, ops.relu(cosine - margin), 0)
    return reduced_loss(hlo.select(target == 1, 1 - cosine, apart), reduction)


@operator("TripletMarginLoss")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: Double,
    p: float,
    reduction: int,
    out: Out,
) -> Array:
    """`triplet_margin_loss`"""
    require(p >= 0, f"`p` cannot be {p}")
    anchor, *others = alike(anchor, positive, negative)
    near, far = (ops.vector_norm(anchor - each + 1e-6, axis_at(anchor, -1), p) for each in others)
    return reduced_loss(ops.relu(near - far + margin), reduction)
