"""Arithmetic.

Operands broadcast, and their types are promoted, as in PyTorch. A null `alpha` or `value` is 1.
An integer that is divided by zero gives 0.
"""

from __future__ import annotations

import functools
import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, map_op
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Scalar, Tensor, Tensors
from cancho_gpu.ascend.positional import broadcast, promoted, type_of
from cancho_gpu.ascend.shorthands import Shorthands
from cancho_gpu.ascend.table import elementwise, operator
from cancho_gpu.ascend.variants import backward, foreach, in_place, variant

define = Shorthands(__name__)


def _add_scaled(x: Array, other: Array, factor: Array | None) -> Array:
    """`x + factor * other`, rounded once."""
    if factor is None:
        return x + other
    return map_op("fma", factor, other, x) if type_of(x).is_float else x + factor * other


@elementwise("Add")
def add(x: Tensor, other: Tensor, alpha: Scalar | None, out: Out) -> Array:
    """`x + alpha * other`"""
    return _add_scaled(x, other, alpha)


@elementwise("Sub")
def sub(x: Tensor, other: Tensor, alpha: Scalar | None, out: Out) -> Array:
    """`x - alpha * other`"""
    return x - other if alpha is None else _add_scaled(x, other, -alpha)


@elementwise("Rsub")
def rsub(x: Tensor, other: Tensor, alpha: Scalar | None, out: Out) -> Array:
    """`other - alpha * x`"""
    return sub(other, x, alpha, out)


@elementwise("AxpyV2")
def axpy(x: Tensor, other: Tensor, alpha: Double, out: Out) -> Array:
    """`alpha * x + other`"""
    return _add_scaled(other, x, alpha)


variant("AddV3", add)
in_place("InplaceAdd InplaceAddV3", add)
in_place("InplaceSub", sub)
variant("Rsubs", rsub, other=Scalar, alpha=None)
for _name, _base in (("Add", add), ("Sub", sub)):
    in_place(f"Inplace{_name}s", variant(f"{_name}s", _base, other=Scalar))
    foreach(f"Foreach{_name}Scalar Foreach{_name}ScalarV2", _base, other=Scalar, alpha=None)
    foreach(f"Foreach{_name}ScalarList", _base, other=Tensor, alpha=None)
    foreach(f"Foreach{_name}List", _base, alpha=None)
    foreach(f"Foreach{_name}ListV2", _base)

mul = define.binary("Mul", hlo.multiply, floats=False)
div = define.binary("Div", hlo.divide)
power = define.binary("PowTensorTensor", hlo.power, "`torch.pow`", floats=False)
maximum = define.binary("Maximum", hlo.maximum, floats=False)
minimum = define.binary("Minimum", hlo.minimum, floats=False)
for _name, _entry in {
    "Mul": mul,
    "Div": div,
    "Pow": power,
    "Maximum": maximum,
    "Minimum": minimum,
}.items():
    foreach(f"Foreach{_name}Scalar Foreach{_name}ScalarV2", _entry, other=Scalar)
    foreach(f"Foreach{_name}ScalarList", _entry, other=Tensor)
    foreach(f"Foreach{_name}List", _entry)
for _entry in (mul, div):
    in_place(f"Inplace{_entry.name}", _entry)
    in_place(f"Inplace{_entry.name}s", variant(f"{_entry.name}s", _entry, other=Scalar))
variant("RealDiv DivV3", div)
in_place("InplacePowTensorTensor", power)
in_place("InplacePowTensorScalar", variant("PowTensorScalar", power, other=Scalar))
foreach("ForeachPowScalarAndTensor", variant("PowScalarTensor", power, x=Scalar))

floor_divide = define.binary(
    "FloorDivide", lambda a, b: a // b, "`torch.floor_divide`", floats=False
)
variant("FloorDiv", floor_divide)
in_place("InplaceFloorDivide", floor_divide)
in_place("InplaceFloorDivides", variant("FloorDivides", floor_divide, other=Scalar))


@elementwise("DivMod")
def divide_and_round(x: Tensor, other: Tensor, round_mode: int, out: Out) -> Array:
    """The quotient, rounded down (mode 0) or towards zero (mode 1)"""
    require(round_mode in (0, 1), f"`round_mode` is 0 or 1, not {round_mode}")
    if round_mode == 0:
        return x // other
    return ops.trunc(x / other) if type_of(x).is_float else x / other


in_place("InplaceDivMod", divide_and_round)
in_place("InplaceDivMods", variant("DivMods", divide_and_round, other=Scalar))

fmod = define.binary("FmodTensor", hlo.remainder, "`torch.fmod`", floats=False)
variant("Fmod", fmod)
in_place("InplaceFmodTensor", fmod)
in_place("InplaceFmodScalar", variant("FmodScalar", fmod, other=Scalar))

