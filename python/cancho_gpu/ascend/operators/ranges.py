"""Ranges and one-hot codes."""

from __future__ import annotations

import math

import numpy as np

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Scalar, Tensor
from cancho_gpu.ascend.positional import promoted, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.ir.types import F64


def _rounding_error(start: Array, end: Array, step: Array) -> Array:
    """A bound on the error of a range's span. Among whole numbers it is a whole number too."""
    error = (abs(start) + abs(end)) * float(2 * np.finfo(start.dtype).eps)
    first, second, third = (hlo.floor(x) == x for x in (start, end, step))
    return hlo.select(first & second & third, hlo.floor(error), error)


@operator("Arange")
def arange(start: Double, end: Double, step: Double, out: Out) -> Array:
    """`torch.arange`, which stops before `end`. `out` must have that length, to within rounding"""
    start, end, step = promoted(start, end, step)
    count, dtype = math.prod(out.shape), type_of(start)
    span, stride = (end - start) * hlo.sign(step), abs(step)
    slack = _rounding_error(start, end, step) if dtype.is_float else 0
    last, past = stride * (count - 1), stride * count
    is_fit = (step != 0) & (last < span + slack) & (span <= past + slack)
    require_all(is_fit, f"the range does not have the {count} elements of `out`")
    return hlo.convert(start + hlo.iota(dtype, place=count) * step, out.dtype)


variant("Range", arange, start=Scalar, end=Scalar, step=Scalar)


def _evenly_spaced(start: Array, end: Array, steps: int) -> Array:
    """Each half is measured from its own end, so that both ends are exact."""
    require(steps >= 0, f"`steps` cannot be negative: {steps}")
    start, end = (x if type_of(x).is_float else hlo.convert(x, F64) for x in promoted(start, end))
    step = (end - start) / max(steps - 1, 1)
    places = hlo.iota(type_of(start), place=steps)
    from_end = end - (steps - 1 - places) * step
    return hlo.select(places < max(steps // 2, 1), start + places * step, from_end)


@operator("Linspace")
def linspace(start: Scalar, end: Scalar, steps: int, out: Out) -> Array:
    """`torch.linspace`"""
    return hlo.convert(_evenly_spaced(start, end, steps), out.dtype)


@operator("LogSpace")
def logspace(start: Scalar, end: Scalar, steps: int, base: Double, out: Out) -> Array:
    """`torch.logspace`"""
    return hlo.convert(hlo.power(*promoted(base, _evenly_spaced(start, end, steps))), out.dtype)


@operator("OneHot")
def one_hot(ids: Tensor, classes: int, on: Double, off: Double, out: Out) -> Array:
    """`on` at each id along a new last dimension, and `off` elsewhere"""
    is_on = ops.one_hot(checked_indices(ids, classes), "class", classes, "bool")
    return hlo.select(is_on, hlo.convert(on, out.dtype), hlo.convert(off, out.dtype))
