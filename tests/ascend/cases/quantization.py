"""Quantisation, alone and fused with norms and products."""

import torch
from torch.nn import functional

from ascend.oracles import case, integers, uniform

BYTES = integers(-128, 128, dtype=torch.int8)
SCALES = uniform(0.01, 0.05, (6,))


def rounded(x, dtype=torch.int8):
    if dtype.is_floating_point:
        return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    return x.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def dynamic(x, dtype=torch.int8, is_mx=False):
    """The codes and the scale of each row."""
    x, limits = x.float(), torch.finfo if dtype.is_floating_point else torch.iinfo
    scale = x.abs().amax(-1, keepdim=True) / limits(dtype).max
    scale = torch.where(scale == 0, 1, scale.log2().ceil().exp2() if is_mx else scale)
    return rounded(x / scale, dtype), scale.squeeze(-1)


def blockwise(x, size, **options):
    codes, scales = zip(*(dynamic(block, **options) for block in x.split(size, -1)), strict=True)
    return torch.cat(codes, -1), torch.stack(scales, -1)


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


def with_a_row_of_zeros(draw):
    return draw.normal(4, 10) * torch.tensor([[1.0], [0], [64], [2**-10]])


for dtype in (torch.int8, torch.uint8, torch.float8_e4m3fn):
    case(
        "Quantize",
        lambda x, scale, offset, dtype=dtype: rounded(x * scale + offset, dtype),
        scale=uniform(20, 300, (6,)),
        offset=(6,),
    )
case(
    "Quantize",
    lambda x: rounded(x),
    x=torch.arange(-6, 6).double() / 2,
    scale=torch.ones(1),
    offset=None,
)
case(
    "Dequantize", lambda x, scale, offset: (x - offset) * scale, x=BYTES, scale=SCALES, offset=(6,)
)
case("Dequantize", lambda x, scale: x * scale, x=BYTES, scale=(5, 1), offset=None)
case(
    "DequantBias",
    lambda x, scale, bias: x * scale + bias,
    x=integers(-999, 999, dtype=torch.int32),
    scale=SCALES,
    bias=(6,),
)
case(
    "GroupQuant",
    lambda x, scale, offset: rounded(
        x * scale.repeat_interleave(4, 1)[:, :10] + offset.repeat_interleave(4, 1)[:, :10]
    ),
    x=(2, 10),
    scale=uniform(20, 90, (2, 3)),
    offset=(2, 3),
    block_size=4,
)
case(
    "InplaceQuantScatter",
    lambda x, indices, updates, scale: x.index_copy(0, indices, rounded(updates / scale)),
    x=BYTES,
    indices=torch.tensor([2, 0]),
    updates=uniform(-99, 99, (2, 5, 6)),
    scale=0.5,
)

case("FlatQuant", lambda x: dynamic(x))
for dtype in (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2):
    case("DynamicQuant", lambda x, dtype=dtype: dynamic(x, dtype), x=with_a_row_of_zeros)
    case(
        "DynamicMxQuant",
        lambda x, dtype=dtype: blockwise(x, 4, dtype=dtype, is_mx=True),
        x=with_a_row_of_zeros,
        block_size=4,
    )
case(
    "DynamicMxQuant",
    lambda x: blockwise(x, 1, is_mx=True),
    x=torch.tensor([127.0, 127.5, 63.5, 254]),
    block_size=1,
)
for size in (3, 4, 32):
    case("DynamicBlockQuant", lambda x, block_size: blockwise(x, block_size), block_size=size)


def dual_level(x):
    (codes, scales), powers = blockwise(x, 3), blockwise(x, 3, is_mx=True)[1]
    return codes, powers, (scales / powers).flatten()


case("DynamicDualLevelMxQuant", dual_level, block_size=3)
case(
    "DynamicMxQuantWithDualAxis",
    lambda x: (*blockwise(x, 3, is_mx=True), blockwise(x.mT, 3, is_mx=True)[1].mT),
    block_size=3,
)

case(
    "FakeQuantPerTensorAffineCachemask",
    lambda x, scale: torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(x, scale, 3, -4, 7),
    x=lambda draw: torch.cat([draw.normal(20), torch.arange(-9, 9) / 8]),
    scale=0.25,
    zero_point=3,
    low=-4,
    high=7,
)
for zero_point in (integers(-4, 8, (5,), torch.int32), lambda draw: draw.normal(5).float()):
    case(
        "FakeQuantPerChannelAffineCachemask",
        lambda x, scale, zero_point: torch.ops.aten.fake_quantize_per_channel_affine_cachemask(
            x.float(), scale.float(), zero_point, 1, -4, 7
        ),
        scale=uniform(0.1, 0.4, (5,)),
        zero_point=zero_point,
        dim=-2,
        low=-4,
        high=7,
    )


def packed_parameters(scale, offset):
    halves = [scale, torch.zeros_like(scale) if offset is None else offset]
    return torch.stack(halves, -1).float().view(torch.int64).squeeze(-1)


