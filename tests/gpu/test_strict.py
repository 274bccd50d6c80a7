"""`strict` math: one result on every device, which is also a right one."""

import dataclasses

import numpy as np
import pytest
from support import doubles
from support.arrays import assert_close, normal
from support.backends import EMULATORS, compile_without_optimising, require_device
from support.doubles import assert_same_bits

import cancho_gpu as cg
from cancho_gpu import ops
from cancho_gpu.runtime.calls.compiled import Compiled
from cancho_gpu.runtime.devices.webgpu.adapters import find_adapter
from cancho_gpu.runtime.devices.webgpu.device import WebGpu

# tests/generated compares all of these on random programs.
OTHERS = [*EMULATORS, "wasm", "webgpu"]
OTHERS += [name for name in ("cuda", "hip", "metal") if name in cg.devices()]


def each_device(default):
    marks = {name: () if name == default else pytest.mark.long for name in OTHERS}
    return pytest.mark.parametrize("on", [pytest.param(n, marks=m) for n, m in marks.items()])


@pytest.fixture
def options(on, request, monkeypatch):
    device = require_device(on)
    compile_without_optimising(device, request.config, monkeypatch)
    return {"device": device, "math": "strict", "f64": "software"}


def on_cpu_and_device(compile_with, options, *arrays):
    """The results on one thread of the CPU, once three threads and the device give the same."""
    results = []
    for chosen in ({"threads": 1}, {"threads": 3}, options):
        found = compile_with(**{"device": "cpu", "math": "strict"} | chosen)(*arrays)
        results.append([np.asarray(x) for x in (found if isinstance(found, tuple) else [found])])
    for other in results[1:]:
        for at, (ours, theirs) in enumerate(zip(results[0], other, strict=True)):
            is_same = ours.tobytes() == theirs.tobytes()
            assert is_same, f"result {at} differs in {np.sum(ours != theirs)} elements"
    return results[0]


def tree(terms):
    half = (len(terms) + 1) // 2
    return terms[0] if len(terms) == 1 else tree(terms[:half]) + tree(terms[half:])


def documented_sum(x):
    """A row's sum in the order that docs/numerics.md gives."""
    if x.shape[-1] <= 8:
        return tree(list(x.T))
    whole = x.shape[-1] // 8 * 8
    total = documented_sum(tree(np.split(x[:, :whole], 8, axis=1)))
    return total + documented_sum(x[:, whole:]) if x.shape[-1] % 8 else total


SUMS = """algo sums
  in x: f32[3, 300]
  in w: f32[5, 300]
  out totals: f32[3]
  out running: f32[3, 11]
  out products: f32[3, 5]
  tile depth
{
  store rowsum(load x) -> totals
  store cumsum(load x[0, 0 ; 3, 11]) -> running
  let sums = zeros f32[3, 5]
  let sums = for k in 0 .. 300 / depth with sums {
    yield sums + matmul_nt(load x[0, k * depth ; 3, depth], load w[0, k * depth ; 5, depth])
  }
  store sums -> products
}
schedule sums for nvidia-ada { threads 64, depth 100 }
schedule sums for cpu { depth 300 }
schedule sums for apple-m-series { threads 32, depth 50 }"""


