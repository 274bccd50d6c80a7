"""Brings in Python's objects: constants, enums, functions and captured arrays."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Sequence
from types import FunctionType, MethodType

import numpy as np

from cancho_gpu.arrays.array import Array, as_array, constant
from cancho_gpu.arrays.lengths import Length
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import F16, DType
from cancho_gpu.runtime.tensors.dlpack import element_type
from cancho_gpu.runtime.tensors.tensor import Tensor
from cancho_gpu.scalar.arithmetic import is_float
from cancho_gpu.scalar.library import ComplexNumber
from cancho_gpu.scalar.registers import Code, LaneInstruction, LaneRegister, Mask
from cancho_gpu.scalar.repetition import Repetition, ScalarLimits
from cancho_gpu.scalar.sources import definition_of
from cancho_gpu.scalar.values import (
    ABSENT,
    ChosenList,
    EnumMember,
    FunctionValue,
    Iteration,
    LocalList,
    Mismatch,
    Number,
    PartialCall,
    TableSource,
    TableView,
    Value,
    bound_method,
    codes_of,
    described,
    is_number,
    unsupported,
)


class Captures(Repetition):
    """`inputs` are the arrays that the kernel reads, by name, and `prologue` loads the numbers."""

    def __init__(self, arguments: Sequence[DType], limits: ScalarLimits) -> None:
        super().__init__(arguments, limits)
        self.inputs: dict[str, Array] = {}
        self.tables: list[str] = []
        self.prologue: Code = []
        self._lifted: dict[int, tuple[object, Value]] = {}
        self._constant_tables: dict[object, TableView] = {}

    # From Python's objects

    def load(self, array: Array) -> LaneRegister:
        """Each lane's element of an array, or in all of them the one that it has."""
        self.inputs[name := f"x{len(self.inputs)}"] = array
        outer, self.code = self.code, self.prologue
        register = self._read("load" if array.axes else "load_one", name, array._node.dtype)
        self.code = outer
        return register

    def _read(self, function: str, name: str, dtype: DType, *at: LaneRegister) -> LaneRegister:
        register = LaneRegister(dtype if dtype is F16 else dtype.compute)
        self.code.append(LaneInstruction(register, function, at, name))
        return self.into(LaneRegister(dtype.compute), "copy", register)

    def lift(self, x: object) -> Value:
        """The value of a Python object, such as a global."""
        if isinstance(x, np.integer) and x.dtype != np.int64:
            return self.into(LaneRegister(element_type(x.dtype)), "copy", int(x))
        if isinstance(x, np.generic):
            return self.lift(x.item())
        if isinstance(x, enum.IntFlag):
            return int(x)
        if isinstance(x, enum.Enum) and x in (codes := codes_of(type(x))):
            return EnumMember(type(x), codes[x])
        if isinstance(x, complex):
            return ComplexNumber(x.real, x.imag)
        if isinstance(x, tuple | list):
            return getattr(x, "_make", tuple)(map(self.lift, x))
        if isinstance(x, range):
            return Iteration(len(x), lambda at: self.affine(x.start, x.step, at))
        if isinstance(x, functools.partial):
            return PartialCall(*self.lift((x.func, x.args, (*x.keywords.items(),))))
        if isinstance(x, MethodType):
            return bound_method(self.lift(x.__func__), self.lift(x.__self__))
        if isinstance(x, np.ndarray | Tensor | Array | Length | FunctionType):
            if id(x) not in self._lifted:
                is_function = isinstance(x, FunctionType)
                self._lifted[id(x)] = x, (self._function if is_function else self._captured)(x)
            return self._lifted[id(x)][1]
        # A cache or `vectorize` itself leaves a function's meaning as it is.
        if isinstance(inspect.getattr_static(x, "__wrapped__", None), FunctionType):
            return self.lift(vars(x)["__wrapped__"])
        return x

    def _function(self, function: Value) -> FunctionValue:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        return FunctionValue(definition_of(function), function, None, defaults)

    def _captured(self, x: Value, is_weak: bool = False) -> Value:
        if isinstance(x, Tensor) and x.axes is None:
            x = x.numpy()
        if isinstance(x, np.ndarray):
            if x.dtype.kind == "f":
                x = x.astype(self.real.numpy)
            x = constant(x, [f"axis{n}" for n in range(x.ndim)])
        array = as_array(x)
        if not array.axes:
            return self.as_int(self.load(array)) if isinstance(x, Length) else self.load(array)
        shape = [n if isinstance(n, int) else self.lift(n) for n in array.shape]
        self.inputs[name := f"x{len(self.inputs)}"] = array
        self.tables.append(name)
        return TableView(TableSource(name, array._node.dtype, shape, is_weak))

    def _table_of(self, numbers: tuple[Number, ...], dtype: DType) -> Value:
        if (key := (numbers, dtype)) not in self._constant_tables:
            array = np.array(numbers, dtype.numpy)
            self._constant_tables[key] = self._captured(array, is_weak=dtype.is_integer)
        return self._constant_tables[key]

    # Numbers and enums

    def number(self, x: Value, what: str = "this") -> Number:
        if isinstance(x, EnumMember) and issubclass(x.kind, int):
            x = self.value_of(x)
        if not is_number(x):
            advice = "use its `.value`" if isinstance(x, EnumMember) else "take an item at a time"
            if isinstance(x, str):
                advice = "text can only be an exception's message; write that as an f-string"
            notes = [f"help: {advice}"]
            raise Refusal("type", f"{what} must be a number, not {described(x)}", notes=notes)
        return x  # type: ignore[no-any-return]

    def whole(self, x: Value, what: str) -> Number:
        if is_float(number := self.number(x, what)):
            notes = ["help: use `int(...)`, or `//` in place of `/`"]
            raise Refusal("type", f"{what} must be an integer, not a float", notes=notes)
        return number

    def fixed(self, x: Value, what: str) -> int:
        if isinstance(number := self.whole(x, what), LaneRegister):
            raise unsupported(f"{what} that differs between elements", "make it a constant")
        return int(number)

    def affine(self, start: Number, step: Number, at: Number) -> Number:
        """`start + step * at`, of integers."""
        if isinstance(step, LaneRegister) or isinstance(at, LaneRegister):
            at = at if step == 1 else 0 if 0 in (step, at) else self.apply("mul", step, at)
        else:
            at *= step
        if isinstance(start, LaneRegister) or isinstance(at, LaneRegister):
            return at if start == 0 else self.apply("add", start, at)
        return start + at

    def equal(self, a: Number, b: Number) -> Mask:
        is_constant = not isinstance(a, LaneRegister) and not isinstance(b, LaneRegister)
        return a == b if is_constant else self.compare("eq", a, b)

    def among(self, options: Sequence[tuple[Mask, Value]]) -> Value:
        """In each lane, the value whose mask holds."""
        options = [(mask, value) for mask, value in options if mask is not False]
        if options[1:] and all(isinstance(value, LocalList) for _, value in options):
            return ChosenList(options)
        result = ABSENT
        for mask, value in options:
            result = self.choose(mask, value, result)
        if isinstance(result, Mismatch):
            raise result.refusal("what is looked up")
        return result

    def of_member(self, member: EnumMember, name: str) -> Value:
        """An attribute of an enum's member, such as its `value`."""
        codes = codes_of(member.kind).items()
        return self.among(
            [(self.equal(member.code, n), self.lift(getattr(x, name))) for x, n in codes]
        )

    def value_of(self, member: EnumMember) -> Value:
        if all(x.value == code for x, code in codes_of(member.kind).items()):
            return member.code
        return self.of_member(member, "value")
