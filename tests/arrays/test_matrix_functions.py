"""The pseudo-inverse, powers and the exponential of `cg.linalg`, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg
from support.arrays import assert_close, normal

import cancho_gpu as cg
from cancho_gpu import linalg

pytestmark = pytest.mark.long

TOLERANCES = {"f32": 2e-5, "f64": 1e-12}
each_type = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.mark.parametrize(("dtype", "m", "n"), [("f32", 3, 5), ("f64", 20, 17)])
def test_the_pseudo_inverse_of_any_rank(dtype, m, n):
    a = normal(4, m, n, dtype=dtype)
    a[1, :, 2:], a[2], a[3, 0, 0] = a[1, :, :1], 0, np.nan
    found, status = cg.jit(lambda a: linalg.pinv(a, status=True), a="batch? i j")(a)
    assert_close(found[:3], np.linalg.pinv(a[:3].astype(float), 1e-10), TOLERANCES[dtype])
    assert np.isnan(found[3]).all() and status.tolist() == [0, 0, 0, -1]


@pytest.mark.parametrize("exponent", [0, 1, 6, -3])
def test_powers(exponent):
    a = normal(3, 4, 4, dtype="f64") + 3 * np.eye(4)
    found = cg.jit(lambda a: linalg.matrix_power(a, exponent), a="batch? i j")(a)
    assert_close(found, np.linalg.matrix_power(a, exponent), 1e-12)


def test_a_singular_matrix_has_no_negative_power():
    power = cg.jit(lambda a: linalg.matrix_power(a, -2, status=True), a="i j")
    found, status = power(np.float32([[1, 2], [2, 4]]))
    assert np.isnan(found).all() and status == 2


def test_an_exponent_is_whole():
    with pytest.raises(cg.Refusal, match="exponent is a Python integer"):
        cg.jit(lambda a: linalg.matrix_power(a, 0.5), a="i j").record(normal(2, 2))


@each_type
def test_each_exponential_is_scaled_by_its_own_norm(dtype):
    a = normal(6, 5, 5, dtype=dtype)
    a *= np.array([0, 1e-3, 0.7, 1, 6, np.inf], a.dtype)[:, None, None]
    found = cg.jit(linalg.matrix_exp, a="batch? i j")(a)
    for result, matrix in zip(found[:-1], a, strict=False):
        expected = scipy.linalg.expm(matrix.astype(float))
        assert_close(
            result / abs(expected).max(), expected / abs(expected).max(), TOLERANCES[dtype]
        )
    assert np.isnan(found[-1]).all()
