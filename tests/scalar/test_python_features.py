"""What a vectorized function may hold. The expected values are those of Python itself."""

import enum
import functools
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest
from support.backends import GPUS
from support.scalar_functions import by_element, compiled, in_python

import cancho_gpu as cg

long = pytest.mark.long
RNG = np.random.default_rng(0)


def agrees(function, *arrays, device="cpu", **limits):
    found = compiled(function, device, **limits)(*arrays)
    assert by_element(found) == in_python(function, *arrays)
    return found


class Vector(NamedTuple):
    x: float
    y: float = 1.0

    def __mul__(self, k):
        return Vector(self.x * k, self.y * k)

    def dot(self, other):
        return sum(a * b for a, b in zip(self, other, strict=True))

    @property
    def swapped(self):
        return self._replace(x=self.y, y=self.x)


class Material(enum.Enum):
    GLASS = "glass"
    METAL = "metal"
    CHALK = "chalk"

    def shines(self):
        return self is not Material.CHALK


class Level(enum.IntEnum):
    LOW = 3
    HIGH = 7


class Ray(NamedTuple):
    direction: Vector
    material: Material


ALBEDO = {Material.GLASS: 0.25, Material.METAL: 0.5, Material.CHALK: 2}


def bounce(ray: Ray, level: Level, scale=2):
    match ray:
        case Ray(Vector(x, _), Material.GLASS) if x < 0:
            return Ray(ray.direction.swapped, Material.CHALK), Level.LOW
        case Ray(direction=direction, material=material) if material.shines():
            size = direction.dot(Vector(level + 1)) * ALBEDO[material]
            return Ray(direction * size * scale, material), level
    return ray, Level(10 - level)


def test_named_tuples_and_enums_are_arguments_and_results():
    x, y = RNG.integers(-9, 9, (2, 40)).astype(np.float32)
    materials, levels = RNG.integers(0, 3, 40, np.int32), RNG.choice(np.int32([3, 7]), 40)
    operation, members = cg.vectorize(bounce), list(Material)
    ray, level = operation(Ray(Vector(x, y), materials), level=levels)
    assert (type(ray), type(ray.direction), ray.material.dtype) == (Ray, Vector, np.int32)
    for n in range(40):
        own = Ray(Vector(float(x[n]), float(y[n])), members[materials[n]])
        found = Ray(Vector(*(each[n] for each in ray.direction)), members[ray.material[n]])
        assert (found, level[n]) == operation(own, Level(levels[n]))
    levels[5] = 4
    with pytest.raises(ValueError, match="4 is not a valid Level"):
        operation(Ray(Vector(x, y), materials), level=levels)


def hashed(x, n):
    h = 2166136261
    for _ in range(3):
        h = (h ^ x) * 16777619
        h ^= h >> 15
    return h, -n * n + 100, n // 7, n % -7, n << 5, abs(n) ** 3, x > n, x < -1, n == 1000


def test_integers_wrap_as_numpys_scalars_do():
    x = RNG.integers(0, 2**32, 256, np.uint32)
    n = np.arange(-128, 128).astype(np.int8)
    found = cg.vectorize(hashed)(x, n)
    with np.errstate(over="ignore"):
        expected = hashed(x, n)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def divided(a, b):
    try:
        return a // b, a % b, *divmod(-a, b), a / b
    except ZeroDivisionError:
        return 0, 0, 0, 0, math.inf


@long
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_division_is_pythons(dtype):
    values = [0, 1, -1, 2, 7, -7, 12345678901, -(2**40)]
    values += [0.1, -0.3, 1e-310, 1e14, 2.5] if dtype is np.float64 else []
    agrees(divided, *(x.ravel().astype(dtype) for x in np.meshgrid(values, values)))


def ranges(start, stop, step):
    count = last = 0
    for last in range(start, stop, step):  # noqa: B007
        count += 1
        if count == 9:
            break
    return count, last, start.bit_length(), stop.bit_count(), math.gcd(stop, step)


