"""Pytrees: tuples, lists and dicts within each other, and their leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# Whether values of a type have parts. Asking `Mapping` of each leaf would be slow.
is_branch: Callable[[type], bool] = functools.lru_cache(1024)(
    lambda kind: issubclass(kind, Mapping | tuple | list)
)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with `function` applied to each leaf."""
    if not is_branch(type(tree)):
        return function(tree)
    if not isinstance(tree, tuple | list):
        return {key: tree_map(function, value) for key, value in tree.items()}
    parts = [tree_map(function, part) for part in tree]
    return getattr(tree, "_make", type(tree))(parts)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def unflatten_tree(tree: Any, values: Iterable[Any]) -> Any:
    """A tree with the structure of `tree`, and `values` as its leaves."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), tree)


def structure(tree: Any) -> Any:
    """The structure of a tree without its leaves, as a value that can be compared and hashed."""
    if isinstance(tree, Mapping):
        return dict, *((key, structure(value)) for key, value in tree.items())
    return (list, *map(structure, tree)) if isinstance(tree, tuple | list) else None
