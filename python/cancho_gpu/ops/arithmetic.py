"""Elementwise arithmetic that StableHLO has no operation for."""

from __future__ import annotations

import math

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, Operand, as_array, map_op, with_common_dtype
from cancho_gpu.arrays.derivatives import elementwise_derivative
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.elementwise import in_wide_floats
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ops.precision import widened


@operator
def signbit(x: Array) -> Array:
    """Whether x is negative, -0 included"""
    if (x := as_array(x))._node.dtype.is_float:
        x = widened(x)
        x = hlo.bitcast_convert(x, f"i{x._node.dtype.bits}")
    return x < 0


@operator
@in_wide_floats
def copysign(a: Operand, b: Operand) -> Array:
    """a's magnitude with b's sign"""
    return hlo.select(signbit(b), -abs(a), abs(a))


@operator
@in_wide_floats
def trunc(x: Array) -> Array:
    """Rounds towards zero"""
    return hlo.select(x < 0, hlo.ceil(x), hlo.floor(x))


@operator
def exp2(x: Array) -> Array:
    """2ˣ"""
    return hlo.convert(map_op("exp2", widened(x)), x._node.dtype)


@operator
def log2(x: Array) -> Array:
    """The logarithm to base 2"""
    return hlo.convert(map_op("log2", widened(x)), x._node.dtype)


@operator
@in_wide_floats
@elementwise_derivative(lambda g, y, x: g / x / math.log(10))
def log10(x: Array) -> Array:
    """The logarithm to base 10, exact at the powers of ten"""
    whole = hlo.round_nearest_even(result := hlo.log(x) / math.log(10))
    return hlo.select(10**whole == x, whole, result)


@operator
@in_wide_floats
@elementwise_derivative(
    lambda g, y, a, b: g * hlo.logistic(a - b), lambda g, y, a, b: g * hlo.logistic(b - a)
)
def logaddexp(a: Operand, b: Operand) -> Array:
    """log(eᵃ + eᵇ), without overflow on the way"""
    gap = hlo.select(a == b, 0, abs(a - b))  # which for two infinities is not NaN
    return hlo.maximum(a, b) + hlo.log_plus_one(hlo.exponential(-gap))


@operator
@in_wide_floats
@elementwise_derivative(
    lambda g, y, a, b: hlo.select((a == 0) & (b <= 0), 0, g * hlo.log(b)),
    lambda g, y, a, b: g * a / b,
)
def xlogy(a: Operand, b: Operand) -> Array:
    """a log(b), or 0 where a is 0 and b is not NaN"""
    return hlo.select((a == 0) & (b == b), 0, a * hlo.log(b))


@operator
@in_wide_floats
def logit(x: Array) -> Array:
    """log(x / (1 - x))"""
    return hlo.select(
        abs(x - 0.5) < 0.2, hlo.log_plus_one((2 * x - 1) / (1 - x)), hlo.log(x / (1 - x))
    )


@operator
@in_wide_floats
def lerp(start: Operand, end: Operand, weight: Operand) -> Array:
    """start + weight (end - start), exact at both ends"""
    gap = end - start
    return hlo.select(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@operator
def gcd(a: Operand, b: Operand) -> Array:
    """The greatest common divisor of integers"""
    a, b = with_common_dtype(a, b)
    if not (dtype := a._node.dtype).is_integer:
        raise Refusal("type", f"it takes integers, not {a}")
    a, b = abs(a + b * 0), abs(b + a * 0)

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        high, low = pair
        return hlo.select(low == 0, high, low), hlo.select(low == 0, 0, high % low)

    def is_unfinished(pair: tuple[Array, Array]) -> Array:
        left: Array = hlo.reduce(pair[1] != 0, pair[1].axes, hlo.or_, False)
        return left

    return hlo.convert(hlo.while_loop(is_unfinished, step, (a, hlo.transpose(b, a.axes)))[0], dtype)
