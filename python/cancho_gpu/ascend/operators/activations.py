"""Activations."""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Scalar, Tensor
from cancho_gpu.ascend.positional import axis_at, broadcast, length, reshaped, shape_of
from cancho_gpu.ascend.shorthands import Shorthands
from cancho_gpu.ascend.table import OPERATORS, elementwise, operator
from cancho_gpu.ascend.variants import backward, in_place, variant

define = Shorthands(__name__)


def _exact_gelu(x: Array) -> Array:
    """x Φ(x) by erfc, which keeps the digits of the negative tail that `1 + erf` loses."""
    return x * 0.5 * ops.erfc(x * -math.sqrt(0.5))


for _name, _function in {
    "Gelu": _exact_gelu, "Hardsigmoid": ops.hardsigmoid, "Hardswish": ops.hardswish,
    "LogSigmoid": ops.log_sigmoid, "Mish": ops.mish, "Relu": ops.relu, "Selu": ops.selu,
    "Silu": ops.silu, "Softplus": ops.softplus, "Softsign": ops.softsign,
}.items():  # fmt: skip
    _entry = define.unary(
        _name, _function, f"`torch.nn.functional.{_name.lower()}`", _name != "Relu"
    )
    backward(f"{_name}Backward", _entry, "grad_out x grad_x")
    if _name in ("Hardsigmoid", "Hardswish", "Mish", "Relu", "Selu"):
        in_place(f"Inplace{_name}", _entry)
backward("HardswishBackwardV2", OPERATORS["Hardswish"], "grad_out x grad_x")

define.unary("Relu6", lambda x: ops.clip(x, 0, 6), "`torch.nn.functional.relu6`", floats=False)
define.unary("SquaredRelu", lambda x: ops.relu(x) ** 2, "`relu(x) ** 2`")
define.unary("Tanhshrink", lambda x: x - hlo.tanh(x), "`x - tanh(x)`")
in_place(
    "InplaceAddRelu",
    define.binary("AddRelu", lambda a, b: ops.relu(a + b), "`relu(x + other)`", floats=False),
)
define.binary("GeluMul", lambda a, b: ops.gelu(a) * b, "`gelu(x) * other`")
define.binary("SiluMul", ops.swiglu, "`silu(x) * other`")


@elementwise("GeluV2", floats=True)
def gelu(x: Tensor, approximate: int, out: Out) -> Array:
    """GELU: exact for 0, and by tanh for 1"""
    require(approximate in (0, 1), f"`approximate` is 0 or 1, not {approximate}")
    return ops.gelu(x, approximate=True) if approximate else _exact_gelu(x)


variant("FastGelu FastGeluV2", gelu, approximate=1)
backward("FastGeluBackward", gelu, "grad_out x grad_x", approximate=1)
backward("GeluBackwardV2", gelu, "grad_out x approximate grad_x")


@elementwise("SigmoidBackward", floats=True)
def sigmoid_backward(grad_out: Tensor, result: Tensor, grad_x: Out) -> Array:
    """The gradient of `Sigmoid`, from its result"""
    return grad_out * result * (1 - result)


@elementwise("TanhBackward", floats=True)
def tanh_backward(grad_out: Tensor, result: Tensor, grad_x: Out) -> Array:
    """The gradient of `Tanh`, from its result"""
    return grad_out * (1 - result) * (1 + result)


@elementwise("LogSigmoidForward", floats=True)
def log_sigmoid_forward(x: Tensor, out: Out, buffer: Out | None) -> list[Array]:
    """`LogSigmoid`, with `exp(-abs(x))` in `buffer`"""
    return [ops.log_sigmoid(x), hlo.exponential(-abs(x))]


@elementwise("LeakyRelu", floats=True)
def leaky_relu(x: Tensor, slope: Scalar, out: Out) -> Array:
    """`torch.nn.functional.leaky_relu`"""
    return hlo.select(x > 0, x, x * slope)


@elementwise("Elu", floats=True)
def elu(x: Tensor, alpha: Scalar, out: Out) -> Array:
    """`torch.nn.functional.elu`"""
    return hlo.select(x > 0, x, hlo.exponential_minus_one(x) * alpha)


@elementwise("Celu", floats=True)
def celu(x: Tensor, alpha: Scalar, out: Out) -> Array:
    """`torch.nn.functional.celu`"""
    return hlo.select(x > 0, x, hlo.exponential_minus_one(x / alpha) * alpha)


