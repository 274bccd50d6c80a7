"""Pooling.

Tensors are `[n, c, ...]` or `[c, ...]`. A list of settings has a number for each spatial dimension,
or one for all, and a null or empty `stride` is the kernel's size. Averages leave out the padding.
An index is a pixel's place in its channel, in row-major order. Adaptive pools go to the size of
`out`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, as_array, with_axes
from cancho_gpu.arrays.autodiff.transforms import vjp
from cancho_gpu.arrays.operations.shaping import windows
from cancho_gpu.ascend.effects import checked_indices
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.images import (
    by_axis,
    floats,
    greatest_with_place,
    image,
    merged_pixels,
    output_sizes,
    pixel_numbers,
    require_shape,
)
from cancho_gpu.ascend.kinds import Ints, Out, Tensor
from cancho_gpu.ascend.positional import filled, length, named, reshaped, shape_of, type_of
from cancho_gpu.ascend.table import OPERATORS, operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.ops.resizing import adaptive_windows

Setting = Sequence[int] | None


class _Pool(NamedTuple):
    """An image, and the windows that slide over it."""

    x: Array
    kernel: dict[str, int]
    stride: dict[str, int]
    padding: dict[str, tuple[int, int]]
    dilation: dict[str, int]

    def windows(self, x: Array, fill: int) -> Array:
        return windows(x, self.kernel, fill, self.stride, self.padding, self.dilation)

    def maxima(self) -> Array:
        return ops.max_pool(*self)

    def maxima_with_indices(self) -> list[Array]:
        places = self.windows(pixel_numbers(self.x, len(self.kernel)), -1)
        within = [f"{axis}'" for axis in self.kernel]
        return greatest_with_place(self.windows(self.x, 0), places, within)

    def means(self) -> Array:
        ones = with_axes(as_array(1, type_of(self.x)), {a: self.x._lengths[a] for a in self.kernel})
        sums, counts = (
            hlo.reduce_window(each, self.kernel, hlo.add, 0, self.stride, self.padding)
            for each in (floats(self.x), ones)
        )
        return sums / counts


def _pool(
    x: Array,
    rank: int,
    kernel: Sequence[int],
    stride: Setting,
    padding: Setting = None,
    dilation: Setting = None,
    ceil_mode: bool = False,
) -> _Pool:
    x = image(x, rank)
    sizes, steps = by_axis("kernel", kernel, rank), by_axis("stride", stride or kernel, rank)
    gaps, edges = by_axis("dilation", dilation or [1], rank), {}
    for axis, width in by_axis("padding", padding or [0], rank, 0).items():
        size, step, span = length(x, axis), steps[axis], (sizes[axis] - 1) * gaps[axis] + 1
        require(2 * width <= sizes[axis], f"a padding of {width} is more than half of the kernel")
        slack = size + 2 * width - span
        more = -slack % step if ceil_mode else 0
        if slack + more >= size + width:  # no window starts in the padding at the end
            more = 0
        require(slack + more >= 0, f"a window of {span} exceeds a length of {size + 2 * width}")
        edges[axis] = width, width + more
    return _Pool(x, sizes, steps, edges, gaps)


def _scattered(x: Array, indices: Array, shape: Sequence[int], rank: int, combine: str) -> Array:
    """Zeros of this shape, with x's pixels at their indices."""
    x = image(x, rank)
    require_shape("indices", indices.shape, x.shape)
    require_shape("out", shape, (*x.shape[:-rank], *shape[-rank:]))
    zeros = merged_pixels(image(filled(shape, 0, type_of(x)), rank), rank)
    places = checked_indices(image(indices, rank), length(zeros, "pixel"))
    updates, places = (merged_pixels(each, rank, "source") for each in (x, places))
    return reshaped(hlo.scatter(zeros, updates, combine, pixel=places), shape)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    kernel: Ints,
    stride: Ints | None,
    padding: Ints | None,
    dilation: Ints | None,
    ceil_mode: bool,
    out: Out,
) -> Array:
    """`torch.nn.functional.max_pool2d`, or its like for another rank of `[n, c, ...]`"""
    rank = len(kernel) if len(kernel) > 1 else x.ndim - 2
    return _pool(x, rank, kernel, stride, padding, dilation, ceil_mode).maxima()


