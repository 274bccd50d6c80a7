"""The elementwise operators beyond StableHLO's, and their derivatives, against PyTorch in f64."""

import math

import numpy as np
import pytest
import torch

import cancho_gpu as cg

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


def theirs(name):
    return getattr(torch, name, None) or getattr(torch.nn.functional, name.replace("_", ""))


def drawn(name, dtype):
    random = np.random.default_rng(0)
    return [draw(random).astype(dtype) for draw in OPERANDS[name]]


def run(function, operands, device):
    return cg.jit(lambda xs: function(*xs), xs="n", device=device, math="exact")(operands)


@pytest.mark.long
@pytest.mark.parametrize("name", OPERANDS)
def test_values_in_f32(name, device):
    check_values(name, np.float32, device)


@pytest.mark.long
@pytest.mark.parametrize("name", OPERANDS)
def test_values_in_f64(name):
    check_values(name, np.float64, "cpu")


def check_values(name, dtype, device):
    operands = drawn(name, dtype)
    if len(operands) == 1 and device == "cpu":
        operands[0][: len(EDGES)] = EDGES
    expected = theirs(name)(*(torch.tensor(x).double() for x in operands)).numpy()
    found = np.asarray(run(getattr(cg.ops, name), operands, device))
    rtol = ULPS * np.finfo(dtype).eps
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


def test_gcd_and_signbit():
    a, b = np.random.default_rng(0).integers(-9000, 9000, (2, COUNT), np.int32)
    b[0], signed = 0, np.array(EDGES[:-1], np.float32)
    np.testing.assert_array_equal(run(cg.ops.gcd, [a, b], "cpu"), np.gcd(a, b))
    np.testing.assert_array_equal(run(cg.ops.signbit, [signed], "cpu"), np.signbit(signed))
