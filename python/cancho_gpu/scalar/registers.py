"""The register IR, between a Python function and its kernel.

A register is a tile with a lane for each element, and may be assigned more than once. Every
instruction runs in all lanes, so there are no branches on a lane's value: the translator has
turned those into masks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from cancho_gpu.ir.types import BOOL, DType


@dataclass(eq=False)
class LaneRegister:
    """A number for each lane."""

    dtype: DType
    is_weak: bool = False  # it is a Python `int`, which takes the type of an argument that it meets
    is_uniform: bool = False  # all lanes share one element
    is_global: bool = False  # a recursive call may change it


@dataclass(frozen=True, eq=False)
class Immediate:
    """A constant operand."""

    value: float
    dtype: DType


Operand = LaneRegister | Immediate
Move = tuple[LaneRegister, Operand]
Mask = LaneRegister | bool


@dataclass(eq=False)
class LaneInstruction:
    """An elementwise operation of the language, a `copy`, or one that `kernel_text` spells."""

    target: LaneRegister | None
    function: str
    operands: Sequence[Operand]
    place: str = ""  # the tensor that it reads or writes, or the window of it


@dataclass(eq=False)
class MaskedLoop:
    """Repeats `body` while any lane of `test` is set, up to `bound` times."""

    test: LaneRegister
    bound: int
    body: Code


@dataclass(eq=False)
class UniformIf:
    """Runs `body` if the uniform register `test` is set."""

    test: LaneRegister
    body: Code


@dataclass(eq=False)
class Procedure:
    """A recursive function. Its first parameter is the mask of the lanes that called it."""

    parameters: list[LaneRegister] = field(default_factory=list)
    results: list[LaneRegister] = field(default_factory=list)
    body: Code = field(default_factory=list)


@dataclass(eq=False)
class ProcedureCall:
    """A call that all lanes make together, so that they share one stack pointer."""

    procedure: Procedure
    arguments: Sequence[Move]  # to the parameters
    results: Sequence[tuple[LaneRegister, LaneRegister]]  # from the procedure's results
    is_first: bool  # it stands outside the procedure


Code = list[LaneInstruction | MaskedLoop | UniformIf | ProcedureCall]


def zero(dtype: DType) -> Immediate:
    return Immediate(0.0 if dtype.is_float else 0, dtype)


def as_operand(mask: Mask) -> Operand:
    return Immediate(mask, BOOL) if isinstance(mask, bool) else mask


def walk(code: Code) -> Iterator[LaneInstruction | MaskedLoop | UniformIf | ProcedureCall]:
    """Every statement, with those in loops and in procedures."""
    for statement in code:
        yield statement
        if isinstance(statement, MaskedLoop | UniformIf):
            yield from walk(statement.body)
        elif isinstance(statement, ProcedureCall) and statement.is_first:
            yield from walk(statement.procedure.body)


def assigned(code: Code) -> dict[LaneRegister, None]:
    """The registers that `code` may write, in order."""
    found: list[LaneRegister] = []
    for statement in walk(code):
        if isinstance(statement, LaneInstruction) and statement.target:
            found.append(statement.target)
        elif isinstance(statement, ProcedureCall):
            found += [target for target, _ in (*statement.arguments, *statement.results)]
    return dict.fromkeys(found)


class CodeBuilder:
    """Appends instructions to `code`, and folds the logic of constant masks."""

    def __init__(self) -> None:
        self.code: Code = []

    @contextmanager
    def block(self) -> Iterator[Code]:
        """Collects what is emitted within it in a list of its own."""
        outer, self.code = self.code, []
        try:
            yield self.code
        finally:
            self.code = outer

    def assign(self, target: LaneRegister, function: str, *operands: Operand) -> LaneRegister:
        self.code.append(LaneInstruction(target, function, operands))
        return target

    def emit(self, dtype: DType, function: str, *operands: Operand) -> LaneRegister:
        return self.assign(LaneRegister(dtype), function, *operands)

    def move(self, moves: Sequence[Move]) -> None:
        """Copies each operand to its register, as if all at once."""
        targets = {target for target, _ in moves}
        safe = [
            (target, self.emit(source.dtype, "copy", source) if source in targets else source)
            for target, source in moves
            if source is not target
        ]
        for target, source in safe:
            self.assign(target, "copy", source)

    def both(self, a: Mask, b: Mask) -> Mask:
        if isinstance(a, bool):
            return a and b
        if isinstance(b, bool):
            return b and a
        return self.emit(BOOL, "and", a, b)

    def either(self, *masks: Mask) -> Mask:
        registers = [mask for mask in masks if isinstance(mask, LaneRegister)]
        if True in masks or not registers:
            return True in masks
        total, *others = registers
        for other in others:
            total = self.emit(BOOL, "or", total, other)
        return total

    def negated(self, mask: Mask) -> Mask:
        return not mask if isinstance(mask, bool) else self.emit(BOOL, "not", mask)
