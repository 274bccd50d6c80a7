"""libascendcl's memory, streams, capture and calls by name, and its answers to bad input."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_void_p

import pytest
import torch

from ascend import client
from ascend.client import (
    ND,
    ON_DEVICE,
    TO_DEVICE,
    TO_HOST,
    AclError,
    DeviceTensor,
    call,
    integers,
    made,
    ok,
    prepare,
)

INVALID, NOT_FOUND, UNINITIALISED, BAD_ALLOC, NO_DEVICE = 100000, 100024, 100001, 200000, 200002
NULL_ARGUMENT, INVALID_ARGUMENT = 161001, 161002


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


def refused(status, words, function, *arguments):
    with pytest.raises(AclError, match=words) as raised:
        ok(function(*arguments))
    assert raised.value.status == status


def test_nothing_works_outside_a_session():
    acl = client.library()
    refused(
        UNINITIALISED, "`aclInit` has not been called", acl.aclrtMalloc, byref(c_void_p()), 4, 0
    )
    refused(100037, "no `aclInit`", acl.aclFinalize)


def test_memory_is_copied_by_rows_and_filled_in_part(acl):
    source, target = DeviceTensor(ramp(4, 6)), DeviceTensor(torch.ones(4, 5))
    ok(acl.aclrtMemcpy2d(target.address + 4, 20, source.address + 8, 24, 12, 3, ON_DEVICE))
    ok(acl.aclrtMemset(target.address + 60, 20, 0, 8))
    expected = torch.ones(4, 5)
    expected[:3, 1:4], expected[3, :2] = ramp(4, 6)[:3, 2:5], 0
    assert torch.equal(target.read(), expected)


def test_bad_memory_is_refused(acl):
    host, x = ctypes.create_string_buffer(64), made(acl.aclrtMalloc, 16, 0)
    refused(INVALID, "do not fit in a capacity of 8", acl.aclrtMemcpy, x, 8, host, 16, TO_DEVICE)
    refused(
        INVALID,
        "needs 64 bytes, but its memory has 16",
        acl.aclrtMemcpy,
        x,
        64,
        host,
        64,
        TO_DEVICE,
    )
    refused(INVALID, "`from` is null", acl.aclrtMemcpy, x, 8, None, 8, TO_DEVICE)
    refused(INVALID, "`to` is device memory", acl.aclrtMemcpy, x, 8, x, 8, TO_HOST)
    refused(BAD_ALLOC, "memory", acl.aclrtMalloc, byref(c_void_p()), 2**62, 0)
    refused(NO_DEVICE, "no device 1", acl.aclrtSetDevice, 1)
    ok(acl.aclrtFree(x))
    refused(INVALID, "was freed", acl.aclrtFree, x)
    refused(INVALID, "was freed", acl.aclrtMemcpy, host, 8, x, 8, TO_HOST)


def test_bad_operands_are_refused_and_nothing_is_written(acl):
    x, out, wide = (
        DeviceTensor(ramp(2, 3)),
        DeviceTensor(torch.zeros(2, 3)),
        DeviceTensor(ramp(2, 4)),
    )
    whole, gone = DeviceTensor(torch.zeros(2, 3).int()), DeviceTensor(ramp(2, 3))
    ok(acl.aclDestroyTensor(gone.handle))
    short = acl.aclCreateTensor(integers([9, 3]), 2, 0, None, 0, ND, None, 0, x.address)
    for status, words, *arguments in [
        (NULL_ARGUMENT, "aclnnMulGetWorkspaceSize: `other` is null", x, None, out),
        (INVALID_ARGUMENT, "does not broadcast", x, wide, out),
        (INVALID_ARGUMENT, r"`out` has the shape \[2, 4\]", x, x, wide),
        (INVALID_ARGUMENT, "`out` holds i32", x, x, whole),
        (INVALID_ARGUMENT, "in `other`, the tensor has been destroyed", x, gone, out),
        (INVALID_ARGUMENT, "never one", x, client.scalar(1.0), out),
        (INVALID_ARGUMENT, "needs 108 bytes, but its memory has 24", short, x, out),
        (INVALID_ARGUMENT, "overlap", x, x, out.view((2, 3), (0, 1))),
    ]:
        refused(status, words, call, "Mul", *arguments)
    assert not out.read().any()


def test_a_view_must_lie_in_its_storage(acl):
    with pytest.raises(AclError, match="storage"):
        DeviceTensor(ramp(6)).view((2, 3), (3, 1), offset=1)


def test_an_executor_runs_once_unless_it_is_repeatable(acl):
    x = DeviceTensor(ramp(5))
    once, often = prepare("InplaceMuls", x, 2.0), prepare("InplaceMuls", x, 3.0)
    ok(acl.aclSetAclOpExecutorRepeatable(often))
    refused(INVALID_ARGUMENT, "is aclnnInplaceMuls's", acl.aclnnExp, None, 0, once, None)
    for executor in (once, often, often):
        ok(acl.aclnnInplaceMuls(None, 0, executor, None))
    refused(INVALID_ARGUMENT, "destroyed", acl.aclnnInplaceMuls, None, 0, once, None)
    ok(acl.aclDestroyAclOpExecutor(often))
    assert torch.equal(x.read(), ramp(5) * 18)


def test_operands_may_overlap(acl):
    x = DeviceTensor(ramp(9))
    call("Muls", x.view((8,), (1,)), 2.0, x.view((8,), (1,), offset=1))
    assert torch.equal(x.read()[1:], ramp(8) * 2)


def test_a_whole_real_is_an_integer_beside_integers(acl):
    x = DeviceTensor(torch.tensor([2**40 + 1]))
    call("InplaceMuls", x, 3.0)
    assert x.read().item() == 3 * (2**40 + 1)
    refused(INVALID_ARGUMENT, "needs floats", call, "InplaceMuls", x, 2.5)


def test_alpha_is_applied_with_one_rounding(acl):
    other = torch.rand(99, generator=torch.Generator().manual_seed(0))
    x = -2.5 * other
    found = client.run("Add", {"x": x, "other": other, "alpha": 2.5, "out": torch.zeros(99)})["out"]
    assert torch.equal(found, (x.double() + 2.5 * other.double()).float())


def test_a_capture_runs_only_when_replayed_and_takes_in_a_stream_that_waits_for_it(acl):
    x, calls = DeviceTensor(ramp(5)), []
    first, second = made(acl.aclrtCreateStream), made(acl.aclrtCreateStream)
    event = made(acl.aclrtCreateEvent)
    callback = ctypes.CFUNCTYPE(None, c_void_p)(calls.append)
    ok(acl.aclmdlRICaptureBegin(first, 0))
    call("InplaceMuls", x, 2.0, stream=first)
    ok(acl.aclrtRecordEvent(event, first))
    ok(acl.aclrtStreamWaitEvent(second, event))
    call("InplaceAdds", x, 1.0, None, stream=second)
    ok(acl.aclrtLaunchCallback(callback, 7, 1, second))
    ok(acl.aclmdlRICaptureGetInfo(second, byref(status := c_int()), None))
    refused(INVALID, "is capturing", acl.aclrtSynchronizeStream, first)
    ok(acl.aclmdlRICaptureEnd(first, byref(graph := c_void_p())))
    assert status.value == 1 and not calls and torch.equal(x.read(), ramp(5))

    for _ in range(2):
        ok(acl.aclmdlRIExecuteAsync(graph, first))
    ok(acl.aclrtSynchronizeStream(first))

    assert calls == [7, 7] and torch.equal(x.read(), ramp(5) * 4 + 3)
    ok(acl.aclmdlRIDestroy(graph))
    refused(INVALID, "graph has been destroyed", acl.aclmdlRIExecuteAsync, graph, first)
    ok(acl.aclrtDestroyStream(second))
    refused(INVALID, "stream has been destroyed", acl.aclrtSynchronizeStream, second)


def test_events_are_timed_in_order(acl):
    start, end, elapsed = made(acl.aclrtCreateEvent), made(acl.aclrtCreateEvent), c_float()
    ok(acl.aclrtRecordEvent(start, None))
    refused(INVALID, "not been recorded", acl.aclrtEventElapsedTime, byref(elapsed), start, end)
    ok(acl.aclrtRecordEvent(end, None))
    ok(acl.aclrtEventElapsedTime(byref(elapsed), start, end))
    assert elapsed.value > 0


def test_threads_may_call_at_once(acl):
    def doubled(start):
        x = DeviceTensor(ramp(5) + start)
        for _ in range(20):
            call("InplaceMuls", x, 2.0)
        return x.read()

    with ThreadPoolExecutor(4) as pool:
        for start, found in enumerate(pool.map(doubled, range(8))):
            assert torch.equal(found, (ramp(5) + start) * 2**20)


def by_name(acl, name, inputs, output, attributes=None):
    def described(tensors):
        array = c_void_p * len(tensors)
        descs = (
            acl.aclCreateTensorDesc(0, x.host.ndim, integers(x.host.shape), ND) for x in tensors
        )
        buffers = (acl.aclCreateDataBuffer(x.address, x.host.nbytes) for x in tensors)
        return len(tensors), array(*descs), array(*buffers)

    return acl.aclopExecuteV2(name, *described(inputs), *described([output]), attributes, None)


def test_an_operator_is_called_by_name(acl):
    x, out, attributes = (
        DeviceTensor(ramp(2, 3)),
        DeviceTensor(torch.zeros(2, 3)),
        acl.aclopCreateAttr(),
    )
    ok(acl.aclopSetAttrFloat(attributes, b"alpha", 0.5))
    ok(by_name(acl, b"Add", [x, x], out, attributes))
    assert torch.equal(out.read(), ramp(2, 3) * 1.5)
    refused(
        INVALID, "`Mul` has no attribute `alpha`", by_name, acl, b"Mul", [x, x], out, attributes
    )
    refused(INVALID, "takes fewer tensors", by_name, acl, b"Exp", [x, x], out)
    refused(NOT_FOUND, "no operator `Maximun`.*Maximum", by_name, acl, b"Maximun", [x, x], out)