@long
def test_ranges_whose_ends_are_far_apart():
    ends, steps = [0, 5, -7, 2**31 - 1, 1 - 2**31, 2**30], [1, -1, 3, 2**30, -(2**30) - 1]
    agrees(ranges, *(x.ravel().astype(np.int32) for x in np.meshgrid(ends, ends, steps)))


PRIMES = tuple(n for n in range(2, 200) if all(n % d for d in range(2, n)))


def lists(n):
    digits, grid = [0] * 4, np.zeros((2, 3), np.int32)
    for at, _ in enumerate(digits):
        n, digits[at] = divmod(n, 10)
        grid[n % 2, at % 3] += digits[at]
    first, *rest = ordered = sorted(digits, key=lambda d: -d)
    rest.append(first)
    rest[1:3] = reversed(rest[1:3])
    rows = [[a * b for a in ordered] for b in (1, 2)]
    rows[first % 2][-1] = 77
    odd = sum(p for p in PRIMES if p % 10 == first)
    picked = PRIMES[-first], max(map(abs, rest)), min((p for p in rest if p > 4), default=-1)
    return *rest, rows[0][3], rows[1][3], int(grid[1][0]), odd, picked, any(d == 7 for d in digits)


@long
def test_lists_and_generators():
    agrees(lists, RNG.integers(0, 10_000, 50, np.int32))


def escape_time(x, y):
    c = z = complex(x, y)
    for n in range(30):
        if abs(z) > 2:
            return n, (1 / z - 2j).conjugate().imag
        z = z**2 + c
    return -1, z.real


@long
def test_complex_numbers():
    x, y = RNG.uniform(-1, 1, (2, 50))
    np.testing.assert_allclose(
        by_element(compiled(escape_time)(x, y)), in_python(escape_time, x, y)
    )


KEYS = np.int32([50, 20, 80, 10, 30, 70, 90, 25])
CHILDREN = np.int32([[1, 2], [3, 4], [5, 6], [-1, -1], [7, -1], [-1, -1], [-1, -1], [-1, -1]])


def keys_below(limit):
    visits, depths = 0, [0] * 4

    def walk(node, depth):
        nonlocal visits
        visits += 1
        depths[depth] += 1
        total = int(KEYS[node]) if KEYS[node] < limit else 0
        for side in range(1 + (KEYS[node] < limit)):
            if (child := CHILDREN[node, side]) >= 0:
                total += walk(child, depth + 1)
        return total

    return walk(0, 0), visits, depths[2]


@pytest.mark.parametrize("device", ["cpu", *(pytest.param(name, marks=long) for name in GPUS)])
def test_a_recursive_closure_walks_a_captured_tree(device):
    agrees(keys_below, np.arange(0, 100, dtype=np.int32), device=device)


