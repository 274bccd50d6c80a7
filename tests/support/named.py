"""Random arrays with named axes, for holding array programs to PyTorch."""

import random
import zlib

import numpy as np
import torch

import cancho_gpu as cg
from cancho_gpu.ir.types import DTYPES

FLOATS = ("f32", "f32", "f16", "bf16", "f64")
SIGNED = ("i8", "i16", "i32", "i64")
INTEGERS = (*SIGNED, "u8", "u16", "u32", "u64")
NUMBERS = FLOATS + INTEGERS
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-11}
EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -1.5, 3, 1e-4, -2e-3, 60, np.inf, -np.inf, np.nan]


def seeds(config, device, name, usual):
    count = 20 if config.getoption("--long") else usual
    count = count if device == "cpu" else -(-count // 3)
    return [zlib.crc32(f"{device} {name} {number}".encode()) for number in range(count)]


class Draw:
    """The seed fixes the program. The values, and the lengths that are open, change with `turn`."""

    def __init__(self, device, seed, turn):
        self.device, self.dice, self.values = (
            device,
            random.Random(seed),
            np.random.default_rng([seed, turn]),
        )
        self.lengths, self.open, self.arrays, self.turn = {}, set(), [], turn

    def dtype(self, choices):
        has_f64 = "metal" not in self.device and self.device != "webgpu"
        return self.dice.choice([t for t in choices if has_f64 or t != "f64"])

    def length(self, axis, least=0, most=9, *, fixed=False):
        if axis not in self.lengths:
            own = self.dice.choice(
                [least, max(least, 1), *self.dice.choices(range(least, most + 1), k=8)]
            )
            if self.dice.random() < 0.4 and not fixed:
                self.open.add(axis)
                own = least if self.turn == 2 else int(self.values.integers(least, most + 1))
            self.lengths[axis] = own
        return self.lengths[axis]

    def array(self, axes, dtype, *, within=None, edges=False, shuffled=True, lengths=None):
        """Gives it with `axes` in order, as float64, int64 or bool. The program gets any order."""
        axes = axes.split()
        shape = [(lengths or {}).get(axis) or self.length(axis) for axis in axes]
        own = DTYPES[dtype]
        if dtype == "bool":
            values = self.values.random(shape) < 0.7
        elif within or own.is_integer:
            low, high = within or (own.lowest, own.highest)
            values = self.values.integers(
                low, high, shape, own.numpy if own.is_integer else int, True
            )
            if edges:
                small = self.values.integers(-3 if own.kind == "int" else 0, 9, shape).astype(
                    own.numpy
                )
                values = np.where(self.values.random(shape) < 0.5, small, values)
        else:
            values = self.values.standard_normal(shape) * 2
            if edges:
                values = np.where(
                    self.values.random(shape) < 0.5, self.values.choice(EDGES, shape), values
                )
        values = np.asarray(values).astype(own.numpy)
        order = (
            self.dice.sample(range(len(axes)), len(axes))
            if shuffled and self.dice.random() < 0.4
            else range(len(axes))
        )
        self.arrays.append(
            (values.transpose([*order]).copy(), [axes[at] for at in order], lengths or {})
        )
        return torch.from_numpy(
            values.astype(np.float64 if own.is_float else bool if dtype == "bool" else np.int64)
        )

    def run(self, function):
        """`function` is recorded once for each seed."""
        names = [f"x{n}" for n in range(len(self.arrays))]

        def declared(axis, fixed):
            mark = f"={fixed[axis]}" if axis in fixed else "?"
            return axis + mark if axis in self.open else axis

        axes = {
            name: " ".join(declared(axis, fixed) for axis in own)
            for name, (_, own, fixed) in zip(names, self.arrays, strict=True)
        }
        spelt = eval(
            f"lambda {', '.join(names)}: function({', '.join(names)})", {"function": function}
        )
        self.jitted = cg.jit(**axes)(spelt)
        return self.jitted(*(cg.asarray(values, self.device) for values, _, _ in self.arrays))


def assert_same(found, expected, axes, dtype, *, scale=1.0, note=""):
    """`found` is a tensor with `axes` in any order. A float may be off by a rounding of `scale`, or of itself."""
    axes, own = axes.split(), DTYPES[dtype].numpy
    assert (sorted(found.axes), found.dtype) == (sorted(axes), own), note
    values = found.numpy().transpose([found.axes.index(axis) for axis in axes])
    with np.errstate(all="ignore"):
        expected = np.asarray(expected).astype(own)
    assert values.shape == expected.shape, note
    if tolerance := TOLERANCES.get(own.name):
        wide = values.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance * scale, err_msg=note)
    else:
        np.testing.assert_array_equal(values, expected, err_msg=note)


def hold(case, device, seed):
    """`case` draws arrays, and gives a function and, for each result, the arguments of `assert_same`."""
    for turn in range(3):
        draw = Draw(device, seed, turn)
        function, *expected = case(draw)
        try:
            found = draw.run(function)
            for own, wanted in zip(
                found if isinstance(found, tuple) else [found], expected, strict=True
            ):
                assert_same(own, *wanted[:3], **(wanted[3] if wanted[3:] else {}))
        except Exception as error:
            error.add_note(
                f"seed {seed}, turn {turn}: {[(v.dtype, v.shape, a) for v, a, _ in draw.arrays]}, open {draw.open}"
            )
            raise
        if not draw.open:
            return
