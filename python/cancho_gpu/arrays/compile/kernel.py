"""Writes one fused `.chx` kernel for some nodes of the graph.

A node is taken as a function from coordinates to a tile, and evaluated where it is needed: a view
only changes the coordinates, and a node that is in memory is loaded. Where that cannot work, the
attempt ends with one of the exceptions of `tiling.py`, and the caller tries again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from cancho_gpu.arrays.compile import folds
from cancho_gpu.arrays.compile.chx_writer import ChxLoop, Frame, Value, width
from cancho_gpu.arrays.compile.tiles import TileWriter, apply_map
from cancho_gpu.arrays.compile.tiling import (
    NeedsMaterializing,
    NeedsRetiling,
    NotRectangular,
    Tiling,
)
from cancho_gpu.arrays.compile.windows import KernelTensors
from cancho_gpu.arrays.graph import Node, source_of
from cancho_gpu.arrays.lengths import Lengths, volume
from cancho_gpu.ir.index import Index, Var, cdiv, index, maximum
from cancho_gpu.ir.ranges import at_most
from cancho_gpu.ir.targets import Target
from cancho_gpu.ir.types import I32

_MAX_GRID_AXES = 3
_MAX_EVALUATIONS = 4  # of one node at different coordinates, before it is stored instead


@dataclass(frozen=True)
class Fused:
    """A fused kernel's text, and what it reads, writes and computes."""

    text: str
    tensors: Sequence[Node]  # in declared order: what it reads, and then `results`
    results: Sequence[Node]
    sizes: Sequence[Var]  # its `dyn` values, in declared order
    folds: frozenset[Node]  # the reductions and products in it
    computed: frozenset[Node]  # every node that it computes rather than loads


def fuse(results: Sequence[Node], stored: Container[Node], target: Target) -> Fused:
    """Writes one kernel for nodes of one shape, or raises `NeedsMaterializing`."""
    tiling = Tiling()
    while True:
        try:
            return FusedKernelWriter(results, stored, target, tiling).write()
        except NeedsRetiling as retry:
            tiling = retry.tiling


