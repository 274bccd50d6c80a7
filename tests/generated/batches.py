"""Devices that compile quickly: unoptimised, uncached, and for an emulator many kernels at once."""

import ctypes
import functools
import math
import os
import re
import tempfile
import threading

from cancho_gpu import _native
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.runtime.devices import formulas
from cancho_gpu.runtime.devices.cpu import Cpu, compiler_flags
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.emulator import HEADERS, Emulator, host_command
from cancho_gpu.runtime.devices.toolchain import c_compiler, cxx_compiler
from cancho_gpu.runtime.devices.webgpu.adapters import find_adapter
from cancho_gpu.runtime.devices.webgpu.device import WebGpu

_ADDRESS = "CANCHO_TEST_BATCH"  # holds the address of the function that launches a batch's kernels
_PARAMETERS = "void* const* t, const void* d, long long a, long long b, char* m, const long long* g"
_EXPORTED = '__attribute__((visibility("default"))) const char* cancho_launch'
_STUB = f"""char* getenv(const char*);
unsigned long long strtoull(const char*, char**, int);
{_EXPORTED}({_PARAMETERS}) {{
    unsigned long long address = strtoull(getenv("{_ADDRESS}"), 0, 10);
    return ((const char* (*)(int, {_PARAMETERS}))address)(%d, t, d, a, b, m, g);
}}
"""
_DESCRIBE = """#undef CANCHO_LAUNCH
#define CANCHO_LAUNCH(ENTRY, ...) static cancho_emulator::Kernel cancho_facts() \\
    { return {[] { cancho_emulator::call(ENTRY); }, __VA_ARGS__}; }
"""
_DISPATCH = f"""static const char* cancho_dispatch(int chosen, {_PARAMETERS}) {{
    cancho_emulator::Kernel (*const all[])() = {{%s}};
    return cancho_emulator::launch(all[chosen](), t, d, a, b, m, g);
}}
extern "C" {_EXPORTED}({_PARAMETERS}) {{ return nullptr; }}
extern "C" int setenv(const char*, const char*, int);
__attribute__((constructor)) static void cancho_announce() {{
    char text[32];
    __builtin_snprintf(text, sizeof text, "%%llu", (unsigned long long)cancho_dispatch);
    setenv("{_ADDRESS}", text, 1);
}}
"""


class QuickCpu(Cpu):
    def __init__(self, isa, folder, threads=1):
        self.isa, self.threads, disk = isa, threads, _native.DiskCache(folder)
        command = [*c_compiler(), *compiler_flags(isa), "-O0", "-pipe"]
        native = _native.cpu_device(threads, command, disk)
        Device.__init__(self, "cpu", Cpu(1).target, native, disk)

    def pipeline(self, function, tier, layouts):
        try:
            return self.load(function, self.emit(function, tier, layouts), layouts)
        except Refusal as refusal:
            if "internal compiler error" not in refusal.message:
                raise
        # GCC 12 fails on some AVX-512 conversions at -O0, which the product never uses.
        return Cpu(1, self.isa).pipeline(function, tier, layouts)


class TooLongError(Exception):
    pass


class QuickWebGpu(WebGpu):
    """It declines a shader of over `longest` bytes: Mesa's time grows with the square of that."""

    def __init__(self):
        super().__init__(find_adapter())
        self.longest = math.inf

    def pipeline(self, function, tier, layouts):
        code = self.emit(function, tier, layouts)
        if len(code.source) > self.longest:
            raise TooLongError
        return self.load(function, code, layouts)


@functools.cache
def _stub_folder():
    return tempfile.TemporaryDirectory()


class Batch(Emulator):
    """An emulator that compiles all its kernels as one library, each unchanged in a namespace.

    A pipeline is a stub that calls the kernel of its number, so it can be made before the library
    is. All batches share the stubs. Make the pipelines first, each after setting `owner`, and then
    call `select` before running an owner's.
    """

    def __init__(self, name, target, folder):
        super().__init__(name, target, 1)
        (folder / "metal_stdlib").write_text("")  # the real one is given once, for all kernels
        command = host_command([*cxx_compiler(prefer_clang=True), f"-I{folder}", "-O0"])
        self._builder = _native.emulated_device(1, command, _native.DiskCache(folder))
        stubs = _native.DiskCache(_stub_folder().name)
        self.native = _native.emulated_device(1, [*c_compiler(), "-pipe"], stubs)
        self.owner, self._numbering = None, threading.Lock()
        self._numbers, self._texts, self._owned, self._refusals = {}, {}, {}, {}

    def pipeline(self, function, tier, layouts):
        code = self.emit(function, tier, layouts)
        self._signature = formulas.signature(function, code, layouts)
        return self.load(function, code, layouts)

    def host_program(self, function, code):
        text = super().host_program(function, code).partition('#line 1 "kernel')[2]
        with self._numbering:  # a plan's kernels come on several threads
            number = self._numbers.setdefault(text, len(self._numbers))
        self._owned.setdefault(self.owner, []).append(number)
        self._texts[number] = (
            f"#define {code.name} {code.name}_{number}\n"  # entries have C linkage
            f'namespace batch{number} {{\n#line 1 "batch{number}{text}}}\n#undef {code.name}'
        )
        return _STUB % number

    def select(self, owner):
        """Points the stubs at this batch. Refuses if one of the owner's kernels did not compile."""
        os.environ[_ADDRESS] = self._address
        for number in self._owned.get(owner, ()):
            if number in self._refusals:
                raise self._refusals[number]

    @functools.cached_property
    def _address(self):
        """Builds and loads the library. A kernel that does not compile is left out of it."""
        while True:
            try:
                self._library = self._builder.compile(self._source(), self._signature)
                break
            except Refusal as refusal:
                culprit = re.search(r"batch(\d+)\.\w+:\d+:\d+: ", refusal.message)
                if not culprit:
                    raise
                del self._texts[int(culprit[1])]
                self._refusals[int(culprit[1])] = refusal
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        return getenv(_ADDRESS.encode()).decode()

    def _source(self):
        own = "metal_stdlib" if self.target.language == "metal" else f"{self.target.language}.h"
        names = ["block.h", "lines.h", own, *["hopper.h"] * (self.target.name == "nvidia-sm90a")]
        headers = [(HEADERS / name).read_text() for name in names]
        numbers = self._numbers.values()
        table = (f"batch{n}::cancho_facts" if n in self._texts else "0" for n in numbers)
        return "\n".join([*headers, _DESCRIBE, *self._texts.values(), _DISPATCH % ", ".join(table)])
