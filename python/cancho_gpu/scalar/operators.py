"""Python's operators, attributes and truth, for every kind of value."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.scalar import library
from cancho_gpu.scalar.arithmetic import is_bool, is_float
from cancho_gpu.scalar.calls import Calls
from cancho_gpu.scalar.containers import MAX_ITEMS
from cancho_gpu.scalar.raising import CaughtException, NewException
from cancho_gpu.scalar.registers import LaneRegister, Mask
from cancho_gpu.scalar.values import (
    AnyList,
    EnumMember,
    Iteration,
    TableView,
    Value,
    bound_method,
    described,
    is_number,
    unsupported,
)


class _BinaryOperator(NamedTuple):
    name: str  # in the module `operator`, and so of its special method
    function: str  # of the language
    checked: Callable[..., Any] | None = None  # the library's, which raises as Python does


_BINARY: dict[type, _BinaryOperator] = {
    ast.Add: _BinaryOperator("add", "add"),
    ast.Sub: _BinaryOperator("sub", "sub"),
    ast.Mult: _BinaryOperator("mul", "mul"),
    ast.MatMult: _BinaryOperator("matmul", ""),
    ast.Div: _BinaryOperator("truediv", "divide", library.divide),
    ast.FloorDiv: _BinaryOperator("floordiv", "div", library.floor_divide),
    ast.Mod: _BinaryOperator("mod", "mod", library.modulo),
    ast.Pow: _BinaryOperator("pow", "pow", library.power),
    ast.LShift: _BinaryOperator("lshift", "shl", library.shift_left),
    ast.RShift: _BinaryOperator("rshift", "shr", library.shift_right),
    ast.BitAnd: _BinaryOperator("and", "and"),
    ast.BitOr: _BinaryOperator("or", "or"),
    ast.BitXor: _BinaryOperator("xor", "xor"),
}
_ON_BITS = ("shl", "shr", "and", "or", "xor")
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}


OPERATORS = {getattr(operator, f"__{each.name}__"): kind for kind, each in _BINARY.items()}


@dataclass(frozen=True)
class ListMethod:
    name: str


def is_constant(value: Value) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return type(value) in (bool, int, float, str, type(None))


def _refuse_member_as_number(a: Value, b: Value) -> None:
    """Refuses a comparison that is always false, as that of an array of codes with a member is."""
    for x, member in (a, b), (b, a):
        if isinstance(x, LaneRegister) and isinstance(member, EnumMember):
            name = member.kind.__name__
            notes = [f"help: annotate its parameter or field with `{name}`, or write `{name}(...)`"]
            raise Refusal("type", f"a number is never a `{name}`", notes=notes)


class Operators(Calls):
    @abstractmethod
    def call(self, function: Value, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        """Translates a call of any value."""

    def run(self, function: Callable[..., Any], *args: Value) -> Value:
        return self.call(self.lift(function), args, {})

    def folded(self, function: Callable[..., Any], *args: Value, **keywords: Value) -> Value:
        """Calls a pure function on constants now. What it raises is raised at run time."""
        try:
            return self.lift(function(*args, **keywords))
        except (ArithmeticError, ValueError) as error:
            self.throw(NewException(type(error), (str(error),)))
        except TypeError as error:
            raise Refusal("type", str(error)) from None

    def special_method(self, x: Value, name: str) -> Value:
        """The special method that the class of a `NamedTuple` or an `Enum` defines, if any."""
        kind = x.kind if isinstance(x, EnumMember) else type(x) if isinstance(x, tuple) else None
        method = getattr(kind, f"__{name}__", None)
        is_own = isinstance(method, FunctionType) and method.__module__ != "enum"
        return self.lift(method) if is_own else None

    def binary(self, op: ast.operator, a: Value, b: Value) -> Value:
        name, function, checked = _BINARY[type(op)]
        if method := self.special_method(a, name):
            return self.call(method, [a, b], {})
        if method := self.special_method(b, f"r{name}"):
            return self.call(method, [b, a], {})
        self._refuse_arrays("arithmetic on", a, b)
        if name in ("add", "mul") and any(isinstance(x, tuple | AnyList) for x in (a, b)):
            return self._concatenated(name, a, b)
        if not function:
            raise unsupported("`@`", "write the sum of the products")
        require = self.whole if function in _ON_BITS else self.number
        if not (isinstance(a, str) and is_constant(b)):
            a, b = require(a, "an operand"), require(b, "an operand")
        if is_constant((a, b)):
            return self.folded(getattr(operator, f"__{name}__"), a, b)
        if checked and (function == "pow" or not self.is_in_library):
            return self.run(checked, a, b)
        if function == "divide" and not is_float(b):
            a = self.as_float(a)
        return self.apply(function, a, b)

    def _refuse_arrays(self, what: str, *values: Value) -> None:
        if any(isinstance(x, TableView) or self.is_array(x) for x in values):
            raise unsupported(f"{what} a whole array", "loop over its items")

    def _concatenated(self, name: str, a: Value, b: Value) -> Value:
        if name == "add":
            items = (*self.items(a), *self.items(b))
        else:
            a, b = (a, b) if isinstance(a, tuple | AnyList) else (b, a)
            items = self.items(a) * min(self.fixed(b, "a list's length"), MAX_ITEMS + 1)
        made = self.new_list(items)
        return items if isinstance(a, tuple) else made

    def unary(self, op: ast.unaryop, x: Value) -> Value:
        if isinstance(op, ast.Not):
            return self.negated(self.test(x))
        name = _UNARY[type(op)]
        if method := self.special_method(x, name):
            return self.call(method, [x], {})
        x = (self.whole if name == "invert" else self.number)(x, "an operand")
        if not isinstance(x, LaneRegister):
            return getattr(operator, name)(x)
        return self.apply({"neg": "neg", "pos": "copy", "invert": "not"}[name], x)

    def test(self, x: Value) -> Mask:
        """A value's truth."""
        if method := self.special_method(x, "bool"):
            return self.test(self.call(method, [x], {}))
        if isinstance(x, EnumMember):
            return self.test(self.value_of(x)) if issubclass(x.kind, int | enum.Flag) else True
        self._refuse_arrays("the truth of", x)
        if isinstance(x, AnyList) or (isinstance(x, Iteration) and not x.once):
            return self.truth(self.iteration(x).length)
        return self.truth(x) if is_number(x) else bool(x)

    def comparison(self, op: ast.cmpop, a: Value, b: Value) -> Mask:
        match op:
            case ast.Is() | ast.IsNot():
                _refuse_member_as_number(a, b)
                is_value = all(isinstance(x, EnumMember) for x in (a, b))
                if is_number(a) and is_number(b):
                    if not all(map(is_bool, (a, b))):
                        raise unsupported("`is` between numbers", "use `==`")
                    is_value = True
                if any(all(isinstance(x, kind) for x in (a, b)) for kind in (tuple, AnyList)):
                    raise unsupported("`is` between sequences", "use `==`")
                same = self.ordered("eq", a, b) if is_value else a is b
                return same if isinstance(op, ast.Is) else self.negated(same)
            case ast.In() | ast.NotIn():
                found = self.test(self.run(library.contains, b, a))
                return found if isinstance(op, ast.In) else self.negated(found)
            case ast.NotEq():
                return self.negated(self.ordered("eq", a, b))
        names = {ast.Eq: "eq", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
        return self.ordered(names[type(op)], a, b)

    def ordered(self, name: str, a: Value, b: Value) -> Mask:
        """The comparison `eq`, `lt`, `le`, `gt` or `ge`."""
        if method := self.special_method(a, name):
            return self.test(self.call(method, [a, b], {}))
        if method := self.special_method(b, _REFLECTED[name]):
            return self.test(self.call(method, [b, a], {}))
        self._refuse_arrays("a comparison of", a, b)
        if is_constant((a, b)):
            return bool(self.folded(getattr(operator, name), a, b))
        if any(all(isinstance(x, kind) for x in (a, b)) for kind in (tuple, AnyList)):
            left, right = self.items(a), self.items(b)
            result: Mask = getattr(operator, name)(len(left), len(right))
            for x, y in reversed(list(zip(left, right, strict=False))):
                decided = name != "eq" and self.ordered(name, x, y)
                result = self.select(self.ordered("eq", x, y), result, decided)
            return result
        if name == "eq":
            if isinstance(a, EnumMember) and isinstance(b, EnumMember) and a.kind is b.kind:
                return self.equal(a.code, b.code)
            kinds = (x.kind if isinstance(x, EnumMember) else type(x) for x in (a, b))
            if not all(issubclass(kind, int | float | LaneRegister) for kind in kinds):
                _refuse_member_as_number(a, b)
                if all(isinstance(x, tuple | AnyList | Iteration) for x in (a, b)):
                    raise unsupported("`==` between unlike sequences", "make each a `tuple(...)`")
                return a is b
        a, b = self.number(a, "what is compared"), self.number(b, "what is compared")
        return self.ordered(name, a, b) if is_constant((a, b)) else self.compare(name, a, b)

    def look_up(
        self, pairs: Sequence[tuple[Value, Value]], key: Value, error: NewException
    ) -> Value:
        """The value that goes with a key, or else raises."""
        options = [(self.ordered("eq", key, known), value) for known, value in pairs]
        is_known = self.either(*(mask for mask, _ in options))
        self.branch(is_known, lambda: None, functools.partial(self.throw, error))
        return self.among(options)

    def attribute(self, x: Value, name: str) -> Value:
        match x:
            case tuple() if name in getattr(x, "_fields", ()):
                return x[type(x)._fields.index(name)]  # type: ignore[attr-defined]
            case tuple() if name == "_replace":
                return bound_method(ListMethod(name), x)
            case _ if self.is_array(x) and name in ("shape", "ndim", "size"):
                return self._extent(self._shape(x), name)
            case _ if isinstance(x, AnyList) and name in ("append", "extend", "pop", "copy"):
                return bound_method(ListMethod(name), x)
            case _ if isinstance(x, AnyList) and name in library.LIST_METHODS:
                return bound_method(self.lift(library.LIST_METHODS[name]), x)
            case tuple() if name in ("count", "index") and getattr(type(x), name) is getattr(
                tuple, name
            ):
                return bound_method(self.lift(library.LIST_METHODS[name]), x)
            case Mapping() if name == "get":
                return bound_method(self.lift(library.get), x)
            case Mapping() if name in ("keys", "values", "items"):
                return bound_method(tuple, self.lift(tuple(getattr(x, name)())))
            case EnumMember() if name == "value":
                return self.value_of(x)
            case TableView(source=source, axis=axis) if name in ("shape", "ndim", "size"):
                return self._extent(tuple(source.shape[axis:]), name)
            case CaughtException() | NewException():
                return self.of_exception(x, name)
            case tuple() | EnumMember():
                return self._class_attribute(x, name)
        if is_number(x) and name in ("real", "imag"):
            return x if name == "real" else 0.0 if is_float(x) else 0
        if is_number(x) and name in library.NUMBER_METHODS:
            method = getattr(type(x), name, None) or self.lift(library.NUMBER_METHODS[name])
            return bound_method(method, x)
        if is_number(x) or isinstance(x, _OWN):
            raise unsupported(f"`.{name}` of {described(x)}", "write it out with a loop or `math`")
        try:
            return self.lift(getattr(x, name))
        except AttributeError as error:
            raise Refusal("unbound", str(error), notes=suggestion(name, dir(x))) from None

    def _shape(self, x: Value) -> tuple[int, ...]:
        items = self.items(x)
        return len(items), *(self._shape(items[0]) if items and self.is_array(items[0]) else ())

    def _extent(self, shape: tuple[Value, ...], name: str) -> Value:
        size = functools.reduce(lambda a, b: self.affine(0, a, b), shape)
        return {"shape": shape, "ndim": len(shape), "size": size}[name]

    def _class_attribute(self, x: Value, name: str) -> Value:
        kind = x.kind if isinstance(x, EnumMember) else type(x)
        found = inspect.getattr_static(kind, name, None)
        if isinstance(found, FunctionType):
            return bound_method(self.lift(found), x)
        if isinstance(found, property):
            return self.call(self.lift(found.fget), [x], {})
        if isinstance(x, EnumMember) and all(hasattr(member, name) for member in kind):
            return self.of_member(x, name)
        if kind is tuple:
            raise unsupported(
                f"`.{name}` of a tuple or a captured list", "copy it with `list(...)`"
            )
        return self.attribute(kind, name)


_OWN = AnyList | TableView | Iteration
