"""A function that is written for NumPy gives NumPy's results under `cg.jit`."""

import numpy as np
import pytest

import cancho_gpu as cg
from cancho_gpu.ops.numpy_functions import _UFUNCS

X = np.random.default_rng(0).uniform(0.1, 9, (3, 5)).astype(np.float32)


def assert_as_numpy(function, x, axes="row column"):
    found = cg.jit(function, x=axes)(x)
    for number, (ours, theirs) in enumerate(zip(found, function(x), strict=True)):
        assert ours.shape == np.shape(theirs), number
        np.testing.assert_allclose(f64(ours), f64(theirs), rtol=2e-6, atol=1e-6, err_msg=number)


def f64(x):
    return np.asarray(x, np.float64)


def test_the_commonest():
    def function(x):
        first, *_, last = x
        return ((x - x.mean(0)).T[1:, ::-1] @ np.exp(-x.max(axis=-1)) + (first * last).sum() // 2,)

    assert_as_numpy(function, X)


@pytest.mark.long
def test_reductions():
    def function(x):
        small = (x * 25).astype(np.uint8)
        return (
            *(x.sum(), np.sum(x, 1), x.prod(0), x.min((0, 1)), x.var(), x.std(1, ddof=1)),
            *(x.argmax(), x.argmin(-1), (x > 8).any(1), (x > 1).all(), (x > 4).mean()),
            *(small.sum(), small.cumsum(1), x.cumsum(), x.cumprod(0), x.sum(0, "float64")),
        )

    assert_as_numpy(function, X)


@pytest.mark.long
def test_other_methods():
    def function(x):
        return (
            *(x.clip(2, 5), x.clip(max=3), x.round(), x.round(1), (x * 9).round(-1), x.argsort()),
            *(x.astype(int), x.mT, x.transpose(1, 0), x[1:2].squeeze(), x.dot(x[0])),
            *(*divmod(x, -0.7), x * len(x) * x.ndim, np.float64(2) < x, np.float32(2) ** x),
        )

    assert_as_numpy(function, X)


@pytest.mark.long
def test_functions_that_are_no_ufuncs():
    def function(x):
        return (
            *(np.where(x > 4, x, 0), np.zeros_like(x), np.ones_like(x), np.full_like(x, 3)),
            *(np.concatenate([x, x * 2], 1), np.concatenate((x, x), None), np.sort(x, 0)),
            *(np.flip(x), np.flip(x, 1), np.diff(x), np.tril(x), np.triu(x, 1), np.ravel(x.T)),
            *(x.flatten(), x.copy(), np.copy(x), np.sinc(x), np.std(x, ddof=1), np.clip(x, 2, 3)),
        )

    assert_as_numpy(function, X)
    for wrong in (lambda x: np.where(x > 0), lambda x: np.diff(x, 2), np.unique):
        with pytest.raises(cg.Refusal):
            cg.jit(wrong, x="row column").record(X)


@pytest.mark.long
def test_every_ufunc():
    def function(x):
        def applied(ufunc):
            is_bitwise = "ff" not in [types[:2] for types in ufunc.types] and ufunc.nin == 2
            y = x.astype(np.int32) if is_bitwise or ufunc is np.invert else x
            return ufunc(*(y, y[::-1])[: ufunc.nin])

        names = [name for name in _UFUNCS if name not in ("matmul", "divmod")]
        return [applied(getattr(np, name)) for name in names]

    with np.errstate(invalid="ignore"):
        assert_as_numpy(function, np.append(X[0], X[1] / 10), "n")


@pytest.mark.long
def test_division_by_zero_and_at_the_edges(device):
    edges = np.array([0, 1, -1, 0.1, -7.5, 1e30, 1e-30, np.inf, -np.inf, np.nan], np.float32)
    a, b = (each.ravel() for each in np.meshgrid(edges, edges))
    found = cg.jit(lambda a, b: divmod(a, b), a="n", b="n", device=device)(a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, divmod(a, b), rtol=2e-7)
