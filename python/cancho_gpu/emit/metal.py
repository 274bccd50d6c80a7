"""The Metal Shading Language. Compile it with fast math off."""

from __future__ import annotations

import re
from typing import ClassVar

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.emit.gpu import GpuDialect, parameter_list
from cancho_gpu.emit.names import Names
from cancho_gpu.ir.loops import Address, Call, Expr, Memory, Region, Routine
from cancho_gpu.ir.types import BF16

MAX_BUFFERS = 31

_PRECISE = ("exp", "log", "tanh", "sin", "cos", "sqrt", "exp2", "log2")
_KEYWORDS = r"""kernel vertex fragment compute mesh object device constant thread threadgroup\w*
    ray_data object_data stage_in visible metal precise fast mem_flags as_type vec matrix array
    sampler texture\w* simd\w* packed_\w+ atomic\w* access bfloat\w*"""


def _space(memory: Memory) -> str:
    return "threadgroup" if memory.region is Region.SHARED else "device"


class Metal(GpuDialect):
    """The Metal Shading Language's spellings, and its kernels' entry."""

    prelude_files = ("metal.h",)
    scalars: ClassVar = {
        "i8": "char",
        "i16": "short",
        "i32": "int",
        "i64": "long",
        "u8": "uchar",
        "u16": "ushort",
        "u32": "uint",
        "u64": "ulong",
        "f16": "half",
        "bf16": "bf16",
        "f8e4m3": "uchar",
        "f8e5m2": "uchar",
        "f32": "float",
        "f64": "ulong",  # only software f64 has one, which takes it as bits
        "bool": "bool",
    }
    reserved = re.compile(
        rf"cancho_\w+|dyn|Dyn|shared|scratch|block_at|thread_at|blocks|min|max|fabs|fmax|fma|rint|floor|{'|'.join(_KEYWORDS.split())}"
        r"|(u?(char|short|int|long)|half|float|double|bool)(\d+(x\d)?)?"
    )
    reserved_globally = re.compile(
        r"[A-Z][A-Z0-9_]{2,}|__[a-zA-Z].*|(u?llong|quad)\d*|complex|imaginary"
        r"|(vector|matrix)_[a-z]+\d+(x\d)?"
    )
    helper_qualifiers = "static inline"
    infinity = "INFINITY"
    nan = "NAN"
    long_suffix = "L"
    # Clang lets a vector alias any type, but assumes that a `uint` never overlaps a `half`.
    copy_types: ClassVar = {4: "uchar4", 8: "uint2", 16: "uint4"}
    builtins: ClassVar = {
        "thread": "thread_at",
        "block_x": "block_at.x",
        "block_y": "block_at.y",
        "block_yz": "block_at.z * blocks.y + block_at.y",
    }
    primitives: ClassVar = {
        **{name: f"precise::{name}({{0}})" for name in _PRECISE},
        "abs": "fabs({0})",
        "round": "rint({0})",
        "floor": "floor({0})",
        "fma": "fma({all})",
        "greater": "fmax({all})",
        "lesser": "({0} < {1} ? {0} : {1})",
        "greater_i32": "max({all})",
        "shuffle": "simd_shuffle({all})",
        "shuffle_xor": "simd_shuffle_xor({all})",
        "wave_sum": "simd_sum({0})",
        "wave_max": "simd_max({0})",
        "mma": "mma_8x8(&{0}, {1}, {2})",
        "barrier": "threadgroup_barrier(mem_flags::mem_threadgroup)",
        "barrier_all": "threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device)",
    }

    def spell(self, call: Call) -> str | None:
        if call.function == "bitcast" and isinstance(source := call.args[0], Expr):
            names = {
                "ushort" if t.dtype is BF16 else self.type_name(t) for t in (source.type, call.type)
            }
            # A small integer's text is an `int` if it is a constant or a choice.
            is_small = source.type.dtype.is_integer and source.type.dtype.size < 4
            is_cast = isinstance(source, Call) and source.function == "convert"
            value = f"{self.type_name(source.type)}({{0}})" if is_small and not is_cast else "{0}"
            return "{0}" if len(names) == 1 else f"as_type<{self.type_name(call.type)}>({value})"
        return super().spell(call)

    def copier(self, place: Address) -> str:
        return f"{'store' if place.is_written else 'load'}_{_space(place.memory)}"

    def pointer(self, memory: Memory, address: str) -> tuple[str, str]:
        kind = f"{_space(memory)} {self.scalars[memory.dtype.name]}*"
        return kind, f"reinterpret_cast<{kind}>({address})"

    def tensor_pointer(self, tensor: Memory) -> str:
        return f"{'' if tensor.is_written else 'const '}device {self.scalars[tensor.dtype.name]}*"

    def unroll(self, factor: int, *, whole: bool) -> str:
        return f"#pragma clang loop {'unroll(full)' if whole else f'unroll_count({factor})'}"

    def entry(
        self, routine: Routine, names: Names, used: set[object]
    ) -> tuple[list[str], list[str]]:
        buffers = [f"{self.tensor_pointer(t)} {names.declare(t, t.name)}" for t in routine.tensors]
        head, opening = self.dyn_block(routine, names, used)
        if routine.dyn:
            buffers.append("constant Dyn* dyn")
        if routine.scratch_bytes:
            head.append(f"// `scratch` holds {routine.scratch_bytes} bytes for each threadgroup.")
            buffers.append("device char* scratch")
        if len(buffers) > MAX_BUFFERS:
            message = (
                f"a Metal kernel takes at most {MAX_BUFFERS} buffers, and this one"
                f" needs {len(buffers)}"
            )
            raise Refusal("lowering", message, routine.span)
        params = [f"{buffer} [[buffer({number})]]" for number, buffer in enumerate(buffers)]
        params += [
            "uint3 block_at [[threadgroup_position_in_grid]]",
            "uint thread_at [[thread_index_in_threadgroup]]",
        ]
        if "block_yz" in routine.builtins:
            params.append("uint3 blocks [[threadgroups_per_grid]]")
        if routine.shared_bytes:
            opening.append(f"THREADGROUP_MEMORY(shared, {routine.shared_bytes});")
        head.append(f"[[max_total_threads_per_threadgroup({routine.threads})]]")
        head += parameter_list(f"kernel void {names[routine]}(", params)
        return head, opening + self.positions(routine, names, used)
