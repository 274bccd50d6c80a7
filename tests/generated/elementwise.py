"""Numbers, and the elementwise operations. Each form makes a tile of a given dtype and shape."""

import functools
import math
from dataclasses import replace

from generated.values import (
    FLOATS,
    INTEGERS,
    STORAGE,
    UNTAMED,
    Lattice,
    Value,
    bits,
    cast,
    is_real,
    joined,
    limits,
    mapped,
    tamed,
    unfusable,
)

_SYMBOLS = {
    "add": ("+", 1),
    "sub": ("-", 1),
    "mul": ("*", 2),
    "divide": ("/", 2),
    "lt": ("<", 0),
    "le": ("<=", 0),
    "gt": (">", 0),
    "ge": (">=", 0),
    "eq": ("==", 0),
    "ne": ("!=", 0),
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BARE = ("exp", "log", "tanh", "sin", "rsqrt", "sigmoid", "softplus", "relu", "step")
_INEXACT = {
    "exp": math.exp,
    "log": math.log,
    "exp2": math.exp2,
    "expm1": math.expm1,
    "log2": math.log2,
    "log1p": math.log1p,
    "pow": lambda x: x**1.5,
    "tanh": math.tanh,
    "sin": math.sin,
    "cos": math.cos,
    "erf": math.erf,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "softplus": lambda x: math.log1p(math.exp(x)),
}
_POSITIVE = ("log", "log2", "log1p", "pow", "sqrt", "rsqrt")


def number(draft, dtype):
    dice, indices = draft.dice, [i for i in draft.block.indices if i.text.isidentifier()]
    sizes = [(name, n) for name, n in draft.dyn.items() if isinstance(n, int)]
    named = [(index.text, index.count.value) for index in indices] + sizes
    if dtype == "bool":
        return Value(dice.one("0", "1"), dtype)
    if named and dice.chance(0.3):
        name, most = dice.choice(named)
        text = dice.one(name, name, f"({name} * 2 - 3)", f"mod({name} - 1, 3)", f"(-{name})")
        return Value(text, dtype, lattice=Lattice(2 * most + 3).rounded(dtype))
    if dtype == "u64" and dice.chance(0.4):
        return Value(dice.one(draft.seed, lambda: f"0x{dice.getrandbits(64):X}")(), dtype)
    if not is_real(dtype):
        low, high = (max(-(2**53), min(limit, 2**53)) for limit in limits(dtype))
        n = dice.one(
            0, 1, 2, 3, 7, bits(dtype) - 1, bits(dtype), max(low, -1), max(low, -3), low, high
        )
        return Value(
            hex(n) if n > 7 and dice.chance(0.3) else str(n), dtype, level=2 if n < 0 else 3
        )
    if draft.block.numbers and dice.chance(0.5):
        return replace(dice.choice(draft.block.numbers), dtype=dtype)
    if dice.chance(0.12):
        text = dice.one("0.1", "inf", "(-inf)", "(1 / 3)", "1e-3", "7e4", "(0 / 0)")
        return Value(text, dtype)
    x = dice.one(0, 1, 2, 3, 0.5, 1.5, 0.25, -1, -2, -0.5)
    spell = dice.weighted({str: 6, draft.constant: 1, draft.real: 2})
    text, lattice = spell(x), Lattice(abs(x), 2 if x == 0.25 else int(x % 1 > 0))
    return Value(f"({text})" if text[0] == "-" else text, dtype, lattice=lattice)


def computed_number(draft, dtype):
    """A float function of numbers, whose result is exact."""
    n = draft.dice.choice([draft.constant, str])(4)
    text, x = draft.dice.one(
        (f"sqrt({n})", 2), (f"rsqrt({n})", 0.5), (f"pow({n}, 2)", 16), (f"log2({n})", 2)
    )
    return Value(text, dtype, lattice=Lattice(x, int(x % 1 > 0)))


def broadcasting(dice, shape):
    """A shape that broadcasts against `shape`."""
    lines = [shape[:1], (shape[0], 1), (1, shape[1])] if len(shape) == 2 else []
    return dice.one(shape, shape, shape, shape, *lines, dice.one((1,), (1,) * len(shape)))


def _second(tiles, dtype, shape):
    if tiles.dice.chance(0.3):
        return number(tiles.draft, dtype)
    return tiles.any(dtype, broadcasting(tiles.dice, shape))


def _pair(tiles, dtype, shape):
    dice, whole = tiles.dice, tiles.any(dtype, shape)
    other = _second(tiles, dtype, shape)
    can_lead = other.shape in ((), shape) or other.size == 1 < whole.size
    return (other, whole) if can_lead and dice.chance(0.3) else (whole, other)


def applied(draft, word, operands, dtype, shape, lattice=None):
    """The operation, in one of its spellings."""
    dice, first, level = draft.dice, operands[0], 3
    text = f"{word}({', '.join(map(str, operands))})"
    if word in _SYMBOLS and (word == draft.hidden or dice.chance(0.9)):
        symbol, level = _SYMBOLS[word]
        left = first.text if first.level >= level else first.atom
        right = operands[1].text if operands[1].level > level else operands[1].atom
        text = f"{left} {symbol} {right}"
    elif word == "neg" and dice.chance(0.8):
        text, level = f"-{first.atom}", 2
    elif word in _BARE and dice.chance(0.5):
        text, level = f"{word} {first.atom}", 2
    return mapped(text, operands, dtype, shape, lattice, level)


def _plus_zero(draft, value):
    """Adding +0 turns -0 into +0."""
    if UNTAMED.get():
        return value
    value = unfusable(value)
    operands = [value, Value("0", value.dtype)]
    return applied(draft, "add", operands, value.dtype, value.shape, value.lattice)


def arithmetic(draft, word, a, b, shape):
    how = {"add": Lattice.plus, "sub": Lattice.plus, "mul": Lattice.times}.get(word, Lattice.either)
    if not is_real(a.dtype):
        return applied(draft, word, [a, b], a.dtype, shape)
    if word in ("add", "sub"):
        a, b = unfusable(a), unfusable(b)
    if word == "divide" and b.shape:
        b = _plus_zero(draft, b)
    lattice = None if word == "divide" else joined(how, a, b)
    result = applied(draft, word, [a, b], a.dtype, shape, lattice)
    return replace(result, is_fusable=True) if word == "mul" and not lattice else result


def binary(tiles, dtype, shape):
    words = [] if is_real(dtype) else ["and", "or", "xor"]
    if dtype != "bool":
        words += ["add", "add", "sub", "mul", "mul", "divide", "max", "min"]
    if dtype in INTEGERS:
        words += ["div", "mod", "shl", "shr", "mulhi"]
    return arithmetic(tiles.draft, tiles.draft.word(words), *_pair(tiles, dtype, shape), shape)


def unary(tiles, dtype, shape):
    words = [] if dtype == "bool" else ["neg", "abs"]
    words += ["relu", "step", "round", "floor"] if is_real(dtype) else ["not"]
    word, value = tiles.draft.word(words), tiles.any(dtype, shape)
    lattice = Lattice(1) if word == "step" else value.lattice
    if lattice and word in ("round", "floor"):
        lattice = Lattice(math.ceil(lattice.bound))
    return applied(tiles.draft, word, [value], dtype, shape, lattice)


@functools.cache
def _safe_scale(word, dtype):
    """The largest power of two by which no result is within 4 ulp of rounding another way.

    The inputs are -3 to 3 in whole steps, or for `_POSITIVE` those plus 4. With the scale comes
    the lattice of the rounded results.
    """
    results = [_INEXACT[word](x + 4 * (word in _POSITIVE)) for x in range(-3, 4)]
    error = 2**-10 + 2**-20 if dtype == "f16" else 2**-20  # f16 rounds an f32 result again
    for scale in (256, 128, 64, 32, 16, 8, 4, 2, 1):
        if all(abs(y * scale % 1 - 0.5) > abs(y) * scale * error for y in results):
            return scale, Lattice(math.ceil(max(map(abs, results)) * scale))
    raise AssertionError(word)


def inexact(tiles, dtype, shape):
    draft, word = tiles.draft, tiles.draft.word(_INEXACT)
    value = tamed(replace(tiles.any(dtype, shape), lattice=None), Lattice(4))
    if word in _POSITIVE:
        value = applied(draft, "add", [value, Value("4", dtype)], dtype, shape)
    operands = [value, Value("1.5", dtype)] if word == "pow" else [value]
    value = applied(draft, word, operands, dtype, shape)
    if UNTAMED.get():
        return value
    scale, lattice = _safe_scale(word, dtype)
    return mapped(f"round({value} * {scale})", [value], dtype, shape, lattice)


def comparison(tiles, _dtype, shape):
    dtype = tiles.draft.dtype()
    dtype = "f32" if dtype in STORAGE else dtype
    word = tiles.dice.choice(_COMPARISONS[4:] if dtype == "bool" else _COMPARISONS)
    a, b = _pair(tiles, dtype, shape)
    if dtype in INTEGERS and bits(dtype) < 64 and a.shape == shape and not b.shape:
        b = tiles.dice.one(b, b, Value("4294967296", dtype), Value("(-200)", dtype))
    return applied(tiles.draft, word, [a, b], "bool", shape)


def where(tiles, dtype, shape):
    dice = tiles.dice
    shapes = [shape, broadcasting(dice, shape), broadcasting(dice, shape)]
    shapes = [shape] * 3 if math.prod(shape) == 1 else dice.sample(shapes, 3)
    operands = [tiles.any("bool", shapes[0]), tiles.any(dtype, shapes[1])]
    if shape in shapes[:2] and dice.chance(0.5):
        operands.insert(dice.one(1, 2), number(tiles.draft, dtype))
    else:
        operands.append(tiles.any(dtype, shapes[2]))
    lattice = joined(Lattice.either, *operands[1:])
    return applied(tiles.draft, "where", operands, dtype, shape, lattice)


def conversion(tiles, dtype, shape):
    return cast(tiles.any(tiles.draft.dtype(), shape), dtype)


def wrap(tiles, dtype, shape):
    value = tiles.any(tiles.dice.choice(INTEGERS), shape)
    return mapped(f"wrap({dtype}, {value})", [value], dtype, shape)


def _three(tiles, dtype, shape):
    """A tile of `shape`, and two numbers or tiles that broadcast against it."""
    first = tiles.any(dtype, shape)
    return [first, *(_second(tiles, dtype, shape) for _ in range(2))]


def clamp(tiles, dtype, shape):
    operands = _three(tiles, dtype, shape)
    return applied(tiles.draft, "clamp", operands, dtype, shape, joined(_widest, *operands))


def _widest(*lattices):
    return functools.reduce(Lattice.either, lattices)


def fma(tiles, dtype, shape):
    """Its product is exact, since a WebGPU driver may round that."""
    *factors, addend = _three(tiles, dtype, shape)
    factors = [tamed(x) if x.shape else Value("1.5", dtype, lattice=Lattice(2, 1)) for x in factors]
    operands = [*factors, unfusable(addend)]
    lattice = joined(lambda a, b, c: a.times(b).plus(c), *operands)
    return applied(tiles.draft, "fma", operands, dtype, shape, lattice)


def bitcast(tiles, dtype, shape):
    kinds = {*INTEGERS, *tiles.draft.floats, *STORAGE}
    source = tiles.dice.choice(sorted(kind for kind in kinds if bits(kind) == bits(dtype)))
    if not is_real(source):
        value = tiles.any(source, shape)
    else:
        value = tiles.any(source if source in FLOATS else "f32", shape)
        value = _plus_zero(tiles.draft, value if value.lattice else tamed(value))
        value = value if source in FLOATS else cast(value, source)
    return mapped(f"bitcast({dtype}, {value})", [value], dtype, shape)
