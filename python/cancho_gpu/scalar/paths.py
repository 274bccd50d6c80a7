"""Control flow as masks: each lane is on one path, and paths merge where Python's would meet."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from cancho_gpu.ir.types import DType
from cancho_gpu.scalar.arithmetic import LaneArithmetic
from cancho_gpu.scalar.registers import LaneRegister, Mask, Move, zero
from cancho_gpu.scalar.values import ABSENT, StateOwner, Value, combined, outliving

State = dict[tuple[StateOwner, str], Value]

RESULT = (StateOwner(), "result")  # holds the value of an arm or a call while its paths merge


class LanePath(NamedTuple):
    """The lanes that came one way, and the variables and lists as they have them."""

    mask: Mask
    state: State


class ExitKind(enum.Enum):
    """A way to leave a block. `DONE` is a loop's end by its own test."""

    DONE = enum.auto()
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()
    RAISE = enum.auto()


Exits = dict[ExitKind, list[LanePath]]


class Unreachable(Exception):  # noqa: N818 - it is no error
    """No lane gets to the code that is being translated."""


def older_than(serial: int, state: State) -> State:
    """The entries that outlive a turn or a call, which began at `serial`."""
    return {key: outliving(serial, x) for key, x in state.items() if key[0].serial < serial}


class Paths(LaneArithmetic):
    """Follows the current path, whose lanes are `mask`, and collects those that leave it."""

    def __init__(self, arguments: Sequence[DType]) -> None:
        super().__init__(arguments)
        self.mask: Mask = True
        self.state: State = {}
        self.exits: Exits = {}

    @contextmanager
    def catching(self, *kinds: ExitKind) -> Iterator[Exits]:
        """Collects the paths that leave in these ways. Lanes that nothing collects just end."""
        caught: Exits = {kind: [] for kind in kinds}
        outer, self.exits = self.exits, self.exits | caught
        try:
            yield caught
        finally:
            self.exits = outer

    def send(self, kind: ExitKind, path: LanePath) -> None:
        if path.mask is not False and kind in self.exits:
            if kind is not ExitKind.RETURN:
                path.state.pop(RESULT, None)
            self.exits[kind].append(path)

    def leave(self, kind: ExitKind) -> NoReturn:
        self.send(kind, LanePath(self.mask, self.state))
        raise Unreachable

    def leave_unless(self, test: Mask, kind: ExitKind) -> None:
        self.send(kind, LanePath(self.both(self.mask, self.negated(test)), dict(self.state)))
        self.keep(test)

    def keep(self, test: Mask) -> None:
        """Goes on with only the lanes for which `test` holds."""
        self.mask = self.both(self.mask, test)
        if self.mask is False:
            raise Unreachable

    def follow(self, path: LanePath, run: Callable[[], object]) -> list[LanePath]:
        """Translates `run` for a path, and gives the path that comes out, if any does."""
        self.mask, self.state = path.mask, dict(path.state)
        try:
            self.keep(True)
            run()
        except Unreachable:
            return []
        return [LanePath(self.mask, self.state)]

    def resume(self, paths: Sequence[LanePath], run: Callable[[], object]) -> list[LanePath]:
        """As `follow`, for the lanes of any number of paths."""
        if not paths:
            return []
        self.join(paths)
        return self.follow(LanePath(self.mask, self.state), run)

    def choose(self, mask: Mask, a: Value, b: Value) -> Value:
        """As `select`, for any values."""
        if isinstance(mask, bool):
            return a if mask else b
        return combined(a, b, lambda x, y: self.select(mask, x, y))

    def merged(self, paths: Sequence[LanePath]) -> State:
        """One state for several paths. The lanes that are on none have the first one's."""
        first = paths[0].state
        state = dict(first)
        for mask, other in paths[1:]:
            for key in state | other:
                if (value := other.get(key, ABSENT)) is not first.get(key, ABSENT):
                    state[key] = combined(
                        value,
                        state.get(key, ABSENT),
                        lambda x, y: self.select(mask, x, y),  # noqa: B023 - it is called here
                    )
        return state

    def join(self, paths: Sequence[LanePath]) -> None:
        """Goes on with the lanes of all these paths."""
        if not paths:
            raise Unreachable
        self.state = self.merged(paths)
        self.mask = self.either(*(path.mask for path in paths))

    def branch(self, test: Mask, then: Callable[[], Value], other: Callable[[], Value]) -> Value:
        """Translates an `if`, and gives its arms' merged values."""
        if isinstance(test, bool):
            return then() if test else other()
        mask, state = self.mask, self.state
        masks = self.both(mask, test), self.both(mask, self.negated(test))
        taken = self.follow(LanePath(masks[0], state), lambda: self.hold(then()))
        paths = self.follow(LanePath(masks[1], state), lambda: self.hold(other())) + taken
        self.join(paths)
        if {path.mask for path in paths} == set(masks):
            self.mask = mask
        return self.take()

    def hold(self, value: Value) -> None:
        self.state[RESULT] = value

    def take(self) -> Value:
        return self.state.pop(RESULT)


class Carries:
    """A state in which the numbers that differ between visits are in registers of its own.

    A loop or a procedure is translated again until its carries no longer `widen`.
    """

    def __init__(self, out: LaneArithmetic, state: State) -> None:
        self.state = dict(state)
        self.registers: dict[LaneRegister, None] = {}
        self._out = out

    def widen(self, state: State) -> bool:
        """Makes room for another state, and tells whether that changed anything."""
        before = self.state
        self.state = {
            key: combined(before.get(key, ABSENT), state.get(key, ABSENT), self._wider)
            for key in before | state
        }
        return any(value is not before.get(key, ABSENT) for key, value in self.state.items())

    def _wider(self, held: Value, new: Value) -> Value:
        if new is ABSENT or (held is ABSENT and not isinstance(new, LaneRegister)):
            return held if new is ABSENT else new
        register = self._out.merged_type(held, new)
        if held in self.registers:
            if (held.dtype, held.is_weak) == (register.dtype, register.is_weak):
                return held
            del self.registers[held]
        self.registers[register] = None
        return register

    def moves(self, state: State) -> list[Move]:
        """What puts a state that fits into the registers."""
        sources: dict[LaneRegister, Value] = {}

        def note(held: Value, new: Value) -> Value:
            if held in self.registers:
                sources[held] = new
            return held

        for key, held in self.state.items():
            combined(held, state.get(key, ABSENT), note)
        return [
            (held, zero(held.dtype) if new is ABSENT else self._out.operand(new, held.dtype))
            for held, new in sources.items()
        ]
