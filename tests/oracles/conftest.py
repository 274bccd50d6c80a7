"""Tools that we did not write, which `.ci/install` puts into one folder."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import tools
from support.cache import cached
from support.tools import tool


@pytest.fixture(scope="session")
def installed():
    return tools.installed


@pytest.fixture(scope="session")
def layouts(installed, tmp_path_factory):
    """CuTe's layouts by name. One of threads is int[lanes, values] of indices."""
    folders = [
        installed("cutlass_library/source/include", "nvidia-cutlass"),
        installed("nvidia/*/include/cuda_runtime.h", "nvidia-cuda-runtime").parent,
        installed("nvidia/*/include/crt", "nvidia-cuda-crt").parent,
        installed("nvidia/*/include/cccl", "nvidia-cuda-cccl"),
    ]
    source = Path(__file__).with_name("cute_layouts.cpp")

    def print_layouts():
        program = tmp_path_factory.mktemp("cute") / "layouts"
        includes = [f"-isystem{folder}" for folder in folders]
        subprocess.run([tool("c++"), "-std=c++17", *includes, source, "-o", program], check=True)
        return subprocess.run([program], capture_output=True, text=True, check=True).stdout

    version = (folders[0] / "cutlass/version.h").read_text()
    printed = cached([version, source.read_text()], print_layouts).splitlines()
    # On a host, CuTe also complains that a descriptor has no address.
    records = (json.loads(line) for line in printed if line.startswith("{"))
    return {name: np.array(values) for record in records for name, values in record.items()}
