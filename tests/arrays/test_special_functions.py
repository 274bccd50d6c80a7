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
    ops.acos: [UNIT], ops.acosh: [spread(-6, 15, False, 1)], ops.asin: [UNIT], ops.asinh: [ANY], ops.atan: [ANY],
    ops.atanh: [UNIT], ops.copysign: [ANY, ANY], ops.cosh: [MODEST], ops.digamma: [spread(-6, 15, False)],
    ops.erfc: [spread(-8, 0.9)], ops.erfinv: [UNIT], ops.exp2: [MODEST], ops.hardsigmoid: [MODEST],
    ops.hypot: [ANY, ANY], ops.lerp: [POSITIVE, POSITIVE, spread(-3, 0, False)], ops.lgamma: [POSITIVE],
    ops.log10: [POSITIVE], ops.log2: [POSITIVE], ops.log_sigmoid: [MODEST], ops.logaddexp: [MODEST, MODEST],
    ops.logit: [spread(-8, -1e-6, False)], ops.selu: [MODEST], ops.sinc: [MODEST], ops.sinh: [MODEST],
    ops.softsign: [MODEST], ops.trunc: [ANY], ops.xlogy: [MODEST, POSITIVE],
}  # fmt: skip
# These cancel near a root, in PyTorch too, so their errors count against at least 1.
ABSOLUTE = {ops.digamma, ops.hardsigmoid, ops.lgamma, ops.logaddexp, ops.logit, ops.sinc}
TOTAL = [op for op in OPERANDS if op is not ops.lerp]  # those that are accurate for any floats


def each(functions):
    return pytest.mark.parametrize("op", functions, ids=lambda op: op.__name__)


def theirs(op):
    name = op.__name__
    return getattr(torch, name, None) or getattr(torch.nn.functional, name.replace("_", ""))


def taken(op, operands):
    return operands[: len(OPERANDS[op])]


def drawn(op, dtype):
    random = np.random.default_rng(0)
    return [draw(random).astype(dtype) for draw in OPERANDS[op]]


def run(function, operands, device):
    return cg.jit(lambda xs: function(*xs), xs="n", device=device, math="exact")(operands)


@pytest.mark.long
@each(OPERANDS)
def test_values_in_f32(op, device):
    check_values(op, np.float32, device)


@pytest.mark.long
@each(OPERANDS)
def test_values_in_f64(op):
    check_values(op, np.float64, "cpu")


def check_values(op, dtype, device):
    operands = drawn(op, dtype)
    if len(operands) == 1 and device == "cpu":
        operands[0][: len(EDGES)] = EDGES
    expected = theirs(op)(*(torch.tensor(x).double() for x in operands)).numpy()
    found = np.asarray(run(op, operands, device))
    rtol = ULPS * np.finfo(dtype).eps
    np.testing.assert_allclose(found, expected, rtol, rtol * (op in ABSOLUTE))


@pytest.mark.long
@each(OPERANDS)
def test_derivatives(op):
    operands = drawn(op, np.float64)
    varied = [torch.tensor(x, requires_grad=True) for x in operands]
    expected = torch.autograd.grad(theirs(op)(*varied).sum(), varied, materialize_grads=True)

    def gradients(*xs):
        return cg.grad(lambda xs: op(*xs).sum())(xs)

    for found, right in zip(run(gradients, operands, "cpu"), expected, strict=True):
        np.testing.assert_allclose(found, right.numpy(), 1e-7, 1e-7)


def test_gcd_and_signbit():
    a, b = np.random.default_rng(0).integers(-9000, 9000, (2, COUNT), np.int32)
    b[0], signed = 0, np.array(EDGES[:-1], np.float32)
    np.testing.assert_array_equal(run(ops.gcd, [a, b], "cpu"), np.gcd(a, b))
    np.testing.assert_array_equal(run(ops.signbit, [signed], "cpu"), np.signbit(signed))


def whole_range(dtype):
    info = np.finfo(NUMPY[dtype])
    sizes = [0, 1, 1 - info.epsneg, 1 + info.eps, np.inf, np.nan]
    sizes += [*np.geomspace(info.tiny * 1e3, info.max / 1e3, 200), *np.linspace(0, 25, 1001)]
    return np.array([*sizes, *np.negative(sizes)], NUMPY[dtype])


def check_whole_range(functions, dtype):
    a = whole_range(dtype)
    b, info = np.random.default_rng(0).permutation(a), np.finfo(a.dtype)
    found = run(lambda *xs: [op(*taken(op, xs)) for op in functions], [a, b], "cpu")
    for op, ours in zip(functions, found, strict=True):
        operands = [torch.from_numpy(f64(x)) for x in (a, b)]
        exact = theirs(op)(*taken(op, operands)).to(torch.from_numpy(a).dtype)
        if op is ops.digamma:  # PyTorch's is inaccurate beside the poles
            digamma = pytest.importorskip("mpmath").digamma
            for at in np.flatnonzero((a < -0.5) & (a != np.round(a))):
                exact[at] = float(digamma(float(a[at])))
        least = ULPS * info.eps if op in ABSOLUTE - {ops.hardsigmoid} else info.tiny
        np.testing.assert_allclose(ours, exact, ULPS * info.eps, least, err_msg=op.__name__)


def test_a_few_over_the_whole_range():
    check_whole_range([ops.asinh, ops.erfc, ops.hypot], "f32")


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@each(TOTAL)
def test_values_over_the_whole_range(op, dtype):
    check_whole_range([op], dtype)


@pytest.mark.long
def test_derivatives_at_zero_and_below():
    x = torch.tensor([-4.5, -0.7, 0, 1e-3, 0.25, 0.5, 1.5, 30], dtype=torch.float64)

    def gradient(op, x):
        return cg.grad(lambda x: op(*taken(op, (x, x + 1))).sum())(x)

    found = run(lambda x: [gradient(op, x) for op in TOTAL], [x], "cpu")
    for op, ours in zip(TOTAL, found, strict=True):
        held = x.clone().requires_grad_()
        y = theirs(op)(*taken(op, (held, held + 1)))
        right, where = torch.autograd.grad(y.sum(), held)[0], y.isfinite()
        np.testing.assert_allclose(ours[where], right[where], 1e-7, 1e-9, err_msg=op.__name__)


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
