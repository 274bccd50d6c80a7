"""Upsampling and grid sampling."""

import torch
from torch.nn import functional

from ascend.oracles import case, integers, uniform

# Some lengths grow, and some shrink.
SIZES = {1: ((5,), (12,)), 2: ((4, 9), (7, 4)), 3: ((2, 5, 3), (3, 2, 7))}


def _interpolating(mode, antialias=False):
    return lambda x, out, align_corners=None: functional.interpolate(
        x, out[2:], mode=mode, align_corners=align_corners, antialias=antialias
    )


def _shapes(rank):
    return {name: (2, 3, *size) for name, size in zip(("x", "out"), SIZES[rank], strict=True)}


for rank in SIZES:
    case(f"UpsampleNearest{rank}d", _interpolating("nearest"), **_shapes(rank))
    case(f"UpsampleNearestExact{rank}d", _interpolating("nearest-exact"), **_shapes(rank))
for name in "Linear1d Bilinear2d Trilinear3d Bicubic2d Bilinear2dAA Bicubic2dAA".split():
    plain = name.removesuffix("AA")
    oracle = _interpolating(plain[:-2].lower(), name != plain)
    for is_aligned in (False, True):
        case(f"Upsample{name}", oracle, align_corners=is_aligned, **_shapes(int(plain[-2])))


def _sized_gradient(function):
    return lambda grad_out, output_size, align_corners, scale_h, scale_w: function(
        grad_out, output_size, (2, 3, 4, 9), align_corners, scale_h or None, scale_w or None
    )


for name, function in {
    "Bicubic2dBackward": torch.ops.aten.upsample_bicubic2d_backward,
    "Bicubic2dAAGrad": torch.ops.aten._upsample_bicubic2d_aa_backward,
    "Bilinear2dAABackward": torch.ops.aten._upsample_bilinear2d_aa_backward,
}.items():
    for input_size, scale in (([4, 9], 0.0), ([2, 3, 4, 9], 1.75)):
        case(
            f"Upsample{name}",
            _sized_gradient(function),
            grad_out=(2, 3, 7, 4),
            output_size=[7, 4],
            input_size=input_size,
            scale_h=scale,
            scale_w=0.0,
        )


def _grid_sample(x, grid, interpolation, padding, align_corners):
    mode = ["bilinear", "nearest", "bicubic"][interpolation]
    padding = ["zeros", "border", "reflection"][padding]
    return functional.grid_sample(x, grid, mode, padding, align_corners)


def _quarters(draw):
    """A grid on the pixels and halfway between them, where ties and slopes are decided."""
    return draw.integers(-10, 11, 2, 4, 6, 2).double() / 4


for padding in range(3):
    for interpolation in range(3):
        modes = {"interpolation": interpolation, "padding": padding}
        grid = uniform(-2.5, 2.5, (2, 4, 6, 2))
        case("GridSampler2D", _grid_sample, x=(2, 3, 5, 4), grid=grid, **modes)
    modes = {"interpolation": padding % 2, "padding": padding}
    grid = uniform(-1.5, 1.5, (2, 2, 3, 2, 3))
    case("GridSampler3D", _grid_sample, x=(2, 2, 3, 4, 5), grid=grid, **modes)
for interpolation, padding, is_aligned in ((0, 0, True), (0, 1, True), (1, 2, False)):
    case(
        "GridSampler2D",
        _grid_sample,
        x=(2, 3, 5, 9) if is_aligned else (2, 3, 4, 8),
        grid=_quarters,
        interpolation=interpolation,
        padding=padding,
        align_corners=is_aligned,
    )
for is_aligned in (False, True):
    case(
        "AffineGrid",
        lambda theta, align_corners: functional.affine_grid(theta, [2, 1, 4, 5], align_corners),
        theta=(2, 2, 3),
        height=4,
        width=5,
        align_corners=is_aligned,
    )
case(
    "ThreeInterpolateBackward",
    lambda grad_out, indices, weight, count: torch.einsum(
        "ncp,npk,npkm->ncm", grad_out, weight, functional.one_hot(indices, count).double()
    ),
    grad_out=(2, 3, 5),
    indices=integers(0, 4, (2, 5, 3)),
    weight=(2, 5, 3),
    count=4,
)
