"""What kind of array a caller gave: its type and shape, and where its memory is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.types import DType, Shape
from cancho_gpu.runtime.arguments import ArraySpec
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.registry import open_device
from cancho_gpu.runtime.tensors import dlpack, frameworks
from cancho_gpu.runtime.tensors.tensor import Tensor, refuse_masked


def describe(x: Any) -> ArraySpec | None:
    """The spec of any library's array, or None if `x` is no array."""
    if isinstance(x, Tensor):
        storage = x._storage
        return ArraySpec(storage.dtype, storage.shape, x._axes, storage.device.name)
    if isinstance(x, np.ndarray | np.generic):
        refuse_masked(x)
        return ArraySpec(dlpack.element_type(x.dtype), x.shape)
    if frameworks.is_torch(x) and (x.is_cpu or frameworks.needs_host_copy(x)):
        return ArraySpec(dlpack.element_type(x.dtype), tuple(x.shape))
    if not dlpack.is_producer(x):
        return None
    if gpu := frameworks.cuda_device(x):
        return ArraySpec(*frameworks.type_on_cuda(x), None, gpu)
    return describe(frameworks.host_array(x))


def require_array(x: object) -> ArraySpec:
    if (spec := describe(x)) is None:
        raise Refusal("type", f"an array is needed, not {type(x).__name__}")
    return spec


def is_foreign(x: object) -> bool:
    """Whether `x` is an array, but not NumPy's: a Tensor, or another library's."""
    return not isinstance(x, np.ndarray) and dlpack.is_producer(x)


def is_on_host(x: object) -> bool:
    """Whether an array is plain host memory, which a `Tensor` never is."""
    if isinstance(x, np.ndarray | np.generic):
        return True
    return not (isinstance(x, Tensor) or frameworks.cuda_device(x))


def runs_on_host_memory(device: Device, arrays: Sequence[Any]) -> bool:
    """Whether a call's arrays are all on the host. If not, all but scalars must be on `device`."""
    if all(type(x) is np.ndarray or (frameworks.is_torch(x) and x.is_cpu) for x in arrays):
        return True
    others = [x for x in arrays if type(x) is not Tensor or x._storage.device is not device]
    if all(type(x) is np.ndarray and (device.name == "cpu" or not x.shape) for x in others):
        return False
    specs = [require_array(x) for x in arrays if not isinstance(x, Packed)]
    if not any(spec.device for spec in specs):
        return True
    for number, spec in enumerate(specs, 1):
        place = spec.device or ("cpu" if spec.shape else device.name)
        if place != device.name:
            notes = [f'help: move it with `cancho_gpu.asarray(x, device="{device.name}")`']
            message = f"array {number} is on {place}, and the call runs on {device.name}"
            raise Refusal("device", message, notes=notes)
    return False


def types_and_device(arrays: Sequence[object]) -> tuple[tuple[tuple[DType, Shape], ...], str]:
    """Each array's type and shape; and the device of the first that is on one, or else the CPU."""
    types: list[tuple[DType, Shape]] = []
    device = None
    for x in arrays:
        spec = ArraySpec(x._type, x.shape) if isinstance(x, Packed) else require_array(x)
        types.append((spec.dtype, spec.shape))
        device = device or spec.device
    return tuple(types), device or "cpu"


def named_device(arrays: Sequence[object]) -> str:
    """The device of the first of these that is an array on one, or else the CPU."""
    specs = (describe(x) for x in arrays if is_foreign(x))
    return next((spec.device for spec in specs if spec and spec.device), "cpu")


def device_of(arrays: Sequence[object], specs: Sequence[ArraySpec]) -> Device | None:
    """The device of the first array that is on one."""
    for array, spec in zip(arrays, specs, strict=True):
        if spec.device:
            return array._storage.device if isinstance(array, Tensor) else open_device(spec.device)
    return None
