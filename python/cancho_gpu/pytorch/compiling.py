"""A call of a `cg.jit` function, as `torch.compile` reads it.

Dynamo follows the bytecode of `call`, and puts `_call_by_handle` into its graph unread.
"""

from __future__ import annotations

from typing import Any

import torch

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.jit import Jitted, by_handle

_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def call(function: Jitted, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if _fits_a_graph((args, keywords)):
        return _call_by_handle(function._handle, args, keywords)
    return _call_between_graphs(function, args, keywords)


def _fits_a_graph(tree: Any) -> bool:
    if isinstance(tree, dict):
        return _fits_a_graph(list(tree.values()))
    if isinstance(tree, (tuple, list)):
        return all(_fits_a_graph(part) for part in tree)
    return tree is None or isinstance(tree, (torch.Tensor, int, float, str))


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
