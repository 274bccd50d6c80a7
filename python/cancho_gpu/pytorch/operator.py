"""The one operator, `cancho_gpu::run`, by which a traced graph of PyTorch's calls any program."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cancho_gpu.arrays.lengths import in_sizes
from cancho_gpu.arrays.tracing import Graph
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Var
from cancho_gpu.runtime.tensors import dlpack
from cancho_gpu.runtime.tensors.frameworks import has_tangent

# A compiled graph may run these at any later time, so they are never freed. The keys are random,
# so that PyTorch's caches on disk cannot confuse the programs of two processes.
_programs: dict[str, tuple[Callable[..., list[Any]], Graph]] = {}
_keys: dict[int, str] = {}  # by the graph's id


def call(run: Callable[..., list[Any]], graph: Graph, tensors: Sequence[Any]) -> Any:
    """Calls `run`, which computes `graph`, in a way that a tracer of PyTorch's can record."""
    key = _keys.setdefault(id(graph), uuid.uuid4().hex)
    _programs.setdefault(key, (run, graph))
    return torch.ops.cancho_gpu.run(key, list(tensors))


def _run(key: str, tensors: Sequence[Any]) -> list[Any]:
    if key not in _programs:
        message = "the graph calls a `cg.jit` function of another process"
        raise Refusal("usage", message, notes=["help: trace it again in this one"])
    return _programs[key][0](*tensors)


def _results_without_values(key: str, tensors: Sequence[Any]) -> list[Any]:
    """The fake implementation, in which the lengths of axes with `?` stay symbolic."""
    graph = _programs[key][1]
    sizes: dict[Var, Any] = {}
    for (_, array), x in zip(graph.arguments, tensors, strict=True):
        for length, extent in zip(array._node.shape, x.shape, strict=True):
            if isinstance(length.atom, Var):
                sizes.setdefault(length.atom, extent)
    device = next((x.device for x in tensors if not x.is_cpu), "cpu")
    return [
        torch.empty(
            [in_sizes(length).evaluate(sizes) for length in node.shape],
            dtype=getattr(torch, dlpack.long_name(node.dtype)),
            device=device,
        )
        for node in graph.outputs
    ]


def register_autograd(step: Callable[..., Sequence[Any]]) -> None:
    """Gives `step(run, *tensors)` the calls that need derivatives, as in an exported graph."""

    def kernel(key: str, tensors: Sequence[Any]) -> Any:
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if key in _programs and (needs_gradient or any(map(has_tangent, tensors))):
            return list(step(_programs[key][0], *tensors))
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.cancho_gpu.run(key, tensors)

    _library.impl("run", kernel, "Autograd")


_library = torch.library.Library("cancho_gpu", "FRAGMENT")
_library.define("run(str key, Tensor[] tensors) -> Tensor[]")
_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("cancho_gpu::run", _results_without_values, lib=_library)
