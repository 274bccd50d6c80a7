"""Both modes of differentiation against PyTorch, over types, shapes and orders of axes."""

import pytest
import torch
from support.gradients import hold_derivatives
from support.named import seeds
from torch.nn import functional

from cancho_gpu import hlo, ops

WIDE = ("f32", "f32", "f64")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def broadcasts(draw):
    dtype = draw.dtype(WIDE)
    draw.array("a b c", dtype), draw.array("b", dtype), draw.array("", dtype)
    return (
        lambda x, w, s: hlo.tanh(x * w - s) / (s * s + 1) + hlo.broadcast_in_dim(w, c=x.size("c")),
        lambda x, w, s: torch.tanh(x * w[:, None] - s) / (s * s + 1) + w[:, None],
        "a b c",
    )


@case
def slices(draw):
    draw.length("a", 2), draw.length("b", 3, 40), draw.length("c", 1)
    draw.array("a b c", draw.dtype(WIDE))
    stride = draw.dice.choice([1, 2, 3, 7])
    return (
        lambda x: hlo.slice(
            hlo.reverse(x, "b"), a=(1, x.size("a")), b=(1, x.size("b") - 1, stride), c=0
        ),
        lambda x: x.flip(1)[1:, 1:-1:stride, 0],
        "a b",
    )


@case
def pads_and_joins(draw):
    draw.length("a", 2), draw.length("b", 1)
    dtype = draw.dtype(WIDE)
    draw.array("a b", dtype), draw.array("", dtype)

    def theirs(x, value):
        spaced = torch.stack([x, value.expand_as(x)], 2).flatten(1)[:, :-1]
        padded = torch.cat([spaced[1:], value.expand(2, spaced.shape[1])])
        return torch.cat([padded, padded * padded])

    def ours(x, value):
        padded = hlo.pad(x, value, a=(-1, 2), b=(0, 0, 1))
        return hlo.concatenate([padded, padded * padded], "a")

    return ours, theirs, "a b"


@case
def products(draw):
    dtype = draw.dtype((*WIDE, "bf16", "f16"))
    draw.array("n a k j", dtype), draw.array("n b k j", dtype)
    return (
        lambda x, w: ops.matmul(x * 0.125, w, "k j"),
        lambda x, w: torch.einsum("nakj,nbkj->nab", x * 0.125, w),
        "n a b",
    )


@case
def convolutions(draw):
    stride, dilation, groups, padding = (draw.dice.randint(n, n + 1) for n in (1, 1, 1, 0))
    draw.length("n", 1, 2), draw.length("h", 5, 9), draw.length("w", 5, 9)
    dtype = draw.dtype(WIDE)
    draw.array("n c h w", dtype, lengths={"c": 2 * groups})
    draw.array("o c h w", dtype, lengths={"o": 4, "c": 2, "h": 3, "w": 2})
    options = (stride + 1, stride), padding, dilation, groups
    return (
        lambda x, w: ops.conv(x, w, "c", None, {"h": stride + 1, "w": stride}, *options[1:]),
        lambda x, w: functional.conv2d(x, w, None, *options),
        "n c h w",
    )


@case
def sums_and_extrema(draw):
    draw.length("a", 1), draw.length("b", 1, 300), draw.length("c", 1)
    draw.array("a b c", draw.dtype(WIDE)).round_()  # so that there are ties
    draw.arrays[0][0].round(out=draw.arrays[0][0])
    return (
        lambda x: ops.max(x, "a b") * ops.mean(x, "a b") + hlo.reduce(x, "a b", hlo.minimum, 1e9),
        lambda x: x.amax((0, 1)) * x.mean((0, 1)) + x.amin((0, 1)),
        "c",
    )


@case
def general_reductions(draw):
    draw.length("a", 1, 3), draw.length("b", 0, 7, fixed=True), draw.length("c", 1, 3, fixed=True)
    draw.array("a b c", draw.dtype(WIDE))

    def complex_product(p, q):
        return p[0] * q[0] - p[1] * q[1], p[0] * q[1] + p[1] * q[0]

    def ours(x):
        real, imaginary = hlo.reduce((hlo.cosine(x), x * 0.2), "b c", complex_product, (1, 0))
        return real + imaginary * hlo.reduce(hlo.sine(x), "b c", hlo.multiply, 1)

    def theirs(x):
        product = torch.complex(x.cos(), x * 0.2).flatten(1).prod(1)
        return product.real + product.imag * x.sin().flatten(1).prod(1)

    return ours, theirs, "a"


@pytest.mark.long
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_gpu
def test_against_pytorch(name, order, device, pytestconfig):
    for seed in seeds(pytestconfig, device, name, 2):
        hold_derivatives(CASES[name], device, seed, order)
