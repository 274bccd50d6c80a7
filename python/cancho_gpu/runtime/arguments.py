"""Matches a call's arrays and run-time values to a kernel, or says exactly what is wrong."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cancho_gpu.diagnostics import Refusal, Span, listed, suggestion
from cancho_gpu.ir.index import SIZE_MAX, Index, Var
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.tile import Real, TensorParam, sizes_shown
from cancho_gpu.ir.tile_plan import Entry, PlanFunction
from cancho_gpu.ir.types import F32, DType, HostArray, Shape

T = TypeVar("T")


class ArraySpec(NamedTuple):
    """An array of any library, without its values."""

    dtype: DType
    shape: Shape
    axes: tuple[str, ...] | None = None
    device: str | None = None  # None for plain host memory


class CallArray(NamedTuple):
    """One array of a call, after its type and shape have been checked."""

    name: str
    given: Any  # the caller's array, or None if the call is to allocate it
    dtype: DType
    shape: Shape
    is_written: bool = False
    is_zeroed: bool = False  # if the call allocates it, it must start as zeros
    axes: tuple[str, ...] | None = None  # for a Tensor that the call allocates


class HostCall:
    """A call's NumPy arrays as a kernel needs them: contiguous, aligned and not overlapping."""

    def __init__(
        self, arrays: Sequence[CallArray], allocate: Callable[[CallArray], HostArray]
    ) -> None:
        if any(array.is_written and array.given is not None for array in arrays):
            _require_writable([a for a in arrays if isinstance(a.given, np.ndarray)])
        self.arrays: list[HostArray | Packed] = []
        self._written: list[tuple[HostArray, HostArray]] = []  # the caller's, and the kernel's
        for array in arrays:
            theirs = allocate(array) if array.given is None else array.given
            ours = theirs if isinstance(theirs, Packed) else dense(theirs)
            self.arrays.append(ours)
            if array.is_written and not isinstance(ours, Packed):
                self._written.append((theirs, ours))

    def finish(self) -> list[HostArray]:
        """The written arrays, once those that had to be copied have been copied back."""
        for theirs, ours in self._written:
            if theirs is not ours:
                theirs[...] = ours
        return [theirs for theirs, _ in self._written]


def dense(array: HostArray | np.generic) -> HostArray:
    """The array itself if it is C-contiguous and aligned, or else a copy that is."""
    if isinstance(array, np.ndarray) and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    return np.array(array, order="C")


def one_or_tuple(results: Sequence[T]) -> T | tuple[T, ...]:
    return results[0] if len(results) == 1 else tuple(results)


def as_array(tensor: TensorParam, given: object) -> HostArray | Packed:
    """`given` as an array of `tensor`'s dtype and rank, never converted."""
    if isinstance(tensor.dtype, PackedType):
        if not (isinstance(given, Packed) and given.dtype == tensor.dtype.name):
            found = given.dtype if isinstance(given, Packed) else type(given).__name__
            notes = [f'help: pass `cancho_gpu.Packed("{tensor.dtype}", ...)`']
            raise Refusal("type", f"`{tensor.name}` is {tensor.type}, not {found}", notes=notes)
        if len(given.shape) != len(tensor.shape):
            raise wrong_shape(tensor, given.shape)
        return given
    if not isinstance(given, np.ndarray):
        message = f"`{tensor.name}` must be a NumPy array, not {type(given).__name__}"
        raise Refusal("type", message)
    if type(given) is not np.ndarray and isinstance(given, np.ma.MaskedArray):
        message = f"`{tensor.name}` is a masked array, and a kernel cannot see the mask"
        raise Refusal("type", message, notes=["help: pass `array.filled(value)`"])
    _require_type(tensor, given.dtype, given.shape)
    return given


def _require_type(tensor: TensorParam, dtype: np.dtype[Any], shape: Shape) -> None:
    if dtype != tensor.dtype.numpy:
        message = f"`{tensor.name}` is {tensor.type}, but its array holds {dtype}"
        raise Refusal("type", message, notes=[f"help: convert it to {tensor.dtype.numpy}"])
    if len(shape) != len(tensor.shape):
        raise wrong_shape(tensor, shape)


def _checked_shape(tensor: TensorParam, given: object) -> Shape:
    """The shape of an array, or of the spec of one, which has `tensor`'s dtype and rank."""
    if isinstance(given, ArraySpec) and not isinstance(tensor.dtype, PackedType):
        _require_type(tensor, given.dtype.numpy, given.shape)
        return given.shape
    return as_array(tensor, given).shape


def wrong_shape(tensor: TensorParam, shape: Shape, needed: Shape | None = None) -> Refusal:
    here = f", here {listed(needed)}" if needed and listed(needed) != listed(tensor.shape) else ""
    message = f"`{tensor.name}` is {tensor.type}{here}, but its array is {listed(shape)}"
    return Refusal("shape", message)


