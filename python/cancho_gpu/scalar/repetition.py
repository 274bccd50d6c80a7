"""Loops and recursion, and the limits that make both end."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cancho_gpu.ir.types import BOOL, I32, DType
from cancho_gpu.scalar.paths import RESULT, Carries, ExitKind, LanePath, older_than
from cancho_gpu.scalar.raising import Raising
from cancho_gpu.scalar.registers import (
    Immediate,
    LaneRegister,
    Mask,
    MaskedLoop,
    Operand,
    Procedure,
    ProcedureCall,
    as_operand,
)
from cancho_gpu.scalar.values import Number, Value, map_leaves, serials

# More than any loop of our own library takes: a float's remainder needs one for each exponent.
_LIBRARY_TURNS = 4096


class ScalarLimits(NamedTuple):
    depth: int  # of recursive calls within each other
    turns: int  # of loops and recursive calls, in all, for one element


@dataclass
class _Recursion:
    """A procedure that is being translated. Its arguments and its result are in `RESULT`."""

    procedure: Procedure
    inputs: Carries
    outputs: Carries
    serial: int
    has_changed: bool = False


class Repetition(Raising):
    def __init__(self, arguments: Sequence[DType], limits: ScalarLimits) -> None:
        super().__init__(arguments)
        self.limits = limits
        self.turns = LaneRegister(I32, is_global=True)
        self.stack_pointer = LaneRegister(I32, is_uniform=True, is_global=True)
        self._recursions: dict[Hashable, _Recursion] = {}
        self._loops = 0  # around what is being translated

    def _count_turn(self) -> None:
        self.assign(self.turns, "add", self.turns, self.emit(I32, "cast", as_operand(self.mask)))

    def _abort_if_spent(self, mask: Mask) -> Mask:
        """Ends the lanes of `mask` that have had too many turns, and tells which have not."""
        is_spent = self.compare("gt", self.turns, self.limits.turns)
        message = (
            f"loops and recursive calls took more than {self.limits.turns:,} turns;"
            " `cg.vectorize(turns=...)` sets that limit"
        )
        self.abort(self.both(mask, is_spent), RuntimeError, message)
        return self.negated(is_spent)

    def can_take(self, count: Number) -> bool:
        """Whether a loop of so many turns, here, is sure to end and so need not count them."""
        is_outermost = not self._loops and not self._recursions
        return is_outermost and isinstance(count, int) and 0 < count <= self.limits.turns

    def repeat(self, turn: Callable[[], None], *, is_counted: bool, most: int = 0) -> None:
        """Translates `turn` again and again, until every lane has left it or had `most` turns.

        The lanes that have left run on with values that nothing reads. What they had when they left
        is kept in carries of its own, so that only what is used later costs a `where`.
        """
        entry, span, serial = LanePath(self.mask, self.state), self.span, next(serials)
        staying, leaving = Carries(self, entry.state), Carries(self, entry.state)
        alive = LaneRegister(BOOL)
        # A loop around a recursive call has no bound of its own, so it tests at each turn.
        tests_each_turn = is_counted and bool(self._recursions)

        def counted_turn() -> None:
            self.span = span
            if is_counted:
                self._count_turn()
            if tests_each_turn:
                self.keep(self._abort_if_spent(self.mask))
            turn()

        self._loops += 1
        while True:
            with self.block() as body, self.catching(*self.exits) as exits:
                going = self.follow(LanePath(alive, staying.state), counted_turn)
                gone = [LanePath(True, leaving.state), *itertools.chain(*exits.values())]
                stayed = older_than(serial, going[0].state) if going else staying.state
                kept = older_than(serial, self.merged(gone))
                if staying.widen(stayed) | leaving.widen(kept):
                    continue
                left = {kind: LaneRegister(BOOL) for kind, paths in exits.items() if paths}
                masks = {alive: self.either(*(path.mask for path in going))}
                for kind, mask in left.items():
                    masks[mask] = self.either(mask, *(path.mask for path in exits[kind]))
                flags = [(register, as_operand(mask)) for register, mask in masks.items()]
                self.move(staying.moves(stayed) + leaving.moves(kept) + flags)
                break
        self._loops -= 1

        self.move(staying.moves(entry.state) + leaving.moves(entry.state))
        self.move([(x, as_operand(x is alive and entry.mask)) for x in masks])
        bound = most or (self.limits.turns + 1 if is_counted else _LIBRARY_TURNS)
        self.code.append(MaskedLoop(alive, bound, body))
        self.span = span
        is_within: Mask = True
        if is_counted and not tests_each_turn:
            is_within = self._abort_if_spent(self.either(*masks))
        for kind, mask in left.items():
            self.send(kind, LanePath(self.both(mask, is_within), dict(leaving.state)))
        if most and going:
            self.send(ExitKind.DONE, LanePath(alive, dict(staying.state)))

    def call_recursive(
        self, key: Hashable, arguments: Value, run: Callable[[Value], Value]
    ) -> Value:
        """Calls the procedure for `key`, which the outermost such call makes of `run`."""
        self._count_turn()
        self.keep(self._abort_if_spent(self.mask))
        is_full = LaneRegister(BOOL, is_uniform=True)
        self.assign(is_full, "ge", self.stack_pointer, Immediate(self.limits.depth, I32))
        too_deep = self.emit(BOOL, "and", as_operand(self.mask), is_full)
        message = (
            f"recursion went more than {self.limits.depth:,} calls deep;"
            " `cg.vectorize(depth=...)` sets that limit"
        )
        self.abort(too_deep, RecursionError, message)
        self.keep(self.negated(too_deep))

        caller = LanePath(self.mask, self.state)
        is_first = key not in self._recursions
        recursion = self._define(key, caller, arguments, run) if is_first else self._recursions[key]
        given = older_than(recursion.serial, caller.state) | {RESULT: arguments}
        recursion.has_changed |= recursion.inputs.widen(given)
        procedure, outputs = recursion.procedure, recursion.outputs
        returned, raised = procedure.results[:2]
        own = {
            result: LaneRegister(result.dtype, result.is_weak)
            for result in (returned, raised, *outputs.registers)
        }
        # A parameter that is passed on unchanged is read too, so an earlier call must save it.
        passed: dict[LaneRegister, Operand] = {x: x for x in recursion.inputs.registers}
        passed.update(recursion.inputs.moves(given))
        moves = [(procedure.parameters[0], as_operand(caller.mask)), *passed.items()]
        results = [(copy, result) for result, copy in own.items()]
        self.code.append(ProcedureCall(procedure, moves, results, is_first))

        def renamed(leaf: Value) -> Value:
            return own.get(leaf, leaf) if isinstance(leaf, LaneRegister) else leaf

        after = caller.state | {key: map_leaves(renamed, x) for key, x in outputs.state.items()}
        has_result, result = RESULT in after, after.pop(RESULT, None)
        self.send(ExitKind.RAISE, LanePath(self.both(caller.mask, own[raised]), dict(after)))
        self.mask, self.state = caller.mask, after
        self.keep(has_result and own[returned])
        return result

    def _define(
        self, key: Hashable, caller: LanePath, arguments: Value, run: Callable[[Value], Value]
    ) -> _Recursion:
        """Translates a procedure until it is known what its calls pass, give and raise."""
        mask, returned, raised = (LaneRegister(BOOL) for _ in range(3))
        procedure = Procedure([mask], [returned, raised])
        inputs = Carries(self, caller.state | {RESULT: arguments})
        outputs = Carries(self, caller.state)
        self._recursions[key] = recursion = _Recursion(procedure, inputs, outputs, next(serials))
        while True:
            recursion.has_changed, sites = False, len(self.sites)
            with self.block() as procedure.body, self.catching(ExitKind.RAISE) as exits:
                entry = LanePath(mask, inputs.state)
                returning = self.follow(entry, lambda: self.hold(run(self.take())))
                raising = exits[ExitKind.RAISE]
                paths = returning + raising
                end = older_than(recursion.serial, self.merged(paths)) if paths else caller.state
                if outputs.widen(end) or recursion.has_changed or len(self.sites) > sites:
                    continue
                masks = (self.either(*(x.mask for x in each)) for each in (returning, raising))
                flags = zip((returned, raised), map(as_operand, masks), strict=True)
                self.move([*outputs.moves(end), *flags])
                break
        procedure.parameters += inputs.registers
        procedure.results += outputs.registers
        del self._recursions[key]
        return recursion
