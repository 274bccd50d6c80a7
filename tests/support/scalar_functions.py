"""Seeded Python functions for `cg.vectorize`, and the comparison with Python itself.

Their integers stay small, and their floats are small multiples of 1/8, so that i32 and f32 hold
every value exactly, and a kernel must give just what Python gives.
"""

import importlib.util
import random

import numpy as np
import pytest

import cancho_gpu as cg

_HEAD = """\
import enum
import math
from typing import NamedTuple

import numpy as np

TABLE = np.arange(35, dtype=np.int32).reshape(5, 7) * 7 % 23
STEPS = (3, -1, 4, 1, -5)

class Odd(ValueError): pass
class Odder(Odd): pass

class Kind(enum.Enum):
    LOW = -1
    MIDDLE = 0
    HIGH = 1

class Pair(NamedTuple):
    count: int
    weight: float

    def __add__(self, other):
        return Pair(small(self.count + other.count), eighths(self.weight - other.weight))

def small(n):
    return (int(n) & 255) - 100

def eighths(x):
    return max(-60.0, min(math.floor(x * 8) / 8, 60.0))

def twice(function, n):
    return function(function(n))
"""
_TAIL = """
def outcome(a, b, x, escapes):
    try:
        return 0, {name}(a, b, x)
    except Exception:
        if escapes:
            raise
        try:
            raise
        except Odder as error:
            return 1, Pair(error.args[0], 0.0)
        except ValueError:
            return 2, Pair(0, 0.0)
        except (ArithmeticError, LookupError):
            return 3, Pair(0, 0.0)
"""
_ERRORS = ["Odd", "Odder", "ValueError", "IndexError", "ZeroDivisionError", "Exception"]


class FunctionWriter:
    """Writes one function of `a`, `b` and `x`, which gives a `Pair`, and may call `callees`."""

    def __init__(self, rng, name, callees, is_recursive):
        self.rng, self.name, self.callees, self.is_recursive = (
            rng,
            name,
            list(callees),
            is_recursive,
        )
        self.self_calls = 2 * is_recursive
        self.loops = self.names = 0

    def pick(self, *options):
        option = self.rng.choice(options)
        return option() if callable(option) else option

    def integer(self, depth=2):
        leaf = self.pick("a", "b", "c", "a", "p.count", str(self.rng.randint(-4, 9)))
        if depth == 0:
            return leaf

        def inner():
            return self.integer(depth - 1)

        return self.pick(
            leaf,
            lambda: f"({inner()} {self.pick(*'+-&|^')} {inner()})",
            lambda: f"({inner()} {self.pick(*'+-*')} {leaf})",
            lambda: f"({inner()} {self.pick('//', '%')} {self.pick(inner, '3', '-7', '(b | 1)')})",
            lambda: f"({inner()} {self.pick('<<', '>>')} ({leaf} % 5 - ({leaf} == 9)))",
            lambda: f"({inner()} if {self.test(depth - 1)} else {inner()})",
            lambda: f"{self.pick('min', 'max')}({inner()}, {inner()})",
            lambda: f"({inner()} {self.pick('and', 'or')} {inner()})",
            lambda: f"{self.pick('abs', '-', '~')}({inner()})",
            lambda: f"{self.pick('v', 'STEPS')}[{self.index()}]",
            lambda: f"int(TABLE[{self.index()}, {leaf} % 7])",
            lambda: f"{self.pick('int', 'round', 'math.ceil')}({self.real(depth - 1)})",
            lambda: self.pick("k.value", "sum(v)", f"bump({leaf})", f"({self.test(0)} + 1)"),
            lambda: f"twice(lambda n: n * 2 - {leaf}, {inner()})",
        )

    def index(self):
        return self.pick(f"{self.integer(0)} % 4", f"{self.integer(0)} % 11 - 5", "-1")

    def real(self, depth=2):
        leaf = self.pick("x", "y", "p.weight", str(self.rng.randint(-20, 20) / 8))
        if depth == 0:
            return leaf
        return self.pick(
            leaf,
            lambda: f"({self.real(depth - 1)} {self.pick(*'+-')} {self.real(depth - 1)})",
            lambda: f"({self.real(0)} {self.pick(*'+-*')} {self.pick(leaf, self.integer(0))})",
            lambda: f"({self.real(0)} {self.pick('/ 4', '** 2', '% -1.5', '// 0.5', '% y')})",
            lambda: f"({self.real(depth - 1)} if {self.test(depth - 1)} else {leaf})",
            lambda: f"abs({self.real(depth - 1)})",
        )

    def test(self, depth=1):
        relation = self.pick("<", "<=", ">", ">=", "==", "!=")
        if depth == 0:
            left = self.pick(f"{self.integer(0)} % 3", self.integer(0), self.real(0))
            return f"({left} {relation} {self.pick(self.integer(0), '1')})"
        return self.pick(
            lambda: self.test(0),
            lambda: f"({self.test(0)} {self.pick('and', 'or', 'and not')} {self.test(depth - 1)})",
            lambda: f"(-9 < {self.integer(depth - 1)} {relation} {self.integer(0)})",
            lambda: f"(k is Kind.{self.pick('LOW', 'HIGH')})",
            lambda: f"({self.integer(0)} % 6 in (1, 2, c))",
            lambda: f"((a % 2, b) {relation} (c % 2, a))",
        )

    def block(self, depth):
        lines = [line for _ in range(self.rng.randint(1, 2)) for line in self.statement(depth)]
        return [f"    {line}" for line in lines]

    def assignment(self):
        return self.pick(
            lambda: f"{self.pick(*'abc')} = small({self.integer()})",
            lambda: f"c = small(c + {self.integer()})",
            lambda: f"{self.pick(*'xy')} = eighths({self.real()})",
            lambda: f"v[{self.index()}] = small({self.integer(1)})",
            lambda: self.pick("a, b, c = b, c, a", "x, y = y, x", "v[0], v[a % 4] = v[a % 4], c"),
            lambda: f"k = Kind({self.integer(0)} % {self.pick('3', '3', '4')} - 1)",
            lambda: f"p += Pair({self.integer(1)}, {self.real(1)})",
        )

    def exit(self):
        exits = [f"return Pair({self.integer(1)}, {self.real(1)})"]
        exits += [f"raise {self.pick('Odd', 'Odder')}({self.integer(0)})"]
        exits += ["break", "continue"] * 2 if self.loops else []
        return [f"if {self.test(0)} and {self.test()}:", f"    {self.pick(*exits)}"]

    def call(self):
        given = f"{self.integer(0)}, {self.integer(0)}, {self.real(0)}"
        if self.self_calls:
            self.self_calls -= 1
            return [f"if level and {self.test()}:", f"    p += {self.name}({given}, level - 1)"]
        return [f"p += {self.callees.pop()}({given})"] if self.callees else [self.assignment()]

    def loop(self, depth):
        self.names += 1
        n = f"n{self.names}"
        head = self.pick(
            lambda: [f"{n} = 0", f"while {n} < 4 and {self.test()}:", f"    {n} += 1"],
            lambda: [f"for {n} in range({self.integer(1)} % 5):"],
            lambda: [f"for {n} in range(a % 7, b % 5 - 2, {self.pick('-2', '3', 'c % 5 - 2')}):"],
            lambda: [f"for {n} in {self.pick('range(2)', 'range(9)', 'TABLE[a % 5]')}:"],
        )
        self.loops += 1
        body = [f"    c = small(c + {n})", *self.block(depth - 1)]
        self.loops -= 1
        return head + body + self.pick([], [], lambda: ["else:", *self.block(0)])

    def attempt(self, depth):
        lines = ["try:", *self.block(depth - 1), *(f"    {line}" for line in self.exit())]
        lines += [f"except {self.pick(*_ERRORS)}:", *self.block(0)]
        lines += self.pick([], [], [f"    if {self.test(0)}:", "        raise"])
        return lines + self.pick([], lambda: [self.pick("else:", "finally:"), *self.block(0)])

    def match(self):
        lines = ["match k, a % 3:"]
        for pattern in "Kind.LOW, 0 | 1", f"_, m if m or {self.test(0)}":
            lines += [f"    case {pattern}:", *(f"    {line}" for line in self.block(0))]
        return lines

    def statement(self, depth):
        simple = [lambda: [self.assignment()]] * 4 + [self.exit, self.call]
        if depth == 0:
            return self.pick(*simple)
        return self.pick(
            lambda: self.pick(*simple),
            lambda: [f"if {self.test()}:", *self.block(depth - 1), "else:", *self.block(depth - 1)],
            lambda: self.loop(depth),
            lambda: self.loop(depth),
            lambda: self.attempt(depth),
            self.match,
        )

    def text(self, statements):
        body = [
            "c, y, v, k, p = 1, 0.5, [a, 2, b, -3], Kind.MIDDLE, Pair(0, x)",
            "def bump(n):",
            "    nonlocal c",
            "    c = small(c + n)",
            "    return c",
            *(line for _ in range(statements) for line in self.statement(2)),
            *self.call(),
            "return p + Pair(a - b + 3 * c + v[a % 4] + k.value, x + y)",
        ]
        head = f"def {self.name}(a, b, x{', level=3' * self.is_recursive}):"
        return "\n".join(["", head, *(f"    {line}" for line in body), ""])


