"""Optional tools, the command line, and short forms of the API."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

import cancho_gpu as cg
from cancho_gpu.cli import main
from support.cache import SHARED_CACHE

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(what):
    """Skips the test, since a user may lack an optional tool. In CI it fails instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def tool(name):
    return shutil.which(name) or missing(name)


def installed(pattern, package):
    """The path of a file or folder of a package that `.ci/install` keeps out of the venv."""
    folder = Path(os.environ.get("CANCHO_TEST_ORACLES", ROOT / "build/oracles"))
    return next(folder.glob(pattern), None) or missing(f"{package} (see .ci/install)")


def command(*words, env=None, **options):
    """Runs `cancho-gpu`, and gives what `subprocess.run` would.

    It runs in this process, which saves starting Python, unless that could change the outcome.
    """
    words, env = list(map(str, words)), env or {}
    if _needs_new_process(words, env, options):
        return command_in_new_process(*words, env=env, **options)
    return _command_in_this_process(words, env, **options)


def command_in_new_process(*words, env=None, **options):
    """Runs `cancho-gpu` as a user would, for tests of start-up, signals and what is on disk."""
    argv = [sys.executable, "-m", "cancho_gpu", *map(str, words)]
    options.setdefault("timeout", 600)  # so that a command which never ends fails its test
    result = subprocess.run(
        argv, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def _needs_new_process(words, env, options):
    # These set up logging, signal handlers and Ray for the whole process.
    takes_over = words[:1] == ["serve"] or "--replicas" in words
    # Other libraries read their settings once, when they are imported.
    has_foreign_settings = not all(name.startswith("CANCHO_GPU_") for name in env)
    # A test with its own cache may damage it, and this process would have its libraries mapped.
    has_own_cache = {**os.environ, **env}.get("CANCHO_GPU_CACHE") != str(SHARED_CACHE)
    has_process_options = not options.keys() <= {"cwd", "input"}
    return takes_over or has_foreign_settings or has_own_cache or has_process_options


def _command_in_this_process(words, env, cwd=".", input=""):
    stdin, stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", write_through=True)
        for data in (input.encode(), b"", b"")
    )
    argv, status = ["cancho-gpu", *words], 0
    with (
        mock.patch.multiple(sys, argv=argv, stdin=stdin, stdout=stdout, stderr=stderr),
        mock.patch.dict(os.environ, env),
        contextlib.chdir(cwd),
        warnings.catch_warnings(),
    ):
        # As in a new Python: pytest would raise our warnings, and record the others.
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda *details: stderr.write(warnings.formatwarning(*details[:4]))
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    if isinstance(status, str):
        print(status, file=stderr)
        status = 1
    stdout.seek(0)
    stderr.seek(0)
    return subprocess.CompletedProcess(argv, status, stdout.read(), stderr.read())


def refused(rule, action, *args, **keywords):
    with pytest.raises(cg.Refusal) as caught:
        action(*args, **keywords)
    assert caught.value.rule == rule, str(caught.value)
    return caught.value


def specialize(text, **constants):
    return cg.parse(text).specialize(**constants)
