"""`emu-cuda`, `emu-hip` and `emu-metal`: the emitted text, run as host C++ on fibers."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cancho_gpu import _native
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.emit import Emitted, emit, without_machine_code
from cancho_gpu.ir.index import Index
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.ir.tile import Function
from cancho_gpu.runtime.devices.cache import cache_folder
from cancho_gpu.runtime.devices.device import Gpu, Layouts
from cancho_gpu.runtime.devices.formulas import words_of
from cancho_gpu.runtime.devices.names import device_name
from cancho_gpu.runtime.devices.toolchain import cxx_compiler

HEADERS = Path(__file__).parent

_STACK_BYTES = (256 << 10) + 64 * 5  # as in block.h
_FLAGS = ("-x", "c++", "-std=gnu++17", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics")


def host_command(compiler: list[str]) -> list[str]:
    """The command that compiles a `host_source`. An `-O` option in `compiler` is respected."""
    flags = [*_FLAGS, f"-I{HEADERS}"]
    if not any(word.startswith("-O") for word in compiler):
        flags.append("-O1")
    if "fma" in _native.cpu_features():  # the C library's fused multiply-add is slow
        flags.append("-mfma")
    if Path(compiler[0]).name.startswith("clang++"):
        flags.append("-nostdlib++")  # nothing uses it, and linking it takes a fifth of the time
    return [*compiler, *flags]


def host_source(
    language: str,
    code: Emitted,
    tensors: int,
    *,
    takes_dyn: bool,
    wave: int = 32,
    tensor_maps: Sequence[str] = (),
) -> str:
    """The headers, the kernel's own text, and a function that launches it.

    `tensor_maps` are the C++ expressions for those, over `tensors` and the `words` of `Dyn`.
    """
    lines = [(HEADERS / "block.h").read_text()]
    source = without_machine_code(code.source, language)
    if "cancho_line_" in source:
        lines.append((HEADERS / "lines.h").read_text())
    if language != "metal":
        declared = re.search(
            r"^(extern )?__shared__ .* shared\[(\d*)\];", code.source, re.MULTILINE
        )
        shared = "shared, sizeof shared" if declared else "nullptr, 0"
        dynamic = ""
        if code.shared_bytes:
            dynamic = f"__shared__ __align__(1024) char shared[{code.shared_bytes}];"
        lines += [f"// {_digest('cuda_or_hip.h')}", (HEADERS / f"{language}.h").read_text()]
        if "await_previous_kernel" in source or "wgmma" in source:
            lines += [f"// {_digest('tensor_map.h')}", (HEADERS / "hopper.h").read_text()]
        lines += [f'#line 1 "kernel.{"cu" if language == "cuda" else "hip"}"', source, dynamic]
    else:
        declared = re.search(r"THREADGROUP_MEMORY\(shared, (\d+)\);", code.source)
        shared = f"cancho_emulator::threadgroup_bytes, {declared[1] if declared else 0}"
        lines += [f"// {_digest('metal_stdlib')}", '#line 1 "kernel.metal"', source]
    facts = f"{tensors}, {str(takes_dyn).lower()}, {code.threads}, {shared}, {code.scratch_bytes}"
    facts += f", {wave}"
    if tensor_maps:
        maps = "".join(f" maps[{n}] = {text};" for n, text in enumerate(tensor_maps))
        facts += (
            f", {len(tensor_maps)}, [](void* const* tensors, const int* words, void* place) {{"
            f" TensorMap* const maps = (TensorMap*)place;{maps} }}"
        )
    return "\n".join([*lines, f"CANCHO_LAUNCH({code.name}, {facts})", ""])


def _tensor_map(function: Function, at: int, box: Sequence[int]) -> str:
    """The C++ that makes a tensor map, as the driver would before a launch."""

    def extent(dim: Index) -> str:
        return dim.fold(
            constant=lambda n: f"{n}LL",
            variable=lambda size: f"(long long)words[{words_of(function.dyn).index(size)}]",
            total=lambda terms, offset: (
                f"({' + '.join(f'{x} * {k}' for x, k in terms)} + {offset})"
            ),
            apply=lambda op, a, b: f"cancho_emulator::index_{op}({a}, {b})",
        )

    extents = ", ".join(map(extent, function.tensors[at].shape_in_halfwords))
    return (
        f"cancho_emulator::describe(tensors[{at}], {{{extents}}}, {{{', '.join(map(str, box))}}})"
    )


def _digest(header: str) -> str:
    """A header's digest, which puts it into the cache's key though it is only included."""
    return hashlib.sha256((HEADERS / header).read_bytes()).hexdigest()


class Emulator(Gpu):
    """A GPU that the CPU stands in for. Only Clang can check Metal's address spaces."""

    is_emulator = True

    def __init__(self, kind: str, target: str, threads: int | None, ordinal: int = 0) -> None:
        self._compiler = cxx_compiler(prefer_clang=kind == "emu-metal")
        disk = _native.DiskCache(cache_folder())
        count = threads or _native.usable_threads("/")
        native = _native.emulated_device(count, host_command(self._compiler), disk)
        super().__init__(device_name(kind, ordinal), TARGETS[target], native, disk)

    @functools.cached_property
    def _misses_address_spaces(self) -> bool:
        if self.target.language != "metal":
            return False
        version = subprocess.run([*self._compiler, "--version"], capture_output=True, check=False)
        return b"clang" not in version.stdout

    @property
    def description(self) -> str:
        text = f"emulated on the CPU, {self.native.description}"
        if self._misses_address_spaces:
            return f"{text}; address spaces are not checked without Clang"
        return text

    @property
    def identity(self) -> object:
        return self.target, "with print and assert"  # which the real GPU's text must not have

    def emit(self, function: Function, tier: str, layouts: Layouts) -> Emitted:
        return emit(function, tier, debugs=True)

    def load(self, function: Function, code: Emitted, layouts: Layouts) -> _native.Pipeline:
        order = os.environ.get("CANCHO_GPU_EMU_ORDER", "")
        if not re.fullmatch(r"forward|reverse|\d*", order):
            raise Refusal(
                "usage", f"CANCHO_GPU_EMU_ORDER is `forward`, `reverse` or a seed, not `{order}`"
            )
        source = self.host_program(function, code)
        memory = code.threads * _STACK_BYTES + code.scratch_bytes
        return super().load(function, replace(code, source=source, scratch_bytes=memory), layouts)

    def host_program(self, function: Function, code: Emitted) -> str:
        """The C++ that runs the emitted text on the host."""
        return host_source(
            self.target.language,
            code,
            len(function.tensors),
            takes_dyn=bool(function.dyn),
            wave=self.target.wave,
            tensor_maps=[_tensor_map(function, at, box) for at, box in code.tensor_maps],
        )
