"""What `build` makes for each device: a bundle for the C API, or an ES module."""

from __future__ import annotations

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.runtime.bundles.compilers import aot_compiler
from cancho_gpu.runtime.bundles.web.back_ends import WEB_BACK_ENDS
from cancho_gpu.runtime.bundles.web.writer import WebModule
from cancho_gpu.runtime.bundles.writer import Bundle
from cancho_gpu.runtime.tuning.table import Warn, warn

AotBuilder = Bundle | WebModule


def aot_builder(
    device: str, isa: str | None, math: str, *, tuned: bool = True, report: Warn = warn
) -> AotBuilder:
    """An empty bundle or module. A module runs on others' machines, and so is never tuned."""
    if device not in WEB_BACK_ENDS:
        return Bundle(aot_compiler(device, isa), math, tuned=tuned, report=report)
    if isa is not None:
        raise Refusal("usage", f"a module for {device} runs anywhere, and so takes no `--isa`")
    return WebModule(WEB_BACK_ENDS[device](), math)
