"""Exponentials, logarithms and powers in f32 and f64, from series after an exact range reduction.

They use only arithmetic and bit operations, so they serve scalars and vectors on every target, and
none depends on whether a multiply-add is fused.
"""

import math
from collections.abc import Collection
from decimal import Context, Decimal, localcontext
from typing import NamedTuple

from cancho_gpu.ir.loops import Const, Expr, call
from cancho_gpu.ir.types import F32, F64, I32, I64, DType, unsigned
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.functions import FRACTION_BITS, MathLibrary, exponent_bias, fma, series
from cancho_gpu.lower.helpers import Function, helper, helper_named

LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH


class _Precision(NamedTuple):
    """The constants that differ between f32 and f64."""

    integer: DType  # the signed one of its size
    ln2_low: float
    root_half: int  # the bits of sqrt(1/2)
    exp_degree: int
    log_terms: int
    expm1_range: tuple[int, int]  # beyond it the result is -1 or infinite
    leading_bits: int  # a product of two numbers with so few is exact
    log2_scale: tuple[float, float]  # 2 / (3 log 2): its leading bits, and the rest


def _in_two_parts(number: Decimal, bits: int) -> tuple[float, float]:
    high = round(number * 2**bits) / 2**bits
    return high, float(number - Decimal(high))


with localcontext(Context(prec=50)):
    _LN2 = Decimal(2).ln()
    _PRECISIONS = {
        F32: _Precision(
            integer=I32,
            ln2_low=LN2_LOW,
            root_half=0x3F3504F3,
            exp_degree=7,
            log_terms=5,
            expm1_range=(-20, 89),
            leading_bits=12,
            log2_scale=_in_two_parts(2 / (3 * _LN2), 12),
        ),
        F64: _Precision(
            integer=I64,
            ln2_low=float(_LN2 - Decimal.from_float(LN2_HIGH)),
            root_half=0x3FE6A09E667F3BCD,
            exp_degree=13,
            log_terms=12,
            expm1_range=(-40, 710),
            leading_bits=26,
            log2_scale=_in_two_parts(2 / (3 * _LN2), 26),
        ),
    }


def exponent_shift(dtype: DType) -> float:
    """Adding this rounds to an integer, which is left in the low bits with two biases added."""
    return 1.5 * 2.0 ** FRACTION_BITS[dtype] + 2 * exponent_bias(dtype)


EXPONENT_SHIFT = exponent_shift(F32)


def clamped(x: Expr, low: float, high: float) -> Expr:
    """The nearest value from `low` to `high`. NaN stays."""
    return (x < low).select(low, (x > high).select(high, x))


def _held_exponent(b: Builder, x: Expr) -> Expr:
    """`x`, within the range beyond which `2^x` is zero or infinite."""
    bias, fraction = exponent_bias(x.type.dtype), FRACTION_BITS[x.type.dtype]
    return b.let("held", clamped(x, -bias - fraction - 1, bias + 2))


def times_power_of_two(b: Builder, x: Expr, shifted: Expr) -> Expr:
    """`x * 2^n`, where `shifted` is `n` plus the `exponent_shift`.

    The power is applied in two factors, so that subnormal results and overflow both come out right.
    """
    dtype = x.type.dtype
    bits, fraction = shifted.bitcast(unsigned(dtype.size)), FRACTION_BITS[dtype]
    half = b.let("half", bits >> 1 << fraction)
    return x * half.bitcast(dtype) * ((bits << fraction) - half).bitcast(dtype)


def _exp2_near_zero(b: Builder, r: Expr) -> Expr:
    degree = _PRECISIONS[r.type.dtype].exp_degree
    return series(b, r, [math.log(2) ** n / math.factorial(n) for n in range(degree + 1)])


@helper_named("power_of_two")
def exp2(b: Builder, x: Expr) -> Expr:
    held, shift = _held_exponent(b, x), exponent_shift(x.type.dtype)
    shifted = b.let("shifted", held + shift)
    r = b.let("r", held - (shifted - shift))
    return times_power_of_two(b, _exp2_near_zero(b, r), shifted)


def reduced(b: Builder, x: Expr, n: Expr) -> Expr:
    """`x - n log 2`, for the whole `n` that makes it least."""
    n = b.let("n", n)
    return b.let("r", fma(n, -_PRECISIONS[x.type.dtype].ln2_low, fma(n, -LN2_HIGH, x)))


