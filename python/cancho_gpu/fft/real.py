"""The DFT of real signals. One of even length is a complex signal of half that: evens + i odds."""

from __future__ import annotations

import numpy as np

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.fft.stockham import Pair, dft, inverse_dft, roots, times

_SHORTEST = 128  # that is worth halving


def _cut(x: Array, axis: str, *bounds: int) -> Array:
    return hlo.slice(x, **{axis: bounds})


def _butterflies(z: Pair, mirror: Pair, twiddles: object, axis: str) -> Pair:
    """(z + conj mirror) + twiddles (z - conj mirror)."""
    re, im = times((z[0] - mirror[0], z[1] + mirror[1]), twiddles, axis)
    return z[0] + mirror[0] + re, z[1] - mirror[1] + im


def forward(x: Array, axis: str, scale: float) -> Pair:
    """The first n // 2 + 1 frequencies, times `scale`."""
    half, odd = divmod(n := int(x.size(axis)), 2)
    if odd or n < _SHORTEST:
        zeros = with_axes(hlo.convert(0, x.dtype), x._lengths)
        re, im = (_cut(part, axis, 0, half + 1) for part in dft((x, zeros), axis, scale))
        return re, im
    z = dft((_cut(x, axis, 0, n, 2), _cut(x, axis, 1, n, 2)), axis, scale / 2)
    re, im = (hlo.concatenate([part, _cut(part, axis, 0, 1)], axis) for part in z)
    mirror = hlo.reverse(re, [axis]), hlo.reverse(im, [axis])
    return _butterflies((re, im), mirror, -1j * roots(np.arange(half + 1), n), axis)


def inverse(x: Pair, axis: str, n: int, scale: float) -> Array:
    """The n values that have these first frequencies, times `scale`.

    The frequencies 0 and n / 2 of a real signal are real, so their imaginary parts are not read.
    """
    half, odd = divmod(n, 2)
    k = with_axes(hlo.iota(**{axis: half + 1}), x[0]._lengths)
    is_real = (k == 0) | (k * 2 == n)
    re, im = x[0], hlo.select(is_real, 0, x[1])
    if odd or n < _SHORTEST:
        twice = hlo.select(is_real, re, re * 2), im * 2
        re, im = (hlo.pad(part, 0, **{axis: (0, n - half - 1)}) for part in twice)
        return inverse_dft((re, im), axis, scale)[0]
    mirror = hlo.reverse(re, [axis]), hlo.reverse(im, [axis])
    z = _butterflies((re, im), mirror, 1j * roots(-np.arange(half + 1), n), axis)
    evens, odds = inverse_dft((_cut(z[0], axis, 0, half), _cut(z[1], axis, 0, half)), axis, scale)
    spaced = (hlo.pad(part, 0, **{axis: (at, 1 - at, 1)}) for at, part in enumerate((evens, odds)))
    return hlo.add(*spaced)
