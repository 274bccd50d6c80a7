"""`cg.grad`, `cg.value_and_grad`, `cg.vjp` and `cg.jvp`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.array import Array, as_array, captured, is_number, with_axes
from cancho_gpu.arrays.autodiff import (  # noqa: F401 - they fill the table of rules
    contractions,
    indexing,
    maps,
    sites,
    structured,
    views,
    while_loops,
)
from cancho_gpu.arrays.autodiff.passes import Path
from cancho_gpu.arrays.autodiff.rules import Linear, or_zeros
from cancho_gpu.arrays.derivatives import with_nodes
from cancho_gpu.arrays.graph import Node
from cancho_gpu.arrays.jit import Jitted, _Options, operator
from cancho_gpu.arrays.marks import differentiating, variable
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.runtime.calls.array_specs import describe

Function = Callable[..., Any]


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Array) and leaf._node.dtype.is_float


def _as_variable(leaf: Any) -> Any:
    """A leaf of floats as a new variable. Any other leaf is a constant."""
    if isinstance(leaf, float) or (not isinstance(leaf, Array) and describe(leaf)):
        leaf = as_array(leaf)
    return Array(variable(leaf._node), leaf.axes) if _is_float(leaf) else leaf


def _floats_in(tree: Any) -> list[Array]:
    return list(filter(_is_float, trees.leaves(tree)))


def _like(tree: Any, nodes: Linear) -> Any:
    """A tree with `nodes` in the places of its floats, and None in those of its other leaves."""
    floats = trees.tree_map(lambda leaf: leaf if _is_float(leaf) else None, tree)
    return with_nodes(floats, or_zeros(nodes, (x._node.types[0] for x in _floats_in(tree))))


def _matched(tree: Any, given: Any, what: str) -> Linear:
    """The nodes of `given` that go with the floats of `tree`, with their axes in that order."""
    if trees.structure(tree) != trees.structure(given):
        raise Refusal("derivative", f"the {what} of {tree} must be alike, but is {given}")

    def matched(x: Array, leaf: Any) -> Node:
        other = as_array(leaf, x._node.dtype)
        if other._node.dtype is not x._node.dtype or not (
            is_number(leaf) or other._lengths == x._lengths
        ):
            raise Refusal("derivative", f"the {what} of {x} must be alike, but is {other}")
        return with_axes(other, x._lengths)._node

    pairs = zip(trees.leaves(tree), trees.leaves(given), strict=True)
    return [None if leaf is None else matched(x, leaf) for x, leaf in pairs if _is_float(x)]


class _Trace:
    """One call of a function whose derivative is wanted."""

    def __init__(self, function: Function, primals: Sequence[Any], has_aux: bool) -> None:
        if not callable(function):
            raise Refusal("usage", f"a derivative is of a function, not of {function!r:.40}")
        self.variables = trees.tree_map(_as_variable, tuple(primals))
        with differentiating():
            result = function(*self.variables)
        self.aux: tuple[Any, ...] = ()
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                message = f"with `has_aux`, the function must return a pair, not {result}"
                raise Refusal("derivative", message)
            result, self.aux = result[0], (result[1],)
        self.result = trees.tree_map(lambda x: x if x is None else as_array(x), result)
        variables, results = (_floats_in(tree) for tree in (self.variables, self.result))
        self._path = Path([x._node for x in variables], [x._node for x in results])

    def pull_back(self, cotangent: Any) -> Any:
        cotangents = _matched(self.result, cotangent, "cotangent")
        return _like(self.variables, self._path.pull_back(cotangents))

    def push_forward(self, tangents: Sequence[Any]) -> Any:
        found = self._path.push_forward(_matched(self.variables, tuple(tangents), "tangent"))
        return _like(self.result, found)


def vjp(function: Function, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `function(*primals)`, and a function from its cotangent to those of the primals."""
    if captured.get() is not None:
        trace = _Trace(function, primals, has_aux)
        return trace.result, trace.pull_back, *trace.aux
    result, *aux = _forward_pass(function, primals, has_aux)
    return result, functools.partial(_both_passes, function, primals, has_aux), *aux


@operator
def _forward_pass(function: Function, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    trace = _Trace(function, primals, has_aux)
    return trace.result, *trace.aux


@operator
def _both_passes(function: Function, primals: Sequence[Any], has_aux: bool, cotangent: Any) -> Any:
    return _Trace(function, primals, has_aux).pull_back(cotangent)


@operator
def jvp(
    function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Returns `function(*primals)`, and its derivative in the direction of `tangents`."""
    if not all(isinstance(each, tuple | list) for each in (primals, tangents)):
        raise Refusal("usage", "`jvp` takes a tuple of primals, and a tuple of their tangents")
    trace = _Trace(function, primals, has_aux)
    return trace.result, trace.push_forward(tangents), *trace.aux


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Makes a function that returns the value of `function`, one float, and its gradient with
    respect to the arguments at `argnums`."""
    return _transformed(function, argnums, has_aux, lambda value, gradient: (value, gradient))


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Makes a function that returns the gradient of `function`, which gives one float, with
    respect to the arguments at `argnums`."""

    def returned(value: Any, gradient: Any) -> Any:
        return (gradient, value[1]) if has_aux else gradient

    return _transformed(function, argnums, has_aux, returned)


def _transformed(
    function: Function, argnums: int | Sequence[int], has_aux: bool, returned: Function
) -> Function:
    if not callable(function):
        raise Refusal("usage", f"a gradient is of a function, not of {function!r:.40}")
    positions = list(argnums) if isinstance(argnums, tuple | list) else [argnums]
    if not positions or not all(type(n) is int for n in positions):
        raise Refusal("usage", f"`argnums` is a position or a tuple of them, not {argnums!r:.40}")

    @functools.wraps(function, updated=())
    def transformed(*args: Any, **keywords: Any) -> Any:
        chosen = _checked_positions(positions, len(args))

        def of_chosen(*variables: Any) -> Any:
            _require_floats(variables)
            every = dict(enumerate(args)) | dict(zip(chosen, variables, strict=True))
            return function(*every.values(), **keywords)

        trace = _Trace(of_chosen, [args[n] for n in chosen], has_aux)
        if not _is_float(trace.result) or trace.result.axes:
            notes = ["help: sum it, use `cg.vjp`, or return `(loss, more)` with `has_aux=True`"]
            message = f"a gradient is of one float, but the function returns {trace.result}"
            raise Refusal("derivative", message, notes=notes)
        gradients = trace.pull_back(1.0)
        value = (trace.result, *trace.aux) if has_aux else trace.result
        return returned(value, gradients[0] if isinstance(argnums, int) else gradients)

    if isinstance(function, Jitted):
        return Jitted(transformed, function._declared, function._options)
    return Jitted(transformed, {}, _Options())


def _checked_positions(positions: Sequence[Any], count: int) -> list[int]:
    if outside := [n for n in positions if not -count <= n < count]:
        message = f"`argnums` has {outside[0]}, but the call has {count} positional arguments"
        raise Refusal("usage", message)
    chosen = [n % count for n in positions]
    if len(set(chosen)) < len(chosen):
        raise Refusal("usage", f"`argnums` names an argument twice: {tuple(positions)}")
    return chosen


def _require_floats(variables: Any) -> None:
    for leaf in trees.leaves(variables):
        if leaf is not None and not _is_float(leaf):
            message = f"a gradient is with respect to floats, not to {leaf!r:.40}"
            raise Refusal("derivative", message, notes=["help: choose arguments with `argnums`"])
