"""`cg.vectorize`: a Python function of numbers as an operation over arrays."""

from __future__ import annotations

import enum
import functools
import inspect
import typing
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, overload

import numpy as np

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.array import Array, as_array, broadcast_together, captured, map_op
from cancho_gpu.arrays.custom_call import call
from cancho_gpu.arrays.derivatives import custom_vjp, is_zero
from cancho_gpu.arrays.faults import FaultTable
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.jit import jit
from cancho_gpu.arrays.lengths import Length, volume
from cancho_gpu.arrays.static_arguments import layout_key
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Index, index
from cancho_gpu.ir.types import BOOL, I32
from cancho_gpu.runtime.calls.array_specs import describe
from cancho_gpu.scalar.calls import LateFindings, StartAgain
from cancho_gpu.scalar.kernels import ScalarKernel
from cancho_gpu.scalar.library import ComplexNumber
from cancho_gpu.scalar.paths import LanePath
from cancho_gpu.scalar.registers import Code, LaneRegister, Operand
from cancho_gpu.scalar.repetition import ScalarLimits
from cancho_gpu.scalar.statements import PythonTranslator
from cancho_gpu.scalar.tangents import Tangents
from cancho_gpu.scalar.values import (
    AnyList,
    EnumMember,
    Value,
    described,
    is_number,
)

_MOST = ScalarLimits(depth=10_000, turns=1_000_000_000)


@overload
def vectorize(
    function: Callable[..., Any], /, *, depth: int = ..., turns: int = ...
) -> Vectorized: ...


@overload
def vectorize(
    *, depth: int = ..., turns: int = ...
) -> Callable[[Callable[..., Any]], Vectorized]: ...


def vectorize(
    function: Callable[..., Any] | None = None, /, *, depth: int = 64, turns: int = 1_000_000
) -> Any:
    """Makes a Python function of numbers into an operation over arrays, by compiling its source.

    Recursion may go `depth` calls deep. An element may take `turns` of loops and recursive calls.
    """
    limits = ScalarLimits(depth, turns)
    for name, value, most in zip(limits._fields, limits, _MOST, strict=True):
        if type(value) is not int or not 1 <= value <= most:
            raise Refusal(
                "usage", f"`{name}` is a whole number from 1 to {most:,}, not {value!r:.40}"
            )
    decorate = functools.partial(Vectorized, limits=limits)
    return decorate if function is None else decorate(function)


class Vectorized:
    """A function under `cg.vectorize`. On numbers it is the plain Python function."""

    def __init__(self, function: Callable[..., Any], limits: ScalarLimits) -> None:
        own = inspect.unwrap(function, stop=lambda each: isinstance(each, FunctionType))
        if not isinstance(own, FunctionType):
            notes = ["help: wrap it in one, as `lambda x: math.sin(x)`"]
            message = f"`vectorize` takes a Python function, not {function!r:.40}"
            raise Refusal("usage", message, notes=notes)
        functools.update_wrapper(self, own)
        self._function, self._limits = own, limits
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def __repr__(self) -> str:
        return f"<vectorize {self._function.__name__}{inspect.signature(self._function)}>"

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        leaves = trees.leaves((args, keywords))
        if not any(map(_is_array, leaves)):
            return self._function(*args, **keywords)
        if captured.get() is None:
            return self._run((args, keywords))
        bound = inspect.signature(self._function).bind(*args, **keywords)
        arrays = [as_array(x) for x in trees.leaves(bound.arguments) if _is_array(x)]
        return _Application(self._function, self._limits, bound).on(*arrays)

    def _run(self, given: Any) -> Any:
        """A call outside `cg.jit`. Arrays without names for their axes broadcast as NumPy's."""
        specs = [describe(x) for x in trees.leaves(given)]
        shapes = [spec.shape for spec in specs if spec and spec.shape and spec.axes is None]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise Refusal("shape", f"the shapes {shapes} do not broadcast together") from None
        unnamed, others = {}, {}
        for n, (x, spec) in enumerate(zip(trees.leaves(given), specs, strict=True)):
            if spec and spec.shape and spec.axes is None:
                unnamed[n] = x if spec.shape == shape else np.broadcast_to(x, shape)
            else:
                others[n] = x
        if (key := (layout_key(given), len(shape))) not in self._programs:
            axes = " ".join(f"axis{n}?" for n in range(len(shape)))
            self._programs[key] = jit(self._as_program(given), arrays=axes)
        return self._programs[key](unnamed, others)

    def _as_program(self, given: Any) -> Callable[..., Any]:
        """A function of the leaves, by their positions, of arguments laid out like these."""
        layout = trees.tree_map(lambda _: None, given)

        def program(arrays: dict[int, Any], numbers: dict[int, Any]) -> Any:
            leaves = (x for _, x in sorted((arrays | numbers).items()))
            args, keywords = trees.unflatten_tree(layout, leaves)
            return self(*args, **keywords)

        # It goes by the function's name and code, in profiles and in the count of its recordings.
        vars(program)["__signature__"] = inspect.signature(program)
        return functools.update_wrapper(program, self._function, ["__name__"], ())


def _is_array(x: object) -> bool:
    return isinstance(x, Array | Length) or not (isinstance(x, np.generic) or describe(x) is None)


def _annotations(owner: object) -> dict[str, Any]:
    """The annotations that can be evaluated, which say where an array holds an enum."""
    found = {}
    scope = getattr(owner, "__globals__", None) or vars(inspect.getmodule(owner) or typing)
    for name, hint in getattr(owner, "__annotations__", {}).items():
        text = hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint
        with suppress(NameError, AttributeError, SyntaxError, TypeError):
            found[name] = eval(text, dict(scope)) if isinstance(text, str) else hint
    return found


