"""Arguments that are compiled in are keyed by their values; compiled functions can be copied."""

import collections
import copy
import dataclasses
import threading
import types
import warnings

import numpy as np
import pytest
from support.tools import refused, specialize

import cancho_gpu as cg
from cancho_gpu import hlo

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled 8 times")

X = np.ones(2, np.float32)


@dataclasses.dataclass
class Settings:
    gain: object


@dataclasses.dataclass(slots=True)
class Slots:
    gain: object


class Layer:
    def __init__(self, gain):
        self.gain, self.lock, self.itself = gain, threading.Lock(), self

    def scale(self, x):
        return x * self.gain

    compiled = cg.jit(scale, x="n")


def recorder():
    """A function of one argument that gives the program for it."""
    function = cg.jit(lambda x, _: x, x="n")
    return lambda value: function.record(X, value)


@pytest.mark.parametrize("kind", [Settings, Slots, Layer, lambda n: types.SimpleNamespace(gain=n)])
def test_a_changed_object_gives_the_new_result(kind):
    scale, settings = cg.jit(lambda x, settings: x * settings.gain, x="n"), kind(2.0)
    assert scale(X, settings).tolist() == [2, 2]
    first = scale.record(X, settings)
    settings.gain = 3.0
    assert scale(X, settings).tolist() == [3, 3]
    settings.gain = 2.0
    assert scale.record(X, settings) is first


def test_a_method_sees_its_object_change():
    layer, apply = Layer(2.0), cg.jit(lambda x, f: f(x), x="n")
    for layer.gain in (2.0, 3.0):
        assert layer.compiled(X).tolist() == apply(X, layer.scale).tolist() == [layer.gain] * 2


@pytest.mark.parametrize(
    ("held", "change"),
    [
        ([1], lambda x: x.append(1)),
        ({"a": [1]}, lambda x: x["a"].clear()),
        ({1}, lambda x: x.add(2)),
        (bytearray(2), lambda x: x.append(0)),
        (collections.deque([1]), lambda x: x.pop()),
        (np.zeros(5000), lambda x: x.put(2500, 1)),
        (np.random.default_rng(0), lambda x: x.random()),
    ],
)
def test_a_change_deep_within_is_seen(held, change):
    program, settings = recorder(), Settings(Settings(held))
    before = program(settings)
    assert program(copy.deepcopy(settings)) is before
    change(held)
    assert program(settings) is not before


def test_a_tensor_within_an_object_is_read_again_once_it_is_written():
    bump = specialize("algo bump inout x: f32[2] { store load x + 1 -> x }").compile()
    add = cg.jit(lambda x, settings: hlo.add(x, settings.gain), x="n")
    settings = Settings(cg.asarray(X.copy(), axes="n"))
    assert add(X, settings).tolist() == [2, 2]
    assert add.record(X, settings) is add.record(X, settings)
    bump(settings.gain)
    assert add(X, settings).tolist() == [3, 3]


def test_values_that_compare_equal_but_differ():
    pair, other = (collections.namedtuple("Pair", names) for names in ("a b", "b a"))
    values = [1, 1.0, True, 0.0, -0.0, Settings(1), Settings(1.0), Slots(1), {1: 0}, {True: 0}]
    values += [(1, 2), [1, 2], pair(1, 2), other(1, 2), object(), object()]
    assert len(set(map(recorder(), values))) == len(values)
    program = recorder()
    assert program(float("nan")) is program(float("nan"))


def test_a_value_that_cannot_be_read_is_refused():
    class Opaque:
        __hash__ = __reduce_ex__ = None

    refused("type", recorder(), Opaque())


def test_a_number_that_keeps_changing_is_named_once():
    step = cg.jit(lambda x, rate, mode: x * rate, x="n")
    with pytest.warns(UserWarning, match="8 times, for as many values of `rate`") as caught:
        for number in range(20):
            step.record(X, 0.1 / (1 + number), "plain")
    assert [warning.filename for warning in caught] == [__file__]


def test_so_is_one_of_two_that_change_together():
    step = cg.jit(lambda x, rate, count: x * rate / count, x="n")
    with pytest.warns(UserWarning, match="values of `rate`"):
        for count in range(1, 9):
            step.record(X, 0.9**count, count)


def test_so_is_a_length_that_keeps_changing():
    step = cg.jit(lambda x: x + 1, x="token d")
    with pytest.warns(UserWarning, match=r"Declare it as `token\?`") as caught:
        for length in range(40):
            step.record(np.ones((length, 2)))
    assert len(caught) == 1


def test_so_is_a_number_that_a_new_function_closes_over_each_time():
    def step(rate):
        return cg.jit(lambda x: x * rate, x="n").record(X)

    with warnings.catch_warnings(action="error"):
        for _ in range(20):
            step(0.5)
    with pytest.warns(UserWarning, match="values of `rate`"):
        for number in range(10):
            step(number / 3)


def test_an_object_that_holds_compiled_functions_can_be_copied():
    program = cg.parse("algo bump inout x: f32[2] { store load x + 1 -> x }")
    function = cg.jit(lambda x: x + 1, x="n")
    held = [program, program.specialize().compile(), function]
    held += [function.record(X), function.record(X).compile()]
    for each in held:
        each(X.copy())
    assert [each(X.copy()).tolist() for each in copy.deepcopy(held)] == [[2, 2]] * len(held)