def expm1_near_zero(b: Builder, r: Expr) -> Expr:
    degree = _PRECISIONS[r.type.dtype].exp_degree + 1
    return fma(r * r, series(b, r, [1 / math.factorial(n) for n in range(2, degree + 1)]), r)


@helper
def expm1(b: Builder, x: Expr) -> Expr:
    """`2^n expm1(r) + 2^n - 1`, computed at half its size so that `2^n` cannot overflow."""
    dtype, fraction = x.type.dtype, FRACTION_BITS[x.type.dtype]
    held = b.let("held", clamped(x, *_PRECISIONS[dtype].expm1_range))
    shift = 1.5 * 2.0**fraction + exponent_bias(dtype) - 1
    shifted = b.let("shifted", fma(held, 1 / math.log(2), shift))
    r = reduced(b, held, shifted - shift)
    half_power = (shifted.bitcast(unsigned(dtype.size)) << fraction).bitcast(dtype)
    half_power = b.let("half_power", half_power)
    value = fma(half_power, expm1_near_zero(b, r), half_power - 0.5) * 2
    return (call("abs", x) < 2.0 ** (-fraction - 2)).select(x, value)


def _split(b: Builder, x: Expr) -> tuple[Expr, Expr]:
    """The whole `e`, and the `f` from -0.3 to 0.42, for which `abs(x)` is `2^e (1 + f)`."""
    dtype, fraction = x.type.dtype, FRACTION_BITS[x.type.dtype]
    integer, root_half = _PRECISIONS[dtype].integer, _PRECISIONS[dtype].root_half
    tiny = b.let("tiny", x < 2.0 ** (1 - exponent_bias(dtype)))
    normal = tiny.select(x * 2.0**fraction, x)
    bits = b.let("bits", (normal.bitcast(integer) & integer.highest) - root_half)
    exponent = (bits >> fraction).convert(I32).convert(dtype)
    exponent = b.let("exponent", exponent - tiny.select(Const(x.type, fraction), 0))
    return exponent, b.let("f", ((bits & (1 << fraction) - 1) + root_half).bitcast(dtype) - 1)


def _log_near_one(b: Builder, f: Expr) -> Expr:
    """`log(1 + f)`, which is `2 atanh(s)` for an `s` with `2 s = f - s f`."""
    s = b.let("s", f / (f + 2))
    z = b.let("z", s * s)
    atanh = [2 / (2 * n + 3) for n in range(_PRECISIONS[f.type.dtype].log_terms)]
    return fma(s, fma(z, series(b, z, atanh), -f), f)


