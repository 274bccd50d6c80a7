"""Operands that find the faults of floating-point code, and the errors of its results."""

import ctypes
import ctypes.util
import math

import numpy as np


def edges(dtype):
    """Zeros, the ends of the subnormal and normal ranges, ties, infinities and NaN."""
    info, kind = np.finfo(dtype), np.dtype(dtype).type
    marks = [0, info.smallest_subnormal, info.tiny, info.eps / 2, 0.5, 1, 1.5, 3, 1 / info.eps]
    marks = np.array([*marks, np.sqrt(info.tiny), np.sqrt(info.max), info.max], dtype)
    with np.errstate(over="ignore"):
        sizes = [marks, np.nextafter(marks, kind(0)), np.nextafter(marks, kind(np.inf))]
    sizes = np.unique(np.concatenate(sizes))
    return np.concatenate([sizes, -sizes, [kind(np.nan)]])


def any_floats(random, count, dtype):
    """Any bits at all, of which two thirds have long runs of zeros or of ones at the low end."""
    word = np.dtype(f"u{np.dtype(dtype).itemsize}")
    bits = random.integers(0, np.iinfo(word).max, count, word, endpoint=True)
    low = (1 << random.integers(0, np.finfo(dtype).nmant + 1, count).astype(word)) - 1
    return np.choose(random.integers(0, 3, count), [bits, bits & ~low, bits | low]).view(dtype)


def operands(count, dtype):
    """Three arrays: all pairs of edges, and then `count` that overlap, cancel and underflow."""
    random, info = np.random.default_rng(count), np.finfo(dtype)
    a, b, c = (any_floats(random, count, dtype) for _ in range(3))

    def scaled(x, exponents):
        return np.ldexp(np.frexp(x)[0], exponents + random.integers(-60, 60, count, "i4"))

    def nudged(x):
        whole = x.view(f"i{x.itemsize}")
        return (whole + random.integers(-2, 3, count, whole.dtype)).view(dtype)

    def one_of(*choices):
        return np.choose(random.integers(0, len(choices), count), choices)

    with np.errstate(all="ignore"):
        a = one_of(a, scaled(a, 0), scaled(a, info.minexp), nudged(np.square(scaled(a, 0))))
        own = np.frexp(a)[1]
        tiny = scaled(b, info.minexp - own), scaled(b, own - info.minexp)  # products, quotients
        b = one_of(b, scaled(b, own), scaled(b, 0), nudged(a), nudged(-a), *tiny)
        c = one_of(c, scaled(c, np.frexp(a * b)[1]), nudged(-a * b), -a * b)
    first, second = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    special = random.choice(np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype), first.size)
    thirds = [random.choice(edges(dtype), first.size), special]
    return [np.concatenate(x) for x in ([first, first, a], [second, second, b], [*thirds, c])]


def libm_fma(a, b, c):
    real = ctypes.c_double if a.dtype == np.float64 else ctypes.c_float
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    fma = ctypes.CFUNCTYPE(real, real, real, real)(("fma" if a.itemsize == 8 else "fmaf", libm))
    return np.array(list(map(fma, a.tolist(), b.tolist(), c.tolist())), a.dtype)


def assert_same_bits(found, expected, name, *inputs):
    """Any NaN will do for a NaN."""
    word = f"u{found.itemsize}"
    wrong = (found.view(word) != expected.view(word)) & ((found == found) | (expected == expected))
    shown = [x[wrong][:3].tolist() for x in (found, expected, *inputs)]
    assert not wrong.any(), f"{name}: {wrong.sum()} wrong; found, expected and inputs: {shown}"


# Each function in NumPy, and the range in which it does most.
FUNCTIONS = {
    "exp": (np.exp, 750),
    "exp2": (np.exp2, 1100),
    "expm1": (np.expm1, 40),
    "log": (np.log, 4),
    "log2": (np.log2, 4),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 4),
    "sin": (np.sin, 100),
    "cos": (np.cos, 100),
    "erf": (np.vectorize(math.erf, otypes=[np.longdouble]), 6),
    "pow": (np.power, 4),
}


def functions_kernel(names):
    """Applies each function to its own row of `x`. `pow` has its exponents in `e`."""
    calls = [
        f"{name}(load x[{at}, i * 64 ; 1, 64] else 1"
        + (", load e[0, i * 64 ; 1, 64] else 1)" if name == "pow" else ")")
        for at, name in enumerate(names)
    ]
    stores = "\n".join(f"store {text} -> y[{at}, i * 64] clip" for at, text in enumerate(calls))
    return f"""algo functions(T)
      dyn n
      in x: T[{len(names)}, n]
      in e: T[1, n]
      out y: T[{len(names)}, n]
    {{ grid i over cdiv(n, 64)
      drop load e[0, 0 ; 1, 1] else 0
      {stores} }}"""


def function_inputs(names, count, dtype):
    """Edges, any bits, small numbers, and each function's own range."""
    random, info = np.random.default_rng(1), np.finfo(dtype)
    first, second = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    # The f64 that is nearest to a multiple of pi / 2, and others that are near one.
    turns = np.array([math.ldexp(6381956970095103, 797), *(np.arange(1, 64) * math.pi / 2)])
    with np.errstate(all="ignore"):
        shared = [first, turns.astype(dtype), any_floats(random, count, dtype)]
        shared.append(random.uniform(-1, 1, count) * 2.0 ** random.integers(-8, 2, count))
        rows = [[*shared, random.uniform(-1, 1, count) * FUNCTIONS[name][1]] for name in names]
        x = np.array([np.concatenate(row) for row in rows]).astype(dtype)
        # Exponents that take a power anywhere in its range; every other one is whole.
        e = random.uniform(-1, 1, x.shape[1]) * info.maxexp / np.log2(np.abs(x[-1]))
        e[::2], e[: second.size] = np.round(e[::2]), second
        return x, e.astype(dtype)[None]


def worst_ulps(names, x, e, found):
    """Each function's greatest error, against NumPy's long doubles. Edges must be exact."""
    worst = {}
    with np.errstate(all="ignore"):
        for name, row, ours in zip(names, x.astype(np.longdouble), found, strict=True):
            exact = FUNCTIONS[name][0](row, *([e[0].astype(row.dtype)] if name == "pow" else []))
            nearest = exact.astype(x.dtype)
            is_edge = ~np.isfinite(nearest) | (row == 0)
            assert_same_bits(ours[is_edge], nearest[is_edge], name, row[is_edge], e[0][is_edge])
            unit = np.spacing(np.minimum(np.abs(nearest), np.finfo(x.dtype).max * 0.75))
            worst[name] = float(np.max((np.abs(ours - exact) / unit)[~is_edge]))
    return worst
