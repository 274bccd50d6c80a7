"""The variables of `if`, `else skip` and `share`: each is a loop whose range says what holds in it.

A condition is one index, its slack, and holds where that is not negative.
"""

from collections.abc import Sequence

from cancho_gpu.ir.index import Index, IndexLike, Var, cdiv, index, maximum, minimum
from cancho_gpu.ir.limits import MAX_MAGNITUDE
from cancho_gpu.ir.ranges import at_most


def slack(left: IndexLike, relation: str, right: IndexLike) -> Index:
    """The condition that `left relation right`, for one of `< <= == != >= >`."""
    gap = index(right) - left
    match relation:
        case "==":
            return minimum(gap, -gap)
        case "!=":
            return maximum(gap, -gap) - 1
    return {"<": gap - 1, "<=": gap, ">": -gap - 1, ">=": -gap}[relation]


def all_of(conditions: Sequence[Index]) -> Index:
    """The condition that one or more conditions all hold."""
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return minimum(all_of(conditions[:half]), all_of(conditions[half:]))


def negated(condition: Index) -> Index:
    return -condition - 1


class Unnamed(Var):
    """A variable that the source has no name for, so that a witness leaves it out."""

    __slots__ = ()


class Arm(Unnamed):
    """The variable of an `If`: it takes the value 0 if `condition` holds, and else none."""

    __slots__ = ("condition",)

    def __init__(self, condition: Index) -> None:
        super().__init__("arm", 0, minimum(condition, 0))
        self.condition = condition


def skip_range(name: str, limit: Index) -> tuple[Var, Var]:
    """The variables of `pick name under limit ... else skip`: the pick's, and its `If`'s.

    The first is clamped to `-1 .. limit`, both included, so that it shows a value to be out of
    range. The second is the one that the source names: it equals the first, or takes no value.
    """
    read = Unnamed(f"{name}_read", -1, maximum(limit, 0))
    return read, Var(name, maximum(read, 0), minimum(read, limit - 1))


def is_skip_read(var: Var) -> bool:
    """Whether a pick's variable is the first of `skip_range`'s."""
    return isinstance(var, Unnamed) and var.low == -1


class Strip(Var):
    """The variable of `for name in share(length, strip, strips)`.

    Each strip is `width` long, until the end cuts it short. One that is not among `0 .. strips` is
    empty.
    """

    __slots__ = ("strip", "width")

    def __init__(self, name: str, length: Index, strip: Index, strips: Index) -> None:
        self.strip, self.width = strip, maximum(cdiv(length, maximum(strips, 0)), 0)
        if max(map(abs, (strip * self.width).interval)) > MAX_MAGNITUDE:
            # One that is far outside `0 .. strips` could overflow, and is as empty as the nearest.
            strip = strip if at_most(0, strip) else maximum(strip, -1)
            strip = strip if at_most(strip, strips) else minimum(strip, strips)
        start = strip * self.width
        super().__init__(name, maximum(start, 0), minimum(start + self.width, length) - 1)
