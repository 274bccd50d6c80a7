"""Prints the register IR as `.chx`, in which each assignment is a new tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from cancho_gpu.ir.types import BOOL, DType, unsigned
from cancho_gpu.scalar.call_stack import stack_word
from cancho_gpu.scalar.liveness import RegisterLiveness
from cancho_gpu.scalar.registers import (
    Code,
    Immediate,
    LaneInstruction,
    LaneRegister,
    MaskedLoop,
    Operand,
    UniformIf,
    assigned,
    zero,
)

# `w` is the number of lanes, `at` the first one's element, and `g` the instance.
_FORMS = {
    "copy": "reshape({0}, [{width}])",
    "detach": "reshape({0}, [{width}])",  # a copy that has no derivative
    "cast": "cast({dtype}, {0})",
    "wrap": "wrap({dtype}, {0})",
    "bitcast": "bitcast({dtype}, {0})",
    "inside": "iota(i32[w], 0) < n - at",
    # A bare load would be repeated in each turn of a loop that uses it.
    "load": "where(full(bool[w], 1), load {place}[at ; w] else 0, zeros {dtype}[w])",
    "load_one": "where(full(bool[w], 1), load {place}, zeros {dtype}[w])",
    "gather": "load {place}[{0} ; w] else 0",
}


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _constant(x: Immediate, width: str) -> str:
    value, dtype = x.value, x.dtype
    if dtype.is_float:
        is_plain = math.isfinite(value) and (value != 0 or math.copysign(1, value) > 0)
    else:
        is_plain = abs(value) < 2**53
    if is_plain:
        return f"full({dtype}[{width}], {value if dtype.is_float else int(value)})"
    word = unsigned(dtype.size)
    bits = f"full({word}[{width}], {np.array(value, dtype.numpy).view(word.numpy).item():#x})"
    return bits if dtype is word else f"bitcast({dtype}, {bits})"


def _retyped(text: str, source: DType, dtype: DType) -> str:
    """An expression with the same bits in another type, which is a stack's or comes from one."""
    if source is dtype:
        return f"bitcast({dtype}, {text})"
    function = (
        "bitcast" if source.size == dtype.size else "cast" if BOOL in (source, dtype) else "wrap"
    )
    return f"{function}({dtype}, {text})"


class RegisterPrinter:
    """Prints blocks. Every use borrows its tile, and a block ends by dropping those it owns."""

    def __init__(self, liveness: RegisterLiveness, frames: int) -> None:
        self._liveness, self._frames = liveness, frames
        self._numbers = itertools.count(1)
        self._names: dict[LaneRegister, str] = {}
        self.lines: list[str] = []
        self._owned: list[str] = []

    def text(self, x: Operand, width: str = "w") -> str:
        if isinstance(x, Immediate):
            return _constant(x, width)
        return f"&{self._names[x]}" if x in self._names else _constant(zero(x.dtype), _width(x))

    def copy(self, x: Operand) -> str:
        return f"reshape({self.text(x)}, [{_width(x)}])"

    def block(self, code: Code) -> None:
        for statement in code:
            if isinstance(statement, MaskedLoop | UniformIf):
                self._control(statement)
            elif statement in self._liveness.needed:
                self._instruction(statement)

    def drop(self, kept: Sequence[str] = ()) -> None:
        if dropped := [name for name in self._owned if name not in kept]:
            self.lines.append(f"drop {', '.join(dropped)}")

    def _let(self, register: LaneRegister, text: str) -> None:
        self._names[register] = name = f"t{next(self._numbers)}"
        self._owned.append(name)
        self.lines.append(f"let {name} = {text}")

    def _instruction(self, instruction: LaneInstruction) -> None:
        target, function, place = instruction.target, instruction.function, instruction.place
        if target is None or function == "pop":
            self._use_stack(instruction)
            return
        width = _width(target)
        operands = [self.text(x, "w" if function == "any" else width) for x in instruction.operands]
        form = _FORMS.get(function, f"{function}({', '.join(operands)})")
        self._let(target, form.format(*operands, width=width, dtype=target.dtype, place=place))

    def _use_stack(self, instruction: LaneInstruction) -> None:
        pointer, *pushed = instruction.operands
        value = instruction.target or pushed[0]
        word, frame = stack_word(value.dtype), f"frame{next(self._numbers)}"
        window = f"stack_{word}[g, {frame}, {instruction.place}, 0"
        self.lines.append(f"pick {frame} under {self._frames} from {self.text(pointer, '1')}")
        if instruction.target:
            loaded = f"load {window} ; {_width(value)}]"
            self._let(instruction.target, _retyped(loaded, word, value.dtype))
        else:
            self.lines.append(f"store {_retyped(self.text(value), value.dtype, word)} -> {window}]")

    def _own(self, register: LaneRegister) -> str:
        """The name of a register's tile, which this block may move."""
        if self._names.get(register) not in self._owned:
            self._let(register, self.copy(register))
        return self._names[register]

    def _control(self, statement: MaskedLoop | UniformIf) -> None:
        live = self._liveness.at[statement]
        carries = [x for x in assigned(statement.body) if x in live or x.is_global]
        names = ", ".join(owned := [self._own(register) for register in carries])
        test = self.text(statement.test)
        if isinstance(statement, UniformIf):
            head = f"if {test} with {names}"
        else:
            test = test if statement.test.is_uniform else f"any({test})"
            head = (
                f"for turn{next(self._numbers)} in 0 .. {statement.bound} with {names} while {test}"
            )

        outer = self.lines, self._owned, self._names
        self.lines, self._owned, self._names = [], owned, dict(self._names)
        self.block(statement.body)
        yielded = [self._own(register) for register in carries]
        self.drop(yielded)
        body = [*self.lines, f"yield {', '.join(yielded)}"]
        self.lines, self._owned, self._names = outer
        self.lines += [f"let {names} = {head} {{", *indented(body), "}"]


def _width(x: Operand) -> str:
    return "1" if isinstance(x, LaneRegister) and x.is_uniform else "w"
