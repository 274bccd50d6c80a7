"""Calls of Python functions, which are inlined, and the variables of each."""

from __future__ import annotations

import ast
import builtins
import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import Parameter
from typing import NamedTuple

from cancho_gpu.diagnostics import Refusal, Span, suggestion
from cancho_gpu.ir.types import DType
from cancho_gpu.scalar.containers import Containers
from cancho_gpu.scalar.paths import ExitKind, LanePath
from cancho_gpu.scalar.repetition import ScalarLimits
from cancho_gpu.scalar.sources import FunctionNode, local_names, makes_closures
from cancho_gpu.scalar.values import (
    ABSENT,
    CallScope,
    FunctionValue,
    LocalList,
    LocalVariable,
    Mismatch,
    Value,
    is_number,
    leaves_of,
    parts_of,
    serials,
    unsupported,
)

_MOST_NESTED_CALLS = 32


@dataclass
class LateFindings:
    """What a translation learns too late to use, and so starts again with."""

    recursive: set[Hashable] = field(default_factory=set)  # functions that cannot be inlined
    copying: set[Hashable] = field(default_factory=set)  # variables and results where lists merge


class StartAgain(Exception):  # noqa: N818 - it is no error
    """The translation has added to its `LateFindings`."""


class _InlinedCall(NamedTuple):
    key: Hashable  # equal for the calls that could share a procedure
    node: FunctionNode
    arguments: Mapping[str, Value]
    serial: int


def _signature(function: FunctionValue) -> inspect.Signature:
    args = function.definition.node.args
    groups = {
        Parameter.POSITIONAL_ONLY: args.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: args.args,
        Parameter.VAR_POSITIONAL: [args.vararg] if args.vararg else [],
        Parameter.KEYWORD_ONLY: args.kwonlyargs,
    }
    if args.kwarg:
        span = function.definition.file.span(function.definition.node, None)
        message = f"`vectorize` cannot compile `**{args.kwarg.arg}`"
        raise Refusal("usage", message, span, notes=["help: name each parameter"])
    return inspect.Signature(
        [
            Parameter(each.arg, kind, default=function.defaults.get(each.arg, Parameter.empty))
            for kind, group in groups.items()
            for each in group
        ]
    )


def _outline(value: Value) -> Hashable:
    """All of a value but its numbers. Calls with the same outlines share a procedure."""
    if (parts := parts_of(value)) is not None:
        return type(value), *map(_outline, parts)
    return None if is_number(value) else (value if isinstance(value, str) else id(value))


