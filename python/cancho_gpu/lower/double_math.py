"""`exp`, `tanh`, `sin`, `cos` and `erf` in f64. `exponentials` has the other functions.

They have no branch, so they serve scalars and vectors, and software f64 as well as a machine's.
"""

from __future__ import annotations

import itertools
import math

from cancho_gpu.ir.loops import Const, Expr, call
from cancho_gpu.ir.types import F64, I32, I64, U32, U64
from cancho_gpu.lower import exponentials
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.functions import (
    fma,
    leading_zeros,
    series,
    sine_in_quadrant,
    two_over_pi,
    unsigned_mulhi,
    with_sign_of,
)
from cancho_gpu.lower.helpers import helper_named

_WINDOW_WORDS = 3  # of 2 / pi, that meet an angle's significand
_TABLE_BITS = 971 + 64 * _WINDOW_WORDS - 2  # the largest angle skips 971 bits
_LAST_START = 16  # the word at which the window of the smallest angle that is reduced starts

# erf(x) / x - 1 in powers of x², by Taylor's series.
_ERF_NEAR = [0.12837916709551257] + [
    (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(1, 19)
]
# exp(x²) erfc(x) from 1 to 6, in powers of (x - 2.5) / (x + 2.5), by a Chebyshev fit.
_ERF_FAR = [
    0.2108063640611436, -0.37173673394897294, 0.2517131932174488, -0.12503305237891782,
    0.03992253907546523, -0.003993701160123029, -0.0026423659518134547, 0.0008759152875774328,
    0.0002283799633257643, -0.00012887483134837842, -3.4175718896856294e-05,
    1.8596747731144528e-05, 7.499735050763299e-06, -2.2328516517555215e-06,
    -1.587633893127344e-06,
]  # fmt: skip


@helper_named("own_exp")
def exp(b: Builder, x: Expr) -> Expr:
    shift = exponentials.exponent_shift(F64)
    held = b.let("held", exponentials.clamped(x, -746, 710))
    shifted = b.let("shifted", fma(held, 1 / math.log(2), shift))
    r = exponentials.reduced(b, held, shifted - shift)
    return exponentials.times_power_of_two(b, exponentials.expm1_near_zero(b, r) + 1, shifted)


@helper_named("own_tanh")
def tanh(b: Builder, x: Expr) -> Expr:
    size = b.let("size", call("abs", x))
    grown = b.let("grown", exponentials.expm1((size > 20).select(20, size) * 2))
    return with_sign_of(x, call("abs", grown / (grown + 2)))


@helper_named("own_erf")
def erf(b: Builder, x: Expr) -> Expr:
    size = b.let("size", exponentials.clamped(call("abs", x), 0, 6))
    square = b.let("square", size * size)
    near = fma(size, series(b, square, _ERF_NEAR), size)
    tail = series(b, b.let("t", (size - 2.5) / (size + 2.5)), _ERF_FAR)
    return with_sign_of(x, call("abs", (size < 1).select(near, 1 - exp(-square) * tail)))


def _window(b: Builder, skipped: Expr) -> list[Expr]:
    """The words of 2 / pi, lowest first, that are left after its last `skipped` bits are gone."""
    bits, kind = two_over_pi(_TABLE_BITS), skipped.type.of(U64)
    table = [bits >> 64 * at & U64.highest for at in range(_LAST_START + _WINDOW_WORDS + 1)]
    words = []
    for at in range(_WINDOW_WORDS + 1):
        word: Expr = Const(kind, table[at + _LAST_START])
        for start in reversed(range(_LAST_START)):
            word = (skipped < 64 * (start + 1)).select(table[at + start], word)
        words.append(b.let("word", word))
    count = b.let("count", (skipped & 63).convert(U64))
    pairs = itertools.pairwise(words)
    return [b.let("window", low >> count | high << 1 << 63 - count) for low, high in pairs]


@helper_named("own")
def sin_or_cos(b: Builder, x: Expr, *, kind: str) -> Expr:
    """The sine or cosine of any f64, by Payne and Hanek's range reduction in integers."""
    bits = b.let("bits", x.bitcast(U64))
    field = b.let("field", (bits >> 52).convert(I32) & 2047)
    low, middle, high = _window(b, b.let("skipped", 2046 - field))
    significand = b.let("significand", bits & (1 << 52) - 1 | 1 << 52)
    # Quarter turns modulo 4, with 126 bits of fraction. No f64 makes more than 62 of them cancel.
    part = b.let("part", significand * middle)
    tail = b.let("tail", part + unsigned_mulhi(significand, low))
    carry = (tail < part).select(Const(bits.type, 1), 0)
    turns = b.let("turns", significand * high + unsigned_mulhi(significand, middle) + carry)

    # The angle to the nearest quarter turn: its leading 64 bits, times pi / 4, rounded once.
    signs = b.let("signs", ((turns << 2).bitcast(I64) >> 63).bitcast(U64))
    head = b.let("head", (turns << 2 | tail >> 62) ^ signs)
    zeros = b.let("zeros", (leading_zeros(head) & 63).convert(U64))
    leading = head << zeros | (tail << 2 ^ signs) >> 1 >> 63 - zeros
    quarter_pi = Const(bits.type, (1 << _TABLE_BITS + 63) // two_over_pi(_TABLE_BITS))
    scale = ((1023 - 63) - zeros << 52 | signs << 63).bitcast(F64)
    reduced = unsigned_mulhi(leading, quarter_pi).convert(F64) * scale

    is_small = b.let("is_small", field < 1022)
    r = b.let("r", (field < 2047).select(is_small.select(call("abs", x), reduced), math.nan))
    quarter = is_small.select(0, (turns + (1 << 61) >> 62).convert(U32))
    half_turns = (bits >> 63).convert(U32)
    return sine_in_quadrant(b, r, quarter + 1 if kind == "cos" else quarter + (half_turns << 1))
