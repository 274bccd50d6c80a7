"""Embeddings of tokens and of their positions."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    as_array,
    axis_name,
    with_axes,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.shaping import fixed_int
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ops.precision import cast_like, widened


def _half_length(x: Array, axis: str) -> int:
    half = fixed_int("the rotated length", x.size(axis), 2) // 2
    if x.size(axis) != 2 * half:
        raise Refusal("shape", f"rotation needs an even length of `{axis}`, not {x}")
    return half


def quarter_turn(x: Array, axis: str, interleaved: bool) -> Array:
    """(-b, a) for each pair (a, b): of the two halves of `axis`, or of neighbours."""
    half = _half_length(x, axis)
    places = hlo.iota(**{axis: 2 * half})
    # Each element's partner is `distance` after it or before it.
    distance, is_first = (1, (places & 1) == 0) if interleaved else (half, places < half)
    after, before = (hlo.pad(x, 0, **{axis: (n, -n)}) for n in (-distance, distance))
    return hlo.select(is_first, -after, before)


@operator
def rope(
    x: Array, positions: Array, axis: str, base: float = 10000.0, interleaved: bool = False
) -> Array:
    """Rotates the two halves of `axis`, or adjacent pairs, by each position's angles"""
    wide = widened(x)
    positions = as_array(positions)
    half, dtype = _half_length(wide, axis), wide._node.dtype
    places = hlo.iota(**{axis: 2 * half})
    pairs = places / 2 if interleaved else hlo.remainder(places, half)
    frequencies = hlo.power(base, hlo.convert(pairs, dtype) / -half)
    angles = with_axes(frequencies, positions._lengths | frequencies._lengths) * hlo.convert(
        positions, dtype
    )
    return cast_like(
        x, wide * hlo.cosine(angles) + quarter_turn(wide, axis, interleaved) * hlo.sine(angles)
    )


@operator
def embedding(table: Array, ids: Array, axis: str) -> Array:
    """Looks up `ids` along the `axis` of a table, which may be packed"""
    return hlo.gather(table, **{axis_name(axis): ids})
