"""The data types that are decoded from bytes, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.backends import EMULATORS

from ascend import client

CODES = {"int4": 67, "float8_e8m0fnu": 70, "float6_e2m3fn": 72, "float6_e3m2fn": 73}
CODES |= {"float4_e2m1fn": 74}
RUNS = [
    pytest.param(name, on, marks=[] if (name, on) == ("float4_e2m1fn", "cpu") else pytest.mark.long)
    for name in CODES
    for on in ("cpu", *EMULATORS)
]


def view(storage, code, count, stride=1, offset=0):
    shape, whole = client.integers([count]), client.integers([2 * storage.host.numel()])
    strides = client.integers([stride])
    return client.library().aclCreateTensor(
        shape, 1, code, strides, offset, client.ND, whole, 1, storage.address
    )


def samples(dtype, bits):
    """Every value, each tie and its neighbours, and values past the ends: an odd count of them."""
    values = np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32)
    if dtype is ml_dtypes.int4:
        return values[:-1].astype(np.int8)
    rising = np.unique(values[np.abs(values) >= 2.0**-126])
    ties = rising[:-1] / 2 + rising[1:] / 2
    near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    every = np.concatenate([[0.3, 0.03, 0.25, -1e9, 1e9], values[values == values], ties, *near])
    return every[1 - len(every) % 2 :].astype(np.float32)


@pytest.mark.parametrize(("name", "on"), RUNS)
def test_a_cast_there_and_back(name, on, monkeypatch):
    dtype = getattr(ml_dtypes, name)
    bits = 4 if name == "int4" else ml_dtypes.finfo(dtype).bits
    x = samples(dtype, bits)
    codes = x.astype(dtype).view(np.uint8) & (2**bits - 1)
    if bits == 4:
        codes = np.append(codes, np.uint8(0)).reshape(-1, 2) @ np.array([1, 16], np.uint8)
    with client.session(on, monkeypatch):
        given, back = (client.DeviceTensor(torch.from_numpy(each)) for each in (x, x * 0))
        stored = client.DeviceTensor(torch.zeros(len(codes), dtype=torch.uint8))
        narrow = view(stored, CODES[name], len(x))
        client.call("Cast", given, None, narrow)
        client.call("Cast", narrow, None, back)
        np.testing.assert_array_equal(stored.read().numpy(), codes)
        np.testing.assert_array_equal(back.read().numpy(), x.astype(dtype).astype(x.dtype))


def test_a_view_that_splits_bytes_is_refused(monkeypatch):
    with client.session("cpu", monkeypatch):
        stored = client.DeviceTensor(torch.zeros(4, dtype=torch.int8))
        assert not view(stored, CODES["int4"], 4, offset=1)
        with pytest.raises(client.AclError, match="must be dense"):
            client.call("Cast", view(stored, CODES["int4"], 4, stride=2), None, stored)
