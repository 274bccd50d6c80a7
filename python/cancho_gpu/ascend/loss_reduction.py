"""What the losses have in common: their `reduction`, and the gradient through it."""

from __future__ import annotations

import math
from enum import IntEnum

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.positional import broadcast, expanded, promoted, reshaped, shape_of, type_of
from cancho_gpu.ops.precision import real


class LossReduction(IntEnum):
    """The values of `reduction`, numbered as in PyTorch."""

    NONE = 0
    MEAN = 1
    SUM = 2


def alike(*arrays: Array) -> list[Array]:
    """Arrays in one shape and one type of float."""
    return broadcast(*map(real, promoted(*arrays)))


def _divided(x: Array, reduction: int, count: Array | int) -> Array:
    require(reduction in list(LossReduction), f"`reduction` is 0, 1 or 2, not {reduction}")
    return x / count if reduction == LossReduction.MEAN else x


def reduced_loss(losses: Array, reduction: int, count: Array | None = None) -> Array:
    """The losses, their mean or their sum. The mean divides by `count`, or else their number."""
    total = losses if reduction == LossReduction.NONE else ops.sum(losses, losses.axes)
    return _divided(total, reduction, math.prod(shape_of(losses)) if count is None else count)


def spread_gradient(
    grad_out: Array, like: Array, reduction: int, count: Array | None = None
) -> Array:
    """The gradient at each loss before `reduced_loss`, with the axes and type of `like`."""
    shape = shape_of(like)
    grad_out = reshaped(grad_out, []) if math.prod(shape_of(grad_out)) == 1 else grad_out
    spread = Array(hlo.convert(expanded(grad_out, shape), type_of(like))._node, like.axes)
    return _divided(spread, reduction, math.prod(shape) if count is None else count)
