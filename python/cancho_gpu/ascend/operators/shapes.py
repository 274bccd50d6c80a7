"""Shapes: reordering, cutting, joining and repeating.

Each of these copies. None makes a view.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, view
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import (
    Ints,
    Out,
    OutArray,
    Outs,
    Stored,
    StoredInOut,
    Tensor,
    TensorArray,
    Tensors,
)
from cancho_gpu.ascend.positional import (
    axis_at,
    expanded,
    flattened,
    length,
    named,
    numbered,
    permuted,
    promoted,
    reshaped,
    shape_of,
)
from cancho_gpu.ascend.selections import slices_at
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.diagnostics import listed
from cancho_gpu.ir.index import index


def _position(x: Array, dim: int) -> int:
    return x.axes.index(axis_at(x, dim))


@operator("Reshape")
def reshape(x: Stored, out: Out) -> Array:
    """x's elements in the shape of `out`"""
    return reshaped(x, out.shape)


variant("ViewCopy", reshape)


@operator("Flatten")
def flatten(x: Stored, start_dim: int, end_dim: int, out: Out) -> Array:
    """`torch.flatten`"""
    x = x if x.axes else flattened(x)
    shape, start, end = shape_of(x), _position(x, start_dim), _position(x, end_dim) + 1
    require(start < end, "`start_dim` comes after `end_dim`")
    return reshaped(x, [*shape[:start], math.prod(shape[start:end]), *shape[end:]])


@operator("Squeeze")
def squeeze(x: Stored, dim: int, out: Out) -> Array:
    """`torch.squeeze`"""
    x = x if x.axes else flattened(x)
    axis = axis_at(x, dim)
    return hlo.slice(x, **{axis: 0}) if length(x, axis) == 1 else x


@operator("Unsqueeze")
def unsqueeze(x: Stored, dim: int, out: Out) -> Array:
    """`torch.unsqueeze`"""
    return _unsqueezed(x, dim)


def _unsqueezed(x: Array, dim: int) -> Array:
    shape, places = shape_of(x), len(x.axes) + 1
    require(-places <= dim < places, f"the shape {listed(shape)} cannot gain a dimension {dim}")
    return reshaped(x, [*shape[: dim % places], 1, *shape[dim % places :]])


@operator("Permute")
def permute(x: Stored, dims: Ints, out: Out) -> Array:
    """`torch.permute`"""
    return permuted(x, dims)


@operator("Movedim")
def movedim(x: Stored, source: int, destination: int, out: Out) -> Array:
    """`torch.movedim`"""
    order = list(range(len(x.axes)))
    order.insert(_position(x, destination), order.pop(_position(x, source)))
    return permuted(x, order)


@operator("Flip")
def flip(x: Stored, dim: int, out: Out) -> Array:
    """`torch.flip` along one dimension"""
    return hlo.reverse(x, axis_at(x, dim))


@operator("Roll")
def roll(x: Stored, dim: int, shift: int, out: Out) -> Array:
    """`torch.roll` along one dimension"""
    return ops.roll(x, axis_at(x, dim), shift)


@operator("Rot90")
def rot90(x: Stored, turns: int, out: Out) -> Array:
    """`torch.rot90` in the last two dimensions"""
    x = named(x, "... rows columns")
    for _ in range(turns % 4):
        *batch, rows, columns = x.axes
        x = hlo.transpose(hlo.reverse(x, columns), [*batch, columns, rows])
    return x


def _places(x: Array, dim: int, start: int, end: int, step: int) -> range:
    require(step, "a step cannot be 0")
    return range(length(x, axis_at(x, dim)))[start:end:step]


def _sliced(x: Array, dim: int, start: int, end: int, step: int = 1) -> Array:
    axis, places = axis_at(x, dim), _places(x, dim, start, end, step)
    read = {axis: step if len(places) > 1 else 1}, index(places.start if places else 0)
    return view(x, x._lengths | {axis: index(len(places))}, {axis: read})


