"""Partial sums: instances that may meet add to different copies of the tensor, or take turns.

The axes of the grid along which instances meet are cut into strips. One new instance runs a strip's
old ones in order, and adds to that strip's copy. A last launch sums the copies in a fixed tree.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cancho_gpu.accumulate.builder import BodyBuilder, PlanBuilder, extent_of, helper
from cancho_gpu.accumulate.copying import OpCopier, Replacement, add_exclusively, in_place
from cancho_gpu.accumulate.sites import Site
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.index import (
    Index,
    Var,
    cdiv,
    div,
    flatten,
    index,
    maximum,
    minimum,
    mod,
    product,
)

# These fix the order of sums, so they depend on the target alone, and never on a machine.
_CPU_INSTANCES, _GPU_INSTANCES = 128, 512  # enough to keep one busy
_CPU_BYTES, _GPU_BYTES = 16 << 20, 128 << 20  # for the copies
_ALWAYS_AFFORDABLE = 4  # copies, whatever their bytes
_MAX_COLOURS = 8

Sites = Mapping[ir.TensorParam, Sequence[Site]]
Replacements = Mapping[ir.TensorParam, Replacement]


def sums_as_gpu(function: ir.Function) -> bool:
    """Whether the kernel's sums take the order that suits a GPU, as all do in `strict`."""
    return function.target.is_gpu or function.target.is_strict


def launch_in_turns(plan: PlanBuilder, axes: Sequence[Var], replacements: Replacements) -> None:
    """Launches the kernel with some `axes` of its grid as loops."""
    function = plan.function
    body = BodyBuilder(function.span)
    copier = OpCopier(body, {}, replacements)
    with contextlib.ExitStack() as loops:
        for axis in axes:
            loops.enter_context(body.loop(copier.define(axis)))
        copier.copy(function.body.ops)
    plan.launch(body, [axis for axis in function.grid if axis not in axes], "", is_original=True)


def launch_with_partials(
    plan: PlanBuilder, sites: Sites, meeting: Sequence[Var], others: Replacements
) -> None:
    """Launches the kernel on copies of the tensors in `sites`, and then sums those.

    Instances meet only if they differ in no axis but those in `meeting`. `others` are the
    replacements for the stores to other tensors.
    """
    function = plan.function
    periods = _periods(sites, meeting)
    looped = [axis for axis in meeting if axis not in periods]
    kept = [axis for axis in function.grid if axis not in looped]
    turns = product(map(extent_of, looped))
    strips = _strip_count(function, sites, turns, product(map(extent_of, kept)))
    if strips == 1 and not periods:
        launch_in_turns(plan, looped, {**others, **dict.fromkeys(sites, in_place)})
        return
    strips = plan.size("strips", strips)
    width, turns = plan.size("strip_width", cdiv(turns, strips)), plan.size("turns", turns)
    copies = strips * math.prod(periods.values())
    partials = {
        t: plan.temp(f"{t.name}_partials", t.dtype.compute, copies, *t.shape) for t in sites
    }
    for temp in partials.values():
        plan.fill(temp, _zero(temp))

    strip = Var("strip", 0, strips - 1)
    colours = [mod(axis, period) for axis, period in periods.items()]
    copy = flatten([strip.index, *colours], [strips, *periods.values()])
    replacements = {t: functools.partial(_add_to_copy, temp, copy) for t, temp in partials.items()}
    body, start = BodyBuilder(function.span), strip.index * width
    turn = Var("turn", start, minimum(start + width, turns) - 1)
    with body.loop(turn), body.instance(turn, looped) as variables:
        OpCopier(body, variables, {**others, **replacements}).copy(function.body.ops)
    plan.launch(body, [strip, *kept], "", is_original=True)

    for tensor, temp in partials.items():
        summing = helper(
            "sum_partials",
            function.target,
            T=tensor.dtype,
            Sum=temp.dtype,
            zero=_zero(temp),
            width=64 if function.target.is_gpu else 256,
        )
        plan.call(summing, [temp, tensor], copies, product(tensor.shape))


def _zero(tensor: ir.TensorParam) -> float:
    """The number that changes no bit of what it is added to."""
    return -0.0 if tensor.dtype.is_float else 0.0


def _add_to_copy(
    partials: ir.TensorParam, copy: Index, copier: OpCopier, store: ir.CombiningStore
) -> None:
    window = copier.renamed(store.window)
    window = replace(
        window,
        tensor=partials,
        offsets=(copy, *window.offsets),
        extents=(1, *window.extents),
        limits=window.limits and (partials.shape[0], *window.limits),
        steps=window.steps and (1, *window.steps),
        indexed_axis=None if window.indexed_axis is None else window.indexed_axis + 1,
    )
    values, *indices = store.operands
    if values.dtype is not partials.dtype:
        values = copier.body.map("cast", partials.dtype, values)
    add_exclusively(copier.body, window, values, *indices)


def _strip_count(function: ir.Function, sites: Sites, turns: Index, parallel: Index) -> Index:
    """Enough strips to fill the device beside the `parallel` instances, if the copies are cheap."""
    is_gpu = sums_as_gpu(function)
    elements = sum((product(tensor.shape) for tensor in sites), index(0))
    copy_bytes = sum((product(t.shape) * t.dtype.compute.size for t in sites), index(0))
    each = (site.elements_per_instance(function.dyn) for group in sites.values() for site in group)
    added = turns * parallel * sum(each, index(0))
    wanted = cdiv(_GPU_INSTANCES if is_gpu else _CPU_INSTANCES, maximum(parallel, 1))
    affordable = div(_GPU_BYTES if is_gpu else _CPU_BYTES, maximum(copy_bytes, 1))
    count = minimum(minimum(wanted, turns), maximum(affordable, _ALWAYS_AFFORDABLE))
    if not is_gpu:  # clearing and summing the copies should take no longer than filling them
        count = minimum(count, cdiv(added, maximum(elements, 1)))
    return maximum(count, 1)


def _periods(sites: Sites, meeting: Sequence[Var]) -> dict[Var, int]:
    """The axes along which only near neighbours meet, as with a halo, and how near.

    Such an axis stays in the grid. Its instances take the copies in rotation, like colours.
    """
    periods: dict[Var, int] = {}
    for axis in meeting:
        period = max(_period(axis, [site.window for site in group]) for group in sites.values())
        if period * math.prod(periods.values()) <= _MAX_COLOURS:
            periods[axis] = period
    return periods


def _period(axis: Var, windows: Sequence[ir.Window]) -> int:
    """The steps along `axis` that move all the windows past all of them, or a large number."""
    period = _MAX_COLOURS + 1
    for dim in range(len(windows[0].offsets)):
        step = windows[0].offsets[dim].coefficient(axis)
        if step and all(window.offsets[dim].coefficient(axis) == step for window in windows):
            ranges = [
                ((w.offsets[dim] - axis.index * step).interval, w.reach[dim]) for w in windows
            ]
            start = min(low for (low, _), _ in ranges)
            stop = max(high + reach for (_, high), reach in ranges)
            period = min(period, -((start - stop) // abs(step)))
    return period
