"""Scatters and updates of slices against NumPy, which applies duplicates in order too."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import NUMPY, assert_same, i32, normal
from support.backends import GPUS

import cancho_gpu as cg
from cancho_gpu import hlo

UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum, "multiply": np.multiply}
COMBINERS = ["set", *UFUNCS]


def scattered(x, where, updates, combine):
    """`where` has an array of indices for each axis of x."""
    *where, updates = np.broadcast_arrays(*where, updates)
    inside = np.all([(at >= 0) & (at < n) for at, n in zip(where, x.shape, strict=True)], axis=0)
    is_narrow = x.dtype in (NUMPY["f16"], NUMPY["bf16"])  # these are summed in f32
    y, where = x.astype(np.float32 if is_narrow else x.dtype), tuple(at[inside] for at in where)
    with np.errstate(all="ignore"):
        if combine == "set":
            for *at, value in zip(*where, updates[inside], strict=True):
                y[*at] = value
        else:
            UFUNCS[combine].at(y, where, updates[inside].astype(y.dtype))
        return y.astype(x.dtype)


def values(dice, dtype, *shape):
    if dtype == "bool":
        return dice.random(shape) < 0.5
    if dtype[0] in "iu":
        return dice.integers(0, 256, shape).astype(NUMPY[dtype])
    edges = dice.choice([np.nan, np.inf, -np.inf, 0], shape)
    return np.where(dice.random(shape) < 0.02, edges, dice.normal(size=shape)).astype(NUMPY[dtype])


A, B, C = np.ogrid[:6, :40, :35]
# For x[a, b, c]: the indices' axes, the updates' axes, and NumPy's indices, which get `ids` in turn.
FORMS = {
    "rows": ({"a": "n"}, "n b c", lambda i: (i[:, None, None], B, C)),
    "middle": ({"b": "n"}, "a n c", lambda i: (A, i[:, None], C)),
    "last": ({"c": "n"}, "a b n", lambda i: (A, B, i)),
    "batched": ({"b": "a n"}, "a n c", lambda i: (A, i[..., None], C)),
    "along": ({"b": "a n c"}, "a n c", lambda i: (A, i, C)),
    "pairs": ({"a": "n", "c": "n"}, "n b", lambda i, k: (i[:, None], B[..., 0], k[:, None])),
    "points": ({"a": "n", "b": "n", "c": "n"}, "n", lambda *ids: ids),
    "one": ({"b": ""}, "a c", lambda i: (A[:, 0], i, C[0])),
}


def hold_scatter(device, form, combine, dtype, seed):
    dice = np.random.default_rng(seed)
    picked, own, in_numpy = FORMS[form]
    open_axes = [axis for axis in "abcn" if dice.random() < 0.3]

    def declared(axes):
        return " ".join(axis + "?" * (axis in open_axes) for axis in axes.split())

    function = cg.jit(
        lambda x, u, ids: hlo.scatter(x, u, combine, **dict(zip(picked, ids, strict=True))),
        x=declared("a b c"),
        u=declared(own),
        ids=declared(next(iter(picked.values()))),
        device=device,
    )
    for n in (
        (0, 3, 1100) if "n" in open_axes else (dice.choice([9, 1100 if form == "rows" else 80]),)
    ):
        n = min(n, 70) if device != "cpu" and form not in ("points", "rows") else n
        lengths = {"a": 6, "b": 40, "c": 35, "n": n}
        x, u = (values(dice, dtype, *map(lengths.get, axes.split())) for axes in ("a b c", own))
        ids = [
            np.asarray(dice.integers(-2, lengths[axis] + 2, [*map(lengths.get, axes.split())]))
            for axis, axes in picked.items()
        ]
        before = x.copy()
        assert_same(function(x, u, ids), scattered(x, in_numpy(*ids), u, combine))
        assert_same(x, before)


def test_rows_are_added_in_order():
    hold_scatter("cpu", "rows", "add", "f32", 0)


def test_a_scatter_into_a_donated_array_is_one_kernel():
    add = cg.jit(lambda x, u, i: hlo.scatter(x, u, "add", a=i), x="a b", u="n b", i="n", donate="x")
    assert len(add.record(normal(9, 70), normal(2, 70), np.array([1, 2])).chx()) == 1


@pytest.mark.long
def test_indices_beyond_32_bits_are_dropped(device):
    add = cg.jit(lambda x, i: hlo.scatter(x, 1, "add", a=i), x="a", i="n", device=device)
    assert_same(add(np.zeros(3, np.float32), np.array([2**32, 2, 1 - 2**32, -(2**63)])), [0, 0, 1])


def test_the_last_duplicate_is_set_on_a_gpu():
    hold_scatter(GPUS[0], "points", "set", "f32", 1)


@pytest.mark.long
@pytest.mark.parametrize("form", FORMS)
def test_every_form(device, form):
    dice = np.random.default_rng([*form.encode(), *device.encode()])
    dtypes = ["f32", "f16", "bf16", "i32", "u8", "i64", *["f64"] * (device == "cpu")]
    for combine in dice.choice(COMBINERS, 3 if device == "cpu" else 1, replace=False):
        hold_scatter(device, form, str(combine), dice.choice(dtypes), dice.integers(1 << 30))


@pytest.mark.long
def test_bool_and_counts(device):
    hold_scatter(device, "points", "set", "bool", 1)
    hold_scatter(device, "rows", "add", "i32", 1)


@pytest.mark.long
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_every_8_bit_float_is_moved_and_chosen_unchanged(device, name):
    x = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).reshape(8, 32)
    rows = np.array([5, 0, 7, 2], np.int32)

    def moved(x, rows):
        swapped = hlo.scatter(x, hlo.gather(x, a=7 - rows), a=rows)
        return hlo.transpose(swapped, "b a"), hlo.select(x < 0, -x, x)

    wide = x.astype(np.float32)
    swapped = wide.copy()
    swapped[rows] = wide[7 - rows]
    results = cg.jit(moved, device=device, x="a b", rows="i")(x, rows)
    for found, expected in zip(results, (swapped.T, abs(wide)), strict=True):
        assert found.dtype == x.dtype
        np.testing.assert_array_equal(found.astype(np.float32), expected)


@pytest.mark.long
def test_half_precision_counts_past_its_last_whole_number():
    count = cg.jit(lambda x, ids: hlo.scatter(x, 1, "add", a=ids), x="a", ids="n")
    assert count(np.zeros(2, np.float16), np.zeros(5000, np.int64)).tolist() == [5000, 0]


def test_a_donated_array_is_updated_in_place():
    @cg.jit(x="a b", u="a b2", donate="x")
    def update(x, u, at):
        return hlo.dynamic_update_slice(x, u.rename(b2="b"), b=at)

    x, u = normal(3, 50), normal(3, 7)
    for at, start in ((4, 4), (-1, 0), (48, 43)):
        expected = x.copy()
        expected[:, start : start + 7] = u
        assert update(x, u, np.int32(at)) is x
        assert_same(x, expected)
    assert len(update.chx()) == 1
    tensor = cg.asarray(x.copy())
    assert_same((result := update(tensor, u * 2, np.int32(0))).numpy()[:, :7], u * 2)
    assert result.axes == ("a", "b")
    assert_same(tensor.numpy(), result.numpy())
    x.flags.writeable = False
    with pytest.raises(cg.Refusal, match="read-only"):
        update(x, u, np.int32(0))


@pytest.mark.long
def test_the_old_values_of_a_donated_array_can_still_be_used():
    def both(x, ids):
        y = hlo.scatter(x, 0, a=ids)
        return y, x * 2, x - y

    x, ids = normal(9), i32([1, 1, 4])
    expected = x.copy()
    expected[ids] = 0
    found = cg.jit(both, x="a", ids="n", donate="x")(x.copy(), ids)
    assert_same(np.stack(found), np.stack([expected, x * 2, x - expected]))


@pytest.mark.long
@pytest.mark.parametrize("rank", [1, 2, 5])
def test_slices_are_updated(device, rank):
    dice = np.random.default_rng([rank, *device.encode()])
    axes, dtype = "abcde"[:rank], dice.choice(["f32", "bf16", "i8", "bool"])
    shape = [*dice.integers(2, 5, rank - 1), 1500 if rank < 5 else 9]
    picked = [axis for axis in axes if dice.random() < 0.6] or [axes[-1]]
    marks = {axis: "?" * (dice.random() < 0.5) for axis in axes}

    def update(x, u, starts):
        u = u.rename(**{f"{axis}2": axis for axis in picked})
        return hlo.dynamic_update_slice(x, u, **dict(zip(picked, starts, strict=True)))

    part = [dice.integers(1, n + 1) if a in picked else n for a, n in zip(axes, shape, strict=True)]
    own = " ".join(axis + "2" * (axis in picked) + marks[axis] for axis in axes)
    function = cg.jit(update, x=" ".join(a + marks[a] for a in axes), u=own, device=device)
    for _ in range(4):
        x, u = values(dice, dtype, *shape), values(dice, dtype, *part)
        starts = {axis: np.int32(dice.integers(-2, shape[axes.index(axis)] + 2)) for axis in picked}
        corner = np.clip([starts.get(axis, 0) for axis in axes], 0, np.subtract(shape, part))
        expected = x.copy()
        expected[*map(slice, corner, corner + part)] = u
        assert_same(function(x, u, [*starts.values()]), expected)


@pytest.mark.parametrize(
    ("function", "rule", "words"),
    [
        (lambda x, i: hlo.scatter(x, 1, "mul", a=i), "usage", "one of set, add"),
        (lambda x, i: hlo.scatter(x, 1), "usage", "needs indices"),
        (lambda x, i: hlo.scatter(x, x, a=i), "axis", "has no axis `a`"),
        (lambda x, i: hlo.scatter(x, i, a=i), "type", "different types"),
        (lambda x, i: hlo.scatter(x, 1, a=x), "type", "indices are integers"),
        (lambda x, i: hlo.scatter(x > 0, True, "add", a=i), "type", "not bool"),
        (lambda x, i: hlo.dynamic_update_slice(x, 1, a=i), "axis", "start has no axes"),
        (lambda x, i: hlo.dynamic_update_slice(x, hlo.pad(x, 0, a=(1, 0)), a=0), "shape", "fits"),
    ],
)
def test_mistakes(function, rule, words):
    with pytest.raises(cg.Refusal, match=words) as caught:
        cg.jit(function, x="a b", i="n").record(normal(3, 4), i32([1]))
    assert (caught.value.rule, caught.value.file) == (rule, __file__)


def test_only_a_parameter_can_be_donated():
    with pytest.raises(cg.Refusal, match="has no parameter `y`"):
        cg.jit(lambda x: x, donate="y")
