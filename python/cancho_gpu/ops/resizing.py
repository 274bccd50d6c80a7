"""Resizing of signals, images and volumes, with the conventions of PyTorch's `interpolate`."""

from __future__ import annotations

import math
from collections.abc import Mapping

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, as_array, with_axes
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import Length, as_index
from cancho_gpu.arrays.operations.reductions import wide_sum
from cancho_gpu.arrays.operations.shaping import fixed_int
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.ir.types import F32, I32, I64, DType
from cancho_gpu.ops.precision import cast_like, widened

_RADIUS = {"linear": 1, "cubic": 2}  # of each filter, in elements
_METHODS = ("nearest", "nearest-exact", *_RADIUS)
_TAP = "'"  # the axis of the elements that one result is made of

Size = int | Length


@operator
def resize(
    x: Array,
    sizes: Mapping[str, Size],
    method: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
) -> Array:
    """Resamples axes to new lengths, such as `{"h": 224, "w": 224}`, as PyTorch's `interpolate`:
    by `nearest`, `nearest-exact`, `linear` or `cubic`"""
    if method not in _METHODS:
        message = f"a method is one of {', '.join(_METHODS)}, not {method!r:.40}"
        raise Refusal("usage", message, notes=suggestion(str(method), _METHODS))
    if not isinstance(sizes, Mapping):
        raise Refusal("usage", f'`sizes` is a dict such as {{"h": 224}}, not {sizes!r:.40}')
    if bool(align_corners) + bool(antialias) > (method in _RADIUS):
        message = "only `linear` and `cubic` take `align_corners` or `antialias`, and not both"
        raise Refusal("usage", message)
    x = as_array(x)
    result = widened(x) if method in _RADIUS else x
    for axis in sorted(x._checked_axes(sizes), key=x.axes.index, reverse=True):
        if as_index(size := sizes[axis]) == x._lengths[axis]:
            continue
        if method not in _RADIUS:
            result = _nearest(result, axis, size, is_centred=method == "nearest-exact")
        elif antialias:
            result = _filtered(result, axis, size, method)
        else:
            result = _interpolated(result, axis, size, method, align_corners)
    return cast_like(x, result)


def _nearest(x: Array, axis: str, size: Size, *, is_centred: bool) -> Array:
    places = hlo.iota(F32, **{axis: size}) + (0.5 if is_centred else 0)
    scale = as_array(x.size(axis), F32) / size  # in f32, so that ties fall as PyTorch's do
    return hlo.gather(x, **{axis: hlo.convert(places * scale, I32)})


def _sources(
    axis: str, old: Size, new: Size, dtype: DType, *, align_corners: bool = False
) -> tuple[Array, Array]:
    """Where each result lies among the old elements: a whole part and a fraction. They are found
    in integers, so a long axis loses no precision."""
    places, before, after = hlo.iota(I64, **{axis: new}), as_array(old, I64), as_array(new, I64)
    if align_corners:
        above, below = places * (before - 1), hlo.maximum(after - 1, 1)
    else:
        above, below = (places * 2 + 1) * before - after, after * 2
    fraction = hlo.convert(above % below, dtype) / hlo.convert(below, dtype)
    return hlo.convert(above // below, I32), fraction


def _taps(whole: Array, fraction: Array, radius: int) -> tuple[Array, Array]:
    """The places of the elements around each source, and their distances from it."""
    steps = hlo.iota(**{_TAP: 2 * radius}) - (radius - 1)
    steps = with_axes(steps, whole._lengths | steps._lengths)
    return steps + whole, abs(hlo.convert(steps, fraction._node.dtype) - fraction)


def _weights(distance: Array, method: str, slope: float) -> Array:
    """A triangle, or Keys's cubic with this slope at the distance 1."""
    if method == "linear":
        return hlo.maximum(1 - distance, 0)
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * slope
    return hlo.select(distance < 1, near, hlo.select(distance < 2, far, 0))


def _weighted(x: Array, axis: str, places: Array, weights: Array) -> Array:
    terms = hlo.gather(x, **{axis: places})
    return wide_sum(hlo.select(weights == 0, 0, terms * weights), [_TAP])


def _interpolated(x: Array, axis: str, size: Size, method: str, align_corners: bool) -> Array:
    """Interpolates between the nearest elements. Those at the ends are repeated."""
    sources = _sources(axis, x.size(axis), size, x._node.dtype, align_corners=align_corners)
    places, distances = _taps(*sources, _RADIUS[method])
    return _weighted(x, axis, places, _weights(distances, method, -0.75))


def _filtered(x: Array, axis: str, size: Size, method: str) -> Array:
    """Averages under a filter that widens as the axis shrinks, as Pillow does."""
    old = fixed_int("with `antialias`, a length", x.size(axis))
    width = max(old / fixed_int("with `antialias`, a length", size), 1)
    sources = _sources(axis, old, size, x._node.dtype)
    places, distances = _taps(*sources, math.ceil(_RADIUS[method] * width))
    is_inside = (places >= 0) & (places < old)
    weights = hlo.select(is_inside, _weights(distances / width, method, -0.5), 0)
    return _weighted(x, axis, places, weights / wide_sum(weights, [_TAP]))
