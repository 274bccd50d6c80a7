"""What operators on signals, images and volumes share: their layout, and their settings by axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import OutputSpec
from cancho_gpu.ascend.positional import filled, length, named, shape_of, type_of
from cancho_gpu.diagnostics import listed
from cancho_gpu.ops.precision import lowest


def spatial_axes(rank: int) -> list[str]:
    require(1 <= rank <= 3, f"there must be 1 to 3 spatial dimensions, not {rank}")
    return ["d", "h", "w"][-rank:]


def image(x: Array, rank: int) -> Array:
    """Names the axes of `[n, c, d, h, w]`, of which `n` may be absent, for this spatial rank."""
    leading = ["c"] if x.ndim == rank + 1 else ["n", "c"]
    x = named(x, " ".join([*leading, *spatial_axes(rank)]))
    require(0 not in x.shape[-rank:], f"the shape {listed(x.shape)} has no pixels")
    return x


def floats(x: Array) -> Array:
    require(type_of(x).is_float, f"it takes floats, not {type_of(x)}")
    return x


def require_shape(name: str, found: Sequence[object], wanted: Sequence[object]) -> None:
    message = f"`{name}` has the shape {listed(found)}, but needs {listed(wanted)}"
    require(tuple(found) == tuple(wanted), message)


def zeros_for(out: OutputSpec) -> Array:
    return filled(out.shape, 0, out.dtype.compute)


def by_axis(name: str, values: Sequence[int], rank: int, least: int = 1) -> dict[str, int]:
    """A setting for each spatial axis, from so many numbers, or from one for all."""
    require(len(values) in (1, rank), f"`{name}` needs 1 or {rank} numbers, not {len(values)}")
    require(min(values) >= least, f"`{name}` must be at least {least}, not {min(values)}")
    return {axis: values[at % len(values)] for at, axis in enumerate(spatial_axes(rank))}


def output_sizes(x: Array, out: OutputSpec, rank: int) -> dict[str, int]:
    """The spatial lengths of an output, whose other lengths must be x's."""
    require_shape("out", out.shape, (*x.shape[:-rank], *out.shape[-rank:]))
    return by_axis("out", out.shape[-rank:], rank)


def pixel_numbers(x: Array, rank: int) -> Array:
    """Each pixel's place in its channel, in row-major order."""
    pixels = hlo.iota(pixel=length(merged_pixels(x, rank), "pixel"))
    return hlo.reshape(pixels, **{axis: length(x, axis) for axis in spatial_axes(rank)})


def merged_pixels(x: Array, rank: int, axis: str = "pixel") -> Array:
    """x with its last `rank` axes as one."""
    leading = dict(zip(x.axes[:-rank], shape_of(x), strict=False))
    return hlo.reshape(x, **leading, **{axis: math.prod(shape_of(x)[-rank:])})


def greatest_with_place(x: Array, places: Array, axes: Sequence[str]) -> list[Array]:
    """The maximum over axes, and its place: the first of equals, or the last NaN, as in PyTorch.
    Elements whose place is -1 do not count, and if none counts the place is -1."""
    places, none = with_axes(places, x._lengths), type_of(places).highest
    greatest = ops.max(hlo.select(places < 0, lowest(x), x), axes)
    keys = hlo.select(x != x, ~places, hlo.select(x == greatest, places, none))
    key = ops.min(hlo.select(places < 0, none, keys), axes)
    return [greatest, hlo.select(key == none, -1, hlo.select(key < 0, ~key, key))]
