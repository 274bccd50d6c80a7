"""The array that a recorded function sees, and how operands line up by their axes' names."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from cancho_gpu.arrays.graph import Node, make
from cancho_gpu.arrays.lengths import Formula, Length, as_index, public_length, shown
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.ir.index import Index, index
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import BOOL, DTYPES, F32, I32, DType, convert
from cancho_gpu.runtime.tensors import dlpack, frameworks
from cancho_gpu.runtime.tensors.tensor import Tensor, axis_names

Axes = str | Sequence[str]
Operand = Any  # an array, a number or a length

# While a function is being recorded: the tensors that it has used without taking them, by `id`.
captured: ContextVar[dict[int, tuple[Tensor, Array]] | None] = ContextVar("captured", default=None)

# The operations behind `Array`'s operators, by name. They are written over `Array`, so
# `operations/elementwise.py` adds them.
operator_functions: dict[str, Callable[..., Array]] = {}


def _operator(name: str, *more: str, is_reflected: bool = False) -> Callable[..., Array]:
    """A method that calls the operation `name`, with `more` after its operands."""

    def method(*operands: Operand) -> Array:
        if is_reflected:
            operands = operands[::-1]
        return operator_functions[name](*operands, *more)

    return method


def _method(name: str, module: str = "methods") -> Callable[..., Any]:
    """A method that is the function `name` of a module in `ops`, which is built on this one."""

    def method(*args: Any, **keywords: Any) -> Any:
        return getattr(import_module(f"cancho_gpu.ops.{module}"), name)(*args, **keywords)

    method.__name__ = name
    return method


def _with_reflected(name: str) -> tuple[Callable[..., Array], Callable[..., Array]]:
    return _operator(name), _operator(name, is_reflected=True)


class Array:
    """A traced array: it stands for the values that a call will have.

    It has NumPy's operators and usual methods. Its axes have names, by which operands line up.
    """

    def __init__(self, node: Node, axes: Sequence[str]) -> None:
        self._node = node
        self.axes = tuple(axes)
        if repeated := [axis for axis in self.axes if self.axes.count(axis) > 1]:
            raise Refusal("axis", f"an array cannot have two axes called `{repeated[0]}`")

    @property
    def shape(self) -> tuple[int | Length, ...]:
        return tuple(map(public_length, self._node.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def _lengths(self) -> dict[str, Index]:
        return dict(zip(self.axes, self._node.shape, strict=True))

    def size(self, axis: str) -> int | Length:
        """The length of an axis."""
        return public_length(self._lengths[self._checked_axis(axis)])

    def rename(self, **names: str) -> Array:
        """Gives some axes other names: `x.rename(old="new")`."""
        self._checked_axes(names)
        return Array(self._node, [axis_name(names[a]) if a in names else a for a in self.axes])

    def _checked_axes(self, axes: Axes | Mapping[str, object]) -> tuple[str, ...]:
        """The names in `axes`, each of which must be an axis of this array, and be named once."""
        if not isinstance(axes, Iterable) or isinstance(axes, Array):
            raise Refusal("axis", f"the axes of {self} go by name, not by {axes!r:.40}")
        names = axis_names(axes) if isinstance(axes, str) else tuple(axes)
        for name in names:
            if name not in self.axes:
                message = f"{self} has no axis `{name}`"
                raise Refusal("axis", message, notes=suggestion(str(name), self.axes))
            if names.count(name) > 1:
                raise Refusal("axis", f"the axis `{name}` is named twice")
        return names

    def _checked_axis(self, axis: str) -> str:
        return self._checked_axes([axis])[0]

    def _axes_except(self, *axes: str) -> list[str]:
        return [axis for axis in self.axes if axis not in axes]

    def __repr__(self) -> str:
        axes = (f"{a}={shown(n)}" if shown(n) != a else f"{a}?" for a, n in self._lengths.items())
        return f"{self._node.dtype}[{', '.join(axes)}]"

    def _no_value(self, *_: object, **__: object) -> NoReturn:
        notes = ["help: use `cg.hlo` and `cg.ops`; to choose by a value, `select` or `cond`"]
        raise Refusal("usage", f"{self} has no value while it is being recorded", notes=notes)

    def __setitem__(self, *_: object) -> NoReturn:
        notes = ["help: `cg.ops.where`, `cg.hlo.scatter` and `dynamic_update_slice` give a new one"]
        raise Refusal("usage", "an array cannot be changed", notes=notes)

    def __pos__(self) -> Array:
        return self

    __bool__ = __float__ = __index__ = __array__ = item = tolist = _no_value
    __array_ufunc__ = _method("ufunc", "numpy_functions")
    __array_function__ = _method("function", "numpy_functions")
    __getitem__, __iter__, __len__ = map(_method, ("subscripted", "rows", "length"))
    __matmul__, __rmatmul__ = map(_method, ("matmul", "reflected_matmul"))
    __divmod__, __round__ = map(_method, ("divmod", "round"))
    ravel, flatten, copy = map(_method, ("ravel", "ravel", "copy"))
    T, mT = property(_method("transpose")), property(_method("matrix_transpose"))  # noqa: N815
    astype, clip, round, dot = map(_method, ("astype", "clip", "round", "matmul"))
    reshape, transpose, squeeze = map(_method, ("reshape", "transpose", "squeeze"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, argsort = map(_method, ("any", "all", "argsort"))
    cumsum, cumprod = map(_method, ("cumsum", "cumprod"))
    __floordiv__, __rfloordiv__ = _with_reflected("floor_divide")
    __mod__, __rmod__ = _with_reflected("modulo")
    __lshift__, __rlshift__ = _with_reflected("shift_left")
    __rshift__, __rrshift__ = _with_reflected("shift_right")
    __add__, __radd__ = _with_reflected("add")
    __sub__, __rsub__ = _with_reflected("subtract")
    __mul__, __rmul__ = _with_reflected("multiply")
    __truediv__, __rtruediv__ = _with_reflected("divide")
    __pow__, __rpow__ = _with_reflected("power")
    __and__, __rand__ = _with_reflected("and_")
    __or__, __ror__ = _with_reflected("or_")
    __xor__, __rxor__ = _with_reflected("xor")
    __neg__, __invert__, __abs__ = map(_operator, ("negate", "not_", "abs"))
    __lt__, __le__, __gt__, __ge__ = (
        _operator("compare", direction) for direction in ("LT", "LE", "GT", "GE")
    )
    __eq__, __ne__ = (_operator("compare", direction) for direction in ("EQ", "NE"))  # type: ignore[assignment]


def axis_name(axis: str) -> str:
    return axis_names([axis])[0]


def element_type(dtype: object) -> DType:
    """The element type that a name of the language, or a NumPy dtype, stands for."""
    if isinstance(dtype, DType) or (isinstance(dtype, str) and dtype in DTYPES):
        return DTYPES[str(dtype)]
    if dtype is not None:  # which NumPy would take for f64
        with suppress(TypeError, Refusal):
            return dlpack.element_type(np.dtype(dtype))  # type: ignore[call-overload]
    raise Refusal("type", f"{dtype!r:.40} is none of the types {', '.join(DTYPES)}")


def constant(values: Any, axes: Axes = ()) -> Array:
    """A copy of an array, or `cg.Packed` weights, that the program keeps."""
    device = values.device if isinstance(values, Tensor) else None
    if frameworks.is_torch(values) and values.is_cpu:
        values = frameworks.host_array(values)
    if not isinstance(values, Packed):
        values = np.array(values.numpy() if isinstance(values, Tensor) else values, order="C")
    if len(names := axis_names(axes)) != len(values.shape):
        raise Refusal("axis", f"{len(values.shape)} axes need as many names, not {len(names)}")
    node = make("constant", values=values, device=device)
    return Array(make("map", node, function="copy") if isinstance(values, Packed) else node, names)


def number(value: float, dtype: DType) -> Node:
    """A `number` node, with `value` rounded to `dtype` if that is a float."""
    if dtype.is_float and not (isinstance(value, int) and value.bit_length() > 1023):
        value = float(convert(np.array(float(value)), dtype))
    elif isinstance(value, numbers.Integral | np.bool_) or float(value).is_integer():
        value = int(value)
    return make("number", value=value, dtype=dtype)


def is_number(x: object) -> bool:
    return isinstance(x, numbers.Real | np.bool_ | Formula | Index)


def _default_dtype(value: object) -> DType:
    if isinstance(value, bool | np.bool_):
        return BOOL
    return I32 if isinstance(value, numbers.Integral) else F32


def as_array(x: Operand, dtype: DType | None = None) -> Array:
    """Makes an operand an `Array`. A number gets `dtype`, or with none bool, i32 or f32."""
    if isinstance(x, Array):
        return x
    if isinstance(x, Length | Index):
        return map_op("cast", Array(make("length", value=as_index(x)), ()), dtype=dtype or I32)
    if isinstance(x, Formula):
        if not (dtype := dtype or F32).is_float:
            raise Refusal("type", f"{x} is not a value of {dtype}")
        first, second = x.operands
        value = operator_functions[x.operation](
            as_array(first, dtype.compute),
            as_array(second, dtype.compute) if isinstance(second, Formula) else second,
        )
        return map_op("cast", value, dtype=dtype)
    if is_number(x):
        return Array(number(x, dtype or _default_dtype(x)), ())
    if isinstance(x, np.ndarray) and not x.shape:
        return constant(x)
    if isinstance(x, Tensor) and (x.axes is not None or not x.shape):
        if (known := captured.get()) is None:
            raise Refusal("usage", "`cg.hlo` works only within a function that `cg.jit` records")
        if id(x) not in known:
            known[id(x)] = x, constant(x, x.axes or ())
        return known[id(x)][1]
    notes = ['help: name its axes, with `cg.hlo.constant(x, "a b")` or `cg.asarray(x, axes="a b")`']
    raise Refusal("axis", f"this {type(x).__name__} has no named axes", notes=notes)


def with_common_dtype(*operands: Operand) -> list[Array]:
    """Makes the operands arrays of one type. Numbers take the arrays' type, which must agree."""
    arrays = [as_array(x) for x in operands if not is_number(x)]
    first = (
        arrays[0] if arrays else max(map(as_array, operands), key=lambda x: x._node.dtype.is_float)
    )
    if others := [x for x in arrays if x._node.dtype is not first._node.dtype]:
        notes = ["help: nothing is converted unasked; use `cg.hlo.convert`"]
        raise Refusal("type", f"{first} and {others[0]} have different types", notes=notes)
    return [as_array(x, first._node.dtype) for x in operands]


