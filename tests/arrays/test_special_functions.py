"""The elementwise operators beyond StableHLO's, and their derivatives, against PyTorch in f64."""

import math

import numpy as np
import pytest
import torch
from support.arrays import NUMPY, assert_same, f32, f64

import cancho_gpu as cg
from cancho_gpu import ops

COUNT = 600
EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, math.inf, -math.inf, math.nan]
ULPS = 16


def spread(low, high, is_signed=True, start=0):
    """Magnitudes from 10^low to 10^high, evenly on a logarithmic scale."""

    def draw(random):
        signs = random.choice([-1, 1], COUNT) if is_signed else 1
        return start + signs * 10 ** random.uniform(low, high, COUNT)

    return draw


ANY, MODEST, UNIT, POSITIVE = (
    spread(-15, 15),
    spread(-15, 1.9),
    spread(-8, -1e-6),
    spread(-15, 15, False),
)
OPERANDS = {
    "acos": [UNIT], "acosh": [spread(-6, 15, False, 1)], "asin": [UNIT], "asinh": [ANY], "atan": [ANY],
    "atanh": [UNIT], "copysign": [ANY, ANY], "cosh": [MODEST], "digamma": [spread(-6, 15, False)],
    "erfc": [spread(-8, 0.9)], "erfinv": [UNIT], "exp2": [MODEST], "hardsigmoid": [MODEST],
    "hypot": [ANY, ANY], "lerp": [POSITIVE, POSITIVE, spread(-3, 0, False)], "lgamma": [POSITIVE],
    "log10": [POSITIVE], "log2": [POSITIVE], "log_sigmoid": [MODEST], "logaddexp": [MODEST, MODEST],
    "logit": [spread(-8, -1e-6, False)], "selu": [MODEST], "sinc": [MODEST], "sinh": [MODEST],
    "softsign": [MODEST], "trunc": [ANY], "xlogy": [MODEST, POSITIVE],
}  # fmt: skip
# These cancel near a root, in PyTorch too, so their errors count against at least 1.
ABSOLUTE = {"digamma", "hardsigmoid", "lgamma", "logaddexp", "logit", "sinc"}
TOTAL = [name for name in OPERANDS if name != "lerp"]  # those that are accurate for any floats


def theirs(name):
    return getattr(torch, name, None) or getattr(torch.nn.functional, name.replace("_", ""))


def applied(function, name, operands):
    return function(*operands[: len(OPERANDS[name])])


def drawn(name, dtype):
    random = np.random.default_rng(0)
    return [draw(random).astype(dtype) for draw in OPERANDS[name]]


def run(function, operands, device):
    return cg.jit(lambda xs: function(*xs), xs="n", device=device, math="exact")(operands)


@pytest.mark.long
@pytest.mark.parametrize("name", OPERANDS)
def test_values_in_f32(name, device):
    operands = drawn(name, np.float32)
    if len(operands) == 1 and device == "cpu":
        operands[0][: len(EDGES)] = EDGES
    expected = theirs(name)(*(torch.tensor(x).double() for x in operands)).numpy()
    found = np.asarray(run(getattr(cg.ops, name), operands, device))
    rtol = ULPS * np.finfo(np.float32).eps
    np.testing.assert_allclose(found, expected, rtol, rtol * (name in ABSOLUTE))


@pytest.mark.long
@pytest.mark.parametrize("name", OPERANDS)
def test_derivatives(name):
    operands = drawn(name, np.float64)
    varied = [torch.tensor(x, requires_grad=True) for x in operands]
    expected = torch.autograd.grad(theirs(name)(*varied).sum(), varied, materialize_grads=True)

    def gradients(*xs):
        return cg.grad(lambda xs: getattr(cg.ops, name)(*xs).sum())(xs)

    for found, right in zip(run(gradients, operands, "cpu"), expected, strict=True):
        np.testing.assert_allclose(found, right.numpy(), 1e-7, 1e-7)


def whole_range(dtype):
    info = np.finfo(NUMPY[dtype])
    sizes = [0, 1, 1 - info.epsneg, 1 + info.eps, np.inf, np.nan]
    sizes += [*np.geomspace(info.tiny * 1e3, info.max / 1e3, 200), *np.linspace(0, 25, 1001)]
    return np.array([*sizes, *np.negative(sizes)], NUMPY[dtype])


def check_whole_range(names, dtype):
    a = whole_range(dtype)
    b, info = np.random.default_rng(0).permutation(a), np.finfo(a.dtype)
    found = run(lambda *xs: [applied(getattr(ops, n), n, xs) for n in names], [a, b], "cpu")
    for name, ours in zip(names, found, strict=True):
        operands = [torch.from_numpy(f64(x)) for x in (a, b)]
        exact = applied(theirs(name), name, operands).to(torch.from_numpy(a).dtype)
        if name == "digamma":  # PyTorch's is inaccurate beside the poles
            digamma = pytest.importorskip("mpmath").digamma
            for at in np.flatnonzero((a < -0.5) & (a != np.round(a))):
                exact[at] = float(digamma(float(a[at])))
        least = ULPS * info.eps if name in ABSOLUTE - {"hardsigmoid"} else info.tiny
        np.testing.assert_allclose(ours, exact, ULPS * info.eps, least, err_msg=name)


def test_a_few_over_the_whole_range():
    check_whole_range(["asinh", "erfc", "hypot"], "f32")


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("name", TOTAL)
def test_values_over_the_whole_range(name, dtype):
    check_whole_range([name], dtype)


@pytest.mark.long
def test_derivatives_at_zero_and_below():
    x = torch.tensor([-4.5, -0.7, 0, 1e-3, 0.25, 0.5, 1.5, 30], dtype=torch.float64)

    def gradient(name, x):
        return cg.grad(lambda x: applied(getattr(ops, name), name, (x, x + 1)).sum())(x)

    found = run(lambda x: [gradient(name, x) for name in TOTAL], [x], "cpu")
    for name, ours in zip(TOTAL, found, strict=True):
        held = x.clone().requires_grad_()
        y = applied(theirs(name), name, (held, held + 1))
        right, where = torch.autograd.grad(y.sum(), held)[0], y.isfinite()
        np.testing.assert_allclose(ours[where], right[where], 1e-7, 1e-9, err_msg=name)


def test_exact_answers():
    triples = [(m * m - n * n, 2 * m * n, m * m + n * n) for m in range(40) for n in range(m)]
    a, b, c = f32(triples).T.copy()

    @cg.jit(a="n", b="n")
    def function(a, b):
        whole = (x.astype(np.int32) for x in (-a, b))
        ends = (ops.lerp(a / 7, b / 3, weight) for weight in (0, 1))
        return ops.hypot(a, b), ops.gcd(*whole), ops.signbit(-b), *ends, ops.lerp(a, b, 0.25)

    divisors = np.gcd(a.astype(int), b.astype(int))
    expected = c, divisors, np.signbit(-b), a / 7, b / 3, (3 * a + b) / 4
    for ours, theirs in zip(function(a, b), expected, strict=True):
        assert_same(ours, theirs)
