"""Software f64: the pass after which an f64 is only ever moved, chosen, or taken as its bits.

A printer can then hold one in any type of 64 bits.
"""

from __future__ import annotations

import struct

from cancho_gpu.ir.index import Index
from cancho_gpu.ir.loops import Call, Const, Expr, Routine, Scalar, Type
from cancho_gpu.ir.primitives import COMPARISONS
from cancho_gpu.ir.types import F64, I64, U64
from cancho_gpu.lower.functions import extreme
from cancho_gpu.lower.helpers import Function
from cancho_gpu.lower.own_functions import own_function
from cancho_gpu.lower.softfloat import arithmetic
from cancho_gpu.lower.substitution import substitute

_SIGN = 1 << 63


def _negated(x: Expr) -> Expr:
    return (x.bitcast(U64) ^ _SIGN).bitcast(F64)


_OPERATIONS: dict[str, Function] = {
    "add": arithmetic.add,
    "sub": lambda x, y: arithmetic.add(x, _negated(y)),
    "mul": arithmetic.mul,
    "divide": arithmetic.divide,
    "sqrt": arithmetic.sqrt,
    "fma": arithmetic.fma,
    "neg": _negated,
    "abs": lambda x: (x.bitcast(U64) & _SIGN - 1).bitcast(F64),
}


def emulate_f64(routine: Routine) -> None:
    """Writes f64's functions in terms of its arithmetic, and then that in terms of integers."""
    substitute(routine, _as_arithmetic)
    substitute(routine, _as_integers, is_bulky=True)


def _as_arithmetic(node: Expr) -> Expr:
    match node:
        case Call(Type(dtype), "greater" | "lesser" as kind, (Expr() as x, Expr() as y)) if (
            dtype is F64
        ):
            return extreme(x, y, kind=kind)
        case Call(Type(dtype), str(name), args) if dtype is F64:
            if function := own_function(name, F64):
                return function(*args)
    return node


def _as_integers(node: Expr) -> Expr:
    dtype = node.type.dtype
    match node:
        case Const(value=value) if dtype is F64:
            return Const(Type(U64), *struct.unpack("Q", struct.pack("d", value))).bitcast(F64)
        case Scalar(value=value) if dtype is F64:
            source = I64 if isinstance(value, Index) else value.dtype
            return arithmetic.convert(Scalar(Type(source), value), to=F64)
        case Call(function="convert", args=(Expr() as x,)) if F64 in (dtype, x.type.dtype):
            return arithmetic.convert(x, to=dtype)
        case Call(function=str(name), args=(Expr() as x, Expr() as y)) if (
            name in COMPARISONS and x.type.dtype is F64
        ):
            return arithmetic.compare(x, y, relation=name)
        case Call(function=str(name), args=(Expr(Type(source)), *_)) if source is F64:
            if operation := _OPERATIONS.get(name.removeprefix("strict_")):
                return operation(*node.args)
    return node