def require_equal_lengths(a: Array, b: Array, *excluded: str) -> None:
    """Refuses unless each axis that both have, but for those `excluded`, has one length."""
    for axis in a._axes_except(*excluded):
        if axis in b.axes and a._lengths[axis] != b._lengths[axis]:
            raise Refusal("axis", f"the axis `{axis}` has different lengths in {a} and {b}")


def broadcast_together(*arrays: Array) -> list[Array]:
    """Broadcasts all the arrays to the axes of the one of highest rank."""
    widest = max(arrays, key=lambda x: len(x.axes))
    for x in arrays:
        require_equal_lengths(widest, x)
        if extra := x._axes_except(*widest.axes):
            axis = extra[0]
            notes = suggestion(axis, widest.axes) or ["help: add it with `cg.hlo.broadcast_in_dim`"]
            raise Refusal("axis", f"{widest} has no axis `{axis}` to line up with {x}", notes=notes)
    return [with_axes(x, widest._lengths) for x in arrays]


def map_op(function: str, *operands: Array, dtype: DType | None = None) -> Array:
    """Applies an elementwise operation of the tile language, with its meaning there."""
    if function in ("cast", "bitcast") and operands[0]._node.dtype is dtype:
        return operands[0]
    arrays = broadcast_together(*operands)
    nodes = (wide._node if x.axes else x._node for x, wide in zip(operands, arrays, strict=True))
    attrs: dict[str, Any] = {"dtype": dtype} if dtype else {}
    return Array(make("map", *nodes, function=function, **attrs), arrays[0].axes)


def view(
    x: Array,
    lengths: Mapping[str, Index],
    reads: Mapping[str, tuple[Mapping[str, int], Index]] = {},
    fill: Array | None = None,
    preconditions: Sequence[Precondition] = (),
) -> Array:
    """A strided view of x, with the axes `lengths`.

    `reads` maps an axis of x to (its step for each new axis, its start). An axis that is not in it
    follows the new axis of its name. Elements outside x are `fill`.
    """
    rows = [reads.get(axis, ({axis: 1}, index(0))) for axis in x.axes]
    node = make(
        "view",
        x._node,
        *([fill._node] if fill is not None else []),
        shape=tuple(lengths.values()),
        steps=tuple(tuple(int(steps.get(axis, 0)) for axis in lengths) for steps, _ in rows),
        starts=tuple(start for _, start in rows),
        preconditions=preconditions,
    )
    return Array(node, list(lengths))


def with_axes(x: Array, lengths: Mapping[str, Index] | Sequence[str]) -> Array:
    """Transposes x to these axes. Given lengths, it also broadcasts along those that x lacks."""
    if tuple(lengths) == x.axes:
        return x
    return view(x, lengths if isinstance(lengths, Mapping) else {a: x._lengths[a] for a in lengths})
