"""Derives operators from others: other signatures, in place, over lists, and backward.

Each function takes one or more names in a string, the base, and keywords that change the base's
parameters. A keyword that is a kind gives the parameter that kind. Any other value is passed to
the base, and the parameter is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, as_array
from cancho_gpu.arrays.autodiff.transforms import vjp
from cancho_gpu.ascend import kinds
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import OutputSpec, ParameterRole, kind_of
from cancho_gpu.ascend.positional import filled, fitted, shape_of
from cancho_gpu.ascend.table import (
    AclOperator,
    Derivation,
    OperatorParameter,
    Values,
    entry_for,
    register,
)

Base = Callable[..., Any] | AclOperator

_LISTS = {
    ParameterRole.INPUT: kinds.Tensors,
    ParameterRole.OUTPUT: kinds.Outs,
    ParameterRole.UPDATED: kinds.InOuts,
}


def _spec_of(x: Array) -> OutputSpec:
    return OutputSpec(x._node.dtype, shape_of(x))


def _changed(
    base: AclOperator, changes: Mapping[str, Any]
) -> tuple[dict[str, OperatorParameter], Values]:
    """The base's parameters after the changes, and the values of those that are left out."""
    parameters = {each.name: each for each in base.parameters}
    fixed = {}
    for name, change in changes.items():
        if kind_of(change):
            parameters[name] = OperatorParameter.annotated(name, change)
        else:
            fixed[name] = change
            del parameters[name]
    return parameters, fixed


def _run(base: AclOperator, values: Values, fixed: Values) -> Values:
    """Runs the base. A number that is fixed here is still an array to it, if it was one."""
    given = {each.name: (values | fixed)[each.name] for each in base.parameters}
    floats = [
        x._node.dtype for x in values.values() if isinstance(x, Array) and x._node.dtype.is_float
    ]
    for name, kind, _ in base.parameters:
        if kind.role is ParameterRole.NUMBER and isinstance(given[name], int | float):
            is_real = floats and kind.c_type != "int64_t"
            given[name] = as_array(given[name], floats[0].compute if is_real else None)
    return base.body(given)


def _register_each(
    names: str,
    derivation: Derivation,
    parameters: Iterable[OperatorParameter],
    body: Callable[[Values], Values],
    meaning: str,
) -> AclOperator:
    settings = ", ".join(
        f"`{name}` {value}" for name, value in derivation.fixed.items() if value is not None
    )
    entry = replace(
        derivation.base,
        parameters=tuple(parameters),
        body=body,
        meaning=meaning.format(f"`{derivation.base.name}`")
        + (f", with {settings}" if settings else ""),
        derivation=derivation,
    )
    first, *_ = [register(replace(entry, name=name)) for name in names.split()]
    return first


def variant(names: str, base: Base, order: str = "", **changes: Any) -> AclOperator:
    """The base under other names. `order` lists the parameters, if they are in another order.

    An output that is fixed to None is not written.
    """
    entry = entry_for(base)
    parameters, fixed = _changed(entry, changes)
    return _register_each(
        names,
        Derivation("variant", entry, fixed),
        [parameters[name] for name in order.split() or parameters],
        lambda values: _run(entry, values, fixed),
        "As {}",
    )


def in_place(names: str, base: Base, order: str = "", **changes: Any) -> AclOperator:
    """The base with its first output written over its first tensor."""
    entry = entry_for(base)
    parameters, fixed = _changed(entry, changes)
    target = next(name for name, each in parameters.items() if each.kind.is_read)
    output = entry.written[0]
    kind = kinds.InOut if parameters[target].kind.is_widened else kinds.StoredInOut
    parameters[target] = OperatorParameter.annotated(target, kind)
    del parameters[output]

    def body(values: Values) -> Values:
        results = _run(entry, values | {output: _spec_of(values[target])}, fixed)
        return results | {target: results[output]}

    return _register_each(
        names,
        Derivation("in_place", entry, fixed),
        [parameters[name] for name in order.split() or parameters],
        body,
        f"{{}}, written over `{target}`",
    )


def foreach(names: str, base: Base, **changes: Any) -> AclOperator:
    """The base on each member of lists of one length. A parameter that is made a `Tensor` here
    holds a number for each member.

    `recipes.py` runs the body for one member at a time.
    """
    entry = entry_for(base)
    parameters, fixed = _changed(entry, changes)
    for name, (_, kind, _) in parameters.items():
        if kind.role in _LISTS and name not in changes:
            parameters[name] = OperatorParameter.annotated(name, _LISTS[kind.role])
    return _register_each(
        names,
        Derivation("foreach", entry, fixed),
        parameters.values(),
        lambda values: _run(entry, values, fixed),
        "{} of each member",
    )


def backward(names: str, base: Base, order: str, **changes: Any) -> AclOperator:
    """The gradients of the base, by `cg.vjp`.

    `order` lists the parameters: the base's own, `grad_y` for the gradient that arrives at its
    output `y`, and `grad_x` for the one to write for its input `x`. An input that is not listed
    is zeros shaped as its gradient, which serves if the base is linear in it.
    """
    entry = entry_for(base)
    parameters, fixed = _changed(entry, changes)
    for name in order.split():
        if name not in parameters:
            of = next(each for each in entry.parameters if f"grad_{each.name}" == name)
            kind = kinds.Tensor if of.kind.is_written else kinds.Out
            parameters[name] = OperatorParameter.annotated(name, kind)._replace(
                is_optional=of.is_optional
            )

    def body(values: Values) -> Values:
        gradients = {
            name.removeprefix("grad_"): value
            for name, value in values.items()
            if name.startswith("grad_") and value is not None
        }
        arriving = {name: g for name, g in gradients.items() if name in entry.written}
        for name in gradients:
            is_null = name in values and values[name] is None
            require(not is_null, f"`{name}` is null, so `grad_{name}` must be too")
        primals = {
            name: filled(spec.shape, 0, spec.dtype.compute)
            if values.get(name) is None
            else values[name]
            for name, spec in gradients.items()
            if name not in arriving
        }
        absent = dict.fromkeys(each.name for each in entry.parameters)
        outputs = {name: _spec_of(g) for name, g in arriving.items()}

        def forward(varied: Values) -> Values:
            results = _run(entry, absent | values | outputs | varied, fixed)
            return {
                name: hlo.convert(fitted(results[name], spec.shape, f"grad_{name}"), spec.dtype)
                for name, spec in outputs.items()
            }

        (found,) = vjp(forward, primals)[1](arriving)
        return {f"grad_{name}": gradient for name, gradient in found.items()}

    return _register_each(
        names,
        Derivation("backward", entry, fixed),
        [parameters[name] for name in order.split()],
        body,
        "The gradients of {}",
    )
