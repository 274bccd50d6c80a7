"""`tune`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cancho_gpu.cli import options
from cancho_gpu.cli.job import Job
from cancho_gpu.cli.kernels import named_tensor, read_inputs
from cancho_gpu.cli.reporting import Report
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.targets import MATH_TIERS

if TYPE_CHECKING:
    from cancho_gpu.runtime.tuning.search import Tuning

_KERNEL_SECONDS, _MODEL_SECONDS = 30, 120


@click.command()
@click.argument("file", required=False)
@click.argument("settings", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("--model", metavar="MODEL", help="Tune a model's kernels, in place of FILE.")
@click.option("--list", "lists", is_flag=True, help="Print every schedule that has been kept.")
@click.option(
    "--seconds",
    type=float,
    metavar="S",
    help=f"The time to take.  [default: {_KERNEL_SECONDS}, or {_MODEL_SECONDS} for a model]",
)
@click.option("--device", metavar="D", help="Where to run.  [default: as `run` or `generate`]")
@click.option("--math", type=click.Choice(MATH_TIERS), help="[default: as `run` or `generate`]")
@options.f64
@options.entry
@options.threads
@options.cache_type
@options.inputs
@click.option(
    "--weights", multiple=True, metavar="NAME", help="A tensor that `compile` will get as weights."
)
def tune(
    file: str | None,
    settings: Sequence[str],
    model: str | None,
    lists: bool,
    seconds: float | None,
    device: str | None,
    math: str | None,
    f64: str,
    entry: str | None,
    threads: int | None,
    cache_type: str,
    inputs: Sequence[tuple[str, str]],
    weights: Sequence[str],
) -> None:
    """Search for a faster schedule, print it, and keep it for later runs."""
    from cancho_gpu.runtime.devices.registry import open_device
    from cancho_gpu.runtime.tuning import table
    from cancho_gpu.runtime.tuning.budget import budget_of
    from cancho_gpu.runtime.tuning.plans import tune_entry

    if (file is not None) + (model is not None) + lists != 1:
        raise click.UsageError("give one of FILE, --model and --list")
    if file is None and (inputs or weights or entry):
        raise Refusal("usage", "`--entry`, `--in` and `--weights` are for a FILE")
    if file is None and f64 != "hardware":
        raise Refusal("usage", "`--f64` is for a FILE")
    if model is None and cache_type != "auto":
        raise Refusal("usage", "`--cache-type` is for a `--model`")
    with Report().shown() as report:
        if model is not None:
            limit = _MODEL_SECONDS if seconds is None else seconds
            _tune_model(model, device, math or "fast", threads, cache_type, limit, report)
        elif file is not None:
            with budget_of(_KERNEL_SECONDS if seconds is None else seconds, shows=True) as budget:
                job = Job(file, settings, report, entry)
                opened = open_device(device or "cpu", threads)
                tier = math or "exact"
                function = job.function(opened.target, tier, f64)
                readable = [tensor for tensor in function.tensors if not tensor.is_written]
                held = {named_tensor("--weights", name, readable) for name in weights}
                given = read_inputs(job, function, inputs)
                tuning = tune_entry(function, opened, tier, given, held, job.values, budget)
            click.echo(f"// {_verdict(tuning)}\n{tuning.schedule}")
            if tuning.warning:
                report.warn(tuning.warning)
        else:
            for kept in table.entries(None, report.warn):
                key = kept.key
                click.echo(f"// {key.kernel} on {key.device}, {key.math} math")
                click.echo(f"// {kept.speedup:.2f} times as fast, for {kept.scope}")
                click.echo(f"{kept.schedule}\n")
        if table.folder() is None:
            report.notices.append("note: CANCHO_GPU_TUNING is off, so no schedule is kept or used")


def _tune_model(
    name: str,
    device: str | None,
    math: str,
    threads: int | None,
    cache_type: str,
    seconds: float,
    report: Report,
) -> None:
    from cancho_gpu.engine.loading import LoadOptions, load_model
    from cancho_gpu.engine.tools.tuning import tune_model
    from cancho_gpu.runtime.devices.names import names_a_split
    from cancho_gpu.runtime.tuning.budget import budget_of, require_seconds

    require_seconds(seconds)
    if names_a_split(device):
        message = f"a model is tuned on one device, and `{device}` splits it"
        notes = ["help: a split model uses the schedules that were tuned on each of its devices"]
        raise Refusal("unsupported", message, notes=notes)
    model = load_model(name, LoadOptions(device, math, threads, cache_type=cache_type))
    with budget_of(seconds, shows=True) as budget:
        found = list(tune_model(model.runner, budget))
    for key, tuning in found:
        click.echo(f"// {key.kernel}, for {key.use}\n// {_verdict(tuning)}\n{tuning.schedule}\n")
    if hurried := sum(tuning.warning is not None for _, tuning in found):
        report.warn(
            f"for {hurried} of the {len(found)} kernels, the time ran out before their nearest"
            " schedules were tried; tune for more seconds"
        )
    won = sum(tuning.speedup > 1 for _, tuning in found)
    click.echo(f"// kernels searched: {len(found)}; now faster: {won}")


def _verdict(tuning: Tuning) -> str:
    outcome = "nothing beat its own schedule"
    if tuning.speedup > 1:
        outcome = f"{tuning.speedup:.2f} times as fast as its own schedule"
    ending = "" if tuning.is_complete else ", and then the time ran out"
    return f"{outcome}; {tuning.tried} timed, {len(tuning.rejected)} rejected{ending}"
