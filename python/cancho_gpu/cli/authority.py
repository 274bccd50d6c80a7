"""`authority`, and the table of what each command may do. The tests hold the commands to it."""

from __future__ import annotations

import json

import click

POWERS = {
    "read_files": "read files",
    "write_files": "write files",
    "start_compiler": "start a compiler",
    "load_native_code": "load native code",
    "use_network": "use the network",
}

_CACHE = "the kernel cache"
_MACHINE = f"{_CACHE}; the system's accounts of its processors"
_FILE = "FILE, and each file that it names in a `use`"
_TABLE = "the table of tuned schedules"
_SCRATCH = f"{_CACHE}; the compiler's temporary files"

# Whatever loads the extension may do all that the extension can.
_DEVICES = {
    "read_files": _MACHINE,
    "write_files": _SCRATCH,
    "start_compiler": "the C or C++ compiler ($CC, $CXX); Zig, NVRTC, hipRTC, Metal's or WebGPU's",
    "load_native_code": "our extension, wgpu, wasmtime, GPU drivers and compiled kernels",
}
_UNUSED = "nothing, though the extension could"
_READER = {
    "read_files": "FILE",
    "write_files": _UNUSED,
    "start_compiler": _UNUSED,
    "load_native_code": "our extension, to map files",
}
_MODELS = {
    **_DEVICES,
    "read_files": f"MODEL; Ollama's stores; Hugging Face's cache and token; {_TABLE}; {_MACHINE}",
    "write_files": f"Hugging Face's cache; {_SCRATCH}",
    "use_network": "Hugging Face, only for a MODEL that is not on this machine",
}
_TOKENIZER = {
    **_MODELS,
    "read_files": "TOKENIZER; Hugging Face's cache and token",
    "write_files": "Hugging Face's cache",
    "start_compiler": "it starts none, but the extension that maps a GGUF could",
    "load_native_code": "our extension, and the `tokenizers` package",
}
_SERVING = {
    "read_files": f"the --chat-template FILE; {_MODELS['read_files']}",
    "write_files": f"Ray's temporary files; {_MODELS['write_files']}",
    "start_compiler": f"Ray's processes; {_MODELS['start_compiler']}",
    "load_native_code": f"the server's packages and Ray; {_MODELS['load_native_code']}",
    "use_network": f"Ray's cluster, if there are replicas; {_MODELS['use_network']}",
}

# For each command, the powers that it has, and what it uses them on.
AUTHORITY: dict[str, dict[str, str]] = {
    "check": {"read_files": _FILE},
    "emit": {"read_files": f"{_FILE}; the names in DIR", "write_files": "DIR, and the files in it"},
    "fmt": {
        "read_files": "each PATH, and the *.chx under it",
        "write_files": "those files, by way of a draft beside each; none with --check or --diff",
    },
    "lsp": {
        "read_files": "each file that an open one names in a `use`; the list of its folder",
        "use_network": "only the pair of local sockets by which asyncio wakes itself",
    },
    "explain": {},
    "authority": {},
    "devices": _DEVICES,
    "run": {
        **_DEVICES,
        "read_files": f"{_FILE}; each --in PATH; {_TABLE}; {_MACHINE}",
        "write_files": f"each --out PATH, by way of a draft beside it; {_SCRATCH}",
    },
    "tune": {
        **_MODELS,
        "read_files": f"{_FILE}; each --in PATH; {_MODELS['read_files']}",
        "write_files": f"{_TABLE}; {_MODELS['write_files']}",
    },
    "build": {
        **_MODELS,
        "read_files": f"each {_FILE}; each --weights PATH; DIR; {_MODELS['read_files']}",
        "write_files": f"DIR, by way of a draft beside it; {_MODELS['write_files']}",
    },
    "c-api": {},
    "ascend": {},
    "generate": _MODELS,
    "embed": {
        **_MODELS,
        "read_files": f"the --file of texts; {_MODELS['read_files']}",
        "write_files": f"the --out PATH, by way of a draft beside it; {_MODELS['write_files']}",
    },
    "rerank": {**_MODELS, "read_files": f"the --file of texts; {_MODELS['read_files']}"},
    "chat": {
        **_MODELS,
        "read_files": f"REQUEST.json; the --chat-template FILE; {_MODELS['read_files']}",
    },
    "serve": {
        **_SERVING,
        "use_network": f"it listens on --host and --port; {_SERVING['use_network']}",
    },
    "batch": {
        **_SERVING,
        "read_files": f"REQUESTS.jsonl; ANSWERS.jsonl; {_SERVING['read_files']}",
        "write_files": f"ANSWERS.jsonl; {_SERVING['write_files']}",
    },
    "bench": {
        **_MODELS,
        "write_files": f"the --trace and --roofline FILE; {_MODELS['write_files']}",
    },
    "pull": {
        **_READER,
        "read_files": "MODEL; Ollama's stores; Hugging Face's cache and token",
        "write_files": "Hugging Face's cache; a GGUF's header, in a temporary folder",
        "load_native_code": "our extension, and the `tokenizers` package",
        "use_network": _MODELS["use_network"],
    },
    "models": {**_READER, "read_files": "Ollama's stores; Hugging Face's cache"},
    "gguf": _READER,
    "safetensors": _READER,
    "tokenize": {**_TOKENIZER, "read_files": f"CORPUS; {_TOKENIZER['read_files']}"},
    "detokenize": {
        **_TOKENIZER,
        "read_files": f"IDS; {_TOKENIZER['read_files']}",
        "load_native_code": "our extension, and the packages `tokenizers` and `llguidance`",
    },
    "sample": {
        "read_files": "LOGITS.f32",
        "write_files": "it writes none, but the extension that has the sampler could",
        "start_compiler": "likewise",
        "load_native_code": "our extension",
    },
}

# Third-party packages with extension modules that even a command with no powers may import.
NATIVE_PACKAGES = ("numpy", "ml_dtypes", "islpy")

NOTE = (
    "Every command may also read stdin, print, and read installed Python packages, for which"
    f" Python may cache bytecode. Some of them ({', '.join(NATIVE_PACKAGES)}) hold native code of"
    " their own. This report is tested, but it is not a sandbox."
)


@click.command()
@click.argument("command", required=False, type=click.Choice(list(AUTHORITY)), metavar="[COMMAND]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def authority(command: str | None, as_json: bool) -> None:
    """List what each command may do, or what COMMAND may."""
    report = {
        name: {power: granted.get(power) for power in POWERS}
        for name, granted in AUTHORITY.items()
        if command in (None, name)
    }
    if as_json:
        whole = {"commands": report, "native_packages": NATIVE_PACKAGES, "note": NOTE}
        click.echo(json.dumps(whole, indent=2))
        return
    width = max(map(len, POWERS.values()))
    for name, powers in report.items():
        click.echo(name)
        for power, scope in powers.items():
            click.echo(f"  {POWERS[power]:{width}}  {scope or 'no'}")
        click.echo()
    click.echo(click.wrap_text(NOTE))
