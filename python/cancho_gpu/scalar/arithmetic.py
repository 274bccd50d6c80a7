"""The types of numbers, and the operations on them that cannot raise.

Types combine as NumPy's scalars do: a Python number takes the type of the value that it meets.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import BOOL, F32, F64, I32, I64, U64, DType, convert
from cancho_gpu.runtime.tensors.dlpack import element_type
from cancho_gpu.scalar.registers import CodeBuilder, Immediate, LaneRegister, Mask, Operand
from cancho_gpu.scalar.values import ABSENT, Number, Value

# These give the same low bits whether their operands wrap before them or the result after.
_MODULAR = ("add", "sub", "mul", "and", "or", "xor", "neg", "not")


def is_float(x: Number) -> bool:
    return x.dtype.is_float if isinstance(x, LaneRegister) else isinstance(x, float)


def is_bool(x: Number) -> bool:
    return x.dtype is BOOL if isinstance(x, LaneRegister) else isinstance(x, bool)


def _is_strong(x: Number) -> bool:
    return isinstance(x, LaneRegister) and x.dtype.is_integer and not x.is_weak


def _promoted(a: DType, b: DType) -> DType:
    """The narrowest integer type that holds both; u64 if there is none."""
    both = element_type(np.promote_types(a.numpy, b.numpy))
    return both if both.is_integer else U64


def _holding(dtype: DType, value: int) -> DType:
    for each in (dtype, _promoted(dtype, I32), I64, U64):
        if each.lowest <= value <= each.highest:
            return each
    notes = ["help: write it as a float; or leave out a modulus of 2**64, since u64 wraps"]
    raise Refusal("type", f"an integer of {value.bit_length()} bits fits no type", notes=notes)


class LaneArithmetic(CodeBuilder):
    """Emits operations on numbers. `integer` and `real` are the types of Python's own."""

    def __init__(self, arguments: Sequence[DType]) -> None:
        super().__init__()
        self.integer = I64 if any(dtype.size == 8 for dtype in arguments) else I32
        floats = [dtype for dtype in arguments if dtype.is_float]
        self.real = F64 if F64 in floats or (not floats and self.integer is I64) else F32

    def common(self, *numbers: Number, wraps: bool = False) -> LaneRegister:
        """A new register of the type in which these are combined.

        It holds the constants among them, unless the operation `wraps`.
        """
        registers = [x for x in numbers if isinstance(x, LaneRegister)]
        if any(map(is_float, numbers)):
            floats = (x.dtype for x in registers if x.dtype.is_float)
            return LaneRegister(max(floats, key=lambda dtype: dtype.size, default=self.real))
        strong = [x.dtype for x in registers if _is_strong(x)]
        weak = [x.dtype for x in registers if x.dtype.is_integer]
        dtype = functools.reduce(_promoted, strong or [self.integer, *weak])
        if not (wraps and strong):
            dtype = functools.reduce(_holding, (x for x in numbers if isinstance(x, int)), dtype)
        return LaneRegister(dtype, is_weak=not strong)

    def merged_type(self, a: Value, b: Value) -> LaneRegister:
        """A new register for a number that is `a` in some lanes and `b` in others."""
        numbers = [x for x in (a, b) if x is not ABSENT]
        if all(map(is_bool, numbers)):
            return LaneRegister(BOOL)
        result = self.common(*numbers)
        for x in numbers:  # a count that meets a narrow argument keeps its range
            if isinstance(x, LaneRegister) and x.is_weak and result.dtype.is_integer:
                result.dtype = x.dtype if x.dtype.size > result.dtype.size else result.dtype
        return result

    def operand(self, x: Number, dtype: DType) -> Operand:
        """A number in another type. Integers wrap."""
        if isinstance(x, LaneRegister):
            if x.dtype is dtype:
                return x
            return self.emit(
                dtype, "wrap" if x.dtype.is_integer and dtype.is_integer else "cast", x
            )
        if dtype.is_integer:
            return Immediate((int(x) - dtype.lowest) % (1 << dtype.bits) + dtype.lowest, dtype)
        if isinstance(x, int) and x.bit_length() > 1023:
            raise Refusal("type", f"an integer of {x.bit_length()} bits is too large for a float")
        return Immediate(convert(np.array(float(x)), dtype).item(), dtype)

    def into(self, target: LaneRegister, function: str, *numbers: Number) -> LaneRegister:
        """Applies an operation in the type of the new register `target`."""
        return self.assign(target, function, *(self.operand(x, target.dtype) for x in numbers))

    def apply(self, function: str, *numbers: Number) -> LaneRegister:
        """An operation of the language whose result has its operands' common type."""
        if function in ("and", "or", "xor") and all(map(is_bool, numbers)):
            return self.into(LaneRegister(BOOL), function, *numbers)
        if function in ("shl", "shr"):
            return self._shift(function, *numbers)
        if function in ("div", "mod"):
            return self.into(self._exact(*numbers), function, *numbers)
        return self.into(self.common(*numbers, wraps=function in _MODULAR), function, *numbers)

    def _exact(self, a: Number, b: Number) -> LaneRegister:
        """A new register of a type that holds both, as far as any does."""
        result = self.common(a, b)
        for x in (a, b):
            if isinstance(x, LaneRegister) and x.dtype.is_integer and result.dtype.is_integer:
                result.dtype = _promoted(result.dtype, x.dtype)
        return result

    def _shift(self, function: str, x: Number, count: Number) -> LaneRegister:
        is_own = isinstance(x, LaneRegister) and (function == "shr" or not x.is_weak)
        result = self.common(x) if is_own else self.common(x, count)
        bits = result.dtype.bits
        count = min(count, bits) if isinstance(count, int) else self.apply("min", count, bits)
        return self.into(result, function, x, count)

    def compare(self, function: str, a: Number, b: Number) -> Mask:
        """Compares integers exactly, whatever their types."""
        dtype = self._exact(a, b).dtype
        if dtype is not U64 and any(isinstance(x, LaneRegister) and x.dtype is U64 for x in (a, b)):
            dtype = dtype if dtype.is_float else U64
        result = self.emit(BOOL, function, self.operand(a, dtype), self.operand(b, dtype))
        for x, when_less in ((a, ("lt", "le", "ne")), (b, ("gt", "ge", "ne"))):
            is_signed = x.dtype.kind == "int" if isinstance(x, LaneRegister) else x < 0
            if dtype is U64 and is_signed:
                is_less = not isinstance(x, LaneRegister) or self.compare("lt", x, 0)
                result = self.select(is_less, function in when_less, result)
        return result

    def truth(self, x: Number) -> Mask:
        if not isinstance(x, LaneRegister):
            return bool(x)
        return x if x.dtype is BOOL else self.compare("ne", x, 0)

    def select(self, mask: Mask, a: Value, b: Value) -> Value:
        """`a` in the lanes of `mask`, and `b` in the others. One may be `ABSENT`."""
        if a is ABSENT or b is ABSENT:
            return b if a is ABSENT else a
        if isinstance(mask, bool):
            return a if mask else b
        if is_bool(a) and is_bool(b):
            if isinstance(a, bool):
                return self.either(mask, b) if a else self.both(self.negated(mask), b)
            if isinstance(b, bool):
                return self.either(self.negated(mask), a) if b else self.both(mask, a)
        result = self.merged_type(a, b)
        return self.assign(result, "where", mask, *(self.operand(x, result.dtype) for x in (a, b)))

    def as_float(self, x: Number) -> Number:
        if is_float(x):
            return x
        if isinstance(x, LaneRegister):
            return self.into(LaneRegister(self.real), "copy", x)
        return float(x)

    def as_int(self, x: Number) -> Number:
        """A number as a Python `int`. A float is truncated, and saturates."""
        if not isinstance(x, LaneRegister):
            return int(x)
        dtype = _promoted(self.integer, x.dtype) if x.dtype.is_integer else self.integer
        return self.into(LaneRegister(dtype, is_weak=True), "copy", x)
