"""Combining stores, as the target's own atomics or else as a loop of compare-and-swap.

An atomic primitive takes a tensor's start, and a place in it that counts elements of the
primitive's own type. So a small element is reached through the word that holds it.
"""

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir import loops
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index, Var, div, index, mod
from cancho_gpu.ir.loops import Address, Call, Const, Expr, Memory, Type
from cancho_gpu.ir.types import BOOL, I32, U32, U64, unsigned
from cancho_gpu.lower import casts, functions
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.lowering import source_line
from cancho_gpu.lower.simt.threads import Threads


def combining_store(kernel: Threads, op: ir.CombiningStore) -> None:
    out, window, tile = kernel.out, op.window, op.operands[0]
    indices = None if window.indexed_axis is None else op.operands[1]
    with out.phase(source_line(op)):
        for coords, position in kernel.for_each_in_window(tile, window, indices):
            memory, offset, inside = kernel.locate_position(window, position)
            value = out.let("value", kernel.element(tile, coords))
            with out.when(inside):
                _combine(kernel, op, memory, offset, value)


def _combine(
    kernel: Threads, op: ir.CombiningStore, memory: Memory, offset: Index, value: Expr
) -> None:
    out, target, dtype = kernel.out, kernel.function.target, memory.dtype
    start = Address(memory, index(0), is_written=True)
    # A sum that wraps has the same bits with a sign and without.
    native = unsigned(dtype.size) if op.kind == "add" and dtype.is_integer else dtype
    if f"{op.kind}_{native}" in target.atomics:
        out.do(f"atomic_{op.kind}", Type(native), start, offset, value.convert(native))
    elif dtype.size < 8 or "add_u64" in target.atomics:
        _swap_until_done(kernel, op.kind, start, offset, value)
    elif op.kind == "add" and dtype.is_integer:
        _add_by_halves(out, start, offset, value.convert(U64))
    else:
        message = f"{target.name} has no 64-bit atomics, which a `{op.kind}` store of {dtype} needs"
        raise Refusal("lowering", message, op.span)


def _add_by_halves(out: Builder, start: Address, offset: Index, value: Expr) -> None:
    """Adds a u64 with two atomics. The halves agree again by the time that anyone may read them."""
    word = Type(U32)
    low = out.let("low", value.convert(U32))
    before = out.let("before", Call(word, "atomic_add", (start, offset * 2, low)))
    carry = (before + low < low).select(Const(word, 1), 0)
    out.do("atomic_add", word, start, offset * 2 + 1, (value >> 32).convert(U32) + carry)


def _swap_until_done(
    kernel: Threads, kind: str, start: Address, offset: Index, value: Expr
) -> None:
    """Replaces the word that holds an element, and tries again if another thread came between."""
    out, dtype = kernel.out, start.memory.dtype
    word, field = Type(unsigned(max(dtype.size, 4))), unsigned(dtype.size)
    per_word = word.dtype.size // dtype.size
    at = out.named("word", div(offset, per_word))
    shift = out.let("shift", kernel.number(mod(offset, per_word) * dtype.bits, word.dtype))
    with out.over(Var("attempt", 0, I32.highest - 1), unroll=1):
        seen = out.let("seen", Call(word, "atomic_read", (start, at)))
        bits = out.let("bits", (seen >> shift).convert(field)) if per_word > 1 else seen
        result = functions.combined(kind, casts.widened(bits.bitcast(dtype)), value)
        wanted = casts.narrowed(result, dtype).bitcast(field)
        if per_word > 1:
            wanted = seen ^ (wanted.convert(U32) ^ bits.convert(U32)) << shift
        wanted = out.let("wanted", wanted)
        with out.when(wanted.compare("eq", seen)):
            out.add(loops.Break())
        with out.when(Call(Type(BOOL), "atomic_swap_if", (start, at, seen, wanted))):
            out.add(loops.Break())
