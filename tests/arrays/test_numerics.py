"""Accuracy where it is easily lost: long axes, offsets, equal data, masks and half precision."""

import math

import numpy as np
import pytest
import torch
from support.arrays import NUMPY, assert_same, f32, f64
from torch.nn import functional

import cancho_gpu as cg
from cancho_gpu import hlo, ops

ULP = 2.0**-23


def assert_as_good(found, peer, *inputs, ulps=2):
    """No further from PyTorch's float64 result than twice its float32 one is, or than `ulps`."""
    tensors = [torch.from_numpy(x) for x in inputs]
    exact = peer(*(x.double() if x.is_floating_point() else x for x in tensors)).numpy()
    theirs, ours = (np.abs(f64(y) - exact).max() for y in (peer(*tensors), found))
    assert ours <= max(2 * theirs, ulps * ULP * np.abs(exact).max())


def hard_data(*shape):
    dice = np.random.default_rng(0)
    yield dice.uniform(250, 320, shape).astype(np.float32)
    yield np.full(shape, 0.1, np.float32)
    yield (dice.standard_normal(shape) + 1e5).astype(np.float32)


LONG_AXES = [
    ("n? c", (1_000_003, 2)),
    *(
        pytest.param(*each, marks=pytest.mark.long)
        for each in [
            ("n c", (10_000_000, 2)),
            ("n c", (20_000, 70)),
            ("c n", (2, 16_384)),
            ("c n", (20, 10_007)),
            ("c n", (2, 3_000_001)),
            ("c? n?", (2, 3_000_001)),
            ("n", (5_000_000,)),
            ("m n c", (3000, 200, 3)),
            ("m? n? c", (100_000, 5, 3)),
        ]
    ),
]


@pytest.mark.parametrize(("axes", "shape"), LONG_AXES)
def test_long_sums(axes, shape):
    over = tuple(at for at, name in enumerate(axes.split()) if name[0] != "c")
    run = cg.jit(lambda x: (x.mean(over), x.var(over)), x=axes)
    for x in hard_data(*shape):
        mean, variance = run(x)
        assert_as_good(mean, lambda x: x.mean(over), x)
        assert_as_good(variance, lambda x: x.var(over, correction=0), x, ulps=4)


@pytest.mark.long
@pytest.mark.parametrize(("axes", "depth"), [("m k", 4096), ("m k", 30_001), ("m k?", 30_001)])
def test_deep_products(axes, depth):
    x = next(hard_data(40, depth))
    found = cg.jit(lambda x: ops.matmul(x, x.rename(m="n"), "k"), x=axes)(x)
    assert_as_good(found, lambda x: x @ x.T, x, ulps=12)


@pytest.mark.long
def test_the_spread_of_huge_tiny_and_whole_numbers():
    x = f32([[1e30, -1e30, 3e29], [1e-30, -1e-30, 3e-31], [1, 2, 4], [5, 5, 5]])
    np.testing.assert_allclose(cg.jit(lambda x: x.std(1), x="r c")(x), f64(x).std(1), 2 * ULP)
    for whole in (np.arange(5) + 2**50, np.array([-(2**31), 2**31 - 1], np.int32)):
        found = cg.jit(lambda x: (x.var(), x.std()), x="n")(whole)
        np.testing.assert_allclose(found, (whole.var(), whole.std()), 2 * ULP)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "count"), [("f32", 11), ("f64", 23)])
def test_logarithms_of_powers_of_ten_are_exact(dtype, count):
    powers = np.array([float(10**n) for n in range(count)], NUMPY[dtype])
    assert_same(cg.jit(lambda x: np.log10(x), x="n")(powers), np.arange(count))


