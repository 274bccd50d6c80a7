"""The language's elementwise operations in terms of machine primitives, edge cases included.

What takes more than one primitive is a helper; see `helpers`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from cancho_gpu.ir.index import index
from cancho_gpu.ir.loops import Const, Expr, call
from cancho_gpu.ir.types import F32, F64, I32, I64, U32, U64, DType, unsigned
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.helpers import Function, HelperTemplate, helper, helper_named

FRACTION_BITS = {F32: 23, F64: 52}


def exponent_bias(dtype: DType) -> int:
    return (1 << dtype.bits - FRACTION_BITS[dtype] - 2) - 1


def fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    """`a * b + c`: fused for floats where the machine can, and wrapping for integers."""
    b, c = (x if isinstance(x, Expr) else Const(a.type, x) for x in (b, c))
    return call("fma", a, b, c) if a.type.dtype.is_float else add(mul(a, b), c)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial at `x` by Horner's rule. The constant term comes first."""
    total: Expr = Const(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def series(b: Builder, x: Expr, coefficients: Sequence[float]) -> Expr:
    """As `polynomial`, but in f64 as a loop, so that software f64 need not repeat its steps."""
    if x.type.dtype is not F64:
        return polynomial(x, coefficients)
    count = len(coefficients) - 1
    terms = b.array("terms", x.type, (count,))
    for at, coefficient in enumerate(reversed(coefficients[:-1])):
        b.assign(terms[index(at)], Const(x.type, coefficient))
    total = b.variable("total", Const(x.type, coefficients[-1]))
    with b.loop("n", count, unroll=True) as n:
        b.assign(total, fma(total, x, terms[n]))
    return total


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    """A non-negative `magnitude` with the sign bit of `x`."""
    word = unsigned(x.type.dtype.size)
    return (magnitude.bitcast(word) | x.bitcast(word) & 1 << word.bits - 1).bitcast(x.type.dtype)


def sine_in_quadrant(b: Builder, r: Expr, quarter: Expr) -> Expr:
    """The sine of `quarter` quarter turns plus `r`, which is at most an eighth of a turn."""
    terms = 9 if r.type.dtype is F64 else 5
    sine_series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, terms)]
    cosine_series = [(-1) ** n / math.factorial(2 * n) for n in range(terms + 1)]
    z, quarter = b.let("z", r * r), b.let("quarter", quarter)
    sine = r.compare("eq", 0).select(r, fma(r * z, series(b, z, sine_series), r))
    size = b.let("size", (quarter & 1).compare("eq", 0).select(sine, series(b, z, cosine_series)))
    return (quarter & 2).compare("eq", 0).select(size, -size)


@functools.cache
def two_over_pi(bits: int) -> int:
    """The integer part of `2 / pi * 2**bits`, by Machin's formula."""
    one = 1 << 2 * bits

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** i * one // ((2 * i + 1) * int(n ** (2 * i + 1))) for i in range(bits))

    return (one << bits + 1) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


# Integers, which wrap and never trap


def _wrapping(name: str) -> Function:
    """An operation that computes in an unsigned type wherever C's would overflow."""

    def definition(_: Builder, a: Expr, b: Expr) -> Expr:
        word = unsigned(max(a.type.dtype.size, 4))
        return call(name, a.convert(word), b.convert(word)).convert(a.type.dtype)

    wrapped = HelperTemplate(name, definition)
    return lambda a, b: call(name, a, b) if _c_operators_suffice(a.type.dtype) else wrapped(a, b)


def _c_operators_suffice(dtype: DType) -> bool:
    """Whether C's own operators already behave as the language says."""
    return dtype.is_float or (dtype.kind == "uint" and dtype.size >= 4)


add, sub, mul = map(_wrapping, ("add", "sub", "mul"))


@helper
def _mulhi_in_halves(out: Builder, a: Expr, b: Expr) -> Expr:
    """The high half of a product of two u64, from the products of their 32-bit halves."""
    low = 0xFFFFFFFF
    first = out.let("first", (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32))
    second = (a & low) * (b >> 32) + (first & low)
    return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)


def unsigned_mulhi(a: Expr, b: Expr) -> Expr:
    """The high half of the product of two u32 or two u64."""
    if a.type.dtype is U64:
        return _mulhi_in_halves(a, b)
    return (a.convert(U64) * b.convert(U64) >> 32).convert(U32)


@helper
def leading_zeros(b: Builder, x: Expr) -> Expr:
    """How many zeros a u64 starts with, as an i32, by a float's exponent. It is over 63 for 0."""
    high = b.let("high", (x >> 32).convert(U32))
    is_low = b.let("is_low", high.compare("eq", 0))
    word = b.let("word", is_low.select(x.convert(U32), high))
    # With no two set bits side by side, no rounding can carry into the exponent.
    field = (word & ~(word >> 1)).convert(F32).bitcast(I32) >> 23
    return is_low.select(Const(field.type, 127 + 63), 127 + 31) - field


