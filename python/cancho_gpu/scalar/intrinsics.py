"""What the library's Python may ask of the translator: `intrinsic.NAME(...)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from cancho_gpu.ir.types import F32, F64, I32, I64
from cancho_gpu.scalar.arithmetic import LaneArithmetic, is_float
from cancho_gpu.scalar.registers import LaneRegister
from cancho_gpu.scalar.values import ABSENT, Number, Value, unsupported


@dataclass(frozen=True)
class IntrinsicFunction:
    """A method of `Intrinsics`, or else an elementwise operation of the language."""

    name: str


class _IntrinsicNames:
    def __getattr__(self, name: str) -> IntrinsicFunction:
        return IntrinsicFunction(name)


intrinsic: Any = _IntrinsicNames()


class Intrinsics:
    def __init__(self, out: LaneArithmetic) -> None:
        self._out = out

    def call(self, function: IntrinsicFunction, args: list[Value]) -> Value:
        if method := getattr(self, function.name, None):
            return method(*args)
        if function.name != "abs":
            args[0] = self._out.as_float(args[0])
        return self._out.apply(function.name, *args)

    def refuse(self, what: str, advice: str) -> NoReturn:
        raise unsupported(what, advice)

    def absent(self) -> Value:
        return ABSENT

    def is_constant(self, x: Number) -> bool:
        return not isinstance(x, LaneRegister)

    def is_f64(self, x: Number) -> bool:
        return is_float(x) and self._out.common(x).dtype is F64

    def int_limit(self) -> float:
        """The least float that is too large for an `int`."""
        return float(self._out.integer.highest + 1)

    def as_int(self, x: Number) -> Number:
        return self._out.as_int(x)

    def widened(self, x: Number, other: Number) -> Number:
        """`x` in the type that it and `other` combine to."""
        return self._out.into(self._out.common(x, other), "copy", x)

    def floor(self, x: Number) -> Number:
        return self._out.apply("floor", x) if isinstance(x, LaneRegister) else x // 1

    def has_sign(self, x: Number) -> Value:
        """Whether a float's sign bit is set."""
        out, dtype = self._out, self._out.common(self._out.as_float(x)).dtype
        bits = out.emit(I32 if dtype is F32 else I64, "bitcast", out.operand(x, dtype))
        return out.compare("lt", bits, 0)
