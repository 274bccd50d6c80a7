"""Losses."""

import itertools

import torch
from torch.nn import functional

from ascend.oracles import SHAPE, case, integers, uniform

REDUCTIONS = ("none", "mean", "sum")
PROBABILITIES = uniform(0.02, 0.98)


def signs(shape=SHAPE):
    return lambda draw: draw.integers(0, 2, *shape).double() * 2 - 1


def with_ends(draw):
    """Probabilities, of which some are 0 and some 1."""
    return draw.uniform(-0.2, 1.2, *SHAPE).clamp(0, 1)


def gradient(loss, x, grad_out):
    x = x.requires_grad_()
    return torch.autograd.grad(loss(x), x, grad_out)[0]


def _binary_losses(reduction, how):
    arriving = {"grad_out": () if reduction else SHAPE, "reduction": reduction}
    for name, loss, arguments in (
        ("MseLoss", functional.mse_loss, {}),
        ("L1Loss", functional.l1_loss, {}),
        ("SoftMarginLoss", functional.soft_margin_loss, {"target": signs()}),
        ("KlDiv", functional.kl_div, {"target": with_ends}),
        ("BinaryCrossEntropy", functional.binary_cross_entropy, {"x": with_ends, "target": with_ends}),
        ("BinaryCrossEntropyWithLogits", functional.binary_cross_entropy_with_logits, {"x": uniform(-30, 30), "target": with_ends}),
        ("MultiLabelSoftMarginLoss", functional.multilabel_soft_margin_loss, {"target": with_ends}),
    ):  # fmt: skip
        if name != "KlDiv" or how != "mean":  # for which PyTorch warns
            case(
                name,
                lambda x, target, loss=loss: loss(x, target, reduction=how),
                reduction=reduction,
                **arguments,
            )
    weight, pos_weight = (
        (None, None) if reduction == 2 else (uniform(0.5, 2), uniform(0.5, 2, (6,)))
    )
    case(
        "BinaryCrossEntropyBackward",
        lambda grad_out, x, target, weight: gradient(
            lambda x: functional.binary_cross_entropy(x, target, weight, reduction=how), x, grad_out
        ),
        x=PROBABILITIES,
        target=with_ends,
        weight=weight,
        **arriving,
    )

    def logistic(x, target, weight, pos_weight):
        return functional.binary_cross_entropy_with_logits(
            x, target, weight, reduction=how, pos_weight=pos_weight
        )

    weighted = {"target": with_ends, "weight": weight, "pos_weight": pos_weight, **arriving}
    case(
        "BinaryCrossEntropyWithLogitsBackward",
        lambda grad_out, x, target, weight, pos_weight: gradient(
            lambda x: logistic(x, target, weight, pos_weight), x, grad_out
        ),
        **weighted,
    )
    case(
        "BinaryCrossEntropyWithLogitsTargetBackward",
        lambda grad_out, x, target, weight, pos_weight: gradient(
            lambda t: logistic(x, t, weight, pos_weight), target, grad_out
        ),
        **weighted,
    )

    def divergence(x, target, log_target):
        return torch.kl_div(x, target, reduction, log_target=log_target)

    case(
        "KlDivBackward",
        lambda grad_out, x, target, log_target: gradient(
            lambda x: divergence(x, target, log_target), x, grad_out
        ),
        target=PROBABILITIES,
        log_target=reduction == 2,
        **arriving,
    )
    case(
        "KlDivTargetBackward",
        lambda grad_out, x, target, log_target: gradient(
            lambda t: divergence(x, t, log_target), target, grad_out
        ),
        target=PROBABILITIES,
        log_target=reduction == 2,
        **arriving,
    )


