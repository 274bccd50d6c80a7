"""Counter-based random numbers: a draw depends only on its key and its shape, on any device.

A key is a u64 of rank 0. Keywords give a draw's axes, as in `uniform(key, row=3, column=4)`.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    axis_name,
    element_type,
    is_number,
    map_op,
    require_equal_lengths,
    with_axes,
)
from cancho_gpu.arrays.custom_call import call, library_text
from cancho_gpu.arrays.graph import make
from cancho_gpu.arrays.jit import operator
from cancho_gpu.arrays.lengths import Length, as_index, volume
from cancho_gpu.arrays.operations.shaping import fixed_int
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import Index, index
from cancho_gpu.ir.types import F32, F64, I32, U32, U64, DType
from cancho_gpu.ops.precision import cast_like, real, widened

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "dirichlet",
    "dropout",
    "fold_in",
    "gamma",
    "key",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "split",
    "uniform",
]

_Lengths = Mapping[str, Index]

# Philox's third counter, so that no key equals a draw. Each stream is followed by its high words'.
_DRAW, _SECOND_DRAW, _SPLIT, _FOLD = 0, 2, 4, 6

_REJECTED_FROM = 10  # from this rate up, Poisson counts are drawn by rejection
_MOST_INVERTED = 40  # below that rate, a greater count is less likely than 2^-31


def key(seed: Operand) -> Any:
    """The key for an integer seed, which may be an array of rank 0"""
    if isinstance(seed, Array):
        return hlo.convert(_one_integer(seed, "a seed"), U64)
    if not isinstance(seed, numbers.Integral) or not -(2**63) <= int(seed) < 2**64:
        raise Refusal("type", f"a seed is an integer of up to 64 bits, not {seed!r:.40}")
    return np.array(int(seed) % 2**64, np.uint64)


@operator
def split(key: Array, count: int = 2, /, **lengths: int | Length) -> Any:
    """A tuple of `count` new keys; or with axes, an array of keys, as for `scan`"""
    if lengths:
        return _long_words(key, _checked(lengths), _SPLIT)
    keys = _long_words(key, {"key": index(fixed_int("the count of keys", count, 0))}, _SPLIT)
    return tuple(hlo.slice(keys, key=at) for at in range(count))


@operator
def fold_in(key: Array, data: Operand) -> Array:
    """A new key for each value of a 32-bit integer, such as a step's number"""
    if isinstance(data, numbers.Integral) and int(data) >= 0:
        data = as_array(data, U32)
    if (given := _one_integer(data, "what is folded into a key"))._node.dtype.size > 4:
        notes = ['help: use `cg.hlo.convert(data, "u32")`']
        raise Refusal("type", f"a key takes in 32 bits at a time, not {given}", notes=notes)
    return _long_words(key, {}, _FOLD, hlo.convert(given, U32))


@operator
def bits(key: Array, dtype: object = "u32", **lengths: int | Length) -> Array:
    """Integers in which every bit is random"""
    kind = _dtype(dtype, is_float=False)
    return hlo.convert((_long_words if kind.size == 8 else _words)(key, _checked(lengths)), kind)


@operator
def uniform(
    key: Array, dtype: object = "f32", low: Operand = 0, high: Operand = 1, **lengths: int | Length
) -> Array:
    """Floats from `low` up to, but never, `high`"""
    kind = _dtype(dtype, is_float=True)
    unit = _unit(key, _checked(lengths, low, high), kind)
    if is_number(low) and is_number(high) and not isinstance(low + high, Length):
        if not (low <= high and math.isfinite(high - low)):
            raise Refusal("usage", f"nothing can be drawn evenly from {low} up to {high}")
        if (low, high) == (0, 1):
            return hlo.convert(unit, kind)
    first, last = (hlo.convert(x, unit.dtype) for x in (low, high))
    values = hlo.convert(map_op("fma", unit, last - first, first), kind)
    return hlo.select(values < hlo.convert(last, kind), values, hlo.convert(first, kind))


