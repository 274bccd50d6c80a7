"""Translates Python's statements."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.scalar.expressions import Expressions, unpacked
from cancho_gpu.scalar.paths import ExitKind, LanePath
from cancho_gpu.scalar.raising import CaughtException, NewException
from cancho_gpu.scalar.registers import LaneRegister, Mask
from cancho_gpu.scalar.sources import FunctionNode
from cancho_gpu.scalar.values import AnyList, Iteration, Value, described, unsupported

_LONGEST_UNROLLED = 8  # turns of a loop over a constant range
_MOST_COPIES = 32  # that such loops, within each other, make of a statement

_ADVICE: dict[type, tuple[str, str]] = {
    ast.With: ("`with`", "use `try` and `finally`"),
    ast.Import: ("an `import` within it", "import at the top of the file"),
    ast.ImportFrom: ("an `import` within it", "import at the top of the file"),
    ast.ClassDef: ("a class that is defined within it", "define the class outside"),
    ast.TryStar: ("`except*`", "use `except`"),
}


class PythonTranslator(Expressions):
    """Translates a function into the register IR."""

    _copies = 1
    _handling: tuple[CaughtException, ...] = ()

    def function_body(self, node: FunctionNode) -> None:
        if isinstance(node, ast.Lambda):
            self.hold(self.kept(node, self.value(node.body)))
        else:
            self.statements(node.body)
            self.hold(None)
        self.leave(ExitKind.RETURN)

    def statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            self.locate(node)
            self._statement(node)

    def _block(self, nodes: Sequence[ast.stmt]) -> Callable[[], None]:
        return functools.partial(self.statements, nodes)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Nonlocal() | ast.Global() | ast.AnnAssign(value=None):
                pass
            case ast.Expr():
                self.value(node.value)
            case ast.Assign():
                value = self.value(node.value)
                for target in node.targets:
                    self.store(target, value)
            case ast.AnnAssign(value=ast.expr() as given):
                self.store(node.target, self.value(given))
            case ast.AugAssign():
                self._update(node)
            case ast.Delete() if all(isinstance(x, ast.Name) for x in node.targets):
                for target in node.targets:
                    self.unbind(ast.unparse(target))
            case ast.FunctionDef():
                decorators, function = self.values(node.decorator_list), self.function(node)
                for decorator in reversed(decorators):
                    function = self.call(decorator, [function], {})
                self.bind(node.name, function)
            case ast.Return():
                result = self.value(node.value) if node.value else None
                self.hold(self.kept(self.scope.closure.definition.node, result))
                self.leave(ExitKind.RETURN)
            case ast.Break():
                self.leave(ExitKind.BREAK)
            case ast.Continue():
                self.leave(ExitKind.CONTINUE)
            case ast.If():
                self.branch(self.condition(node.test), *map(self._block, (node.body, node.orelse)))
            case ast.While():
                self._loop(lambda: self._while(node), node.orelse)
            case ast.For():
                sequence = self.used(self.value(node.iter))
                self._loop(lambda: self._for(node, sequence), node.orelse)
            case ast.Match():
                self._match(self.value(node.subject), node.cases)
            case ast.Raise():
                self._raise(node)
            case ast.Assert():
                message = [node.msg] if node.msg else []
                self.branch(
                    self.condition(node.test),
                    lambda: None,
                    lambda: self.throw(NewException(AssertionError, self.values(message))),
                )
            case ast.Try():
                self._try_finally(node) if node.finalbody else self._try_except(node)
            case _:
                raise unsupported(*_ADVICE.get(type(node), ("this statement", "do without it")))

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            x, at = self.value(target.value), self.value(target.slice)
            new = self.binary(node.op, self.subscript(x, at), self.value(node.value))
            self.store_item(x, at, new)
            return
        old = self.value(target)
        new = self.binary(node.op, old, self.value(node.value))
        if isinstance(old, AnyList):
            self.set_items(old, self.items(new))
        else:
            self.store(target, new)

    # Loops

    def _loop(self, turns: Callable[[], None], orelse: Sequence[ast.stmt]) -> None:
        with self.catching(ExitKind.DONE, ExitKind.BREAK) as exits:
            self.follow(LanePath(self.mask, self.state), turns)
        self.join(self.resume(exits[ExitKind.DONE], self._block(orelse)) + exits[ExitKind.BREAK])

    def _turn(self, body: Callable[[], None]) -> None:
        with self.catching(ExitKind.CONTINUE) as exits:
            paths = self.follow(LanePath(self.mask, self.state), body)
        self.join(paths + exits[ExitKind.CONTINUE])

    def _while(self, node: ast.While) -> None:
        def turn() -> None:
            self._turn(self._block(node.body))
            self.leave_unless(self.condition(node.test), ExitKind.DONE)

        self.leave_unless(self.condition(node.test), ExitKind.DONE)
        self.repeat(turn, is_counted=not self.is_in_library)

    def _for(self, node: ast.For, sequence: Iteration) -> None:
        def body(at: Value) -> None:
            self.store(node.target, sequence.item(at))
            self.statements(node.body)

        length, copies = sequence.length, self._copies
        if isinstance(length, int):
            is_short = length <= _LONGEST_UNROLLED and length * copies <= _MOST_COPIES
            if is_short or sequence.is_unrolled:
                self._copies *= max(length, 1)
                try:
                    for at in range(length):
                        self._turn(functools.partial(body, at))
                finally:
                    self._copies = copies
                self.leave(ExitKind.DONE)

        # The counter is the same in every lane that still runs, so it needs no mask.
        counter = self.into(LaneRegister(self.integer, is_weak=True), "copy", 0)

        most = length if self.can_take(length) else 0

        def turn() -> None:
            self._turn(functools.partial(body, self.apply("copy", counter)))
            self.into(counter, "add", counter, 1)
            if not most:
                self.leave_unless(self.compare("lt", counter, length), ExitKind.DONE)

        self.leave_unless(self.ordered("gt", length, 0), ExitKind.DONE)
        self.repeat(turn, is_counted=not most, most=most)

    # Exceptions

    def _raise(self, node: ast.Raise) -> None:
        if not node.exc and not self._handling:
            raise unsupported("a bare `raise` outside `except`", "name the exception")
        exception = self.value(node.exc) if node.exc else self._handling[-1]
        if isinstance(exception, type):
            exception = self.call(exception, [], {})
        if not isinstance(exception, NewException | CaughtException):
            notes = ["help: raise an exception, as in `raise ValueError(...)`"]
            raise Refusal("type", f"{described(exception)} is not an exception", notes=notes)
        self.throw(exception)

    def _try_except(self, node: ast.Try) -> None:
        with self.catching(ExitKind.RAISE) as exits:
            paths = self.follow(LanePath(self.mask, self.state), self._block(node.body))
        paths = self.resume(paths, self._block(node.orelse))
        self.join(paths + self.resume(exits[ExitKind.RAISE], lambda: self._handle(node.handlers)))

    def _handle(self, handlers: Sequence[ast.ExceptHandler]) -> None:
        if not handlers:
            self.leave(ExitKind.RAISE)
        handler = handlers[0]
        named = self.value(handler.type) if handler.type else BaseException
        kinds = named if isinstance(named, tuple) else (named,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise Refusal("type", "`except` takes classes of exceptions")
        sites = self.sites_of(kinds)

        def handle() -> None:
            outer, self._handling = self._handling, (*self._handling, self.catch(sites))
            if handler.name:
                self.bind(handler.name, self._handling[-1])
            try:
                self.statements(handler.body)
            finally:
                self._handling = outer

        self.branch(self.is_from(sites), handle, lambda: self._handle(handlers[1:]))

    def _try_finally(self, node: ast.Try) -> None:
        """Translates the `finally` block once for each way out."""
        with self.catching(*{**self.exits, ExitKind.RAISE: []}) as exits:
            paths = self.follow(LanePath(self.mask, self.state), lambda: self._try_except(node))

        def leave(kind: ExitKind) -> None:
            caught = self.catch(self.sites_of((BaseException,))) if kind is ExitKind.RAISE else None
            result = self.take() if kind is ExitKind.RETURN else None
            self.statements(node.finalbody)
            if caught:
                self.throw(caught)
            if kind is ExitKind.RETURN:
                self.hold(result)
            self.leave(kind)

        for kind, leaving in exits.items():
            self.resume(leaving, functools.partial(leave, kind))
        self.join(self.resume(paths, self._block(node.finalbody)))

    # `match`

    def _match(self, subject: Value, cases: Sequence[ast.match_case]) -> None:
        if not cases:
            return
        first = cases[0]
        matches = self._matches(first.pattern, subject)
        # What a pattern captures is bound whether it matches or not, which Python allows.
        if guard := first.guard:
            matches = self.branch(matches, lambda: self.condition(guard), lambda: False)
        self.branch(matches, self._block(first.body), lambda: self._match(subject, cases[1:]))

    def _matches(self, pattern: ast.pattern, x: Value) -> Mask:
        self.locate(pattern)
        pairs: Sequence[tuple[ast.pattern, Value]] = ()
        match pattern:
            case ast.MatchValue():
                return self.ordered("eq", x, self.value(pattern.value))
            case ast.MatchSingleton():
                return self.comparison(ast.Is(), x, pattern.value)
            case ast.MatchOr(patterns=[first, *rest]):
                others = ast.copy_location(ast.MatchOr(rest), pattern) if rest[1:] else rest[0]
                found = self._matches(first, x)
                return self.test(self.branch(found, lambda: True, lambda: self._matches(others, x)))
            case ast.MatchAs() | ast.MatchStar():
                inner = getattr(pattern, "pattern", None)
                if pattern.name:
                    self.bind(
                        pattern.name, self.new_list(x) if type(pattern) is ast.MatchStar else x
                    )
                pairs = [(inner, x)] if inner else []
            case ast.MatchSequence(patterns=patterns):
                stars = [isinstance(each, ast.MatchStar) for each in patterns]
                is_sequence = isinstance(x, tuple | AnyList)
                if not is_sequence or (parts := unpacked(self.items(x), stars)) is None:
                    return False
                pairs = list(zip(patterns, parts, strict=True))
            case ast.MatchClass():
                if not self._isinstance(x, self.value(pattern.cls)):
                    return False
                fields = x if isinstance(x, tuple) else [x]
                named = (self.attribute(x, name) for name in pattern.kwd_attrs)
                pairs = [
                    *zip(pattern.patterns, fields, strict=False),
                    *zip(pattern.kwd_patterns, named, strict=True),
                ]
            case _:
                raise unsupported("a pattern for a dict", "match a tuple or a `NamedTuple`")
        masks: list[Mask] = [True, *(self._matches(*pair) for pair in pairs)]
        return functools.reduce(self.both, masks)
