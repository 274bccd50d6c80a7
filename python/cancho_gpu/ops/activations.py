"""Activation functions."""

from __future__ import annotations

import math

from cancho_gpu import hlo
from cancho_gpu.arrays.array import (
    Array,
    as_array,
    map_op,
)
from cancho_gpu.arrays.derivatives import elementwise_derivative
from cancho_gpu.arrays.jit import operator
from cancho_gpu.ops.precision import in_wide_floats, widened


@operator
@elementwise_derivative(lambda g, y, x: hlo.select(y <= 0, 0, g))
def relu(x: Array) -> Array:
    """max(x, 0)"""
    return hlo.select(hlo.compare(x, 0, "LT"), 0, x)


@operator
def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    """x, or below 0 `slope` times that"""
    return in_wide_floats(x, lambda x: hlo.select(x <= 0, x * slope, x))


@operator
def elu(x: Array, alpha: float = 1.0) -> Array:
    """x, or below 0 `alpha` (eˣ - 1)"""

    def wide(x: Array) -> Array:
        curve = hlo.select(x < 0, hlo.exponential_minus_one(x), x)  # straight at 0, as PyTorch's
        return hlo.select(x <= 0, curve * alpha, x)

    return in_wide_floats(x, wide)


_LINEAR = 2 * math.sqrt(2 / math.pi)  # the coefficients of GELU's approximation
_CUBIC = 0.044715 * _LINEAR


def _near_normal_cdf(x: Array) -> Array:
    return hlo.logistic(x * (x * x * _CUBIC + _LINEAR))


def _gelu_slope(x: Array, approximate: bool) -> Array:
    if approximate:
        cdf = _near_normal_cdf(x)
        return cdf + x * cdf * (1 - cdf) * (x * x * (3 * _CUBIC) + _LINEAR)
    density = hlo.exponential(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return (hlo.erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * density


@operator
@elementwise_derivative(lambda g, y, x, approximate: g * _gelu_slope(x, approximate))
def gelu(x: Array, approximate: bool = False) -> Array:
    """x Φ(x), or its approximation by tanh"""
    if approximate:
        return in_wide_floats(x, lambda x: x * _near_normal_cdf(x))
    return in_wide_floats(x, lambda x: x * 0.5 * (hlo.erf(x * math.sqrt(0.5)) + 1))


@operator
def sigmoid(x: Array) -> Array:
    """1 / (1 + e⁻ˣ)"""
    return hlo.logistic(x)


@operator
def silu(x: Array) -> Array:
    """x sigmoid(x)"""
    return in_wide_floats(x, lambda x: x * hlo.logistic(x))


@operator
def softplus(x: Array) -> Array:
    """log(1 + eˣ)"""
    return map_op("softplus", as_array(x))


@operator
def mish(x: Array) -> Array:
    """x tanh(softplus(x))"""
    return in_wide_floats(x, lambda x: x * hlo.tanh(softplus(x)))


@operator
@elementwise_derivative(
    lambda g, y, x: hlo.select(x <= -3, 0, hlo.select(x < 3, g * (x / 3 + 0.5), g))
)
def hardswish(x: Array) -> Array:
    """x clamp(x + 3, 0, 6) / 6"""
    return in_wide_floats(x, lambda x: x * hlo.clamp(0, x + 3, 6) / 6)


@operator
def swiglu(gate: Array, up: Array) -> Array:
    """silu(gate) up"""
    return in_wide_floats(gate, lambda gate: silu(gate) * widened(up))


@operator
def hardsigmoid(x: Array) -> Array:
    """clamp(x + 3, 0, 6) / 6"""
    return in_wide_floats(x, lambda x: hlo.select(x <= -3, 0, hlo.select(x >= 3, 1, (x + 3) / 6)))


@operator
def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x))"""
    return in_wide_floats(x, lambda x: -softplus(-x))


@operator
def selu(x: Array) -> Array:
    """`elu`, with the constants that keep a mean of 0 and a variance of 1"""
    return in_wide_floats(x, lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805)


@operator
def softsign(x: Array) -> Array:
    """x / (1 + |x|)"""
    return in_wide_floats(x, lambda x: x / (1 + abs(x)))
