"""A well-typed program gives exactly the interpreter's result on every back end."""

import functools
import math
import os
import re
import warnings
from unittest import mock

import numpy as np
from support.arrays import f64

import cancho_gpu as cg
from cancho_gpu import _native
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.lower.simd import ISAS
from cancho_gpu.runtime.calls.compiled import Compiled
from generated.batches import Batch, QuickCpu, QuickWebGpu, TooLongError
from generated.programs import make
from generated.recipes import Dice

__all__ = ["checker", "make"]

_EMULATORS = {  # with their targets, of which a program gets one
    "emu-cuda": ["nvidia-ada", "nvidia-ada", "nvidia-hopper", "nvidia-sm90a"],
    "emu-metal": ["apple-m-series"],
    "emu-hip": ["amd-cdna3", "amd-cdna3", "amd-rdna3"],
}
_WEBGPU = [name for name in cg.devices() if name == "webgpu"]
CPU_ISAS = [
    isa
    for isa in ISAS.values()
    if set(isa.features) <= set(_native.cpu_features()) and not isa.has_bf16_dot
]
_LONG_SHADER = 48_000  # bytes; WebGPU runs only one in twenty of the programs with a longer one
_GUARD = 256  # bytes on either side of each array, which must not change


class Trial:
    """A program, and how it is to be run."""

    def __init__(self, program, folder):
        self.program, self._folder, dice = program, folder, Dice(program.seed)
        has_f64 = bool(re.search(r"\bf64\b", str(program)))
        is_wide = has_f64 or needs_wide_atomics(program)  # Metal and WebGPU have neither
        self.emulators = [name for name in _EMULATORS if not (is_wide and name == "emu-metal")]
        self.devices = ["cpu", *self.emulators, *([] if is_wide else _WEBGPU)]
        # In a batch, an entry's name could not clash with a header's.
        self.is_alone = dice.chance(0.01) or program.has_awkward_name
        self.isa, self.tier = (
            dice.one(CPU_ISAS[0], dice.choice(CPU_ISAS)),
            dice.one("exact", "exact", "fast"),
        )
        self.order = dice.one("forward", "reverse", str(dice.getrandbits(16)), "")
        inputs = [tensor.name for tensor in program.tensors if tensor.mode == "in"]
        self.weights = [name for name in inputs if dice.chance(0.7)] if dice.chance(0.4) else []
        self.without = dice.one("", "f16,subgroups")
        self.targets = {name: dice.choice(targets) for name, targets in _EMULATORS.items()}
        self.longest_shader = math.inf if dice.chance(0.05) else _LONG_SHADER
        self.uses_a_file = bool(program.functions) and dice.chance(0.3)
        self.error = None

    @functools.cached_property
    def kernel(self):
        text, functions = self.program.text, self.program.functions
        if self.uses_a_file:
            library = self._folder / f"{self.program.seed}.chx"
            library.write_text(functions, encoding="utf-8")
            text = text.replace(functions, f'use "{library.name}"\n', 1)
        (path := self._folder / "program.chx").write_text(text, encoding="utf-8")
        with warnings.catch_warnings(action="ignore"):  # of unused constants, and the like
            return cg.load(path).specialize(**self.program.constants)

    def function(self, target):
        return self.kernel._entry(TARGETS[target])

    def settings(self, device):
        if device == "cpu":
            return f"{self.isa.name}, weights {self.weights}"
        if device == "webgpu":
            return f"{self.tier}, without [{self.without}]"
        return f"{self.tier}, {self.targets[device]}, order [{self.order}]"

    def run(self, call, arrays, weights=()):
        """The written tensors, after a call on copies of `arrays`."""
        tensors, copies = self.program.tensors, [_guarded(array) for array in arrays]
        passed = [
            (t, a) for t, (a, _) in zip(tensors, copies, strict=True) if t.name not in weights
        ]
        inputs = (array for tensor, array in passed if tensor.mode != "out")
        call(*inputs, out=[a for t, a in passed if t.mode == "out"], **self.program.values)
        assert all((guard == 0xA5).all() for _, guards in copies for guard in guards), "overrun"
        return {tensor.name: array for tensor, array in passed if tensor.mode != "in"}


def needs_wide_atomics(program):
    """Whether a `max` or `min` store combines into 64 bits."""
    wide = {tensor.name for tensor in program.tensors if tensor.dtype in ("i64", "u64", "f64")}
    return not wide.isdisjoint(re.findall(r"-> ([^\s\[]+)\[.* (?:max|min)$", program.text, re.M))


def _guarded(array):
    memory = np.full(array.nbytes + 2 * _GUARD, 0xA5, np.uint8)
    inside = memory[_GUARD:-_GUARD].view(array.dtype).reshape(array.shape)
    inside[...] = array
    return inside, (memory[:_GUARD], memory[-_GUARD:])


@functools.cache
def quick_webgpu(without):
    with mock.patch.dict(os.environ, CANCHO_GPU_WEBGPU_WITHOUT=without):
        return QuickWebGpu()


def checker(programs, folder):
    trials = {program.text: Trial(program, folder) for program in programs}
    batch = functools.cache(lambda name, target: Batch(name, target, folder))
    cpus = {isa: QuickCpu(isa, folder) for isa in CPU_ISAS}
    batched = {}
    for trial in trials.values():
        try:
            for name in () if trial.is_alone else trial.emulators:
                emulator = batch(name, target := trial.targets[name])
                emulator.owner = trial
                batched[trial, name] = Compiled(trial.function(target), emulator, trial.tier, {})
        except Exception as error:  # it is raised in its own turn
            trial.error = error

    def compiled(trial, device, weights):
        if trial.is_alone:
            tier = "exact" if device == "cpu" else trial.tier
            return trial.kernel.compile(device, math=tier, threads=1, weights=weights)
        if device == "cpu":
            return Compiled(trial.function("cpu"), cpus[trial.isa], "exact", weights)
        if device == "webgpu":
            gpu = quick_webgpu(trial.without)
            gpu.longest = trial.longest_shader
            return Compiled(trial.kernel._entry(gpu.target), gpu, trial.tier, {})
        batch(device, trial.targets[device]).select(trial)
        return batched[trial, device]

    def check(program):
        trial, arrays = trials[program.text], program.arrays()
        if trial.error:
            raise trial.error
        expected, agreed = trial.run(trial.kernel.interpret, arrays), []
        named = {tensor.name: array for tensor, array in zip(program.tensors, arrays, strict=True)}
        settings = {"CANCHO_GPU_EMU_ORDER": trial.order, "CANCHO_GPU_WEBGPU_WITHOUT": trial.without}
        with mock.patch.dict(os.environ, settings):
            for device in trial.devices:
                weights = {name: named[name] for name in trial.weights if device == "cpu"}
                try:
                    found = trial.run(compiled(trial, device, weights), arrays, weights)
                    _require_same(found, expected, device)
                    agreed.append(device)
                except TooLongError:
                    continue
                except Exception as error:
                    error.add_note(f"on {device}: {trial.settings(device)}")
                    raise
        return "agreed on " + ", ".join(agreed)

    return check


def _require_same(found, expected, device):
    for name, array in found.items():
        ours, theirs = array, expected[name]
        if ours.dtype.kind not in "iub":
            with np.errstate(invalid="ignore"):
                ours, theirs = f64(ours), f64(theirs)
        if (wrong := (ours != theirs) & ((ours == ours) | (theirs == theirs))).any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{name}{list(at)} is {ours[at]} on {device} and {theirs[at]} in the interpreter;"
                f" {wrong.sum()} of {wrong.size} elements differ"
            )
