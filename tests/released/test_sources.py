"""Every `.chx` file of a release still checks, and gives the bits that the release gave."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import islpy
import numpy as np
import pytest
from support.arrays import assert_same
from support.tools import ROOT, tool

import cancho_gpu as cg
from cancho_gpu.cli.job import Job
from cancho_gpu.ir.targets import TARGETS

RELEASES = ["8b3be4a", "e8580a2"]
VALUES = {
    "heads": 2, "key_heads": 1, "kv_heads": 1, "sharing": 2, "group": 2, "layers": 2,
    "experts": 4, "top": 2, "taps": 4, "splits": 2, "size": 3, "normalises": 1, "gates": 1,
    "eps": 1e-5, "scale": 0.25, "first": 0, "layer": 1, "total": 64, "first_gate": 2,
    "peak_rows": 0,
}  # fmt: skip
# By the name of the algo that needs them.
OWN_VALUES = {
    "delta_step": {"total": 260},
    "norm": {"is_layer_norm": 1},
    "order": {"T": "i32", "BITS": 5, "SIGN": 31},
    "product": {"n": 256, "rows": 384},
    "read": {"length": 1024},
    "sample_narrow": {"span": 4},
    "top_k": {"k": 4},
}
SIZE, RUN_TIME_SIZE = 32, 5  # of any other constant, and of any other `dyn`

# The release runs this. It interprets each call, and stores the arrays that it leaves.
INTERPRET = """
import pickle, sys
import cancho_gpu as cg
with open(sys.argv[1], "rb") as file:
    calls = pickle.load(file)
for path, constants, inputs, outputs, values in calls:
    cg.load(path).specialize(**constants).interpret(*inputs, out=outputs or None, **values)
with open(sys.argv[1], "wb") as file:
    pickle.dump((cg.__file__, calls), file)
"""


class Silent:
    def warn(self, message):
        pytest.fail(message)


def call_of(path):
    """A file's path, its constants, its inputs, its outputs and its run-time values."""
    algo = cg.load(path)._template.algo
    text = path.read_text()
    constants = {name.text: VALUES.get(name.text, SIZE) for name in algo.constants}
    constants |= {name: "f32" for name in constants if re.search(rf": +{name}\[", text)}
    constants |= OWN_VALUES.get(algo.name.text, {})
    sizes = {size.name.text: VALUES.get(size.name.text, RUN_TIME_SIZE) for size in algo.dyn}
    job = Job(str(path), [f"{n}={v}" for n, v in (constants | sizes).items()], Silent())
    function = job.function(TARGETS["cpu"])
    arrays, values = job.arrays(function, {})
    pairs = list(zip(function.tensors, arrays, strict=True))
    inputs = [array for tensor, array in pairs if tensor.mode != "out"]
    outputs = [array for tensor, array in pairs if tensor.mode == "out"]
    return str(path), constants, inputs, outputs, values


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_kernels_give_what_its_own_interpreter_gives(release, tmp_path, subtests):
    words = [tool("git"), "archive", release, "examples", "python"]
    archive = subprocess.run(words, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"outside data: this checkout's history does not reach {release}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    files = sorted(tmp_path.rglob("*.chx"))  # those of helpers alone are run by their importers
    calls = [call_of(path) for path in files if re.search(r"(?m)^algo ", path.read_text())]
    assert len(calls) > 30

    stored = tmp_path / "calls"
    stored.write_bytes(pickle.dumps(calls))
    # `-S` leaves out the hook by which this checkout is installed.
    folders = [tmp_path / "python", *(Path(module.__file__).parents[1] for module in (np, islpy))]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    subprocess.run([sys.executable, "-S", "-c", INTERPRET, stored], env=env, check=True)
    imported, expected = pickle.loads(stored.read_bytes())
    assert Path(imported).is_relative_to(tmp_path)

    for (path, constants, inputs, outputs, values), given in zip(calls, expected, strict=True):
        with subtests.test(Path(path).name):
            kernel = cg.load(path).specialize(**constants)
            kernel.interpret(*inputs, out=outputs or None, **values)
            for ours, theirs in zip([*inputs, *outputs], [*given[2], *given[3]], strict=True):
                assert_same(ours, theirs)
