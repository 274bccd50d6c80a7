"""Quantisation to the types that PyTorch lacks, groups that change from call to call, and what the
quantised, grouped and routing operators refuse."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.backends import EMULATORS

from ascend import client
from ascend.cases.experts import grouped
from ascend.client import AclError, DeviceTensor, call, each_tensor
from ascend.test_encodings import CODES, view
from cancho_gpu.ascend import host

E8M0 = ml_dtypes.float8_e8m0fnu


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def bytes_of(*shape):
    return zeros(*shape, dtype=torch.int8)


def decoded(stored, dtype, count):
    codes = stored.read().numpy()
    if len(codes) < count:
        codes = np.stack([codes & 15, codes >> 4], -1).ravel()
    return codes.view(dtype).astype(np.float32)


@pytest.mark.long
@pytest.mark.parametrize("on", ["cpu", *EMULATORS])
@pytest.mark.parametrize("name", ["int4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"])
def test_mx_blocks_of_narrow_types_agree_with_ml_dtypes(name, on, monkeypatch):
    dtype = getattr(ml_dtypes, name)
    limits = ml_dtypes.iinfo(dtype) if name == "int4" else ml_dtypes.finfo(dtype)
    x = (np.random.default_rng(0).normal(size=(3, 32)) * [[1e-9], [1], [1e20]]).astype(np.float32)
    powers = 2 ** np.ceil(np.log2(np.abs(x).max(1, keepdims=True) / float(limits.max), dtype=float))
    exact = np.rint(x / powers) if name == "int4" else x / powers
    with client.session(on, monkeypatch):
        codes = DeviceTensor(zeros(x.size // (8 // limits.bits), dtype=torch.uint8))
        scales = DeviceTensor(zeros(3, dtype=torch.uint8))
        outputs = view(codes, CODES[name], x.size), view(scales, CODES["float8_e8m0fnu"], 3)
        call("DynamicMxQuant", DeviceTensor(torch.from_numpy(x.ravel())), 32, *outputs)
        np.testing.assert_array_equal(decoded(scales, E8M0, 3), powers.ravel())
        expected = exact.astype(dtype).astype(np.float32).ravel()
        np.testing.assert_array_equal(decoded(codes, dtype, x.size), expected)


@pytest.mark.long
def test_a_row_that_is_not_finite_has_no_finite_scale(acl):
    x = torch.tensor([[1, torch.nan], [1, -torch.inf], [1e-44, 0], [3e38, 1]])
    for name, sizes in (("DynamicQuant", {}), ("DynamicMxQuant", {"block_size": 2})):
        found = client.run(name, {"x": x, "out": bytes_of(4, 2), "scales": zeros(4)} | sizes)
        assert found["scales"].isfinite().tolist() == [False, False, True, True]
        assert found["scales"][2] > 0
        assert 64 <= found["out"][3, 0] <= 127


@pytest.mark.long
def test_integer_products_are_exact_where_f32_is_not(acl):
    x = torch.tensor([[127] * 3001 + [-127] * 3000] * 2, dtype=torch.int8)
    values = {"x": x, "scale": torch.ones(2), "out": zeros(2, 2), "ends": [2], "comm": None}
    for name, weight in [
        ("QuantMatmul", torch.full((6001, 2), 127, dtype=torch.int8)),
        ("QuantMatmulAllReduce", torch.full((6001, 2), 255, dtype=torch.uint8)),
        ("QuantGroupedMatmulDequant", torch.full((1, 6001, 2), 127, dtype=torch.int8)),
    ]:
        found = client.run(name, values | {"weight": weight})["out"]
        assert found.tolist() == [[127 * weight.max().item()] * 2] * 2, name


def test_new_groups_compile_nothing(acl, monkeypatch):
    traced, trace = [], host.parse_signature
    monkeypatch.setattr(host, "parse_signature", lambda text: traced.append(text) or trace(text))
    random = np.random.default_rng(0)
    x, weight = (torch.from_numpy(random.normal(size=n)).float() for n in ((10, 5), (4, 5, 6)))
    uneven = [random.multinomial(10, random.dirichlet([0.5] * 4)).tolist() for _ in range(40)]
    for sizes in ([10, 0, 0, 0], [0, 0, 0, 10], [1, 1, 4, 4], [7, 1, 1, 1], *uneven):
        values = {"x": x, "weight": weight, "sizes": sizes, "out": zeros(10, 6)}
        found = client.run("GroupedMatmul", values)["out"]
        torch.testing.assert_close(found, grouped(x, weight, sizes).float())
    assert len(traced) == 1


X, WEIGHT, OUT = torch.ones(4, 2), torch.ones(2, 2, 3), zeros(4, 3)
ONE, IDS, CODED = torch.ones(1), torch.tensor([0, 1, 2, 4]), bytes_of(4, 2)
REFUSALS = [
    ("GroupedMatmul", "must add up to the 4 rows", X, WEIGHT, [2, 1], OUT),
    ("GroupedMatmul", "no size may be negative", X, WEIGHT, [5, -1], OUT),
    ("GroupedMatmul", "must add up to the 4 rows", X, WEIGHT, [2**32 + 2, 2], OUT),
    ("GroupedMatmul", "3 groups need as many matrices", X, WEIGHT, [2, 1, 1], OUT),
    ("GroupedMatmul", "there must be a group", X, WEIGHT, [], OUT),
    ("GroupedMatmul", "`inner`", X, torch.ones(2, 3, 3), [2, 2], OUT),
    ("GroupedMatmulWeightList", "`weights` is empty", X, [], [4], OUT),
    ("QuantGroupedMatmulDequant", "ends must rise to the 4 rows", X, WEIGHT, ONE, [2, 2], OUT),
    ("GroupedBiasAddGrad", "first bound must be 0", X, torch.tensor([1, 4]), zeros(1, 2)),
    ("Quantize", "f32 is no type to quantise to", X, ONE, None, zeros(4, 2)),
    ("Quantize", "does not broadcast", X, torch.ones(3), None, CODED),
    ("QuantMatmul", "a scale holds floats", CODED, bytes_of(2, 3), IDS[:3].clone(), OUT),
    ("DynamicQuant", "needs signs", X, zeros(4, 2, dtype=torch.uint8), zeros(4)),
    ("DynamicQuant", "cannot be held in f16", X, CODED, zeros(4).half()),
    ("DynamicBlockQuant", "a block cannot have 0", X, 0, CODED, zeros(4)),
    ("DynamicBlockQuant", "`scales` has the shape", X, 1, CODED, zeros(4)),
    ("RmsNormQuant", "`scale` must be above 0", X, None, 0.0, 0.0, 0.5, CODED),
    ("FakeQuant", "`scale` must be above 0", X, -1.0, 0.0, -8, 7, zeros(4, 2)),
    ("InplaceQuantScatter", "length 4", CODED, IDS, X, 1.0),
    ("ConvertWeightToINT4Pack", "outside -8 to 7", IDS * 2, bytes_of(2)),
    ("MatmulMxFp8", "needs scales of shape", X, X, X.T.clone(), zeros(1, 4), zeros(4, 4)),
    ("MoeTokenPermute", "length 4", X, IDS, 4, zeros(4, 2), IDS * 0),
    ("MoeTokenPermute", r"`experts` is \[4\]", X, IDS[:3].clone(), 4, zeros(4, 2), IDS * 0),
    ("MoeTokenUnpermute", "length 4", X, IDS, None, zeros(4, 2)),
    ("MoeFinalizeRouting", r"`weights` is \[2, 2\]", X, IDS, X, 2, zeros(2, 2)),
]


@pytest.mark.long
@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal[0])
def test_bad_arguments_are_refused_and_nothing_is_written(acl, refusal):
    name, words, *arguments = refusal
    on_device = [each_tensor(DeviceTensor, value) for value in arguments]
    with pytest.raises(AclError, match=words):
        call(name, *on_device)
    for before, after in zip(arguments, on_device, strict=True):
        if isinstance(after, DeviceTensor):
            assert torch.equal(after.read(), before)
