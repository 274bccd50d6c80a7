"""The parts of an ES module that depend on its device: the kernels' code, and the weights' file."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from cancho_gpu import _native
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.emit import Emitted, emit_wgsl
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.ir.tile import Function
from cancho_gpu.lower.wgsl import POOLED, AdapterProfile
from cancho_gpu.lower.wgsl.codebooks import binds_codebooks
from cancho_gpu.runtime.devices import cache
from cancho_gpu.runtime.devices.device import Device, Gpu, Layouts
from cancho_gpu.runtime.devices.formulas import tensor_bytes
from cancho_gpu.runtime.devices.wasm.compiler import STATIC_BYTES, WasmCompiler, launcher_name
from cancho_gpu.runtime.devices.wasm.device import WasmBackEnd
from cancho_gpu.runtime.devices.webgpu.kernels import Windows, binding_types

Json = dict[str, object]

_MAX_WASM_BYTES = 1 << 30  # that a JavaScript engine must accept
_MAX_BINDINGS = 8  # of storage buffers, that every WebGPU device has


class WebBackEnd(ABC):
    """A device that JavaScript drives. `device` writes its code and lays its weights out."""

    script: ClassVar[str]  # in `js`
    facts: ClassVar[Json] = {}  # for the script
    device: Device

    @abstractmethod
    def describe(self, number: int, function: Function, code: Emitted) -> Json:
        """What the script needs to launch a kernel, besides its signature."""

    @abstractmethod
    def files(self, codes: Sequence[Emitted], digest: bytes, weights: bytes) -> dict[str, bytes]:
        """The files beside the script. It checks that the weights follow the `digest`."""


class OverWasm(WebBackEnd):
    """Kernels and weights in one `.wasm`."""

    script = "wasm.mjs"
    facts: ClassVar[Json] = {"staticBytes": STATIC_BYTES}

    def __init__(self) -> None:
        self._compiler = WasmCompiler()
        self.device = WasmBackEnd(_host_memory())

    def describe(self, number: int, function: Function, code: Emitted) -> Json:
        return {"launcher": launcher_name(number)}

    def files(self, codes: Sequence[Emitted], digest: bytes, weights: bytes) -> dict[str, bytes]:
        binary = self._compiler.module([code.source for code in codes])
        binary += _custom_section("weights", digest + weights)
        if len(binary) > _MAX_WASM_BYTES:
            message = f"the weights have {len(weights)} bytes, and a .wasm may have at most 1 GiB"
            raise Refusal("limit", message, notes=["help: pass the largest in each call instead"])
        return {"kernels.wasm": binary}


class OverWebGpu(WebBackEnd):
    """WGSL that every adapter can run, in the script itself."""

    script = "webgpu.mjs"

    def __init__(self) -> None:
        self.device = _AnyAdapter("webgpu", TARGETS["webgpu"], _host_memory(), cache.disk_cache())

    def describe(self, number: int, function: Function, code: Emitted) -> Json:
        windows = _windows(function, code)
        is_written = [tensor.is_written for tensor in function.tensors]
        is_written += [True] if code.scratch_bytes else []
        has_codebooks = binds_codebooks(function)
        return {
            "bindings": binding_types(windows, is_written, _AnyAdapter.profile, has_codebooks),
            "bindsCodebooks": has_codebooks,
            "pooled": [at for at, count in enumerate(windows) if count == POOLED],
            "source": code.source,
        }

    def files(self, codes: Sequence[Emitted], digest: bytes, weights: bytes) -> dict[str, bytes]:
        return {"weights.bin": digest + weights} if weights else {}


WEB_BACK_ENDS: dict[str, Callable[[], WebBackEnd]] = {"wasm": OverWasm, "webgpu": OverWebGpu}


class _AnyAdapter(Gpu):
    """Writes for the least that an adapter can be, which may even end its loops early."""

    profile = AdapterProfile(caps_loops=True)

    @property
    def identity(self) -> object:
        return "any adapter", self.profile

    def emit(self, function: Function, tier: str, layouts: Layouts) -> Emitted:
        write = functools.partial(emit_wgsl, function, self.profile)
        windows = _windows(function, code := write())
        return write(windows) if POOLED in windows else code


def _windows(function: Function, code: Emitted) -> Windows:
    """A binding for each tensor and any scratch. If too many, the smallest tensors share one."""
    windows = [1] * (len(function.tensors) + bool(code.scratch_bytes))
    spare = _MAX_BINDINGS - len(windows) - binds_codebooks(function) - 1  # for the loops' flag
    if spare < 0:
        sizes = [tensor_bytes(t.dtype, t.shape, None).interval[1] for t in function.tensors]
        for at in sorted(range(len(sizes)), key=sizes.__getitem__)[: 1 - spare]:
            windows[at] = POOLED
    return tuple(windows)


def _host_memory() -> _native.Device:
    return _native.cpu_device(1, [], cache.disk_cache())


def _custom_section(name: str, payload: bytes) -> bytes:
    contents = _leb128(len(name)) + name.encode() + payload
    return b"\0" + _leb128(len(contents)) + contents


def _leb128(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 | 128]) + _leb128(number >> 7)
