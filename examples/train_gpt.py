"""Trains a small GPT on the bytes of a text file, with AdamW. It goes on from its checkpoint.

python examples/train_gpt.py TEXT [--steps 2000] [--checkpoint gpt.npz] [--device cpu]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

import cancho_gpu as cg
from cancho_gpu import hlo, ops

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 16
RATE, BETAS, EPS, DECAY = 1e-3, (0.9, 0.99), 1e-8, 0.1

Arrays = dict[str, Any]


def initial_state(device: str, layers: int = LAYERS, width: int = WIDTH) -> Arrays:
    """Each weight and its two moments. A matrix is random, and a gain is 1."""
    shapes = {"embed": {"byte": 256, "d": width}, "place": {"t": CONTEXT, "d": width}}
    for n in range(layers):
        shapes |= {f"{n}.{name}": {"d": width, "e": width} for name in "qkv"}
        shapes |= {f"{n}.out": {"e": width, "d": width}}
        shapes |= {
            f"{n}.up": {"d": width, "f": 4 * width},
            f"{n}.down": {"f": 4 * width, "d": width},
        }
        shapes |= {f"{n}.norm1": {"d": width}, f"{n}.norm2": {"d": width}}
    state, random = {}, np.random.default_rng(0)
    for name, lengths in (shapes | {"norm": {"d": width}}).items():
        zeros = np.zeros([*lengths.values()], np.float32)
        w = zeros + 1 if zeros.ndim == 1 else 0.02 * random.standard_normal(zeros.shape, np.float32)
        state[name] = [cg.asarray(x, device, [*lengths]) for x in (w, zeros, zeros.copy())]
    return state


def block(w: Arrays, n: int, x: cg.Array) -> cg.Array:
    y = ops.layer_norm(x, "d", w[f"{n}.norm1"])
    q, k, v = (hlo.reshape(ops.matmul(y, w[f"{n}.{p}"], "d"), "e", h=HEADS, c=None) for p in "qkv")
    y = ops.attention(q, k.rename(t="key"), v.rename(t="key"), "key", "c", causal="t")
    x = x + ops.matmul(hlo.reshape(y, "h c", e=None), w[f"{n}.out"], "e")
    y = ops.gelu(ops.matmul(ops.layer_norm(x, "d", w[f"{n}.norm2"]), w[f"{n}.up"], "d"))
    return x + ops.matmul(y, w[f"{n}.down"], "f")


def loss(w: Arrays, inputs: cg.Array, targets: cg.Array) -> cg.Array:
    x = ops.embedding(w["embed"], inputs, "byte") + w["place"]
    for n in range(sum(name.endswith(".up") for name in w)):
        x = block(w, n, x)
    logits = ops.matmul(ops.layer_norm(x, "d", w["norm"]), w["embed"], "d")
    return ops.mean(ops.cross_entropy(logits, targets, "byte"), "batch t")


def adamw(own: list[cg.Array], g: cg.Array, count: cg.Array) -> list[cg.Array]:
    w, m, v = own
    m = BETAS[0] * m + (1 - BETAS[0]) * g
    v = BETAS[1] * v + (1 - BETAS[1]) * (g * g)
    first, second = (1 - beta**count for beta in BETAS)
    return [w * (1 - RATE * DECAY) - (RATE / first) * m / (hlo.sqrt(v / second) + EPS), m, v]


@cg.jit(inputs="batch t", targets="batch t", donate="state")
def step(state: Arrays, inputs: Any, targets: Any, count: Any) -> tuple[Arrays, cg.Array]:
    """Update number `count`, from 1, as one program: the loss, its gradients and AdamW."""
    weights = {name: w for name, (w, _, _) in state.items()}
    value, gradients = cg.value_and_grad(loss)(weights, inputs, targets)
    return {name: adamw(state[name], gradients[name], count) for name in state}, value


def batch(text: Any, number: int) -> tuple[Any, Any]:
    """Random stretches of the text, and the same one byte further on."""
    starts = np.random.default_rng(number).integers(len(text) - CONTEXT, size=(BATCH, 1))
    places = starts + np.arange(CONTEXT)
    return text[places].astype(np.int32), text[places + 1].astype(np.int32)


def train(text: Any, steps: int, checkpoint: Path, device: str) -> None:
    state, done = initial_state(device), 0
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            done = int(saved["done"])
            for name, (w, _, _) in state.items():
                state[name] = [cg.asarray(x, device, w.axes) for x in saved[name]]
    for count in (bar := trange(done + 1, steps + 1, initial=done, total=steps, unit="step")):
        state, value = step(state, *batch(text, count), np.array(count, np.float32))
        bar.set_postfix(loss=f"{value.numpy():.3f}", refresh=False)
        if count % 200 == 0 or count == steps:
            arrays: Arrays = {name: np.stack(each) for name, each in state.items()}
            np.savez(draft := checkpoint.with_suffix(".draft.npz"), done=count, **arrays)
            draft.replace(checkpoint)  # so that an interruption leaves the last one whole


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a small GPT on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--checkpoint", type=Path, default=Path("gpt.npz"))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not options.text.is_file() or options.text.stat().st_size <= CONTEXT:
        parser.error(f"{options.text} must be a file of more than {CONTEXT} bytes")
    train(np.fromfile(options.text, np.uint8), options.steps, options.checkpoint, options.device)