class Arguments:
    """How a kernel or plan is called. `weights` are the shapes of tensors that calls leave out."""

    def __init__(self, function: Entry, weights: Mapping[TensorParam, Shape] | None = None) -> None:
        self._function = function
        self._weights = weights or {}
        self._passed = [t for t in function.tensors if t not in self._weights]
        self._inputs = [t for t in self._passed if t.is_given]
        self._outputs = [t for t in self._passed if not t.is_given]

    def inputs(self, given: Sequence[object]) -> dict[TensorParam, HostArray | Packed]:
        """The `in` and `inout` arrays on the host, with their dtypes and ranks checked."""
        paired = _paired(self._inputs, given, "the kernel takes")
        return {tensor: as_array(tensor, array) for tensor, array in paired.items()}

    def match(
        self,
        inputs: Sequence[object],
        out: object,
        named: Mapping[str, object],
        overwritten: Collection[str] = (),
        view: Callable[[Any], Any] = lambda array: array,
    ) -> tuple[list[CallArray], dict[str, float]]:
        """Checks a call. Gives an array for each tensor but the weights, and the run-time values.

        The tensors that are `overwritten` need no zeros. For arrays that are not NumPy's, `view`
        gives the `ArraySpec` to check.
        """
        given = _paired(self._inputs, inputs, "the kernel takes")
        if out is not None:
            given |= _paired(self._outputs, as_list(out), "`out` must be")
        shown = {**self._weights, **{t: _checked_shape(t, view(x)) for t, x in given.items()}}
        values = self.values(named, shown)
        arrays = []
        for tensor, shape in zip(self._function.tensors, self.shapes(values), strict=True):
            if shown.get(tensor, shape) != shape:
                raise wrong_shape(tensor, shown[tensor], shape)
            if tensor not in self._weights:
                is_zeroed = tensor.name not in overwritten
                array = given.get(tensor)
                arrays.append(
                    CallArray(tensor.name, array, tensor.dtype, shape, tensor.is_written, is_zeroed)
                )
        return arrays, values

    def bind(
        self, inputs: Sequence[object], out: object, named: Mapping[str, object]
    ) -> tuple[HostCall, dict[str, float]]:
        """Checks a call of NumPy's arrays, for the interpreter."""
        arrays, values = self.match(inputs, out, named)
        return HostCall(arrays, lambda array: allocate(array, array.shape)), values

    def values(
        self, given: Mapping[str, object], shapes: Mapping[TensorParam, Shape]
    ) -> dict[str, float]:
        """Every run-time value in declared order: those `given`, else those that `shapes` show."""
        refuse_unknown(given, [value.name for value in self._function.dyn])
        sizes = sizes_shown((tensor.shape, shape) for tensor, shape in shapes.items())
        shown = {size.name: extent for size, extent in sizes.items()}
        values = {}
        for declared in self._function.dyn:
            value = given.get(declared.name, shown.get(declared.name))
            if value is None:
                message = f"the run-time value `{declared.name}` is needed"
                raise Refusal(
                    "unbound", message, notes=[f"help: give it as `{declared.name}=VALUE`"]
                )
            values[declared.name] = as_value(declared, value)
        return values

    def shapes(self, values: Mapping[str, float]) -> list[Shape]:
        """Every tensor's shape, once `values` have passed the preconditions."""
        sizes = {var: int(values[var.name]) for var in self._function.dyn if isinstance(var, Var)}
        for requirement in self._function.requirements:
            if requirement.precondition.slack.evaluate(sizes) < 0:
                raise _unmet(requirement.span.text, requirement.slack, sizes, requirement.span)
        if isinstance(self._function, PlanFunction):
            _require_launchable(self._function, sizes)
        shapes = [tuple(dim.evaluate(sizes) for dim in t.shape) for t in self._function.tensors]
        for tensor, shape in zip(self._function.tensors, shapes, strict=True):
            block = tensor.dtype.block if isinstance(tensor.dtype, PackedType) else 1
            if min(shape) < 0 or shape[-1] % block:
                message = f"`{tensor.name}` is {tensor.type}, which would be {listed(shape)}"
                raise Refusal("shape", message, tensor.span)
        return shapes


def _unmet(text: str, slack: Index, sizes: Mapping[Var, int], span: Span) -> Refusal:
    when = ", ".join(f"{size.name} = {n}" for size, n in sizes.items() if size in slack.vars)
    return Refusal("require", f"`{text}` does not hold when {when}", span)


def _require_launchable(plan: PlanFunction, sizes: Mapping[Var, int]) -> None:
    for text, slack, span in _launch_preconditions(plan):
        if slack.evaluate(sizes) < 0:
            raise _unmet(text, slack, sizes, span)


@functools.lru_cache(256)
def _launch_preconditions(plan: PlanFunction) -> list[tuple[str, Index, Span]]:
    """A plan's preconditions, each with the launch that needs it if one does."""
    spans = {each: call.span for call in plan.calls for each in call.preconditions}
    return [(*each, spans.get(each, plan.span)) for each in plan.preconditions]


