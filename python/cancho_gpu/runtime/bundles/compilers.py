"""Compiling ahead of time, for a device that need not be here."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cancho_gpu import _native
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.lower.simd import ISAS, Isa
from cancho_gpu.runtime.devices.cache import disk_cache
from cancho_gpu.runtime.devices.cpu import Cpu, compiler_flags
from cancho_gpu.runtime.devices.cuda import nvrtc_libraries
from cancho_gpu.runtime.devices.device import Device, Gpu
from cancho_gpu.runtime.devices.names import kind_and_ordinal, names_a_split
from cancho_gpu.runtime.devices.registry import open_device
from cancho_gpu.runtime.devices.toolchain import c_compiler

_OLDEST_GPU = 80
_HOPPER_LIKE = range(90, 120)  # those with Hopper's shared memory
_ANY_DRIVER = 1_000_000


@dataclass(frozen=True)
class AotCompiler:
    """An ahead-of-time compiler for one kind of device."""

    device: Device  # writes the code, and lays weights out in the host's memory
    compile: Callable[[str], bytes]
    ending: str  # of the files of code
    needs: Sequence[str] = ()  # as the device's `features` names them
    platform: str = ""
    tuned_on: Device | None = None  # a device here of that kind, whose tuned schedules apply


def aot_compiler(device: str, isa: str | None) -> AotCompiler:
    """The compiler for a device. Without `isa`, it is for the processor or GPU that is here."""
    makers = {"cpu": _for_cpu, "cuda": _for_cuda, "metal": _for_metal}
    if names_a_split(device):
        raise Refusal("device", f"a bundle runs on one device, so cannot be split over `{device}`")
    kind, ordinal = kind_and_ordinal(device)
    if kind not in makers or (ordinal and kind != "cuda"):
        message = (
            f"a bundle is for cpu, cuda or metal, and a module for wasm or webgpu, not `{device}`"
        )
        raise Refusal("device", message, notes=suggestion(kind, [*makers, "wasm", "webgpu"]))
    return makers[kind](device, isa, disk_cache())


def _for_cpu(_name: str, isa: str | None, disk: _native.DiskCache) -> AotCompiler:
    cpu = Cpu(None, None if isa is None else _isa_named(isa))
    compiler = _native.HostCompiler([*c_compiler(), *compiler_flags(cpu.isa)])
    system = f"{platform.system()}-{platform.machine()}"
    return AotCompiler(
        cpu, lambda text: compiler.binary(text, disk), ".so", cpu.isa.features, system, cpu
    )


def _isa_named(name: str) -> Isa:
    is_arm = "neon" in _native.cpu_features()
    known = [n for n, isa in ISAS.items() if not isa.features or ("neon" in isa.features) == is_arm]
    if name not in known:
        message = f"on {platform.machine()}, `--isa` is one of {', '.join(known)}, not `{name}`"
        raise Refusal("usage", message, notes=suggestion(name, known))
    return ISAS[name]


def _for_cuda(name: str, isa: str | None, disk: _native.DiskCache) -> AotCompiler:
    architecture, driver = _gpu_here(name) if isa is None else (_architecture(isa), _ANY_DRIVER)
    nvrtc = _native.Nvrtc(nvrtc_libraries(), driver, architecture)
    target = "nvidia-hopper" if architecture in _HOPPER_LIKE else "nvidia-ada"
    needs = [f"sm_{architecture}", f"cuda-{nvrtc.release.partition('.')[0]}"]
    gpu = _absent_gpu("cuda", target, disk)
    here = _present(name)
    if here and _gpu_here(name)[0] != architecture:
        here = None
    return AotCompiler(gpu, lambda text: nvrtc.binary(text, disk), ".cubin", needs, tuned_on=here)


def _architecture(isa: str) -> int:
    if (found := re.fullmatch(r"sm_([0-9]{2,3})", isa)) and int(found[1]) >= _OLDEST_GPU:
        return int(found[1])
    raise Refusal("usage", f"for cuda, `--isa` is sm_{_OLDEST_GPU} or later, not `{isa}`")


def _gpu_here(gpu: str) -> tuple[int, int]:
    """The architecture of a CUDA GPU that is here, and its driver's version."""
    try:
        features = _native.device_features(open_device(gpu).native)
    except Refusal as refusal:
        notes = ["help: to build for a GPU that is not here, name it, as in `--isa sm_89`"]
        raise Refusal(refusal.rule, refusal.message, notes=notes) from None

    def latest(prefix: str) -> int:
        return max(int(name.removeprefix(prefix)) for name in features if name.startswith(prefix))

    return latest("sm_"), 1000 * latest("cuda-")


def _for_metal(name: str, isa: str | None, disk: _native.DiskCache) -> AotCompiler:
    if isa is not None:
        raise Refusal("usage", "a bundle for metal holds source, and so takes no `--isa`")
    gpu = _absent_gpu("metal", "apple-m-series", disk)
    return AotCompiler(gpu, str.encode, ".metal", tuned_on=_present(name))


def _present(name: str) -> Device | None:
    try:
        return open_device(name)
    except Refusal:
        return None


def _absent_gpu(name: str, target: str, disk: _native.DiskCache) -> Device:
    """A device that emits code for `target`, but holds its buffers in the host's memory."""
    return Gpu(name, TARGETS[target], _native.cpu_device(1, [], disk), disk)
