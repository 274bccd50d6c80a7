"""Resampling of signals, images and volumes, with the conventions of PyTorch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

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
    by `nearest`, `nearest-exact`, `linear`, `cubic` or `area`, which is adaptive average pooling"""
    _require_choice("a method", method, ("nearest", "nearest-exact", *_RADIUS, "area"))
    if not isinstance(sizes, Mapping):
        raise Refusal("usage", f'`sizes` is a dict such as {{"h": 224}}, not {sizes!r:.40}')
    if (align_corners or antialias) and method not in _RADIUS:
        raise Refusal("usage", "only `linear` and `cubic` take `align_corners` or `antialias`")
    x = as_array(x)
    result = x if method.startswith("nearest") else widened(x)
    for axis in sorted(x._checked_axes(sizes), key=x.axes.index, reverse=True):
        if as_index(size := sizes[axis]) == x._lengths[axis]:
            continue
        if method == "area":
            result = _averaged(result, axis, size)
        elif method not in _RADIUS:
            result = _nearest(result, axis, size, is_centred=method == "nearest-exact")
        elif antialias:
            result = _filtered(result, axis, size, method, align_corners)
        else:
            result = _interpolated(result, axis, size, method, align_corners)
    return cast_like(x, result)


@operator
def map_coordinates(
    x: Array, coordinates: Mapping[str, Array], method: str = "linear", mode: str = "constant"
) -> Array:
    """`hlo.gather` at places between elements, such as `{"h": rows, "w": columns}`, by `nearest`,
    `linear` or `cubic`. Beyond the ends x is 0, or as NumPy's `edge`, `reflect` or `symmetric` pads
    it"""
    _require_choice("a method", method, ("nearest", *_RADIUS))
    _require_choice("a mode", mode, ("constant", "edge", "reflect", "symmetric"))
    if not isinstance(coordinates, Mapping):
        message = f'`coordinates` is a dict such as {{"h": rows}}, not {coordinates!r:.40}'
        raise Refusal("usage", message)
    wide = widened(x)
    indices, weights, masks, taps = {}, [], [], []
    for axis in wide._checked_axes(coordinates):
        places, size = as_array(coordinates[axis]), wide.size(axis)
        is_between = places._node.dtype.is_float and method != "nearest"
        places = hlo.convert(places, wide._node.dtype)
        if mode != "constant" and method != "cubic":  # this decides ties, and slopes at the ends
            places = _folded(places, size, mode)
        if is_between:
            taps.append(f"{axis}{_TAP}")
            places, shares = _neighbours(places, method, taps[-1])
            weights.append(shares)
        else:
            places = hlo.round_nearest_even(places)
        inside = _folded(places, size, mode)
        indices[axis] = hlo.convert(inside, I32)
        if mode == "constant":
            masks.append(inside == places)
    terms = hlo.gather(wide, **indices)
    for shares in weights:
        terms *= shares
    for mask in masks:
        terms = hlo.select(mask, terms, 0)
    return hlo.convert(wide_sum(terms, taps) if taps else terms, as_array(x)._node.dtype)


def _require_choice(what: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        message = f"{what} is one of {', '.join(choices)}, not {given!r:.40}"
        raise Refusal("usage", message, notes=suggestion(str(given), choices))


def _folded(places: Array, size: Size, mode: str) -> Array:
    """Brings places within an axis: by the mode's reflections, if any, and then by clamping."""
    last = as_array(size, places._node.dtype) - 1
    if mode in ("reflect", "symmetric"):
        margin = 0.5 if mode == "symmetric" else 0
        period = hlo.maximum(last + 2 * margin, 1) * 2
        moved = places + margin
        places = abs(moved - hlo.round_nearest_even(moved / period) * period) - margin
    return hlo.select(places <= 0, 0, hlo.select(places >= last, last, places))


def _neighbours(places: Array, method: str, tap: str) -> tuple[Array, Array]:
    """The whole places around each place, and their weights, along the new axis `tap`."""
    radius, whole = _RADIUS[method], hlo.floor(places)
    steps = hlo.iota(places._node.dtype, **{tap: 2 * radius}) - (radius - 1)
    steps = with_axes(steps, steps._lengths | places._lengths)
    # At a whole place, `abs` and `maximum` would each lose a part of the slope.
    distances = hlo.select(steps > 0, steps - (places - whole), (places - whole) - steps)
    weights = 1 - distances if method == "linear" else _weights(distances, method, -0.75)
    return steps + whole, weights


def adaptive_windows(axis: str, old: int, new: int, tap: str) -> tuple[Array, Array]:
    """The places that each of `new` even windows over an axis touches, along `tap`, and whether
    each counts, since some windows are shorter than others."""
    most = -(-(old + new - math.gcd(old, new)) // new)
    edges = hlo.iota(I64, **{axis: new}) * old
    start, stop = (hlo.convert(each // new, I32) for each in (edges, edges + (old + new - 1)))
    steps = hlo.iota(**{tap: most})
    places = with_axes(steps, start._lengths | steps._lengths) + start
    return places, places < stop


def _averaged(x: Array, axis: str, size: Size) -> Array:
    old, new = (fixed_int("with `area`, a length", each) for each in (x.size(axis), size))
    places, is_inside = adaptive_windows(axis, old, new, _TAP)
    weights = hlo.convert(is_inside, x._node.dtype)
    return _weighted(x, axis, places, weights) / wide_sum(weights, [_TAP])


def _nearest(x: Array, axis: str, size: Size, *, is_centred: bool) -> Array:
    places = hlo.iota(F32, **{axis: size}) + (0.5 if is_centred else 0)
    scale = as_array(x.size(axis), F32) / size  # in f32, so that ties fall as PyTorch's do
    return hlo.gather(x, **{axis: hlo.convert(places * scale, I32)})


def _sources(
    places: Array, old: Size, new: Size, dtype: DType, *, align_corners: bool = False
) -> tuple[Array, Array]:
    """Where each result lies among the old elements: a whole part and a fraction. They are found
    in integers, so a long axis loses no precision."""
    before, after = as_array(old, I64), as_array(new, I64)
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
    results = hlo.iota(I64, **{axis: size})
    sources = _sources(results, x.size(axis), size, x._node.dtype, align_corners=align_corners)
    places, distances = _taps(*sources, _RADIUS[method])
    return _weighted(x, axis, places, _weights(distances, method, -0.75))


def _filtered(x: Array, axis: str, size: Size, method: str, align_corners: bool) -> Array:
    """Averages under a filter that widens as the axis shrinks, as Pillow does. As in PyTorch,
    `align_corners` changes only the scale."""
    old, new = (fixed_int("with `antialias`, a length", each) for each in (x.size(axis), size))
    before, after = old, new
    if align_corners:
        before, after = (old - 1, new - 1) if new > 1 else (0, 1)
    width = max(before / after, 1)
    sources = _sources(hlo.iota(I64, **{axis: new}), before, after, x._node.dtype)
    places, distances = _taps(*sources, math.ceil(_RADIUS[method] * width))
    is_inside = (places >= 0) & (places < old)
    weights = hlo.select(is_inside, _weights(distances / width, method, -0.5), 0)
    return _weighted(x, axis, places, weights / wide_sum(weights, [_TAP]))
