"""Software f64 on the devices that have none, against the processor."""

import numpy as np
import pytest
from support import doubles
from support.arrays import assert_close, normal
from support.backends import compile_without_optimising, require_device
from support.doubles import assert_same_bits
from support.tools import command, command_in_new_process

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


SOLVER = """algo solver
  dyn rows, shift: f32
  in x: f64[rows, 40]
  in w: f64[24, 40]
  out y: f64[rows, 24]
  out total: f64[1, 24]
{
  grid i over cdiv(rows, 4)
  let sums = matmul_nt(load x[i * 4, 0 ; 4, 40] else 0, load w)
  store reshape(reduce_sum(&sums, 0), [1, 24]) -> total[0, 0] add
  store cumsum(&sums - rowmax &sums) * shift + iota(f64[4, 24], 1) + rows -> y[i * 4, 0] clip
  drop sums
}"""


@pytest.mark.parametrize(
    ("on", "math"), [("emu-metal", "fast"), long("emu-metal", "exact"), long("webgpu", "fast")]
)
def test_products_reductions_and_add_stores_keep_their_digits(software, math):
    x, w = normal(10, 40, dtype="f64"), normal(24, 40, dtype="f64", seed=1)
    y, total = software(SOLVER, math)(x, w, shift=0.25)
    sums = x @ w.T
    expected = (sums - sums.max(axis=1, keepdims=True)).cumsum(axis=1) * 0.25 + np.arange(24) + 10
    assert_close(y, expected, 1e-14)
    assert_close(total[0], sums.sum(axis=0), 1e-14)


THIRDS = "algo thirds\nin x: f64[2]\nout y: f64[2]\n{ store load x / 3 -> y }"


def test_it_is_never_chosen_unasked_even_once_it_is_in_the_caches():
    thirds, x = cg.jit(lambda x: x / 3, device="emu-metal", f64="software", x="n"), np.arange(2.0)
    assert np.asarray(thirds(x)).tolist() == [0, 1 / 3]
    with pytest.raises(cg.Refusal, match=r'apple-m-series has no f64, .*`f64="software"`'):
        thirds.record(x).compile("emu-metal")
    with pytest.raises(cg.Refusal, match="f64 is `hardware` or `software`, not `True`"):
        cg.jit(f64=True)


def test_it_changes_no_text_where_it_is_not_needed():
    for dtype, target in (("f64", "nvidia-ada"), ("f32", "apple-m-series"), ("f32", "webgpu")):
        kernel = cg.parse(THIRDS.replace("f64", dtype)).specialize()
        assert kernel.emit(target, f64="software").source == kernel.emit(target).source


def test_the_commands_take_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.chx").write_text(THIRDS.replace("{ store", '{ print "x", load x\nstore'))
    np.save("x.npy", np.array([0.1, 5e-310]))
    run = ["run", "k.chx", "--device", "emu-metal", "--in", "x", "x.npy", "--out", "y", "y.npy"]
    assert "`--f64 software`" in command(*run).stderr
    ran = command_in_new_process(*run, "--f64", "software")
    assert f"x {0.1:.17g} {5e-310:.17g}" in ran.stdout
    assert np.load("y.npy").tolist() == [0.1 / 3, 5e-310 / 3]
    for words in (
        ["emit", "k.chx", "text", "--target", "apple-m-series"],
        ["build", "k.chx", "-o", "bundle", "--device", "metal"],
    ):
        assert command(*words, "--f64", "software").returncode == 0
    (emitted,), (bundled,) = (tmp_path.glob(f"{name}/*.metal") for name in ("text", "bundle"))
    assert emitted.read_text() == bundled.read_text()
    assert "double" not in emitted.read_text()
