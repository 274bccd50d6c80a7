"""WebAssembly with 128-bit SIMD, compiled by the `ziglang` package and run by `wasmtime`."""

from __future__ import annotations

import importlib.util

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.wasm.compiler import HOW_TO_GET_IT, WasmCompiler
from cancho_gpu.runtime.devices.wasm.device import Wasm
from cancho_gpu.runtime.devices.wasm.host import WasmHost

# A tensor may go to any device of its name, however that was opened, so all have one memory.
_HOST = WasmHost()


def wasm(_threads: int | None) -> Device:
    if not importlib.util.find_spec("wasmtime"):
        raise Refusal("device", "wasm needs the `wasmtime` package", notes=[HOW_TO_GET_IT])
    return Wasm(WasmCompiler(), _HOST)
