"""An array program on a device: its buffers, and the plans that replay its kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cancho_gpu import _native
from cancho_gpu.arrays import trees
from cancho_gpu.arrays.compile.memory import shared_buffers, size_in_bytes
from cancho_gpu.arrays.compile.stages import Stages
from cancho_gpu.arrays.compile.steps import (
    FAULT_RECORD,
    Branches,
    Materialized,
    Stage,
    Step,
    stages_in,
)
from cancho_gpu.arrays.faults import RECORD, RECORD_WORDS
from cancho_gpu.arrays.graph import Node
from cancho_gpu.arrays.lengths import in_sizes
from cancho_gpu.arrays.tracing import Graph
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Index, Var
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.tile import TensorParam
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.launches import row_reader
from cancho_gpu.runtime.arguments import ArraySpec, CallArray
from cancho_gpu.runtime.calls.array_specs import describe
from cancho_gpu.runtime.calls.dispatch import Buffers, Values, dispatch
from cancho_gpu.runtime.devices.device import Device, DeviceArray, as_bytes
from cancho_gpu.runtime.plans import (
    CompiledPlan,
    ForeignStream,
    Launch,
    PlanSpec,
    Recording,
    compile_plans,
    launches_of,
    upload_weights,
)
from cancho_gpu.runtime.profiling.profiler import RunPlan, profile_call
from cancho_gpu.runtime.profiling.reports import CallProfile
from cancho_gpu.runtime.regions import Counted, Flagged, Region, stretches
from cancho_gpu.runtime.tensors.tensor import Tensor
from cancho_gpu.runtime.tuning.variants import apply_tuning


class BufferAssignment:
    """Gives each tensor of each kernel its memory: a caller's array, a constant or a temporary."""

    def __init__(self, graph: Graph, stages: Stages, device: Device) -> None:
        self._device = device
        self.constants: dict[object, DeviceArray] = {}
        fresh = [array for array in stages.results if array.op != "input"]
        # What the kernels may raise, by tag. If anything, their record follows the results.
        self.faults = {x.faults.tag: x.faults for x in stages_in(stages.steps) if x.faults}
        fresh.append(FAULT_RECORD)
        self._results = {array: len(graph.arguments) + n for n, array in enumerate(fresh)}
        # The caller's array that holds each result, and the donated arguments that are changed.
        self.result_positions = [*map(self._position, stages.results)]
        written = {array for stage in stages_in(stages.steps) for array in stage.written}
        self.changed_arguments = {
            self._position(array) for array in written.union(stages.results) if array.op == "input"
        }
        self.temporaries: dict[Materialized, _native.Buffer] = {}
        self._needed_bytes: dict[_native.Buffer, set[Index]] = {}  # by the arrays that share it
        for arrays in shared_buffers(stages.steps, fresh):
            buffer = device.native.allocate(0)
            self._needed_bytes[buffer] = set(map(size_in_bytes, arrays))
            self.temporaries |= dict.fromkeys(arrays, buffer)

    @property
    def growing_with(self) -> set[Var]:
        """The run-time lengths on which the temporaries' sizes depend."""
        return {var for needed in self._needed_bytes.values() for n in needed for var in n.vars}

    def launches(
        self,
        steps: Sequence[Step],
        in_parameters: Callable[[Index], Index] = in_sizes,
        regions: tuple[Region, ...] = (),
    ) -> list[Launch]:
        """The steps on their operands. `in_parameters` rewrites a length for the plan."""
        launches: list[Launch] = []
        for step in steps:
            blocks: list[tuple[Region, Sequence[Step]]] = []
            if isinstance(step, Stage):
                own = self._launches_of(step, in_parameters)
                launches += [replace(launch, regions=regions) for launch in own]
            elif isinstance(step, Branches):
                flagged = (Flagged("if", self.temporaries[flag]) for flag in step.flags)
                blocks += zip(flagged, step.arms, strict=True)
            elif isinstance(step.turns, Index):
                blocks.append((Counted(in_parameters(step.turns)), step.steps))
            else:
                blocks.append((Flagged("while", self.temporaries[step.turns]), step.steps))
            for region, block in blocks:
                launches += self.launches(block, in_parameters, (*regions, region))
        return launches

    def _launches_of(self, stage: Stage, in_parameters: Callable[[Index], Index]) -> list[Launch]:
        function = stage.function
        pairs = zip(function.tensors, stage.arrays, strict=True)
        operands = [self._operand(function, tensor, array) for tensor, array in pairs]
        values = {
            declared.name: in_parameters(value) if isinstance(value, Index) else value
            for declared, value in zip(function.dyn, stage.values, strict=True)
        }
        is_pinned = bool(stage.linkage.tiles)
        return [replace(x, is_pinned=is_pinned) for x in launches_of(function, operands, values)]

    def _position(self, array: Materialized) -> int:
        """The place of an argument or a result among the caller's arrays."""
        if isinstance(array.key, Node) and array.op == "input":
            return int(array.key.attrs["position"])
        return self._results[array]

    def _operand(
        self, function: Entry, tensor: TensorParam, array: Materialized
    ) -> DeviceArray | int:
        if array in self.temporaries:
            return DeviceArray(self.temporaries[array], tensor.dtype)
        if array.op != "constant":
            return self._position(array)
        node = array.key
        assert isinstance(node, Node)
        values = node.attrs["values"]
        if all(n.is_constant for n in tensor.shape) and not isinstance(values, Packed):
            values = values.reshape([n.offset for n in tensor.shape])
        key = (node, tensor.dtype, values.shape, row_reader(function, tensor) is None)
        if key not in self.constants:
            self.constants[key] = upload_weights(self._device, function, tensor, values)
        return self.constants[key]

    def bytes_at(self, sizes: Mapping[Var, int]) -> Iterator[tuple[_native.Buffer, int]]:
        """Each temporary buffer, with the size that it needs in one call."""
        for buffer, needed in self._needed_bytes.items():
            yield buffer, max(each.evaluate(sizes) for each in needed)

    def grow(self, sizes: Mapping[Var, int]) -> None:
        for buffer, size in self.bytes_at(sizes):
            if size > buffer.size:
                buffer.grow(size)


