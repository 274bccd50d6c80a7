"""What the cases of products, norms, attention and recurrent layers leave out: refusals and edges."""

import math

import pytest
import torch
from torch.nn import functional

from ascend import cases, client  # noqa: F401 - it registers the cases
from ascend.oracles import Draw, cases_of
from cancho_gpu.ascend import operators  # noqa: F401 - it fills the table
from cancho_gpu.ascend.table import OPERATORS

long = pytest.mark.long


@pytest.fixture(autouse=True)
def _session(monkeypatch):
    with client.session("cpu", monkeypatch):
        yield


def run_changed(name, **changes):
    """Runs an operator's first case with some arguments changed. A tuple is a shape of ones."""
    case = cases_of(OPERATORS[name])[0]
    values = case.draw(Draw(0))
    values |= case.expect(values)
    values |= {key: torch.ones(x) if isinstance(x, tuple) else x for key, x in changes.items()}

    def placed(x):
        return (x.float() if x.is_floating_point() else x).detach().contiguous()

    return client.run(name, {key: client.each_tensor(placed, x) for key, x in values.items()})


REFUSALS = [
    ("Matmul", {"b": (6, 4)}, "inner"),
    ("Matmul", {"a": (2, 3, 5), "b": (3, 5, 4)}, "`b1`"),
    ("Matmul", {"a": ()}, r"is not \[inner\]"),
    ("Matmul", {"cube_math_type": 7}, "`cube_math_type` is 0 or 1"),
    ("MatmulBias", {"bias": (5,)}, "does not broadcast"),
    ("MatmulBias", {"activation": -1}, "activation is 0 to 2"),
    ("Einsum", {"equation": "bij,bjk->bz"}, "has a new one"),
    ("Einsum", {"equation": "b1j,bjk"}, "is no term"),
    ("Einsum", {"equation": "bij"}, "two terms"),
    ("RmsNorm", {"gamma": (5,)}, "not the shape to normalise"),
    ("LayerNorm", {"shape": [5, 6]}, "not the shape to normalise"),
    ("LayerNormBackward", {"gamma": None}, "`gamma` is null, so `grad_gamma` must be too"),
    ("GroupNorm", {"groups": 4}, "6 channels make no 4 groups"),
    ("BatchNorm", {"mean": (5,)}, "channel"),
    ("FlashAttentionScore", {"heads": 2}, "the queries have 4"),
    ("FlashAttentionScore", {"k": (2, 3, 6, 8)}, "cannot share 3"),
    ("FlashAttentionScore", {"v": (2, 2, 7, 5)}, "`key`"),
    ("FlashAttentionScore", {"mask": (4, 5)}, "the mask's `key`"),
    ("RotaryPositionEmbedding", {"x": (3, 5, 7)}, "even length"),
    ("LSTM", {"w_hh": (20, 4)}, "hidden"),
    ("MoeGatingTopKSoftmax", {"k": 7}, "`k` is 1 to 6"),
]
REFUSALS_OF_VALUES = [
    ("PagedAttention", {"lengths": torch.tensor([7, 3])}, "outside the block table"),
    ("PagedAttention", {"lengths": torch.tensor([5, 4])}, "an index is outside"),
    ("MultiScaleDeformableAttnFunction", {"starts": torch.tensor([0, 13])}, "outside `values`"),
]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    REFUSALS + [pytest.param(*each, marks=long) for each in REFUSALS_OF_VALUES],
)
def test_bad_arguments_are_refused(name, changes, message):
    with pytest.raises(client.AclError, match=message) as caught:
        run_changed(name, **changes)
    assert caught.value.status == 161002


@long
def test_layer_norm_keeps_relative_accuracy_near_zero():
    x, gamma, beta = (Draw(n).normal(*shape) for n, shape in enumerate([(64, 256), [256], [256]]))
    given = {"x": x, "shape": [256], "gamma": gamma, "beta": beta, "eps": 2**-17, "out": x}
    found = run_changed("LayerNorm", **given, mean=None, rstd=None)["out"]
    expected = functional.layer_norm(x, [256], gamma, beta, 2**-17)
    torch.testing.assert_close(found.double(), expected, rtol=2**-23, atol=0)


@long
def test_a_part_that_saw_no_key_adds_nothing_to_merged_attention():
    empty = {"second": torch.full((3, 5, 6), math.nan), "second_lse": torch.full((3, 5), -math.inf)}
    found = run_changed("RingAttentionUpdate", **empty)
    torch.testing.assert_close((found["out"], found["lse"]), (found["first"], found["first_lse"]))
