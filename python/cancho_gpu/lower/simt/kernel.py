"""The SIMT lowering's driver: a block's size, loops' pipelines, storage and code, and barriers."""

from __future__ import annotations

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir import tile as ir
from cancho_gpu.ir.loops import Routine
from cancho_gpu.ir.targets import MAX_THREADS
from cancho_gpu.ir.types import F64
from cancho_gpu.lower.functions import MathLibrary
from cancho_gpu.lower.long_products import join_products
from cancho_gpu.lower.simt.barriers import insert_barriers, restrict_barriers, unordered_tensors
from cancho_gpu.lower.simt.finish import finish
from cancho_gpu.lower.simt.generator import SimtGenerator
from cancho_gpu.lower.simt.pipelining import Pipelines, plan_pipelines
from cancho_gpu.lower.simt.placement import Placement
from cancho_gpu.lower.simt.product_loops import fold_addends, split_products
from cancho_gpu.lower.simt.scalar_math import scalar_library

_SCHEDULED_WARP = 32  # what a schedule's `warps` counts, on every target


def lower_simt(function: ir.Function, tier: str, library: MathLibrary | None = None) -> Routine:
    """Lowers a kernel for a GPU. `library` replaces the target's own scalar functions."""
    generator, routine = generate(function, tier, library)
    routine.resident_blocks = generator.resident_blocks()
    unordered = {generator.tensors[tensor] for tensor in unordered_tensors(generator.function)}
    insert_barriers(routine.body, unordered | generator.ring_memories)
    if routine.threads > generator.threads:  # a producer's are at none of them
        restrict_barriers(routine.body, generator.threads)
    finish(routine, function.target)
    return routine


def generate(
    function: ir.Function, tier: str, library: MathLibrary | None = None
) -> tuple[SimtGenerator, Routine]:
    """A kernel's code without its barriers, and the generator that knows where each tile is."""
    library = library or scalar_library(function.target.own_functions)
    threads = thread_count(function)
    _require_f64_support(function)
    generated = None
    if not function.target.is_strict:  # where each product stays the sum that was written
        function = join_products(function)
        pipelined = fold_addends(split_products(function, tier, threads), tier)
        pipelines = plan_pipelines(pipelined, tier, threads)
        if pipelines.of_loop:
            generated = _generate(pipelined, tier, library, threads, pipelines)
    generated = generated or _generate(function, tier, library, threads, Pipelines())
    assert generated
    return generated


def _generate(
    function: ir.Function, tier: str, library: MathLibrary, threads: int, pipelines: Pipelines
) -> tuple[SimtGenerator, Routine] | None:
    """A kernel's code, or None if it has pipelines, and with them too little shared memory.

    Whether a placement works shows only in its code, so the two alternate until it does.
    """
    placement = Placement(function, threads, pipelines.streamed | set(pipelines.resident))
    while True:
        generator = SimtGenerator(function, tier, library, threads, placement, pipelines)
        routine = generator.routine()
        if placement.revise_registers(generator.findings):
            continue
        if routine.shared_bytes <= placement.shared_limit:
            return generator, routine
        if pipelines.of_loop:
            return None
        placement.free_shared_memory(generator.findings)


def thread_count(function: ir.Function) -> int:
    """The threads in a block: the schedule's count, validated, or one that suits the tiles."""
    schedule, target = function.schedule, function.target
    ops = list(ir.walk(function.body))
    if schedule.threads is None:
        largest = max((tile.size for op in ops for tile in op.made), default=1)
        return next((count for count in (64, 128) if count * 8 >= largest), 256)
    if schedule.threads % target.wave or not 1 <= schedule.threads <= MAX_THREADS:
        message = (
            f"`threads` on {target.name} is a multiple of {target.wave} up to"
            f" {MAX_THREADS}, not {schedule.threads}"
        )
        raise Refusal("lowering", message, schedule.span)
    has_mma = any(isinstance(op, ir.MatMul) and len(op.args) == 3 for op in ops)
    if has_mma and schedule.warps:
        down, across = schedule.warps
        needed = _SCHEDULED_WARP * down * across
        if schedule.threads != needed:
            message = (
                f"`warps {down} {across}` needs {needed} threads for `mma`, not {schedule.threads}"
            )
            raise Refusal("lowering", message, schedule.span)
    return schedule.threads


def _require_f64_support(function: ir.Function) -> None:
    target = function.target
    tiles = [tile for op in ir.walk(function.body) for tile in op.made]
    values: list[ir.TensorParam | ir.Tile] = [*function.tensors, *tiles]
    for value in values:
        if value.dtype is F64 and not (target.has_f64 or target.has_software_f64):
            message = f'{target.name} has no f64, unless you ask for it with `f64="software"`'
            notes = [
                "help: give that to `compile` or `cg.jit`, or `--f64 software` to a command;"
                " it is exact, and slow"
            ]
            raise Refusal("lowering", message, value.span, notes=notes)
