"""A training step of `examples/train_gpt.py` on two CPU threads, in turn with PyTorch's.

PyTorch has its fused attention and its fused AdamW, and one product for the queries, keys and
values. `--eager` leaves out `torch.compile`, which takes half a minute the first time.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples/train_gpt.py"))

Step = Callable[[Any, Any], float]  # from inputs and targets to the loss


def torch_loss(w: dict[str, Any], inputs: Any, targets: Any) -> Any:
    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, w[name].shape, w[name])

    x = functional.embedding(inputs, w["embed"]) + w["place"]
    for n in range(sum(name.endswith(".up") for name in w)):
        qkv = (norm(x, f"{n}.norm1") @ w[f"{n}.qkv"]).chunk(3, 2)
        heads = [each.unflatten(2, (EXAMPLE["HEADS"], -1)).transpose(1, 2) for each in qkv]
        y = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + y.transpose(1, 2).flatten(2) @ w[f"{n}.out"]
        x = x + functional.gelu(norm(x, f"{n}.norm2") @ w[f"{n}.up"]) @ w[f"{n}.down"]
    logits = functional.linear(norm(x, "norm"), w["embed"])
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def torch_step(state: dict[str, Any], loss: Callable[..., Any] = torch_loss) -> Step:
    """PyTorch's training, from a copy of the example's weights."""
    w = {name: torch.tensor(own.numpy()) for name, (own, _, _) in state.items()}
    for layer in [name.removesuffix(".q") for name in w if name.endswith(".q")]:
        w[f"{layer}.qkv"] = torch.cat([w.pop(f"{layer}.{part}") for part in "qkv"], 1)
    settings = (EXAMPLE[name] for name in ("RATE", "BETAS", "EPS", "DECAY"))
    optimiser = torch.optim.AdamW([x.requires_grad_() for x in w.values()], *settings, fused=True)

    def step(inputs: Any, targets: Any) -> float:
        optimiser.zero_grad()
        value = loss(w, torch.from_numpy(inputs).long(), torch.from_numpy(targets).long())
        value.backward()
        optimiser.step()
        return float(value.detach())

    return step


def our_step(state: dict[str, Any]) -> Step:
    counts = itertools.count(1)

    def step(inputs: Any, targets: Any) -> float:
        nonlocal state
        state, value = EXAMPLE["step"](state, inputs, targets, np.array(next(counts), np.float32))
        return float(value.numpy())

    return step


def main() -> None:
    from versus_torch import alternate

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--width", type=int, default=EXAMPLE["WIDTH"])
    options = parser.parse_args()
    torch.set_num_threads(2)
    state = EXAMPLE["initial_state"]("cpu", width=options.width)
    steps = {"PyTorch, eager": torch_step(state)}
    if not options.eager:
        steps["torch.compile"] = torch_step(state, torch.compile(torch_loss, fullgraph=True))
    steps = {"Ours": our_step(state), **steps}
    batch = EXAMPLE["batch"](np.fromfile(ROOT / "docs/language.md", np.uint8), 0)
    for _ in range(3):
        first, *others = (step(*batch) for step in steps.values())
        np.testing.assert_allclose(others, first, atol=1e-3)
    times = alternate(*(functools.partial(step, *batch) for step in steps.values()), seconds=0.3)
    print("| Step | ms | Over ours |\n|---|---|---|")
    for name, seconds in zip(steps, times, strict=True):
        print(f"| {name} | {seconds * 1e3:.1f} | {seconds / times[0]:.2f} |")


if __name__ == "__main__":
    main()
