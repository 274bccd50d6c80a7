"""Scatter-add and a recurrent scan on two CPU threads, in turn with PyTorch.

Both sides get the same i64 indices. "In place" is a donated argument against `index_add_`.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from versus_torch import Work, alternate, normal

import cancho_gpu as cg

Case = tuple[str, Work, Work]


def added(x: cg.Array, updates: cg.Array, ids: cg.Array) -> cg.Array:
    return cg.hlo.scatter(x, updates, "add", row=ids)


def checked(name: str, own: Work, peer: Work) -> Case:
    np.testing.assert_allclose(own(), peer(), rtol=1e-4, atol=1e-3)  # type: ignore[call-overload]
    return name, own, peer


def index_add(threads: int, count: int, shape: tuple[int, ...], *, in_place: bool) -> Case:
    x, updates = normal(*shape), normal(count, *shape[1:])
    ids = np.random.default_rng(0).integers(0, shape[0], count)
    rest = " d" * (len(shape) - 1)
    axes = {"x": "row" + rest, "updates": "n" + rest, "ids": "n"}
    own = cg.jit(added, threads=threads, donate="x" * in_place, axes=axes)
    peer = torch.Tensor.index_add_ if in_place else torch.Tensor.index_add
    theirs = torch.tensor(x), 0, torch.from_numpy(ids), torch.from_numpy(updates)
    name = f"{count} into {' × '.join(map(str, shape))}{', in place' * in_place}"
    return checked(name, partial(own, x, updates, ids), partial(peer, *theirs))


def along_rows(threads: int, rows: int, n: int) -> Case:
    x, updates = normal(rows, n), normal(rows, n) + 1
    ids = np.random.default_rng(0).integers(0, n, (rows, n))
    own = cg.jit(added, threads=threads, x="b row", updates="b n", ids="b n")
    theirs = torch.from_numpy(x), 1, torch.from_numpy(ids), torch.from_numpy(updates)
    name = f"along each row of {rows} × {n}"
    return checked(name, partial(own, x, updates, ids), partial(torch.scatter_add, *theirs))


def recurrence(threads: int, turns: int, d: int) -> Case:
    xs, w = normal(turns, d), normal(d, d) / d

    @cg.jit(threads=threads, xs="t d", w="d e")
    def own(xs: cg.Array, w: cg.Array) -> Any:
        def step(h: cg.Array, x: cg.Array) -> tuple[cg.Array, cg.Array]:
            h = cg.hlo.tanh(cg.ops.matmul(h, w, "d").rename(e="d") + x)
            return h, h

        return cg.hlo.scan(step, cg.hlo.slice(xs, t=0), xs)[1]

    def peer(xs: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        h = xs[0]
        return torch.stack([h := torch.tanh(h @ w + x) for x in xs])

    name = f"scan of {turns} turns of width {d}"
    return checked(name, partial(own, xs, w), partial(peer, *map(torch.from_numpy, (xs, w))))


def cases(threads: int) -> Iterator[Case]:
    yield index_add(threads, 1 << 20, (1000,), in_place=False)
    yield index_add(threads, 1 << 20, (1 << 20,), in_place=False)
    yield index_add(threads, 1 << 17, (10_000, 16), in_place=False)
    yield index_add(threads, 1 << 16, (10_000, 64), in_place=False)
    yield index_add(threads, 8192, (4096, 768), in_place=False)
    yield index_add(threads, 8192, (50_257, 768), in_place=True)
    yield along_rows(threads, 1024, 1024)
    yield recurrence(threads, 1000, 64)


def main() -> None:
    torch.set_num_threads(2)
    print("| Case | ms | PyTorch | Ratio |\n|---|---|---|---|")
    for name, own, peer in cases(threads=2):
        mine, theirs = (seconds * 1e3 for seconds in alternate(own, peer))
        print(f"| {name} | {mine:.2f} | {theirs:.2f} | {theirs / mine:.2f} |", flush=True)


if __name__ == "__main__":
    main()
