"""Counts a launch's bytes and operations from its tile IR, for all of its instances at once."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cancho_gpu import _native
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index, Var
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.types import F32, I64, DType, HostArray, convert
from cancho_gpu.lower.demand import live_rows
from cancho_gpu.runtime.devices.device import as_bytes
from cancho_gpu.runtime.plans import Launch

_APPLY: dict[str, Callable[[HostArray, HostArray], HostArray]] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
_FREE = ("cast", "bitcast", "wrap")
_MOST_VISITS = 1 << 22  # of a block, that are counted one by one
_SAMPLE = 1 << 16  # how many then stand for them all


@dataclass
class Work:
    """Bytes moved and operations done: a product's by its weights' type, the rest as f32."""

    bytes: int = 0
    operations: Counter[DType] = field(default_factory=Counter)
    is_estimate: bool = False  # values that the kernel computes steer it, and were guessed

    def add(self, other: Work) -> None:
        self.bytes += other.bytes
        self.operations.update(other.operations)
        self.is_estimate |= other.is_estimate


class LaunchCounter:
    """Counts launches just before they run, and remembers those that come again."""

    def __init__(self) -> None:
        self._counted: dict[object, Work] = {}

    def count(
        self, launch: Launch, parameters: Mapping[Var, int], buffers: Sequence[_native.Buffer]
    ) -> Work:
        """The work of a launch, which depends on the indices that are now in its `buffers`."""
        function = launch.function
        sizes = {var: value.evaluate(parameters) for var, value in launch.sizes.items()}
        index_tensors = picked_from(function)
        contents = {}
        for tensor, buffer in zip(function.tensors, buffers, strict=True):
            if tensor in index_tensors:
                shape = [dim.evaluate(sizes) for dim in tensor.shape]
                contents[tensor] = np.empty(shape, tensor.dtype.numpy)
                buffer.read(0, as_bytes(contents[tensor]))
        key = (function, *sizes.values(), *(indices.tobytes() for indices in contents.values()))
        if key not in self._counted:
            self._counted[key] = count(function, sizes, contents)
        return self._counted[key]


def picked_from(function: ir.Function) -> set[ir.TensorParam]:
    """The tensors whose contents steer a launch."""
    return {op.window.tensor for op in ir.walk(function.body) if isinstance(op, ir.Pick)}


def count(
    function: ir.Function, sizes: Mapping[Var, int], contents: Mapping[ir.TensorParam, HostArray]
) -> Work:
    """Counts one launch. `contents` are the values of the tensors that it picks from.

    Only rows that reach memory count. A window's bytes count once, however often it is read, and
    once more if it is written. A multiply-add is two operations. No tile is computed, so a `while`
    counts to its bound, a test of a tile counts as true, and indexed rows count as distinct.
    A block that runs millions of times is counted from a sample, whose windows count as distinct.
    """
    visits = _Visits(1, {var: np.array([size], np.int64) for var, size in sizes.items()})
    counter = _Counter(function, contents)
    with np.errstate(all="ignore"):
        counter.block(function.body, functools.reduce(_Visits.over, function.grid, visits))
        touched = counter.scattered
        for access, boxes in counter.boxes.items():
            touched[access] += int(_volumes(np.unique(np.concatenate(boxes), axis=0)).sum())
        moved = 0.0
        for (tensor, _), elements in touched.items():
            whole = math.prod(dim.evaluate(sizes) for dim in tensor.shape)
            moved += min(whole, elements) * element_bytes(tensor.dtype)
    return Work(round(moved), +counter.operations, counter.is_estimate)


def element_bytes(dtype: DType) -> float:
    return sum(dtype.parts) / dtype.block if isinstance(dtype, PackedType) else dtype.size


def _volumes(boxes: HostArray) -> HostArray:
    starts, stops = np.split(boxes, 2, axis=1)
    return np.asarray(np.maximum(stops - starts, 0).prod(axis=1))


class _Visits(NamedTuple):
    """The times that a block runs, with each index's value at each."""

    length: int
    indices: dict[Var, HostArray]
    weight: int = 1  # how many times each stands for

    def value(self, x: Index) -> HostArray:
        return x.fold(
            constant=self._constant,
            variable=self.indices.__getitem__,
            total=lambda terms, offset: sum((k * at for at, k in terms), self._constant(offset)),
            apply=lambda op, a, b: _APPLY[op](a, b),
        )

    def _constant(self, value: int) -> HostArray:
        return np.full(self.length, value, np.int64)

    def over(self, var: Var) -> _Visits:
        low = self.value(var.low)
        trips = np.maximum(self.value(var.high) + 1 - low, 0)
        total, ends = int(trips.sum()), trips.cumsum()
        is_sampled = total > _MOST_VISITS or self.weight > 1
        stride = (
            total // _SAMPLE | 1 if is_sampled else 1
        )  # odd, since loops' lengths are mostly even
        kept = np.arange(0, total, stride)
        parents = np.searchsorted(ends, kept, "right")
        outer = {known: values[parents] for known, values in self.indices.items()}
        steps = kept + (low + trips - ends)[parents]
        return _Visits(len(steps), {**outer, var: steps}, self.weight * stride)


_live_rows = functools.lru_cache(64)(live_rows)


