"""The kinds of parameter. Each is an annotation: a type for Python, with its spelling in C.

A parameter that may be null is annotated `Tensor | None`. These plain types are compiled in, so
each value makes new kernels: `int` (`int64_t`), `bool`, `float` (`double`) and `str`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple, get_args

from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.encodings import Encoding
from cancho_gpu.ir.types import DType


class ParameterRole(Enum):
    """How an operator uses a parameter."""

    INPUT = auto()
    OUTPUT = auto()
    UPDATED = auto()  # a tensor that is read, and then written
    NUMBER = auto()  # its value is given at run time, as an array
    FIXED = auto()  # its value is compiled in


@dataclass(frozen=True)
class ParameterKind:
    """A kind of parameter."""

    c_type: str
    role: ParameterRole
    is_list: bool = False
    is_widened: bool = True  # narrow floats arrive as f32

    @property
    def is_read(self) -> bool:
        return self.role in (ParameterRole.INPUT, ParameterRole.UPDATED)

    @property
    def is_written(self) -> bool:
        return self.role in (ParameterRole.OUTPUT, ParameterRole.UPDATED)


class OutputSpec(NamedTuple):
    """What an operator knows of a tensor that it is to write."""

    dtype: DType
    shape: tuple[int, ...]
    encoding: Encoding | None = None  # then `dtype` is what it is encoded from


class RankGroup(NamedTuple):
    """This process's place in a communicator."""

    rank: int
    size: int


_IN, _OUT, _UPDATED, _NUMBER, _FIXED = ParameterRole
_LIST, _ARRAY = "const aclTensorList*", "const aclTensor* const*"

# A tensor's axes are named by `positional.numbered`.
Tensor = Annotated[Array, ParameterKind("const aclTensor*", _IN)]
Stored = Annotated[Array, ParameterKind("const aclTensor*", _IN, is_widened=False)]
Out = Annotated[OutputSpec, ParameterKind("aclTensor*", _OUT)]
InOut = Annotated[Array, ParameterKind("aclTensor*", _UPDATED)]
StoredInOut = Annotated[Array, ParameterKind("aclTensor*", _UPDATED, is_widened=False)]

Tensors = Annotated[list[Array], ParameterKind(_LIST, _IN, is_list=True)]
Outs = Annotated[list[OutputSpec], ParameterKind(_LIST, _OUT, is_list=True)]
InOuts = Annotated[list[Array], ParameterKind(_LIST, _UPDATED, is_list=True)]
# In C each of these two is a pointer and then a count.
TensorArray = Annotated[list[Array], ParameterKind(_ARRAY, _IN, is_list=True)]
OutArray = Annotated[list[OutputSpec], ParameterKind(_ARRAY, _OUT, is_list=True)]

# A number is f32, or f64 beside an f64 tensor. An `Integer` is i64, and so is a whole `Scalar`
# where no tensor holds floats.
Scalar = Annotated[Array, ParameterKind("const aclScalar*", _NUMBER)]
Double = Annotated[Array, ParameterKind("double", _NUMBER)]
Float = Annotated[Array, ParameterKind("float", _NUMBER)]
Integer = Annotated[Array, ParameterKind("int64_t", _NUMBER)]
Integers = Annotated[Array, ParameterKind("const aclIntArray*", _NUMBER)]  # a vector of i64

FixedScalar = Annotated[float, ParameterKind("const aclScalar*", _FIXED)]
Ints = Annotated[tuple[int, ...], ParameterKind("const aclIntArray*", _FIXED)]
Int8 = Annotated[int, ParameterKind("int8_t", _FIXED)]
DataType = Annotated[DType | None, ParameterKind("aclDataType", _FIXED)]  # None is undefined
Group = Annotated[RankGroup, ParameterKind("HcclComm", _FIXED)]

_PLAIN = {int: "int64_t", bool: "bool", float: "double", str: "const char*"}


def kind_of(annotation: Any) -> ParameterKind | None:
    """The kind that an annotation names, whether or not it has `| None`; or None for a value."""
    if isinstance(annotation, type) and annotation in _PLAIN:
        return ParameterKind(_PLAIN[annotation], _FIXED)
    if marks := getattr(annotation, "__metadata__", None):
        kind: ParameterKind = marks[0]
        return kind
    return kind_of(get_args(annotation)[0]) if is_optional(annotation) else None


def is_optional(annotation: Any) -> bool:
    return type(None) in get_args(annotation)
