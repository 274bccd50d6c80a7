"""`cg.jit`: a function that is recorded and compiled once for each kind of call."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

from cancho_gpu.arrays import trees
from cancho_gpu.arrays.array import Array, captured
from cancho_gpu.arrays.executable import Executable
from cancho_gpu.arrays.recorded import Recorded, require_settings
from cancho_gpu.arrays.static_arguments import layout_key, note_length, note_recording, value_key
from cancho_gpu.arrays.tracing import Argument, Axis, parsed_axes, placeholders, record
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.runtime.arguments import ArraySpec
from cancho_gpu.runtime.calls.array_specs import describe, device_of
from cancho_gpu.runtime.devices.registry import open_device
from cancho_gpu.runtime.profiling.reports import CallProfile
from cancho_gpu.runtime.tensors.frameworks import is_tracked

_KEPT = 256  # recordings of one function

P = ParamSpec("P")
T = TypeVar("T")


class _Options(NamedTuple):
    """The settings that `jit` was given."""

    device: str | None = None
    math: str = "exact"
    threads: int | None = None
    seconds: float | None = None
    f64: str = "hardware"
    donated: tuple[str, ...] = ()  # parameters


@overload
def jit(function: Callable[..., Any], /, **settings: Any) -> Jitted: ...


@overload
def jit(**settings: Any) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    device: str | None = None,
    math: str = "exact",
    threads: int | None = None,
    seconds: float | None = None,
    f64: str = "hardware",
    donate: str | Sequence[str] = (),
    axes: Mapping[str, str] | None = None,
    **named: str,
) -> Any:
    """Makes a function over arrays into fused kernels: `@cg.jit(x="batch? d", w="d")`.

    Keywords name the axes of the parameters, and `axes` those of any that is called like an option.
    A call may overwrite the arrays of the parameters in `donate`, and give them back as results.
    """
    require_settings(math, seconds, f64)
    declared = {name: parsed_axes(name, text) for name, text in {**(axes or {}), **named}.items()}
    if not isinstance(donate, str | list | tuple):
        raise Refusal("usage", f"`donate` takes the names of parameters, not {donate!r:.40}")
    donated = donate.replace(",", " ").split() if isinstance(donate, str) else map(str, donate)
    decorate = functools.partial(
        Jitted,
        declared=declared,
        options=_Options(device, math, threads, seconds, f64, (*donated,)),
    )
    return decorate if function is None else decorate(function)


# A graph of PyTorch's can hold a string, but not a function of ours.
by_handle: weakref.WeakValueDictionary[str, Jitted] = weakref.WeakValueDictionary()

OnArrays = Callable[[Sequence[Array]], Any]  # the user's function, with all else filled in


def _plain_program(
    name: str, arguments: Sequence[Argument], function: OnArrays, donated: tuple[int, ...]
) -> Recorded:
    return Recorded(record(name, arguments, lambda: function([x for _, x in arguments]), donated))


@functools.lru_cache(1024)
def _plain_axes(names: tuple[str, ...]) -> tuple[Axis, ...]:
    return tuple(map(Axis, names))


class Jitted:
    """A function under `cg.jit`. Its arrays are traced, and its other arguments are compiled in."""

    def __init__(
        self,
        function: Callable[..., Any],
        declared: Mapping[str, tuple[Axis, ...]],
        options: _Options,
    ) -> None:
        if not callable(function):
            raise Refusal("usage", f"`jit` takes a function, not {function!r:.40}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._declared, self._options = function, declared, options
        self._signature = inspect.signature(function)
        self._name = getattr(function, "__name__", "program")
        if unknown := {*declared, *options.donated} - self._signature.parameters.keys():
            name = min(unknown)
            message = f"`{self._name}` has no parameter `{name}`"
            raise Refusal("usage", message, notes=suggestion(name, self._signature.parameters))
        self._lengths = {axis.name: set[int]() for axes in declared.values() for axis in axes}
        self._dynamic = {
            axis.name for axes in declared.values() for axis in axes if axis.is_dynamic
        }
        self._recordings: dict[Hashable, Any] = {}
        self._latest: Recorded | None = None
        self._lock = threading.RLock()
        self._handle = uuid.uuid4().hex
        by_handle[self._handle] = self

    def __deepcopy__(self, _: object) -> Jitted:
        return self  # as for any function

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            import cancho_gpu.pytorch.compiling as compiling

            return compiling.call(self, args, keywords)
        return self._call(args, keywords)

    def _call(self, args: Any, keywords: Any) -> Any:
        if captured.get() is not None:  # it becomes part of the function that is being recorded
            return self._function(*args, **keywords)
        if "torch" in sys.modules and any(map(is_tracked, trees.leaves((args, keywords)))):
            import cancho_gpu.pytorch.autograd as autograd

            return autograd.call(self, args, keywords)
        executable, arrays, given = self._compiled(args, keywords)
        return executable._call(arrays, given)

    def __repr__(self) -> str:
        parameters = []
        for name, parameter in self._signature.parameters.items():
            if name in self._declared:
                axes = (f"{a.name}?" if a.is_dynamic else a.name for a in self._declared[name])
                parameters.append(f"{name}: [{' '.join(axes)}]")
            else:
                parameters.append(str(parameter.replace(annotation=parameter.empty)))
        return f"<jit {self._name}({', '.join(parameters)})>"

    def profile(self, *args: Any, **keywords: Any) -> CallProfile:
        """Times each launch of a call with these arguments."""
        executable, arrays, _ = self._compiled(args, keywords)
        return executable.profile(*arrays)

    def _compiled(
        self, args: Any, keywords: Any
    ) -> tuple[Executable, list[object], list[ArraySpec]]:
        program, arrays, given = self._recorded(args, keywords)
        return self._executable(program, arrays, given), arrays, given

    def _executable(
        self, program: Recorded, arrays: Sequence[object], given: Sequence[ArraySpec]
    ) -> Executable:
        name, math, threads, seconds, f64, _ = self._options
        device = device_of(arrays, given)
        if not device or threads or name not in (None, device.name):
            device = open_device(name or (device.name if device else "cpu"), threads)
        return program._on(device, math, seconds, f64)

    def record(self, *args: Any, **keywords: Any) -> Recorded:
        """The program for calls like this one. Nothing runs."""
        return self._recorded(args, keywords)[0]

    def chx(self, target: str = "cpu") -> list[str]:
        """The source of the latest call's kernels."""
        if not self._latest:
            raise Refusal("usage", f"`{self._name}` has no kernels before a call, or a `record`")
        return self._latest.chx(target, math=self._options.math)

    def _axes(self, name: str, given: ArraySpec) -> tuple[Axis, ...]:
        if name in self._declared:
            return self._declared[name]
        if given.axes is None and given.shape:
            notes = [
                f'help: name them with `@cg.jit({name}="a b")`, or `cg.asarray(x, axes="a b")`'
            ]
            raise Refusal("axis", f"the axes of `{name}` have no names", notes=notes)
        return _plain_axes(given.axes or ())

    def _recorded(self, args: Any, keywords: Any) -> tuple[Recorded, list[object], list[ArraySpec]]:
        self._latest, *_ = found = self._traced(args, keywords, _plain_program, describe)
        return found

    def _traced(
        self,
        args: Any,
        keywords: Any,
        trace: Callable[[str, Sequence[Argument], OnArrays, tuple[int, ...]], T],
        spec_of: Callable[[Any], ArraySpec | None],
    ) -> tuple[T, list[object], list[ArraySpec]]:
        """The program for a call, traced if it is new; and the call's arrays and their specs."""
        bound = self._signature.bind(*args, **keywords)
        types: list[Hashable] = [trace, layout_key(bound.arguments)]
        static: dict[str, list[Hashable]] = {}
        arrays, found, donated = list[object](), [], []
        for name, tree in bound.arguments.items():
            for number, leaf in enumerate(leaves := trees.leaves(tree)):
                if not isinstance(leaf, Array) and (given := spec_of(leaf)):
                    axes = self._axes(name, given)
                    lengths = zip(axes, given.shape, strict=False)
                    fixed = [int(n) for axis, n in lengths if axis.name not in self._dynamic]
                    types.append((name, number, given.dtype, axes, len(given.shape), *fixed))
                    donated += [len(arrays)] if name in self._options.donated else []
                    arrays.append(leaf)
                    found.append((f"{name}{number}" if len(leaves) > 1 else name, axes, given))
                elif self._declared.get(name) and leaf is not None:
                    raise Refusal("type", f"`{name}` must be an array, not {type(leaf).__name__}")
                else:
                    static.setdefault(name, []).append(value_key(name, leaf))
        values = {name: tuple(keys) for name, keys in static.items()}
        key = (*types, *values.values())

        def on_arrays(standing: Sequence[Array]) -> Any:
            remaining, ids = iter(standing), set(map(id, arrays))
            bound.arguments = trees.tree_map(
                lambda x: next(remaining) if id(x) in ids else x, bound.arguments
            )
            return self._function(*bound.args, **bound.kwargs)

        with self._lock:
            if (program := self._recordings.pop(key, None)) is None:
                program = trace(self._name, placeholders(found), on_arrays, tuple(donated))
                note_recording(self._function, tuple(types), values)
                self._note_lengths(found)
            self._recordings[key] = program
            if len(self._recordings) > _KEPT:
                del self._recordings[next(iter(self._recordings))]
        return program, arrays, [given for _, _, given in found]

    def _note_lengths(self, found: Sequence[tuple[str, Sequence[Axis], ArraySpec]]) -> None:
        for _, axes, given in found:
            for axis, length in zip(axes, given.shape, strict=True):
                if axis.name in self._lengths.keys() - self._dynamic:
                    note_length(self._name, axis.name, self._lengths[axis.name], int(length))


def operator(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function an operator: part of any trace, and outside one a program of its own."""
    own = Jitted(function, {}, _Options())

    @functools.wraps(function)
    def either(*args: P.args, **keywords: P.kwargs) -> T:
        result: T = own(*args, **keywords)
        return result

    return either
