"""Seeded random functions give what Python gives, and raise what it raises."""

import pytest
from support.backends import GPUS, compile_without_optimising
from support.scalar_functions import hold_to_python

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
