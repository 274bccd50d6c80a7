"""The kernels and weights that `build` is given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from cancho_gpu.cli.job import Job
from cancho_gpu.cli.reporting import Report
from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.frontend import load_module, read_source
from cancho_gpu.ir.tile import TensorParam
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.launches import row_reader
from cancho_gpu.runtime.bundles.builders import AotBuilder
from cancho_gpu.runtime.bundles.kernels import BuiltInWeights, kernel_plan
from cancho_gpu.runtime.plans import upload_weights

Plans = Mapping[str, tuple[Job, Entry]]


def add_kernels(
    bundle: AotBuilder,
    words: Sequence[str],
    entries: Sequence[str],
    weights: Sequence[tuple[str, str]],
    report: Report,
    f64: str,
) -> list[str]:
    """Adds a plan for each FILE among the command's `words`, and gives their names."""
    jobs = _jobs(words, entries, report)
    plans = _named([(job, job.function(bundle.device.target, bundle.math, f64)) for job in jobs])
    paths = _paths(plans, weights)
    laid_out: dict[object, BuiltInWeights] = {}
    for name, (job, function) in plans.items():
        own = {}
        for tensor in filter(paths.__contains__, function.tensors):
            array = job.read(function, tensor, paths[tensor])
            key = (paths[tensor], tensor.dtype, array.shape, row_reader(function, tensor) is None)
            if key not in laid_out:
                placed = upload_weights(bundle.device, function, tensor, array)
                laid_out[key] = BuiltInWeights(placed, array.shape)
            own[tensor] = laid_out[key]
        bundle.add_plan(name, kernel_plan(function, job.values, own))
    return list(plans)


def _jobs(words: Sequence[str], entries: Sequence[str], report: Report) -> list[Job]:
    """A job for each of the `entries` that a FILE has, or else for its last."""
    starts = [at for at, word in enumerate(words) if word.endswith(".chx")]
    jobs: list[Job] = []
    known: list[str] = []
    for start, stop in zip(starts, [*starts[1:], len(words)], strict=True):
        file, settings = load_module(read_source(words[start])), words[start + 1 : stop]
        own = list(file.entries)
        chosen: list[str | None] = [name for name in dict.fromkeys(entries) if name in own]
        jobs += [Job(file, settings, report, entry) for entry in chosen or [None]]
        known += own
    for name in entries:
        if name not in known:
            message = f"no file has an algo or plan named `{name}`"
            raise Refusal("usage", message, notes=suggestion(name, known))
    return jobs


def _named(kernels: Sequence[tuple[Job, Entry]]) -> Plans:
    """Names each plan for its algo; or where that is shared, for its kernel with the constants."""
    counts, plans = Counter(job.name for job, _ in kernels), {}
    for job, function in kernels:
        name = job.name if counts[job.name] == 1 else function.name
        if name in plans:
            raise Refusal("usage", f"two of the kernels would both be called `{name}`")
        plans[name] = job, function
    return plans


def _paths(plans: Plans, weights: Sequence[tuple[str, str]]) -> dict[TensorParam, str]:
    """The file of each tensor. A bare NAME is for every plan, unless `PLAN.NAME` overrides it."""
    known: dict[str, list[TensorParam]] = {}
    for plan, (_, function) in plans.items():
        for tensor in (tensor for tensor in function.tensors if not tensor.is_written):
            known.setdefault(tensor.name, []).append(tensor)
            known[f"{plan}.{tensor.name}"] = [tensor]
    paths: dict[TensorParam, str] = {}
    for name, path in sorted(weights, key=lambda pair: "." in pair[0]):
        if name not in known:
            message = f"no kernel has an `in` tensor `{name}` to take as weights"
            raise Refusal("usage", message, notes=suggestion(name, known))
        paths |= dict.fromkeys(known[name], path)
    return paths
