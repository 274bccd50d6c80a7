"""Each function of `math` gives its values and raises its exceptions."""

import math

import numpy as np
import pytest
from support.scalar_functions import compiled, in_python

from cancho_gpu.scalar.exact_math import ON_INTEGERS
from cancho_gpu.scalar.math_library import MATH

pytestmark = pytest.mark.long

EDGES = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    2,
    -3,
    1000,
    1e-20,
    -2.5,
    1e20,
    720,
    -720,
    math.inf,
    -math.inf,
    math.nan,
]
OF_DIGITS = [math.frexp, math.ldexp, math.nextafter, math.remainder, math.ulp]
OF_TWO = [
    *(math.atan2, math.copysign, math.fmod, math.hypot, math.isclose, math.log, math.pow),
    lambda x, y: math.dist((x, 1), (2, y)),
    lambda x, y: math.prod((x, y)),
    lambda x, _: math.modf(x)[0],
    lambda x, y: x % y,
    lambda x, y: abs(x) ** y,
]
OF_ONE = [
    f for f in MATH if f not in (*ON_INTEGERS, *OF_DIGITS, *OF_TWO, math.dist, math.prod, math.modf)
]
OF_ONE = [f for f in OF_ONE if f not in (math.floor, math.ceil, math.trunc)] + [math.log]


def guarded(function, *args):
    try:
        return 0, float(function(*args))
    except ValueError:
        return 1, 0.0
    except OverflowError:
        return 2, 0.0
    except ZeroDivisionError:
        return 3, 0.0


def hold(functions, *arrays):
    def each(*args):
        return [guarded(function, *args) for function in functions]

    found, expected = compiled(each)(*arrays), np.array(in_python(each, *arrays))
    limits = np.finfo(found[0][1].dtype)
    for n, (function, (codes, values)) in enumerate(zip(functions, found, strict=True)):
        name, theirs = function.__name__, expected[:, n]
        with np.errstate(over="ignore"):
            rounded = theirs[:, 1].astype(limits.dtype)
        # An f32 that is too large is infinite, and only an f64 knows if Python's is too large too.
        known = (theirs[:, 0] != 2) | (limits.bits == 64) | ~np.isinf(values)
        np.testing.assert_array_equal(codes[known], theirs[known, 0], f"{n} {name}")
        # The three whose series take many steps; `lgamma` has an absolute error near its zeros.
        ulps = 64 if name in ("erfc", "gamma", "lgamma") else 8
        atol = ulps * limits.eps if name == "lgamma" else limits.tiny
        np.testing.assert_allclose(
            values[known], rounded[known], ulps * limits.eps, atol, err_msg=f"{n} {name}"
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_floats(dtype):
    rng = np.random.default_rng(0)
    hold(OF_ONE, np.array([*EDGES, *rng.uniform(-1, 1, 99), *rng.uniform(-9, 9, 99)], dtype))
    values = np.array([*EDGES, *rng.uniform(-5, 5, 20)], dtype)
    hold(OF_TWO, *(each.ravel() for each in np.meshgrid(values, values)))


def test_functions_of_integers():
    a, b = (each.ravel() for each in np.meshgrid(np.arange(-3, 20), np.arange(-6, 40, 3)))
    functions = [math.gcd, math.lcm, lambda a, _: math.factorial(a), lambda a, b: math.isqrt(a * b)]
    hold([*functions, lambda a, b: a ** (b % 5), lambda a, b: math.trunc(a / b)], a, b)


def test_combinations_are_exact_while_they_fit():
    n, k = (each.ravel() for each in np.meshgrid(np.arange(-1, 67), np.arange(-1, 69, 3)))
    found = compiled(lambda n, k: math.comb(abs(n), abs(k)))
    assert found(n, k).tolist() == [math.comb(abs(a), abs(b)) for a, b in zip(n, k, strict=True)]
    with pytest.raises(OverflowError):
        found(np.int64([67]), np.int64([33]))
    hold([math.comb, math.perm], np.minimum(n, 20), k)


def digits(x, y, i):
    try:
        rest = math.remainder(x, y)
    except ValueError:
        rest = math.nan
    try:
        scaled = math.ldexp(x, i)
    except OverflowError:
        scaled = math.copysign(math.inf, x)
    return *math.frexp(x), scaled, rest, math.nextafter(x, y), math.ulp(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_floats_exponent_and_digits_are_exact(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    ends = [limits.max, -limits.max, limits.tiny, limits.smallest_subnormal, limits.tiny * 0.3]
    values = np.array([*EDGES, *ends, 1.5, 7.5, *rng.normal(size=9)], dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    i = (rng.normal(size=x.size) ** 3 * limits.maxexp / 2).astype(np.int32)
    with np.errstate(all="ignore"):
        expected = [*np.array(in_python(digits, x, y, i), dtype).T]
        if dtype is np.float32:  # Python's are those of f64
            expected[4] = np.nextafter(x, y)
            below = np.minimum(abs(x), np.nextafter(limits.max, dtype(0)))
            expected[5] = np.where(np.isinf(x), abs(x), np.spacing(below))
    for n, (ours, theirs) in enumerate(zip(compiled(digits)(x, y, i), expected, strict=True)):
        np.testing.assert_array_equal(ours, theirs, f"result {n}")
        assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


def test_log10_is_exact_at_powers_of_ten():
    assert compiled(lambda x: math.log10(x))(10.0 ** np.arange(23)).tolist() == list(range(23))
