"""Measures a device's read bandwidth and arithmetic peaks.

A CPU's come from bare loops of instructions, which owe nothing to the compiler that is held to
them. A GPU's come from `.chx` kernels.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cancho_gpu import _native
from cancho_gpu.compiler import builtin
from cancho_gpu.interpret.samples import sample_arrays
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.tile import Function
from cancho_gpu.ir.types import BF16, F16, F32, F64, DType
from cancho_gpu.runtime.devices.cpu import Cpu
from cancho_gpu.runtime.devices.device import Device, as_bytes
from cancho_gpu.runtime.plans import Launch, PlanSpec
from cancho_gpu.runtime.profiling.work import Work

_READ_BYTES = 512 << 20  # well past the largest caches
_PIECE_BYTES = 1 << 20
_SINK_BYTES = 64  # the small buffer that every probe takes
_NARROW_CODES = 64  # the most distinct codes whose products with int8 can be summed in 16 bits
_SECONDS = 0.25  # for each limit
_LEAST_RUNS = 3


@dataclass(frozen=True)
class Limits:
    """A device's roofline."""

    bandwidth: float  # bytes a second
    peaks: Mapping[DType, float]  # operations a second, by the type of a product's weights

    def memory_seconds(self, work: Work) -> float:
        return work.bytes / self.bandwidth

    def arithmetic_seconds(self, work: Work) -> float:
        return sum(count / self.peaks[kind] for kind, count in work.operations.items())


def measure_limits(device: Device, math: str, kinds: Iterable[DType]) -> Limits:
    """Measures the device, once in a process. Each figure is the best seen, as noise only slows."""
    tier = "exact" if math == "strict" else math  # a device's limit does not fall with the tier
    return Limits(_bandwidth(device), {kind: _peak(device, tier, kind) for kind in kinds})


@functools.cache
def _bandwidth(device: Device) -> float:
    if isinstance(device, Cpu):
        size = min(_READ_BYTES, device.memory_bytes // 8)
        probes, data = _native.CpuProbes(size, device.threads), device.native.allocate(size)
        device.native.call(probes.fill, [data, device.native.allocate(_SINK_BYTES)], [])
        return _fastest(device, probes.read, data)
    budget = _PIECE_BYTES if device.is_emulator else min(_READ_BYTES, device.memory_bytes // 8)
    size, ones = budget - budget % _PIECE_BYTES, np.ones(_PIECE_BYTES // F32.size, np.float32)
    memory = device.zeros(F32, size // F32.size)
    for offset in range(0, size, _PIECE_BYTES):  # pages that were never written are all one page
        memory.buffer.write(offset, as_bytes(ones))
    streams, length = 4, 8192
    blocks = size // (streams * length * F32.size)
    read = _function("read", device, blocks=blocks, streams=streams, length=length)
    launch = Launch(read, [memory, device.zeros(F32, blocks, streams)], {})
    return size / _seconds(device, "exact", launch)


@functools.cache
def _peak(device: Device, math: str, kind: DType) -> float:
    if isinstance(device, Cpu):
        peak = max(_instruction_peak(device, name) for name in _instructions(math, kind))
        return peak / 2 if kind is F64 else peak
    rows, n, k = (128, 128, 256) if device.is_emulator else (4096, 2048, 1024)
    function = _function("product", device, rows=rows, n=n, k=k, W=kind)
    x, w = sample_arrays(function.tensors[:2], [(rows, k), (n, k)])
    tensors = [device.upload(x, F32), device.weights(kind, w), device.zeros(F32, rows, n)]
    return 2 * rows * n * k / _seconds(device, math, Launch(function, tensors, {}))


def _instructions(math: str, kind: DType) -> list[str]:
    """The kinds of multiply-add that a CPU may use for a product with weights of this type."""
    if math == "fast" and isinstance(kind, PackedType) and kind.code.is_integer:
        low, high = kind.code.range
        return ["f32", "int8", "narrow_int8"] if high - low < _NARROW_CODES else ["f32", "int8"]
    if math == "fast" and kind in (F16, BF16):
        return ["f32", "int16", "bf16"]
    return ["f32"]


@functools.cache
def _instruction_peak(device: Cpu, name: str) -> float:
    """The operations a second of one kind of multiply-add, or 0 if the processor lacks it."""
    probes = getattr(_native.CpuProbes(_READ_BYTES, device.threads), name)
    return _fastest(device, probes, device.native.allocate(_SINK_BYTES))


def _fastest(device: Cpu, probes: Sequence[_native.Probe], memory: _native.Buffer) -> float:
    """The most work a second that any of the probes does."""
    buffers = [memory, device.native.allocate(_SINK_BYTES)]

    def rate(probe: _native.Probe) -> float:
        run = functools.partial(device.native.call, probe.pipeline, buffers, [])
        return probe.work / _least_seconds(run, _SECONDS / len(probes))

    return max(map(rate, probes), default=0)


def _function(name: str, device: Device, **constants: int | DType) -> Function:
    template = builtin(Path(__file__).with_name(f"{name}.chx"))
    target = device.target.configured("exact", "software")  # f64 only if the kernel has had it so
    return template.function(template.constants(constants), target, {})


def _seconds(device: Device, math: str, launch: Launch) -> float:
    plan = PlanSpec([], [launch]).load(device, math)
    return _least_seconds(lambda: plan.run([]), _SECONDS)


def _least_seconds(run: Callable[[], object], budget: float) -> float:
    times: list[float] = []
    while len(times) < _LEAST_RUNS or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
