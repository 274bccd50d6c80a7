"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable

from cancho_gpu import hlo
from cancho_gpu.arrays.array import Array, as_array, view
from cancho_gpu.arrays.custom_call import library
from cancho_gpu.arrays.derivatives import custom_vjp, differentiated_as
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.operations.indexing import call_on_rows
from cancho_gpu.ir.index import index
from cancho_gpu.ops.arithmetic import logaddexp
from cancho_gpu.ops.precision import cast_like, countable, rank_keys, widened


def _running(kernel: str, x: Array, axis: str, **constants: object) -> Array:
    wide = hlo.convert(x, x._node.dtype.compute)
    text = library(kernel, T=wide._node.dtype, W=256, **constants)
    return cast_like(x, call_on_rows(text, wide, x._checked_axis(axis)))


def _running_sum(x: Array, axis: str) -> Array:
    return _running("running_sum", x, axis, FLOATS=int(x._node.dtype.is_float))


def _sums_from_the_end(g: Array, y: Array, x: Array, axis: str) -> Array:
    return hlo.reverse(cumsum(hlo.reverse(g, [axis]), axis), [axis])


@operator
def cumsum(x: Array, axis: str) -> Array:
    """Running sums"""
    return custom_vjp(_running_sum, _sums_from_the_end)(countable(x), axis)


def _running_product(x: Array, axis: str) -> Array:
    return _running("running_fold", x, axis, PRODUCTS=1)


def _by_doubling(
    x: Array, axis: str, combine: Callable[[Array, Array], Array], identity: float
) -> Array:
    """A running fold in log₂(n) elementwise steps."""
    x = widened(x)
    fill = as_array(identity, x._node.dtype)
    for step in range(max(x._lengths[axis].interval[1] - 1, 0).bit_length()):
        x = combine(x, view(x, x._lengths, {axis: ({axis: 1}, index(-(1 << step)))}, fill))
    return x


def _products_by_doubling(x: Array, axis: str) -> Array:
    """Running products whose derivatives divide by nothing, so x may be 0."""
    return _by_doubling(x, axis, hlo.multiply, 1)


@operator
def cumprod(x: Array, axis: str) -> Array:
    """Running products"""
    return differentiated_as(_running_product, _products_by_doubling)(countable(x), axis)


@operator
def logcumsumexp(x: Array, axis: str) -> Array:
    """The logarithms of the running sums of eˣ, with no overflow"""
    return cast_like(x, _by_doubling(x, as_array(x)._checked_axis(axis), logaddexp, -math.inf))


def _at_greatest_so_far(x: Array, keys: Array, axis: str) -> Array:
    """The latest element with the greatest key so far. It is gathered, so it has a gradient."""
    is_record = keys == _running("running_fold", keys, axis, PRODUCTS=0)
    records = hlo.select(is_record, hlo.iota(**{axis: x.size(axis)}), 0)
    places = _running("running_fold", records, axis, PRODUCTS=0)
    never_empty = hlo.pad(x, 0, **{axis: (0, 1)})
    return cast_like(x, hlo.gather(never_empty, **{axis: places}))


@operator
def cummax(x: Array, axis: str) -> Array:
    """Running maxima, which are NaN from a NaN on"""
    return _at_greatest_so_far(as_array(x), rank_keys(x), axis)


@operator
def cummin(x: Array, axis: str) -> Array:
    """Running minima, which are NaN from a NaN on"""
    return _at_greatest_so_far(as_array(x), rank_keys(x, is_falling=True), axis)
