"""Connectionist temporal classification."""

import torch
from torch.nn import functional

from ascend.oracles import Draw, case

# A repeated label, an empty target, and a target that needs more frames than it has.
PADDED = torch.tensor([[1, 1, 3], [2, -1, 99], [0, 0, 0], [3, 3, 3]])
JOINED = torch.tensor([1, 1, 3, 2, 3, 3, 3])
LABELS = torch.tensor([3, 1, 0, 3])
ENOUGH, TOO_FEW = torch.tensor([7, 4, 3, 5]), torch.tensor([7, 4, 3, 4])


def log_probs_of(draw):
    return draw.rounded(draw.normal(7, 4, 5).log_softmax(2))


def _loss(log_probs, targets, input_lengths, target_lengths, blank, reduction):
    losses = functional.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, "none")
    return [losses, losses.mean(), losses.sum()][reduction]


def _gradient(grad_out, log_probs, targets, input_lengths, target_lengths, blank, zero_infinity):
    log_probs.requires_grad_()
    losses = functional.ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, "none", zero_infinity
    )
    return torch.autograd.grad(losses, log_probs, grad_out)[0]


for reduction, targets, frames, blank in (
    (0, PADDED, TOO_FEW, 0),
    (1, JOINED, ENOUGH, 4),
    (2, PADDED, ENOUGH, 0),
):
    case(
        "CtcLoss",
        _loss,
        log_probs=log_probs_of,
        targets=targets,
        input_lengths=frames,
        target_lengths=LABELS,
        blank=blank,
        reduction=reduction,
    )
case(
    "CtcLoss",
    _loss,
    log_probs=(2, 4, 5),
    targets=JOINED,
    input_lengths=torch.tensor([2, 2, 1, 2]),
    target_lengths=LABELS,
    blank=0,
    reduction=0,
)

GIVEN = log_probs_of(Draw(0))
LOSS, ALPHA = torch._ctc_loss(GIVEN, JOINED, ENOUGH.tolist(), LABELS.tolist())
for arguments in (
    {"log_probs": log_probs_of, "targets": PADDED, "input_lengths": TOO_FEW, "loss": None, "log_alpha": None},
    {"log_probs": GIVEN, "targets": JOINED, "input_lengths": ENOUGH, "loss": LOSS, "log_alpha": ALPHA},
):  # fmt: skip
    case(
        "CtcLossBackward",
        _gradient,
        dtypes=(torch.float32,),
        grad_out=(4,),
        target_lengths=LABELS,
        blank=0,
        zero_infinity=True,
        **arguments,
    )
