"""Products."""

import math

import torch
from torch.nn import functional

from ascend.oracles import case, integers

MATRICES, BATCHES = {"a": (3, 5), "b": (5, 4)}, {"a": (2, 3, 5), "b": (2, 5, 4)}

for a, b in [
    ((3, 5), (5, 4)),
    ((2, 1, 3, 5), (4, 5, 2)),
    ((3, 5), (2, 5, 4)),
    ((5,), (2, 5, 4)),
    ((2, 3, 5), (5,)),
    ((3, 0), (0, 4)),
    (integers(-9, 9, (3, 5)), integers(-9, 9, (5, 4))),
]:
    case("Matmul", lambda a, b: a @ b, a=a, b=b, cube_math_type=1)
for dtype in (torch.float16, torch.bfloat16, torch.float64):
    case("Mm", torch.mm, **MATRICES, dtypes=(dtype,))
case("BatchMatMul", lambda a, b: torch.bmm(a, b), **BATCHES, cube_math_type=0)
case("TransposeBatchMatMul", lambda a, b: a @ b.mT, a=(2, 3, 5), b=(2, 4, 5), cube_math_type=0)
case("Mv", torch.mv, a=(3, 5), b=(5,))
case("Dot", torch.dot, a=(7,), b=(7,))
case("Ger", torch.outer, a=(3,), b=(4,))
case("Inner", torch.inner, a=(2, 3, 5), b=(4, 5))
case("Inner", torch.inner, a=(), b=(4, 5))
case("Kron", torch.kron, a=(2, 3), b=(2, 4, 5))
for dims, b in [(2, (3, 4, 5)), (0, (2,))]:
    case("Tensordot", lambda a, b, dims: torch.tensordot(a, b, dims), a=(2, 3, 4), b=b, dims=dims)


def product(a, b, trans_a, trans_b):
    return (a.mT if trans_a else a) @ (b.mT if trans_b else b)


def matmul_bias(a, b, bias, trans_a, trans_b, activation):
    y = product(a, b, trans_a, trans_b) + (0 if bias is None else bias)
    return [y, y.relu(), functional.gelu(y)][activation]


def gemm(a, b, c, alpha, beta, trans_a, trans_b):
    return alpha * product(a, b, trans_a, trans_b) + (0 if c is None else beta * c)


for activation, (bias, trans_a, trans_b) in enumerate([((4,), 0, 1), (None, 1, 0), ((3, 4), 1, 1)]):
    operands = {"a": (5, 3) if trans_a else (3, 5), "b": (4, 5) if trans_b else (5, 4)}
    operands |= {"trans_a": trans_a, "trans_b": trans_b}
    case("MatmulBias", matmul_bias, **operands, bias=bias, activation=activation)
    case("Gemm", gemm, **operands, c=bias, cube_math_type=0)


def scaled(function):
    return lambda x, a, b, beta, alpha: function(x, a, b, beta=beta, alpha=alpha)


case("Addmm", scaled(torch.addmm), x=(3, 4), **MATRICES)
case("Addmm", scaled(torch.addmm), x=(4,), **MATRICES)
case("Addmm", scaled(torch.addmm), x=torch.full((3, 4), math.nan).double(), **MATRICES, beta=0.0)
case("Addmv", scaled(torch.addmv), x=(3,), a=(3, 5), b=(5,))
case("Addr", scaled(torch.addr), x=(3, 4), a=(3,), b=(4,))
case("Baddbmm", scaled(torch.baddbmm), x=(2, 3, 4), **BATCHES)
case("Addbmm", scaled(torch.addbmm), x=(3, 4), **BATCHES)

for equation, a, b in [
    ("bij,bjk->kbi", (2, 3, 5), (2, 5, 4)),
    ("kj, ji", (3, 5), (5, 4)),
    ("...ij,j...->i...", (2, 1, 3, 5), (5, 4)),
    ("iij,jk->i", (3, 3, 5), (5, 4)),
    ("ij,ij->", (3, 1), (3, 4)),
]:
    case("Einsum", torch.einsum, equation=equation, a=a, b=b)


def feed_forward(x, weight1, bias1, weight2, bias2, activation):
    function = [functional.relu, functional.gelu, functional.silu][activation]
    return functional.linear(function(functional.linear(x, weight1.T, bias1)), weight2.T, bias2)


for activation, bias1 in enumerate([(4,), None, (4,)]):
    layers = {"weight1": (6, 4), "bias1": bias1, "weight2": (4, 2), "bias2": (2,)}
    case("FFN", feed_forward, **layers, activation=activation)
