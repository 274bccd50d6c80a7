"""Finds the host's compilers."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from cancho_gpu.diagnostics import Refusal

_HOW_TO_GET_ONE = (
    "help: install one (Debian and Ubuntu: `apt install g++`; macOS: `xcode-select --install`),"
    " or run `pip install ziglang`"
)


def c_compiler() -> list[str]:
    return _find("C", "CC", ("cc", "gcc", "clang"))


def cxx_compiler(*, prefer_clang: bool = False) -> list[str]:
    names = ("clang++", "c++", "g++") if prefer_clang else ("c++", "g++", "clang++")
    return _find("C++", "CXX", names)


def zig_program() -> str | None:
    """The path of the `ziglang` package's program, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    return str(Path(package.origin).with_name("zig")) if package and package.origin else None


def _find(language: str, variable: str, names: Sequence[str]) -> list[str]:
    """The command in `variable`, else the system's compiler, else the `ziglang` package's."""
    if chosen := os.environ.get(variable, "").strip():
        try:
            program, *flags = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError as error:
            message = f"{variable} is `{chosen}`, which is not a command: {error}"
            raise Refusal("compiler", message) from None
        if path := shutil.which(program):
            return [os.path.abspath(path), *flags]
        message = f"{variable} names the {language} compiler `{program}`, which is not there"
        raise Refusal(
            "compiler", message, notes=[f"help: correct or unset {variable}", _HOW_TO_GET_ONE]
        )
    if path := next(filter(None, map(shutil.which, names)), None):
        return [os.path.abspath(path)]
    if zig := zig_program():
        return [zig, "cc" if language == "C" else "c++"]
    message = f"a {language} compiler is needed, and PATH has none of {', '.join(names)}"
    raise Refusal("compiler", message, notes=[_HOW_TO_GET_ONE])
