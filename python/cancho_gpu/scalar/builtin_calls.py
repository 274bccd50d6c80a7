"""Calls of everything but a Python function: built-ins, `math`, classes and lists' methods."""

from __future__ import annotations

import enum
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np

from cancho_gpu.arrays.array import element_type
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.scalar import exact_math, library
from cancho_gpu.scalar.arithmetic import is_bool, is_float
from cancho_gpu.scalar.containers import MAX_ITEMS
from cancho_gpu.scalar.intrinsics import IntrinsicFunction, Intrinsics
from cancho_gpu.scalar.math_library import MATH
from cancho_gpu.scalar.operators import OPERATORS, ListMethod, Operators, is_constant
from cancho_gpu.scalar.paths import ExitKind
from cancho_gpu.scalar.raising import CaughtException, FormattedText, NewException
from cancho_gpu.scalar.registers import Mask
from cancho_gpu.scalar.values import (
    AnyList,
    EnumMember,
    FunctionValue,
    Iteration,
    LocalList,
    PartialCall,
    StateOwner,
    TableView,
    Value,
    codes_of,
    described,
    is_number,
    leaves_of,
    unsupported,
)

# Each is translated by the method of its name.
_NATIVE = (bool, enumerate, filter, float, isinstance, len, list, map, range, reversed, tuple, zip)
_ARRAY_MAKERS = (np.array, np.empty, np.full, np.ones, np.zeros)
_ON_NUMBERS = {abs, divmod, int, round, *MATH} - {math.dist, math.prod}


_ADVICE: dict[object, str] = {
    print: "return the value, or call the function on plain numbers to watch it",
    math.fsum: "use `sum`",
    next: "use a `for` loop that returns or breaks",
    type: "use `isinstance`",
    **dict.fromkeys((str, repr, format), "use an f-string, in an exception's message"),
}


def _advice(function: object, name: str) -> str:
    module = getattr(function, "__module__", None) or ""
    if isinstance(function, Hashable) and function in _ADVICE:
        return _ADVICE[function]
    if isinstance(getattr(function, "__self__", None), str):
        return _ADVICE[str]
    if isinstance(function, np.ufunc) or module.startswith("numpy"):
        own = name.replace("arc", "a")
        return f"use `math.{own}`" if hasattr(math, own) else "use Python's operators, or `math`"
    if module == "itertools":
        return "write it as a loop"
    if isinstance(function, type):
        return "use a `NamedTuple`, an `Enum`, a tuple or a list"
    return "write it as a Python function of numbers, or compute it beforehand and pass it in"


