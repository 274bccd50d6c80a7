"""The device `wasm`."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable

from cancho_gpu import _native
from cancho_gpu.diagnostics import listed
from cancho_gpu.emit import Emitted, emit
from cancho_gpu.ir.index import index
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.ir.tile import Function
from cancho_gpu.ir.types import DType, Shape
from cancho_gpu.lower.layouts import Interleaved
from cancho_gpu.lower.simd import weight_layout
from cancho_gpu.lower.simd.isa import SIMD128
from cancho_gpu.runtime.devices import cache, formulas
from cancho_gpu.runtime.devices.device import Device, Layouts
from cancho_gpu.runtime.devices.wasm.compiler import WasmCompiler
from cancho_gpu.runtime.devices.wasm.host import (
    MAX_TENSOR_BYTES,
    MEMORY_BYTES,
    WasmHost,
    out_of_memory,
)


class WasmBackEnd(Device):
    """Code and layouts for WebAssembly, which is a CPU with four lanes and 32-bit addresses."""

    def __init__(self, native: _native.Device) -> None:
        super().__init__("wasm", TARGETS["cpu"], native, cache.disk_cache())

    @property
    def memory_bytes(self) -> int:
        return min(super().memory_bytes, MEMORY_BYTES)

    @property
    def identity(self) -> object:
        return SIMD128

    def emit(self, function: Function, tier: str, layouts: Layouts) -> Emitted:
        return emit(function, tier, isa=SIMD128, weights=layouts)

    def weight_layout(self, dtype: DType, shape: Shape) -> Interleaved | None:
        return weight_layout(SIMD128, dtype, shape)

    def require_room(self, tensors: Iterable[tuple[str, DType, Shape]]) -> None:
        total = 0
        for name, dtype, shape in tensors:
            size = formulas.tensor_bytes(dtype, [*map(index, shape or (1,))], None).offset
            total += size
            if size > MAX_TENSOR_BYTES or total > MEMORY_BYTES:
                what = f"`{name}`" if name else "a result"
                raise out_of_memory(f"{what}, which is {dtype}{listed(shape)}")


class Wasm(WasmBackEnd):
    """One thread of `wasmtime`. C++ validates each launch, and calls back into Python to run it."""

    dlpack_type = None

    def __init__(self, compiler: WasmCompiler, host: WasmHost) -> None:
        self._compiler, self._host = compiler, host
        description = f"{SIMD128.name}, wasmtime {importlib.metadata.version('wasmtime')}"
        super().__init__(_native.hosted_device(host, description, 0))

    @property
    def details(self) -> dict[str, str]:
        return {"threads": "1", "compiler": f"Zig {self._compiler.version}"}

    def load(self, function: Function, code: Emitted, layouts: Layouts) -> _native.Pipeline:
        kernel = self._host.load(code, self._compiler.module([code.source]))
        return _native.hosted_pipeline(kernel, formulas.signature(function, code, layouts))
