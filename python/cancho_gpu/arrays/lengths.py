"""The lengths of axes: whole numbers, or affine in sizes that only a call gives."""

from __future__ import annotations

import functools
import numbers
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Atom, Index, Var, div, index, mod, product

Lengths = tuple[Index, ...]


class AxisSize(Var):
    """The run-time length of an argument's axis."""

    def __init__(self, axis: str) -> None:
        is_plain = axis.isascii() and axis.isidentifier()
        super().__init__(f"n_{axis}" if is_plain else f"n{axis.encode().hex()}")
        self.axis = axis


class Monomial(Var):
    """A product of run-time sizes. A kernel's integers are affine, so it takes this as a size."""

    def __init__(self, factors: tuple[Atom, ...]) -> None:
        super().__init__(f"size{zlib.crc32(repr(factors).encode()):x}")
        self.factors = factors


_monomials: weakref.WeakValueDictionary[tuple[Atom, ...], Monomial] = weakref.WeakValueDictionary()


def times(a: Index, b: Index) -> Index:
    """The product of two lengths, in a normal form so that equal products compare equal."""
    total = a * b.offset + (b - b.offset) * a.offset
    for x, j in a.terms:
        for y, k in b.terms:
            atoms = (f for z in (x, y) for f in (z.factors if isinstance(z, Monomial) else [z]))
            factors = tuple(sorted(atoms, key=lambda atom: atom.key))
            total += _monomials.setdefault(factors, Monomial(factors)).index * (j * k)
    return total


def volume(lengths: Iterable[Index]) -> Index:
    """The number of elements in a shape."""
    return functools.reduce(times, lengths, index(1))


def in_sizes(length: Index) -> Index:
    """Rewrites a length over `AxisSize`s alone, by multiplying its monomials out."""
    monomials = (var for var in length.vars if isinstance(var, Monomial))
    return length.substitute({m: product(in_sizes(f.index) for f in m.factors) for m in monomials})


def shown(length: Index) -> str:
    """A length as messages show it, with each size under the name of its axis."""
    sizes = in_sizes(length)
    return str(sizes.substitute({v: Var(v.axis) for v in sizes.vars if isinstance(v, AxisSize)}))


def _deferred(operation: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Formula, other: object) -> Any:
        if not isinstance(other, Formula | numbers.Real):
            return NotImplemented
        return Formula(operation, *((other, self) if is_reflected else (self, other)))

    return method


class Formula:
    """A real number that depends on run-time lengths, such as `1 / n` or `n ** 0.5`.

    Like any number it has no type, so it is computed only once it meets an array.
    """

    def __init__(self, operation: str, *operands: object) -> None:
        self.operation, self.operands = operation, operands

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(map(repr, self.operands))})"

    __add__ = __radd__ = _deferred("add")
    __mul__ = __rmul__ = _deferred("multiply")
    __sub__, __rsub__ = _deferred("subtract"), _deferred("subtract", is_reflected=True)
    __truediv__, __rtruediv__ = _deferred("divide"), _deferred("divide", is_reflected=True)
    __pow__, __rpow__ = _deferred("power"), _deferred("power", is_reflected=True)

    def __neg__(self) -> Any:
        return self * -1

    def _unknown(self, *_: object) -> NoReturn:
        notes = ["help: use it in arithmetic with arrays, or take the `?` off its axis"]
        raise Refusal("shape", f"the length `{self}` is not known while recording", notes=notes)

    __bool__ = __index__ = __float__ = __round__ = __abs__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = _unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __lshift__ = __rshift__ = _unknown

    def __eq__(self, other: object) -> bool:
        self._unknown()


class Length(Formula):
    """A length that is known only at run time. It serves as a number, and `+ - * // %` with whole
    numbers give lengths."""

    def __init__(self, value: Index) -> None:
        self._index = value

    def __repr__(self) -> str:
        return shown(self._index)

    def _arithmetic(self, other: object, operator: str) -> Any:
        if not isinstance(other, Length | numbers.Integral):
            real = {"+": Formula.__add__, "-": Formula.__sub__, "*": Formula.__mul__}
            if operator in real:
                return real[operator](self, other)
            return self._unknown() if isinstance(other, Formula | float) else NotImplemented
        a, b = self._index, as_index(other)
        if operator in "/%":
            if not b.is_constant or b.offset < 1:
                raise Refusal(
                    "shape", f"a length is divided only by a fixed number, not by {other}"
                )
            return public_length(div(a, b) if operator == "/" else mod(a, b))
        if operator == "*":
            return public_length(times(a, b))
        return public_length(a + b if operator == "+" else a - b)

    def __add__(self, other: Length | int) -> Any:
        return self._arithmetic(other, "+")

    def __sub__(self, other: Length | int) -> Any:
        return self._arithmetic(other, "-")

    def __rsub__(self, other: int) -> Any:
        return -self + other

    def __mul__(self, other: Length | int) -> Any:
        return self._arithmetic(other, "*")

    def __floordiv__(self, other: int) -> Any:  # type: ignore[override]
        return self._arithmetic(other, "/")

    def __mod__(self, other: int) -> Any:  # type: ignore[override]
        return self._arithmetic(other, "%")

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, Length) and self._index == other._index) or self._unknown()

    def __hash__(self) -> int:
        return hash(self._index)


def public_length(length: Index) -> Length | int:
    """A length as users see it: an `int` if it is fixed."""
    return length.offset if length.is_constant else Length(length)


def as_index(length: object) -> Index:
    if isinstance(length, Length):
        return length._index
    if isinstance(length, Index):
        return length
    if not isinstance(length, numbers.Integral):
        raise Refusal("shape", f"a length or a position is a whole number, not {length!r:.40}")
    return index(int(length))
