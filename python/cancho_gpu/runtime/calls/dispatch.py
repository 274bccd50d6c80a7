"""The dispatcher: it runs a kernel or an array program on whatever arrays its caller has.

The arrays choose how a call runs, and its results are of the same kind:

| Arrays | The call |
|---|---|
| in the host's memory | returns when it has run; a GPU gets copies |
| `cg.Tensor`s | is queued on the device's thread, and returns at once |
| PyTorch's or CuPy's on CUDA | joins that library's current stream, and returns at once |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from cancho_gpu import _native
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.types import U8
from cancho_gpu.runtime.arguments import CallArray, HostCall, read_only, require_apart
from cancho_gpu.runtime.calls.array_specs import is_foreign, is_on_host, runs_on_host_memory
from cancho_gpu.runtime.devices.device import Device, as_bytes
from cancho_gpu.runtime.plans import ForeignStream
from cancho_gpu.runtime.tensors import dlpack, frameworks
from cancho_gpu.runtime.tensors.storage import Storage, host_memory
from cancho_gpu.runtime.tensors.tasks import submit
from cancho_gpu.runtime.tensors.tensor import Tensor, asarray, imported

Buffers = Sequence[_native.Buffer]
Values = Sequence[int]  # the run-time values in order, each f32 as its bits


class Runnable(Protocol):
    """A compiled kernel or array program. It takes a buffer for each array of a call."""

    _device: Device
    _has_weights: bool  # arrays of its own that were uploaded when it was compiled
    _can_enqueue: bool  # it never has to read a result in order to go on

    def _run(self, values: Values, buffers: Buffers) -> Iterator[None]:
        """Runs on the device's own stream. It can be cancelled wherever it yields."""

    def _enqueue(self, values: Values, buffers: Buffers, stream: ForeignStream) -> None: ...


# A caller's stream or captured graph may run these at any later time, so they are never freed.
_enqueued: set[Runnable] = set()


def dispatch(work: Runnable, values: Values, arrays: Sequence[CallArray]) -> list[Any]:
    """Runs `work` on arrays whose types and shapes are checked, and gives the written ones."""
    work._device.require_room((array.name, array.dtype, array.shape) for array in arrays)
    given = [array.given for array in arrays if array.given is not None]
    if {np.ndarray}.issuperset(map(type, given)):
        return _on_numpy(work, values, arrays)
    if runs_on_host_memory(work._device, given):

        def on_views(views: Sequence[Any]) -> list[Any]:
            rest = iter(views)
            viewed = [a if a.given is None else a._replace(given=next(rest)) for a in arrays]
            return _on_numpy(work, values, viewed)

        return through_numpy(given, on_views)
    framework = frameworks.common_framework([x for x in given if not is_on_host(x)], work._device)
    if not framework:
        return _in_background(work, values, arrays)
    with framework.current():
        if work._can_enqueue and not any(map(is_on_host, given)):
            return _on_callers_stream(work, values, arrays, framework)
        return _on_own_stream(work, values, arrays, framework)


def through_numpy(
    given: Sequence[Any], call: Callable[[Sequence[Any]], Sequence[Any]]
) -> list[Any]:
    """Calls with NumPy's views of other libraries' host arrays, and gives back their kind.

    Tensors on a GPU that cannot be shared are copied, and results go back to that GPU.
    """
    views = [frameworks.host_array(x) if is_foreign(x) else x for x in given]
    copied = [x for x in given if frameworks.needs_host_copy(x)]
    originals = {id(view): x for view, x in zip(views, given, strict=True)}
    has_torch = any(map(frameworks.is_torch, given))
    written = call(views)
    if copied:
        frameworks.write_back(list(zip(given, views, strict=True)), written)
    results = []
    for result in written:
        if id(result) in originals:
            result = originals[id(result)]
            frameworks.note_written(result)
        elif has_torch:
            result = frameworks.as_torch(result)
            if copied:
                result = result.to(copied[0].device)
        results.append(result)
    return results