def term(n):
    return n if n < 3 else term(n // 3) + expression(n - 2 - n // 2)


@functools.cache
def expression(n):
    return 1 if n < 2 else 2 * term(n - 1) - expression(n // 4)


def ackermann(m, n):
    if m == 0:
        return n + 1
    return ackermann(m - 1, ackermann(m, n - 1) if n else 1)


@long
def test_mutual_and_nested_recursion():
    agrees(lambda n: (expression(n), ackermann(n % 3, n % 5)), np.arange(70, dtype=np.int32))


def integral(function, a, b, tolerance):
    middle, ends = (a + b) / 2, function(a) + function(b)
    coarse, fine = (b - a) * ends / 2, (b - a) * (ends + 2 * function(middle)) / 4
    if abs(coarse - fine) < tolerance:
        return fine
    return integral(function, a, middle, tolerance) + integral(function, middle, b, tolerance)


def test_a_parameter_that_is_only_passed_on_outlives_an_earlier_call():
    agrees(lambda x: integral(lambda t: t * t, 0, x, 1e-2), np.linspace(0, 7, 29))


def pushed(pair, n):
    return pair[0] if n == 0 else pushed([pair[1], sum(pair)], n - 1)


def pulled(n):
    return [0, 1] if n == 0 else [(pair := pulled(n - 1))[1], sum(pair)]


def replaced_lists(n):
    row, total = [1, 0, 0, 0], 0
    for turn in range(n):
        total += last[1] if turn else 0  # noqa: F821 - it is the previous turn's
        last = [turn, total + 1]  # noqa: F841
        below = [1] * 4
        for k in range(1, 4):
            below[k] = row[k - 1] + row[k]
        row = below
    signs = [1, -1] if n % 2 else [-1, 1]
    ordered = [*row]
    ordered.sort(key=lambda k: k % 5)
    ordered.reverse()
    grid = np.array([[n, 2], signs])
    grid[1, n % 2] += np.full(3, 7)[n % 3] + grid.shape[1] + grid.size
    found = ordered.index(1), row.count(0), functools.reduce(operator.mul, filter(None, row))
    return *row, *ordered, *found, int(grid[1, 0]), pushed([0, 1], n), *pulled(n), total


@long
def test_one_list_takes_anothers_place_in_a_loop_a_branch_and_a_recursion():
    agrees(replaced_lists, np.arange(14, dtype=np.int32))


class StuckError(ArithmeticError):
    def __init__(self, at, tries=3):
        super().__init__(f"stuck at {at}")
        self.at, self.tries = at, tries


class Offset:
    amount = 5

    def __call__(self, n):
        return n + self.amount


OFFSET, BONUS = Offset(), {1: 20, 3: 40}


def handled(n):
    try:
        if n > 3:
            raise StuckError(OFFSET(n))
        return 12 // n + BONUS.get(n, 0)
    except ArithmeticError as error:
        if not isinstance(error, StuckError):
            return Level["LOW"] + sum(ALBEDO.values())
    try:
        raise StuckError(n, n - 1)
    except StuckError as error:
        return error.at * 100 + error.tries


def test_a_handler_sees_an_exceptions_class_and_attributes():
    agrees(handled, np.arange(-2, 7, dtype=np.int32))


def test_calls_outside_jit_share_one_recording():
    class Counting:
        reads = 0

        @property
        def one(self):
            self.reads += 1
            return 1

    counting = Counting()
    operation = cg.vectorize(lambda n: n + counting.one)
    for size in 1, 2, 3:
        assert operation(np.arange(size, dtype=np.int32)).tolist() == list(range(1, size + 1))
    assert counting.reads == 1


def bisect(function, low, high, steps=20):
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) < 0 else (low, middle)
    return low


@long
def test_functions_and_traced_arrays_may_be_passed_and_captured():
    @cg.jit(x="row? column", shift="column", table="entry?")
    def program(x, shift, table, scale):
        def root(a, b, power):
            target = a + b * scale + table[len(table) - 1] + sum(table)
            return bisect(functools.partial(lambda t, k: power(t) - k, k=target), 0.0, 16.0)

        return cg.vectorize(root)(x, shift, lambda t: t * t)

    x, shift = RNG.uniform(0, 9, (5, 3)), RNG.uniform(0, 9, 3)
    for table in np.array([1.0, 2.0]), np.array([3.0, 1.0, 4.0]):
        expected = np.sqrt(x + shift * 2 + table[-1] + table.sum())
        np.testing.assert_allclose(program(x, shift, table, np.array(2.0)), expected, atol=2e-5)


@long
def test_unnamed_arrays_broadcast_and_narrow_floats_widen():
    operation = cg.vectorize(lambda x, n, is_on: x * n if is_on else -0.0)
    x, n = np.float16([[1.5], [2.25]]), np.uint8([3, 200, 7])
    found = operation(x, n, np.array([True, True, False]))
    np.testing.assert_array_equal(found, np.float32([[4.5, 300, 0], [6.75, 450, 0]]), strict=True)
    assert np.signbit(found[:, 2]).all()
    assert operation(x[:0], n, np.ones(3, bool)).shape == (0, 3)
    assert operation(np.array(2.0), 4, True) == 8
    assert operation(2.0, 4, True) == 8
