"""The arguments that `cg.jit` compiles in: their keys, and a warning if one keeps changing."""

from __future__ import annotations

import copyreg
import enum
import hashlib
import inspect
import logging
import numbers
import sys
import traceback
import types
import warnings
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cancho_gpu.arrays import trees
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.runtime.tensors.frameworks import is_torch
from cancho_gpu.runtime.tensors.tensor import Tensor

_ATOMS = (type(None), int, str, bytes, enum.Enum, np.dtype)
_CODE = (type, types.FunctionType, types.ModuleType, logging.Logger)
_RECORDINGS_BEFORE_WARNING = 8
_LENGTHS_BEFORE_WARNING = 32  # more than the layers of a network have
_PACKAGE = str(Path(__file__).parents[1])

# For each function's code: the values that one name has had with the same arrays' types, by hash.
# None once it has had its warning.
_values_seen: weakref.WeakKeyDictionary[types.CodeType, dict[int, set[int]] | None]
_values_seen = weakref.WeakKeyDictionary()


class _Same:
    """A key that equals only that of the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def layout_key(tree: Any) -> Hashable:
    """A tree without its leaves. It tells a list from a tuple, and one named tuple from another."""
    if not trees.is_branch(type(tree)):
        return None
    if isinstance(tree, tuple | list):
        return type(tree), *map(layout_key, tree)
    return dict, *((type(key), key, layout_key(part)) for key, part in tree.items())


def value_key(name: str, value: object) -> Hashable:
    """A snapshot of an argument, which equals another's only if their values are the same.

    An object's value is what `copy` would take from it. Code and our own objects go by identity.
    """
    try:
        return _snapshot(value, {})
    except RecursionError:
        raise Refusal("type", f"`{name}` is nested too deeply to be compiled in") from None
    except _NoValueError as error:
        message = f"`{name}` is compiled in, but the value of a {error} cannot be read or hashed"
        raise Refusal("type", message, notes=["help: pass what the function uses of it"]) from None


class _NoValueError(Exception):
    """Names a type whose objects can be neither copied nor hashed."""


def _snapshot(value: Any, seen: dict[int, tuple[int, object]]) -> Hashable:
    kind: type = type(value)
    if isinstance(value, _ATOMS):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # which tells -0 from 0, and NaN is equal to itself
    if isinstance(value, Tensor):  # each write gives it another task
        return _Same(value), _Same(value._storage.task)
    if isinstance(value, _CODE) or kind.__module__.startswith("cancho_gpu."):
        return _Same(value)
    if kind in (tuple, list):
        return kind, *(_snapshot(part, seen) for part in value)
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value  # holding it keeps its id from being used again
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _array_snapshot(value)
    if is_torch(value):
        return _Same(value), value.data_ptr(), None if value.is_inference() else value._version
    if kind is dict:
        return kind, _snapshot([*value.items()], seen)
    if isinstance(value, types.MethodType):
        return kind, _snapshot((value.__func__, value.__self__), seen)
    return _object_snapshot(value, seen)


def _array_snapshot(array: np.ndarray[Any, Any]) -> Hashable:
    owner = array.base if isinstance(array.base, np.ndarray) else array
    if not (array.flags.writeable or owner.flags.writeable):
        return _Same(array)
    digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
    return array.dtype, array.shape, digest


def _object_snapshot(value: Any, seen: dict[int, tuple[int, object]]) -> Hashable:
    kind: type = type(value)
    if kind is object:  # a sentinel
        return _Same(value)
    try:
        parts = copyreg.dispatch_table.get(kind, lambda x: x.__reduce_ex__(4))(value)
    except Exception:  # a lock or a file, say; each kind raises an error of its own
        if isinstance(value, Mapping):
            return kind, _snapshot([*value.items()], seen)
        if not isinstance(value, Hashable):
            raise _NoValueError(kind.__name__) from None
        return kind, value
    if isinstance(parts, str):  # the name of a global
        return _Same(value)
    contents = [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]
    return kind, _snapshot(contents, seen)


def note_recording(function: object, arrays: Hashable, static: Mapping[str, Hashable]) -> None:
    """Warns, once, of a function that is recorded again and again because a value changes.

    That is an argument, or a number that it closes over: a new `lambda` in a loop has the same
    code. `arrays` is the key of its arrays, and `static` has that of each parameter's other leaves.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    if code is None or (seen := _values_seen.setdefault(code, {})) is None:
        return
    static = {**_numbers_closed_over(function), **static}
    for name, key in static.items():
        (values := seen.setdefault(hash((arrays, name)), set())).add(hash(key))
        if len(values) == _RECORDINGS_BEFORE_WARNING:
            _values_seen[code] = None
            warnings.warn(
                f"`{code.co_name}` has been compiled {len(values)} times, for as many values of "
                f"`{name}`. Pass a number that changes as an array of rank 0: `np.float32(rate)`",
                stacklevel=_callers_level(),
            )
            return


def note_length(function: str, axis: str, lengths: set[int], length: int) -> None:
    """Adds to the `lengths` of an axis that a function was recorded for, and warns of many."""
    if length not in lengths:
        lengths.add(length)
        if len(lengths) == _LENGTHS_BEFORE_WARNING:
            warnings.warn(
                f"`{function}` has been compiled for {len(lengths)} lengths of `{axis}`. "
                f"Declare it as `{axis}?`, and one program serves them all",
                stacklevel=_callers_level(),
            )


def _numbers_closed_over(function: Any) -> dict[str, str]:
    found = {}
    for at, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # the variable has no value yet
            if isinstance(cell.cell_contents, numbers.Number):
                found[function.__code__.co_freevars[at]] = repr(cell.cell_contents)
    return found


def _callers_level() -> int:
    """The `stacklevel` of the innermost frame that is not ours."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = (n for n, f in enumerate(frames, 1) if not f.f_code.co_filename.startswith(_PACKAGE))
    return next(outside, 1)
