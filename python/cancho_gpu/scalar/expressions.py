"""Translates Python's expressions."""

from __future__ import annotations

import ast
import enum
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.scalar.arithmetic import is_bool, is_float
from cancho_gpu.scalar.builtin_calls import BuiltinCalls
from cancho_gpu.scalar.operators import is_constant
from cancho_gpu.scalar.paths import ExitKind
from cancho_gpu.scalar.raising import FormattedText, NewException
from cancho_gpu.scalar.registers import LaneRegister, Mask
from cancho_gpu.scalar.sources import FunctionNode, local_names
from cancho_gpu.scalar.values import (
    CallScope,
    FunctionValue,
    Iteration,
    Mismatch,
    Value,
    described,
    is_number,
    unsupported,
)

_ADVICE: dict[type, tuple[str, str]] = {
    ast.Dict: ("a dict that is made within it", "make the dict outside, or use a `NamedTuple`"),
    ast.DictComp: ("a dict that is made within it", "make the dict outside, or use a list"),
    ast.SetComp: ("a set", "use a list, or the bits of an integer"),
    ast.Set: ("a set, but after `in`", "use a tuple, or the bits of an integer"),
    ast.Yield: ("`yield`", "use a generator expression, or pass a function to call for each item"),
    ast.YieldFrom: ("`yield from`", "use a loop"),
}


