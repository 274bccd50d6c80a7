"""The derivatives of the elementwise primitives.

Their Jacobians are diagonal, so one table serves both modes: an entry gives g times a partial
derivative, from g, the result y and the operands. At a kink each has PyTorch's value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cancho_gpu.arrays.array import Array, map_op
from cancho_gpu.arrays.autodiff.rules import (
    DERIVATIVES,
    Derivative,
    Linear,
    Visit,
    fitted,
    named,
    refusal,
    total,
    widened,
)
from cancho_gpu.arrays.derivatives import Partial, unless_zero
from cancho_gpu.arrays.graph import Node
from cancho_gpu.arrays.operations.elementwise import select


def _share(g: Array, y: Array, own: Array, other: Array) -> Array:
    """An operand's share of a maximum or a minimum: half, at a tie."""
    return select(own == y, select(other == y, g * 0.5, g), 0)


_LINEAR: dict[str, Sequence[Partial | None]] = {
    "copy": [lambda g, *_: g],
    "cast": [lambda g, *_: g],
    "add": [lambda g, *_: g, lambda g, *_: g],
    "sub": [lambda g, *_: g, lambda g, *_: -g],
    "neg": [lambda g, *_: -g],
    "where": [None, lambda g, y, c, *_: select(c, g, 0), lambda g, y, c, *_: select(c, 0, g)],
    **dict.fromkeys(("step", "round", "floor"), (None,)),
}
_PARTIALS: dict[str, Sequence[Partial | None]] = {
    **_LINEAR,
    "mul": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "divide": [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)],
    "fma": [lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, *_: g],
    "max": [_share, lambda g, y, a, b: _share(g, y, b, a)],
    "min": [_share, lambda g, y, a, b: _share(g, y, b, a)],
    "abs": [lambda g, y, x: select(x > 0, g, select(x < 0, -g, 0))],
    "relu": [lambda g, y, x: select(x > 0, g, 0)],
    "exp": [lambda g, y, x: g * y],
    "exp2": [lambda g, y, x: g * y * math.log(2)],
    "expm1": [lambda g, y, x: g * map_op("exp", x)],
    "log": [lambda g, y, x: g / x],
    "log2": [lambda g, y, x: g / (x * math.log(2))],
    "log1p": [lambda g, y, x: g / (x + 1)],
    "pow": [
        lambda g, y, a, b: g * (b * map_op("pow", a, select((a == 0) & (b == 0), 0, b - 1))),
        lambda g, y, a, b: g * select((a == 0) & (b >= 0), 0, y * map_op("log", a)),
    ],
    "sqrt": [lambda g, y, x: g / (y * 2)],
    "rsqrt": [lambda g, y, x: g * (y * y * y * -0.5)],
    "sin": [lambda g, y, x: g * map_op("cos", x)],
    "cos": [lambda g, y, x: -g * map_op("sin", x)],
    "tanh": [lambda g, y, x: g * (1 - y * y)],
    "erf": [lambda g, y, x: g * (map_op("exp", -(x * x)) * (2 / math.sqrt(math.pi)))],
    "sigmoid": [lambda g, y, x: g * (y * (1 - y))],
    "softplus": [lambda g, y, x: g * map_op("sigmoid", x)],
}


def times_partial(
    partial: Partial, g: Array, y: Array, operands: Sequence[Any], *, is_masked: bool
) -> Array:
    """Applies a partial in wide floats. Where a masked g is zero, it gives zero."""
    g = widened(g)
    wide = (widened(x) if isinstance(x, Array) else x for x in operands)
    product: Array = partial(g, widened(y), *wide)
    return unless_zero(g, product) if is_masked else product


def _terms(visit: Visit, given: Linear) -> list[Array | None]:
    """Each of `given` times the partial derivative with respect to its operand."""
    node = visit.node
    if (function := node.attrs["function"]) not in _PARTIALS:
        what = "a float that is made from another's bits" if function == "bitcast" else function
        raise refusal(
            node, f"{what} has no derivative", "use `cg.custom_vjp`, or `cg.stop_gradient`"
        )
    operands = [*map(named, node.operands)]
    is_scaling = function in ("mul", "divide") and node.operands[1].op == "number"
    is_masked = visit.is_masked and function not in _LINEAR and not is_scaling
    return [
        times_partial(partial, named(g), named(node), operands, is_masked=is_masked)
        if g and partial
        else None
        for partial, g in zip(_PARTIALS[function], given, strict=True)
    ]


def _backward(visit: Visit, cotangents: Linear) -> Linear:
    terms = _terms(visit, [cotangents[0] if each else None for each in visit.varies])
    pairs = zip(terms, visit.node.operands, strict=True)
    return [None if term is None else fitted(term, named(x)) for term, x in pairs]


def _forward(visit: Visit, tangents: Linear) -> Linear:
    terms = _terms(visit, tangents)
    return [total([fitted(term, named(visit.node)) for term in terms if term is not None])]


def _masks(node: Node) -> bool:
    return node.attrs["function"] in ("where", "max", "min", "relu")


DERIVATIVES["map"] = Derivative(_backward, _forward, _masks)
