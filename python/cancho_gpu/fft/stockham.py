"""The forward DFT along one axis: Stockham's passes, and Bluestein's method for large primes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.arrays.derivatives import custom_vjp
from cancho_gpu.arrays.plan_writer import PlanWriter, merged, split

Pair = tuple[Array, Array]  # the real and the imaginary part

_KERNELS = Path(__file__).parent / "passes.chx"
_RADIX = 32  # the largest that is chosen
_LEAST_SPLIT = 16  # radix that is split into four sums
_LARGEST_PRIME = 127  # that is a radix
_NARROWEST = 8  # run of adjacent elements that is worth a vector


def roots(powers: Any, n: int) -> Any:
    """exp(-2πi powers / n). Whole quarter turns are taken out first, so that they are exact."""
    quarters = (4 * (powers := np.asarray(powers, np.int64) % n) + n // 2) // n
    rest = np.exp(-0.5j * np.pi * ((4 * powers - quarters * n) / n))
    return rest * np.array([1, -1j, -1, 1j])[quarters % 4]


def times(x: Pair, values: Any, axis: str) -> Pair:
    """x times complex constants along an axis."""
    re, im = (hlo.constant(part.astype(x[0].dtype), [axis]) for part in (values.real, values.imag))
    return x[0] * re - x[1] * im, x[0] * im + x[1] * re


def _radices(n: int) -> list[int] | None:
    """The fewest radices whose product is n, as even as may be; None if a prime is too large."""
    primes = []
    for prime in range(2, _LARGEST_PRIME + 1):
        while n % prime == 0:
            primes.append(prime)
            n //= prime
    if n > 1:
        return None
    for count in range(1, len(primes)):
        radices = [1] * count
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= _RADIX or radix in primes for radix in radices):
            return sorted(radices, reverse=True)
    return primes[::-1]


def _strip(length: int, widest: int) -> int:
    """The width of a tile: one that divides `length` if there is a fair one."""
    if length <= widest:
        return length
    return next((n for n in range(widest, widest // 4, -1) if length % n == 0), widest)


def _pass(x: Pair, radix: int, count: int, inner: int, scale: float) -> Pair:
    """One pass, over arrays that hold [batch, radix, count, inner]."""
    dtype, batch = x[0].dtype, x[0].size("batch")

    def table(values: Any, parts_at: int) -> Array:
        return hlo.constant(np.stack([values.real, values.imag], parts_at).astype(dtype), "a b c")

    def twiddles(transforms: Any) -> Any:
        return roots(np.outer(transforms, np.arange(radix)), radix * count)

    sums = 4 if radix % 4 == 0 and radix >= _LEAST_SPLIT else 1
    terms = radix // sums
    inputs = np.arange(radix).reshape(terms, sums).T
    dft = roots(np.arange(terms)[:, None] * inputs[:, None], radix) * scale
    matrices = np.block([[dft.real, -dft.imag], [dft.imag, dft.real]]).astype(dtype)
    plan = PlanWriter(_KERNELS, "fft_pass")
    plan.read(dft=hlo.constant(matrices.swapaxes(1, 2) if inner == 1 else matrices, "a b c"))
    if inner == 1:
        width, last = _strip(count, 96), {}
        coarse, fine = twiddles(np.arange(0, count, width)), twiddles(np.arange(width))
        plan.read(coarse=table(coarse, 1), fine=table(fine, 0))
        plan.launch("first_pass", "dft, coarse, fine, x_re, x_im -> y_re, y_im", W=width, Q=terms)
    else:
        width, last = _strip(inner, 128), {"inner": inner}
        strips = {"W": width, "SHORT": -inner % width, "strips": -(-inner // width)}
        plan.read(twiddles=table(twiddles(np.arange(count)), 1))
        tensors = "dft, twiddles, x_re, x_im -> y_re, y_im"
        plan.launch("later_pass", tensors, **strips, Q=terms, LAST=count == 1)
    for name, part in zip(("re", "im"), x, strict=True):
        shaped = hlo.reshape(part, part.axes[1:], term=terms, sum=sums, count=count, **last)
        plan.read(**{f"x_{name}": shaped})
        plan.write(f"y_{name}", part._node.dtype, batch=batch, count=count, radix=radix, **last)
    re, im = plan.run()
    return re, im


def _bluestein(x: Pair, scale: float) -> Pair:
    """The DFT as a convolution with a chirp, at a length that has only small factors."""
    n = int(x[0].size("n"))
    size = min(odd << (-(-(2 * n - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
    chirp = roots(np.arange(n, dtype=np.int64) ** 2, 2 * n)
    wrapped = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    re, im = (hlo.pad(part, 0, n=(0, size - n)) for part in times(x, chirp, "n"))
    re, im = times(_transform((re, im), 1), np.fft.fft(wrapped) / size, "n")
    im, re = (hlo.slice(part, n=(0, n)) for part in _transform((im, re), 1))
    return times((re, im), chirp * scale, "n")


def _transform(x: Pair, scale: float) -> Pair:
    """The DFT along `n` of arrays with the axes batch, n and inner, times `scale`."""
    n, inner = int(x[0].size("n")), int(x[0].size("inner"))
    if (radices := _radices(n)) is None:
        return _bluestein(x, scale)
    for done, radix in enumerate(radices):
        before = math.prod(radices[:done])
        count = n // before // radix
        x = _pass(x, radix, count, before * inner, scale if count == 1 else 1)
    re, im = (hlo.reshape(part, part.axes[1:], n=n, inner=inner) for part in x)
    return re, im


def _dft(x: Pair, axis: str, scale: float) -> Pair:
    """The DFT along an axis, times `scale`. The parts have the same axes in the same order."""
    lengths = x[0]._lengths
    if lengths[axis] == 1:
        return x[0] * scale, x[1] * scale
    later = {name: lengths[name] for name in x[0].axes[x[0].axes.index(axis) + 1 :]}
    if math.prod(n.offset if n.is_constant else 0 for n in later.values()) < _NARROWEST:
        later = {}
    batch = {name: n for name, n in lengths.items() if name != axis and name not in later}
    groups = {"batch": batch, "n": {axis: lengths[axis]}, "inner": later}
    y = _transform((merged(x[0], **groups), merged(x[1], **groups)), scale)
    re, im = (with_axes(split(part, *groups.values()), x[0].axes) for part in y)
    return re, im


def _dft_backward(g: Pair, y: Pair, x: Pair, axis: str, scale: float) -> tuple[Pair]:
    return (inverse_dft(g, axis, scale),)


dft = custom_vjp(_dft, _dft_backward)


def inverse_dft(x: Pair, axis: str, scale: float) -> Pair:
    """The DFT with the opposite sign, which is the DFT between two exchanges of the parts."""
    im, re = dft((x[1], x[0]), axis, scale)
    return re, im
