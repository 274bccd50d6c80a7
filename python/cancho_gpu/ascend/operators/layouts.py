"""Layouts: storage formats, shuffles and patches.

The blocked formats cut dimensions into blocks of 16, padded with zeros:

| Format | From | To |
|---|---|---|
| `FRACTAL_NZ` | [..., m, n] | [..., n / 16, m / 16, 16 of m, 16 of n] |
| `FRACTAL_Z` | [..., k, n] | [..., k / 16, n / 16, 16 of k, 16 of n] |
| `NC1HWC0` | [n, c, h, w] | [n, c / 16, h, w, 16 of c] |
"""

from __future__ import annotations

from typing import NamedTuple

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.operations.shaping import windows
from cancho_gpu.ascend import strided
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Ints, Out, Stored, Tensor
from cancho_gpu.ascend.positional import (
    filled,
    flattened,
    length,
    named,
    shape_of,
    type_of,
)
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.diagnostics import listed

_BLOCK = 16


def _split(x: Array, axis: str, inner: int) -> Array:
    """x with `axis` cut in two: itself, and then `axis'` of the length `inner`."""
    whole = length(x, axis)
    require(inner > 0 and whole % inner == 0, f"a length of {whole} is no multiple of {inner}")
    return hlo.reshape(x, [axis], **{axis: whole // inner, f"{axis}'": inner})


def _ordered(x: Array, last: str) -> Array:
    axes = last.removeprefix("...").split()
    return hlo.transpose(x, [*x._axes_except(*axes), *axes])


def _merged(x: Array, *groups: str) -> Array:
    """x with each group of axes made one, under the name of the group's first."""
    for axes in map(str.split, groups):
        x = hlo.reshape(x, axes, **{axes[0]: None})
    return x


class BlockedFormat(NamedTuple):
    """A format, by the axes of a tensor and of its storage, where `m'` is within a block."""

    plain: str
    stored: str

    @property
    def blocked_axes(self) -> list[str]:
        return [axis[:-1] for axis in self.stored.split() if axis.endswith("'")]

    def packed(self, x: Array) -> Array:
        x = named(x, self.plain)
        for axis in self.blocked_axes:
            x = _split(hlo.pad(x, 0, **{axis: (0, -length(x, axis) % _BLOCK)}), axis, _BLOCK)
        return _ordered(x, self.stored)

    def unpacked(self, x: Array, shape: tuple[int, ...]) -> Array:
        plain = named(filled(shape, 0, type_of(x)), self.plain)
        wanted = self.packed(plain)
        require(x.shape == wanted.shape, f"{listed(shape)} is stored as {listed(wanted.shape)}")
        x = _merged(named(x, self.stored), *(f"{axis} {axis}'" for axis in self.blocked_axes))
        x = hlo.slice(x, **{axis: (0, length(plain, axis)) for axis in self.blocked_axes})
        return hlo.transpose(x, plain.axes)


# By the values of `aclFormat`.
_FORMATS = {
    2: BlockedFormat("...", "..."),
    3: BlockedFormat("n c h w", "n c h w c'"),
    4: BlockedFormat("... k n", "... k n k' n'"),
    29: BlockedFormat("... m n", "... n m m' n'"),
}


def _define(there: str, back: str, name: str, layout: BlockedFormat) -> None:
    def pack(x: Stored, out: Out) -> Array:
        return layout.packed(x)

    def unpack(x: Stored, out: Out) -> Array:
        return layout.unpacked(x, out.shape)

    pack.__doc__, unpack.__doc__ = f"Stores x as `{name}`", f"Reads x from `{name}`"
    operator(f"TransData{there}")(pack)
    operator(f"TransData{back}")(unpack)


_define("NCHW2NC1HWC0", "NC1HWC0toNCHW", "NC1HWC0", _FORMATS[3])
_define("ND2FZ", "FZ2ND", "FRACTAL_Z", _FORMATS[4])
_define("ND2NZ", "NZ2ND", "FRACTAL_NZ", _FORMATS[29])


@operator("NpuFormatCast")
def format_cast(x: Stored, format: int, out: Out) -> Array:
    """Stores x in the `aclFormat` given: `ND`, which copies, or a blocked one"""
    require(format in _FORMATS, f"`format` is one of {listed(_FORMATS)}, not {format}")
    return _FORMATS[format].packed(x)


@operator("AsStrided")
def as_strided(x: Stored, size: Ints, strides: Ints, offset: int, out: Out) -> Array:
    """`torch.as_strided`, over x's elements in row-major order"""
    require(len(size) == len(strides), "`size` and `strides` differ in length")
    require(min((offset, *size, *strides)) >= 0, "a length, a stride or the offset is negative")
    x = flattened(x)
    last = offset + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
    require(0 in size or last < shape_of(x)[0], f"element {last} is outside x")
    return strided.viewed(x, size, strides, offset)


@operator("PixelShuffle")
def pixel_shuffle(x: Stored, factor: int, out: Out) -> Array:
    """`torch.pixel_shuffle`"""
    require(factor > 0, f"`factor` must be above 0, not {factor}")
    x = _split(_split(named(x, "... c h w"), "c", factor * factor), "c'", factor)
    return _merged(_ordered(x, "c h c' w c''"), "h c'", "w c''")


@operator("PixelUnshuffle")
def pixel_unshuffle(x: Stored, factor: int, out: Out) -> Array:
    """`torch.pixel_unshuffle`"""
    return _merged(_split(_split(named(x, "... c h w"), "h", factor), "w", factor), "c h' w'")


@operator("ChannelShuffle")
def channel_shuffle(x: Stored, groups: int, out: Out) -> Array:
    """`torch.channel_shuffle`"""
    x = named(x, "n c ...")
    channels = length(x, "c")
    require(groups > 0 and channels % groups == 0, f"{channels} channels make no {groups} groups")
    return _merged(_split(x, "c", channels // groups), "c' c")


@operator("Im2col")
def im2col(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints, out: Out) -> Array:
    """`torch.nn.functional.unfold`"""
    options = kernel, stride, padding, dilation
    require({*map(len, options)} == {2}, "each of the window's arrays needs 2 values")
    sizes, *others = (dict(zip("hw", option, strict=True)) for option in options)
    return _merged(windows(named(x, "... c h w"), sizes, 0, *others), "c h' w'", "h w")


variant("Im2Col", im2col)
_folding = backward(
    "Im2colBackward UnfoldGrad", im2col, "grad_out kernel dilation padding stride grad_x"
)


@operator("Col2Im")
def col2im(
    x: Tensor, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints, out: Out
) -> Array:
    """`torch.nn.functional.fold`"""
    require(out.shape[-2:] == size, f"the shape of `out` must end in {listed(size)}")
    window = {"kernel": kernel, "dilation": dilation, "padding": padding, "stride": stride}
    image: Array = _folding.body({"grad_out": x, "grad_x": out, **window})["grad_x"]
    return image
