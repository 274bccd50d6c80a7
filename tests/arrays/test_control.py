"""Scans, branches and loops against the same loops in NumPy."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, i32, normal

import cancho_gpu as cg
from cancho_gpu import hlo, ops

W = normal(8, 8) / 3


def recurrent(xs, h, w, reverse=False):
    def step(h, x):
        h = hlo.tanh(ops.matmul(h, w, "d").rename(e="d") + x)
        return h, h * 2

    return hlo.scan(step, h, xs, "t", reverse=reverse)


def recurrent_in_numpy(xs, h, w):
    ys = np.zeros(xs.shape)
    for t, x in enumerate(xs):
        h = np.tanh(h @ w.astype(float) + x)
        ys[t] = h * 2
    return h, ys


def forever(x):
    return hlo.while_loop(lambda x: ops.sum(x, x.axes) == ops.sum(x, x.axes), lambda x: -x, x)


def test_a_scan_is_compiled_once_for_any_length():
    function = cg.jit(recurrent, xs="t? d", h="d", w="d e")
    for length in (0, 1, 300):
        arguments = normal(length, 8), normal(8), W
        for found, expected in zip(
            function(*arguments), recurrent_in_numpy(*arguments), strict=True
        ):
            assert_close(found, expected, 1e-5)


@pytest.mark.long
def test_a_scan_backwards_along_an_inner_axis(device):
    xs, h = normal(3, 5, 8), normal(3, 8)
    function = cg.jit(recurrent, xs="b t d", h="b d", w="d e", device=device)
    last, ys = function(xs, h, W, reverse=True)
    expected = recurrent_in_numpy(xs.transpose(1, 0, 2)[::-1], h, W)
    assert_close(last, expected[0], 1e-5)
    assert_close(ys, expected[1][::-1], 1e-5)


def test_a_branch_that_is_not_taken_does_not_run():
    choose = cg.jit(lambda x, p: hlo.cond(p, lambda: forever(x), lambda: x), x="a")
    assert_same(choose(normal(4), np.bool_(False)), normal(4))


def test_a_carry_is_updated_where_it_is():
    """Nothing copies the table: neither each turn, nor a branch that leaves it alone."""

    def fill(table):
        def turn(i, table):
            row = hlo.gather(table, a=i - 1) + 1
            return hlo.cond(i != 3, lambda: hlo.scatter(table, row, a=i), lambda: table)

        return hlo.fori_loop(1, table.size("a"), turn, table)

    sources = cg.jit(fill, table="a b", donate="table").record(normal(77, 5)).chx()
    assert [source for source in sources if "out y1: f32[77, 5]" in " ".join(source.split())] == []
    assert sum("inout" in source for source in sources) == 1


def statement(dice, depth):
    """A random function of the state (a, b, n), in ours and in NumPy's."""
    simple = [
        (lambda a, b, n: (b, a, n), lambda a, b, n: (b, a, n)),
        (lambda a, b, n: (a, a, n + 1), lambda a, b, n: (a, a, n + 1)),
        (lambda a, b, n: (a + hlo.reverse(b, "i"), b, n), lambda a, b, n: (a + b[::-1], b, n)),
        (
            lambda a, b, n: (hlo.scatter(a, n, "add", i=n & 7), b, n),
            lambda a, b, n: (a + (np.arange(8) == n & 7) * n, b, n),
        ),
        (
            lambda a, b, n: (hlo.scatter(b, 5, i=n & 7), b, n + 3),
            lambda a, b, n: (np.where(np.arange(8) == n & 7, 5, b), b, n + 3),
        ),
    ]
    if depth == 0:
        return simple[dice.integers(len(simple))]
    (f, f_numpy), (g, g_numpy) = (statement(dice, dice.integers(depth)) for _ in range(2))

    def repeated(state, turns):
        for _ in range(turns):
            state = g_numpy(*f_numpy(*state))
        return state

    def twice(_, state):
        return g(*f(*state))

    return [
        (lambda *s: hlo.fori_loop(0, 3, twice, s), lambda *s: repeated(s, 3)),
        (lambda *s: hlo.fori_loop(0, s[2] & 3, twice, s), lambda *s: repeated(s, s[2] & 3)),
        (
            lambda *s: hlo.case((s[2] & 3) - 1, [lambda: f(*s), lambda: s, lambda: g(*s)]),
            lambda *s: [g_numpy, f_numpy, lambda *s: s, g_numpy][s[2] & 3](*s),
        ),
    ][dice.integers(3)]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_random_nests(device, seed):
    if device != "cpu" and seed:
        pytest.skip("the order of the launches is the same on every device")
    dice = np.random.default_rng(seed)
    (f, f_numpy), (g, g_numpy) = statement(dice, 3), statement(dice, 2)
    donated = ["a", "b"][: seed % 3]
    function = cg.jit(
        lambda a, b, n: (*g(*f(a, b, n)), b), a="i", b="i", device=device, donate=donated
    )
    for n in range(6):
        a, b = dice.integers(0, 9, (2, 8), np.int32)
        expected = *g_numpy(*f_numpy(a, b, n)), b
        for found, wanted in zip(function(a.copy(), b.copy(), np.int32(n)), expected, strict=True):
            assert_same(found, np.asarray(wanted).astype(np.int32))


