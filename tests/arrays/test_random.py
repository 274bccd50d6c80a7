"""`cg.random`: its bits against Philox in NumPy, and its distributions by SciPy's tests."""

import numpy as np
import pytest
from support.arrays import NUMPY, assert_same, f32, f64, normal
from support.philox import philox

import cancho_gpu as cg
from cancho_gpu import hlo, random

SEED = 0x299F31D0_A4093822
KEY = random.key(SEED)
N = 200_000
UNLIKELY = 1e-4  # a p-value. The keys are fixed, so a test that passes once always does


@pytest.fixture
def stats():
    return pytest.importorskip("scipy.stats")


def words(count, stream=0, data=0):
    """The layout that docs/arrays.md gives."""
    counters = np.arange(-(-count // 1024) * 256).reshape(-1, 256)
    four = philox(counters, data, stream, 0, SEED % 2**32, SEED >> 32)
    return np.stack(four, 1).ravel()[:count]


def long_words(count, stream=0, data=0):
    return words(count, stream, data) + (words(count, stream + 1, data).astype(np.uint64) << 32)


def test_bits_are_philox():
    draw = cg.jit(lambda key, x: random.bits(key, a=x.size("a"), b=7), x="a?")
    for length in (0, 3, 300):
        assert_same(draw(KEY, np.zeros(length)), words(length * 7).reshape(length, 7))


@pytest.mark.long
def test_every_device_draws_the_same(device):
    def draws(key):
        return (
            random.uniform(key, n=1500),
            random.randint(key, -5, 1000, n=1500),
            random.split(key, n=3),
            random.fold_in(key, 7),
            random.permutation(key, n=20),
        )

    expected = (
        (words(1500) >> 8) / 2**24,
        np.array([(int(word) * 1005 >> 64) - 5 for word in long_words(1500)]),
        long_words(3, stream=4),
        long_words(1, stream=6, data=7)[0],
        np.argsort(long_words(20)),
    )
    for found, wanted in zip(cg.jit(draws, device=device)(KEY), expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.long
def test_continuous_distributions(stats):
    first, second = random.split(KEY)
    for dtype in ("f32", "f64"):
        x, u = random.normal(first, dtype, n=N), random.uniform(second, dtype, -2, 5, n=N)
        assert x.dtype == u.dtype == NUMPY[dtype]
        assert stats.kstest(x, "norm").pvalue > UNLIKELY
        assert stats.kstest(u, "uniform", (-2, 7)).pvalue > UNLIKELY
        for a, b in ((x, u), (x[1:], x[:-1]), (u[256:], u[:-256])):
            assert stats.pearsonr(a, b).pvalue > UNLIKELY


@pytest.mark.long
def test_narrow_floats_stay_below_their_limit():
    for dtype in ("f16", "bf16"):
        assert 0.99 < f64(random.uniform(KEY, dtype, n=N)).max() < 1
    assert f64(random.uniform(KEY, "bf16", 100, 101, n=N)).max() == 100.5


@pytest.mark.long
def test_discrete_distributions(stats):
    logits, p = f32([0, 1, -np.inf, -2, 0.5]), f32([0, 0.001, 0.3, 1])

    @cg.jit(logits="class", p="p")
    def draws(key, logits, p, high):
        keys = random.split(key, 4)
        return (
            random.categorical(keys[0], logits, "class", n=N),
            random.bernoulli(keys[1], p, n=N),
            random.randint(keys[2], -3, high, n=N),
            random.randint(keys[3], -128, 128, "i8", n=N),
        )

    classes, coins, integers, small = draws(KEY, logits, p, np.int32(4))
    counts, weights = np.bincount(classes), np.exp(f64(logits))
    assert counts[2] == 0
    assert (
        stats.chisquare(counts[weights > 0], (N * weights / weights.sum())[weights > 0]).pvalue
        > UNLIKELY
    )
    for heads, chance in zip(coins.sum(0), p, strict=True):
        assert stats.binomtest(heads, N, chance).pvalue > UNLIKELY
    for drawn, low, high in ((integers, -3, 4), (small, -128, 128)):
        seen, counts = np.unique(drawn, return_counts=True)
        assert seen.tolist() == [*range(low, high)]
        assert stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.long
def test_gamma_and_dirichlet(stats):
    alphas = f32([0.2, 1, 3.5, 1e5])

    @cg.jit(alpha="a")
    def draws(key, alpha):
        return random.gamma(key, alpha, n=N), random.dirichlet(key, alpha, "a", n=N)

    for draw, alpha in zip(draws(KEY, alphas)[0].T, alphas, strict=True):
        assert stats.kstest(draw, "gamma", (float(alpha),)).pvalue > UNLIKELY
    for share, alpha in zip(draws(KEY, f32([0.5, 1, 2, 4]))[1].T, (0.5, 1, 2, 4), strict=True):
        assert stats.kstest(share, "beta", (alpha, 7.5 - alpha)).pvalue > UNLIKELY
    np.testing.assert_allclose(draws(KEY, f32([1e-4] * 4))[1].sum(1), 1, 1e-6)
    assert np.isnan(draws(KEY, f32([0, -1, np.nan, np.inf]))[0]).all()


@pytest.mark.long
def test_poisson(stats):
    draw = cg.jit(lambda key, rate: random.poisson(key, rate, n=N))
    for rate in (0.01, 3, 9.75, 10, 77.5, 1e5, 1e9):
        counts, ideal = draw(KEY, np.float32(rate)), stats.poisson(rate)
        places = ideal.cdf(counts) - ideal.pmf(counts) * np.random.default_rng(0).random(N)
        assert stats.kstest(places, "uniform").pvalue > UNLIKELY, rate
    for rate, count in ((0, 0), (-1, -1), (np.nan, -1), (np.inf, -1)):
        assert (draw(KEY, np.float32(rate)) == count).all()


@pytest.mark.long
def test_every_order_is_as_likely(stats):
    @cg.jit(x="a b")
    def shuffles(key, x):
        def step(_, key):
            return None, random.permutation(key, x, "a")

        return hlo.scan(step, None, random.split(key, t=3000))[1]

    x = normal(4, 2)
    orders, counts = np.unique(shuffles(KEY, x), axis=0, return_counts=True)
    assert {frozenset(map(tuple, order)) for order in orders} == {frozenset(map(tuple, x))}
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.long
def test_dropout_and_its_gradient(stats):
    @cg.jit(x="n")
    def drop(key, x, rate):
        y, pullback = cg.vjp(lambda x: random.dropout(key, x, rate), x)
        return y, pullback(x)[0]

    x = np.abs(normal(N)) + 1
    for rate in (0, 0.25, 1):
        y, gradient = drop(KEY, x, np.float32(rate))
        assert stats.binomtest(np.sum(y == 0), N, rate).pvalue > UNLIKELY
        np.testing.assert_allclose(y[y != 0] * (1 - rate), x[y != 0], rtol=1e-6)
        assert_same(gradient, y)


@pytest.mark.parametrize(
    ("function", "rule", "words"),
    [
        (lambda key: random.key(1.5), "type", "a seed is an integer"),
        (lambda key: random.uniform(0, n=3), "type", "a key is one u64"),
        (lambda key: random.uniform(random.split(key, k=2)), "type", "a key is one u64"),
        (lambda key: random.uniform(key, "i32"), "type", "takes floats"),
        (lambda key: random.uniform(key, low=2, high=1), "usage", "from 2 up to 1"),
        (lambda key: random.normal(key, n=-1), "shape", "negative"),
        (lambda key: random.randint(key, 0, 257, "u8"), "usage", "no range of u8"),
        (lambda key: random.randint(key, 3, 3), "usage", "no range"),
        (lambda key: random.bernoulli(key, 1.5), "usage", "a probability"),
        (lambda key: random.dropout(key, 1.0, float("nan")), "usage", "a probability"),
        (lambda key: random.permutation(key), "usage", "axis=n"),
        (lambda key: random.fold_in(key, key), "type", "32 bits"),
    ],
)
def test_mistakes(function, rule, words):
    with pytest.raises(cg.Refusal, match=words) as caught:
        cg.jit(function).record(KEY)
    assert caught.value.rule == rule
