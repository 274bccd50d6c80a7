"""Optimisers, against one step of `torch.optim`."""

import torch
from torch import optim

from ascend.oracles import case, uniform

SQUARES = uniform(0.01, 1)
ADAM = {"lr": 0.25, "beta1": 0.9, "beta2": 0.99, "eps": 0.01, "step": 3}


def stepped(optimizer, param, grad, state, step=1, **settings):
    """The parameter and the state after a step."""
    param.grad = grad
    optimizer = optimizer([param], **settings)
    optimizer.state[param] = state | {"step": torch.tensor(step - 1.0)}
    optimizer.step()
    return [param, *state.values()]


def adam_by(optimizer):
    def oracle(param, m, v, grad, lr, beta1, beta2, eps, weight_decay, step):
        state = {"exp_avg": m, "exp_avg_sq": v}
        return stepped(
            optimizer,
            param,
            grad,
            state,
            step,
            lr=lr,
            betas=(beta1, beta2),
            eps=eps,
            weight_decay=weight_decay,
        )

    return oracle


adamw = adam_by(optim.AdamW)


def ema_adam(param, m, v, ema, grad, lr, beta1, beta2, eps, weight_decay, ema_decay, step):
    param, m, v = adamw(param, m, v, grad, lr, beta1, beta2, eps, weight_decay, step)
    return param, m, v, param.lerp(ema, ema_decay)


def lamb(param, m, v, grad, lr, beta1, beta2, eps, weight_decay, step):
    moved, m, v = adamw(param.clone(), m, v, grad, 1, beta1, beta2, eps, weight_decay, step)
    return param + lr * param.norm() * (moved - param) / (moved - param).norm(), m, v


def adamax(param, m, u, grad, lr, beta1, beta2, eps, step):
    return stepped(
        optim.Adamax,
        param,
        grad,
        {"exp_avg": m, "exp_inf": u},
        step,
        lr=lr,
        betas=(beta1, beta2),
        eps=eps,
    )


def adagrad(param, squares, grad, lr, eps, weight_decay):
    return stepped(
        optim.Adagrad, param, grad, {"sum": squares}, lr=lr, eps=eps, weight_decay=weight_decay
    )


def rmsprop(param, v, grad, lr, alpha, eps, weight_decay):
    return stepped(
        optim.RMSprop,
        param,
        grad,
        {"square_avg": v},
        lr=lr,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
    )


def adadelta(param, v, u, grad, lr, rho, eps, weight_decay):
    return stepped(
        optim.Adadelta,
        param,
        grad,
        {"square_avg": v, "acc_delta": u},
        lr=lr,
        rho=rho,
        eps=eps,
        weight_decay=weight_decay,
    )


def sgd(param, velocity, grad, lr, momentum, weight_decay, dampening=0, nesterov=False):
    return stepped(
        optim.SGD,
        param,
        grad,
        {"momentum_buffer": velocity},
        lr=lr,
        momentum=momentum,
        weight_decay=weight_decay,
        dampening=dampening,
        nesterov=nesterov,
    )


def lars(param, velocity, grad, lr, momentum, weight_decay, trust, eps):
    local = trust * param.norm() / (grad.norm() + weight_decay * param.norm() + eps)
    return sgd(param, velocity, grad, lr * local.item(), momentum, weight_decay)


def clip(grad, max_norm):
    holder = torch.zeros_like(grad)
    holder.grad = grad
    return grad, torch.nn.utils.clip_grad_norm_(holder, max_norm)


def unscale(grads, found, inverse_scale):
    found = found.float()
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, inverse_scale.float())
    return grads, found


case("ApplyAdam", adam_by(optim.Adam), v=SQUARES, **ADAM)
case("ApplyAdamW", adamw, v=SQUARES, **ADAM)
case("ApplyFusedEmaAdam", ema_adam, v=SQUARES, ema_decay=0.9, **ADAM)
case("ApplyLamb", lamb, v=SQUARES, **ADAM)
case("ApplyAdamax", adamax, u=SQUARES, **ADAM)
case("ApplyAdagrad", adagrad, squares=SQUARES)
case("ApplyRmsprop", rmsprop, v=SQUARES, alpha=0.9)
case("ApplyAdadelta", adadelta, v=SQUARES, u=SQUARES, rho=0.9)
case("ApplyMomentum", sgd, dampening=0.25, nesterov=False)
case("ApplyMomentum", sgd, dampening=0.0, nesterov=True)
case("ApplyLars", lars)
for max_norm in (2.0, 100.0):
    case("ClipGradNorm", clip, max_norm=max_norm)
for last in (torch.inf, 1.0):
    case(
        "ForeachNonFiniteCheckAndUnscale",
        unscale,
        grads=[(3, 4), torch.tensor([2.0, last]).double()],
        found=torch.zeros(1).double(),
        inverse_scale=(1,),
    )
