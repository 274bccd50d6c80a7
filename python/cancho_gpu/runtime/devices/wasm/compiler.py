"""Compiles kernels' C into one WebAssembly module, with the `ziglang` package."""

from __future__ import annotations

import base64
import importlib.metadata
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.drafts import draft_folder
from cancho_gpu.emit.c import LAUNCHER
from cancho_gpu.runtime.devices.cache import cache_folder, disk_cache
from cancho_gpu.runtime.devices.toolchain import zig_program

HOW_TO_GET_IT = "help: pip install 'cancho-gpu[wasm]'"
PAGE_BYTES = 64 << 10
STACK_BYTES = 1 << 20  # at the start of the memory, so that an overflow traps
STATIC_BYTES = 2 << 20  # the stack, and then the module's constants; the rest is for tensors

_FLAGS = [
    *("-mcpu=generic+simd128", "-std=gnu11", "-O2", "-g0", "-s", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-fno-builtin"),
    *("-Wl,--no-entry", "-Wl,--import-memory", "-Wl,--export=__heap_base"),
    *(f"-Wl,-z,stack-size={STACK_BYTES}", f"-Wl,--initial-memory={STATIC_BYTES}"),
]
_BARE = ["-target", "wasm32-freestanding", "-nostdlib"]
_WITH_LIBC = ["-target", "wasm32-wasi", "-mexec-model=reactor"]
_MAX_LOG = 2000


def launcher_name(number: int) -> str:
    """The export that runs a range of the instances of a module's kernel."""
    return f"_launch{number}"  # no kernel's own name starts so


class WasmCompiler:
    """Zig's C compiler. Its modules import their memory as `env.memory`, and nothing else."""

    def __init__(self) -> None:
        if not (program := zig_program()):
            raise Refusal("device", "wasm needs the `ziglang` package", notes=[HOW_TO_GET_IT])
        self._program, self._disk = program, disk_cache()
        self.version = importlib.metadata.version("ziglang")

    def module(self, sources: Sequence[str]) -> bytes:
        """The module of some kernels, from the disk cache if it is there."""
        key = ascii((self.version, _FLAGS, *sources))
        if found := self._disk.find(key):
            return base64.b64decode(found)
        try:
            with draft_folder(cache_folder()) as folder:
                binary = self._compile(sources, folder)
        except OSError as error:
            raise Refusal("io", f"cannot compile for wasm in {cache_folder()}: {error}") from None
        self._disk.keep(key, base64.b64encode(binary).decode())
        return binary

    def _compile(self, sources: Sequence[str], folder: Path) -> bytes:
        words = [*_FLAGS, "-o", "kernels.wasm"]
        # A linker needs some input, even for a program that launches nothing.
        for number, source in enumerate(sources or [""]):
            name = launcher_name(number)
            (folder / f"{name}.c").write_text(f"#define {LAUNCHER} {name}\n{source}", "utf-8")
            words += [f"{name}.c", f"-Wl,--export={name}"] if source else [f"{name}.c"]
        # Few kernels need the C library, and Zig takes most of a minute to build it, once.
        done = self._run([*_BARE, *words], folder)
        if "undefined symbol" in done.stderr:
            done = self._run([*_WITH_LIBC, *words], folder)
        if done.returncode:
            raise Refusal("compiler", f"Zig {self.version} failed:\n{done.stderr[:_MAX_LOG]}")
        return (folder / "kernels.wasm").read_bytes()

    def _run(self, words: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self._program, "cc", *words],
            cwd=folder,
            env={**os.environ, "ZIG_LOCAL_CACHE_DIR": str(folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