def _define_plain(kind: str, reduce: Callable[[_Pool], Array], rank: int) -> None:
    def pool_1d(x: Tensor, kernel: int, stride: int, padding: int, out: Out) -> Array:
        return reduce(_pool(x, 1, [kernel], [stride], [padding]))

    def pool(x: Tensor, kernel: Ints, stride: Ints | None, padding: Ints | None, out: Out) -> Array:
        return reduce(_pool(x, rank, kernel, stride, padding))

    def gradient(
        x: Tensor,
        result: Tensor,
        grad_out: Tensor,
        kernel: Ints,
        stride: Ints | None,
        padding: Ints | None,
        grad_x: Out,
    ) -> Array:
        pooled, pull_back = vjp(lambda x: reduce(_pool(x, 2, kernel, stride, padding)), floats(x))
        require_shape("result", result.shape, pooled.shape)
        require_shape("grad_out", grad_out.shape, pooled.shape)
        found: Array = pull_back(image(hlo.convert(grad_out, type_of(x)), 2))[0]
        return found

    name = f"{kind}Pool{rank}d"
    pool.__doc__ = pool_1d.__doc__ = f"`torch.nn.{name}`"
    gradient.__doc__ = f"The gradient of `{name}`. Only the shape of its `result` matters"
    operator(name)(pool if rank > 1 else pool_1d)
    if rank == 2:
        operator(f"{name}Backward")(gradient)


def _define_with_indices(name: str, rank: int) -> None:
    def pool(
        x: Tensor,
        kernel: Ints,
        stride: Ints | None,
        padding: Ints | None,
        dilation: Ints | None,
        ceil_mode: bool,
        out: Out,
        indices: Out | None,
    ) -> list[Array]:
        return _pool(x, rank, kernel, stride, padding, dilation, ceil_mode).maxima_with_indices()

    def gradient(
        grad_out: Tensor,
        x: Tensor,
        indices: Tensor,
        kernel: Ints,
        stride: Ints | None,
        padding: Ints | None,
        dilation: Ints | None,
        ceil_mode: bool,
        grad_x: Out,
    ) -> Array:
        pooled = _pool(x, rank, kernel, stride, padding, dilation, ceil_mode).maxima()
        require_shape("grad_out", grad_out.shape, pooled.shape)
        return _scattered(grad_out, indices, shape_of(x), rank, "add")

    pool.__doc__ = f"`torch.nn.MaxPool{rank}d`, with the indices"
    gradient.__doc__ = f"The gradient of `MaxPool{rank}d`, from the indices"
    operator(name)(pool)
    operator(f"{name}Backward")(gradient)


def _define_adaptive(rank: int) -> None:
    def means(x: Tensor, out: Out) -> Array:
        x = image(floats(x), rank)
        return ops.resize(x, output_sizes(x, out, rank), "area")

    def gradient(grad_out: Tensor, x: Tensor, indices: Tensor, grad_x: Out) -> Array:
        return _scattered(grad_out, indices, shape_of(x), rank, "add")

    means.__doc__ = f"`torch.nn.AdaptiveAvgPool{rank}d`"
    gradient.__doc__ = f"The gradient of `AdaptiveMaxPool{rank}d`, from the indices"
    operator(f"AdaptiveAvgPool{rank}d")(means)
    operator(f"AdaptiveMaxPool{rank}dBackward")(gradient)


for _rank in (1, 2, 3):
    _define_plain("Max", _Pool.maxima, _rank)
    _define_plain("Avg", _Pool.means, _rank)
backward("AvgPool3dBackward", OPERATORS["AvgPool3d"], "grad_out kernel stride padding grad_x")
_define_with_indices("MaxPool2dWithMask", 2)
_define_with_indices("MaxPool3dWithArgmax", 3)
variant("MaxPool2dWithIndices", OPERATORS["MaxPool2dWithMask"], dilation=None, ceil_mode=False)
variant("MaxPool2dWithIndicesBackward", OPERATORS["MaxPool2dWithMaskBackward"])
_define_adaptive(2)
_define_adaptive(3)
backward("AdaptiveAvgPool2dBackward", OPERATORS["AdaptiveAvgPool2d"], "grad_out grad_x")
backward("AdaptiveAvgPool3dBackward", OPERATORS["AdaptiveAvgPool3d"], "grad_out x grad_x")


