"""Software f64 on the devices that have none, against the processor."""

import numpy as np
import pytest
from support import doubles
from support.backends import compile_without_optimising, require_device
from support.doubles import assert_same_bits

import cancho_gpu as cg


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture
def software(on, request, monkeypatch):
    """Compiles text for the test's `on` device."""
    device = require_device(on)
    compile_without_optimising(device, request.config, monkeypatch)
    return lambda text, math="exact", **constants: (
        cg.parse(text).specialize(**constants).compile(device, math=math, f64="software")
    )


def rows_kernel(inputs, outputs):
    """A kernel over vectors. `outputs` has the expressions for each of its types."""
    head = [f"in {name}s: {dtype}[n]" for name, dtype in inputs.items()]
    head += [f"out of_{dtype}: {dtype}[{len(rows)}, n]" for dtype, rows in outputs.items()]
    body = [f"let {name} = load {name}s[i * 64 ; 64] else 0" for name in inputs]
    for dtype, rows in outputs.items():
        body += [f"store {text} -> of_{dtype}[{at}, i * 64] clip" for at, text in enumerate(rows)]
    body += [f"drop {name}" for name in inputs]
    return "\n".join(["algo rows", "dyn n", *head, "{ grid i over cdiv(n, 64)", *body, "}"])


ARITHMETIC = {
    "&a + &b": lambda a, b, c: a + b,
    "&a - &b": lambda a, b, c: a - b,
    "&a * &b": lambda a, b, c: a * b,
    "&a / &b": lambda a, b, c: a / b,
    "sqrt(&a)": lambda a, b, c: np.sqrt(a),
    "fma(&a, &b, &c)": doubles.libm_fma,
    "-abs(&a)": lambda a, b, c: -np.abs(a),
}
RELATIONS = {
    "&a < &b": np.less,
    "&a <= &b": np.less_equal,
    "&a > &b": np.greater,
    "&a >= &b": np.greater_equal,
    "&a == &b": np.equal,
    "&a != &b": np.not_equal,
}
MILLIONS = [long("emu-metal", 10**6), long("webgpu", 10**6)]


@pytest.mark.parametrize(("on", "count"), [("emu-metal", 3000), ("webgpu", 3000), *MILLIONS])
def test_arithmetic_and_comparisons_are_the_processors(software, on, count):
    a, b, c = doubles.operands(count, np.float64)
    text = rows_kernel(dict.fromkeys("abc", "f64"), {"f64": ARITHMETIC, "bool": RELATIONS})
    numbers, truths = software(text)(a, b, c)
    with np.errstate(all="ignore"):
        for found, (name, meaning) in zip(numbers, ARITHMETIC.items(), strict=True):
            assert_same_bits(found, meaning(a, b, c), name, a, b, c)
        for found, (name, meaning) in zip(truths, RELATIONS.items(), strict=True):
            assert_same_bits(found, meaning(a, b), name, a, b)


def saturated(x, dtype):
    """C's conversion where that is defined, the nearest end elsewhere, and 0 for NaN."""
    info = np.iinfo(dtype)
    is_inside = (x > info.min) & (x < float(info.max + 1))
    inside = np.where(is_inside, x, 0).astype(dtype)
    return np.where(is_inside | np.isnan(x), inside, np.where(x > 0, dtype(info.max), info.min))


@pytest.mark.parametrize(("on", "count"), [("emu-metal", 3000), long("webgpu", 3000), *MILLIONS])
def test_conversions_and_rounding_are_the_processors(software, on, count):
    random, a = np.random.default_rng(2), doubles.operands(count, np.float64)[0]
    narrow = np.resize(doubles.operands(count, np.float32)[0], a.size)
    with np.errstate(all="ignore"):
        # Numbers in the range of the integers; and those halfway between two f32, or next to that.
        a[-count::3] = np.ldexp(np.frexp(a)[0], random.integers(-2, 67, a.size, "i4"))[-count::3]
        ties = (narrow.astype(float) + np.nextafter(narrow, np.inf)) / 2
        a[1 - count :: 3] = (ties * random.choice([1, 1 + 2**-52, 1 - 2**-53], a.size))[
            1 - count :: 3
        ]
    whole = doubles.any_floats(random, a.size, np.float64).view(np.int64)
    whole >>= random.integers(0, 64, a.size) * random.integers(0, 2, a.size)
    whole[:4] = 0, -1, -(2**63), 2**63 - 1
    integers = {"i64": np.int64, "u64": np.uint64, "i32": np.int32, "u32": np.uint32, "i8": np.int8}
    wide = ["cast(f64, &x)", "round(&a)", "floor(&a)"]
    wide += [f"cast(f64, wrap({name}, &k))" for name in integers]
    outputs = {"f64": wide} | {name: [f"cast({name}, &a)"] for name in ("f32", "f16", *integers)}
    run = software(rows_kernel({"a": "f64", "x": "f32", "k": "i64"}, outputs))
    with np.errstate(all="ignore"):
        expected = [narrow.astype(float), np.rint(a), np.floor(a)]
        expected += [whole.astype(dtype).astype(float) for dtype in integers.values()]
        expected += [a.astype(np.float32), a.astype(np.float32).astype(np.float16)]
        expected += [saturated(a, dtype) for dtype in integers.values()]
    found = [row for array in run(a, narrow, whole) for row in array]
    names = [text for rows in outputs.values() for text in rows]
    for name, ours, theirs in zip(names, found, expected, strict=True):
        assert_same_bits(ours, theirs, name, a, narrow, whole)


@pytest.mark.parametrize(
    ("on", "count"), [("emu-metal", 100), long("emu-metal", 30_000), long("webgpu", 30_000)]
)
def test_the_other_functions_are_within_four_ulps(software, on, count):
    every = list(doubles.FUNCTIONS)
    # Mesa's time to compile grows with the square of a shader's length.
    for names in [[name] for name in every] if on == "webgpu" else [every]:
        x, e = doubles.function_inputs(names, count, np.float64)
        found = software(doubles.functions_kernel(names), T="f64")(x, e)
        worst = doubles.worst_ulps(names, x, e, found)
        print(worst)
        assert max(worst.values()) <= 4, worst
