"""Arithmetic on tiles whose frames differ, in the language's terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Sequence

from cancho_gpu.arrays.compile.chx_writer import ChxWriter, Frame, Value, extents, width
from cancho_gpu.arrays.graph import Node
from cancho_gpu.ir.elementwise import ELEMENTWISE, OPERATORS
from cancho_gpu.ir.index import Index, Var
from cancho_gpu.ir.types import BOOL, F32, I32, U64, DType

SCALAR: Frame = (None, None)

_INFIX = {name: sign for sign, name in OPERATORS.items()}
# For `f(a, b)`, the function that gives the same of `(b, a)`.
_SWAPPED = {
    **{name: name for name in "add mul eq ne and or xor max min".split()},
    "lt": "gt",
    "gt": "lt",
    "le": "ge",
    "ge": "le",
}


def register_dtype(dtype: DType) -> DType:
    """The type that a value is held in. One that has no arithmetic is rounded f32."""
    return F32 if dtype.is_storage_only else dtype


def joint_frame(*values: Value) -> Frame:
    """The frame that `values` broadcast to."""
    rows, columns = zip(*(value.frame for value in values), strict=True)
    return next(filter(None, rows), None), next(filter(None, columns), None)


def restricted(frame: Frame, lanes: Container[Var | None]) -> Frame:
    """A frame with only those of its lanes that are in `lanes`."""
    row, column = (lane if lane in lanes else None for lane in frame)
    return row, column


class TileWriter(ChxWriter):
    """Writes operations on values, with the broadcasts and transposes that the language needs."""

    def number(self, value: float, dtype: DType) -> Value:
        dtype = register_dtype(dtype)
        if dtype.is_integer and abs(value) > 2**53:  # the language's numbers are float64
            high, low = divmod(int(value) % 2**64, 2**32)
            bits = self.value(f"or(shl(full(u64[1, 1], {high}), 32), {low})", U64, SCALAR)
            return self.apply("bitcast", bits, dtype=dtype)
        if math.isnan(value):
            return Value("(inf * 0)", (), dtype, SCALAR, None)
        return Value(repr(value), (), dtype, SCALAR, None)

    def broadcast(self, value: Value, frame: Frame) -> Value:
        """Makes a number or a smaller tile into a tile with all the lanes of `frame`."""
        if not value.block:
            return self.value(
                f"full({value.dtype}{extents(frame)}, {value.text})", value.dtype, frame
            )
        if value.frame == frame:
            return value
        text = f"where(full(bool{extents(frame)}, 1), {{}}, {{}})"
        return self.value(text, value.dtype, frame, value, value)

    def oriented(self, value: Value, frame: Frame) -> Value:
        """Transposes a value if need be, so that each of its lanes is where `frame` has it."""
        row, column = restricted(frame, value.frame)
        if (row, column) == value.frame:
            return value
        text = "transpose({})" if row and column else f"reshape({{}}, {extents((row, column))})"
        oriented = self.value(text, value.dtype, (row, column), value)
        oriented.zero_padded = value.zero_padded
        return oriented

    def apply(self, function: str, *operands: Value, dtype: DType | None = None) -> Value:
        """Applies an elementwise operation of the language. `dtype` is what a cast gives."""
        if function in ("cast", "bitcast"):
            assert dtype
            (a,) = operands
            if a.dtype is dtype:
                return a
            return self.value(f"{function}({dtype}, {{}})", dtype, a.frame, self._as_tile(a))
        if function == "where":
            return self._where(*operands)
        return self._arithmetic(function, operands)

    def _as_tile(self, value: Value) -> Value:
        return self.broadcast(value, value.frame)

    def _where(self, test: Value, a: Value, b: Value) -> Value:
        frame = joint_frame(test, a, b)
        if not (a.block or b.block) or a.dtype is BOOL:  # bare numbers would be taken as f32
            a, b = self._as_tile(a), self._as_tile(b)
        test = self.broadcast(test, test.frame if frame in (a.frame, b.frame) else frame)
        return self.value("where({}, {}, {})", a.dtype, frame, test, a, b)

    def _arithmetic(self, function: str, operands: Sequence[Value]) -> Value:
        """Applies an `ELEMENTWISE` operation, whose result has the shape of its first tile."""
        frame = joint_frame(*operands)
        first, *rest = (self._as_tile(v) if v.dtype is BOOL else v for v in operands)
        if rest and first.frame != frame == rest[0].frame and function in _SWAPPED:
            function = _SWAPPED[function]
            first, rest[0] = rest[0], first
        is_number_with_full_tile = (
            not first.block and rest and rest[0].block and rest[0].frame == frame
        )
        if not is_number_with_full_tile:
            first = self.broadcast(first, frame)
        if function in _INFIX:
            text = f"{{}} {_INFIX[function]} {{}}"
        else:
            text = f"{function}({', '.join('{}' for _ in operands)})"
        dtype = BOOL if ELEMENTWISE[function].compares else first.dtype
        return self.value(text, dtype, frame, first, *rest)

    def index_tile(self, at: Index, frame: Frame) -> Value:
        """The values of an index as i32, as the lanes of `frame` run."""

        def variable(var: Var) -> Value:
            if var not in frame:
                return self.value(f"full(i32[1, 1], {var})", I32, SCALAR, at=[var.index])
            line = restricted(frame, [var])
            return self.value(f"iota(i32{extents(line)}, {frame.index(var)})", I32, line)

        def total(terms: Iterable[tuple[Value, int]], offset: int) -> Value:
            multiples = (x if k == 1 else self.apply("mul", x, constant(k)) for x, k in terms)
            result = functools.reduce(functools.partial(self.apply, "add"), multiples)
            return self.apply("add", result, constant(offset)) if offset else result

        constant = functools.partial(self.number, dtype=I32)
        return at.fold(constant=constant, variable=variable, total=total, apply=self.apply)

    def halves(self, value: Value, lane: Var | None) -> list[Value]:
        """Splits a tile into its left and right columns, along a `lane` of half the width."""
        rows, half = width(value.frame[0]), width(lane)
        texts = (f"slice({{}}, [0, {at} ; {rows}, {half}])" for at in (0, half))
        return [self.value(text, value.dtype, (value.frame[0], lane), value) for text in texts]


def apply_map(tiles: TileWriter, node: Node, operands: Sequence[Value]) -> Value:
    """Applies a `map` node's function to its operands' values."""
    function = node.attrs["function"]
    first = operands[0]
    if function == "copy":
        return first
    if function == "bitcast" and node.operands[0].dtype.is_storage_only:
        operands = [tiles.apply("cast", first, dtype=node.operands[0].dtype)]
    value = tiles.apply(function, *operands, dtype=node.dtype)
    if node.dtype.is_storage_only and function != "where":
        value = tiles.apply("cast", tiles.apply("cast", value, dtype=node.dtype), dtype=F32)
    if function == "cast":
        value.zero_padded = first.zero_padded
    return value