@pytest.mark.long
def test_a_long_bounded_loop_is_rolled():
    halve = cg.jit(lambda x: hlo.while_loop(lambda x: x > 1, lambda x: x / 2, x, most=100))
    assert [halve(np.float32(x)) for x in (0.5, 24, 2.0**110)] == [0.5, 0.75, 1024]
    assert len(halve.chx()) < 10


@pytest.mark.long
def test_a_branch_in_the_body_of_a_reduction():
    def greater(a, b):
        return hlo.cond(a > b, lambda: a, lambda: b)

    assert cg.jit(lambda x: hlo.reduce(x, "a", greater, -99), x="a")(i32([3, 9, -4])) == 9


@pytest.mark.long
def test_a_profile_counts_every_turn():
    profile = cg.jit(recurrent, xs="t? d", h="d", w="d e").profile(normal(7, 8), normal(8), W)
    assert {row.launches for row in profile.launches} == {1, 7}


def leak(x):
    inside = []
    hlo.scan(lambda s, _: (inside.append(s) or s, None), x, length=2)
    return inside[0]


@pytest.mark.parametrize(
    ("function", "rule", "words"),
    [
        (lambda x: hlo.scan(lambda s, _: (s, None), x), "usage", "or a `length`"),
        (lambda x: hlo.scan(lambda s, _: s, 0, x, "a"), "usage", "the pair"),
        (lambda x: hlo.scan(lambda s, x: (x, None), 0, x, "a"), "carry", "must be alike"),
        (lambda x: hlo.scan(lambda s, x: (s, x), 0, x), "axis", "has no axis `t`"),
        (lambda x: hlo.scan(lambda s, x: (s, x), 0, x, "a", 9), "axis", "lengths 3 and 9"),
        (lambda x: hlo.scan(lambda s, _: (s, x), 0, x, "a"), "axis", "two axes called `a`"),
        (lambda x: hlo.scan(lambda s, _: (s, s), 0, length=-1), "shape", "length -1"),
        (lambda x: hlo.cond(x > 0, hlo.abs, hlo.negate, x), "type", "one bool"),
        (lambda x: hlo.cond(True, lambda: x, lambda: None), "carry", "must be alike"),
        (leak, "usage", "used outside"),
    ],
)
def test_mistakes(function, rule, words):
    with pytest.raises(cg.Refusal, match=words) as caught:
        cg.jit(function, x="a b").record(normal(3, 4))
    assert caught.value.rule == rule
