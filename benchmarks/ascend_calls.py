"""Times both phases of a warm `aclnnAdd` on 16 x 16 floats, beside `torch.add` from Python."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from timeit import repeat

import torch


def folder(part: str) -> str:
    words = [sys.executable, "-m", "cancho_gpu", "ascend", part]
    return subprocess.check_output(words, text=True).strip()


def ours() -> float:
    source, lib = Path(__file__).with_suffix(".cpp"), folder("lib")
    flags = [
        f"-I{folder('include')}",
        f"-L{lib}",
        f"-Wl,-rpath,{lib}",
        "-lascendcl",
        "-ldl",
        "-pthread",
    ]
    with tempfile.TemporaryDirectory() as built:
        subprocess.run(
            ["c++", "-O2", "-std=c++17", source, *flags, "-o", f"{built}/calls"], check=True
        )
        return float(
            subprocess.check_output(f"{built}/calls", env=os.environ | {"CANCHO_GPU_DEVICE": "cpu"})
        )


def main() -> None:
    x, y, out = torch.zeros(3, 16, 16)
    theirs = (
        median(repeat(lambda: torch.add(x, y, alpha=2, out=out), number=1000, repeat=200)) * 1e3
    )
    print(f"aclnnAdd, while another thread holds the GIL  {ours():.2f} µs")
    print(f"torch.add, from Python                        {theirs:.2f} µs")


if __name__ == "__main__":
    main()
