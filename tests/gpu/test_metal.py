import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.arrays import assert_close, f32
from support.tools import ROOT, refused, specialize, tool

import cancho_gpu as cg

pytestmark = pytest.mark.xdist_group("metal")

CASES = Path(__file__).with_name("metal_cases.cpp")
CSRC = ROOT / "csrc"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metal")
    parts = [
        "core/buffer",
        "core/dispatch",
        "core/formula",
        "core/control_flow",
        "core/pipeline",
        "core/plan",
        "metal/metal_device",
    ]
    (folder / "all.cpp").write_text(
        "".join(f'#include "{path}"\n' for path in [*(f"{part}.cpp" for part in parts), CASES])
    )
    subprocess.run(
        [tool("c++"), "-std=c++20", f"-I{CSRC}", folder / "all.cpp", "-o", folder / "cases"],
        check=True,
    )
    return folder / "cases"


@pytest.mark.parametrize("case", re.findall(r'^    \{"(\w+)"', CASES.read_text(), re.MULTILINE))
def test_over_a_mock_of_metal(program, case):
    result = subprocess.run([program, case], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac compiles it against the real headers")
def test_the_objective_c_type_checks():
    clang = tool("clang++")
    search = subprocess.run(
        [clang, "-x", "c++", "-E", "-v", "-"], input="", capture_output=True, text=True, check=True
    ).stderr
    system = [f"-isystem{folder}" for folder in re.findall(r"^ (/\S+)$", search, re.MULTILINE)]
    machine = "arm64" if "aarch64" in search else "x86_64"  # to match those headers
    flags = [
        "-target",
        f"{machine}-apple-macos14",
        "-std=c++20",
        "-fobjc-arc",
        "-fsyntax-only",
        "-nostdinc",
        "-nostdinc++",
        "-U__nonnull",
        "-D_GNU_SOURCE",
        "-Wall",
        "-Wextra",
        "-Wconversion",
        "-Wshadow",
        "-Werror",
    ]
    result = subprocess.run(
        [clang, *flags, *system, f"-I{CSRC}", f"-I{CASES.parent / 'apple'}", CSRC / "metal/api.mm"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


def test_math_keeps_its_edges():
    kernel = specialize("""algo edges in x: f32[3] out y: f32[3] {
        store tanh load x[0 ; 1] -> y[0]
        let t = load x[1 ; 1]
        let inner = (&t + &t * &t * &t * 0.044715) * 0.7978845608
        store t * 0.5 * (1 + tanh inner) -> y[1]
        let n = load x[2 ; 1]
        store cast(f32, &n != &n) -> y[2]
        drop n }""")
    assert "precise::tanh" in kernel.emit("apple-m-series").source
    run = kernel.compile("metal" if "metal" in cg.devices() else "emu-metal")
    assert_close(run(f32([50, 12, float("nan")])), [1, 12, 1])


@pytest.mark.skipif(sys.platform == "darwin", reason="this is a Mac")
def test_elsewhere_it_is_refused():
    assert (
        "emu-metal"
        in refused("device", specialize("algo k in x: f32[1] { }").compile, "metal").message
    )
