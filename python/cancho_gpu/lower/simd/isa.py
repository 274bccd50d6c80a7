"""The instruction sets that the CPU back end writes for."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.types import F64
from cancho_gpu.lower.integer_dots import Instruction


@dataclass(frozen=True)
class Isa:
    """An instruction set: the width and number of its vector registers, and its features."""

    name: str
    lanes: int  # f32 values in a vector
    registers: int
    features: tuple[str, ...] = ()  # as the C compiler names them
    is_halved: bool = False  # the registers are twice as wide, so one holds a vector of f64

    @property
    def has_scalef(self) -> bool:
        return "avx512f" in self.features

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_fast_int16(self) -> bool:
        """Whether it multiplies and adds int16 faster than f32. Plain AVX-512 lacks the ports."""
        return "avx2" in self.features and (self.lanes == 8 or "avx512vnni" in self.features)

    @property
    def prefetch_bytes(self) -> int:
        """How far ahead a stream of weights is prefetched. On Zen 3, further is a tenth slower."""
        return 1024 if self.lanes == 8 else 4096

    @property
    def streaming_prefetch(self) -> str:
        """The primitive that prefetches packed weights which an integer product reads once.

        On Zen 4 a non-temporal prefetch leaves such a product well short of the bandwidth.
        """
        return "prefetch_far" if "avx512f" in self.features else "prefetch_once"

    @property
    def byte_dot(self) -> Instruction | None:
        """How it multiplies bytes, if it has an instruction for that."""
        if "avx512vnni" in self.features or "avxvnni" in self.features:
            return "unsigned"
        if "dotprod" in self.features or "simd128" in self.features:
            return "signed"
        return "pairs" if "avx2" in self.features else None


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-bf16", 16, 32, (*_AVX512, "avx512vnni", "avx512bf16")),
        Isa("avx512-vnni", 16, 32, (*_AVX512, "avx512vnni")),
        Isa("avx512", 16, 32, _AVX512),
        Isa("avx2-vnni", 8, 16, (*_AVX2, "avxvnni")),
        Isa("avx2", 8, 16, _AVX2),
        Isa("neon-i8mm", 4, 32, ("neon", "dotprod", "i8mm")),
        Isa("neon-dot", 4, 32, ("neon", "dotprod")),
        Isa("neon", 4, 32, ("neon",)),
        Isa("portable", 4, 16),
    )
}
SIMD128 = Isa("simd128", 4, 16, ("simd128",))  # WebAssembly's, which no processor runs itself


def with_fitting_vectors(isa: Isa, function: ir.Function) -> Isa:
    """The set of half as many lanes, for a kernel whose work is on 64-bit tiles.

    A whole vector of those takes two registers, so GCC keeps it in memory and compares by lane.
    That is a kernel whose float tensors are all f64, or that has a `while` over such tiles.
    """
    if "avx2" not in isa.features or any(isinstance(t.dtype, PackedType) for t in function.tensors):
        return isa
    ops = list(ir.walk(function.body))
    if any(isinstance(op, ir.MatMul) and op.result.dtype is not F64 for op in ops):
        return isa
    floats = {t.dtype for t in function.tensors if t.dtype.is_float}
    if floats != {F64} and not any(map(_is_wide_while, ops)):
        return isa
    narrower = ISAS["avx2" if isa.lanes == 16 else "portable"]
    return replace(narrower, registers=isa.registers, is_halved=True)


def _is_wide_while(op: ir.Op) -> bool:
    return (
        isinstance(op, ir.Loop)
        and any(isinstance(inner, ir.Break) for inner in op.body.ops)
        and any(carry.dtype.size == 8 and carry.size > 1 for carry in op.carries)
    )


def best_isa(features: Collection[str]) -> Isa:
    """The first of `ISAS`, which has the best first, that needs no more than `features`."""
    return next(isa for isa in ISAS.values() if all(name in features for name in isa.features))
