"""The array graph: a few primitives that every operation comes down to, and a rule for each.

A rule checks a node's operands and attributes, and gives its type. Axes have no names here. Saved
programs store the names of the primitives and of their attributes, so those cannot change.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cancho_gpu.arrays.lengths import Lengths, volume
from cancho_gpu.arrays.origins import Origin, users_line
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.elementwise import ELEMENTWISE
from cancho_gpu.ir.index import SIZE_MAX, Index, index
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import BOOL, F32, F64, I32, DType, HostArray
from cancho_gpu.runtime.tensors.dlpack import element_type

COMBINERS = ("set", "add", "min", "max", "multiply")  # what a scatter can do with an update
_WHOLES = ("call", "loop", "scan", "switch", "branches")  # these are read through `result`s

next_serial = itertools.count().__next__


class ValueType(NamedTuple):
    """An array's element type and shape."""

    dtype: DType
    shape: Lengths


@dataclass(eq=False)
class Node:
    """One application of a primitive. `make` builds them."""

    op: str  # a key of `RULES`
    operands: tuple[Node, ...]
    attrs: Mapping[str, Any]  # the keyword arguments of its rule
    types: tuple[ValueType, ...]  # one, unless it is read through `result`s
    preconditions: tuple[Precondition, ...] = ()  # what each call must check of its run-time sizes
    loops: frozenset[int] = frozenset()  # the ids of the loops whose carries it depends on
    origin: Origin | None = None
    serial: int = field(default_factory=next_serial, init=False)  # a later node has a greater one

    @property
    def dtype(self) -> DType:
        return self.types[0].dtype

    @property
    def shape(self) -> Lengths:
        return self.types[0].shape

    @property
    def arrays(self) -> tuple[Node, ...]:
        """The operands that are data: all of them, apart from a reduction's body."""
        return self.operands[: len(self.operands) // 2] if self.op == "reduce" else self.operands

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


Rule = Callable[..., ValueType | list[ValueType]]
RULES: dict[str, Rule] = {}


def make(
    op: str, /, *operands: Node, preconditions: Iterable[Precondition] = (), **attrs: Any
) -> Node:
    """Builds a node, checked by the rule for `op`.

    Of the `preconditions`, one that can never hold is refused now, and one that always holds
    is left out.
    """
    types = RULES[op](*operands, **attrs)
    types = [types] if isinstance(types, ValueType) else types
    lengths = [length for kind in types for length in kind.shape]
    preconditions = [
        *preconditions,
        *(Precondition("no length is negative", length) for length in lengths),
    ]
    for need in preconditions:
        require(need.slack.interval[1] >= 0, f"it must be that {need.text}")
    require(all(n.interval[0] <= SIZE_MAX for n in lengths), f"a length is at most {SIZE_MAX}")
    require(
        op == "result" or all(o.op not in _WHOLES for o in operands), "a whole call is no array"
    )
    unproved = tuple(dict.fromkeys(need for need in preconditions if need.slack.interval[0] < 0))
    return Node(
        op, operands, attrs, tuple(types), unproved, _loops_of(op, operands, attrs), users_line()
    )


def with_operands(node: Node, operands: Sequence[Node], changes: Mapping[str, Any]) -> Node:
    """A new node like `node`, over other operands of the same types, with `changes` to `attrs`."""
    attrs = {**node.attrs, **changes}
    loops = _loops_of(node.op, operands, attrs)
    return replace(node, operands=tuple(operands), attrs=attrs, loops=loops)


def _loops_of(op: str, operands: Sequence[Node], attrs: Mapping[str, Any]) -> frozenset[int]:
    loops = frozenset[int]().union(*(operand.loops for operand in operands))
    if op == "carry":
        return loops | {attrs["loop"]}
    return loops - {attrs["loop"]} if op == "loop" else loops


def zeros(kind: ValueType) -> Node:
    zero = make("number", value=0.0 if kind.dtype.is_float else 0, dtype=kind.dtype)
    return make("view", zero, shape=kind.shape, steps=(), starts=())


def topological_order(
    roots: Iterable[Node], sources: Callable[[Node], Sequence[Node]]
) -> list[Node]:
    """A topological order of `roots` and all that they depend on, each after its `sources`."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((source, False) for source in reversed(sources(node)))]
    return list(done)


def rule(function: Rule) -> Rule:
    """Registers a function as the rule of the primitive that it is named after."""
    RULES[function.__name__.strip("_")] = function
    return function


def require(condition: object, message: str, rule: str = "shape") -> None:
    if not condition:
        raise Refusal(rule, message)


@rule
def _input(*, position: int, dtype: DType, shape: Lengths) -> ValueType:
    """The program's argument number `position`."""
    return ValueType(dtype, shape)


@rule
def _constant(*, values: HostArray | Packed, device: str | None = None) -> ValueType:
    """An array that the program keeps. `device` is where a captured tensor lives."""
    dtype = F32 if isinstance(values, Packed) else element_type(values.dtype)
    return ValueType(dtype, tuple(map(index, values.shape)))


@rule
def _number(*, value: float, dtype: DType) -> ValueType:
    low, high = (0, 1) if dtype is BOOL else (dtype.lowest, dtype.highest)
    fits = (
        isinstance(value, float) if dtype.is_float else type(value) is int and low <= value <= high
    )
    require(fits, f"{value!r:.40} is not a value of {dtype}", "type")
    return ValueType(dtype, ())


@rule
def _length(*, value: Index) -> ValueType:
    """A length, which may be known only at run time, as an i32 number."""
    require(isinstance(value, Index), "a length is a whole number")
    return ValueType(I32, ())


@rule
def _iota(*, length: Index) -> ValueType:
    return ValueType(I32, (length,))


@rule
def _map(*operands: Node, function: str, dtype: DType | None = None) -> ValueType:
    """An elementwise operation of the language, or `copy`. An operand of rank 0 broadcasts."""
    shape = max((operand.shape for operand in operands), key=len)
    last = operands[-1].dtype
    require(all(operand.shape in (shape, ()) for operand in operands), "the shapes differ")
    if function in ("cast", "bitcast", "copy"):
        dtype = dtype or last
        if function == "bitcast":
            fits = dtype.size == last.size and BOOL not in (dtype, last)
        else:
            fits = function == "cast" or dtype is last
        require(len(operands) == 1 and fits, f"{last} cannot be read as {dtype}", "type")
        return ValueType(dtype, shape)
    if function == "where":
        test, a, _ = operands
        require(
            test.dtype is BOOL and a.dtype is last, "a choice needs bool, and two alike", "type"
        )
        return ValueType(last, shape)
    op = ELEMENTWISE[function]
    require(len(operands) == op.arity and operands[0].dtype is last, "the types differ", "type")
    is_taken = op.takes.admits(F32 if last.is_storage_only else last)
    require(is_taken, f"it takes {op.takes}, not {last}", "type")
    return ValueType(BOOL if op.compares else last, shape)


@rule
def _view(
    x: Node,
    *fill: Node,
    shape: Lengths,
    steps: Sequence[Sequence[int]],
    starts: Lengths,
) -> ValueType:
    """A strided view: element `at` is x's `starts + steps · at`, or `fill` if that is outside."""
    has_ranks = len(steps) == len(starts) == len(x.shape)
    is_matrix = all(len(row) == len(shape) and all(type(n) is int for n in row) for row in steps)
    require(has_ranks and is_matrix, "the ranks differ")
    require(
        [f.types[0] for f in fill] in ([], [(x.dtype, ())]), "the padding is one value of x's type"
    )
    return ValueType(x.dtype, shape)


@rule
def _reshape(x: Node, *, shape: Lengths) -> ValueType:
    require(
        not (gap := volume(shape) - volume(x.shape)).is_constant or gap == 0, "the sizes differ"
    )
    return ValueType(x.dtype, shape)


@rule
def _parameter(*, position: int, dtype: DType) -> ValueType:
    """A parameter of a reduction's body. Positions count the left values, and then the right."""
    return ValueType(dtype, ())


@rule
def _reduce(*operands: Node, count: int, inits: Sequence[float], which: int) -> ValueType:
    """Reduces the last `count` axes of several arrays together, and gives result `which`.

    The operands are the arrays, and then the body's result for each. `inits` are the identities.
    """
    arrays, bodies = operands[: len(inits)], operands[len(inits) :]
    shape = arrays[0].shape
    require(0 < count <= len(shape), "there are not so many axes")
    for array, body, init in zip(arrays, bodies, inits, strict=True):
        require(array.shape == shape, "the shapes differ")
        require(body.types[0] == (array.dtype, ()), f"the body must give one {array.dtype}", "type")
        _number(value=init, dtype=array.dtype)
    for node in topological_order(bodies, lambda node: node.operands):
        require(
            node.op in ("map", "number", "parameter", "marked", "site"),
            "a body may use only its arguments and numbers",
        )
        if node.op == "parameter":
            require(
                node.dtype is (arrays * 2)[node.attrs["position"]].dtype, "the types differ", "type"
            )
    return ValueType(arrays[which].dtype, shape[:-count])


@rule
def _dot(a: Node, b: Node, *, batch: int, depth: int) -> ValueType:
    """A batched product. Each operand has `batch` shared axes first and `depth` summed last."""
    require(a.dtype.is_float and b.dtype.is_float, "a product is of floats", "type")
    require(batch >= 0 and 0 < depth <= min(len(a.shape), len(b.shape)) - batch, "the ranks differ")
    require(
        a.shape[:batch] + a.shape[-depth:] == b.shape[:batch] + b.shape[-depth:],
        "the shapes differ",
    )
    dtype = F64 if F64 in (a.dtype, b.dtype) else F32
    return ValueType(dtype, a.shape[:-depth] + b.shape[batch:-depth])


@rule
def _gather(
    x: Node,
    *indices: Node,
    shape: Lengths,
    along: Sequence[int | None],
    picked: Sequence[int],
    places: Sequence[Sequence[int]],
) -> ValueType:
    """Reads x at positions that other arrays hold.

    Axis `n` of x is read at the result's coordinate on axis `along[n]`, or at 0 for None. To that,
    `indices[i]` adds its value on axis `picked[i]`, clamped to fit. `places[i]` has the result's
    axis for each axis of `indices[i]`.
    """
    _require_places(x, indices, shape, along, picked, places)
    require(all(x.shape[axis] != 0 for axis in picked), "nothing can be picked from an empty axis")
    return ValueType(x.dtype, shape)


@rule
def _scatter(
    x: Node,
    updates: Node,
    *indices: Node,
    along: Sequence[int | None],
    picked: Sequence[int],
    places: Sequence[Sequence[int]],
    combine: str,
    clamps: bool,
) -> ValueType:
    """x, with each update combined into the element that a `gather` of its shape would read.

    The updates apply in row-major order. Unless it `clamps`, one is dropped where the `gather`
    would have had to clamp an index.
    """
    _require_places(x, indices, updates.shape, along, picked, places)
    require(updates.dtype is x.dtype and isinstance(clamps, bool), "the types differ", "type")
    require(combine in COMBINERS, f"there is no way to combine called {combine!r:.40}", "usage")
    require(x.dtype is not BOOL or combine == "set", f"`{combine}` takes numbers, not bool", "type")
    return x.types[0]


def _require_places(
    x: Node,
    indices: Sequence[Node],
    shape: Lengths,
    along: Sequence[int | None],
    picked: Sequence[int],
    places: Sequence[Sequence[int]],
) -> None:
    has_ranks = len(along) == len(x.shape) and set(along) <= {None, *range(len(shape))}
    require(has_ranks and set(picked) <= set(range(len(x.shape))), "the ranks differ")
    for array, _, place in zip(indices, picked, places, strict=True):
        require(array.dtype is I32, "indices are i32", "type")
        require(array.shape == tuple(shape[at] for at in place), "the shapes differ")


@rule
def _carry(*, loop: int, dtype: DType, shape: Lengths) -> ValueType:
    """The value of one variable of a loop's state, at the start of an iteration."""
    return ValueType(dtype, shape)


@rule
def _loop(*operands: Node, loop: int) -> list[ValueType]:
    """A while loop, which goes on while its first carry is true.

    The operands come in three equal groups: initial values, carries, and next values.
    """
    initial, carries, nexts = loop_operands(operands)
    for start, carry, following in zip(initial, carries, nexts, strict=True):
        require(carry.op == "carry" and carry.attrs["loop"] == loop not in start.loops, "no carry")
        require(
            start.types == carry.types == following.types, "a loop must keep its types", "carry"
        )
    require(carries[0].types[0] == (BOOL, ()), "a loop's condition is one bool", "type")
    return [carry.types[0] for carry in carries]


@rule
def _result(whole: Node, *, which: int) -> ValueType:
    """Result number `which` of a call, a loop or a switch."""
    require(whole.op in _WHOLES and which >= 0, "only a call, a loop or a switch has results")
    return whole.types[which]


def loop_operands(nodes: Sequence[Node]) -> list[Sequence[Node]]:
    """Splits a loop's operands into its initial values, carries and next values."""
    return [nodes[len(nodes) * n // 3 : len(nodes) * (n + 1) // 3] for n in range(3)]


def source_of(node: Node, coords: Sequence[Index]) -> tuple[Index, ...]:
    """The coordinates at which a view reads its operand, for the view's own `coords`."""
    return tuple(
        functools.reduce(Index.__add__, map(Index.__mul__, coords, steps), start)
        for steps, start in zip(node.attrs["steps"], node.attrs["starts"], strict=True)
    )


def fastest_axis(node: Node) -> int | None:
    """The axis of a node along which the array behind it is closest to contiguous in memory.

    It follows maps and views back to their operand of highest rank, and brings that array's
    innermost axis forward again through the views.
    """

    def rank(operand: Node) -> int:
        return len((operand.operands[0] if operand.op == "view" else operand).shape)

    views = []
    while node.op in ("map", "view", "marked"):
        if node.op == "view":
            views.append(node)
        node = max(node.operands, key=rank)
    axis = max((n for n, length in enumerate(node.shape) if length != 1), default=None)
    for view in reversed(views):
        steps = () if axis is None else view.attrs["steps"][axis]
        moving = [n for n, step in enumerate(steps) if step and view.shape[n] != 1]
        axis = min(reversed(moving), key=lambda n: abs(steps[n]), default=None)
    return axis
