"""Flash attention and its derivatives against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch
from support.gradients import hold_derivatives
from support.named import FLOATS, hold, seeds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cancho_gpu as cg
from cancho_gpu import hlo, ops
from cancho_gpu.arrays.compile.memory import size_in_bytes
from cancho_gpu.arrays.compile.stages import Stages
from cancho_gpu.arrays.compile.steps import stages_in
from cancho_gpu.ir.targets import TARGETS

ALL = ["b", "h", "g", "t", "s"]  # `g` counts the query heads that share a head of keys


def reference(q, k, v, mask=None, causal=False, scale=None):
    """q is [b, h, g, t, d], and k and v are [b, h, s, d]."""
    t, s = q.shape[-2], k.shape[-2]
    bias = torch.zeros(t, s, dtype=q.dtype)
    if mask is not None:
        bias = bias + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    if causal:
        bias = bias.masked_fill(~torch.ones(t, s, dtype=torch.bool).tril(s - t), -math.inf)
    k, v = (x[:, :, None].expand(*q.shape[:3], *x.shape[2:]) for x in (k, v))
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, bias, scale=scale)


def any_form(draw, dtypes=FLOATS, longest=150):
    """Draws the arrays, and gives our function, PyTorch's, and the result's axes."""
    dice, dtype = draw.dice, draw.dtype(dtypes)
    for axis, most in ("b", 2), ("h", dice.choice([2, 2, 18])), ("g", 3):
        draw.length(axis, 1 if most < 18 else 16, most)
    draw.length("t", 0, longest), draw.length("s", 1, longest)
    draw.length("d", 1, 40, fixed=True), draw.length("e", 1, 40, fixed=True)
    arrays = [draw.array(axes, dtype) for axes in ("b h g t d", "b h s d", "b h s e")]
    causal, scale = dice.random() < 0.5, dice.choice([None, 0.3])
    mask_axes = dice.choice(["t s", "b s", "h t s", "b h g t s", "s", "b t"]).split()
    if kind := dice.choice([None, "bool", dtype]):
        arrays.append(draw.array(" ".join(mask_axes), kind))

    def ours(q, k, v, mask=None):
        return ops.attention(q, k, v, "s", "d", mask, "t" if causal else None, scale)

    def theirs(q, k, v, mask=None):
        if mask is not None:
            mask = mask.reshape([draw.lengths[a] if a in mask_axes else 1 for a in ALL])
        return reference(q, k, v, mask, causal, scale)

    draw.drawn = arrays, dtype
    return ours, theirs, "b h g t e"


def values(draw):
    ours, theirs, axes = any_form(draw)
    arrays, dtype = draw.drawn
    return ours, (theirs(*arrays), axes, dtype, {"scale": 4})


@pytest.mark.long
def test_values(device, pytestconfig):
    for seed in seeds(pytestconfig, device, "flash attention", 1)[: 10 if device == "cpu" else 3]:
        hold(values, device, seed)


@pytest.mark.long
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives(device, order, pytestconfig):
    count = (6 if device == "cpu" else 2) // order
    for seed in seeds(pytestconfig, device, f"flash gradients {order}", 1)[:count]:
        hold_derivatives(lambda draw: any_form(draw, ["f32"], 80), device, seed, order)


def with_gradients(q, k, v, mask, dy):
    y, pullback = cg.vjp(lambda *qkv: ops.attention(*qkv, "s", "d", mask, "t"), q, k, v)
    return y, *pullback(dy)


def hold_with_gradients(device, sizes, make_mask):
    queries, keys = "b? h? g t? d", "b? h? s? d"
    axes = {"q": queries, "k": keys, "v": keys, "mask": "t? s?", "dy": queries}
    function = cg.jit(with_gradients, device=device, axes=axes)
    for h, t, s in sizes:
        random = np.random.default_rng([h, t, s])
        q, dy = random.standard_normal((2, 1, h, 2, t, 16), np.float32)
        k, v = random.standard_normal((2, 1, h, s, 16), np.float32)
        mask = make_mask(random, t, s)
        tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (q, k, v)]
        y = reference(*tensors, torch.from_numpy(mask), causal=True)
        expected = y.detach(), *torch.autograd.grad(y, tensors, torch.from_numpy(dy))
        for found, wanted in zip(function(q, k, v, mask, dy), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-5, rtol=2e-5)


@pytest.mark.one_gpu
def test_masked_rows_and_shared_heads(device):
    def make_mask(random, t, s):
        return (random.random((t, s)) < 0.7) & (np.arange(t) % 5 != 2)[:, None]

    many_heads = [(17, 70, 131)] if device == "cpu" else []
    hold_with_gradients(device, [(1, 70, 37), (2, 1, 66), *many_heads], make_mask)


@pytest.mark.long
def test_a_row_of_the_lowest_float_is_uniform():
    def make_mask(_, t, s):
        rows = np.resize([0, np.finfo(np.float32).min, -np.inf], t)
        return np.broadcast_to(rows[:, None], (t, s)).astype(np.float32)

    hold_with_gradients("cpu", [(1, 9, 80)], make_mask)


def test_nothing_in_memory_grows_with_both_lengths():
    n = 4096
    x = np.zeros((n, 16), np.float32)

    def loss(x):
        keys = x.rename(t="s")
        is_real = hlo.iota(s=n) < n - 7
        return ops.sum(ops.attention(x, keys, keys, "s", "d", is_real, "t"), "t d")

    graph = cg.jit(cg.grad(loss), x="t d").record(x)._graph
    stages = Stages(graph.outputs, TARGETS["cpu"])
    arrays = [array for stage in stages_in(stages.steps) for array in stage.arrays]
    assert max(size_in_bytes(array).offset for array in arrays) == x.nbytes


@pytest.mark.long
def test_the_forms_that_keep_their_scores():
    """A run-time width of the heads, and a scale for each key."""
    q, k = np.random.default_rng(0).standard_normal((2, 5, 8), np.float32)
    mask = np.arange(5)[:, None] > np.arange(5)
    tensors = [torch.from_numpy(x).double() for x in (q[None, None, None], k[None, None])]

    def both(q, k, mask):
        twos = hlo.broadcast_in_dim(2.0, s=5)
        return [ops.attention(q, k, k, "s", "d", mask, scale=scale) for scale in (None, twos)]

    found = cg.jit(both, q="t d?", k="s d?", mask="t s")(q, k, mask)
    for own, scale in zip(found, (None, 2.0), strict=True):
        expected = reference(*tensors, tensors[1], torch.from_numpy(mask), scale=scale)
        np.testing.assert_allclose(own, expected[0, 0, 0], atol=1e-5)
