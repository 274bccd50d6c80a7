"""Tensors, DLPack and other libraries' streams on `cuda`, over the stand-in driver."""

import ctypes
import sys
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, f32, normal
from support.plans import CENTRE, centred
from support.tools import refused, specialize
from tensors.work import invoke

import cancho_gpu as cg
from cancho_gpu import _native
from cancho_gpu.ir.types import F32
from cancho_gpu.runtime.arguments import ArraySpec
from cancho_gpu.runtime.calls import dispatch
from cancho_gpu.runtime.devices import registry

pytestmark = pytest.mark.xdist_group("cuda")

SCALE = "algo scale dyn n, a: f32 in x: f32[n] out y: f32[n] { grid i over n store load x[i ; 1] * a -> y[i] }"
CUDA, PRIMARY_CONTEXTS, LAUNCH_FAILED = 2, (c_void_p(0x1000), c_void_p(0x2000)), 719
ONE_AND_A_HALF = 0x3FC00000

capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Library:
    """As much of CuPy as is used, with a side stream. Its work runs only when it is waited for."""

    def __init__(self, gpu, ordinal=0):
        self._driver, self.stream, self.ordinal = gpu.driver, c_void_p(), ordinal
        self.current = 0  # the library's own idea of the current GPU
        self.call("cuStreamCreate", byref(self.stream), 1)
        self.cuda = SimpleNamespace(get_current_stream=self._current_stream, Device=self._select)
        self.ndarray = Array

    @contextmanager
    def _select(self, ordinal):
        before, self.current = self.current, ordinal
        yield
        self.current = before

    def _current_stream(self):
        assert self.current == self.ordinal
        return SimpleNamespace(ptr=self.stream.value)

    def call(self, name, *arguments):
        self._driver.cuCtxPushCurrent_v2(PRIMARY_CONTEXTS[self.ordinal])
        result = getattr(self._driver, name)(*arguments)
        self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        assert result == 0

    def empty(self, shape, dtype):
        address, size = c_void_p(), int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size // 256 * 256 + 256))
        memory = (ctypes.c_char * size).from_address(address.value)
        return Array(self, np.frombuffer(memory, dtype).reshape(shape))

    def zeros(self, shape, dtype):
        return self.produce(self.empty(shape, dtype), 0)

    def produce(self, x, bits):
        where = c_void_p(x.memory.ctypes.data)
        self.call("cuMemsetD32Async", where, bits, c_size_t(x.memory.size), self.stream)
        return x

    def wait(self):
        self.call("cuStreamSynchronize", self.stream)


class Producer:
    def __init__(self, library, memory):
        self.library, self.memory = library, memory

    def __dlpack_device__(self):
        return CUDA, self.library.ordinal

    def __dlpack__(self, stream=None):
        if stream != -1:
            self.library.call("cuEventCreate", byref(event := c_void_p()), 2)
            self.library.call("cuEventRecord", event, self.library.stream)
            self.library.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        capsule = self.memory.__dlpack__()
        ctypes.c_int.from_address(capsule_pointer(capsule, b"dltensor") + 8).value = CUDA
        return capsule


class Array(Producer):
    def copy(self, order):
        self.library.wait()
        copy = self.library.empty(self.memory.shape, self.memory.dtype)
        copy.memory[...] = self.memory
        return copy