@operator
def normal(key: Array, dtype: object = "f32", **lengths: int | Length) -> Array:
    """Standard normal floats, by the Box-Muller transform"""
    kind, shape = _dtype(dtype, is_float=True), _checked(lengths)
    wide = F64 if kind is F64 else F32
    radius = hlo.sqrt(hlo.log(1 - _unit(key, shape, wide)) * -2)
    angle = _unit(key, shape, wide, _SECOND_DRAW) * math.tau
    return hlo.convert(radius * hlo.cosine(angle), kind)


@operator
def bernoulli(key: Array, p: Operand = 0.5, **lengths: int | Length) -> Array:
    """Bools that are true with probability `p`. An array's axes are added to those given"""
    _require_probability("p", p)
    return _fine_unit(key, _checked(lengths, p)) <= hlo.convert(p, F32)


@operator
def randint(
    key: Array, low: Operand, high: Operand, dtype: object = "i32", **lengths: int | Length
) -> Array:
    """Integers from `low` up to, but never, `high`. Where arrays make that range empty, `low`"""
    kind = _dtype(dtype, is_float=False)
    words = _long_words(key, _checked(lengths, low, high))
    if isinstance(low, numbers.Integral) and isinstance(high, numbers.Integral):
        if not kind.lowest <= int(low) < int(high) <= kind.highest + 1:
            raise Refusal("usage", f"there is no range of {kind} from {low} up to {high}")
        span, first = int(high) - int(low), as_array(low, kind)
        steps = words if span == 2**64 else map_op("mulhi", words, as_array(span, U64))
    else:
        first, last = as_array(low, kind), as_array(high, kind)
        if {first._node.dtype, last._node.dtype} != {kind}:
            raise Refusal("type", f"the bounds must be {kind}, not {first} and {last}")
        first = first + hlo.convert(words & 0, kind)  # so that it has the axes of both bounds
        spans = hlo.convert(hlo.maximum(first, last), U64) - hlo.convert(first, U64)
        steps = map_op("mulhi", words, spans)
    return hlo.convert(steps, kind) + first


@operator
def categorical(key: Array, logits: Array, axis: str, **lengths: int | Length) -> Array:
    """i32 positions on `axis`, drawn by the softmax of `logits`. More axes give more draws"""
    logits = as_array(logits)
    logits._checked_axis(axis)
    wide = F64 if _dtype(logits.dtype, is_float=True) is F64 else F32
    waits = -hlo.log_plus_one(-_fine_unit(key, _checked(lengths, logits), below_one=True))
    return ops.argmax(hlo.convert(logits, wide) - hlo.convert(hlo.log(waits), wide), axis)


@operator
def permutation(
    key: Array, x: Array | None = None, axis: str | None = None, /, **length: int | Length
) -> Array:
    """x with its slices along `axis` shuffled; or for `axis=n`, the i32 below n in any order"""
    if (x is None) != (axis is None) or len(length) != (x is None):
        raise Refusal("usage", "use `permutation(key, x, axis)` or `permutation(key, axis=n)`")
    if x is None or axis is None:
        return hlo.argsort(_long_words(key, _checked(length)), next(iter(length)))
    order = permutation(key, **{axis: (x := as_array(x)).size(axis)})
    return x if x._lengths[axis] == 0 else hlo.gather(x, **{axis: order})


@operator
def dropout(key: Array, x: Array, rate: Operand) -> Array:
    """Zeroes each element with probability `rate`, and divides the rest by `1 - rate`"""
    _require_probability("rate", rate)
    kind = _dtype((x := as_array(x)).dtype, is_float=True)
    if is_number(rate) and rate == 0:
        return x
    wide = F64 if kind is F64 else F32
    is_kept = _fine_unit(key, x._lengths) > hlo.convert(rate, F32)
    kept = hlo.convert(1 - rate, wide)
    scaled = hlo.convert(x, wide) * hlo.select(kept > 0, 1 / kept, 0)
    return hlo.convert(hlo.select(is_kept, scaled, 0), kind)


@operator
def gamma(key: Array, alpha: Operand, **lengths: int | Length) -> Array:
    """Floats of the gamma distribution with shape `alpha` and scale 1; NaN unless it is positive"""
    draws, log_factors = _gamma_parts(key, alpha, _checked(lengths, alpha))
    return cast_like(real(alpha), draws * hlo.exponential(log_factors))


