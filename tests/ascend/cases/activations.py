"""Activations."""

import torch
from torch.nn import functional

from ascend.oracles import case, uniform

WIDE = uniform(-7, 7)

for name in "Gelu Hardsigmoid Hardswish LogSigmoid Mish Relu Relu6 Selu Silu Softplus Softsign Tanhshrink".split():
    case(name, getattr(functional, name.lower()), x=WIDE)
case(
    "Gelu",
    functional.gelu,
    x=uniform(-6, -3),
    dtypes=(torch.float32,),
    judge=lambda found, expected, _: torch.testing.assert_close(
        found["out"].double(), expected["out"], rtol=1e-5, atol=0
    ),
)
case("SquaredRelu", lambda x: x.relu().square())
case("AddRelu", lambda x, other: (x + other).relu())
case("GeluMul", lambda x, other: functional.gelu(x) * other)
case("SiluMul", lambda x, other: functional.silu(x) * other)
for approximate in (0, 1):
    case(
        "GeluV2",
        lambda x, approximate: functional.gelu(x, approximate=["none", "tanh"][approximate]),
        approximate=approximate,
    )
case(
    "SigmoidBackward",
    lambda grad_out, result: torch.ops.aten.sigmoid_backward(grad_out, result),
    result=uniform(0, 1),
)
case(
    "TanhBackward",
    lambda grad_out, result: torch.ops.aten.tanh_backward(grad_out, result),
    result=uniform(-1, 1),
)
case("LogSigmoidForward", lambda x: torch.ops.aten.log_sigmoid_forward(x))
case("LeakyRelu", functional.leaky_relu)
case("Elu", functional.elu)
case("Celu", functional.celu)
case("Swish", lambda x, beta: x * torch.sigmoid(beta * x))
case("Hardtanh", functional.hardtanh, low=-0.5)
case("Threshold", functional.threshold)
case(
    "Shrink",
    lambda x, limit, bias: functional.hardshrink(x, limit) - bias * x.sign() * (x.abs() > limit),
)
case("Softshrink", functional.softshrink)
case("FatreluMul", lambda x, other, threshold: functional.threshold(x, threshold, 0) * other)
for weight in ((5,), (1,)):
    case("Prelu", functional.prelu, weight=weight)
case("Glu", functional.glu, x=(3, 6, 5), dim=1)
case("SwiGlu", lambda x: functional.silu(x[..., :3]) * x[..., 3:])
case("GeGlu", lambda x: functional.gelu(x[..., :3]) * x[..., 3:])
case(
    "ClippedSwiglu", lambda x, limit: functional.silu(x[..., :3].clamp(-limit, limit)) * x[..., 3:]
)
