"""Convolution, as a product of the kernel and the windows of the input."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cancho_gpu.arrays.array import Array, as_array, view, with_axes
from cancho_gpu.arrays.graph import fastest_axis
from cancho_gpu.arrays.operations.reductions import dot_general
from cancho_gpu.arrays.operations.shaping import (
    PerAxis,
    edge_pair,
    fixed_int,
    pad,
    per_axis,
    reshape,
    windows,
)
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import index

_SHORT_AXIS = 32  # a product is slow if it sums, or has columns, along an axis shorter than this
_MOST_COPIED = 4  # elements of the windows that are worth copying for each element of the result


class _Window(NamedTuple):
    """How the kernel moves over the input, by spatial axis."""

    sizes: Mapping[str, int]
    strides: Mapping[str, Any]
    padding: Mapping[str, Any]
    dilation: Mapping[str, Any]

    def over(self, x: Array) -> Array:
        return windows(x, self.sizes, 0, self.strides, self.padding, self.dilation)

    def without(self, axis: str) -> _Window:
        return _Window(*({a: value for a, value in part.items() if a != axis} for part in self))


def window_length(kernel: Array, axis: str) -> int:
    """A kernel's length along a spatial axis, which it may have left open by the image's `?`."""
    if not kernel._lengths[axis].is_constant:
        notes = [f"help: an axis with `?` has it in every argument, unless written like `{axis}=3`"]
        message = f"the kernel {kernel} must have a fixed length along `{axis}`"
        raise Refusal("shape", message, notes=notes)
    return fixed_int("a window", kernel._lengths[axis])


def convolution(
    x: Array,
    kernel: Array,
    feature: str,
    strides: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Convolves along the axes that both have besides `feature`. The kernel's one further axis
    replaces `feature`"""
    x, kernel = map(as_array, (x, kernel))
    feature = x._checked_axis(kernel._checked_axis(feature))
    spatial = [axis for axis in x._axes_except(feature) if axis in kernel.axes]
    if len(extra := kernel._axes_except(feature, *spatial)) != 1:
        raise Refusal("axis", f"the kernel {kernel} must have just one axis that {x} lacks")
    (out_feature,) = extra
    order = [out_feature if axis == feature else axis for axis in x.axes]
    options = (("strides", strides, 1), ("padding", padding, 0), ("dilation", dilation, 1))
    window = _Window(
        {axis: window_length(kernel, axis) for axis in spatial},
        *(dict(zip(spatial, per_axis(n, v, spatial, d), strict=True)) for n, v, d in options),
    )
    # The primed axes run within a window.
    kernel = Array(kernel._node, [f"{axis}'" if axis in spatial else axis for axis in kernel.axes])
    summed = [feature, *(f"{axis}'" for axis in spatial)]
    if fixed_int("groups", groups) > 1:
        x = reshape(x, [feature], **{"'": groups, feature: None})
        kernel = reshape(kernel, [out_feature], **{"'": groups, out_feature: None})
        result = dot_general(kernel, window.over(x), summed, ["'"])
        return with_axes(reshape(result, ["'", out_feature], **{out_feature: None}), order)
    # This checks the operands, even where the product is then computed otherwise.
    result = dot_general(kernel, window.over(x), summed)
    if _has_short_sums(x, window, feature):
        outputs = kernel._lengths[out_feature].interval[0]
        most = _MOST_COPIED * outputs // x._lengths[feature].offset
        if _shares_rows(x, window, feature, most):
            result = _by_shared_rows(x, kernel, window, feature)
        elif math.prod(window.sizes.values()) <= most:
            result = _by_im2col(x, kernel, window, feature)
    return with_axes(result, order)


def _has_short_sums(x: Array, window: _Window, feature: str) -> bool:
    """Whether the features and the taps, as in a network's first layer, gain by being one axis."""
    lengths = [x._lengths[axis] for axis in (feature, *window.sizes)]
    if not x._node.dtype.is_float or not all(n.is_constant and n.offset for n in lengths):
        return False
    summed = [lengths[0].offset, *window.sizes.values()]
    return max(summed) < min(_SHORT_AXIS, math.prod(summed))


