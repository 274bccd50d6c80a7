"""Exceptions. A lane that raises keeps the number of the `raise`, and its run-time arguments."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import NoReturn

from cancho_gpu.arrays.faults import MAX_WORDS, FaultSite, FaultWord, exception_name
from cancho_gpu.diagnostics import Refusal, Source, Span
from cancho_gpu.ir.types import F32, I32, I64, U64, DType
from cancho_gpu.scalar.paths import ExitKind, Paths
from cancho_gpu.scalar.registers import Immediate, LaneRegister, Mask, Operand
from cancho_gpu.scalar.sources import definition_of
from cancho_gpu.scalar.values import (
    ABSENT,
    Mismatch,
    Number,
    Value,
    described,
    leaves_of,
    unsupported,
)


@dataclass(frozen=True, eq=False)
class FormattedText:
    """An f-string with run-time numbers: its texts, and pairs of a number and its format."""

    parts: Sequence[str | tuple[Number, str]]


@dataclass(frozen=True, eq=False)
class NewException:
    kind: type[BaseException]
    args: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class CaughtException:
    """An exception that is being handled. It is from one of `sites`, by their numbers."""

    sites: Sequence[int]
    error: LaneRegister
    words: Sequence[LaneRegister]


class Raising(Paths):
    """`error` is 0 in a lane, or the number of one of `sites`, which count from 1."""

    def __init__(self, arguments: Sequence[DType]) -> None:
        super().__init__(arguments)
        self.span = Span(Source("", ""), 0, 0)  # in the user's code, of what is being translated
        self.entry = self.span  # of the function that is vectorized
        self.error = LaneRegister(I32, is_global=True)
        self.words: list[LaneRegister] = []
        self.sites: dict[FaultSite, int] = {}
        self._catchable: dict[int, tuple[type[BaseException], FaultSite]] = {}

    def _set(self, register: LaneRegister, mask: Mask, value: Operand) -> None:
        if isinstance(mask, LaneRegister):
            self.assign(register, "where", mask, value, register)
        elif mask:
            self.assign(register, "copy", value)

    def _site(self, kind: type[BaseException], args: tuple[Value, ...]) -> FaultSite:
        place = f"{self.span.source.name}, line {self.span.line}"
        return FaultSite(exception_name(kind), args, place)

    def _mark(self, mask: Mask, site: FaultSite) -> int:
        number = self.sites.setdefault(site, len(self.sites) + 1)
        self._set(self.error, mask, Immediate(number, I32))
        return number

    def abort(self, mask: Mask, kind: type[BaseException], message: str) -> None:
        """Gives some lanes an exception that no `try` sees. The caller takes them off its path."""
        self._mark(mask, self._site(kind, (message,)))

    def throw(self, exception: NewException | CaughtException) -> NoReturn:
        if isinstance(exception, CaughtException):
            self._set(self.error, self.mask, exception.error)
            words = exception.words
        else:
            words = []
            site = self._site(exception.kind, tuple(self._plain(x, words) for x in exception.args))
            self._catchable[self._mark(self.mask, site)] = exception.kind, site
        self.words += [LaneRegister(I64, is_global=True) for _ in words[len(self.words) :]]
        for register, word in zip(self.words, words, strict=False):
            self._set(register, self.mask, word)
        self.leave(ExitKind.RAISE)

    def throw_if(self, test: Mask, kind: type[BaseException], message: str) -> None:
        self.branch(test, lambda: self.throw(NewException(kind, (message,))), lambda: None)

    def _text_part(self, part: str | tuple[Number, str], words: list[LaneRegister]) -> Value:
        if isinstance(part, str):
            return part
        x, spec = part
        return self._plain(x, words, spec) if isinstance(x, LaneRegister) else format(x, spec)

    def _plain(self, x: Value, words: list[LaneRegister], spec: str = "") -> Value:
        """An exception's argument as `FaultSite` has it. Its run-time numbers go to `words`."""
        if isinstance(x, FormattedText):
            return "text", *(self._text_part(part, words) for part in x.parts)
        if x is None or type(x) in (bool, int, float, str):
            return x
        if not isinstance(x, LaneRegister):
            raise unsupported(f"{described(x)} in an exception", "pass numbers and strings")
        if len(words) == MAX_WORDS:
            raise unsupported(f"an exception with over {MAX_WORDS} numbers", "pass fewer")
        bits = self.emit(I32 if x.dtype is F32 else I64, "bitcast", x) if x.dtype.is_float else x
        words.append(self.into(LaneRegister(I64), "copy", bits))
        return FaultWord(len(words) - 1, x.dtype, spec)

    def sites_of(self, kinds: tuple[type[BaseException], ...]) -> list[int]:
        """The numbers of the sites that `except kinds` handles."""
        return [number for number, (kind, _) in self._catchable.items() if issubclass(kind, kinds)]

    def is_from(self, sites: Sequence[int]) -> Mask:
        if sites and len(sites) == len(self._catchable):
            return True
        return self.either(*(self.compare("eq", self.error, number) for number in sites))

    def catch(self, sites: Sequence[int]) -> CaughtException:
        """Takes the exception from the current lanes."""
        error, *words = (self.emit(x.dtype, "copy", x) for x in (self.error, *self.words))
        self._set(self.error, self.mask, Immediate(0, I32))
        return CaughtException(sites, error, words)

    def of_exception(self, x: NewException | CaughtException, name: str) -> Value:
        """An exception's `args`, or an attribute that its class keeps one of them in."""
        if isinstance(x, NewException):
            return _attribute(x.kind, x.args, name)
        found = ABSENT
        for number in x.sites:
            kind, site = self._catchable[number]
            own = _attribute(kind, self._arguments(x, site), name)
            found = self.choose(self.compare("eq", x.error, number), own, found)
        if any(isinstance(each, Mismatch) for each in leaves_of(found)):
            raise unsupported(f"`.{name}` of this exception", "raise it with numbers, each time")
        return found

    def is_instance(self, caught: CaughtException, kinds: tuple[type[BaseException], ...]) -> Mask:
        sites = [number for number in self.sites_of(kinds) if number in caught.sites]
        return self.either(*(self.compare("eq", caught.error, number) for number in sites))

    def _arguments(self, caught: CaughtException, site: FaultSite) -> tuple[Value, ...]:
        def value(x: Value) -> Value:
            if not isinstance(x, FaultWord):
                return Mismatch("a formatted text", "a number") if isinstance(x, tuple) else x
            word = caught.words[x.position]
            if not x.dtype.is_float:
                return self.into(LaneRegister(x.dtype), "copy", word)
            return self.emit(x.dtype, "bitcast", self.operand(word, I32 if x.dtype is F32 else U64))

        return tuple(map(value, site.args))