def _losses_with_settings(reduction, how):
    case(
        "SmoothL1Loss",
        lambda x, target, beta: functional.smooth_l1_loss(x, target, reduction=how, beta=beta),
        reduction=reduction,
        beta=[0.5, 1.25, 0.0][reduction],
    )
    case(
        "HuberLoss",
        lambda x, target, delta: functional.huber_loss(x, target, how, delta),
        reduction=reduction,
    )
    case(
        "PoissonNllLoss",
        lambda x, target, log_input: functional.poisson_nll_loss(
            x, target, log_input, reduction=how
        ),
        x=uniform(0.1, 2),
        target=uniform(0, 4),
        log_input=reduction == 1,
        reduction=reduction,
    )
    case(
        "GaussianNllLoss",
        lambda x, target, variance: functional.gaussian_nll_loss(
            x, target, variance, reduction=how
        ),
        variance=uniform(0.1, 2, (3, 5, 1) if reduction else SHAPE),
        reduction=reduction,
    )
    case(
        "MarginRankingLoss",
        lambda x, other, target, margin: functional.margin_ranking_loss(
            x, other, target, margin, reduction=how
        ),
        target=signs(),
        reduction=reduction,
    )
    case(
        "HingeEmbeddingLoss",
        lambda x, target, margin: functional.hinge_embedding_loss(x, target, margin, reduction=how),
        target=signs(),
        reduction=reduction,
    )
    case(
        "CosineEmbeddingLoss",
        lambda x, other, target, margin: functional.cosine_embedding_loss(
            x, other, target, margin, reduction=how
        ),
        x=(9, 4),
        other=(9, 4),
        target=signs((9,)),
        margin=-0.125,
        reduction=reduction,
    )
    case(
        "TripletMarginLoss",
        lambda anchor, positive, negative, margin, p: functional.triplet_margin_loss(
            anchor, positive, negative, margin, p, reduction=how
        ),
        p=[2.0, 1.0, 3.0][reduction],
        reduction=reduction,
    )


def labels(*shape, ignored=None):
    """Classes below 5, with `ignored` in the second place."""

    def drawn(draw):
        found = draw.integers(0, 5, *shape)
        if ignored is not None:
            found.view(-1)[1] = ignored
        return found

    return drawn


def _nll_loss(x, target, weight, reduction, ignore_index):
    def loss(x, how):
        return functional.nll_loss(x, target, weight, ignore_index=ignore_index, reduction=how)

    return loss(x, REDUCTIONS[reduction]), loss(-torch.ones_like(x), "sum")


def _class_losses(reduction, how):
    scores, shape = [((3, 5, 2, 4), (3, 2, 4)), ((7, 5), (7,)), ((5,), ())][reduction]
    target = labels(*shape, ignored=-100 if shape else None)
    weight = None if reduction == 2 else uniform(0.5, 2, (5,))
    case(
        "NLLLoss2d",
        _nll_loss,
        x=scores,
        target=target,
        weight=weight,
        reduction=reduction,
        ignore_index=-100,
    )
    case(
        "NLLLossBackward",
        torch.ops.aten.nll_loss_backward if reduction else torch.ops.aten.nll_loss2d_backward,
        grad_out=() if reduction else shape,
        x=scores,
        target=labels(*shape),
        weight=weight,
        reduction=reduction,
        ignore_index=2,
        total_weight=uniform(3, 4, ()),
    )

    def entropy(x, target):
        return functional.cross_entropy(x, target, reduction=how)

    for each in (target, uniform(0, 0.4, scores)):
        case("CrossEntropyLoss", entropy, x=scores, target=each, reduction=reduction)
    case(
        "CrossEntropyLossGrad",
        lambda x, target, grad_out: gradient(
            lambda x: entropy(x, target).sum() * grad_out, x, None
        ),
        x=scores,
        target=target,
        reduction=reduction,
    )
    scores = (5,) if reduction == 2 else (7, 5)
    case(
        "MultiMarginLoss",
        lambda x, target, p, margin: functional.multi_margin_loss(
            x, target, int(p), margin, reduction=how
        ),
        x=scores,
        target=labels(*scores[:-1]),
        p=1.0 + reduction % 2,
        reduction=reduction,
    )
    case(
        "MultilabelMarginLoss",
        torch.ops.aten.multilabel_margin_loss_forward,
        x=scores,
        target=integers(-1, 5, scores),
        reduction=reduction,
    )


for cases, (number, name) in itertools.product(
    (_binary_losses, _losses_with_settings, _class_losses), enumerate(REDUCTIONS)
):
    cases(number, name)
case("KlDiv", lambda x, target: torch.kl_div(x, target, 1), target=with_ends, reduction=1)
case("MseLoss", lambda x, target: functional.mse_loss(x, target), x=(), target=(), reduction=1)
case(
    "BinaryCrossEntropyBackward",
    torch.ops.aten.binary_cross_entropy_backward,
    x=PROBABILITIES,
    target=with_ends,
    weight=None,
    reduction=1,
)
case(
    "SoftmaxCrossEntropyWithLogits",
    lambda x, target: (
        functional.cross_entropy(x, target, reduction="none"),
        x.softmax(1) - target,
    ),
    x=(7, 5),
    target=lambda draw: draw.normal(7, 5).softmax(1),
)
case(
    "BinaryCrossEntropyWithLogitsTargetBackward",
    lambda grad_out, x: gradient(
        lambda t: functional.binary_cross_entropy_with_logits(x, t, reduction="none"),
        torch.zeros_like(x),
        grad_out,
    ),
    target=None,
    weight=None,
    pos_weight=None,
    reduction=0,
)
