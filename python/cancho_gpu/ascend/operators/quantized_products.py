"""Quantised products.

Operands broadcast as for `Matmul`. Integers are summed exactly, in i32. The `WeightNz` forms take
ordinary tensors, and the `Hw` forms give what the others do.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import InOut, Out, Stored, Tensor
from cancho_gpu.ascend.operators.products import matrix_product, transposed
from cancho_gpu.ascend.operators.quantization import dequantize
from cancho_gpu.ascend.positional import length, named, shape_of
from cancho_gpu.ascend.quantizing import exact_product, scaled, shifted
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.diagnostics import listed

_MX_BLOCK = 32


def _scaled_product(x: Array, weight: Array, scale: Array) -> Array:
    x, weight = named(x, "... inner"), named(weight, "... inner column")
    return scaled(exact_product(matrix_product, x, weight), scale)


@operator("QuantMatmul")
def quantized_matmul(x: Stored, weight: Stored, scale: Tensor, out: Out) -> Array:
    """`(x @ weight) * scale`, where the scale broadcasts to the product"""
    return _scaled_product(x, weight, scale)


@operator("TransposeQuantBatchMatMul")
def transposed_quantized_matmul(x: Stored, weight: Stored, scale: Tensor, out: Out) -> Array:
    """`QuantMatmul` with `weight.mT`"""
    return _scaled_product(x, transposed(weight), scale)


@operator("QuantBatchMatmulInplaceAdd")
def add_quantized_matmul(x: Stored, weight: Stored, scale: Tensor, total: InOut) -> Array:
    """Adds `QuantMatmul` to `total`"""
    return shifted(_scaled_product(x, weight, scale), total)


@operator("WeightQuantBatchMatmul")
def weight_quantized_matmul(
    x: Stored, weight: Tensor, scale: Tensor, offset: Tensor | None, out: Out
) -> Array:
    """`x @ ((weight - offset) * scale)`, where both broadcast to the weight"""
    return matrix_product(x, dequantize(weight, scale, offset, out))


def _scaled_blocks(x: Array, scales: Array, axes: str) -> Array:
    """x times a scale for each block along its axis `inner`."""
    x, scales = named(x, axes), named(scales, axes)
    inner = length(x, "inner")
    shape = [-(-inner // _MX_BLOCK) if axis == "inner" else length(x, axis) for axis in x.axes]
    require(
        list(shape_of(scales)) == shape,
        f"a tensor of shape {listed(x.shape)} needs scales of shape {listed(shape)}",
    )
    return scaled(x, hlo.slice(ops.repeat(scales, "inner", _MX_BLOCK), inner=(0, inner)))


@operator("MatmulMxFp8")
def mx_matmul(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, out: Out) -> Array:
    """`a @ b`, where each has a scale for every 32 elements along the dimension that is summed"""
    a = _scaled_blocks(a, a_scales, "... row inner")
    return matrix_product(a, _scaled_blocks(b, b_scales, "... inner column"))


variant(
    "QuantMatmulV2 QuantMatmulV3 QuantMatmulV4 QuantMatmulV5 QuantMatmulWeightNz QuantMatmulDequant"
    " FusedQuantMatmul FusedQuantMatmulWeightNz BatchMatmulQuant",
    quantized_matmul,
)
variant(
    "WeightQuantBatchMatmulV2 WeightQuantBatchMatmulV3 WeightQuantBatchMatmulNz",
    weight_quantized_matmul,
)
variant("MatmulMxFp4 MatmulMxFp8Hw MatmulMxFp4Hw", mx_matmul)