def _with_edges_of_log(x: Expr, value: Expr) -> Expr:
    special = x.compare("eq", 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(value, special)


@helper
def log(b: Builder, x: Expr) -> Expr:
    exponent, f = _split(b, x)
    ln2_low = _PRECISIONS[x.type.dtype].ln2_low
    value = fma(exponent, LN2_HIGH, fma(exponent, ln2_low, _log_near_one(b, f)))
    return _with_edges_of_log(x, value)


@helper_named("binary_log")
def log2(b: Builder, x: Expr) -> Expr:
    exponent, f = _split(b, x)
    return _with_edges_of_log(x, fma(_log_near_one(b, f), 1 / math.log(2), exponent))


@helper
def log1p(b: Builder, x: Expr) -> Expr:
    """The logarithm of the rounded `1 + x`, corrected for that rounding."""
    w = b.let("w", 1 + x)
    correction = ((w > 0) & (w < math.inf)).select((x - (w - 1)) / w, 0)
    return w.compare("eq", 1).select(x, log(w) + correction)


def _leading(b: Builder, name: str, x: Expr) -> Expr:
    """The first half of the bits of `x`. A product of two such numbers is exact."""
    dtype, word = x.type.dtype, unsigned(x.type.dtype.size)
    dropped = FRACTION_BITS[dtype] + 1 - _PRECISIONS[dtype].leading_bits
    return b.let(name, (x.bitcast(word) & word.highest >> dropped << dropped).bitcast(dtype))


def _precise_log2(b: Builder, size: Expr) -> tuple[Expr, Expr]:
    """The base-2 logarithm of a positive number with ten bits to spare: its lead, and the rest.

    With `s = f / (2 + f)` it is `e + 2 / (3 log 2) * s * (3 + s^2 + 3/5 s^4 + ...)`. Each factor is
    kept in two such parts.
    """
    precision = _PRECISIONS[size.type.dtype]
    exponent, f = _split(b, size)
    divisor = b.let("divisor", f + 2)
    s = b.let("s", f / divisor)
    s_high, divisor_high = _leading(b, "s_high", s), _leading(b, "divisor_high", divisor)
    remainder = f - s_high * divisor_high - s_high * (f - (divisor_high - 2))
    s_low = b.let("s_low", remainder / divisor)

    z, square = b.let("z", s * s), b.let("square", s_high * s_high)
    higher = series(b, z, [3 / (2 * n + 5) for n in range(precision.log_terms)])
    tail = b.let("tail", fma(z * z, higher, s_low * (s_high + s)))
    sum_high = _leading(b, "sum_high", square + tail + 3)
    sum_low = tail - (sum_high - 3 - square)

    head = b.let("head", s_high * sum_high)
    rest = b.let("rest", fma(s_low, sum_high, sum_low * s))
    product_high = _leading(b, "product_high", head + rest)
    product_low = rest - (product_high - head)

    scale, (scale_high, scale_low) = 2 / (3 * math.log(2)), precision.log2_scale
    head = b.let("head", product_high * scale_high)
    rest = b.let("rest", fma(product_high, scale_low, product_low * scale))
    high = _leading(b, "high", head + rest + exponent)
    return high, b.let("low", rest - (high - exponent - head))


def _power_of_positive(b: Builder, size: Expr, y: Expr) -> Expr:
    """`2^(y log2(size))` for a finite positive `size`, with the exponent kept in two parts."""
    high, low = _precise_log2(b, size)
    limit, shift = 2.0**y.type.dtype.bits, exponent_shift(y.type.dtype)
    bounded = b.let("bounded", clamped(y, -limit, limit))
    y_high = _leading(b, "y_high", bounded)
    head = b.let("head", y_high * high)
    rest = b.let("rest", fma(bounded - y_high, high, bounded * low))
    total = b.let("total", head + rest)
    held = _held_exponent(b, total)
    shifted = b.let("shifted", held + shift)
    r = b.let("r", held.compare("eq", total).select(head - (shifted - shift) + rest, 0))
    return b.let("power", times_power_of_two(b, _exp2_near_zero(b, r), shifted))


@helper
def power(b: Builder, x: Expr, y: Expr) -> Expr:
    """`x` to the power `y`, with the special cases of C's `pow`."""
    dtype, word = x.type.dtype, unsigned(x.type.dtype.size)
    size = b.let("size", call("abs", x))
    is_ordinary = b.let("is_ordinary", (size > 0) & (size < math.inf))
    limit = ((size > 0) ^ (y < 0)).select(Const(x.type, math.inf), 0)
    magnitude = is_ordinary.select(_power_of_positive(b, size, y), limit)
    all_even = 2.0 ** (FRACTION_BITS[dtype] + 1)  # from here up
    small = b.let("small", (call("abs", y) < all_even).select(y, 0))
    whole = b.let("whole", small.convert(_PRECISIONS[dtype].integer))
    is_whole = b.let("is_whole", whole.convert(dtype).compare("eq", small))
    sign = is_whole.select(whole.bitcast(word) << word.bits - 1 & x.bitcast(word), 0)
    value = (magnitude.bitcast(word) | sign).bitcast(dtype)
    is_nan = x.compare("ne", x) | y.compare("ne", y) | (is_ordinary & (x < 0) & ~is_whole)
    return (x.compare("eq", 1) | y.compare("eq", 0)).select(1, is_nan.select(math.nan, value))


FUNCTIONS: dict[str, Function] = {
    "exp2": exp2,
    "log2": log2,
    "expm1": expm1,
    "log1p": log1p,
    "pow": power,
}


def install(library: MathLibrary, *, but: Collection[str] = ()) -> None:
    """Gives `library` the f32 forms of `exp2`, `log2`, `expm1`, `log1p` and `pow`."""
    for name, function in FUNCTIONS.items():
        if name not in but:
            library.override_f32(name, function)
