"""Plans: lists of launches, which are recorded once and then replayed by one native call.

A model's step, an array program and a single kernel's call are each a `PlanSpec`. A spec is loaded
on a device here, or written to a bundle by `bundles.writer`; `tuning.variants` is a pass over it.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from cancho_gpu import _native
from cancho_gpu.accumulate import without_add_stores
from cancho_gpu.diagnostics import Refusal, listed
from cancho_gpu.ir.index import Index, IndexLike, Var, index, product
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.tile import Function, Precondition, Real, TensorParam
from cancho_gpu.ir.tile_plan import Entry, KernelCall, PlanFunction
from cancho_gpu.ir.types import DType, HostArray
from cancho_gpu.launches import calls_with_clearing, row_reader
from cancho_gpu.lower.layouts import Interleaved
from cancho_gpu.runtime.arguments import encoded
from cancho_gpu.runtime.devices.cpu import Cpu
from cancho_gpu.runtime.devices.device import Device, DeviceArray
from cancho_gpu.runtime.devices.formulas import HighWord, formula, words_of
from cancho_gpu.runtime.regions import (
    Counted,
    Flagged,
    Outline,
    Region,
    flattened,
    outline_of,
    stretches,
)

T = TypeVar("T")

_SECONDS_BETWEEN_PAUSES = 0.05

Parameter = Var | Real  # a run-time value of a plan: a size, or another number
Value = IndexLike | Real | float  # a launch's run-time value: a number, or over the parameters


@dataclass(frozen=True, eq=False)
class Temporary:
    """A buffer that lives for one run of a plan, and holds anything when the run starts."""

    name: str
    dtype: DType
    shape: tuple[Index, ...]  # over the plan's parameters

    @functools.cached_property
    def bytes(self) -> Index:
        return product(self.shape) * self.dtype.size


# A launch's tensor: the plan's own array, a temporary, or a position among its caller's tensors.
PlanOperand = DeviceArray | Temporary | int


class CodeKey(NamedTuple):
    """All that a launch's code depends on, besides the device and the math tier."""

    function: Function
    layouts: tuple[tuple[str, Interleaved], ...]  # of the tensors that are not row-major


@dataclass(frozen=True)
class Launch:
    """One kernel on its operands."""

    function: Function
    operands: Sequence[PlanOperand]  # for each tensor, in declared order
    values: Mapping[str, Value] = field(default_factory=dict)  # by their names
    guard: Index | None = None  # over the parameters: where it is negative, the launch is skipped
    tuning_note: str = ""  # which tuned schedule `function` has, if it has one
    is_pinned: bool = False  # its caller chose its tiles, so no tuned schedule may replace them
    device: Device | None = None  # in a split model's step, where it runs if not on the first
    regions: tuple[Region, ...] = ()  # the loops and branches that it is in, outermost first

    def __post_init__(self) -> None:
        for tensor, operand in zip(self.function.tensors, self.operands, strict=True):
            if isinstance(operand, DeviceArray) and operand.dtype is not tensor.dtype:
                message = f"`{tensor.name}` is {tensor.type}, but its buffer holds {operand.dtype}"
                raise Refusal("type", message)

    @property
    def sizes(self) -> dict[Var, Index]:
        """The kernel's run-time sizes, in terms of the plan's parameters."""
        return _sizes(self.function, self.values)

    @property
    def arrays(self) -> list[DeviceArray]:
        """The operands of a launch that takes none from the plan's caller."""
        arrays = [operand for operand in self.operands if isinstance(operand, DeviceArray)]
        assert len(arrays) == len(self.operands)
        return arrays

    def sizes_at(self, parameters: Mapping[Var, int]) -> dict[str, int]:
        """The kernel's run-time sizes by their names, in one run of the plan."""
        return {size.name: value.evaluate(parameters) for size, value in self.sizes.items()}

    def code_key(self, device: Device) -> CodeKey:
        layouts = []
        for tensor, operand in zip(self.function.tensors, self.operands, strict=True):
            layout = None
            if isinstance(operand, DeviceArray):
                layout = operand.layout
            elif isinstance(tensor.dtype, PackedType):  # these have one layout on each device
                layout = device.weight_layout(tensor.dtype, ())
            if layout:
                layouts.append((tensor.name, layout))
        return CodeKey(self.function, tuple(layouts))

    @property
    def dyn_values(self) -> list[Index | Real | HighWord]:
        """The words of the kernel's run-time values, in order. A constant is given as its bits."""
        words: list[Index | Real | HighWord] = []
        for declared in self.function.dyn:
            value = self.values[declared.name]
            if isinstance(value, int | float):
                words += map(index, encoded(declared, value))
            elif isinstance(value, Real):
                words += (word for word in words_of([value]) if not isinstance(word, Var))
            else:
                words.append(index(value))
        return words


