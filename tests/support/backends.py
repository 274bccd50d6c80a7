"""The ways in which a conformance test's kernel is run."""

import copy
import math
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cancho_gpu as cg
from cancho_gpu import _native
from cancho_gpu.emit import emit
from cancho_gpu.ir.index import Var
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.ir.tile_plan import PlanFunction
from cancho_gpu.lower.simd import ISAS, weight_layout
from cancho_gpu.runtime.arguments import Arguments, dyn_words, one_or_tuple
from cancho_gpu.runtime.devices.cpu import compiler_flags
from cancho_gpu.runtime.devices.registry import DEVICES, open_device
from cancho_gpu.runtime.devices.repacking import repacked
from cancho_gpu.runtime.devices.toolchain import cxx_compiler
from support.nvrtc import compile_cuda
from support.tools import missing, tool

EMULATORS = ["emu-cuda", "emu-metal", "emu-hip"]
GPUS = [*EMULATORS, *(name for name in ("webgpu", "cuda", "hip", "metal") if name in cg.devices())]
# A whole model is slow on each, and these two have model tests of their own.
FOR_MODELS = [
    pytest.param(name, marks=pytest.mark.long if name in ("emu-hip", "webgpu") else ())
    for name in GPUS
]
ALWAYS = ["interpreter", "cpu", *GPUS]
WEBGPUS = ["webgpu", "webgpu-bare"]  # with the adapter's optional features, and without them
WITHOUT_F64 = ["emu-metal", "metal", *WEBGPUS]
ROTATED = ["avx2", "portable", "clang", "neon"]
_ARM = {"neon": ISAS["neon-dot"], "neon-i8mm": ISAS["neon-i8mm"]}  # under QEMU
# The first is `emu-cuda` as that target. They have tests of their own, in `gpu` and `web`.
IN_LONG_RUNS = ["emu-sm90a", "wasm"]


def require_device(name):
    if name == "webgpu" and name not in GPUS:
        missing("`wgpu`, or an adapter for it")
    if name == "wasm" and name not in cg.devices():
        missing("`wasmtime` or `ziglang`")
    return name


def compile_without_optimising(device, config, monkeypatch):
    """Halves an emulator's compile time, for tests of tiny kernels. `--long` still optimises."""
    if device.startswith("emu-") and not config.getoption("--long"):
        compiler = cxx_compiler(prefer_clang=device == "emu-metal")
        monkeypatch.setenv("CXX", shlex.join([*compiler, "-O0"]))


def for_neon(packed):
    layout = weight_layout(ISAS["neon"], packed._type, ())
    words = repacked(packed, layout)
    words = np.pad(words, [(0, -len(words) % layout.rows), (0, 0)])
    return np.ascontiguousarray(words.reshape(-1, layout.rows, words.shape[1]).swapaxes(1, 2))


class Backend:
    def __init__(self, name, monkeypatch, folder):
        self.name, self._folder, self._monkeypatch = require_device(name), folder, monkeypatch
        if name == "clang":
            monkeypatch.setenv("CC", tool("clang"))
        elif name == "webgpu-bare":
            self.name = "webgpu"
            monkeypatch.setenv("CANCHO_GPU_WEBGPU_WITHOUT", "f16,subgroups")
        elif name == "emu-sm90a":
            self.name = "emu-cuda"
            monkeypatch.setenv("CANCHO_GPU_TARGET", "nvidia-sm90a")
        elif name in ("avx2", "portable"):
            if not set(ISAS[name].features) <= set(_native.cpu_features()):
                pytest.skip(f"this processor has no {name}")
            monkeypatch.setenv("CANCHO_GPU_ISA", name)

    def __call__(self, text, *, math="exact", weights=None, **constants):
        """The kernel as a function. `weights` must be its last inputs."""
        kernel, weights = cg.parse(text).specialize(**constants), weights or {}
        if self.name == "emu-cuda" and sys.platform == "linux":  # NVRTC is not made for macOS
            emulator = open_device(self.name)  # which keeps the text, so it is lowered only once
            entry = kernel._entry(emulator.target)
            is_plan = isinstance(entry, PlanFunction)
            for function in [call.function for call in entry.calls] if is_plan else [entry]:
                source = emulator.code(function, math, {}).source
                compile_cuda(source, "sm_90a" if emulator.target.has_warpgroups else "sm_89")
        if self.name == "emu-metal" and sys.platform == "darwin":
            words = [
                "xcrun",
                "metal",
                "-x",
                "metal",
                "-fno-fast-math",
                "-c",
                "-",
                "-o",
                self._folder / "kernel.air",
            ]
            subprocess.run(
                words, input=kernel.emit("apple-m-series", math=math).source, text=True, check=True
            )
        if self.name == "interpreter":
            run = kernel.interpret
        elif self.name in _ARM:
            run = self._under_qemu(kernel._function(TARGETS["cpu"]), math)
        else:
            device = self.name if self.name in DEVICES else "cpu"
            run = kernel.compile(device, math=math, weights=weights)
            return self._in_two_orders(run) if device.startswith("emu-") else run
        return lambda *arrays, **values: run(*arrays, *weights.values(), **values)

    def _in_two_orders(self, run):
        """Threads take their turns in reverse and then shuffled, which must change no bit."""

        def twice(*arrays, **values):
            self._monkeypatch.setenv("CANCHO_GPU_EMU_ORDER", "reverse")
            copies = [copy.copy(a) if math.prod(a.shape) < 2**30 else a for a in arrays]
            first = run(*copies, **copy.deepcopy(values))
            self._monkeypatch.setenv("CANCHO_GPU_EMU_ORDER", "7")
            second = run(*arrays, **values)
            for pair in zip(
                *(r if isinstance(r, tuple) else (r,) for r in (first, second)), strict=True
            ):
                assert pair[0].tobytes() == pair[1].tobytes()
            return second

        return twice

    def _under_qemu(self, function, tier):
        code, program = emit(function, tier, isa=_ARM[self.name]), self._folder / function.name
        (source := self._folder / "kernel.c").write_text(code.source)
        flags = [
            *compiler_flags(_ARM[self.name]),
            "-static",
            "-ffp-contract=off",
            "-fwrapv",
            "-fno-strict-aliasing",
            "-w",
        ]
        driver = Path(__file__).with_name("run_kernel.c")
        subprocess.run(
            [tool("aarch64-linux-gnu-gcc"), *flags, source, driver, "-o", program, "-lm"],
            check=True,
        )

        def run(*arrays, out=None, **values):
            call, values = Arguments(function).bind(arrays, out, values)
            sizes = {v: values[v.name] for v in function.dyn if isinstance(v, Var)}
            words = (struct.pack("i", word) for word in dyn_words(function.dyn, values))
            call.arrays = [for_neon(a) if isinstance(a, cg.Packed) else a for a in call.arrays]
            blocks = [*(array.tobytes() for array in call.arrays), b"".join(words)]
            instances = math.prod(extent.evaluate(sizes) for extent in function.launch_grid)
            data = struct.pack("3q", instances, code.scratch_bytes, len(blocks))
            data += b"".join(struct.pack("q", len(block)) + block for block in blocks)
            done = subprocess.run(
                [tool("qemu-aarch64"), program], input=data, capture_output=True, check=True
            )
            start = 0
            for tensor, array in zip(function.tensors, call.arrays, strict=True):
                if tensor.is_written:
                    array.reshape(-1)[:] = np.frombuffer(
                        done.stdout, array.dtype, array.size, start
                    )
                start += array.nbytes
            return one_or_tuple(call.finish())

        return run
