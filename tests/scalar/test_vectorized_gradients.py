"""Derivatives of vectorized functions, against calculus and central differences in Python."""

import math

import numpy as np
import pytest

import cancho_gpu as cg
from cancho_gpu import ops


def power(x, n):
    return 1.0 if n == 0 else x * power(x, n - 1)


def newton(a, k, n):
    x = a
    while abs(step := (x**3 + k * x - a) / (3 * x * x + k)) > 1e-14:
        x -= step
    return x + power(k, n), n


def every_rule(x, y):
    total = math.tanh(x) * math.erf(y) + math.exp2(x) - math.expm1(y) + math.log2(x) * math.log1p(y)
    total += x**y + math.atan2(x, -y) + math.sin(x) / math.cos(y) + math.sqrt(x) * math.exp(-y)
    return total + math.log10(x) + abs(x - 2 * y) + 7 * x % y + math.hypot(x, y) + math.floor(x)


@pytest.mark.long
def test_a_gradient_goes_through_loops_and_recursion():
    a, k, n = np.linspace(1, 9, 20), np.array(1.5), np.arange(20, dtype=np.int32) % 5
    operation = cg.vectorize(newton)
    gradient = cg.grad(lambda a, k, n: ops.sum(operation(a, k, n)[0], "i"), argnums=(0, 1))
    da, dk = cg.jit(gradient, a="i", n="i")(a, k, n)
    x = np.array([newton(each, 1.5, 0)[0] - 1 for each in a])
    np.testing.assert_allclose(da, 1 / (3 * x * x + k))
    np.testing.assert_allclose(dk, np.sum(-x / (3 * x * x + k) + n * k ** (n - 1.0)))


@pytest.mark.long
def test_each_operations_slope():
    x, y, h = np.array([0.3, 1.7, 2.2]), np.array([0.9, 0.4, 1.3]), 1e-6
    operation, plain = cg.vectorize(every_rule), np.vectorize(every_rule)
    _, slope = cg.jit(lambda x, y: cg.jvp(operation, (x, y), (y, x)), x="i", y="i")(x, y)
    expected = (plain(x + h * y, y + h * x) - plain(x - h * y, y - h * x)) / (2 * h)
    np.testing.assert_allclose(slope, expected, rtol=1e-7)


def test_what_has_no_derivative_is_refused_at_the_users_line():
    def through_a_table(table):
        return ops.sum(cg.vectorize(lambda x: x * table[0])(table), "i")

    def first(x):
        return cg.grad(cg.vectorize(lambda x: x * x))(x)

    for function, x in (through_a_table, np.ones(3)), (first, np.array(1.0)):
        with pytest.raises(cg.Refusal) as caught:
            cg.jit(cg.grad(function), axes={"table": "i"} if x.shape else {}).record(x)
        print(caught.value)
        assert (caught.value.file, caught.value.line) == (
            __file__,
            function.__code__.co_firstlineno + 1,
        )
