"""The walk over a kernel's statements, which the SIMD and the SIMT lowering share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cancho_gpu.ir import loops
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.control import is_skip_read
from cancho_gpu.ir.index import (
    Apply,
    Index,
    Var,
    index,
    maximum,
    minimum,
)
from cancho_gpu.ir.loops import Condition, Expr
from cancho_gpu.ir.tile import Tile
from cancho_gpu.ir.types import F32, I32, I64, DType, Space
from cancho_gpu.lower import casts
from cancho_gpu.lower.builder import at_least, below
from cancho_gpu.lower.elements import Coords, Elements, Storage

_COMMENT_WIDTH = 88


class Lowering(Elements[Storage]):
    """Lowers one kernel into `out`. A back end has its own reductions, sorts and products."""

    # What a back end provides

    @abstractmethod
    def lower_reduce_or_matmul(self, op: ir.Reduce | ir.Scan | ir.MatMul) -> None:
        """Computes the result of `op`, and enters its storage in `storage_of`."""

    @abstractmethod
    def sort(self, op: ir.Sort) -> None:
        """Computes the result of `op`, and enters its storage in `storage_of`."""

    @abstractmethod
    def combining_store(self, op: ir.CombiningStore) -> None:
        """Combines a tile with a window, which other instances may be combining with too."""

    def debug(self, op: ir.Print | ir.Assert) -> None:
        """Prints or asserts, if the back end has an emulator that can."""

    @abstractmethod
    def for_each_in_window(
        self, tile: Tile, window: ir.Window, indices: Tile | None, storage: Storage | None = None
    ) -> Iterator[tuple[Coords, Coords]]:
        """As `for_each_element`, and also yields each element's position in the window's tensor."""

    # Statements

    def block(self, block: ir.Block) -> None:
        """Lowers the roots of a block, in order. Inline tiles write no code where they stand."""
        outer, self.quantized_lefts = self.quantized_lefts, {}
        for op in block.ops:
            if isinstance(op, ir.Loop):
                self._loop(op)
            elif isinstance(op, ir.Pick):
                self._pick(op)
            elif isinstance(op, ir.TilePick):
                self._pick_from_tile(op)
            elif isinstance(op, ir.Break):
                with self.out.when(below(op.unless, 1)):
                    self.out.add(loops.Break())
            elif isinstance(op, ir.Store):
                self.store(op)
            elif isinstance(op, ir.CombiningStore):
                self.combining_store(op)
            elif isinstance(op, ir.Print | ir.Assert):
                self.debug(op)
            elif isinstance(op, ir.Compute) and op.result in self.fusion.materialized:
                self.materialize(op)
            elif isinstance(op, ir.Load):
                self.prefetch(op, block)
        self.quantized_lefts = outer

    def prefetch(self, load: ir.Load, block: ir.Block) -> None:
        """May prefetch an inline load where it stands, ahead of the root that will read it."""

    def store(self, op: ir.Store) -> None:
        (tile,) = op.operands
        with self.out.phase(source_line(op)):
            for coords in self.for_each_element(tile):
                self.write(*self.locate(op.window, coords, tile), self.stored(tile, coords))

    def materialize(self, op: ir.Compute) -> None:
        """Computes all of `op`'s result into storage of its own."""
        if isinstance(op, ir.Reduce | ir.Scan | ir.MatMul):
            self.lower_reduce_or_matmul(op)
            return
        if isinstance(op, ir.Sort):
            self.sort(op)
            return
        storage = self.storage_of[op.result] = self.allocate(op.result)
        with self.out.phase(source_line(op)):
            if isinstance(op, ir.Concat):
                self._concat(op, storage)
            elif isinstance(op, ir.Gather):
                self._gather(op, storage)
            elif isinstance(op, ir.SparseLoad):
                self._sparse_load(op, storage)
            else:
                self.fill(storage, op.result, lambda coords: self.compute(op, coords))

    def fill(self, storage: Storage, tile: Tile, value: Callable[[Coords], Expr]) -> None:
        for coords in self.for_each_element(tile, storage):
            self.put(storage, coords, value(coords))

    def _concat(self, op: ir.Concat, storage: Storage) -> None:
        start = 0
        for piece in op.operands:
            for coords in self.for_each_element(piece):
                moved = list(coords)
                moved[op.axis] += start
                self.put(storage, tuple(moved), self.element(piece, coords))
            start += piece.shape[op.axis]

    def _gather(self, op: ir.Gather, storage: Storage) -> None:
        table, rows = op.operands
        for row, column in self.for_each_element(op.result, storage, by_row=True):
            chosen = Var("row", 0, table.shape[0] - 1)
            self._clamp(chosen, self.element(rows, (index(0), row)), F32)
            self.put(storage, (row, column), self.element(table, (chosen.index, column)))

    def _sparse_load(self, op: ir.SparseLoad, storage: Storage) -> None:
        window, tile = op.window, op.result
        indices = None if window.indexed_axis is None else op.operands[-1]
        for coords, position in self.for_each_in_window(tile, window, indices, storage):
            outside = self.element(op.operands[0], ()) if window.ragged else None
            value = self._load(tile, *self.locate_position(window, position), outside)
            self.put(storage, coords, value)

    def _pick_from_tile(self, op: ir.TilePick) -> None:
        """Defines the pick's variable. Every thread gets the same value, so branches agree."""
        (tile,) = op.operands
        with self.out.phase():
            value = self.element(tile, (index(0),) * len(tile.shape))
            number = casts.cast(value, tile.dtype, _integer_for(op.var))
            self._clamp(op.var, self.uniform(number), number.type.dtype)

    def uniform(self, value: Expr) -> Expr:
        """An integer on which all threads agree, in a form that the target's compiler trusts."""
        return value

    def _pick(self, op: ir.Pick) -> None:
        memory, offset, _ = self.locate(op.window, (), Tile(I32, (), Space.REG, op.span))
        with self.out.phase():
            self._clamp(op.var, self.read(memory, offset, Condition(), None), memory.dtype)

    def _clamp(self, var: Var, value: Expr, dtype: DType) -> None:
        """Defines `var` as `value`, truncated and clamped to the variable's range."""
        # A CPU's indices have 64 bits, so there it is wasted work to narrow an i64 first.
        wide = I64 if dtype is I64 and not self.function.target.is_gpu else _integer_for(var)
        raw = Var(f"{var.name}_read", wide.lowest, wide.highest)
        read = self.define_from(raw, casts.cast(value, dtype, wide))
        self.out.define(var, minimum(maximum(read, var.low), var.high))
        if is_skip_read(var) and not self.function.target.is_gpu:
            self.unclamped[maximum(var, 0)] = read, var.high

    def _loop(self, loop: ir.Loop) -> None:
        storages = list(map(self.carry_storage, loop.carries, loop.operands))
        for carry, initial, storage in zip(loop.carries, loop.operands, storages, strict=True):
            if storage is not self.storage_of.get(initial):
                self.copy_to_carry(initial, carry, storage)
        self.storage_of.update(zip(loop.carries, storages, strict=True))
        self.iterate(loop, storages)
        for result, storage in zip(loop.results, storages, strict=True):
            self.storage_of[result] = self.loop_result_storage(storage, result)

    def iterate(self, loop: ir.Loop, storages: Sequence[Storage]) -> None:
        """Writes the loop itself, whose carries are in `storages`."""
        with self._branch(loop.var) if isinstance(loop, ir.If) else self.out.over(loop.var):
            self.iteration(loop, storages)

    def iteration(self, loop: ir.Loop, storages: Sequence[Storage]) -> None:
        self.block(loop.body)
        self.update_carries(loop, storages)

    @contextmanager
    def _branch(self, var: Var) -> Iterator[None]:
        """Opens the scope in which `var`, whose range has at most one value, has that value."""
        value, has_value = var.low, _holds(var.high - var.low)
        if var.low in self.unclamped:  # the clamp would be most of a scatter's work on a CPU
            value, limit = self.unclamped[var.low]
            has_value = at_least(value, 0) + at_least(limit - 1, value)
        with self.out.when(has_value):
            self.out.define(var, value)
            yield

    def carry_storage(self, carry: Tile, initial: Tile) -> Storage:
        """The storage of a carry, which may be that of its first value."""
        return self.allocate(carry)

    def loop_result_storage(self, storage: Storage, result: Tile) -> Storage:
        """The storage of a loop's result, given that of its carry."""
        return storage

    def copy_to_carry(self, source: Tile, carry: Tile, storage: Storage, comment: str = "") -> None:
        with self.out.phase(comment):
            self.fill(storage, carry, lambda coords: self.element(source, coords))

    def update_carries(self, loop: ir.Loop, storages: Sequence[Storage]) -> None:
        """Writes the yielded values to the carries, as if all at once.

        A value that would read something already overwritten goes through a temporary.
        """
        direct: list[tuple[Tile, Tile, Storage]] = []
        delayed: list[tuple[Tile, Tile, Storage]] = []
        for use, carry, storage in zip(loop.body.yields, loop.carries, storages, strict=True):
            if self.storage_of.get(use.tile) is storage:
                continue
            if self._reads_overwritten(use.tile, storage, [target for _, _, target in direct]):
                delayed.append((use.tile, carry, storage))
            else:
                direct.append((use.tile, carry, storage))
        temporaries = [self.allocate(carry) for _, carry, _ in delayed]
        for (tile, carry, _), temporary in zip(delayed, temporaries, strict=True):
            self.copy_to_carry(tile, carry, temporary)
        for tile, carry, storage in direct:
            self.copy_to_carry(tile, carry, storage, f"the next {carry.name}")
        for (_, carry, storage), temporary in zip(delayed, temporaries, strict=True):
            with self.out.phase(f"the next {carry.name}"):
                for coords in self.for_each_element(carry, storage):
                    self.put(storage, coords, self.fetch(temporary, coords))

    def _reads_overwritten(self, tile: Tile, target: Storage, written: list[Storage]) -> bool:
        """Whether `tile` reads any of `written`, or its own `target` at other coordinates."""
        for leaf, is_aligned in self.fusion.leaves(tile):
            source = self.storage_of.get(leaf)
            if any(source is other for other in written) or (source is target and not is_aligned):
                return True
        return False


def _integer_for(var: Var) -> DType:
    return I32 if var.interval[1] <= I32.highest else I64


def _holds(slack: Index) -> Condition:
    """The condition that `slack >= 0`, with a test for each side of a minimum."""
    atom = slack.atom
    if isinstance(atom, Apply) and atom.op == "min":
        return _holds(atom.a) + _holds(atom.b)
    return at_least(slack, 0)


def source_line(op: ir.Op) -> str:
    """The line that an operation stands on, for a comment."""
    text, start = op.span.source.text, op.span.start
    first = max(text.rfind("\n", 0, start) + 1, start - 4 * _COMMENT_WIDTH)
    line = " ".join(text[first : start + _COMMENT_WIDTH].partition("\n")[0].split("//")[0].split())
    return line if len(line) <= _COMMENT_WIDTH else line[: _COMMENT_WIDTH - 3] + "..."
