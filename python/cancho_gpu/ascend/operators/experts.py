"""Mixtures of experts.

x is [tokens, width], and `experts` is [tokens, k], or [tokens] where k is 1. A route is one choice
of one token, numbered `token * k + choice`. Routing sorts the routes by expert, stably, and gives a
row for each. The `WithEp` and `WithRoutingMap` forms take the same arguments: every expert is on
this rank.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import checked_indices
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Stored, Tensor
from cancho_gpu.ascend.operators.statistics import bincount
from cancho_gpu.ascend.positional import filled, flattened, length, named, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.diagnostics import listed
from cancho_gpu.ops.precision import affine, real


@operator("MoeComputeExpertTokens")
def count_routes(experts: Tensor, expert_count: int, counts: Out, starts: Out) -> list[Array]:
    """How many routes each expert has, and how many all those before it have"""
    found = named(bincount(experts, expert_count, counts), "expert")
    return [found, ops.cumsum(found, "expert") - found]


def _choices(x: Array, experts: Array) -> int:
    """k: how many experts each token has."""
    tokens, rest = length(named(x, "token width"), "token"), shape_of(experts)[1:]
    require(
        experts.shape[:1] == (tokens,) and len(rest) < 2 and 0 not in rest,
        f"`experts` is [{tokens}] or [{tokens}, k], not {listed(experts.shape)}",
    )
    return rest[0] if rest else 1


@operator("MoeInitRouting")
def route(
    x: Stored, experts: Tensor, expert_count: int, rows: Out, routes: Out, row_experts: Out
) -> list[Array]:
    """Each sorted route's row of x, its number and its expert"""
    k = _choices(x, experts)
    chosen = named(flattened(checked_indices(experts, expert_count)), "row")
    chosen, order = hlo.sort((chosen, hlo.iota(row=length(chosen, "row"))), "row")
    return [hlo.gather(named(x, "token width"), token=order / k), order, chosen]


@operator("MoeTokenPermute")
def permute(x: Stored, experts: Tensor, expert_count: int, rows: Out, tokens: Out) -> list[Array]:
    """Each sorted route's row of x, and its token"""
    found, order, _ = route(x, experts, expert_count, rows, tokens, tokens)
    return [found, order / _choices(x, experts)]


def _token_count(out: Out) -> int:
    require(len(out.shape) == 2, f"the shape {listed(out.shape)} is not [tokens, width]")
    return out.shape[0]


@operator("MoeTokenUnpermute")
def unpermute(rows: Tensor, tokens: Tensor, weights: Tensor | None, out: Out) -> Array:
    """The sum of each token's rows, each times its weight. `tokens` and `weights` go by row"""
    count, rows = _token_count(out), real(named(rows, "row width"))
    weighted = affine(rows, None if weights is None else named(weights, "row"), None)
    zeros = named(filled([count, length(rows, "width")], 0, type_of(rows)), "token width")
    return hlo.scatter(zeros, weighted, "add", token=checked_indices(named(tokens, "row"), count))


@operator("MoeFinalizeRouting")
def combine(rows: Tensor, routes: Tensor, weights: Tensor | None, k: int, out: Out) -> Array:
    """The sum of each token's rows, each times its route's weight in `weights` [tokens, k]"""
    require(k > 0, f"`k` must be above 0, not {k}")
    count = _token_count(out)
    routes = checked_indices(named(routes, "row"), count * k)
    if weights is not None:
        is_fit = weights.shape in ((count, k), (count * k,))
        require(is_fit, f"`weights` is [{count}, {k}], not {listed(weights.shape)}")
        weights = hlo.gather(named(flattened(weights), "route"), route=routes)
    return unpermute(rows, routes / k, weights, out)


@operator("MoeInitRoutingV2Grad")
def route_backward(grad_rows: Tensor, routes: Tensor, k: int, grad_x: Out) -> Array:
    """The gradient of `MoeInitRouting`, from its routes"""
    return combine(grad_rows, routes, None, k, grad_x)


@operator("MoeTokenPermuteGrad")
def permute_backward(grad_rows: Tensor, tokens: Tensor, grad_x: Out) -> Array:
    """The gradient of `MoeTokenPermute`, from its tokens"""
    return unpermute(grad_rows, tokens, None, grad_x)


variant("MoeInitRoutingV2 MoeInitRoutingV3", route)
variant("MoeFinalizeRoutingV2 MoeFinalizeRoutingV3", combine)
variant("MoeTokenPermuteWithEp MoeTokenPermuteWithRoutingMap", permute)
variant("MoeTokenUnpermuteWithEp MoeTokenUnpermuteWithRoutingMap", unpermute)
variant("MoeTokenPermuteWithEpGrad MoeTokenPermuteWithRoutingMapGrad", permute_backward)
backward(
    "MoeTokenUnpermuteGrad MoeTokenUnpermuteWithEpGrad MoeTokenUnpermuteWithRoutingMapGrad",
    unpermute,
    "grad_out rows tokens weights grad_rows grad_weights",
)
backward(
    "MoeFinalizeRoutingV2Grad", combine, "grad_out rows routes weights k grad_rows grad_weights"
)