def _negate(x: Expr) -> Expr:
    return -x if x.type.dtype.is_float else sub(Const(x.type, 0), x)


@helper
def _abs(_: Builder, x: Expr) -> Expr:
    return (x < 0).select(_negate(x), x) if x.type.dtype.kind == "int" else x


@helper
def _div(out: Builder, a: Expr, b: Expr) -> Expr:
    """Floored division. Dividing by zero gives zero, and dividing by -1 wraps."""
    zero = b.compare("eq", 0)
    if a.type.dtype.kind == "uint":
        return zero.select(0, a / out.let("divisor", zero.select(1, b)))
    divisor = out.let("divisor", (zero | b.compare("eq", -1)).select(1, b))
    quotient = out.let("quotient", a / divisor)
    inexact = (quotient * divisor).compare("ne", a) & ((a ^ divisor) < 0)
    floored = quotient - inexact.select(Const(a.type, 1), 0)
    return zero.select(0, b.compare("eq", -1).select(_negate(a), floored))


@helper
def _mod(_: Builder, a: Expr, b: Expr) -> Expr:
    return b.compare("eq", 0).select(0, sub(a, mul(_div(a, b), b)))


def _is_valid_shift(a: Expr, count: Expr) -> Expr:
    return count.convert(unsigned(a.type.dtype.size)) < a.type.dtype.bits


@helper
def _shl(_: Builder, a: Expr, count: Expr) -> Expr:
    dtype, word = a.type.dtype, unsigned(max(a.type.dtype.size, 4))
    shifted = a.convert(word) << (count & dtype.bits - 1).convert(word)
    return _is_valid_shift(a, count).select(shifted.convert(dtype), 0)


@helper
def _shr(_: Builder, a: Expr, count: Expr) -> Expr:
    last = a.type.dtype.bits - 1
    beyond = a >> last if a.type.dtype.kind == "int" else 0
    return _is_valid_shift(a, count).select(a >> (count & last), beyond)


def _shift_right(a: Expr, count: Expr) -> Expr:
    if isinstance(count, Const) and 0 <= count.value < a.type.dtype.bits:
        return a >> count
    return _shr(a, count)


# Floats


def _replace_if(is_better: Expr, a: Expr, b: Expr) -> Expr:
    """Chooses `b` where it is better, or where `a` is NaN."""
    if a.type.dtype.is_float:
        is_better |= a.compare("ne", a)
    return is_better.select(b, a)


@helper
def _max(_: Builder, a: Expr, b: Expr) -> Expr:
    return _replace_if(b > a, a, b)


@helper
def _min(_: Builder, a: Expr, b: Expr) -> Expr:
    return _replace_if(b < a, a, b)


@helper_named("chosen")
def extreme(_: Builder, a: Expr, b: Expr, *, kind: str) -> Expr:
    """The primitive `greater` or `lesser` as a CPU has it: `b` if they are equal or one is NaN."""
    return (a > b if kind == "greater" else a < b).select(a, b)


def _ordered_bits(x: Expr) -> Expr:
    """A signed integer that orders as the float `x` does, with -0 below +0."""
    bits = x.bitcast(I64 if x.type.dtype.size == 8 else I32)
    return (bits < 0).select(bits ^ bits.type.dtype.highest, bits)


@helper
def _combine_extremes(_: Builder, held: Expr, value: Expr, *, kind: str) -> Expr:
    is_greater = _ordered_bits(value) > _ordered_bits(held)
    is_better = is_greater if kind == "max" else ~is_greater
    return value.compare("ne", value).select(held, _replace_if(is_better, held, value))


def combined(kind: str, held: Expr, value: Expr) -> Expr:
    """What a combining store of `value` leaves in place of `held`.

    Float extremes take -0 to be below +0, so that the order of the stores does not matter.
    """
    if kind != "add" and held.type.dtype.is_float:
        return _combine_extremes(held, value, kind=kind)
    functions: dict[str, Function] = {"add": add, "max": _max, "min": _min}
    return functions[kind](held, value)


def reduction_identity(kind: str, dtype: DType) -> float:
    """The value that a `sum` or a `max` starts from."""
    if dtype.is_float:
        return -0.0 if kind == "sum" else -math.inf
    return 0 if kind == "sum" else dtype.lowest


@helper
def _relu(_: Builder, x: Expr) -> Expr:
    return (x > 0).select(x, 0)