def _sizes(entry: Entry, values: Mapping[str, Value]) -> dict[Var, Index]:
    sizes = {}
    for size in entry.dyn:
        if isinstance(size, Var):
            value = values[size.name]
            assert not isinstance(value, Real)
            sizes[size] = index(int(value) if isinstance(value, float) else value)
    return sizes


def launches_of(
    entry: Entry, operands: Sequence[PlanOperand], values: Mapping[str, Value]
) -> list[Launch]:
    """The launches of a kernel or a `plan`, on the operands and values that a `Launch` takes."""
    if isinstance(entry, Function):
        return [Launch(entry, operands, values)]
    return _inlined(entry, calls_with_clearing(entry), operands, values)


def _inlined(
    plan: PlanFunction,
    calls: Sequence[KernelCall],
    operands: Sequence[PlanOperand],
    values: Mapping[str, Value],
) -> list[Launch]:
    sizes = _sizes(plan, values)
    memory = dict(zip(plan.tensors, operands, strict=True))
    for temp in plan.temps:
        shape = tuple(dim.substitute(sizes) for dim in temp.shape)
        memory[temp] = Temporary(temp.name, temp.dtype, shape)

    def outer(value: Index | Real | float) -> Value:
        if isinstance(value, Index):
            return value.substitute(sizes)
        return values[value.name] if isinstance(value, Real) else value

    return [
        Launch(
            call.function,
            [memory[tensor] for tensor in call.tensors],
            {own.name: outer(x) for own, x in zip(call.function.dyn, call.dyn, strict=True)},
        )
        for call in calls
    ]


def upload_weights(
    device: Device, entry: Entry, tensor: TensorParam, values: HostArray | Packed
) -> DeviceArray:
    """Uploads a constant tensor of a kernel or a plan, in the layout that suits its readers."""
    device.require_room([(tensor.name, tensor.dtype, values.shape)])
    if reader := row_reader(entry, tensor):
        return device.weights_of(*reader, values)
    if isinstance(values, Packed):
        return replace(device.weights(tensor.dtype, values), is_weights=True)
    return replace(device.upload(values, tensor.dtype), is_weights=True)


@dataclass(frozen=True)
class PlanSpec:
    """A plan before it is compiled: what its caller gives, and the launches that then run."""

    parameters: Sequence[Parameter]
    launches: Sequence[Launch]
    # The rest says how it is called, to a bundle's callers. In Python, a call is checked earlier.
    tensors: Sequence[TensorParam] = ()  # what the operands that are positions stand for
    preconditions: Sequence[Precondition] = ()  # beyond those of the kernels
    fixed: Mapping[str, float] = field(default_factory=dict)  # parameters that callers leave out

    @classmethod
    def of_kernel(cls, entry: Entry, weights: Mapping[TensorParam, DeviceArray]) -> PlanSpec:
        """The plan of a kernel or a `plan`, whose caller gives every tensor but the `weights`."""
        passed = [tensor for tensor in entry.tensors if tensor not in weights]
        operands = [weights.get(t) or passed.index(t) for t in entry.tensors]
        launches = launches_of(entry, operands, {value.name: value for value in entry.dyn})
        preconditions = entry.preconditions if isinstance(entry, PlanFunction) else ()
        return cls(entry.dyn, launches, passed, preconditions)

    @property
    def temporaries(self) -> list[Temporary]:
        operands = (operand for launch in self.launches for operand in launch.operands)
        return list(dict.fromkeys(x for x in operands if isinstance(x, Temporary)))

    @property
    def outline(self) -> Outline:
        return outline_of({at: launch.regions for at, launch in enumerate(self.launches)})

    @property
    def reads_flags(self) -> bool:
        """Whether the host must wait for a result to know which launch is next."""
        return any(isinstance(x, Flagged) for launch in self.launches for x in launch.regions)

    def sizes_in(self, words: Sequence[int]) -> dict[Var, int]:
        """The parameters that are sizes, from the words of all."""
        pairs = zip(words_of(self.parameters), words, strict=True)
        return {size: word for size, word in pairs if isinstance(size, Var)}

    def without_add_stores(self, math: str, threads: int | None = None) -> PlanSpec:
        """The plan with its sums made deterministic. Tuning comes first, and compiling next."""
        launches = []
        for launch in self.launches:
            if plan := without_add_stores(launch.function, math, threads):
                parts = _inlined(plan, plan.calls, launch.operands, launch.values)
                launches += [replace(x, guard=launch.guard, regions=launch.regions) for x in parts]
            else:
                launches.append(launch)
        return replace(self, launches=launches)

    @property
    def tuning_notes(self) -> tuple[str, ...]:
        """A description of each tuned kernel that it launches."""
        notes = {launch.function: launch.tuning_note for launch in self.launches}
        return tuple(filter(None, notes.values()))

    def load(self, device: Device, math: str) -> _native.Plan:
        """Compiles and records it."""
        return compile_plans(device, math, [self])[0].record()