class Calls(Containers, ABC):
    """`scope` is the innermost call."""

    def __init__(
        self, arguments: Sequence[DType], limits: ScalarLimits, findings: LateFindings
    ) -> None:
        super().__init__(arguments, limits)
        self.scope: CallScope
        self.call_span: Span | None = None
        self._findings = findings
        self._inlining: list[_InlinedCall] = []

    @abstractmethod
    def function_body(self, node: FunctionNode) -> None:
        """Translates a function's statements, which leave by `RETURN`."""

    @property
    def is_in_library(self) -> bool:
        return self.scope.closure.is_library

    @contextmanager
    def within(self, scope: CallScope) -> Iterator[None]:
        outer = getattr(self, "scope", scope), self.call_span, self.span
        self.scope = scope
        try:
            yield
        except Refusal as refusal:
            if not refusal._span:
                raise Refusal(
                    refusal.rule, refusal.message, self.span, notes=refusal._notes
                ) from None
            raise
        finally:
            self.scope, self.call_span, self.span = outer

    # Variables

    def kept(self, place: Hashable, value: Value) -> Value:
        """A value as a variable or a result holds it: with copies of its lists, if those merge."""
        return self.copied(value) if place in self._findings.copying else value

    def copy_lists_at(self, *places: Hashable) -> None:
        """Starts again, unless these places are known to hold copies."""
        if not self._findings.copying.issuperset(places):
            self._findings.copying.update(places)
            raise StartAgain

    def mismatched(self, place: Hashable, value: Mismatch, what: str) -> Refusal:
        if value.is_of_lists:
            self.copy_lists_at(place)
        return value.refusal(what)

    def _owner(self, name: str) -> CallScope | None:
        scope: CallScope | None = self.scope
        while scope and name not in scope.names:
            scope = scope.outer
        return scope

    def bind(self, name: str, value: Value) -> None:
        if not (owner := self._owner(name)):
            raise unsupported(f"an assignment to `{name}`, which is outside it", "return the value")
        value = self.kept((owner.closure.definition.node, name), value)
        self.state[owner, name] = LocalVariable(True, value)

    def unbind(self, name: str) -> None:
        self.bind(name, ABSENT)
        del self.state[self._owner(name) or self.scope, name]

    def read(self, name: str) -> Value:
        if not (owner := self._owner(name)):
            return self.lift(self._outside(name))
        binding = self.state.get((owner, name), LocalVariable(False, ABSENT))
        message = f"cannot access local variable '{name}' where it is not associated with a value"
        self.throw_if(self.negated(binding.is_bound), UnboundLocalError, message)
        if isinstance(binding.value, Mismatch):
            raise self.mismatched((owner.closure.definition.node, name), binding.value, f"`{name}`")
        return binding.value

    def _outside(self, name: str) -> object:
        host = self.scope.closure.host
        names = vars(builtins) | host.__globals__
        for free, cell in zip(host.__code__.co_freevars, host.__closure__ or (), strict=True):
            if free == name:
                try:
                    return cell.cell_contents
                except ValueError:
                    raise Refusal("unbound", f"`{name}` has no value yet") from None
        if name not in names:
            notes = suggestion(name, [*self.scope.names, *names])
            raise Refusal("unbound", f"`{name}` is not defined", notes=notes)
        return names[name]

    # Calls

    def call_function(
        self, function: FunctionValue, args: Sequence[Value], keywords: Mapping[str, Value]
    ) -> Value:
        signature = _signature(function)
        try:
            given = signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise Refusal("usage", f"in this call of `{function.name}`, {error}") from None
        names = list(signature.parameters)
        values = tuple(
            given[name] if name in given else self.lift(function.defaults.get(name, ()))
            for name in names
        )
        node = function.definition.node
        values = tuple(self.kept((node, name), x) for name, x in zip(names, values, strict=True))
        key = node, function.host, function.outer, _outline(values)

        def run(arguments: Sequence[Value]) -> Value:
            named = dict(zip(names, arguments, strict=True))
            self._inlining.append(_InlinedCall(key, node, named, next(serials)))
            try:
                if len(self._inlining) > _MOST_NESTED_CALLS:
                    self.copy_lists_at(*self._given_new_lists())
                    notes = ["help: a recursive call must pass on the same functions"]
                    message = f"calls are inlined at most {_MOST_NESTED_CALLS} deep"
                    raise Refusal("limit", message, notes=notes)
                return self._inline(function, named)
            finally:
                self._inlining.pop()

        if node in self._findings.recursive:
            if isinstance(result := self.call_recursive(key, values, run), Mismatch):
                raise self.mismatched(node, result, f"the result of `{function.name}`")
            return result
        if any(key == each.key for each in self._inlining):
            self._findings.recursive.add(node)
            raise StartAgain
        return run(values)

    def _given_new_lists(self) -> Iterator[Hashable]:
        """The parameters to which a function, in calling itself, passes lists that it has made."""
        first: dict[FunctionNode, int] = {}
        for call in self._inlining:
            start = first.setdefault(call.node, call.serial)
            for name, value in call.arguments.items():
                if any(isinstance(x, LocalList) and x.serial > start for x in leaves_of(value)):
                    yield call.node, name

    def _inline(self, function: FunctionValue, arguments: Mapping[str, Value]) -> Value:
        node = function.definition.node
        scope = CallScope(local_names(node), function, function.outer)
        entry = LanePath(
            self.mask,
            self.state | {(scope, n): LocalVariable(True, x) for n, x in arguments.items()},
        )
        with self.within(scope), self.catching(ExitKind.RETURN) as exits:
            if not function.is_library:
                self.call_span = None if self.span is self.entry else self.span
            self.follow(entry, lambda: self.function_body(node))
            paths = exits[ExitKind.RETURN]
            for path in paths if not makes_closures(node) else ():
                for name in scope.names:
                    path.state.pop((scope, name), None)
            self.join(paths)
            if isinstance(result := self.take(), Mismatch):
                if not function.is_library:
                    self.span = function.definition.file.span(node, self.call_span)
                raise self.mismatched(node, result, f"the result of `{function.name}`")
        return result

    def closure_of(self, node: FunctionNode, defaults: dict[str, Value]) -> FunctionValue:
        """The function that a `def` or a `lambda` makes, here."""
        around = self.scope.closure
        return FunctionValue(
            around.definition._replace(node=node), around.host, self.scope, defaults
        )

    def locate(self, node: ast.stmt | ast.expr | ast.pattern) -> None:
        """Notes the place of what is translated next, unless it is in our own library."""
        if not self.is_in_library:
            self.span = self.scope.closure.definition.file.span(node, self.call_span)
