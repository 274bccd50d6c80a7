"""Layouts, padding, diagonals, ranges, the lightning indexer and cross products."""

import numpy as np
import torch
from torch.nn import functional

from ascend.oracles import case, integers, uniform


def blocks(x):
    """A matrix as [row block, column block, 16, 16]."""
    x = functional.pad(x, (0, -x.shape[-1] % 16, 0, -x.shape[-2] % 16))
    return x.unfold(-2, 16, 16).unfold(-2, 16, 16)


def nz(x):
    return blocks(x).transpose(-3, -4)


def nc1hwc0(x):
    return functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 16)).unfold(1, 16, 16)


def unpacking(pack):
    """The oracle that finds each element where `pack` puts its number."""

    def unpack(x, out):
        numbers = pack(torch.arange(1, np.prod(out) + 1).reshape(out))
        return x[numbers > 0][numbers[numbers > 0].argsort()].reshape(out)

    return unpack


for there, back, pack, shape in (
    ("ND2NZ", "NZ2ND", nz, (2, 17, 35)),
    ("ND2FZ", "FZ2ND", blocks, (33, 20)),
    ("NCHW2NC1HWC0", "NC1HWC0toNCHW", nc1hwc0, (2, 19, 2, 3)),
):
    case(f"TransData{there}", pack, x=shape)
    case(f"TransData{back}", unpacking(pack), x=tuple(pack(torch.zeros(shape)).shape), out=shape)
case("NpuFormatCast", nz, x=(17, 35), format=29)
case("NpuFormatCast", lambda x: x, format=2)
case("AsStrided", torch.as_strided, size=[4, 2, 3], strides=[7, 0, 2], offset=5)
case("PixelShuffle", torch.pixel_shuffle, x=(2, 8, 3, 2), factor=2)
case("PixelUnshuffle", torch.pixel_unshuffle, x=(2, 2, 6, 3), factor=3)
case("ChannelShuffle", torch.channel_shuffle, x=(2, 6, 2, 3), groups=2)
WINDOW = {"kernel": [2, 3], "dilation": [2, 1], "padding": [0, 1], "stride": [1, 2]}
case("Im2col", functional.unfold, x=(2, 3, 5, 6), **WINDOW)
case("Col2Im", functional.fold, x=(2, 18, 9), size=[5, 6], **WINDOW)

case(
    "ConstantPadNd",
    lambda x, value: functional.pad(x, [0, 3, -1, 2, 1, 0], value=value),
    padding=[1, 0, -1, 2, 0, 3],
)
for kind in ("Reflection", "Replication", "Circular"):
    for rank in (1, 2, 3):
        case(
            f"{kind}Pad{rank}d",
            lambda x, padding, name=f"{kind}Pad{rank}d": getattr(torch.nn, name)(padding)(x),
            x=(2, *(3, 4, 5)[-rank:]),
            padding=[4, 1, -1, 2, 1, 0][: 2 * rank],
        )

for offset in (1, -2):
    case("Tril", torch.tril, offset=offset)
    case("Triu", torch.triu, offset=offset)
    case("Diagonal", lambda x, offset: torch.linalg.diagonal(x, offset=offset), offset=offset)
    case("DiagFlat", torch.diagflat, x=(2, 2), offset=offset)
case("Tril", torch.tril, x=integers(0, 2, (3, 4), torch.bool), offset=2**40)
for shape in ((4,), (4, 5)):
    case("Diag", torch.diag, x=shape, offset=-1)
case("Trace", torch.trace, x=(4, 5))
case("Trace", torch.trace, x=integers(100, 127, (4, 5), torch.int8))
for shape, wrap in (((9, 3), True), ((9, 3), False), ((3, 3, 3), True)):
    case("InplaceFillDiagonal", torch.Tensor.fill_diagonal_, x=shape, wrap=wrap)
case("Eye", lambda out: torch.eye(*out, dtype=torch.float64), out=(4, 5))


def arange(start, end, step):
    dtype = torch.float64 if isinstance(step, float) else torch.int64
    return torch.arange(start, end, step, dtype=dtype)


for start, end, step in ((-1.5, 2.0, 0.4), (0.0, 0.3, 0.1), (2**40, 2**40 - 9, -2), (3, 3, 1)):
    case("Arange", arange, start=start, end=end, step=step)
for steps in (7, 1):
    case(
        "Linspace",
        lambda start, end, steps: torch.linspace(start, end, steps, dtype=torch.float64),
        steps=steps,
    )
case(
    "Linspace",
    lambda start, end, steps: torch.linspace(start, end, steps, dtype=torch.int64),
    start=-7,
    end=20,
    steps=5,
)
case(
    "LogSpace",
    lambda start, end, steps, base: torch.logspace(start, end, steps, base, dtype=torch.float64),
    end=-2.5,
    steps=6,
)
case(
    "OneHot",
    lambda ids, classes, on, off: off + (on - off) * functional.one_hot(ids, classes).double(),
    ids=integers(0, 5, (2, 3)),
    classes=5,
)

case(
    "LightningIndexer",
    lambda query, key, weights: torch.einsum(
        "qh,qkh->qk", weights, torch.einsum("qhd,khd->qkh", query, key).relu()
    ),
    query=(3, 2, 4),
    key=(5, 2, 4),
    weights=(3, 2),
)
case("DenseLightningIndexerSoftmaxLse", lambda scores: (scores.logsumexp(-1), scores.softmax(-1)))
case(
    "DenseLightningIndexerGradKLLoss",
    lambda scores, target: torch.func.grad(
        lambda x: functional.kl_div(x.log_softmax(-1), target, reduction="sum")
    )(scores),
    target=uniform(0, 0.3),
)

case(
    "LinalgCross",
    lambda x, other, dim: torch.linalg.cross(x, other, dim=dim),
    x=(2, 3, 3),
    other=(1, 3, 3),
    dim=1,
)
