"""Calls built ES modules in Node, where Dawn is WebGPU."""

import base64
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.tools import installed, missing, tool

# Only `.ci/install --long` gets Dawn.
WEB_DEVICES = ["wasm", pytest.param("webgpu", marks=pytest.mark.long)]

_KINDS = {
    "Float64Array": "f8",
    "Float32Array": "f4",
    "BigInt64Array": "i8",
    "Int32Array": "i4",
    "Int16Array": "i2",
    "Int8Array": "i1",
    "BigUint64Array": "u8",
    "Uint32Array": "u4",
    "Uint16Array": "u2",
    "Uint8Array": "u1",
}


def _encoded(array):
    """An array as `{data, shape}`. A type that JavaScript lacks goes as its bits."""
    kinds = {np.dtype(code): kind for kind, code in _KINDS.items()}
    kind = kinds.get(array.dtype) or kinds[np.dtype(f"u{array.itemsize}")]
    data = {"kind": kind, "base64": base64.b64encode(array.tobytes()).decode()}
    return {"data": data, "shape": array.shape}


def _decoded(value):
    if value.keys() == {"kind", "base64"}:
        return np.frombuffer(base64.b64decode(value["base64"]), _KINDS[value["kind"]])
    return value["data"].reshape(value["shape"]) if value.keys() == {"data", "shape"} else value


def in_node(folder, code, **given):
    """The result of an async function's body, which sees `load`, `refusal` and what is `given`."""
    words = [tool("node"), Path(__file__).with_name("drive_module.mjs"), folder / "index.mjs"]
    env = dict(os.environ)
    if not (folder / "kernels.wasm").exists():
        # Dawn will not take Mesa's software driver, and Debian's Chromium has another.
        driver = next(Path("/usr/lib").glob("chromium/vk_swiftshader_icd.json"), None)
        env["VK_DRIVER_FILES"] = str(driver or missing("Chromium's SwiftShader"))
        words.append(installed("node_modules/webgpu/index.js", "npm's webgpu"))
    request = json.dumps({"code": code, "given": given}, default=_encoded)
    done = subprocess.run(
        words, input=request, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout, object_hook=_decoded)
