"""The elementwise operators over the whole range of floats, with gradients, against PyTorch."""

import numpy as np
import pytest
import torch
from support.arrays import NUMPY, assert_same, f32, f64
from torch.nn import functional

import cancho_gpu as cg
from cancho_gpu import ops

UNARY = {
    ops.acos: torch.acos, ops.acosh: torch.acosh, ops.asin: torch.asin, ops.asinh: torch.asinh,
    ops.atan: torch.atan, ops.atanh: torch.atanh, ops.cosh: torch.cosh, ops.sinh: torch.sinh,
    ops.exp2: torch.exp2, ops.log2: torch.log2, ops.log10: torch.log10, ops.trunc: torch.trunc,
    ops.erfc: torch.erfc, ops.erfinv: torch.erfinv, ops.lgamma: torch.lgamma,
    ops.digamma: torch.digamma, ops.logit: torch.logit, ops.sinc: torch.sinc,
    ops.hardsigmoid: functional.hardsigmoid, ops.log_sigmoid: functional.logsigmoid,
    ops.selu: functional.selu, ops.softsign: functional.softsign,
}  # fmt: skip
BINARY = {
    ops.hypot: torch.hypot, ops.logaddexp: torch.logaddexp, ops.xlogy: torch.xlogy,
    ops.copysign: torch.copysign,
}  # fmt: skip
PEERS = UNARY | BINARY
# These pass through 0 where their terms do not, so there the error is relative to the terms.
CANCELLING = (ops.lgamma, ops.digamma, ops.logaddexp, ops.logit, ops.sinc)


def whole_range(dtype):
    info = np.finfo(NUMPY[dtype])
    sizes = [0, 1, 1 - info.epsneg, 1 + info.eps, np.inf, np.nan]
    sizes += [*np.geomspace(info.tiny * 1e3, info.max / 1e3, 200), *np.linspace(0, 25, 1001)]
    return np.array([*sizes, *np.negative(sizes)], NUMPY[dtype])


def check_values(functions, dtype):
    a = whole_range(dtype)
    b, info = np.random.default_rng(0).permutation(a), np.finfo(a.dtype)
    found = cg.jit(lambda a, b: [f(*(a, b)[: 1 + (f in BINARY)]) for f in functions], a="n", b="n")
    for function, ours in zip(functions, found(a, b), strict=True):
        operands = map(torch.from_numpy, (f64(a), f64(b))[: 1 + (function in BINARY)])
        exact = PEERS[function](*operands).to(torch.from_numpy(a).dtype)
        if function is ops.digamma:  # PyTorch's is inaccurate beside the poles
            digamma = pytest.importorskip("mpmath").digamma
            for at in np.flatnonzero((a < -0.5) & (a != np.round(a))):
                exact[at] = float(digamma(float(a[at])))
        least = 16 * info.eps if function in CANCELLING else info.tiny
        np.testing.assert_allclose(ours, exact, 16 * info.eps, least, err_msg=function.__name__)


def test_a_few():
    check_values([ops.asinh, ops.erfc, ops.hypot], "f32")


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("function", PEERS, ids=lambda function: function.__name__)
def test_values(function, dtype):
    check_values([function], dtype)


@pytest.mark.long
def test_gradients():
    x = torch.tensor([-4.5, -0.7, 0, 1e-3, 0.25, 0.5, 1.5, 30], dtype=torch.float64)

    def gradients(x):
        return [cg.grad(lambda x, f=f: f(*(x, x + 1)[: 1 + (f in BINARY)]).sum())(x) for f in PEERS]

    for (function, peer), ours in zip(PEERS.items(), cg.jit(gradients, x="n")(x), strict=True):
        held = x.clone().requires_grad_()
        y = peer(*(held, held + 1)[: 1 + (function in BINARY)])
        theirs, where = torch.autograd.grad(y.sum(), held)[0], y.isfinite()
        np.testing.assert_allclose(
            ours[where], theirs[where], 1e-7, 1e-9, err_msg=function.__name__
        )


@pytest.mark.long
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