@pytest.mark.long
def test_long_sums_keep_infinities_and_nan(device):
    x = np.full((3000, 4), 0.1, np.float32)
    x[5] = np.inf, -np.inf, np.nan, 0.1
    x[2000, 1] = np.inf
    total, running = cg.jit(lambda x: (x.sum(0), x.cumsum(0)), x="n? c", device=device)(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(total, f64(x).sum(0), rtol=2 * ULP)
        np.testing.assert_allclose(running, f64(x).cumsum(0), rtol=4 * ULP)


@pytest.mark.long
def test_long_rows():
    def function(x):
        return x.cumsum("n"), ops.softmax(x, "n"), ops.logsumexp(x, "n"), ops.rms_norm(x, "n")

    peers = [
        lambda x: x.cumsum(1),
        lambda x: x.softmax(1),
        lambda x: x.logsumexp(1),
        lambda x: functional.rms_norm(x, x.shape[1:], eps=1e-5),
    ]
    for x in hard_data(2, 2_000_000):
        for found, peer in zip(cg.jit(function, x="c n?")(x), peers, strict=True):
            assert_as_good(found, peer, x)


@pytest.mark.long
def test_norms_of_data_with_an_offset_or_all_equal(device):
    @cg.jit(x="n c t", device=device)
    def norms(x):
        return ops.layer_norm(x, "t"), ops.group_norm(x, "c", 2, "t")

    for x in [*hard_data(2, 4, 777), np.full((2, 4, 777), 12345.678, np.float32)]:
        layer, group = norms(x)
        assert_as_good(layer, lambda x: functional.layer_norm(x, [777]), x)
        assert_as_good(group, lambda x: functional.group_norm(x, 2), x)
    assert not layer.any()
    assert not group.any()


@pytest.mark.parametrize("dtype", ["f16", pytest.param("bf16", marks=pytest.mark.long)])
def test_half_precision_against_a_large_or_small_number(dtype):
    def function(x, n):
        return x / 1_000_000, x * 1e-8, x * 1e5, 1e6 / x, 70_000 - x, x * 1.001, x**3, x / n

    x = np.resize([1000, 30000, 0.01, -7, 0], 70_001).astype(NUMPY[dtype])
    found = cg.jit(lambda x: function(x, x.size("n")), x="n?")(x)
    with np.errstate(all="ignore"):
        for ours, exact in zip(found, function(f64(x), len(x)), strict=True):
            assert_same(ours, exact.astype(x.dtype))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.long
def test_answers_that_are_representable_are_exact(dtype, device):
    if dtype == "f64" and ("metal" in device or device == "webgpu"):
        pytest.skip("it has no f64")
    pairs = [(a, b) for a in range(-40, 200) for b in range(25) if abs(a) ** b <= 2**24]
    pairs += [(2, b) for b in range(-120, 120)] + [(a * a, 1.5) for a in range(200)]
    a, b = np.array(pairs, NUMPY[dtype]).T.copy()
    n = np.arange(-200, 201).astype(NUMPY[dtype])

    @cg.jit(a="pair", b="pair", n="n", device=device)
    def function(a, b, n):
        return a**b, hlo.cbrt(n**3), (n * n) ** 0.5, n * 7 / 7, hlo.atan2(n, abs(n))

    powers, cube_roots, roots, quotients, angles = function(a, b, n)
    assert_same(powers, f64(a) ** f64(b))
    assert_same(cube_roots, n)
    assert_same(roots, abs(n))
    assert_same(quotients, n)
    assert_same(angles, (np.sign(f64(n)) * math.pi / 4).astype(n.dtype))


@pytest.mark.long
def test_masked_and_extreme_rows(device):
    inf = np.inf
    x = f32([[-inf, -inf, -inf], [-inf, 2, -inf], [inf, 1, 2], [3e38, -3e38, 3e38], [0, np.nan, 1]])

    @cg.jit(x="r c", device=device)
    def function(x):
        return ops.logsumexp(x, "c"), ops.softmax(x, "c"), ops.log_softmax(x, "c")

    peers = torch.logsumexp, torch.softmax, torch.log_softmax
    for found, peer in zip(function(x), peers, strict=True):
        np.testing.assert_allclose(found, peer(torch.from_numpy(x), 1), rtol=2 * ULP)


@pytest.mark.long
def test_rope_far_along():
    def peer(x, at):
        angles = at[:, None] / 500_000 ** (torch.arange(64, dtype=x.dtype) / 64)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x, at = np.ones((50, 128), np.float32), np.arange(100_000, 100_050)
    found = cg.jit(lambda x, at: ops.rope(x, at, "d", 500_000), x="t d", at="t")(x, at)
    assert_as_good(found, peer, x, at)


def test_real_arithmetic_on_a_run_time_length_is_in_the_arrays_type():
    def function(x, n):
        return x * (1 / n), x / n**0.5, (0.1 * n - 2.5) / (n + 1) + x, x * -n, x + (1.5 - n)

    x = np.arange(1.0, 8.0)
    found = cg.jit(lambda x: function(x, x.size("n")), x="n?")(x)
    np.testing.assert_allclose(found, function(x, 7), rtol=1e-15)
