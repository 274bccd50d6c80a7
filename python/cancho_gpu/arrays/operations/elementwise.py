"""StableHLO's elementwise operations, in terms of the language's."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable

from cancho_gpu.arrays.array import (
    Array,
    Operand,
    as_array,
    broadcast_together,
    element_type,
    is_number,
    map_op,
    operator_functions,
    with_common_dtype,
)
from cancho_gpu.arrays.custom_call import call, library
from cancho_gpu.arrays.derivatives import elementwise_derivative, stop_gradient
from cancho_gpu.arrays.graph import make
from cancho_gpu.arrays.lengths import volume
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.types import BOOL, DTYPES, F32, F64, DType, unsigned

_DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


def _type(x: Array) -> DType:
    return x._node.dtype


def _signed(dtype: DType) -> DType:
    return DTYPES[f"i{dtype.bits}"]


def _unary(function: str, name: str, meaning: str) -> Callable[[Operand], Array]:
    def operation(x: Operand) -> Array:
        return map_op(function, as_array(x))

    operation.__name__, operation.__doc__ = name, meaning
    return operation


def _binary(
    function: str, name: str, meaning: str, on_bool: str = ""
) -> Callable[[Operand, Operand], Array]:
    def operation(a: Operand, b: Operand) -> Array:
        dtype = _type(with_common_dtype(a, b)[0])
        return _rounded_once(on_bool if on_bool and dtype is BOOL else function, a, b)

    operation.__name__, operation.__doc__ = name, meaning
    return operation


def _rounded_once(function: str, *operands: Operand) -> Array:
    """Applies an operation of the language. Beside narrow floats, a number keeps f32's range and
    precision."""
    arrays = with_common_dtype(*operands)
    if (dtype := _type(arrays[0])).is_float and any(map(is_number, operands)):
        return convert(map_op(function, *(convert(x, dtype.compute) for x in operands)), dtype)
    return map_op(function, *arrays)


def in_wide_floats(function: Callable[..., Array]) -> Callable[..., Array]:
    """Decorates an operation on floats, so that it works in f32 or f64 and rounds once."""

    @functools.wraps(function)
    def operation(*operands: Operand, **named: Operand) -> Array:
        operands = inspect.signature(function).bind(*operands, **named).args
        if not (dtype := _type(with_common_dtype(*operands)[0])).is_float:
            raise Refusal("type", f"`{function.__name__.strip('_')}` takes floats, not {dtype}")
        return convert(function(*(convert(x, dtype.compute) for x in operands)), dtype)

    return operation


add = _binary("add", "add", "`a + b`. Integers wrap", on_bool="or")
subtract = _binary("sub", "subtract", "`a - b`")
multiply = _binary("mul", "multiply", "`a * b`", on_bool="and")
negate = _unary("neg", "negate", "`-x`")
abs = _unary("abs", "abs", "`abs(x)`")
and_ = _binary("and", "and_", "`a & b`")
or_ = _binary("or", "or_", "`a | b`")
xor = _binary("xor", "xor", "`a ^ b`")
not_ = _unary("not", "not_", "`~x`")
shift_left = _binary("shl", "shift_left", "Shifts left. A count out of range gives 0")
exponential = _unary("exp", "exponential", "eˣ")
log = _unary("log", "log", "The natural logarithm")
logistic = _unary("sigmoid", "logistic", "1 / (1 + e⁻ˣ)")
tanh = _unary("tanh", "tanh", "The hyperbolic tangent")
sine = _unary("sin", "sine", "The sine, of radians")
cosine = _unary("cos", "cosine", "The cosine, of radians")
erf = _unary("erf", "erf", "The error function")
sqrt = _unary("sqrt", "sqrt", "√x")
rsqrt = _unary("rsqrt", "rsqrt", "1 / √x")
exponential_minus_one = _unary("expm1", "exponential_minus_one", "eˣ - 1, accurate near 0")
log_plus_one = _unary("log1p", "log_plus_one", "log(1 + x), accurate near 0")
floor = _unary("floor", "floor", "Rounds down")
round_nearest_even = _unary("round", "round_nearest_even", "Rounds, with ties to even")


def compare(a: Operand, b: Operand, direction: str) -> Array:
    """Compares by `EQ`, `NE`, `LT`, `LE`, `GT` or `GE`; also `a < b` and the like"""
    if direction not in _DIRECTIONS:
        raise Refusal("usage", f"a direction is one of {', '.join(_DIRECTIONS)}, not {direction!r}")
    arrays = [convert(x, "i32") if _type(x) is BOOL else x for x in with_common_dtype(a, b)]
    return map_op(direction.lower(), *arrays)


def select(pred: Operand, on_true: Operand, on_false: Operand) -> Array:
    """Chooses by a bool"""
    return map_op("where", as_array(pred), *with_common_dtype(on_true, on_false))


def convert(x: Operand, dtype: object) -> Array:
    """Converts to a type. Floats truncate and saturate into integers, NaN as 0; integers wrap"""
    target = element_type(dtype)
    x = as_array(x, target if target.is_float else None)
    if not (target.is_integer and (source := _type(x)).is_integer) or source is target:
        return map_op("cast", x, dtype=target)
    if target.size >= source.size:
        bits = map_op(
            "cast", x, dtype=_signed(target) if source.kind == "int" else unsigned(target.size)
        )
    else:
        low = bitcast_convert(x, unsigned(source.size)) & unsigned(target.size).highest
        bits = map_op("cast", low, dtype=unsigned(target.size))
    return bitcast_convert(bits, target)


def bitcast_convert(x: Operand, dtype: object) -> Array:
    """The same bits, as another type of that size"""
    return map_op("bitcast", as_array(x), dtype=element_type(dtype))


def _min_or_max(function: str, direction: str, on_bool: str, a: Operand, b: Operand) -> Array:
    a, b = with_common_dtype(a, b)
    if _type(a).is_float:
        return select(compare(a, b, direction) | (a != a), a, b)
    return map_op(on_bool if _type(a) is BOOL else function, a, b)


def _share(g: Array, a: Operand, b: Operand, direction: str) -> Array:
    """What goes to `a` of g: none if it loses to b in `direction`, and half at a tie."""
    return select(compare(a, b, direction), 0, select(compare(a, b, "EQ"), g * 0.5, g))


@elementwise_derivative(
    lambda g, y, a, b: _share(g, a, b, "LT"), lambda g, y, a, b: _share(g, b, a, "LT")
)
def maximum(a: Operand, b: Operand) -> Array:
    """The greater of two, or NaN if either is"""
    return _min_or_max("max", "GT", "or", a, b)


@elementwise_derivative(
    lambda g, y, a, b: _share(g, a, b, "GT"), lambda g, y, a, b: _share(g, b, a, "GT")
)
def minimum(a: Operand, b: Operand) -> Array:
    """The lesser of two, or NaN if either is"""
    return _min_or_max("min", "LT", "and", a, b)


@elementwise_derivative(
    lambda g, y, low, x, high: select((low > x) & (low <= high), g, 0),
    lambda g, y, low, x, high: select((x >= low) & (x <= high), g, 0),
    lambda g, y, low, x, high: select((high < x) | (high < low), g, 0),
)
def clamp(low: Operand, x: Operand, high: Operand) -> Array:
    """Limits x to a range: `minimum(maximum(x, low), high)`"""
    return minimum(maximum(x, low), high)


def divide(a: Operand, b: Operand) -> Array:
    """`a / b`. Integers round towards zero, and by zero give 0"""
    quotient = _rounded_once("divide", a, b)
    a, b = with_common_dtype(a, b)
    if _type(a).kind != "int":
        return quotient
    return select((map_op("mod", a, b) != 0) & ((a < 0) ^ (b < 0)), quotient + 1, quotient)


def remainder(a: Operand, b: Operand) -> Array:
    """The remainder, with a's sign. For floats it is exact, and a slow kernel of its own"""
    x, y = with_common_dtype(a, b)
    return _float_remainder(a, b) if _type(x).is_float else x - divide(x, y) * y


