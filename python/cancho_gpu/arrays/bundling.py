"""An array program as the one plan of a bundle."""

from __future__ import annotations

from collections.abc import Mapping

from cancho_gpu.arrays.compile.stages import Stages
from cancho_gpu.arrays.compile.windows import stored_as
from cancho_gpu.arrays.executable import BufferAssignment
from cancho_gpu.arrays.lengths import in_sizes
from cancho_gpu.arrays.tracing import Graph
from cancho_gpu.diagnostics import Refusal, Source, Span, suggestion
from cancho_gpu.ir.index import Index, Var
from cancho_gpu.ir.tile import Precondition, TensorParam
from cancho_gpu.runtime.arguments import as_size
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.plans import PlanSpec


def program_plan(
    graph: Graph, stages: Stages, device: Device, max_lengths: Mapping[str, int]
) -> PlanSpec:
    """The program's plan, with temporaries that are large enough for `max_lengths`."""
    buffers = BufferAssignment(graph, stages, device)
    limits = _limits(graph, max_lengths, buffers)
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
    preconditions = [Precondition(text, renamed(slack)) for text, slack in graph.preconditions]
    for size, limit in limits.items():
        own = parameters[size]
        preconditions.append(Precondition(f"{own.name} <= {limit}", limit - own.index))
    launches = buffers.launches(stages.steps, renamed)
    return PlanSpec(list(parameters.values()), launches, tensors, preconditions)


def _limits(
    graph: Graph, max_lengths: Mapping[str, int], buffers: BufferAssignment
) -> dict[Var, int]:
    """The greatest value of each size that has one, as those of the temporaries must."""
    sizes = {size.axis: size for size in graph.sizes}
    limits: dict[Var, int] = {}
    for axis, length in max_lengths.items():
        if axis not in sizes:
            message = f"`most` has `{axis}`, which is no axis of a run-time length"
            raise Refusal("axis", message, notes=suggestion(axis, sizes))
        limits[sizes[axis]] = as_size(axis, length)
    for axis, size in sizes.items():
        if size in buffers.growing_with and size not in limits:
            message = f"the bundle's buffers grow with `{axis}`, so it needs a greatest length"
            raise Refusal("usage", message, notes=[f'help: pass `most={{"{axis}": N}}`'])
    return limits
