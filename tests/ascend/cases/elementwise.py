"""Functions of one element, arithmetic, logic, complex numbers and filling."""

import functools
import math

import torch

from ascend.oracles import SHAPE, booleans, case, integers, uniform

POSITIVE, UNIT, WHOLE = uniform(0.1, 4), uniform(-0.95, 0.95), integers(-40, 40, dtype=torch.int32)
DIVISORS = integers(1, 9, dtype=torch.int32)


def with_specials(draw):
    x = draw.normal(*SHAPE)
    x[0, 0] = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0])
    return x


def with_ties(draw):
    return draw.integers(-2, 3, *SHAPE).double()


for name in "Abs Asinh Atan Ceil Cos Cosh Erf Erfc Exp Exp2 Expm1 Floor Neg Reciprocal Round Sigmoid Sign Sin Sinh Square Tanh Trunc".split():
    case(name, getattr(torch, name.lower()), x=with_specials)
for name in "Log Log10 Log1p Log2 Rsqrt Sqrt Lgamma Digamma".split():
    case(name, getattr(torch, name.lower()), x=POSITIVE)
for name in "Acos Asin Atanh Erfinv Tan Sinc".split():
    case(name, getattr(torch, name.lower()), x=UNIT)
for name in "Abs Neg Sign Floor Square".split():
    case(name, getattr(torch, name.lower()), x=WHOLE)
case("Sqrt", torch.sqrt, x=DIVISORS, dtypes=[torch.float32])
case("Acosh", torch.acosh, x=uniform(1, 9))
case("Frac", torch.frac)
for decimals in (1, -1):
    case(
        "RoundDecimals",
        lambda x, decimals: x.round(decimals=decimals),
        x=uniform(-90, 90),
        decimals=decimals,
        dtypes=[torch.float32],
    )
case("Logit", torch.logit, x=uniform(0.01, 0.99), eps=1 / 16)
case("NanToNum", torch.nan_to_num, x=with_specials)
case("Cast", lambda x: x.half(), dtype=torch.float16)
case("Cast", lambda x: x.int(), x=uniform(-99, 99))
case("Copy", lambda x: x.expand(SHAPE), x=(5, 1))

for arguments in ({}, {"other": (5, 1), "alpha": None}, {"x": WHOLE, "other": WHOLE, "alpha": 3}):
    case("Add", lambda x, other, alpha: torch.add(x, other, alpha=alpha or 1), **arguments)
    case("Sub", lambda x, other, alpha: torch.sub(x, other, alpha=alpha or 1), **arguments)
case("Rsub", lambda x, other, alpha: torch.rsub(x, other, alpha=alpha or 1))
case("AxpyV2", lambda x, other, alpha: torch.add(other, x, alpha=alpha))
for name in "Mul Div Maximum Minimum Atan2 Copysign Hypot LogAddExp LogAddExp2".split():
    case(name, getattr(torch, name.lower()))
case("Mul", torch.mul, x=(3, 1, 6), other=(5, 1))
case("Mul", torch.mul, x=WHOLE)
case("Maximum", torch.maximum, x=with_specials)
case("PowTensorTensor", torch.pow, x=POSITIVE)
case("PowTensorTensor", torch.pow, x=integers(-3, 4, dtype=torch.int32), other=DIVISORS)
for arguments in ({"x": uniform(-9, 9), "other": POSITIVE}, {"x": WHOLE, "other": DIVISORS}):
    case("FloorDivide", torch.floor_divide, **arguments)
    case("FmodTensor", torch.fmod, **arguments)
    case("RemainderTensorTensor", torch.remainder, **arguments)
    for mode, rounding in enumerate(["floor", "trunc"]):
        case(
            "DivMod",
            lambda x, other, rounding=rounding: x.div(other, rounding_mode=rounding),
            round_mode=mode,
            **arguments,
        )
case("XLogYTensor", torch.xlogy, x=with_ties, other=POSITIVE)
case("Gcd", torch.gcd, x=integers(-9000, 9000), other=integers(0, 600))
case("Heaviside", torch.heaviside, x=with_ties)
case("Addcmul", lambda x, a, b, value: x.addcmul(a, b, value=value))
case("Addcdiv", lambda x, a, b, value: x.addcdiv(a, b, value=value), b=POSITIVE)
case("Lerp", torch.lerp)
case("Clamp", torch.clamp, low=-0.5, high=0.75)
case("ClampTensor", torch.clamp, high=(6,))
case("Scale", lambda x, factor, bias: x * factor + bias)
case(
    "MaskedScale", lambda x, mask, factor: x * mask * factor, mask=integers(0, 2, dtype=torch.uint8)
)
case(
    "Modulate", lambda x, factor, shift: x * (1 + factor) + shift, factor=(3, 1, 6), shift=(3, 1, 6)
)
case("MaxN", lambda tensors: functools.reduce(torch.maximum, tensors), tensors=[SHAPE, (6,), SHAPE])
case("MinN", lambda tensors: functools.reduce(torch.minimum, tensors))

for name in "Eq Ne Lt Le Gt Ge".split():
    case(f"{name}Tensor", getattr(torch, name.lower()), x=with_ties, other=with_ties)
for name in "And Or Xor".split():
    case(f"Bitwise{name}Tensor", getattr(torch, f"bitwise_{name.lower()}"), x=WHOLE, other=WHOLE)
    case(
        f"Logical{name}", getattr(torch, f"logical_{name.lower()}"), x=booleans(), other=booleans()
    )
    case(f"Logical{name}", getattr(torch, f"logical_{name.lower()}"), x=with_ties, other=with_ties)
case("BitwiseNot", torch.bitwise_not, x=WHOLE)
case("BitwiseNot", torch.bitwise_not, x=booleans())
case("LeftShift", torch.bitwise_left_shift, x=WHOLE, other=DIVISORS)
case("RightShift", torch.bitwise_right_shift, x=WHOLE, other=DIVISORS)
case("LogicalNot", torch.logical_not, x=with_ties)
for name in "IsFinite IsInf IsNan IsNegInf IsPosInf".split():
    case(name, getattr(torch, name.lower()), x=with_specials)
case("Signbit", torch.signbit, x=lambda draw: -with_ties(draw))
case("IsClose", torch.isclose, x=with_specials, other=with_specials, rtol=0.25, atol=0.5)
for element in (1.0, 7.0):
    case(
        "IsInScalarTensor", lambda element, x: torch.isin(element, x), element=element, x=with_ties
    )
case("SWhere", torch.where, condition=booleans((5, 1)), other=(6,))
case("MaskedFillScalar", torch.masked_fill, mask=booleans((5, 6)))

case("Complex", lambda real, imaginary: torch.view_as_real(torch.complex(real, imaginary)))
case("Polar", lambda magnitude, angle: torch.view_as_real(torch.polar(magnitude, angle)))
case("Real", lambda x: torch.view_as_complex(x).real, x=(3, 5, 2))
case("AngleV2", lambda x: torch.view_as_complex(x).angle(), x=(3, 5, 2))

case("InplaceFillScalar", lambda value: torch.empty(SHAPE, dtype=torch.float64).fill_(value))
case(
    "InplaceFillScalar",
    lambda value: torch.empty(SHAPE, dtype=torch.int64).fill_(value),
    value=2**40 + 1,
)
case("InplaceFillTensor", lambda value: value.expand(SHAPE), value=(1,))
