"""Compares a GPU with the interpreter, before its first use and its first in `strict` math."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cancho_gpu.compiler import builtin
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.interpret import interpret
from cancho_gpu.interpret.compare import require_match, tolerance
from cancho_gpu.interpret.samples import sample_arrays
from cancho_gpu.ir.targets import Target
from cancho_gpu.ir.tile import Function
from cancho_gpu.ir.types import HostArray
from cancho_gpu.runtime.arguments import Arguments

_SOURCE = Path(__file__).with_suffix(".chx")
_ROWS = 45

# What is wrong if each row of strict_check.chx is. Many GPUs have the last, and cannot help it.
FLUSHES_SUBNORMALS = "flushes subnormal numbers to zero"
_FAULTS = (
    "fuses products with sums",
    "reorders sums",
    "divides inexactly",
    "takes inexact square roots",
    "rounds `fma` twice",
    "rounds integers to floats wrongly",
    "rounds to f16 wrongly",
    *["loses NaN, infinity or the sign of zero"] * 2,
    *[FLUSHES_SUBNORMALS] * 4,
)

Runner = Callable[[Function, Sequence[HostArray], list[int]], None]


def self_check(name: str, target: Target, run: Runner) -> None:
    """Refuses the device `name` unless `run` gives the interpreter's result for a small kernel."""
    function = builtin(_SOURCE).function({}, target)
    shapes = Arguments(function).shapes({"rows": _ROWS})
    found, expected = (sample_arrays(function.tensors, shapes) for _ in range(2))
    run(function, found, [_ROWS])
    interpret(function, expected, {"rows": _ROWS})
    try:
        require_match(
            function.tensors[-1], found[-1], expected[-1], tolerance(function, "exact"), name
        )
    except Refusal as mismatch:
        notes = [
            "help: please report this with the output of `cancho-gpu devices`;"
            " `--device cpu` still works"
        ]
        raise Refusal(
            "device-mismatch", f"{name} failed its self-check: {mismatch.message}", notes=notes
        ) from None


def strict_faults(target: Target, run: Runner) -> list[str]:
    """The ways in which the arithmetic that `run` does falls short of IEEE 754's."""
    function = builtin(_SOURCE.with_stem("strict_check")).function({}, target.configured("strict"))
    random = np.random.default_rng(0)
    edges = np.resize([0.0, -0.0, np.inf, -np.inf, np.nan, -1], (1, 64))
    x = np.vstack([random.normal(size=(3, 64)), edges, random.normal(size=(1, 64)) * 2.0**-127])
    inputs = [x.astype(np.float32), random.integers(-(2**31), 2**31, (1, 64), np.int32)]
    found, expected = np.zeros((2, len(_FAULTS), 64), np.float32)
    run(function, [*inputs, found], [])
    interpret(function, [*inputs, expected], {})
    expected[np.isnan(expected)] = np.nan
    is_wrong = (found.view(np.uint32) != expected.view(np.uint32)).any(axis=1)
    return list(dict.fromkeys(itertools.compress(_FAULTS, is_wrong)))


def require_strict(name: str, faults: Sequence[str]) -> None:
    """Refuses a device with such faults, or warns if they touch only subnormal numbers."""
    message = f"{name} {', and '.join(faults)}"
    if set(faults) - {FLUSHES_SUBNORMALS}:
        notes = ["help: `exact` math still works on it"]
        raise Refusal("device-mismatch", f"{message}, so it has no `strict` math", notes=notes)
    if faults:
        consequence = "so `strict` math gives other devices' bits only where none occurs"
        warnings.warn(f"{message}, {consequence}", stacklevel=1)
