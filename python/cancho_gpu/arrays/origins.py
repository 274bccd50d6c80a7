"""Where in the user's Python an operation was asked for."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from cancho_gpu.diagnostics import Source, Span

_OUR_FILES = (str(Path(__file__).parent.parent), contextlib.__file__)


class Origin(NamedTuple):
    """An instruction of the user's code."""

    code: CodeType
    offset: int

    def span(self) -> Span | None:
        """The span of the instruction's expression. Python counts its columns in bytes."""
        positions = itertools.islice(self.code.co_positions(), self.offset // 2, None)
        number, last, *columns = next(positions)
        lines = linecache.getlines(self.code.co_filename)
        if not number or number > len(lines):
            return None
        line = lines[number - 1].rstrip().encode()
        before = sum(map(len, lines[: number - 1]))
        columns = [columns[0] or 0, columns[1] if last == number else None]
        start, end = (before + len(line[:column].decode(errors="ignore")) for column in columns)
        return Span(Source(self.code.co_filename, "".join(lines)), start, end)


def users_line() -> Origin | None:
    """What the innermost function on the stack that is not ours is doing now."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_OUR_FILES):
        frame = frame.f_back
    return Origin(frame.f_code, frame.f_lasti) if frame else None


def users_line_in(error: BaseException) -> Origin | None:
    """What the innermost function that is not ours was doing when `error` was raised."""
    found, step = None, error.__traceback__
    while step:
        if not step.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
            found = Origin(step.tb_frame.f_code, step.tb_lasti)
        step = step.tb_next
    return found
