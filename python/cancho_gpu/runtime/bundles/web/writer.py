"""Writes an ES module: the scripts in `js`, and a manifest of the plans that they run.

All that comes from a user's files is in that manifest, as JSON, and so stays text.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cancho_gpu import _native
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.emit import Emitted
from cancho_gpu.ir.tile import TensorParam
from cancho_gpu.lower.wgsl.codebooks import codebook_words
from cancho_gpu.runtime.bundles.folder import MODULE_MAGIC, drafted
from cancho_gpu.runtime.bundles.web.back_ends import Json, WebBackEnd
from cancho_gpu.runtime.bundles.web.declarations import declarations
from cancho_gpu.runtime.bundles.web.plans import PlanEntry, RaiseSite, with_own_record
from cancho_gpu.runtime.devices.formulas import signature
from cancho_gpu.runtime.plans import (
    CodeKey,
    PlanSpec,
    Temporary,
    compile_each,
)

_SCRIPTS = Path(__file__).with_name("js")


class WebModule:
    """An ES module in the making: it collects plans, and then compiles and writes them."""

    def __init__(self, back_end: WebBackEnd, math: str) -> None:
        self._back_end, self.device, self.math = back_end, back_end.device, math
        self._buffers: dict[_native.Buffer, int] = {}
        self._kernels: dict[CodeKey, int] = {}
        self._specs: dict[str, PlanSpec] = {}
        self._plans: list[Json] = []

    def add_plan(self, name: str, spec: PlanSpec, raises: Sequence[RaiseSite] = ()) -> None:
        """Adds a plan, which is the member `name` of what `load` gives."""
        if name == "then":
            message = "JavaScript takes an object with a `then` for a promise; rename that plan"
            raise Refusal("usage", message)
        if raises:
            spec = with_own_record(spec)
        names = [tensor.name for tensor in spec.tensors]
        if twice := next((each for each in names if names.count(each) > 1), None):
            raise Refusal("usage", f"two tensors of `{name}` would both be called `{twice}`")
        arrays: list[TensorParam | Temporary] = [*spec.tensors, *spec.temporaries]
        self.device.require_room(
            (t.name, t.dtype, tuple(max(0, dim.interval[0]) for dim in t.shape)) for t in arrays
        )
        self._specs[name] = spec
        entry = PlanEntry(
            spec.without_add_stores(self.math), self.device, self._kernels, self._buffers
        )
        self._plans.append({"name": name, **entry.as_json(raises)})

    def write(self, folder: Path) -> None:
        """Compiles the kernels and writes the folder, which appears whole or not at all."""
        codes = compile_each(self._code, self._kernels)
        kernels = [self._kernel(key, code) for key, code in codes.items()]
        weights = bytearray()
        manifest: Json = {"plans": self._plans, "kernels": kernels, **self._back_end.facts}
        manifest["buffers"] = [_stored(_contents(buffer), weights) for buffer in self._buffers]
        if any(kernel.get("bindsCodebooks") for kernel in kernels):
            manifest["codebooks"] = _stored(codebook_words().tobytes(), weights)
        sources = [code.source for code in codes.values()]
        digest = hashlib.sha256(json.dumps([manifest, sources]).encode() + weights).hexdigest()
        manifest |= {"digest": digest, "weightBytes": len(weights)}

        files = self._back_end.files(list(codes.values()), digest.encode(), bytes(weights))
        files["index.mjs"] = self._script(manifest).encode()
        files["index.d.mts"] = declarations(self._specs).encode()
        with drafted(folder) as draft:
            for name, contents in files.items():
                (draft / name).write_bytes(contents)

    def _code(self, key: CodeKey) -> Emitted:
        return self.device.code(key.function, self.math, dict(key.layouts))

    def _script(self, manifest: Json) -> str:
        names = ("calls.mjs", "arguments.mjs", self._back_end.script)
        scripts = [(_SCRIPTS / name).read_text("utf-8") for name in names]
        title = f"{MODULE_MAGIC.decode()}for {self.device.name}, in {self.math} math.\n"
        return "\n".join([title, *scripts, f"const MANIFEST = {json.dumps(manifest)};\n"])

    def _kernel(self, key: CodeKey, code: Emitted) -> Json:
        called = signature(key.function, code, dict(key.layouts))
        return {
            "name": code.name,
            "grid": [str(extent) for extent in called.grid],
            "scratchBytes": code.scratch_bytes,
            "arguments": [
                {"name": each.name, "bytes": str(each.bytes), "isWritten": each.is_written}
                for each in called.arguments
            ],
            "preconditions": [
                {"text": p.text, "slack": str(p.slack)} for p in called.preconditions
            ],
            **self._back_end.describe(self._kernels[key], key.function, code),
        }


def _contents(buffer: _native.Buffer) -> bytes:
    buffer.read(0, contents := np.empty(buffer.size, np.uint8))
    return contents.tobytes()


def _stored(contents: bytes, weights: bytearray) -> Json:
    """Appends a buffer's contents to the `weights` unless they are zeros, and says where."""
    if contents.count(0) == len(contents):
        return {"bytes": len(contents), "start": None}
    weights += contents
    return {"bytes": len(contents), "start": len(weights) - len(contents)}
