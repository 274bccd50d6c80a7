"""C for WebAssembly: the CPU's dialect, with the primitives of 128-bit SIMD."""

from __future__ import annotations

from cancho_gpu.emit.c import C
from cancho_gpu.emit.names import Names
from cancho_gpu.ir.loops import Routine


class WasmC(C):
    """C whose one external name is the launcher, so that many kernels link into one module."""

    prelude_files = (*C.prelude_files, "wasm.h")

    def entry(
        self, routine: Routine, names: Names, used: set[object]
    ) -> tuple[list[str], list[str]]:
        (*head, declaration), opening = super().entry(routine, names, used)
        return [*head, f"static {declaration}"], opening
