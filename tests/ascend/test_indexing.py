"""Scatters whose operands share memory, and what the shape and index operators refuse."""

import time

import pytest
import torch
from support.backends import EMULATORS

from ascend import client
from ascend.client import AclError, DeviceTensor, call, each_tensor

ROWS = torch.tensor([3, 0])


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


@pytest.mark.parametrize(
    "on", ["cpu", *(pytest.param(name, marks=pytest.mark.long) for name in EMULATORS)]
)
def test_a_scatter_may_share_memory_with_its_operands(on, monkeypatch):
    # The offsets of x, the source and the output: apart, in place, overlapping and misaligned.
    placements = (0, 20, 32), (0, 20, 0), (0, 20, 4), (4, 20, 0), (0, 8, 0), (0, 32, 32), (1, 20, 1)
    with client.session(on, monkeypatch):
        for x, source, out in placements:
            memory, expected = DeviceTensor(before := ramp(48)), ramp(48)
            views = [
                memory.view((rows, 4), (4, 1), offset)
                for rows, offset in ((4, x), (2, source), (4, out))
            ]
            call("ScatterUpdate", views[0], DeviceTensor(ROWS), *views[1:])
            updated = (
                before[x : x + 16].view(4, 4).index_copy(0, ROWS, before[source:][:8].view(2, 4))
            )
            expected[out : out + 16] = updated.flatten()
            assert memory.read().tolist() == expected.tolist(), (x, source, out)


@pytest.mark.long
def test_a_write_to_a_cache_costs_far_less_than_a_copy_of_it(acl):
    cache, spare = (DeviceTensor(torch.zeros(2048, 16, 512).half()) for _ in range(2))
    rows, slots = DeviceTensor(torch.ones(2, 512).half()), DeviceTensor(ROWS)

    def seconds(*arguments):
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    write = min(seconds("ScatterPaCache", rows, cache, slots) for _ in range(20))
    copy = min(seconds("Copy", cache, spare) for _ in range(3))
    assert write < copy / 5
    assert cache.read().sum(dtype=torch.float32) == 2 * 512


X, VECTOR, FAR = ramp(3, 4), ramp(4), torch.tensor([0, 2**32])
TRUE = torch.ones(3, 4, dtype=torch.bool)
REFUSALS = [
    ("Embedding", "outside a dimension of length 3", X, FAR, ramp(2, 4)),
    ("Embedding", "indices are integers", X, ramp(2), ramp(2, 4)),
    ("Gather", "longer than the tensor", X, 1, ROWS.repeat(5, 1), ramp(5, 2)),
    ("GatherV2", "must share 1 dimensions", X, 1, 1, ROWS.repeat(2, 1), ramp(2, 2)),
    ("GatherNd", "cannot take 3 indices", X, torch.zeros(2, 3).long(), ramp(2)),
    ("IndexSelect", "an empty axis", ramp(0, 4), 0, ROWS, ramp(2, 4)),
    ("Take", "outside a dimension of length 12", X, torch.tensor([-13]), ramp(1)),
    ("InplaceScatterUpdate", "outside a dimension of length 3", X, ROWS, ramp(2, 4)),
    ("InplaceScatterUpdate", "select the shape", X, ROWS, ramp(2, 3)),
    ("InplaceScatter", "`reduce` is from 0 to 4", X, 1, ROWS, ramp(3, 2), 5),
    ("InplaceIndexCopy", "cannot take f32", X.long(), 1, ROWS, ramp(3, 2)),
    ("MaskedSelect", "more than the 4 elements", X, TRUE, VECTOR, torch.tensor(0)),
    ("InplaceMaskedScatter", "more than the 4 elements", X, TRUE, VECTOR),
    ("ScatterPaCache", "length 6", ramp(2, 4), ramp(2, 3, 4), torch.tensor([1, 6])),
    ("EmbeddingBag", "must rise from 0", X, ROWS * 0, torch.tensor([1, 2]), 0, ramp(2, 4)),
    ("RepeatInterleaveTensor", "must add up to 4", ramp(2), ROWS, 4, VECTOR),
    ("Permute", "names a dimension twice", X, [0, -2], X),
    ("Cat", "ranks differ", [X, VECTOR], 0, ramp(4, 4)),
    ("Cat", "4.* 3|3.* 4", [X, ramp(1, 3)], 0, ramp(4, 4)),
    ("SplitWithSize", "parts of 1, 1 make up", X, 0, [ramp(1, 4), ramp(1, 4)]),
    ("Slice", "a step cannot be 0", X, 0, 0, 3, 0, X),
    ("Narrow", "do not fit", X, 0, 2, 2, ramp(2, 4)),
    ("Expandv", "cannot be repeated", VECTOR, [6], ramp(6)),
    ("AsStrided", "element 12 is outside", X, [4], [4], 0, VECTOR),
    ("PixelShuffle", "`factor` must be above 0", ramp(4, 1, 1), -2, ramp(1, 2, 2)),
    ("TransDataNZ2ND", "is stored as", ramp(2, 1, 16, 16), X),
    ("Im2col", "a window fits", ramp(1, 2, 2), [3, 3], [1, 1], [0, 0], [1, 1], ramp(9, 0)),
    ("ReflectionPad1d", "a width of 4 exceeds 3", X, [4, 0], ramp(3, 8)),
    ("ConstantPadNd", "needs 4 widths", X, [1, 1], 0.0, ramp(3, 6)),
    ("Arange", "does not have the 4 elements", 0.0, 5.0, 1.0, VECTOR),
    ("Arange", "does not have the 4 elements", 0.0, 3.0, 1.0, VECTOR),
    ("Arange", "does not have the 4 elements", 0.0, 4.0, -1.0, VECTOR),
    ("OneHot", "outside a dimension of length 3", ROWS, 3, 1.0, 0.0, ramp(2, 3)),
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
