"""A kernel on an adapter: one pipeline for each way in which its tensors have to be bound."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.emit import Emitted
from cancho_gpu.lower.wgsl import POOLED, AdapterProfile
from cancho_gpu.runtime.devices.webgpu.adapters import Adapter
from cancho_gpu.runtime.devices.webgpu.context import ALIGNMENT, WgpuContext, round_up

Windows = tuple[int, ...]  # for each buffer, how many bindings it spans, or `POOLED`


class Pipeline(NamedTuple):
    """A compute pipeline of `wgpu`'s."""

    handle: Any
    layout: Any  # of its bind group


def arrange(adapter: Adapter, kernel: WgpuKernel, sizes: Sequence[int]) -> Windows:
    """The count of bindings for buffers of `sizes`. If too many, the smallest share one."""
    span = adapter.profile.binding_bytes
    windows = [max(1, -(-size // span)) for size in sizes]
    available = adapter.max_bindings - adapter.profile.caps_loops - kernel.binds_codebooks
    pooled = 0
    if sum(windows) <= available:
        return tuple(windows)
    for at in sorted(range(len(sizes)), key=sizes.__getitem__):
        pooled += round_up(sizes[at], ALIGNMENT)
        windows[at] = POOLED
        if pooled <= span and sum(windows) < available:
            return tuple(windows)
    message = (
        f"the tensors of {kernel.code.name} have {sum(sizes)} bytes, and this adapter gives a"
        f" kernel {available} bindings of {span}"
    )
    raise Refusal("device", message)


def binding_types(
    windows: Windows, is_written: Sequence[bool], profile: AdapterProfile, has_codebooks: bool
) -> list[str]:
    """The type of buffer that each of a kernel's bindings takes."""
    kinds = ["uniform"]
    for count, writes in zip(windows, is_written, strict=True):
        kinds += ["storage" if writes else "read-only-storage"] * count
    if POOLED in windows:
        kinds.append("storage")
    if has_codebooks:
        kinds.append("read-only-storage")
    if profile.caps_loops:  # for the flag that tells of a loop cut short
        kinds.append("storage")
    return kinds


class WgpuKernel:
    """A kernel's pipelines, which are compiled as its tensors come to need them.

    `is_written` has an entry for each tensor, and `write` gives the source for other bindings.
    """

    def __init__(
        self,
        context: WgpuContext,
        code: Emitted,
        is_written: Sequence[bool],
        write: Callable[[Windows], Emitted],
        *,
        binds_codebooks: bool,
    ) -> None:
        self.code, self.binds_codebooks = code, binds_codebooks
        self.is_written = [*is_written, True] if code.scratch_bytes else list(is_written)
        self._context, self._write = context, write
        self._pipelines: dict[Windows, Pipeline] = {}

    def pipeline(self, windows: Windows) -> Pipeline:
        if windows not in self._pipelines:
            is_plain = all(count == 1 for count in windows)
            code = self.code if is_plain else self._write(windows)
            self._pipelines[windows] = self._compile(code, windows)
        return self._pipelines[windows]

    def _compile(self, code: Emitted, windows: Windows) -> Pipeline:
        profile = self._context.adapter.profile
        kinds = binding_types(windows, self.is_written, profile, self.binds_codebooks)
        entries = [
            {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        with self._context.doing(f"compile {code.name}; please report this kernel") as device:
            module = device.create_shader_module(code=code.source)
            layout = device.create_bind_group_layout(entries=entries)
            handle = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": code.name},
            )
        return Pipeline(handle, layout)
