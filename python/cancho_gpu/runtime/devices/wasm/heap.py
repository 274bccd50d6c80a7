"""The allocator of a module's memory."""

from __future__ import annotations

import bisect
from collections import deque

ALIGNMENT = 64


class Heap:
    """A first-fit allocator of the addresses from `start` up to `stop`."""

    def __init__(self, start: int, stop: int) -> None:
        self._gaps = [range(start, stop)]  # in order, and never touching
        self._released: deque[range] = deque()

    def allocate(self, size: int) -> range | None:
        """A block of at least `size` bytes, or None if no gap is that large."""
        while self._released:
            self._merge(self._released.popleft())
        size = -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
        for at, gap in enumerate(self._gaps):
            if size <= len(gap):
                self._gaps[at : at + 1] = filter(None, [gap[size:]])
                return gap[:size]
        return None

    def release(self, block: range) -> None:
        """Takes a block back. A finalizer may call this, on any thread and during `allocate`."""
        self._released.append(block)

    def _merge(self, block: range) -> None:
        at = bisect.bisect(self._gaps, block.start, key=lambda gap: gap.start)
        if at < len(self._gaps) and self._gaps[at].start == block.stop:
            block = range(block.start, self._gaps.pop(at).stop)
        if at and self._gaps[at - 1].stop == block.start:
            at -= 1
            block = range(self._gaps.pop(at).start, block.stop)
        self._gaps.insert(at, block)
