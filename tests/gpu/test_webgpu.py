"""The device `webgpu`: its adapter's limits, and smaller ones, its buffers, and opening it."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import assert_same, f32, normal
from support.backends import require_device
from support.tools import refused, specialize

import cancho_gpu as cg
from cancho_gpu import _native
from cancho_gpu.lower.wgsl import AdapterProfile
from cancho_gpu.runtime.calls.compiled import Compiled
from cancho_gpu.runtime.devices.registry import open_device
from cancho_gpu.runtime.devices.webgpu.adapters import _min_subgroup_size
from cancho_gpu.runtime.devices.webgpu.device import WebGpu

DOUBLE = """algo double dyn n in x: {0}[n] out y: {0}[n] {{
    grid i over cdiv(n, 64) store (load x[i * 64 ; 64] else 0) * 2 -> y[i * 64] clip }}"""


@pytest.fixture
def device():
    return open_device(require_device("webgpu"))


def limited(device, profile):
    lesser = WebGpu(replace(device.adapter, profile=profile, max_bindings=8))
    lesser._is_trusted = True  # the self-check's tensors would not fit
    return lesser


@pytest.fixture
def small(device):
    """The same adapter with WebGPU's least limits, and bindings of 4 KiB."""
    profile = AdapterProfile(has_f16=device.adapter.profile.has_f16, binding_bytes=4096)
    return limited(device, profile)


def compiled(device, text):
    return Compiled(specialize(text)._function(device.target), device, "exact", {})


