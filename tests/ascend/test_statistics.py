"""Seeds, and what the operators that reduce, sort, draw and optimise refuse."""

import pytest
import torch

from ascend.client import AclError, DeviceTensor, call, each_tensor, run

pytestmark = pytest.mark.long

X, EMPTY, ONE = torch.arange(4.0), torch.ones(0), torch.ones(1)
IDS = torch.arange(4)

REFUSALS = [
    ("ReduceSum", "has no dimension 1", X, [1], False, None, ONE),
    ("ReduceSum", "names a dimension twice", X, [0, -1], False, None, ONE),
    ("Max", "a dimension of length 0", EMPTY, ONE),
    ("NanMedian", "a dimension of length 0", EMPTY, ONE),
    ("Topk", "have no top 5", X, 5, 0, True, True, X, IDS),
    ("Kthvalue", "from 1 to 4, not 0", X, 0, 0, False, ONE),
    ("Quantile", "from 0 to 1, not 1.5", X, 1.5, 0, False, ONE),
    ("Bincount", "outside a dimension of length 3", IDS, 3, IDS[:3]),
    ("Histc", "is not finite", 1 / X, 4, 0.0, 0.0, X),
    ("Nonzero", "more than 2 results", X, IDS[:2], IDS[:1]),
    ("Unique2", "`inverse` is given if", X, True, True, False, X, IDS[:1], None, None),
    ("Uniform", "no finite range", X, 2.0, 1.0, 7),
    ("Normal", "needs floats", IDS, 0.0, 1.0, 7),
    ("Normal", "must not be negative", X, 0.0, -1.0, 7),
    ("RandInt", "i8 cannot hold", 0, 129, 7, IDS.to(torch.int8)),
    ("Randperm", "f16 cannot hold", 3000, 7, torch.ones(3000).half()),
    ("Bernoulli", "from 0 to 1", X, torch.nan, 7),
    ("Multinomial", "is negative", X - 1, 4, 7, IDS),
    ("Multinomial", "sum is not positive", X * 0, 4, 7, IDS),
    ("MultinomialTensor", "must be 4", X, IDS[3:], 7, IDS),
    ("ApplyAdam", "at least 1", X, X, X, X, 0.1, 0.9, 0.9, 1e-8, 0.0, 0),
    ("ApplyLamb", "one shape", X, X, X, ONE, 0.1, 0.9, 0.9, 1e-8, 0.0, 1),
]


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal[0])
def test_bad_arguments_are_refused(acl, refusal):
    name, words, *arguments = refusal
    with pytest.raises(AclError, match=words):
        call(name, *(each_tensor(DeviceTensor, value) for value in arguments))


def test_a_draw_depends_on_all_of_its_seed(acl):
    first, again, *others = (
        run("Uniform", {"out": X, "low": 0.0, "high": 1.0, "seed": seed})["out"]
        for seed in (2**40, 2**40, 2**40 + 1, 2**41)
    )
    assert torch.equal(first, again)
    assert not any(torch.equal(first, other) for other in others)
