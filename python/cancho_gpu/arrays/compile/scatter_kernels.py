"""The text of the kernels that a `scatter` comes to. Each updates its tensor `y` in place.

All but `added` apply the updates of one element in their order, so no bit of a result depends on
the device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cancho_gpu.arrays.graph import ValueType
from cancho_gpu.arrays.lengths import Lengths
from cancho_gpu.diagnostics import listed
from cancho_gpu.ir.types import DType

_ROW_TILE = 1024  # elements
_MAX_GRID_AXES = 3


def _update(combine: str, dtype: DType, new: str, at: str, box: str, limits: str = "") -> str:
    """The statements that combine the tile `new` with the window of y at `at`."""
    lines = [f"let new = {new}"]
    if combine != "set":
        lines.append(f"let old = load y[{at} ; {box}] {limits} else 0")
        if combine in ("add", "multiply"):
            lines.append(f"let new = old {'+' if combine == 'add' else '*'} new")
        elif dtype.is_float:  # the language's `min` and `max` skip NaN
            test = "<" if combine == "min" else ">"
            lines.append(f"let is_taken = or(&new {test} &old, &new != &new)")
            lines.append("let new = where(is_taken, new, old)")
        else:
            lines.append(f"let new = {combine}(old, new)")
    return "\n".join([*lines, f"store cast({dtype}, new) -> y[{at}] {limits} clip"])


def _column_tiles(width: int, least: int = 1) -> tuple[int, int]:
    """The count and the length of the tiles that cover a row. They are whole cache lines."""
    count = max(least, math.ceil(width / _ROW_TILE))
    tile = width if count == 1 else math.ceil(width / count / 16) * 16
    return math.ceil(width / tile), tile


def in_order(combine: str, dtype: DType, width: int, strips: int, keys: ValueType) -> str:
    """Each instance goes through all of a batch's keys, for one of at least `strips` of columns.

    The keys may be one row, which every batch shares.
    """
    tiles, tile = _column_tiles(width, strips)
    count, row = ("1", "0") if keys.shape[0] == 1 else ("batch", "b")
    new = f"load updates[b, i, c * {tile} ; 1, {tile}] else 0"
    return f"""algo scatter_{combine}
        dyn batch, rows, n
        in keys: {keys.dtype}[{count}, n]
        in updates: {dtype}[batch, n, {width}]
        inout y: {dtype}[batch, rows, {width}]
        {{
        grid b over batch, c over {tiles}
        for i in 0 .. n {{
        pick key under rows from keys[{row}, i] else skip
        {_update(combine, dtype, new, f"b, key, c * {tile}", f"1, {tile}")}
        }}
        }}
        """


def by_bucket(combine: str, dtype: DType, width: int, chunk: int, buckets: int) -> str:
    """Each instance applies the keys of one bucket, which `sort_keys.chx` has found."""
    tiles, tile = _column_tiles(width)
    new = f"load updates[i, c * {tile} ; 1, {tile}] else 0"
    return f"""algo scatter_{combine}_by_bucket
        dyn rows, n
        in keys: i32[n]
        in order: i32[cdiv(n, {chunk}), {chunk}]
        in starts: i32[cdiv(n, {chunk}), {buckets + 1}]
        in updates: {dtype}[n, {width}]
        inout y: {dtype}[rows, {width}]
        {{
        grid bucket over {buckets}, c over {tiles}
        for chunk in 0 .. cdiv(n, {chunk}) {{
        pick first under {chunk + 1} from starts[chunk, bucket]
        pick stop under {chunk + 1} from starts[chunk, bucket + 1]
        for rank in first .. stop {{
        pick i under n from order[chunk, rank] else skip
        pick key under rows from keys[i] else skip
        let row = div(key, {buckets}) * {buckets} + bucket
        {_update(combine, dtype, new, f"row, c * {tile}", f"1, {tile}")}
        }}
        }}
        }}
        """


def added(dtype: DType, width: int) -> str:
    """Integers are added by the language's `add` store, which is an atomic on a GPU."""
    tiles, tile = _column_tiles(width)
    keys = max(1, _ROW_TILE // tile)
    return f"""algo scatter_add_at_once
        dyn rows, n
        in keys: i32[n]
        in updates: {dtype}[n, {width}]
        inout y: {dtype}[rows, {width}]
        {{
        grid i over cdiv(n, {keys}), c over {tiles}
        let at = load keys[i * {keys} ; {keys}] else -1
        let new = load updates[i * {keys}, c * {tile} ; {keys}, {tile}] else 0
        store new -> y[at, c * {tile}] clip add
        }}
        """


def one_window(
    combine: str, dtype: DType, whole: Lengths, part: Lengths, picked: Sequence[int], clamps: bool
) -> str:
    """Updates one box of y, which starts at an index on each of the `picked` axes."""
    outer = [str(n) if n.is_constant else f"n{axis}" for axis, n in enumerate(whole)]
    inner = [str(m) if m.is_constant else f"m{axis}" for axis, m in enumerate(part)]
    sizes = [name for name in outer + inner if not name.isdigit()]
    box = [1] * len(part)
    for axis in reversed(range(len(part))[-2:]):
        room = _ROW_TILE // math.prod(box)
        box[axis] = min(room, part[axis].offset if part[axis].is_constant else 256)

    # The axes with the most tiles are the grid's.
    counts = [f"cdiv({length}, {tile})" for length, tile in zip(inner, box, strict=True)]
    axes = sorted(range(len(part)), key=lambda axis: -part[axis].interval[1] / box[axis])
    lines = ["grid " + ", ".join(f"i{a} over {counts[a]}" for a in axes[:_MAX_GRID_AXES])]
    for axis in picked:
        starts = f"max({outer[axis]} - {inner[axis]} + 1, {int(clamps)})"
        lines.append(f"pick e{axis} under {starts} from start{axis}[0]")
        lines[-1] += "" if clamps else " else skip"
    lines += [f"for i{axis} in 0 .. {counts[axis]} {{" for axis in axes[_MAX_GRID_AXES:]]

    def moved(places: Sequence[str]) -> str:
        return ", ".join(f"e{a} + {at}" if a in picked else at for a, at in enumerate(places))

    offsets, extents = [f"i{axis} * {tile}" for axis, tile in enumerate(box)], listed(box)[1:-1]
    new = f"load updates[{', '.join(offsets)} ; {extents}] else 0"
    lines.append(_update(combine, dtype, new, moved(offsets), extents, f"upto [{moved(inner)}]"))
    head = [
        f"algo update_slice_{combine}",
        *([f"dyn {', '.join(sizes)}"] if sizes else []),
        *(f"in start{axis}: i32[1]" for axis in picked),
        f"in updates: {dtype}{listed(inner)}",
        f"inout y: {dtype}{listed(outer)}",
    ]
    return "\n".join([*head, "{", *lines, *"}" * (len(axes[_MAX_GRID_AXES:]) + 1), ""])