@operator("Slice")
def slice_along(x: Stored, dim: int, start: int, end: int, step: int, out: Out) -> Array:
    """Python's `start:end:step` along a dimension"""
    return _sliced(x, dim, start, end, step)


variant("SliceV2", slice_along)


@operator("StridedSlice")
def strided_slice(x: Stored, starts: Ints, ends: Ints, steps: Ints, out: Out) -> Array:
    """Python's `start:end:step` along each of the first dimensions"""
    require(len(starts) == len(ends) == len(steps), "`starts`, `ends` and `steps` differ in length")
    for dim, bounds in enumerate(zip(starts, ends, steps, strict=True)):
        x = _sliced(x, dim, *bounds)
    return x


@operator("StridedSliceAssignV2")
def assign_slice(x: StoredInOut, source: Stored, start: int, end: int, step: int) -> Array:
    """`x[start:end:step] = source`"""
    rows = _sliced(hlo.iota(row=length(x, axis_at(x, 0))), 0, start, end, step)
    selection = slices_at(x, 0, rows)
    return selection.written(expanded(source, selection.shape))


@operator("Narrow")
def narrow(x: Stored, dim: int, start: int, count: int, out: Out) -> Array:
    """`torch.narrow`"""
    whole = length(x, axis_at(x, dim))
    first = start + whole if start < 0 else start
    is_inside = 0 <= first <= first + count <= whole
    require(is_inside, f"{count} elements from {start} do not fit in a length of {whole}")
    return _sliced(x, dim, first, first + count)


@operator("SplitWithSize")
def split(x: Stored, dim: int, outs: OutArray) -> list[Array]:
    """`torch.split`, into the lengths that the outputs have"""
    axis = axis_at(x, dim)
    require(all(len(out.shape) == len(x.axes) for out in outs), "the outputs need x's rank")
    return list(ops.split(x, axis, [out.shape[dim] for out in outs]))


