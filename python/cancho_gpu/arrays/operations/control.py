"""Conditionals, loops, and calls of hand-written kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cancho_gpu.arrays import bodies, trees
from cancho_gpu.arrays.array import Array, Axes, Operand, as_array, axis_name, is_number, with_axes
from cancho_gpu.arrays.custom_call import call
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.kernel_files import Linkage
from cancho_gpu.arrays.lengths import Length, as_index, shown
from cancho_gpu.arrays.operations.elementwise import select
from cancho_gpu.arrays.operations.indexing import as_indices
from cancho_gpu.arrays.operations.shaping import fixed_int
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import maximum
from cancho_gpu.ir.packed import PACKED
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.types import BOOL, DType
from cancho_gpu.program import Kernel, Program
from cancho_gpu.runtime.tensors.tensor import axis_names

_MOST_UNROLLED = 64  # turns of a bounded loop, which then fuse with each other


def _array_or_none(leaf: Operand | None) -> Array | None:
    return None if leaf is None else as_array(leaf)


def _arrays(tree: Any) -> list[Array]:
    return [leaf for leaf in trees.leaves(tree) if leaf is not None]


def _nodes(tree: Any) -> list[Node]:
    return [array._node for array in _arrays(tree)]


def _with_nodes(tree: Any, nodes: Sequence[Node], *new_axes: str) -> Any:
    """The tree with other nodes behind its arrays, which have `new_axes` in front."""
    rest = iter(nodes)
    return trees.tree_map(
        lambda x: None if x is None else Array(next(rest), [*new_axes, *x.axes]), tree
    )


def _condition(value: Operand) -> Array:
    if (test := as_array(value))._node.types[0] != (BOOL, ()):
        raise Refusal("type", f"a condition is one bool, not {test}")
    return test


def _matching_leaves(first: Any, second: Any, what: str) -> list[Array]:
    """The leaves of `second`, each transposed to match its counterpart in `first`."""
    if trees.structure(first) != trees.structure(second):
        raise Refusal("carry", f"{what} must be alike, but are {first} and {second}")
    matched = []
    for a, leaf in zip(trees.leaves(first), trees.leaves(second), strict=True):
        if a is None or leaf is None:
            if a is not leaf:
                raise Refusal("carry", f"{what} must be alike, but are {a} and {leaf}")
            continue
        b = as_array(leaf, a._node.dtype)
        if (a._node.dtype, a._lengths) != (b._node.dtype, b._lengths):
            raise Refusal("carry", f"{what} must be alike, but are {a} and {b}")
        matched.append(with_axes(b, a.axes))
    return matched


def cond(
    pred: Operand, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any
) -> Any:
    """Runs one of two functions on the operands, as StableHLO's `if`"""
    return _switch(select(_condition(pred), 0, 1), [on_true, on_false], operands)


