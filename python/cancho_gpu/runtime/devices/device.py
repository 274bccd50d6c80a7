"""A device as Python sees it: the C++ one, and the back end that writes its code."""

from __future__ import annotations

import json
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cancho_gpu import _native
from cancho_gpu.emit import Emitted, emit
from cancho_gpu.ir.index import index
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.targets import Target
from cancho_gpu.ir.tile import Function, TensorParam
from cancho_gpu.ir.types import DType, HostArray, Shape
from cancho_gpu.lower.layouts import Interleaved, is_read_by_rows
from cancho_gpu.runtime.devices import cache, formulas
from cancho_gpu.runtime.devices.names import kind_and_ordinal
from cancho_gpu.runtime.devices.repacking import repacked, upload_interleaved, write_interleaved

Layouts = Mapping[str, Interleaved | None]


@dataclass(frozen=True)
class DeviceArray:
    """A buffer on a device, and how its elements lie. Its shape is that of each launch's tensor."""

    buffer: _native.Buffer
    dtype: DType
    layout: Interleaved | None = None  # None is row-major
    is_weights: bool = False  # a caller gave it once, as a kernel's `weights` or as a constant
    device: Device | None = field(default=None, compare=False)  # that allocated it


def as_bytes(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


class Device(ABC):
    """Somewhere to run kernels: it emits and compiles their code, and holds their buffers."""

    is_emulator = False
    is_software = False  # a GPU's driver that computes on the CPU
    shares_host_memory = False  # kernels use NumPy's arrays in place
    can_trace = False  # a plan's replay can time each launch on each thread
    # Where DLPack says that its buffers are: 1 is the host, 2 CUDA, and None cannot be shared.
    dlpack_type: int | None = 1

    def __init__(
        self, name: str, target: Target, native: _native.Device, disk: _native.DiskCache
    ) -> None:
        self.name, self.native = name, native
        self.kind, self.ordinal = kind_and_ordinal(name)
        self.target = replace(target, cores=native.cores) if native.cores else target
        self._disk = disk

    @property
    def description(self) -> str:
        return self.native.description

    @property
    def memory_bytes(self) -> int:
        return self.native.memory_bytes or _native.usable_memory("/")

    @property
    def details(self) -> dict[str, str]:
        """Further limits and features, as `cancho-gpu devices` prints them."""
        return {}

    @property
    @abstractmethod
    def identity(self) -> object:
        """The facts about the device that affect its code, for the disk cache's key."""

    @abstractmethod
    def emit(self, function: Function, tier: str, layouts: Layouts) -> Emitted: ...

    @abstractmethod
    def weight_layout(self, dtype: DType, shape: Shape) -> Interleaved | None: ...

    def code(self, function: Function, tier: str, layouts: Layouts) -> Emitted:
        """The function's source, from the disk cache if it is there."""
        choices = (self.identity, tier, sorted(layouts.items()))
        return cache.emitted(
            self._disk, function, choices, lambda: self.emit(function, tier, layouts)
        )

    def pipeline(self, function: Function, tier: str, layouts: Layouts) -> _native.Pipeline:
        """The function, compiled and ready to launch."""
        return self.load(function, self.code(function, tier, layouts), layouts)

    def load(self, function: Function, code: Emitted, layouts: Layouts) -> _native.Pipeline:
        return self.native.compile(code.source, formulas.signature(function, code, layouts))

    def require_room(self, tensors: Iterable[tuple[str, DType, Shape]]) -> None:  # noqa: B027
        """Refuses the first of the named tensors that the device could never address."""

    def zeros(self, dtype: DType, *shape: int) -> DeviceArray:
        return DeviceArray(self.native.allocate(dtype.size * math.prod(shape)), dtype, device=self)

    def upload(self, array: HostArray, dtype: DType) -> DeviceArray:
        placed = self.zeros(dtype, array.size)
        placed.buffer.write(0, as_bytes(np.ascontiguousarray(array)))
        return placed

    def adopt(self, data: HostArray, dtype: DType) -> DeviceArray | None:
        """Row-major weights where they lie in a mapped file, if this device can read them there."""
        buffer = self.native.adopt(data)
        return DeviceArray(buffer, dtype, device=self) if buffer else None

    def room_for_weights(self, dtype: DType, shape: Shape) -> DeviceArray:
        """A zeroed matrix in this device's layout for weights, for `write_rows` to fill."""
        layout = self.weight_layout(dtype, shape)
        size = formulas.tensor_bytes(dtype, [index(extent) for extent in shape], layout)
        return DeviceArray(self.native.allocate(size.offset), dtype, layout, device=self)

    def weights(self, dtype: DType, values: HostArray | Packed) -> DeviceArray:
        placed = self.room_for_weights(dtype, values.shape)
        write_rows(placed, [values])
        return placed

    def weights_of(
        self, function: Function, tensor: TensorParam, values: HostArray | Packed
    ) -> DeviceArray:
        """Uploads a kernel's constant tensor, in the layout for products if one reads it so."""
        if isinstance(values, Packed) or is_read_by_rows(function, tensor):
            return replace(self.weights(tensor.dtype, values), is_weights=True)
        return replace(self.upload(values, tensor.dtype), is_weights=True)


class Gpu(Device):
    """A GPU. Its weights stay row-major, and it must pass a self-check before its first use."""

    _first_use = threading.Lock()
    _is_trusted = _is_trusted_in_strict = False

    @property
    def identity(self) -> object:
        return self.target

    def emit(self, function: Function, tier: str, layouts: Layouts) -> Emitted:
        return emit(function, tier)

    def weight_layout(self, dtype: DType, shape: Shape) -> Interleaved | None:
        return None

    def pipeline(self, function: Function, tier: str, layouts: Layouts) -> _native.Pipeline:
        with self._first_use:
            if not (self._is_trusted or self.is_emulator):
                key = f"self-check of {self.description} by {cache.compiler_version()}"
                if self._disk.find(key) is None:
                    from cancho_gpu.runtime.devices.self_check import self_check  # slow to import

                    self_check(self.name, self.target, self._run_unchecked)
                    self._disk.keep(key, "passed")
                self._is_trusted = True
            if tier == "strict" and not (self._is_trusted_in_strict or self.is_emulator):
                self._check_strict_math()
                self._is_trusted_in_strict = True
        return super().pipeline(function, tier, layouts)

    def _check_strict_math(self) -> None:
        from cancho_gpu.runtime.devices.self_check import require_strict, strict_faults

        key = f"strict check of {self.description} by {cache.compiler_version()}"
        if (faults := self._disk.find(key)) is None:
            faults = json.dumps(strict_faults(self.target, self._run_unchecked))
            self._disk.keep(key, faults)
        require_strict(self.name, json.loads(faults))

    def _run_unchecked(
        self, function: Function, arrays: Sequence[HostArray], words: list[int]
    ) -> None:
        pipeline = super().pipeline(
            function, "strict" if function.target.is_strict else "exact", {}
        )
        self.native.call(pipeline, list(map(as_bytes, arrays)), words)


def write_rows(weights: DeviceArray, pieces: Iterable[HostArray | Packed], first: int = 0) -> None:
    """Fills `weights` from row `first` on, some whole rows at a time. No other row is touched."""
    for piece in pieces:
        if weights.layout:
            is_in_place = weights.device is None or weights.device.shares_host_memory
            write = write_interleaved if is_in_place else upload_interleaved
            first += write(weights.buffer, weights.layout, piece, first)
            continue
        rows = np.atleast_1d(repacked(piece, None) if isinstance(piece, Packed) else piece)
        weights.buffer.write(first * rows[:1].nbytes, as_bytes(np.ascontiguousarray(rows)))
        first += len(rows)
