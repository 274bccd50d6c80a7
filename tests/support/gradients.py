"""Holds the derivatives of an array program to PyTorch's autograd in float64."""

import torch

import cancho_gpu as cg
from cancho_gpu import hlo
from support.named import Draw, assert_same


def _weights(y):
    """The cotangent of a result: smooth in it, so that second derivatives have more to check."""
    return hlo.cosine(y * 0.25) if isinstance(y, cg.Array) else torch.cos(y * 0.25)


def _ours(function, arrays, chosen, order):
    def of_chosen(*own):
        return function(*(dict(enumerate(arrays)) | dict(zip(chosen, own, strict=True))).values())

    def gradients(*own):
        y, pullback = cg.vjp(of_chosen, *own)
        return pullback(_weights(y))

    own = [arrays[n] for n in chosen]
    directions = [hlo.sine(x) + 2 for x in own]
    if order == 1:
        return *gradients(*own), cg.jvp(of_chosen, own, directions)[1]
    backward_twice = cg.vjp(gradients, *own)[1](tuple(directions))
    return *backward_twice, *cg.jvp(gradients, own, directions)[1]


def _theirs(function, tensors, order):
    def pulled(ys, xs, gs):
        pairs = [(y, g) for y, g in zip(ys, gs, strict=True) if y.requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in xs]
        ys, gs = zip(*pairs, strict=True)
        return torch.autograd.grad(ys, xs, gs, create_graph=True, materialize_grads=True)

    own = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    directions = [torch.sin(x.detach()) + 2 for x in own]
    y = function(*tensors)
    gradients = pulled([y], own, [_weights(y)])
    if order == 2:  # the Hessian is symmetric
        return [*pulled(gradients, own, directions)] * 2
    g = torch.ones_like(y, requires_grad=True)
    return *gradients, *pulled(pulled([y], own, [g]), [g], directions)


class GradientDraw(Draw):
    """Keeps each array that it gives, with its axes and its type."""

    def __init__(self, *args):
        super().__init__(*args)
        self.given = []

    def array(self, axes, dtype, **options):
        self.given.append((super().array(axes, dtype, **options), axes, dtype))
        return self.given[-1][0]


def hold_derivatives(case, device, seed, order=1):
    """`case` draws arrays, and gives our function, PyTorch's, and the axes of its result.

    Order 1 checks `vjp` and `jvp`, and order 2 each of them over `vjp`, for every array of floats.
    """
    for turn in range(3):
        draw = GradientDraw(device, seed, turn)
        ours, theirs, axes = case(draw)
        tensors = [x for x, _, _ in draw.given]
        chosen = [n for n, x in enumerate(tensors) if x.is_floating_point()]
        kinds = [draw.given[n][1:] for n in chosen]
        kinds += kinds if order == 2 else [(axes, kinds[0][1])]
        try:
            found = draw.run(lambda *arrays: _ours(ours, arrays, chosen, order))  # noqa: B023
            expected = _theirs(theirs, tensors, order)
            for n, (own, wanted, kind) in enumerate(zip(found, expected, kinds, strict=True)):
                scale = float(wanted.detach().abs().max()) if wanted.numel() else 0
                assert_same(
                    own, wanted.detach(), *kind, scale=2 * order * max(1, scale), note=str(n)
                )
        except Exception as error:
            arrays = [(v.dtype, v.shape, a) for v, a, _ in draw.arrays]
            error.add_note(f"seed {seed}, turn {turn}: {arrays}, open {draw.open}")
            raise
        if not draw.open:
            return
