"""A pass that replaces expressions throughout a routine and the helpers that it calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cancho_gpu.ir.loops import Call, Expr, For, Helper, Routine, Statement
from cancho_gpu.ir.rewrite import IndexRewriter

# Gives an expression's replacement, or the expression itself. Its operands are already replaced.
Rule = Callable[[Expr], Expr]


def substitute(routine: Routine, rule: Rule, *, is_bulky: bool = False) -> None:
    """Applies `rule` to every expression, but not again to what it gives.

    If the replacements are bulky, no loop that has one is unrolled.
    """
    routine.body = _Substitution(rule, is_bulky).block(routine.body)


class _Substitution(IndexRewriter):
    def __init__(self, rule: Rule, is_bulky: bool) -> None:
        super().__init__()
        self._rule, self._is_bulky = rule, is_bulky
        self._helpers: dict[Helper, tuple[Helper, int]] = {}
        self._changed_calls = 0

    def statement(self, node: Statement) -> list[Statement]:
        before = self._changed_calls
        (copy,) = super().statement(node)
        if isinstance(copy, For) and self._is_bulky and self._changed_calls > before:
            copy.unroll = 1
        return [copy]

    def value(self, node: Expr) -> Expr:
        copy = super().value(node)
        if isinstance(copy, Call) and isinstance(copy.function, Helper):
            return replace(copy, function=self._helper(copy.function))
        result = self._rule(copy)
        self._changed_calls += isinstance(copy, Call) and result is not copy
        return result

    def _helper(self, helper: Helper) -> Helper:
        """The helper's one copy. Each call of it counts as the calls that changed in it."""
        if helper not in self._helpers:
            before = self._changed_calls
            copy = replace(helper, body=self.block(helper.body))
            self._helpers[helper] = copy, self._changed_calls - before
        copy, changed = self._helpers[helper]
        self._changed_calls += changed
        return copy
