"""Built ES modules, called in Node."""

import json
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_close, assert_same, f64, normal
from support.backends import require_device
from support.bundles import build, invoke
from support.packing import dequantised, ggml_type, random_blocks
from support.plans import CENTRE, SEEDED, centred
from support.tools import ROOT, installed, specialize, tool
from support.web import WEB_DEVICES, in_node

pytestmark = pytest.mark.xdist_group("modules")

MANY = [f"x{n}" for n in range(12)]
SOURCES = {
    "centre": CENTRE,
    "seeded": SEEDED,
    "linear": """algo linear dyn rows in x: f32[rows, 256] in w: iq3_xxs[20, 256] out y: f32[rows, 20] {
        grid i over rows
        store matmul_nt(load x[i, 0 ; 1, 256], load w) -> y[i, 0] }""",
    # More tensors than WebGPU has bindings, of lengths that are not whole words.
    "many": f"""algo many dyn n {" ".join(f"in {x}: i8[n]" for x in MANY)} inout total: i8[n] inout calls: i16[1] {{
        grid i over n
        store {" + ".join(f"load {x}[i ; 1]" for x in [*MANY, "total"])} -> total[i]
        store full(i16[1], 1) -> calls add }}""",
    # Names that JavaScript gives a meaning, or that the module uses itself.
    "names": """algo __proto__ dyn constructor, class: f32 in __proto__: f32[constructor] out then: f32[constructor] {
        grid i over constructor
        store load __proto__[i ; 1] * class -> then[i] }""",
    "huge": "algo huge dyn n out vast: i32[n, 1024] { grid i over n store zeros i32[1, 1] -> vast[i, 0] }",
}
BLOCKS = random_blocks(ggml_type("iq3_xxs"), (20, 256), np.random.default_rng(0), 1e3, 1)


@pytest.fixture(scope="module", params=WEB_DEVICES)
def device(request):
    return require_device("wasm") if request.param == "wasm" else request.param


