"""`cg.spatial` against SciPy's k-d tree."""

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree
from support.named import seeds

import cancho_gpu as cg
from cancho_gpu import ops, spatial

K, MOST = 5, 24
AXES = {"points": "set? point? x", "queries": "set? query? x", "radius": ""}


def both(points, queries, radius):
    return (
        spatial.k_nearest(points, queries, "point", "x", K),
        spatial.within_radius(points, queries, "point", "x", radius, MOST),
    )


def cloud(random, kind, n, d):
    """Points and a radius. The lattice has ties, and points at exactly the radius."""
    points, radius = random.random((n, d)), 0.5 * (12 / max(n, 1)) ** (1 / d) * d**0.3
    if kind == "lattice":
        return random.integers(-6, 6, (n, d)) * 0.75, 1.5
    if kind == "clusters":
        points = points * 1e-3 + random.integers(-2, 2, (n, 1)) * 50
        points[:1] = 1e9
        radius *= 1e-3
    return (points + 3e4 if kind == "far" else points - 0.5), radius


def assert_nearest(tree, queries, distances, indices, rounding):
    expected, _ = tree.query(queries, K)
    np.testing.assert_allclose(distances, expected, rtol=rounding)
    np.testing.assert_array_equal(indices < 0, np.isinf(expected))
    for query, found, wanted in zip(queries, indices, expected, strict=True):
        found = found[found >= 0]
        assert len(set(found)) == len(found)
        gaps = np.linalg.norm(tree.data[found] - query, axis=1)
        np.testing.assert_allclose(gaps, wanted[: len(found)], rtol=rounding)


def assert_within(tree, queries, radius, indices, counts, rounding):
    """A point within a rounding of the radius may go either way."""
    inner, outer = (tree.query_ball_point(queries, radius * (1 + e)) for e in (-rounding, rounding))
    for found, count, sure, possible in zip(indices, counts, inner, outer, strict=True):
        assert len(sure) <= count <= len(possible)
        assert (found[count:] == -1).all()
        assert len(found := set(found[:count])) == min(count, MOST)
        assert found <= set(possible)
        assert count > MOST or found >= set(sure)


def hold_clouds(device, seed, d, dtype, sizes, kinds=("uniform", "lattice", "clusters", "far")):
    random, function = np.random.default_rng(seed), cg.jit(both, device=device, axes=AXES)
    for n, m in sizes:
        for kind in kinds:
            everything, radius = cloud(random, kind, 2 * (n + m), d)
            points, queries = np.split(everything.astype(dtype).reshape(2, n + m, d), [n], 1)
            radius, rounding = dtype(radius), 8 * np.finfo(dtype).eps
            (distances, nearest), found = function(points.copy(), queries.copy(), np.array(radius))
            assert found.overflowed == (found.counts > MOST).any()
            for at in range(2):
                tree, own = cKDTree(points[at]), queries[at].astype(float)
                assert_nearest(tree, own, distances[at], nearest[at], rounding)
                slack = 0 if kind == "lattice" else rounding
                assert_within(tree, own, float(radius), found.indices[at], found.counts[at], slack)


def test_points_in_space():
    hold_clouds("cpu", 0, 3, np.float32, [(0, 2), (3, 0), (3, 4), (100, 60), (40_000, 60)])


@pytest.mark.long
@pytest.mark.parametrize("d", [1, 2, 3, 6, 20])
def test_any_dimension_on_every_device(device, d, pytestconfig):
    has_f64 = "metal" not in device and device != "webgpu"
    dtype = np.float64 if has_f64 and d == 2 else np.float32
    for seed in seeds(pytestconfig, device, f"spatial {d}", 1)[: 5 if device == "cpu" else 1]:
        hold_clouds(device, seed, d, dtype, [(2, 3), (1100, 200 if device == "cpu" else 8)])


def test_ties_go_to_the_first_and_nan_is_near_nothing():
    points = np.tile(np.float32([[1, 0, 0], [np.nan, 0, 0], [0, -1, 0], [np.inf, 0, 0]]), (40, 1))
    queries = np.float32([[0, 0, 0], [np.nan, 0, 0], [np.inf, 0, 0]])
    function = cg.jit(both, axes=AXES)
    (distances, indices), found = function(points[None], queries[None], np.array(1, np.float32))
    np.testing.assert_array_equal(indices[0], [[0, 2, 4, 6, 8], [-1] * K, [-1] * K])
    np.testing.assert_array_equal(distances[0], [[1] * K, [np.inf] * K, [np.inf] * K])
    np.testing.assert_array_equal(found.counts[0], [80, 0, 0])
    assert found.overflowed


@pytest.mark.long
def test_the_distances_have_gradients():
    points = np.random.default_rng(0).standard_normal((50, 3), np.float32)

    def loss(points):
        distances, _ = spatial.k_nearest(points, points.rename(point="query"), "point", "x", 3)
        return ops.sum(distances, "query point")

    wide = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    torch.cdist(wide, wide, compute_mode="donot_use_mm_for_euclid_dist").topk(3, largest=False)[
        0
    ].sum().backward()
    np.testing.assert_allclose(
        cg.jit(cg.grad(loss), points="point x")(points), wide.grad, atol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, q: spatial.k_nearest(p, p, "point", "x", 1), "have the axis `point`"),
        (lambda p, q: spatial.k_nearest(p, q, "point", "x", 0), "k must be a fixed number from 1"),
        (lambda p, q: spatial.k_nearest(p, q, "point", "y", 1), "no axis `y`"),
        (lambda p, q: spatial.k_nearest(p > 0, q > 0, "point", "x", 1), "takes floats"),
        (lambda p, q: spatial.within_radius(p, q, "point", "x", -1, 4), "from 0 up, not -1"),
        (lambda p, q: spatial.within_radius(p, q, "point", "x", q, 4), "a radius is one number"),
    ],
)
def test_refusals(call, message):
    x = np.zeros((4, 3), np.float32)
    with pytest.raises(cg.Refusal, match=message):
        cg.jit(call, p="point x", q="query x").record(x, x)
