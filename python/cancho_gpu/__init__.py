"""Write a kernel once in `.chx`; have it proved safe, and compiled for CPUs and GPUs."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cancho_gpu import fft, hlo, linalg, ops, random, spatial
    from cancho_gpu.arrays.array import Array
    from cancho_gpu.arrays.autodiff.transforms import grad, jvp, value_and_grad, vjp
    from cancho_gpu.arrays.derivatives import custom_vjp, stop_gradient
    from cancho_gpu.arrays.jit import jit
    from cancho_gpu.arrays.recorded import Recorded
    from cancho_gpu.diagnostics import Refusal
    from cancho_gpu.emit import Emitted
    from cancho_gpu.engine.model import Completion, Model
    from cancho_gpu.ir.packed_array import Packed
    from cancho_gpu.program import Kernel, Program, load, parse
    from cancho_gpu.runtime.devices.registry import devices
    from cancho_gpu.runtime.tensors.tensor import Tensor, asarray
    from cancho_gpu.scalar.operation import vectorize
    from cancho_gpu.text.replies import Delta
    from cancho_gpu.torch_ops import torch_op

__all__ = [
    "Array",
    "Completion",
    "Delta",
    "Emitted",
    "Kernel",
    "Model",
    "Packed",
    "Program",
    "Recorded",
    "Refusal",
    "Tensor",
    "asarray",
    "custom_vjp",
    "devices",
    "fft",
    "grad",
    "hlo",
    "jit",
    "jvp",
    "linalg",
    "load",
    "ops",
    "parse",
    "random",
    "spatial",
    "stop_gradient",
    "torch_op",
    "value_and_grad",
    "vectorize",
    "vjp",
]

# Imported on first use, so that checking a kernel loads neither the extension nor the model side.
_MODULES = {
    "Array": "arrays.array",
    "Recorded": "arrays.recorded",
    "jit": "arrays.jit",
    "Delta": "text.replies",
    "Emitted": "emit",
    "Packed": "ir.packed_array",
    "Refusal": "diagnostics",
    "devices": "runtime.devices.registry",
    "torch_op": "torch_ops",
    "vectorize": "scalar.operation",
    **dict.fromkeys(("grad", "jvp", "value_and_grad", "vjp"), "arrays.autodiff.transforms"),
    **dict.fromkeys(("custom_vjp", "stop_gradient"), "arrays.derivatives"),
    **dict.fromkeys(("Tensor", "asarray"), "runtime.tensors.tensor"),
    **dict.fromkeys(("Completion", "Model"), "engine.model"),
    **dict.fromkeys(("Kernel", "Program", "load", "parse"), "program"),
}


def load_ipython_extension(shell: object) -> None:
    """Adds the `%%chx` cell. IPython calls this for `%load_ext cancho_gpu`."""
    import_module(f"{__name__}.notebook").register(shell)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("fft", "hlo", "linalg", "ops", "random", "spatial"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
