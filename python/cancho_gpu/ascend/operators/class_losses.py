"""Losses over classes.

Scores are `[class]` or `[batch, class, ...]`, and a target has their shape without the classes.
Where there is no `ignore_index`, it is -100. A `reduction` is as for the other losses.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.arrays.autodiff.transforms import vjp
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Tensor
from cancho_gpu.ascend.loss_reduction import reduced_loss, spread_gradient
from cancho_gpu.ascend.positional import fitted, length, named, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.diagnostics import listed
from cancho_gpu.ir.types import I64

IGNORED = -100


def _scores(x: Array) -> Array:
    require(type_of(x).is_float, f"scores are floats, not {type_of(x)}")
    return named(x, "class" if x.ndim == 1 else "batch class ...")


def _lined_up(target: Array, x: Array, axes: list[str]) -> Array:
    """The target along these axes of the scores."""
    shape = tuple(length(x, axis) for axis in axes)
    require(
        target.shape == shape,
        f"`target` has the shape {listed(target.shape)}, but needs {listed(shape)}",
    )
    return Array(target._node, axes)


def _labels(target: Array, x: Array) -> Array:
    require(type_of(target).is_integer, f"classes are integers, not {type_of(target)}")
    return hlo.convert(_lined_up(target, x, [a for a in x.axes if a != "class"]), I64)


def _distribution(target: Array, x: Array) -> Array:
    return hlo.convert(_lined_up(target, x, list(x.axes)), type_of(x))


def _classes(x: Array) -> Array:
    """The class of each element."""
    return with_axes(hlo.iota(**{"class": length(x, "class")}), x._lengths)


def _at(x: Array, labels: Array) -> Array:
    return with_axes(hlo.gather(x, **{"class": labels}), labels.axes)


def _weighted_labels(
    x: Array, target: Array, weight: Array | None, ignore_index: int
) -> tuple[Array, Array, Array]:
    """The labels, whether each counts, and its weight. An ignored one is 0, and weighs nothing."""
    target = _labels(target, x)
    counts = target != ignore_index
    labels = checked_indices(hlo.select(counts, target, 0), length(x, "class"))
    if weight is None:
        return labels, counts, hlo.convert(counts, type_of(x))
    require(weight.shape == (length(x, "class"),), "`weight` needs one number for each class")
    weight = hlo.convert(named(weight, "class"), type_of(x))
    return labels, counts, hlo.select(counts, _at(weight, labels), 0)


@operator("NLLLoss2d")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    out: Out,
    total_weight: Out | None,
) -> list[Array]:
    """`torch.nn.functional.nll_loss`, and the sum of the targets' weights"""
    x = _scores(x)
    labels, counts, weights = _weighted_labels(x, target, weight, ignore_index)
    total = ops.sum(weights, weights.axes)
    losses = hlo.select(counts, -_at(x, labels) * weights, 0)
    return [reduced_loss(losses, reduction, total), total]


@operator("NLLLossBackward")
def nll_loss_backward(
    grad_out: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
    grad_x: Out,
) -> Array:
    """The gradient of `NLLLoss2d`. The mean divides by `total_weight`"""
    x = _scores(x)
    labels, counts, weights = _weighted_labels(x, target, weight, ignore_index)
    total = hlo.convert(fitted(total_weight, (), "total_weight"), type_of(x))
    slopes = -weights * spread_gradient(grad_out, weights, reduction, total)
    is_target = (_classes(x) == labels) & counts
    return hlo.select(is_target, slopes, 0)


variant("NLLLoss", nll_loss, weight=None, ignore_index=IGNORED, total_weight=None)
variant("NLLLoss2dBackward", nll_loss_backward)


@operator("CrossEntropyLoss")
def cross_entropy_loss(x: Tensor, target: Tensor, reduction: int, out: Out) -> Array:
    """`torch.nn.functional.cross_entropy`, for classes or for their probabilities"""
    x = _scores(x)
    if type_of(target).is_float:
        return reduced_loss(ops.cross_entropy(x, _distribution(target, x), "class"), reduction)
    return nll_loss(ops.log_softmax(x, "class"), target, None, reduction, IGNORED, out, None)[0]


@operator("CrossEntropyLossGrad")
def cross_entropy_gradient(
    x: Tensor, target: Tensor, grad_out: Double, reduction: int, grad_x: Out
) -> Array:
    """The gradient of `CrossEntropyLoss`, with one `grad_out` for all its elements"""
    loss, pull_back = vjp(lambda x: cross_entropy_loss(x, target, reduction, grad_x), x)
    gradient: Array = pull_back(ops.full_like(loss, 1) * hlo.convert(grad_out, loss.dtype))[0]
    return gradient


backward("CrossEntropyLossBackward", cross_entropy_loss, "grad_out x target reduction grad_x")


@operator("SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy(x: Tensor, target: Tensor, out: Out, backprop: Out) -> list[Array]:
    """The cross entropy with each distribution in `target`, and the gradient
    `softmax(x) - target`"""
    x = _scores(x)
    target = _distribution(target, x)
    return [ops.cross_entropy(x, target, "class"), ops.softmax(x, "class") - target]


def _rows_of_scores(x: Array) -> Array:
    require(x.ndim in (1, 2), f"scores of shape {listed(shape_of(x))} are not [batch, class]")
    return _scores(x)


@operator("MultiMarginLoss")
def multi_margin_loss(
    x: Tensor, target: Tensor, p: float, margin: Double, reduction: int, out: Out
) -> Array:
    """`torch.nn.functional.multi_margin_loss`"""
    require(p in (1, 2), f"`p` is 1 or 2, not {p}")
    x = _rows_of_scores(x)
    labels = checked_indices(_labels(target, x), length(x, "class"))
    shortfalls = ops.relu(x - _at(x, labels) + margin) ** int(p)
    losses = ops.mean(hlo.select(_classes(x) == labels, 0, shortfalls), "class")
    return reduced_loss(losses, reduction)


@operator("MultilabelMarginLoss")
def multilabel_margin_loss(
    x: Tensor, target: Tensor, reduction: int, out: Out, is_target: Out | None
) -> list[Array]:
    """`torch.nn.functional.multilabel_margin_loss`, and 1 for each class that is a target"""
    x = _rows_of_scores(x)
    require(type_of(target).is_integer, f"classes are integers, not {type_of(target)}")
    target = hlo.convert(_lined_up(target, x, list(x.axes)), I64).rename(**{"class": "label"})
    require_all(target >= -1, "a target is a class, or -1 to end its row")
    counts = ops.cummin(target, "label") >= 0
    labels = checked_indices(hlo.select(counts, target, 0), length(x, "class"))
    pairs = with_axes(x, x._lengths | labels._lengths)
    is_label = ops.any((_classes(pairs) == labels) & counts, "label")
    shortfalls = ops.relu(pairs - _at(x, labels) + 1)
    shortfalls = hlo.select(is_label, 0, hlo.select(counts, shortfalls, 0))
    losses = ops.sum(shortfalls, "label class") / length(x, "class")
    return [reduced_loss(losses, reduction), is_label]
