"""The device `wasm`. With `--long`, the conformance tests run on it too."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, f64, normal
from support.backends import require_device
from support.packing import random_packed
from support.plans import CENTRE, centred
from support.tools import refused, specialize

import cancho_gpu as cg
from cancho_gpu.ir.types import F32
from cancho_gpu.runtime.devices.device import write_rows
from cancho_gpu.runtime.devices.registry import DEVICES, open_device
from cancho_gpu.runtime.devices.wasm.heap import Heap

LINEAR = """algo linear(W) in x: f32[2, 256] in w: W[20, 256] out y: f32[2, 20] {
    store matmul_nt(load x, load w) -> y }"""


@pytest.fixture(autouse=True)
def wasm():
    return open_device(require_device("wasm"))


def test_a_plan_from_many_threads():
    centre = specialize(CENTRE).compile("wasm")
    inputs = [normal(rows, 8) for rows in (3, 0, 900, 1, 5000, 40) * 4]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: centre(x, gain=2), inputs), strict=True):
            assert_close(y, centred(x, 2), 1e-5)


def test_a_tensor_serves_however_the_device_was_opened():
    centre, x = specialize(CENTRE).compile("wasm", threads=1), normal(3, 8)
    assert_close(np.asarray(centre(cg.asarray(x, "wasm"), gain=3)), centred(x, 3), 1e-5)


def test_each_kernel_keeps_its_own_constants():
    """Two types with different codebooks, which their modules put at one address."""
    x, cases = normal(2, 256), []
    for name in ("iq2_xs", "iq3_xxs"):
        weights, values = random_packed(name, 20, 256, largest=1e3, least=1)
        run = specialize(LINEAR, W=name).compile("wasm", math="fast", weights={"w": weights})
        cases.append((run, f64(x) @ values.T))
    for run, expected in cases * 2:
        assert_close(run(x), expected, 3e-2)


def test_weights_written_in_pieces_that_share_panels(wasm):
    w = normal(21, 6)
    placed = wasm.room_for_weights(F32, w.shape)
    write_rows(placed, [w[11:]], first=11)
    write_rows(placed, [w[:3], w[3:11]])
    placed.buffer.read(0, (found := np.empty((3, 6, 8), np.float32)).reshape(-1).view(np.uint8))
    assert_same(found.transpose(0, 2, 1).reshape(24, 6), np.pad(w, [(0, 3), (0, 0)]))


def test_fma_rounds_once():
    """Products that lie half way between two f32s, which only a tiny addend tips."""
    text = "algo k in a: f32[64] in b: f32[64] in c: f32[64] out y: f32[64] { store fma(load a, load b, load c) -> y }"
    steps = np.arange(64)
    a = ((2**12 + 1 + 2 * steps) * (-1) ** steps).astype(np.float32)
    b = np.full(64, 2**12 + 1, np.float32)
    c = (2.0**-60 * (-1) ** (steps // 2)).astype(np.float32)
    exact = [Fraction(float(x)) * 4097 + Fraction(float(z)) for x, z in zip(a, c, strict=True)]
    expected = [2 * round(value / 2) for value in exact]  # from 2^24 on, f32s are even numbers
    assert_same(specialize(text).compile("wasm")(a, b, c), np.float32(expected))


def test_a_tensor_past_32_bit_memory_is_refused_by_name():
    text = "algo k dyn n out first: i8[n, 1024] out second: i8[n, 1024] out third: i8[n, 1024] {}"
    run = specialize(text).compile("wasm")
    for n, name in (
        (2**22, "first"),
        (2**21, "first"),
        (2**21 - 1, "second"),
        (2**31 - 1, "first"),
    ):
        message = refused("memory", run, n=n).message
        assert f"32-bit memory has no room for `{name}`, which is i8[{n}, 1024]" in message
    assert [each.shape for each in run(n=2)] == [(2, 1024)] * 3


def test_memory_that_is_used_again_is_zeros(wasm):
    wasm.native.allocate(5000).write(0, np.ones(5000, np.uint8))
    buffer = wasm.native.allocate(100)
    buffer.write(0, np.full(100, 7, np.uint8))
    buffer.grow(4000)
    buffer.read(0, found := np.empty(4000, np.uint8))
    assert found.tolist() == [7] * 100 + [0] * 3900


def test_the_heap_gives_no_byte_twice_and_loses_none():
    heap, held, chance = Heap(128, 64_128), [], random.Random(0)
    for _ in range(3000):
        if held and chance.random() < 0.5:
            heap.release(held.pop(chance.randrange(len(held))))
        elif block := heap.allocate(size := chance.randrange(3000)):
            assert len(block) >= size and block.start % 64 == 0
            assert all(block.stop <= other.start or other.stop <= block.start for other in held)
            held.append(block)
    for block in held:
        heap.release(block)
    assert heap.allocate(64_001) is None and heap.allocate(64_000) == range(128, 64_128)


@pytest.mark.parametrize("package", ["wasmtime", "ziglang"])
def test_a_missing_package_says_how_to_get_it(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    said = str(refused("device", DEVICES["wasm"], None, 0))
    assert package in said and "cancho-gpu[wasm]" in said


@pytest.mark.long
def test_a_models_greedy_tokens_are_the_cpus(tmp_path):
    from support.models import save_random

    folder = save_random(tmp_path, "llama")
    found, expected = (
        cg.Model.load(folder, name, "exact").generate("Ships at dawn", max_tokens=12, temperature=0)
        for name in ("wasm", "cpu")
    )
    assert found.token_ids == expected.token_ids and len(found.token_ids) == 12
