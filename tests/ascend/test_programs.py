"""A C program that is built against the installed library, and what it needs of its machine."""

import os
import subprocess

import pytest
from support.bundles import build_example
from support.tools import ROOT, command

from cancho_gpu.ascend import listing


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    config = command("ascend", "cmake").stdout.strip()
    strict = "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Wpedantic -Werror"
    folder = build_example(
        "ascend", "", tmp_path_factory.mktemp("ascend"), f"-Dascendcl_DIR={config}", strict
    )

    def run(**variables):
        env = os.environ | {"CANCHO_GPU_DEVICE": "cpu"} | variables
        return subprocess.run([folder / "add"], env=env, capture_output=True, text=True)

    return run


@pytest.mark.xdist_group("ascend example")
def test_the_example_adds(example):
    done = example()
    assert (done.returncode, done.stdout, done.stderr) == (0, "51 62 73 84\n", "")


@pytest.mark.xdist_group("ascend example")
@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("CANCHO_GPU_PYTHON", "aclInit: Python cannot be run as `it's absent`"),
        ("CANCHO_GPU_DEVICE", "aclInit: there is no device `it's absent`"),
        ("CC", "compiler"),
    ],
)
def test_what_is_missing_is_a_status_and_a_message(example, variable, message, tmp_path):
    done = example(
        **{
            variable: "it's absent" if variable != "CC" else "absent",
            "CANCHO_GPU_CACHE": str(tmp_path),
        }
    )
    assert done.returncode == 1
    assert message in done.stderr


def test_the_header_and_the_list_are_the_tables():
    header = ROOT / "csrc/ascend/include/aclnnop/aclnn_ops.h"
    assert header.read_text() == listing.header(), "run scripts/ascend"
    assert (ROOT / "docs/ascend-operators.md").read_text() == listing.page(), "run scripts/ascend"


def test_the_docs_example_is_from_the_one_that_is_built():
    shown = (ROOT / "docs/ascend.md").read_text().split("```c\n")[1].split("```")[0]
    built = " ".join((ROOT / "examples/ascend/add.c").read_text().split())
    assert " ".join(shown.split()) in built
