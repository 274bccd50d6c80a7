"""A `cg.jit` function as one step of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.executable import specs_of
from cancho_gpu.arrays.jit import Jitted, OnArrays
from cancho_gpu.arrays.tracing import Argument, Graph
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.pytorch import operator
from cancho_gpu.pytorch.derivatives import Differentiable, Direction
from cancho_gpu.runtime.arguments import ArraySpec
from cancho_gpu.runtime.calls.array_specs import describe
from cancho_gpu.runtime.tensors import dlpack, frameworks


def call(function: Jitted, args: Sequence[Any], keywords: Any) -> Any:
    """Calls a function on tensors whose derivatives matter, or which PyTorch is tracing."""
    program, arrays, _ = function._traced(args, keywords, _traced, _spec)
    function._latest = program.recorded
    results = _AutogradStep.apply(_Bound(function, program), *map(_as_tensor, arrays))
    return trees.unflatten_tree(program.graph.results, results)


def _traced(
    name: str, arguments: Sequence[Argument], function: OnArrays, _: object
) -> Differentiable:
    """Traces a call with nothing donated, since the derivatives need the arguments."""
    return Differentiable(name, arguments, function)


def _spec(x: Any) -> ArraySpec | None:
    """As `describe`, without a look at a tensor's memory, which it may not have."""
    if isinstance(x, torch.Tensor):
        # Under `torch.jit.trace` lengths are tensors. Symbolic ones stay as they are.
        shape = tuple(int(n) if isinstance(n, torch.Tensor) else n for n in x.shape)
        return ArraySpec(dlpack.element_type(x.dtype), shape)
    return describe(x)


def _as_tensor(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic):
        return frameworks.as_torch(np.array(x))  # a copy, since autograd would not see it change
    if not isinstance(x, torch.Tensor):
        message = f"a {type(x).__name__} cannot be passed with tensors that autograd follows"
        raise Refusal("type", message, notes=["help: pass `torch.from_dlpack(x)`"])
    return x


class _Bound:
    """A program, and the function whose options say where and how it runs."""

    def __init__(self, function: Jitted, program: Differentiable) -> None:
        self.function, self.program = function, program
        self.graph: Graph = program.graph

    def __call__(self, *tensors: Any) -> list[Any]:
        arrays = [x.detach() for x in tensors]
        given = specs_of(self.graph, arrays)
        executable = self.function._executable(self.program.recorded, arrays, given)
        return trees.leaves(executable._call(arrays, given))

    def __repr__(self) -> str:
        return self.graph.signature  # `torch.jit.trace` compares two traces by their text

    def derivative(self, direction: Direction) -> _Bound:
        return _Bound(self.function, self.program.derivative(direction))


def _given(tensors: Sequence[Any]) -> tuple[int, ...]:
    return tuple(at for at, x in enumerate(tensors) if x is not None)


def _placed(tensors: Sequence[Any], positions: Sequence[int], count: int) -> tuple[Any, ...]:
    return tuple(map(dict(zip(positions, tensors, strict=True)).get, range(count)))


class _AutogradStep(torch.autograd.Function):  # type: ignore[misc]
    """Runs a program. Its derivatives are such steps too, so they go to any order."""

    @staticmethod
    def forward(run: _Bound, *tensors: Any) -> tuple[Any, ...]:
        if any(map(frameworks.is_traced, tensors)):
            return tuple(operator.call(run, run.graph, tensors))
        return tuple(run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.run, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # so an unused result costs nothing, and adds no NaN

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        wanted = tuple(at for at, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed)
        used, tensors = _given(cotangents), ctx.saved_tensors
        run = ctx.run.derivative(Direction(True, wanted, used))
        found = _AutogradStep.apply(run, *tensors, *(cotangents[at] for at in used))
        found = [x.to(tensors[at].device) for x, at in zip(found, wanted, strict=True)]
        return None, *_placed(found, wanted, len(tensors))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        outputs = ctx.run.graph.outputs
        floats = tuple(at for at, node in enumerate(outputs) if node.dtype.is_float)
        moving = _given(tangents)
        run = ctx.run.derivative(Direction(False, moving, floats))
        found = _AutogradStep.apply(run, *ctx.saved_tensors, *(tangents[at] for at in moving))
        return _placed(found, floats, len(outputs))

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], run: _Bound, *tensors: Any) -> Any:
        """Runs the program once for each element of the batch."""
        pairs = list(zip(tensors, dims[1:], strict=True))
        if not info.batch_size:
            raise Refusal("shape", "`vmap` of a `cg.jit` function needs a batch that is not empty")
        results = [
            _AutogradStep.apply(run, *(x if dim is None else x.select(dim, n) for x, dim in pairs))
            for n in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


operator.register_autograd(_AutogradStep.apply)
