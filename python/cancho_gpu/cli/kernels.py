"""`check`, `emit` and `run`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cancho_gpu.cli import files, options
from cancho_gpu.cli.job import Job
from cancho_gpu.cli.reporting import Report
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.frontend import load_module, read_source
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.targets import target_named
from cancho_gpu.ir.tile import TensorParam
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.ir.types import HostArray
from cancho_gpu.runtime.arguments import Arguments, as_list

if TYPE_CHECKING:
    from cancho_gpu.runtime.plans import PlanSpec

_settings = click.argument("settings", nargs=-1, metavar="[NAME=VALUE]...")
_target = click.option(
    "--target", metavar="T", help="Only this target, with or without a schedule."
)
_interpret = click.option(
    "--run", "interprets", is_flag=True, help="Also interpret it on made-up inputs."
)
_form = click.option(
    "--format", "form", type=click.Choice(["text", "json"]), default="text", help="For programs."
)
_colour = click.option(
    "--color",
    "--colour",
    "colour",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="Whether errors are coloured.",
)


@click.command()
@click.argument("file")
@_settings
@options.entry
@_target
@_interpret
@_form
@_colour
def check(
    file: str,
    settings: Sequence[str],
    entry: str | None,
    target: str | None,
    interprets: bool,
    form: str,
    colour: str,
) -> None:
    """Prove a kernel safe for each target that it has a schedule for."""
    with Report(form, colour).shown() as report:
        module = load_module(read_source(file))
        asks_for_an_algo = settings or entry or target or interprets
        if module.functions.own and not module.entries.own and not asks_for_an_algo:
            report.notices.append(
                f"note: {file} parses. It has only fns, which are proved where an algo calls them"
            )
            return
        job = Job(module, settings, report, entry)
        for function in map(job.function, job.targets(target)):
            summaries, name = job.summaries(function) if interprets else [], function.target.name
            report.result(summaries, f"{job.name}: {name} ok", algo=job.name, target=name)


@click.command()
@click.argument("file")
@click.argument("folder", metavar="DIR")
@_settings
@options.entry
@_target
@_interpret
@options.math("exact")
@options.f64
@click.option(
    "--stage",
    type=click.Choice(["tile", "loop", "source"]),
    default="source",
    help="Write the tile IR or the loop IR, in place of the source.",
)
@_form
@_colour
def emit(
    file: str,
    folder: str,
    settings: Sequence[str],
    entry: str | None,
    target: str | None,
    interprets: bool,
    math: str,
    f64: str,
    stage: str,
    form: str,
    colour: str,
) -> None:
    """Write a kernel's source for each target into DIR."""
    from cancho_gpu.cli.emitting import outputs_of

    with Report(form, colour).shown() as report:
        job, done = Job(file, settings, report, entry), []
        for function in (job.function(each, math, f64) for each in job.targets(target)):
            summaries = job.summaries(function) if interprets else []
            for output in outputs_of(function, folder, math, stage):
                done.append((function.target.name, output, summaries))
                summaries = []
        files.write_all({Path(output.path): output.text.encode() for _, output, _ in done})
        for name, output, summaries in done:
            line = f"{output.path}: {output.description}"
            report.result(
                summaries, line, algo=job.name, target=name, path=output.path, **output.fields
            )


