"""The compiler's Python interface: a program, and a kernel made of it."""

from __future__ import annotations

import functools
import numbers
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cancho_gpu import frontend
from cancho_gpu.compiler import Template
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.frontend.infer_constants import wrong_count
from cancho_gpu.ir.packed import TENSOR_TYPES
from cancho_gpu.ir.targets import TARGETS, Target, require_math_tier, target_named
from cancho_gpu.ir.tile import Function
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.runtime.arguments import Arguments, as_list, as_size, one_or_tuple, settle_out

if TYPE_CHECKING:
    from cancho_gpu.emit import Emitted
    from cancho_gpu.launches import EmittedPlan
    from cancho_gpu.runtime.calls.compiled import Compiled
    from cancho_gpu.runtime.profiling.reports import CallProfile
    from cancho_gpu.runtime.tuning.search import Tuning

_RECENT_CALLS = 1024
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.ASCII | re.IGNORECASE)
# Integers that are kept whole, because a float might round them.
_LONG_INTEGER = re.compile(r"[-+]?(0x[0-9a-f]{1,16}|[1-9]\d{15,19})", re.ASCII | re.IGNORECASE)


class _DefaultName(str):
    """A parameter's default, which `is` tells from the same text that a caller gave."""


_CPU = _DefaultName("cpu")


def load(path: str | os.PathLike[str], *, entry: str | None = None) -> Program:
    """Reads and parses a `.chx` file. `entry` names an algo or plan, by default the last."""
    return _announced(Template(frontend.read_source(path), entry))


def parse(text: str, name: str = "<text>", *, entry: str | None = None) -> Program:
    """Parses `.chx` text. Refusals call it `name`, and its `use`s are relative to that."""
    if not isinstance(text, str):
        raise Refusal("usage", f"`parse` takes a str, not {type(text).__name__}")
    return _announced(Template(frontend.make_source(name, text), entry))


def parse_setting(word: str) -> tuple[str, float | str]:
    """A constant or a run-time value, as a command or a notebook's cell gives it: `name=value`."""
    name, _, value = word.partition("=")
    if name.isidentifier():
        if value in TENSOR_TYPES:
            return name, value
        if _LONG_INTEGER.fullmatch(value):
            return name, int(value, 0)
        if _NUMBER.fullmatch(value):
            return name, float(value)
    raise Refusal("usage", f"expected `name=value` with a number or an element type, not `{word}`")


def _announced(template: Template) -> Program:
    for message in template.warnings:
        warnings.warn(message, stacklevel=3)
    return Program(template)


