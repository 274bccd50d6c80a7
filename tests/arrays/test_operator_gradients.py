"""The derivatives of each elementwise operation and each operator, against PyTorch's."""

import pytest
import torch
from support.gradients import hold_derivatives
from support.named import seeds
from torch.nn import functional as f

from cancho_gpu import hlo, ops

WIDE = ("f32", "f32", "f64")


def positive(x):
    return x * x + 0.5


def shifted(x):
    return x * x + 0.37


# Ours and PyTorch's, of x[a, b] and y[a, b]; and the result's axes, if they are others.
SMOOTH = {
    "atan2": (hlo.atan2, torch.atan2),
    "cbrt": (lambda x, y: hlo.cbrt(-positive(x)), lambda x, y: -(positive(x) ** (1 / 3))),
    "erf": (lambda x, y: hlo.erf(x), lambda x, y: x.erf()),
    "exponentials": (
        lambda x, y: hlo.exponential(hlo.sine(x)) * hlo.exponential_minus_one(hlo.cosine(y)),
        lambda x, y: x.sin().exp() * y.cos().expm1(),
    ),
    "logs": (
        lambda x, y: hlo.log(positive(x)) * hlo.log_plus_one(y * y),
        lambda x, y: positive(x).log() * (y * y).log1p(),
    ),
    "power": (lambda x, y: positive(hlo.sine(x)) ** y, lambda x, y: positive(x.sin()) ** y),
    "roots": (
        lambda x, y: hlo.sqrt(positive(x)) * hlo.rsqrt(positive(y)),
        lambda x, y: positive(x).sqrt() * positive(y).rsqrt(),
    ),
    "tan": (lambda x, y: hlo.tan(hlo.tanh(x)), lambda x, y: x.tanh().tan()),
    "remainders": (
        lambda x, y: hlo.remainder(x, shifted(y)) + x % shifted(y) + x // shifted(y),
        lambda x, y: x.fmod(shifted(y)) + x % shifted(y) + (x // shifted(y)).detach(),
    ),
    "steps": (
        lambda x, y: y * (hlo.floor(x) - hlo.ceil(x) + hlo.round_nearest_even(x) - hlo.sign(x)),
        lambda x, y: y * (x.floor() - x.ceil() + x.round() - x.sign()),
    ),
    "gelu": (
        lambda x, y: ops.gelu(x) - ops.gelu(y, True),
        lambda x, y: f.gelu(x) - f.gelu(y, approximate="tanh"),
    ),
    "gates": (
        lambda x, y: ops.swiglu(x, y) + ops.silu(y) * ops.sigmoid(x),
        lambda x, y: f.silu(x) * y + f.silu(y) * x.sigmoid(),
    ),
    "softplus": (
        lambda x, y: ops.softplus(x) + ops.mish(y),
        lambda x, y: f.softplus(x) + f.mish(y),
    ),
    "moments": (
        lambda x, y: ops.var(x, "b", 1) + ops.std(y, "b"),
        lambda x, y: x.var(1) + y.std(1, correction=0),
        "a",
    ),
    "batch_norm": (
        lambda x, y: ops.batch_norm(x, ops.mean(x, "a"), ops.var(x, "a"), ops.sum(y, "a"), eps=0.1),
        lambda x, y: (x - x.mean(0)) * (x.var(0, correction=0) + 0.1).rsqrt() * y.sum(0),
    ),
    "rearranged": (
        lambda x, y: ops.roll(ops.tril(x, "a", "b"), "b", 2) * ops.triu(y, "a", "b", -1),
        lambda x, y: x.tril().roll(2, 1) * y.triu(-1),
    ),
    "repeated": (
        lambda x, y: ops.diff(ops.repeat(x, "b", 2) * ops.tile(y, "b", 2), "b"),
        lambda x, y: (x.repeat_interleave(2, 1) * y.tile(1, 2)).diff(),
    ),
    "stacked": (
        lambda x, y: ops.stack([*ops.split(x * y, "b", 2)], "c"),
        lambda x, y: torch.stack((x * y).chunk(2, 1)),
        "c a b",
    ),
    "updated": (
        lambda x, y: hlo.dynamic_update_slice(x, hlo.slice(y, b=(0, 2)), b=1) * x,
        lambda x, y: torch.cat([x[:, :1], y[:, :2], x[:, 3:]], 1) * x,
    ),
    "rope": (
        lambda x, y: ops.rope(x, ops.sum(y, "b") / 8, "b", 9.0),
        lambda x, y: rotated(x, y.sum(1, keepdim=True) / 8, 9.0),
    ),
    "conv_transpose": (
        lambda x, y: ops.conv_transpose(x, ops.stack([y, y * y], "o"), "a", stride=2, padding=1),
        lambda x, y: f.conv_transpose1d(x, torch.stack([y, y * y], 1), None, 2, 1),
    ),
    "resize": (
        lambda x, y: ops.resize(x, {"b": 7}) * ops.resize(y, {"b": 7}, "nearest"),
        lambda x, y: (f.interpolate(x[None], 7, mode="linear") * f.interpolate(y[None], 7))[0],
    ),
    "running_logs": (lambda x, y: ops.logcumsumexp(x, "b"), lambda x, y: x.logcumsumexp(1)),
    "vector_norms": (
        lambda x, y: ops.vector_norm(x, "b") * ops.vector_norm(y, "b", 3),
        lambda x, y: x.norm(2, 1) * y.norm(3, 1),
        "a",
    ),
    "inverse_functions": (
        lambda x, y: ops.asin(hlo.sine(x) / 2) * ops.atan(y) + ops.asinh(x) * ops.hypot(x, y),
        lambda x, y: (x.sin() / 2).asin() * y.atan() + x.asinh() * x.hypot(y),
    ),
    "tails": (
        lambda x, y: ops.erfc(x) * ops.log_sigmoid(y) + ops.logaddexp(x, y),
        lambda x, y: x.erfc() * f.logsigmoid(y) + x.logaddexp(y),
    ),
    "running_extremes": (
        lambda x, y: ops.cummax(x, "b") * ops.cummin(y, "a"),
        lambda x, y: x.cummax(1)[0] * y.cummin(0)[0],
    ),
}
# These get small whole numbers, so that they meet their kinks, ties and zeros.
KINKED = {
    "abs": (lambda x, y: abs(x) * y, lambda x, y: abs(x) * y),
    "extremes": (
        lambda x, y: hlo.maximum(x, y) * hlo.minimum(x, -y),
        lambda x, y: x.maximum(y) * x.minimum(-y),
    ),
    "clip": (lambda x, y: ops.clip(x, -1, 2) * y, lambda x, y: x.clip(-1, 2) * y),
    "rectifiers": (
        lambda x, y: ops.relu(x) * ops.leaky_relu(y, 0.3) + ops.elu(x, 0.7),
        lambda x, y: x.relu() * f.leaky_relu(y, 0.3) + f.elu(x, 0.7),
    ),
    "hardswish": (lambda x, y: ops.hardswish(x), lambda x, y: f.hardswish(x)),
    "where": (lambda x, y: ops.where(x > y, x * y, y), lambda x, y: torch.where(x > y, x * y, y)),
    "running_products": (
        lambda x, y: ops.cumprod(x / 2, "b") + ops.prod(y / 2, "b"),
        lambda x, y: (x / 2).cumprod(1) + (y / 2).cumprod(1)[:, -1:],
    ),
}


def rotated(x, positions, base):
    half = x.shape[1] // 2
    angles = positions * base ** (torch.arange(half, dtype=x.dtype) / -half)
    turned = torch.complex(*x.chunk(2, 1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], 1)


@pytest.mark.long
@pytest.mark.one_gpu
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", SMOOTH | KINKED)
def test_against_pytorch(name, order, device, pytestconfig):
    def case(draw):
        draw.length("a", 2, 5, fixed=name == "conv_transpose")
        draw.lengths["b"], dtype = draw.dice.choice([4, 6]), draw.dtype(WIDE)
        for _ in "xy":
            draw.array("a b", dtype, within=(-3, 3) if name in KINKED else None)
        return (*(SMOOTH | KINKED)[name], "a b")[:3]

    for seed in seeds(pytestconfig, device, name, 1):
        hold_derivatives(case, device, seed, order)
