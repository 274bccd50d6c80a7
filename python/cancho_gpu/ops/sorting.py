"""Operators that order elements."""

from __future__ import annotations

from cancho_gpu.arrays.array import Array, as_array
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.sorting import first_in_order, take_along


@operator
def top_k(x: Array, axis: str, k: int) -> tuple[Array, Array]:
    """The greatest values in order, and their i32 indices"""
    x = as_array(x)
    places = first_in_order(x, axis, k, descending=True)
    return take_along(x, axis, places), places
