"""Writes bundles. docs/bundles.md has the format, and `csrc/bundle` reads it."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cancho_gpu import _native
from cancho_gpu.emit import Emitted
from cancho_gpu.ir.tile import Real
from cancho_gpu.ir.types import F32, I32, U8, U32, HostArray
from cancho_gpu.runtime.arguments import encoded
from cancho_gpu.runtime.bundles.compilers import AotCompiler
from cancho_gpu.runtime.bundles.folder import MAGIC, drafted
from cancho_gpu.runtime.devices.device import DeviceArray
from cancho_gpu.runtime.devices.formulas import formula, signature, tensor_bytes, words_of
from cancho_gpu.runtime.plans import (
    CodeKey,
    Launch,
    Parameter,
    PlanOperand,
    PlanSpec,
    Temporary,
    compile_each,
)
from cancho_gpu.runtime.regions import Counted, Flagged, flattened
from cancho_gpu.runtime.tuning.table import Warn, warn
from cancho_gpu.runtime.tuning.variants import apply_tuning

_PIECE_BYTES = 4 << 20
_FIRST_FORMAT_WITH: dict[object, int] = {"when": 2, "temp": 3, "range": 3, "done": 4}

Record = tuple[object, ...]  # one line of the manifest


class Bundle:
    """A bundle in the making: it collects plans, and then compiles and writes them."""

    def __init__(
        self, compiler: AotCompiler, math: str, *, tuned: bool = True, report: Warn = warn
    ) -> None:
        self.compiler, self.device, self.math = compiler, compiler.device, math
        self.tuning_notes: dict[str, None] = {}  # of the tuned schedules that it holds
        self._tuned_on, self._report = compiler.tuned_on if tuned else None, report
        self._buffers: dict[_native.Buffer, int] = {}
        self._kernels: dict[CodeKey, int] = {}
        self._records: list[Record] = []

    def number(self, array: DeviceArray) -> int:
        """Makes the buffer the bundle's own. It starts with the contents that `write` finds."""
        return self._buffers.setdefault(array.buffer, len(self._buffers))

    def add(self, *record: object) -> None:
        self._records.append(record)

    def add_plan(self, name: str, spec: PlanSpec) -> None:
        """Adds a plan that `cancho_run` calls by its name."""
        self.add("plan", name)
        self._add_body(spec, None)

    def add_step(self, step_tokens: int, block_tokens: int, spec: PlanSpec) -> None:
        """Adds a model's step of up to `step_tokens` tokens, for `cancho_feed`."""
        self.add("step", step_tokens, block_tokens)
        self._add_body(spec, step_tokens)

    def _add_body(self, spec: PlanSpec, step_tokens: int | None) -> None:
        if self._tuned_on:
            spec = apply_tuning(
                spec, self._tuned_on, self.math, step_tokens=step_tokens, report=self._report
            )
            self.tuning_notes |= dict.fromkeys(spec.tuning_notes)
        spec = spec.without_add_stores(self.math)
        parameters, temporaries = spec.parameters, spec.temporaries
        for value in parameters:
            self._records += _value_records(value, spec.fixed.get(value.name))
        for t in spec.tensors:
            size = formula(tensor_bytes(t.dtype, t.shape, None), parameters)
            self.add("tensor", t.name, t.type, t.is_given, t.is_written, t.dtype.size, size)
        for temporary in temporaries:
            self.add("temp", formula(temporary.bytes, parameters))
        for text, slack in spec.preconditions:
            self.add("require", text, formula(slack, parameters))

        def field(operand: PlanOperand) -> int | str:
            if isinstance(operand, Temporary):
                operand = len(spec.tensors) + temporaries.index(operand)
            return f"t{operand}" if isinstance(operand, int) else self.number(operand)

        def add_launch(launch: Launch) -> None:
            kernel = self._kernels.setdefault(launch.code_key(self.device), len(self._kernels))
            operands = [field(operand) for operand in launch.operands]
            values = [formula(value, parameters) for value in launch.dyn_values]
            self.add("launch", kernel, *operands, *values)
            if launch.guard is not None:
                self.add("when", formula(launch.guard, parameters))

        for step in flattened(spec.outline):
            if step is None:
                self.add("done")
            elif isinstance(step, Counted):
                self.add("repeat", formula(step.count, parameters))
            elif isinstance(step, Flagged):
                self.add(step.kind, self.number(DeviceArray(step.flag, U8)))
            else:
                add_launch(spec.launches[step])

    def write(self, folder: Path) -> None:
        """Compiles the kernels and writes the folder, which appears whole or not at all."""
        compiler, built = self.compiler, compile_each(self._compile, self._kernels)
        records: list[Record] = [
            ("device", self.device.name, self.math, compiler.platform, *compiler.needs)
        ]
        with drafted(folder) as draft:
            records += _write_weights(draft / "weights", self._buffers)
            for kernel, number in self._kernels.items():
                code, binary = built[kernel]
                checksum = zlib.crc32(binary)
                (draft / f"{number}-{checksum}{compiler.ending}").write_bytes(binary)
                records += _kernel_records(kernel, code, checksum)
            (draft / "manifest").write_bytes(_manifest([*records, *self._records]))

    def _compile(self, kernel: CodeKey) -> tuple[Emitted, bytes]:
        code = self.device.code(kernel.function, self.math, dict(kernel.layouts))
        return code, self.compiler.compile(code.source)