def _adaptive_maxima(x: Array, out: Out, rank: int) -> list[Array]:
    x = image(x, rank)
    places = with_axes(pixel_numbers(x, rank), x._lengths)
    for axis, size in reversed(output_sizes(x, out, rank).items()):
        taps, is_inside = adaptive_windows(axis, length(x, axis), size, "tap")
        x, places = (hlo.gather(each, **{axis: taps}) for each in (x, places))
        x, places = greatest_with_place(x, hlo.select(is_inside, places, -1), ["tap"])
    return [x, places]


@operator("AdaptiveMaxPool2d")
def adaptive_max_pool_2d(x: Tensor, out: Out, indices: Out | None) -> list[Array]:
    """`torch.nn.AdaptiveMaxPool2d`, with the indices"""
    return _adaptive_maxima(x, out, 2)


@operator("AdaptiveMaxPool3d")
def adaptive_max_pool_3d(x: Tensor, out: Out) -> Array:
    """`torch.nn.AdaptiveMaxPool3d`"""
    return _adaptive_maxima(x, out, 3)[0]


def _channels(x: Array) -> Array:
    rank = x.ndim - 2
    return named(merged_pixels(image(x, rank), rank), "n c pixel")


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor, out: Out) -> Array:
    """The mean of each channel of `[n, c, ...]`"""
    return ops.mean(_channels(x), "pixel")


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor, out: Out) -> Array:
    """The maximum of each channel of `[n, c, ...]`"""
    return ops.max(_channels(x), "pixel")


@operator("LpPool2d")
def lp_pool(x: Tensor, p: float, kernel: Ints, stride: Ints | None, out: Out) -> Array:
    """`torch.nn.LPPool2d`"""
    require(math.isfinite(p) and p != 0, f"`p` must be finite and not 0, but is {p}")
    pool = _pool(floats(x) ** p, 2, kernel, stride)
    sums: Array = hlo.reduce_window(pool.x, pool.kernel, hlo.add, 0, pool.stride)
    return sums ** (1 / p)


@operator("MaxUnpool2d")
def max_unpool_2d(x: Tensor, indices: Tensor, height: int, width: int, out: Out) -> Array:
    """`torch.nn.MaxUnpool2d`"""
    require_shape("out", out.shape, (*x.shape[:-2], height, width))
    return _scattered(x, indices, out.shape, 2, "set")


@operator("MaxUnpool3d")
def max_unpool_3d(x: Tensor, indices: Tensor, size: Ints, out: Out) -> Array:
    """`torch.nn.MaxUnpool3d`"""
    require_shape("out", out.shape, (*x.shape[:-3], *size))
    return _scattered(x, indices, out.shape, 3, "set")


def _gathered(grad_out: Array, x: Array, indices: Array, size: Sequence[int], rank: int) -> Array:
    """The pixels at the indices. As in PyTorch, each of several that are equal gets the whole."""
    require_shape("indices", indices.shape, x.shape)
    require_shape("grad_out", grad_out.shape, (*x.shape[:-rank], *size))
    pixels = merged_pixels(image(grad_out, rank), rank)
    places = checked_indices(image(indices, rank), length(pixels, "pixel"))
    return hlo.gather(pixels, pixel=places)


@operator("MaxUnpool2dBackward")
def max_unpool_2d_backward(
    grad_out: Tensor, x: Tensor, indices: Tensor, height: int, width: int, grad_x: Out
) -> Array:
    """The gradient of `MaxUnpool2d`"""
    return _gathered(grad_out, x, indices, (height, width), 2)


@operator("MaxUnpool3dBackward")
def max_unpool_3d_backward(
    grad_out: Tensor, x: Tensor, indices: Tensor, size: Ints, grad_x: Out
) -> Array:
    """The gradient of `MaxUnpool3d`"""
    return _gathered(grad_out, x, indices, size, 3)
