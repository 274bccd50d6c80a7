"""C with the vector extensions of GCC and Clang."""

from __future__ import annotations

import re
from typing import ClassVar

from cancho_gpu.emit.dialect import Dialect
from cancho_gpu.emit.names import Names
from cancho_gpu.ir.loops import Call, Expr, Memory, Routine, Type
from cancho_gpu.ir.primitives import CODEBOOK_LOOKUPS
from cancho_gpu.ir.types import BOOL, DTYPES, F16, F32, FP8_LARGEST, DType

LAUNCHER = "cancho_launch"

_OPERATORS = frozenset("add sub mul divide and or xor shl shr neg not".split())
_COMPARISONS = frozenset("lt le gt ge eq ne".split())
_UNTYPED = frozenset(
    """any between lane_numbers splat_word prefetch prefetch_once prefetch_far lookup_bytes
    store_bytes dot_narrow add_halves dot_pairs dot_unsigned dot_signed dot_halves join_halves
    mul_narrow mul_halves dot_winograd widen_bytes greater_halves join_low_halves store_halves
    in_register widen_half lock_line unlock_line dot_square load_two_rows""".split()
)
_LIBM = frozenset("exp log tanh sin cos erf exp2 log2 expm1 log1p pow".split())
_NARROW = ("i8", "u8", "i16", "u16")
_PRELUDE_FILES = ("cpu.h", "cpu_integers.h", "cpu_lookups.h", "cpu_floats.h")


class C(Dialect):
    """C for a CPU whose vectors have `lanes` elements."""

    prelude_files: ClassVar[tuple[str, ...]] = _PRELUDE_FILES
    scalars: ClassVar = {
        **{t.name: f"{t.kind}{t.bits}_t" for t in DTYPES.values() if t.is_integer},
        "f16": "uint16_t",
        "bf16": "uint16_t",
        **dict.fromkeys((t.name for t in FP8_LARGEST), "uint8_t"),
        "f32": "float",
        "f64": "double",
        "bool": "int32_t",
    }
    reserved = re.compile(f"dyn|Dyn|instance|scratch|mask|{LAUNCHER}")
    reserved_globally = re.compile(
        rf"({'|'.join(sorted(_LIBM))}|sqrt|fma)f?|tensors|first|last|[A-Z][A-Z0-9_]+|_.*"
    )
    helper_qualifiers = "INLINE"
    infinity = "__builtin_inff()"
    nan = '__builtin_nanf("")'
    has_narrow_indices = False

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes

    def type_name(self, kind: Type) -> str:
        if kind.lanes == 1:
            return self.scalars[kind.dtype.name]
        if kind.lanes < self._lanes:
            return f"{kind.dtype}h"
        if kind.dtype in FP8_LARGEST:
            return "u8v"
        return "mask" if kind.dtype is BOOL else f"{kind.dtype}v"

    def substitutions(self, dtype: DType | None) -> dict[str, str]:
        if dtype is None:
            return {
                "lanes": str(self._lanes),
                "half": ", ".join("x" * (self._lanes // 2)),
                "numbers": ", ".join(map(str, range(self._lanes))),
                "table": ", ".join(f"t{lane % 4}" for lane in range(self._lanes)),
            }
        repeated = ", ".join("x" * self._lanes)
        of_dtype = {
            "V": self.type_name(Type(dtype, self._lanes)),
            "I": f"i{dtype.bits}v",
            "repeated": repeated,
            "size": str(dtype.size),
        }
        return {**super().substitutions(dtype), **of_dtype}

    def spell(self, call: Call) -> str | None:
        name, dtype, vector = str(call.function), call.type.dtype, self.type_name(call.type)
        first = call.args[0] if call.args else None
        source = first.type.dtype if isinstance(first, Expr) else dtype
        if name in _OPERATORS:
            return None
        if call.type.lanes == 1 and name == "convert":
            return None
        if name in _COMPARISONS:
            return None if source.size == 4 or source is BOOL else "CONVERT({operator}, mask)"
        if name in _UNTYPED or name in CODEBOOK_LOOKUPS:
            return f"{name}({{all}})"
        if 1 < call.type.lanes < self._lanes:
            return f"{name}_{vector}({{all}})"
        match name:
            case "convert" if F16 in (source, dtype):
                return "widen_f16({0})" if dtype is F32 else "narrow_f16({0})"
            case "convert" if source.name in _NARROW and dtype.size == 4:
                return f"CONVERT(extend_{source}({{0}}), {vector})"
            case "convert":
                return f"CONVERT({{0}}, {vector})"
            case "bitcast":
                return "{0}" if BOOL in (source, dtype) else f"({vector}){{0}}"
            case "shuffle":
                return f"SHUFFLE(i{dtype.bits}v, {{all}})"
            case "to_bf16" | "dot_bf16":
                return f"native_{name}({{all}})"
        if name in _LIBM:
            name = f"libm_{name}"
        return f"{name}_{'i32' if dtype is BOOL else dtype}({{all}})"

    def unroll(self, factor: int, *, whole: bool) -> str:
        return f"#pragma GCC unroll {factor}"

    def buffer(self, memory: Memory, name: str, start: str) -> str:
        kind = self.scalars[memory.dtype.name]
        return f"{kind}* const {name} = ({kind}*)(scratch + {start});"

    def entry(
        self, routine: Routine, names: Names, used: set[object]
    ) -> tuple[list[str], list[str]]:
        params = [
            f"{'' if t.is_written else 'const '}{self.scalars[t.dtype.name]}* restrict"
            f" {names.declare(t, t.name)}"
            for t in routine.tensors
        ]
        head, opening = self.dyn_block(routine, names, used)
        if routine.dyn:
            params.append("const Dyn* dyn")
        names.claim(routine.builtins["instance"], "instance")
        params += ["int64_t instance", "char* restrict scratch"]
        note = f"// One instance. `scratch` is {routine.scratch_bytes} bytes, aligned to 64."
        return [*head, note, f"void {names[routine]}({', '.join(params)})"], opening

    def epilogue(self, routine: Routine, names: Names) -> list[str]:
        """The function that the runtime calls, which runs a range of instances."""
        args = [f"tensors[{at}]" for at in range(len(routine.tensors))]
        if routine.dyn:
            args.append("dyn")
        return [
            "",
            '__attribute__((visibility("default")))',
            f"const char* {LAUNCHER}(void* const* tensors, const void* dyn, int64_t first,"
            f" int64_t last, char* scratch) {{",
            "    for (int64_t instance = first; instance < last; ++instance) {",
            f"        {names[routine]}({', '.join(args)}, instance, scratch);",
            "    }",
            "    return 0;",
            "}",
        ]
