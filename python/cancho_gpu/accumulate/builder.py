"""Builds the tile IR of a plan, and of the kernels in it that are derived from a user's kernel."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cancho_gpu.compiler import builtin
from cancho_gpu.diagnostics import Span
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import SIZE_MAX, Index, IndexLike, Var, index, maximum, minimum, product
from cancho_gpu.ir.index import unflatten as coordinates
from cancho_gpu.ir.targets import Schedule, Target
from cancho_gpu.ir.tile_plan import KernelCall, PlanFunction
from cancho_gpu.ir.types import DType, Shape, Space

_KERNELS = Path(__file__).parent / "kernels"


@functools.cache
def helper(name: str, target: Target, **constants: float | DType) -> ir.Function:
    """One of the kernels in `kernels/`."""
    template = builtin(_KERNELS / f"{name}.chx")
    return template.function(template.constants(constants), target)


def helper_text(name: str) -> str:
    return builtin(_KERNELS / f"{name}.chx").module.source.text


def extent_of(axis: Var) -> Index:
    """The length of an axis of the grid."""
    return maximum(axis.high + 1, 0)


class BodyBuilder:
    """Appends operations to a kernel's body, in the innermost loop that is open."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.body = self._block = ir.Block()

    def append(self, op: ir.Op) -> None:
        self._block.ops.append(op)

    @contextlib.contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    @contextlib.contextmanager
    def loop(self, var: Var, kind: type[ir.Loop] = ir.Loop) -> Iterator[Var]:
        self.append(loop := kind(self.span, (), var, (), ir.Block()))
        with self.inside(loop.body):
            yield var

    @contextlib.contextmanager
    def instance(self, number: Var, axes: Sequence[Var]) -> Iterator[dict[Var, Var]]:
        """Gives a variable for each of some axes of a grid, at the instance with this `number`.

        Each is the variable of an `If` that always runs, which lets it keep its axis's range.
        """
        if len(axes) == 1:
            yield {axes[0]: number}
            return
        bound = {}
        with contextlib.ExitStack() as scopes:
            position = coordinates(number.index, [extent_of(axis) for axis in axes])
            for axis, at in zip(axes, position, strict=True):
                var = Var(axis.name, maximum(at, 0), minimum(at, axis.high))
                bound[axis] = scopes.enter_context(self.loop(var, ir.If))
            yield bound

    def _uses(self, *tiles: ir.Tile, borrowed: bool = False) -> tuple[ir.Use, ...]:
        return tuple(ir.Use(tile, self.span, borrowed) for tile in tiles)

    def _tile(self, dtype: DType, shape: Shape, space: Space = Space.REG) -> ir.Tile:
        return ir.Tile(dtype, shape, space, self.span)

    def _compute(self, op: ir.Compute) -> ir.Tile:
        self.append(op)
        return op.result

    def fill(self, dtype: DType, shape: Shape, value: float | Index | ir.Real) -> ir.Tile:
        return self._compute(ir.Fill(self.span, (), self._tile(dtype, shape), value))

    def iota(self, dtype: DType, length: int) -> ir.Tile:
        return self._compute(ir.Iota(self.span, (), self._tile(dtype, (length,)), 0))

    def map(self, function: str, dtype: DType, *operands: ir.Tile) -> ir.Tile:
        is_fragment = any(tile.space is Space.FRAG for tile in operands)
        result = self._tile(dtype, operands[0].shape, Space.FRAG if is_fragment else Space.REG)
        return self._compute(ir.Map(self.span, self._uses(*operands), result, function))

    def reshape(self, tile: ir.Tile, shape: Shape) -> ir.Tile:
        if tile.shape == shape:
            return tile
        return self._compute(ir.Reshape(self.span, self._uses(tile), self._tile(tile.dtype, shape)))

    def slice(self, tile: ir.Tile, offsets: Sequence[Index], shape: Shape) -> ir.Tile:
        """A part of a tile, which it borrows."""
        uses, result = self._uses(tile, borrowed=True), self._tile(tile.dtype, shape)
        return self._compute(ir.Slice(self.span, uses, result, tuple(offsets)))

    def load(
        self,
        window: ir.Window,
        shape: Shape | None = None,
        outside: float | Index | ir.Real = 0,
    ) -> ir.Tile:
        dtype = window.tensor.dtype
        operands = [self.fill(dtype, (), outside)] if window.ragged else []
        result = self._tile(dtype, shape or (math.prod(window.extents),))
        return self._compute(ir.Load(self.span, self._uses(*operands), result, window))

    def store(self, tile: ir.Tile, window: ir.Window) -> None:
        self.append(ir.Store(self.span, self._uses(tile), window))

    def drop(self, *tiles: ir.Tile) -> None:
        self.append(ir.Drop(self.span, self._uses(*tiles)))

    def pick(self, var: Var, tensor: ir.TensorParam, *at: IndexLike) -> Var:
        self.append(ir.Pick(self.span, (), var, element(tensor, *at)))
        return var

    def pick_from_tile(self, var: Var, tile: ir.Tile) -> None:
        self.append(ir.TilePick(self.span, self._uses(tile), var))


