"""Leading batch axes, for a kernel that is an operator of PyTorch's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cancho_gpu.diagnostics import Refusal, listed
from cancho_gpu.frontend import syntax as ast
from cancho_gpu.frontend.infer_constants import names_in

Run = Callable[[Sequence[Any]], list[Any]]


class Batches:
    """Runs a kernel on tensors that have more leading axes than it declares.

    Each element of the batch is a call of its own, and a tensor without those axes is shared. If
    the run-time size `merged` is given, the batch becomes part of that size, for a single call.
    """

    def __init__(self, params: Sequence[ast.Param], merged: str | None) -> None:
        self._inputs = [param for param in params if param.mode != "out"]
        self._outputs = [param for param in params if param.mode == "out"]
        self._merged = merged
        for param in params:
            others = param.type.dims[1:] if self.is_merged(param) else param.type.dims
            if any(merged in names_in(dim) for dim in others):
                message = f"a batch joins `{merged}`, so that can only be a whole first dimension"
                raise Refusal("usage", message, param.name.span)

    def is_merged(self, param: ast.Param) -> bool:
        first = param.type.dims[0]
        return isinstance(first, ast.Name) and first.text == self._merged

    def shape(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """The batch's shape, which is empty if there is none."""
        pairs = list(zip(self._inputs, tensors, strict=True))
        shapes = [_leading(param, x) for param, x in pairs]
        batch = max(shapes, key=len, default=())
        for (param, _), own in zip(pairs, shapes, strict=True):
            name = param.name.text
            if (own or param.mode == "inout") and own != batch:
                message = f"the batch is {listed(batch)}, but that of `{name}` is {listed(own)}"
                raise Refusal("shape", message)
            if own and self._merged and not self.is_merged(param):
                message = f"`{name}` has a batch, but does not start with `{self._merged}`"
                raise Refusal("shape", message)
        return batch

    def own_shapes(self, tensors: Sequence[Any]) -> list[tuple[Any, ...]]:
        """The tensors' shapes without the batch."""
        pairs = zip(self._inputs, tensors, strict=True)
        return [tuple(x.shape)[len(_leading(param, x)) :] for param, x in pairs]

    def result_batches(self, batch: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """Each result's leading axes. In a single call, a shared weight's gradient has none."""
        return [batch if not self._merged or self.is_merged(p) else () for p in self._outputs]

    def run(self, run: Run, tensors: Sequence[Any], batch: tuple[int, ...]) -> list[Any]:
        return (self._at_once if self._merged else self._in_turn)(run, tensors, batch)

    def _in_turn(self, run: Run, tensors: Sequence[Any], batch: tuple[int, ...]) -> list[Any]:
        import torch

        pairs = list(zip(self._inputs, tensors, strict=True))
        results = [
            run([x[at] if _leading(param, x) else x for param, x in pairs])
            for at in itertools.product(*map(range, batch))
        ]
        return [torch.stack(parts).unflatten(0, batch) for parts in zip(*results, strict=True)]

    def _at_once(self, run: Run, tensors: Sequence[Any], batch: tuple[int, ...]) -> list[Any]:
        flat = []
        for param, x, own in zip(self._inputs, tensors, self.own_shapes(tensors), strict=True):
            if self.is_merged(param):
                x = x.expand(*batch, *own).reshape(math.prod(batch) * own[0], *own[1:])
            flat.append(x)
        results = run(flat)
        for param, x, written in zip(self._inputs, tensors, flat, strict=True):
            if param.mode == "inout" and written.data_ptr() != x.data_ptr():
                x.copy_(written.view(x.shape))
        return [
            y.unflatten(0, (*own, len(y) // math.prod(own))) if own else y
            for y, own in zip(results, self.result_batches(batch), strict=True)
        ]


def _leading(param: ast.Param, x: Any) -> tuple[Any, ...]:
    return tuple(x.shape)[: max(x.dim() - len(param.type.dims), 0)]
