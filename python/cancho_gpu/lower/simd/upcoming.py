"""Prefetches, during a large product, the windows that are loaded or stored right after it.

A product leaves memory idle, and the work on its result then waits for one short row after another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Index, flatten, index, minimum
from cancho_gpu.ir.loops import Address, Type
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.lower.simd.lookahead import CACHE_LINE
from cancho_gpu.lower.simd.vectors import Vectors

_MAX_BYTES = 128 << 10  # of all the windows, which must stay in the L2 cache beside the factors
_MAX_ROW_BYTES = 1024


def upcoming_windows(
    kernel: Vectors, product: ir.MatMul, block: ir.Block, loop: ir.Loop | None
) -> list[ir.Window]:
    """The windows up to the next product. After a loop's last one come its factors for the next
    turn, and after one that keeps its panels comes the next instance's left factor."""
    if any(isinstance(op, ir.Pick | ir.TilePick) for op in block.ops):
        return []  # their offsets may not be known yet
    later = block.ops[block.ops.index(product) + 1 :]
    roots = list(itertools.takewhile(lambda op: not isinstance(op, ir.MatMul | ir.Loop), later))
    is_last = len(roots) == len(later)

    def loaded_for(roots: Sequence[ir.Op]) -> list[ir.Window]:
        loads = (op for op in block.ops if isinstance(op, ir.Load))
        readers = kernel.fusion.readers
        return [x.window for x in loads if any(r.root in roots for r in readers[x.result])]

    windows = [*loaded_for(roots), *(op.window for op in roots if isinstance(op, ir.Store))]
    stepped = None
    if loop and loop.body is block and not isinstance(loop, ir.If):
        stepped = loop.var if is_last else None
    elif kernel.reuse and product in kernel.reuse.panelled:
        stepped = kernel.reuse.axis
    if stepped:
        for window in loaded_for([product]):
            offsets = tuple(x.substitute({stepped: stepped.index + 1}) for x in window.offsets)
            windows += [replace(window, offsets=offsets)] if offsets != window.offsets else []
    windows = [window for window in windows if _is_matrix(kernel, window)]
    totals = itertools.accumulate(math.prod(w.extents) * w.tensor.dtype.size for w in windows)
    return [window for window, total in zip(windows, totals, strict=True) if total <= _MAX_BYTES]


def _is_matrix(kernel: Vectors, window: ir.Window) -> bool:
    """Whether a window is several rows of a row-major tensor, each a few cache lines long."""
    tensor, (*leading, length) = window.tensor, window.extents
    if isinstance(tensor.dtype, PackedType) or kernel.weights.get(tensor.name):
        return False
    has_rows = sum(extent > 1 for extent in leading) == 1
    return has_rows and CACHE_LINE <= length * tensor.dtype.size <= _MAX_ROW_BYTES


def prefetch_part(kernel: Vectors, window: ir.Window, part: Index, parts: int) -> None:
    """Prefetches one of `parts` equal shares of a window's rows."""
    tensor, (*leading, length) = window.tensor, window.extents
    rows = max(leading)
    share, step = -(-rows // parts), CACHE_LINE // tensor.dtype.size
    with kernel.out.loop("r", share) as r:
        row = minimum(part * share + r, rows - 1)
        start = flatten(window.position((row, index(0)), (rows, length)), tensor.shape)
        with kernel.out.loop("line", -(-length // step), unroll=True) as line:
            address = Address(kernel.tensors[tensor], start + line * step)
            kernel.out.do("prefetch_far", Type(tensor.dtype), address)
