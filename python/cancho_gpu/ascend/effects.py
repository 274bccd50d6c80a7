"""What an operator can do besides computing: check its tensors' values, and communicate."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.graph import make
from cancho_gpu.arrays.lengths import as_index
from cancho_gpu.arrays.tracing import Argument
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import RankGroup
from cancho_gpu.ascend.positional import numbered_axes, shape_of, type_of
from cancho_gpu.ir.types import DType


class CollectiveKind(IntEnum):
    """A collective along the first axis, numbered as in `csrc/ascend/recipe.h`. Reducing sums."""

    ALL_REDUCE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2
    ALL_TO_ALL = 3


class PendingExchange(NamedTuple):
    """A collective within a traced operator. What it receives is the argument at `position`."""

    kind: CollectiveKind
    sent: Array
    position: int


@dataclass
class OperatorTrace:
    """All that tracing an operator gathers, besides its results."""

    arguments: list[Argument] = field(default_factory=list)
    checks: list[tuple[Array, str]] = field(default_factory=list)
    exchanges: list[PendingExchange] = field(default_factory=list)
    has_f64: bool = False  # whether the device has

    def add_argument(self, name: str, dtype: DType, shape: tuple[object, ...]) -> Array:
        lengths = tuple(map(as_index, shape))
        node = make("input", position=len(self.arguments), dtype=dtype, shape=lengths)
        self.arguments.append(Argument(name, Array(node, numbered_axes(len(shape)))))
        return self.arguments[-1].array


current_trace: ContextVar[OperatorTrace] = ContextVar("current_trace")


def require_all(condition: Array, message: str) -> None:
    """Refuses the call when it runs, before it writes anything, unless every element is true."""
    current_trace.get().checks.append((ops.all(condition, condition.axes), message))


def checked_indices(indices: Array, limit: int, *, wraps: bool = False) -> Array:
    """Indices as i32, which must be below `limit`. If it `wraps`, they may count from the end."""
    require(type_of(indices).is_integer, f"indices are integers, not {type_of(indices)}")
    wide = indices if type_of(indices).size >= 4 else hlo.convert(indices, "i32")
    wide = hlo.select(wide < 0, wide + limit, wide) if wraps else wide
    require_all((wide >= 0) & (wide < limit), f"an index is outside a dimension of length {limit}")
    return hlo.convert(wide, "i32")


def exchange(kind: CollectiveKind, x: Array, group: RankGroup) -> Array:
    """Runs a collective on x. Gathering lengthens its first axis, and scattering shortens it."""
    if group.size == 1:
        return x
    rows, *rest = shape_of(x)
    if kind in (CollectiveKind.REDUCE_SCATTER, CollectiveKind.ALL_TO_ALL):
        require(rows % group.size == 0, f"{rows} rows cannot be shared among {group.size} ranks")
    if kind is CollectiveKind.ALL_GATHER:
        rows *= group.size
    elif kind is CollectiveKind.REDUCE_SCATTER:
        rows //= group.size
    trace = current_trace.get()
    trace.exchanges.append(PendingExchange(kind, x, len(trace.arguments)))
    return Array(trace.add_argument("received", type_of(x), (rows, *rest))._node, x.axes)
