"""Turns recursive procedures into one loop over a program counter, with a stack in memory.

A procedure is cut into segments at its calls. All lanes are in the same segment and at the same
depth, and a lane that did not make a call is masked off within it. A call pushes where to resume,
and the registers that are needed after it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from cancho_gpu.ir.types import BOOL, I32, I64, DType
from cancho_gpu.scalar.liveness import RegisterLiveness
from cancho_gpu.scalar.registers import (
    Code,
    CodeBuilder,
    Immediate,
    LaneInstruction,
    LaneRegister,
    MaskedLoop,
    Procedure,
    ProcedureCall,
    UniformIf,
    assigned,
    walk,
)

_MOST_STEPS = 2**31 - 1
_END = -1  # the segment that the outermost call returns to


def stack_word(dtype: DType) -> DType:
    """The type of the stack that holds values of `dtype`."""
    return I64 if dtype.size == 8 else I32


def _label(number: int) -> Immediate:
    return Immediate(number, I32)


def _has_call(code: Code) -> bool:
    return any(isinstance(statement, ProcedureCall) for statement in walk(code))


class CallStack:
    """Rewrites code to have no calls. `slots` is then the size of a frame of each type's stack.

    With `is_long`, the loop may need more steps than one `for` can count.
    """

    def __init__(self, liveness: RegisterLiveness, pointer: LaneRegister, is_long: bool) -> None:
        self.slots = Counter[DType]()
        self._liveness, self._pointer, self._is_long = liveness, pointer, is_long
        self._out = CodeBuilder()
        self._counter = LaneRegister(I32, is_uniform=True)
        self._segments: list[tuple[int, Code]] = []
        self._labels = 0
        self._entries: dict[Procedure, int] = {}
        self._local: dict[LaneRegister, None] = {}

    def without_calls(self, code: Code) -> Code:
        result: Code = []
        for statement in code:
            if isinstance(statement, ProcedureCall):
                result += self._machine(statement)
            elif isinstance(statement, MaskedLoop):
                result.append(replace(statement, body=self.without_calls(statement.body)))
            else:
                result.append(statement)
        return result

    def _machine(self, call: ProcedureCall) -> Code:
        out, self._segments = self._out, []
        self._local = assigned([call])
        running = LaneRegister(BOOL, is_uniform=True)
        code: Code = []
        out.code = code
        self._enter(call, [], _END)
        self._procedure(call.procedure)

        step: Code = []
        out.code = step
        for label, segment in self._segments:
            is_due = LaneRegister(BOOL, is_uniform=True)
            out.assign(is_due, "eq", self._counter, _label(label))
            step.append(UniformIf(is_due, segment))
        out.assign(running, "ne", self._counter, _label(_END))

        out.code = code
        out.assign(running, "ne", self._counter, _label(_END))
        loop = MaskedLoop(running, _MOST_STEPS, step)
        code.append(MaskedLoop(running, _MOST_STEPS, [loop]) if self._is_long else loop)
        self._resume(call, [])
        return code

    def _new_label(self) -> int:
        self._labels += 1
        return self._labels

    def _begin(self, label: int) -> None:
        self._out.code = []
        self._segments.append((label, self._out.code))

    def _jump(self, mask: LaneRegister, if_any: int, otherwise: int) -> None:
        is_any = self._out.assign(LaneRegister(BOOL, is_uniform=True), "any", mask)
        self._out.assign(self._counter, "where", is_any, _label(if_any), _label(otherwise))

    def _procedure(self, procedure: Procedure) -> None:
        self._begin(self._entries[procedure])
        self._cut(procedure.body)
        caller = LaneRegister(I32, is_uniform=True)
        self._out.assign(caller, "sub", self._pointer, _label(1))
        self._out.code.append(LaneInstruction(self._counter, "pop", [caller], "0"))

    def _cut(self, code: Code) -> None:
        for statement in code:
            if isinstance(statement, ProcedureCall):
                live = self._liveness.at[statement]
                saved = [each for each in self._local if each in live and not each.is_global]
                after = self._new_label()
                self._enter(statement, saved, after)
                if statement.is_first:
                    self._procedure(statement.procedure)
                self._begin(after)
                self._resume(statement, saved)
            elif isinstance(statement, MaskedLoop) and _has_call(statement.body):
                turn, after = self._new_label(), self._new_label()
                self._jump(statement.test, turn, after)
                self._begin(turn)
                self._cut(statement.body)
                self._jump(statement.test, turn, after)
                self._begin(after)
            else:
                self._out.code.append(statement)

    def _places(self, saved: list[LaneRegister]) -> list[tuple[LaneRegister, str]]:
        """Each register with its slot in a frame. The first of i32's is the return address."""
        used, places = Counter({I32: 1}), []
        for register in saved:
            places.append((register, str(used[stack_word(register.dtype)])))
            used[stack_word(register.dtype)] += 1
        self.slots |= used
        return places

    def _enter(self, call: ProcedureCall, saved: list[LaneRegister], after: int) -> None:
        """Pushes a frame, and jumps to the procedure; or, if no lane calls it, to `after`."""
        out, pointer = self._out, self._pointer
        if call.is_first:
            self._entries[call.procedure] = self._new_label()
        address = out.assign(LaneRegister(I32, is_uniform=True), "copy", _label(after))
        for register, slot in [(address, "0"), *self._places(saved)]:
            out.code.append(LaneInstruction(None, "push", [pointer, register], slot))
        out.assign(pointer, "add", pointer, _label(1))
        out.move(call.arguments)
        self._jump(call.procedure.parameters[0], self._entries[call.procedure], after)

    def _resume(self, call: ProcedureCall, saved: list[LaneRegister]) -> None:
        out, pointer = self._out, self._pointer
        out.assign(pointer, "sub", pointer, _label(1))
        out.move(call.results)
        for register, slot in self._places(saved):
            out.code.append(LaneInstruction(register, "pop", [pointer], slot))
