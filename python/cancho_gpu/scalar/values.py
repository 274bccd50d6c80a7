"""What a Python expression stands for while it is translated, and how two paths' values merge.

A value is a number (a Python constant or a register), a tuple of values, one of the classes here,
or any other Python object, which must be the same in every lane.
"""

from __future__ import annotations

import ast
import enum
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from types import FunctionType
from typing import Any

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import DType
from cancho_gpu.scalar.registers import LaneRegister, Mask
from cancho_gpu.scalar.sources import FunctionSource

Value = Any
Number = LaneRegister | bool | int | float

ABSENT: Any = object()  # the value on a path that has none, which no lane reads

serials = itertools.count()

_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen"


def unsupported(what: str, advice: str) -> Refusal:
    return Refusal("usage", f"`vectorize` cannot compile {what}", notes=[f"help: {advice}"])


@dataclass(eq=False)
class StateOwner:
    """Something with entries in a path's state. Its serial tells what existed before a loop."""

    serial: int = field(default_factory=lambda: next(serials), init=False)


@dataclass(eq=False)
class LocalList(StateOwner):
    """A list that the function made. The state has its items, as a tuple."""

    dtype: DType | None = None  # of every item, if NumPy made it


@dataclass(eq=False)
class CallScope(StateOwner):
    """One inlined call, or a comprehension. The state has a `LocalVariable` for each name."""

    names: frozenset[str]
    closure: FunctionValue
    outer: CallScope | None


@dataclass(frozen=True, eq=False)
class FunctionValue:
    """A function. Its free names are those of `outer`, and then those that `host` sees."""

    definition: FunctionSource
    host: FunctionType
    outer: CallScope | None
    defaults: dict[str, Value]

    @property
    def is_library(self) -> bool:
        return (self.host.__module__ or "").startswith(f"{__package__}.")

    @property
    def is_foreign(self) -> bool:
        """Whether it is from Python's or NumPy's own library, where a refusal is of no use."""
        package = (self.host.__module__ or "").partition(".")[0]
        is_installed = self.host.__code__.co_filename.startswith(_STANDARD_LIBRARY)
        return package == "numpy" or (package in sys.stdlib_module_names and is_installed)

    @property
    def name(self) -> str:
        node = self.definition.node
        return node.name if isinstance(node, ast.FunctionDef) else "lambda"


@dataclass(frozen=True, eq=False)
class TableSource:
    """A captured array, which the kernel has as the flat tensor `name`."""

    name: str
    dtype: DType  # of the tensor
    shape: Sequence[Number]
    is_weak: bool = False  # it is a Python sequence


@dataclass(frozen=True, eq=False)
class Composite:
    """A value that merges field by field."""


@dataclass(frozen=True, eq=False)
class LocalVariable(Composite):
    """A variable, which may have been assigned in only some lanes."""

    is_bound: Value
    value: Value


@dataclass(frozen=True, eq=False)
class EnumMember(Composite):
    """A member of an `Enum`, by its number in `codes_of`."""

    kind: type[enum.Enum]
    code: Value


@dataclass(frozen=True, eq=False)
class TableView(Composite):
    """A captured array whose first `axis` axes have been indexed, to row number `row`."""

    source: TableSource
    axis: int = 0
    row: Value = 0


@dataclass(frozen=True, eq=False)
class ChosenList:
    """One of several lists in each lane, as a row of a matrix is at a run-time index."""

    options: Sequence[tuple[Mask, LocalList]]


@dataclass(frozen=True, eq=False)
class ListCopy(Composite):
    """A list held by value, so that it can merge. Neither it nor its source may change."""

    items: tuple[Value, ...]
    dtype: DType | None


AnyList = LocalList | ChosenList | ListCopy


@dataclass(frozen=True, eq=False)
class PartialCall(Composite):
    """A function with some of its arguments: a bound method, or a `functools.partial`."""

    function: Value
    args: tuple[Value, ...]
    keywords: tuple[tuple[str, Value], ...] = ()


def bound_method(function: Value, receiver: Value) -> PartialCall:
    return PartialCall(function, (receiver,))


@dataclass(frozen=True, eq=False)
class Iteration:
    """A range or another lazy sequence. A filter's `item` leaves by `continue` where it skips."""

    length: Value
    item: Callable[[Value], Value]
    is_unrolled: bool = False  # its items are best taken at constant positions
    is_filtered: bool = False
    once: StateOwner | None = None  # of an iterator, for the state to say that it has been used


