"""Finds the syntax tree of a Python function, and the place of each of its nodes."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from cancho_gpu.diagnostics import Refusal, Source, Span

FunctionNode = ast.FunctionDef | ast.Lambda

_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)


class PythonFile:
    """A parsed file, or a notebook's cell."""

    def __init__(self, name: str, text: str) -> None:
        self.source = Source(name, text)
        self.tree = ast.parse(text)
        self._lines = text.split("\n")
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self._lines)]

    def span(self, node: ast.stmt | ast.expr | ast.pattern, call: Span | None) -> Span:
        """The span of a node's first line. Python counts its columns in bytes."""
        line, start = self._lines[node.lineno - 1].encode(), self._starts[node.lineno - 1]
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        first, last = (start + len(line[:at].decode()) for at in (node.col_offset, end))
        return Span(self.source, first, last, call)

    @functools.cached_property
    def fingerprints(self) -> set[object]:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        module = compile(self.tree, self.source.name, "exec", flags, dont_inherit=True)
        return set(map(_fingerprint, _within(module)))


class FunctionSource(NamedTuple):
    """A `def` or a `lambda`, and the file that it is in."""

    node: FunctionNode
    file: PythonFile


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _fingerprint(code: CodeType) -> object:
    """What an edit to a function's text is likely to change, whatever flags it is compiled with."""
    numbers = {repr(x) for each in _within(code) for x in each.co_consts if type(x) in (int, float)}
    return code.co_name, code.co_firstlineno, code.co_varnames, frozenset(numbers)


_parsed = functools.lru_cache(64)(PythonFile)


def definition_of(function: FunctionType) -> FunctionSource:
    """The source of a function, which must still be what Python compiled."""
    code = function.__code__
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Refusal("usage", f"`{code.co_name}` is `async`", notes=["help: use a plain `def`"])
    if not (text := "".join(linecache.getlines(code.co_filename, function.__globals__))):
        message = f"the source of `{code.co_name}` cannot be read from {code.co_filename}"
        raise Refusal("usage", message, notes=["help: define it in a file or a notebook's cell"])
    try:
        file = _parsed(code.co_filename, text)
        found = [node for node in ast.walk(file.tree) if _is_source_of(node, code)]
    except SyntaxError:
        found = []
    # pytest rewrites the functions that have an `assert`.
    is_rewritten = any(isinstance(x, ast.Assert) for node in found for x in ast.walk(node))
    if not found or not (is_rewritten or _fingerprint(code) in file.fingerprints):
        message = f"{code.co_filename} has changed since `{code.co_name}` was defined"
        raise Refusal("usage", message, notes=["help: import it again"])
    innermost = found[-1]
    assert isinstance(innermost, FunctionNode)
    return FunctionSource(innermost, file)


def _is_source_of(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or code.co_name != "<lambda>":
        return False
    # A line may have several, so the instructions must come from within this one's body.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    places = [(a or 0, b or 0, c or 0, d or 0) for a, b, c, d in code.co_positions() if d]
    is_inside = all(start <= (a, c) and (b, d) <= end for a, b, c, d in places)
    return node.lineno == code.co_firstlineno and is_inside


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes within one that bind names in its scope."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_SCOPES, ast.comprehension)):
            yield from _own_nodes(child)


@functools.lru_cache(1024)
def local_names(node: FunctionNode | ast.comprehension) -> frozenset[str]:
    names, outer = set[str | None](), set[str]()
    for each in _own_nodes(node):
        match each:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(each.id)
            case ast.arg():
                names.add(each.arg)
            case ast.FunctionDef() | ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
                names.add(each.name)
            case ast.Nonlocal() | ast.Global():
                outer.update(each.names)
    return frozenset(name for name in names if name and name not in outer)


@functools.lru_cache(1024)
def makes_closures(node: FunctionNode) -> bool:
    """Whether a function's variables may be read after it returns."""
    return any(isinstance(each, (*_SCOPES, ast.GeneratorExp)) for each in _own_nodes(node))
