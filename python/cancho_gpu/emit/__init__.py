"""From a checked function to its source: a lowering, and then a printer.

The C family has one printer, with a small dialect for each target; WGSL has its own. The printers
know only the IRs, and this module alone ties them to the lowerings.
"""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from cancho_gpu.emit.c import C
from cancho_gpu.emit.cuda import Cuda
from cancho_gpu.emit.dialect import Dialect
from cancho_gpu.emit.hip import Hip
from cancho_gpu.emit.metal import Metal
from cancho_gpu.emit.printer import print_routine
from cancho_gpu.emit.sections import Prelude
from cancho_gpu.emit.wasm import WasmC
from cancho_gpu.emit.wgsl import print_shader
from cancho_gpu.ir.loops import Routine
from cancho_gpu.ir.tile import Function
from cancho_gpu.ir.verify import verify
from cancho_gpu.lower.debugging import without_debugging
from cancho_gpu.lower.layouts import Interleaved
from cancho_gpu.lower.simd import ISAS, Isa, lower_simd
from cancho_gpu.lower.simd.isa import with_fitting_vectors
from cancho_gpu.lower.simt import lower_simt
from cancho_gpu.lower.softfloat.doubles import emulate_f64
from cancho_gpu.lower.strict import in_fixed_order, make_reproducible, strict_library
from cancho_gpu.lower.wgsl import AdapterProfile, legalize, lower_for_adapter

_GPU_DIALECTS: dict[str, Callable[[], Dialect]] = {"cuda": Cuda, "hip": Hip, "metal": Metal}


@dataclass(frozen=True)
class Emitted:
    """A kernel's source for one target, and how to launch it."""

    name: str
    source: str = field(repr=False)
    threads: int
    grid: tuple[int | str, int | str]  # an extent that needs run-time sizes is an expression
    shared_bytes: int  # dynamic shared memory to launch with
    scratch_bytes: int  # for each instance, if the entry takes a `scratch` pointer
    # On `nvidia-sm90a`, the entry's last parameters: for each, a tensor's position and a box.
    tensor_maps: Sequence[tuple[int, Sequence[int]]] = field(default=(), repr=False)


def lower(
    function: Function,
    math: str,
    *,
    isa: Isa | None = None,
    weights: Mapping[str, Interleaved | None] | None = None,
    profile: AdapterProfile | None = None,
    debugs: bool = False,
) -> Routine:
    """The function's loop IR.

    `isa` is the CPU on which our own runtime will launch it, and `weights` are its tensors'
    layouts there. `profile` is the WebGPU adapter, by default the least that there can be.
    `debugs` keeps `print` and `assert`, which only an emulator can then run.
    """
    target, library = function.target, None
    assert target.is_strict == (math == "strict"), "the target was configured for another tier"
    if not debugs:
        function = without_debugging(function)
    if target.is_strict:
        function, library = in_fixed_order(function), strict_library()
    if target.language == "wgsl":
        routine = lower_for_adapter(function, profile or AdapterProfile(), library)
    elif target.language == "c":
        chosen, reuses = _isa_for(function, isa, weights), isa is not None
        routine = lower_simd(function, chosen, math, weights or {}, reuses=reuses, library=library)
    else:
        routine = lower_simt(function, math, library)
    if target.is_strict:
        make_reproducible(routine, target)
    if target.has_software_f64:
        emulate_f64(routine)
    if os.environ.get("CANCHO_GPU_VERIFY"):  # as the tests set it
        verify(routine)
    return routine


def emit(
    function: Function,
    math: str,
    *,
    isa: Isa | None = None,
    weights: Mapping[str, Interleaved | None] | None = None,
    debugs: bool = False,
) -> Emitted:
    """The function's source in its target's language. The arguments are those of `lower`."""
    language = function.target.language
    if language == "wgsl":
        return emit_wgsl(function, AdapterProfile())
    routine = lower(function, math, isa=isa, weights=weights, debugs=debugs)
    is_c = language == "c"
    dialect = _c_dialect(_isa_for(function, isa, weights)) if is_c else _GPU_DIALECTS[language]()
    source, entry = print_routine(routine, dialect)
    shared_bytes = dialect.dynamic_shared_bytes(routine)
    maps = tuple((routine.tensors.index(each.tensor), each.box) for each in routine.tensor_maps)
    return Emitted(
        entry, source, routine.threads, _grid(function), shared_bytes, routine.scratch_bytes, maps
    )


def emit_wgsl(
    function: Function, profile: AdapterProfile, windows: Sequence[int] | None = None
) -> Emitted:
    """The function's WGSL for one adapter. `windows` is as `Bindings` takes it."""
    routine = lower(function, "strict" if function.target.is_strict else "exact", profile=profile)
    shader = legalize(function, routine, profile, windows)
    source, entry = print_shader(shader)
    return Emitted(entry, source, shader.threads, _grid(function), 0, shader.scratch_bytes)


def without_machine_code(source: str, language: str) -> str:
    """A GPU's emitted text, less the definitions of the primitives that an emulator replaces."""
    dialect = _GPU_DIALECTS[language]()
    prelude = Prelude(dialect.prelude_files, dialect.substitutions, dialect.write_section)
    return prelude.without_machine_sections(source)


def _c_dialect(isa: Isa) -> Dialect:
    return (WasmC if "simd128" in isa.features else C)(isa.lanes)


def _isa_for(function: Function, isa: Isa | None, weights: Mapping[str, object] | None) -> Isa:
    """The instruction set to write for. Weights are laid out for the machine's own."""
    isa = isa or _baseline_isa()
    return isa if any((weights or {}).values()) else with_fitting_vectors(isa, function)


def _baseline_isa() -> Isa:
    """The instruction set that C emitted for users assumes of this kind of processor."""
    return ISAS["neon" if platform.machine() in ("arm64", "aarch64") else "avx2"]


def _grid(function: Function) -> tuple[int | str, int | str]:
    x, y = (extent.offset if extent.is_constant else str(extent) for extent in function.launch_grid)
    return x, y
