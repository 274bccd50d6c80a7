"""Tuples, lists, captured arrays and enums: bringing them in, indexing them and iterating."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType

import numpy as np

from cancho_gpu.arrays.array import Array, as_array, constant
from cancho_gpu.arrays.lengths import Length
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import BOOL, F16, I32, DType
from cancho_gpu.runtime.tensors.dlpack import element_type
from cancho_gpu.runtime.tensors.tensor import Tensor
from cancho_gpu.scalar.arithmetic import is_float
from cancho_gpu.scalar.library import ComplexNumber
from cancho_gpu.scalar.paths import ExitKind, LanePath
from cancho_gpu.scalar.raising import FormattedText, NewException
from cancho_gpu.scalar.registers import Code, LaneInstruction, LaneRegister, Mask
from cancho_gpu.scalar.repetition import Repetition, ScalarLimits
from cancho_gpu.scalar.sources import definition_of
from cancho_gpu.scalar.values import (
    ABSENT,
    EnumMember,
    FunctionValue,
    Iteration,
    LocalList,
    MethodValue,
    Mismatch,
    Number,
    TableSource,
    TableView,
    Value,
    codes_of,
    described,
    is_number,
    unsupported,
)

MAX_ITEMS = 256  # of a list, each of which is a register
_MOST_CHOICES = 16  # a longer tuple of constants is looked up in memory


@dataclass(frozen=True, eq=False)
class ChosenList:
    """One of several lists in each lane, as a row of a matrix is at a run-time index."""

    options: Sequence[tuple[Mask, LocalList]]


class Containers(Repetition):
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
            return tuple.__new__(type(x) if hasattr(x, "_fields") else tuple, map(self.lift, x))
        if isinstance(x, range):
            return Iteration(len(x), lambda at: self.affine(x.start, x.step, at))
        if isinstance(x, MethodType):
            return MethodValue(self.lift(x.__func__), self.lift(x.__self__))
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
            notes = ["help: use its `.value`"] if isinstance(x, EnumMember) else []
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

    # Sequences

    def new_list(self, items: Sequence[Value], dtype: DType | None = None) -> LocalList:
        self.set_items(made := LocalList(dtype), items)
        return made

    def set_items(self, target: LocalList | ChosenList, items: Sequence[Value]) -> None:
        if isinstance(target, ChosenList):
            for mask, each in target.options:
                self.set_items(each, self.choose(mask, tuple(items), self.items(each)))
            return
        if isinstance(items, Mismatch):
            raise items.refusal("the list")
        if len(items) > MAX_ITEMS:
            notes = ["help: look values up in a captured array, which may have any size"]
            raise Refusal("limit", f"a list has at most {MAX_ITEMS} items", notes=notes)
        if dtype := target.dtype:
            items = [self.converted(self.number(item), dtype) for item in items]
        self.state[target, "items"] = tuple(items)

    def converted(self, x: Number, dtype: DType) -> Number:
        if isinstance(x, LaneRegister) and (x.dtype, x.is_weak) == (dtype, False):
            return x
        return self.truth(x) if dtype is BOOL else self.into(LaneRegister(dtype), "copy", x)

    def items(self, x: Value) -> tuple[Value, ...]:
        """The items of a sequence whose length is a constant."""
        if isinstance(x, ChosenList):
            x = self.among([(mask, self.items(each)) for mask, each in x.options])
        if isinstance(x, LocalList) and isinstance(x := self.state[x, "items"], Mismatch):
            raise unsupported(
                "a list whose length, or kind of item, differs between elements or turns",
                "make it at its full size, as `[0] * 8`, and keep a count",
            )
        if isinstance(x, tuple):
            return x
        iteration = self.iteration(x)
        length = self.fixed(iteration.length, "a sequence's length")
        if length > MAX_ITEMS:
            notes = ["help: go over it with `for`, or a generator in `sum`"]
            raise Refusal("limit", f"a list has at most {MAX_ITEMS} items", notes=notes)
        found = []
        for position in range(length):
            with self.catching(ExitKind.CONTINUE) as skipped:
                path = LanePath(self.mask, self.state)
                kept = self.follow(path, lambda: found.append(iteration.item(position)))  # noqa: B023
            if kept and skipped[ExitKind.CONTINUE]:
                raise unsupported("a list whose `if` differs between elements", "use a `for` loop")
            self.join(kept + skipped[ExitKind.CONTINUE])
        return tuple(found)

    def iteration(self, x: Value) -> Iteration:
        match x:
            case Iteration():
                return x
            case TableView(source=source, axis=axis):
                return Iteration(source.shape[axis], lambda at: self._row(x, at))
            case tuple() | LocalList() | ChosenList():
                length = len(self.items(x))
                is_unrolled = not self._is_table(x)
                return Iteration(length, lambda at: self._item(x, at), is_unrolled)
            case enum.EnumType() | Mapping() | set() | frozenset():
                return self.iteration(self.lift(tuple(x)))
        raise Refusal("type", f"{described(x)} is not a sequence")

    def _is_table(self, x: Value) -> bool:
        is_long = isinstance(x, tuple) and len(x) > _MOST_CHOICES
        return is_long and all(type(item) in (bool, int, float) for item in x)

    def _item(self, x: Value, at: Number) -> Value:
        items = self.items(x)
        if not isinstance(at, LaneRegister):
            return items[int(at)]
        if self._is_table(x):
            dtype = BOOL if set(map(type, x)) == {bool} else self.common(*x).dtype
            return self._row(self._table_of(x, dtype), at)
        return self.among([(self.equal(at, n), item) for n, item in enumerate(items)])

    def _row(self, table: TableView, at: Number) -> Value:
        source, axis = table.source, table.axis
        row = self.affine(self.as_int(at), source.shape[axis], table.row)
        if axis + 1 < len(source.shape):
            return TableView(source, axis + 1, row)
        index = self.into(LaneRegister(I32), "copy", row)
        element = self._read("gather", source.name, source.dtype, index)
        element.is_weak = source.is_weak
        return element

    def _position(self, at: Value, length: Number) -> Number:
        """An index from the start. Lanes whose index is out of range raise."""
        at = self.whole(at, "an index")
        if not isinstance(at, LaneRegister) and not isinstance(length, LaneRegister):
            is_inside, position = -length <= at < length, at % max(length, 1)
        else:
            lowest = self.apply("neg", length) if isinstance(length, LaneRegister) else -length
            is_inside = self.both(self.compare("ge", at, lowest), self.compare("lt", at, length))
            at = self.as_int(at)
            is_negative = self.compare("lt", at, 0) if isinstance(at, LaneRegister) else at < 0
            position = self.select(is_negative, self.apply("add", at, length), at)
        text = FormattedText(["index ", (at, ""), " is out of range for length ", (length, "")])
        self.branch(is_inside, lambda: None, lambda: self.throw(NewException(IndexError, (text,))))
        return position

    def subscript(self, x: Value, at: Value) -> Value:
        if type(at) is tuple and isinstance(x, TableView | LocalList):
            return functools.reduce(self.subscript, at, x)
        if isinstance(at, slice):
            if isinstance(x, TableView):
                raise unsupported("a slice of a captured array", "loop over a `range` of indices")
            items = self.items(x)[at]
            return items if isinstance(x, tuple | Iteration) else self.new_list(items)
        sequence = self.iteration(x)
        return sequence.item(self._position(at, sequence.length))

    def store_item(self, x: Value, at: Value, value: Value) -> None:
        if not isinstance(x, LocalList | ChosenList):
            raise unsupported(
                f"an assignment to an item of {described(x)}",
                "only a list that the function makes can change; copy with `list(...)`",
            )
        if type(at) is tuple:
            self.store_item(self.subscript(x, at[:-1]), at[-1], value)
            return
        items = list(self.items(x))
        if isinstance(at, slice):
            items[at] = self.items(value)
        else:
            at = self._position(at, len(items))
            items = [self.choose(self.equal(at, n), value, old) for n, old in enumerate(items)]
        for item in items:
            if isinstance(item, Mismatch):
                raise item.refusal("an item of the list")
        self.set_items(x, items)
