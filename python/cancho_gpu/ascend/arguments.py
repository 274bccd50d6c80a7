"""Reads a call's signature, which `csrc/ascend/call.cpp` writes as JSON."""

from __future__ import annotations

import itertools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from cancho_gpu.ascend.encodings import ENCODINGS, Encoding
from cancho_gpu.ascend.failures import CallError, Cause, require
from cancho_gpu.ascend.kinds import RankGroup
from cancho_gpu.ascend.table import AclOperator, Values
from cancho_gpu.diagnostics import listed
from cancho_gpu.ir.types import DTYPES, DType

UNDEFINED_TYPE = -1
# The values of `aclDataType` that the language has.
TYPE_CODES = {
    DTYPES[name]: code
    for name, code in {
        "f32": 0, "f16": 1, "i8": 2, "i32": 3, "u8": 4, "i16": 6, "u16": 7, "u32": 8, "i64": 9,
        "u64": 10, "f64": 11, "bool": 12, "bf16": 66, "f8e5m2": 68, "f8e4m3": 69,
    }.items()
}  # fmt: skip
_TYPES = {code: dtype for dtype, code in TYPE_CODES.items()}


class TensorArgument(NamedTuple):
    """A tensor of a call. Its slot holds the memory from its first element to its last."""

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    encoding: Encoding | None = None  # then `dtype` is what it is decoded to

    def __str__(self) -> str:
        return f"{self.encoding.name if self.encoding else self.dtype}{listed(self.shape)}"

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum((n - 1) * stride for n, stride in pairs) if self.count else 0

    @property
    def is_dense(self) -> bool:
        return not self.count or all(
            n == 1 or stride == math.prod(self.shape[axis + 1 :])
            for axis, (n, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )


class NumberArgument(NamedTuple):
    """A number that a call gives at run time, or a vector of integers, by its position among all
    those numbers."""

    position: int
    is_real: bool
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.shape:
            return f"{self.shape[0]} integers"
        return "a real" if self.is_real else "an integer"


def element_type(code: int) -> DType:
    """The type that an operator sees, for a value of `aclDataType`."""
    if code in ENCODINGS:
        return ENCODINGS[code].dtype
    if code not in _TYPES:
        raise CallError(Cause.UNSUPPORTED_TYPE, f"no operator computes on the data type {code}")
    return _TYPES[code]


def parse_signature(text: str) -> tuple[str, list[Any], int]:
    """The operator's name, its arguments in order, and the count of tensors among them."""
    slots, position = itertools.count(), 0

    def numbers(is_real: bool, shape: tuple[int, ...]) -> NumberArgument:
        nonlocal position
        first, position = position, position + math.prod(shape)
        return NumberArgument(first, is_real, shape)

    def decoded(tagged: dict[str, Any]) -> object:
        ((tag, value),) = tagged.items()
        if tag == "tensor":
            code, shape, strides = value
            x = TensorArgument(
                next(slots), element_type(code), tuple(shape), tuple(strides), ENCODINGS.get(code)
            )
            require(x.is_dense or not x.encoding, f"a tensor of {x} must be dense")
            return x
        if tag == "number":
            return numbers(value, ())
        if tag == "integers":
            return numbers(False, (value,))
        return (
            RankGroup(*value) if tag == "group" else struct.unpack("d", struct.pack("q", value))[0]
        )

    name, *arguments = json.loads(text, object_hook=decoded)
    return name, arguments, next(slots)


def bound_arguments(entry: AclOperator, arguments: Sequence[Any]) -> Values:
    """The arguments by name, with each that is compiled in as its parameter's Python type."""
    values = {}
    for (name, kind, is_optional), value in zip(entry.parameters, arguments, strict=True):
        if kind.c_type == "HcclComm":
            value = value or RankGroup(0, 1)
        elif value is None:
            if not is_optional:
                raise CallError(Cause.NULL, f"`{name}` is null")
        elif kind.c_type == "aclDataType":
            if encoding := ENCODINGS.get(value):
                is_held = any(getattr(x, "encoding", None) is encoding for x in arguments)
                require(is_held, f"`{name}` is {encoding.name}, which no tensor of the call holds")
            value = None if value == UNDEFINED_TYPE else element_type(value)
        elif kind.c_type == "const aclIntArray*" and isinstance(value, list):
            value = tuple(value)
        elif kind.c_type == "bool":
            value = bool(value)
        values[name] = value
    return values


def shown_call(values: Values) -> str:
    """A call's arguments, as a message lists them."""

    def shown(value: object) -> str:
        if type(value) in (list, tuple):
            assert isinstance(value, Sequence)
            return listed(map(shown, value))
        return "null" if value is None else str(value)

    return ", ".join(f"{name} {shown(value)}" for name, value in values.items())
