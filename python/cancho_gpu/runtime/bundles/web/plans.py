"""A plan as the JSON that an ES module's script runs. Its formulas are text, as a bundle's are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cancho_gpu import _native
from cancho_gpu.ir.index import SIZE_MAX, Index, Var
from cancho_gpu.ir.tile import Real, TensorParam
from cancho_gpu.runtime.arguments import encoded
from cancho_gpu.runtime.bundles.web.back_ends import Json
from cancho_gpu.runtime.devices.device import Device, DeviceArray
from cancho_gpu.runtime.devices.formulas import HighWord, formula, tensor_bytes, words_of
from cancho_gpu.runtime.plans import CodeKey, Launch, Parameter, PlanOperand, PlanSpec, Temporary
from cancho_gpu.runtime.regions import Counted, Nested, Outline

_RECORD = "the record of faults"


class RaiseSite(NamedTuple):
    """An exception that a plan's kernels may leave in their record, which is its last tensor.

    The record is i64s: a `tag`, a `number`, the element at fault, and the message's numbers.
    """

    tag: int
    number: int
    name: str
    message: Sequence[str | tuple[int, str]]  # texts, and each number's position and dtype
    place: str
    axes: Mapping[str, Index]  # of the elements


def with_own_record(spec: PlanSpec) -> PlanSpec:
    """The plan with its record of faults as a temporary, so that callers never see that."""
    *tensors, last = spec.tensors
    record = Temporary(_RECORD, last.dtype, last.shape)
    launches = [
        replace(launch, operands=[record if x == len(tensors) else x for x in launch.operands])
        for launch in spec.launches
    ]
    return replace(spec, tensors=tensors, launches=launches)


class PlanEntry:
    """One plan of a module. It numbers its `kernels` and `weights` among those of the others."""

    def __init__(
        self,
        spec: PlanSpec,
        device: Device,
        kernels: dict[CodeKey, int],
        weights: dict[_native.Buffer, int],
    ) -> None:
        self._spec, self._device, self._kernels, self._weights = spec, device, kernels, weights
        self._temporaries = _temporaries(spec)
        self._positions = {x: at for at, x in enumerate(self._temporaries, len(spec.tensors))}

    def as_json(self, raises: Sequence[RaiseSite]) -> Json:
        spec = self._spec
        return {
            "values": [self._value(value) for value in spec.parameters],
            "tensors": [self._tensor(tensor) for tensor in spec.tensors],
            "temporaries": [
                {
                    "what": f"`{x.name}`" if isinstance(x, Temporary) else "a temporary",
                    "sizes": [self._formula(size) for size in dict.fromkeys(sizes)],
                }
                for x, sizes in self._temporaries.items()
            ],
            "preconditions": [
                {"text": text, "slack": self._formula(slack)} for text, slack in spec.preconditions
            ],
            "steps": self._steps(spec.outline),
            "record": next((self._place(x) for x in spec.temporaries if x.name == _RECORD), None),
            "raises": [
                {**site._asdict(), "axes": [(a, self._formula(n)) for a, n in site.axes.items()]}
                for site in raises
            ],
        }

    def _formula(self, value: Index | Real | HighWord) -> str:
        return str(formula(value, self._spec.parameters))

    def _value(self, value: Parameter) -> Json:
        """A run-time value. An integer's range is text, since it may pass JavaScript's numbers."""
        entry: Json = {"name": value.name, "word": words_of(self._spec.parameters).index(value)}
        if isinstance(value, Var):
            entry |= {"dtype": "size", "range": ["0", str(SIZE_MAX)]}
        else:
            entry["dtype"] = value.dtype.name
            if value.dtype.is_integer:
                entry["range"] = [str(value.dtype.lowest), str(value.dtype.highest)]
        if value.name in self._spec.fixed:
            entry["fixed"] = encoded(value, self._spec.fixed[value.name])
        return entry

    def _tensor(self, tensor: TensorParam) -> Json:
        positions: dict[object, int] = {x: at for at, x in enumerate(self._spec.parameters)}
        return {
            "name": tensor.name,
            "mode": tensor.mode,
            "dtype": tensor.dtype.name,
            "type": tensor.type,
            "shape": [self._formula(dim) for dim in tensor.shape],
            "sizes": [positions.get(dim.atom) for dim in tensor.shape],  # that each axis shows
        }

    def _steps(self, outline: Outline) -> list[Json]:
        steps: list[Json] = []
        for part in outline:
            if not isinstance(part, Nested):
                steps += [self._launch(self._spec.launches[at]) for at in part]
            elif isinstance(region := part.region, Counted):
                steps.append(
                    {"turns": self._formula(region.count), "body": self._steps(part.parts)}
                )
            else:
                flag = {"flag": self._place(region.flag), "repeats": region.kind == "while"}
                steps.append({**flag, "body": self._steps(part.parts)})
        return steps

    def _launch(self, launch: Launch) -> Json:
        assert launch.guard is None  # only tuning makes one
        return {
            "kernel": self._kernels.setdefault(launch.code_key(self._device), len(self._kernels)),
            "operands": [self._place(operand) for operand in launch.operands],
            "values": [self._formula(value) for value in launch.dyn_values],
        }

    def _place(self, operand: PlanOperand | _native.Buffer) -> Json:
        """A position among the call's tensors and then temporaries, or among the weights."""
        if isinstance(operand, int):
            return {"at": operand}
        memory = operand.buffer if isinstance(operand, DeviceArray) else operand
        if isinstance(memory, Temporary) or memory in self._positions:
            return {"at": self._positions[memory]}
        return {"own": self._weights.setdefault(memory, len(self._weights))}


def _temporaries(spec: PlanSpec) -> dict[Temporary | _native.Buffer, list[Index]]:
    """What each call allocates, with the bytes that its users need.

    Besides a `temp`, that is any buffer of the plan's own that it writes, as array programs have.
    """
    uses = [
        (operand.buffer, tensor, launch)
        for launch in spec.launches
        for tensor, operand in zip(launch.function.tensors, launch.operands, strict=True)
        if isinstance(operand, DeviceArray)
    ]
    written = {buffer for buffer, tensor, _ in uses if tensor.is_written}
    found: dict[Temporary | _native.Buffer, list[Index]] = {x: [x.bytes] for x in spec.temporaries}
    for buffer, tensor, launch in uses:
        if buffer in written:
            size = tensor_bytes(tensor.dtype, tensor.shape, None)
            found.setdefault(buffer, []).append(size.substitute(launch.sizes))
    return found