def generated_module(seed, folder):
    """A module whose `outcome` runs a random function, and numbers what that raises."""
    rng = random.Random(seed)
    helper = FunctionWriter(rng, "helper", [], is_recursive=seed % 2 == 1).text(1)
    main = FunctionWriter(rng, "main", ["helper"], is_recursive=seed % 6 in (2, 5)).text(2)
    path = folder / f"generated_{seed}.py"
    path.write_text(_HEAD + helper + main + _TAIL.format(name="main"))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def in_python(function, *arrays):
    """What Python gives for each element."""
    return [function(*each) for each in zip(*(x.tolist() for x in arrays), strict=True)]


def by_element(results):
    """A tree of arrays, as a list of trees of numbers."""
    if isinstance(results, np.ndarray):
        return results.tolist()
    return list(zip(*map(by_element, results), strict=True))


def compiled(function, device="cpu", **limits):
    operation = cg.vectorize(function, **limits)
    program = cg.jit(lambda arrays: operation(*arrays), arrays="n?", device=device)
    return lambda *arrays: program(arrays)


def hold_to_python(seed, device, folder):
    outcome = generated_module(seed, folder).outcome
    rng = np.random.default_rng(seed)
    a, b = rng.integers(-12, 13, (2, 70), np.int32)
    x = (rng.integers(-80, 80, 70) / 8).astype(np.float32)
    escapes, run = np.zeros(70, bool), compiled(outcome, device)
    expected = in_python(outcome, a, b, x, escapes)
    assert by_element(run(a, b, x, escapes)) == expected

    escapes[35:] = True
    if failing := [n for n in range(35, 70) if expected[n][0]]:
        with pytest.raises(Exception) as theirs:
            in_python(outcome, a, b, x, escapes)
        with pytest.raises(theirs.type) as ours:
            run(a, b, x, escapes)
        assert (ours.type, ours.value.element) == (theirs.type, {"n": failing[0]})
        if theirs.type.__name__.startswith("Odd"):
            assert ours.value.args == theirs.value.args
    return sum(code == 0 for code, _ in expected)
