"""Statistics, selections, rearrangements, images and `cg.Array`'s methods, against PyTorch."""

import numpy as np
import pytest
import torch
from support.named import FLOATS, NUMBERS, SIGNED, hold, seeds
from torch.nn import functional

from cancho_gpu import ops

ANY = (*NUMBERS, "bool")
ORDERED = NUMBERS[:-1]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def minima_and_truth(draw):
    draw.length("b", 1, 200)
    x = draw.array("a b", dtype := draw.dtype(ORDERED), edges=draw.dice.random() < 0.5)
    return (
        lambda x: (ops.min(x, "b"), ops.argmin(x, "b"), ops.any(x == 1, "b"), ops.all(x, "b")),
        (x.amin(1), "a", dtype),
        (x.argmin(1), "a", "i32"),
        ((x == 1).any(1), "a", "bool"),
        (x.all(1), "a", "bool"),
    )


@case
def statistics(draw):
    draw.length("a", 1), draw.length("b", 2, 600)
    x = draw.array("a b", dtype := draw.dtype(FLOATS))
    return (
        lambda x: (ops.var(x, "b"), ops.std(x, "b", ddof=1), ops.logsumexp(x, "b")),
        (x.var(1, correction=0), "a", dtype),
        (x.std(1), "a", dtype),
        (x.logsumexp(1), "a", dtype),
    )


@case
def norms_and_running_logarithms(draw):
    draw.length("b", 1, 100)
    x = draw.array("a b", dtype := draw.dtype(FLOATS))
    p = draw.dice.choice([2, 2, 1, 0, 3, -1, torch.inf, -torch.inf])
    return (
        lambda x: (ops.vector_norm(x, "b", p), ops.logcumsumexp(x, "b")),
        (torch.linalg.vector_norm(x, p, 1), "a", dtype),
        (x.logcumsumexp(1), "a b", dtype),
    )


@case
def products(draw):
    draw.length("b", most=600)
    dtype = draw.dtype((*FLOATS, *SIGNED))
    x = draw.array("a b", dtype, within=(0, 2))
    factors = 1 + (x - 1) / 64 if dtype in FLOATS else 2 * x - 1

    def function(x):
        x = 1 + (x - 1) / 64 if dtype in FLOATS else 2 * x - 1
        return ops.prod(x, "b"), ops.cumprod(x, "b")

    return function, (factors.prod(1), "a", dtype), (factors.cumprod(1), "a b", dtype)


@case
def running_extremes(draw):
    draw.length("b", most=600)
    x = draw.array("a b", dtype := draw.dtype(ORDERED), edges=draw.dice.random() < 0.3)
    return (
        lambda x: (ops.cummax(x, "b"), ops.cummin(x, "b")),
        (x.cummax(1).values, "a b", dtype),
        (x.cummin(1).values, "a b", dtype),
    )


@case
def selections(draw):
    dtype, above = draw.dtype(FLOATS), draw.dice.randint(-2, 2)
    x, y = (draw.array("c a b", dtype, edges=True) for _ in range(2))
    return (
        lambda x, y: (
            ops.where(ops.isnan(x) | ops.isinf(y), 1, x),
            ops.clip(x, y, 2),
            ops.clip(x, high=y),
            ops.tril(x, "a", "b", above),
            ops.triu(x, "a", "b", above),
            ops.full_like(x, 3) + ops.zeros_like(x) - ops.ones_like(y),
        ),
        (torch.where(x.isnan() | y.isinf(), 1, x), "c a b", dtype),
        (x.clamp(min=y).clamp(max=2), "c a b", dtype),
        (x.clamp(max=y), "c a b", dtype),
        (x.tril(above), "c a b", dtype),
        (x.triu(above), "c a b", dtype),
        (torch.full_like(x, 2), "c a b", dtype),
    )


@case
def one_hot(draw):
    ids, dtype = draw.array("a b", draw.dtype(SIGNED), within=(-1, 5)), draw.dtype(ANY)
    expected = functional.one_hot(ids + 1, 7)[..., 1:6]
    return lambda ids: ops.one_hot(ids, "c", 5, dtype), (expected, "a b c", dtype)


