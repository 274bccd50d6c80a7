"""Products.

Narrow floats are summed in f32. A `cube_math_type` of 0 forbids a lower precision and 1 allows it;
none is used. The `WeightNz` forms take ordinary tensors, since no device here has a fractal layout.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, Float, Int8, Out, Scalar, Stored, Tensor
from cancho_gpu.ascend.positional import (
    axis_at,
    broadcast,
    expanded,
    length,
    named,
    numbered,
    promoted,
    reshaped,
    shape_of,
    type_of,
)
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import in_place, variant


def contracted(a: Array, b: Array, over: Sequence[str]) -> Array:
    """The product of named arrays, in the type that it is summed in. Shared axes are batches."""
    if not (type_of(a).is_float and type_of(b).is_float):
        a, b = promoted(a, b)
    dtype = max(type_of(a).compute, type_of(b).compute, key=lambda each: each.size)
    batch = [axis for axis in a.axes if axis in b.axes and axis not in over]
    return hlo.dot_general(a, b, over, batch, dtype)


def _broadcasting(a: Array, b: Array, axes: Sequence[str]) -> list[Array]:
    """Both arrays, each without those of `axes` along which it is to be repeated."""
    shared = [n for n in axes if n in a.axes and n in b.axes and length(a, n) != length(b, n)]
    return [hlo.slice(x, **{n: 0 for n in shared if length(x, n) == 1}) for x in (a, b)]


def matrix_product(a: Array, b: Array) -> Array:
    """`torch.matmul`, in the type that it is summed in."""
    a = named(a, "... row inner" if a.ndim > 1 else "inner")
    b = named(b, "... inner column" if b.ndim > 1 else "inner")
    batch = max(a.axes[:-2], b.axes[:-2], key=len)
    a, b = _broadcasting(a, b, batch)
    product = contracted(a, b, ["inner"])
    return numbered(with_axes(product, [n for n in (*batch, "row", "column") if n in product.axes]))


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    """`x @ weight + bias`, where the bias broadcasts to the product."""
    product = matrix_product(x, weight)
    if bias is None:
        return product
    product, bias = promoted(product, expanded(bias, product.shape))
    return product + bias


def transposed(x: Array, is_wanted: object = True) -> Array:
    x = named(x, "... row column")
    return with_axes(x, [*x.axes[:-2], "column", "row"]) if is_wanted else x


def _scaled_sum(x: Array, product: Array, beta: Array, alpha: Array) -> Array:
    """`beta * x + alpha * product`. As in BLAS, a `beta` of 0 hides even NaN in x."""
    x, product, beta, alpha = promoted(expanded(x, product.shape), numbered(product), beta, alpha)
    return hlo.select(beta == 0, 0, x * beta) + product * alpha


def activated(x: Array, code: int, choices: Sequence[Callable[[Array], Array]]) -> Array:
    """Applies the activation that has this number."""
    require(0 <= code < len(choices), f"the activation is 0 to {len(choices) - 1}, not {code}")
    return choices[code](x)


def require_math_type(cube_math_type: int) -> None:
    require(cube_math_type in (0, 1), f"`cube_math_type` is 0 or 1, not {cube_math_type}")


@operator("Matmul")
def matmul(a: Stored, b: Stored, out: Out, cube_math_type: Int8) -> Array:
    """`torch.matmul`"""
    require_math_type(cube_math_type)
    return matrix_product(a, b)


@operator("BatchMatMul")
def batch_matmul(a: Stored, b: Stored, out: Out, cube_math_type: Int8) -> Array:
    """`torch.bmm`, where a batch of 1 broadcasts"""
    a, b = named(a, "batch row inner"), named(b, "batch inner column")
    return matmul(a, b, out, cube_math_type)


@operator("TransposeBatchMatMul")
def transposed_matmul(a: Stored, b: Stored, out: Out, cube_math_type: Int8) -> Array:
    """`torch.bmm(a, b.mT)`"""
    return batch_matmul(a, transposed(b), out, cube_math_type)


@operator("Mm")
def mm(a: Stored, b: Stored, out: Out) -> Array:
    """`torch.mm`"""
    return contracted(named(a, "row inner"), named(b, "inner column"), ["inner"])


@operator("Mv")
def mv(a: Stored, b: Stored, out: Out) -> Array:
    """`torch.mv`"""
    return contracted(named(a, "row inner"), named(b, "inner"), ["inner"])


@operator("Dot")
def dot(a: Stored, b: Stored, out: Out) -> Array:
    """`torch.dot`"""
    return contracted(named(a, "inner"), named(b, "inner"), ["inner"])


@operator("Ger")
def outer(a: Stored, b: Stored, out: Out) -> Array:
    """`torch.outer`"""
    return contracted(named(a, "row"), named(b, "column"), [])


@operator("Inner")
def inner(a: Stored, b: Stored, out: Out) -> Array:
    """`torch.inner`"""
    if not (a.ndim and b.ndim):
        return contracted(a, b, [])
    return contracted(named(a, "... inner"), b.rename(**{axis_at(b, -1): "inner"}), ["inner"])


variant("MatmulWeightNz FusedMatmul", matmul)
variant("BatchMatMulWeightNz", batch_matmul)
variant("Bmm", batch_matmul, cube_math_type=0)
variant("TransposeBatchMatMulWeightNZ", transposed_matmul)
variant("Vdot", dot)
variant("Outer", outer)


@operator("MatmulBias")
def matmul_bias(
    a: Stored,
    b: Stored,
    bias: Tensor | None,
    trans_a: bool,
    trans_b: bool,
    activation: int,
    out: Out,
) -> Array:
    """`a @ b + bias`, with either transposed first, and then nothing (0), ReLU (1) or GELU (2)"""
    product = linear(transposed(a, trans_a), transposed(b, trans_b), bias)
    return activated(product, activation, [lambda x: x, ops.relu, ops.gelu])


@operator("Gemm")
def gemm(
    a: Stored,
    b: Stored,
    c: Tensor | None,
    alpha: Float,
    beta: Float,
    trans_a: int,
    trans_b: int,
    out: Out,
    cube_math_type: Int8,
) -> Array:
    """`alpha * a @ b + beta * c`, with `a` or `b` transposed first"""
    require_math_type(cube_math_type)
    product = mm(transposed(a, trans_a), transposed(b, trans_b), out)
    if c is not None:
        return _scaled_sum(c, product, beta, alpha)
    product, alpha = promoted(product, alpha)
    return product * alpha


@operator("Addmm")
def addmm(x: Tensor, a: Stored, b: Stored, beta: Double, alpha: Double, out: Out) -> Array:
    """`torch.addmm`"""
    return _scaled_sum(x, mm(a, b, out), beta, alpha)


@operator("Addmv")
def addmv(x: Tensor, a: Stored, b: Stored, beta: Double, alpha: Double, out: Out) -> Array:
    """`torch.addmv`"""
    return _scaled_sum(x, mv(a, b, out), beta, alpha)


@operator("Addr")
def addr(x: Tensor, a: Stored, b: Stored, beta: Scalar, alpha: Scalar, out: Out) -> Array:
    """`torch.addr`"""
    return _scaled_sum(x, outer(a, b, out), beta, alpha)


@operator("Baddbmm")
def baddbmm(x: Tensor, a: Stored, b: Stored, beta: Double, alpha: Double, out: Out) -> Array:
    """`torch.baddbmm`"""
    return _scaled_sum(x, batch_matmul(a, b, out, 0), beta, alpha)


@operator("Addbmm")
def addbmm(x: Tensor, a: Stored, b: Stored, beta: Double, alpha: Double, out: Out) -> Array:
    """`torch.addbmm`"""
    a, b = named(a, "batch row inner"), named(b, "batch inner column")
    return _scaled_sum(x, contracted(a, b, ["batch", "inner"]), beta, alpha)


variant("AddmmWeightNz", addmm)
for _name, _base in {"Addmm": addmm, "Addr": addr, "Baddbmm": baddbmm, "Addbmm": addbmm}.items():
    in_place(f"Inplace{_name}", _base)


@operator("Kron")
def kron(a: Tensor, b: Tensor, out: Out) -> Array:
    """`torch.kron`"""
    rank = max(a.ndim, b.ndim)
    blocks, block = ((1,) * (rank - x.ndim) + shape_of(x) for x in (a, b))
    a = reshaped(a, [each for n in blocks for each in (n, 1)])
    b = reshaped(b, [each for n in block for each in (1, n)])
    a, b = broadcast(*promoted(a, b))
    return reshaped(a * b, [m * n for m, n in zip(blocks, block, strict=True)])


@operator("Tensordot")
def tensordot(a: Stored, b: Stored, dims: int, out: Out) -> Array:
    """`torch.tensordot`, over the last `dims` dimensions of `a` and the first of `b`"""
    require(0 <= dims <= min(a.ndim, b.ndim), f"both tensors cannot have {dims} dimensions summed")
    summed = a.axes[a.ndim - dims :]
    return contracted(a, named(b, " ".join([*summed, "..."])), summed)


def _subscripts(term: str) -> list[str]:
    require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term), f"`{term}` is no term of `Einsum`")
    return re.findall(r"\.\.\.|.", term)


def _subscripted(x: Array, subscripts: Sequence[str]) -> Array:
    """Names x's axes. A subscript that comes again takes a diagonal."""
    names = [f"{n}{at}'" if n in subscripts[:at] else n for at, n in enumerate(subscripts)]
    x = named(x, " ".join(names))
    for name, first in zip(names, subscripts, strict=True):
        if name != first:
            require(length(x, name) == length(x, first), f"`{first}` has two lengths in one term")
            x = ops.diagonal(x, first, name)
    return x


