"""Saved programs: whole, stored by the first release, damaged and newer."""

import json
import random
import zlib
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close, normal
from support.control_flow import COUNTS, NUMBERS, STEPS, recorded_tally
from support.plans import CENTRE, centred

import cancho_gpu as cg
from cancho_gpu import hlo, ops

STORED = Path(__file__).with_name("format-1.program")  # never to be written again
W, X = (
    np.arange(12, dtype=np.float32).reshape(4, 3),
    np.sin(np.arange(30, dtype=np.float32)).reshape(2, 5, 3),
)
BLOCK = np.frombuffer(np.float16(0.5).tobytes() + bytes(range(32)), np.uint8)[None]


def everything(x, turns):
    """It has every primitive."""
    y = ops.matmul(hlo.reshape(x, "a b", t=None), hlo.constant(W, "e d"), "d")
    _, y = hlo.while_loop(lambda s: s[0] < turns, lambda s: (s[0] + 1, s[1] * 2), (0, y))
    ramp = ops.sum(hlo.constant(cg.Packed("q8_0", BLOCK), "n k"), "n k")
    return {
        "best": ops.top_k(y, "e", 2)[0],
        "more": (ops.argmax(y, "e"), hlo.pad(x, 0, a=(1, 0)) + x.size("b") + ramp),
    }


def assert_it_works(program):
    y, found = X.reshape(10, 3).astype(float) @ W.T * 8, program(X, np.int32(3))
    np.testing.assert_allclose(found["best"], np.sort(y)[:, :1:-1], atol=1e-4)
    np.testing.assert_array_equal(found["more"][0], y.argmax(1))
    np.testing.assert_allclose(
        found["more"][1], np.pad(X, [(1, 0), (0, 0), (0, 0)]) + 5 + 248, rtol=1e-6
    )


def test_a_round_trip():
    saved = cg.jit(everything, x="a? b? d").record(X[:1], np.int32(0)).to_bytes()
    assert saved.startswith(b"cancho-gpu-program 2\n")  # since it names an entry of a library file
    plain = cg.jit(lambda x: x + 1, x="a b d").record(X).to_bytes()
    assert plain.startswith(b"cancho-gpu-program 1\n")  # which the first release can load
    assert_it_works(program := cg.Recorded.from_bytes(saved))
    assert cg.Recorded.from_bytes(program.to_bytes()).chx() == program.chx()


def test_the_first_format():
    assert_it_works(cg.Recorded.from_bytes(STORED.read_bytes()))


def linked_program(folder):
    """It calls a plan that is not its file's last entry, and that uses another file."""
    (folder / "parts.chx").write_text(CENTRE.replace("plan centre", "plan unused"))
    plan = CENTRE[CENTRE.index("plan centre") :]
    (folder / "main.chx").write_text(f'use "parts.chx" {plan} algo last in x: f32[1] {{ }}')
    centre = cg.load(folder / "main.chx", entry="centre")
    twice = cg.jit(lambda x: hlo.custom_call(centre, x + x, gain=3), x="rows? n")
    return twice.record(normal(2, 8))


def test_a_saved_program_holds_the_files_that_its_kernels_use(tmp_path):
    saved = linked_program(tmp_path).to_bytes()
    for path in tmp_path.iterdir():
        path.unlink()
    for data in (saved, STORED.with_name("format-2.program").read_bytes()):
        assert data.startswith(b"cancho-gpu-program 2\n")
        for x in (normal(3, 8), normal(50, 8)):
            assert_close(cg.Recorded.from_bytes(data)(x), centred(2 * x, 3), 1e-5)


def test_the_third_format():
    stored = STORED.with_name("format-3.program").read_bytes()
    for data in (stored, recorded_tally().to_bytes()):
        assert data.startswith(b"cancho-gpu-program 3\n")
        counts = np.zeros(10, np.int32)
        same, steps = cg.Recorded.from_bytes(data)(counts, NUMBERS)
        assert (same is counts, counts.tolist(), steps.tolist()) == (True, COUNTS, STEPS)


def sealed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def refusal(saved):
    with pytest.raises(cg.Refusal) as caught:
        cg.Recorded.from_bytes(saved)
    return caught.value


def test_damage_and_newer_formats():
    saved = STORED.read_bytes()
    for at in range(0, len(saved), 37):
        assert (
            refusal(saved[:at]).rule
            == refusal(saved[:at] + bytes([saved[at] ^ 4]) + saved[at + 1 :]).rule
            == "program"
        )
    assert refusal(saved.replace(b"program 1", b"program 4")).rule == "program-version"
    assert refusal("text").rule == "usage"


def test_its_kernels_are_checked_again():
    assert (
        "outside"
        in refusal(sealed(STORED.read_bytes()[:-4].replace(b"y[i, 0] clip", b"y[i, 9]"))).message
    )


@pytest.mark.parametrize("version", [1, pytest.param(3, marks=pytest.mark.long)])
def test_a_wrong_program_with_a_right_checksum_is_refused_or_compiles(version):
    stored = STORED.with_name(f"format-{version}.program")
    first, header, data = stored.read_bytes()[:-4].split(b"\n", 2)
    dice, refused = random.Random(0), 0
    for _ in range(400):
        tree = part = json.loads(header)
        while True:
            key = dice.choice([*part] if isinstance(part, dict) else range(len(part)))
            key = "nodes" if part is tree and dice.random() < 0.9 else key
            if not isinstance(part[key], dict | list) or not part[key] or dice.random() < 0.1:
                break
            part = part[key]
        part[key] = dice.choice(
            [0, 1, 2, -1, 99, None, [], "x", "add", {"length": [3]}, {"type": "i8"}]
        )
        try:
            program = cg.Recorded.from_bytes(
                sealed(b"\n".join([first, json.dumps(tree).encode(), data]))
            )
            program.chx()
        except cg.Refusal:
            refused += 1
    assert refused > 200
