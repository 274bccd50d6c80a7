"""Tile expressions, with enough known of their values to keep every result exact.

Back ends may add in any order and may fuse a product with a sum. So only terms on a `Lattice` are
summed, and a product that is rounded never reaches an addition. What is left open, the sign of a
zero and the bits of a NaN, is made definite before anything that could show it. `strict` math
leaves nothing open, so its programs are also drawn with `UNTAMED` set.
"""

import math
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

FLOATS = ("f16", "f32", "f64")
STORAGE = ("bf16", "f8e4m3", "f8e5m2")  # they load as f32, and have no arithmetic
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")
UNTAMED = ContextVar("untamed", default=False)  # any value may be summed, and none is rounded off
_WHOLE_NUMBERS = {"f16": 2**11, "bf16": 2**8, "f8e4m3": 2**4, "f8e5m2": 2**3}  # held, up to these


def bits(dtype):
    return 8 if dtype in ("bool", "f8e4m3", "f8e5m2") else int(dtype.lstrip("bfiu"))


def is_real(dtype):
    return "f" in dtype


def limits(dtype):
    low = -(1 << bits(dtype) - 1) if dtype[0] == "i" else 0
    return low, low + (1 << bits(dtype)) - 1


def listed(items):
    return f"[{', '.join(map(str, items))}]"


class Lattice(NamedTuple):
    """Multiples of 2^-places, no larger than `bound`."""

    bound: float
    places: int = 0

    @property
    def steps(self):
        return self.bound * 2**self.places

    @property
    def is_exact(self):
        """Whether f32 holds all of them, and f16 neither overflows nor underflows."""
        return self.steps <= 2**23 and self.bound <= 2**15 and self.places <= 12

    def within(self, other):
        return self.bound <= other.bound and self.places <= other.places

    def plus(self, other):
        return Lattice(self.bound + other.bound, max(self.places, other.places))

    def times(self, other):
        return Lattice(self.bound * other.bound, self.places + other.places)

    def either(self, other):
        return Lattice(max(self.bound, other.bound), max(self.places, other.places))

    def rounded(self, dtype):
        """Rounding to fewer digits stays on the lattice, but may go up to a power of two."""
        if self.steps <= _WHOLE_NUMBERS.get(dtype, math.inf):
            return self
        return self._replace(bound=2 ** math.ceil(math.log2(self.bound)))


SMALL = Lattice(4, 1)  # what most float inputs hold


@dataclass(frozen=True)
class Value:
    """A tile, or a number if it has no shape."""

    text: str
    dtype: str
    shape: tuple[int, ...] = ()
    space: str = "reg"
    lattice: Lattice | None = None  # None for any value at all, NaN included
    is_fusable: bool = False  # it may be a rounded product
    level: int = 3  # how tightly it binds: a comparison, a sum, a product, an atom

    def __str__(self):
        return self.text

    @property
    def atom(self):
        return self.text if self.level == 3 else f"({self.text})"

    @property
    def size(self):
        return math.prod(self.shape)


def joined(how, *values):
    """The lattice that `how` makes of the values' own, if it is exact."""
    if not all(value.lattice for value in values):
        return None
    lattice = how(*(value.lattice for value in values))
    return lattice if lattice.is_exact else None


def mapped(text, operands, dtype, shape, lattice=None, level=3):
    """The result of an elementwise operation."""
    space = "frag" if any(value.space == "frag" for value in operands) else "reg"
    is_fusable = not lattice and is_real(dtype) and any(value.is_fusable for value in operands)
    lattice = lattice.rounded(dtype) if lattice and is_real(dtype) else None
    return Value(text, dtype, shape, space, lattice, is_fusable, level)


def rearranged(text, value, shape):
    return replace(value, text=text, shape=shape, space="reg", level=3)


def cast(value, dtype):
    lattice = value.lattice or {"bool": Lattice(1), "i8": Lattice(128), "u8": Lattice(255)}.get(
        value.dtype
    )
    return mapped(f"cast({dtype}, {value})", [value], dtype, value.shape, lattice)


def converted(value, dtype):
    return value if value.dtype == dtype else cast(value, dtype)


def reshaped(value, shape):
    return rearranged(f"reshape({value}, {listed(shape)})", value, shape)


def spread(value, shape, space="reg"):
    """`value` broadcast to `shape`."""
    always = Value(f"full(bool{listed(shape)} @{space}, 1)", "bool", shape, space)
    text = f"where({always}, {value}, 0)"
    return mapped(text, [always, value], value.dtype, shape, value.lattice)


def placed(value, space):
    if value.space == space:
        return value
    if space == "reg":
        return reshaped(value, value.shape)
    if space == "frag":
        return spread(value, value.shape, "frag")
    return replace(value, text=f"spill({placed(value, 'frag')})", space="shared", level=3)


def tamed(value, most=SMALL):
    """A float on a lattice within `most`. It wraps, so that large values still tell."""
    if value.lattice and value.lattice.within(most):
        return value
    half = int(min(most.bound, 8))
    if UNTAMED.get():
        return replace(value, lattice=Lattice(half - 1), is_fusable=False)
    text = f"cast({value.dtype}, mod(cast(i32, {value}), {2 * half - 1}) - {half - 1})"
    return mapped(text, [value], value.dtype, value.shape, Lattice(half - 1))


def summable(value, terms):
    is_fine = joined(lambda own: own.times(Lattice(terms)), value)
    return value if is_fine else tamed(value, Lattice(2**15 // terms, 1))


def unfusable(value):
    return tamed(value) if value.is_fusable else value