@operator("Einsum")
def einsum(equation: str, a: Stored, b: Stored, out: Out) -> Array:
    """`torch.einsum` of two tensors"""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_subscripts(term) for term in inputs.split(",")]
    require(len(terms) == 2, f"`{equation}` needs two terms")
    a, b = _subscripted(a, terms[0]), _subscripted(b, terms[1])
    given = terms[0] + terms[1]
    once = sorted(n for n in given if n != "..." and given.count(n) == 1)
    batch = max(([n for n in x.axes if n not in given] for x in (a, b)), key=len)
    wanted = _subscripts(output) if arrow else ["...", *once]
    kept = [axis for n in wanted for axis in (batch if n == "..." else [n])]
    is_fit = len({*kept}) == len(kept) and {*kept} <= {*a.axes, *b.axes}
    require(is_fit, f"the result of `{equation}` repeats a subscript, or has a new one")
    a, b = _broadcasting(a, b, a.axes)
    product = contracted(a, b, [n for n in a.axes if n in b.axes and n not in kept])
    return with_axes(ops.sum(product, [n for n in product.axes if n not in kept]), kept)


@operator("FFN")
def feed_forward(
    x: Stored,
    weight1: Stored,
    bias1: Tensor | None,
    weight2: Stored,
    bias2: Tensor | None,
    activation: int,
    out: Out,
) -> Array:
    """`f(x @ weight1 + bias1) @ weight2 + bias2`, where f is ReLU (0), GELU (1) or SiLU (2)"""
    hidden = activated(linear(x, weight1, bias1), activation, [ops.relu, ops.gelu, ops.silu])
    return linear(hidden, weight2, bias2)


variant("FFNV2 FFNV3", feed_forward)
