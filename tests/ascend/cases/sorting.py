"""Running folds, sorting, searching, and results whose lengths depend on values."""

import torch

from ascend.cases.reductions import TIES, reducing, with_nans
from ascend.oracles import SHAPE, case, integers, uniform

for x in (SHAPE, integers(-9, 9, dtype=torch.int8), ()):
    case("Cumsum", lambda x, dim: x.cumsum(dim), x=x, dim=0)
case(
    "Cumsum",
    lambda x: x.cumsum(0),
    x=torch.tensor([1, 2.0**-30, -1]).double(),
    dim=0,
    dtypes=(torch.float32,),
    judge=lambda found, expected, _: torch.testing.assert_close(
        found["out"], expected["out"].float(), rtol=0, atol=0
    ),
)
case("Cumsum", lambda x, dim: x.cumsum(dim), x=with_nans)
case("Cumprod", lambda x, dim: x.cumprod(dim))
case("Logcumsumexp", torch.logcumsumexp, x=uniform(-200, 200))


def exp_segsum(x):
    sums = x.cumsum(-1)
    return (sums[..., :, None] - sums[..., None, :]).exp().tril()


def exp_segsum_gradient(grad_out, result):
    x = torch.nn.functional.pad(result.diagonal(-1, -2, -1).log(), (1, 0)).requires_grad_()
    return torch.autograd.grad(exp_segsum(x), x, grad_out)[0]


case("ExpSegsum", exp_segsum, x=(2, 5))
case(
    "ExpSegsumBackward",
    exp_segsum_gradient,
    grad_out=(2, 5, 5),
    result=lambda draw: exp_segsum(draw.normal(2, 5)),
    dtypes=(torch.float32,),
)

for x in (with_nans, TIES):
    case("Cummax", torch.cummax, x=x)
    case("Cummin", torch.cummin, x=x)
    case(
        "Sort", lambda x, dim, descending: x.sort(dim=dim, descending=descending, stable=True), x=x
    )
    case("MedianDim", reducing(torch.median), x=x)
    case("NanMedianDim", reducing(torch.nanmedian), x=x)
    case("NanMedian", torch.nanmedian, x=x)
    case("Kthvalue", lambda x, k, dim, keep_dim: x.kthvalue(k, dim, keep_dim).values, x=x, k=2)
for largest in (True, False):
    case(
        "Topk",
        lambda x, k, dim, largest: x.topk(k, dim, largest),
        x=lambda draw: draw.permutation(90).reshape(SHAPE).double(),
        k=2,
        largest=largest,
    )
for x in (SHAPE, with_nans):
    case("Quantile", lambda x, q, dim, keep_dim: x.quantile(q, dim, keep_dim), x=x, q=0.3)
case("Mode", lambda x, dim, keep_dim: x.mode(dim, keep_dim).values, x=TIES)


def rising(*shape):
    return lambda draw: draw.integers(-3, 4, *shape).sort().values.double()


def search(boundaries, x, right):
    return torch.searchsorted(boundaries, x, right=right)


for right in (False, True):
    case(
        "SearchSorted",
        search,
        boundaries=rising(3, 5, 4) if right else rising(7),
        x=TIES,
        right=right,
    )
    case("SearchSorteds", search, boundaries=rising(7), x=1.0, right=right)


def filled_up(x, room, dim=0):
    shape = list(x.shape)
    shape[dim] = room - shape[dim]
    return torch.cat([x, x.new_zeros(shape)], dim)


def counted(x, room):
    return filled_up(x, room), torch.tensor([len(x)])


case("Nonzero", lambda x: counted(x.nonzero(), x.numel()), x=TIES)
case("Nonzero", lambda x: counted(x.flatten().nonzero()[:, 0], x.count_nonzero()), x=TIES)


def distinct(function):
    def oracle(x, dim=None, return_inverse=True, return_counts=True):
        values, inverse, counts = function(x, return_inverse=True, return_counts=True, dim=dim)
        room = x.numel() if dim is None else x.shape[dim]
        return (
            filled_up(values, room, dim or 0),
            torch.tensor([len(counts)]),
            inverse if return_inverse else None,
            filled_up(counts, room) if return_counts else None,
        )

    return oracle


for x in (lambda draw: TIES(draw).double(), (0,)):
    case("Unique", distinct(torch.unique), x=x)
    case("UniqueConsecutive", distinct(torch.unique_consecutive), x=x)
case("Unique2", distinct(torch.unique), x=TIES)
case(
    "UniqueDim",
    distinct(torch.unique),
    x=integers(0, 2, (2, 20, 2)),
    dim=1,
    return_inverse=True,
    return_counts=True,
)