def _chunk_size(x: Array, chunks: int, dim: int) -> int:
    require(chunks > 0, f"`chunks` must be above 0, not {chunks}")
    return -(-length(x, axis_at(x, dim)) // chunks)


@operator("Chunk")
def chunk(x: Stored, chunks: int, dim: int, outs: OutArray) -> list[Array]:
    """`torch.chunk`"""
    size = _chunk_size(x, chunks, dim)
    count = -(-shape_of(x)[dim] // size) if size else chunks
    require(len(outs) == count, f"`outs` needs {count} tensors")
    return [_sliced(x, dim, at * size, (at + 1) * size) for at in range(count)]


@operator("ChunkCat")
def chunk_cat(x: Stored, chunks: int, dim: int, out: Out) -> Array:
    """`torch._chunk_cat` of one tensor: x padded with zeros along `dim` to make equal chunks.
    `out` may have any shape that holds them"""
    spare = _chunk_size(x, chunks, dim) * chunks - shape_of(x)[dim]
    return reshaped(hlo.pad(x, 0, **{axis_at(x, dim): (0, spare)}), out.shape)


def _joined(tensors: Sequence[Array], dim: int) -> Array:
    require(tensors, "there is no tensor to join")
    require(len({len(x.axes) for x in tensors}) == 1, "the tensors' ranks differ")
    parts = promoted(*map(numbered, tensors))
    return hlo.concatenate(parts, axis_at(parts[0], dim))


@operator("Cat")
def cat(tensors: TensorArray, dim: int, out: Out) -> Array:
    """`torch.cat`"""
    return _joined(tensors, dim)


variant("CatList", cat, tensors=Tensors)


@operator("Stack")
def stack(tensors: Tensors, dim: int, out: Out) -> Array:
    """`torch.stack`"""
    return _joined([_unsqueezed(x, dim) for x in tensors], dim)


def _with_rank(x: Array, rank: int) -> Array:
    """x with enough first dimensions of length 1 to have at least that rank."""
    return reshaped(x, (1,) * (rank - len(x.axes)) + shape_of(x))


@operator("Vstack")
def vstack(tensors: TensorArray, out: Out) -> Array:
    """`torch.vstack`"""
    return _joined([_with_rank(x, 2) for x in tensors], 0)


@operator("Hstack")
def hstack(tensors: TensorArray, out: Out) -> Array:
    """`torch.hstack`"""
    return _joined([_with_rank(x, 1) for x in tensors], int(any(x.axes[1:] for x in tensors)))


@operator("Dstack")
def dstack(tensors: TensorArray, out: Out) -> Array:
    """`torch.dstack`"""
    return _joined([x if x.axes[2:] else _unsqueezed(_with_rank(x, 2), 2) for x in tensors], 2)


@operator("Expand")
def expand(x: Stored, out: Out) -> Array:
    """x broadcast to the shape of `out`"""
    return expanded(x, out.shape)


@operator("Meshgrid")
def meshgrid(vectors: Tensors, outs: Outs) -> list[Array]:
    """`torch.meshgrid`, with `ij` indexing"""
    shape = [length(named(x, "n"), "n") for x in vectors]
    columns = (
        reshaped(x, [shape[at]] + [1] * len(shape[at + 1 :])) for at, x in enumerate(vectors)
    )
    return [expanded(x, shape) for x in columns]


@operator("Tile")
def tile(x: Stored, repeats: Ints, out: Out) -> Array:
    """`torch.tile`"""
    require(min(repeats, default=0) >= 0, f"`repeats` cannot be negative: {listed(repeats)}")
    x = _with_rank(x, len(repeats))
    for axis, count in zip(reversed(x.axes), reversed(repeats), strict=False):
        x = ops.tile(x, axis, count)
    return x


variant("Repeat", tile)


@operator("Expandv")
def tile_to(x: Stored, size: Ints, out: Out) -> Array:
    """`Tile`, up to the shape `size`. As in `Tensor.expand`, -1 keeps a length"""
    shape = shape_of(_with_rank(x, len(size)))
    message = f"the shape {listed(x.shape)} cannot be repeated to make {listed(size)}"
    require(len(shape) == len(size), message)
    pairs = [(n, n if wanted == -1 else wanted) for n, wanted in zip(shape, size, strict=True)]
    require(all(wanted == n or (n and wanted % n == 0) for n, wanted in pairs), message)
    return tile(x, tuple(wanted // n if n else 1 for n, wanted in pairs), out)


@operator("RepeatInterleaveIntWithDim")
def repeat_along(x: Stored, repeats: int, dim: int, output_size: int, out: Out) -> Array:
    """`torch.repeat_interleave`. `output_size` is the new length, or -1"""
    axis = axis_at(x, dim)
    require(repeats >= 0, f"`repeats` cannot be negative: {repeats}")
    total = length(x, axis) * repeats
    require(output_size in (-1, total), f"`output_size` must be {total}, not {output_size}")
    return ops.repeat(x, axis, repeats)


@operator("RepeatInterleaveInt")
def repeat_elements(x: Stored, repeats: int, output_size: int, out: Out) -> Array:
    """`RepeatInterleaveIntWithDim` of x flattened"""
    return repeat_along(flattened(x), repeats, 0, output_size, out)


variant("RepeatInterleave", repeat_elements, output_size=-1)
variant("RepeatInterleaveWithDim", repeat_along, output_size=-1)
backward("RepeatInterleaveGrad", repeat_along, "grad_out repeats dim grad_x", output_size=-1)


@operator("RepeatInterleaveTensor")
def repeat_by_counts(x: Stored, repeats: Tensor, output_size: int, out: Out) -> Array:
    """`torch.repeat_interleave` of x flattened, with a count for each element"""
    x = flattened(x)
    require(output_size >= 0, f"`output_size` cannot be negative: {output_size}")
    counts = named(expanded(flattened(repeats), x.shape), "element")
    total = ops.sum(hlo.convert(counts, "i64"), "element")
    require_all(total == output_size, f"`repeats` must add up to {output_size}")
    ends = ops.cumsum(checked_indices(counts, output_size + 1), "element")
    sources = ops.searchsorted(ends, hlo.iota(place=output_size), "element", "right")
    return slices_at(x, 0, sources).read()