def _value_records(value: Parameter, fixed: float | None) -> Iterator[Record]:
    """A `value` record for each of a parameter's words, with a `range` for an integer's."""
    dtype = value.dtype if isinstance(value, Real) else None
    words = [(value.name, dtype)]
    if dtype and dtype.size == 8:
        high = I32 if dtype.lowest < 0 else U32
        words = [(f"{value.name}.low", U32), (f"{value.name}.high", high)]
    for at, (name, kind) in enumerate(words):
        bits = [] if fixed is None else [encoded(value, fixed)[at]]
        yield ("value", name, kind is F32, *bits)
        if kind and kind.is_integer:
            yield ("range", kind.lowest, kind.highest)


def _kernel_records(kernel: CodeKey, code: Emitted, checksum: int) -> list[Record]:
    called = signature(kernel.function, code, dict(kernel.layouts))
    sizes = code.threads, code.shared_bytes, code.scratch_bytes
    return [
        ("kernel", code.name, len(words_of(kernel.function.dyn)), *called.grid, *sizes, checksum),
        *(("argument", a.name, a.bytes, a.is_written) for a in called.arguments),
        *(("require", p.text, p.slack) for p in called.preconditions),
    ]


def _pieces(buffer: _native.Buffer) -> Iterator[HostArray]:
    for start in range(0, buffer.size, _PIECE_BYTES):
        buffer.read(start, piece := np.empty(min(_PIECE_BYTES, buffer.size - start), np.uint8))
        yield piece


def _write_weights(path: Path, buffers: Iterable[_native.Buffer]) -> list[Record]:
    records: list[Record] = []
    with path.open("wb") as file:
        for buffer in buffers:
            if not any(piece.any() for piece in _pieces(buffer)):
                records.append(("zeros", buffer.size))
                continue
            checksum = 0
            for piece in _pieces(buffer):
                file.write(piece.data)
                checksum = zlib.crc32(piece.data, checksum)
            records.append(("weights", buffer.size, checksum))
    return records


def _field(value: object) -> str:
    if isinstance(value, int):
        return str(int(value))
    text = " ".join(str(value).split()).replace("\\", "\\\\").replace('"', '\\"')
    return text if text.isidentifier() else f'"{text}"'


def _manifest(records: Sequence[Record]) -> bytes:
    """The manifest, in the oldest format that can hold it, so that older libraries can read it."""
    version = max(_FIRST_FORMAT_WITH.get(record[0], 1) for record in records)
    lines = "".join(" ".join(map(_field, record)) + "\n" for record in records)
    text = MAGIC + f"{version}\n{lines}".encode()
    return text + f"end {zlib.crc32(text)}\n".encode()
