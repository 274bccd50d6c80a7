"""Array programs as ES modules, called in Node."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, f64, normal
from support.backends import require_device
from support.tools import refused
from support.web import WEB_DEVICES, in_node

import cancho_gpu as cg
from cancho_gpu import hlo, ops

WEIGHTS = normal(5, 5, seed=3)


@pytest.fixture(params=WEB_DEVICES)
def device(request):
    return require_device("wasm") if request.param == "wasm" else request.param


def recurrent(xs):
    """A scan of a run-time length, then a loop and a branch whose courses follow its result."""
    w = hlo.constant(WEIGHTS, "e d")

    def step(h, x):
        h = hlo.tanh((h * w).sum("d").reshape(d=5) + x)
        return h, h

    h, hs = hlo.scan(step, ops.zeros_like(xs.sum("t")), xs, "t")
    grown = hlo.while_loop(lambda v: v.max("d") < 100, lambda v: v * 3, abs(h) + 1)
    return hs, hlo.cond(h.sum("d") > 0, lambda v: v + 1, lambda v: -v, grown)


def recurrent_in_numpy(xs):
    h, hs = np.zeros(5), np.zeros(xs.shape)
    for t, x in enumerate(f64(xs)):
        hs[t] = h = np.tanh(WEIGHTS @ h + x)
    grown = abs(h) + 1
    while grown.max() < 100:
        grown *= 3
    return hs, grown + 1 if h.sum() > 0 else -grown


def test_loops_branches_and_constants(device, tmp_path):
    inputs = [normal(3, 5), -normal(3, 5), normal(0, 5), normal(300, 5) + 9]
    program = cg.jit(recurrent, xs="t? d").record(inputs[0])
    program.build(tmp_path / "out", device)
    code = """const { recurrent } = await load();
        return Promise.all(inputs.map((xs) => recurrent({ xs })));"""
    for xs, found in zip(inputs, in_node(tmp_path / "out", code, inputs=inputs), strict=True):
        for result, expected in zip(found.values(), recurrent_in_numpy(xs), strict=True):
            assert_close(result, expected, 1e-5)
        if device == "wasm":
            for result, in_python in zip(found.values(), program.compile(device)(xs), strict=True):
                assert_same(result, in_python)


def test_a_functions_name_stays_text_and_most_is_checked(device, tmp_path):
    def scale(x, by):
        return x * by, x > by

    scale.__name__ = name = "*/\"'`${process.exit(3)}\\\n\u2028</script>é"
    program = cg.jit(scale, x="長さ?").record(normal(2), np.float32(1))
    program.build(tmp_path / "out", device, most={"長さ": 3})
    code = """const plans = await load(), by = Float32Array.of(2);
        return [Object.keys(plans), await plans[name]({ x: Float32Array.of(1, 3), by }),
                await refusal(plans[name]({ x: new Float32Array(4), by }))];"""
    names, found, said = in_node(tmp_path / "out", code, name=name)
    assert names == [name]
    assert {key: x.tolist() for key, x in found.items()} == {"result0": [2, 6], "result1": [0, 1]}
    assert said == "require: `長さ <= 3` does not hold when 長さ = 4"


def test_an_argument_may_not_have_a_results_name(tmp_path):
    program = cg.jit(lambda result0: result0 + 1, result0="n").record(normal(2))
    assert "`result0`" in refused("usage", program.build, tmp_path / "out", "webgpu").message


class TooLargeError(ValueError):
    pass


def checked_half(x, n):
    if x > 10:
        raise TooLargeError(f"`${{x}}` is {x}, at most 10", n)
    return x / 2 + 7 // n


def test_an_exception_reaches_javascript(device, tmp_path):
    def halves(x, fault):
        return cg.vectorize(checked_half)(x, fault)

    x, n = np.arange(6, dtype=np.float32).reshape(2, 3), np.int32([1, -2, 3])
    cg.jit(halves, x="row? column", fault="column").record(x, n).build(tmp_path / "out", device)
    code = """const { halves } = await load();
        const failure = (promise) => promise.catch((e) => ({ ...e, message: e.message }));
        const result0 = new Float32Array(6).fill(-1);
        return [await failure(halves({ x: large, fault: n, result0 })), result0,
                await failure(halves({ x, fault: Int32Array.of(1, 1, 0) })), await halves({ x, fault: n })];"""
    large, untouched, by_zero, found = in_node(tmp_path / "out", code, x=x, large=x * 2.625, n=n)
    assert large == {
        "name": "TooLargeError",
        "message": "`${x}` is 10.5, at most 10, -2",
        "place": f"test_array_modules.py, line {checked_half.__code__.co_firstlineno + 2}",
        "element": {"row": 1, "column": 1},
    }
    assert untouched.tolist() == [-1] * 6
    assert (by_zero["name"], by_zero["element"]) == ("ZeroDivisionError", {"row": 0, "column": 2})
    assert found.keys() == {"result0"}
    assert_same(found["result0"], x / 2 + 7 // n)


@pytest.mark.long
def test_strict_math_gives_the_cpus_bits_in_both_kinds_of_module(device, tmp_path):
    def mixed(x, wide):
        return ops.softmax(hlo.tanh(x), "d"), (wide * wide / 3).sum("d")

    x, wide = normal(3, 100), normal(3, 100, dtype="f64")
    program = cg.jit(mixed, x="n? d", wide="n? d").record(x, wide)
    program.build(tmp_path / "out", device, math="strict", f64="software")
    found = in_node(tmp_path / "out", "return (await load()).mixed({ x, wide });", x=x, wide=wide)
    on_cpu = program.compile("cpu", math="strict")(x, wide)
    assert [each.tobytes() for each in found.values()] == [each.tobytes() for each in on_cpu]
    assert_close(found["result1"], (wide * wide / 3).sum(1), 1e-14)
