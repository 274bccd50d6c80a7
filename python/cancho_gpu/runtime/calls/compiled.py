"""A kernel that is compiled for a device and called like a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cancho_gpu.check.coverage import overwritten
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.tile import Function, TensorParam
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.ir.types import HostArray
from cancho_gpu.launches import filled_tensors, signature_text
from cancho_gpu.runtime.arguments import (
    Arguments,
    ArraySpec,
    as_array,
    as_list,
    dyn_words,
    one_or_tuple,
    settle_out,
    wrong_shape,
)
from cancho_gpu.runtime.calls.array_specs import describe, is_foreign, runs_on_host_memory
from cancho_gpu.runtime.calls.direct import direct_call
from cancho_gpu.runtime.calls.dispatch import Buffers, Values, dispatch, through_numpy
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.plans import ForeignStream, PlanSpec, compile_plans, upload_weights
from cancho_gpu.runtime.profiling.profiler import profile_call
from cancho_gpu.runtime.profiling.reports import CallProfile
from cancho_gpu.runtime.tensors.tensor import asarray


class Compiled:
    """A compiled kernel: a function of its `in` and `inout` arrays, and run-time values by keyword.

    It returns the arrays that the kernel writes: one, or a tuple in declared order. `out=` supplies
    the `out` arrays; those that a call allocates are zero wherever the kernel does not write.
    With a `Tensor` among the arrays, it runs in the background and returns Tensors.
    `tuned` describes each tuned schedule that it uses, and for which sizes.
    """

    _can_enqueue = True

    def __init__(
        self,
        function: Entry,
        device: Device,
        math: str,
        weights: Mapping[str, Any],
        tuning: Callable[[PlanSpec], PlanSpec] | None = None,
    ) -> None:
        self._function, self._device, self._math = function, device, math
        arrays = weight_arrays(function, weights)
        shapes = {tensor: array.shape for tensor, array in arrays.items()}
        self._arguments = Arguments(function, shapes)
        self._has_weights = bool(arrays)
        uploaded = {t: upload_weights(device, function, t, array) for t, array in arrays.items()}
        spec = PlanSpec.of_kernel(function, uploaded)
        if tuning:
            spec = tuning(spec)
        self.tuned = spec.tuning_notes
        self._spec = spec
        (self._plan,) = compile_plans(device, math, [spec])
        held = {t: (uploaded[t], shapes[t]) for t in arrays}
        direct = direct_call(function, self._plan, held, self._overwritten)
        self._attempt = direct.attempt if direct else None

    def __deepcopy__(self, _: object) -> Compiled:
        return self  # as for any function

    def __repr__(self) -> str:
        signature = signature_text(self._function, self._spec.tensors)
        return f"<Compiled {signature} on {self._device.name}, {self._math} math>"

    def __call__(self, /, *arrays: Any, out: Any = None, **values: float) -> Any:
        if self._attempt and (results := self._attempt(arrays, out, values)) is not None:
            return results
        out = settle_out(self._function, out, values)
        given = [*arrays, *as_list(out)]
        if not any(map(is_foreign, given)):
            return self._dispatch(arrays, out, values, lambda x: x)
        if not runs_on_host_memory(self._device, given):
            return self._dispatch(arrays, out, values, _spec_on_device)

        def on_views(views: Sequence[Any]) -> list[Any]:  # which the direct path may now take
            outputs: dict[str, Any] = {} if out is None else {"out": tuple(views[len(arrays) :])}
            return as_list(self(*views[: len(arrays)], **outputs, **values))

        return one_or_tuple(through_numpy(given, on_views))

    def _dispatch(
        self,
        inputs: Sequence[Any],
        out: Any,
        named: Mapping[str, float],
        view: Callable[[Any], Any],
    ) -> Any:
        arrays, values = self._arguments.match(inputs, out, named, self._overwritten, view)
        return one_or_tuple(dispatch(self, dyn_words(self._function.dyn, values), arrays))

    def _profile(self, inputs: Sequence[Any], named: Mapping[str, float]) -> CallProfile:
        """Times each launch of a call, on copies of its arrays."""
        copies = [on_host(array) for array in inputs]
        arrays, values = self._arguments.match(copies, None, named, self._overwritten)
        words = dyn_words(self._function.dyn, values)
        return profile_call(self._device, self._math, words, arrays, lambda run: run(self._plan))

    @functools.cached_property
    def _overwritten(self) -> set[str]:
        """The names of the tensors that the kernel fills under each of its schedules."""
        if not isinstance(self._function, Function):
            return {tensor.name for tensor in filled_tensors(self._function)}
        functions = (launch.function for launch in self._spec.launches)
        return set.intersection(*({t.name for t in overwritten(each)} for each in functions))

    def _run(self, values: Values, buffers: Buffers) -> Iterator[None]:
        self._plan.run(values, buffers)
        yield from ()

    def _enqueue(self, values: Values, buffers: Buffers, stream: ForeignStream) -> None:
        self._plan.enqueue(values, buffers, stream, {})


def _spec_on_device(x: object) -> ArraySpec:
    if (spec := describe(x)) is None:
        notes = ["help: give it to `compile` in `weights`"]
        raise Refusal("device", "a packed array is in the host's memory", notes=notes)
    return spec


def on_host(x: object) -> object:
    """A Tensor's or another library's array as NumPy's, and anything else as it is."""
    return asarray(x).numpy() if is_foreign(x) else x


def weight_arrays(function: Entry, weights: object) -> dict[TensorParam, HostArray | Packed]:
    """The `weights` that a caller gave by name, checked and in the host's memory."""
    if not isinstance(weights, Mapping):
        raise Refusal("usage", "`weights` must be a dict from tensors' names to arrays")
    given = {_weight_tensor(function, name): array for name, array in weights.items()}
    return {tensor: _weight_array(tensor, array) for tensor, array in given.items()}


def _weight_tensor(function: Entry, name: str) -> TensorParam:
    candidates = {tensor.name: tensor for tensor in function.tensors if not tensor.is_written}
    if name not in candidates:
        message = f"the kernel has no `in` tensor `{name}` to take as weights"
        raise Refusal("usage", message, notes=suggestion(str(name), candidates))
    return candidates[name]


def _weight_array(tensor: TensorParam, given: object) -> HostArray | Packed:
    array = as_array(tensor, on_host(given))
    for dim, extent in zip(tensor.shape, array.shape, strict=True):
        if dim.is_constant and dim != extent:
            raise wrong_shape(tensor, array.shape)
    return array
