"""The real commands, watched in subprocesses, do no more than `authority` says."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.ggufs import raw_gguf
from support.tools import ROOT, command

import cancho_gpu
from cancho_gpu import _native
from cancho_gpu.cli import cli
from cancho_gpu.cli.authority import AUTHORITY, NATIVE_PACKAGES, POWERS

# The extension opens files, starts compilers and loads libraries where no audit hook sees it.
EXTENSION_POWERS = {"read_files", "write_files", "start_compiler", "load_native_code"}
DRIVER = re.compile(r"libcuda|libnv|Metal|hip|wgpu|vulkan")
SYSTEM_LIBRARY = re.compile(r"(/usr)?/lib(64)?/")
PACKAGE = Path(cancho_gpu.__file__).parent
RULES = ROOT / "docs/rules.md"  # a wheel has it inside the package
INSTALLED = [PACKAGE, RULES, *(p for p in sys.path if re.search(r"/python3[\d.]*(/|$|\.zip)", p))]

SOFTMAX = ["k.chx", "n=8", "rows=3"]
# isl is imported only for a proof that ranges cannot settle.
INTERLEAVED = """algo k dyn n out y: f32[6 * n] { grid i over n
    store zeros f32[1] -> y[4 * i] store zeros f32[1] -> y[2 * i + 1] } schedule k for cpu {}"""

STOP_AT_ONCE = "import asyncio, uvicorn; uvicorn.Server.main_loop = lambda _: asyncio.sleep(0)"

# The words, and all that may be read and written, where no unseen code could add to it.
CASES = [
    (["check", *SOFTMAX, "--run"], {"k.chx"}, set()),
    (["check", "isl.chx"], {"isl.chx"}, set()),
    (["emit", SOFTMAX[0], "out", *SOFTMAX[1:], "--run"], {"k.chx", "out"}, {"out"}),
    (["fmt", "sub"], {"sub"}, {"sub"}),
    (["fmt", "--diff", "k.chx"], {"k.chx"}, set()),
    (["fmt", "--check", "k.chx"], {"k.chx"}, set()),
    (["lsp"], set(), set()),
    (["explain", "race"], set(), set()),
    (["authority"], set(), set()),
    (["devices"], None, None),
    (["models"], None, None),
    (["pull", "MODEL"], None, None),
    (["gguf", "m.gguf", "--sum"], None, None),
    (["safetensors", "m.safetensors", "--sum"], None, None),
    (["run", *SOFTMAX, "--out", "y", "y.npy", "--verify"], None, None),
    (["tune", *SOFTMAX, "--seconds", "1"], None, None),
    (["build", *SOFTMAX, "-o", "bundle"], None, None),
    (["c-api"], set(), set()),
    (["ascend"], set(), set()),
    (["generate", "MODEL", "Hi", "-n", "2"], None, None),
    (["chat", "MODEL", "--chat-template", "t.jinja", "-n", "2"], None, None),
    (["embed", "EMBEDDER", "Hi", "--out", "y.npy"], None, None),
    (["rerank", "RERANKER", "Hi", "Ho"], None, None),
    (["serve", "MODEL", "--port", "0"], None, None),
    (["batch", "MODEL", "none.jsonl", "answers.jsonl"], None, None),
    (["tokenize", "MODEL", "k.chx"], None, None),
    (["detokenize", "MODEL", "none.jsonl"], None, None),
    (["sample", "row.f32", "2", "1", "1", "0", "0"], None, None),
    (["bench", "MODEL", "--prompt-tokens", "2", "--new-tokens", "2", "--repeats", "1"], None, None),
]


@pytest.fixture(scope="module")
def report():
    return json.loads(command("authority", "--json").stdout)["commands"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from support.models import save_random_llama

    return save_random_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def embedder(tmp_path_factory):
    from support.encoders import save_embedder, save_transformer

    transformer = save_transformer(tmp_path_factory.mktemp("bert"), "bert")
    return save_embedder(tmp_path_factory.mktemp("embedder"), transformer)


@pytest.fixture
def reranker(tmp_path_factory):
    from support.encoders import save_transformer

    folder = tmp_path_factory.mktemp("reranker")
    return save_transformer(folder, "bert", "AutoModelForSequenceClassification", num_labels=1)


@pytest.fixture
def folder(tmp_path):
    shutil.copy(ROOT / "examples/softmax.chx", tmp_path / "k.chx")
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "row.f32").write_bytes(bytes(8))
    (tmp_path / "none.jsonl").touch()
    (tmp_path / "sub").mkdir()
    for name in ("isl.chx", "sub/messy.chx"):
        (tmp_path / name).write_text(INTERLEAVED)
    (tmp_path / "m.gguf").write_bytes(raw_gguf())
    (tmp_path / "m.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return tmp_path.resolve()


def is_under(path, folders):
    return any(Path(path).resolve().is_relative_to(Path(top).resolve()) for top in folders)


def is_declared_library(path):
    """Python's own, a declared package's (wheels keep some in `NAME.libs`), or the system's."""
    homes = [Path(importlib.util.find_spec(name).origin).parent for name in NATIVE_PACKAGES]
    if "-packages/" in path:
        return is_under(path, [*homes, *(home.with_suffix(".libs") for home in homes)])
    return not DRIVER.search(path) and (
        SYSTEM_LIBRARY.match(path) or is_under(path, [sys.base_prefix])
    )