def _paired(
    tensors: Sequence[TensorParam], given: Sequence[object], takes: str
) -> dict[TensorParam, object]:
    if len(given) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        arrays = "1 array" if len(tensors) == 1 else f"{len(tensors)} arrays"
        raise Refusal("usage", f"{takes} {arrays} ({names}), not {len(given)}")
    return dict(zip(tensors, given, strict=True))


def as_list(out: object) -> list[Any]:
    """A call's `out`, which may be None, one array or several."""
    if out is None:
        return []
    return list(out) if isinstance(out, tuple | list) else [out]


def settle_out(function: Entry, out: Any, values: dict[str, Any]) -> Any:
    """The `out` arrays. A number in their place is a run-time value, and moves to `values`."""
    if isinstance(out, numbers.Real) and any(value.name == "out" for value in function.dyn):
        values["out"] = out
        return None
    return out


def allocate(tensor: TensorParam | CallArray, shape: Shape) -> HostArray:
    """Zeros for a tensor, or a refusal that names it."""
    try:
        return np.zeros(
            shape, F32.numpy if isinstance(tensor.dtype, PackedType) else tensor.dtype.numpy
        )
    except (MemoryError, ValueError):
        message = f"there is no room for `{tensor.name}`, which is {tensor.dtype}{listed(shape)}"
        raise Refusal("memory", message) from None


def refuse_unknown(given: Collection[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            message = f"the kernel has no run-time value `{name}`"
            raise Refusal("usage", message, notes=suggestion(name, known))


def as_value(declared: Var | Real, value: object) -> float:
    """A caller's number, checked against a run-time value's declaration."""
    if isinstance(declared, Var):
        return as_size(declared.name, value)
    if declared.dtype.is_integer:
        return as_integer(declared.name, value, declared.dtype)
    return as_real(declared.name, value)


def as_integer(name: str, value: object, dtype: DType) -> int:
    """A whole number that fits `dtype`. A float will do only if it cannot have been rounded."""
    if isinstance(value, float | np.floating):
        if (number := float(value)).is_integer() and abs(number) < 2**53:
            value = int(number)
    if isinstance(value, numbers.Integral) and dtype.lowest <= int(value) <= dtype.highest:
        return int(value)
    message = f"`{name}` must be an integer from {dtype.lowest} to {dtype.highest}"
    raise Refusal("require", f"{message}, not {value!r:.40}")


def as_size(name: str, value: object) -> int:
    number = _as_float(value) if isinstance(value, numbers.Real) else math.nan
    if 0 <= number <= SIZE_MAX and number.is_integer():
        return int(number)
    shown = repr(value) if math.isnan(number) else f"{number:.16g}"
    raise Refusal("require", f"`{name}` must be a whole number from 0 to {SIZE_MAX}, not {shown}")


def as_real(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise Refusal("type", f"`{name}` must be a number, not {value!r}")
    with np.errstate(over="ignore"):
        return float(np.float32(_as_float(value)))


def _as_float(value: numbers.Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def _require_writable(arrays: Sequence[CallArray]) -> None:
    for array in arrays:
        if array.is_written and not array.given.flags.writeable:
            raise read_only(array.name)
        if array.is_written and not array.given.flags.c_contiguous:
            if _overlaps_itself(array.given):
                message = f"`{array.name}` is written, but its elements overlap each other"
                raise Refusal("alias", message)
    require_apart([(array, array.given) for array in arrays], np.shares_memory)


def require_apart(memory: Sequence[tuple[CallArray, T]], overlap: Callable[[T, T], bool]) -> None:
    """Refuses a call in which a written array shares memory with another."""
    if not any(array.is_written for array, _ in memory):
        return
    for (a, one), (b, other) in itertools.combinations(memory, 2):
        if (a.is_written or b.is_written) and overlap(one, other):
            written, second = (a, b) if a.is_written else (b, a)
            message = f"`{written.name}` is written, but its array overlaps `{second.name}`"
            raise Refusal("alias", message)


def read_only(name: str) -> Refusal:
    return Refusal("type", f"`{name}` is written, but its array is read-only")


def _overlaps_itself(array: HostArray) -> bool:
    reach = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def dyn_words(dyn: Sequence[Var | Real], values: Mapping[str, float]) -> list[int]:
    """The run-time values as a launch carries them, in declared order."""
    return [word for declared in dyn for word in encoded(declared, values[declared.name])]


def encoded(declared: Var | Real, value: float) -> list[int]:
    """A run-time value as signed 32-bit words. One of 64 bits takes two, the low one first."""
    if isinstance(declared, Var):
        return [int(value)]
    if declared.dtype.is_float:
        return [float_bits(value)]
    halves = [int(value), int(value) >> 32] if declared.dtype.size == 8 else [int(value)]
    return [(half + 2**31) % 2**32 - 2**31 for half in halves]


def float_bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])
