"""Gathering, scattering and embeddings."""

import numpy as np
import torch
from torch.nn import functional

from ascend.oracles import booleans, case, integers

TABLE = (7, 4)


def distinct(limit, *shape):
    return lambda draw: draw.permutation(limit)[: np.prod(shape)].reshape(shape)


def take(x, dim, index):
    return x.movedim(dim, 0)[index].movedim(
        list(range(index.ndim)), [dim % x.ndim + at for at in range(index.ndim)]
    )


case("Gather", torch.gather, dim=1, index=integers(0, 5, (3, 7, 4)))
case("Gather", torch.index_select, dim=-1, index=integers(0, 6, (4,), torch.int32))
case("Gather", take, dim=1, index=integers(0, 5, (2, 4)))
case(
    "GatherV2",
    lambda x, index: torch.stack([take(a, 1, i) for a, i in zip(x, index, strict=True)]),
    batch_dims=1,
    dim=2,
    index=integers(0, 6, (3, 2, 4)),
)
case("IndexSelect", torch.index_select, index=integers(0, 3, (4,)))
case("IndexSelect", torch.index_select, dim=1, index=integers(0, 3, (0,)))
PAIR = [integers(-3, 3, (2, 1)), integers(-5, 5, (4,))]
case("Index", lambda x, indices: x[tuple(indices)], indices=PAIR)
case("GatherNd", lambda x, indices: x[indices.unbind(-1)], indices=integers(0, 3, (4, 3, 2)))
case("Take", torch.take, index=integers(-90, 90, (2, 4)))
case("TakeAlongDim", torch.take_along_dim, x=(1, 5, 6), index=integers(0, 5, (3, 2, 1)), dim=1)


def scatter(x, dim, index, source, reduce):
    if index.ndim != x.ndim:
        index = index.reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand_as(source)
    if not reduce:
        return x.scatter(dim, index, source)
    return x.scatter_reduce(dim, index, source, ["sum", "prod", "amax", "amin"][reduce - 1])


case("Scatter", scatter, x=TABLE, dim=0, index=integers(0, 4, (5,)), source=(5, 4), reduce=1)
case("Scatter", scatter, x=TABLE, dim=0, index=distinct(7, 2, 3), source=(3, 4), reduce=0)
case("Scatter", scatter, x=TABLE, dim=-1, index=integers(0, 4, (7, 3)), source=(7, 3), reduce=3)
case("ScatterValue", torch.scatter, dim=1, index=integers(0, 5, (3, 2, 6)))
case(
    "ScatterList",
    lambda x, indices, sources: [
        each.index_add(0, index, source)
        for each, index, source in zip(x, indices, sources, strict=True)
    ],
    x=[TABLE, (5,)],
    indices=[integers(0, 7, (3,)), integers(0, 5, (6,))],
    sources=[(3, 4), (6,)],
    mask=None,
    reduce=1,
)
case(
    "ScatterNdUpdate",
    lambda x, indices, source: x.index_put(indices.unbind(-1), source),
    indices=torch.tensor([[2, 4], [0, 1], [2, 0]]),
    source=(3, 6),
)
case(
    "ScatterNd",
    lambda indices, source, out: source.new_zeros(out).index_put(indices.unbind(-1), source, True),
    indices=integers(0, 2, (5, 2)),
    source=(5, 4),
    out=(2, 3, 4),
)


def index_add(x, dim, index, source, alpha):
    return x.index_add(dim, index, source, alpha=alpha)


case("IndexAdd", index_add, dim=1, index=integers(0, 5, (7,)), source=(3, 7, 6))
case(
    "IndexAdd",
    index_add,
    x=integers(-9, 9, TABLE),
    dim=0,
    index=integers(0, 7, (5,)),
    source=integers(-9, 9, (5, 4)),
    alpha=3,
)
case("IndexCopy", torch.index_copy, dim=-1, index=distinct(6, 4), source=(3, 5, 4))
case("IndexFill", torch.index_fill, index=integers(-3, 3, (2,)))
for accumulate, indices, source in ((True, PAIR, (4, 1)), (False, [distinct(3, 2)], (2, 5, 6))):
    case(
        "IndexPutImpl",
        lambda x, indices, source, accumulate: x.index_put(indices, source, accumulate),
        indices=indices,
        source=source,
        accumulate=accumulate,
    )
case("Put", torch.put, index=distinct(90, 2, 3), source=(6,), accumulate=False)
case("Put", torch.put, index=integers(-4, 4, (9,)), source=(9,), accumulate=True)


def masked_select(x, mask):
    selected = x.masked_select(mask)
    return functional.pad(selected, (0, x.numel() - len(selected))), torch.tensor(len(selected))


case("MaskedSelect", masked_select, mask=booleans((5, 6)))
case("MaskedScatter", torch.masked_scatter, mask=booleans((5, 6)), source=(9, 10))


def cached(rows, cache, slots):
    return cache.reshape(-1, *rows.shape[1:]).index_copy(0, slots, rows).reshape(cache.shape)


SLOTS = distinct(12, 5)
case("ScatterPaCache", cached, rows=(5, 2, 4), cache=(4, 3, 2, 4), slots=SLOTS)
case(
    "ScatterPaKvCache",
    lambda key, value, key_cache, value_cache, slots: (
        cached(key, key_cache, slots),
        cached(value, value_cache, slots),
    ),
    key=(5, 4),
    value=(5, 6),
    key_cache=(12, 4),
    value_cache=(12, 6),
    slots=SLOTS,
)
case(
    "GatherPaKvCache",
    lambda key_cache, value_cache, slots: (key_cache.flatten(0, 1)[slots], value_cache[slots]),
    key_cache=(4, 3, 5),
    value_cache=(12, 6),
    slots=SLOTS,
)

case("Embedding", torch.embedding, weight=TABLE, ids=integers(0, 7, (2, 5)))
for mode in range(3):
    case(
        "EmbeddingBag",
        lambda weight, ids, offsets, mode: functional.embedding_bag(
            ids, weight, offsets, mode=["sum", "mean", "max"][mode]
        ),
        weight=TABLE,
        ids=integers(0, 7, (9,)),
        offsets=torch.tensor([0, 3, 3, 4]),
        mode=mode,
    )
for p in (2.0, 1.5, float("inf")):
    case("EmbeddingRenorm", torch.embedding_renorm_, weight=TABLE, ids=integers(0, 7, (2, 3)), p=p)