def floor_divide(a: Operand, b: Operand) -> Array:
    """`a // b`, as Python's. Integers by zero give 0."""
    x, y = with_common_dtype(a, b)
    return _float_floor_divide(a, b) if _type(x).is_float else map_op("div", x, y)


def modulo(a: Operand, b: Operand) -> Array:
    """`a % b`, as Python's, with b's sign. Integers by zero give 0."""
    x, y = with_common_dtype(a, b)
    return _float_modulo(a, b) if _type(x).is_float else map_op("mod", x, y)


def _is_against(rest: Array, b: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (b < 0))


@in_wide_floats
def _float_modulo(a: Array, b: Array) -> Array:
    rest = remainder(a, b)
    return select(_is_against(rest, b), rest + b, rest)


@in_wide_floats
def _float_floor_divide(a: Array, b: Array) -> Array:
    # `floor(a / b)` would be one too many where the quotient rounds up, as in `1 // 0.1`.
    rest = remainder(a, b)
    whole = round_nearest_even((a - rest) / b)
    return select(b == 0, floor(a / b), select(_is_against(rest, b), whole - 1, whole))


@in_wide_floats
@elementwise_derivative(lambda g, *_: g, lambda g, y, a, b: g * round_nearest_even((y - a) / b))
def _float_remainder(a: Array, b: Array) -> Array:
    a, b = broadcast_together(a, b)
    flat = (make("reshape", x._node, shape=(volume(x._node.shape),)) for x in (a, b))
    (rest,) = call(
        library("float_remainder", T=_type(a), STEPS={F32: 278, F64: 2099}[_type(a)]), *flat
    )
    magnitude = Array(make("reshape", rest, shape=a._node.shape), a.axes)
    return select(is_finite(a) & (abs(b) > 0), _with_sign(magnitude, a), math.nan)