@pytest.fixture
def cupy(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", library := Library(gpu))
    monkeypatch.setattr(dispatch, "_enqueued", set())
    return library


@pytest.fixture
def scale(gpu):
    return specialize(SCALE).compile("cuda")


def scaling_plan():
    """From buffer 0 to buffer 1. Its second parameter is the factor's bits."""
    device = registry.open_device("cuda")
    plan = _native.Plan(device.native, 2)
    pipeline = device.pipeline(specialize(SCALE)._function(device.target), "exact", {})
    plan.add(pipeline, [0, 1], [_native.Formula([at, "word"]) for at in range(2)])
    return device, plan


def test_results_stay_on_the_gpu_and_failures_surface_at_the_wait(gpu, scale):
    x = cg.asarray(normal(5), "cuda")
    gpu.count("bytes back")
    y = scale(scale(x, a=2), a=4).wait()
    assert gpu.count("bytes back") == [0]
    assert_same(y.numpy(), normal(5) * 8)
    gpu["fail cuLaunchKernel"] = LAUNCH_FAILED
    refused("device", scale(scale(x, a=2), a=2).wait)
    assert_same(scale(x, a=2).to("cpu").numpy(), normal(5) * 2)
    refused("device", scale, x.to("cpu").wait(), a=2)


def test_a_plan_follows_its_buffers_and_makes_a_graph_only_when_they_repeat(gpu):
    device, plan = scaling_plan()
    one, other = ([device.upload(f32([k] * 4), F32).buffer for k in (v, 0)] for v in (2, 4))
    gpu.count("cuGraphLaunch")
    for buffers, value, graphs in [(one, 3, 0), (one, 3, 1), (other, 6, 0), (one, 3, 0)]:
        buffers[1].write(0, found := np.zeros(4, np.float32))
        plan.run([4, ONE_AND_A_HALF], buffers)
        buffers[1].read(0, found)
        assert (found.tolist(), gpu.count("cuGraphLaunch")) == ([value] * 4, [graphs])
    refused("device", plan.run, [4, 0], [one[0], registry.open_device("cpu").native.allocate(16)])


def test_a_kernel_joins_the_callers_stream_and_waits_for_nothing(gpu, cupy, scale):
    x = cupy.produce(cupy.empty((6,), "f4"), ONE_AND_A_HALF)
    gpu.count("cuStreamSynchronize")
    y = scale(x, a=2)
    assert (type(y), gpu.count("cuStreamSynchronize")) == (Array, [0])
    assert np.isnan(y.memory).all()
    cupy.wait()
    assert_same(y.memory, [3] * 6)
    refused("alias", scale, x, a=2, out=x)
    refused("device", scale, x, a=2, out=normal(6))


def test_a_captured_call_is_rerun_by_the_callers_graph(cupy, scale):
    x, graph, executable = cupy.empty((6,), "f4"), c_void_p(), c_void_p()
    cupy.call("cuStreamBeginCapture_v2", cupy.stream, 1)
    y = scale(scale(x, a=2), a=3)
    cupy.call("cuStreamEndCapture", cupy.stream, byref(graph))
    cupy.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_size_t(0))
    for value in (1, 5):
        x.memory[:] = value
        scale(x, a=7)
        cupy.call("cuGraphLaunch", executable, cupy.stream)
        cupy.wait()
        assert_same(y.memory, [6 * value] * 6)


def test_scratch_comes_from_the_callers_allocator(cupy):
    kernel = specialize("""algo large dyn n in x: f32[n, 300, 220] out y: f32[n, 220, 300] {
        grid i over n store transpose(cumsum(load x[i, 0, 0 ; 300, 220])) -> y[i, 0, 0] }""")
    assert kernel.emit("nvidia-hopper").scratch_bytes
    x = cupy.empty((2, 300, 220), "f4")
    x.memory[...] = np.round(normal(2, 300, 220))
    y = kernel.compile("cuda")(x)
    cupy.wait()
    assert_same(y.memory, x.memory.cumsum(2).transpose(0, 2, 1))


def test_a_plans_temporaries_come_from_the_callers_allocator(gpu, cupy):
    run, x = specialize(CENTRE).compile("cuda"), cupy.empty((5, 8), "f4")
    x.memory[...] = normal(5, 8)
    gpu.count("cuStreamSynchronize")
    y = run(x, gain=2)
    assert gpu.count("cuStreamSynchronize") == [0]
    cupy.wait()
    assert_close(y.memory, centred(x.memory, 2), 1e-5)


def test_strided_and_misaligned_inputs_are_copied_by_their_library_or_refused(cupy, scale):
    whole = cupy.empty((8,), "f4").memory
    whole[:] = range(8)
    for view in (whole[1:5], whole[::2]):
        y = scale(Array(cupy, view), a=2)
        cupy.wait()
        assert_same(y.memory, view * 2)
        refused("type", scale, Producer(cupy, view), a=2)
        refused("type", scale, y, a=2, out=Array(cupy, view))


