"""The `cancho-gpu` command."""

from __future__ import annotations

import click

from cancho_gpu.cli import (
    authority,
    batch,
    bundles,
    chat,
    explain,
    fmt,
    inspection,
    kernels,
    lsp,
    machine,
    models,
    pooling,
    pull,
    sample,
    serve,
    tokenize,
    tune,
)
from cancho_gpu.cli.reporting import run_program


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cancho-gpu")
def cli() -> None:
    """Check, compile and run .chx kernels, and language models made of them."""


for _command in (
    kernels.check,
    kernels.emit,
    kernels.run,
    tune.tune,
    bundles.build,
    bundles.c_api,
    bundles.ascend,
    fmt.fmt,
    lsp.lsp,
    models.generate,
    chat.chat,
    pooling.embed,
    pooling.rerank,
    serve.serve,
    batch.batch,
    models.bench,
    pull.pull,
    inspection.models,
    inspection.gguf,
    inspection.safetensors,
    tokenize.tokenize,
    tokenize.detokenize,
    sample.sample,
    machine.devices,
    explain.explain,
    authority.authority,
):
    cli.add_command(_command)


def main() -> None:
    run_program(cli, "cancho-gpu")
