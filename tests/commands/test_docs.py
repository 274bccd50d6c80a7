"""The examples in the docs, run in the order in which a reader meets them."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from huggingface_hub.utils import disable_progress_bars
from support.bundles import bench
from support.tools import ROOT, command, specialize, tool

from cancho_gpu.frontend.signatures import BASE, CALLED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


RELEASES = ["8b3be4a", "e8580a2"]  # the commits whose examples must still run
# What a release printed, and what has since become true in its place.
CORRECTED = {
    "read files        FILE\n": "read files        FILE, and each file ...\n",
    "cpu, emu-cuda": "cpu, ...emu-cuda",
}
# A line of a console example: settings, which program, its words, and then what it prints.
TRANSCRIPT = r"^\$ ((?:\w+=\S+ )*)cancho-(gpu|bench) (.*)\n((?:(?:[^$\n].*)?\n)*)"


def blocks(page):
    return re.findall(
        r"^```(chx|console|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    )


def run_transcript(text, folder):
    """Runs each command, and compares what it prints. `...` is any text, and alone any lines."""
    for settings, program, line, expected in re.findall(TRANSCRIPT, text, re.MULTILINE):
        env = dict(setting.split("=") for setting in settings.split())
        run = command if program == "gpu" else bench
        result = run(*shlex.split(line), cwd=folder, env=env)
        printed = result.stdout + result.stderr
        lines = (
            "(?:.*\n)+" if line == "...\n" else ".*".join(map(re.escape, line.split("...")))
            for line in expected.splitlines(keepends=True)
        )
        assert re.fullmatch("".join(lines), printed), printed


def run_examples(page, examples, folder):
    """Runs a page's blocks in order, in an empty folder that gets a link to `examples`."""
    (folder / "examples").symlink_to(examples)
    for language, text in blocks(page):
        if language == "python":
            (folder / "example.py").write_text(text)  # `cg.vectorize` reads a function's source
            subprocess.run([sys.executable, "example.py"], cwd=folder, check=True)
        elif language == "console":
            run_transcript(text, folder)
        elif named := re.match(r"// (\S+\.chx)\n", text):
            (folder / named[1]).write_text(text)
        else:
            specialize(text)


@pytest.fixture(autouse=True)
def no_progress_bars(monkeypatch):
    """For a model's first download, in this process or in a new one."""
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with disable_progress_bars():
        yield


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples(page, tmp_path):
    run_examples(page, ROOT / "examples", tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES)
def test_the_examples_of_a_release_run_unchanged(release, tmp_path, subtests):
    words = [tool("git"), "archive", release, "README.md", "docs", "examples"]
    archive = subprocess.run(words, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"outside data: this checkout's history does not reach {release}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    pages = list(filter(blocks, sorted(tmp_path.rglob("*.md"))))
    assert tmp_path / "README.md" in pages
    for page in pages:
        for old, new in CORRECTED.items():
            page.write_text(page.read_text().replace(old, new))
        with subtests.test(page.name), tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            run_examples(page, tmp_path / "examples", Path(folder))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    targets = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_operation():
    words = set(re.findall(r"\w+", (ROOT / "docs/language.md").read_text()))
    assert {*BASE, *CALLED} - words == set()
