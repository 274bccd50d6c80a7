"""Exceptions that escape, and the limits that keep a kernel in bounds and make it end."""

import math

import numpy as np
import pytest
from support.backends import GPUS, compile_without_optimising

import cancho_gpu as cg
from cancho_gpu import hlo

long = pytest.mark.long
TABLE = np.int32([5, 6, 7])


class TooBigError(ArithmeticError):
    def __init__(self, size, text):
        super().__init__(text)
        self.size = size


def depth_of(n):
    return 0 if n == 0 else 1 + depth_of(n - 1)


@cg.vectorize(depth=10, turns=300)
def misbehave(how, n):
    if how == 1:
        raise TooBigError(n, f"{n / 8:.2f} is too big")
    if how == 2:
        return TABLE[n]
    try:
        if how == 3:
            return depth_of(n)
        while how == 4 and n:
            for _ in range(n % 3):
                n += 3
            n -= 1 if n > 0 else 0
    except Exception:  # it must not see the limits
        return -1
    return n


@pytest.mark.parametrize("device", ["cpu", *(pytest.param(name, marks=long) for name in GPUS)])
def test_the_first_element_at_fault_raises_on_the_host(device, request, monkeypatch):
    compile_without_optimising(device, request.config, monkeypatch)
    program = cg.jit(lambda xs: misbehave(*xs), xs="row? column?", device=device)
    columns = 9000 if device == "cpu" else 50

    def run(how, n):
        hows, ns = np.zeros((2, 3, columns), np.int32)
        hows[1, 40:], ns[1, 40:], hows[2] = how, n, how
        ns[2] = n
        return program((hows, ns))[1, 40]

    for how, n, kind, message in [
        (1, 100, TooBigError, "12.50 is too big"),
        (2, 3, IndexError, "index 3 is out of range for length 3"),
        (2, -(2**31), IndexError, "index -2147483648"),
        (3, 10, RecursionError, "more than 10 calls deep"),
        (4, -1, RuntimeError, "more than 300 turns"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            run(how, n)
        assert caught.value.element == {"row": 1, "column": 40}
        assert "test_faults.py, line" in caught.value.__notes__[0]
        assert getattr(caught.value, "size", n) == n
    assert [run(2, -3), run(3, 9), run(4, 0)] == [5, 9, 0]

    hows = cg.asarray(np.int32([[0, 2]]), device, axes="row column")
    pending = program((hows, cg.asarray(np.int32([[0, 9]]), device, axes="row column")))
    with pytest.raises(IndexError, match=r"\[row=0, column=1\]"):
        pending.wait()


@cg.vectorize
def root(x):
    return math.sqrt(x)


@long
def test_a_fault_ends_a_programs_loop_and_is_that_of_the_first_turn():
    @cg.jit(x="n")
    def endless(x):
        return hlo.while_loop(
            lambda x: cg.ops.sum(x, "n") != 1e9, lambda x: root(x * x) - root(x - 3), x
        )

    @cg.jit(xs="t n")
    def scanned(xs):
        return hlo.scan(lambda total, x: (total + root(x), None), hlo.slice(xs, t=0), xs)[0]

    with pytest.raises(ValueError, match=r"\[n=1\]"):
        endless(np.float32([100, 3.5, 50]))
    with pytest.raises(ValueError, match=r"\[n=2\]"):
        scanned(np.float32([[1, 1, 1], [1, 1, -1], [-1, 1, 1]]))


@long
def test_what_does_not_run_does_not_raise():
    @cg.jit
    def program(x):
        halved = hlo.while_loop(lambda x: x > 0, lambda x: root(x) - 2, x, most=4)
        return halved, hlo.cond(x > 0, root, lambda x: x, x)

    assert program(np.array(9, np.float32)) == (-1, 3)
    assert program(np.array(-4, np.float32)) == (-4, -4)


@long
def test_a_saved_program_raises_a_class_of_the_same_name_and_base():
    x = np.int32([0, 1])
    saved = cg.jit(lambda x: misbehave(x, x + 7), x="n?").record(x).to_bytes()
    program = cg.Recorded.from_bytes(saved)
    assert program(x * 0).tolist() == [7, 7]
    with pytest.raises(ArithmeticError) as caught:
        program(x)
    error = caught.value
    assert (caught.typename, error.args, error.element) == (
        "TooBigError",
        (8, "1.00 is too big"),
        {"n": 1},
    )