class Executable:
    """A compiled array program. A call takes its arrays in order, and gives its results."""

    def __init__(
        self, graph: Graph, stages: Stages, device: Device, math: str, deadline: float | None
    ) -> None:
        if others := {node.attrs.get("device") for node in graph.nodes} - {None, device.name}:
            message = (
                f"`{graph.name}` uses a tensor on {others.pop()}, so cannot run on {device.name}"
            )
            raise Refusal("device", message)
        self._graph, self._device, self._math = graph, device, math
        self._lock = threading.Lock()  # calls share the temporaries
        self._buffers = BufferAssignment(graph, stages, device)
        spec = PlanSpec(graph.sizes, self._buffers.launches(stages.steps))
        (self._plan,) = compile_plans(device, math, [apply_tuning(spec, device, math)], deadline)
        self._recording = Recording(self._plan)
        self._has_weights = bool(self._buffers.constants)
        self._can_enqueue = not (spec.reads_flags or self._buffers.faults)
        self._record = device.native.allocate(8 * RECORD_WORDS) if self._buffers.faults else None
        results = trees.leaves(graph.results)
        self._axes = [x.axes for x in results]
        self._latest_fresh: tuple[Values | None, list[CallArray]] = None, []  # with their sizes
        self._fresh = [
            (x._node.dtype, [*map(in_sizes, x._node.shape)], x.axes)
            for x, position in zip(results, self._buffers.result_positions, strict=True)
            if position >= len(graph.arguments)
        ]

    def __call__(self, *arrays: Any) -> Any:
        return self._call(arrays, specs_of(self._graph, arrays))

    def __deepcopy__(self, _: object) -> Executable:
        return self  # as for any function

    def __repr__(self) -> str:
        signature = self._graph.signature
        return f"<Executable {signature} on {self._device.name}, {self._math} math>"

    def profile(self, *arrays: Any) -> CallProfile:
        """Times each launch of a call with these arrays."""
        values, every = self._checked_call(arrays, specs_of(self._graph, arrays))

        if self._record:
            every.append(
                CallArray(
                    "fault",
                    np.zeros(RECORD_WORDS, np.int64),
                    RECORD.dtype,
                    (RECORD_WORDS,),
                    is_written=True,
                )
            )
        sizes = self._plan.spec.sizes_in(values)
        parts: dict[int, CompiledPlan] = {}  # by their first launches

        def execute(run: RunPlan) -> None:
            for stretch in stretches(self._plan.outline, sizes, _is_set):
                if stretch[0] not in parts:
                    parts[stretch[0]] = self._plan.part(stretch)
                run(parts[stretch[0]])

        with self._lock:
            self._buffers.grow(sizes)
            return profile_call(self._device, self._math, values, every, execute)

    def _call(self, arrays: Sequence[object], given: Sequence[ArraySpec]) -> Any:
        values, every = self._checked_call(arrays, given)
        results = dispatch(self, values, every)
        if self._buffers.changed_arguments:
            positions = (at for at, array in enumerate(every) if array.is_written)
            written = dict(zip(positions, results, strict=True))
            pairs = zip(self._buffers.result_positions, self._axes, strict=True)
            results = [_with_axes(written[position], axes) for position, axes in pairs]
        return trees.unflatten_tree(self._graph.results, results)

    def _checked_call(
        self, arrays: Sequence[object], given: Sequence[ArraySpec]
    ) -> tuple[Values, list[CallArray]]:
        graph = self._graph
        sizes = graph.sizes_of(given)
        every = [
            CallArray(argument.name, array, spec.dtype, spec.shape)
            for argument, array, spec in zip(graph.arguments, arrays, given, strict=True)
        ]
        for position in self._buffers.changed_arguments:
            every[position] = every[position]._replace(is_written=True)
        values = [sizes[size] for size in graph.sizes]
        latest, fresh = self._latest_fresh
        if latest != values:
            fresh = [
                CallArray("", None, dtype, tuple(n.evaluate(sizes) for n in dims), True, axes=axes)
                for dtype, dims, axes in self._fresh
            ]
            self._latest_fresh = values, fresh
        return values, every + fresh

    def _run(self, values: Values, buffers: Buffers) -> Iterator[None]:
        sizes: dict[Var, int] = dict(zip(self._graph.sizes, values, strict=True))
        with self._lock:
            self._buffers.grow(sizes)
            if not self._record:
                yield from self._recording.run_with_pauses(values, buffers)
                return
            self._record.write(0, as_bytes(record := np.zeros(RECORD_WORDS, np.int64)))
            yield from self._recording.run_with_pauses(values, [*buffers, self._record])
            self._record.read(0, as_bytes(record))
        if tag := int(record[0]):
            raise self._buffers.faults[tag].exception(record, sizes)

    def _native_plan(self, values: Values) -> _native.Plan:
        """The plan, with room for these run-time lengths, for a caller that replays it natively."""
        self._buffers.grow(dict(zip(self._graph.sizes, values, strict=True)))
        self._recording.reserve(values)
        return self._recording.native

    def _enqueue(self, values: Values, buffers: Buffers, stream: ForeignStream) -> None:
        needed = self._buffers.bytes_at(dict(zip(self._graph.sizes, values, strict=True)))
        temporaries = {buffer: stream.allocate(size) for buffer, size in needed}
        self._plan.enqueue(values, buffers, stream, temporaries)


def _with_axes(result: object, axes: tuple[str, ...]) -> object:
    """A result under its own axes, which a donated tensor need not have had."""
    return Tensor(result._storage, axes) if isinstance(result, Tensor) else result


def _is_set(flag: _native.Buffer) -> bool:
    flag.read(0, byte := np.empty(1, np.uint8))
    return bool(byte[0])


def specs_of(graph: Graph, arrays: Sequence[object]) -> list[ArraySpec]:
    """The spec of each of a call's arrays, which must be as many as the program takes."""
    found = [each for each in map(describe, arrays) if each]
    if not len(found) == len(arrays) == len(graph.arguments):
        names = ", ".join(argument.name for argument in graph.arguments)
        types = ", ".join(type(array).__name__ for array in arrays)
        raise Refusal("usage", f"`{graph.name}` takes the arrays ({names}), not ({types})")
    return found
