"""Turns a `scatter` into calls of kernels, which are chosen by the target and the shapes."""

from __future__ import annotations

from collections.abc import Sequence

from cancho_gpu.accumulate.builder import helper_text
from cancho_gpu.arrays.array import Array, as_array, map_op, with_axes
from cancho_gpu.arrays.compile import scatter_kernels as kernels
from cancho_gpu.arrays.custom_call import call
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.arrays.operations.indexing import positions
from cancho_gpu.ir.index import Index, index
from cancho_gpu.ir.targets import Target
from cancho_gpu.ir.types import F32, I64

_GPU_CHUNK, _GPU_BUCKETS = 1024, 1021  # a prime count spreads keys of any stride
_FEW_KEYS = 64  # which one block of a GPU goes through in less time than a sort takes
_STRIP = 384  # the columns that a CPU's thread takes of a wide row
_SPLIT_ROW = 64  # columns, from which two threads gain by each taking half


def scatter_calls(node: Node, target: Target) -> Node:
    """A node with the value of a `scatter`, made of calls that update a copy of its operand."""
    x, updates, *indices = node.operands
    if 0 in x.shape or 0 in updates.shape:
        return x
    followed = [axis for axis in node.attrs["along"] if axis is not None]
    is_one_window = sorted(followed) == list(range(len(updates.shape)))
    if x.shape and is_one_window and not any(each.shape for each in indices):
        return _one_window(node)
    if x.dtype.is_float and x.dtype.size < 4 and node.attrs["combine"] in ("add", "multiply"):
        wide = [make("map", each, function="cast", dtype=F32) for each in (x, updates)]
        result = _by_keys(make("scatter", *wide, *indices, **node.attrs), target)
        return make("map", result, function="cast", dtype=x.dtype)
    return _by_keys(node, target)


def _one_window(node: Node) -> Node:
    x, updates, *starts = node.operands
    along, picked = node.attrs["along"], node.attrs["picked"]
    shape = tuple(index(1) if axis is None else updates.shape[axis] for axis in along)
    in_order = with_axes(_named(updates), [str(axis) for axis in along if axis is not None])
    text = kernels.one_window(
        node.attrs["combine"], x.dtype, x.shape, shape, picked, node.attrs["clamps"]
    )
    firsts = [_reshaped(start, [1]) for start in starts]
    return call(text, *firsts, _reshaped(in_order._node, shape), x)[0]


def _by_keys(node: Node, target: Target) -> Node:
    """Takes x as `[batch, rows, width]`, and gives each row of the updates the key of its row."""
    x, updates, *_ = node.operands
    combine, dtype = node.attrs["combine"], x.dtype
    columns = _trailing_axes(node)
    batched = _leading_axes(node, columns)
    keyed = updates.shape[batched : len(updates.shape) - columns]
    if target.is_gpu and volume(keyed).interval[1] > _FEW_KEYS:
        batched, keyed = 0, updates.shape[: len(updates.shape) - columns]
    inner = len(x.shape) - columns
    batch, rows, count = volume(x.shape[:batched]), volume(x.shape[batched:inner]), volume(keyed)
    width = volume(x.shape[inner:]).offset
    places = [axis for place in node.attrs["places"] for axis in place]
    shares_keys = all(axis >= batched for axis in places)
    keyed_axes = range(batched if shares_keys else 0, batched + len(keyed))
    keys = _keys(node, range(batched, inner), keyed_axes)

    if not target.is_gpu or count.interval[1] <= _FEW_KEYS:
        strips = 1
        if not target.is_gpu and batch == 1 and width >= _SPLIT_ROW:
            strips = 2 * max(1, width // _STRIP // 2)
        keys = _reshaped(_before_narrowing(keys), [1 if shares_keys else batch, count])
        (result,) = call(
            kernels.in_order(combine, dtype, width, strips, keys.types[0]),
            keys,
            _reshaped(updates, [batch, count, width]),
            _reshaped(x, [batch, rows, width]),
        )
        return _reshaped(result, x.shape)
    keys = _reshaped(keys, [count])
    matrices = _reshaped(updates, [count, width]), _reshaped(x, [rows, width])
    if combine == "add" and dtype.is_integer and dtype.size == 4:
        return _reshaped(call(kernels.added(dtype, width), keys, *matrices)[0], x.shape)
    constants = [("chunk", _GPU_CHUNK), ("buckets", _GPU_BUCKETS), ("run", 1), ("group", 16)]
    order = call(helper_text("sort_keys"), keys, constants=constants, given={"limit": rows})
    text = kernels.by_bucket(combine, dtype, width, _GPU_CHUNK, _GPU_BUCKETS)
    return _reshaped(call(text, keys, *order, *matrices)[0], x.shape)


def _is_whole(node: Node, axis: int, own: int) -> bool:
    """Whether an axis of x is the updates' axis `own`, element for element."""
    x, updates, *_ = node.operands
    along = node.attrs["along"]
    is_followed = along[axis] == own and along.count(own) == 1
    return is_followed and axis not in node.attrs["picked"] and x.shape[axis] == updates.shape[own]


def _trailing_axes(node: Node) -> int:
    """How many of x's last axes make up a row: they are whole and fixed, and no index has them."""
    x, updates, *_ = node.operands
    count = 0
    for axis, own in zip(*(reversed(range(len(a.shape))) for a in (x, updates)), strict=False):
        is_indexed = any(own in place for place in node.attrs["places"])
        if is_indexed or not _is_whole(node, axis, own) or not x.shape[axis].is_constant:
            break
        count += 1
    return count


def _leading_axes(node: Node, columns: int) -> int:
    """How many of x's first axes are whole, so that updates never meet along them."""
    most = min(len(each.shape) for each in node.operands[:2]) - columns
    return next((axis for axis in range(most) if not _is_whole(node, axis, axis)), most)


def _keys(node: Node, axes: range, own_axes: range) -> Node:
    """Over the updates' `own_axes`: the row-major position on x's `axes`, which is outside them
    if the update is dropped."""
    x, updates, *_ = node.operands
    lengths = {str(axis): updates.shape[axis] for axis in own_axes}
    if len(axes) == 1 and node.attrs["along"][axes[0]] is None:  # the kernels test its range
        return with_axes(positions(node, axes[0])[0], lengths)._node
    key = with_axes(as_array(0), lengths)
    tests = []
    for axis in axes:
        at, is_inside = positions(node, axis)
        key = map_op("add", map_op("mul", key, as_array(x.shape[axis])), with_axes(at, lengths))
        tests += [] if is_inside is None else [is_inside]
    for test in tests:
        key = map_op("where", with_axes(test, lengths), key, as_array(-1))
    return key._node


def _before_narrowing(keys: Node) -> Node:
    """The i64 behind keys that are only a cast of them, which a `pick` reads as they are."""
    is_cast = keys.op == "map" and keys.attrs["function"] == "cast"
    return keys.operands[0] if is_cast and keys.operands[0].dtype is I64 else keys


def _named(node: Node) -> Array:
    return Array(node, [str(axis) for axis in range(len(node.shape))])


def _reshaped(node: Node, shape: Sequence[Index | int]) -> Node:
    return make("reshape", node, shape=tuple(map(index, shape)))