def python(text, **env):
    done = subprocess.run(
        [sys.executable, "-c", text], capture_output=True, text=True, env=os.environ | env
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("dtype", ["f32", "f16", "i8", "i64"])
def test_tensors_take_more_bindings_as_they_grow(small, dtype):
    run, one = compiled(small, DOUBLE.format(dtype)), normal(1, dtype=dtype)
    for size in (9, 4096, 4096 + 9, 3 * 4096 - 9, 0):
        x = (normal(size // one.itemsize) * 20).astype(one.dtype)
        assert_same(run(x), x * 2)


def test_wide_loads_and_scratch_cross_bindings(small):
    profile = replace(small.adapter.profile, binding_bytes=16_384)
    device = limited(small, profile)
    text = """algo turn in x: f32[40, 128] out y: f32[128, 40] {
        store transpose(cumsum(load x)) + transpose(load x) -> y }"""
    assert specialize(text).emit("webgpu").scratch_bytes > profile.binding_bytes
    x = np.round(normal(40, 128) * 9)
    assert_same(compiled(device, text)(x), (x.cumsum(1) + x).T)
    copy = "algo copy in x: f32[5120] out y: f32[5120] { store load x -> y }"
    assert "array<vec4u>" in specialize(copy).emit("webgpu").source
    assert_same(compiled(device, copy)(x.ravel()), x.ravel())
    assert "8 bindings of 4096" in refused("device", compiled, small, copy).message


def test_weights_beyond_the_adapters_own_binding(device):
    rows = device.adapter.profile.binding_bytes // 1024 + 3
    if rows > 1 << 18:
        pytest.skip("this adapter's bindings are too large to fill")
    table = np.zeros((rows, 256), np.float32)
    table[-6:] = normal(6, 256)
    run = specialize(f"""algo last in table: f32[{rows}, 256] out y: f32[6, 256] {{
        grid i over 6 store load table[{rows - 6} + i, 0 ; 1, 256] -> y[i, 0] }}""")
    assert_same(run.compile("webgpu", weights={"table": table})(), table[-6:])


def test_more_tensors_than_bindings(small):
    params = " ".join(f"in x{n}: i16[{n + 1}] inout y{n}: i16[{n + 1}]" for n in range(7))
    stores = " ".join(f"store load x{n} * 3 + load y{n} -> y{n}" for n in range(7))
    pairs = [np.arange(2 * n + 2, dtype=np.int16).reshape(2, -1) - n for n in range(7)]
    found = compiled(small, f"algo many {params} {{ {stores} }}")(
        *(row.copy() for pair in pairs for row in pair)
    )
    for y, (x, before) in zip(found, pairs, strict=True):
        assert_same(y, x * 3 + before)


@pytest.mark.parametrize(("rows", "columns"), [(1, 70_001), (70_001, 1), (263, 257)])
def test_a_grid_longer_than_a_dispatch(device, rows, columns):
    run = compiled(
        device,
        """algo number dyn m, n out y: i32[m, n] {
        grid i over m, j over n store full(i32[1, 1], i * 3 + j) -> y[i, j] }
        schedule number for webgpu { threads 1 }""",
    )
    i, j = np.indices((rows, columns))
    assert_same(run(m=rows, n=columns), i * 3 + j)


def test_neighbours_in_one_word_are_stored_by_different_instances(small):
    run = compiled(
        small,
        """algo bytes inout y: u8[1001] inout z: bf16[1001] { grid i over 1000
        store full(u8[1], mod(i, 251)) -> y[i] store cast(bf16, full(f32[1], mod(i, 7))) -> z[i] }""",
    )
    y, z = run(np.full(1001, 255, np.uint8), np.full(1001, -1, normal(1, dtype="bf16").dtype))
    assert_same(y, [*np.arange(1000) % 251, 255])
    assert_same(z, [*np.arange(1000) % 7, -1])


def test_indices_that_need_64_bits(device):
    run = compiled(
        device,
        """algo far dyn a, b, c out y: i64[6] {
        store full(i64[1], div(a * b, c)) -> y[0]
        store full(i64[1], mod(a * b, c)) -> y[1]
        store full(i64[1], div(-a * b, 7)) -> y[2]
        store full(i64[1], min(a * b, a * 5 + c)) -> y[3]
        for k in a * 4 .. a * 4 + 2 { store full(i64[1], k) -> y[4 + k - a * 4] } }""",
    )
    for a, b, c in [(2**31 - 1, 2**31 - 3, 1_000_003), (5, 3, 4), (2**30, 9, 0)]:
        floors = divmod(a * b, c) if c else (0, 0)
        expected = [*floors, -a * b // 7, min(a * b, a * 5 + c), a * 4, a * 4 + 1]
        assert_same(run(a=a, b=b, c=c), expected)


def test_the_driver_may_not_simplify_arithmetic(device):
    run = compiled(
        device,
        """algo strict in x: f32[4] out y: f32[3, 4] { let t = load x
        store &t - &t -> y[0, 0] store &t * 0 -> y[1, 0] store (t + 16777216) + -16777216 -> y[2, 0] }""",
    )
    x = f32([np.inf, np.nan, 0.75, 3])
    with np.errstate(invalid="ignore"):
        assert_same(run(x), [x - x, x * 0, x + f32(2**24) - f32(2**24)])


def test_what_it_cannot_do_is_refused_when_compiling(device):
    def refusal(rule, text):
        return refused(rule, specialize(text).compile, "webgpu").message

    message = refusal("lowering", DOUBLE.format("f64"))
    assert message == 'webgpu has no f64, unless you ask for it with `f64="software"`'
    vast = "algo vast in x: f32[65536, 32768] out y: f32[1, 1] { store load x[0, 0 ; 1, 1] -> y }"
    assert re.match("`x` has 8589934592 bytes, .* largest buffer", refusal("device", vast))
    assert "largest buffer" in refused("device", device.native.allocate, 1 << 33).message


def test_a_loop_that_the_driver_cuts_short_is_an_error(device):
    if not device.adapter.profile.caps_loops:
        pytest.skip("this driver lets loops run to their end")
    run = compiled(
        device,
        """algo count dyn n inout y: i32[1] { for k in 0 .. n { store load y * 3 + 1 -> y } }
        schedule count for webgpu { threads 1 }""",
    )
    assert "65,535" in refused("device", run, np.zeros(1, np.int32), n=70_000).message
    assert_same(run(np.zeros(1, np.int32), n=3), [13])


@pytest.mark.parametrize(("name", "size"), [("Apple M4 Max", 32), ("Intel Iris Plus", 4)])
def test_apples_gpus_have_wider_subgroups_than_wgpu_says_of_metal(name, size):
    info = {"backend_type": "Metal", "device": name, "subgroup_min_size": 4}
    assert _min_subgroup_size(info) == size


def test_buffers_take_any_range_of_bytes_and_grow(device):
    buffer, expected = device.native.allocate(23), np.zeros(4001, np.uint8)
    for number, (start, size) in enumerate([(0, 23), (1, 2), (3, 9), (22, 1), (8, 8), (5, 0)]):
        expected[start : start + size] = piece = np.arange(size, dtype=np.uint8) + 30 * number
        buffer.write(start, piece)
    buffer.grow(4001)
    for start, size in [(0, 4001), (1, 1), (3, 7), (21, 6)]:
        buffer.read(start, found := np.empty(size, np.uint8))
        assert_same(found, expected[start : start + size])
    refused("bounds", buffer.write, 4000, np.zeros(2, np.uint8))
    assert not buffer.overlaps(device.native.allocate(4001))


def test_a_plan_is_validated_and_follows_its_buffers(device):
    function = specialize(DOUBLE.format("f32"))._function(device.target)
    plan, between = _native.Plan(device.native, 1), device.native.allocate(16)
    for buffers in ([0, between], [between, 1]):
        plan.add(device.pipeline(function, "exact", {}), buffers, [_native.Formula([0, "word"])])
    for n in (4, 300):
        x, y = (device.native.allocate(4 * n) for _ in range(2))
        x.write(0, normal(n))
        if n > 4:
            refused("shape", plan.run, [n], [x, y])
        between.grow(4 * n)
        plan.run([n], [x, y])
        y.read(0, found := np.empty(n, np.float32))
        assert_same(found, normal(n) * 4)
    refused("device", plan.run, [4], [open_device("cpu").native.allocate(16), y])


def test_tensors_stay_on_it_and_leave_as_copies(device):
    run = specialize(DOUBLE.format("f32")).compile("webgpu")
    y = run(run(cg.asarray(normal(99), device="webgpu")))
    assert y.device == "webgpu"
    assert_same(y.numpy(), normal(99) * 4)
    assert_same(np.from_dlpack(y), normal(99) * 4)
    with pytest.raises(BufferError):
        y.__dlpack__(copy=False)


def test_features_are_used_unless_they_are_turned_off(device, monkeypatch):
    kernel = specialize(
        "algo sums in x: f32[3, 64] out y: f16[3] { store cast(f16, rowsum load x) -> y }"
    )

    def features(device):
        text = device.code(kernel._function(device.target), "exact", {}).source
        marks = {"f16": "enable f16;", "subgroups": "subgroupShuffle"}
        return [name for name, mark in marks.items() if mark in text]

    assert ", ".join(features(device)) == device.details["features"].replace("none", "")
    monkeypatch.setenv("CANCHO_GPU_WEBGPU_WITHOUT", "f16, subgroups")
    assert features(open_device("webgpu")) == []
    monkeypatch.setenv("CANCHO_GPU_WEBGPU_WITHOUT", "f61")
    refused("usage", open_device, "webgpu")


def test_an_adapter_is_chosen_by_name(device, monkeypatch):
    monkeypatch.setenv("CANCHO_GPU_ADAPTER", device.description[:6].upper())
    assert open_device("webgpu").description == device.description
    monkeypatch.setenv("CANCHO_GPU_ADAPTER", "abacus")
    assert device.adapter.description in refused("device", open_device, "webgpu").message


def test_it_opens_runs_and_ends_in_silence(device):
    chosen = python(f"""if True:
        import numpy as np, cancho_gpu as cg
        from cancho_gpu.runtime.devices.registry import open_device
        run = cg.parse({DOUBLE.format("f32")!r}).specialize().compile("webgpu")
        kept = run(cg.asarray(np.ones(9, np.float32), device="webgpu"))
        print(open_device(None).name)""")
    assert chosen != "webgpu\n" or not device.is_software


def test_without_the_package_it_says_what_to_install():
    printed = python("""if True:
        import sys, cancho_gpu as cg
        from cancho_gpu.runtime.devices.registry import survey
        sys.modules["wgpu"] = None
        print("webgpu" in cg.devices(), survey()["webgpu"])""")
    assert printed.startswith("False") and "pip install 'cancho-gpu[webgpu]'" in printed
