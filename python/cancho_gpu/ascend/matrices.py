"""Tensors as batches of matrices, whose axes are `row` and `column`."""

from __future__ import annotations

import numpy as np

from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.positional import expanded, named, promoted, shape_of, type_of
from cancho_gpu.diagnostics import listed


def real_matrices(x: Array) -> Array:
    require(type_of(x).is_float, f"a matrix holds floats, not {type_of(x)}")
    return named(x, "... row column")


def square_matrices(x: Array) -> Array:
    x = real_matrices(x)
    require(x.shape[-2] == x.shape[-1], f"the shape {listed(x.shape)} is not square")
    return x


def transposed_matrices(x: Array) -> Array:
    x = real_matrices(x)
    return real_matrices(with_axes(x, [*x.axes[:-2], "column", "row"]))


def batched_together(a: Array, b: Array) -> list[Array]:
    """Two batches of matrices in one type, broadcast to one batch."""
    both = promoted(real_matrices(a), real_matrices(b))
    batches = [shape_of(x)[:-2] for x in both]
    pairs = zip(*map(reversed, batches), strict=False)
    require(
        all(m == n or 1 in (m, n) for m, n in pairs),
        f"the batches {listed(batches[0])} and {listed(batches[1])} do not broadcast",
    )
    batch = np.broadcast_shapes(*batches)
    return [real_matrices(expanded(x, [*batch, *x.shape[-2:]])) for x in both]