@operator
def dirichlet(key: Array, alpha: Array, axis: str, **lengths: int | Length) -> Array:
    """Shares that sum to 1 along `axis`, by the Dirichlet distribution"""
    draws, log_factors = _gamma_parts(key, alpha, _checked(lengths, alpha))
    return cast_like(real(alpha), ops.softmax(hlo.log(draws) + log_factors, [axis]))


@operator
def poisson(key: Array, rate: Operand, **lengths: int | Length) -> Array:
    """i32 counts of the Poisson distribution; -1 unless `rate` is from 0 to 1e9"""
    shape, rate = _checked(lengths, rate), hlo.convert(rate, F32)
    small_key, large_key = split(key)
    is_large = (rate >= _REJECTED_FROM) & (rate <= 1e9)
    small = _poisson_by_inversion(small_key, rate, shape)
    large = _poisson_by_rejection(large_key, hlo.select(is_large, rate, _REJECTED_FROM), shape)
    return hlo.select((rate >= 0) & (rate < _REJECTED_FROM), small, hlo.select(is_large, large, -1))


def _first_accepted(key: Array, propose: Callable[[Array], tuple[Array, Array]]) -> Array:
    """Rejection sampling. From a key, `propose` gives candidates and whether each is accepted."""

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, values, is_done = state
        candidates, is_accepted = propose(fold_in(key, turn))
        return turn + 1, hlo.select(is_done, values, candidates), is_done | is_accepted

    values, is_done = propose(key)  # only for their types and axes
    start = as_array(0), ops.zeros_like(values), ops.zeros_like(is_done)
    result: Array = hlo.while_loop(lambda state: ~ops.all(state[2], values.axes), again, start)[1]
    return result


def _gamma_parts(key: Array, alpha: Operand, shape: _Lengths) -> tuple[Array, Array]:
    """Gamma variates by Marsaglia and Tsang's method, as draws and the logarithms of factors for
    them. Below a shape of 1, a draw is for 1 more, and its factor may be too small for a float."""
    alpha = widened(real(alpha))
    kind, is_fit = alpha._node.dtype, (alpha > 0) & hlo.is_finite(alpha)
    centre = hlo.select(is_fit, hlo.select(alpha < 1, alpha + 1, alpha), 1) - 1 / 3

    def propose(key: Array) -> tuple[Array, Array]:
        first, second = split(key)
        x = normal(first, kind, **{axis: Length(n) for axis, n in shape.items()})
        w = x * hlo.rsqrt(centre * 9)
        log_odds = x * x / 2 + centre * (3 * hlo.log_plus_one(w) - w * (3 + w * (3 + w)))
        is_accepted = (w > -1) & (hlo.log(_unit(second, shape, kind)) < log_odds)
        return (1 + w) * (1 + w) * (1 + w) * centre, is_accepted

    draw_key, factor_key = split(key)
    log_factors = hlo.select(alpha < 1, hlo.log(1 - _unit(factor_key, shape, kind)) / alpha, 0)
    return _first_accepted(draw_key, propose), hlo.select(is_fit, log_factors, math.nan)


def _poisson_by_inversion(key: Array, rate: Array, shape: _Lengths) -> Array:
    """How many of the chances of at least 1, 2, 3… a uniform draw falls within. They are summed
    from the far end, which keeps the small ones."""
    axis = "_".join(["count", *shape])  # a name that no other axis has
    counts = _MOST_INVERTED - hlo.iota(F32, **{axis: _MOST_INVERTED})
    rate = hlo.broadcast_in_dim(rate, **{axis: _MOST_INVERTED})
    log_factorials = np.array([math.lgamma(n + 1) for n in range(_MOST_INVERTED, 0, -1)], "f4")
    chances = hlo.exponential(hlo.log(rate) * counts - rate - hlo.constant(log_factorials, [axis]))
    draws = hlo.broadcast_in_dim(_fine_unit(key, shape), **{axis: _MOST_INVERTED})
    return ops.sum(draws <= ops.cumsum(chances, axis), [axis])


