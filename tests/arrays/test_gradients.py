"""Both modes of differentiation against PyTorch, over types, shapes and orders of axes."""

import math

import pytest
import torch
from support.gradients import hold_derivatives
from support.named import seeds
from torch.nn import functional

from cancho_gpu import hlo, ops

WIDE = ("f32", "f32", "f64")
FEW = (-2, 2)  # whole numbers, so that there are ties and zeros
_REDUCTIONS = {"add": torch.sum, "min": torch.amin, "max": torch.amax}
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
    draw.array("a b c", draw.dtype(WIDE), within=FEW)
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


@case
def norms(draw):
    draw.length("a", 1), draw.length("c", 4, 4, fixed=True), draw.length("d", 3, 300)
    dtype = draw.dtype(WIDE)
    draw.array("a c d", dtype), draw.array("d", dtype), draw.array("d", dtype)

    def ours(x, w, b):
        normal = ops.layer_norm(x, "d", w, b) + ops.rms_norm(x, "d", w, 0.1)
        return normal + ops.group_norm(x, "c", 2, "d")

    def theirs(x, w, b):
        normal = functional.layer_norm(x, w.shape, w, b) + functional.rms_norm(x, w.shape, w, 0.1)
        return normal + functional.group_norm(x, 2)

    return ours, theirs, "a c d"


@case
def probabilities(draw):
    draw.length("a", 1), draw.length("b", 2, 300)
    draw.array("a b", draw.dtype(WIDE))

    def ours(x):
        mask = hlo.iota(b=x.size("b")) != 1
        return ops.softmax(x, "b", mask) * 4 + ops.log_softmax(x, "a") * ops.logsumexp(x, "b") / 9

    def theirs(x):
        masked = x.masked_fill(torch.arange(x.shape[1]) == 1, -torch.inf)
        return masked.softmax(1) * 4 + x.log_softmax(0) * x.logsumexp(1, keepdim=True) / 9

    return ours, theirs, "a b"


@case
def cross_entropy(draw):
    classes = draw.length("b", 2, 300)
    draw.array("a b", dtype := draw.dtype(WIDE)), draw.array("a b", dtype)
    draw.array("a", "i32", within=(-1, classes - 1))

    def ours(x, soft, labels):
        hard = ops.cross_entropy(x, labels, "b", ignore=-1)
        return hard + ops.cross_entropy(x, ops.softmax(soft, "b"), "b")

    def theirs(x, soft, labels):
        hard = functional.cross_entropy(x, labels, ignore_index=-1, reduction="none")
        return hard + functional.cross_entropy(x, soft.softmax(1), reduction="none")

    return ours, theirs, "a"


@case
def pools(draw):
    draw.length("n", 1, 2), draw.length("h", 3, 9), draw.length("w", 3, 9)
    draw.array("n h w", draw.dtype(WIDE), within=FEW)
    size, stride, padding = draw.dice.choice([(2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 0)])
    options = {"h": size, "w": size}, stride, padding
    return (
        lambda x: ops.max_pool(x, *options) + ops.avg_pool(x, *options),
        lambda x: sum(
            pool(x, size, stride, padding)
            for pool in (functional.max_pool2d, functional.avg_pool2d)
        ),
        "n h w",
    )


@case
def running_sums_and_diagonals(draw):
    draw.length("b", 1), draw.length("c", 2)
    draw.array("a b c", draw.dtype(WIDE))
    return (
        lambda x: ops.cumsum(ops.diagonal(x, "b", "c", 1).rename(b="d"), "a"),
        lambda x: x.diagonal(1, 1, 2).cumsum(0),
        "a d",
    )


@case
def gathers(draw):
    rows = draw.length("a", 1)
    draw.length("b", 3), draw.length("i", 1)
    draw.array("a b", draw.dtype(WIDE)), draw.array("i", "i32", within=(-1, rows))

    def ours(x, ids):
        picked = hlo.gather(x, a=ids)
        start = hlo.slice(ids, i=0)
        return hlo.dynamic_slice(picked, b=(start, 2)) * hlo.gather(picked, b=ids)

    def theirs(x, ids):
        picked, last = x[ids.clamp(0, rows - 1)], x.shape[1] - 1
        start = int(ids[0].clamp(0, last - 1))
        return picked[:, start : start + 2] * picked.gather(1, ids.clamp(0, last)[:, None])

    return ours, theirs, "i b"