class ForeignStream(NamedTuple):
    """Another library's CUDA stream, and the allocator whose memory is ordered with it."""

    handle: int
    allocate: Callable[[int], _native.Buffer]


class CompiledPlan:
    """A plan whose kernels are compiled for a device."""

    def __init__(
        self, spec: PlanSpec, device: Device, pipelines: Mapping[CodeKey, _native.Pipeline]
    ) -> None:
        self.spec, self.device = spec, device
        self.pipelines = [pipelines[launch.code_key(device)] for launch in spec.launches]
        self.temporaries, self.outline = spec.temporaries, spec.outline
        self.formulas = [
            (
                [formula(value, spec.parameters) for value in launch.dyn_values],
                None if launch.guard is None else formula(launch.guard, spec.parameters),
            )
            for launch in spec.launches
        ]
        self._idle: list[Recording] = []

    def part(self, positions: Sequence[int]) -> CompiledPlan:
        """The plan of some of its launches, which runs each once."""
        launches = [replace(self.spec.launches[at], regions=()) for at in positions]
        keys = (launch.code_key(self.device) for launch in launches)
        pipelines = dict(zip(keys, (self.pipelines[at] for at in positions), strict=True))
        return CompiledPlan(replace(self.spec, launches=launches), self.device, pipelines)

    def record(self) -> _native.Plan:
        """The native plan. Its `run` takes the parameters' words, and the caller's buffers.

        Its temporaries must have constant sizes. With others, use a `Recording`.
        """
        assert all(temporary.bytes.is_constant for temporary in self.temporaries)
        recording = Recording(self)
        recording.reserve([0] * len(words_of(self.spec.parameters)))
        return recording.native

    def run(self, parameters: Sequence[int], buffers: Sequence[_native.Buffer]) -> None:
        """Runs and waits. Calls that overlap, from threads or forked children, share no state."""
        try:
            recording = self._idle.pop()
        except IndexError:
            recording = Recording(self)
        recording.run(parameters, buffers)
        if self.temporaries:  # whose memory is worth keeping
            self._idle.append(recording)

    def temporary_bytes(self, parameters: Sequence[int]) -> dict[Temporary, int]:
        """The size of each temporary in one run. It is 0 if only skipped launches take it."""
        if not self.temporaries:
            return {}
        sizes = self.spec.sizes_in(parameters)
        needed = dict.fromkeys(self.temporaries, 0)
        for launch in self.spec.launches:
            if launch.guard is None or launch.guard.evaluate(sizes) >= 0:
                for x in launch.operands:
                    if isinstance(x, Temporary) and not needed[x]:
                        needed[x] = max(x.bytes.evaluate(sizes), 0)
        return needed

    def enqueue(
        self,
        parameters: Sequence[int],
        buffers: Sequence[_native.Buffer],
        stream: ForeignStream,
        substitutes: Mapping[_native.Buffer, _native.Buffer],
    ) -> None:
        """Adds the launches to another library's stream, and does not wait for them.

        `substitutes` has memory of that stream's for each of the plan's own buffers that it writes.
        """
        given: dict[Any, int] = dict(zip(words_of(self.spec.parameters), parameters, strict=True))
        temporaries = {x: stream.allocate(n) for x, n in self.temporary_bytes(parameters).items()}

        def buffer(operand: PlanOperand) -> _native.Buffer:
            if isinstance(operand, DeviceArray):
                return substitutes.get(operand.buffer, operand.buffer)
            return buffers[operand] if isinstance(operand, int) else temporaries[operand]

        assert not self.spec.reads_flags
        for at in itertools.chain.from_iterable(stretches(self.outline, given, bool)):
            launch, pipeline = self.spec.launches[at], self.pipelines[at]
            if launch.guard is not None and launch.guard.evaluate(given) < 0:
                continue
            memory = [buffer(operand) for operand in launch.operands]
            words = [
                x.evaluate(given) if isinstance(x, Index) else given[x] for x in launch.dyn_values
            ]
            self.device.native.enqueue(pipeline, memory, words, stream.handle, stream.allocate)


