"""The methods of `cg.Array`, as NumPy has them. An axis may be a name, or a position in `.axes`."""

from __future__ import annotations

import builtins
import numbers
from collections.abc import Callable, Iterator
from typing import Any

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, Operand, as_array, with_axes
from cancho_gpu.arrays.lengths import Length
from cancho_gpu.arrays.operations import elementwise
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ops.precision import in_wide_floats
from cancho_gpu.ops.subscripts import subscripted as subscripted


def axis_names(x: Array, axis: Any) -> tuple[str, ...]:
    """The axes that NumPy's `axis` stands for: all of them, for None."""
    if axis is None or isinstance(axis, str):
        return x.axes if axis is None else x._checked_axes(axis)
    given = axis if isinstance(axis, tuple | list) else [axis]
    for each in given:
        if isinstance(each, numbers.Integral) and not -x.ndim <= int(each) < x.ndim:
            raise Refusal("axis", f"{x} has no axis {each}")
    return x._checked_axes([x.axes[a] if isinstance(a, numbers.Integral) else a for a in given])


def along(x: Array, axis: Any) -> tuple[Array, str]:
    """x and one of its axes. For None it is flattened, under the name of its last axis."""
    if axis is None:
        name = x.axes[-1] if x.axes else "element"
        return hlo.reshape(x, **{name: None}), name
    if len(names := axis_names(x, axis)) != 1:
        raise Refusal("axis", f"it takes one axis, not {axis!r:.40}")
    return x, names[0]


def _refuse_options(out: object, keepdims: bool = False) -> None:
    if out is not None:
        raise Refusal("usage", "an array cannot be changed, so there is no `out`")
    if keepdims:
        notes = ["help: leave it out; the result lines up with the array by name"]
        raise Refusal("axis", "there is no `keepdims`", notes=notes)


def _accumulated(x: Array, dtype: object) -> Array:
    """x in the type that is asked for. As in NumPy, narrow integers do not wrap at their width."""
    own = x._node.dtype
    if dtype is None and own.is_integer and own.size < 4:
        dtype = "i32" if own.kind == "int" else "u32"
    return x if dtype is None else hlo.convert(x, dtype)


def _statistic(function: Callable[..., Array]) -> Callable[..., Array]:
    def method(
        x: Array,
        axis: Any = None,
        dtype: object = None,
        out: None = None,
        *,
        keepdims: bool = False,
        **options: Any,
    ) -> Array:
        _refuse_options(out, keepdims)
        return function(_accumulated(x, dtype), axis_names(x, axis), **options)

    return method


def _extreme(function: Callable[..., Array]) -> Callable[..., Array]:
    def method(x: Array, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Array:
        _refuse_options(out, keepdims)
        if function in (ops.argmax, ops.argmin):
            return function(*along(x, axis))
        return function(x, axis_names(x, axis))

    return method


def _cumulative(function: Callable[..., Array]) -> Callable[..., Array]:
    def method(x: Array, axis: Any = None, dtype: object = None, out: None = None) -> Array:
        _refuse_options(out)
        return function(*along(_accumulated(x, dtype), axis))

    return method


sum, prod, mean, var, std = map(_statistic, (ops.sum, ops.prod, ops.mean, ops.var, ops.std))
max, min, any, all = map(_extreme, (ops.max, ops.min, ops.any, ops.all))
argmax, argmin = map(_extreme, (ops.argmax, ops.argmin))
cumsum, cumprod = map(_cumulative, (ops.cumsum, ops.cumprod))


def argsort(x: Array, axis: Any = -1) -> Array:
    return hlo.argsort(*along(x, axis))


def astype(x: Array, dtype: object) -> Array:
    return hlo.convert(x, {float: "f64", int: "i64"}.get(dtype, dtype))  # type: ignore[call-overload]


def clip(x: Array, min: Operand = None, max: Operand = None, out: None = None) -> Array:
    _refuse_options(out)
    return ops.clip(x, min, max)


def round(x: Array, decimals: int = 0, out: None = None) -> Array:
    _refuse_options(out)
    if not x._node.dtype.is_float and decimals >= 0:
        return x
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return in_wide_floats(x, lambda x: hlo.round_nearest_even(x / scale) * scale)
    return in_wide_floats(x, lambda x: hlo.round_nearest_even(x * scale) / scale)


def reshape(x: Array, /, *axes: Any, **lengths: int | Length | None) -> Array:
    if len(axes) > 1 or (axes and not lengths):
        notes = ['help: as in `x.reshape(a=2, b=-1)`, or `x.reshape("d", head=4, d=-1)`']
        raise Refusal("axis", "the new axes need names", notes=notes)
    lengths = {axis: None if isinstance(n, int) and n == -1 else n for axis, n in lengths.items()}
    return hlo.reshape(x, axis_names(x, axes[0]) if axes else None, **lengths)


def transpose(x: Array, *axes: Any) -> Array:
    order = axes[0] if len(axes) == 1 else axes or None
    return hlo.transpose(x, x.axes[::-1] if order is None else axis_names(x, order))


def matrix_transpose(x: Array) -> Array:
    row, column = axis_names(x, (-2, -1))
    return with_axes(x, [*x.axes[:-2], column, row])


def ravel(x: Array) -> Array:
    return along(x, None)[0]


def copy(x: Array) -> Array:
    return x  # no array is ever changed


def squeeze(x: Array, axis: Any = None) -> Array:
    ones = [name for name, n in x._lengths.items() if n == 1]
    names = ones if axis is None else axis_names(x, axis)
    if longer := [name for name in names if name not in ones]:
        raise Refusal("shape", f"the axis `{longer[0]}` of {x} does not have the length 1")
    return hlo.slice(x, **dict.fromkeys(names, 0))


def length(x: Array) -> int:
    return int(x.size(*axis_names(x, 0)))


def rows(x: Array) -> Iterator[Array]:
    return iter([x[at] for at in range(length(x))])


def divmod(a: Operand, b: Operand) -> tuple[Array, Array]:
    return elementwise.floor_divide(a, b), elementwise.modulo(a, b)


def matmul(a: Operand, b: Operand) -> Array:
    """`a @ b`. The names must agree with NumPy's positions, so the result is NumPy's."""
    a, b = as_array(a), as_array(b)
    if not (a.axes and b.axes):
        raise Refusal("axis", f"`@` needs an axis on each side, not {a} and {b}")
    over, other = a.axes[-1], b.axes[-2:][0]
    notes = ["help: use `.rename`, or name the summed axes with `cg.ops.matmul(a, b, over)`"]
    if over != other:
        message = f"`@` would sum `{over}` of {a} against `{other}` of {b}"
        raise Refusal("axis", message, notes=notes)
    row, column = a.axes[-2:-1], b.axes[-2:][1:]
    if shared := [*({*row} & {*b.axes}), *({*column} & {*a.axes})]:
        message = f"{a} @ {b} would have two axes called `{shared[0]}`"
        raise Refusal("axis", message, notes=notes)
    batch = dict.fromkeys(builtins.sum(sorted((a.axes[:-2], b.axes[:-2]), key=len)[::-1], ()))
    return with_axes(ops.matmul(a, b, [over]), [*batch, *row, *column])


def reflected_matmul(b: Array, a: Operand) -> Array:
    return matmul(a, b)
