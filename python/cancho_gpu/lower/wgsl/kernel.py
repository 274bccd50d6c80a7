"""A whole kernel for WebGPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from cancho_gpu.ir.index import Var, minimum
from cancho_gpu.ir.loops import Call, Const, Local, Region, Return, Routine, Type, call
from cancho_gpu.ir.prune import prune
from cancho_gpu.ir.shader import ModuleVariable, Shader
from cancho_gpu.ir.tile import Function, Real, TilePick, walk
from cancho_gpu.ir.types import F32, I32, U32, U64
from cancho_gpu.lower.builder import Builder
from cancho_gpu.lower.functions import MathLibrary
from cancho_gpu.lower.simt.kernel import lower_simt, thread_count
from cancho_gpu.lower.wgsl.adapter import AdapterProfile
from cancho_gpu.lower.wgsl.addressing import Addressing
from cancho_gpu.lower.wgsl.bindings import Bindings
from cancho_gpu.lower.wgsl.codebooks import binds_codebooks
from cancho_gpu.lower.wgsl.library import wgsl_library
from cancho_gpu.lower.wgsl.scalars import Scalars
from cancho_gpu.lower.wgsl.words import WORD, WordStorage

_UNIFORM_BYTES = 16  # of workgroup memory, that the word of `of_first_thread` counts as


def lower_for_adapter(
    function: Function, profile: AdapterProfile, library: MathLibrary | None = None
) -> Routine:
    """The SIMT lowering, within an adapter's limits. `fast` has the form of `exact`."""
    return lower_simt(_fitted(function, profile), "exact", library or wgsl_library())


def legalize(
    function: Function, routine: Routine, profile: AdapterProfile, windows: Sequence[int] | None
) -> Shader:
    """The routine in WGSL's own types and bindings. `windows` is as `Bindings` takes it."""
    function = _fitted(function, profile)
    bindings = Bindings(routine, profile, windows)
    out = Builder()
    addressing = Addressing(out, bindings, function.target.wave)
    uniforms = [member for value in routine.dyn for member in _read_uniform(value, addressing)]
    _enter_grid(function, routine, addressing)
    addressing.block(routine.body)
    arrays = list(bindings.arrays)
    if binds_codebooks(function):
        arrays.append(bindings.codebooks)
    if profile.caps_loops:
        arrays.append(_report_capped_loops(out))
    body = Scalars(Builder()).nested(out.body)
    prune(body)
    sizes = routine.shared_bytes, routine.scratch_bytes
    return Shader(routine.name, routine.threads, uniforms + bindings.starts, arrays, body, *sizes)


def _read_uniform(value: Var | Real, addressing: Addressing) -> list[Local]:
    """Brings a run-time value into scope, and returns the members of binding 0 that hold it."""
    if isinstance(value, Var):
        member = Local(Type(I32), value.name)
        addressing.out.define(value, member)
        return [member]
    if value.dtype is F32:
        addressing.reals[value] = Local(Type(F32), value.name)
        return [addressing.reals[value]]
    if value.dtype.size == 8:
        words = [Local(WORD, f"{value.name}_{half}") for half in ("low", "high")]
        number = Call(Type(U64), "pair", tuple(words)).bitcast(value.dtype)
    else:
        words = [Local(WORD, value.name)]
        number = words[0].convert(value.dtype)
    addressing.reals[value] = addressing.out.variable(value.name, number)
    return words


def _fitted(function: Function, profile: AdapterProfile) -> Function:
    """The function with no more threads than a workgroup has, in waves that divide them."""
    threads = min(thread_count(function), profile.max_threads)
    wave = math.gcd(threads, profile.wave)
    picks_from_tiles = any(isinstance(op, TilePick) for op in walk(function.body))
    shared_bytes = profile.shared_bytes - (_UNIFORM_BYTES if picks_from_tiles else 0)
    return replace(
        function,
        target=replace(function.target, wave=wave, shared_bytes=shared_bytes),
        schedule=replace(function.schedule, threads=threads, warps=None),
    )


def _enter_grid(function: Function, routine: Routine, addressing: Addressing) -> None:
    """Finds this instance. They are numbered along x and then y, and all fit an i32."""
    out, indices = addressing.out, addressing.indices
    width, height = function.launch_grid
    instance = out.let("instance", Call(WORD, "instance", ()))
    with out.when(instance >= indices.narrow(width * height).convert(U32)):
        out.add(Return())
    across = indices.narrow(width).convert(U32)
    for name, var in routine.builtins.items():
        if name == "thread":
            value = Call(WORD, name, ())
        else:
            value = call("remainder" if name == "block_x" else "divide", instance, across)
        narrow = Var(var.name, 0, minimum(var.high, I32.highest - 1))
        addressing.substitutions[var] = out.define(narrow, value.convert(I32))


def _report_capped_loops(out: Builder) -> ModuleVariable:
    """Adds a check of whether the driver ended a loop early, and returns the flag that it sets.

    Once a thread has used up its iterations, every later loop runs once. So does this one.
    """
    capped = ModuleVariable("capped", U32, Region.TENSOR)
    with out.phase("tells the host if the driver ended a loop early"):
        rounds = out.variable("rounds", Const(WORD, 0))
        two = out.define(Var("two"), Call(Type(I32), "hidden_two", ()))
        with out.loop("i", two):
            out.assign(rounds, rounds + 1)
        with out.when(rounds < 2):
            WordStorage([capped]).store(out, Const(WORD, 0), Const(WORD, 1))
    return capped