@each_device("emu-metal")
def test_sums_have_the_documented_order_and_the_first_schedules_tiles(options):
    x, w = normal(3, 300), normal(5, 300, seed=1)
    kernel = cg.parse(SUMS).specialize()
    totals, running, products = on_cpu_and_device(kernel.compile, options, x, w)
    assert_same_bits(totals, documented_sum(x), "rowsum")
    sums = x[:, :11].copy()
    for distance in (1, 2, 4, 8):
        sums[:, distance:] = sums[:, :-distance] + sums[:, distance:]
    assert_same_bits(running, sums, "cumsum")
    blocks = (x[:, None] * w).reshape(3, 5, 3, 100).cumsum(axis=3)[..., -1]
    assert_same_bits(products, blocks.cumsum(axis=2)[..., -1], "matmul_nt")


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f64", marks=pytest.mark.long)])
@each_device("emu-cuda")
def test_functions_are_the_same_everywhere_and_within_four_ulps(options, dtype, request):
    every, count = list(doubles.FUNCTIONS), 5000 if request.config.getoption("--long") else 300
    for names in [[name] for name in every] if options["device"] == "webgpu" else [every]:
        x, e = doubles.function_inputs(names, count, np.dtype(f"float{dtype[1:]}"))
        kernel = cg.parse(doubles.functions_kernel(names)).specialize(T=dtype)
        (found,) = on_cpu_and_device(kernel.compile, options, x, e)
        worst = doubles.worst_ulps(names, x, e, found)
        assert max(worst.values()) <= 4, worst


ROUNDED = """algo rounded
  dyn n
  in x: f32[3, n]
  out y: f32[3, n]
  out half: f16[1, n]
  out copy: f32[1, n]
{
  grid i over cdiv(n, 64)
  let a = load x[0, i * 64 ; 1, 64] else 0
  let b = load x[1, i * 64 ; 1, 64] else 0
  store &a / &b -> y[0, i * 64] clip
  store sqrt(&a) -> y[1, i * 64] clip
  store fma(&a, b, load x[2, i * 64 ; 1, 64] else 0) -> y[2, i * 64] clip
  store cast(f16, &a) -> half[0, i * 64] clip
  store a -> copy[0, i * 64] clip
}"""


@each_device("webgpu")
def test_division_roots_and_fma_are_ieees_and_a_computed_nan_has_one_form(options, request):
    count = 200_000 if request.config.getoption("--long") else 3000
    a, b, c = x = np.array(doubles.operands(count, np.float32))
    y, half, copy = cg.parse(ROUNDED).specialize().compile(**options)(x)
    with np.errstate(all="ignore"):
        expected = np.array([a / b, np.sqrt(a), doubles.libm_fma(a, b, c)])
        assert_same_bits(y, expected, "y", x)
        assert_same_bits(half[0], a.astype(np.float16), "half", a)
    assert set(y[np.isnan(y)].view(np.uint32).tolist()) == {0x7FC00000}
    assert set(half[np.isnan(half)].view(np.uint16).tolist()) == {0x7E00}
    assert copy.tobytes() == a.tobytes()


SCATTERED = """algo scattered(bins)
  dyn n
  in x: f32[n, 4]
  in at: i32[n]
  out total: f32[1, 4]
  out sums: f32[bins, 4]
  out counts: i32[bins]
{
  grid i over n
  store load x[i, 0 ; 1, 4] -> total[0, 0] add
  pick bin under bins from at[i]
  store load x[i, 0 ; 1, 4] -> sums[bin, 0] add
  store full(i32[1], 1) -> counts[bin] add
}"""