def observe(folder, *words, extra=""):
    """For each power that the command used, the evidence."""
    log, observer = folder / "log.json", ROOT / "tests/support/observer.py"
    # -B and -P: no bytecode is written, and the observer's own folder is not searched for modules.
    argv = [sys.executable, "-B", "-P", observer, log, extra, *words]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(argv, cwd=folder, env=env, input="Hi", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(log.read_text())
    used = {
        "read_files": [
            path
            for path in seen["read"]
            if not is_under(path, INSTALLED) and Path(path) != PACKAGE.parent
        ],
        "write_files": seen["written"],
        "start_compiler": seen["processes"],
        "load_native_code": [path for path in seen["libraries"] if not is_declared_library(path)],
        "use_network": seen["sockets"],
    }
    if any(Path(path).name == Path(_native.__file__).name for path in seen["libraries"]):
        for power in EXTENSION_POWERS:
            used[power].append("the extension")
    return {power: evidence for power, evidence in used.items() if evidence}


def excess(used, granted):
    return {power: evidence for power, evidence in used.items() if not granted[power]}


def test_every_command_is_declared_and_watched():
    assert set(AUTHORITY) == set(cli.commands) == {words[0] for words, _, _ in CASES}
    assert all(set(granted) <= set(POWERS) for granted in AUTHORITY.values())


def test_the_report(report):
    def granted(name):
        return {power for power, scope in report[name].items() if scope}

    assert granted("check") == {"read_files"}
    assert granted("emit") == granted("fmt") == {"read_files", "write_files"}
    assert granted("explain") == granted("authority") == set()
    online = {name for name in report if "use_network" in granted(name)}
    online.remove("lsp")  # for asyncio's pair of local sockets
    of_models = "generate chat embed rerank bench tokenize detokenize tune build serve batch pull"
    assert online == set(of_models.split())
    assert re.findall(r"^[\w-]+$", command("authority").stdout, re.MULTILINE) == list(report)
    assert command("authority", "chekc").returncode == 2


@pytest.mark.parametrize(
    ("words", "read", "written"), CASES, ids=[" ".join(c[0][:2]) for c in CASES]
)
def test_a_command_does_no_more_than_it_says(words, read, written, report, folder, request):
    models = ("MODEL", "EMBEDDER", "RERANKER")
    words = [request.getfixturevalue(word.lower()) if word in models else word for word in words]
    used = observe(folder, *words, extra=STOP_AT_ONCE if words[0] == "serve" else "")
    assert excess(used, report[words[0]]) == {}
    assert ("use_network" in used) == (words[0] in ("serve", "lsp"))  # as the model is a folder
    if read is None:
        assert "the extension" in used["load_native_code"] or words[0].endswith("tokenize")
        return
    for power, names in (("read_files", read), ("write_files", written)):
        allowed = [folder / name for name in names]
        assert [path for path in used.get(power, []) if not is_under(path, allowed)] == []
        assert (power in used) == bool(names)


LIBC = "import ctypes; libc = ctypes.CDLL(None); "
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


@pytest.mark.parametrize(
    ("extra", "powers"),
    [
        ("open('k.chx').close()", {"read_files"}),
        ("open('new', 'w').close()", {"write_files"}),
        ("import os; os.remove('k.chx')", {"write_files"}),
        ("import subprocess; subprocess.run(['true'])", {"start_compiler"}),
        ("import socket; socket.socket().close()", {"use_network"}),
        ("import cancho_gpu._native", EXTENSION_POWERS),
        ("import tokenizers", {"load_native_code"}),
        # These go round the audit hooks, as native code would.
        (LIBC + "libc.system(b'true')", {"start_compiler"}),
        pytest.param(LIBC + "libc.socket(2, 1, 0)", {"use_network"}, marks=linux),
        pytest.param(LIBC + "libc.dlopen(b'EXTENSION', 1)", EXTENSION_POWERS, marks=linux),
    ],
)
def test_the_observer_catches(extra, powers, report, folder):
    used = observe(folder, "authority", extra=extra.replace("EXTENSION", _native.__file__))
    assert set(excess(used, report["authority"])) == powers
