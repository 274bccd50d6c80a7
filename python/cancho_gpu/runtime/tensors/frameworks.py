"""Other libraries' arrays: their memory, and the streams and allocators of those on CUDA.

No library is imported here. If one of its arrays exists, it has been already.
"""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from cancho_gpu import _native
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import DType, HostArray, Shape
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.names import device_name
from cancho_gpu.runtime.tensors import dlpack

_GPU_ALIGNMENT = 16


def is_torch(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def needs_host_copy(x: Any) -> bool:
    """Whether `x` is PyTorch's, on a GPU whose memory no device here can share: MPS or ROCm."""
    if not is_torch(x):
        return False
    return bool(x.is_mps or (x.is_cuda and sys.modules["torch"].version.hip))


def cuda_device(x: Any) -> str | None:
    """The name of the CUDA GPU that a producer's array is on, if it is on one."""
    if is_torch(x) and (x.is_cpu or needs_host_copy(x)):
        return None
    ordinal = dlpack.cuda_ordinal(x)
    return None if ordinal is None else device_name("cuda", ordinal)


def has_tangent(x: Any) -> bool:
    """Whether one of PyTorch's tensors carries a derivative in forward mode."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def is_traced(x: Any) -> bool:
    """Whether one of PyTorch's tensors has no memory, as while `torch.compile` runs."""
    plain = sys.modules["torch"].Tensor.__torch_dispatch__
    return type(x).__torch_dispatch__ is not plain or bool(x.is_meta)


def is_tracked(x: Any) -> bool:
    """Whether `x` is a tensor whose uses PyTorch must see, to differentiate or to trace them."""
    if not is_torch(x):
        return False
    torch = sys.modules["torch"]
    if (x.requires_grad and torch.is_grad_enabled()) or is_traced(x) or torch.jit.is_tracing():
        return True
    return torch._C._functorch.is_functorch_wrapped_tensor(x) or has_tangent(x)


def _detached(x: Any) -> Any:
    if is_torch(x) and has_tangent(x):
        notes = ["help: pass `tensor.detach()`"]
        raise Refusal("type", "the tensor has a tangent, which would be lost", notes=notes)
    if not (is_torch(x) and x.requires_grad):
        return x
    if sys.modules["torch"].is_grad_enabled():
        notes = ["help: pass `tensor.detach()`, or give the kernel a backward with `torch_op`"]
        raise Refusal("type", "the tensor requires a gradient, which would be lost", notes=notes)
    return x.detach()


def write_back(arguments: Sequence[tuple[Any, HostArray]], written: Sequence[Any]) -> None:
    """Copies a call's results to those of its tensors that it had only host copies of.

    The copies hid any overlap from the call, so that is refused here, before anything is changed.
    """
    copies = [(x, copy) for x, copy in arguments if needs_host_copy(x)]
    changed = [(x, copy) for x, copy in copies if any(copy is result for result in written)]
    for x, copy in changed:
        is_expanded = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
        if is_expanded or any(_may_overlap(x, y) for y, other in copies if other is not copy):
            message = "a tensor that is written overlaps itself, or may overlap another argument"
            raise Refusal("alias", message, notes=["help: pass `tensor.clone()`"])
    for x, copy in changed:
        _detached(x).copy_(as_torch(copy))


def _may_overlap(x: Any, y: Any) -> bool:
    """Whether two of PyTorch's tensors span some of the same bytes of one storage."""

    def span(tensor: Any) -> tuple[int, int]:
        first, size = tensor.storage_offset(), tensor.element_size()
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return first * size, (first + reach + 1) * size

    if 0 in x.shape or 0 in y.shape:
        return False
    if x.untyped_storage().data_ptr() != y.untyped_storage().data_ptr():
        return False
    (x_start, x_end), (y_start, y_end) = span(x), span(y)
    return x_start < y_end and y_start < x_end


def host_array(x: Any) -> HostArray:
    """NumPy's view of an array in the host's memory; or a copy, if it `needs_host_copy`."""
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    if not (is_torch(x) and x.is_cpu):
        if needs_host_copy(x):
            return host_array(_detached(x).cpu())
        return dlpack.host_array(_detached(x))
    x, torch = _detached(x), sys.modules["torch"]
    try:  # this is several times as quick as PyTorch's `__dlpack__`
        if x.dtype.is_floating_point and x.dtype.itemsize < 4 and x.dtype is not torch.float16:
            dtype = dlpack.element_type(x.dtype)  # one that NumPy knows only through ml_dtypes
            bits = x.resolve_neg().view(getattr(torch, f"int{dtype.bits}"))
            return np.asarray(bits.numpy().view(dtype.numpy))
        return np.asarray((x.resolve_neg() if x.is_neg() else x).numpy())
    except (RuntimeError, TypeError) as error:
        raise Refusal("type", f"the tensor does not share its memory: {error}") from None


def as_torch(array: HostArray) -> Any:
    torch = sys.modules["torch"]
    if (dtype := dlpack.element_type(array.dtype)).is_storage_only:
        bits = torch.from_numpy(array.view(f"i{dtype.size}"))
        return bits.view(getattr(torch, dlpack.long_name(dtype)))
    return torch.from_numpy(array)


def note_written(x: Any) -> None:
    """Lets autograd see that a tensor which it may have saved has changed."""
    if is_torch(x) and not x.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(x)


def cuda_buffer(device: Device, x: Any, stream: int) -> tuple[_native.Buffer, bool]:
    """`x`'s own memory, which `stream` may then use; and whether it is read-only."""
    imported = dlpack.take(_detached(x), stream)
    if not _suits_gpu(imported):
        message = f"an array on a GPU must be contiguous, and aligned to {_GPU_ALIGNMENT} bytes"
        raise Refusal("type", message, notes=["help: pass a copy"])
    size = math.prod(imported.shape) * dlpack.element_type_of(imported).size
    return device.native.wrap(imported.address, size, imported), imported.is_read_only


def _suits_gpu(imported: _native.Imported) -> bool:
    is_aligned = imported.address % _GPU_ALIGNMENT == 0 or 0 in imported.shape
    return is_aligned and dlpack.is_dense(imported)


class Framework(ABC):
    """A library on one CUDA GPU. Within `current`, its methods work on its current stream there."""

    def __init__(self, module: Any, ordinal: int) -> None:
        self._module, self._ordinal = module, ordinal

    def current(self) -> AbstractContextManager[object]:
        """Makes a GPU other than the first the library's current one, as its DLPack requires."""
        return self._selected() if self._ordinal else nullcontext()

    @abstractmethod
    def _selected(self) -> AbstractContextManager[object]: ...

    @property
    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def allocate(self, dtype: DType, shape: Shape, *, is_zeroed: bool = False) -> Any: ...

    @abstractmethod
    def copy(self, x: Any) -> Any: ...

    def dense(self, x: Any) -> Any:
        """`x`, or if a kernel cannot use it as it lies, a copy on the GPU."""
        x = _detached(x)
        return x if _suits_gpu(dlpack.take(x, dlpack.NO_WAIT)) else self.copy(x)


class _Torch(Framework):
    """PyTorch."""

    def _selected(self) -> Any:
        return self._module.cuda.device(self._ordinal)

    @property
    def stream(self) -> int:
        return int(self._module.cuda.current_stream(self._ordinal).cuda_stream)

    def allocate(self, dtype: DType, shape: Shape, *, is_zeroed: bool = False) -> Any:
        make = self._module.zeros if is_zeroed else self._module.empty
        own_dtype = getattr(self._module, dlpack.long_name(dtype))
        return make(shape, dtype=own_dtype, device=f"cuda:{self._ordinal}")

    def copy(self, x: Any) -> Any:
        return x.clone(memory_format=self._module.contiguous_format)


class _CuPy(Framework):
    """CuPy."""

    def _selected(self) -> Any:
        return self._module.cuda.Device(self._ordinal)

    @property
    def stream(self) -> int:
        return int(self._module.cuda.get_current_stream().ptr)

    def allocate(self, dtype: DType, shape: Shape, *, is_zeroed: bool = False) -> Any:
        return (self._module.zeros if is_zeroed else self._module.empty)(shape, dtype.numpy)

    def copy(self, x: Any) -> Any:
        return x.copy(order="C")


def common_framework(arrays: list[Any], device: Device) -> Framework | None:
    """The library that all these arrays on `device` belong to, if it has a current stream."""
    for name, kind, framework in (("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy)):
        module = sys.modules.get(name)
        if all(isinstance(x, getattr(module, kind, ())) for x in arrays):
            return framework(module, device.ordinal)
    return None


def type_on_cuda(x: Any) -> tuple[DType, Shape]:
    if is_torch(x) or isinstance(getattr(x, "dtype", None), np.dtype):
        return dlpack.element_type(x.dtype), tuple(x.shape)
    imported = dlpack.take(x, dlpack.NO_WAIT)
    return dlpack.element_type_of(imported), tuple(imported.shape)
