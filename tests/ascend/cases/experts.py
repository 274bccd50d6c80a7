"""Mixtures of experts, and grouped products."""

import torch

from ascend.cases.quantization import dynamic, swiglu
from ascend.oracles import case, integers, uniform

TOKENS, K, EXPERTS, WIDTH = 7, 2, 5, 3
ROWS = (TOKENS * K, WIDTH)


def routed(x, experts):
    chosen, order = experts.flatten().sort(stable=True)
    k = experts.numel() // len(x)
    return x.repeat_interleave(k, 0)[order], order.int(), chosen


def permuted(x, experts):
    rows, order, _ = routed(x, experts)
    return rows, order.long() // (experts.numel() // len(x))


def counted(experts):
    counts = experts.flatten().bincount(minlength=EXPERTS + 1)
    return counts, counts.cumsum(0) - counts


def unpermuted(rows, tokens, weights=None):
    weighted = rows if weights is None else rows * weights[:, None]
    return rows.new_zeros(TOKENS, WIDTH).index_add(0, tokens, weighted)


def combined(rows, routes, weights=None):
    by_token = rows[routes.argsort()].view(TOKENS, K, WIDTH)
    return (by_token if weights is None else by_token * weights[..., None]).sum(1)


def routes(draw):
    return draw.permutation(TOKENS * K).int()


for shape in ((TOKENS, K), (TOKENS,)):
    experts = integers(0, EXPERTS, shape, torch.int32)
    case("MoeComputeExpertTokens", counted, experts=experts, expert_count=EXPERTS + 1)
    for name, oracle in (("MoeInitRouting", routed), ("MoeTokenPermute", permuted)):
        case(name, oracle, x=(TOKENS, WIDTH), experts=experts, expert_count=EXPERTS)
tokens = integers(0, TOKENS, ROWS[:1])
for weights in (ROWS[:1], None):
    case("MoeTokenUnpermute", unpermuted, rows=ROWS, tokens=tokens, weights=weights)
for weights in ((TOKENS, K), None):
    case("MoeFinalizeRouting", combined, rows=ROWS, routes=routes, weights=weights, k=K)
case(
    "MoeTokenPermuteGrad",
    lambda grad_rows, tokens: unpermuted(grad_rows, tokens),
    grad_rows=ROWS,
    tokens=tokens,
)
case(
    "MoeInitRoutingV2Grad",
    lambda grad_rows, routes: combined(grad_rows, routes),
    grad_rows=ROWS,
    routes=routes,
    k=K,
)


def grouped(x, weight, sizes):
    pairs = zip(x.split(sizes), weight, strict=True)
    return torch.cat([rows.double() @ matrix.double() for rows, matrix in pairs])


def scaled(x, weight, scale):
    return grouped(x, weight * scale[:, None], SIZES)


SIZES, ENDS = [4, 0, 1, 5], [4, 4, 5, 10]
FLOATS = {"x": (10, 5), "weight": (4, 5, 6)}
BYTES = {name: integers(-128, 128, shape, torch.int8) for name, shape in FLOATS.items()}
SCALED = BYTES | {"scale": uniform(0.01, 0.05, (4, 6)), "ends": ENDS}

for name in ("GroupedMatmul", "GroupedMatMulAlltoAllv", "AlltoAllvGroupedMatMul"):
    case(name, grouped, **FLOATS, sizes=SIZES)
for sizes in ([0, 0, 2, 0], [0, 0, 0, 0]):
    case("GroupedMatmul", grouped, x=(sum(sizes), 5), weight=(4, 5, 6), sizes=sizes)
case(
    "GroupedMatmulWeightList",
    lambda x, weights, sizes: grouped(x, weights, sizes),
    x=(10, 5),
    weights=[(5, 6)] * 4,
    sizes=SIZES,
)
case(
    "GroupedMatmulAdd",
    lambda x, weight, y: grouped(x, weight, SIZES) + y,
    **FLOATS,
    y=(10, 6),
    sizes=SIZES,
)
case("QuantGroupedMatmulDequant", scaled, **SCALED)
case(
    "QuantGroupedMatmulInplaceAdd",
    lambda x, weight, scale, total: total + scaled(x, weight, scale),
    **SCALED,
    total=(10, 6),
)
for operands in (BYTES, FLOATS):
    case(
        "GroupedMatmulSwigluQuant",
        lambda x, weight: dynamic(swiglu(grouped(x, weight, SIZES))),
        **operands,
        ends=ENDS,
    )
case(
    "GroupedBiasAddGrad",
    lambda grad_out: torch.stack([rows.sum(0) for rows in grad_out.split(SIZES)]),
    grad_out=(10, 5),
    bounds=torch.tensor([0, *ENDS]),
)
case("GroupedMatMulAllReduce", lambda x, weight: grouped(x, weight, SIZES), **FLOATS, ends=ENDS)
case("GroupedMatMulAllReduce", lambda x, weight: x @ weight, x=(10, 5), weight=(5, 6), ends=ENDS)
