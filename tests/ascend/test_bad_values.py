"""Losses, linear algebra and transforms refuse what PyTorch refuses, and say why."""

import pytest
import torch
from torch import ones, tensor, zeros

from ascend import client
from cancho_gpu.ascend.table import OPERATORS

pytestmark = pytest.mark.long

SCORES, LOSS, SQUARE = ones(2, 3), zeros(1), ones(2, 2)
FRAMES, ONE = ones(4, 1, 3), tensor([1])

REFUSED = [
    ("MseLoss", [SCORES, SCORES, 3, LOSS], "`reduction` is 0, 1 or 2"),
    ("MseLoss", [SCORES, SQUARE, 1, LOSS], "does not broadcast"),
    ("SmoothL1Loss", [SCORES, SCORES, 1, -1.0, LOSS], "`beta` cannot be negative"),
    ("BinaryCrossEntropy", [SCORES * 2, SCORES, 1, LOSS], "`x` holds probabilities"),
    ("NLLLoss", [SCORES, tensor([0, 3]), 1, LOSS], "outside a dimension of length 3"),
    ("NLLLoss", [SCORES, ones(2), 1, LOSS], "classes are integers"),
    ("CrossEntropyLoss", [SCORES, ONE, 1, LOSS], "`target` has the shape"),
    ("CtcLoss", [FRAMES, ONE, tensor([5]), ONE, 0, 1, LOSS], "`input_lengths` must be from 0 to 4"),
    ("CtcLoss", [FRAMES, tensor([3]), ONE, ONE, 0, 1, LOSS], "outside a dimension of length 3"),
    ("Cdist", [SCORES, SQUARE, 2.0, SQUARE], "as many coordinates"),
    ("Inverse", [SQUARE, SQUARE], "singular"),
    ("Inverse", [SCORES, SCORES], "not square"),
    ("Cholesky", [-SQUARE, SQUARE], "not positive definite"),
    ("Solve", [SQUARE, ones(3), ones(2)], "has 3 rows, but needs 2"),
    ("LuSolve", [torch.eye(2), tensor([0, 1]), SQUARE, SQUARE], "an index is outside"),
    ("Fft", [SCORES, 2, SQUARE], "last dimension must have length 2"),
    ("Stft", [ones(3), 4, 1, None, ones(6)], "longer than the signal"),
]


@pytest.mark.parametrize(("name", "values", "words"), REFUSED, ids=[row[0] for row in REFUSED])
def test_a_bad_argument_is_refused(acl, name, values, words):
    names = [each.name for each in OPERATORS[name].parameters]
    with pytest.raises(client.AclError, match=words) as raised:
        client.run(name, dict(zip(names, values, strict=True)))
    assert raised.value.status == 161002