def _is_negative(x: Array) -> Array:
    return bitcast_convert(x, _signed(_type(x))) < 0


def _with_sign(magnitude: Array, of: Array) -> Array:
    return select(_is_negative(of), -magnitude, magnitude)


def sign(x: Operand) -> Array:
    """The sign, as 1 or -1; zeros and NaN stay"""
    x = stop_gradient(as_array(x))
    return select(x > 0, 1, x if _type(x).kind == "uint" else select(x < 0, -1, x))


def is_finite(x: Operand) -> Array:
    """Whether x is neither infinite nor NaN"""
    return abs(x) < math.inf


def ceil(x: Operand) -> Array:
    """Rounds up"""
    return -floor(negate(x))


@in_wide_floats
def round_nearest_afz(x: Array) -> Array:
    """Rounds, with ties away from zero"""
    whole = floor(magnitude := abs(x))
    return _with_sign(select(magnitude - whole >= 0.5, whole + 1, whole), x)


@in_wide_floats
def tan(x: Array) -> Array:
    """The tangent, of radians"""
    return sine(x) / cosine(x)


@in_wide_floats
@elementwise_derivative(lambda g, y, x: g / (y * y * 3))
def cbrt(x: Array) -> Array:
    """∛x"""
    root = exponential(log(magnitude := abs(x)) / 3)
    root = root + (magnitude / (root * root) - root) / 3
    return select(is_finite(x) & (x != 0), _with_sign(root, x), x)


def _over_squares(top: Array, y: Array, x: Array) -> Array:
    """top / (x² + y²), or 0 at the origin. Neither square overflows."""
    scale = stop_gradient(maximum(abs(x), abs(y)))
    return select(scale == 0, 0, top / scale / ((x / scale) ** 2 + (y / scale) ** 2) / scale)


@in_wide_floats
@elementwise_derivative(
    lambda g, _, y, x: g * _over_squares(x, y, x), lambda g, _, y, x: g * _over_squares(-y, y, x)
)
def atan2(y: Array, x: Array) -> Array:
    """The angle of the point (x, y)"""
    high, low = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    slope = select(high == low, convert(high > 0, _type(x)), low / high)
    angle = slope / (1 + 0.28 * slope * slope)
    for _ in range(2):  # each adds the tangent of the error, which cubes it
        s, c = sine(angle), cosine(angle)
        angle = angle + (slope * c - s) / (c + slope * s)
    angle = select(slope == 1, math.pi / 4, angle)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _with_sign(select(_is_negative(x), math.pi - angle, angle), y)


