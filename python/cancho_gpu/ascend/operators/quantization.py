"""Quantisation.

A quantised tensor holds integers of 4, 8 or 16 bits, or floats of 4, 6 or 8 bits. Values are
rounded to the nearest, with ties to even, and saturate. A `scale` or an `offset` that is given
broadcasts to x.

Dynamic quantisation is symmetric: `out * scales` is near x, and the largest magnitude of each row
or block becomes the type's largest value. Zeros have the scale 1. The `Mx` forms round each scale
up to a power of two. Scales are f32, or for those E8M0 too. Blocks lie along the last dimension,
whose last block may be short.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import require_all
from cancho_gpu.ascend.encodings import INT4
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, OutputSpec, Scalar, StoredInOut, Tensor
from cancho_gpu.ascend.positional import (
    axis_at,
    expanded,
    length,
    named,
    reshaped,
    shape_of,
    type_of,
)
from cancho_gpu.ascend.quantizing import (
    by_blocks,
    by_rows,
    checked_scale,
    checked_step,
    from_blocks,
    in_blocks,
    laid_out,
    rounded,
    row_scales,
    scaled,
    shifted,
)
from cancho_gpu.ascend.selections import slices_at
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.ir.types import F32, I8, U8, U32, U64
from cancho_gpu.ops.precision import real


@operator("Quantize")
def quantize(x: Tensor, scale: Tensor, offset: Tensor | None, out: Out) -> Array:
    """`x * scale + offset`, rounded"""
    return rounded(shifted(scaled(x, scale), offset), out)


@operator("Dequantize")
def dequantize(x: Tensor, scale: Tensor, offset: Tensor | None, out: Out) -> Array:
    """`(x - offset) * scale`"""
    return scaled(shifted(x, offset, -1), scale)


@operator("DequantBias")
def dequantize_with_bias(x: Tensor, scale: Tensor, bias: Tensor | None, out: Out) -> Array:
    """`x * scale + bias`"""
    return shifted(scaled(x, scale), bias)


@operator("GroupQuant")
def quantize_blocks(
    x: Tensor, scale: Tensor, offset: Tensor | None, block_size: int, out: Out
) -> Array:
    """`Quantize`, with a scale and an offset for each block"""
    blocks = in_blocks(x, block_size)
    shape = [*shape_of(blocks)[:-1], 1]
    offset = None if offset is None else reshaped(offset, shape)
    return from_blocks(quantize(blocks, reshaped(scale, shape), offset, out), shape_of(x)[-1])


@operator("InplaceQuantScatter")
def quantize_into_rows(x: StoredInOut, indices: Tensor, updates: Tensor, scale: Double) -> Array:
    """`x[indices] = updates / scale`, rounded. x holds 8 or 16 bits"""
    codes = rounded(real(updates) / checked_step(scale), OutputSpec(type_of(x), shape_of(x)))
    return slices_at(x, 0, indices).written(codes)


variant("AscendQuant AscendQuantV3", quantize)
variant("AscendDequant AscendAntiQuant", dequantize)
variant("InplaceQuantScatterV2", quantize_into_rows)


@operator("DynamicQuant")
def dynamic_quantize(x: Tensor, out: Out, scales: Out) -> list[Array]:
    """Quantises each row by its own scale"""
    return by_rows(x, out, scales)


@operator("FlatQuant")
def flat_quantize(x: Tensor, out: Out, scales: Out) -> list[Array]:
    """`DynamicQuant`. It takes no matrices to transform x by, so the caller applies those first"""
    return by_rows(x, out, scales)


@operator("DynamicBlockQuant")
def dynamic_block_quantize(x: Tensor, block_size: int, out: Out, scales: Out) -> list[Array]:
    """Quantises each block by its own scale"""
    return by_blocks(x, block_size, out, scales)


@operator("DynamicMxQuant")
def mx_quantize(x: Tensor, block_size: int, out: Out, scales: Out) -> list[Array]:
    """Quantises each block by its own power of two"""
    return by_blocks(x, block_size, out, scales, is_mx=True)


@operator("DynamicDualLevelMxQuant")
def dual_level_quantize(
    x: Tensor, block_size: int, out: Out, powers: Out, fractions: Out
) -> list[Array]:
    """`DynamicBlockQuant`, with each scale as a power of two times a fraction above 1/2"""
    codes, _ = by_blocks(x, block_size, out, fractions)
    blocks = in_blocks(x, block_size)
    power = row_scales(blocks, out, powers, is_mx=True)
    fraction = row_scales(blocks, out, fractions) / power
    return [codes, laid_out(power, powers), laid_out(fraction, fractions)]


@operator("DynamicMxQuantWithDualAxis")
def dual_axis_quantize(
    x: Tensor, block_size: int, out: Out, scales: Out, column_scales: Out
) -> list[Array]:
    """`DynamicMxQuant`, and the scales that blocks down the columns would have"""
    rows = named(x, "... row column")
    columns = hlo.transpose(rows, [*rows.axes[:-2], "column", "row"])
    down = row_scales(in_blocks(columns, block_size), out, column_scales, is_mx=True)
    down = hlo.transpose(down, [*down.axes[:-2], *down.axes[:-3:-1]])
    return [*mx_quantize(x, block_size, out, scales), laid_out(down, column_scales)]


variant("DynamicQuantV2 DynamicQuantV3 DynamicQuantV4", dynamic_quantize)
# No block spans two rows, so these are the same however the rows are grouped.
variant("DynamicBlockQuantV2 GroupedDynamicBlockQuant", dynamic_block_quantize)
variant("DynamicMxQuantV2 DynamicBlockMxQuant GroupedDynamicMxQuant", mx_quantize)


@operator("FakeQuantPerTensorAffineCachemask")
def fake_quantize(
    x: Tensor, scale: Scalar, zero_point: Scalar, low: int, high: int, out: Out, mask: Out
) -> list[Array]:
    """`torch.fake_quantize_per_tensor_affine`, and where that did not clamp"""
    require(low <= high, f"there are no codes from {low} to {high}")
    require(type_of(x).is_float, f"`x` holds floats, not {type_of(x)}")
    scale, zero_point = (
        hlo.convert(each, type_of(x)) for each in (checked_step(scale), zero_point)
    )
    whole = hlo.select(zero_point == hlo.floor(zero_point), zero_point, 0)  # is added exactly
    codes = hlo.round_nearest_even(x * (1 / scale) + (zero_point - whole)) + whole
    return [(ops.clip(codes, low, high) - zero_point) * scale, (codes >= low) & (codes <= high)]


@operator("FakeQuantPerChannelAffineCachemask")
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, dim: int, low: int, high: int, out: Out, mask: Out
) -> list[Array]:
    """`torch.fake_quantize_per_channel_affine`, and where that did not clamp"""
    channel = axis_at(x, dim)
    scale, zero_point = named(scale, channel), named(zero_point, channel)
    return fake_quantize(x, scale, zero_point, low, high, out, mask)


variant("FakeQuant", fake_quantize, scale=Double, zero_point=Double, mask=None)


@operator("TransQuantParam")
def pack_parameters(scale: Tensor, offset: Tensor | None, out: Out) -> Array:
    """Words of 64 bits, with a scale's bits as f32 in the low half and an offset's in the high"""
    require(out.dtype.is_integer and out.dtype.size == 8, f"{out.dtype} is no word of 64 bits")

    def bits_of(x: Array) -> Array:
        return hlo.convert(hlo.bitcast_convert(hlo.convert(x, F32), U32), U64)

    low = bits_of(checked_scale(scale))
    return low if offset is None else low | bits_of(expanded(offset, scale.shape)) << 32


@operator("ConvertWeightToINT4Pack")
def pack_int4(weight: Tensor, out: Out) -> Array:
    """Integers from -8 to 7 as INT4, or as bytes that have two each, the first in the low bits"""
    require(type_of(weight).is_integer, f"`weight` holds integers, not {type_of(weight)}")
    require(out.dtype in (I8, U8), f"`out` holds INT4 or bytes, not {out.dtype}")
    require_all(abs(real(weight) + 0.5) < 8, "a weight is outside -8 to 7")
    if out.encoding:
        return weight
    columns = length(weight, axis_at(weight, -1))
    require(columns % 2 == 0, f"rows of {columns} weights do not fill whole bytes")
    return reshaped(INT4.encoded(weight), [*shape_of(weight)[:-1], columns // 2])


variant("TransQuantParamV2 TransQuantParamV3", pack_parameters)
