"""Our Metal under Apple's compiler, and our C++ against macOS's headers. Neither needs a GPU."""

import os
import subprocess
import sys

import pytest
from oracles.library import GROUPS, files_left_out, kernels
from support.tools import ROOT, missing, tool

from cancho_gpu.emit import emit
from cancho_gpu.ir.targets import MATH_TIERS
from cancho_gpu.runtime.devices.toolchain import zig_program

pytestmark = pytest.mark.long

TARGET = "apple-m-series"
CSRC = ROOT / "csrc"
# The bindings need a Mac's Python, and the Objective-C++ file needs its frameworks.
PORTABLE = sorted({path.parent.name for path in CSRC.glob("*/*.cpp")} - {"bindings"})
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]


def complaints(words, **options):
    """What a compiler printed if it failed, and otherwise nothing."""
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    return f"status {done.returncode}: {done.stderr}" if done.returncode else ""


@pytest.mark.skipif(sys.platform != "darwin", reason="Apple's compiler is for macOS")
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("math", MATH_TIERS)
def test_apples_compiler_takes_the_library(group, math, tmp_path):
    metal = [tool("xcrun"), "metal"]
    if complaints([*metal, "--version"]):
        missing("Xcode's Metal toolchain")
    # The runtime's own options, in csrc/metal/api.mm.
    words = [*metal, "-x", "metal", "-std=metal3.0", "-fno-fast-math", "-c", "-"]
    errors = [
        complaints([*words, "-o", tmp_path / "kernel.air"], input=emit(function, math).source)
        for function in kernels(group, TARGET, math)
    ]
    assert list(filter(None, errors)) == []


def test_that_is_every_file_of_the_library():
    assert files_left_out(TARGET, "exact") & files_left_out(TARGET, "fast") == set()


@pytest.mark.parametrize("folder", PORTABLE)
def test_csrc_cross_compiles_for_apple_silicon(folder, tmp_path):
    zig = zig_program() or missing("ziglang")
    words = [zig, "c++", "-target", "aarch64-macos.14.0", "-std=c++20", "-O0", "-g0", *WARNINGS]
    env = {
        **os.environ,
        "ZIG_GLOBAL_CACHE_DIR": str(tmp_path),
        "ZIG_LOCAL_CACHE_DIR": str(tmp_path),
    }
    for source in sorted((CSRC / folder).glob("*.cpp")):
        output = tmp_path / f"{source.stem}.o"
        assert complaints([*words, f"-I{CSRC}", "-c", source, "-o", output], env=env) == ""
        assert output.read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")  # Mach-O for arm64
