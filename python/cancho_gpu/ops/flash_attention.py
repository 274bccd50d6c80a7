"""Launches the kernels of `attention.chx` on arrays with any named axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.custom_call import call_library
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.shaping import merged, unmerged
from cancho_gpu.arrays.operations.sorting import power_of_two
from cancho_gpu.ir.index import Index, index, maximum, minimum
from cancho_gpu.ir.types import BOOL

_MANY_HEADS = 16  # from here on, a CPU takes one head's gradients on one thread
_TALLEST = 4096

_Lengths = Mapping[str, Index]


@dataclass(frozen=True)
class FlashAttention:
    """One attention, with its axes in the groups that are each one axis to the kernels."""

    heads: _Lengths  # of the scores, along which the keys or the values change
    rows: _Lengths  # the scores' others, but for the keys'. A causal axis is the last
    key: _Lengths
    over: _Lengths
    features: _Lengths  # of the values alone
    is_causal: bool
    scale: float

    def forward(self, q: Array, k: Array, v: Array, mask: Array | None) -> tuple[Array, Array]:
        """The result, unrounded, and what `backward` needs of each row's softmax."""
        y, stats = self._call("forward", q, k, v, mask)
        return unmerged(y, self.heads, self.rows, self.features), Array(
            stats, ["head", "of", "row"]
        )

    def backward(
        self, q: Array, k: Array, v: Array, mask: Array | None, y: Array, stats: Array, dy: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients of q, k and v. Each still has all the axes that it was broadcast along."""
        y_flat, dy_flat = (merged(x, self.heads, self.rows, self.features) for x in (y, dy))
        many = minimum(maximum(volume(self.heads.values()) - (_MANY_HEADS - 1), 0), 1)
        dq, dk, dv = self._call("backward", q, k, v, mask, y_flat, stats._node, dy_flat, many=many)
        return (
            unmerged(dq, self.heads, self.rows, self.over),
            unmerged(dk, self.heads, self.key, self.over),
            unmerged(dv, self.heads, self.key, self.features),
        )

    def _call(
        self,
        entry: str,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None,
        *more: Node,
        **given: Index,
    ) -> list[Node]:
        operands = [
            merged(q, self.heads, self.rows, self.over),
            merged(k, self.heads, self.key, self.over),
            merged(v, self.heads, self.key, self.features),
            *self._mask_operands(mask),
        ]
        constants: dict[str, Any] = {n: x.dtype for n, x in zip("QKVM", operands, strict=False)}
        constants |= {
            "A": q._node.dtype.compute,
            "d": operands[0].shape[2].offset,
            "e": operands[2].shape[2].offset,
            "scale": self.scale,
            "causal": int(self.is_causal),
            "masked": 0 if mask is None else 1 if mask._node.dtype is BOOL else 2,
            "tall": power_of_two(max(2, min(operands[0].shape[1].interval[1], _TALLEST))),
        }
        given["period"] = [*self.rows.values()][-1] if self.is_causal else index(1)
        return call_library("attention", entry, *operands, *more, given=given, **constants)

    def _mask_operands(self, mask: Array | None) -> list[Node]:
        """The mask as a matrix, with no more rows than it has, and the row of each query."""
        if mask is None:
            return [make("constant", values=np.zeros((1, 1), t)) for t in (np.bool_, np.int32)]
        own = {axis: mask._lengths[axis] for axis in mask._axes_except(*self.key)}
        numbers = unmerged(make("iota", length=volume(own.values())), own)
        return [merged(mask, own, self.key), merged(numbers, self.heads, self.rows)]
