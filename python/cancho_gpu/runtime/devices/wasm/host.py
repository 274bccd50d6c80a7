"""Runs modules in `wasmtime`. They share one memory, which holds every buffer of the device."""

from __future__ import annotations

import functools
import importlib
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.emit import Emitted
from cancho_gpu.ir.types import HostArray
from cancho_gpu.runtime.devices.wasm.compiler import (
    PAGE_BYTES,
    STACK_BYTES,
    STATIC_BYTES,
    launcher_name,
)
from cancho_gpu.runtime.devices.wasm.heap import Heap

# Clang takes it that no address is within a page of wrapping, and that no object has 2 GiB.
MEMORY_BYTES = 2**32 - PAGE_BYTES - STATIC_BYTES
MAX_TENSOR_BYTES = 2**31 - 1


class WasmKernel(NamedTuple):
    """An instance of one kernel's module."""

    code: Emitted
    launcher: Any
    constants: HostArray  # every module has its own at one address, so a launch puts them back


class WasmBuffer:
    """Zeroed bytes in the memory. `block` has their addresses, and changes when it grows."""

    block = range(0)

    def __init__(self, host: WasmHost, size: int) -> None:
        self._host = host
        self.block = host.zeroed_block(size)

    def __del__(self) -> None:
        if self.block:
            self._host.heap.release(self.block)

    def grow(self, size: int) -> None:
        with self._host.lock:
            if size > len(self.block):
                larger = WasmBuffer(self._host, size)
                larger.write(0, self._bytes().data)
                self.block, larger.block = larger.block, self.block

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self._host.lock:
            self._bytes()[offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    def read(self, offset: int, target: memoryview) -> None:
        with self._host.lock:
            target[:] = self._bytes()[offset : offset + len(target)].data

    def _bytes(self) -> HostArray:
        return self._host.memory[self.block.start : self.block.stop]


# A kernel, its buffers, the bytes that it uses of each, its run-time values, and its instances.
Launch = tuple[WasmKernel, list[WasmBuffer], list[int], list[int], int]


class _Wasmtime:
    """The package, a store, and the memory in that."""

    def __init__(self) -> None:
        self.api = api = importlib.import_module("wasmtime")
        config = api.Config()
        config.parallel_compilation = False  # a pool of threads would not survive a fork
        self.engine = api.Engine(config)
        self.store = api.Store(self.engine)
        self.store.set_limits(instances=2**31, tables=2**31)
        pages = api.Limits(STATIC_BYTES // PAGE_BYTES, None)
        self.memory = api.Memory(self.store, api.MemoryType(pages))


class WasmHost:
    """What the C++ device calls. It starts `wasmtime` on first use, so that listing it is cheap."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a store is for one thread at a time
        self.heap = Heap(STATIC_BYTES, STATIC_BYTES + MEMORY_BYTES)
        self.memory: HostArray = np.empty(0, np.uint8)
        self._untouched = STATIC_BYTES  # from this address on, the memory is still zeros

    @functools.cached_property
    def _wasmtime(self) -> _Wasmtime:
        return _Wasmtime()

    def allocate(self, size: int) -> WasmBuffer:
        return WasmBuffer(self, size)

    def record(self) -> WasmHost:
        return self  # a replay keeps nothing of its own

    def zeroed_block(self, size: int) -> range:
        with self.lock:
            if size > MAX_TENSOR_BYTES or (block := self.heap.allocate(size)) is None:
                raise out_of_memory(f"a buffer of {size} bytes")
            self._reach(block.stop)
            self.memory[block.start : min(block.stop, self._untouched)] = 0
            self._untouched = max(self._untouched, block.stop)
            return block

    def _reach(self, address: int) -> None:
        """Grows the memory to at least `address` bytes."""
        if address > len(self.memory):
            store, memory = self._wasmtime.store, self._wasmtime.memory
            memory.grow(store, -(-address // PAGE_BYTES) - memory.size(store))
            self.memory = np.frombuffer(memory.get_buffer_ptr(store), np.uint8)

    def load(self, code: Emitted, binary: bytes) -> WasmKernel:
        with self.lock:
            self._reach(STATIC_BYTES)
        api, store = self._wasmtime.api, self._wasmtime.store
        module = api.Module(self._wasmtime.engine, binary)
        with self.lock:
            exports = api.Instance(store, module, [self._wasmtime.memory]).exports(store)
            constants = self.memory[STACK_BYTES : exports["__heap_base"].value(store)].copy()
            return WasmKernel(code, exports[launcher_name(0)], constants)

    def run(self, launches: Sequence[Launch]) -> None:
        launches = [launch for launch in launches if launch[-1]]
        with self.lock:
            scratch = self.allocate(max((it[0].code.scratch_bytes for it in launches), default=0))
            for kernel, buffers, _, words, count in launches:
                self._launch(kernel, buffers, words, count, scratch)

    def _launch(
        self,
        kernel: WasmKernel,
        buffers: Sequence[WasmBuffer],
        words: Sequence[int],
        count: int,
        scratch: WasmBuffer,
    ) -> None:
        addresses = [buffer.block.start for buffer in buffers]
        packed = struct.pack(f"<{len(addresses)}I{len(words)}i", *addresses, *words)
        arguments = self.allocate(len(packed))
        arguments.write(0, packed)
        scratch.write(0, bytes(8))  # here a kernel notes what its last instance left to reuse
        self.memory[STACK_BYTES : STACK_BYTES + len(kernel.constants)] = kernel.constants
        tensors = arguments.block.start
        dyn = tensors + 4 * len(addresses)
        try:
            kernel.launcher(self._wasmtime.store, tensors, dyn, 0, count, scratch.block.start)
        except self._wasmtime.api.Trap as trap:
            message = f"{kernel.code.name} trapped on wasm; please report this kernel: {trap}"
            raise Refusal("device", message) from None


def out_of_memory(what: str) -> Refusal:
    notes = ["note: a tensor must have less than 2 GiB, and all together less than 4 GiB"]
    message = f"WebAssembly's 32-bit memory has no room for {what}"
    return Refusal("memory", message, notes=notes)
