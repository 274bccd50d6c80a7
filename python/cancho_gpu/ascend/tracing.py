"""Traces an operator on one call's arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, as_array
from cancho_gpu.arrays.lengths import AxisSize, Length
from cancho_gpu.arrays.tracing import Graph, record
from cancho_gpu.ascend import strided
from cancho_gpu.ascend.arguments import NumberArgument, TensorArgument
from cancho_gpu.ascend.effects import OperatorTrace, current_trace
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import OutputSpec, ParameterKind, ParameterRole
from cancho_gpu.ascend.positional import fitted, type_of
from cancho_gpu.ascend.table import AclOperator, Values
from cancho_gpu.ir.types import F32, F64, I64, U8, DType

_COUNT = Length(AxisSize("elements").index)


class TracedOperator(NamedTuple):
    """An operator's graph. Its results are the outputs, the arrays sent, and the failed check."""

    graph: Graph
    trace: OperatorTrace
    sources: list[TensorArgument | NumberArgument]  # of the arguments, apart from those received
    outputs: list[TensorArgument]
    length: int | None  # that which is given at run time, if there is one


def _members(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tensors(entry: AclOperator, values: Values) -> Iterator[tuple[ParameterKind, TensorArgument]]:
    for name, kind, _ in entry.parameters:
        for member in _members(values[name]):
            if isinstance(member, TensorArgument):
                yield kind, member


def _common_count(entry: AclOperator, values: Values) -> int | None:
    """The elements of each tensor, if they can all be taken as vectors of that length or as
    scalars. Then one kernel serves every shape."""
    shaped = [x for kind, x in _tensors(entry, values) if x.shape or kind.is_written]
    is_alike = all(x.is_dense and x.shape == shaped[0].shape != () for x in shaped)
    if any(x.encoding for _, x in _tensors(entry, values)):
        return None
    is_read = any(x.shape and kind.is_read for kind, x in _tensors(entry, values))
    return shaped[0].count if entry.is_elementwise and is_read and is_alike else None


class _OperatorTracer:
    """Makes the arrays that stand for a call's arguments, and fits its results to the outputs."""

    def __init__(self, entry: AclOperator, values: Values, has_f64: bool) -> None:
        self._entry, self._values = entry, values
        self.count = _common_count(entry, values)
        self.trace = OperatorTrace(has_f64=has_f64)
        self.sources: list[TensorArgument | NumberArgument] = []
        self.outputs: list[TensorArgument] = []
        types = [x.dtype for _, x in _tensors(entry, values)]
        self._has_floats = any(dtype.is_float for dtype in types)
        self._real = F64 if F64 in types or (has_f64 and not self._has_floats) else F32

    def _shape(self, tensor: TensorArgument) -> tuple[Any, ...]:
        return (_COUNT,) if self.count is not None and tensor.shape else tensor.shape

    def _number_type(self, kind: ParameterKind, is_real: bool) -> DType:
        is_whole = kind.c_type == "int64_t" or not (is_real or self._has_floats)
        return I64 if is_whole else self._real

    def _standing_for(self, name: str, kind: ParameterKind, value: Any) -> Any:
        if isinstance(value, list):
            return [self._standing_for(name, kind, member) for member in value]
        if isinstance(value, NumberArgument):
            self.sources.append(value)
            dtype = I64 if value.shape else self._number_type(kind, value.is_real)
            return self.trace.add_argument(name, dtype, value.shape)
        if kind.role is ParameterRole.NUMBER and value is not None:  # an attribute of the older API
            return as_array(value, self._number_type(kind, isinstance(value, float)))
        if not isinstance(value, TensorArgument):
            return value
        if not kind.is_read:
            return OutputSpec(value.dtype, self._shape(value), value.encoding)
        self.sources.append(value)
        if value.encoding:
            stored = self.trace.add_argument(name, U8, (value.encoding.byte_count(value.count),))
            x = value.encoding.decoded(stored, value.shape)
        elif value.is_dense:
            x = self.trace.add_argument(name, value.dtype, self._shape(value))
        else:
            span = self.trace.add_argument(name, value.dtype, (value.extent,))
            x = strided.viewed(span, value.shape, value.strides)
        return hlo.convert(x, value.dtype.compute) if kind.is_widened else x

    def _stored(self, name: str, result: Array, output: TensorArgument) -> Array:
        found, dtype = type_of(result), output.dtype
        require(dtype.is_float or not found.is_float, f"`{name}` holds {dtype}, but needs floats")
        if not output.is_dense:
            strided.require_distinct_elements(output, name)
        self.outputs.append(output)
        if output.encoding:
            return output.encoding.encoded(fitted(result, output.shape, name))
        return fitted(hlo.convert(result, dtype), self._shape(output), name)

    def run(self) -> tuple[list[Array], list[Array], list[Array]]:
        entry, values = self._entry, self._values
        given = {
            name: self._standing_for(name, kind, values[name]) for name, kind, _ in entry.parameters
        }
        results = entry.body(given)
        stored: list[Array] = []
        for name in entry.written:
            if values[name] is not None:
                found, outputs = _members(results[name]), _members(values[name])
                require(len(found) == len(outputs), f"`{name}` needs {len(found)} tensors")
                stored += map(functools.partial(self._stored, name), found, outputs)
        failed = as_array(0)
        for number, (holds, _) in reversed(list(enumerate(self.trace.checks, 1))):
            failed = hlo.select(holds, failed, number)
        return stored, [each.sent for each in self.trace.exchanges], [failed]


def trace_operator(entry: AclOperator, values: Values, has_f64: bool) -> TracedOperator:
    tracer = _OperatorTracer(entry, values, has_f64)
    token = current_trace.set(tracer.trace)
    try:
        graph = record(entry.name, tracer.trace.arguments, tracer.run)
    finally:
        current_trace.reset(token)
    return TracedOperator(graph, tracer.trace, tracer.sources, tracer.outputs, tracer.count)
