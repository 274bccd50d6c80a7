"""Reductions and statistics."""

import torch

from ascend.oracles import SHAPE, booleans, case, integers, uniform

TIES = integers(-2, 3)


def with_nans(draw):
    return draw.normal(*SHAPE).masked_fill(draw.uniform(0, 1, *SHAPE) < 0.25, torch.nan)


def reducing(function):
    """An oracle from a function with `dim` and `keepdim`. Variants without them reduce all."""

    def oracle(x, dim, keep_dim):
        return function(x, dim=tuple(range(x.ndim)) if dim in (None, []) else dim, keepdim=keep_dim)

    return oracle


def prod(x, dim, keepdim):
    return torch.from_numpy(x.numpy().prod(tuple(dim), keepdims=keepdim))


for name, function, x in [
    ("ReduceSum", torch.sum, SHAPE),
    ("Mean", torch.mean, SHAPE),
    ("Prod", prod, uniform(0.5, 1.5)),
    ("Nansum", torch.nansum, with_nans),
    ("Nanmean", torch.nanmean, with_nans),
    ("ReduceLogSum", lambda x, **how: x.sum(**how).log(), uniform(0.5, 2)),
    ("LogSumExp", torch.logsumexp, uniform(-100, 100)),
    ("All", torch.all, integers(0, 8)),
    ("Any", torch.any, lambda draw: draw.integers(0, 8, *SHAPE) == 0),
    ("CountNonzero", lambda x, **how: (x != 0).sum(**how), TIES),
    ("Amax", torch.amax, SHAPE),
    ("Amin", torch.amin, SHAPE),
    ("Aminmax", lambda x, **how: (x.amin(**how), x.amax(**how)), SHAPE),
]:
    case(name, reducing(function), x=x, dim=[2, 0])
case("ReduceSum", reducing(torch.sum), x=integers(100, 127, dtype=torch.int8), dim=[])
case("ReduceSum", reducing(torch.sum), x=booleans())
case("ReduceSum", reducing(torch.sum), x=(), dim=[0])
case("ReduceSum", reducing(torch.sum), x=(3, 0), dim=[1])
case(
    "ReduceSum",
    reducing(lambda x, **how: x.sum(**how, dtype=torch.int32)),
    x=uniform(-9, 9),
    dtype=torch.int32,
)
case("ProdDim", reducing(torch.prod))
case("AminmaxDim", reducing(torch.aminmax))
for name, function in [
    ("ArgMax", torch.argmax),
    ("ArgMin", torch.argmin),
    ("MaxDim", torch.max),
    ("MinDim", torch.min),
]:
    for x in (with_nans, TIES):
        case(name, reducing(function), x=x)

case(
    "VarCorrection",
    lambda x, dim, correction, keep_dim: x.var(dim, correction=correction, keepdim=keep_dim),
    dim=[0, 2],
    correction=2,
)
case("VarMean", reducing(torch.var_mean), x=uniform(100, 101))
case(
    "StdMeanCorrection",
    lambda x, dim, correction, keep_dim: torch.std_mean(
        x, dim, correction=correction, keepdim=keep_dim
    ),
    correction=0,
)
for p in (2.0, 1.0, 0.0, 3.0, -1.5, torch.inf, -torch.inf):
    case(
        "LinalgVectorNorm",
        lambda x, p, dim, keep_dim: torch.linalg.vector_norm(x, p, dim, keep_dim),
        p=p,
    )
case(
    "ForeachNorm", lambda x, p: torch.stack(torch._foreach_norm(x, p)), x=[(3, 4), (5,), ()], p=3.0
)
case("Renorm", torch.renorm, p=2.0, dim=1, max_norm=4.0)
case(
    "Bincount",
    lambda x, classes: torch.bincount(x, minlength=classes),
    x=integers(0, 7, (40,)),
    classes=9,
)
for x, low, high in ((with_nans, -1.0, 1.5), (SHAPE, 0.0, 0.0), (torch.ones(4).double(), 0.0, 0.0)):
    case("Histc", torch.histc, x=x, bins=5, low=low, high=high)
