"""The table of operators, and the decorators that make its entries.

An entry is a function whose annotated parameters are the C signature. It returns an array, or a
list of them, for each parameter that it writes, in order. `variants.py` derives more entries.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar, get_type_hints

from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.kinds import ParameterKind, is_optional, kind_of
from cancho_gpu.ascend.positional import broadcast, promoted
from cancho_gpu.ops.precision import real

Definition = TypeVar("Definition", bound=Callable[..., Any])
Values = dict[str, Any]  # by the names of parameters


class OperatorParameter(NamedTuple):
    """A parameter of an operator."""

    name: str
    kind: ParameterKind
    is_optional: bool = False

    @classmethod
    def annotated(cls, name: str, annotation: Any) -> OperatorParameter:
        kind = kind_of(annotation)
        assert kind, f"`{name}` has no kind"
        return cls(name, kind, is_optional(annotation))


class Derivation(NamedTuple):
    """How an operator comes from another, so that its test cases can come from the other's too."""

    how: Literal["variant", "in_place", "foreach", "backward"]
    base: AclOperator
    fixed: Mapping[str, Any] = {}  # the base's parameters that are left out, with their values


@dataclass(frozen=True, eq=False)
class AclOperator:
    """An entry of the table. Its name has no `aclnn`."""

    name: str
    parameters: tuple[OperatorParameter, ...]
    body: Callable[[Values], Values] = field(repr=False)  # gives those that it writes
    meaning: str
    family: str  # the module that defines it
    is_elementwise: bool = False  # so tensors of one shape may be given as one run-time length
    derivation: Derivation | None = None

    @property
    def written(self) -> list[str]:
        return [each.name for each in self.parameters if each.kind.is_written]


OPERATORS: dict[str, AclOperator] = {}
_defined_by: dict[Callable[..., Any], AclOperator] = {}


def register(entry: AclOperator) -> AclOperator:
    assert entry.name not in OPERATORS, f"`{entry.name}` is defined twice"
    OPERATORS[entry.name] = entry
    return entry


def entry_for(base: Callable[..., Any] | AclOperator) -> AclOperator:
    """The entry of a decorated function."""
    return base if isinstance(base, AclOperator) else _defined_by[base]


def operator(name: str) -> Callable[[Definition], Definition]:
    """Makes a function an operator. Its docstring is its meaning in the docs."""
    return functools.partial(_define, name, None)


def elementwise(name: str, *, floats: bool = False) -> Callable[[Definition], Definition]:
    """Makes a function an operator whose arrays arrive with one shape and one type, by PyTorch's
    broadcasting and promotion. With `floats`, that type is never an integer."""
    return functools.partial(_define, name, functools.partial(_made_alike, floats=floats))


def _made_alike(values: Values, floats: bool) -> Values:
    given = {name: x for name, x in values.items() if isinstance(x, Array)}
    arrays = promoted(*given.values())
    arrays = broadcast(*map(real, arrays) if floats else arrays)
    return values | dict(zip(given, arrays, strict=True))


def _define(
    name: str, prepare: Callable[[Values], Values] | None, function: Definition
) -> Definition:
    hints = get_type_hints(function, include_extras=True)
    parameters = tuple(
        OperatorParameter.annotated(each, hints[each])
        for each in inspect.signature(function).parameters
    )

    def body(values: Values) -> Values:
        results = function(**(prepare(values) if prepare else values))
        written = entry.written
        return dict(zip(written, results if written[1:] else [results], strict=True))

    meaning = " ".join((function.__doc__ or "").split())
    entry = AclOperator(name, parameters, body, meaning, function.__module__, prepare is not None)
    _defined_by[function] = register(entry)
    return function
