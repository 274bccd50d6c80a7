"""The disk cache's place, and the part of it that spares a warm start the lowering."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from platformdirs.unix import Unix

from cancho_gpu import _native
from cancho_gpu.emit import Emitted
from cancho_gpu.ir.tile import Function

USER_FOLDERS = Unix("cancho-gpu")  # XDG's, on a Mac too

_COMPILER_PACKAGES = ("ir", "frontend", "accumulate", "check", "lower", "emit")


def cache_folder() -> Path:
    if chosen := os.environ.get("CANCHO_GPU_CACHE"):
        return Path(chosen).expanduser().absolute()
    return USER_FOLDERS.user_cache_path.absolute()


def disk_cache() -> _native.DiskCache:
    return _native.DiskCache(cache_folder())


@functools.cache
def compiler_version() -> str:
    """A digest of this compiler's own text."""
    digest, root = hashlib.sha256(), Path(__file__).parents[2]
    for package in _COMPILER_PACKAGES:
        for path in sorted((root / package).rglob("*.*")):
            if path.suffix != ".pyc":
                digest.update(path.read_bytes())
    return digest.hexdigest()


def emitted(
    cache: _native.DiskCache, function: Function, choices: object, emit: Callable[[], Emitted]
) -> Emitted:
    """The result of `emit`, cached. `choices` is all that it depends on besides the function."""
    constants = sorted(function.constants.items())
    options = (function.target.is_strict, function.target.has_software_f64, choices)
    parts = (compiler_version(), function.span.text, constants, function.schedule, options)
    # Kernels that are derived from one differ in their names, or in their temporaries.
    derivation = function.is_derived and [function.name, *(t.type for t in function.tensors)]
    key = ascii((*parts, derivation, function.span.source.full_text))
    if found := cache.find(key):
        fields = json.loads(found)
        return Emitted(**{**fields, "grid": tuple(fields["grid"])})
    code = emit()
    cache.keep(key, json.dumps(dataclasses.asdict(code)))
    return code
