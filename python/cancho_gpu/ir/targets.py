"""The machines that a schedule can name, and their limits."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum

from cancho_gpu.diagnostics import Refusal, Span, suggestion
from cancho_gpu.ir.types import BF16, F8E4M3, F8E5M2, F16, I8, U8, DType

MAX_THREADS = 1024
MATH_TIERS = ("exact", "fast", "strict")
F64_MODES = ("hardware", "software")


class MatrixUnit(Enum):
    """A GPU's instructions for multiplying small matrices."""

    TENSOR_CORES = "NVIDIA's mma.sync, which is fed by asynchronous copies"
    SIMDGROUP = "Apple's simdgroup matrices"
    MFMA = "AMD's matrix cores"


@dataclass(frozen=True)
class Target:
    """A kind of machine. The compiler asks for these facts, and never for a target's name."""

    name: str
    language: str  # chooses the printer's dialect, and nothing else
    extension: str  # of an emitted file
    is_gpu: bool = True
    wave: int = 1  # the threads of a warp, simdgroup or wavefront; `threads` is a multiple of this
    shared_bytes: int | None = None  # for one block
    thread_registers: int = 255  # of 32 bits, that a thread can have
    block_registers: int = 64 << 10  # and a block's threads together
    has_f64: bool = True
    matrix_unit: MatrixUnit | None = None
    matrix_types: tuple[DType, ...] = ()  # the 16-bit types that its matrix unit multiplies
    matrix_byte_types: tuple[DType, ...] = ()  # and the 8-bit ones
    has_wave_reductions: bool = False  # one call sums a value over a wave, or finds its maximum
    has_slow_wide_indices: bool = False  # so loops should address memory in 32 bits
    checks_uniformity: bool = False  # its compiler must see that all threads reach each barrier
    has_loose_floats: bool = False  # its compiler may reorder f32 arithmetic, and divide roughly
    has_warpgroups: bool = False  # Hopper's `wgmma`, with the bulk copies that feed it
    has_dependent_launch: bool = False  # a kernel may start before the one before it has ended
    has_byte_dot: bool = False  # a GPU's dot product of four bytes, such as dp4a
    # The optional primitives for packed weights that its dialect has: see `ir/primitives.py`.
    decoding_primitives: tuple[str, ...] = ()
    has_f16_subnormals: bool = False  # converting one to f32 is exact, and costs next to nothing
    compiler_hoists_loads: bool = False  # out of unrolled loops, even if that spills registers
    atomics: tuple[str, ...] = ()  # the combining stores that are one instruction, as `kind_dtype`
    own_functions: tuple[str, ...] = ()  # of f32, that the vendor lacks or does at a cost
    fallbacks: tuple[str, ...] = ()  # whose schedule serves if it has none, nearest first
    # The GPU's multiprocessors, by default an H100's. They size a model's grids only.
    cores: int = field(default=132, compare=False, repr=False)
    # What a caller has asked for, through `configured`.
    is_strict: bool = False  # nothing that decides a result's bits may differ from other targets
    has_software_f64: bool = False

    def configured(self, math: str, f64: str = "hardware") -> Target:
        """The target under a caller's options. One that has f64 of its own always uses that."""
        require_math_tier(math)
        require_f64_mode(f64)
        in_software = f64 == "software" and not self.has_f64
        return replace(self, is_strict=math == "strict", has_software_f64=in_software)


_UNSIGNED_ATOMICS = ("add_u32", "max_u32", "min_u32")
_WORD_ATOMICS = (*_UNSIGNED_ATOMICS, "max_i32", "min_i32", "add_f32")
_ALL_ATOMICS = (*_WORD_ATOMICS, "add_u64", "max_u64", "min_u64", "max_i64", "min_i64", "add_f64")

