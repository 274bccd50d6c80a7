"""`cg.linalg` against NumPy and SciPy. Each batch holds matrices of many kinds."""

import random

import numpy as np
import pytest
import scipy.linalg
from support.arrays import NUMPY, assert_same, f64, normal
from support.backends import GPUS, WITHOUT_F64

import cancho_gpu as cg
from cancho_gpu import linalg

long = pytest.mark.long


def drawn(seed, like):
    """A seeded size, or a pair like `like`, for the small kernels or for the blocked ones."""
    dice = random.Random(seed)
    most = dice.choice([16, 50])
    rows, columns = dice.randint(most // 4, most), dice.randint(2, most)
    return (rows, columns) if isinstance(like, tuple) else rows


def cases(quick, *others, emulated):
    """Parametrises a test by device, type and shape. Only `quick` is run by default.

    Each device also gets a shape that is drawn for it.
    """

    def parametrized(test):
        every = [("cpu", "f32", shape) for shape in quick]
        for device in ("cpu", *GPUS):
            shapes = others if device == "cpu" else emulated
            for n, shape in enumerate([*shapes, drawn(f"{test.__name__} {device}", others[0])]):
                dtype = "f32" if device in WITHOUT_F64 or n % 2 else "f64"
                every.append(pytest.param(device, dtype, shape, marks=long))
        names = ("device", "dtype", "shape")
        return pytest.mark.parametrize(names, every, indirect=["device"], ids=str)(test)

    return parametrized


def run(function, device, a, *b):
    axes = {"a": "batch? i j", **({"b": "batch? i side"} if b else {})}
    return cg.jit(function, device=device, **axes)(a, *b)


def hard_matrices(m, n, dtype):
    """Random, of low rank, graded, structured, huge and tiny."""
    a, k, kind = normal(4, m, n, dtype="f64"), min(m, n), np.finfo(NUMPY[dtype])
    grades = np.logspace(0, -12, m)[:, None] * np.logspace(0, -12, n)
    kinds = [
        *a[:2],
        a[2][:, : k // 2] @ a[3][: k // 2],
        a[0] * grades,
        a[0] * grades[::-1, ::-1],
        np.zeros((m, n)),
        np.ones((m, n)),
        np.eye(m, n),
        np.eye(m, n)[::-1],
        np.eye(m, n, 1) + np.eye(m, n, -1),
        np.eye(m, n, 1) + np.eye(m, n) * (np.arange(n) % 3),
        a[1] * (kind.max / 2**14),
        a[1] * (kind.tiny * 2**20),
    ]
    return np.array(kinds).astype(NUMPY[dtype])


def assert_small(error, a, scale=1.0):
    """An error is that of a stable method on each matrix of a: 3 n eps, relative to `scale`."""
    bound = 3 * max(a.shape[1:]) * np.finfo(a.dtype).eps
    worst = np.abs(error).reshape(len(a), -1).max(1)
    assert (worst <= bound * scale).all(), worst / (bound * scale + 1e-300)


def largest(a):
    return np.abs(f64(a)).reshape(len(a), -1).max(1)


def assert_orthonormal(q, a):
    assert_small(f64(q).mT @ f64(q) - np.eye(q.shape[-1]), a)


def with_damage(a):
    """The batch, and then copies of its first matrix with a NaN and with an infinity."""
    damaged = np.concatenate([a, a[:1], a[:1]])
    damaged[-2:, -1, 0] = np.nan, np.inf
    return damaged


def undamaged(*results):
    """Checks that only the last two matrices failed, and gives the results of the others."""
    *arrays, status = results
    assert status.tolist() == [0] * (len(status) - 2) + [-1, -1]
    assert all(np.isnan(x[-2:]).all() for x in arrays if x.dtype.kind == "f")
    return [x[:-2] for x in arrays]


@cases([5], 1, 16, 17, 100, 300, emulated=[3, 40])
def test_cholesky(device, dtype, shape):
    root = normal(35, shape, shape + 3, dtype="f64")
    a = (root @ root.mT + np.eye(shape)).astype(NUMPY[dtype])
    given = with_damage(np.where(np.tri(shape, dtype=bool), a, np.nan))
    given[3, shape // 2, shape // 2] = -1
    given[4] = 0
    lower, status = run(lambda a: linalg.cholesky(a, status=True), device, given)
    assert status[3:5].tolist() == [scipy.linalg.lapack.dpotrf(x, lower=1)[1] for x in given[3:5]]
    assert np.isnan(lower[3:5]).all()
    (lower,) = undamaged(np.delete(lower, [3, 4], 0), np.delete(status, [3, 4]))
    a = np.delete(a, [3, 4], 0)
    assert_same(lower, np.tril(lower))
    assert_small(lower - np.linalg.cholesky(f64(a)), a, largest(lower))


@cases([(40, 35)], (1, 1), (7, 4), (4, 16), (35, 70), (300, 300), emulated=[(4, 3), (35, 40)])
def test_lu(device, dtype, shape):
    a = hard_matrices(*shape, dtype)
    order, lower, upper, status = run(lambda a: linalg.lu(a, status=True), device, with_damage(a))
    assert status[[5, 7]].tolist() == [1, 0]
    assert (np.sort(order) == np.arange(shape[0])).all()
    order, lower, upper = undamaged(order, lower, upper, np.minimum(status, 0))
    assert_same(lower, np.tril(lower).clip(-1, 1))
    assert_same(upper, np.triu(upper))
    assert_small(f64(lower) @ upper - np.take_along_axis(a, order[..., None], 1), a, largest(upper))
    assert_same(np.argsort(order[0]), scipy.linalg.lu(a[0], p_indices=True)[0])


@cases([(6, 2)], (1, 1), (16, 16), (5, 40), (70, 1), (300, 5), emulated=[(3, 2), (35, 9)])
def test_solve(device, dtype, shape):
    n, sides = shape
    a, b = normal(34, n, n, dtype=dtype), normal(36, n, sides, dtype=dtype)
    a[0, :, n // 2] = 0
    x, status = run(lambda a, b: linalg.solve(a, b, status=True), device, with_damage(a), b)
    assert status[0] == scipy.linalg.lapack.dgetrf(a[0])[2] == n // 2 + 1
    assert np.isnan(x[0]).all()
    (x,) = undamaged(x[1:], status[1:])
    assert_small(f64(a[1:]) @ x - b[1:-2], a[1:], largest(a[1:]) * largest(x))


@pytest.mark.parametrize(("lower", "unit"), [(True, True), (False, False)])
@cases([], (9, 3), (70, 40), emulated=[(3, 2)])
def test_solve_triangular(device, dtype, shape, lower, unit):
    n, sides = shape
    a, b = (
        normal(3, n, n, dtype=dtype) / n + 2 * np.eye(n, dtype=NUMPY[dtype]),
        normal(3, n, sides, dtype=dtype),
    )
    a[:, 0 if lower else -1, 1] = np.nan  # which is not read
    a[2, 1, 1] = 0
    options = {"lower": lower, "unit_diagonal": unit}
    x, status = run(
        lambda a, b: linalg.solve_triangular(a, b, status=True, **options), device, a, b
    )
    assert status.tolist() == [0, 0, 0 if unit else 2]
    assert np.isnan(x[2]).all() != unit
    expected = scipy.linalg.solve_triangular(f64(a[:2]), b[:2], check_finite=False, **options)
    assert_small(x[:2] - expected, a[:2], largest(expected))


@cases([], 4, 13, 50, emulated=[4])
def test_inverse_and_determinant(device, dtype, shape):
    a = normal(6, shape, shape, dtype=dtype)
    a[0, 1] = 0
    a[1] = np.diag(np.resize([-3, 2, 0.5, 1], shape))[::-1]
    inverse, det, (sign, log) = run(
        lambda a: (linalg.inv(a), linalg.det(a), linalg.slogdet(a)), device, with_damage(a)
    )
    assert all(np.isnan(x[-2:]).all() for x in (inverse, det, sign, log))
    assert (det[0], sign[0], log[0], np.isnan(inverse[0]).all()) == (0, 0, -np.inf, True)
    assert abs(det[1]) == abs(np.prod(np.diag(a[1][::-1])))
    a, condition = a[1:], np.linalg.cond(f64(a[1:]))
    assert_same(sign[1:-2], np.linalg.slogdet(a).sign)
    assert_small(log[1:-2] - np.linalg.slogdet(f64(a)).logabsdet, a, condition)
    assert_small(det[1:-2] / np.linalg.det(f64(a)) - 1, a, condition)
    assert_small(inverse[1:-2] - np.linalg.inv(f64(a)), a, condition * largest(inverse[1:-2]))


@cases([], (1, 1), (6, 4), (3, 16), (70, 33), (33, 70), (200, 150), emulated=[(4, 3), (40, 35)])
def test_qr(device, dtype, shape):
    a, full = hard_matrices(*shape, dtype), shape[0] in (6, 70)
    q, r = undamaged(*run(lambda a: linalg.qr(a, full=full, status=True), device, with_damage(a)))
    assert_orthonormal(q, a)
    assert_same(r, np.triu(r))
    assert_small(f64(q) @ r - a, a, largest(r))
    expected = np.linalg.qr(f64(a[:1]), "complete" if full else "reduced")
    assert_small(q[:1] - expected.Q, a[:1], np.linalg.cond(a[0]))


@cases([], 1, 3, 16, 17, 70, 150, emulated=[3, 18])
def test_eigh(device, dtype, shape):
    a = hard_matrices(shape, shape, dtype)
    results = run(lambda a: linalg.eigh(a, status=True), device, with_damage(a))
    values, vectors = undamaged(*results)
    symmetric = f64(np.tril(a) + np.tril(a, -1).mT)
    assert_orthonormal(vectors, a)
    assert_small(values - np.linalg.eigvalsh(symmetric), a, largest(values))
    assert_small(symmetric @ vectors - f64(vectors) * values[:, None], a, largest(values))
    if shape in (16, 17):
        assert_same(run(linalg.eigvalsh, device, a), values)


@cases(
    [], (1, 1), (3, 3), (16, 9), (4, 7), (70, 33), (20, 45), (150, 140), emulated=[(3, 2), (19, 17)]
)
def test_svd(device, dtype, shape):
    a, full, k = hard_matrices(*shape, dtype), shape[0] in (4, 70), min(shape)
    results = run(lambda a: linalg.svd(a, full=full, status=True), device, with_damage(a))
    u, values, vt = undamaged(*results)
    expected = np.linalg.svd(f64(a), full_matrices=full)
    assert (u.shape, vt.shape) == (expected.U.shape, expected.Vh.shape)
    assert_orthonormal(u, a)
    assert_orthonormal(vt.mT, a)
    assert_small(values - expected.S, a, largest(values))
    assert_small(f64(u[..., :k]) * values[:, None] @ vt[:, :k] - a, a, largest(values))
    if shape[0] in (16, 20):
        assert_small(run(linalg.svdvals, device, a) - expected.S, a, largest(values))


@long
def test_svd_converges_when_columns_differ_by_many_orders_of_magnitude(device):
    a = normal(200, 8, 8) * 10 ** np.random.default_rng(0).uniform(-20, 0, (200, 1, 8))
    a = a.astype(np.float32)
    _, values, _, status = run(lambda a: linalg.svd(a, status=True), device, a)
    assert not status.any()
    assert_small(values - np.linalg.svdvals(f64(a)), a, largest(values))


@long
def test_operands_line_up_by_name():
    a, b = normal(3, 2, 3, 4, dtype="f64"), normal(5, 3, 4, dtype="f64")
    x = linalg.solve(cg.asarray(a, axes="j p i q"), cg.asarray(b, axes="side i q"), "i j")
    assert x.axes == ("p", "side", "j", "q")
    expected = np.linalg.solve(a.transpose(1, 3, 2, 0), b.T)
    np.testing.assert_allclose(x.numpy(), expected.transpose(0, 3, 2, 1), rtol=1e-10)


@long
def test_half_precision_is_computed_in_f32():
    a = normal(4, 4, dtype="f16")
    inverse = cg.jit(linalg.inv, a="i j")(a)
    assert inverse.dtype == np.float16
    np.testing.assert_allclose(inverse, np.linalg.inv(f64(a)), rtol=2**-10)


@long
@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)], ids=str)
def test_empty_arrays_are_as_in_numpy(shape):
    a = np.zeros(shape, np.float32)
    for name in ("cholesky", "det", "inv", "qr", "eigh", "svd"):
        found, expected = run(getattr(linalg, name), "cpu", a), getattr(np.linalg, name)(a)
        for pair in zip(
            *(x if isinstance(x, tuple) else [x] for x in (found, expected)), strict=True
        ):
            assert_same(*pair)


@pytest.mark.parametrize(
    ("function", "axes", "message"),
    [
        (linalg.inv, "i j k", "not square along `j` and `k`"),
        (linalg.qr, "i j k", "has an axis `k` already"),
        (linalg.lu, "i j? c", "`j` of .* may change"),
        (lambda a: linalg.det(a, "i"), "i j k", "two axes, not 1"),
        (lambda a: linalg.det(cg.hlo.convert(a, "i32"), "i j"), "i j k", "takes floats"),
        (lambda a: linalg.solve(a, a, "i j"), "i j k", "solution gets the axis `j`"),
        (lambda a: linalg.solve(a, cg.ops.sum(a, "i j"), "i j"), "i j k", "no axis `i`"),
    ],
)
def test_refusals(function, axes, message):
    with pytest.raises(cg.Refusal, match=message):
        cg.jit(function, a=axes).record(normal(3, 3, 2))
