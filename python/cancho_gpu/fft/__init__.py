"""Discrete Fourier transforms of any length, in `cg.jit` or on tensors with named axes.

A complex array is a pair `(real, imaginary)` of arrays of one type; one array alone is real. `axes`
are by default the last one. `length` cuts or pads the signal, and is a number or a dict by axis.
`norm` is NumPy's: "backward" divides the inverse by the length, "forward" the transform, and
"ortho" both by its root.
"""

from __future__ import annotations

from collections.abc import Mapping

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    Axes,
    as_array,
    broadcast_together,
    with_axes,
    with_common_dtype,
)
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.shaping import PerAxis, fixed_int, per_axis
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.fft import real
from cancho_gpu.fft.stockham import Pair, dft, inverse_dft
from cancho_gpu.ops.precision import cast_like, widened

__all__ = ["fft", "fftshift", "ifft", "ifftshift", "irfft", "rfft"]

_POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}  # of the length, dividing the transform


def _parts(x: Array | Pair) -> list[Array]:
    """The real and the imaginary part, with the same axes."""
    if not isinstance(x, tuple | list):
        x = (as_array(x), as_array(0, as_array(x)._node.dtype))
    if len(x) != 2:
        raise Refusal("usage", f"a complex array is a pair (real, imaginary), not {len(x)} arrays")
    return broadcast_together(*with_common_dtype(*x))


def _chosen(x: Array, axes: Axes | None) -> tuple[str, ...]:
    if not (names := x.axes[-1:] if axes is None else x._checked_axes(axes)):
        raise Refusal("axis", f"a transform of {x} needs an axis")
    return names


def _lengths(x: Array, axes: Axes | None, length: PerAxis | None) -> dict[str, int]:
    """The length of the signal along each axis of the transform."""
    names = _chosen(x, axes)
    given = per_axis("length", {} if length is None else length, names, None)  # type: ignore[arg-type]
    return {
        axis: fixed_int(
            f"the length of a transform along `{axis}`", x.size(axis) if n is None else n
        )
        for axis, n in zip(names, given, strict=True)
    }


def _scale(norm: str, n: int, *, inverse: bool) -> float:
    if not isinstance(norm, str) or norm not in _POWERS:
        raise Refusal("usage", f"`norm` is one of {', '.join(_POWERS)}, not {norm!r:.40}")
    return float(n ** -(1 - _POWERS[norm] if inverse else _POWERS[norm]))


def _fitted(x: Array, lengths: Mapping[str, int]) -> Array:
    """x in the type that it is computed in, cut or padded with zeros to these lengths."""
    widths = {axis: (0, n - x.size(axis)) for axis, n in lengths.items()}
    return hlo.pad(
        widened(x), 0, **{a: w for a, w in widths.items() if not isinstance(w[1], int) or w[1]}
    )


def _along_each(x: Pair, lengths: Mapping[str, int], norm: str, *, inverse: bool) -> Pair:
    for axis, n in lengths.items():
        x = (inverse_dft if inverse else dft)(x, axis, _scale(norm, n, inverse=inverse))
    return x


def _complex(
    x: Array | Pair, axes: Axes | None, length: PerAxis | None, norm: str, *, inverse: bool
) -> Pair:
    re, im = _parts(x)
    lengths = _lengths(re, axes, length)
    y = _along_each((_fitted(re, lengths), _fitted(im, lengths)), lengths, norm, inverse=inverse)
    return cast_like(re, y[0]), cast_like(re, y[1])


@operator
def fft(
    x: Array | Pair, axes: Axes | None = None, length: PerAxis | None = None, norm: str = "backward"
) -> Pair:
    """The discrete Fourier transform along each of `axes`."""
    return _complex(x, axes, length, norm, inverse=False)


@operator
def ifft(
    x: Array | Pair, axes: Axes | None = None, length: PerAxis | None = None, norm: str = "backward"
) -> Pair:
    """The inverse of `fft`."""
    return _complex(x, axes, length, norm, inverse=True)


@operator
def rfft(
    x: Array, axes: Axes | None = None, length: PerAxis | None = None, norm: str = "backward"
) -> Pair:
    """`fft` of a real array: only the first n // 2 + 1 frequencies along the last of `axes`."""
    if isinstance(x, tuple | list):
        raise Refusal("usage", "`rfft` takes one real array", notes=["help: for a pair, use `fft`"])
    lengths = _lengths(x := as_array(x), axes, length)
    signal = _fitted(x, lengths)
    axis, n = lengths.popitem()
    half = real.forward(signal, axis, _scale(norm, n, inverse=False))
    re, im = _along_each(half, lengths, norm, inverse=False)
    return cast_like(x, re), cast_like(x, im)


@operator
def irfft(
    x: Array | Pair, axes: Axes | None = None, length: PerAxis | None = None, norm: str = "backward"
) -> Array:
    """The inverse of `rfft`. From m frequencies it makes 2 (m - 1) values, or else `length`."""
    re, im = _parts(x)
    axis = _chosen(re, axes)[-1]
    if length is None or isinstance(length, Mapping):
        length = {axis: 2 * (re.size(axis) - 1), **(length or {})}
    lengths = _lengths(re, axes, length)
    n = lengths.pop(axis)
    kept = lengths | {axis: n // 2 + 1}
    half = _along_each((_fitted(re, kept), _fitted(im, kept)), lengths, norm, inverse=True)
    return cast_like(re, real.inverse(half, axis, n, _scale(norm, n, inverse=True)))


def _rolled(x: Array, axes: Axes | None, round_up: int) -> Array:
    order = (x := as_array(x)).axes
    for axis in _chosen(x, axes):
        n = x.size(axis)
        cut = (n + round_up) // 2
        x = hlo.concatenate([hlo.slice(x, **{axis: part}) for part in ((cut, n), (0, cut))], axis)
    return with_axes(x, order)


@operator
def fftshift(x: Array, axes: Axes | None = None) -> Array:
    """Moves the zero frequency to the middle of each of `axes`."""
    return _rolled(x, axes, 1)


@operator
def ifftshift(x: Array, axes: Axes | None = None) -> Array:
    """The inverse of `fftshift`."""
    return _rolled(x, axes, 0)