for offset in ((6,), None):
    case("TransQuantParam", packed_parameters, scale=(6,), offset=offset)
for dtype in (torch.int8, torch.int32):
    case(
        "ConvertWeightToINT4Pack",
        lambda weight: (weight[..., ::2] & 15 | weight[..., 1::2] << 4).to(torch.int8),
        weight=integers(-8, 8, dtype=dtype),
    )


def rms(x, gamma, eps):
    return functional.rms_norm(x, [6], gamma, eps)


def layer(x, gamma, beta, eps):
    return functional.layer_norm(x, [6], gamma, beta, eps)


def group_norm_silu(x, gamma, beta, eps):
    result = functional.silu(functional.group_norm(x, 2, gamma, beta, eps))
    codes, scales = dynamic(result.view(3, 2, -1))
    return codes.view(x.shape), scales


STATIC = {"gamma": (6,), "scale": 2**-6}
case(
    "RmsNormQuant",
    lambda x, gamma, scale, offset, eps: rounded(rms(x, gamma, eps) / scale + offset),
    **STATIC,
)
case(
    "AddRmsNormQuant",
    lambda x, residual, gamma, scale, offset, eps: (
        rounded(rms(x + residual, gamma, eps) / scale + offset),
        x + residual,
    ),
    **STATIC,
)
case(
    "RmsNormDynamicMxQuant",
    lambda x, gamma, eps: dynamic(rms(x, gamma, eps), is_mx=True),
    gamma=(6,),
)
for name in ("AddRmsNormDynamicQuant", "AddRmsNormDynamicMxQuant"):
    case(
        name,
        lambda x, residual, gamma, eps, name=name: (
            *dynamic(rms(x + residual, gamma, eps), is_mx="Mx" in name),
            x + residual,
        ),
        gamma=(6,),
    )
case(
    "LayerNormQuant",
    lambda x, gamma, beta, eps: dynamic(layer(x, gamma, beta, eps)),
    gamma=(6,),
    beta=(6,),
)
case(
    "AddLayerNormQuant",
    lambda x, residual, gamma, beta, eps: (
        *dynamic(layer(x + residual, gamma, beta, eps)),
        x + residual,
    ),
    gamma=(6,),
    beta=(6,),
)
case(
    "AdaLayerNormQuant",
    lambda x, scale, shift, eps: dynamic(layer(x, None, None, eps) * (1 + scale) + shift),
)
case("GroupNormSiluQuant", group_norm_silu, x=(3, 4, 5), gamma=(4,), beta=(4,), groups=2)
case(
    "QuantizedBatchNorm",
    lambda x, gamma, beta, mean, rstd, scale, offset: rounded(
        functional.batch_norm(x, mean, rstd**-2, gamma, beta, eps=1e-30) / scale + offset
    ),
    **dict.fromkeys(["gamma", "beta", "mean"], (5,)),
    rstd=uniform(0.5, 2, (5,)),
    scale=2**-5,
    offset=-7,
    eps=0.0,
)
case("GeluQuant", lambda x: dynamic(functional.gelu(x)))
case("SwigluMxQuant", lambda x: dynamic(swiglu(x), is_mx=True))
case("SwiGluQuant", lambda x: dynamic(swiglu(x)))
case("SwiGluQuantV2", lambda x: dynamic(swiglu(x)))
case(
    "DequantSwigluQuant",
    lambda x, x_scales: dynamic(swiglu(x * x_scales[..., None])),
    x=integers(-99, 99, dtype=torch.int32),
    x_scales=uniform(0.01, 0.05, (3, 5)),
)

OPERANDS = {"x": BYTES, "weight": integers(-128, 128, (6, 6), torch.int8), "scale": SCALES}


def scaled_product(x, weight, scale):
    return x.double() @ weight.double() * scale


def eighths(*shape):
    return lambda draw: draw.normal(*shape).to(torch.float8_e4m3fn)


case("QuantMatmul", scaled_product, **OPERANDS)
case("QuantMatmul", scaled_product, x=eighths(3, 5, 6), weight=eighths(3, 6, 4), scale=(5, 1))
case(
    "TransposeQuantBatchMatMul",
    lambda x, weight, scale: scaled_product(x, weight.mT, scale),
    **OPERANDS,
)
case(
    "QuantBatchMatmulInplaceAdd",
    lambda x, weight, scale, total: total + scaled_product(x, weight, scale),
    **OPERANDS,
)
case(
    "WeightQuantBatchMatmul",
    lambda x, weight, scale, offset: x @ ((weight - offset) * scale),
    **OPERANDS | {"x": (5, 6), "offset": (6,)},
)
case(
    "MatmulMxFp8",
    lambda a, a_scales, b, b_scales: (
        (a.double() * a_scales.repeat_interleave(32, 1)[:, :40])
        @ (b.double() * b_scales.repeat_interleave(32, 0)[:40])
    ),
    a=eighths(3, 40),
    a_scales=(3, 2),
    b=eighths(40, 5),
    b_scales=(2, 5),
)
case("QuantAllReduce", lambda x: x, x=BYTES)
