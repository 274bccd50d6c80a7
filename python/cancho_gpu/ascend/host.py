"""The functions that libascendcl calls, through `csrc/ascend/python/embedding.cpp`."""

from __future__ import annotations

import json
import os
from pathlib import Path

from cancho_gpu import _native
from cancho_gpu.ascend import operators  # noqa: F401 - it fills the table
from cancho_gpu.ascend._embedding import Recipe
from cancho_gpu.ascend.arguments import bound_arguments, parse_signature
from cancho_gpu.ascend.by_name import resolve_by_name
from cancho_gpu.ascend.failures import CallError, Cause, cause_of, message_of
from cancho_gpu.ascend.kinds import ParameterRole
from cancho_gpu.ascend.recipes import RecipeWriter
from cancho_gpu.ascend.table import OPERATORS
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.devices.registry import device_names, open_device

_opened: dict[str, Device] = {}


def _device_names() -> list[str]:
    """The devices by id: all of the kind that CANCHO_GPU_DEVICE names, or the one that it does."""
    chosen = os.environ.get("CANCHO_GPU_DEVICE") or None
    try:
        name = open_device(chosen).name
    except Refusal as refusal:
        raise CallError(Cause.NO_SUCH_DEVICE, message_of(refusal)) from refusal
    return [name] if ":" in (chosen or "") else device_names(name)


def device_count() -> int:
    return len(_device_names())


def open_by_id(device_id: int) -> tuple[str, _native.Device]:
    name = _device_names()[device_id]
    if name not in _opened:
        _opened[name] = open_device(name)
    return name, _opened[name].native


def run_time_parameters(name: str) -> int:
    """A bit for each parameter of an operator, set if its value is given at run time."""
    parameters = enumerate(OPERATORS[name].parameters)
    return sum(1 << at for at, each in parameters if each.kind.role is ParameterRole.NUMBER)


def compile_call(device: str, signature: str) -> Recipe:
    name, arguments, tensor_count = parse_signature(signature)
    entry, arguments = (OPERATORS[name], arguments) if name else resolve_by_name(arguments)
    writer = RecipeWriter(_opened[device], tensor_count)
    writer.add_call(entry, bound_arguments(entry, arguments))
    return writer.recipe


def ranks_in_table(path: str) -> int:
    """The count of ranks in a rank table: a JSON file with a `rank_id` for each, at any depth."""
    entries: list[dict[str, object]] = []
    try:
        json.loads(Path(path).read_bytes(), object_hook=entries.append)
    except (OSError, ValueError) as error:
        raise CallError(
            Cause.INVALID, f"the rank table `{path}` cannot be read: {error}"
        ) from error
    return sum("rank_id" in entry for entry in entries)


def described(error: BaseException) -> tuple[int, str]:
    """The cause and the message of an exception that one of these functions raised."""
    return cause_of(error), message_of(error).encode(errors="backslashreplace").decode()
