"""Python that cannot be compiled is refused while recording, at its own line, with advice."""

import runpy

import numpy as np
import pytest

import cancho_gpu as cg

HEAD = "import math\nimport numpy as np\nTABLE = np.arange(4)\nCOUNT = 0\ndef f(x, n):\n"

# A body, whose line with `#` is at fault; and a part of what is said.
CASES = [
    ("print(x) #\nreturn x", "call the function on plain numbers"),
    ("return np.arctan(x) #", "use `math.atan`"),
    ("return math.nextafter(x, 1) #", "write it as a Python function"),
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
    ("v = [1, 2]\nwhile n:\n    v = [v[1], n] #\n    n -= 1\nreturn x", "assign to its items"),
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
    ("return x is n #", "use `==`"),
    ("return 'a' + x #", "must be a number"),
    (
        "def g(h, k):\n    return g(lambda: h(), k - 1) if k else h() #\nreturn g(lambda: x, n)",
        "same lists and functions",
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
