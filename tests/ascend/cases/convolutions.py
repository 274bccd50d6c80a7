"""Convolution."""

import itertools

import torch
from torch.nn import functional

from ascend.oracles import case, integers, uniform

LINE = {"stride": [2], "padding": [1], "dilation": [1]}
PLANE = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
SPACE = {"stride": [1, 2, 1], "padding": [1], "dilation": [1]}
PLAIN = {"transposed": False, "output_padding": None, "cube_math_type": 0}
TRANSPOSED = {"transposed": True, "output_padding": [1], "cube_math_type": 1}
GROUPED = {"x": (2, 4, 5, 6), "weight": (6, 2, 3, 2), "groups": 2, **PLANE}


def _convolve(
    x, weight, stride, padding, dilation, groups, bias=None, transposed=False, output_padding=None
):
    settings = stride, padding, dilation, transposed, output_padding or [0], groups
    return torch.convolution(x, weight, bias, *settings)


def _gradients(grad_out, x, weight, stride, padding, dilation, transposed, output_padding, groups):
    settings = stride, padding, dilation, transposed, output_padding or [0], groups
    return torch.ops.aten.convolution_backward(
        grad_out, x, weight, grad_out.shape[1:2], *settings, [True] * 3
    )


for given in (
    GROUPED | PLAIN,
    GROUPED | TRANSPOSED | {"weight": (4, 3, 3, 2)},
    {"x": (2, 3, 9), "weight": (6, 3, 4), "groups": 1, **LINE, **PLAIN},
    {"x": (1, 2, 4), "weight": (2, 6, 3), "groups": 1, **LINE, **TRANSPOSED},
):
    case("Convolution", _convolve, bias=(6,), **given)
    operands = {name: torch.zeros(given[name]) for name in ("x", "weight")}
    settings = {name: value for name, value in given.items() if name != "cube_math_type"}
    shape = tuple(_convolve(**settings | operands).shape)
    bias_shape = [6] if given["transposed"] else None
    case("ConvolutionBackward", _gradients, grad_out=shape, bias_shape=bias_shape, **given)
case("Convolution3d", _convolve, x=(1, 2, 3, 5, 4), weight=(3, 2, 2, 3, 2), groups=1, **SPACE)
case(
    "ConvolutionTranspose2d",
    lambda x, weight: functional.conv_transpose2d(x, weight, groups=2, **PLANE),
    **GROUPED | {"weight": (4, 3, 3, 2)},
)
case(
    "ConvolutionBackwardData",
    lambda grad_out, weight: torch.nn.grad.conv2d_input(
        GROUPED["x"], weight, grad_out, groups=2, **PLANE
    ),
    grad_out=(2, 6, 3, 8),
    weight=GROUPED["weight"],
    groups=2,
    **PLANE,
)
case(
    "ConvolutionBackwardWeight",
    lambda x, grad_out: torch.nn.grad.conv2d_weight(
        x, GROUPED["weight"], grad_out, groups=2, **PLANE
    ),
    x=GROUPED["x"],
    grad_out=(2, 6, 3, 8),
    groups=2,
    **PLANE,
)
case(
    "ConvDepthwise2d",
    lambda x, weight, bias: functional.conv2d(x, weight, bias, groups=3, **PLANE),
    x=(2, 3, 5, 6),
    weight=(6, 1, 3, 2),
    kernel=[3, 2],
    bias=(6,),
    **PLANE,
)
case("ConvTbc", torch.conv_tbc, x=(6, 2, 3), weight=(3, 3, 4), bias=(4,), padding=2)
case(
    "QuantConvolution",
    lambda x, weight, bias, scale: functional.conv2d(
        x.double(), weight.double() * scale, bias, groups=2, **PLANE
    ),
    x=integers(-128, 128, GROUPED["x"], torch.int8),
    weight=integers(-128, 128, GROUPED["weight"], torch.int8),
    bias=(6,),
    scale=2**-10,
    groups=2,
    **PLANE,
)
case(
    "CalculateConvolutionWeightSize",
    lambda shape: torch.tensor([torch.Size(shape).numel()]),
    shape=[16, 8, 3, 2],
)


def _deformable(x, weight, offset, mask, bias):
    """For each tap, a pointwise convolution of what `grid_sample` reads at its moved places."""
    (batch, _, height, width), kernel = x.shape, weight.shape[2:]
    stride, padding, dilation = (torch.tensor(each).view(2, 1, 1) for each in PLANE.values())
    results = torch.stack(torch.meshgrid(*map(torch.arange, offset.shape[2:]), indexing="ij"))
    offset = offset.view(batch, -1, *kernel, 2, *offset.shape[2:])
    fields, total = offset.shape[1], bias.view(-1, 1, 1)
    for row, column in itertools.product(*map(range, kernel)):
        tap = torch.tensor([row, column]).view(2, 1, 1) * dilation - padding
        places = (results * stride + tap + offset[:, :, row, column]).flatten(0, 1)
        grid = places.permute(0, 2, 3, 1).flip(-1) * 2 / torch.tensor([width - 1, height - 1]) - 1
        read = functional.grid_sample(
            x.view(len(grid), -1, height, width), grid, align_corners=True
        )
        if mask is not None:
            read = read * mask.view(batch * fields, 1, *kernel, *read.shape[2:])[:, :, row, column]
        total = total + functional.conv2d(
            read.view(batch, -1, *read.shape[2:]),
            weight[:, :, row, column, None, None],
            groups=x.shape[1] // weight.shape[1],
        )
    return total


for channels, fields, mask in ((4, 2, uniform(0, 1, (2, 12, 3, 8))), (2, 1, None)):
    case(
        "DeformableConv2d",
        _deformable,
        x=GROUPED["x"],
        weight=(6, channels, 3, 2),
        offset=(2, 12 * fields, 3, 8),
        mask=mask,
        bias=(6,),
        **PLANE,
    )
