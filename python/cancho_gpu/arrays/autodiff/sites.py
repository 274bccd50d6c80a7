"""The derivatives of functions that have rules of their own, and of kernels, which need one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.array import Array, as_array, is_number
from cancho_gpu.arrays.autodiff.maps import times_partial
from cancho_gpu.arrays.autodiff.passes import (
    path_through,
    pull_back_through,
    push_forward_through,
)
from cancho_gpu.arrays.autodiff.rules import (
    DERIVATIVES,
    Derivative,
    Linear,
    Visit,
    filled,
    fitted,
    or_zeros,
    rebuilt,
    refusal,
    total,
)
from cancho_gpu.arrays.derivatives import OwnDerivative, arrays_in, with_nodes
from cancho_gpu.arrays.graph import Node
from cancho_gpu.arrays.marks import SiteParts, results_of


class _Use:
    """One call of a function that has its own rule, with its arguments and result as arrays."""

    def __init__(self, visit: Visit) -> None:
        self.node = visit.node
        self.site = SiteParts.of(self.node)
        self.rule: OwnDerivative = self.node.attrs["derivative"]
        count = len(self.site.arguments)
        if any(visit.varies[count:]):
            message = (
                f"`{self.rule.name}` has its own gradient, and uses an array that it does not take"
            )
            raise refusal(self.node, message, "pass that array as an argument")
        self.visit = visit._replace(varies=visit.varies[:count])
        self.arguments = with_nodes(self.rule.arguments, self.site.arguments)
        # With a site of its own, the rule may run in a loop or a branch that the call is not in.
        own = rebuilt(self.node, *self.node.operands)
        self.result = with_nodes(self.rule.result, results_of(own))

    def reference(self, *nodes: Node) -> list[Node]:
        assert self.rule.reference
        found = arrays_in(self.rule.reference(*with_nodes(self.rule.arguments, nodes)))
        return [fitted(*pair) for pair in zip(found, arrays_in(self.result), strict=True)]

    def partials(self, given: Sequence[Array | None]) -> Iterator[Array | None]:
        """Each of `given` times the partial derivative with respect to its argument."""
        pairs = zip(self.rule.partials, self.arguments, strict=False)
        partials = [partial for partial, x in pairs if isinstance(x, Array)]
        for number, g in enumerate(given):
            if g is None:
                yield None
            elif number < len(partials) and (partial := partials[number]):
                is_masked = self.visit.is_masked
                yield times_partial(partial, g, self.result, self.arguments, is_masked=is_masked)
            else:
                self._refuse_missing(number)

    def backward(self, cotangents: Linear) -> Linear:
        """Calls the rule, and checks the gradients that it gives."""
        assert self.rule.backward
        values = self.site.values
        zeros = or_zeros(cotangents, (value.types[0] for value in values))
        floats = [g if g.dtype.is_float else None for g in zeros]
        g = with_nodes(self.rule.result, floats)
        gradients = self._for_each_array(self.rule.backward(g, self.result, *self.arguments))
        arrays = arrays_in(self.arguments)
        return [
            self._checked(number, gradients[number], arrays[number]) if varies else None
            for number, varies in enumerate(self.visit.varies)
        ]

    def _for_each_array(self, returned: Any) -> list[Any]:
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        gradients += [None] * (len(self.arguments) - len(gradients))
        if len(gradients) > len(self.arguments):
            message = f"`{self.rule.name}` has {len(self.arguments)} arguments, but its rule gives"
            raise refusal(self.node, f"{message} {len(gradients)} gradients")
        found = []
        for gradient, argument in zip(gradients, self.arguments, strict=True):
            if gradient is None or not arrays_in(argument):
                found += [None] * len(arrays_in(argument))
                continue
            if trees.structure(gradient) != trees.structure(argument):
                self._refuse_unlike(gradient, argument)
            pairs = zip(trees.leaves(gradient), trees.leaves(argument), strict=True)
            found += [each for each, leaf in pairs if isinstance(leaf, Array)]
        return found

    def _checked(self, number: int, gradient: Any, argument: Array) -> Node:
        if gradient is None:
            self._refuse_missing(number)
        if is_number(gradient):
            return fitted(as_array(gradient, argument._node.dtype), argument)
        gradient = as_array(gradient)
        has_axes = argument._lengths.items() <= gradient._lengths.items()
        if not (has_axes and gradient._node.dtype.is_float):
            self._refuse_unlike(gradient, argument)
        return fitted(gradient, argument)

    def _refuse_unlike(self, gradient: Any, argument: Any) -> NoReturn:
        message = f"the rule of `{self.rule.name}` gives {gradient} as the gradient of {argument}"
        raise refusal(self.node, message)

    def _refuse_missing(self, number: int) -> NoReturn:
        argument = arrays_in(self.arguments)[number]
        message = f"`{self.rule.name}` has no derivative with respect to its argument {argument}"
        raise refusal(self.node, message, "if that is a constant, use `cg.stop_gradient`")


def _site_backward(visit: Visit, cotangents: Linear) -> Linear:
    use = _Use(visit)
    if use.rule.reference:
        found = pull_back_through(use.reference, use.site.arguments, use.visit, cotangents)
    elif use.rule.partials:
        g = with_nodes(use.result, cotangents)
        terms = use.partials([g if varies else None for varies in use.visit.varies])
        pairs = zip(terms, arrays_in(use.arguments), strict=True)
        found = [None if term is None else fitted(term, x) for term, x in pairs]
    else:
        found = use.backward(cotangents)
    return [*found, *(None for _ in use.site.captured)]


def _site_forward(visit: Visit, tangents: Linear) -> Linear:
    use = _Use(visit)
    tangents = tangents[: len(use.site.arguments)]
    if use.rule.reference:
        return push_forward_through(use.reference, use.site.arguments, use.visit, tangents)
    if use.rule.partials:
        pairs = zip(tangents, arrays_in(use.arguments), strict=True)
        terms = use.partials([tangent and Array(tangent, x.axes) for tangent, x in pairs])  # type: ignore[misc]
        return [total([fitted(term, use.result) for term in terms if term is not None])]
    return _transposed_backward(use, tangents)


def _transposed_backward(use: _Use, tangents: Linear) -> Linear:
    """Forward mode from a reverse rule, by transposing it: it is linear in the cotangents."""

    def backward(*cotangents: Node) -> list[Node]:
        return [gradient for gradient in use.backward(cotangents) if gradient]

    values = use.site.values
    is_float = [value.dtype.is_float for value in values]
    path = path_through(backward, [filled(value.types[0], 1) for value in values], is_float)
    given = [t for t, varies in zip(tangents, use.visit.varies, strict=True) if varies]
    found = iter(path.pull_back(given, is_masked=use.visit.is_masked))
    return [next(found) if each else None for each in is_float]


def _refuse_kernel(visit: Visit, _: Linear) -> NoReturn:
    advice = "give it one with `cg.custom_vjp`, or take it for a constant with `cg.stop_gradient`"
    raise refusal(visit.node, "this kernel has no derivative", advice)


DERIVATIVES["site"] = Derivative(_site_backward, _site_forward)
DERIVATIVES["call"] = Derivative(_refuse_kernel, _refuse_kernel)