class Recording:
    """A native plan, with temporaries of its own that grow to what its runs need.

    With `buffers`, those stand for the caller's tensors, and a run takes none.
    """

    def __init__(self, plan: CompiledPlan, buffers: Sequence[_native.Buffer] | None = None) -> None:
        self._plan, self._buffers = plan, buffers
        self._temporaries = {each: plan.device.native.allocate(0) for each in plan.temporaries}
        self._has_regions = any(launch.regions for launch in plan.spec.launches)
        self.native = self._record(flattened(plan.outline))

    def buffer(self, operand: PlanOperand) -> _native.Buffer:
        if isinstance(operand, int):
            assert self._buffers is not None
            return self._buffers[operand]
        return operand.buffer if isinstance(operand, DeviceArray) else self._temporaries[operand]

    def _record(self, steps: Iterable[int | Region | None]) -> _native.Plan:
        plan = self._plan
        native = _native.Plan(plan.device.native, len(words_of(plan.spec.parameters)))
        for step in steps:
            if step is None:
                native.end()
            elif isinstance(step, Counted):
                native.begin_repeat(formula(step.count, plan.spec.parameters))
            elif isinstance(step, Flagged):
                (native.begin_if if step.kind == "if" else native.begin_while)(step.flag)
            else:
                operands = [
                    x if isinstance(x, int) and self._buffers is None else self.buffer(x)
                    for x in plan.spec.launches[step].operands
                ]
                native.add(plan.pipelines[step], operands, *plan.formulas[step])
        return native

    def one_by_one(self) -> list[_native.Plan]:
        """A native plan for each launch, over the same memory."""
        return [self._record([at]) for at in range(len(self._plan.pipelines))]

    def reserve(self, parameters: Sequence[int]) -> None:
        """Grows the temporaries for a run."""
        for temporary, size in self._plan.temporary_bytes(parameters).items():
            buffer = self._temporaries[temporary]
            if size <= buffer.size:
                continue
            sizes = self._plan.spec.sizes_in(parameters)
            shape = tuple(dim.evaluate(sizes) for dim in temporary.shape)
            self._plan.device.require_room([(temporary.name, temporary.dtype, shape)])
            if size > self._plan.device.memory_bytes:
                what = f"`{temporary.name}`, which is {temporary.dtype}{listed(shape)}"
                raise Refusal("memory", f"there is no room for {what}")
            buffer.grow(size)

    def run(self, parameters: Sequence[int], buffers: Sequence[_native.Buffer]) -> None:
        self.reserve(parameters)
        self.native.run(parameters, buffers)

    def run_with_pauses(
        self, parameters: Sequence[int], buffers: Sequence[_native.Buffer]
    ) -> Iterator[None]:
        """Runs, and yields now and then from a long loop, so that it can be given up there."""
        if not self._has_regions:
            self.run(parameters, buffers)
            return
        self.reserve(parameters)
        progress = _native.Progress()
        while not self.native.advance(progress, _SECONDS_BETWEEN_PAUSES, parameters, buffers):
            yield


def compile_plans(
    device: Device, math: str, specs: Sequence[PlanSpec], deadline: float | None = None
) -> list[CompiledPlan]:
    """Compiles the kernels of all the plans side by side, each once."""

    def pipeline(key: CodeKey) -> _native.Pipeline:
        return device.pipeline(key.function, math, dict(key.layouts))

    threads = device.threads if isinstance(device, Cpu) else None
    specs = [spec.without_add_stores(math, threads) for spec in specs]
    keys = (launch.code_key(device) for spec in specs for launch in spec.launches)
    pipelines = compile_each(pipeline, keys, deadline)
    return [CompiledPlan(spec, device, pipelines) for spec in specs]


def compile_each(
    compile_one: Callable[[CodeKey], T], keys: Iterable[CodeKey], deadline: float | None = None
) -> dict[CodeKey, T]:
    """Compiles on every core. It refuses once `time.monotonic()` passes the `deadline`."""
    distinct = dict.fromkeys(keys)
    if len(distinct) == 1 and deadline is None:
        return {key: compile_one(key) for key in distinct}
    pool = ThreadPoolExecutor(_native.usable_threads("/"))
    try:
        jobs = {key: pool.submit(compile_one, key) for key in distinct}
        seconds = None if deadline is None else max(0, deadline - time.monotonic())
        done, late = wait(jobs.values(), seconds)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if late:
        message = f"the time to compile ran out, with {len(done)} of {len(jobs)} kernels done"
        notes = ["help: those are kept, so another try goes on from there"]
        raise Refusal("limit", message, notes=notes)
    return {key: job.result() for key, job in jobs.items()}