def test_other_producers_are_waited_for_and_shared(gpu, cupy, scale):
    x = Producer(cupy, cupy.produce(cupy.empty((6,), "f4"), ONE_AND_A_HALF).memory)
    y = scale(x, a=2)
    assert_same(y.numpy(), [3] * 6)
    assert y.__dlpack_device__() == (CUDA, 0)
    capsule = cg.asarray(x).__dlpack__(stream=cupy.stream.value)
    address = c_void_p.from_address(capsule_pointer(capsule, b"dltensor")).value
    assert address == x.memory.ctypes.data
    assert_same(np.from_dlpack(y, device="cpu"), [3] * 6)


def test_arrays_on_a_second_gpu_are_used_there(gpu, scale, monkeypatch):
    gpu["memory:1"] = 1 << 30
    monkeypatch.setitem(sys.modules, "cupy", cupy := Library(gpu, 1))
    monkeypatch.setattr(dispatch, "_enqueued", set())
    x = cupy.produce(cupy.empty((6,), "f4"), ONE_AND_A_HALF)
    y = specialize(SCALE).compile("cuda:1")(x, a=2)
    cupy.wait()
    assert_same(y.memory, [3] * 6)
    assert cupy.current == 0
    tensor = cg.asarray(y)
    assert (tensor.device, tensor.__dlpack_device__()) == ("cuda:1", (CUDA, 1))
    capsule = tensor.__dlpack__()
    place = (ctypes.c_int * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)
    assert list(place) == [CUDA, 1]
    assert "on cuda:1, and the call runs on cuda" in refused("device", scale, x, a=2).message


def test_invoking_on_a_librarys_arrays_sees_its_stream_and_gives_its_arrays(cupy):
    device, plan = scaling_plan()

    def work(buffers):
        yield plan.run([6, ONE_AND_A_HALF], buffers[::2])

    x = cupy.produce(cupy.empty((6,), "f4"), ONE_AND_A_HALF)
    (y,) = invoke(device, work, [x, np.float32(1)], [ArraySpec(F32, (6,))])
    assert_same(y.memory, [2.25] * 6)


@pytest.mark.long
def test_a_scan_joins_the_callers_stream_and_a_while_loop_waits(gpu, cupy):
    def sums(x):
        return cg.hlo.scan(lambda total, x: (total + x,) * 2, 0.0, x, "n")[1]

    def doubled(x):
        return cg.hlo.while_loop(lambda x: cg.ops.sum(x, "n") < 100, lambda x: x * 2, x)

    function, x = cg.jit(sums, x="n?"), cupy.produce(cupy.empty((6,), "f4"), ONE_AND_A_HALF)
    function(x)
    gpu.count("cuStreamSynchronize")
    y = function(x)
    assert gpu.count("cuStreamSynchronize") == [0]
    cupy.wait()
    assert_same(y.memory, np.arange(1, 7) * 1.5)
    assert_same(cg.jit(doubled, x="n")(x).memory, [24] * 6)


@pytest.mark.long
def test_a_strided_input_is_copied_beside_a_scalar_from_the_host(cupy):
    whole = cupy.empty((6,), "f4")
    whole.memory[:] = np.arange(6)
    y = cg.jit(lambda x, rate: x * rate, x="n")(Array(cupy, whole.memory[::2]), np.float32(2))
    assert_same(y.memory, [0, 4, 8])


def test_an_array_program_joins_the_callers_stream_and_can_be_captured(gpu, cupy):
    def running(x):  # several kernels, with temporaries between them
        return cg.ops.cumsum(x * 2, "n") + 1

    function, x = cg.jit(running, x="n?"), cupy.empty((6,), "f4")
    x.memory[:] = 0
    function(x)
    graph, executable = c_void_p(), c_void_p()
    gpu.count("cuStreamSynchronize")
    cupy.call("cuStreamBeginCapture_v2", cupy.stream, 1)
    y = function(x)
    cupy.call("cuStreamEndCapture", cupy.stream, byref(graph))
    assert (type(y), gpu.count("cuStreamSynchronize")) == (Array, [0])
    cupy.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_size_t(0))
    for value in (1, 5):
        x.memory[:] = value
        cupy.call("cuGraphLaunch", executable, cupy.stream)
        cupy.wait()
        assert_same(y.memory, np.arange(1, 7) * 2 * value + 1)