class Program:
    """An algo or a plan of a `.chx` file, from `load` or `parse`."""

    def __init__(self, template: Template, tiles: Mapping[str, float] | None = None) -> None:
        self._template = template
        self._tiles = tiles or {}  # for the kernels that its calls make
        self._kernels: dict[object, Kernel] = {}  # by their constants
        self._compiled: dict[tuple[Kernel, str, str], Compiled] = {}  # and by device and tier
        self._recent: dict[object, Compiled] = {}  # by what a call shows

    @property
    def name(self) -> str:
        return self._template.algo.name.text

    def __deepcopy__(self, _: object) -> Program:
        return self  # as for any function

    def __repr__(self) -> str:
        algo = self._template.algo
        defaults = {each.name.text: f"={each.value.span.text}" for each in algo.defaults}
        constants = ", ".join(name.text + defaults.get(name.text, "") for name in algo.constants)
        typed = [(p.mode, f"{p.name.text}: {p.type.span.text}") for p in algo.params]
        shown = {dim.span.text for p in algo.params if p.mode != "out" for dim in p.type.dims}
        named = [
            f"{name}: {algo.dyn_types[name]}" if name in algo.dyn_types else name
            for name in self._template.dyn_names
            if name not in shown
        ]
        taken = [text for mode, text in typed if mode != "out"]
        if named:
            taken += ["*", *named]
        results = ", ".join(text for mode, text in typed if mode != "in")
        name = f"{self.name}[{constants}]" if constants else self.name
        return f"<Program {name}({', '.join(taken)}) -> ({results})>"

    def specialize(self, /, **constants: float | str | Mapping[str, float]) -> Kernel:
        """Fills in the constants, and checks the result for every target that has a schedule.

        `tiles={"b": 64}` replaces the values that the schedules give to tile names.
        """
        tiles = constants.get("tiles")
        if not isinstance(tiles, Mapping):  # a number is a constant that has this name
            return self._specialized(constants, {})
        del constants["tiles"]
        return self._specialized(constants, _checked_tiles(self._template, tiles))

    def _specialized(self, constants: Mapping[str, object], tiles: Mapping[str, float]) -> Kernel:
        template = self._template
        kernel = Kernel(template, template.constants(constants), tiles)
        checked = [kernel._entry(target) for target in template.targets or [TARGETS["cpu"]]]
        notices = (n for entry in checked for n in template.notices_for(entry, kernel._constants))
        for message in dict.fromkeys(notice.summary for notice in notices):
            warnings.warn(message, stacklevel=3)
        return kernel

    def __call__(self, /, *arrays: Any, out: Any = None, **named: float | str) -> Any:
        """Runs on the arrays' device, with the constants that their dtypes and shapes show.

        `named` gives the other constants and the run-time values. A kernel is compiled once for
        each set of constants.
        """
        if isinstance(out, numbers.Real | str):
            out, named = None, {**named, "out": out}
        for name in named:
            if name not in self._words:
                message = f"the program has no constant or run-time value `{name}`"
                raise Refusal("usage", message, notes=suggestion(name, sorted(self._words)))
        return self._call(arrays, out, named, "exact")

    @functools.cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._template.algo.name.span.source.text))

    def _call(self, arrays: Sequence[Any], out: Any, named: Mapping[str, Any], math: str) -> Any:
        from cancho_gpu.runtime.calls.array_specs import types_and_device

        template, dyn = self._template, self._template.dyn_names
        types, device = types_and_device([*arrays, *as_list(out)])
        values = {name: value for name, value in named.items() if name in dyn}
        given = template.constants({n: v for n, v in named.items() if n not in dyn})
        typed = template.algo.dyn_types
        sizes = {
            n: value for n, value in values.items() if isinstance(value, int) and n not in typed
        }
        key = (types, len(arrays), device, math, _identity(given), *sizes.items())
        if (compiled := self._recent.get(key)) is None:
            if len(arrays) != sum(param.mode != "out" for param in template.algo.params):
                raise wrong_count(template.algo, len(arrays))
            shown = types if len(types) == len(template.algo.params) else types[: len(arrays)]
            kernel = self._kernel(template.infer_constants(shown, given | values))
            if (kernel, device, math) not in self._compiled:
                self._compiled[kernel, device, math] = kernel.compile(device, math=math)
            if len(self._recent) >= _RECENT_CALLS:
                self._recent.clear()
            compiled = self._recent[key] = self._compiled[kernel, device, math]
        return compiled(*arrays, **({"out": out} | values))

    def _kernel(self, constants: Mapping[str, Any]) -> Kernel:
        key = _identity(constants)
        if key not in self._kernels:
            self._kernels.setdefault(key, self._specialized(constants, self._tiles))
        return self._kernels[key]


def _checked_tiles(template: Template, tiles: Mapping[str, object]) -> dict[str, float]:
    known = [name.text for algo in template._algos for name in algo.tile_names]
    checked = {}
    for name, value in tiles.items():
        if name not in known:
            message = f"`{template.algo.name.text}` has no tile name `{name}`"
            raise Refusal("usage", message, notes=suggestion(str(name), known))
        checked[name] = float(as_size(name, value))
    return checked


def _identity(constants: Mapping[str, frontend.Constant]) -> object:
    """A key for a set of constants. It holds their text, because 0.0 equals -0.0."""
    return frozenset((name, str(value)) for name, value in constants.items())


