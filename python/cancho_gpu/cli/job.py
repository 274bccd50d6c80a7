"""A kernel as the command line gives it: a file, and `name=value` words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cancho_gpu.cli import files
from cancho_gpu.cli.reporting import Report
from cancho_gpu.compiler import Template
from cancho_gpu.frontend import Module, read_source
from cancho_gpu.ir.index import Var
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.targets import Target, target_named
from cancho_gpu.ir.tile import Real, TensorParam
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.ir.types import HostArray
from cancho_gpu.program import parse_setting
from cancho_gpu.runtime.arguments import Arguments, allocate, as_array, as_size, as_value


class Job:
    """A parsed file, with the constants and run-time values that the command line gives it."""

    def __init__(
        self, file: str | Module, words: Sequence[str], report: Report, entry: str | None = None
    ) -> None:
        settings = dict(map(parse_setting, words))
        source = read_source(file) if isinstance(file, str) else file
        self.template, self._report = Template(source, entry), report
        for message in self.template.warnings:
            report.warn(message)
        self.name = self.template.algo.name.text
        self.values = {
            name: settings.pop(name) for name in self.template.dyn_names if name in settings
        }
        for name, value in self.values.items():
            if dtype := self.template.algo.dyn_types.get(name):
                as_value(Real(name, dtype), value)
            else:
                self.values[name] = as_size(name, value)
        self._constants = self.template.constants(settings)

    def targets(self, chosen: str | None) -> list[Target]:
        if chosen is not None:
            return [target_named(chosen)]
        if not self.template.targets:
            raise self.template.no_schedule()
        return self.template.targets

    def function(self, target: Target, math: str = "exact", f64: str = "hardware") -> Entry:
        entry = self.template.checked(self._constants, target.configured(math, f64))
        for notice in self.template.notices_for(entry, self._constants):
            self._report.warn(notice.summary)
        if target.is_gpu:
            from cancho_gpu.launches import spill_warnings

            for message in spill_warnings(entry, math):
                self._report.warn(message)
        return entry

    def read(
        self, function: Entry, tensor: TensorParam, path: str, *, ignores_lines: bool = False
    ) -> HostArray | Packed:
        sizes = {
            size: int(self.values[size.name])
            for size in function.dyn
            if isinstance(size, Var) and size.name in self.values
        }
        dims = [
            max(0, dim.evaluate(sizes)) if dim.vars <= sizes.keys() else None
            for dim in tensor.shape
        ]
        array = files.read_array(Path(path), tensor, dims, ignores_lines=ignores_lines)
        return as_array(tensor, array)

    def arrays(
        self, function: Entry, given: Mapping[TensorParam, HostArray | Packed]
    ) -> tuple[list[Any], dict[str, float]]:
        """An array for each tensor, made up where none is `given`; and the run-time values."""
        from cancho_gpu.interpret.samples import keep_promises, sample_arrays

        arguments = Arguments(function)
        values = arguments.values(
            self.values, {tensor: array.shape for tensor, array in given.items()}
        )
        shapes = arguments.shapes(values)
        for tensor, shape in zip(function.tensors, shapes, strict=True):
            allocate(tensor, shape)  # refuses one that is too large, by name
        samples = dict(zip(function.tensors, sample_arrays(function.tensors, shapes), strict=True))
        keep_promises(function, {t: x for t, x in samples.items() if t not in given}, values)
        return [given.get(tensor, sample) for tensor, sample in samples.items()], values

    def summaries(self, function: Entry) -> list[str]:
        """The lines that `--run` prints."""
        from cancho_gpu.interpret import interpret
        from cancho_gpu.interpret.samples import summary

        arrays, values = self.arrays(function, {})
        interpret(function, arrays, values)
        pairs = zip(function.tensors, arrays, strict=True)
        return [
            f"{function.target.name}: {summary(t.name, array)}"
            for t, array in pairs
            if t.is_written
        ]
