"""Seeded random functions give what Python gives, and raise what it raises."""

import runpy

import numpy as np
import pytest
from support.backends import GPUS, compile_without_optimising
from support.recursive_functions import RecursionWriter
from support.scalar_functions import by_element, compiled, hold_to_python, in_python

DEVICES = ["cpu", *GPUS]
CASES = [
    pytest.param(device, seed, marks=() if (device, seed) == ("cpu", 0) else pytest.mark.long)
    for n, device in enumerate(DEVICES)
    for seed in (range(24) if device == "cpu" else range(20 + 4 * n, 24 + 4 * n))
]


@pytest.mark.parametrize(("device", "seed"), CASES)
def test_a_random_function_agrees_with_python(device, seed, tmp_path, request, monkeypatch):
    compile_without_optimising(device, request.config, monkeypatch)
    hold_to_python(seed, device, tmp_path)


RECURSIONS = [
    pytest.param(device, seed, marks=() if seed == 3 else pytest.mark.long)
    for n, device in enumerate(DEVICES)
    for seed in (range(30) if device == "cpu" else range(27 + 3 * n, 30 + 3 * n))
]


@pytest.mark.parametrize(("device", "seed"), RECURSIONS)
def test_a_random_recursion_agrees_with_python(device, seed, tmp_path, request, monkeypatch):
    compile_without_optimising(device, request.config, monkeypatch)
    (path := tmp_path / "generated.py").write_text(RecursionWriter(seed).text())
    outcome = runpy.run_path(str(path))["outcome"]
    x, y = np.random.default_rng(seed).integers(-50, 50, (2, 70), np.int32)
    assert by_element(compiled(outcome, device)(x, y)) == in_python(outcome, x, y)