@elementwise("Swish", floats=True)
def swish(x: Tensor, beta: Scalar | None, out: Out) -> Array:
    """`x * sigmoid(beta * x)`"""
    return x * hlo.logistic(x if beta is None else beta * x)


@elementwise("Hardtanh")
def hardtanh(x: Tensor, low: Scalar, high: Scalar, out: Out) -> Array:
    """`torch.nn.functional.hardtanh`"""
    return hlo.select(x <= low, low, hlo.select(x >= high, high, x))


@elementwise("Threshold")
def above_threshold(x: Tensor, threshold: Scalar, value: Scalar, out: Out) -> Array:
    """`torch.nn.functional.threshold`"""
    return hlo.select(x <= threshold, value, x)


@elementwise("Shrink", floats=True)
def shrink(x: Tensor, limit: Scalar, bias: Scalar, out: Out) -> Array:
    """0 within `limit` of zero, and elsewhere x moved towards zero by `bias`"""
    return hlo.select(abs(x) <= limit, 0, hlo.select(x < 0, x + bias, x - bias))


@elementwise("Softshrink", floats=True)
def softshrink(x: Tensor, limit: Scalar, out: Out) -> Array:
    """`torch.nn.functional.softshrink`"""
    return shrink(x, limit, limit, out)


@elementwise("FatreluMul", floats=True)
def fatrelu_mul(x: Tensor, other: Tensor, threshold: Double, out: Out) -> Array:
    """`x * other` where x is above `threshold`, and 0 elsewhere"""
    return hlo.select(x <= threshold, 0, x) * other


for _name in ("LeakyRelu", "Elu", "Celu", "Hardtanh", "Threshold"):
    in_place(f"Inplace{_name}", OPERATORS[_name])
backward("LeakyReluBackward", leaky_relu, "grad_out x slope grad_x", slope=Double)
backward("EluBackward", elu, "grad_out x alpha grad_x", alpha=Double)
backward("SwishBackward", swish, "grad_out x beta grad_x", beta=Double)
backward("HardtanhBackward", hardtanh, "grad_out x low high grad_x")
backward("ThresholdBackward", above_threshold, "grad_out x threshold grad_x", value=0)
backward("HardshrinkBackward", variant("Hardshrink", shrink, bias=0), "grad_out x limit grad_x")
backward("SoftshrinkBackward", softshrink, "grad_out x limit grad_x")


@operator("Prelu")
def prelu(x: Tensor, weight: Tensor, out: Out) -> Array:
    """`torch.nn.functional.prelu`. The weight is one slope, one for each channel, or x's shape"""
    if len(weight.axes) == 1 and len(x.axes) > 1:
        weight = reshaped(weight, [*shape_of(weight), *[1] * (len(x.axes) - 2)])
    x, weight = broadcast(x, hlo.convert(weight, x.dtype))
    return hlo.select(x > 0, x, x * weight)


backward("PreluBackward", prelu, "grad_out x weight grad_x grad_weight")


def halves(x: Array, dim: int = -1) -> list[Array]:
    """The first and the second half of a dimension."""
    axis = axis_at(x, dim)
    half, odd = divmod(length(x, axis), 2)
    require(not odd, f"dimension {dim} must have an even length")
    return [hlo.slice(x, **{axis: (start, start + half)}) for start in (0, half)]


@operator("Glu")
def glu(x: Tensor, dim: int, out: Out) -> Array:
    """`torch.nn.functional.glu`"""
    value, gate = halves(x, dim)
    return value * hlo.logistic(gate)


@operator("SwiGlu")
def swiglu(x: Tensor, out: Out) -> Array:
    """`silu(a) * b`, for the halves of the last dimension"""
    return ops.swiglu(*halves(x))


@operator("GeGlu")
def geglu(x: Tensor, out: Out) -> Array:
    """`gelu(a) * b`, for the halves of the last dimension"""
    gate, value = halves(x)
    return ops.gelu(gate) * value


@operator("ClippedSwiglu")
def clipped_swiglu(x: Tensor, limit: Double, out: Out) -> Array:
    """`SwiGlu`, with the first half clamped to within `limit` of zero"""
    gate, value = halves(x)
    return ops.swiglu(ops.clip(gate, -limit, limit), value)


variant("GeGluV3", geglu)
backward("GluBackward", glu, "grad_out x dim grad_x")
backward("SwiGluGrad", swiglu, "grad_out x grad_x")
backward("GeGluBackward GeGluV3Backward", geglu, "grad_out x grad_x")