@pytest.mark.long
@pytest.mark.parametrize("bins", [7, 5000])
@each_device(None)
def test_add_stores_take_one_order(options, bins):
    x, at = normal(1500, 4), np.random.default_rng(0).integers(0, 7, 1500, np.int32) * (bins // 7)
    kernel = cg.parse(SCATTERED).specialize(bins=bins)
    total, sums, counts = on_cpu_and_device(kernel.compile, options, x, at)
    expected = np.zeros((bins, 4))
    np.add.at(expected, at, x)
    assert_close(sums, expected)
    assert_close(total[0], expected.sum(axis=0))
    assert counts.tolist() == np.bincount(at, minlength=bins).tolist()


@each_device("wasm")
def test_an_array_program(options):
    def layer(x, w):
        y = ops.softmax(ops.matmul(x, w, "d"), "e")
        return y, ops.sum(y * y, "n")

    x, w = normal(70, 40), normal(40, 9, seed=1)
    y, squares = on_cpu_and_device(
        lambda **chosen: cg.jit(layer, x="n? d", w="d e", **chosen), options, x, w
    )
    weights = np.exp(x.astype(float) @ w)
    weights /= weights.sum(axis=1, keepdims=True)
    assert_close(y, weights, 1e-5)
    assert_close(squares, (weights**2).sum(axis=0), 1e-5)


MATRIX = normal(9, 9, dtype="f64")
# Programs whose kernels come from our library, and not from fusion, with NumPy's result for each.
OF_LIBRARY_KERNELS = {
    "inverse": (cg.linalg.inv, np.linalg.inv),
    "singular values": (cg.linalg.svdvals, lambda a: np.linalg.svd(a, compute_uv=False)),
    "spectrum": (lambda a: cg.fft.rfft(a, "j")[0], lambda a: np.fft.rfft(a).real),
}


@pytest.mark.long
@pytest.mark.parametrize("name", OF_LIBRARY_KERNELS)
@each_device(None)
def test_linear_algebra_and_transforms_in_f64(options, name):
    ours, numpys = OF_LIBRARY_KERNELS[name]
    (found,) = on_cpu_and_device(
        lambda **chosen: cg.jit(lambda a: ours(a), a="i j", **chosen), options, MATRIX
    )
    assert_close(found, numpys(MATRIX), 1e-12)


def test_what_strict_cannot_keep_is_refused():
    with pytest.raises(cg.Refusal, match="`strict` math has nothing to tune"):
        cg.parse(SUMS).specialize().tune(math="strict")
    with pytest.raises(cg.Refusal, match="a model has no `strict` math"):
        cg.Model.load("any", math="strict")
    staged = """algo staged
      in x: f32[128, 128]
      out y: f32[128, 128]
      tile rows
    { grid i over 128 / rows
      store stage f32 load x[i * rows, 0 ; rows, 128] -> y[i * rows, 0] }
    schedule staged for nvidia-ada { threads 64, rows 128 }
    schedule staged for apple-m-series { threads 64, rows 32 }"""
    with pytest.raises(cg.Refusal, match="shared tiles") as refused:
        cg.parse(staged).specialize().emit("apple-m-series", math="strict")
    assert "the tile sizes of the first schedule" in str(refused.value)


class FaultyDriver(WebGpu):
    """An adapter whose `strict` shaders are compiled with one piece of text in place of another."""

    def __init__(self, right, wrong):
        super().__init__(find_adapter())
        self._is_trusted, self._change = True, (right, wrong)

    def load(self, function, code, layouts):
        code = dataclasses.replace(code, source=code.source.replace(*self._change))
        return super().load(function, code, layouts)

    def double(self):
        kernel = cg.parse("algo k\nin x: f32[2]\nout y: f32[2]\n{ store load x * 2 -> y }")
        function = kernel.specialize()._entry(self.target.configured("strict"))
        return Compiled(function, self, "strict", {})(np.float32([1, 2])).tolist()


PRODUCT = "return hidden_left(a) * hidden_right(b);"


@pytest.mark.long
def test_the_first_use_warns_of_flushed_subnormals_also_when_that_is_remembered(empty_cache):
    require_device("webgpu")
    flushed = """let p = bitcast<u32>(hidden_left(a) * hidden_right(b));
        return bitcast<f32>(select(p, p & 0x80000000u, (p & 0x7F800000u) == 0u));"""
    for wrong in (flushed, PRODUCT):
        with pytest.warns(UserWarning, match="webgpu flushes subnormal numbers to zero, so"):
            assert FaultyDriver(PRODUCT, wrong).double() == [2, 4]


def test_the_first_use_refuses_a_device_that_loses_nan(empty_cache):
    require_device("webgpu")
    device = FaultyDriver(PRODUCT, "return select(a * b, 0.0f, b == 0.0f);")
    with pytest.raises(cg.Refusal, match=r"webgpu loses NaN, .* so it has no `strict` math"):
        device.double()
