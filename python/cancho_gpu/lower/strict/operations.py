"""Elementwise operations in `strict`: only those whose every bit IEEE 754 fixes."""

from __future__ import annotations

import functools

from cancho_gpu.ir.loops import Call, Const, Expr, Routine, call
from cancho_gpu.ir.targets import Target
from cancho_gpu.ir.types import F16, F32, U16, unsigned
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.functions import FRACTION_BITS, MathLibrary, exponent_bias, extreme
from cancho_gpu.lower.helpers import Function, helper
from cancho_gpu.lower.own_functions import own_function
from cancho_gpu.lower.softfloat import arithmetic
from cancho_gpu.lower.substitution import substitute

CANONICAL = "canonical"  # the function of a `Map` that makes every NaN the same one

# WGSL lets these be off by a few units in the last place, or round twice.
_LOOSE_IN_WGSL: dict[str, Function] = {
    "divide": arithmetic.divide,
    "sqrt": arithmetic.sqrt,
    "fma": arithmetic.fma,
}


@helper
def _canonical(b: Builder, x: Expr) -> Expr:
    """`x`, or for any NaN the positive quiet one. Machines differ in which they make and keep."""
    dtype, word = x.type.dtype, unsigned(x.type.dtype.size)
    infinity = 2 * exponent_bias(dtype) + 1 << FRACTION_BITS[dtype]
    bits = b.let("bits", x.bitcast(word))
    is_nan = bits & word.highest >> 1 > infinity
    return is_nan.select(infinity | 1 << FRACTION_BITS[dtype] - 1, bits).bitcast(dtype)


@helper
def _canonical_half(_: Builder, x: Expr) -> Expr:
    """Rounds to f16. NVIDIA's instruction would give another NaN than the others'."""
    bits = x.convert(F16).bitcast(U16)
    return x.compare("ne", x).select(Const(bits.type, 0x7E00), bits).bitcast(F16)


@functools.cache
def strict_library() -> MathLibrary:
    """The one library of all back ends. `make_reproducible` then replaces what it calls."""
    library = MathLibrary()
    library.functions[CANONICAL] = _canonical
    library.functions["fma"] = functools.partial(call, "fused_fma")
    return library


def make_reproducible(routine: Routine, target: Target) -> None:
    """Replaces each primitive on floats whose result could depend on the machine."""
    substitute(routine, _with_own_functions)
    substitute(routine, _unfused)
    if target.is_gpu:
        substitute(routine, _fused_as_asked)
    if target.has_loose_floats:
        substitute(routine, _shielded)
        substitute(routine, _in_integers, is_bulky=True)


def _with_own_functions(node: Expr) -> Expr:
    if isinstance(node, Call) and (function := own_function(str(node.function), node.type.dtype)):
        return function(*node.args)
    return node


def _unfused(node: Expr) -> Expr:
    """Rounds the products of sums and series, since not every machine can fuse them."""
    match node:
        case Call(function="fma", args=(Expr() as x, Expr() as y, Expr() as z)):
            return x * y + z
        case Call(function="greater" | "lesser" as kind, args=(Expr() as x, Expr() as y)) if (
            node.type.dtype.is_float
        ):
            return extreme(x, y, kind=kind)
        case Call(function="convert", args=(Expr() as x,)) if node.type.dtype is F16:
            return _canonical_half(x)
    return node


def _fused_as_asked(node: Expr) -> Expr:
    """A kernel's own `fma`, under a GPU's name for it."""
    if isinstance(node, Call) and node.function == "fused_fma":
        return Call(node.type, "fma", node.args)
    return node


def _shielded(node: Expr) -> Expr:
    """Hides sums and products from a driver, which may otherwise fuse or reorder them."""
    if isinstance(node, Call) and node.function in ("add", "mul") and node.type.dtype is F32:
        return Call(node.type, f"strict_{node.function}", node.args)
    return node


def _in_integers(node: Expr) -> Expr:
    if isinstance(node, Call) and node.function in _LOOSE_IN_WGSL and node.type.dtype is F32:
        return _LOOSE_IN_WGSL[node.function](*node.args)
    return node
