"""Fourier transforms.

A complex tensor's last dimension holds the real and the imaginary part. `n` cuts or pads the
signal, and an inverse divides by it.
"""

from __future__ import annotations

import math

from cancho_gpu import fft, hlo
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.operators.complex_numbers import from_parts, parts_of
from cancho_gpu.ascend.positional import flattened, length, named, reshaped, shape_of, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.diagnostics import listed
from cancho_gpu.ops.precision import real


def _signal(x: Array, n: int) -> Array:
    require(n > 0, f"a transform cannot have the length {n}")
    return named(real(x), "... time")


def _complex_signal(x: Array, n: int) -> tuple[Array, Array]:
    re, im = parts_of(x)
    return _signal(re, n), _signal(im, n)


@operator("Fft")
def transform(x: Tensor, n: int, out: Out) -> Array:
    """`torch.fft.fft`"""
    return from_parts(*fft.fft(_complex_signal(x, n), "time", n), out)


@operator("Ifft")
def inverse_transform(x: Tensor, n: int, out: Out) -> Array:
    """`torch.fft.ifft`"""
    return from_parts(*fft.ifft(_complex_signal(x, n), "time", n), out)


@operator("Rfft")
def real_transform(x: Tensor, n: int, out: Out) -> Array:
    """`torch.fft.rfft`"""
    return from_parts(*fft.rfft(_signal(x, n), "time", n), out)


@operator("Irfft")
def inverse_real_transform(x: Tensor, n: int, out: Out) -> Array:
    """`torch.fft.irfft`"""
    return fft.irfft(_complex_signal(x, n), "time", n)


@operator("Fft2")
def plane_transform(x: Tensor, rows: int, columns: int, inverse: bool, out: Out) -> Array:
    """`torch.fft.fft2` or `ifft2` of `[..., rows, columns, 2]`, which may be flattened"""
    plane = (rows, columns, 2)
    require(min(plane) > 0, f"a transform cannot have the lengths {listed(plane[:2])}")
    count, spare = divmod(math.prod(shape_of(x)), math.prod(plane))
    require(
        not spare and (x.ndim == 1 or x.shape[-3:] == plane),
        f"a tensor of shape {listed(x.shape)} does not hold planes of {listed(plane)}",
    )
    re, im = parts_of(named(reshaped(real(x), [count, *plane]), "batch row column part"))
    spectrum = (fft.ifft if inverse else fft.fft)((re, im), "row column")
    return reshaped(from_parts(*spectrum, out), shape_of(x))


@operator("Stft")
def short_time_transform(x: Tensor, n: int, hop: int, window: Tensor | None, out: Out) -> Array:
    """`torch.stft` of real signals, not centred. `out` is `[..., frequency, frame, 2]`, or that
    flattened to a vector"""
    x = _signal(x, n)
    samples = length(x, "time")
    require(n <= samples, f"a frame of {n} is longer than the signal of {samples}")
    require(hop > 0, f"`hop` cannot be {hop}")
    starts = hlo.iota(frame=(samples - n) // hop + 1) * hop
    frames = hlo.gather(x, time=hlo.broadcast_in_dim(starts, sample=n) + hlo.iota(sample=n))
    if window is not None:
        window = hlo.convert(named(window, "sample"), type_of(x))
        spare = n - length(window, "sample")
        require(spare >= 0, f"`window` is longer than a frame of {n}")
        frames *= hlo.pad(window, 0, sample=(spare // 2, spare - spare // 2))
    re, im = (
        with_axes(part, [*x.axes[:-1], "sample", "frame"]) for part in fft.rfft(frames, "sample")
    )
    spectra = from_parts(re, im, out)
    return flattened(spectra) if len(out.shape) == 1 else spectra
