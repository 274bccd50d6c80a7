"""Puts the folder of a bundle or ES module in place whole, and only ever over an older one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from cancho_gpu.diagnostics import Refusal
from cancho_gpu.drafts import draft_folder

MAGIC = b"cancho-gpu-bundle "
MODULE_MAGIC = b"// An ES module that cancho-gpu built "

# For each kind of folder: the file that marks it, how that starts, and the names of its own files.
_KINDS = [
    ("manifest", MAGIC, r"manifest|weights|\d+-\d+\.(so|cubin|metal)"),
    ("index.mjs", MODULE_MAGIC, r"index\.mjs|index\.d\.mts|kernels\.wasm|weights\.bin"),
]


def require_replaceable(folder: Path) -> None:
    with _as_refusal(folder):
        if not folder.exists():
            return
        if not folder.is_dir():
            raise Refusal("io", f"cannot write {folder}: it is not a folder")
        if os.path.samefile(folder, os.curdir):
            raise Refusal("io", f"cannot write {folder}: it is the current folder")
        own = next((names for mark, magic, names in _KINDS if _starts(folder / mark, magic)), None)
        for path in sorted(folder.iterdir()):
            if not (own and re.fullmatch(rf"{own}|\.DS_Store", path.name) and path.is_file()):
                message = f"cannot write {folder}: it holds {path.name}, which would be lost"
                raise Refusal("io", message, notes=["help: name a new folder, or remove this one"])


def _starts(path: Path, magic: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


@contextlib.contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which becomes `folder` if the block ends well."""
    real = Path(os.path.realpath(folder))
    with _as_refusal(folder), draft_folder(real.parent) as work:
        draft, old = work / "new", work / "old"
        try:
            draft.mkdir()
            yield draft
            require_replaceable(folder)
            if real.exists():
                real.rename(old)
            draft.rename(real)
        finally:
            if old.exists() and not real.exists():
                old.rename(real)


@contextlib.contextmanager
def _as_refusal(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal("io", f"cannot write {folder}: {error.strerror}") from None