@helper
def e2m1(b: Builder, nibble: Expr) -> Expr:
    """Decodes an fp4 value, by moving its bits into an f32's exponent and mantissa."""
    magnitude = b.let("magnitude", nibble & 7)
    normal = ((magnitude << 22) + (126 << 23)).bitcast(F32)
    value = (magnitude < 2).select(magnitude.convert(F32) * 0.5, normal)
    return (value.bitcast(I32) | _shl(nibble & 8, Const(nibble.type, 28))).bitcast(F32)


@helper
def e4m3(b: Builder, byte: Expr) -> Expr:
    """Decodes an fp8 value from a sign-extended byte.

    A subnormal value, if read as the normal x, is really 2x - 2^-6. That is less than x for
    subnormal values alone, so taking the lesser needs no test.
    """
    magnitude = b.let("magnitude", byte & 127)
    negated = b.let("negated", ((magnitude << 20) + (I32.lowest + (120 << 23))).bitcast(F32))
    size = call("abs", call("greater", negated, fma(negated, 2, 2.0**-6)))
    value = (size.bitcast(I32) | byte & I32.lowest).bitcast(F32)
    return magnitude.compare("eq", 127).select(math.nan, value)


class MathLibrary:
    """The operations by name. A back end overrides what its machine has no primitive for."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {
            "add": add,
            "sub": sub,
            "mul": mul,
            "mulhi": helper(self._mulhi()),
            "unsigned_mulhi": unsigned_mulhi,
            "neg": _negate,
            "div": _div,
            "mod": _mod,
            "shl": _shl,
            "shr": _shift_right,
            "max": _max,
            "min": _min,
            "relu": _relu,
            "abs": lambda x: call("abs", x) if x.type.dtype.is_float else _abs(x),
            "step": lambda x: (x > 0).select(Const(x.type, 1), 0),
            "rsqrt": lambda x: 1 / call("sqrt", x),
            "sigmoid": lambda x: 1 / (1 + self("exp", -x)),
            "softplus": helper(self._softplus()),
            **{
                name: functools.partial(_compare, name)
                for name in ("lt", "le", "gt", "ge", "eq", "ne")
            },
        }

    def __call__(self, name: str, first: Expr, *others: Expr) -> Expr:
        if name in self.functions:
            return self.functions[name](first, *others)
        return call(name, first, *others)

    def override_f32(self, name: str, function: Function) -> None:
        """Replaces a function for f32. f64 is left to the target's own library."""

        def apply(x: Expr, *others: Expr) -> Expr:
            return function(x, *others) if x.type.dtype is F32 else call(name, x, *others)

        self.functions[name] = apply

    def _mulhi(self) -> Function:
        def mulhi(_: Builder, a: Expr, b: Expr) -> Expr:
            dtype = a.type.dtype
            if dtype.size < 4:
                wide = I32 if dtype.kind == "int" else U32
                return (a.convert(wide) * b.convert(wide) >> dtype.bits).convert(dtype)
            x, y = a.convert(unsigned(dtype.size)), b.convert(unsigned(dtype.size))
            high = self("unsigned_mulhi", x, y)
            if dtype.kind == "int":  # a negative factor was taken to be 2^bits more than it is
                high = high - (a < 0).select(y, 0) - (b < 0).select(x, 0)
            return high.convert(dtype)

        return mulhi

    def _softplus(self) -> Function:
        def softplus(b: Builder, x: Expr) -> Expr:
            # log1p(u), with the rounding error of 1 + u divided out again.
            u = b.let("u", self("exp", -call("abs", x)))
            w = b.let("w", 1 + u)
            return _relu(x) + w.compare("eq", 1).select(u, self("log", w) * (u / (w - 1)))

        return softplus


def _compare(name: str, a: Expr, b: Expr) -> Expr:
    return a.compare(name, b)


# erf(x) / erfc(x) is x (1 + P(x)) / ((4 - x) Q(x - 1/2)), by a minimax fit of erf from 0 to 4.
_ERF_P = [0.1283792, -0.54173416, 0.23833263, 0.0049517234, 0.00453027, 0.0005174902, 0.0017881499]
_ERF_Q = [0.120818205, -0.18832757, 0.11929502, -0.038332008, 0.006238694, -0.00041080354]


@helper
def rational_erf(b: Builder, x: Expr) -> Expr:
    """The error function in f32, as a ratio whose form damps rounding at both ends."""
    size = b.let("size", call("lesser", Const(x.type, 4), call("abs", x)))
    part = b.let("part", fma(size, polynomial(size, _ERF_P), size))
    rest = polynomial(b.let("shifted", size - 0.5), _ERF_Q)
    return with_sign_of(x, part / fma(rest, 4 - size, part))
