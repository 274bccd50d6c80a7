"""The one way from `.chx` text to a checked function. Users' kernels and ours both take it.

    text ── parse ─▶ Template ── choose a schedule ── elaborate ── check ─▶ Function (tile IR)

`emit` goes on from there, through the loop IR to a target's source. docs/architecture.md follows
one kernel all the way.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cancho_gpu import frontend
from cancho_gpu.check import check, check_plan
from cancho_gpu.diagnostics import Edit, Fix, Notice, Refusal, Source, Span, suggestion
from cancho_gpu.frontend import Constant, Module, notices
from cancho_gpu.frontend.broadcasts import crossed_broadcasts
from cancho_gpu.frontend.infer_constants import ArrayType, infer
from cancho_gpu.frontend.launches import elaborate_plan, launched
from cancho_gpu.frontend.modules import Definition, Reader
from cancho_gpu.ir.packed import TENSOR_TYPES
from cancho_gpu.ir.targets import TARGETS, Schedule, Target
from cancho_gpu.ir.tile import Function
from cancho_gpu.ir.tile_plan import PlanFunction
from cancho_gpu.ir.types import DType


class Template:
    """An algo or a plan of a parsed file, whose constants and target are still open.

    `entry` names it, and is by default the file's last. `read` reads the files that this one uses.
    """

    def __init__(
        self, source: Source | Module, entry: str | None = None, read: Reader | None = None
    ) -> None:
        self.module = source if isinstance(source, Module) else frontend.load_module(source, read)
        self.entries = list(self.module.entries)
        self.used = self.module.source.used
        self._definition = _entry(self.module, entry)
        self.algo = self._definition.node
        self.dyn_names = [size.name.text for size in self.algo.dyn]
        self._schedules = {s.target: s for s in self.algo.schedules if s.target in TARGETS}
        self._launched = launched(self._definition) if self.algo.is_plan else []
        self._algos = [self.algo, *(each.node for each in dict.fromkeys(self._launched))]
        scheduled = {schedule.target for algo in self._algos for schedule in algo.schedules}
        self.targets = [target for name, target in TARGETS.items() if name in scheduled]

    @functools.cached_property
    def notices(self) -> list[Notice]:
        """The warnings that the text alone shows."""
        found = [notice for algo in self._algos for notice in notices.ignored_schedules(algo)]
        found += [
            notice for fn in self.module.tree.functions for notice in notices.hidden_names(fn)
        ]
        found += [notice for algo in self._algos for notice in notices.hidden_names(algo)]
        return [*found, *notices.unused_declarations(self.algo, self._algos[1:])]

    @property
    def warnings(self) -> list[str]:
        return [notice.summary for notice in self.notices]

    def notices_for(
        self, checked: Function | PlanFunction, given: Mapping[str, Constant]
    ) -> list[Notice]:
        """The warnings on one specialisation, for which a caller has `given` constants."""
        if isinstance(checked, Function):
            found = list(notices.ignored_values(self.algo, given, checked.schedule))
            found += crossed_broadcasts(self.algo, checked)
        else:
            found = list(notices.ignored_values(self.algo, given, None))
            for algo, call in zip(self._launched, checked.calls, strict=True):
                found += crossed_broadcasts(algo.node, call.function)
        return list({notice.summary: notice for notice in found}.values())

    def checked(
        self,
        constants: Mapping[str, Constant],
        target: Target,
        tiles: Mapping[str, float] | None = None,
    ) -> Function | PlanFunction:
        """The checked kernel or plan. A plan's `tiles` go to each algo that has such a name."""
        if not self.algo.is_plan:
            return self.function(constants, target, tiles)

        built: dict[object, Function] = {}  # a plan may launch one kernel many times

        def kernel(
            algo: Definition[frontend.Algo], known: dict[str, Constant], set_tiles: dict[str, float]
        ) -> Function:
            names = {name.text for name in algo.node.tile_names}
            chosen = {name: size for name, size in (tiles or {}).items() if name in names}
            key = (algo.node.name.span, repr(known), repr(set_tiles))
            if key not in built:
                template = Template(algo.module, algo.node.name.text)
                built[key] = template.function(known, target, set_tiles | chosen)
            return built[key]

        plan = elaborate_plan(self._definition, constants, target, kernel)
        check_plan(plan)
        return plan

    def function(
        self,
        constants: Mapping[str, Constant],
        target: Target,
        tiles: Mapping[str, float] | None = None,
    ) -> Function:
        """The checked kernel for `target`. `tiles` replace the tile sizes of its schedule.

        A target takes its own schedule, else that of the nearest GPU that has one, else the tile
        sizes of the file's first. Those decide the order of sums, so in `strict` all take them.
        """

        if self.algo.is_plan:
            message = f"`{self.algo.name.text}` is a plan, and one kernel is needed here"
            raise Refusal("usage", message, self.algo.name.span)

        def with_tiles(schedule: Schedule) -> Schedule:
            if target.is_strict:
                first = self._first_schedule(target)
                schedule = replace(schedule, tiles=first.tiles, chunk=first.chunk)
            return replace(schedule, tiles={**schedule.tiles, **(tiles or {})})

        if target.name in self._schedules:
            return self.scheduled(constants, target, with_tiles(self._schedules[target.name]))
        last_resort = with_tiles(self._first_schedule(target))
        for lender in target.fallbacks:
            if lender in self._schedules:
                borrowed = with_tiles(self._schedules[lender].lent_to(target))
                with contextlib.suppress(Refusal):
                    function = self.scheduled(constants, target, borrowed)
                    if self._can_stand_in(function, last_resort):
                        return function
        return self.scheduled(constants, target, last_resort)

    def scheduled(
        self, constants: Mapping[str, Constant], target: Target, schedule: Schedule
    ) -> Function:
        """The checked kernel under one schedule. These are the stages that follow parsing."""
        function = frontend.elaborate(self._definition, constants, target, schedule)
        check(function)
        return function

    def _first_schedule(self, target: Target) -> Schedule:
        """The tile sizes of the file's first schedule, with the rest left to the lowering."""
        if self.algo.schedules:
            first = self.algo.schedules[0]
            return Schedule(target.name, first.span, first.tiles, chunk=first.chunk)
        if self.algo.tile_names:
            raise self.no_schedule()
        return Schedule(target.name, self.algo.name.span)

    def _can_stand_in(self, function: Function, usual: Schedule) -> bool:
        """Whether a borrowed schedule can be launched, and takes the calls that `usual` would."""
        from cancho_gpu.lower.simt.kernel import thread_count

        thread_count(function)  # refuses `threads` or `warps` that the target cannot have
        if function.schedule.tiles == usual.tiles:
            return True
        other = frontend.elaborate(self._definition, function.constants, function.target, usual)
        preconditions = {other.in_terms_of(function, each.slack) for each in other.preconditions}
        is_no_stricter = all(each.slack in preconditions for each in function.preconditions)
        return is_no_stricter and _changed_tensor(other, function) is None

    def no_schedule(self) -> Refusal:
        algo = self._algos[-1]  # a plan's schedules are those of its algos
        name = algo.name
        keys = "".join(f", {tile.text} 1" for tile in algo.tile_names)
        source = name.span.source
        end = Span(source, 0, len(source.text.rstrip())).after
        added = f"\n\nschedule {name.text} for nvidia-ada {{ threads 128{keys} }}"
        message = f"`{name.text}` has no schedule for a known target"
        return Refusal("no-schedule", message, name.span, fix=Fix("add one", [Edit(end, added)]))

    def constants(self, given: Mapping[str, object]) -> dict[str, Constant]:
        """A caller's numbers and types' names, as constants."""
        for name in given:
            if name in self.dyn_names:
                raise Refusal("usage", f"`{name}` is a run-time value: give it in the call instead")
        return {name: _constant(name, value) for name, value in given.items()}

    def infer_constants(
        self, arrays: Sequence[ArrayType], given: Mapping[str, object]
    ) -> dict[str, Constant]:
        """The constants that are `given`, and those that the arrays' dtypes and shapes show.

        `arrays` are the `in` and `inout` tensors in declared order, and then all or none of the
        `out` ones. An extent of None is unknown. `given` may have run-time values too.
        """
        dyn = self.dyn_names
        constants = self.constants({n: v for n, v in given.items() if n not in dyn})
        sizes = {
            n: int(v) for n, v in given.items() if n in dyn and isinstance(v, numbers.Integral)
        }
        return infer(self.algo, arrays, constants, sizes)


