"""Chooses how each tensor's sums are made deterministic, and builds the plan."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from cancho_gpu.accumulate.buckets import CACHE_LINE_ELEMENTS
from cancho_gpu.accumulate.builder import PlanBuilder
from cancho_gpu.accumulate.copying import OpCopier, Replacement, in_place
from cancho_gpu.accumulate.instances import instance_key, launch_sorted
from cancho_gpu.accumulate.logs import StoreLog, can_log
from cancho_gpu.accumulate.partials import launch_in_turns, launch_with_partials, sums_as_gpu
from cancho_gpu.accumulate.sites import Site, add_sites, is_only_added_to, picked_variables
from cancho_gpu.check.races import axes_that_meet
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import Var, product
from cancho_gpu.ir.tile_plan import PlanFunction
from cancho_gpu.ir.types import F64

_SMALL_TENSOR = 1 << 14  # elements, up to which copies cost less than a sort


def without_add_stores(
    function: ir.Function, math: str, threads: int | None = None
) -> PlanFunction | None:
    """A plan that does what the kernel does, or None if its stores can stay as they are.

    On a GPU, integers keep their atomics, and so do floats in `fast`. A CPU's atomics are slow, so
    there floats are always rewritten, and integers if partial sums suit them. A CPU's count of
    `threads`, if it is known, affects the plan's speed but no bit of its results. In `strict`, a
    CPU takes a GPU's plan. Software f64 has no atomics.
    """
    target, sites = function.target, add_sites(function)
    has_atomics = target.has_f64 or all(tensor.dtype is not F64 for tensor in sites)
    if (target.is_gpu and math == "fast" and has_atomics) or not sites:
        return None
    return _rewritten(function, threads)


@functools.lru_cache(1024)
def _rewritten(function: ir.Function, threads: int | None) -> PlanFunction | None:
    sums = _Sums(function)
    return sums.plan(threads) if sums.sites else None


class _Sums:
    """The `add` stores of one kernel that are to be rewritten."""

    def __init__(self, function: ir.Function) -> None:
        self._function = function
        self._picked = picked_variables(function)
        self.sites: dict[ir.TensorParam, list[Site]] = {}
        self._meeting: dict[ir.TensorParam, list[Var]] = {}  # only of tensors where any meet
        for tensor, sites in add_sites(function).items():
            if tensor.dtype.is_integer and sums_as_gpu(function):
                continue
            axes = axes_that_meet(function, tensor)
            suits_partials = is_only_added_to(function, sites) and not self._needs_sort(sites)
            if tensor.dtype.is_float or suits_partials or not axes:
                self.sites[tensor] = sites
                if axes:
                    self._meeting[tensor] = axes

    def plan(self, threads: int | None) -> PlanFunction:
        function, builder = self._function, PlanBuilder(self._function, threads)
        contended = {tensor: self.sites[tensor] for tensor in self._meeting}
        scattered = [tensor for tensor, sites in contended.items() if self._needs_sort(sites)]
        all_in_place = dict.fromkeys(self.sites, in_place)
        if not all(is_only_added_to(function, sites) for sites in contended.values()):
            # An instance may read or overwrite what it has added, so no sum can be put off.
            launch_in_turns(builder, self._axes(contended), all_in_place)
        elif scattered and (key := instance_key(function, contended, self._picked)):
            launch_sorted(builder, key, self._axes(contended), all_in_place)
        else:
            self._launch_with_sums_put_off(builder, scattered)
        return builder.plan

    def _launch_with_sums_put_off(
        self, builder: PlanBuilder, scattered: Iterable[ir.TensorParam]
    ) -> None:
        """Logs the stores to the `scattered` tensors if it can, and gives others partial sums."""
        logs: dict[ir.CombiningStore, StoreLog] = {}

        def record(copier: OpCopier, store: ir.CombiningStore) -> None:
            logs[store].record(copier)

        replacements: dict[ir.TensorParam, Replacement] = {
            tensor: in_place for tensor in self.sites if tensor not in self._meeting
        }
        for tensor in scattered:
            sites = self.sites[tensor]
            if all(can_log(self._function, site, self._picked) for site in sites):
                logs |= {s.store: StoreLog(builder, s, self._key_axis(s)) for s in sites}
                replacements[tensor] = record
        if rest := {t: sites for t, sites in self.sites.items() if t not in replacements}:
            launch_with_partials(builder, rest, self._axes(rest), replacements)
        else:
            launch_in_turns(builder, [], replacements)
        for number, log in enumerate(logs.values()):
            log.replay(number)

    def _axes(self, tensors: Collection[ir.TensorParam]) -> list[Var]:
        """The axes of the grid along which instances meet in any of `tensors`."""
        return [a for a in self._function.grid if any(a in self._meeting[t] for t in tensors)]

    def _key_axis(self, site: Site) -> int:
        return next(iter(site.picked_axes(self._picked)), 0)

    def _needs_sort(self, sites: Sequence[Site]) -> bool:
        """Whether the stores are scattered over a tensor that is too large to have many copies."""
        scattered = [site for site in sites if site.picked_axes(self._picked)]
        if not scattered or product(sites[0].window.tensor.shape).interval[1] <= _SMALL_TENSOR:
            return False
        if sums_as_gpu(self._function):
            return True
        # A CPU adds a few elements in less time than it takes to sort their key.
        widest = max(site.elements_per_key(self._key_axis(site)) for site in scattered)
        return widest >= CACHE_LINE_ELEMENTS
