"""Python that cannot be compiled is refused while recording, at its own line, with advice."""

import runpy

import numpy as np
import pytest

import cancho_gpu as cg

HEAD = "import enum, math, random\nimport numpy as np\nTABLE = np.arange(4)\nCOUNT = 0\nKind = enum.Enum('Kind', 'A B')\ndef f(x, n):\n"

# A body, whose line with `#` is at fault; and a part of what is said.
CASES = [
    ("print(x) #\nreturn x", "call the function on plain numbers"),
    ("return np.arctan(x) #", "use `math.atan`"),
    ("return math.fsum((x, 1)) #", "use `sum`"),
    ("return np.clip(x, 0, 1) #", "a call of `clip`"),
    ("return random.gauss(x, 1) #", "a call of `gauss`"),
    ("raise ValueError('bad %d' % n) #", "f-string"),
    ("g = (k for k in range(n))\nreturn sum(g) + max(g) #", "second use of an iterator"),
    ("g = zip((1, 2), (x, x))\nwhile n:\n    n -= len(list(g)) #\nreturn x", "make it again"),
    ("v = [1, 2]\nfor k in v:\n    v.pop() #\nreturn x", "go over a copy"),
    ("v = np.zeros(4)\nv[1:][0] = x #\nreturn v[1]", "a slice of an array"),
    ("return np.zeros(4) == 0 #", "loop over its items"),
    ("return np.ones((2, 2)) * 2 #", "loop over its items"),
    ("return [x] == (x,) #", "make each a `tuple"),
    ("v = w = [1]\nif n:\n    v = [2]\nw[0] = 3 #\nreturn v[0]", "`v[:] = ...`"),
    ("v = [1]\nif n:\n    v = [2, 3]\nreturn v[0] #", "lists of one length"),
    ("return math.sqroot(x) #", "sqrt"),
    ("y = 1\nreturn lenn(y) #", "`lenn` is not defined"),
    ("with open('a'): #\n    return x", "use `try` and `finally`"),
    ("import math #\nreturn x", "import at the top"),
    ("return {1: x}[1] #", "make the dict outside"),
    ("yield x #", "generator expression"),
    ("TABLE[n] = 1 #\nreturn x", "only a list that the function makes"),
    ("global COUNT\nCOUNT = n #\nreturn x", "return the value"),
    ("v = [0] * n #\nreturn x", "make it a constant"),
    ("v = [0] * 1000 #\nreturn x", "at most 256 items"),
    ("v = []\nwhile n:\n    v.append(n) #\n    n -= 1\nreturn x", "at its full size"),
    ("v = [1, 2]\nwhile n:\n    v = [v[1], n]\n    v[0] = 1 #\nreturn x", "`v[:] = ...`"),
    ("return [k for k in range(3) if k > n] #", "use a `for` loop"),
    ("return TABLE[x] #", "use `int(...)`"),
    ("return TABLE[1:][n] #", "loop over a `range`"),
    ("return x & 1 #", "must be an integer"),
    ("return math.sin((x, n)) #", "must be a number"),
    ("y = (x, x) if n else x #\nreturn y", "a tuple of 2"),
    ("y = None\nif n:\n    y = x\nreturn y #", "for None, use a number"),
    ("g = math.sin if n else math.cos #\nreturn g(x)", "its own arm"),
    ("a, b = x, x, x #\nreturn a", "3 values cannot go to 2"),
    ("return f(x) #", "missing a required argument: 'n'"),
    ("return round(x, 2) #", "round(x * 100) / 100"),
    ("return n + 2**70 * (n > 0) #", "fits no type"),
    ("return n == Kind.A #", "annotate its parameter"),
    ("return n is Kind.A #", "annotate its parameter"),
    ("TABLE.sort() #\nreturn x", "with a loop"),
    (
        "make = lambda k: lambda: k\nfor k in range(n):\n    x += k and g() #\n    g = make(k)\nreturn x",
        "is a function on one path",
    ),
    ("return x is n #", "use `==`"),
    ("return 'a' + x #", "must be a number"),
    (
        "def g(h, k):\n    return g(lambda: h(), k - 1) if k else h() #\nreturn g(lambda: x, n)",
        "the same functions",
    ),
    ("def g(y):\n    return str(y) #\nreturn g(x)", "in this call of `g`"),
]
WHOLE_FUNCTIONS = [
    ("if n:\n    return x", "None on one path"),
    ("return 'yes'", "return numbers, enums"),
    ("raise ValueError", "never returns"),
]


def record(function):
    operation = cg.vectorize(function)
    return cg.jit(lambda x, n: operation(x, n), x="i", n="i").record(np.ones(2), np.ones(2, "i4"))


@pytest.mark.parametrize(("body", "said"), CASES + WHOLE_FUNCTIONS)
def test_a_refusal_is_at_its_line_and_says_what_to_write(body, said, tmp_path):
    text = HEAD + "".join(f"    {line}\n" for line in body.split("\n"))
    (path := tmp_path / "user.py").write_text(text)
    with pytest.raises(cg.Refusal) as caught:
        record(runpy.run_path(str(path))["f"])
    line = text[: text.find("#" if "#" in text else "def f")].count("\n") + 1
    assert (caught.value.file, caught.value.line) == (str(path), line)
    assert said in str(caught.value)
    assert "help: " in str(caught.value) or said.startswith(("missing", "in this", "`lenn`"))


def test_a_function_needs_the_source_that_python_compiled(tmp_path):
    with pytest.raises(cg.Refusal, match="define it in a file"):
        record(eval("lambda x, n: x"))
    (path := tmp_path / "edited.py").write_text("def f(x, n):\n    return x + 1\n")
    function = runpy.run_path(str(path))["f"]
    path.write_text("def f(x, n):\n    return x + 2\n")
    with pytest.raises(cg.Refusal, match="has changed since `f` was defined"):
        record(function)


def test_a_file_may_have_a_mark_other_line_ends_and_several_lambdas_on_a_line(tmp_path):
    text = "\ufeffé = 3\r\nf, g = (lambda x, n: x * é), (lambda x, n: (lambda: x * 5)())"
    (path := tmp_path / "saved.py").write_bytes(text.encode())
    names = runpy.run_path(str(path))
    for name, own, other in ("f", "3.0", "5.0"), ("g", "5.0", "3.0"):
        (source,) = record(names[name]).chx()
        assert own in source
        assert other not in source


@pytest.mark.parametrize("options", [{"depth": 0}, {"turns": 1e6}, {"depth": 10**6}])
def test_limits_are_whole_numbers(options):
    with pytest.raises(cg.Refusal, match="whole number from 1"):
        cg.vectorize(**options)


def test_only_a_python_function_can_be_vectorized():
    with pytest.raises(cg.Refusal, match="lambda x"):
        cg.vectorize(np.sin)