class _OptionalPath(click.Command):
    """Lets `--out` take its PATH or not: one is absent before an option, a setting or the end."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        for at in reversed([at for at, word in enumerate(args[:-1]) if word == "--out"]):
            following = words[at + 2] if at + 2 < len(words) else "--"
            is_setting = "=" in following and following.partition("=")[0].isidentifier()
            if is_setting or following.startswith("--") or following.endswith(".chx"):
                words.insert(at + 2, "-")
        return super().parse_args(ctx, words)


@click.command(cls=_OptionalPath)
@click.argument("file")
@_settings
@options.entry
@click.option("--target", metavar="T", help="Interpret it for this target, on no device.")
@options.device("cpu")
@options.math("exact")
@options.f64
@options.threads
@options.inputs
@click.option(
    "--out",
    "outputs",
    nargs=2,
    multiple=True,
    metavar="NAME [PATH]",
    help="Write a tensor as .npy or text, or print it.",
)
@click.option("--verify", is_flag=True, help="Compare the results with the interpreter's.")
@click.option("--profile", is_flag=True, help="Time each launch, against this machine's limits.")
@click.option("--untuned", is_flag=True, help="Use the file's schedule, even if one was tuned.")
def run(
    file: str,
    settings: Sequence[str],
    entry: str | None,
    target: str | None,
    device: str,
    math: str,
    f64: str,
    threads: int | None,
    inputs: Sequence[tuple[str, str]],
    outputs: Sequence[tuple[str, str]],
    verify: bool,
    profile: bool,
    untuned: bool,
) -> None:
    """Compile a kernel and run it. Inputs that are not given are made up, as for `check --run`."""
    if target is not None:
        _interpret_files(file, settings, entry, target, inputs, outputs)
        return

    from cancho_gpu.interpret.samples import summary
    from cancho_gpu.runtime.calls.compiled import Compiled
    from cancho_gpu.runtime.devices.registry import open_device
    from cancho_gpu.runtime.tuning.variants import apply_tuning

    with Report().shown() as report:
        job = Job(file, settings, report, entry)
        opened = open_device(device, threads)
        function = job.function(opened.target, math, f64)
        writable = [tensor for tensor in function.tensors if tensor.is_written]
        wanted = [(named_tensor("--out", name, writable), path) for name, path in outputs]
        given = read_inputs(job, function, inputs)
        if given and (left_out := _left_out(function, inputs)):
            report.notices.append(
                f"note: no `--in` was given for {left_out}; the values are made up"
            )
        arrays, values = job.arrays(function, given)
        passed = [
            array for tensor, array in zip(function.tensors, arrays, strict=True) if tensor.is_given
        ]
        expected = _interpreted(function, passed, values) if verify else []

        def tuning(spec: PlanSpec) -> PlanSpec:
            return apply_tuning(replace(spec, fixed=values), opened, math, report=report.warn)

        Arguments(function).match(passed, None, values)  # before anything is compiled
        kernel = Compiled(function, opened, math, {}, None if untuned else tuning)
        report.notices += [f"note: used the tuned schedule {note}" for note in kernel.tuned]
        timings = kernel._profile(passed, values) if profile else None  # before any array changes
        results = dict(zip(writable, as_list(kernel(*passed, **values)), strict=True))
        if verify:
            from cancho_gpu.interpret.compare import require_match, tolerance

            for (tensor, found), right in zip(results.items(), expected, strict=True):
                require_match(tensor, found, right, tolerance(function, math), opened.name)
        _write_outputs(results, wanted)
        printed = [
            files.encode_array(results[tensor], None) for tensor, path in wanted if path == "-"
        ]
        click.echo(b"".join(printed), nl=False)
        for tensor, array in results.items():
            click.echo(f"{opened.name}: {summary(tensor.name, array)}", err=bool(printed))
        if verify:
            click.echo(f"{job.name}: {opened.name} matches the interpreter", err=bool(printed))
        if timings:
            click.echo(f"\n{timings}", err=bool(printed))


def _interpret_files(
    file: str,
    settings: Sequence[str],
    entry: str | None,
    target: str,
    inputs: Sequence[tuple[str, str]],
    outputs: Sequence[tuple[str, str]],
) -> None:
    """`run --target`: interprets a kernel on given inputs, and prints each output as one line."""
    from cancho_gpu.interpret.samples import summary

    allowed = ["file", "settings", "entry", "target", "inputs", "outputs"]
    options.refuse_others("--target, which runs the interpreter", allowed=allowed)
    with Report().shown() as report:
        job = Job(file, settings, report, entry)
        function = job.function(target_named(target))
        writable = [tensor for tensor in function.tensors if tensor.is_written]
        wanted = [(named_tensor("--out", name, writable), path) for name, path in outputs]
        given = read_inputs(job, function, inputs, ignores_lines=True)
        if left_out := _left_out(function, inputs):
            notes = ["help: without `--target`, inputs that are left out are made up"]
            raise Refusal("usage", f"no `--in` was given for {left_out}", notes=notes)
        _, values = job.arrays(function, given)
        passed = [given[tensor] for tensor in function.tensors if tensor.is_given]
        results = dict(zip(writable, _interpreted(function, passed, values), strict=True))
        _write_outputs(results, wanted)
        for tensor, path in wanted:
            if path == "-":
                click.echo(files.encode_array(results[tensor].reshape(-1), None).rstrip())
        for tensor in () if wanted else writable:
            click.echo(f"{function.target.name}: {summary(tensor.name, results[tensor])}")


def _left_out(function: Entry, inputs: Sequence[tuple[str, str]]) -> str:
    """The names of the inputs that no `--in` gives, listed for a message."""
    named = {name for name, _ in inputs}
    return ", ".join(f"`{t.name}`" for t in function.tensors if t.is_given and t.name not in named)


def _write_outputs(
    results: Mapping[TensorParam, HostArray], wanted: Sequence[tuple[TensorParam, str]]
) -> None:
    stored = [(tensor, Path(path)) for tensor, path in wanted if path != "-"]
    files.write_all({path: files.encode_array(results[tensor], path) for tensor, path in stored})


def read_inputs(
    job: Job, function: Entry, inputs: Sequence[tuple[str, str]], *, ignores_lines: bool = False
) -> dict[TensorParam, HostArray | Packed]:
    readable = [tensor for tensor in function.tensors if tensor.is_given]
    named = ((named_tensor("--in", name, readable), path) for name, path in inputs)
    return {t: job.read(function, t, path, ignores_lines=ignores_lines) for t, path in named}


def named_tensor(option: str, name: str, tensors: Sequence[TensorParam]) -> TensorParam:
    known = {tensor.name: tensor for tensor in tensors}
    if name not in known:
        message = (
            f"`{option}` cannot name `{name}`; it takes"
            f" {', '.join(known) or 'no tensor of this kernel'}"
        )
        raise Refusal("usage", message, notes=suggestion(name, known))
    return known[name]


def _interpreted(
    function: Entry, passed: Sequence[HostArray | Packed], values: dict[str, float]
) -> list[HostArray]:
    from cancho_gpu.interpret import interpret

    call, checked = Arguments(function).bind(list(map(copy.copy, passed)), None, values)
    interpret(function, call.arrays, checked)
    return call.finish()
