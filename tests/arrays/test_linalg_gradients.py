"""The derivatives of `cg.linalg` and `cg.fft` against PyTorch's."""

import numpy as np
import pytest
from support.arrays import assert_close, normal
from support.backends import WITHOUT_F64

import cancho_gpu as cg
from cancho_gpu import fft, hlo, linalg, ops

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def sides(a):
    """Right-hand sides that depend on a."""
    return hlo.sine(hlo.slice(a, j=(0, 2))).rename(j="side")


def squares(results):
    """Vectors have either sign, which this takes away."""
    return [x * x for x in results]


def parts(z):
    return z.real, z.imag


def pair(z):
    return z, z * z


# Ours; and PyTorch's, given its module.
FUNCTIONS = {
    "cholesky": (linalg.cholesky, lambda t, a: t.linalg.cholesky(a)),
    "lu": (lambda a: linalg.lu(a)[1:], lambda t, a: t.linalg.lu(a)[1:]),
    "qr": (linalg.qr, lambda t, a: t.linalg.qr(a)),
    "solve": (
        lambda a: linalg.solve(a, sides(a)),
        lambda t, a: t.linalg.solve(a, a[..., :2].sin()),
    ),
    "triangular": (
        lambda a: linalg.solve_triangular(a, sides(a), lower=False),
        lambda t, a: t.linalg.solve_triangular(a, a[..., :2].sin(), upper=True),
    ),
    "det": (
        lambda a: (linalg.det(a), linalg.slogdet(a)[1]),
        lambda t, a: (t.linalg.det(a), t.linalg.slogdet(a)[1]),
    ),
    "inv": (linalg.inv, lambda t, a: t.linalg.inv(a)),
    "pinv": (linalg.pinv, lambda t, a: t.linalg.pinv(a)),
    "power": (
        lambda a: [linalg.matrix_power(a, n) for n in (3, -2)],
        lambda t, a: [t.linalg.matrix_power(a, n) for n in (3, -2)],
    ),
    "exp": (
        lambda a: linalg.matrix_exp(6 * (a - a.rename(i="j", j="i"))),
        lambda t, a: t.linalg.matrix_exp(6 * (a - a.mT)),
    ),
    "eigh": (
        lambda a: [*squares(linalg.eigh(a)), linalg.eigvalsh(a)],
        lambda t, a: [*squares(t.linalg.eigh(a)), t.linalg.eigvalsh(a)],
    ),
    "svd": (
        lambda a: [*squares(linalg.svd(a)), linalg.svdvals(a)],
        lambda t, a: [*squares(t.linalg.svd(a, False)), t.linalg.svdvals(a)],
    ),
    "fft": (
        lambda a: fft.ifft(pair(a), "i j"),
        lambda t, a: parts(t.fft.ifft2(t.complex(*pair(a)))),
    ),
    "real": (
        lambda a: [*fft.rfft(a), fft.irfft(pair(a))],
        lambda t, a: [*parts(t.fft.rfft(a)), t.fft.irfft(t.complex(*pair(a)))],
    ),
}


def listed(results):
    return results if isinstance(results, tuple | list) else [results]


def our_loss(name):
    return lambda a: sum(ops.sum(hlo.sine(x), x.axes) for x in listed(FUNCTIONS[name][0](a)))


def their_loss(name, torch):
    return lambda a: sum(x.sin().sum() for x in listed(FUNCTIONS[name][1](torch, a)))


def matrices(name, m, n):
    a = normal(2, m, n, dtype="f64") / np.sqrt(n)
    return a @ a.mT + np.eye(n) if name in ("cholesky", "eigh", "triangular", "inv", "power") else a


@pytest.mark.parametrize(
    ("name", "m", "n"),
    [
        *((name, 4, 4) for name in ("cholesky", "triangular", "det", "inv", "eigh", "fft")),
        *((name, *shape) for name in ("lu", "qr", "pinv") for shape in ((5, 3), (3, 5))),
        ("power", 4, 4),
        ("exp", 4, 4),
        ("svd", 3, 5),
        ("svd", 5, 3),
        ("solve", 18, 18),
        ("real", 1, 130),
    ],
)
def test_gradients(torch, device, name, m, n):
    a = matrices(name, m, n)
    expected = torch.func.grad(their_loss(name, torch))(torch.from_numpy(a))
    a, tolerance = (a.astype(np.float32), 1e-4) if device in WITHOUT_F64 else (a, 1e-10)
    gradient = cg.jit(cg.grad(our_loss(name)), device=device, a="batch i j")
    assert_close(gradient(a), expected, tolerance)


@pytest.mark.parametrize("name", ["solve", "cholesky"])
def test_second_derivatives(torch, name):
    a = matrices(name, 4, 4)
    direction = a @ a.mT
    gradient = torch.func.grad(their_loss(name, torch))
    _, expected = torch.func.jvp(gradient, *((torch.from_numpy(x),) for x in (a, direction)))

    @cg.jit(a="batch i j", direction="batch i j")
    def curvature(a, direction):
        return cg.jvp(cg.grad(our_loss(name)), (a,), (direction,))[1]

    assert_close(curvature(a, direction), expected, 1e-10)


def test_a_singular_matrix_has_its_cofactors_for_a_determinants_gradient():
    gradient = cg.jit(cg.grad(linalg.det), a="i j")(np.array([[1.0, 2], [3, 6]]))
    assert_close(gradient, [[6, -3], [-2, 1]], 1e-14)


@pytest.mark.parametrize("function", [linalg.qr, linalg.svd])
def test_the_extra_vectors_of_a_rectangle_have_no_derivative(function):
    gradient = cg.grad(lambda a: ops.sum(function(a, full=True)[0], "i k"))
    with pytest.raises(cg.Refusal, match="extra vectors are arbitrary"):
        cg.jit(gradient, a="i j").record(normal(3, 2))
