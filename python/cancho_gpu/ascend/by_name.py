"""Matches the arguments of the older API, which runs an operator by name, to its parameters."""

from __future__ import annotations

from typing import Any

from cancho_gpu.ascend.failures import CallError, Cause, require
from cancho_gpu.ascend.table import OPERATORS, AclOperator, OperatorParameter
from cancho_gpu.diagnostics import suggestion

# The older API's own names.
_OPERATORS = {
    "MatMul": "Matmul",
    "MatMulV2": "Matmul",
    "ReduceSumD": "ReduceSum",
    "SoftmaxV2": "Softmax",
}
_ATTRIBUTES = {"axis": "dim", "axes": "dim", "keep_dims": "keep_dim"}
# The parameters that need no attribute, besides those that may be null.
_DEFAULTS = {"dim": -1, "keep_dim": False, "dtype": -1, "cube_math_type": 0}


def _attribute(parameter: OperatorParameter, attributes: dict[str, Any]) -> Any:
    """Takes a parameter's value out of the attributes. A list of one passes for its element."""
    name, kind, is_optional = parameter
    if name not in attributes:
        require(is_optional or name in _DEFAULTS, f"the attribute `{name}` is needed")
        if is_optional:
            return None
    value = attributes.pop(name, _DEFAULTS.get(name))
    values = value if isinstance(value, list) else [value]
    is_whole = all(isinstance(each, int) for each in values)
    is_real = kind.c_type in ("double", "float", "const aclScalar*")
    require(is_whole or is_real, f"the attribute `{name}` cannot be {value}")
    if kind.c_type == "const aclIntArray*":
        return values
    require(len(values) == 1, f"the attribute `{name}` takes one number, not {value}")
    return values[0]


def resolve_by_name(arguments: list[Any]) -> tuple[AclOperator, list[Any]]:
    """The operator and its arguments in order, from those that `csrc/ascend/by_name.cpp` lists."""
    name, count, *rest = arguments
    inputs, (count, *rest) = rest[:count], rest[count:]
    outputs, pairs = rest[:count], rest[count:]
    if not (entry := OPERATORS.get(_OPERATORS.get(name, name))):
        message = "; ".join([f"there is no operator `{name}`", *suggestion(name, OPERATORS)])
        raise CallError(Cause.NO_SUCH_OPERATOR, message)
    known = {each.name for each in entry.parameters}
    attributes = {
        key if key in known else _ATTRIBUTES.get(key, key): value
        for key, value in zip(pairs[::2], pairs[1::2], strict=True)
    }
    ordered: list[Any] = []
    for parameter in entry.parameters:
        kind = parameter.kind
        tensors = inputs if kind.is_read else outputs
        if kind.is_list:  # it takes all that are left
            ordered.append(tensors[:])
            tensors.clear()
        elif kind.is_read or kind.is_written:
            ordered.append(tensors.pop(0) if tensors else None)
        else:
            ordered.append(_attribute(parameter, attributes))
    require(not inputs and not outputs, f"`{name}` takes fewer tensors")
    require(not attributes, f"`{name}` has no attribute `{min(attributes, default='')}`")
    return entry, ordered
