"""Seeded recursive functions for `cg.vectorize`, which pass on, swap and drop their parameters.

A value that nothing reads after a call needs no place on the stack. So unlike those of
`scalar_functions`, these do not end by using every variable.
"""

import random

_HEAD = """\
class Odd(ValueError): pass

def outcome(x, y):
    seen, marks = 0, [0, 1]
"""
_TAIL = """\
    try:
        return f(x, y, [x, 2], x % 4), seen, marks[0], marks[1]
    except Odd as error:
        return error.args[0], seen, marks[0], -1
"""


class RecursionWriter:
    """Writes `f` and perhaps `g`, closures that call each other while `n` is not 0."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.names = self.rng.choice(["f", "f", "fg"])

    def number(self):
        return self.rng.choice(["a", "b", "a", "b", "v[0]", "v[a % 2]", "seen", "n", "y", "3"])

    def sum(self):
        return f"({self.number()} {self.rng.choice('+-^*')} {self.number()}) % 97"

    def call(self):
        a, b = (self.rng.choice([own, own, self.number(), self.sum()]) for own in "ab")
        v = self.rng.choice(["v", "v", f"[v[1], {self.number()}]"])
        return f"{self.rng.choice(self.names)}({a}, {b}, {v}, n - 1)"

    def statement(self):
        test, name = f"{self.sum()} % 3", self.rng.choice("ab")
        return self.rng.choice(
            [
                [f"seen = {self.sum()}"],
                [f"marks[{name} % 2] = {self.sum()}"],
                [f"if {test}:", f"    v = [{self.number()}, v[0]]"],
                [f"if not {test}:", f"    raise Odd({self.number()})"],
                [f"if not {test}:", f"    return {self.call()}"],
                [f"for _ in range({test}):", f"    {name} = {self.call()}"],
                ["try:", f"    {name} = {self.call()}", "except Odd:", f"    seen = {self.sum()}"],
            ]
        )

    def function(self, name):
        result = f"({self.call()} - {self.rng.choice([self.call, self.call, self.number])()}) % 89"
        body = [
            "nonlocal seen",
            "if n == 0:",
            f"    return {self.sum()} + a - b",
            *(line for _ in range(self.rng.randint(0, 2)) for line in self.statement()),
            f"return {result}",
        ]
        return [f"def {name}(a, b, v, n):", *(f"    {line}" for line in body)]

    def text(self):
        lines = (f"    {line}\n" for name in self.names for line in self.function(name))
        return _HEAD + "".join(lines) + _TAIL
