"""Convolution.

x is `[n, c, ...]`, and a weight `[c_out, c / groups, ...]`, or if transposed
`[c, c_out / groups, ...]`. A list of settings has a number for each spatial dimension, or one for
all. `cube_math_type` and `WeightNz` are as for products.
"""

from __future__ import annotations

import math
from typing import Any

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, as_array, with_axes
from cancho_gpu.arrays.autodiff.transforms import vjp
from cancho_gpu.arrays.operations.shaping import windows
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.images import by_axis, floats, image, require_shape, spatial_axes
from cancho_gpu.ascend.kinds import Double, Int8, Ints, Out, OutputSpec, Tensor
from cancho_gpu.ascend.operators.products import contracted, require_math_type
from cancho_gpu.ascend.positional import (
    length,
    named,
    numbered,
    permuted,
    promoted,
    reshaped,
    shape_of,
    type_of,
)
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.ir.types import I64

Settings = dict[str, int]


def _operands(x: Array, weight: Array, groups: int, transposed: bool = False) -> list[Array]:
    """Both with named axes: the weight's `c` is summed, and its `o` makes the result's channels."""
    rank = weight.ndim - 2
    channels = ["c", "o"] if transposed else ["o", "c"]
    x = image(x, rank)
    weight = image(weight, rank)
    weight = named(weight, " ".join([*channels, *spatial_axes(rank)]))
    count = shape_of(weight)[0]
    require(groups > 0 and count % groups == 0, f"{count} channels make no {groups} groups")
    wanted = length(weight, "c") * (1 if transposed else groups)
    require(length(x, "c") == wanted, f"x has {length(x, 'c')} channels, but needs {wanted}")
    return promoted(x, weight)


def _settings(rank: int, stride: Ints, padding: Ints, dilation: Ints) -> list[Settings]:
    return [
        by_axis("stride", stride, rank),
        by_axis("padding", padding, rank, 0),
        by_axis("dilation", dilation, rank),
    ]


def _require_room(x: Array, weight: Array, padding: Settings, dilation: Settings) -> None:
    for axis, gap in dilation.items():
        span, room = (length(weight, axis) - 1) * gap + 1, length(x, axis) + 2 * padding[axis]
        require(span <= room, f"a window of {span} exceeds a length of {room}")


def _sums(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Array:
    """The plain convolution, with x's axes."""
    x, weight = _operands(x, weight, groups)
    steps, edges, gaps = _settings(weight.ndim - 2, stride, padding, dilation)
    _require_room(x, weight, edges, gaps)
    return Array(hlo.convolution(x, weight, "c", steps, edges, gaps, groups)._node, x.axes)


def _transposed_sums(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, extra: Ints, groups: int
) -> Array:
    x, weight = _operands(x, weight, groups, transposed=True)
    steps, edges, gaps = _settings(weight.ndim - 2, stride, padding, dilation)
    extras = by_axis("output_padding", extra, weight.ndim - 2, 0)
    for axis, more in extras.items():
        step, gap = steps[axis], gaps[axis]
        require(more < max(step, gap), "`output_padding` must be below the stride or the dilation")
        reach = (length(x, axis) - 1) * step + (length(weight, axis) - 1) * gap + more
        require(2 * edges[axis] <= reach, f"a padding of {edges[axis]} leaves no result")
    return ops.conv_transpose(x, weight, "c", None, steps, edges, extras, gaps, groups)


def _with_bias(sums: Array, bias: Array | None) -> Array:
    if bias is None:
        return sums
    require_shape("bias", bias.shape, [length(sums, "c")])
    return hlo.add(*promoted(sums, named(bias, "c")))


@operator("Convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints | None,
    groups: int,
    out: Out,
    cube_math_type: Int8,
) -> Array:
    """`torch.convolution`, in one to three dimensions"""
    require_math_type(cube_math_type)
    extra = output_padding or (0,)
    if transposed:
        sums = _transposed_sums(floats(x), weight, stride, padding, dilation, extra, groups)
    else:
        require(not any(extra), "only a transposed convolution has `output_padding`")
        sums = _sums(x, weight, stride, padding, dilation, groups)
    return _with_bias(sums, bias)


@operator("ConvolutionBackward")
def convolution_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints | None,
    groups: int,
    grad_x: Out | None,
    grad_weight: Out | None,
    grad_bias: Out | None,
    cube_math_type: Int8,
) -> list[Array]:
    """The gradients of `Convolution`"""
    settings = stride, padding, dilation, transposed, output_padding, groups
    out = OutputSpec(type_of(grad_out), shape_of(grad_out))

    def forward(x: Array, weight: Array) -> Array:
        return convolution(x, weight, None, *settings, out, cube_math_type)

    sums, pull_back = vjp(forward, floats(x), floats(weight))
    require_shape("grad_out", grad_out.shape, sums.shape)
    require_shape("bias", bias_shape or [length(sums, "c")], [length(sums, "c")])
    grad_out = Array(hlo.convert(grad_out, type_of(sums))._node, sums.axes)
    return [*pull_back(grad_out), ops.sum(grad_out, grad_out._axes_except("c"))]


