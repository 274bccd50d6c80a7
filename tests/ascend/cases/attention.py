"""Softmax, attention and rotary embeddings."""

import math

import torch
from torch.nn import functional

from ascend.oracles import booleans, case, integers, uniform

aten = torch.ops.aten

case("Softmax", torch.softmax)
case("LogSoftmax", torch.log_softmax)
case(
    "SoftmaxBackward",
    lambda grad_out, result, dim: aten._softmax_backward_data(grad_out, result, dim, result.dtype),
    result=uniform(0, 1),
)
case(
    "LogSoftmaxBackward",
    lambda grad_out, result, dim: aten._log_softmax_backward_data(
        grad_out, result, dim, result.dtype
    ),
    result=uniform(-3, 0),
)


def hidden(x, mask, causal, filler):
    if mask is not None and not mask.is_floating_point():
        x = x.masked_fill(mask, filler)
    return x.masked_fill(torch.ones(x.shape[-2:]).triu(1) > 0, filler) if causal else x


def masked_softmax(x, mask, scale, causal=False, bias=0):
    added = mask if mask is not None and mask.is_floating_point() else 0
    return hidden(x * scale + bias + added, mask, causal, -math.inf).softmax(-1)


def masked_softmax_backward(grad_out, result, mask, scale, causal):
    gradient = aten._softmax_backward_data(grad_out, result, -1, result.dtype)
    return hidden(gradient * scale, mask, causal, 0)


for mask, causal in [(booleans((3, 1, 6)), False), ((5, 6), True), (None, True)]:
    case("ScaledMaskedSoftmax", masked_softmax, mask=mask, causal=causal)
    case("ScaledMaskedSoftmaxBackward", masked_softmax_backward, mask=mask, causal=causal)
    case("MaskedSoftmaxWithRelPosBias", masked_softmax, mask=mask, bias=(5, 6))


def top_k_softmax(logits, k):
    weights, indices = logits.softmax(-1).topk(k)
    return weights / weights.sum(-1, keepdim=True), indices.int()


case("MoeGatingTopKSoftmax", top_k_softmax, k=2, dtypes=(torch.float32,))


def attention(q, k, v, mask, scale, causal):
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    visible = visible.tril(k.shape[2] - q.shape[2]) if causal else visible
    if mask is not None:
        visible = visible & ((mask[:, None] if mask.ndim == 3 else mask) == 0)
    return functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)


HEADS = {"q": (2, 4, 4, 8), "k": (2, 2, 6, 8), "v": (2, 2, 6, 5), "heads": 4}
for mask, causal in [
    (None, True),
    (booleans((2, 4, 6)), False),
    (integers(0, 2, (1, 4, 1, 6), torch.uint8), True),
]:
    case("FlashAttentionScore", attention, **HEADS, mask=mask, causal=causal)


def block_sparse_attention(q, k, v, mask, scale, causal):
    return attention(q, k, v, torch.kron(mask, torch.ones(2, 2)), scale, causal)


def latent_attention(q, latent, key_weight, value_weight, scale, heads, causal):
    k, v = (
        (latent @ w).unflatten(-1, (heads, -1)).transpose(1, 2) for w in (key_weight, value_weight)
    )
    return attention(q, k, v, None, scale, causal)


def paged_attention(q, key_cache, value_cache, block_table, lengths, scale):
    def of_sequence(queries, blocks, count):
        k, v = (
            cache[blocks].flatten(0, 1)[:count].transpose(0, 1)[None]
            for cache in (key_cache, value_cache)
        )
        return attention(queries[None], k, v, None, scale, False)

    return torch.cat(list(map(of_sequence, q, block_table, lengths)))


def partly_written(draw):
    cache = draw.normal(4, 3, 2, 8)
    cache[0], cache[1, 2:] = math.nan, math.nan
    return cache


case("BlockSparseAttention", block_sparse_attention, **HEADS, mask=booleans((2, 2, 3)))
case(
    "MultiLatentAttention",
    latent_attention,
    q=(2, 2, 4, 8),
    latent=(2, 6, 3),
    key_weight=(3, 16),
    value_weight=(3, 10),
    heads=2,
)
case(
    "PagedAttention",
    paged_attention,
    q=(2, 4, 1, 8),
    key_cache=partly_written,
    value_cache=partly_written,
    block_table=torch.tensor([[3, 1], [2, -1]], dtype=torch.int32),
    lengths=torch.tensor([5, 3], dtype=torch.int32),
    heads=4,
)


def merged(first, first_lse, second, second_lse):
    lse = torch.logaddexp(first_lse, second_lse)
    return torch.lerp(first, second, (second_lse - lse).exp()[..., None]), lse


def bias_and_rescale(qkv, bias, head_size):
    parts = torch._transform_bias_rescale_qkv(
        torch.cat(list(qkv), -1)[None], bias.flatten(), qkv.shape[-1] // head_size
    )
    return torch.stack([part[0].transpose(0, 1).flatten(1) for part in parts])


case("RingAttentionUpdate", merged, first_lse=(3, 5), second_lse=(3, 5))
case("TransformBiasRescaleQkv", bias_and_rescale, bias=(3, 6), head_size=3)
case("NsaCompress", lambda x: functional.avg_pool1d(x.T, 3).T, x=(6, 4), block_size=3)


def deformable_attention(values, sizes, starts, locations, weights):
    total = 0
    for level, ((height, width), start) in enumerate(zip(sizes.tolist(), starts, strict=True)):
        image = values[:, start : start + height * width].permute(0, 2, 3, 1).flatten(0, 1)
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = functional.grid_sample(
            image.unflatten(-1, (height, width)), grid, align_corners=False
        ).unflatten(0, (len(values), -1))
        total = total + torch.einsum("bhdqp,bqhp->bqhd", samples, weights[:, :, :, level])
    return total


case(
    "MultiScaleDeformableAttnFunction",
    deformable_attention,
    values=(2, 16, 2, 3),
    sizes=torch.tensor([[3, 4], [2, 2]]),
    starts=torch.tensor([0, 12]),
    locations=uniform(-0.2, 1.2, (2, 3, 2, 2, 2, 2)),
    weights=(2, 3, 2, 2, 2),
    dtypes=(torch.float32,),
)


def rotated(x, cos, sin, mode):
    if mode:
        turned = torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * 1j).flatten(-2)
    else:
        turned = torch.cat([-x[..., 3:], x[..., :3]], -1)
    return x * cos + turned * sin


for mode in (0, 1):
    angles = {"cos": (5, 6), "sin": (5, 6), "mode": mode}
    case("RotaryPositionEmbedding", rotated, **angles)
    case(
        "ApplyRotaryPosEmb",
        lambda q, k, cos, sin, mode: [rotated(x, cos, sin, mode) for x in (q, k)],
        q=(2, 4, 5, 6),
        k=(2, 2, 5, 6),
        **angles,
    )
