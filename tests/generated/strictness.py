"""In `strict` math a program gives the same bits on every back end, and under any thread count.

Unlike those of `agreement`, these programs round wherever they can: they sum any values at all,
and show every bit of each function, zero and NaN. Metal and WebGPU have software f64.
"""

import contextvars
import functools
import os
from unittest import mock

import numpy as np

import cancho_gpu as cg
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.runtime.calls.compiled import Compiled
from generated import programs
from generated.agreement import CPU_ISAS, Trial, needs_wide_atomics, quick_webgpu
from generated.batches import Batch, QuickCpu, TooLongError
from generated.values import UNTAMED, is_real

OTHERS = [name for name in ("webgpu", "wasm") if name in cg.devices()]


def make(recipe):
    context = contextvars.copy_context()
    context.run(UNTAMED.set, True)
    return context.run(programs.make, recipe)


class _StrictTrial(Trial):
    def __init__(self, program, folder):
        super().__init__(program, folder)
        unable = ("emu-metal", "webgpu") if needs_wide_atomics(program) else ()
        self.tier, self.emulators = "strict", [name for name in self.targets if name not in unable]
        self.devices = ["cpu", *self.emulators, *(name for name in OTHERS if name not in unable)]

    def on(self, device, target, weights=None):
        function = self.kernel._entry(target.configured("strict", "software"))
        return Compiled(function, device, "strict", weights or {})

    def rough_arrays(self):
        """The program's inputs, with every bit of its floats in use."""
        random, arrays = np.random.default_rng(self.program.seed), self.program.arrays()
        for tensor, array in zip(self.program.tensors, arrays, strict=True):
            if is_real(tensor.dtype) and tensor.fill == "small":
                array[...] = random.normal(0, 2, array.shape)
        return arrays


def checker(cases, folder):
    trials = {program.text: _StrictTrial(program, folder) for program in cases}
    batch = functools.cache(lambda name, target: Batch(name, target, folder))
    cpu = functools.cache(lambda isa, threads: QuickCpu(isa, folder, threads))
    batched = {}
    for trial in trials.values():
        try:
            for name in () if trial.is_alone else trial.emulators:
                emulator = batch(name, trial.targets[name])
                emulator.owner = trial
                batched[trial, name] = trial.on(emulator, emulator.target)
        except Exception as error:  # it is raised in its own turn
            trial.error = error

    def compiled(trial, device, weights):
        if device == "cpu":
            return trial.on(cpu(trial.isa, 2 + trial.program.seed % 6), TARGETS["cpu"], weights)
        if trial.is_alone or device == "wasm":
            return trial.kernel.compile(device, math="strict", f64="software")
        if device == "webgpu":
            gpu = quick_webgpu(trial.without)
            gpu.longest = 2 * trial.longest_shader  # much of it is functions, which come once
            return trial.on(gpu, gpu.target)
        batch(device, trial.targets[device]).select(trial)
        return batched[trial, device]

    def check(program):
        trial = trials[program.text]
        if trial.error:
            raise trial.error
        arrays, agreed = trial.rough_arrays(), []
        expected = trial.run(trial.on(cpu(CPU_ISAS[-1], 1), TARGETS["cpu"]), arrays)
        named = {tensor.name: array for tensor, array in zip(program.tensors, arrays, strict=True)}
        settings = {"CANCHO_GPU_EMU_ORDER": trial.order, "CANCHO_GPU_WEBGPU_WITHOUT": trial.without}
        with mock.patch.dict(os.environ, settings):
            for device in trial.devices:
                weights = {name: named[name] for name in trial.weights if device == "cpu"}
                try:
                    found = trial.run(compiled(trial, device, weights), arrays, weights)
                except TooLongError:
                    continue
                for name, array in found.items():
                    _require_same_bits(array, expected[name], f"`{name}` on {device}")
                agreed.append(device)
        return "agreed on " + ", ".join(agreed)

    return check


def _require_same_bits(found, expected, what):
    ours, theirs = (array.view(f"u{array.itemsize}") for array in (found, expected))
    if (wrong := ours != theirs).any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{what} has {found[at]} ({ours[at]:#x}) at {list(at)}, and portable C on one thread"
            f" {expected[at]} ({theirs[at]:#x}); {wrong.sum()} of {wrong.size} elements differ"
        )
