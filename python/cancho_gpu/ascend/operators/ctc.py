"""Connectionist temporal classification.

`log_probs` are `[time, batch, class]`. The targets are `[batch, label]` with any padding, or one
after another in a vector. A path goes through the states blank, label 0, blank, label 1 and so on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.loss_reduction import LossReduction, reduced_loss, spread_gradient
from cancho_gpu.ascend.positional import length, named, type_of
from cancho_gpu.ascend.table import operator

_NEVER = -math.inf  # the logarithm of a probability of 0


def _checked_lengths(lengths: Array, name: str, batch: int, most: int) -> Array:
    require(lengths.shape == (batch,), f"`{name}` needs one length for each of {batch} sequences")
    require(type_of(lengths).is_integer, f"`{name}` holds integers, not {type_of(lengths)}")
    lengths = hlo.convert(named(lengths, "batch"), "i64")
    require_all((lengths >= 0) & (lengths <= most), f"`{name}` must be from 0 to {most}")
    return hlo.convert(lengths, "i32")


class _Lattice:
    """The states that the paths of a batch of sequences can be in at each time."""

    def __init__(
        self, log_probs: Array, targets: Array, frames: Array, labels: Array, blank: int
    ) -> None:
        require(type_of(log_probs).is_float, f"`log_probs` holds floats, not {type_of(log_probs)}")
        require(type_of(targets).is_integer, f"`targets` holds integers, not {type_of(targets)}")
        self.log_probs = log_probs = named(log_probs, "time batch class")
        times, batch, classes = (length(log_probs, axis) for axis in log_probs.axes)
        require(0 <= blank < classes, f"`blank` is {blank}, but there are {classes} classes")
        targets = named(targets, "label" if targets.ndim == 1 else "batch label")
        require(targets.shape[:-1] in ((), (batch,)), f"`targets` needs {batch} rows")
        room = length(targets, "label")
        frames = _checked_lengths(frames, "input_lengths", batch, times)
        labels = _checked_lengths(labels, "target_lengths", batch, room)

        longest = min(room, times)  # no path gets through more labels than there are frames
        self.state = hlo.broadcast_in_dim(hlo.iota(state=2 * longest + 1), batch=batch)
        self.last_state = 2 * labels
        self.is_running = hlo.broadcast_in_dim(frames, time=times) > hlo.iota(time=times)
        position = self.state // 2
        if targets.ndim == 1:
            require_all(ops.sum(labels, "batch") <= room, "`target_lengths` sum to over `targets`")
            position = ops.cumsum(labels, "batch") - labels + position
        is_label = (self.last_state > self.state) & (self.state % 2 == 1)
        found = hlo.gather(hlo.pad(hlo.convert(targets, "i64"), 0, label=(0, 1)), label=position)
        self.classes = checked_indices(hlo.select(is_label, found, blank), classes)
        self.emitted = hlo.gather(log_probs, **{"class": self.classes})

    def paths(self, *, reverse: bool) -> tuple[Array, Array]:
        """The log-probability of the paths that reach each state from the start, or in `reverse`
        from the end: after all the frames, and at each time."""

        def previous(x: Array, steps: int, outside: float) -> Array:
            return hlo.pad(x, outside, state=(-steps, steps) if reverse else (steps, -steps))

        can_skip = self.classes != previous(self.classes, 2, -1)

        def step(reached: Array, now: Sequence[Array]) -> tuple[Array, Array]:
            emitted, is_running = now
            skipping = hlo.select(can_skip, previous(reached, 2, _NEVER), _NEVER)
            arriving = ops.logaddexp(ops.logaddexp(reached, previous(reached, 1, _NEVER)), skipping)
            reached = with_axes(hlo.select(is_running, arriving + emitted, reached), reached.axes)
            return reached, reached

        is_first = self.last_state * int(reverse) == self.state
        first = hlo.log(hlo.convert(is_first, type_of(self.emitted)))
        last, each = hlo.scan(step, first, [self.emitted, self.is_running], "time", reverse=reverse)
        return last, each

    def loss(self, reached: Array) -> Array:
        """Minus the log-probability of having reached the last label, or the blank after it."""
        is_end = (self.last_state == self.state) | (self.last_state - 1 == self.state)
        return -ops.logsumexp(hlo.select(is_end, reached, _NEVER), "state")


@operator("CtcLoss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: int,
    out: Out,
) -> Array:
    """`torch.nn.functional.ctc_loss` of each sequence, and then `reduction`. Unlike PyTorch's, the
    mean does not divide by the targets' lengths"""
    lattice = _Lattice(log_probs, targets, input_lengths, target_lengths, blank)
    return reduced_loss(lattice.loss(lattice.paths(reverse=False)[0]), reduction)


@operator("CtcLossBackward")
def ctc_loss_backward(
    grad_out: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    loss: Tensor | None,
    log_alpha: Tensor | None,
    blank: int,
    zero_infinity: bool,
    grad_log_probs: Out,
) -> Array:
    """PyTorch's gradient of each sequence's loss, which takes `log_probs` to be a `log_softmax`.
    `loss` and `log_alpha` are what `torch._ctc_loss` gives, and are computed if they are null"""
    lattice = _Lattice(log_probs, targets, input_lengths, target_lengths, blank)
    log_probs, dtype = lattice.log_probs, type_of(log_probs)
    reached, alpha = lattice.paths(reverse=False)
    if log_alpha is not None:
        alpha = _given_paths(hlo.convert(log_alpha, dtype), lattice)
    loss = lattice.loss(reached) if loss is None else hlo.convert(named(loss, "batch"), dtype)

    through = alpha + lattice.paths(reverse=True)[1] - lattice.emitted
    is_possible = (lattice.state <= lattice.last_state) & (lattice.emitted != _NEVER)
    shares = hlo.select(is_possible, hlo.exponential(through + loss), 0)
    expected = hlo.scatter(ops.zeros_like(log_probs), shares, "add", **{"class": lattice.classes})
    gradient = hlo.exponential(log_probs) - expected
    gradient = hlo.select(loss == math.inf, 0 if zero_infinity else math.nan, gradient)
    gradient *= spread_gradient(grad_out, loss, LossReduction.NONE)
    return with_axes(hlo.select(lattice.is_running, gradient, 0), log_probs.axes)


def _given_paths(log_alpha: Array, lattice: _Lattice) -> Array:
    """A caller's `log_alpha`, which needs no more states than its longest target has."""
    alpha = named(log_alpha, "batch time state")
    wanted = [length(lattice.log_probs, axis) for axis in ("batch", "time")]
    require(list(alpha.shape[:2]) == wanted, "`log_alpha` must be [batch, time, state]")
    states = length(alpha, "state")
    require_all(lattice.last_state < states, "`log_alpha` has too few states for a target")
    return hlo.pad(alpha, _NEVER, state=(0, length(lattice.state, "state") - states))
