"""Reads and writes tensors that are not dense, within the memory that they span."""

from __future__ import annotations

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, view
from cancho_gpu.ascend.arguments import TensorArgument
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.positional import numbered_axes
from cancho_gpu.ir.index import index


def viewed(span: Array, shape: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Array:
    """The tensor whose elements lie in the vector `span`."""
    axes = numbered_axes(len(shape))
    lengths = dict(zip(axes, map(index, shape), strict=True))
    steps = dict(zip(axes, strides, strict=True))
    return view(span, lengths, {span.axes[0]: (steps, index(start))})


def require_distinct_elements(tensor: TensorArgument, name: str) -> None:
    """Refuses an output unless each of its strides steps over all the smaller ones' elements."""
    reach = 1
    for stride, length in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        require(length == 1 or stride >= reach, f"the strides of `{name}` overlap or interleave")
        reach += (length - 1) * stride


def merged(span: Array, values: Array, tensor: TensorArgument) -> Array:
    """The vector `span`, with `values` in the places of the tensor's elements."""
    rest = hlo.iota(**{span.axes[0]: tensor.extent})
    is_element = rest >= 0
    coordinates = {}
    for stride, length, axis in sorted(
        zip(tensor.strides, tensor.shape, values.axes, strict=True), reverse=True
    ):
        if length == 1:
            values = hlo.slice(values, **{axis: 0})
            continue
        coordinates[axis], rest = rest // stride, rest % stride
        is_element &= coordinates[axis] < length
    places = {axis: at.rename(**{span.axes[0]: "place"}) for axis, at in coordinates.items()}
    return hlo.select(
        is_element & (rest == 0), Array(hlo.gather(values, **places)._node, span.axes), span
    )
