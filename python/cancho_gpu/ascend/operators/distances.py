"""Distances and transport.

Points are the rows of a matrix, and any dimensions before its two are a batch.
"""

from __future__ import annotations

import math

import numpy as np

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.effects import checked_indices
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.matrices import batched_together, real_matrices
from cancho_gpu.ascend.positional import length, named, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant


def _point_sets(x: Array, other: Array) -> tuple[Array, Array]:
    x, other = batched_together(x, other)
    require(x.shape[-1] == other.shape[-1], "the points must have as many coordinates")
    return named(x, "... point coordinate"), named(other, "... other coordinate")


def _differences(x: Array, other: Array) -> Array:
    """Each point less each of the others."""
    return hlo.broadcast_in_dim(x, other=length(other, "other")) - other


def _norm(differences: Array, p: float) -> Array:
    require(p >= 0, f"`p` cannot be {p}")
    return ops.vector_norm(differences, "coordinate", p)


def _matching(x: Array, like: Array, name: str) -> Array:
    """x with the axes and the type of `like`."""
    require(x.shape == like.shape, f"`{name}` needs the shape {list(like.shape)}")
    return Array(hlo.convert(x, type_of(like))._node, like.axes)


@operator("Cdist")
def cdist(x: Tensor, other: Tensor, p: float, out: Out) -> Array:
    """`torch.cdist`"""
    x, other = _point_sets(x, other)
    return with_axes(_norm(_differences(x, other), p), [*x.axes[:-1], "other"])


@operator("CdistBackward")
def cdist_backward(
    grad_out: Tensor, x: Tensor, other: Tensor, p: float, distances: Tensor, grad_x: Out
) -> Array:
    """The gradient of `Cdist` for x, from its result"""
    x, other = _point_sets(x, other)
    exact = cdist(x, other, p, grad_x)
    grad_out = _matching(grad_out, exact, "grad_out")
    distances = _matching(distances, exact, "distances")
    differences = _differences(x, other)
    size = abs(differences)
    if math.isinf(p):  # rounded distances would equal no difference
        slope = hlo.convert(size == exact, type_of(x))
    else:
        slope = hlo.select((size == 0) | (p == 0), 0, (size / distances) ** (p - 1))
    return with_axes(ops.sum(hlo.sign(differences) * slope * grad_out, "other"), x.axes)


@operator("Pdist")
def pdist(x: Tensor, p: float, out: Out) -> Array:
    """`torch.pdist`"""
    x = named(real_matrices(x), "point coordinate")
    first, second = (
        hlo.gather(x, point=hlo.constant(each.astype(np.int32), "pair"))
        for each in np.triu_indices(length(x, "point"), 1)
    )
    return _norm(first - second, p)


variant("PdistForward", pdist)


@operator("ChamferDistanceBackward")
def chamfer_distance_backward(
    grad_out: Tensor, x: Tensor, other: Tensor, nearest: Tensor, grad_x: Out
) -> Array:
    """The gradient for x of each point's squared distance to its `nearest` among the others"""
    x, other = _point_sets(x, other)
    require(nearest.shape == x.shape[:-1], "`nearest` needs one index for each point of x")
    nearest = Array(checked_indices(nearest, length(other, "other"))._node, x.axes[:-1])
    grad_out = _matching(grad_out, hlo.convert(nearest, type_of(x)), "grad_out")
    return 2 * (x - hlo.gather(other, other=nearest)) * grad_out


@operator("Sinkhorn")
def sinkhorn(x: Tensor, tau: float, iterations: int, out: Out) -> Array:
    """Scales the rows and then the columns to sum to 1, so many times. One whose sum is not
    positive is left alone. `tau` must be 1"""
    require(tau == 1, f"`tau` must be 1, not {tau}")
    require(iterations >= 0, f"`iterations` cannot be {iterations}")

    def balanced(_: Array, x: Array) -> Array:
        for axis in ("column", "row"):
            total = ops.sum(x, axis)
            x /= hlo.select(total > 0, total, 1)
        return x

    result: Array = hlo.fori_loop(0, iterations, balanced, real_matrices(x))
    return result


variant("MhcSinkhorn", sinkhorn)