def _on_numpy(work: Runnable, values: Values, arrays: Sequence[CallArray]) -> list[Any]:
    device = work._device
    call = HostCall(
        arrays, lambda a: host_memory(a.dtype, a.shape, is_zeroed=a.is_zeroed, name=a.name)
    )
    buffers, copied = [], []
    for array, memory in zip(arrays, call.arrays, strict=True):
        if isinstance(memory, Packed):
            buffer = device.weights(memory._type, memory).buffer
        elif (borrowed := device.native.borrow(memory)) is not None:
            buffer = borrowed
        else:
            buffer = device.native.allocate(memory.nbytes)
            if array.given is not None:
                buffer.write(0, as_bytes(memory))
            if array.is_written:
                copied.append((buffer, memory))
        buffers.append(buffer)
    for _ in work._run(values, buffers):
        pass
    for buffer, memory in copied:
        buffer.read(0, as_bytes(memory))
    return call.finish()


def _in_background(work: Runnable, values: Values, arrays: Sequence[CallArray]) -> list[Any]:
    device = work._device
    storages = [_storage_for(device, array) for array in arrays]
    pairs = list(zip(arrays, storages, strict=True))
    require_apart([pair for pair in pairs if pair[0].given is not None], Storage.overlaps)
    # The task holds no array of the caller's, only its memory.
    to_allocate = [(storage, array.is_zeroed) for array, storage in pairs if array.given is None]

    def stages() -> Iterator[None]:
        for storage, is_zeroed in to_allocate:
            storage.allocate(is_zeroed=is_zeroed)
        yield
        yield from work._run(values, [storage.buffer for storage in storages])
        device.native.wait()

    task = submit(device.name, stages, [storage.task for storage in storages])
    results = []
    for array, storage in pairs:
        if array.is_written:
            storage.task = task
            results.append(Tensor(storage, array.axes) if array.given is None else array.given)
    return results


def _storage_for(device: Device, array: CallArray) -> Storage:
    if array.given is None:
        return Storage(device, array.dtype, array.shape)
    if isinstance(array.given, Tensor):
        if array.is_written and array.given._storage.is_read_only:
            raise read_only(array.name)
        return array.given._storage
    if array.is_written:
        message = f"`{array.name}` is written in the background, so it must be a Tensor"
        raise Refusal("type", message, notes=["help: make it one with `cancho_gpu.asarray`"])
    return asarray(array.given, device.name)._storage


def _on_callers_stream(
    work: Runnable, values: Values, arrays: Sequence[CallArray], framework: frameworks.Framework
) -> list[Any]:
    """Adds to the framework's current stream, with memory from its allocator, and never waits."""
    device, buffers, results = work._device, [], []
    for array in arrays:
        if array.given is None:
            x = framework.allocate(array.dtype, array.shape, is_zeroed=array.is_zeroed)
        else:
            x = array.given if array.is_written else framework.dense(array.given)
        buffer, is_read_only = frameworks.cuda_buffer(device, x, dlpack.NO_WAIT)
        buffers.append(buffer)
        if array.is_written:
            if is_read_only:
                raise read_only(array.name)
            results.append(x)
    require_apart(list(zip(arrays, buffers, strict=True)), _native.Buffer.overlaps)
    if work not in _enqueued:
        if work._has_weights:  # they were uploaded on the device's own stream
            device.native.wait()
        _enqueued.add(work)

    def allocate(size: int) -> _native.Buffer:
        return frameworks.cuda_buffer(device, framework.allocate(U8, (size,)), dlpack.NO_WAIT)[0]

    work._enqueue(values, buffers, ForeignStream(framework.stream, allocate))
    for array in arrays:
        if array.is_written and array.given is not None:
            frameworks.note_written(array.given)
    return results


def _on_own_stream(
    work: Runnable, values: Values, arrays: Sequence[CallArray], framework: frameworks.Framework
) -> list[Any]:
    """Runs and waits, for an array program that reads a loop's condition or takes a host scalar."""
    device = work._device

    def memory(array: CallArray) -> Any:
        if array.given is None:
            return framework.allocate(array.dtype, array.shape)
        is_as_given = array.is_written or is_on_host(array.given)
        return array.given if is_as_given else framework.dense(array.given)

    made = list(map(memory, arrays))
    storages = [
        asarray(x, device.name).wait()._storage if is_on_host(x) else imported(device, x)
        for x in made
    ]
    for _ in work._run(values, [storage.buffer for storage in storages]):
        pass
    device.native.wait()
    results = [x for array, x in zip(arrays, made, strict=True) if array.is_written]
    for x in results:
        frameworks.note_written(x)
    return results
