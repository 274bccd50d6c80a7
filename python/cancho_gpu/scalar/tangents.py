"""Forward derivatives of the register IR: beside each float, its slope along one argument."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import BOOL
from cancho_gpu.scalar.registers import (
    Code,
    CodeBuilder,
    Immediate,
    LaneInstruction,
    LaneRegister,
    MaskedLoop,
    Operand,
    Procedure,
    ProcedureCall,
    walk,
    zero,
)

# The derivative of each function of one operand, as nested calls on `x`.
_SLOPES: dict[str, object] = {
    "neg": -1.0,
    "sqrt": ("divide", 0.5, ("sqrt", "x")),
    "exp": ("exp", "x"),
    "expm1": ("exp", "x"),
    "exp2": ("mul", ("exp2", "x"), math.log(2)),
    "log": ("divide", 1.0, "x"),
    "log2": ("divide", 1 / math.log(2), "x"),
    "log1p": ("divide", 1.0, ("add", "x", 1.0)),
    "sin": ("cos", "x"),
    "cos": ("neg", ("sin", "x")),
    "tanh": ("sub", 1.0, ("mul", ("tanh", "x"), ("tanh", "x"))),
    "erf": ("mul", ("exp", ("neg", ("mul", "x", "x"))), 2 / math.sqrt(math.pi)),
    "abs": ("where", ("lt", ("divide", 1.0, "x"), 0.0), -1.0, 1.0),  # by the sign, also of a zero
}
# And of each function of two, along `x` and along `y`.
_PARTIALS: dict[str, Sequence[object]] = {
    **{name: [slope] for name, slope in _SLOPES.items()},
    "add": (1.0, 1.0),
    "sub": (1.0, -1.0),
    "mul": ("y", "x"),
    "divide": (("divide", 1.0, "y"), ("neg", ("divide", ("divide", "x", "y"), "y"))),
    "pow": (
        ("where", ("eq", "y", 0.0), 0.0, ("mul", "y", ("pow", "x", ("sub", "y", 1.0)))),
        ("where", ("eq", "x", 0.0), 0.0, ("mul", ("pow", "x", "y"), ("log", "x"))),
    ),
}
_LINEAR = ("copy", "cast", "where")


class Tangents:
    """Adds to code the derivatives of its registers along `seed`."""

    def __init__(self, code: Code, seed: LaneRegister) -> None:
        self._out = CodeBuilder()
        self._procedures: dict[Procedure, Procedure] = {}
        self._tangents = {seed: LaneRegister(seed.dtype)}
        flows = [flow for statement in walk(code) for flow in _flows(statement)]
        while more := [a for a, b in flows if b in self._tangents and a not in self._tangents]:
            self._tangents |= {register: LaneRegister(register.dtype) for register in more}
        self._seed = seed
        self.code = self._block(code)

    def of(self, x: Operand) -> Operand:
        return self._tangents[x] if x in self._tangents else zero(x.dtype)

    def _block(self, code: Code) -> Code:
        with self._out.block() as block:
            for statement in code:
                if isinstance(statement, MaskedLoop):
                    statement = replace(statement, body=self._block(statement.body))
                elif isinstance(statement, ProcedureCall):
                    statement = self._call(statement)
                elif isinstance(statement, LaneInstruction):
                    self._instruction(statement)  # first, since its target may be an operand too
                block.append(statement)
        return block

    def _call(self, call: ProcedureCall) -> ProcedureCall:
        tangents, old = self._tangents, call.procedure
        if call.is_first:
            self._procedures[old] = new = Procedure(
                old.parameters + [tangents[x] for x in old.parameters if x in tangents],
                old.results + [tangents[x] for x in old.results if x in tangents],
            )
            new.body = self._block(old.body)
        arguments = [(tangents[a], self.of(b)) for a, b in call.arguments if a in tangents]
        results = [(tangents[a], tangents[b]) for a, b in call.results if a in tangents]
        return ProcedureCall(
            self._procedures[old],
            [*call.arguments, *arguments],
            [*call.results, *results],
            call.is_first,
        )

    def _instruction(self, instruction: LaneInstruction) -> None:
        out, target, operands = self._out, instruction.target, instruction.operands
        if instruction.function == "bitcast" and target and target.dtype.is_float:
            message = "a float that is read from an exception's `args` has no derivative"
            raise Refusal("usage", message, notes=["help: keep it in a variable"])
        if target not in self._tangents:
            return
        tangent = self._tangents[target]
        if target is self._seed:
            out.assign(tangent, "copy", Immediate(1.0, target.dtype))
        elif instruction.function in _LINEAR and operands[-1].dtype.is_float:
            slopes = (self.of(x) if x.dtype.is_float else x for x in operands)
            out.assign(tangent, instruction.function, *slopes)
        else:
            total: Operand = zero(target.dtype)
            for x, partial in zip(operands, _PARTIALS.get(instruction.function, ()), strict=False):
                if x in self._tangents:
                    term = out.emit(x.dtype, "mul", self.of(x), self._formula(partial, operands))
                    # What does not vary adds nothing, even if the partial is infinite.
                    is_still = out.emit(BOOL, "eq", self.of(x), zero(x.dtype))
                    term = out.emit(x.dtype, "where", is_still, zero(x.dtype), term)
                    total = out.emit(x.dtype, "add", total, term)
            out.assign(tangent, "copy", total)

    def _formula(self, formula: object, operands: Sequence[Operand]) -> Operand:
        dtype = operands[0].dtype
        if isinstance(formula, tuple):
            function, *parts = formula
            values = (self._formula(part, operands) for part in parts)
            return self._out.emit(BOOL if function in ("eq", "lt") else dtype, function, *values)
        return Immediate(formula, dtype) if isinstance(formula, float) else operands[formula == "y"]


def _flows(statement: object) -> Sequence[tuple[LaneRegister, Operand]]:
    """Each register that a statement gives a slope, with one that it gets it from."""
    if isinstance(statement, ProcedureCall):
        return [*statement.arguments, *statement.results]
    if isinstance(statement, LaneInstruction) and statement.function in (*_LINEAR, *_PARTIALS):
        if statement.target and statement.target.dtype.is_float:
            return [(statement.target, x) for x in statement.operands]
    return ()
