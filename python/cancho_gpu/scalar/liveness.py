"""Which registers are still needed at each point of the register IR."""

from __future__ import annotations

from collections.abc import Iterable

from cancho_gpu.scalar.registers import (
    Code,
    LaneInstruction,
    LaneRegister,
    MaskedLoop,
    Operand,
    ProcedureCall,
    UniformIf,
    assigned,
)

Live = set[LaneRegister]


def registers_in(operands: Iterable[Operand]) -> Live:
    return {operand for operand in operands if isinstance(operand, LaneRegister)}


class RegisterLiveness:
    """A backward analysis of a kernel's code, in which an unused instruction uses nothing."""

    def __init__(self, code: Code, results: Iterable[Operand]) -> None:
        self.needed: set[LaneInstruction] = set()
        # What is live at the head of each loop, and after each `if` and call.
        self.at: dict[object, Live] = {}
        self._outside: dict[object, Live] = {}  # what each procedure reads of its surroundings
        self._before(code, registers_in(results))

    def _before(self, code: Code, after: Live) -> Live:
        live = set(after)
        for statement in reversed(code):
            match statement:
                case LaneInstruction(target=target):
                    if target is None or target in live or target.is_global:
                        self.needed.add(statement)
                        live -= {target}
                        live |= registers_in(statement.operands)
                case UniformIf():
                    self.at[statement] = live
                    live = live | self._before(statement.body, live) | {statement.test}
                case MaskedLoop():
                    head = self.at.setdefault(statement, set())
                    head |= live | {statement.test}
                    while more := self._before(statement.body, head) - head:
                        head |= more
                    live = set(head)
                case ProcedureCall():
                    self.at[statement] = live - {target for target, _ in statement.results}
                    live = self.at[statement] | self._read_by(statement)
        return live

    def _read_by(self, call: ProcedureCall) -> Live:
        procedure = call.procedure
        outside = self._outside.setdefault(procedure, set())
        if call.is_first:
            own = {*assigned(procedure.body), *procedure.parameters}
            results = set(procedure.results)
            while more := self._before(procedure.body, outside | results) - own - outside:
                outside |= more
        return outside | registers_in(source for _, source in call.arguments)