remainder = define.binary(
    "RemainderTensorTensor", lambda a, b: a % b, "`torch.remainder`", floats=False
)
in_place("InplaceRemainderTensorTensor", remainder)
in_place("InplaceRemainderTensorScalar", variant("RemainderTensorScalar", remainder, other=Scalar))
variant("RemainderScalarTensor", remainder, x=Scalar)

xlogy = define.binary("XLogYTensor", ops.xlogy, "`torch.xlogy`")
variant("XLogYTensorTensor", xlogy)
in_place("InplaceXLogYTensor", xlogy)
in_place("InplaceXLogYScalarOther", variant("XLogYScalarOther", xlogy, other=Scalar))
variant("XLogYScalarSelf", xlogy, x=Scalar)

in_place("InplaceAtan2", define.binary("Atan2", hlo.atan2))
define.binary("Copysign", ops.copysign)
define.binary("Gcd", ops.gcd, floats=False)
define.binary(
    "Heaviside",
    lambda x, at_zero: hlo.select(x == 0, at_zero, hlo.convert(x > 0, type_of(x))),
    floats=False,
)
define.binary("Hypot", ops.hypot)
define.binary("LogAddExp", ops.logaddexp)
define.binary(
    "LogAddExp2", lambda a, b: ops.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)
)


@elementwise("Addcmul")
def addcmul(x: Tensor, a: Tensor, b: Tensor, value: Scalar | None, out: Out) -> Array:
    """`x + value * a * b`"""
    return _add_scaled(x, a * b, value)


@elementwise("Addcdiv", floats=True)
def addcdiv(x: Tensor, a: Tensor, b: Tensor, value: Scalar | None, out: Out) -> Array:
    """`x + value * a / b`"""
    return _add_scaled(x, a / b, value)


for _name, _ternary in (("Addcmul", addcmul), ("Addcdiv", addcdiv)):
    in_place(f"Inplace{_name}", _ternary)
    foreach(f"Foreach{_name}Scalar Foreach{_name}ScalarV2", _ternary)
    foreach(f"Foreach{_name}ScalarList Foreach{_name}List", _ternary, value=Tensor)


@elementwise("Lerp", floats=True)
def lerp(x: Tensor, end: Tensor, weight: Scalar, out: Out) -> Array:
    """`torch.lerp`"""
    return ops.lerp(x, end, weight)


variant("Lerps", lerp)
in_place("InplaceLerp InplaceLerps", lerp)
foreach("ForeachLerpScalar", lerp)
foreach("ForeachLerpList", lerp, weight=Tensors)


@elementwise("Clamp")
def clamp(x: Tensor, low: Scalar | None, high: Scalar | None, out: Out) -> Array:
    """`torch.clamp`"""
    require(low is not None or high is not None, "both limits are null")
    return ops.clip(x, low, high)


variant("ClampTensor", clamp, low=Tensor | None, high=Tensor | None)
variant("ClampMin", clamp, high=None)
in_place("InplaceClampMax", variant("ClampMax", clamp, low=None))
in_place("InplaceClampMinTensor", variant("ClampMinTensor", clamp, low=Tensor, high=None))
in_place("InplaceClampMaxTensor", variant("ClampMaxTensor", clamp, low=None, high=Tensor))


@elementwise("Scale")
def scale(x: Tensor, factor: Scalar, bias: Scalar | None, out: Out) -> Array:
    """`x * factor + bias`"""
    return x * factor if bias is None else x * factor + bias


@elementwise("MaskedScale")
def masked_scale(x: Tensor, mask: Tensor, factor: Double, out: Out) -> Array:
    """`x * mask * factor`"""
    return x * mask * factor


@elementwise("Modulate")
def modulate(x: Tensor, factor: Tensor | None, shift: Tensor | None, out: Out) -> Array:
    """`x * (1 + factor) + shift`"""
    scaled = x if factor is None else x * (1 + factor)
    return scaled if shift is None else scaled + shift


backward("ModulateBackward", modulate, "grad_out x factor grad_x grad_factor grad_shift")


@operator("MaxN")
def maximum_of_all(tensors: Tensors, out: Out) -> Array:
    """The elementwise maximum of a list"""
    require(tensors, "the list is empty")
    return functools.reduce(hlo.maximum, broadcast(*promoted(*tensors)))


@operator("MinN")
def minimum_of_all(tensors: Tensors, out: Out) -> Array:
    """The elementwise minimum of a list"""
    require(tensors, "the list is empty")
    return functools.reduce(hlo.minimum, broadcast(*promoted(*tensors)))
