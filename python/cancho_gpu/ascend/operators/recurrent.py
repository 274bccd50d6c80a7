"""Recurrent and state-space layers.

The recurrent layers are one layer of PyTorch's, with its order of gates: x is
`[time, batch, input]`, and a state is `[batch, hidden]`. A null bias or first state is zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, with_axes
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Out, Stored, Tensor
from cancho_gpu.ascend.operators.products import activated, contracted
from cancho_gpu.ascend.positional import filled, length, named, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant
from cancho_gpu.ops.precision import affine

# The next states, from what the input and the hidden state give the gates, and the last states.
Cell = Callable[[Array, Array, Sequence[Array]], list[Array]]


def _gates(x: Array, count: int) -> list[Array]:
    return [each.rename(gate="hidden") for each in ops.split(x, "gate", count)]


def _layer(
    cell: Cell,
    x: Array,
    weights: tuple[Array, Array, Array | None, Array | None],
    firsts: Sequence[Array | None],
) -> list[Array]:
    """Runs a cell over time. It gives every hidden state, and then the last states."""
    w_ih, w_hh = named(weights[0], "gate input"), named(weights[1], "gate hidden")
    b_ih, b_hh = (None if bias is None else named(bias, "gate") for bias in weights[2:])
    inputs = affine(contracted(named(x, "time batch input"), w_ih, ["input"]), None, b_ih)
    zeros = filled([length(inputs, "batch"), length(w_hh, "hidden")], 0, type_of(inputs))

    def step(states: list[Array], given: Array) -> tuple[list[Array], Array]:
        recurring = affine(contracted(states[0], w_hh, ["hidden"]), None, b_hh)
        states = cell(given, recurring, states)
        return states, states[0]

    states = [named(zeros if each is None else each, "batch hidden") for each in firsts]
    lasts, hiddens = hlo.scan(step, states, inputs, "time")
    return [hiddens, *lasts]


def _lstm_cell(gates: Array, c: Array) -> list[Array]:
    admit, keep, candidate, emit = _gates(gates, 4)
    c = hlo.logistic(keep) * c + hlo.logistic(admit) * hlo.tanh(candidate)
    return [hlo.logistic(emit) * hlo.tanh(c), c]


@operator("LSTM")
def lstm(
    x: Stored,
    w_ih: Stored,
    w_hh: Stored,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    out: Out,
    h: Out | None,
    c: Out | None,
) -> list[Array]:
    """`torch.nn.LSTM`"""

    def cell(given: Array, recurring: Array, states: Sequence[Array]) -> list[Array]:
        return _lstm_cell(given + recurring, states[1])

    return _layer(cell, x, (w_ih, w_hh, b_ih, b_hh), [h0, c0])


@operator("ThnnFusedLstmCell")
def lstm_cell(gates: Tensor, c0: Tensor, h: Out, c: Out) -> list[Array]:
    """One step of `LSTM`, from `gates [batch, 4 * hidden]` before their activations"""
    return _lstm_cell(named(gates, "batch gate"), named(c0, "batch hidden"))


@operator("ThnnFusedLstmCellBackward")
def lstm_cell_backward(
    grad_h: Tensor,
    grad_c: Tensor | None,
    c0: Tensor,
    c: Tensor,
    gates: Tensor,
    grad_gates: Out,
    grad_c0: Out,
) -> list[Array]:
    """The gradients of `ThnnFusedLstmCell`, from its inputs and its new `c`"""
    grad_h, c0, c = (named(each, "batch hidden") for each in (grad_h, c0, c))
    admit, keep, candidate, emit = _gates(named(gates, "batch gate"), 4)
    admit, keep, emit = map(hlo.logistic, (admit, keep, emit))
    candidate, squashed = hlo.tanh(candidate), hlo.tanh(c)
    of_c = grad_h * emit * (1 - squashed * squashed)
    of_c = of_c if grad_c is None else of_c + named(grad_c, "batch hidden")
    of_gates = [
        of_c * candidate * admit * (1 - admit),
        of_c * c0 * keep * (1 - keep),
        of_c * admit * (1 - candidate * candidate),
        grad_h * squashed * emit * (1 - emit),
    ]
    return [hlo.concatenate(of_gates, "hidden"), of_c * keep]


variant("Lstm", lstm)
backward(
    "LstmBackward", lstm, "grad_out x w_ih w_hh grad_x", b_ih=None, b_hh=None, h0=None, c0=None
)


@operator("Gru")
def gru(
    x: Stored,
    w_ih: Stored,
    w_hh: Stored,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    h0: Tensor | None,
    out: Out,
    h: Out | None,
) -> list[Array]:
    """`torch.nn.GRU`"""

    def cell(given: Array, recurring: Array, states: Sequence[Array]) -> list[Array]:
        reset, keep, _ = map(hlo.logistic, _gates(given + recurring, 3))
        candidate = hlo.tanh(_gates(given, 3)[2] + reset * _gates(recurring, 3)[2])
        return [(1 - keep) * candidate + keep * states[0]]

    return _layer(cell, x, (w_ih, w_hh, b_ih, b_hh), [h0])


@operator("Rnn")
def rnn(
    x: Stored,
    h0: Tensor | None,
    w_ih: Stored,
    w_hh: Stored,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    activation: int,
    out: Out,
    h: Out | None,
) -> list[Array]:
    """`torch.nn.RNN`, with tanh (0) or ReLU (1)"""

    def cell(given: Array, recurring: Array, states: Sequence[Array]) -> list[Array]:
        total = (given + recurring).rename(gate="hidden")
        return [activated(total, activation, [hlo.tanh, ops.relu])]

    return _layer(cell, x, (w_ih, w_hh, b_ih, b_hh), [h0])


@operator("CausalConv1d")
def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: int, out: Out
) -> Array:
    """Convolves each channel of `x [batch, channel, time]` with its row of `weight`, whose last
    element meets the present. Then nothing (0) or SiLU (1)"""
    x, weight = named(x, "batch channel time"), named(weight, "channel tap")
    taps = length(weight, "tap")
    require(taps, "`weight` is empty")
    first, *others = (
        hlo.pad(x, 0, time=(lag, -lag)) * hlo.slice(weight, tap=taps - 1 - lag)
        for lag in range(min(taps, length(x, "time") + 1))
    )
    total = affine(sum(others, first), None, None if bias is None else named(bias, "channel"))
    return activated(total, activation, [lambda x: x, ops.silu])


@operator("SelectiveScan")
def selective_scan(
    x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, out: Out
) -> Array:
    """Mamba's scan: `h = exp(delta * a) * h + delta * b * x` gives `c · h + d * x`. x and `delta`
    are `[batch, time, channel]`, `a` is `[channel, state]`, and `b` and `c` are
    `[batch, time, state]`"""
    x, delta = (named(each, "batch time channel") for each in (x, delta))
    b, c = (named(each, "batch time state") for each in (b, c))
    a = named(a, "channel state")

    def step(h: Array, now: Sequence[Array]) -> tuple[Array, Array]:
        x, delta, b, c = now
        decay = hlo.exponential(with_axes(delta, h._lengths) * a)
        h = h * decay + contracted(delta * x, b, [])
        return h, ops.sum(h * c, "state")

    zeros = hlo.broadcast_in_dim(ops.zeros_like(a), batch=length(x, "batch"))
    y = with_axes(hlo.scan(step, zeros, [x, delta, b, c], "time")[1], x.axes)
    return y if d is None else y + x * named(d, "channel")


@operator("GatedDeltaRule")
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor, out: Out
) -> Array:
    """Linear attention: each step multiplies a state S by `decay`, adds
    `outer(k, beta * (v - k @ S))`, and gives `q @ S`. All are `[batch, head, time, ...]`"""
    q, k = (named(each, "batch head time feature") for each in (q, k))
    beta, decay = (named(each, "batch head time") for each in (beta, decay))
    v = named(v, "batch head time value")

    def step(state: Array, now: Sequence[Array]) -> tuple[Array, Array]:
        q, k, v, beta, decay = now
        state = state * decay
        state = state + contracted(k, (v - ops.sum(state * k, "feature")) * beta, [])
        return state, ops.sum(state * q, "feature")

    shape = [length(k, "batch"), length(k, "head"), length(k, "feature"), length(v, "value")]
    zeros = named(filled(shape, 0, type_of(v)), "batch head feature value")
    return with_axes(hlo.scan(step, zeros, [q, k, v, beta, decay], "time")[1], v.axes)


variant("FusedCausalConv1d", causal_convolution)
variant("RecurrentGatedDeltaRule", gated_delta_rule)
