"""The value of a tile's element, as the SIMD and the SIMT lowering both compute it.

A back end says where a materialized tile is stored, how a tile's elements are distributed over
lanes or threads, and how memory is read and written.

Methods that yield coordinates are code generators: they open loops in `out`, and yield once in
each loop body that they write, not once for each element.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from cancho_gpu.ir import loops
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import (
    Index,
    Var,
    div,
    flatten,
    index,
    mod,
    unflatten,
)
from cancho_gpu.ir.loops import Condition, Const, Expr, Memory, Region, Type
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.ranges import at_most
from cancho_gpu.ir.tile import Tile
from cancho_gpu.ir.types import BOOL, F32, I8, I32, U8, U32, DType
from cancho_gpu.lower import casts, functions, layouts
from cancho_gpu.lower.builder import Builder, at_least, below
from cancho_gpu.lower.demand import live_rows
from cancho_gpu.lower.functions import MathLibrary
from cancho_gpu.lower.fuse import Fusion
from cancho_gpu.lower.packed import Decoder, PackedRow, RowWords

Coords = tuple[Index, ...]
Storage = TypeVar("Storage")

_MAX_NESTING = 40  # the calls in one expression, beyond which it gets a local of its own


class Elements(ABC, Generic[Storage]):
    """Lowers elements into `out`. `Storage` is the back end's record of where a tile is."""

    lanes = 1

    def __init__(
        self,
        function: ir.Function,
        fusion: Fusion,
        library: MathLibrary,
        weights: Mapping[str, layouts.Interleaved | None],
    ) -> None:
        self.function = function
        self.fusion = fusion
        self.library = library
        self.weights = weights
        self.out = Builder()
        self.storage_of: dict[Tile, Storage] = {}
        # The ragged windows that are known not to hang over in the code being written.
        self.windows_in_bounds: set[ir.Window] = set()
        # By the value of each `pick ... else skip`: the number that it read, and its limit.
        self.unclamped: dict[Index, tuple[Index, Index]] = {}
        self.tensors = {
            t: Memory(t.name, _stored_type(t), Region.TENSOR, 0, t.is_written)
            for t in function.tensors
        }
        self.quantized_lefts: dict[Hashable, Any] = {}  # for later products of this block
        self._rows = live_rows(function)

    # What a back end provides

    @abstractmethod
    def allocate(self, tile: Tile) -> Storage:
        """Reserves storage for `tile`."""

    @abstractmethod
    def for_each_element(
        self, tile: Tile, storage: Storage | None = None, *, by_row: bool = False
    ) -> Iterator[Coords]:
        """Opens the loops over `tile`'s elements, to be put in `storage`, and yields in each body.

        With `by_row`, the lanes of a vector never differ in their first coordinate.
        """

    @abstractmethod
    def fetch(self, storage: Storage, coords: Coords) -> Expr:
        """Reads an element of a materialized tile."""

    @abstractmethod
    def put(self, storage: Storage, coords: Coords, value: Expr) -> None:
        """Writes an element of a materialized tile."""

    @abstractmethod
    def read(self, memory: Memory, offset: Index, inside: Condition, outside: Expr | None) -> Expr:
        """Reads an element in its compute type, or gives `outside` where `inside` fails."""

    def read_word(self, memory: Memory, offset: Index, inside: Condition) -> Expr:
        """Reads a word of packed weights, which neighbouring elements share; or gives zero."""
        return self.read(memory, offset, inside, Const(self.type(U32), 0))

    @abstractmethod
    def write(self, memory: Memory, offset: Index, inside: Condition, value: Expr) -> None:
        """Writes an element in its stored type, where `inside` holds."""

    @abstractmethod
    def number(self, value: Index | ir.Real, dtype: DType) -> Expr:
        """An index or a run-time number, as a value."""

    @abstractmethod
    def define_from(self, var: Var, value: Expr) -> Index:
        """Makes an index of an integer that has been read or computed."""

    # Elements

    def type(self, dtype: DType) -> Type:
        """The type in which this back end computes with `dtype`."""
        return Type(dtype.compute, self.lanes)

    def sums_in_order(self, op: ir.MatMul) -> bool:
        """Whether each sum of a product must be one chain in order of k, as in `strict`."""
        return self.function.target.is_strict and op.result.dtype.is_float

    def live_rows(self, tile: Tile) -> Index:
        """How many leading positions of the first axis have to be computed."""
        return self._rows.get(tile, index(tile.shape[0] if tile.shape else 1))

    def element(self, tile: Tile, coords: Coords) -> Expr:
        """The element of `tile` at `coords`: read if it is materialized, else computed here."""
        if (known := self.out.computed.get((tile, coords))) is not None:
            return known
        if not self.fusion.is_inline(tile):
            return self.fetch(self.storage_of[tile], coords)
        op = self.fusion.producer[tile]
        value = self.compute(op, coords)
        if self.fusion.uses[tile] > 1 or (tile.name and isinstance(op, ir.Map | ir.Dequant)):
            value = self.out.computed[tile, coords] = self.out.let(tile.name or "t", value)
        elif _nesting(value) > _MAX_NESTING:
            value = self.out.let("t", value)
        return value

    def compute(self, op: ir.Compute, coords: Coords) -> Expr:
        """The element of `op`'s result at `coords`, from the elements of its operands."""
        tile = op.result
        match op:
            case ir.Load():
                outside = self.element(op.operands[0], ()) if op.args else None
                memory, offset, inside = self.locate(op.window, coords, tile)
                if _is_packed(op.window.tensor):
                    return self.decoder(op, coords).value(inside, outside)
                return self._load(tile, memory, offset, inside, outside)
            case ir.Fill(value=Index() | ir.Real() as value):
                return self.number(value, tile.dtype)
            case ir.Fill(value=float() | int() as constant):
                return Const(self.type(tile.dtype), constant)
            case ir.Iota():
                return casts.rounded(self.number(coords[op.axis], tile.dtype.compute), tile.dtype)
            case ir.Map():
                args = [
                    self.element(x, ir.broadcast(coords, x.shape, index(0))) for x in op.operands
                ]
                return self._map(op, args)
            case ir.Dequant():
                return self._dequantised(op, *coords)
        return self.element(op.operands[0], _viewed(op, coords))

    def _load(
        self, tile: Tile, memory: Memory, offset: Index, inside: Condition, outside: Expr | None
    ) -> Expr:
        """Reads an element of a tensor for `tile`. A bool is a byte there."""
        if tile.dtype is not BOOL:
            return self.read(memory, offset, inside, outside)
        byte = self.read(memory, offset, inside, outside and casts.cast(outside, BOOL, U8))
        return casts.cast(byte, U8, BOOL)

    def stored(self, tile: Tile, coords: Coords) -> Expr:
        """An element as `write` takes it for a tensor."""
        value = self.element(tile, coords)
        return casts.cast(value, BOOL, U8) if tile.dtype is BOOL else value

    def read_index(self, indices: Tile, number: Index) -> Index:
        """The element of a tile of i32 that has a row-major `number`, as an index."""
        value = self.element(indices, unflatten(number, indices.shape))
        return self.define_from(
            Var(f"{indices.name or 'index'}_at", I32.lowest, I32.highest), value
        )

    def decoder(self, load: ir.Load, coords: Coords) -> Decoder:
        """The decoder for an element of a load of packed weights."""
        window, tensor = load.window, load.window.tensor
        dtype = tensor.dtype
        assert isinstance(dtype, PackedType)
        position = window.position(coords, load.result.shape)
        readable = Condition()
        # Whatever is in the tensor may be read, so this test is the same for a whole block.
        if window.ragged and window not in self.windows_in_bounds:
            blocks = [[*of[:-1], div(of[-1], dtype.block)] for of in (position, tensor.shape)]
            for block, edge in zip(*blocks, strict=True):
                readable += at_least(block, 0) + below(block, edge)
        layout = self.weights.get(tensor.name)
        number = flatten(position[:-1], tensor.shape[:-1])
        row = PackedRow(dtype, tensor.shape[-1], layout)
        words = RowWords(dtype, self.tensors[tensor], layout, row, number, readable)
        return Decoder(self, words, position[-1])

    def locate(
        self, window: ir.Window, coords: Coords, tile: Tile
    ) -> tuple[Memory, Index, Condition]:
        """The memory and offset of a window's element, and the condition for it to be inside."""
        return self.locate_position(window, window.position(coords, tile.shape))

    def locate_position(
        self, window: ir.Window, position: Coords
    ) -> tuple[Memory, Index, Condition]:
        """As `locate`, for a position in the window's tensor."""
        inside = Condition()
        if window.ragged and window not in self.windows_in_bounds:
            tests = within(position, position, window).tests
            inside = Condition(tuple(test for test in tests if not self._is_required(test)))
        elif (axis := window.indexed_axis) is not None:
            inside = at_least(position[axis], 0) + below(position[axis], window.edges[axis])
        layout = None if _is_packed(window.tensor) else self.weights.get(window.tensor.name)
        offset = layouts.offset(layout, position, window.tensor.shape)
        return self.tensors[window.tensor], offset, inside

    def _is_required(self, test: loops.Test) -> bool:
        """Whether one of the kernel's `require`s already shows that `test` holds."""
        left, relation, right = test
        slack = right - left - 1 if relation == "<" else left - right
        return any(at_most(each.slack, slack) for each in self.function.requirements)

    def _map(self, op: ir.Map, args: list[Expr]) -> Expr:
        source, dtype = op.operands[0].dtype, op.result.dtype
        match op.function:
            case "cast":
                return casts.cast(args[0], source, dtype)
            case "wrap":
                return args[0].convert(dtype)
            case "bitcast":
                return casts.widened(casts.narrowed(args[0], source).bitcast(dtype))
            case "where":
                return args[0].select(args[1], args[2])
        return casts.rounded(self.library(op.function, *args), dtype)

    def _dequantised(self, op: ir.Dequant, row: Index, column: Index) -> Expr:
        codes, _, gains = op.operands
        code = self.element(codes, (row, div(column, op.scheme.codes_per_byte))).convert(I32)
        if op.scheme.codes_per_byte == 2:
            code = code >> self.number(mod(column, 2) * 4, I32) & 15
        if op.scheme.code == "e2m1":
            value = functions.e2m1(code)
        else:
            value = (code - 8 if op.scheme.code == "offset8" else code).convert(F32)
        return (
            value * self.group_scale(op, row, div(column, op.group)) * self.element(gains, (row,))
        )

    def group_scale(self, op: ir.Dequant, row: Index, group: Index) -> Expr:
        scale = self.element(op.operands[1], (row, group))
        return functions.e4m3(scale.convert(I32)) if op.scheme.scale is I8 else scale


def _is_packed(tensor: ir.TensorParam) -> bool:
    return isinstance(tensor.dtype, PackedType)


def _stored_type(tensor: ir.TensorParam) -> DType:
    if _is_packed(tensor):
        return U32
    return U8 if tensor.dtype is BOOL else tensor.dtype


def _nesting(value: Expr) -> int:
    return sum(isinstance(part, loops.Call) for part in loops.subexpressions(value))


def within(first: Sequence[Index], last: Sequence[Index], window: ir.Window) -> Condition:
    """The condition that the box from `first` to `last`, both included, is inside a window."""
    inside = Condition()
    for low, high, edge in zip(first, last, window.edges, strict=True):
        inside += at_least(low, 0) + below(high, edge)
    return inside


def _viewed(op: ir.Compute, coords: Coords) -> Coords:
    """The coordinates in the operand of a transpose, slice or reshape of its result's element."""
    if isinstance(op, ir.Transpose):
        return coords[::-1]
    if isinstance(op, ir.Slice):
        return tuple(at + offset for at, offset in zip(coords, op.offsets, strict=True))
    assert isinstance(op, ir.Reshape), f"{type(op).__name__} has no lowering"
    return unflatten(flatten(coords, op.result.shape), op.operands[0].shape)
