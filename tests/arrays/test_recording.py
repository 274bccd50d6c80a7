"""What a user's function may do, and how a mistake in it is refused."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support.tools import ROOT

import cancho_gpu as cg
from cancho_gpu import hlo, ops

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(12, dtype=np.float32).reshape(3, 4)
DOUBLE = cg.parse(
    "algo double(n) dyn rows in x: f32[rows, n] out y: f32[rows, n] { grid i over rows store load x[i, 0 ; 1, n] * 2 -> y[i, 0] }"
)


def leak(a):
    inside = []
    hlo.while_loop(lambda n: n < 3, lambda n: inside.append(n) or n + 1, 0)
    return inside[0]


MISTAKES = [
    (lambda a, b: ops.sum(a, "colum"), "axis", "did you mean `column`"),
    (lambda a, b: ops.softmax(a, -1), "axis", "go by name, not by -1"),
    (lambda a, b: a @ a, "axis", "would sum `column`"),
    (lambda a, b: a @ a.T, "axis", "two axes called `row`"),
    (lambda a, b: a[:, 3], "shape", "3 is within `column`"),
    (lambda a, b: a[:, [0, -4]], "shape", "-4 is within `column`"),
    (lambda a, b: a[0, 0, 0], "axis", "fewer axes"),
    (lambda a, b: a[:, None], "axis", "has no name"),
    (lambda a, b: a[a > 0], "shape", "depends on values"),
    (lambda a, b: a[::0], "shape", "other than 0"),
    (lambda a, b: a[: a.argmax()], "shape", "dynamic_slice"),
    (lambda a, b: a.__setitem__(0, 1), "usage", "cannot be changed"),
    (lambda a, b: a.sum(2), "axis", "has no axis 2"),
    (lambda a, b: a.max(1, keepdims=True), "axis", "lines up with the array by name"),
    (lambda a, b: a.reshape(3, 2), "axis", "need names"),
    (lambda a, b: np.add.reduce(a), "usage", "`np.add.reduce` does not take"),
    (lambda a, b: a.astype("i32") * (1 / a.size("row")), "type", "is not a value of i32"),
    (lambda a, b: 5 // a.size("row"), "shape", "`row` is not known"),
    (lambda a, b: ops.split(b, "out", 3), "shape", "make up `out`"),
    (lambda a, b: ops.resize(b, {"out": 2}, "bilinear"), "usage", "did you mean `linear`"),
    (lambda a, b: ops.resize(b, {"out": 2}, "nearest", True), "usage", "take `align_corners`"),
    (lambda a, b: a + 10**400, "type", "is not a value of f32"),
    (lambda a, b: a + b, "axis", "has no axis `out` to line up"),
    (lambda a, b: a + b.rename(column="row", out="column"), "axis", "different lengths"),
    (lambda a, b: hlo.dot_general(a, b, "column", "column"), "axis", "two roles"),
    (lambda a, b: hlo.dot_general(a, a, "column"), "axis", "`row` has two roles"),
    (lambda a, b: hlo.dot_general(a, b, "row"), "axis", "has no axis `row`"),
    (lambda a, b: a.rename(row="column"), "axis", "two axes called"),
    (lambda a, b: a + A, "axis", "no named axes"),
    (lambda a, b: a + hlo.convert(a, "f16"), "type", "different types"),
    (lambda a, b: hlo.convert(a, "i32") * 0.5, "type", "0.5 is not a value of i32"),
    (lambda a, b: hlo.convert(a, "u8") + 256, "type", "256 is not a value of u8"),
    (lambda a, b: hlo.convert(a, "f128"), "type", "none of the types"),
    (lambda a, b: a if ops.sum(a, a.axes) > 0 else b, "usage", "no value while"),
    (lambda a, b: [a] * a.size("row"), "shape", "`row` is not known"),
    (lambda a, b: hlo.slice(a, column=(1, 4)), "shape", "0 <= 1 <= 4 <= 3"),
    (lambda a, b: hlo.reshape(b, x=5, y=None), "shape", "hold the elements"),
    (lambda a, b: hlo.while_loop(lambda x: True, lambda x: b, a), "carry", "must be alike"),
    (lambda a, b: hlo.reduce(b, "out", lambda x, y: x + ops.sum(a, a.axes), 0), "shape", "only its arguments"),
    (lambda a, b: hlo.custom_call(DOUBLE.specialize(n=4), a), "shape", "but its array is [row, 3]"),
]  # fmt: skip


@pytest.mark.parametrize(("function", "rule", "words"), MISTAKES)
def test_a_mistake_is_refused_at_its_line(function, rule, words):
    with pytest.raises(cg.Refusal) as caught:
        cg.jit(function, a="row? column", b="column out").record(A, B)
    found = caught.value
    assert (found.rule, found.file, found.line) == (
        rule,
        __file__,
        function.__code__.co_firstlineno,
    )
    assert words in str(found)


@pytest.mark.parametrize(
    ("call", "rule", "words"),
    [
        (lambda: cg.jit(lambda x: x)(A), "axis", "have no names"),
        (lambda: cg.jit(lambda x: x, x="a")(A), "axis", "but its array is [2, 3]"),
        (lambda: cg.jit(lambda x: x, x="a b=4")(A), "axis", "but its array is [2, 3]"),
        (lambda: cg.jit(lambda x: x, x="a b")(cg.asarray(A, axes="b a")), "axis", "has b, a"),
        (lambda: cg.jit(lambda x: x, x="a b")([1, 2]), "type", "must be an array"),
        (lambda: cg.jit(lambda x: x, x="a; b"), "usage", "must be such as"),
        (lambda: cg.jit(lambda x: x, y="a"), "usage", "no parameter `y`"),
        (lambda: cg.jit(lambda x: None, x="a b")(A), "usage", "not None"),
        (lambda: cg.jit(lambda x, y: x + y, x="a?", y="a")(A[0], B[0]), "axis", "here [3]"),
        (lambda: cg.jit(lambda x: hlo.slice(x, a=3), x="a?")(A[0]), "require", "but a = 3"),
        (lambda: cg.jit(lambda x: hlo.reshape(x, b=2, c=None), x="a?")(A[0]), "require", "a = 3"),
        (lambda: cg.jit(lambda x: hlo.broadcast_in_dim(x, z=1), x="a b c d e f g h")(np.ones([1] * 8)), "limit", "8 axes"),
        (lambda: cg.jit(lambda x: ops.argmax(x, "a"), x="a?")(A[0, :0]), "require", "not empty"),
        (lambda: cg.jit(lambda x: hlo.gather(x, a=0), x="a?")(A[0, :0]), "require", "not empty"),
        (lambda: cg.jit(leak, a="a b")(A), "usage", "used outside"),
        (lambda: hlo.add(cg.asarray(A, axes="a b"), 1), "usage", "only within"),
        (lambda: ops.swiglu(cg.asarray(A, axes="a b"), cg.asarray(A, "emu-cuda", axes="a b")), "device", "emu-cuda"),
        (lambda: cg.jit(lambda x: x + cg.asarray(A, "emu-cuda", axes="a b"), x="a b")(A), "device", "emu-cuda"),
    ],
)  # fmt: skip
def test_a_wrong_call(call, rule, words):
    with pytest.raises(cg.Refusal) as caught:
        call()
    assert (caught.value.rule, words in str(caught.value)) == (rule, True), caught.value


def test_it_is_recorded_again_only_for_another_type_fixed_length_or_setting():
    seen = []

    @cg.jit(x="row? column")
    def scaled(x, by=2):
        seen.append(by)
        return {"same": x, "more": [x * by, x.size("row")]}

    for x, by in ((A, 2), (A[:1], 2), (A[:0], 2), (A, 3), (B, 3), (B.astype(np.int32), 3), (A, 2)):
        found = scaled(x, by=by)
        np.testing.assert_equal(found, {"same": x, "more": [x * by, len(x)]})
        assert not np.shares_memory(found["same"], x)
    assert seen == [2, 3, 3, 3]


def test_rank_eight_with_every_length_open_and_any_names():
    x, axes = (
        np.random.default_rng(0).random((2, 3, 1, 2, 3, 2, 2, 5)),
        "größe max min in load rows 行 n",
    )
    found = cg.jit(lambda x: x - ops.max(x, "min 行"), x=axes.replace(" ", "? ") + "?")(x)
    np.testing.assert_array_equal(found, x - x.max((2, 6), keepdims=True))


def test_operators_work_on_tensors_and_within_each_other():
    weights = {"w": cg.asarray(B, axes="column out"), "bias": cg.asarray(B[0], axes="out")}
    layer = cg.jit(lambda x, p: ops.relu(ops.matmul(x, p["w"], "column", p["bias"]) - 20))
    found = ops.cumsum(cg.jit(lambda x: layer(x, weights))(cg.asarray(A, axes="row column")), "out")
    assert found.axes == ("row", "out")
    np.testing.assert_array_equal(found.numpy(), np.maximum(A @ B + B[0] - 20, 0).cumsum(1))


def test_a_hand_written_kernel(device):
    partly = cg.parse("""algo partly dyn n, s: f32 in x: f32[n, 3] inout t: f32[n, 3] out y: f32[2 * n] {
        grid i over n
        let row = load x[i, 0 ; 1, 3]
        store rowsum &row -> y[2 * i]
        store load t[i, 0 ; 1, 3] + row * s -> t[i, 0] }""").specialize()

    @cg.jit(x="row? column", device=device)
    def function(x):
        t, y = hlo.custom_call(
            partly, hlo.custom_call(DOUBLE, x + 1), x, s=0.5, axes=[None, "twice"]
        )
        return t - x, y

    np.testing.assert_equal(function(A), (A + 1, np.array([12, 0, 30, 0])))


def test_packed_weights(device):
    dice = np.random.default_rng(0)
    scales, codes = (
        dice.random((20, 2, 1)).astype(np.float16),
        dice.integers(-9, 9, (20, 2, 32), np.int8),
    )
    blocks = np.concatenate([scales.view(np.int8), codes], 2).reshape(20, -1)
    w, plain = (
        hlo.constant(cg.Packed("q8_0", blocks), "n k"),
        (scales.astype(float) * codes).reshape(20, 64),
    )

    @cg.jit(ids="t?", device=device)
    def tied(ids):
        return ops.matmul(ops.embedding(w, ids, "n"), w, "k"), hlo.slice(w, k=(3, 8))

    again = cg.Recorded.from_bytes(tied.record(ids := np.array([3, 19, 0])).to_bytes()).compile(
        device
    )
    for logits, part in (tied(ids), again(ids)):
        np.testing.assert_allclose(logits, plain[ids] @ plain.T, atol=1e-3)
        np.testing.assert_array_equal(part, plain[:, 3:8])
    (text,) = (
        cg.jit(lambda x: ops.matmul(x, w, "k"), x="t? k").record(plain.astype(np.float32)).chx()
    )
    assert "q8_0[20, 64]" in text


def test_loops_within_loops():
    def steps_to_one(n):
        def turn(state):
            return hlo.select((state[0] & 1) == 1, state[0] * 3 + 1, state[0] / 2), state[1] + 1

        return hlo.while_loop(lambda state: state[0] != 1, turn, (n, 0))[1]

    @cg.jit
    def total(last):
        return hlo.while_loop(
            lambda s: s[0] <= last, lambda s: (s[0] + 1, s[1] + steps_to_one(s[0])), (1, 0)
        )[1]

    assert [total(np.int32(n)) for n in (0, 3, 7)] == [0, 8, 39]  # 0, 1, 7, 2, 5, 8 and 16 steps


def test_the_table_of_operators_is_current_and_each_is_tested():
    table = subprocess.run(
        [sys.executable, ROOT / "scripts/operators"], capture_output=True, check=True
    ).stdout
    assert table == (ROOT / "docs/operators.md").read_bytes(), (
        "run scripts/operators > docs/operators.md"
    )
    tests = "".join(path.read_text() for path in (ROOT / "tests/arrays").glob("*.py"))
    names = [
        f"{module.__name__.split('.')[-1]}.{name}"
        for module in (hlo, ops)
        for name in module.__all__
    ]
    assert [name for name in names if not re.search(rf"{name}\b", tests)] == []
