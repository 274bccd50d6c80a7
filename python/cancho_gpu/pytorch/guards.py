"""Refuses the calls of an operator whose derivative PyTorch would silently drop."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.frontend import syntax as ast
from cancho_gpu.runtime.tensors.frameworks import has_tangent

_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMPS")


def guard(operator: Any, name: str, inputs: Sequence[ast.Param]) -> None:
    """Puts the checks before an operator's autograd kernels, where every call passes."""
    import torch

    written = [param.name.text for param in inputs if param.mode == "inout"]

    def checked(kernel: Any, keys: Any, *arguments: Any) -> Any:
        for param, x in zip(inputs, arguments, strict=False):
            if has_tangent(x):
                message = f"`{param.name.text}` has a tangent, but `{name}` has no forward mode"
                raise Refusal("derivative", message, notes=["help: use reverse mode, or `cg.jit`"])
            if written and x.requires_grad and torch.is_grad_enabled():
                message = (
                    f"`{param.name.text}` requires a gradient, which cannot pass through the "
                    f"`inout` tensor `{written[0]}` of `{name}`"
                )
                notes = ["help: call it under `torch.no_grad()`, or write to an `out` tensor"]
                raise Refusal("derivative", message, notes=notes)
        return kernel.call_boxed(keys, *arguments)

    for key in _AUTOGRAD_KEYS:
        kernel = torch.library.get_kernel(name, key)
        # The operator's own library, so that they go when it is defined again.
        operator._lib.impl(name, functools.partial(checked, kernel), key, with_keyset=True)
