"""A recorded array program, as its user holds it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cancho_gpu.arrays import saving
from cancho_gpu.arrays.compile.stages import Stages
from cancho_gpu.arrays.compile.steps import stages_in
from cancho_gpu.arrays.executable import Executable, specs_of
from cancho_gpu.arrays.tracing import Graph
from cancho_gpu.diagnostics import Refusal, Source
from cancho_gpu.fmt import format_source
from cancho_gpu.ir.targets import Target, require_f64_mode, require_math_tier, target_named
from cancho_gpu.runtime.calls.array_specs import device_of
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.registry import open_device


class Recorded:
    """A traced array program, from `function.record(...)` or `Recorded.from_bytes`.

    A call takes its arrays in order.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._stages: dict[Target, Stages] = {}
        self._executables: dict[tuple[Device, str, str], Executable] = {}

    def __deepcopy__(self, _: object) -> Recorded:
        return self  # as for any function

    def __repr__(self) -> str:
        return f"<Recorded {self._graph.signature}>"

    def __call__(self, *arrays: Any) -> Any:
        given = specs_of(self._graph, arrays)
        return self._on(device_of(arrays, given) or open_device("cpu"), "exact")._call(
            arrays, given
        )

    def _staged(self, target: Target) -> Stages:
        if target not in self._stages:
            self._stages[target] = Stages(self._graph.outputs, target, self._graph.donated_inputs)
        return self._stages[target]

    def _on(
        self, device: Device, math: str, seconds: float | None = None, f64: str = "hardware"
    ) -> Executable:
        if (key := (device, math, f64)) not in self._executables:
            deadline = None if seconds is None else time.monotonic() + seconds
            stages = self._staged(device.target.configured(math, f64))
            self._executables[key] = Executable(self._graph, stages, device, math, deadline)
        return self._executables[key]

    def compile(
        self,
        device: str = "cpu",
        *,
        math: str = "exact",
        threads: int | None = None,
        seconds: float | None = None,
        f64: str = "hardware",
    ) -> Executable:
        """Compiles it for one device. If that takes more than `seconds`, it is refused."""
        require_settings(math, seconds, f64)
        return self._on(open_device(device, threads), math, seconds, f64)

    def chx(self, target: str = "cpu", *, math: str = "exact") -> list[str]:
        """The source of each kernel, in the order of their launches."""
        texts = []
        for stage in stages_in(self._staged(target_named(target).configured(math)).steps):
            words = [f"{name}={value}" for name, value in stage.constants]
            if stage.linkage.entry:
                words += ["--entry", stage.linkage.entry]
            settings = " ".join(words)
            text = f"// with {settings}\n{stage.text}" if settings else stage.text
            texts.append(format_source(Source(self._graph.name, text)))
        return texts

    def to_bytes(self) -> bytes:
        """Saves the program, in a form that any later release can run on any device."""
        return saving.to_bytes(self._graph)

    @classmethod
    def from_bytes(cls, saved: bytes) -> Recorded:
        """Opens a saved program. It checks the program again, and runs none of it."""
        if not isinstance(saved, bytes | bytearray | memoryview):
            raise Refusal("usage", f"a saved program is bytes, not {type(saved).__name__}")
        return cls(saving.from_bytes(bytes(saved)))

    def build(
        self,
        folder: str | os.PathLike[str],
        device: str = "cpu",
        *,
        isa: str | None = None,
        math: str = "exact",
        most: Mapping[str, int] | None = None,
        f64: str = "hardware",
    ) -> None:
        """Writes a bundle, or for `wasm` and `webgpu` an ES module.

        `most` has the greatest run-time lengths, which size a bundle's buffers.
        """
        from cancho_gpu.arrays.bundling import add_program
        from cancho_gpu.runtime.bundles.builders import aot_builder
        from cancho_gpu.runtime.bundles.folder import require_replaceable

        require_math_tier(math)
        require_replaceable(Path(folder))
        bundle = aot_builder(device, isa, math)
        stages = self._staged(bundle.device.target.configured(math, f64))
        add_program(bundle, self._graph, stages, most or {})
        bundle.write(Path(folder))


def require_settings(math: str, seconds: object, f64: str) -> None:
    require_math_tier(math)
    require_f64_mode(f64)
    if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds < 1e9):
        raise Refusal("usage", f"seconds must be a number from 0 up, not {seconds!r:.40}")