def case(index: Operand, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """Runs one of several functions, by number. One out of range takes the last"""
    if not branches:
        raise Refusal("usage", "`case` needs a branch")
    chosen = as_array(len(branches) - 1)
    for number in range(len(branches) - 1):
        chosen = select(_condition(as_array(index) == number), number, chosen)
    return _switch(chosen, branches, operands)


def _switch(
    index: Array,
    branches: Sequence[Callable[..., Any]],
    operands: Sequence[Any],
    *,
    speculates: bool = False,
) -> Any:
    traced: list[Any] = []  # the first branch's results, which the others' must be like

    def nodes_of(branch: Callable[..., Any]) -> list[Node]:
        results = branch(*operands)
        if not traced:
            traced.append(results := trees.tree_map(_array_or_none, results))
        return _nodes(_matching_leaves(traced[0], results, "the branches"))

    functions = [functools.partial(nodes_of, branch) for branch in branches]
    nodes = bodies.switch(index._node, functions, speculates)
    return _with_nodes(traced[0], nodes)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any = None,
    axis: str = "t",
    length: int | Length | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Repeats `state, y = step(state, x)` for each slice of `xs` along `axis`, or `length` times.
    It gives the last state, and the ys along `axis`. The step is compiled once"""
    state, xs = (trees.tree_map(_array_or_none, tree) for tree in (state, xs))
    scanned = [with_axes(x, [x._checked_axis(axis), *x._axes_except(axis)]) for x in _arrays(xs)]
    lengths = [x._node.shape[0] for x in scanned] + ([] if length is None else [as_index(length)])
    if not lengths:
        raise Refusal("usage", "`scan` needs arrays to go through, or a `length`")
    if len(set(lengths)) > 1:
        found = " and ".join(dict.fromkeys(map(shown, lengths)))
        raise Refusal("axis", f"the axis `{axis}` of a scan has the lengths {found}")
    if lengths[0].interval[1] < 0:
        raise Refusal("shape", f"a scan cannot have the length {length}")
    traced = []  # the step's y

    def on_nodes(carries: Sequence[Node], slices: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        sliced = (Array(node, x.axes[1:]) for node, x in zip(slices, scanned, strict=True))
        x = trees.tree_map(lambda leaf: None if leaf is None else next(sliced), xs)
        both = step(_with_nodes(state, carries), x)
        if not isinstance(both, tuple | list) or len(both) != 2:
            message = f"a scan's step gives the pair (state, y), not {both!r:.60}"
            raise Refusal("usage", message, notes=["help: y may be None"])
        traced.append(trees.tree_map(_array_or_none, both[1]))
        return _nodes(_matching_leaves(state, both[0], "a loop's states")), _nodes(traced[0])

    lasts, stacks = bodies.scan(on_nodes, _nodes(state), _nodes(scanned), lengths[0], bool(reverse))
    return _with_nodes(state, lasts), _with_nodes(traced[0], stacks, axis_name(axis))


def fori_loop(start: Operand, stop: Operand, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """Repeats `state = body(i, state)` for i from `start` up to `stop`. It is a `scan`, unless a
    bound is an array"""

    def turn(both: tuple[Array, Any]) -> tuple[Array, Any]:
        return both[0] + 1, body(*both)

    if not (is_number(start) and is_number(stop)):
        first, last = as_indices(start), as_indices(stop)
        return while_loop(lambda both: both[0] < last, turn, (first, state))[1]
    length = Length(maximum(as_index(stop) - as_index(start), 0))
    return scan(lambda both, _: (turn(both), None), (start, state), length=length)[0][1]


def while_loop(
    condition: Callable[[Any], Operand],
    body: Callable[[Any], Any],
    state: Any,
    most: int | None = None,
) -> Any:
    """Repeats `body` while `condition` holds. With `most`, it takes just so many turns, and the
    spare ones change nothing: then the host reads no condition"""
    state = trees.tree_map(_array_or_none, state)

    def iterate(before: Any) -> Any:
        after = _matching_leaves(before, body(before), "a loop's states")
        return _with_nodes(before, _nodes(after))

    def if_it_holds(before: Any) -> Any:
        index = select(_condition(condition(before)), 0, 1)
        return _switch(index, [iterate, lambda same: same], [before], speculates=True)

    if most is not None:
        if fixed_int("`most`", most, 0) > _MOST_UNROLLED:
            return fori_loop(0, most, lambda _, before: if_it_holds(before), state)
        for _ in range(most):
            state = if_it_holds(state)
        return state
    loop = next(bodies.loop_ids)
    # The condition is carried too, ahead of the state.
    initial = _nodes([_condition(condition(state)), state])
    carries = [make("carry", loop=loop, dtype=x.dtype, shape=x.shape) for x in initial]
    after = iterate(_with_nodes(state, carries[1:]))
    nexts = _nodes([_condition(condition(after)), after])
    node = make("loop", *initial, *carries, *nexts, loop=loop)
    return _with_nodes(state, [make("result", node, which=n) for n in range(1, len(initial))])


def custom_call(
    kernel: Kernel | Program,
    /,
    *arrays: Array,
    axes: Axes | Sequence[Axes] | None = None,
    **values: Any,
) -> Any:
    """Runs a `.chx` kernel. `axes` names each result's; by default they are those of an
    operand of its shape"""
    if not isinstance(kernel, Kernel | Program):
        raise Refusal("usage", f"`custom_call` takes a kernel or a program, not {kernel!r:.40}")
    operands = [as_array(x) for x in arrays]
    template = kernel._template
    nodes = [_packed(x._node) or x._node for x in operands]
    given = {name: values.pop(name) for name in list(values) if name in template.dyn_names}
    if isinstance(kernel, Program):
        kernel = Kernel(template, template.infer_constants([*map(_array_type, nodes)], values))
    else:
        given |= values
    reals = {size.name.text for size in template.algo.dyn if size.is_real}
    constants = [(n, str(v) if isinstance(v, DType) else v) for n, v in kernel._constants.items()]
    dyn_values = {
        name: value if name in reals else as_index(value) for name, value in given.items()
    }
    text, linkage = template.module.source.text, Linkage.of(template, kernel._tiles)
    results = call(text, *nodes, constants=constants, given=dyn_values, linkage=linkage)
    names: Sequence[Any] = [axes] if len(results) == 1 else axes or [None] * len(results)
    if len(names) != len(results) or isinstance(names, str):
        raise Refusal("axis", f"`axes` must have an entry for each of {len(results)} results")
    named = [
        _with_result_axes(node, each, operands) for node, each in zip(results, names, strict=True)
    ]
    return named[0] if len(named) == 1 else tuple(named)


def _packed(node: Node) -> Node | None:
    """The constant behind a node that stands for packed weights, which a kernel takes as is."""
    behind = node.operands[0] if node.attrs.get("function") == "copy" else node
    return behind if isinstance(behind.attrs.get("values"), Packed) else None


def _array_type(node: Node) -> tuple[DType, tuple[int | None, ...]]:
    dtype = PACKED[node.attrs["values"].dtype] if _packed(node) else node.dtype
    return dtype, tuple(n.offset if n.is_constant else None for n in node.shape)


def _with_result_axes(node: Node, axes: Axes | None, operands: Sequence[Array]) -> Array:
    """Names a result's axes: by `axes`, or else after the first operand of its shape."""
    candidates = (x.axes for x in operands if x._node.shape == node.shape)
    names = next(candidates, None) if axes is None else axis_names(axes)
    if names is None or len(names) != len(node.shape):
        raise Refusal(
            "axis", f"a result of the kernel has {len(node.shape)} axes; name them in `axes`"
        )
    return Array(node, names)
