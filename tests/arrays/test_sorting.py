"""Sorting and top-k against PyTorch, at lengths on both sides of each change of kernel."""

import numpy as np
import pytest
import torch
from support.gradients import hold_derivatives
from support.named import NUMBERS, hold, seeds

import cancho_gpu as cg
from cancho_gpu import hlo, ops

ORDERED = (*NUMBERS[:-1], "bool")  # PyTorch's int64 cannot hold a u64


def ordered(x, axis, k):
    return hlo.argsort(x, axis), hlo.sort(x, axis, descending=True), *ops.top_k(x, axis, k)


def long_rows(draw):
    draw.length("a", 0, 3)
    k = draw.dice.choice([1, 5, 40])
    draw.length("b", k, draw.dice.choice([200, 1000, 5000]))
    x = draw.array("a b", dtype := draw.dtype(ORDERED), edges=True)
    values, order = x.sort(dim=1, descending=True, stable=True)
    return (
        lambda x: ordered(x, "b", k),
        (x.argsort(dim=1, stable=True), "a b", "i32"),
        (values, "a b", dtype),
        (values[:, :k], "a b", dtype),
        (order[:, :k], "a b", "i32"),
    )


@pytest.mark.long
def test_any_type_and_order_of_axes(device, pytestconfig):
    for seed in seeds(pytestconfig, device, "long rows", 1)[: 12 if device == "cpu" else 3]:
        hold(long_rows, device, seed)


def patterns(n, dtype):
    """Rows that are random, full of ties and extremes, all equal, rising and falling."""
    random = np.random.default_rng(n)
    if dtype == np.float32:
        spread = random.standard_normal(n)
        ties = random.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1], n)
    else:
        info = np.iinfo(dtype)
        spread = random.integers(info.min, info.max, n, dtype)
        ties = random.choice(np.array([info.min, info.max, -1, 0], dtype), n)
    return np.array([spread, ties, np.full(n, 7), np.arange(n), -np.arange(n)], dtype)


def hold_lengths(device, dtype, lengths, rows=slice(None)):
    function = cg.jit(lambda x: ordered(x, "n", 3), x="row? n?", device=device)
    for n in lengths:
        x = patterns(n, dtype)[rows]
        values, order = torch.from_numpy(x).sort(descending=True, stable=True)
        expected = np.argsort(x, stable=True), values, values[:, :3], order[:, :3]
        for found, wanted in zip(function(x), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, err_msg=f"length {n}")


LENGTHS = [3, 6, 7, 16, 17, 24, 25, 64, 65, 128, 129, 193, 2048, 2049, 5000]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.int64, marks=pytest.mark.long)])
def test_one_program_takes_every_length(dtype):
    hold_lengths("cpu", dtype, [*LENGTHS, 70_001])


@pytest.mark.one_gpu
def test_a_row_of_several_chunks(device):
    x = patterns(4200, np.float32)[:2]
    found = cg.jit(lambda x: hlo.argsort(x, "n"), x="row n", device=device)(x)
    np.testing.assert_array_equal(found, np.argsort(x, stable=True))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_every_length_on_every_device(device, dtype):
    hold_lengths(device, dtype, LENGTHS)
    hold_lengths(device, dtype, [70_001], slice(2))  # which takes two rounds of merges


def test_a_row_may_be_empty_but_not_shorter_than_k():
    empty = np.zeros((2, 0), np.float32)
    assert cg.jit(lambda x: hlo.sort(x, "n"), x="row? n?")(empty).shape == (2, 0)
    with pytest.raises(cg.Refusal, match="3 elements fit in `n`"):
        cg.jit(lambda x: ordered(x, "n", 3), x="row? n?")(np.zeros((1, 2), np.float32))


@pytest.mark.long
def test_gradients_follow_the_elements(device, pytestconfig):
    def case(draw):
        draw.length("b", 200, 300)
        draw.array("a b", "f64" if device == "cpu" else "f32")
        return (
            lambda x: hlo.sort(x, "b") * ops.sum(ops.top_k(x, "b", 4)[0], "b"),
            lambda x: x.sort()[0] * x.topk(4)[0].sum(1, keepdim=True),
            "a b",
        )

    for seed in seeds(pytestconfig, device, "sorted gradients", 1)[: 3 if device == "cpu" else 1]:
        hold_derivatives(case, device, seed)
