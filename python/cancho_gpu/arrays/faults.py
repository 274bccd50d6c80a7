"""Exceptions that kernels raise: the record that a program keeps of the first, and its reading.

A `call` that has the attribute `faults` writes the record as its last result. It is `RECORD_WORDS`
of i64: the call's tag, the number of a site from 1, the element at fault, and the run-time
arguments. All the calls of a program share one, and leave it alone once it is not zero.
"""

from __future__ import annotations

import builtins
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cancho_gpu.arrays.graph import ValueType
from cancho_gpu.arrays.lengths import Lengths, in_sizes, shown
from cancho_gpu.ir.index import Var, index
from cancho_gpu.ir.types import I64, DType, HostArray

RECORD_WORDS = 16
MAX_WORDS = RECORD_WORDS - 3
RECORD = ValueType(I64, (index(RECORD_WORDS),))

# Ends each turn of a `while_loop`, whose condition may never fail on what a fault has left.
STOP_AT_FAULT = f"""algo stop_at_fault()
  in    fault: i64[{RECORD_WORDS}]
  inout flag:  u8[1]
{{
  store where(load fault[0 ; 1] == 0, load flag, zeros u8[1]) -> flag
}}
"""


class ExceptionName(str):
    """`Name(Base)`, with the nearest built-in base. A saved program keeps only this text."""

    kind: type[BaseException]


def exception_name(kind: type[BaseException]) -> ExceptionName:
    base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    name = ExceptionName(f"{kind.__name__}({base.__name__})")
    name.kind = kind
    return name


def _exception_class(name: str) -> type[BaseException]:
    if isinstance(name, ExceptionName):
        return name.kind
    own, _, base = name.removesuffix(")").rpartition("(")
    kind = getattr(builtins, base, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        kind = Exception
    return kind if own == kind.__name__ else type(own, (kind,), {})


class FaultWord(NamedTuple):
    """A run-time number among an exception's arguments, and its format within a text."""

    position: int
    dtype: DType
    spec: str


class FaultSite(NamedTuple):
    """A `raise`. An argument is a constant, a `FaultWord`, or "text" and a text's parts."""

    name: str
    args: tuple[Any, ...]
    place: str


class FaultTable(NamedTuple):
    """What a call may raise, and the axes of the elements that it goes over."""

    sites: Sequence[FaultSite]
    axes: Sequence[str]
    shape: Lengths

    @classmethod
    def of(cls, attribute: Sequence[Any]) -> FaultTable:
        """The table of a node, which a saved program has as plain tuples."""
        sites, axes, shape = attribute
        return cls(tuple(FaultSite(*site) for site in sites), axes, tuple(map(in_sizes, shape)))

    @property
    def tag(self) -> int:
        """A positive i32 that tells this table from a program's others."""
        places = [(str(site.name), site.place) for site in self.sites]
        text = repr((places, self.axes, [shown(length) for length in self.shape]))
        return zlib.crc32(text.encode()) >> 1 | 1

    def exception(self, record: HostArray, sizes: Mapping[Var, int]) -> BaseException:
        _, number, element = record[:3].tolist()
        name, args, place = self.sites[number - 1]
        error = _exception_class(name)(*(_argument(each, record[3:]) for each in args))
        at = np.unravel_index(element, [length.evaluate(sizes) for length in self.shape])
        position = dict(zip(self.axes, map(int, at), strict=True))
        vars(error)["element"] = position
        where = ", ".join(f"{axis}={n}" for axis, n in position.items())
        error.add_note(
            f"raised at {place}" + (f", first for the element [{where}]" if where else "")
        )
        return error


def _argument(saved: Any, words: HostArray) -> Any:
    match saved:
        case ("text", *parts):
            return "".join(
                part if isinstance(part, str) else format(_argument(part, words), part[2])
                for part in parts
            )
        case (int(position), DType() as dtype, _):
            return words[position:].view(dtype.numpy)[0].item()
    return saved