class FusedKernelWriter:
    """One attempt to write the kernel for `results`, given the nodes that are `stored`."""

    def __init__(
        self, results: Sequence[Node], stored: Container[Node], target: Target, tiling: Tiling
    ) -> None:
        self.results = results
        self.tiling = tiling
        self.is_gpu = target.is_gpu
        self._stored = stored
        self._target = target
        self.tiles = TileWriter()
        self.tensors = KernelTensors(self.tiles, self.narrow)
        self._values: dict[tuple[Node, Lengths], Value] = {}
        self._evaluations = Counter[Node]()
        self._folds: set[Node] = set()  # the reductions and products written so far
        self._grid: list[Var] = []
        self._loops: list[ChxLoop] = []  # over the tiles that the grid does not cover
        self._block = self.tiles.root  # where the results are stored
        self._tile_results(results[0].shape)

    def _tile_results(self, shape: Lengths) -> None:
        """Cuts the results into tiles, and finds the coordinates of a tile's elements."""
        axes = self.tiling.axes(shape)
        rows, columns = (index(1) if axis is None else shape[axis] for axis in axes)
        found = self.tiling.widths(rows, columns, volume(shape), is_gpu=self.is_gpu)
        widths = dict(zip(axes, found, strict=True))
        row, column = (self.lane(widths[axis]) for axis in axes)
        self.frame: Frame = (row, column)
        counts = [cdiv(length, widths.get(axis, 1)) for axis, length in enumerate(shape)]
        steps = self._step_over_tiles(counts, *axes)
        lanes = dict(zip(axes, self.frame, strict=True))
        self._coords = tuple(
            index(steps.get(axis, 0)) * widths.get(axis, 1) + (lanes.get(axis) or 0)
            for axis in range(len(shape))
        )
        self._column_step = None if axes[1] is None else steps.get(axes[1])
        self.whole_lane = None if self._column_step else column  # if it spans all of its axis

    def _step_over_tiles(
        self, counts: Sequence[Index], row_axis: int | None, column_axis: int | None
    ) -> dict[int, Var]:
        """Gives each axis of several tiles an index: the longest on the grid, the rest in loops."""
        tiled = [axis for axis in reversed(range(len(counts))) if counts[axis] != 1]
        eligible = [a for a in tiled if not (self.tiling.loops_columns and a == column_axis)]
        on_grid = sorted(eligible, key=lambda axis: -counts[axis].interval[1])[:_MAX_GRID_AXES]
        order = tiled
        if not self.is_gpu:
            # A CPU's last index runs fastest. It follows memory, but a product's tiles go down a
            # column, which keeps the right operand in the cache.
            last = [column_axis, row_axis] if self.tiling.has_matmul else []
            order = sorted(tiled, key=lambda axis: (last.index(axis) if axis in last else -1, axis))
        steps = {axis: self.tiles.var("i", counts[axis]) for axis in order if axis in on_grid}
        self._grid += steps.values()
        for axis in reversed(tiled):
            if axis not in on_grid:
                self._loops.append(loop := self.tiles.open_loop(self._block, counts[axis]))
                assert loop.body.var
                self._block = loop.body
                steps[axis] = loop.body.var
        return steps

    def lane(self, count: int) -> Var | None:
        """A new lane of `count` elements. One element needs none."""
        return self.tiles.var("lane", index(count)) if count > 1 else None

    def write(self) -> Fused:
        values = [self.at(node, self._coords, self.frame) for node in self.results]
        for node, value in zip(self.results, values, strict=True):
            self._block.items.append(self.tensors.store(node, self._coords, self.frame, value))
        for loop in reversed(self._loops):
            self.tiles.close_loop(loop)
        sizes = self._sizes()
        folds, computed = frozenset(self._folds), frozenset(self._evaluations)
        return Fused(self._text(sizes), self.tensors.nodes, self.results, sizes, folds, computed)

    def _text(self, sizes: Sequence[Var]) -> str:
        parts = dict.fromkeys(map(_name_part, self._evaluations))
        name = "fused_" + "_".join(parts)[:48].rstrip("_")
        head = list(self.tensors.declarations())
        if sizes:
            head.insert(0, f"dyn {', '.join(size.name for size in sizes)}")
        body = self.tiles.lines()
        if self._grid:
            body.insert(0, "grid " + ", ".join(f"{i} over {i.high + 1}" for i in self._grid))
        threads = f" threads {256 if self.tiling.has_matmul else 128} " if self.is_gpu else ""
        lines = [
            f"algo {name}",
            *(f"  {line}" for line in head),
            "{",
            *(f"  {line}" for line in body),
            f"}}\n\nschedule {name} for {self._target.name} {{{threads}}}\n",
        ]
        return "\n".join(lines)

    def _sizes(self) -> list[Var]:
        """The run-time sizes that the kernel's text may mention."""
        nodes = [*self._evaluations, *self.tensors.nodes]
        indices = [length for node in nodes for o in (node, *node.operands) for length in o.shape]
        indices += [start for node in nodes if node.op == "view" for start in node.attrs["starts"]]
        indices += [node.attrs["value"] for node in nodes if node.op == "length"]
        return sorted({var for each in indices for var in each.vars}, key=lambda var: var.name)

    def narrow(self, lane: Var, max_width: int = 1) -> None:
        """Ends the attempt and asks for a narrower `lane`, unless it is narrow enough already."""
        if width(lane) <= max_width:
            return
        if lane is self.frame[1]:
            self.retile(max_columns=max_width)
        if lane is self.frame[0] and max_width > 1:
            self.retile(max_rows=max_width)
        if lane is self.frame[0]:  # another axis may do better as the rows
            self.retile(row_axes_skipped=self.tiling.row_axes_skipped + 1)
        raise NotRectangular  # it is a fold's lane

    def retile(self, **changes: int) -> NoReturn:
        """Ends the attempt, and asks for another with these changes to the tiling."""
        raise NeedsRetiling(replace(self.tiling, **changes))  # type: ignore[arg-type]

    def is_in_memory(self, node: Node) -> bool:
        if node.op == "reshape" and node not in self._stored:
            return self.is_in_memory(node.operands[0])
        return node in self._stored and node not in self.results

    def at(self, node: Node, coords: Lengths, frame: Frame) -> Value:
        """The tile of `node` at `coords`, as the lanes of `frame` run.

        Where the coordinates are outside the node, the tile may hold anything.
        """
        coords = coords if node.shape else ()
        if (node, coords) not in self._values:
            self._values[node, coords] = self._compute(node, coords, frame)
        return self.tiles.oriented(self._values[node, coords], frame)

    def _compute(self, node: Node, coords: Lengths, frame: Frame) -> Value:
        tiles = self.tiles
        if node.op == "number" or 0 in node.shape:
            return tiles.number(node.attrs["value"] if node.op == "number" else 0, node.dtype)
        if self.is_in_memory(node):
            return self.tensors.load(node, coords, frame)
        self._evaluations[node] += 1
        match node.op:
            case "length" | "iota":
                return tiles.index_tile(coords[0] if coords else node.attrs["value"], frame)
            case "map":
                return self._map(node, coords, frame)
            case "view":
                return self._view(node, coords, frame)
            case "reshape":
                return self.at(node.operands[0], _before_reshape(node, coords), frame)
            case "gather":
                return self._gather(node, coords, frame)
        self._require_no_recomputation(node, coords)
        if node.op == "dot":
            return folds.matmul(self, node, coords, frame)
        return folds.reduction(self, node, coords, frame)

    def _map(self, node: Node, coords: Lengths, frame: Frame) -> Value:
        if self._evaluations[node] > _MAX_EVALUATIONS and any(
            o.op == "view" for o in node.operands
        ):
            raise NeedsMaterializing(node)
        try:
            operands = [self.at(operand, coords, frame) for operand in node.operands]
        except NeedsMaterializing as needed:
            # Packed weights are in memory, but only whole blocks of them can be read.
            raise NeedsMaterializing(
                node if needed.node.op == "constant" else needed.node
            ) from None
        return apply_map(self.tiles, node, operands)

    def _view(self, node: Node, coords: Lengths, frame: Frame) -> Value:
        x, *fill = node.operands
        at = source_of(node, coords)
        if not fill:
            return self.at(x, at, frame)
        outside = self.at(fill[0], (), frame)
        if self.is_in_memory(x) and not outside.block and 0 not in x.shape:
            return self.tensors.load(x, at, frame, outside.text)
        return self.masked(self.at(x, at, frame), at, x.shape, frame, outside)

    def masked(
        self, value: Value, at: Lengths, shape: Lengths, frame: Frame, outside: Value
    ) -> Value:
        """Replaces by `outside` the elements whose coordinates `at` are not within `shape`."""
        tiles = self.tiles
        tests = []
        for coord, length in zip(at, shape, strict=True):
            for slack in (coord, length - 1 - coord):
                if not at_most(0, slack):
                    zero = tiles.number(0, I32)
                    tests.append(tiles.apply("ge", tiles.index_tile(slack, frame), zero))
        for test in tests:
            value = tiles.apply("where", test, value, outside)
        return value

    def _gather(self, node: Node, coords: Lengths, frame: Frame) -> Value:
        """Writes a `gather` as one `pick` for each array of indices, which then offsets a read."""
        x, *index_arrays = node.operands
        along = node.attrs["along"]
        at = [index(0) if axis is None else coords[axis] for axis in along]
        for indices, axis, places in zip(
            index_arrays, node.attrs["picked"], node.attrs["places"], strict=True
        ):
            if not self.is_in_memory(indices):
                raise NeedsMaterializing(indices)
            subscripts = tuple(coords[place] for place in places)
            for lane in filter(None, frame):
                if any(lane in subscript.vars for subscript in subscripts):
                    if self.tiling.has_matmul and node not in self.results:
                        raise NeedsMaterializing(node)  # a product needs its many rows
                    self.narrow(lane)  # a pick reads one index for the whole tile
            bounds = zip(subscripts, indices.shape, strict=True)
            if not all(at_most(0, s) and at_most(s + 1, n) for s, n in bounds):
                raise NeedsMaterializing(node)
            extent = index(1) if along[axis] is None else node.shape[along[axis]]
            starts = maximum(x.shape[axis] - extent + 1, 1)
            at[axis] += self.tensors.pick(indices, subscripts, starts)
        return self.at(x, tuple(at), frame)

    def _require_no_recomputation(self, node: Node, coords: Lengths) -> None:
        """Lets a reduction or a product be fused only if no element of it is computed twice."""
        varying = [coord for coord, length in zip(coords, node.shape, strict=True) if length != 1]
        is_one_to_one = set(varying) <= set(self._coords) and len(set(varying)) == len(varying)
        if node in self._folds or not is_one_to_one:
            raise NeedsMaterializing(node)
        loops = self.tiles.block_for(coords).ancestry[1:]
        enclosing = [*self._grid, *(block.var for block in loops)]
        # It would be repeated for each value of an index that its coordinates do not use.
        unused = [var for var in enclosing if not any(var in coord.vars for coord in coords)]
        if unused == [self._column_step] and node.op == "reduce" and not self.tiling.has_matmul:
            self.retile(loops_columns=True)
        if unused:
            raise NeedsMaterializing(node)
        self._folds.add(node)


def _before_reshape(node: Node, coords: Lengths) -> Lengths:
    """The coordinates in a reshape's operand.

    They are affine only if the reshape splits axes into fixed lengths. For any other, the operand
    must be in memory, where reshaping is free.
    """
    (x,) = node.operands
    new_axes = list(zip(coords, node.shape, strict=True))
    before = []
    for length in reversed(x.shape):
        coord = index(0)
        covered = index(1)  # the product of the new axes that this one has been split into so far
        while new_axes and covered != length and covered.is_constant:
            new_coord, new_length = new_axes.pop()
            if new_length != 1:
                coord += new_coord * covered.offset
            covered = volume([covered, new_length])
        if covered != length:
            raise NeedsMaterializing(x)
        before.append(coord)
    return tuple(reversed(before))


def _name_part(node: Node) -> str:
    return str(node.attrs["function"]) if node.op == "map" else node.op