class BuiltinCalls(Operators):
    def call(self, function: Value, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        match function:
            case FunctionValue() if function.host in _ARRAY_MAKERS:
                function = function.host
            case FunctionValue() if function.is_foreign:
                try:
                    return self.call_function(function, args, keywords)
                except Refusal:
                    advice = _advice(function.host, function.name)
                    raise unsupported(f"a call of `{function.name}`", advice) from None
            case FunctionValue():
                return self.call_function(function, args, keywords)
            case PartialCall():
                given = dict(function.keywords) | dict(keywords)
                return self.call(function.function, [*function.args, *args], given)
            case IntrinsicFunction():
                return Intrinsics(self).call(function, list(args))
            case ListMethod(name=name):
                return self._native(
                    name, getattr(self, f"_list_{name.lstrip('_')}"), args, keywords
                )
        if not callable(function):
            raise Refusal("type", f"{described(function)} cannot be called")
        method = type(function).__call__
        if not isinstance(function, type) and isinstance(method, FunctionType):
            return self.call(self.lift(method), [function, *args], keywords)
        if function in OPERATORS and len(args) == 2:
            return self.binary(OPERATORS[function](), *args)
        name = getattr(function, "__name__", type(function).__name__)
        if function in _NATIVE or function in _ARRAY_MAKERS:
            return self._native(name, getattr(self, f"_{name}"), args, keywords)
        own = library.BUILTINS.get(function) or MATH.get(function)
        is_pure = own or getattr(function, "__module__", None) == "math"
        if is_pure or getattr(function, "__objclass__", None) in (int, float):
            is_plain = not any(isinstance(x, library.ComplexNumber) for x in args)
            if is_plain and is_constant((*args, *keywords.values())):
                return self.folded(function, *args, **keywords)
        if own:
            what = f"an argument of `{name}`"
            if function is abs and args and (method := self.special_method(args[0], "abs")):
                return self.call(method, args, keywords)
            if function in exact_math.ON_INTEGERS:
                args = [self.whole(x, what) for x in args]
            elif function in _ON_NUMBERS:
                args = [self.number(x, what) for x in args]
            return self.call(self.lift(own), args, keywords)
        if isinstance(function, type) and (maker := self._constructor(function)):
            return self._native(name, maker, args, keywords)
        raise unsupported(f"a call of `{name}`", _advice(function, name))

    def _native(
        self, name: str, method: Callable[..., Value], args: Sequence[Value], keywords: Any
    ) -> Value:
        try:
            inspect.signature(method).bind(*args, **keywords)
        except TypeError as error:
            raise Refusal("usage", f"in this call of `{name}`, {error}") from None
        return method(*args, **keywords)

    # Classes

    def _constructor(self, kind: type) -> Any:
        if kind is functools.partial:
            return lambda function, /, *args, **rest: PartialCall(function, args, (*rest.items(),))
        if issubclass(kind, BaseException):
            return lambda *args: NewException(kind, args)
        if issubclass(kind, enum.Enum):
            return functools.partial(self.member, kind)
        if issubclass(kind, np.integer | np.float32 | np.float64 | np.bool_):
            return lambda x: self.converted(self.number(x), element_type(kind))
        if not (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return None

        @functools.wraps(kind, updated=())
        def make(*args: Value, **keywords: Value) -> Value:
            return self.lift(kind(*args, **keywords))

        return make

    def member(self, kind: type[enum.Enum], value: Value, by_code: bool = False) -> Value:
        """The member of an enum that has a value, or a code."""
        if isinstance(value, EnumMember) and value.kind is kind:
            return value
        shown = (value, "") if is_number(value) else described(value)
        error = NewException(
            ValueError, (FormattedText([shown, f" is not a valid {kind.__name__}"]),)
        )
        pairs = [(n if by_code else self.lift(x.value), n) for x, n in codes_of(kind).items()]
        return EnumMember(kind, self.look_up(pairs, value, error))

    # NumPy's arrays, as lists within lists whose items keep one type

    def _array(self, items: Value, dtype: Any = None) -> LocalList:
        def nested(x: Value) -> Value:
            return x if is_number(x) else tuple(map(nested, self.items(x)))

        def made(rows: Value) -> LocalList:
            if len({len(x) if isinstance(x, tuple) else None for x in rows}) > 1:
                raise unsupported("an array whose rows differ in length", "use a list of lists")
            return self.new_list([made(x) if isinstance(x, tuple) else x for x in rows], own)

        rows = nested(self.items(items))
        if dtype is None:
            own = functools.reduce(self.merged_type, [*leaves_of(rows)] * 2 or [0.0] * 2).dtype
        else:
            own = {float: self.real, int: self.integer}.get(dtype) or element_type(dtype).compute
        return made(rows)

    def _full(self, shape: Value, fill_value: Value, dtype: Any = None) -> LocalList:
        rows: Value = self.number(fill_value, "`fill_value`")
        for length in reversed(self.items(shape) if not is_number(shape) else [shape]):
            rows = (rows,) * min(self.fixed(length, "an array's length"), MAX_ITEMS + 1)
            if sum(1 for _ in leaves_of(rows)) > MAX_ITEMS:
                notes = ["help: look values up in a captured array, which may have any size"]
                raise Refusal("limit", f"an array has at most {MAX_ITEMS} items", notes=notes)
        return self._array(rows, dtype)

    def _zeros(self, shape: Value, dtype: Any = float) -> LocalList:
        return self._full(shape, 0, dtype)

    def _ones(self, shape: Value, dtype: Any = float) -> LocalList:
        return self._full(shape, 1, dtype)

    _empty = _zeros

    # Built-in functions

    def _bool(self, x: Value = False) -> Value:
        return self.test(x)

    def _float(self, x: Value = 0.0) -> Value:
        return self.folded(float, x) if isinstance(x, str) else self.as_float(self.number(x))

    def _isinstance(self, x: Value, kinds: Any) -> Mask:
        if isinstance(x, CaughtException):
            return self.is_instance(x, kinds)
        kind: type = type(x)
        if is_number(x):
            kind = float if is_float(x) else bool if is_bool(x) else int
        elif isinstance(x, EnumMember | NewException):
            kind = x.kind
        elif isinstance(x, TableView) or self.is_array(x):
            kind = np.ndarray
        elif isinstance(x, AnyList):
            kind = list
        elif isinstance(x, library.ComplexNumber) and not self.is_in_library:
            kind = complex
        return bool(self.folded(issubclass, kind, kinds))

    def _len(self, x: Value) -> Value:
        return self._whole_sequence(x).length

    def _tuple(self, x: Value = ()) -> Value:
        return tuple(self.items(x))

    def _list(self, x: Value = ()) -> Value:
        return self.new_list(self.items(x))

    def _range(self, first: Value, second: Value = None, step: Value = 1, /) -> Value:
        given = (0, first, step) if second is None else (first, second, step)
        start, stop, step = (self.as_int(self.whole(x, "a bound of `range`")) for x in given)
        if is_constant((start, stop, step)):
            return self.folded(range, start, stop, step)
        length = self.run(library.range_length, start, stop, step)
        return Iteration(length, lambda at: self.affine(start, step, at))

    def _whole_sequence(self, x: Value) -> Iteration:
        if (sequence := self.used(x)).is_filtered:
            raise unsupported("this use of a generator that has an `if`", "use a `for` loop")
        return sequence

    def _enumerate(self, x: Value, start: Value = 0) -> Iteration:
        sequence, start = self._whole_sequence(x), self.whole(start, "`start`")
        return replace(sequence, item=lambda at: (self.affine(start, 1, at), sequence.item(at)))

    def _reversed(self, x: Value) -> Iteration:
        sequence = self._whole_sequence(x)
        last = self.affine(-1, 1, sequence.length)
        return replace(sequence, item=lambda at: sequence.item(self.affine(last, -1, at)))

    def _zip(self, first: Value, *others: Value, strict: Value = False) -> Iteration:
        sequences = [self._whole_sequence(x) for x in (first, *others)]
        lengths = tuple(each.length for each in sequences)
        for length in lengths[1:]:
            differs = self.both(self.test(strict), self.negated(self.equal(length, lengths[0])))
            self.throw_if(differs, ValueError, "zip() arguments have different lengths")
        return Iteration(
            self.call(min, [lengths], {}),
            lambda at: tuple(each.item(at) for each in sequences),
            any(each.is_unrolled for each in sequences),
            once=StateOwner(),
        )

    def _map(self, function: Value, first: Value, *others: Value) -> Iteration:
        rows = self._zip(first, *others)
        return replace(rows, item=lambda at: self.call(function, rows.item(at), {}))

    def _filter(self, function: Value, x: Value) -> Iteration:
        sequence = self.used(x)

        def item(at: Value) -> Value:
            found = sequence.item(at)
            is_kept = self.test(found if function is None else self.call(function, [found], {}))
            self.leave_unless(is_kept, ExitKind.CONTINUE)
            return found

        return replace(sequence, item=item, is_filtered=True)

    # Methods

    def _list_append(self, target: Value, item: Value) -> None:
        self.set_items(target, [*self.items(target), item])

    def _list_extend(self, target: Value, items: Value) -> None:
        self.set_items(target, [*self.items(target), *self.items(items)])

    def _list_copy(self, target: Value) -> LocalList:
        return self._array(target) if self.is_array(target) else self.new_list(self.items(target))

    def _list_pop(self, target: Value, at: Value = -1) -> Value:
        item, items = self.subscript(target, at), list(self.items(target))
        del items[self.fixed(at, "a position to `pop`")]
        self.set_items(target, items)
        return item

    def _list_replace(self, target: Value, /, **fields: Value) -> Value:
        if unknown := fields.keys() - set(target._fields):
            raise Refusal("unbound", f"{described(target)} has no field `{min(unknown)}`")
        return target._replace(**fields)