def _poisson_by_rejection(key: Array, rate: Array, shape: _Lengths) -> Array:
    """Hörmann's transformed rejection, with his constants. A count is held as its distance from
    the rate, and its chance found by Stirling's series, so that f32 serves for great rates."""
    b = 0.931 + 2.53 * hlo.sqrt(rate)
    a = 0.02483 * b - 0.059
    whole = hlo.floor(rate)

    def propose(key: Array) -> tuple[Array, Array]:
        u = _unit(key, shape, F32) - 0.5
        margin = 0.5 - abs(u)
        offset = hlo.floor((2 * a / margin + b) * u + (rate - whole + 0.43))
        count, excess = offset + whole, offset - (rate - whole)
        stirling = hlo.log(count * math.tau) / 2 + (1 - 1 / (30 * count * count)) / (12 * count)
        log_chance = excess - count * hlo.log_plus_one(excess / rate) - stirling
        hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
        height = hlo.log((1 - _unit(key, shape, F32, _SECOND_DRAW)) * hat)
        is_accepted = (count >= 0) & (height <= hlo.select(count == 0, -rate, log_chance))
        return hlo.convert(offset, I32) + hlo.convert(whole, I32), is_accepted

    return _first_accepted(key, propose)


def _words(key: Operand, lengths: _Lengths, stream: int = _DRAW, data: Operand = 0) -> Array:
    """A random u32 for each element, in row-major order."""
    given = as_array(key, U64 if isinstance(key, np.uint64) else None)
    if given._node.types[0] != (U64, ()):
        notes = ["help: make one with `cg.random.key(seed)`"]
        raise Refusal("type", f"a key is one u64, not {given}", notes=notes)
    inputs = (make("reshape", x._node, shape=(index(1),)) for x in (given, as_array(data, U32)))
    sizes = {"n": volume(lengths.values()), "stream": index(stream)}
    (words,) = call(library_text("random_words"), *inputs, given=sizes)
    return Array(make("reshape", words, shape=tuple(lengths.values())), list(lengths))


def _long_words(key: Operand, lengths: _Lengths, stream: int = _DRAW, data: Operand = 0) -> Array:
    low, high = (hlo.convert(_words(key, lengths, stream + n, data), U64) for n in range(2))
    return hlo.shift_left(high, 32) | low


def _unit(key: Operand, lengths: _Lengths, kind: DType, stream: int = _DRAW) -> Array:
    """Even steps in [0, 1), as fine as `kind` holds exactly. They are f32, or f64 for f64."""
    digits = ml_dtypes.finfo(kind.numpy).nmant + 1  # type: ignore[no-untyped-call]
    if kind is F64:
        top = hlo.shift_right_logical(_long_words(key, lengths, stream), 64 - digits)
        return hlo.convert(top, F64) * 2.0**-digits
    top = hlo.shift_right_logical(_words(key, lengths, stream), 32 - digits)
    return hlo.convert(hlo.bitcast_convert(top, I32), F32) * 2.0**-digits


def _fine_unit(key: Operand, lengths: _Lengths, *, below_one: bool = False) -> Array:
    """f32 in (0, 1], in steps of 2^-31 near zero, so that small probabilities are kept."""
    top = hlo.bitcast_convert(hlo.shift_right_logical(_words(key, lengths), 1), I32)
    unit = (hlo.convert(top, F32) + 1) * 2.0**-31
    return map_op("min", unit, as_array(1 - 2.0**-24)) if below_one else unit


def _checked(lengths: Mapping[str, int | Length], *parameters: Operand) -> _Lengths:
    """The axes of a draw: those that are given, and then the others of its parameters."""
    found = {axis_name(axis): as_index(length) for axis, length in lengths.items()}
    for x in (as_array(each) for each in parameters if not is_number(each)):
        require_equal_lengths(with_axes(as_array(0), found), x)
        found |= x._lengths
    return found


def _dtype(dtype: object, *, is_float: bool) -> DType:
    kind = element_type(dtype)
    if not (kind.is_float if is_float else kind.is_integer):
        raise Refusal("type", f"it takes {'floats' if is_float else 'integers'}, not {kind}")
    return kind


def _one_integer(value: Operand, what: str) -> Array:
    if (x := as_array(value)).axes or not x._node.dtype.is_integer:
        raise Refusal("type", f"{what} is one integer, not {x}")
    return x


def _require_probability(name: str, value: Operand) -> None:
    if isinstance(value, numbers.Real) and not 0 <= float(value) <= 1:
        raise Refusal("usage", f"`{name}` is a probability from 0 to 1, not {value}")
