"""Recurrent and state-space layers."""

import torch
from torch.nn import functional

from ascend.oracles import case, uniform

STATE = (2, 5)


def layer(gates, is_bare):
    bias, state = (None, None) if is_bare else ((5 * gates,), STATE)
    weights = {"w_ih": (5 * gates, 3), "w_hh": uniform(-0.5, 0.5, (5 * gates, 5))}
    return {"x": (4, 2, 3), **weights, "b_ih": bias, "b_hh": bias, "h0": state}


def run(function, x, state, *weights):
    given = [each for each in weights if each is not None]
    y, *lasts = function(x, state, given, len(given) == 4, 1, 0.0, False, False, False)
    return y, *(each[0] for each in lasts)


def first(state):
    return torch.zeros(1, *STATE).double() if state is None else state[None]


def lstm(x, w_ih, w_hh, b_ih, b_hh, h0, c0):
    return run(torch.lstm, x, (first(h0), first(c0)), w_ih, w_hh, b_ih, b_hh)


def gru(x, w_ih, w_hh, b_ih, b_hh, h0):
    return run(torch.gru, x, first(h0), w_ih, w_hh, b_ih, b_hh)


def rnn(x, w_ih, w_hh, b_ih, b_hh, h0, activation):
    return run([torch.rnn_tanh, torch.rnn_relu][activation], x, first(h0), w_ih, w_hh, b_ih, b_hh)


for is_bare in (False, True):
    case("LSTM", lstm, **layer(4, is_bare), c0=None if is_bare else STATE)
    case("Gru", gru, **layer(3, is_bare))
    case("Rnn", rnn, **layer(1, is_bare), activation=int(is_bare))


def lstm_cell(gates, c0):
    weights = torch.eye(20).double(), torch.zeros(20, 5).double()
    return torch.lstm_cell(gates, (torch.zeros_like(c0), c0), *weights)


GATES, C0 = torch.randn(2, 25, generator=torch.Generator().manual_seed(0)).double().split(20, 1)
case("ThnnFusedLstmCell", lstm_cell, gates=(2, 20), c0=STATE)
case(
    "ThnnFusedLstmCellBackward",
    lambda grad_h, grad_c, gates, c0: torch.autograd.functional.vjp(
        lstm_cell, (gates, c0), (grad_h, grad_c)
    )[1],
    grad_h=STATE,
    grad_c=STATE,
    c0=C0,
    c=lstm_cell(GATES, C0)[1],
    gates=GATES,
    dtypes=(torch.float32,),
)


def causal_convolution(x, weight, bias, activation):
    padded = functional.pad(x, (weight.shape[1] - 1, 0))
    y = functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return functional.silu(y) if activation else y


case("CausalConv1d", causal_convolution, weight=(5, 4), bias=(5,), activation=1)
case("CausalConv1d", causal_convolution, x=(2, 5, 1), weight=(5, 4), bias=None, activation=0)


def selective_scan(x, delta, a, b, c, d):
    """The closed form: each input decays by the sum of the later steps."""
    elapsed = delta.cumsum(1)
    decay = ((elapsed[:, :, None] - elapsed[:, None])[..., None] * a).exp()
    is_past = torch.ones(5, 5).tril().double()
    y = torch.einsum("ts,btscn,btn,bsn,bsc->btc", is_past, decay, c, b, delta * x)
    return y if d is None else y + d * x


for d in [(6,), None]:
    dynamics = {"delta": uniform(0.1, 1), "a": uniform(-1, 0, (6, 4))}
    case("SelectiveScan", selective_scan, **dynamics, b=(3, 5, 4), c=(3, 5, 4), d=d)


def gated_delta_rule(q, k, v, beta, decay):
    """The closed form: a triangular system gives what each step writes."""
    kept = decay.cumprod(-1)
    between = (kept[..., None] / kept[..., None, :]).tril()
    overlap = beta[..., None] * (k @ k.mT) * between
    writes = torch.linalg.solve_triangular(
        overlap, beta[..., None] * v, upper=False, unitriangular=True
    )
    return (q @ k.mT * between) @ writes


case(
    "GatedDeltaRule",
    gated_delta_rule,
    q=(2, 2, 5, 4),
    k=uniform(-1, 1, (2, 2, 5, 4)),
    v=(2, 2, 5, 3),
    beta=uniform(0, 1, (2, 2, 5)),
    decay=uniform(0.5, 1, (2, 2, 5)),
)