class _Application:
    """One call of a vectorized function in a recording, whose arrays are passed to `on`."""

    def __init__(
        self, function: FunctionType, limits: ScalarLimits, bound: inspect.BoundArguments
    ) -> None:
        self._function, self._limits, self._bound = function, limits, bound
        name = function.__name__
        self._name = name if name.isascii() and name.isidentifier() else "function"
        self._out: PythonTranslator
        self._seeds: list[LaneRegister] = []
        self._result: Value = None  # a tree of operands

    def on(self, *arrays: Array) -> Any:
        def values(*own: Array) -> Any:
            code = self._translate(own)
            found = self._launch(code, trees.leaves(self._result), own)
            return trees.unflatten_tree(self._result, found)

        values.__name__ = self._name
        return custom_vjp(values, self._gradients)(*arrays)

    def _gradients(self, cotangent: Any, _: Any, *arrays: Array) -> tuple[Array | None, ...]:
        """Runs the function again, with its partial derivatives carried forward."""
        code = self._translate(arrays)
        pairs = zip(trees.leaves(cotangent), trees.leaves(self._result), strict=True)
        used = [(g, y) for g, y in pairs if g is not None and not is_zero(g)]
        gradients: list[Array | None] = []
        for seed in self._seeds:
            terms = []
            if used and seed.dtype.is_float:
                tangents = Tangents(code, seed)
                slopes = self._launch(tangents.code, [tangents.of(y) for _, y in used], arrays)
                terms = [
                    map_op("cast", g * slope, dtype=seed.dtype)
                    for (g, _), slope in zip(used, slopes, strict=True)
                ]
            gradients.append(sum(terms[1:], terms[0]) if terms else None)
        return tuple(gradients)

    def _translate(self, arrays: Sequence[Array]) -> Code:
        wide = broadcast_together(*arrays)
        operands = [each if x.axes else x for x, each in zip(arrays, wide, strict=True)]
        findings = LateFindings()
        while True:
            self._out = out = PythonTranslator(
                [x._node.dtype for x in arrays], self._limits, findings
            )
            self._seeds = [out.load(x) for x in operands]
            with suppress(StartAgain):
                if not out.follow(LanePath(out.emit(BOOL, "inside"), {}), self._call):
                    notes = ["help: the type of its result is that of what it returns"]
                    raise Refusal("type", f"`{self._name}` never returns", out.entry, notes=notes)
                return out.prologue + out.code

    def _call(self) -> None:
        out, hints, seeds = self._out, _annotations(self._function), iter(self._seeds)
        function = out.lift(self._function)
        out.entry = out.span = function.definition.file.span(function.definition.node, None)
        given = {
            name: self._argument(x, hints.get(name), seeds)
            for name, x in self._bound.arguments.items()
        }
        bound = inspect.BoundArguments(self._bound.signature, given)
        self._result = self._operands(out.call(function, bound.args, bound.kwargs))

    def _argument(self, x: Any, hint: Any, seeds: Iterator[LaneRegister]) -> Value:
        out = self._out
        if _is_array(x):
            is_enum = isinstance(hint, enum.EnumType) and not issubclass(hint, enum.IntFlag)
            return out.member(hint, next(seeds), by_code=True) if is_enum else next(seeds)
        if isinstance(x, dict):
            return {key: self._argument(each, None, seeds) for key, each in x.items()}
        if not isinstance(x, tuple | list):
            return out.lift(x)
        hints = [each for each in typing.get_args(hint) if each is not ...]
        if fields := getattr(x, "_fields", None):
            hints = [*map(_annotations(type(x)).get, fields)]
        hints += (hints[-1:] or [None]) * len(x)
        parts = [self._argument(*pair, seeds) for pair in zip(x, hints, strict=False)]
        return getattr(x, "_make", tuple)(parts)

    def _operands(self, result: Value) -> Value:
        """A result as a tree of operands."""
        out = self._out
        if isinstance(result, AnyList):
            return [self._operands(item) for item in out.items(result)]
        if isinstance(result, tuple):
            kind = tuple if isinstance(result, ComplexNumber) else type(result)
            return tuple.__new__(kind, map(self._operands, result))
        if isinstance(result, EnumMember):
            return out.operand(result.code, I32)
        if not is_number(result):
            notes = ["help: return numbers, enums, or tuples of them"]
            message = f"`{self._name}` returns {described(result)}"
            raise Refusal("type", message, out.entry, notes=notes)
        return out.operand(result, out.merged_type(result, result).dtype)

    def _launch(
        self, code: Code, results: Sequence[Operand], arrays: Sequence[Array]
    ) -> list[Array]:
        out, like = self._out, broadcast_together(*arrays)[0]
        if not results:
            raise Refusal("type", f"`{self._name}` returns no number", out.entry)
        text = ScalarKernel(self._name, out, code, results).text()
        shape = like._node.shape
        given: dict[str, Index] = {"n": volume(shape)}
        faults = FaultTable(tuple(out.sites), like.axes, shape) if out.sites else None
        if faults:
            given["tag"] = index(faults.tag)
        flat = [_reshaped(x._node, (volume(x._node.shape),)) for x in out.inputs.values()]
        nodes = call(text, *flat, given=given, faults=faults)
        return [Array(_reshaped(node, shape), like.axes) for node in nodes[: len(results)]]


def _reshaped(node: Node, shape: tuple[Index, ...]) -> Node:
    return node if node.shape == shape else make("reshape", node, shape=shape)
