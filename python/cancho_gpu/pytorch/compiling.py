"""A call of a `cg.jit` function, as `torch.compile` reads it.

Dynamo follows the bytecode of `call`, and puts `_call_by_handle` into its graph unread.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.jit import Jitted, by_handle

_NUMPY = (np.ndarray, np.generic)
_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def call(function: Jitted, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    leaves = _leaves((args, keywords))
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves)  # else results are NumPy's
    kinds = (torch.Tensor, int, float, str, *(_NUMPY if has_tensors else ()))
    if all(leaf is None or isinstance(leaf, kinds) for leaf in leaves):
        return _call_by_handle(function._handle, *_with_tensors((args, keywords)))
    return _call_between_graphs(function, args, keywords)


def _leaves(tree: Any) -> list[Any]:
    return list(torch.utils._pytree.tree_leaves(tree))


def _with_tensors(tree: Any) -> Any:
    """The tree with NumPy's arrays, such as a rate or a random key, as tensors of the graph."""
    return torch.utils._pytree.tree_map(
        lambda leaf: torch.as_tensor(leaf) if isinstance(leaf, _NUMPY) else leaf, tree
    )


@torch._dynamo.nonstrict_trace  # type: ignore[untyped-decorator]
def _call_by_handle(handle: str, args: Any, keywords: Any) -> Any:
    def compiled_in(leaf: Any) -> Any:
        """A symbolic number as its value, on which PyTorch then guards."""
        return _SYMBOLS[type(leaf)](leaf) if type(leaf) in _SYMBOLS else leaf

    args, keywords = trees.tree_map(compiled_in, (args, keywords))
    return by_handle[handle]._call(args, keywords)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="within a graph, a cg.jit function takes only tensors, numbers, strings and None"
)
def _call_between_graphs(function: Jitted, args: Any, keywords: Any) -> Any:
    return function._call(args, keywords)
