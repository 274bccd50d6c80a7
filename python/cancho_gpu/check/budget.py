"""The `shared` tiles that are live at once fit the target's shared memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from cancho_gpu.diagnostics import Fix, Refusal
from cancho_gpu.ir.tile import Block, Function, Loop, Op, Tile, walk_scoped
from cancho_gpu.ir.types import Space

_STRICT_TILES = "note: in `strict` math, every target takes the tile sizes of the first schedule"


def refusals(function: Function) -> Iterator[Refusal]:
    target = function.target
    for op, live in _live_bytes(function.body, 0):
        if target.shared_bytes is not None and live > target.shared_bytes:
            message = (
                f"{live:,} bytes of shared tiles are live here,"
                f" and {target.name} has {target.shared_bytes:,}"
            )
            yield Refusal(
                "budget",
                message,
                op.span,
                label=f"{_bytes(op.made):,} bytes",
                related=[(t.span, f"{_bytes([t]):,} bytes") for t in _live_at(op, function)[:4]],
                fix=Fix("use smaller tiles, or f16, or move a tile sooner"),
                notes=[_STRICT_TILES] if target.is_strict else [],
            )
            return


def _live_at(last: Op, function: Function) -> list[Tile]:
    """The other shared tiles that are live at the operation `last`, largest first."""
    enclosing = next(loops for op, loops in walk_scoped(function.body) if op is last)
    live: dict[Tile, None] = {}
    for block in (function.body, *(loop.body for loop in enclosing)):
        for op in block.ops:
            for tile in (use.tile for use in op.args if not use.borrowed):
                del live[tile]
            if isinstance(op, Loop) and op in enclosing:
                live |= dict.fromkeys(op.carries)
            if op is last or op in enclosing:
                break
            live |= dict.fromkeys(op.made)
    return sorted((tile for tile in live if _bytes([tile])), key=lambda tile: -_bytes([tile]))


def peak_bytes(function: Function) -> int:
    """The most shared memory that the kernel's tiles take at once."""
    return max((live for _, live in _live_bytes(function.body, 0)), default=0)


def _bytes(tiles: Iterable[Tile]) -> int:
    return sum(tile.size * tile.dtype.size for tile in tiles if tile.space is Space.SHARED)


def _live_bytes(block: Block, live: int) -> Iterator[tuple[Op, int]]:
    """Yields each operation, with the bytes of shared tiles that are live after it."""
    for op in block.ops:
        if isinstance(op, Loop):
            yield from _live_bytes(op.body, live)
        live += _bytes(op.made) - _bytes(use.tile for use in op.args if not use.borrowed)
        yield op, live