@dataclass(frozen=True, eq=False)
class Mismatch:
    """What two paths leave if their values cannot merge. It is refused if it is read."""

    first: str
    second: str

    @property
    def is_of_lists(self) -> bool:
        return self.first == self.second == "a list"

    def refusal(self, what: str) -> Refusal:
        advice = "give it the same kind of value on every path"
        if self.is_of_lists:
            advice = "use lists of one length; and within a list, tuples"
        elif self.first == self.second == "a function":
            advice = "call each function in its own arm of an `if`"
        elif self.first == self.second == "a string":
            advice = "use an `Enum`"
        elif "None" in (self.first, self.second):
            advice += "; for None, use a number such as -1, or a flag"
        second = "another" if self.first == self.second else self.second
        message = f"{what} is {self.first} on one path and {second} on another"
        return Refusal("type", message, notes=[f"help: {advice}"])


def codes_of(kind: type[enum.Enum]) -> dict[enum.Enum, int]:
    """The number of each member in an array: its value if all are i32, else its position."""
    members = list(dict.fromkeys(kind.__members__.values()))
    if all(type(member.value) is int and abs(member.value) < 2**31 for member in members):
        return {member: member.value for member in members}
    return {member: position for position, member in enumerate(members)}


def is_number(value: Value) -> bool:
    return isinstance(value, LaneRegister) or type(value) in (bool, int, float)


def described(value: Value) -> str:
    """The kind of a value, for a message."""
    match value:
        case None:
            return "None"
        case tuple():
            kind = type(value)
            return f"a tuple of {len(value)}" if kind is tuple else f"a `{kind.__name__}`"
        case EnumMember():
            return f"a `{value.kind.__name__}`"
        case str():
            return "a string"
        case LocalList() | ChosenList() | ListCopy():
            return "a list"
        case TableView():
            return "a captured array"
        case Iteration():
            return "an iterator"
        case FunctionValue() | PartialCall():
            return "a function"
    if is_number(value):
        return "a number"
    return "a function" if callable(value) else f"a `{type(value).__name__}`"


def parts_of(value: Value) -> Sequence[Value] | None:
    if isinstance(value, Composite):
        return [getattr(value, each.name) for each in fields(value)]
    return value if isinstance(value, tuple) else None


def with_parts(value: Value, parts: Sequence[Value]) -> Value:
    """A value like this one with other parts; or this very one, if they are its own."""
    if all(new is old for new, old in zip(parts, parts_of(value) or (), strict=True)):
        return value
    if isinstance(value, Composite):
        names = (each.name for each in fields(value))
        return replace(value, **dict(zip(names, parts, strict=True)))
    return tuple.__new__(type(value), parts)


def leaves_of(value: Value) -> Iterator[Value]:
    if (parts := parts_of(value)) is None:
        yield value
    else:
        for part in parts:
            yield from leaves_of(part)


def map_leaves(function: Callable[[Value], Value], value: Value) -> Value:
    if (parts := parts_of(value)) is None:
        return function(value)
    return with_parts(value, [map_leaves(function, part) for part in parts])


def outliving(serial: int, value: Value) -> Value:
    """A value, or a `Mismatch` if it needs the state of something that was made after `serial`."""
    if isinstance(value, LocalVariable):
        return with_parts(value, [value.is_bound, outliving(serial, value.value)])
    for leaf in leaves_of(value):
        owners = [leaf.outer if isinstance(leaf, FunctionValue) else leaf]
        if isinstance(leaf, ChosenList):
            owners = [each for _, each in leaf.options]
        if any(isinstance(each, StateOwner) and each.serial > serial for each in owners):
            return Mismatch(described(leaf), described(leaf))
    return value


def _is_same(a: Value, b: Value) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


def combined(a: Value, b: Value, numbers: Callable[[Value, Value], Value]) -> Value:
    """Merges two values, with `numbers` for each pair that differ. It gives `a` if it can.

    Either may be `ABSENT`, which `numbers` then gets in place of each number.
    """
    if _is_same(a, b) or isinstance(a, Mismatch):
        return a
    if isinstance(b, Mismatch):
        return b
    if isinstance(a, LocalVariable) or isinstance(b, LocalVariable):
        a, b = (LocalVariable(False, ABSENT) if x is ABSENT else x for x in (a, b))
        is_bound = combined(a.is_bound, b.is_bound, numbers)
        return with_parts(a, [is_bound, combined(a.value, b.value, numbers)])
    if b is ABSENT:
        return map_leaves(lambda x: numbers(x, ABSENT) if is_number(x) else x, a)
    if a is ABSENT:
        return map_leaves(lambda x: numbers(ABSENT, x) if is_number(x) else x, b)
    if is_number(a) and is_number(b):
        return numbers(a, b)
    ours, theirs = parts_of(a), parts_of(b)
    if ours is None or theirs is None or type(a) is not type(b) or len(ours) != len(theirs):
        return Mismatch(described(a), described(b))
    parts = [combined(x, y, numbers) for x, y in zip(ours, theirs, strict=True)]
    if not (mismatches := [part for part in parts if isinstance(part, Mismatch)]):
        return with_parts(a, parts)
    return mismatches[0] if isinstance(a, tuple) else Mismatch(described(a), described(b))
