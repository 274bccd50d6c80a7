"""Functions of stacks of matrices: the pseudo-inverse, powers and the exponential."""

from __future__ import annotations

import functools
import math

import numpy as np

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.derivatives import custom_vjp, stop_gradient
from cancho_gpu.linalg import orthogonal, systems
from cancho_gpu.linalg.stacks import identity, product, sizes, transposed

# By the bytes of a float: the degree of Padé's approximant, and the 1-norm up to which it is exact
# to rounding (Higham, "The scaling and squaring method for the matrix exponential revisited").
_PADE = {4: (7, 3.92), 8: (13, 5.37)}


def _pseudo_inverse(a: Array) -> list[Array]:
    """The pseudo-inverse, and the status."""
    m, n = sizes(a)
    if m < n:
        inverse, status = _pseudo_inverse(transposed(a))
        return [transposed(inverse), status]
    values, u, v, status = orthogonal.svd(a, True, False)
    values = Array(values._node, ["batch", "column"])
    negligible = ops.max(values, "column") * (m * float(np.finfo(a.dtype).eps))
    return [product(v * hlo.select(values <= negligible, 0, 1 / values), transposed(u)), status]


def _pseudo_inverse_backward(g: list[Array], y: list[Array], a: Array) -> tuple[Array]:
    """Golub and Pereyra's derivative at a constant rank, which allows equal singular values."""
    inverse, arriving, across = y[0], transposed(g[0]), transposed(y[0])
    within = product(across, g[0], across)
    left = product(arriving, product(inverse, across))
    right = product(across, inverse, arriving)
    left -= product(a, product(inverse, left))
    right -= product(right, inverse, a)
    return (left + right - within,)


pseudo_inverse = custom_vjp(_pseudo_inverse, _pseudo_inverse_backward)


def power(a: Array, exponent: int) -> Array:
    """a to a power that is not negative, by repeated squaring."""
    if exponent < 2:
        return a if exponent else identity(a, *sizes(a))
    root = power(a, exponent // 2)
    square = product(root, root)
    return product(square, a) if exponent % 2 else square


def _pade(a: Array, degree: int) -> Array:
    """The ratio p(a) / p(-a) of polynomials of an odd degree that best matches eᵃ near zero."""
    powers = [identity(a, *sizes(a)), product(a, a)]  # the even ones
    while len(powers) <= degree // 2:
        powers.append(product(powers[-1], powers[1]))
    factors = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    terms = [powers[k // 2] * factor for k, factor in enumerate(factors)]
    even, odd = (functools.reduce(hlo.add, terms[first::2]) for first in (0, 1))
    odd = product(a, odd)
    ratio: Array = systems.solve(even - odd, even + odd)[0]
    return ratio


def exponential(a: Array) -> Array:
    """eᵃ. Each matrix is halved until it is small, and its exponential is squared as often."""
    degree, bound = _PADE[a._node.dtype.size]
    norm = ops.max(ops.sum(abs(stop_gradient(a)) / bound, "row"), "column")
    halvings = hlo.select(hlo.is_finite(norm), hlo.ceil(ops.log2(hlo.maximum(norm, 1))), 0)
    counts = hlo.convert(halvings, "i32")

    def squared(turn: Array, x: Array) -> Array:
        return hlo.select(turn < counts, product(x, x), x)

    small = _pade(a * ops.exp2(-halvings), degree)
    result: Array = hlo.fori_loop(0, ops.max(counts, "batch"), squared, small)
    return result