@case
def scatters(draw):
    rows, dtype = draw.length("a", 1, 5), draw.dtype(WIDE)
    draw.array("a b", dtype, within=FEW), draw.array("i b", dtype, within=FEW)
    draw.array("i", "i32", within=(0, rows))  # the greatest is dropped
    combine = draw.dice.choice(["set", "add", "min", "max", "multiply"])

    def theirs(x, updates, ids):
        def combined(row):
            every = torch.cat([x[row : row + 1], updates[ids == row]])
            if combine == "multiply":
                return math.prod(every)
            return every[-1] if combine == "set" else _REDUCTIONS[combine](every, 0)

        return torch.stack([*map(combined, range(rows))])

    return lambda x, updates, ids: hlo.scatter(x, updates, combine, a=ids), theirs, "a b"


@case
def sorts(draw):
    draw.length("a", 1), draw.length("b", 3, 40)
    draw.array("a b", draw.dtype(WIDE))
    return (
        lambda x: hlo.slice(hlo.sort(x, "b"), b=(0, 3)) * ops.top_k(x, "b", 3)[0],
        lambda x: x.sort(1)[0][:, :3] * x.topk(3, 1)[0],
        "a b",
    )


@case
def branches(draw):
    draw.length("a", 1), draw.length("b", 1)
    draw.array("a b", dtype := draw.dtype(WIDE)), draw.array("b", dtype)
    draw.array("", "i32", within=(0, 2))

    def ours(x, w, n):
        functions = [
            lambda: hlo.sine(x) * ops.matmul(x, w, "b"),
            lambda: ops.softmax(x, "b"),
            lambda: hlo.sqrt(hlo.select(n == 2, x * x + 1, -1)) * w,  # NaN, unless it is taken
        ]
        return hlo.case(n, functions) * x

    def theirs(x, w, n):
        return [x.sin() * (x @ w)[:, None], x.softmax(1), (x * x + 1).sqrt() * w][n] * x

    return ours, theirs, "a b"


@case
def scans(draw):
    draw.length("t", 0, 6), draw.length("b", 1, 4)
    draw.array("t b", dtype := draw.dtype(WIDE)), draw.array("b", dtype), draw.array("b", dtype)
    is_reversed = draw.dice.random() < 0.5

    def ours(xs, h, w):
        def step(state, x):
            h, before, count = state
            after = hlo.tanh(h * w + x) + hlo.maximum(before, x) * hlo.convert(count, dtype) * 0.1
            return (after, h, count + 1), after * x

        (h, _, _), ys = hlo.scan(step, (h, ops.zeros_like(h), 0), xs, reverse=is_reversed)
        return h + ops.sum(ys * hlo.iota(dtype, t=xs.size("t")), "t") * 0.1

    def theirs(xs, h, w):
        before, total = torch.zeros_like(h), 0
        for count, t in enumerate(range(len(xs))[:: -1 if is_reversed else 1]):
            h, before = torch.tanh(h * w + xs[t]) + torch.maximum(before, xs[t]) * count * 0.1, h
            total = total + h * xs[t] * t
        return h + total * 0.1

    return ours, theirs, "b"


@case
def while_loops(draw):
    draw.length("b", 1, 4)
    draw.array("b", dtype := draw.dtype(WIDE)), draw.array("b", dtype)
    draw.array("", "i32", within=(0, 13))
    most = draw.dice.choice([None, None, 4, 70])

    def ours(x, w, n):
        def body(state):
            turn, x = state
            return turn + 1, hlo.fori_loop(
                0, turn % 3, lambda _, y: y * 0.9, x + hlo.sine(x + w) * 0.2
            )

        return hlo.while_loop(lambda state: state[0] < n, body, (0, x), most)[1]

    def theirs(x, w, n):
        for turn in range(min(n, most or n)):
            x = (x + torch.sin(x + w) * 0.2) * 0.9 ** (turn % 3)
        return x * 1

    return ours, theirs, "b"


@pytest.mark.parametrize(("name", "order"), [("gathers", 1), ("scatters", 2), ("scans", 1)])
def test_a_sample_on_the_cpu(name, order):
    hold_derivatives(CASES[name], "cpu", 0, order)


@pytest.mark.long
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_gpu
def test_against_pytorch(name, order, device, pytestconfig):
    for seed in seeds(pytestconfig, device, name, 2):
        hold_derivatives(CASES[name], device, seed, order)