@case
def searchsorted(draw):
    draw.length("n", most=300), draw.length("m", most=200), draw.length("a", 1)
    dtype, side = draw.dtype(("f32", "f16", "f64", *SIGNED)), draw.dice.choice(["left", "right"])
    gaps, values = (
        draw.array("a n", "i32", within=(0, 1)),
        draw.array("a m", dtype, within=(-9, 99)),
    )
    table = gaps.cumsum(1).clamp(max=90).to(values.dtype)
    return (
        lambda gaps, values: ops.searchsorted(
            gaps.cumsum("n").clip(max=90).astype(dtype), values, "n", side
        ),
        (torch.searchsorted(table, values, side=side), "a m", "i32"),
    )


@case
def joins_and_cuts(draw):
    draw.length("b", 6, 6, fixed=True)
    dtype, above = draw.dtype(SIGNED), draw.dice.randint(-2, 2)
    x, y = draw.array("a b", dtype), draw.array("a b", dtype)
    return (
        lambda x, y: (
            ops.stack([x, y, x], "s"),
            ops.split(x, "b", 3)[1] - ops.split(y, "b", [1, 2, 3])[1],
            ops.diagonal(x, "a", "b", above),
            ops.diff(x, "a"),
        ),
        (torch.stack([x, y, x]), "s a b", dtype),
        (x.chunk(3, 1)[1] - y.split([1, 2, 3], 1)[1], "a b", dtype),
        (x.diagonal(above), "a", dtype),
        (x.diff(dim=0), "a b", dtype),
    )


@case
def rolls_and_repeats(draw):
    x, shift = draw.array("a b", dtype := draw.dtype(ANY)), draw.dice.randint(-12, 12)
    by = int(draw.array("", "i64", within=(-12, 12)))
    return (
        lambda x, by: (
            ops.roll(ops.roll(x, "b", shift), "a", by),
            ops.repeat(ops.tile(x, "b", 2), "a", 3),
        ),
        (x.roll((by, shift), (0, 1)), "a b", dtype),
        (x.tile(1, 2).repeat_interleave(3, 0), "a b", dtype),
    )


@case
def padding_with_own_elements(draw):
    draw.length("a", 1), draw.length("b", 1)
    x = draw.array("a b", dtype := draw.dtype(ANY))
    widths = {axis: (draw.dice.randint(0, 12), draw.dice.randint(0, 12)) for axis in "ab"}
    modes = ("edge", "reflect", "wrap")  # NumPy's, since PyTorch limits the widths
    return (
        lambda x: tuple(ops.pad(x, widths, mode) for mode in modes),
        *((np.pad(x.numpy(), [*widths.values()], mode), "a b", dtype) for mode in modes),
    )


def _conv_transpose(draw, along, peer):
    dice, dtype = draw.dice, draw.dtype(FLOATS)
    groups, stride, dilation = dice.choice([1, 1, 2]), dice.randint(1, 3), dice.randint(1, 2)
    options = stride, dice.randint(0, 2), dice.randrange(stride)
    draw.length("c", 4, 4, fixed=True), draw.length("n", 1, 2), draw.length("o", 3, 3, fixed=True)
    for axis in along.split():
        draw.length(axis, 5, 9)
    taps = {f"k{axis}": dice.randint(1, 4) for axis in along.split()}
    x = draw.array(f"n c {along}", dtype)
    w = draw.array(f"c o {' '.join(taps)}", dtype, lengths=taps)
    bias = draw.array("b", dtype, lengths={"b": 3 * groups})

    def function(x, w, bias):
        w = w.rename(**{name: name[1:] for name in taps})
        return ops.conv_transpose(x, w, "c", bias.rename(b="o"), *options, dilation, groups)

    expected = peer(x, w, bias, *options, groups, dilation)
    return function, (expected, f"n c {along}", dtype, {"scale": 10})


CASES["conv_transpose1d"] = lambda draw: _conv_transpose(draw, "t", functional.conv_transpose1d)
CASES["conv_transpose2d"] = lambda draw: _conv_transpose(draw, "h w", functional.conv_transpose2d)