class Kernel:
    """A checked kernel or plan, from `Program.specialize`."""

    def __init__(
        self,
        template: Template,
        constants: Mapping[str, frontend.Constant],
        tiles: Mapping[str, float] | None = None,
    ) -> None:
        self._template = template
        self._constants = constants
        self._tiles = tiles or {}
        self._entries: dict[Target, Entry] = {}

    def __deepcopy__(self, _: object) -> Kernel:
        return self  # as for any function

    def __repr__(self) -> str:
        from cancho_gpu.launches import signature_text

        entry = self._entry((self._template.targets or [TARGETS["cpu"]])[0])
        return f"<Kernel {signature_text(entry, entry.tensors)}>"

    def _entry(self, target: Target) -> Entry:
        if target not in self._entries:
            self._entries[target] = self._template.checked(self._constants, target, self._tiles)
        return self._entries[target]

    def _function(self, target: Target) -> Function:
        """The tile IR of a kernel that is no plan."""
        function = self._entry(target)
        assert isinstance(function, Function)
        return function

    def emit(
        self, target: str, *, math: str = "exact", f64: str = "hardware"
    ) -> Emitted | EmittedPlan:
        """The source for `target`: an `EmittedPlan` for a plan, or for sums that take launches."""
        from cancho_gpu.launches import emit_entry

        configured = target_named(target).configured(math, f64)
        return emit_entry(self._entry_to_lower(configured, math), math)

    def _entry_to_lower(self, target: Target, math: str) -> Entry:
        """The entry, after a warning to the caller's caller if a tile is too large for a GPU."""
        from cancho_gpu.launches import spill_warnings

        entry = self._entry(target)
        for message in spill_warnings(entry, math):
            warnings.warn(message, stacklevel=3)
        return entry

    def interpret(self, /, *arrays: Any, out: Any = None, **values: float) -> Any:
        """Runs the kernel in NumPy, with the CPU's schedule. It is called as a compiled one is."""
        from cancho_gpu.interpret import interpret

        function = self._entry(TARGETS["cpu"])
        out = settle_out(function, out, values)
        call, checked = Arguments(function).bind(arrays, out, values)
        interpret(function, call.arrays, checked)
        return one_or_tuple(call.finish())

    def compile(
        self,
        device: str = "cpu",
        *,
        math: str = "exact",
        threads: int | None = None,
        weights: Mapping[str, Any] | None = None,
        tuned: bool = True,
        f64: str = "hardware",
    ) -> Compiled:
        """Compiles for a device, and returns the kernel as a function.

        `weights` maps `in` tensors that stay the same to their arrays. They are copied once, in
        the layout that is fastest there, and are left out of the calls. Schedules that `tune`
        has kept are used, unless `tuned` is false or `specialize` was given `tiles`.
        `f64="software"` lets a device that has no f64 compute it with integers.
        """
        from cancho_gpu.runtime.calls.compiled import Compiled
        from cancho_gpu.runtime.devices.registry import open_device
        from cancho_gpu.runtime.tuning.variants import apply_tuning

        require_math_tier(math)
        opened = open_device(device, threads)
        tuning = None
        if tuned and not self._tiles:
            tuning = functools.partial(apply_tuning, device=opened, math=math)
        function = self._entry_to_lower(opened.target.configured(math, f64), math)
        return Compiled(function, opened, math, {} if weights is None else weights, tuning)

    def profile(
        self,
        /,
        *arrays: Any,
        device: str | None = None,
        math: str = "exact",
        threads: int | None = None,
        weights: Mapping[str, Any] | None = None,
        tuned: bool = True,
        f64: str = "hardware",
        **values: float,
    ) -> CallProfile:
        """Compiles, and times each launch of a call, by default on its arrays' device.

        It runs on copies, so no array changes.
        """
        from cancho_gpu.runtime.calls.array_specs import named_device

        where = device or named_device(arrays)
        compiled = self.compile(
            where, math=math, threads=threads, weights=weights, tuned=tuned, f64=f64
        )
        return compiled._profile(arrays, values)

    def tune(
        self,
        /,
        *arrays: Any,
        device: str = _CPU,
        math: str = "exact",
        threads: int | None = None,
        weights: Mapping[str, Any] | None = None,
        seconds: float = 30,
        progress: bool = True,
        f64: str = "hardware",
        **values: float,
    ) -> Tuning:
        """Searches for a faster schedule for at most `seconds`, and keeps it for `compile`.

        `arrays` and `values` are those of a typical call, and do not change. Without arrays, they
        are made up. Tensors that are on a GPU choose that `device`, in place of the CPU.
        `progress` shows a bar if stderr is a terminal.
        """
        from cancho_gpu.runtime.calls.array_specs import named_device
        from cancho_gpu.runtime.calls.compiled import on_host, weight_arrays
        from cancho_gpu.runtime.devices.registry import open_device
        from cancho_gpu.runtime.tuning.budget import budget_of
        from cancho_gpu.runtime.tuning.plans import tune_entry

        require_math_tier(math)
        if self._tiles:
            message = "`tune` chooses the tiles, so it takes a kernel that was given no `tiles`"
            raise Refusal("usage", message)
        with budget_of(seconds, shows=progress) as budget:
            opened = open_device(named_device(arrays) if device is _CPU else device, threads)
            function = self._entry(opened.target.configured(math, f64))
            held = weight_arrays(function, {} if weights is None else weights)
            given = dict(held)
            if arrays:
                arguments = Arguments(function, dict.fromkeys(held, ()))
                given |= arguments.inputs([on_host(array) for array in arrays])
            tuning = tune_entry(function, opened, math, given, held, values, budget)
        if tuning.warning:
            warnings.warn(tuning.warning, stacklevel=2)
        return tuning
