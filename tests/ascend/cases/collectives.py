"""Products fused with collectives, on one rank. `tests/ascend/ranks.py` has two."""

import torch

from ascend.oracles import case, integers, uniform

BYTES = {
    "x": integers(-128, 128, (4, 6), torch.int8),
    "weight": integers(-128, 128, (6, 6), torch.int8),
    "scale": uniform(0.01, 0.05, (6,)),
}


def scaled(x, weight, scale):
    return x.double() @ weight.double() * (1 if scale is None else scale)


def normed(total, gamma, eps):
    return torch.nn.functional.rms_norm(total, gamma.shape, gamma, eps), total


for name in "MatmulAllReduce MatmulReduceScatter MatmulAllGather MatmulAlltoAll AllGatherMatmul AlltoAllMatmul".split():
    case(name, lambda x, weight, bias: x @ weight + bias, x=(4, 6), weight=(6, 5), bias=(5,))
    case(name, lambda x, weight: x @ weight, weight=(6, 5), bias=None)
for (
    name
) in "QuantMatmulAllReduce QuantReduceScatter QuantMatmulAlltoAll AlltoAllQuantMatmul".split():
    case(name, scaled, **BYTES)
case(
    "WeightQuantMatmulAllReduce",
    lambda x, weight, scale, offset: x @ ((weight - offset) * scale),
    **BYTES | {"x": (4, 6), "offset": (6,)},
)
for x in ((4, 6), BYTES["x"]):
    case(
        "QuantMatmulAllReduceAddRmsNorm",
        lambda x, weight, scale, residual, gamma, eps: normed(
            scaled(x, weight, scale) + residual, gamma, eps
        ),
        **BYTES | {"x": x, "residual": (4, 6), "gamma": (6,)},
    )
case("MoeDistributeDispatch", lambda x: x)
case(
    "MoeDistributeCombineAddRmsNorm",
    lambda x, residual, gamma, eps: normed(x + residual, gamma, eps),
    gamma=(6,),
)
