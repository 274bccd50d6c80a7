"""Comparisons, logic and bits.

A result is stored in a tensor of any type as 1 or 0, and any value but 0 is true.
"""

from __future__ import annotations

import functools
import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.kinds import Double, Out, Scalar, Tensor
from cancho_gpu.ascend.positional import broadcast, promoted
from cancho_gpu.ascend.shorthands import Shorthands
from cancho_gpu.ascend.table import OPERATORS, elementwise, operator
from cancho_gpu.ascend.variants import in_place, variant

define = Shorthands(__name__)

for _name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge"):
    _compare = functools.partial(hlo.compare, direction=_name.upper())
    _entry = define.binary(f"{_name}Tensor", _compare, f"`torch.{_name.lower()}`", floats=False)
    in_place(f"Inplace{_name}Tensor", _entry)
    in_place(f"Inplace{_name}Scalar", variant(f"{_name}Scalar", _entry, other=Scalar))
variant("Equal", OPERATORS["EqTensor"])
variant("IsInTensorScalar", OPERATORS["EqTensor"], other=Scalar)

for _name, _function in {"And": hlo.and_, "Or": hlo.or_, "Xor": hlo.xor}.items():
    _entry = define.binary(
        f"Bitwise{_name}Tensor", _function, f"`torch.bitwise_{_name.lower()}`", floats=False
    )
    in_place(f"InplaceBitwise{_name}Tensor", _entry)
    in_place(f"InplaceBitwise{_name}Scalar", variant(f"Bitwise{_name}Scalar", _entry, other=Scalar))
in_place(
    "InplaceBitwiseAndTensorOut", variant("BitwiseAndTensorOut", OPERATORS["BitwiseAndTensor"])
)
define.unary("BitwiseNot", hlo.not_, "`torch.bitwise_not`", floats=False)
variant(
    "LeftShifts",
    define.binary("LeftShift", hlo.shift_left, "`x << other`", floats=False),
    other=Scalar,
)
define.binary("RightShift", lambda x, count: x >> count, "`x >> other`", floats=False)

in_place(
    "InplaceLogicalAnd",
    define.binary(
        "LogicalAnd", lambda a, b: (a != 0) & (b != 0), "`torch.logical_and`", floats=False
    ),
)
in_place(
    "InplaceLogicalOr",
    define.binary(
        "LogicalOr", lambda a, b: (a != 0) | (b != 0), "`torch.logical_or`", floats=False
    ),
)
define.binary("LogicalXor", lambda a, b: (a != 0) ^ (b != 0), "`torch.logical_xor`", floats=False)
in_place(
    "InplaceLogicalNot",
    define.unary("LogicalNot", lambda x: x == 0, "`torch.logical_not`", floats=False),
)

define.unary("IsFinite", hlo.is_finite)
define.unary("IsInf", ops.isinf)
define.unary("IsNan", ops.isnan)
define.unary("IsNegInf", lambda x: x == -math.inf)
define.unary("IsPosInf", lambda x: x == math.inf)
define.unary("Signbit", ops.signbit)


@elementwise("IsClose", floats=True)
def is_close(
    x: Tensor, other: Tensor, rtol: Double, atol: Double, equal_nan: bool, out: Out
) -> Array:
    """`torch.isclose`"""
    gap = abs(x - other)
    close = (x == other) | hlo.is_finite(gap) & (gap <= atol + rtol * abs(other))
    return close | ops.isnan(x) & ops.isnan(other) if equal_nan else close


@operator("IsInScalarTensor")
def is_among(element: Scalar, x: Tensor, out: Out) -> Array:
    """Whether any element of `x` equals `element`"""
    element, x = promoted(element, x)
    return ops.any(x == element, x.axes)


@operator("SWhere")
def where(condition: Tensor, x: Tensor, other: Tensor, out: Out) -> Array:
    """`torch.where`"""
    return hlo.select(*broadcast(condition != 0, *promoted(x, other)))


@operator("MaskedFillScalar")
def masked_fill(x: Tensor, mask: Tensor, value: Scalar, out: Out) -> Array:
    """`torch.masked_fill`"""
    return hlo.select(*broadcast(mask != 0, hlo.convert(value, x.dtype), x))


in_place("InplaceMaskedFillScalar", masked_fill)
in_place("InplaceMaskedFillTensor", variant("MaskedFillTensor", masked_fill, value=Tensor))
