"""An array program as the one plan of a bundle or an ES module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from cancho_gpu.arrays.compile.stages import Stages
from cancho_gpu.arrays.compile.windows import stored_as
from cancho_gpu.arrays.executable import BufferAssignment
from cancho_gpu.arrays.faults import RECORD, FaultTable
from cancho_gpu.arrays.lengths import in_sizes
from cancho_gpu.arrays.tracing import Graph
from cancho_gpu.diagnostics import Refusal, Source, Span, suggestion
from cancho_gpu.ir.index import Index, Var
from cancho_gpu.ir.tile import Precondition, TensorParam
from cancho_gpu.ir.types import DType
from cancho_gpu.runtime.arguments import as_size
from cancho_gpu.runtime.bundles.builders import AotBuilder
from cancho_gpu.runtime.bundles.web.plans import RaiseSite
from cancho_gpu.runtime.bundles.writer import Bundle
from cancho_gpu.runtime.plans import PlanSpec


def add_program(
    builder: AotBuilder, graph: Graph, stages: Stages, max_lengths: Mapping[str, int]
) -> None:
    """Adds the program's plan. A bundle's temporaries are made large enough for `max_lengths`."""
    buffers = BufferAssignment(graph, stages, builder.device)
    is_sized = isinstance(builder, Bundle)  # a module sizes its own, in each call
    limits = _limits(graph, max_lengths, buffers.growing_with if is_sized else set())
    if is_sized:
        buffers.grow(limits)

    # A bundle's caller knows each size by the name of its axis.
    parameters: dict[Var, Var] = {size: Var(size.axis) for size in graph.sizes}

    def renamed(length: Index) -> Index:
        return in_sizes(length).substitute(parameters)

    named = [
        (name, "inout" if at in buffers.changed_arguments else "in", array._node)
        for at, (name, array) in enumerate(graph.arguments)
    ]
    for n, (node, at) in enumerate(zip(graph.outputs, buffers.result_positions, strict=True)):
        if at >= len(graph.arguments):
            named.append((f"result{n}", "out", node))
    nowhere = Span(Source(graph.name, ""), 0, 0)
    tensors = [
        TensorParam(name, mode, stored_as(node.dtype), tuple(map(renamed, node.shape)), nowhere)
        for name, mode, node in named
    ]
    if buffers.faults:
        tensors.append(TensorParam("fault", "inout", *RECORD, nowhere))
    preconditions = [Precondition(text, renamed(slack)) for text, slack in graph.preconditions]
    for size, limit in limits.items():
        own = parameters[size]
        preconditions.append(Precondition(f"{own.name} <= {limit}", limit - own.index))
    launches = buffers.launches(stages.steps, renamed)
    spec = PlanSpec(list(parameters.values()), launches, tensors, preconditions)
    if isinstance(builder, Bundle):
        builder.add_plan(graph.name, spec)
    else:
        raises = [site for table in buffers.faults.values() for site in _sites(table, renamed)]
        builder.add_plan(graph.name, spec, raises)


def _sites(table: FaultTable, renamed: Callable[[Index], Index]) -> Iterator[RaiseSite]:
    """What a call may raise, for a module. An exception's message lists its arguments."""
    axes = dict(zip(table.axes, map(renamed, table.shape), strict=True))
    for number, (name, args, place) in enumerate(table.sites, 1):
        message = [part for each in args for part in (", ", *_message_parts(each))][1:]
        line = PurePath(place).name  # a module is published, so it keeps no folder's name
        yield RaiseSite(table.tag, number, name.rpartition("(")[0], message, line, axes)


def _message_parts(argument: Any) -> list[str | tuple[int, str]]:
    match argument:
        case ("text", *parts):
            return [each for part in parts for each in _message_parts(part)]
        case (int(position), DType() as dtype, _):
            return [(position, dtype.name)]
    return [str(argument)]


def _limits(graph: Graph, max_lengths: Mapping[str, int], needed: set[Var]) -> dict[Var, int]:
    """The greatest value of each size that has one, as those that are `needed` must."""
    sizes = {size.axis: size for size in graph.sizes}
    limits: dict[Var, int] = {}
    for axis, length in max_lengths.items():
        if axis not in sizes:
            message = f"`most` has `{axis}`, which is no axis of a run-time length"
            raise Refusal("axis", message, notes=suggestion(axis, sizes))
        limits[sizes[axis]] = as_size(axis, length)
    for axis, size in sizes.items():
        if size in needed and size not in limits:
            message = f"the bundle's buffers grow with `{axis}`, so it needs a greatest length"
            raise Refusal("usage", message, notes=[f'help: pass `most={{"{axis}": N}}`'])
    return limits