def _attribute(kind: type[BaseException], args: tuple[Value, ...], name: str) -> Value:
    """An attribute of `kind(*args)`. An `__init__` may set it with `self.name = parameter`."""
    if not isinstance(init := kind.__init__, FunctionType):
        if name == "args":
            return args
    elif isinstance(node := definition_of(init).node, ast.FunctionDef):
        try:
            bound = inspect.signature(init).bind(None, *args)
        except TypeError as error:
            raise Refusal("usage", f"in the call of `{kind.__name__}`, {error}") from None
        bound.apply_defaults()
        own, *parameters = bound.arguments
        stores = [
            ast.unparse(each)
            for each in ast.walk(node)
            if isinstance(getattr(each, "ctx", None), ast.Store)
        ]
        copies = dict(pair for statement in node.body for pair in _assignments(statement))
        source = copies.get(target := f"{own}.{name}")
        if source in parameters and source not in stores and stores.count(target) == 1:
            return bound.arguments[source]
    raise unsupported(
        f"`.{name}` of a `{kind.__name__}`",
        "use `.args` if the class has no `__init__`, or else what that sets by `self.x = x`",
    )


def _assignments(node: ast.stmt) -> Iterator[tuple[str, str]]:
    """The text of each target of a statement, with that of its value."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            yield from zip(map(ast.unparse, targets), map(ast.unparse, values), strict=False)
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if node.value:
            yield ast.unparse(target), ast.unparse(node.value)