def _resize(draw, method, **options):
    for axis in "hw":
        draw.length(axis, 2, 30, fixed="antialias" in options or method == "area")
    draw.length("c", 1, 3)
    x = draw.array("c h w", dtype := draw.dtype(FLOATS))
    sizes = {axis: draw.dice.randint(2, 40) for axis in "hw"}
    mode = f"bi{method}" if method in ("linear", "cubic") else method
    expected = functional.interpolate(x[None], [*sizes.values()], mode=mode, **options)[0]
    return lambda x: ops.resize(x, sizes, method, **options), (expected, "c h w", dtype)


for _method in ("nearest", "nearest-exact", "linear", "cubic", "area"):
    CASES[_method] = lambda draw, method=_method: _resize(draw, method)
for _option in ("align_corners", "antialias"):
    CASES[_option] = lambda draw, option=_option: _resize(
        draw, draw.dice.choice(["linear", "cubic"]), **{option: True}
    )
CASES["aligned_antialias"] = lambda draw: _resize(draw, "cubic", align_corners=True, antialias=True)


def _map_coordinates(draw, mode):
    height, width = draw.length("h", 2, 9), draw.length("w", 2, 9)
    draw.length("c", 1, 3), draw.length("p", 1, 40)
    x = draw.array("c h w", dtype := draw.dtype(FLOATS))
    rows, columns = draw.array("p", "f32"), draw.array("p", "f32")
    method = draw.dice.choice(["nearest", "linear", "cubic"])
    is_aligned = mode != "symmetric"
    grid = [
        (place * 8 + 1 - size) / (size - is_aligned)
        for place, size in ((columns, width), (rows, height))
    ]
    expected = functional.grid_sample(
        x[None],
        torch.stack(grid, -1)[None, None],
        method if method == "nearest" else f"bi{method}",
        {"constant": "zeros", "edge": "border"}.get(mode, "reflection"),
        is_aligned,
    )
    return (
        lambda x, h, w: ops.map_coordinates(x, {"h": h * 4, "w": w * 4}, method, mode),
        (expected[0, :, 0], "c p", dtype),
    )


for _mode in ("constant", "edge", "reflect", "symmetric"):
    CASES[f"map_coordinates_{_mode}"] = lambda draw, mode=_mode: _map_coordinates(draw, mode)


@case
def floor_division_and_shifts(draw):
    dtype = draw.dtype((*FLOATS, *SIGNED))
    a, b = draw.array("a b", dtype), draw.array("a b", dtype, within=(1, 6))
    divisors = b * 2 - 7
    if dtype in FLOATS:
        ours, theirs = (lambda a, b: (abs(+a), a**b)), (a.abs(), a**b)
    else:
        ours, theirs = (lambda a, b: (a << b, a >> b)), (a << b, a >> b)
    return (
        lambda a, b: (a // (b * 2 - 7), a % (b * 2 - 7), 9 // b, 9 % b, *ours(a, b)),
        *((y, "a b", dtype) for y in (a // divisors, a % divisors, 9 // b, 9 % b, *theirs)),
    )


@case
def subscripts(draw):
    def some_slice():
        start, stop = (draw.dice.choice([None, *range(-11, 12)]) for _ in range(2))
        return slice(start, stop, draw.dice.choice([None, 1, 2, 5, -1, -3]))

    n, first, second = draw.length("b", 3), some_slice(), some_slice()
    x, at = (
        draw.array("a b c", dtype := draw.dtype(ANY)),
        draw.array("i", "i64", within=(-n, n - 1)),
    )
    x, at = x.numpy(), at.numpy()  # PyTorch has no negative steps

    def function(x, at):
        x = x.transpose("a b c")
        return x[first, -2, second], x[:, at][..., ::-1], x[{"b": [2, -3], "a": second}]

    return (
        function,
        (x[first, -2, second], "a c", dtype),
        (x[:, at][..., ::-1], "a i c", dtype),
        (x[second][:, [2, -3]], "a b c", dtype),
    )


@case
def matrix_products(draw):
    dtype = draw.dtype(("f32", "f64", "i32"))
    a, b, v = (draw.array(axes, dtype, within=(-3, 3)) for axes in ("s m k", "n k", "n"))
    return (
        lambda a, b, v: a.transpose("s m k") @ b.transpose("n k").T @ v,
        (a @ b.T @ v, "s m", dtype),
    )


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(name, device, pytestconfig):
    for seed in seeds(pytestconfig, device, name, 2):
        hold(CASES[name], device, seed)
