"""Operators that order elements."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
)
from cancho_gpu.arrays.jit import operator


@operator
def top_k(x: Array, axis: str, k: int) -> tuple[Array, Array]:
    """The greatest values in order, and their i32 indices"""
    places = hlo.slice(hlo.argsort(x, axis, descending=True), **{axis: (0, k)})
    return hlo.gather(x, **{axis: places}), places
