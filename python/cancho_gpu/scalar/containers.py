"""Tuples, lists and captured arrays: making them, indexing them and iterating."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import BOOL, I32, DType
from cancho_gpu.scalar.captures import Captures
from cancho_gpu.scalar.paths import ExitKind, LanePath
from cancho_gpu.scalar.raising import FormattedText, NewException
from cancho_gpu.scalar.registers import LaneRegister
from cancho_gpu.scalar.values import (
    AnyList,
    ChosenList,
    Iteration,
    ListCopy,
    LocalList,
    Mismatch,
    Number,
    StateOwner,
    TableView,
    Value,
    described,
    is_number,
    map_leaves,
    unsupported,
)

MAX_ITEMS = 256  # of a list, each of which is a register
_MOST_CHOICES = 16  # a longer tuple of constants is looked up in memory


class Containers(Captures):
    """A list's items are in the state, so that they merge as variables do."""

    def new_list(self, items: Sequence[Value], dtype: DType | None = None) -> LocalList:
        self.set_items(made := LocalList(dtype), items)
        return made

    def copied(self, value: Value) -> Value:
        """A value in which each list is a `ListCopy`."""

        def copy(x: Value) -> Value:
            if not isinstance(x, LocalList | ChosenList):
                return x
            sources = [each for _, each in x.options] if isinstance(x, ChosenList) else [x]
            for each in sources:
                self.state[each, "is copied"] = True
            return ListCopy(self.copied(self.items(x)), sources[0].dtype)

        return map_leaves(copy, value)

    def set_items(self, target: AnyList, items: Sequence[Value]) -> None:
        if isinstance(target, ChosenList):
            for mask, each in target.options:
                self.set_items(each, self.choose(mask, tuple(items), self.items(each)))
            return
        if isinstance(target, ListCopy) or (target, "is copied") in self.state:
            raise unsupported(
                "a change to a list that takes another's place in a branch or a loop",
                "keep one list, and assign to all its items with `v[:] = ...`",
            )
        if isinstance(items, Mismatch):
            raise items.refusal("the list")
        if len(items) > MAX_ITEMS:
            notes = ["help: look values up in a captured array, which may have any size"]
            raise Refusal("limit", f"a list has at most {MAX_ITEMS} items", notes=notes)
        if dtype := target.dtype:
            items = [
                x if isinstance(x, AnyList) else self.converted(self.number(x), dtype)
                for x in items
            ]
        self.state[target, "items"] = tuple(items)

    def converted(self, x: Number, dtype: DType) -> Number:
        if isinstance(x, LaneRegister) and (x.dtype, x.is_weak) == (dtype, False):
            return x
        return self.truth(x) if dtype is BOOL else self.into(LaneRegister(dtype), "copy", x)

    def items(self, x: Value) -> tuple[Value, ...]:
        """The items of a sequence whose length is a constant."""
        if isinstance(x, ListCopy):
            return x.items
        if isinstance(x, ChosenList):
            x = self.among([(mask, self.items(each)) for mask, each in x.options])
        if isinstance(x, LocalList) and isinstance(x := self.state[x, "items"], Mismatch):
            raise unsupported(
                "a list whose length, or kind of item, differs between elements or turns",
                "make it at its full size, as `[0] * 8`, and keep a count; for rows that"
                " change places, use tuples",
            )
        if isinstance(x, tuple):
            return x
        iteration = self.used(x)
        length = self.fixed(iteration.length, "a sequence's length")
        if length > MAX_ITEMS:
            notes = ["help: go over it with `for`, or a generator in `sum`"]
            raise Refusal("limit", f"a list has at most {MAX_ITEMS} items", notes=notes)
        found = []
        for position in range(length):
            with self.catching(ExitKind.CONTINUE) as skipped:
                path = LanePath(self.mask, self.state)
                kept = self.follow(path, lambda: found.append(iteration.item(position)))  # noqa: B023
            if kept and skipped[ExitKind.CONTINUE]:
                raise unsupported("a list whose `if` differs between elements", "use a `for` loop")
            self.join(kept + skipped[ExitKind.CONTINUE])
        return tuple(found)

    def used(self, x: Value) -> Iteration:
        """A new iterator over a sequence. If that is an iterator itself, it is used up."""
        if (sequence := self.iteration(x)).once:
            if (sequence.once, "is used") in self.state:
                raise unsupported("a second use of an iterator", "make it again, or make a list")
            self.state[sequence.once, "is used"] = True
        return replace(sequence, once=StateOwner())

    def iteration(self, x: Value) -> Iteration:
        match x:
            case Iteration():
                return x
            case TableView(source=source, axis=axis):
                return Iteration(source.shape[axis], lambda at: self._row(x, at))
            case tuple() | LocalList() | ChosenList() | ListCopy():
                length = len(self.items(x))
                is_unrolled = not self._is_table(x)
                return Iteration(length, lambda at: self._item(x, at, length), is_unrolled)
            case enum.EnumType() | Mapping() | set() | frozenset():
                return self.iteration(self.lift(tuple(x)))
        notes = ["help: use a `range`, a tuple, a list or a captured array"]
        raise Refusal("type", f"{described(x)} is not a sequence", notes=notes)

    def _is_table(self, x: Value) -> bool:
        is_long = isinstance(x, tuple) and len(x) > _MOST_CHOICES
        return is_long and all(type(item) in (bool, int, float) for item in x)

    def _item(self, x: Value, at: Number, length: int) -> Value:
        if len(items := self.items(x)) != length:
            raise unsupported("a loop over a list whose length changes", "go over a copy")
        if not isinstance(at, LaneRegister):
            return items[int(at)]
        if self._is_table(x):
            dtype = BOOL if set(map(type, x)) == {bool} else self.common(*x).dtype
            return self._row(self._table_of(x, dtype), at)
        return self.among([(self.equal(at, n), item) for n, item in enumerate(items)])

    def _row(self, table: TableView, at: Number) -> Value:
        source, axis = table.source, table.axis
        row = self.affine(self.as_int(at), source.shape[axis], table.row)
        if axis + 1 < len(source.shape):
            return TableView(source, axis + 1, row)
        index = self.into(LaneRegister(I32), "copy", row)
        element = self._read("gather", source.name, source.dtype, index)
        element.is_weak = source.is_weak
        return element

    def _position(self, at: Value, length: Number) -> Number:
        """An index from the start. Lanes whose index is out of range raise."""
        at = self.whole(at, "an index")

        if not isinstance(at, LaneRegister) and not isinstance(length, LaneRegister):
            is_inside, position = -length <= at < length, at % max(length, 1)
        else:
            lowest = self.apply("neg", length) if isinstance(length, LaneRegister) else -length
            is_inside = self.both(self.compare("ge", at, lowest), self.compare("lt", at, length))
            at = self.as_int(at)
            is_negative = self.compare("lt", at, 0) if isinstance(at, LaneRegister) else at < 0
            position = self.select(is_negative, self.apply("add", at, length), at)
        text = FormattedText(["index ", (at, ""), " is out of range for length ", (length, "")])
        self.branch(is_inside, lambda: None, lambda: self.throw(NewException(IndexError, (text,))))
        return position  # type: ignore[no-any-return]

    def is_array(self, x: Value) -> bool:
        """Whether NumPy made a list, whose slices and operators are then not a list's."""
        if isinstance(x, ChosenList):
            x = x.options[0][1]
        return isinstance(x, LocalList | ListCopy) and x.dtype is not None

    def subscript(self, x: Value, at: Value) -> Value:
        if type(at) is tuple and isinstance(x, TableView | AnyList):
            return functools.reduce(self.subscript, at, x)
        if isinstance(x, Iteration) and x.once:
            raise unsupported("an index into an iterator", "make a list of it")
        if isinstance(at, slice):
            if isinstance(x, TableView) or self.is_array(x):
                raise unsupported("a slice of an array", "loop over a `range` of indices")
            items = self.items(x)[at]
            return items if isinstance(x, tuple | Iteration) else self.new_list(items)
        sequence = self.iteration(x)
        return sequence.item(self._position(at, sequence.length))

    def store_item(self, x: Value, at: Value, value: Value) -> None:
        if not isinstance(x, AnyList):
            raise unsupported(
                f"an assignment to an item of {described(x)}",
                "only a list that the function makes can change; copy with `list(...)`",
            )
        if type(at) is tuple:
            self.store_item(self.subscript(x, at[:-1]), at[-1], value)
            return
        items = list(self.items(x))
        if self.is_array(x):
            if isinstance(items[0] if items else None, AnyList):
                raise unsupported("an assignment to rows of an array", "assign to each item")
            if isinstance(at, slice) and is_number(value):
                value = (value,) * len(items[at])
        if isinstance(at, slice):
            new, count = self.items(value), len(items[at])
            if len(new) != count and (self.is_array(x) or at.step not in (None, 1)):
                notes = ["help: assign as many as the slice has"]
                raise Refusal("type", f"{len(new)} values cannot go to {count} items", notes=notes)
            items[at] = new
        else:
            at = self._position(at, len(items))
            items = [self.choose(self.equal(at, n), value, old) for n, old in enumerate(items)]
        for item in items:
            if isinstance(item, Mismatch):
                raise item.refusal("an item of the list")
        self.set_items(x, items)
