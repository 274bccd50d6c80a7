"""`build` and `c-api`."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import click

from cancho_gpu.cli import options
from cancho_gpu.cli.reporting import Report
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.targets import MATH_TIERS

_PARTS = click.Choice(["cmake", "include", "lib"])


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="(FILE [NAME=VALUE]...)... | MODEL")
@click.option("-o", "--output", required=True, metavar="DIR", help="The bundle's folder.")
@click.option(
    "--device",
    default="cpu",
    metavar="D",
    help="cpu, cuda[:N] or metal; or for an ES module, wasm or webgpu.  [default: cpu]",
)
@click.option("--isa", metavar="I", help="Such as avx2, or sm_89.  [default: this machine's]")
@click.option(
    "--math", type=click.Choice(MATH_TIERS), help="[default: exact for kernels, fast for a model]"
)
@options.f64
@click.option(
    "--weights",
    nargs=2,
    multiple=True,
    metavar="[PLAN.]NAME PATH",
    help="Build an `in` tensor in, from .npy, .npz or text.",
)
@click.option(
    "--entry",
    "entries",
    multiple=True,
    metavar="NAME",
    help="An algo or plan to take, in place of its file's last. May be repeated.",
)
@click.option("--untuned", is_flag=True, help="Use the files' schedules, even if some were tuned.")
@options.cache_type
def build(
    words: Sequence[str],
    output: str,
    device: str,
    isa: str | None,
    math: str | None,
    f64: str,
    weights: Sequence[tuple[str, str]],
    entries: Sequence[str],
    untuned: bool,
    cache_type: str,
) -> None:
    """Compile kernels or a model into a bundle, which runs with neither Python nor a compiler.

    Each FILE ends in .chx, and takes the settings that follow it.
    """
    from cancho_gpu.cli.bundled_kernels import add_kernels
    from cancho_gpu.runtime.bundles.builders import aot_builder
    from cancho_gpu.runtime.bundles.folder import require_replaceable
    from cancho_gpu.runtime.bundles.writer import Bundle

    with Report().shown() as report:
        is_model, folder = not words[0].endswith(".chx"), Path(output)
        if is_model and (words[1:] or weights or entries):
            message = (
                f"`{words[0]}` is no .chx file, and a MODEL takes no settings, entry or weights"
            )
            raise Refusal("usage", message)
        if not is_model and cache_type != "auto":
            raise Refusal("usage", "`--cache-type` is for a MODEL")
        if is_model and f64 != "hardware":
            raise Refusal("usage", "`--f64` is for a FILE")
        require_replaceable(folder)
        tier = math or ("fast" if is_model else "exact")
        bundle = aot_builder(device, isa, tier, tuned=not untuned, report=report.warn)
        if is_model:
            from cancho_gpu.engine.tools.bundling import add_model

            if not isinstance(bundle, Bundle):
                message = f"`{words[0]}` is no .chx file, and a module for {device} holds no MODEL"
                raise Refusal("usage", message)
            add_model(bundle, words[0], cache_type)
        names = words if is_model else add_kernels(bundle, words, entries, weights, report, f64)
        bundle.write(folder)
        needs = ""
        if isinstance(bundle, Bundle):
            report.notices += [f"note: used the tuned schedule {x}" for x in bundle.tuning_notes]
            needs = f"; needs {' '.join(bundle.compiler.needs)}" if bundle.compiler.needs else ""
        click.echo(f"{output}: {', '.join(names)} for {device}, {bundle.math} math{needs}")


def _print_folders(package: str, within: str, part: str | None) -> None:
    """Prints where the CMake package of that name, its headers and its libraries are."""
    # In an editable install, all that is built lies beside the extension, away from the sources.
    extension = importlib.util.find_spec("cancho_gpu._native")
    home = Path((extension and extension.origin) or __file__).parent / within
    folders = {"cmake": f"lib/cmake/{package}", "include": "include", "lib": "lib"}
    if not (home / folders["cmake"]).is_dir():
        raise Refusal("io", f"lib{package} is not in {home}; install cancho-gpu again")
    for name, folder in folders.items():
        if part in (None, name):
            click.echo(home / folder if part else f"{name:8}{home / folder}")


@click.command("c-api")
@click.argument("part", required=False, type=_PARTS)
def c_api(part: str | None) -> None:
    """Print the folders of the C API's CMake config, header and library, or only one of them."""
    _print_folders("cancho", "", part)


@click.command()
@click.argument("part", required=False, type=_PARTS)
def ascend(part: str | None) -> None:
    """Print the folders of libascendcl's CMake config, headers and libraries, or only one."""
    _print_folders("ascendcl", "ascend", part)
