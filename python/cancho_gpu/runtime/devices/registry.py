"""The devices that exist, and which of them are here."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable

from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.runtime.devices import cuda, hip, metal, wasm, webgpu
from cancho_gpu.runtime.devices.cpu import Cpu
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.emulator import Emulator
from cancho_gpu.runtime.devices.names import device_name, kind_and_ordinal

MAX_THREADS = 1024

Opener = Callable[[int | None, int], Device]  # takes a count of threads, and an ordinal


def _only_one(kind: str, opener: Callable[[int | None], Device], *notes: str) -> Opener:
    def open_first(threads: int | None, ordinal: int) -> Device:
        if ordinal:
            message = f"there is no device `{kind}:{ordinal}`; there is only one `{kind}`"
            raise Refusal("device", message, notes=notes)
        return opener(threads)

    return open_first


# The kinds of device, best first.
DEVICES: dict[str, Opener] = {
    "cuda": cuda.cuda,
    "hip": hip.hip,
    "metal": _only_one("metal", metal.metal),
    "webgpu": _only_one("webgpu", webgpu.webgpu, "help: CANCHO_GPU_ADAPTER chooses its adapter"),
    "cpu": _only_one("cpu", Cpu),
    "wasm": _only_one("wasm", wasm.wasm),
    "emu-cuda": cuda.emulated_cuda,
    "emu-metal": functools.partial(Emulator, "emu-metal", "apple-m-series"),
    "emu-hip": hip.emulated_hip,
}
_GPU_COUNTS = {"cuda": cuda.gpu_count, "hip": hip.gpu_count}

_SETTINGS = """CC CXX PATH XDG_CACHE_HOME CANCHO_GPU_CACHE CANCHO_GPU_ISA CANCHO_GPU_CUDA_DRIVER
    CANCHO_GPU_NVRTC CANCHO_GPU_HIP_RUNTIME CANCHO_GPU_HIPRTC CANCHO_GPU_EMU_WAVE
    CANCHO_GPU_TARGET CANCHO_GPU_ADAPTER CANCHO_GPU_WEBGPU_WITHOUT""".split()
_opened: dict[object, Device] = {}


def open_device(name: str | None, threads: int | None = None) -> Device:
    """The device called `name`, or the best real one. Those opened alike are one and the same."""
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise Refusal(
            "usage", f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}"
        )
    if name is None:
        if os.environ.get("CANCHO_GPU_TARGET"):  # which would be lost on any other device
            return open_device("cuda")
        for gpu in itertools.takewhile("cpu".__ne__, DEVICES):
            with contextlib.suppress(Refusal):
                if not (device := open_device(gpu)).is_software:
                    return device
        name = "cpu"
    kind, ordinal = kind_and_ordinal(str(name))
    if not isinstance(name, str) or kind not in DEVICES:
        message = f"there is no device `{name}`; the devices are {', '.join(DEVICES)}"
        raise Refusal("device", message, notes=suggestion(kind, DEVICES))
    key = (kind, ordinal, threads, *map(os.environ.get, _SETTINGS))
    if key not in _opened:
        _opened[key] = DEVICES[kind](threads, ordinal)
    return _opened[key]


def device_names(kind: str) -> list[str]:
    """The name of each device of a kind. The first is there even if it cannot be used."""
    count = max(1, _GPU_COUNTS[kind]()) if kind in _GPU_COUNTS else 1
    return [device_name(kind, ordinal) for ordinal in range(count)]


def survey() -> dict[str, Device | Refusal]:
    """Each device, or why it cannot be used.

    GPUs after the first are not kept open, since a context takes some of a GPU's memory.
    """
    return {
        name: _attempt(kind, ordinal)
        for kind in DEVICES
        for ordinal, name in enumerate(device_names(kind))
    }


def _attempt(kind: str, ordinal: int) -> Device | Refusal:
    try:
        return DEVICES[kind](None, ordinal) if ordinal else open_device(kind)
    except Refusal as refusal:
        return refusal


def devices() -> list[str]:
    """The names of the devices that can be used here, best first."""
    here = [device for device in survey().values() if isinstance(device, Device)]
    return [device.name for device in sorted(here, key=lambda d: d.is_software or d.is_emulator)]