def _entry(module: Module, name: str | None) -> Definition[frontend.Algo]:
    """The algo or plan that is named, or else the file's last."""
    entries = module.entries
    if name is None and entries.own:
        return list(entries.own.values())[-1]
    if isinstance(name, str) and (found := entries.find(name)):
        return found
    notes = [f"note: it has {', '.join(entries)}"] if list(entries) else []
    missing = "of its own" if name is None else f"named {name!r:.80}"
    raise Refusal("usage", f"{module.source.name} has no algo or plan {missing}", notes=notes)


@functools.cache
def builtin(path: Path) -> Template:
    """One of the package's own `.chx` files, which is read once."""
    return Template(frontend.read_source(path))


@functools.lru_cache(64)
def template_of(source: Source, entry: str | None = None) -> Template:
    """The template behind a function, whose `span` has the `source` and spells the `entry`."""
    return Template(source, entry)


def rescheduled(function: Function, schedule: Schedule) -> Function:
    """The same kernel under `schedule`, if it passes the checker and takes the same tensors."""
    template = template_of(function.span.source, function.span.text)
    other = template.scheduled(function.constants, function.target, schedule)
    if (at := _changed_tensor(function, other)) is not None:
        old, new = function.tensors[at], other.tensors[at]
        raise Refusal("shape", f"`{old.name}` would be {new.type}, not {old.type}")
    return other


def _changed_tensor(old: Function, new: Function) -> int | None:
    """The position of the first tensor whose shape differs between two schedules of a kernel."""
    for at, (before, after) in enumerate(zip(old.tensors, new.tensors, strict=True)):
        if tuple(old.in_terms_of(new, dim) for dim in before.shape) != after.shape:
            return at
    return None


def _constant(name: str, value: object) -> Constant:
    if isinstance(value, DType):
        return value
    if isinstance(value, str) and value in TENSOR_TYPES:
        return TENSOR_TYPES[value]
    with contextlib.suppress(OverflowError):
        if isinstance(value, numbers.Real) and value == value:
            return float(value)
    message = f"the constant `{name}` must be a number or an element type's name, not {value!r:.40}"
    raise Refusal("usage", message, notes=suggestion(str(value), TENSOR_TYPES))