def power(a: Operand, b: Operand) -> Array:
    """`a ** b`. Floats have the special cases of C's `pow`, but `** 0.5` is `sqrt`"""
    if (dtype := _type(with_common_dtype(a, b)[0])).is_float:
        if isinstance(b, int | float) and b in _SIMPLE_POWERS:
            return convert(_SIMPLE_POWERS[b](convert(a, dtype.compute)), dtype)
        return _rounded_once("pow", a, b)
    if isinstance(b, int | float) and b in range(1, 9):
        return functools.reduce(multiply, [as_array(a)] * int(b))
    a, b = with_common_dtype(a, b)
    result = as_array(1, _type(a))
    square = a
    for bit in range(_type(a).bits):
        is_set = (b & shift_left(as_array(1, _type(a)), bit)) != 0
        result = select(is_set, result * square, result)
        square = square * square
    return select((b < 0) & (abs(a) != 1), 0, result)


_SIMPLE_POWERS: dict[float, Callable[[Array], Array]] = {
    -2: lambda x: 1 / (x * x),
    -1: lambda x: 1 / x,
    -0.5: rsqrt,
    0.5: sqrt,
    **{n: lambda x, n=n: functools.reduce(multiply, [x] * n) for n in range(1, 9)},
}


def _on_bits_as(kind: str, function: Callable[..., Array], *operands: Operand) -> Array:
    """Applies `function` to integers' bits, read as signed (`i`) or unsigned (`u`)."""
    arrays = with_common_dtype(*operands)
    if not (dtype := _type(arrays[0])).is_integer:
        raise Refusal("type", f"it takes integers, not {dtype}")
    return bitcast_convert(
        function(*(bitcast_convert(x, f"{kind}{dtype.bits}") for x in arrays)), dtype
    )


def shift_right_arithmetic(x: Operand, count: Operand) -> Array:
    """Shifts right, copying the top bit"""
    return _on_bits_as("i", functools.partial(map_op, "shr"), x, count)


def shift_right_logical(x: Operand, count: Operand) -> Array:
    """Shifts right, with zeros coming in"""
    return _on_bits_as("u", functools.partial(map_op, "shr"), x, count)


def shift_right(x: Operand, count: Operand) -> Array:
    """`x >> count`, which keeps the sign of a signed type."""
    return map_op("shr", *with_common_dtype(x, count))


def _strides(x: Array) -> list[int]:
    """The powers of two below the width of x's type."""
    return [1 << n for n in range(_type(x).bits.bit_length() - 1)]


def popcnt(x: Operand) -> Array:
    """The number of bits that are set"""

    def counted(x: Array) -> Array:
        for stride in _strides(x):
            mask = _type(x).highest // ((1 << stride) + 1)
            x = (x & mask) + (shift_right_logical(x, stride) & mask)
        return x

    return _on_bits_as("u", counted, x)


def count_leading_zeros(x: Operand) -> Array:
    """The number of zero bits above the highest set bit"""
    x = as_array(x)
    for stride in _strides(x):
        x = x | shift_right_logical(x, stride)
    return popcnt(~x)


def sort_keys(x: Array) -> Array:
    """Keys of i32 or i64 that order as x does, with NaN last and both zeros equal."""
    dtype = _type(x)
    key = DTYPES[f"i{max(32, dtype.bits)}"]
    if not dtype.is_float:
        return convert(x, key) ^ key.lowest if dtype is unsigned(key.size) else convert(x, key)
    magnitude = bitcast_convert(abs(convert(x, dtype.compute)), key)
    return select(x != x, key.highest, select(x < 0, -magnitude, magnitude))


operator_functions.update(
    add=add, subtract=subtract, multiply=multiply, divide=divide, power=power, compare=compare,
    and_=and_, or_=or_, xor=xor, not_=not_, negate=negate, abs=abs,
    floor_divide=floor_divide, modulo=modulo, shift_left=shift_left, shift_right=shift_right,
)  # fmt: skip
