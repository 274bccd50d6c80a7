"""NumPy's own functions on a `cg.Array`, by its protocols for ufuncs and for other functions."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import (
    Array,
    as_array,
)
from cancho_gpu.arrays.operations import elementwise
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ops import methods


def _compared(direction: str) -> Callable[..., Array]:
    return lambda a, b: hlo.compare(a, b, direction)


def _logical(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: function(*(hlo.convert(x, "bool") for x in operands))


_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(hlo, name) for name in "add subtract multiply divide power".split()},
    **{name: getattr(hlo, name) for name in "maximum minimum sign floor ceil".split()},
    **{name: getattr(hlo, name) for name in "sqrt cbrt log tan tanh".split()},
    "absolute": hlo.abs, "negative": hlo.negate, "positive": as_array, "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x, "rint": hlo.round_nearest_even,
    "exp": hlo.exponential, "expm1": hlo.exponential_minus_one,
    "log1p": hlo.log_plus_one, "sin": hlo.sine, "cos": hlo.cosine, "arctan2": hlo.atan2,
    **{name: getattr(ops, name) for name in "sinh cosh exp2 log2 log10 logaddexp".split()},
    **{name: getattr(ops, name) for name in "hypot copysign signbit trunc gcd".split()},
    **{f"arc{name}": getattr(ops, f"a{name}") for name in "sin cos tan sinh cosh tanh".split()},
    **dict.fromkeys(("radians", "deg2rad"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: x * (180 / math.pi)),
    "fabs": hlo.abs,
    "fmax": lambda a, b: hlo.select(ops.isnan(a) | hlo.compare(a, b, "LT"), b, a),
    "fmin": lambda a, b: hlo.select(ops.isnan(a) | hlo.compare(a, b, "GT"), b, a),
    "floor_divide": elementwise.floor_divide, "remainder": elementwise.modulo,
    "fmod": hlo.remainder, "divmod": methods.divmod, "matmul": methods.matmul,
    "bitwise_and": hlo.and_, "bitwise_or": hlo.or_, "bitwise_xor": hlo.xor, "invert": hlo.not_,
    "left_shift": hlo.shift_left, "right_shift": elementwise.shift_right,
    "logical_and": _logical(hlo.and_), "logical_or": _logical(hlo.or_),
    "logical_xor": _logical(hlo.xor), "logical_not": _logical(hlo.not_),
    "equal": _compared("EQ"), "not_equal": _compared("NE"), "less": _compared("LT"),
    "less_equal": _compared("LE"), "greater": _compared("GT"), "greater_equal": _compared("GE"),
    "isnan": ops.isnan, "isinf": ops.isinf, "isfinite": lambda x: ~(ops.isnan(x) | ops.isinf(x)),
}  # fmt: skip


def ufunc(_: Array, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """NumPy's `np.exp(x)` and the like. NumPy's scalars also come here for their operators."""
    if function.__name__ not in _UFUNCS or method != "__call__" or options:
        name = function.__name__ + ("" if method == "__call__" else f".{method}")
        with_options = f" with `{min(options)}`" if options else ""
        notes = ["help: use `cg.hlo` and `cg.ops`"]
        raise Refusal("usage", f"`np.{name}`{with_options} does not take {_}", notes=notes)
    numbers = (x[()] if isinstance(x, np.ndarray) and not x.shape else x for x in operands)
    return _UFUNCS[function.__name__](*numbers)


def _concatenate(arrays: Sequence[Array], axis: Any = 0) -> Array:
    parts = [methods.along(as_array(x), axis) for x in arrays]
    return hlo.concatenate([x for x, _ in parts], parts[0][1])


def _triangle(part: Callable[..., Array], x: Array, diagonal: int) -> Array:
    return part(x, *methods.axis_names(x, (-2, -1)), diagonal)


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: lambda condition, x, y: ops.where(hlo.convert(condition, "bool"), x, y),
    np.zeros_like: ops.zeros_like,
    np.ones_like: ops.ones_like,
    np.full_like: lambda a, fill_value, dtype=None: ops.full_like(a, fill_value, dtype),
    np.concatenate: _concatenate,
    np.sort: lambda a, axis=-1: hlo.sort(*methods.along(a, axis)),
    np.flip: lambda m, axis=None: hlo.reverse(m, methods.axis_names(m, axis)),
    np.diff: lambda a, *, axis=-1: ops.diff(*methods.along(a, axis)),
    np.tril: lambda m, k=0: _triangle(ops.tril, m, k),
    np.triu: lambda m, k=0: _triangle(ops.triu, m, k),
    np.sinc: ops.sinc,
    np.ravel: methods.ravel,
    np.copy: methods.copy,
}


def function(
    x: Array, called: Any, _: object, args: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    """NumPy's `np.where(x > 0, x, 0)` and the like."""
    if called not in _FUNCTIONS:  # NumPy's own code, which may need only the array's methods
        return np.empty(0).__array_function__(called, (np.ndarray,), args, keywords)
    try:
        inspect.signature(ours := _FUNCTIONS[called]).bind(*args, **keywords)
    except TypeError as error:
        raise Refusal("usage", f"`np.{called.__name__}` of {x}: {error}") from None
    return ours(*args, **keywords)