def element(tensor: ir.TensorParam, *at: IndexLike) -> ir.Window:
    return ir.Window(tensor, tuple(map(index, at)), (1,) * len(at))


class PlanBuilder:
    """A plan with the head of the kernel `function`, whose launches are still to be added."""

    def __init__(self, function: ir.Function, threads: int | None) -> None:
        self.function, self.threads = function, threads
        self.plan = PlanFunction(function.name, function.constants, function.target, function.span)
        self.plan.dyn, self.plan.tensors = function.dyn, function.tensors
        self.plan.requirements = function.requirements
        self._sizes: dict[Var, Index] = {}  # of derived kernels, each over the plan's own sizes
        self._temps: dict[ir.TensorParam, ir.TensorParam] = {}  # as kernels see it, to the plan's
        self._names = {each.name for each in function.dyn} | {t.name for t in function.tensors}

    def _unused_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def size(self, name: str, value: Index) -> Index:
        """A value that is never negative, which the host computes and derived kernels are given."""
        if value.is_constant or isinstance(value.atom, Var):
            return value
        low, high = (min(max(bound, 0), SIZE_MAX) for bound in value.interval)
        size = Var(self._unused_name(name), low, high)
        self._sizes[size] = value.substitute(self._sizes)
        return size.index

    def temp(self, name: str, dtype: DType, *shape: IndexLike) -> ir.TensorParam:
        """A temporary, as the kernel that writes it sees it. Nothing clears it."""
        dims = tuple(map(index, shape))
        temp = ir.TensorParam(self._unused_name(name), "out", dtype, dims, self.function.span)
        self._temps[temp] = replace(temp, shape=tuple(d.substitute(self._sizes) for d in dims))
        self.plan.temps.append(self._temps[temp])
        return temp

    def read_only(self, temp: ir.TensorParam) -> ir.TensorParam:
        """A temporary, as a kernel that only reads it sees it."""
        view = replace(temp, mode="in")
        self._temps[view] = self._temps[temp]
        return view

    def launch(
        self, body: BodyBuilder, grid: Sequence[Var], suffix: str, *, is_original: bool = False
    ) -> None:
        """Adds a derived kernel. The one that `is_original` keeps the user's schedule."""
        function = self.function
        accesses = (op for op in ir.walk(body.body) if isinstance(op, ir.Read | ir.Write))
        used = {op.window.tensor for op in accesses}
        tensors = [tensor for tensor in (*function.tensors, *self._temps) if tensor in used]
        if not self._temps:
            tensors = function.tensors  # a plan of one launch is called just as the kernel is
        schedule = function.schedule
        if not is_original:
            schedule = Schedule(schedule.target, schedule.span, schedule.tiles)
        derived = replace(
            function,
            name=f"{function.name}_{suffix}" if suffix else function.name,
            schedule=schedule,
            dyn=[*function.dyn, *self._sizes],
            tensors=tensors,
            grid=list(grid),
            body=body.body,
            is_derived=True,
        )
        own = [value.index if isinstance(value, Var) else value for value in function.dyn]
        self.call(derived, tensors, *own, *self._sizes.values())

    def call(
        self, function: ir.Function, tensors: Sequence[ir.TensorParam], *dyn: Index | ir.Real
    ) -> None:
        operands = tuple(self._temps.get(tensor, tensor) for tensor in tensors)
        values = tuple(x.substitute(self._sizes) if isinstance(x, Index) else x for x in dyn)
        self.plan.calls.append(KernelCall(function, operands, values, self.function.span))

    def fill(self, temp: ir.TensorParam, value: float) -> None:
        function = helper("fill", self.function.target, T=temp.dtype, value=value)
        self.call(function, [temp], product(temp.shape))