_BARE: dict[str, Any] = {"bias": None, "output_padding": None, "cube_math_type": 0}
variant("Convolution_redline", convolution)
variant("ConvolutionBackward_redline", convolution_backward)
variant("Convolution3d", convolution, transposed=False, **_BARE)
variant("ConvolutionTranspose2d", convolution, transposed=True, **_BARE)
for _name, _order in {
    "Data": "grad_out weight stride padding dilation groups grad_x",
    "Weight": "x grad_out stride padding dilation groups grad_weight",
}.items():
    backward(f"ConvolutionBackward{_name}", convolution, _order, transposed=False, **_BARE)


@operator("ConvDepthwise2d")
def depthwise_convolution(
    x: Tensor,
    weight: Tensor,
    kernel: Ints,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    out: Out,
) -> Array:
    """`torch.conv2d` with a group for each of x's channels"""
    sizes = by_axis("kernel", kernel, 2).values()
    require_shape("weight", weight.shape, (*weight.shape[:1], 1, *sizes))
    return _with_bias(_sums(x, weight, stride, padding, dilation, length(image(x, 2), "c")), bias)


@operator("ConvTbc")
def time_major_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, out: Out
) -> Array:
    """`torch.conv_tbc`, for x `[time, n, c]` and a weight `[time, c, c_out]`"""
    x, weight = permuted(x, [1, 2, 0]), permuted(weight, [2, 1, 0])
    return permuted(_with_bias(_sums(x, weight, (1,), (padding,), (1,), 1), bias), [2, 0, 1])


backward(
    "ConvTbcBackward ConvTbcBackward_redline",
    time_major_convolution,
    "grad_out x weight padding grad_x grad_weight grad_bias",
    grad_x=Out | None,
    grad_weight=Out | None,
)


@operator("QuantConvolution")
def quantized_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Double,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    out: Out,
) -> Array:
    """The convolution of bytes, summed in i32, times `scale`, plus `bias`"""
    for dtype in (type_of(x), type_of(weight)):
        require(dtype.is_integer and dtype.size == 1, f"it takes i8 or u8, not {dtype}")
    x, weight = hlo.convert(x, "i32"), hlo.convert(weight, "i32")
    sums = _sums(x, weight, stride, padding, dilation, groups)
    return _with_bias(hlo.convert(sums, type_of(scale)) * scale, bias)


variant("QuantConvolutionWeightNz", quantized_convolution)


@operator("CalculateConvolutionWeightSize")
def weight_size(shape: Ints, out: Out) -> Array:
    """The number of elements to allocate for a weight of this shape, which is stored densely"""
    require(min(shape, default=0) > 0, "a weight's lengths must be positive")
    require(math.prod(shape) <= I64.highest, "the weight has too many elements to count")
    return as_array(math.prod(shape), I64)


@operator("DeformableConv2d")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    out: Out,
) -> Array:
    """`torchvision.ops.deform_conv2d`. For each group of x's channels and each tap, `offset` has a
    channel for the move down and one for the move across, and `mask` has one"""
    x, weight = named(floats(x), "n c h w"), named(weight, "o c h w")
    groups = length(x, "c") // max(length(weight, "c"), 1)
    x, weight = _operands(x, weight, groups)
    steps, edges, gaps = _settings(2, stride, padding, dilation)
    _require_room(x, weight, edges, gaps)
    kernel = {axis: length(weight, axis) for axis in "hw"}
    batch, _, rows, columns = shape_of(windows(x, kernel, 0, steps, edges, gaps))[:4]
    taps = math.prod(kernel.values())
    fields = max(length(named(offset, "n c h w"), "c") // (2 * taps), 1)
    require_shape("offset", offset.shape, (batch, fields * taps * 2, rows, columns))
    require(length(x, "c") % fields == 0, f"{length(x, 'c')} channels make no {fields} groups")
    moves = reshaped(floats(offset), (batch, fields, *kernel.values(), 2, rows, columns))
    moves = named(moves, "n field tap_h tap_w pair out_h out_w")
    places = {}
    for at, axis in enumerate("hw"):
        move = hlo.slice(moves, pair=at)
        start, tap = (
            hlo.iota(type_of(move), **{name: length(move, name)})
            for name in (f"out_{axis}", f"tap_{axis}")
        )
        places[axis] = move + (start * steps[axis] - edges[axis]) + tap * gaps[axis]
    samples = ops.map_coordinates(hlo.reshape(x, "c", field=fields, c=None), places)
    if mask is not None:
        require_shape("mask", mask.shape, (batch, fields * taps, rows, columns))
        mask = reshaped(mask, (batch, fields, *kernel.values(), rows, columns))
        samples = hlo.multiply(*promoted(samples, named(mask, "n field tap_h tap_w out_h out_w")))
    samples = hlo.reshape(samples, "field c", group=groups, c=None)
    weight = hlo.reshape(named(weight, "o c tap_h tap_w"), "o", group=groups, o=None)
    sums = hlo.reshape(contracted(weight, samples, ["c", "tap_h", "tap_w"]), "group o", c=None)
    return numbered(_with_bias(with_axes(sums, ["n", "c", "out_h", "out_w"]), bias))
