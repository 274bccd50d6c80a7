"""Upsampling and grid sampling.

Tensors are `[n, c, ...]`. Upsampling goes to the size of `out`, which may also be the smaller.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.arrays.autodiff.transforms import vjp
from cancho_gpu.ascend.effects import checked_indices
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.images import (
    floats,
    image,
    output_sizes,
    require_shape,
    spatial_axes,
    zeros_for,
)
from cancho_gpu.ascend.kinds import Ints, Out, OutputSpec, Tensor
from cancho_gpu.ascend.positional import length, named, promoted, shape_of, type_of
from cancho_gpu.ascend.table import OPERATORS, operator
from cancho_gpu.ascend.variants import backward, variant

_GRID = ("n", "h", "w", "coordinate")


def _define_nearest(name: str, method: str, rank: int) -> None:
    def upsample(x: Tensor, out: Out) -> Array:
        x = image(x, rank)
        return ops.resize(x, output_sizes(x, out, rank), method)

    upsample.__doc__ = f"`torch.nn.functional.interpolate` by `{method}`"
    operator(name)(upsample)
    backward(f"{name}Backward", upsample, "grad_out grad_x")


def _define_smooth(name: str, method: str, rank: int, antialias: bool = False) -> None:
    def upsample(x: Tensor, align_corners: bool, out: Out) -> Array:
        x = image(floats(x), rank)
        return ops.resize(x, output_sizes(x, out, rank), method, align_corners, antialias)

    mode = ["", "bi", "tri"][rank - 1] + method
    upsample.__doc__ = f"`torch.nn.functional.interpolate` by `{mode}`"
    upsample.__doc__ += ", with `antialias`" * antialias
    operator(name)(upsample)
    if method == "linear" and not antialias:
        backward(f"{name}Backward", upsample, "grad_out align_corners grad_x")


def _define_sized_backward(name: str, forward: str) -> None:
    def gradient(
        grad_out: Tensor,
        output_size: Ints,
        input_size: Ints,
        align_corners: bool,
        scale_h: float,
        scale_w: float,
        grad_x: Out,
    ) -> Array:
        x, grad_out = image(zeros_for(grad_x), 2), image(floats(grad_out), 2)
        require_shape("grad_out", grad_out.shape, (*x.shape[:-2], *output_size))
        require_shape("grad_x", x.shape, (*x.shape[: -len(input_size)], *input_size))
        for axis, scale in (("h", scale_h), ("w", scale_w)):
            ratio = length(grad_out, axis) / length(x, axis)
            is_ratio = scale <= 0 or math.isclose(scale, ratio, rel_tol=1e-6)
            require(is_ratio, f"`scale_{axis}` must be 0 or {ratio}, not {scale}")
        out = OutputSpec(type_of(grad_out), shape_of(grad_out))
        settings = {"align_corners": align_corners, "out": out}
        x = hlo.convert(x, out.dtype)
        _, pull_back = vjp(lambda x: OPERATORS[forward].body({"x": x} | settings)["out"], x)
        found: Array = pull_back(grad_out)[0]
        return found

    gradient.__doc__ = f"The gradient of `{forward}`. A scale is 0, or the ratio of the sizes"
    operator(name)(gradient)


for _rank in (1, 2, 3):
    _define_nearest(f"UpsampleNearest{_rank}d", "nearest", _rank)
    _define_nearest(f"UpsampleNearestExact{_rank}d", "nearest-exact", _rank)
_define_smooth("UpsampleLinear1d", "linear", 1)
_define_smooth("UpsampleBilinear2d", "linear", 2)
_define_smooth("UpsampleTrilinear3d", "linear", 3)
_define_smooth("UpsampleBicubic2d", "cubic", 2)
_define_smooth("UpsampleBilinear2dAA", "linear", 2, antialias=True)
_define_smooth("UpsampleBicubic2dAA", "cubic", 2, antialias=True)
_define_sized_backward("UpsampleBicubic2dBackward", "UpsampleBicubic2d")
_define_sized_backward("UpsampleBilinear2dAABackward", "UpsampleBilinear2dAA")
_define_sized_backward("UpsampleBicubic2dAAGrad", "UpsampleBicubic2dAA")
for _name in ("UpsampleNearest1d", "UpsampleNearest2d", "UpsampleBilinear2dBackward"):
    variant(f"{_name}V2", OPERATORS[_name])
variant("UpsampleBilinear2D", OPERATORS["UpsampleBilinear2d"])


def _define_grid_sampler(rank: int) -> None:
    axes = spatial_axes(rank)
    points = [f"out_{axis}" for axis in axes]

    def sample(
        x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool, out: Out
    ) -> Array:
        """`torch.nn.functional.grid_sample`. `interpolation` is 0 for linear, 1 for nearest and 2
        for cubic; `padding` is 0 for zeros, 1 for the border and 2 for reflection"""
        require(0 <= interpolation <= 2, f"`interpolation` is 0 to 2, not {interpolation}")
        require(0 <= padding <= 2, f"`padding` is 0 to 2, not {padding}")
        require(interpolation != 2 or rank == 2, "cubic sampling is only for two dimensions")
        x = image(named(floats(x), " ".join(["n", "c", *axes])), rank)
        grid = named(floats(grid), " ".join(["n", *points, "coordinate"]))
        require_shape("grid", grid.shape, (x.shape[0], *grid.shape[1:-1], rank))
        places = {}
        for at, axis in enumerate(reversed(axes)):
            unit, size = hlo.slice(grid, coordinate=at) + 1, length(x, axis)
            places[axis] = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        method = ["linear", "nearest", "cubic"][interpolation]
        mode = ["constant", "edge", "reflect" if align_corners else "symmetric"][padding]
        return with_axes(ops.map_coordinates(x, places, method, mode), ["n", "c", *points])

    operator(f"GridSampler{rank}D")(sample)
    variant(f"GridSample{rank}d", sample, interpolation=0, padding=0)
    backward(
        f"GridSampler{rank}DBackward",
        sample,
        "grad_out x grid interpolation padding align_corners grad_x grad_grid",
        grad_x=Out | None,
        grad_grid=Out | None,
    )


_define_grid_sampler(2)
_define_grid_sampler(3)


@operator("AffineGrid")
def affine_grid(theta: Tensor, height: int, width: int, align_corners: bool, out: Out) -> Array:
    """`torch.nn.functional.affine_grid`, for `theta [n, 2, 3]`"""
    theta = named(floats(theta), "n coordinate term")
    require_shape("theta", theta.shape, (theta.shape[0], 2, 3))
    require(min(height, width) > 0, f"a grid of {height} by {width} has no points")
    across, down, shift = (
        with_axes(hlo.broadcast_in_dim(hlo.slice(theta, term=at), h=height, w=width), _GRID)
        for at in range(3)
    )

    def centres(axis: str, size: int) -> Array:
        doubled = hlo.iota(type_of(theta), **{axis: size}) * 2 - (size - 1)
        return doubled / max(size - align_corners, 1)

    return across * centres("w", width) + down * centres("h", height) + shift


@operator("ThreeInterpolateBackward")
def three_interpolate_backward(
    grad_out: Tensor, indices: Tensor, weight: Tensor, count: int, grad_x: Out
) -> Array:
    """The gradient of x `[n, c, count]`, where each point of `[n, c, point]` sums three of x's by
    `indices` and `weight`, both `[n, point, 3]`"""
    grad_out, weight = promoted(floats(grad_out), weight)
    batch, channels, points = shape_of(grad_out := named(grad_out, "n c point"))
    require_shape("indices", indices.shape, (batch, points, 3))
    require_shape("weight", weight.shape, indices.shape)
    require_shape("grad_x", grad_x.shape, (batch, channels, count))
    shares = hlo.broadcast_in_dim(grad_out, near=3) * named(weight, "n point near")
    sources = checked_indices(named(indices, "n point near"), count)
    zeros = named(hlo.convert(zeros_for(grad_x), type_of(shares)), "n c source")
    return hlo.scatter(zeros, shares, "add", source=sources)