class _Counter:
    """Walks a function, and collects its operations and the boxes of tensors that it touches."""

    def __init__(self, function: ir.Function, contents: Mapping[ir.TensorParam, HostArray]) -> None:
        self.boxes: dict[tuple[ir.TensorParam, str], list[HostArray]] = defaultdict(list)
        self.scattered = Counter[tuple[ir.TensorParam, str]]()  # elements that make no box
        self.operations = Counter[DType]()
        self.is_estimate = False
        self._rows, self._contents = _live_rows(function), contents
        self._loads: dict[ir.Tile, ir.Window] = {}

    def block(self, block: ir.Block, visits: _Visits) -> None:
        self.is_estimate |= visits.weight > 1
        for op in block.ops:
            match op:
                case ir.Loop():
                    self.block(op.body, visits.over(op.var))
                case ir.Pick():
                    self._pick(op, visits)
                case ir.Store():
                    self._touch_boxes(op.window, "written", visits)
                case ir.CombiningStore():
                    self._touch(op.window, "read", visits)
                    self._touch(op.window, "written", visits)
                    self.operations[F32] += visits.length * visits.weight * op.operands[0].size
                case ir.TilePick():
                    self._guess(op.var, visits)
                case ir.Compute() if op.result not in self._rows:
                    pass
                case ir.SparseLoad():
                    self._touch(op.window, "read", visits)
                case ir.Load():
                    self._loads[op.result] = op.window
                    self._touch_boxes(op.window, "read", visits, op.result)
                case ir.MatMul():
                    self._product(op, visits)
                case ir.Reduce() | ir.Scan() | ir.Sort() | ir.Dequant() | ir.Map():
                    if not (isinstance(op, ir.Map) and op.function in _FREE):
                        tile = op.operands[0] if isinstance(op, ir.Reduce) else op.result
                        row = math.prod(tile.shape[1:]) * visits.weight
                        self.operations[F32] += int(self._live(op.result, visits).sum()) * row

    def _touch(self, window: ir.Window, access: str, visits: _Visits) -> None:
        if window.indexed_axis is None and window.steps is None:
            self._touch_boxes(window, access, visits)
            return
        distinct = visits.length
        if window.indexed_axis is None:
            starts = np.stack([visits.value(offset) for offset in window.offsets], axis=1)
            distinct = len(np.unique(starts, axis=0))
        else:
            self.is_estimate = True
        self.scattered[window.tensor, access] += (
            distinct * visits.weight * math.prod(window.extents)
        )

    def _touch_boxes(
        self, window: ir.Window, access: str, visits: _Visits, tile: ir.Tile | None = None
    ) -> None:
        boxes = self._boxes(window, visits, tile)
        if visits.weight == 1:
            self.boxes[window.tensor, access].append(boxes)
        else:
            self.scattered[window.tensor, access] += int(_volumes(boxes).sum()) * visits.weight

    def _guess(self, var: Var, visits: _Visits) -> None:
        """Gives values to a pick from a tile: true for a test, and else its range in turn."""
        self.is_estimate = True
        low, high = visits.value(var.low), visits.value(var.high)
        if var.interval == (0, 1):
            visits.indices[var] = high
            return
        if var.low == -1:  # its ends are the values that are skipped
            low, high = low + 1, high - 1
        visits.indices[var] = low + np.arange(visits.length) % np.maximum(high - low + 1, 1)

    def _live(self, tile: ir.Tile, visits: _Visits) -> HostArray:
        return np.maximum(visits.value(self._rows[tile]), 0)

    def _pick(self, pick: ir.Pick, visits: _Visits) -> None:
        at = tuple(map(visits.value, pick.window.offsets))
        read = convert(self._contents[pick.window.tensor][at], I64)
        low, high = visits.value(pick.var.low), visits.value(pick.var.high)
        visits.indices[pick.var] = np.minimum(np.maximum(read, low), high)
        self._touch_boxes(pick.window, "read", visits)

    def _boxes(self, window: ir.Window, visits: _Visits, tile: ir.Tile | None = None) -> HostArray:
        """Each visit's starts and stops of what in a window is in bounds, and live in `tile`."""
        starts = [visits.value(offset) for offset in window.offsets]
        stops = [start + extent for start, extent in zip(starts, window.extents, strict=True)]
        if tile and tile.shape and tile.shape[0] > 1:
            axis = next(axis for axis, extent in enumerate(window.extents) if extent != 1)
            stops[axis] = starts[axis] + self._live(tile, visits)
        edges = np.stack([visits.value(edge) for edge in window.edges])
        return np.concatenate([np.maximum(starts, 0), np.minimum(stops, edges)]).T

    def _product(self, op: ir.MatMul, visits: _Visits) -> None:
        """Counts a product. Padding around a loaded right operand is not work."""
        right, kind = op.operands[1], F32
        elements: HostArray | int = right.size
        if window := self._loads.get(right):
            elements = _volumes(self._boxes(window, visits))
            kind = window.tensor.dtype if op.transpose_b else F32
            if not (kind.is_float or isinstance(kind, PackedType)):
                kind = F32  # no peak is measured for a product of integers
        products = int((self._live(op.result, visits) * elements).sum())
        self.operations[kind] += 2 * products * visits.weight