class Expressions(BuiltinCalls):
    def value(self, node: ast.expr) -> Value:
        outer = self.span
        self.locate(node)
        result = self._value(node)
        if isinstance(result, Mismatch):
            raise self.mismatched(node, result, "this")
        self.span = outer
        return result

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return self.lift(node.value)
            case ast.Name():
                return self.read(node.id)
            case ast.BinOp():
                return self.binary(node.op, self.value(node.left), self.value(node.right))
            case ast.UnaryOp():
                return self.unary(node.op, self.value(node.operand))
            case ast.BoolOp():
                return self._short_circuit(isinstance(node.op, ast.And), node.values)
            case ast.Compare():
                return self._chain(self.value(node.left), node.ops, node.comparators)
            case ast.IfExp():
                test = self.condition(node.test)
                return self.branch(
                    test,
                    lambda: self.kept(node, self.value(node.body)),
                    lambda: self.kept(node, self.value(node.orelse)),
                )
            case ast.NamedExpr():
                self.bind(node.target.id, value := self.value(node.value))
                return value
            case ast.Tuple():
                return self.values(node.elts)
            case ast.List():
                return self.new_list(self.values(node.elts))
            case ast.Attribute():
                return self.attribute(self.value(node.value), node.attr)
            case ast.Subscript():
                return self._subscript(self.value(node.value), self.value(node.slice))
            case ast.Slice():
                ends = (node.lower, node.upper, node.step)
                return slice(*(x and self.fixed(self.value(x), "a slice's end") for x in ends))
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self.function(node)
            case ast.GeneratorExp():
                return self._generator(node.elt, node.generators)
            case ast.ListComp():
                return self.new_list(self._comprehension(node.elt, node.generators))
            case ast.JoinedStr():
                parts = [self._text_of(part) for part in node.values]
                is_plain = all(isinstance(part, str) for part in parts)
                return "".join(parts) if is_plain else FormattedText(parts)
        raise unsupported(*_ADVICE.get(type(node), ("this expression", "use numbers and tuples")))

    def values(self, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
        found: list[Value] = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            found += self.items(value) if is_starred else [value]
        return tuple(found)

    def condition(self, node: ast.expr) -> Mask:
        """An expression's truth. The operands of `and` and `or` may then be of unlike kinds."""
        if not isinstance(node, ast.BoolOp):
            return self.test(self.value(node))
        is_and, (first, *rest) = isinstance(node.op, ast.And), node.values
        later = ast.BoolOp(node.op, rest) if rest[1:] else rest[0]
        arms = (lambda: self.condition(later)), (lambda: not is_and)
        return self.test(self.branch(self.condition(first), *(arms if is_and else arms[::-1])))

    def _short_circuit(self, is_and: bool, nodes: Sequence[ast.expr]) -> Value:
        first = self.value(nodes[0])
        if not nodes[1:]:
            return first
        kept = (not is_and) if is_number(first) and is_bool(first) else first
        arms = (lambda: self._short_circuit(is_and, nodes[1:])), (lambda: kept)
        return self.branch(self.test(first), *(arms if is_and else arms[::-1]))

    def _chain(self, left: Value, ops: Sequence[ast.cmpop], nodes: Sequence[ast.expr]) -> Value:
        is_set = isinstance(ops[0], ast.In | ast.NotIn) and isinstance(nodes[0], ast.Set)
        right = self.values(nodes[0].elts) if is_set else self.value(nodes[0])  # type: ignore[attr-defined]
        holds = self.comparison(ops[0], left, right)
        if not ops[1:]:
            return holds
        return self.branch(holds, lambda: self._chain(right, ops[1:], nodes[1:]), lambda: False)

    def _subscript(self, x: Value, at: Value) -> Value:
        if isinstance(x, enum.EnumType):
            x = x.__members__
        if not isinstance(x, Mapping):
            return self.subscript(x, at)
        error = NewException(KeyError, (at if is_number(at) else described(at),))
        return self.look_up(self.lift(tuple(x.items())), at, error)

    def _call(self, node: ast.Call) -> Value:
        function, args, keywords = self.value(node.func), self.values(node.args), {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise unsupported("`**` in a call", "name each argument")
            keywords[keyword.arg] = self.value(keyword.value)
        return self.call(function, args, keywords)

    def function(self, node: FunctionNode) -> FunctionValue:
        args = node.args
        positional = (args.posonlyargs + args.args)[::-1]
        pairs = [
            *reversed(list(zip(positional, args.defaults[::-1], strict=False))),
            *zip(args.kwonlyargs, args.kw_defaults, strict=True),
        ]
        return self.closure_of(node, {x.arg: self.value(value) for x, value in pairs if value})

    def _text_of(self, node: ast.expr) -> Value:
        """One part of an f-string, as `FormattedText` has it."""
        if not isinstance(node, ast.FormattedValue):
            return self.value(node)
        x, spec = self.value(node.value), self.value(node.format_spec) if node.format_spec else ""
        if is_constant(x) and isinstance(spec, str):
            convert = {"r": repr, "s": str, "a": ascii}.get(chr(max(node.conversion, 0)))
            return self.folded(format, convert(x) if convert else x, spec)
        if not isinstance(x, LaneRegister) or not isinstance(spec, str):
            raise unsupported(
                f"{described(x)} in an f-string", "format each number, in a fixed way"
            )
        self.folded(format, 0.0 if is_float(x) else 0, spec)
        return x, spec

    def _generator(self, element: ast.expr, clauses: Sequence[ast.comprehension]) -> Iteration:
        if clauses[1:]:
            raise unsupported("a generator with several `for`s", "nest one generator in another")
        return self._clause(clauses[0], lambda: self.value(element))

    def _comprehension(self, element: ast.expr, clauses: Sequence[ast.comprehension]) -> Value:
        if not clauses:
            return (self.value(element),)
        rows = self._clause(clauses[0], lambda: self._comprehension(element, clauses[1:]))
        return [item for row in self.items(rows) for item in row]

    def _clause(self, clause: ast.comprehension, element: Value) -> Iteration:
        sequence = self.used(self.value(clause.iter))
        scope = CallScope(local_names(clause), self.scope.closure, self.scope)

        def item(at: Value) -> Value:
            with self.within(scope):
                self.store(clause.target, sequence.item(at))
                for test in clause.ifs:
                    self.leave_unless(self.condition(test), ExitKind.CONTINUE)
                return element()

        return replace(sequence, item=item, is_filtered=sequence.is_filtered or bool(clause.ifs))

    def store(self, target: ast.expr, value: Value) -> None:
        """Assigns to the left side of a statement."""
        match target:
            case ast.Name():
                self.bind(target.id, value)
            case ast.Subscript():
                self.store_item(self.value(target.value), self.value(target.slice), value)
            case ast.Starred():
                self.store(target.value, self.new_list(value))
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                stars = [isinstance(each, ast.Starred) for each in targets]
                if (parts := unpacked(items := self.items(value), stars)) is None:
                    message = f"{len(items)} values cannot go to {len(targets)} names"
                    raise Refusal("type", message, notes=["help: take the rest with `*_`"])
                for each, part in zip(targets, parts, strict=True):
                    self.store(each, part)
            case _:
                raise unsupported("an assignment to an attribute", "use `x = x._replace(a=...)`")


def unpacked(items: Sequence[Value], stars: Sequence[bool]) -> Sequence[Value] | None:
    """The part of `items` for each target, of which one may have a star; None if they differ."""
    if True not in stars:
        return items if len(items) == len(stars) else None
    start = stars.index(True)
    end = len(items) - (len(stars) - start - 1)
    return [*items[:start], items[start:end], *items[end:]] if start <= end else None
