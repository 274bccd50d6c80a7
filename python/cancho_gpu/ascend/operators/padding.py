"""Padding.

`padding` has a width before and a width after for each dimension, and a negative one cuts. As in
PyTorch the last dimension comes first, except in `ConstantPadNd`.
"""

from __future__ import annotations

from collections.abc import Sequence

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Ints, Out, Scalar, Tensor
from cancho_gpu.ascend.positional import length, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward


def _widths(x: Array, axes: Sequence[str], padding: Sequence[int]) -> dict[str, tuple[int, int]]:
    require(len(padding) == 2 * len(axes), f"`padding` needs {2 * len(axes)} widths")
    widths = {axis: (padding[2 * at], padding[2 * at + 1]) for at, axis in enumerate(axes)}
    for axis, pair in widths.items():
        cut = -sum(min(width, 0) for width in pair)
        require(cut <= length(x, axis), f"`padding` cuts {cut} from a length of {length(x, axis)}")
    return widths


@operator("ConstantPadNd")
def constant_pad(x: Tensor, padding: Ints, value: Scalar, out: Out) -> Array:
    """`numpy.pad` with one value. `padding` covers every dimension, from the first"""
    return hlo.pad(x, hlo.convert(value, type_of(x)), **_widths(x, x.axes, padding))


def _define(name: str, mode: str, rank: int) -> None:
    def pad(x: Tensor, padding: Ints, out: Out) -> Array:
        require(len(x.axes) >= rank, f"x needs at least {rank} dimensions")
        widths = _widths(x, x.axes[::-1][:rank], padding)
        if mode == "wrap":  # PyTorch wraps around what is left after the cuts
            x = hlo.pad(x, 0, **{a: tuple(min(n, 0) for n in pair) for a, pair in widths.items()})
            widths = {axis: (max(low, 0), max(high, 0)) for axis, (low, high) in widths.items()}
        for axis, pair in widths.items():
            most = length(x, axis) - (mode == "reflect")
            require(mode == "edge" or max(pair) <= most, f"a width of {max(pair)} exceeds {most}")
        return ops.pad(x, widths, mode)

    pad.__doc__ = f"`torch.nn.{name}`"
    operator(name)(pad)
    if name != "CircularPad1d":  # the API has no gradient for it
        backward(f"{name}Backward", pad, "grad_out x padding grad_x")


for _kind, _mode in {"Reflection": "reflect", "Replication": "edge", "Circular": "wrap"}.items():
    for _rank in (1, 2, 3):
        _define(f"{_kind}Pad{_rank}d", _mode, _rank)
