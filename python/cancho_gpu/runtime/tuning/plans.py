"""Tunes the kernels of a plan in turn, each on the arrays that the launches before it leave."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import median

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Index, Var
from cancho_gpu.ir.tile import Function, Real, TensorParam
from cancho_gpu.ir.tile_plan import Entry, KernelCall, PlanFunction
from cancho_gpu.runtime.arguments import allocate
from cancho_gpu.runtime.devices.device import Device
from cancho_gpu.runtime.tuning import table
from cancho_gpu.runtime.tuning.budget import Budget, OutOfTimeError
from cancho_gpu.runtime.tuning.inputs import Arrays, checked_values, typical_arrays
from cancho_gpu.runtime.tuning.kernels import harness_for, is_tunable, nothing_to_tune, tune_kernel
from cancho_gpu.runtime.tuning.schedules import as_text, own_schedule
from cancho_gpu.runtime.tuning.search import NO_TIME, Tuning


def tune_entry(
    entry: Entry,
    device: Device,
    math: str,
    given: Arrays,
    weights: Collection[TensorParam],
    named: Mapping[str, object],
    budget: Budget,
) -> Tuning:
    """Tunes a kernel or a plan. The arguments are those of `tune_kernel`."""
    if math == "strict":
        message = "`strict` math has nothing to tune: its bits follow from the tile sizes"
        notes = ["help: every target takes those of the file's first schedule; choose them there"]
        raise Refusal("usage", message, notes=notes)
    if isinstance(entry, Function):
        return tune_kernel(entry, device, math, given, weights, named, budget)
    values = checked_values(entry, given, named)
    waiting = [call for call in entry.calls if is_tunable(call.function)]
    if not waiting:
        raise nothing_to_tune(entry, device)
    table.require_writable()
    launches = _Launches(entry, values, given, weights)
    found: dict[object, Tuning] = {}
    try:
        launches.rehearse(device, math, budget)
    except OutOfTimeError:
        schedules = (as_text(call.function, own_schedule(call.function)) for call in waiting)
        return Tuning("\n".join(dict.fromkeys(schedules)), 1, 0, {}, False, NO_TIME)

    # Each search gets a share of the time that is left, by the time that its kernel takes.
    seconds = launches.seconds
    total = sum(seconds.values())
    searches = {launches.identity(call): call for call in reversed(waiting)}
    shares = {key: seconds[key] + total / (4 * len(searches)) for key in searches}
    for key in sorted(searches, key=shares.__getitem__):
        call = searches[key]
        part = budget.part(budget.left * shares[key] / sum(shares.values()))
        del shares[key]
        arrays, held = launches.arrays[call], launches.weights(call)
        own_values = launches.values(call)
        found[key] = tune_kernel(call.function, device, math, arrays, held, own_values, part)
    tuned_seconds = sum(
        s / (found[key].speedup if key in found else 1) for key, s in seconds.items()
    )
    tunings = [found[key] for key in seconds if key in found]
    warnings = [
        f"for `{searches[key].function.span.text}`, {each.warning}"
        for key, each in found.items()
        if each.warning
    ]
    return Tuning(
        "\n".join(tuning.schedule for tuning in tunings),
        round(total / tuned_seconds, 3),
        sum(tuning.tried for tuning in tunings),
        {schedule: why for tuning in tunings for schedule, why in tuning.rejected.items()},
        all(tuning.is_complete for tuning in tunings),
        "; ".join(warnings) or None,
    )


class _Launches:
    """A plan's launches in one typical call: the arguments of each, and the time that it takes."""

    def __init__(
        self,
        plan: PlanFunction,
        values: Mapping[str, float],
        given: Arrays,
        weights: Collection[TensorParam],
    ) -> None:
        self._plan, self._values, self._given, self._weights = plan, values, given, weights
        self._sizes = {size: int(values[size.name]) for size in plan.dyn if isinstance(size, Var)}
        self.arrays: dict[KernelCall, Arrays] = {}
        self.seconds: dict[object, float] = defaultdict(float)  # by `identity`

    def values(self, call: KernelCall) -> dict[str, float]:
        values: dict[str, float] = {}
        for declared, value in zip(call.function.dyn, call.dyn, strict=True):
            if isinstance(value, Index):
                value = value.evaluate(self._sizes)
            values[declared.name] = self._values[value.name] if isinstance(value, Real) else value
        return values

    def weights(self, call: KernelCall) -> list[TensorParam]:
        pairs = zip(call.function.tensors, call.tensors, strict=True)
        return [own for own, given in pairs if given in self._weights]

    def identity(self, call: KernelCall) -> object:
        """What launches share if one search serves them all."""
        function, values = call.function, self.values(call)
        sizes = [values[size.name] for size in function.dyn if isinstance(size, Var)]
        held = [tensor.name for tensor in self.weights(call)]
        return function.span, str(function.constants), *sizes, *held

    def rehearse(self, device: Device, math: str, budget: Budget) -> None:
        """Runs the launches one by one."""
        memory = dict(typical_arrays(self._plan, self._given, self._values))
        for tensor in (*self._plan.tensors, *self._plan.temps):
            if not tensor.is_given:
                shape = tuple(dim.evaluate(self._sizes) for dim in tensor.shape)
                memory[tensor] = allocate(tensor, shape)
        for call in self._plan.calls:
            function = call.function
            pairs = list(zip(function.tensors, call.tensors, strict=True))
            arrays = self.arrays[call] = {own: memory[given] for own, given in pairs}
            harness = harness_for(function, device, arrays, self.weights(call), self.values(call))
            written = (given for own, given in pairs if own.is_written)
            memory.update(zip(written, harness.results(function, math, budget), strict=True))
            timer = harness.timer(function, math, budget)
            self.seconds[self.identity(call)] += median(timer() for _ in range(3))
