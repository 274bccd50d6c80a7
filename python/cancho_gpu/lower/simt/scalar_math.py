"""The functions that a GPU vendor's library lacks, or does at a cost."""

from __future__ import annotations

import functools
import math

from cancho_gpu.ir.loops import Const, Expr, call
from cancho_gpu.ir.types import F32, I64, U32, U64
from cancho_gpu.lower import exponentials
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.functions import MathLibrary, rational_erf, sine_in_quadrant, two_over_pi
from cancho_gpu.lower.helpers import Function, helper_named

_BITS = 198  # of 2 / pi: 96 for the product, and the rest for the largest exponent to skip


@helper_named("wave")
def _sin_or_cos(b: Builder, x: Expr, *, kind: str) -> Expr:
    """The sine or cosine of any f32, by Payne and Hanek's range reduction.

    It counts quarter turns in integers, with the 96 bits of 2 / pi that matter at the exponent of
    `x`. They are chosen by selects, where CUDA's own function indexes an array on the stack.
    """
    bits = b.let("bits", x.bitcast(U32))
    exponent = b.let("exponent", bits >> 23 & 255)
    skipped = b.let("skipped", (exponent < 126).select(128, (254 - exponent) & 255))
    table = [two_over_pi(_BITS) >> 32 * at & 0xFFFFFFFF for at in range(8)]
    words = []
    for at in range(4):
        word: Expr = Const(bits.type, table[at + 4])
        for first in reversed(range(4)):
            word = (skipped < 32 * (first + 1)).select(table[at + first], word)
        words.append(b.let("word", word.convert(U64)))
    low, middle, high = (
        (words[at + 1] << 32 | words[at]) >> (skipped & 31).convert(U64) & 0xFFFFFFFF
        for at in range(3)
    )
    mantissa = b.let("mantissa", (bits & 0x7FFFFF | 0x800000).convert(U64))
    turns = b.let("turns", (mantissa * high << 32) + mantissa * middle + (mantissa * low >> 32))
    is_small = b.let("is_small", exponent < 126)
    reduced = (turns << 2).bitcast(I64).convert(F32) * (math.pi / 2 * 2.0**-64)
    r = b.let("r", is_small.select(call("abs", x), reduced) + (x - x))  # NaN if x is not finite
    quarter = is_small.select(0, (turns + (1 << 61) >> 62).convert(U32))
    return sine_in_quadrant(b, r, quarter + 1 if kind == "cos" else quarter + (bits >> 31 << 1))


SCALAR_FUNCTIONS: dict[str, Function] = {
    "erf": rational_erf,
    "sin": functools.partial(_sin_or_cos, kind="sin"),
    "cos": functools.partial(_sin_or_cos, kind="cos"),
}


def _approximate_sigmoid(x: Expr) -> Expr:
    return call("divide_approximate", Const(x.type, 1), 1 + call("exp_approximate", -x))


# NVIDIA's special function units. Their error is far below that of a product's rounded factors.
APPROXIMATIONS: dict[str, Function] = {
    "exp": functools.partial(call, "exp_approximate"),
    "divide": functools.partial(call, "divide_approximate"),
    "sigmoid": _approximate_sigmoid,
}


@functools.cache
def scalar_library(own_functions: tuple[str, ...]) -> MathLibrary:
    """The vendor's library, with the f32 forms of `own_functions` replaced by ours."""
    library = MathLibrary()
    exponentials.install(library, but=("exp2", "log2"))  # those two are in every GPU's hardware
    for name in own_functions:
        library.override_f32(name, SCALAR_FUNCTIONS[name])
    return library