_NEWER_NVIDIA = ("nvidia-hopper", "nvidia-sm90a")
_ADA = Target(
    "nvidia-ada",
    "cuda",
    ".cu",
    wave=32,
    shared_bytes=101_376,
    matrix_unit=MatrixUnit.TENSOR_CORES,
    matrix_types=(F16, BF16),
    matrix_byte_types=(I8, U8, F8E4M3, F8E5M2),
    has_byte_dot=True,
    decoding_primitives=("lookup_nibbles", "widen_e4m3", "prefetch"),
    atomics=_ALL_ATOMICS,
    own_functions=("sin", "cos"),
    fallbacks=(*_NEWER_NVIDIA, "amd-cdna3", "amd-rdna3", "apple-m-series", "webgpu"),
)
_HOPPER = replace(
    _ADA,
    name="nvidia-hopper",
    extension=".sm90.cu",
    shared_bytes=232_448,
    fallbacks=("nvidia-ada", "nvidia-sm90a", "amd-cdna3", "amd-rdna3", "apple-m-series", "webgpu"),
)
_SM90A = replace(
    _HOPPER,
    name="nvidia-sm90a",
    extension=".sm90a.cu",
    has_warpgroups=True,
    has_dependent_launch=True,
    fallbacks=("nvidia-hopper", "nvidia-ada", "amd-cdna3", "amd-rdna3", "apple-m-series", "webgpu"),
)
_APPLE = Target(
    "apple-m-series",
    "metal",
    ".metal",
    wave=32,
    shared_bytes=32_768,
    has_f64=False,
    matrix_unit=MatrixUnit.SIMDGROUP,
    matrix_types=(F16,),
    has_wave_reductions=True,
    has_slow_wide_indices=True,
    has_f16_subnormals=True,
    atomics=_WORD_ATOMICS,
    own_functions=("erf",),
    fallbacks=("webgpu", "nvidia-ada", "amd-rdna3", "amd-cdna3", *_NEWER_NVIDIA),
)
_CDNA3 = Target(
    "amd-cdna3",
    "hip",
    ".hip",
    wave=64,
    shared_bytes=65_536,
    thread_registers=512,
    block_registers=128 << 10,
    matrix_unit=MatrixUnit.MFMA,
    matrix_types=(F16, BF16),
    matrix_byte_types=(I8,),  # its fp8 has another bias, and no -0
    has_byte_dot=True,
    compiler_hoists_loads=True,
    atomics=_ALL_ATOMICS,
    own_functions=("erf", "sin", "cos"),
    fallbacks=("amd-rdna3", "nvidia-ada", *_NEWER_NVIDIA, "apple-m-series", "webgpu"),
)
_RDNA3 = replace(
    _CDNA3,
    name="amd-rdna3",
    extension=".rdna.hip",
    wave=32,
    thread_registers=256,
    matrix_unit=None,
    matrix_types=(),
    matrix_byte_types=(),
    fallbacks=("amd-cdna3", "nvidia-ada", *_NEWER_NVIDIA, "apple-m-series", "webgpu"),
)
_WEBGPU = Target(
    "webgpu",
    "wgsl",
    ".wgsl",
    shared_bytes=16_384,
    has_f64=False,
    checks_uniformity=True,
    has_loose_floats=True,
    atomics=_UNSIGNED_ATOMICS,
    fallbacks=("apple-m-series", "nvidia-ada", "amd-rdna3", "amd-cdna3", *_NEWER_NVIDIA),
)
_CPU = Target("cpu", "c", ".c", is_gpu=False)

# In the order in which `check` and `emit` report them.
TARGETS = {
    target.name: target for target in (_ADA, _APPLE, _CDNA3, _CPU, _WEBGPU, _HOPPER, _RDNA3, _SM90A)
}


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        message = f"there is no target `{name}`; the targets are {', '.join(TARGETS)}"
        raise Refusal("usage", message, notes=suggestion(str(name), TARGETS))
    return TARGETS[name]


def require_math_tier(math: str) -> None:
    if math not in MATH_TIERS:
        raise Refusal("usage", f"math is `exact`, `fast` or `strict`, not `{math}`")


def require_f64_mode(f64: str) -> None:
    if f64 not in F64_MODES:
        raise Refusal("usage", f"f64 is `hardware` or `software`, not `{f64}`")


@dataclass(frozen=True)
class Schedule:
    """The choices made for one target. What is None is left to the lowering."""

    target: str
    span: Span = field(repr=False)
    tiles: dict[str, float] = field(default_factory=dict)
    threads: int | None = None
    chunk: int | None = None
    warps: tuple[int, int] | None = None
    pad: int | None = None
    frag: int | None = None

    def lent_to(self, target: Target) -> Schedule:
        """The same choices on another GPU, with the threads rounded up to whole waves."""
        if self.threads is None or self.threads % target.wave == 0:
            return replace(self, target=target.name)
        threads = -(-self.threads // target.wave) * target.wave
        return replace(self, target=target.name, threads=threads, warps=None)
