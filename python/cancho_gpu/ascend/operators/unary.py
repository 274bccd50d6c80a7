"""Functions of one element.

Integers and bool go into a function of reals as f32.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import DataType, Double, Float, Out, Stored, Tensor
from cancho_gpu.ascend.positional import expanded, type_of
from cancho_gpu.ascend.shorthands import Shorthands
from cancho_gpu.ascend.table import OPERATORS, elementwise, operator
from cancho_gpu.ascend.variants import backward, foreach, in_place, variant

define = Shorthands(__name__)


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if type_of(x).is_float else x


_OF_REALS: dict[str, Callable[[Array], Array]] = {
    "Acos": ops.acos, "Acosh": ops.acosh, "Asin": ops.asin, "Asinh": ops.asinh, "Atan": ops.atan,
    "Atanh": ops.atanh, "Cos": hlo.cosine, "Cosh": ops.cosh, "Digamma": ops.digamma,
    "Erf": hlo.erf, "Erfc": ops.erfc, "Erfinv": ops.erfinv, "Exp": hlo.exponential,
    "Exp2": ops.exp2, "Expm1": hlo.exponential_minus_one, "Frac": lambda x: x - ops.trunc(x),
    "Lgamma": ops.lgamma, "Log": hlo.log, "Log10": ops.log10, "Log1p": hlo.log_plus_one,
    "Log2": ops.log2, "Reciprocal": lambda x: 1 / x, "Rsqrt": hlo.rsqrt, "Sigmoid": hlo.logistic,
    "Sin": hlo.sine, "Sinc": ops.sinc, "Sinh": ops.sinh, "Sqrt": hlo.sqrt, "Tan": hlo.tan,
    "Tanh": hlo.tanh,
}  # fmt: skip
_OF_NUMBERS: dict[str, Callable[[Array], Array]] = {
    "Abs": hlo.abs, "Ceil": _rounding(hlo.ceil), "Floor": _rounding(hlo.floor), "Neg": hlo.negate,
    "Round": _rounding(hlo.round_nearest_even), "Square": lambda x: x * x,
    "Sign": lambda x: hlo.select(x != x, 0, hlo.sign(x)), "Trunc": _rounding(ops.trunc),
}  # fmt: skip
_NOT_IN_PLACE = "Abs Digamma Lgamma Sign Square".split()
_OVER_LISTS = """Abs Acos Asin Atan Cos Cosh Erf Erfc Exp Expm1 Log Log10 Log1p Log2 Neg Reciprocal
    Sigmoid Sign Sin Sinh Sqrt Tan Tanh""".split()

for _name, _function in (_OF_REALS | _OF_NUMBERS).items():
    _entry = define.unary(_name, _function, floats=_name in _OF_REALS)
    if _name not in _NOT_IN_PLACE:
        in_place(f"Inplace{_name}", _entry)
    if _name in _OVER_LISTS:
        foreach(f"Foreach{_name}", _entry)
foreach("ForeachRoundOffNumber ForeachRoundOffNumberV2", OPERATORS["Round"])


@elementwise("RoundDecimals", floats=True)
def round_decimals(x: Tensor, decimals: int, out: Out) -> Array:
    """`torch.round`"""
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return hlo.round_nearest_even(x / scale) * scale
    return hlo.round_nearest_even(x * scale) / scale


in_place("InplaceRoundDecimals", round_decimals)


@elementwise("Logit", floats=True)
def logit(x: Tensor, eps: Double, out: Out) -> Array:
    """`torch.logit`; a negative `eps` clamps nothing"""
    return ops.logit(hlo.select(eps < 0, x, ops.clip(x, eps, 1 - eps)))


backward("LogitGrad", logit, "grad_out x eps grad_x")


@elementwise("NanToNum", floats=True)
def nan_to_num(x: Tensor, nan: Float, posinf: Float, neginf: Float, out: Out) -> Array:
    """`torch.nan_to_num`"""
    finite = hlo.select(x == math.inf, posinf, hlo.select(x == -math.inf, neginf, x))
    return hlo.select(ops.isnan(x), nan, finite)


in_place("InplaceNanToNum", nan_to_num)


@elementwise("Cast")
def cast(x: Tensor, dtype: DataType, out: Out) -> Array:
    """Converts to the type of `out`. Floats truncate and saturate into integers"""
    require(dtype in (None, out.dtype), f"`dtype` is {dtype}, but `out` holds {out.dtype}")
    return hlo.convert(x, out.dtype)


@operator("Copy")
def copy(x: Stored, out: Out) -> Array:
    """Copies between any strides, broadcasting and converting as `Tensor.copy_` does"""
    return hlo.convert(expanded(x, out.shape), out.dtype)


variant("Contiguous Identity", copy)
variant("InplaceCopy", copy, "out x")
foreach("ForeachCopy", cast, dtype=None)
