"""Compiles a call of an operator to a recipe: the steps that C++ then replays without Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.recorded import Recorded
from cancho_gpu.arrays.tracing import Graph, record
from cancho_gpu.ascend import strided
from cancho_gpu.ascend._embedding import Recipe
from cancho_gpu.ascend.arguments import TYPE_CODES, NumberArgument, TensorArgument, shown_call
from cancho_gpu.ascend.effects import OperatorTrace
from cancho_gpu.ascend.failures import CallError, Cause, message_of, require
from cancho_gpu.ascend.positional import shape_of, type_of
from cancho_gpu.ascend.table import AclOperator, Values
from cancho_gpu.ascend.tracing import TracedOperator, trace_operator
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import I32, DType
from cancho_gpu.runtime.devices.device import Device


class RecipeWriter:
    """Adds the steps of a call to `recipe`, whose first slots are the call's tensors."""

    def __init__(self, device: Device, tensor_count: int) -> None:
        self.recipe = Recipe()
        self._device = device
        self._slot_count = tensor_count

    def add_call(self, entry: AclOperator, values: Values) -> None:
        is_foreach = entry.derivation and entry.derivation.how == "foreach"
        for member in self._members(entry, values) if is_foreach else [values]:
            self._add_steps(self._traced(entry, member))

    def _traced(self, entry: AclOperator, values: Values) -> TracedOperator:
        """Traces the operator. Whatever goes wrong there comes of the arguments."""
        try:
            return trace_operator(entry, values, self._device.target.has_f64)
        except (CallError, Refusal, ArithmeticError, LookupError, ValueError) as error:
            message = f"{message_of(error)} (with {shown_call(values)})"
            raise CallError(Cause.INVALID, message) from error

    def _members(self, entry: AclOperator, values: Values) -> list[Values]:
        """The arguments for each member of a call's lists."""
        lists = {name: values[name] for name, kind, _ in entry.parameters if kind.is_list}
        for name, tensor in values.items():
            if isinstance(tensor, TensorArgument):
                require(len(tensor.shape) == 1, f"`{name}` must be a vector, not {tensor}")
                require(not tensor.encoding, f"`{name}` cannot be {tensor}")
                lists[name] = [self._element(tensor, at) for at in range(tensor.count)]
        lengths = ", ".join(f"`{name}` has {len(members)}" for name, members in lists.items())
        require(len(set(map(len, lists.values()))) == 1, f"the lists' lengths differ: {lengths}")
        rows = zip(*lists.values(), strict=True)
        return [values | dict(zip(lists, row, strict=True)) for row in rows]

    def _element(self, vector: TensorArgument, at: int) -> TensorArgument:
        slot = self._scratch(vector.dtype)
        self.recipe.copy(vector.slot, at * vector.strides[0] * vector.dtype.size, slot)
        return TensorArgument(slot, vector.dtype, (), ())

    def _scratch(self, dtype: DType, shape: Sequence[int] = ()) -> int:
        self.recipe.add_scratch(math.prod(shape) * dtype.size)
        self._slot_count += 1
        return self._slot_count - 1

    def _slot(self, x: Array, source: TensorArgument | NumberArgument | None) -> int:
        """The slot of an argument of the graph. One with no source is received."""
        if isinstance(source, TensorArgument):
            return source.slot
        slot = self._scratch(type_of(x), shape_of(x))
        if source is not None and source.shape:
            self.recipe.set_integers(slot, source.position)
        elif source is not None:
            self.recipe.set_number(slot, source.position, TYPE_CODES[type_of(x)])
        return slot

    def _add_steps(self, traced: TracedOperator) -> None:
        graph, trace, sources, outputs, count = traced
        results, sent, failed = graph.results
        padded = [*sources, *[None] * len(sent)]
        inputs = [self._slot(x, at) for (_, x), at in zip(graph.arguments, padded, strict=True)]
        for x, (kind, _, position) in zip(sent, trace.exchanges, strict=True):
            slot = self._scratch(type_of(x), shape_of(x))
            self._run(replace(graph, results=[x]), count, inputs, [slot])
            self.recipe.exchange(kind, slot, inputs[position], TYPE_CODES[type_of(x)])
        if trace.checks:
            slot = self._scratch(I32)
            self._run(replace(graph, results=failed), count, inputs, [slot])
            self.recipe.check(slot, [message for _, message in trace.checks])
        slots = [x.slot if x.is_dense else self._scratch(x.dtype, x.shape) for x in outputs]
        self._run(replace(graph, results=results), count, inputs, slots)
        for output, slot in zip(outputs, slots, strict=True):
            if not output.is_dense:
                self._run(_merging(output), None, [output.slot, slot], [output.slot])

    def _run(self, graph: Graph, count: int | None, inputs: list[int], outputs: list[int]) -> None:
        sizes = [count or 0] * len(graph.sizes)
        compiled = Recorded(replace(graph, donated=_scattered_into(graph)))._on(
            self._device, "exact"
        )
        if not compiled._buffers.changed_arguments <= {*compiled._buffers.result_positions}:
            compiled = Recorded(graph)._on(self._device, "exact")  # only outputs may be written
        places = compiled._buffers.result_positions
        self.recipe.run(compiled._native_plan(sizes), sizes, inputs, outputs, places)


def _scattered_into(graph: Graph) -> tuple[int, ...]:
    """The positions of the arguments of which a result is a copy with some elements changed."""
    positions = set()
    for node in graph.outputs:
        is_scattered = False
        while node.op in ("scatter", "reshape"):
            is_scattered |= node.op == "scatter"
            node = node.operands[0]
        if is_scattered and node.op == "input":
            positions.add(node.attrs["position"])
    return tuple(sorted(positions))


def _merging(output: TensorArgument) -> Graph:
    """The program that puts dense results into the memory that a strided output spans."""
    trace = OperatorTrace()
    span = trace.add_argument("span", output.dtype, (output.extent,))
    dense = trace.add_argument("dense", output.dtype, output.shape)
    return record("merge", trace.arguments, lambda: strided.merged(span, dense, output))