def _is_planar(x: Array, feature: str) -> bool:
    """Whether each feature is an image of its own in memory, as in NCHW."""
    return fastest_axis(x._node) != x.axes.index(feature)


def _shares_rows(x: Array, window: _Window, feature: str, most: int) -> bool:
    """Whether `_by_shared_rows` suits, and copies at most `most` taps for each position."""
    first, *rest = window.sizes
    step = window.strides[first]
    if not rest or window.dilation[first] != 1 or step >= window.sizes[first]:
        return False
    is_wide = window.over(x)._lengths[rest[-1]].offset >= _SHORT_AXIS
    return is_wide and step * math.prod(window.sizes[axis] for axis in rest) <= most


def _taps(x: Array, feature: str, axes: Sequence[str]) -> list[str]:
    """The features and the taps along `axes`, in the order that they have in x's memory."""
    taps = [f"{axis}'" for axis in axes]
    return [feature, *taps] if _is_planar(x, feature) else [*taps, feature]


def _padded_copy(x: Array, window: _Window) -> tuple[Array, _Window]:
    """x with its padding in memory, so that strided reads need no test, and the window over it."""
    edges = {axis: pair for axis, n in window.padding.items() if any(pair := edge_pair(n))}
    if edges:
        padded = pad(x, 0, **edges)
        spatial = {axis: padded.size(axis) for axis in window.sizes}
        x = reshape(reshape(padded, list(spatial), **{"'": None}), ["'"], **spatial)
    return x, window._replace(padding={})


def _by_im2col(x: Array, kernel: Array, window: _Window, feature: str) -> Array:
    """Copies the windows into a matrix, with an axis for the positions and one for all else."""
    spatial, summed = list(window.sizes), _taps(x, feature, list(window.sizes))
    inner = [*summed, *spatial] if _is_planar(x, feature) else [*spatial, *summed]
    padded, window = _padded_copy(x, window)
    patches = with_axes(window.over(padded), [*x._axes_except(*inner), *inner])
    matrix = reshape(reshape(patches, summed, **{feature: None}), spatial, **{"'": None})
    result = dot_general(reshape(kernel, summed, **{feature: None}), matrix, [feature])
    if not _is_planar(x, feature):
        result = with_axes(result, [*result.axes[1:], result.axes[0]])
    else:
        result = with_axes(result, [*result.axes[1:-1], result.axes[0], "'"])
    return reshape(result, ["'"], **{axis: patches.size(axis) for axis in spatial})


def _by_shared_rows(x: Array, kernel: Array, window: _Window, feature: str) -> Array:
    """As `_by_im2col`, but windows are not copied along the first axis.

    With that axis outermost in the summed one, windows that overlap along it are overlapping runs
    of the same memory.
    """
    first, *rest = window.sizes
    within, is_planar = _taps(x, feature, rest), _is_planar(x, feature)
    lengths = {a: n for a, n in window.over(x)._lengths.items() if a in x.axes}
    padded, window = _padded_copy(x, window)
    copied = window.without(first).over(padded)
    merged = [first, *within]
    kept = copied._axes_except(*merged)
    at = len(kept) - is_planar  # so the copy reads and writes along x's last axis
    rows = reshape(with_axes(copied, [*kept[:at], *merged, *kept[at:]]), merged, **{feature: None})
    row = math.prod(copied._lengths[axis].offset for axis in within)
    lengths[feature] = index(window.sizes[first] * row)
    reads = {feature: ({first: window.strides[first] * row, feature: 1}, index(0))}
    kernel = reshape(kernel, [f"{first}'", *within], **{feature: None})
    return dot_general(kernel, view(rows, lengths, reads), [feature])
