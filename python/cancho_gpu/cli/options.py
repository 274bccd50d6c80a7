"""Options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cancho_gpu.ir.targets import F64_MODES, MATH_TIERS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

threads = click.option(
    "--threads", type=int, metavar="N", help="CPU threads.  [default: all that can run]"
)
entry = click.option(
    "--entry", metavar="NAME", help="The algo or plan to take.  [default: the file's last]"
)
inputs = click.option(
    "--in",
    "inputs",
    nargs=2,
    multiple=True,
    metavar="NAME PATH",
    help="Read a tensor from .npy or text.",
)
chat_template = click.option(
    "--chat-template", type=Path, metavar="FILE", help="A Jinja template, in place of the model's."
)

lora = click.option(
    "--lora",
    multiple=True,
    metavar="ADAPTER",
    help="A LoRA adapter: PEFT's folder or id, or a GGUF. May be repeated.",
)

cache_type = click.option(
    "--cache-type",
    type=click.Choice(("auto", "q8")),
    default="auto",
    show_default=True,
    help="Of the KV cache: f16, or f32 in exact math; or q8, which is half of f16.",
)

_SPECS = ("auto", "head", "ngram", "off")


class ByteSize(click.ParamType):  # type: ignore[type-arg, unused-ignore] # generic in later clicks
    """A number of bytes, such as 500MB or 4GiB."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (found := re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b?", str(value).lower())):
            self.fail(f"{value!r} is not a size, such as 500MB or 4GiB", param, ctx)
        power = " kmgt".index(found[2] or " ")
        return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


class WithSpec(click.Command):
    """A command in which a bare `--spec` means `auto`, and leaves the next argument alone."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rewritten = [
            "--spec=auto" if word == "--spec" and following not in _SPECS else word
            for word, following in zip(args[:end], [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, rewritten + args[end:])


def refuse_others(given: str, *, allowed: Collection[str]) -> None:
    """Refuses an option on the command line that means nothing beside what was `given`."""
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name not in allowed and source is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[-1]} cannot go with {given}")


def speculation(default: str | None) -> Decorator:
    meaning = "Drafts from the model's own head or from n-grams. Alone, it is auto."
    return together(
        click.option(
            "--spec", type=click.Choice(_SPECS), default=default, show_default=True, help=meaning
        ),
        click.option("--draft", metavar="MODEL", help="Drafts from a small model."),
        click.option(
            "--deterministic", is_flag=True, help="On a GPU, make tokens independent of the batch."
        ),
    )


def device(default: str | None) -> Decorator:
    shown = default or "the best one here"
    example = "cuda:1" if default else "cuda:1, or cuda,cpu to split a model"
    text = f"Where to run, such as {example}.  [default: {shown}]"
    return click.option("--device", default=default, metavar="D", help=text)


def generation(default_length: str) -> Decorator:
    """The options of `Model.generate`, under its names. Those that are not given are None."""
    numbers = [
        ("--temperature", float, "T", "0 is greedy.  [default: the model's, as for those below]"),
        ("--top-k", int, "K", "Sample from the K likeliest tokens."),
        ("--top-p", float, "P", "Sample from the likeliest that add up to P."),
        ("--min-p", float, "P", "Sample from those at least P times as likely as the best."),
        ("--repetition-penalty", float, "R", "Above 1, discourages tokens that are in the text."),
        ("--presence-penalty", float, "X", "Taken off the logit of a token that was generated."),
        ("--frequency-penalty", float, "X", "The same, for each time that it was."),
        ("--penalty-window", int, "N", "Penalise only the last N tokens; 0 is all."),
        ("--seed", int, "S", "Makes sampling repeatable."),
    ]
    decorators = [
        click.option(
            "-n",
            "--max-tokens",
            type=click.IntRange(min=0),
            metavar="N",
            help=f"Stop after this many tokens.  [default: {default_length}]",
        ),
        click.option(
            "--stop",
            multiple=True,
            metavar="TEXT",
            callback=lambda _context, _option, texts: texts or None,
            help="Stop before this text. May be repeated.",
        ),
        *(click.option(n, type=kind, metavar=m, help=text) for n, kind, m, text in numbers),
    ]
    return together(*decorators)


def together(*decorators: Decorator) -> Decorator:
    """One decorator for several, which apply as if they were written in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def math(default: str) -> Decorator:
    meaning = "`fast` may round a product's operands; `strict` gives all devices the same bits."
    return click.option(
        "--math", type=click.Choice(MATH_TIERS), default=default, show_default=True, help=meaning
    )


f64 = click.option(
    "--f64",
    type=click.Choice(F64_MODES),
    default="hardware",
    show_default=True,
    help="`software` computes f64 with integers on Metal and WebGPU, which have none.",
)
