"""How a function on arrays gives its own derivative, in place of that of the operations in it.

Where no derivative is being taken, these wrappers only call the function.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.array import Array, as_array, map_op
from cancho_gpu.arrays.graph import Node, next_serial, topological_order
from cancho_gpu.arrays.marks import (
    SiteParts,
    differentiating,
    is_differentiating,
    results_of,
    variable,
)
from cancho_gpu.diagnostics import Refusal

P = ParamSpec("P")
T = TypeVar("T")
Partial = Callable[..., Any]


@dataclass(frozen=True)
class OwnDerivative:
    """A function's own rule, with the arguments and the result of one call.

    Only the structure, the axes and the options of those two count: the nodes are the site's.
    """

    name: str
    arguments: Sequence[Any]
    result: Any
    backward: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    partials: Sequence[Partial | None] = ()


def arrays_in(tree: Any) -> list[Array]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Array)]


def with_nodes(tree: Any, nodes: Sequence[Node | None]) -> Any:
    """The tree with other nodes behind its arrays, or None. Its other leaves stay."""
    remaining = iter(nodes)

    def replaced(leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        return None if (node := next(remaining)) is None else Array(node, leaf.axes)

    return trees.tree_map(replaced, tree)


def nodes_in(tree: Any) -> list[Node]:
    return [array._node for array in arrays_in(tree)]


def custom_vjp(function: Callable[P, T], backward: Callable[..., Any]) -> Callable[P, T]:
    """Gives a function its own gradient: `backward(cotangent, result, *arguments)` returns one for
    each argument."""
    if not (callable(function) and callable(backward)):
        raise Refusal("usage", "`custom_vjp` takes a function, and another for its gradient")
    return _with_rule(function, backward=backward)


def differentiated_as(function: Callable[P, T], reference: Callable[..., Any]) -> Callable[P, T]:
    """Gives a function the derivatives of `reference`, a plainer way to the same results."""
    return _with_rule(function, reference=reference)


def elementwise_derivative(*partials: Partial | None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates an elementwise function with a `partial(g, result, *arguments)` for each argument,
    which is g times the derivative. It gets floats widened, and numbers as they were passed."""
    return functools.partial(_with_rule, partials=partials)


def stop_gradient(x: T) -> T:
    """The same array, or tree of them, which derivatives take for a constant."""
    if not is_differentiating.get():
        return x
    site = SiteParts((), (), nodes_in(x)).node(OwnDerivative("stop_gradient", (), x))
    stopped: T = with_nodes(x, results_of(site))
    return stopped


def is_zero(x: Array) -> bool:
    """Whether x is known to be all zeros, as the cotangent of a result that nothing used is."""
    node = x._node
    behind = node.operands[0] if node.op == "view" and len(node.operands) == 1 else node
    return behind.op == "number" and behind.attrs["value"] == 0


def unless_zero(g: Array, product: Array) -> Array:
    """A product of the derivative g, with zero in place of the NaN from 0 * inf or 0 * NaN.

    Only NaNs are replaced, so that elsewhere the product is still linear in g at second order.
    """
    is_void = (product != product) & (g == 0)
    return map_op("where", is_void, as_array(0, product._node.dtype), product)


def _with_rule(function: Callable[P, T], **rule: Any) -> Callable[P, T]:
    signature = inspect.signature(function)
    name = getattr(function, "__name__", "function").strip("_")

    @functools.wraps(function, updated=())
    def with_rule(*args: P.args, **keywords: P.kwargs) -> T:
        if not is_differentiating.get():
            return function(*args, **keywords)
        bound = signature.bind(*args, **keywords)
        bound.apply_defaults()
        given = nodes_in(bound.args)
        # With arguments of its own, what the function captures can be told from what it takes.
        own = [variable(node) if _may_vary(node) else node for node in given]
        start = next_serial()
        with differentiating(False):
            result = function(*with_nodes(bound.args, own), **bound.kwargs)
        values = nodes_in(result)
        if not any(value.dtype.is_float for value in values):
            return result
        used = topological_order(values, lambda n: n.operands if n.serial > start else ())
        captured = [n for n in used if n.serial < start and n not in own and _may_vary(n)]
        with_options: dict[str, Any] = {
            key: functools.partial(value, **bound.kwargs) if callable(value) else value
            for key, value in rule.items()
        }
        derivative = OwnDerivative(name, bound.args, result, **with_options)
        marked: T = with_nodes(
            result, results_of(SiteParts(given, captured, values).node(derivative))
        )
        return marked

    return with_rule


def _may_vary(node: Node) -> bool:
    """Whether a node holds floats that are not plainly constants."""
    behind = node.operands[0] if node.op == "map" and len(node.operands) == 1 else node
    return node.dtype.is_float and behind.op not in ("number", "constant")
