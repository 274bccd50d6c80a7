"""Writes a `plan` over the library's kernels, and calls it.

A plan of the language has no loops, so a blocked factorisation lists each of its steps. The step is
a run-time value of the kernels, and so each of those is compiled once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.arrays.custom_call import call, standalone_text
from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import as_index, volume
from cancho_gpu.ir.index import Index
from cancho_gpu.ir.types import DType

Group = Mapping[str, Index]  # some axes, with their lengths


def merged(x: Array, **groups: Group) -> Array:
    """x with each group of its axes as one. It is repeated along those that it lacks."""
    x = with_axes(x, {axis: n for group in groups.values() for axis, n in group.items()})
    shape = tuple(volume(group.values()) for group in groups.values())
    return Array(make("reshape", x._node, shape=shape), list(groups))


def split(x: Array, *groups: Group) -> Array:
    """Undoes `merged`."""
    shape = tuple(n for group in groups for n in group.values())
    return Array(
        make("reshape", x._node, shape=shape), [axis for group in groups for axis in group]
    )


class PlanWriter:
    """A plan over the kernels of one file. Its tensors are declared by name."""

    def __init__(self, file: Path, name: str) -> None:
        self._file, self._name = file, name
        self._sizes: dict[Index, str] = {}  # the lengths that only a call gives
        self._parameters: list[str] = []
        self._body: list[str] = []
        self._operands: list[Node] = []
        self._results: list[Sequence[str]] = []  # the axes of each

    def read(self, **arrays: Array) -> None:
        for name, x in arrays.items():
            self._parameters.append(f"in {name}: {self._type(x._node.dtype, x._lengths)}")
            self._operands.append(x._node)

    def update(self, **arrays: Array) -> None:
        """Adds results that start as these arrays."""
        for name, x in arrays.items():
            self._parameters.append(f"inout {name}: {self._type(x._node.dtype, x._lengths)}")
            self._operands.append(x._node)
            self._results.append(x.axes)

    def write(self, name: str, dtype: DType, /, **lengths: object) -> None:
        """Adds a result that starts as zeros."""
        self._parameters.append(f"out {name}: {self._type(dtype, lengths)}")
        self._results.append(list(lengths))

    def temporary(self, name: str, dtype: DType, /, **lengths: object) -> None:
        self._body.append(f"temp {name}: {self._type(dtype, lengths)}")

    def launch(self, algo: str, tensors: str, /, **settings: float) -> None:
        """Adds a launch on `tensors`, such as `"a, b -> x"`, with constants and run-time values."""
        read, _, written = tensors.partition("->")
        given = [read.strip(), *(f"{name} = {value + 0}" for name, value in settings.items())]
        self._body.append(f"{algo}({', '.join(filter(None, given))} ->{written})")

    def run(self) -> list[Array]:
        """The results, in the order in which they were added."""
        head = [f"dyn {name}" for name in self._sizes.values()] + self._parameters
        lines = [f"plan {self._name}", *head, "{", *self._body, "}", ""]
        given = {name: length for length, name in self._sizes.items()}
        nodes = call("\n".join([standalone_text(self._file), *lines]), *self._operands, given=given)
        return list(map(Array, nodes, self._results))

    def _type(self, dtype: DType, lengths: Mapping[str, object]) -> str:
        return f"{dtype}[{', '.join(map(self._length, lengths.values()))}]"

    def _length(self, length: object) -> str:
        if (value := as_index(length)).is_constant:
            return str(value.offset)
        return self._sizes.setdefault(value, f"size{len(self._sizes)}")
