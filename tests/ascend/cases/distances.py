"""Distances, transport and packed signs."""

import math

import numpy as np
import torch

from ascend.oracles import Draw, case, integers, uniform

X, OTHER = Draw(0).normal(2, 3, 5), Draw(1).normal(2, 4, 5)
OTHER[0, 1], OTHER[1, 2, 3] = X[0, 2], X[1, 0, 3]  # a distance of 0, and a difference of 0


def _cdist_gradient(grad_out, x, other, p):
    return torch.autograd.grad(torch.cdist(x.requires_grad_(), other, p), x, grad_out)[0]


for p in (2.0, 1.0, 0.0, 0.5, 3.0, math.inf):
    case(
        "Cdist", lambda x, other, p: torch.cdist(x, other, p), x=(2, 1, 3, 5), other=(3, 4, 5), p=p
    )
    case(
        "CdistBackward",
        _cdist_gradient,
        dtypes=(torch.float32,),
        grad_out=(2, 3, 4),
        x=X,
        other=OTHER,
        p=p,
        distances=torch.cdist(X, OTHER, p),
    )
for points, p in ((6, 2.0), (2, 1.5), (1, 2.0)):
    case("Pdist", torch.pdist, x=(points, 5), p=p)


def _chamfer_gradient(grad_out, x, other, nearest):
    squares = torch.cdist(x.requires_grad_(), other).square().gather(2, nearest[..., None])
    return torch.autograd.grad(squares[..., 0], x, grad_out)[0]


case(
    "ChamferDistanceBackward",
    _chamfer_gradient,
    grad_out=(2, 5),
    x=(2, 5, 3),
    other=(2, 4, 3),
    nearest=integers(0, 4, (2, 5)),
)


def _sinkhorn(x, iterations):
    for dim in [-1, -2] * iterations:
        x = torch.nn.functional.normalize(x, 1, dim)
    return x


for iterations in (3, 0):
    case("Sinkhorn", _sinkhorn, x=uniform(0.1, 2), tau=1.0, iterations=iterations)

case("SignBitsPack", lambda x: torch.from_numpy(np.packbits(x.numpy() < 0, bitorder="little")))
case(
    "SignBitsUnpack",
    lambda x: torch.from_numpy(
        1.0 - 2.0 * np.unpackbits(x.numpy(), count=21, bitorder="little")
    ).view(3, 7),
    x=integers(0, 256, (3,), torch.uint8),
)
