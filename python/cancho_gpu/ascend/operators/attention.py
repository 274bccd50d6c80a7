"""Attention.

Queries, keys and values are `[batch, head, position, feature]`, and `heads` is the queries' count.
Keys and values may have fewer heads, each shared by a group. A mask is `[query, key]`,
`[batch, query, key]` or `[batch, head, query, key]`, and hides a key where it is not 0. With
`causal`, the last query sees every key. A query that sees none gives 0.

The `VarLen`, `Unpadding` and `Sparse` forms have no parameter for lengths or indices: the mask
gives those, and hidden keys take as long as others.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Out, Stored, Tensor
from cancho_gpu.ascend.operators.products import contracted
from cancho_gpu.ascend.positional import expanded, length, named, reshaped, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant

_QUERIES = "batch head query feature"
_KEYS = "batch head key feature"
_VALUES = "batch head key value"


def _versions(name: str, last: int) -> str:
    return " ".join([name, *(f"{name}V{number}" for number in range(2, last + 1))])


def _visible(mask: Array, q: Array, k: Array) -> Array:
    """Where a mask lets a query see a key, without the axes along which it does not vary."""
    axes = {2: "query key", 3: "batch query key"}.get(mask.ndim, "batch head query key")
    mask = named(~hlo.convert(mask, "bool"), axes)
    mask = hlo.slice(mask, **{axis: 0 for axis in mask.axes if length(mask, axis) == 1})
    for axis in mask.axes:
        wanted = length(k if axis == "key" else q, axis)
        require(length(mask, axis) == wanted, f"the mask's `{axis}` needs the length 1 or {wanted}")
    return mask


def _attend(
    q: Array, k: Array, v: Array, visible: Array | None, scale: Array, heads: int, causal: bool
) -> Array:
    """Attention on named arrays, where a group of the queries' heads shares each of the keys'."""
    found, shared = length(q, "head"), length(k, "head")
    require(heads == found, f"`heads` is {heads}, but the queries have {found}")
    require(shared and heads % shared == 0, f"{heads} heads cannot share {shared} heads of keys")

    def grouped(x: Array) -> Array:
        return hlo.reshape(x, "head", head=shared, member=heads // shared)

    if visible is not None and "head" in visible.axes:
        visible = grouped(visible)
    queries = grouped(q * scale)
    y = ops.attention(queries, k, v, "key", "feature", visible, "query" if causal else None, 1.0)
    y = with_axes(y, ["batch", "head", "member", "query", "value"])
    return hlo.reshape(y, "head member", head=heads)


@operator("FlashAttentionScore")
def attention(
    q: Tensor,
    k: Stored,
    v: Stored,
    mask: Tensor | None,
    scale: Double,
    heads: int,
    causal: bool,
    out: Out,
) -> Array:
    """`softmax(scale * q @ k.mT) @ v`"""
    q, k, v = named(q, _QUERIES), named(k, _KEYS), named(v, _VALUES)
    return _attend(q, k, v, None if mask is None else _visible(mask, q, k), scale, heads, causal)


for _names in (
    "FlashAttentionScoreV2 FlashAttentionScoreV3 FlashAttentionScoreV4",
    "FlashAttentionScoreHighPerf SparseFlashAttention",
    _versions("PromptFlashAttention", 3),
    _versions("FusedInferAttentionScore", 5),
    _versions("FlashAttentionVarLenScore", 5),
):
    variant(_names, attention)
variant(_versions("IncreFlashAttention", 4), attention, causal=False)
for _names in (
    "FlashAttentionScoreBackward SparseFlashAttentionGrad",
    _versions("FlashAttentionScoreGrad", 4),
    _versions("FlashAttentionUnpaddingScoreGrad", 5),
):
    backward(_names, attention, "q k v grad_out mask scale heads causal grad_q grad_k grad_v")


@operator("BlockSparseAttention")
def block_sparse_attention(
    q: Tensor,
    k: Stored,
    v: Stored,
    mask: Tensor | None,
    scale: Double,
    heads: int,
    causal: bool,
    out: Out,
) -> Array:
    """`FlashAttentionScore` with one element of the mask for each block of queries and keys. The
    mask's shape divides them into equal blocks"""
    if mask is not None:
        mask = named(mask, "... query key")
        for axis, x in (("query", named(q, _QUERIES)), ("key", named(k, _KEYS))):
            count, blocks = length(x, axis), length(mask, axis)
            require(blocks and count % blocks == 0, f"{count} positions make no {blocks} blocks")
            mask = ops.repeat(mask, axis, count // blocks)
    return attention(q, k, v, mask, scale, heads, causal, out)


@operator("MultiLatentAttention")
def latent_attention(
    q: Tensor,
    latent: Stored,
    key_weight: Stored,
    value_weight: Stored,
    scale: Double,
    heads: int,
    causal: bool,
    out: Out,
) -> Array:
    """Attention whose keys and values are `latent [batch, key, rank]` times a weight
    `[rank, head * feature]`"""
    q, latent = named(q, _QUERIES), named(latent, "batch key rank")

    def projected(weight: Array, feature: str) -> Array:
        split = {"head": length(q, "head"), feature: None}
        weight = hlo.reshape(named(weight, "rank column"), "column", **split)
        return contracted(latent, weight, ["rank"])

    k, v = projected(key_weight, "feature"), projected(value_weight, "value")
    return _attend(q, k, v, None, scale, heads, causal)


@operator("PagedAttention")
def paged_attention(
    q: Tensor,
    key_cache: Stored,
    value_cache: Stored,
    block_table: Tensor,
    lengths: Tensor,
    scale: Double,
    heads: int,
    out: Out,
) -> Array:
    """Attention to each sequence's first `lengths` keys. The caches are
    `[block, slot, head, feature]`, and `block_table [batch, page]` lists each sequence's blocks"""
    k, v = named(key_cache, "block slot head feature"), named(value_cache, "block slot head value")
    require(k.shape[:3] == v.shape[:3], "the two caches may differ only in their last dimension")
    table, slots = named(block_table, "batch page"), length(k, "slot")
    pages, lengths = length(table, "page"), named(lengths, "batch")
    require(type_of(lengths).is_integer, f"`lengths` holds integers, not {type_of(lengths)}")
    lengths = hlo.convert(lengths, "i64")
    require_all((lengths >= 0) & (lengths <= pages * slots), "a length is outside the block table")
    visible = hlo.broadcast_in_dim(lengths, key=pages * slots) > hlo.iota("i64", key=pages * slots)
    is_used = hlo.broadcast_in_dim(lengths, page=pages) > hlo.iota("i64", page=pages) * slots
    blocks = checked_indices(hlo.select(is_used, table, 0), length(k, "block"))
    # A slot that was never written may hold NaN, which a weight of 0 would not hide.
    k, v = (
        hlo.select(visible, hlo.reshape(hlo.gather(x, block=blocks), "page slot", key=None), 0)
        for x in (k, v)
    )
    return _attend(named(q, _QUERIES), k, v, visible, scale, heads, False)


@operator("RingAttentionUpdate")
def merge_attention(
    first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor, out: Out, lse: Out | None
) -> list[Array]:
    """Merges attention to two sets of keys, by each row's log-sum-exp of its scores"""
    parts = ops.stack(
        [named(x, "... value") for x in (first, expanded(second, first.shape))], "part"
    )
    rows = shape_of(first)[:-1]
    sums = ops.stack([named(reshaped(x, rows), "...") for x in (first_lse, second_lse)], "part")
    weighted = hlo.select(sums == -math.inf, 0, parts * ops.softmax(sums, "part"))
    return [ops.sum(weighted, "part"), ops.logsumexp(sums, "part")]


variant("RingAttentionUpdateV2 AttentionUpdate", merge_attention)


@operator("TransformBiasRescaleQkv")
def bias_and_rescale(qkv: Tensor, bias: Tensor, head_size: int, out: Out) -> Array:
    """Adds `bias [3, feature]` to `qkv [3, ..., feature]`, and divides the queries by
    `sqrt(head_size)`"""
    qkv = named(qkv, "part ... feature")
    require(length(qkv, "part") == 3, "`qkv` needs a first dimension of 3")
    require(head_size > 0, f"`head_size` must be positive, not {head_size}")
    biased = qkv + named(reshaped(bias, [3, length(qkv, "feature")]), "part feature")
    return with_axes(hlo.select(hlo.iota(part=3) == 0, biased * head_size**-0.5, biased), qkv.axes)
