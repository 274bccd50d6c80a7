"""What must open, and what must not.

Each `format-N.tar.xz` was built by the first release of that format, with `--isa portable`. Never
build one again: if it stops working, so have the bundles that users keep.
"""

import os
import platform
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close
from support.bundles import DAMAGED, DEVICE, NEWER, Opened, StatusError, build, failure, rewrite
from support.control_flow import assert_bundle_tallies, recorded_tally
from support.plans import assert_bundle_centres, assert_bundle_seeds
from support.tools import ROOT

from cancho_gpu import _native
from cancho_gpu.lower.simd import ISAS

on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it holds x86-64 code"
)


@pytest.fixture
def first(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@on_x86_linux
def test_format_1_still_runs(first):
    kept = np.load(first / "expected.npz")
    with Opened(first / "kernels") as bundle:
        bundle.run("product", [kept["x"], y := np.zeros_like(kept["y"])], 3, 0.25)
        assert_close(y, kept["y"], 1e-5)
    with Opened(first / "model") as bundle:
        bundle.feed(kept["ids"][:-1])
        assert_close(bundle.feed(kept["ids"][-1:], 1)[0], kept["logits"], 1e-5)


@on_x86_linux
def test_format_2_still_chooses_its_tuned_kernels(tmp_path):
    """It holds the kernel of `test_tuned`, which adds x times its tile size to y."""
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with Opened(tmp_path / "tuned") as bundle:
        for n, tile in {16: 4, 17: 16, 64: 8, 65: 4}.items():
            bundle.run("k", [np.ones(n, np.float32), y := np.ones(n, np.float32)], n)
            assert y.tolist() == [tile + 1] * n


@on_x86_linux
def test_format_3_still_has_its_temporaries_and_integers(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with Opened(tmp_path / "plans") as bundle:
        assert_bundle_centres(bundle)
        assert_bundle_seeds(bundle)


@on_x86_linux
def test_format_4_still_has_its_loops_and_branches(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-4.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with Opened(folder := tmp_path / "tally") as bundle:
        assert_bundle_tallies(bundle)
    whole = (folder / "manifest").read_bytes()
    for old, new in (("bundle 4", "bundle 3"), ("done\n", ""), ("done\n", "done\ndone\n")):
        rewrite(folder, lambda text, old=old, new=new: text.replace(old, new, 1))
        failure(DAMAGED, Opened, folder)
        (folder / "manifest").write_bytes(whole)


@pytest.mark.long
def test_loops_and_branches_are_written(tmp_path):
    recorded_tally().build(tmp_path / "b", most={"t": 7})
    with Opened(tmp_path / "b") as bundle:
        assert_bundle_tallies(bundle)


@on_x86_linux
def test_a_damaged_or_missing_file_is_named(first):
    for path in list((first / "kernels").iterdir()):
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[len(whole) // 2] ^= 1
        for contents in (flipped, whole[:-1], whole[:19], whole + b"\n", b""):
            path.write_bytes(contents)
            assert str(path) in failure(DAMAGED, Opened, path.parent)
        for make, remove in ((Path.mkdir, Path.rmdir), (os.mkfifo, Path.unlink)):
            path.unlink(missing_ok=True)
            assert f"{path}: No such file" in failure(DAMAGED, Opened, path.parent)
            make(path)
            assert str(path) in failure(DAMAGED, Opened, path.parent)
            remove(path)
        path.write_bytes(whole)
    failure(DAMAGED, Opened, first / "absent")


@on_x86_linux
@pytest.mark.parametrize("name", ["kernels", "model"])
def test_a_malformed_manifest_is_refused_though_its_checksum_is_right(first, name):
    folder, seen = first / name, set()
    lines = (folder / "manifest").read_text().splitlines()[:-1]
    for at, line in enumerate(lines):
        if at == 0 or (kind := line.split()[0]) in seen:
            continue
        seen.add(kind)
        words = line.split()
        for wrong in (
            [],
            words[:-1],
            [*words, "1"],
            [kind, "99999", *words[2:]],
            [*words[:-1], "../x"],
        ):
            changed = [*lines[:at], *[" ".join(wrong)] * bool(wrong), *lines[at + 1 :], ""]
            rewrite(folder, lambda _, changed=changed: "\n".join(changed))
            try:
                Opened(folder).__exit__()
            except StatusError as error:
                assert error.args[0] in (DAMAGED, DEVICE), (wrong, error)


def test_a_newer_format_is_refused_whatever_follows(copy):
    (copy / "manifest").write_bytes(b"cancho-gpu-bundle 5\n\xff")
    assert "format 5, and this release reads up to 4" in failure(NEWER, Opened, copy)


def test_another_platform_is_refused(copy):
    rewrite(copy, lambda text: text.replace(platform.machine(), "riscv64"))
    assert "-riscv64, and this machine is" in failure(DEVICE, Opened, copy)


def test_missing_instructions_are_named_before_any_code_is_loaded(copy):
    rewrite(copy, lambda text: text.replace("\nkernel ", " amx sve9\nkernel "))
    next(copy.glob("*.so")).unlink()
    assert "needs amx, sve9, which cpu" in failure(DEVICE, Opened, copy)


@on_x86_linux
def test_it_builds_for_another_processor(tmp_path):
    folder = build(tmp_path / "b", ROOT / "examples/softmax.chx", "n=4", "--isa", "avx512-bf16")
    lacking = [name for name in ISAS["avx512-bf16"].features if name not in _native.cpu_features()]
    if lacking:
        assert f"needs {', '.join(lacking)}, which" in failure(DEVICE, Opened, folder)
    else:
        Opened(shutil.move(folder, tmp_path / "moved")).__exit__()
