"""Packed signs.

A byte holds the signs of eight elements in row-major order, from its lowest bit. A bit is set for
an element below zero, and spare bits are clear.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.positional import flattened, length, named, reshaped, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ir.types import U8


@operator("SignBitsPack")
def pack_signs(x: Tensor, out: Out) -> Array:
    """`numpy.packbits(x < 0, bitorder="little")`"""
    require(out.dtype == U8, f"packed signs are u8, not {out.dtype}")
    bits = hlo.convert(named(flattened(x), "element") < 0, "i32")
    bits = hlo.pad(bits, 0, element=(0, -length(bits, "element") % 8))
    bits = hlo.reshape(bits, byte=length(bits, "element") // 8, bit=8)
    return reshaped(ops.sum(hlo.shift_left(bits, hlo.iota(bit=8)), "bit"), out.shape)


@operator("SignBitsUnpack")
def unpack_signs(x: Tensor, out: Out) -> Array:
    """-1 for each bit that is set, and 1 for each that is clear"""
    require(type_of(x) == U8, f"packed signs are u8, not {type_of(x)}")
    packed, count = hlo.convert(named(flattened(x), "byte"), "i32"), math.prod(out.shape)
    needed = -(-count // 8)
    require(length(packed, "byte") == needed, f"{count} signs are packed in {needed} bytes")
    bits = hlo.shift_right_logical(hlo.broadcast_in_dim(packed, bit=8), hlo.iota(bit=8)) & 1
    signs = named(flattened(hlo.transpose(1 - 2 * bits, "byte bit")), "element")
    return reshaped(hlo.slice(signs, element=(0, count)), out.shape)