@pytest.fixture(scope="module")
def module(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a b#%é")
    for name, text in SOURCES.items():
        (folder / f"{name}.chx").write_text(text)
    np.save(folder / "w.npy", BLOCKS)
    files = [*folder.glob("*.chx"), ROOT / "examples/histogram.chx", "bins=10", "low=-2"]
    return build(folder / "out", *files, "--weights", "w", folder / "w.npy", "--device", device)


def test_its_files(module, device):
    own = "kernels.wasm" if device == "wasm" else "weights.bin"
    assert {path.name for path in module.iterdir()} == {"index.mjs", "index.d.mts", own}


def test_calls_at_once_give_pythons_results(module, device):
    inputs = [normal(rows, 8) for rows in (3, 0, 900, 1)]
    code = """const { centre } = await load();
        return Promise.all([...inputs, inputs[2].data].map((x) => centre({ x }, { gain: 2 })));"""
    found = in_node(module, code, inputs=inputs)
    for x, result in zip([*inputs, inputs[2]], found, strict=True):
        assert_close(result["y"], centred(x, 2), 1e-5)
        if device == "wasm":
            assert_same(result["y"], specialize(CENTRE).compile(device)(x, gain=2))


def test_every_kind_of_tensor_and_value(module):
    x, samples = normal(3, 256), normal(5000)
    parts = {name: (normal(7, seed=n) * 3).astype(np.int8) for n, name in enumerate(MANY)}
    code = """const plans = await load();
        const total = new Int8Array(9).fill(1), calls = Int16Array.of(5);
        await plans.many({ ...parts, total: total.subarray(1, 8), calls });
        const counts = new Int32Array(10).fill(1000);
        await plans.histogram({ x: samples, counts }, { high: 2 });
        return {
          total, calls, counts,
          seeded: await plans.seeded({ mask, x: eight }, { seed: 2n ** 64n - 2n ** 32n + 7n, offset: -2 }),
          linear: (await plans.linear({ x })).y,
          fresh: (await plans.histogram({ x: samples }, { high: 2 })).counts,
          names: await plans["__proto__"]({ ["__proto__"]: Float32Array.of(1, 2) }, { class: 3 }),
        };"""
    mask, eight = np.array([True, False]), np.array([1, -3], ml_dtypes.float8_e4m3fn)
    found = in_node(module, code, x=x, samples=samples, parts=parts, mask=mask, eight=eight)
    assert found["total"].tolist() == [1, *(sum(parts.values()) + 1), 1]
    assert found["calls"].tolist() == [12]
    counts = np.histogram(samples, 10, (-2, 2))[0]
    assert_same(found["fresh"], counts)
    assert_same(found["counts"], counts + 1000)
    assert found["seeded"]["y"].tolist() == [2**64 - 2**32 + 5, 0]
    assert found["seeded"]["half"].view(ml_dtypes.float8_e5m2).tolist() == [0.5, -1.5]
    assert found["seeded"]["positive"].tolist() == [1, 0]
    assert_close(found["linear"], f64(x) @ dequantised(BLOCKS, ggml_type("iq3_xxs")).T, 1e-5)
    assert found["names"]["then"].tolist() == [3, 6]


REFUSED = {
    "centre(x.data, gain)": "usage: arguments go by name in an object, as in { x }, not as Float32Array",
    "centre({}, gain)": "usage: the tensor `x` is needed",
    "centre({ x, z: x }, gain)": "usage: `centre` has no tensor `z`; there are: x, y",
    "centre({ x }, { gian: 2 })": "usage: `centre` takes no run-time value `gian`; there are: rows, gain",
    "histogram({ x: x.data }, { low: 0, high: 1 })": "usage: `histogram` takes no run-time value `low`; there are: n, high",
    "centre({ x })": "unbound: the run-time value `gain` is needed",
    "centre({ x: [1, 2] }, gain)": "type: `x` is f32[rows, 8], so its data must be a Float32Array, not Array",
    "centre({ x: null }, gain)": "type: `x` is f32[rows, 8], so its data must be a Float32Array, not Null",
    "centre({ x: new Float64Array(8) }, gain)": "type: `x` is f32[rows, 8], so its data must be a Float32Array, not Float64Array",
    "centre({ x }, { gain: '2' })": "type: `gain` must be a number, not String",
    "centre({ x: new Float32Array(9) }, gain)": "shape: `x` is f32[rows, 8], but its array has 9 elements",
    "centre({ x: { ...x, shape: [24] } }, gain)": "shape: `x` is f32[rows, 8], but its array is [24]",
    "centre({ x: { ...x, shape: [4, 6] } }, gain)": "shape: `x` is f32[rows, 8], here [4, 8], but its array is [4, 6]",
    "centre({ x: { ...x, shape: [4, 8] } }, gain)": "shape: `x` is f32[rows, 8], here [4, 8], but its array has 24 elements",
    "centre({ x: { ...x, shape: [1.5, 16] } }, gain)": "shape: the shape of `x` must be an array of whole numbers",
    "centre({ x }, { ...gain, rows: 2 })": "shape: `x` is f32[rows, 8], here [2, 8], but its array is [3, 8]",
    "centre({ x, y: new Float32Array(8) }, gain)": "shape: `y` is f32[rows, 8], here [3, 8], but its array has 8 elements",
    "centre({ x, y: x }, gain)": "alias: `y` is written, but its array overlaps `x`",
    "centre({ x: new Float32Array(8 * 5001) }, gain)": "require: `rows <= 5000` does not hold when rows = 5001",
    "huge({}, { n: -1 })": "require: `n` must be a whole number from 0 to 2147483647, not -1",
    "huge({}, { n: 1.5 })": "require: `n` must be a whole number from 0 to 2147483647, not 1.5",
    "seeded({ mask: bytes, x: bytes }, { seed: 2n ** 64n, offset: 0 })": f"require: `seed` must be a whole number from 0 to {2**64 - 1}, not {2**64}",
    "seeded({ mask: bytes, x: bytes }, { seed: 2 ** 60, offset: 0 })": "require: `seed` may have been rounded; give it as a bigint",
    "seeded({ mask: Uint8Array.of(2), x: bytes }, { seed: 1, offset: 0 })": "type: `mask` is bool[n], so each of its bytes must be 0 or 1",
    "load({ byte: bytes })": "usage: `load` has no option `byte`; there are: bytes, device",
}


def test_bad_calls_are_refused_and_harm_no_later_one(module):
    code = f"""const {{ centre, histogram, huge, seeded }} = await load();
        const gain = {{ gain: 2 }}, bytes = new Uint8Array(1);
        const said = await Promise.all([{", ".join(REFUSED)}].map(refusal));
        const vast = await Promise.all([2 ** 19, 2 ** 20, 2 ** 31 - 1].map((n) => refusal(huge({{}}, {{ n }}))));
        return [said, vast, (await centre({{ x }}, gain)).y];"""
    said, vast, y = in_node(module, code, x=(x := normal(3, 8)))
    assert dict(zip(REFUSED, said, strict=True)) == REFUSED
    for message, n in zip(vast, [2**19, 2**20, 2**31 - 1], strict=True):
        assert message.startswith("memory: ") and f"`vast`, which is i32[{n}, 1024]" in message
    assert_close(y, centred(x, 2), 1e-5)


def test_its_file_may_be_given_and_must_be_its_own(module, device, tmp_path):
    own = "kernels.wasm" if device == "wasm" else "weights.bin"
    contents = np.fromfile(module / own, np.uint8)
    shutil.copytree(module, copy := tmp_path / "copy")
    (copy / own).write_bytes(contents[:-1])
    code = """const { linear } = await load({ bytes: contents.data });
        const text = new TextDecoder("latin1").decode(contents.data);
        contents.data[text.search(/[0-9a-f]{64}/)] ^= 1;
        return [(await linear({ x })).y, await refusal(load()), await refusal(load({ bytes: contents.data }))];"""
    y, cut_short, another = in_node(copy, code, contents=contents, x=np.zeros((1, 256), np.float32))
    assert_same(y, np.zeros((1, 20)))
    assert cut_short.startswith(f"io: {own} is damaged")
    assert another == f"io: {own} is damaged, or is from another build than index.mjs"


def test_a_module_replaces_only_a_module(module, device, tmp_path):
    shutil.copytree(module, folder := tmp_path / "out")
    (source := tmp_path / "k.chx").write_text(CENTRE)
    build(folder, source, "--device", "webgpu")
    assert {path.name for path in folder.iterdir()} == {"index.mjs", "index.d.mts"}
    (folder / "index.mjs").write_text("// mine")
    status, output = invoke("build", source, "--device", device, "-o", folder)
    assert status and "would be lost" in output and (folder / "index.mjs").read_text() == "// mine"


@pytest.mark.parametrize(
    ("text", "words", "said"),
    [
        (CENTRE, ["--isa", "avx2"], "takes no `--isa`"),
        ("algo then out y: f32[1] { store zeros f32[1] -> y }", [], "rename that plan"),
        ("algo k out y: f32[65536, 16384] {}", [], "no room for `y`, which is f32[65536, 16384]"),
        (None, [], "holds no MODEL"),
    ],
)
def test_what_cannot_be_built(text, words, said, tmp_path):
    source = tmp_path / ("k.chx" if text else "model.gguf")
    source.write_text(text or "")
    device = require_device("wasm")
    status, output = invoke("build", source, *words, "--device", device, "-o", tmp_path / "out")
    assert status and said in output and not (tmp_path / "out").exists()


def test_the_call_in_the_docs(tmp_path):
    source = ROOT / "examples/softmax.chx"
    build(tmp_path / "softmax", source, "n=4", "--device", require_device("wasm"))
    code = (ROOT / "docs/web.md").read_text().split("```js\n")[1].split("```")[0]
    words = [tool("node"), "--input-type=module", "--eval", code]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[ 2, 4 ] 0.25\n" and code.endswith(f"// {done.stdout}")


@pytest.mark.long
def test_typescript_takes_right_calls_and_refuses_wrong_ones(module, tmp_path):
    wrong = [
        "centre({ x })",
        "centre({}, { gain: 2 })",
        "centre({ x: new Float64Array(8) }, { gain: 2 })",
        "centre({ x }, { gain: 2n })",
        "histogram({ x }, { low: 0, high: 1 })",
        "(await centre({ x }, { gain: 2 })).x",
    ]
    lines = [
        'import { load, Refusal } from "./out/index.mjs";',
        "const { centre, histogram, seeded, linear } = await load(), x = new Float32Array(8);",
        "const { y } = await centre({ x: { data: x, shape: [1, 8] } }, { gain: 2 });",
        "const data: Float32Array = (await centre({ x: y, y: x }, { gain: 2, rows: 1 })).y.data;",
        "await seeded({ mask: new Uint8Array(1), x: new Uint8Array(1) }, { seed: 1n, offset: 2 });",
        "await linear({ x }).catch((error) => error instanceof Refusal && error.rule.length);",
        *(f"// @ts-expect-error\n{call};" for call in wrong),
    ]
    shutil.copytree(module, tmp_path / "out")
    (tmp_path / "main.mts").write_text("\n".join(lines))
    options = {"strict": True, "noEmit": True, "module": "nodenext", "lib": ["es2022"], "types": []}
    (tmp_path / "tsconfig.json").write_text(json.dumps({"compilerOptions": options}))
    tsc = installed("node_modules/typescript/bin/tsc", "npm's typescript")
    done = subprocess.run([tool("node"), tsc], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.long
def test_a_tile_that_lives_in_scratch(device, tmp_path):
    source = tmp_path / "k.chx"
    source.write_text("""algo k in x: f32[2, 300, 90] out y: f32[2, 90, 300] {
        grid i over 2
        store transpose(cumsum(load x[i, 0, 0 ; 300, 90])) -> y[i, 0, 0] }""")
    folder, x = build(tmp_path / "out", source, "--device", device), np.round(normal(2, 300, 90))
    assert '"scratchBytes": 0' not in (folder / "index.mjs").read_text()
    found = in_node(folder, "return (await load()).k({ x });", x=x)
    assert_same(found["y"], x.cumsum(2).transpose(0, 2, 1))
