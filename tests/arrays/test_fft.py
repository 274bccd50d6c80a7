"""`cg.fft` against SciPy."""

import random
from functools import partial

import numpy as np
import pytest
import scipy.fft
from support.arrays import assert_same, f64, normal
from support.backends import GPUS, WITHOUT_F64
from support.named import seeds

import cancho_gpu as cg
from cancho_gpu import fft

long = pytest.mark.long


def joined(x):
    return f64(x[0]) + 1j * f64(x[1]) if isinstance(x, tuple) else f64(x)


def assert_accurate(found, expected):
    """The error's norm is within 5 eps of the result's."""
    eps = np.finfo((found[0] if isinstance(found, tuple) else found).dtype).eps
    assert joined(found).shape == expected.shape
    assert np.linalg.norm(joined(found) - expected) <= 5 * eps * np.linalg.norm(expected)


def signal(*shape, dtype="f32"):
    return tuple(normal(2, *shape, dtype=dtype))


@pytest.mark.parametrize(
    ("device", "n", "dtype"),
    [
        ("cpu", 80, "f32"),
        *(pytest.param("cpu", n, "f64", marks=long) for n in (1, 2, 127, 131, 3 * 7**4, 7200)),
        *(pytest.param("cpu", n, "f32", marks=long) for n in (101 * 103, 10007, 2**16)),
        *(pytest.param(d, 560, "f32" if d in WITHOUT_F64 else "f64", marks=long) for d in GPUS),
    ],
    indirect=["device"],
)
def test_any_length_and_its_inverse(device, n, dtype):
    both = cg.jit(lambda x: (fft.fft(x), fft.ifft(x)), device=device, x="batch? t")
    for batch in (3, 0):
        x = signal(batch, n, dtype=dtype)
        forward, inverse = both(x)
        assert_accurate(forward, scipy.fft.fft(joined(x)))
        assert_accurate(inverse, scipy.fft.ifft(joined(x)))


@long
def test_drawn_transforms(device, pytestconfig):
    for seed in seeds(pytestconfig, device, "fft", 1)[: 8 if device == "cpu" else 2]:
        dice = random.Random(seed)
        name = dice.choice(["fft", "ifft", "rfft", "irfft"])
        shape, axis = [dice.randint(1, 12), dice.randint(1, 12)], dice.randint(0, 2)
        shape.insert(axis, dice.randint(2, 400))
        length = dice.choice([None, dice.randint(1, 400)])
        norm = dice.choice(["backward", "ortho", "forward"])
        x = signal(*shape, dtype="f32" if device in WITHOUT_F64 else dice.choice(["f32", "f64"]))
        x = x[0] if name == "rfft" else x
        ours = partial(getattr(fft, name), axes="abc"[axis], length=length, norm=norm)
        expected = getattr(scipy.fft, name)(joined(x), length, axis, norm)
        assert_accurate(cg.jit(ours, device=device, x="a b c")(x), expected)


@long
@pytest.mark.parametrize("n", [1, 9, 10, 130, 256])
def test_real_signals(n):
    x, spectrum = normal(2, n), signal(2, n // 2 + 1)
    both = cg.jit(lambda x, y: (fft.rfft(x), fft.irfft(y, length=n)), x="b t", y="b f")
    forward, inverse = both(x, spectrum)
    assert_accurate(forward, scipy.fft.rfft(f64(x)))
    assert_accurate(inverse, scipy.fft.irfft(joined(spectrum), n))


@long
@pytest.mark.parametrize("norm", ["ortho", "forward"])
def test_several_axes_with_lengths(norm):
    @cg.jit(x="h w c")
    def every(x):
        spectrum = fft.fft(x, "h w", {"h": 4, "w": 12}, norm)
        return spectrum, fft.rfft(x[0], "c h", norm=norm), fft.irfft(x, "h w", norm=norm)

    x = signal(6, 7, 3)
    whole, half, real = every(x)
    assert_accurate(whole, scipy.fft.fftn(joined(x), (4, 12), (0, 1), norm))
    assert_accurate(half, scipy.fft.rfftn(f64(x[0]), None, (2, 0), norm))
    assert_accurate(real, scipy.fft.irfftn(joined(x), None, (0, 1), norm))


@long
def test_quarter_turns_and_shifts_are_exact():
    x = np.arange(20, dtype=np.float32).reshape(5, 4) ** 2
    named = cg.asarray(x, axes="a t")
    assert joined(tuple(part.numpy() for part in fft.fft(named))).tolist() == np.fft.fft(x).tolist()
    assert_same(fft.fftshift(named, "a t").numpy(), np.fft.fftshift(x))
    assert_same(fft.ifftshift(named, "a").numpy(), np.fft.ifftshift(x, 0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fft.fft(x, "b"), "transform along `b` must be a fixed number"),
        (lambda x: fft.fft(x, length=0), "from 1 up, not 0"),
        (lambda x: fft.fft(x, length={"b": 2}), "`length` has `b`"),
        (lambda x: fft.fft(x, norm="unit"), "one of backward, ortho, forward"),
        (lambda x: fft.fft((x, x, x)), "a pair"),
        (lambda x: fft.rfft((x, x)), "one real array"),
        (lambda x: fft.fft(cg.hlo.convert(x, "i32")), "takes floats"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(cg.Refusal, match=message):
        cg.jit(function, x="b? t").record(normal(2, 4))
