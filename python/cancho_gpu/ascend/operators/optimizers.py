"""Optimisers.

Each takes one step, in place. `step` counts from 1, and includes the step that is taken.
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, as_array
from cancho_gpu.ascend.effects import require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, InOut, InOuts, Integer, Out, Tensor
from cancho_gpu.ascend.positional import promoted, reshaped
from cancho_gpu.ascend.table import elementwise, operator
from cancho_gpu.ascend.variants import variant


def _unbiased(average: Array, beta: Array, step: Array) -> Array:
    """A moving average that began at 0, divided by `1 - beta ** step`."""
    is_fit = (step >= 1) & (beta >= 0) & (beta < 1)
    require_all(is_fit, "`step` must be at least 1, and each beta from 0 to below 1")
    return average / -hlo.exponential_minus_one(step * hlo.log_plus_one(beta - 1))


def _averaged(average: Array, latest: Array, decay: Array) -> Array:
    return average * decay + latest * (1 - decay)


def _adam_direction(
    m: Array, v: Array, grad: Array, beta1: Array, beta2: Array, eps: Array, step: Array
) -> list[Array]:
    """Adam's step for a learning rate of 1, and the new moments."""
    m, v = _averaged(m, grad, beta1), _averaged(v, grad * grad, beta2)
    return [_unbiased(m, beta1, step) / (hlo.sqrt(_unbiased(v, beta2, step)) + eps), m, v]


@elementwise("ApplyAdam", floats=True)
def adam(
    param: InOut, m: InOut, v: InOut, grad: Tensor,
    lr: Double, beta1: Double, beta2: Double, eps: Double, weight_decay: Double, step: Integer,
) -> list[Array]:  # fmt: skip
    """`torch.optim.Adam`"""
    direction, m, v = _adam_direction(m, v, grad + param * weight_decay, beta1, beta2, eps, step)
    return [param - direction * lr, m, v]


@elementwise("ApplyAdamW", floats=True)
def adamw(
    param: InOut, m: InOut, v: InOut, grad: Tensor,
    lr: Double, beta1: Double, beta2: Double, eps: Double, weight_decay: Double, step: Integer,
) -> list[Array]:  # fmt: skip
    """`torch.optim.AdamW`"""
    direction, m, v = _adam_direction(m, v, grad, beta1, beta2, eps, step)
    return [param - (direction + param * weight_decay) * lr, m, v]


variant("ApplyAdamWV2", adamw)


@elementwise("ApplyFusedEmaAdam", floats=True)
def ema_adam(
    param: InOut, m: InOut, v: InOut, ema: InOut, grad: Tensor,
    lr: Double, beta1: Double, beta2: Double, eps: Double, weight_decay: Double,
    ema_decay: Double, step: Integer,
) -> list[Array]:  # fmt: skip
    """`ApplyAdamW`, and then a moving average of the parameter"""
    param, m, v = adamw(param, m, v, grad, lr, beta1, beta2, eps, weight_decay, step)
    return [param, m, v, _averaged(ema, param, ema_decay)]


variant("FusedEmaAdam", ema_adam)


@elementwise("ApplyAdamax", floats=True)
def adamax(
    param: InOut, m: InOut, u: InOut, grad: Tensor,
    lr: Double, beta1: Double, beta2: Double, eps: Double, step: Integer,
) -> list[Array]:  # fmt: skip
    """`torch.optim.Adamax`"""
    m, u = _averaged(m, grad, beta1), hlo.maximum(u * beta2, abs(grad) + eps)
    return [param - _unbiased(m, beta1, step) / u * lr, m, u]


@elementwise("ApplyAdagrad", floats=True)
def adagrad(
    param: InOut, squares: InOut, grad: Tensor, lr: Double, eps: Double, weight_decay: Double
) -> list[Array]:
    """`torch.optim.Adagrad`"""
    grad = grad + param * weight_decay
    squares = squares + grad * grad
    return [param - grad / (hlo.sqrt(squares) + eps) * lr, squares]


@elementwise("ApplyRmsprop", floats=True)
def rmsprop(
    param: InOut, v: InOut, grad: Tensor,
    lr: Double, alpha: Double, eps: Double, weight_decay: Double,
) -> list[Array]:  # fmt: skip
    """`torch.optim.RMSprop`"""
    grad = grad + param * weight_decay
    v = _averaged(v, grad * grad, alpha)
    return [param - grad / (hlo.sqrt(v) + eps) * lr, v]


@elementwise("ApplyAdadelta", floats=True)
def adadelta(
    param: InOut, v: InOut, u: InOut, grad: Tensor,
    lr: Double, rho: Double, eps: Double, weight_decay: Double,
) -> list[Array]:  # fmt: skip
    """`torch.optim.Adadelta`. `v` averages the gradients' squares, and `u` the steps'"""
    grad = grad + param * weight_decay
    v = _averaged(v, grad * grad, rho)
    delta = grad * hlo.sqrt((u + eps) / (v + eps))
    return [param - delta * lr, v, _averaged(u, delta * delta, rho)]


@elementwise("ApplyMomentum", floats=True)
def sgd(
    param: InOut, velocity: InOut, grad: Tensor,
    lr: Double, momentum: Double, weight_decay: Double, dampening: Double, nesterov: bool,
) -> list[Array]:  # fmt: skip
    """`torch.optim.SGD` with momentum"""
    grad = grad + param * weight_decay
    velocity = velocity * momentum + grad * (1 - dampening)
    return [param - (grad + velocity * momentum if nesterov else velocity) * lr, velocity]


def _norm(x: Array) -> Array:
    return ops.vector_norm(x, x.axes)


def _require_alike(*tensors: Array) -> None:
    is_alike = len({x.shape for x in tensors}) == 1
    require(is_alike, "the parameter, its state and its gradient must have one shape")


@operator("ApplyLamb")
def lamb(
    param: InOut, m: InOut, v: InOut, grad: Tensor,
    lr: Double, beta1: Double, beta2: Double, eps: Double, weight_decay: Double, step: Integer,
) -> list[Array]:  # fmt: skip
    """LAMB: `ApplyAdamW`, with a step whose norm is `lr` times the parameter's, unless one is 0"""
    _require_alike(param, m, v, grad)
    param, m, v, grad, step = promoted(param, m, v, grad, step)
    direction, m, v = _adam_direction(m, v, grad, beta1, beta2, eps, step)
    direction = direction + param * weight_decay
    size, stride = _norm(param), _norm(direction)
    return [
        param - direction * (lr * hlo.select((size > 0) & (stride > 0), size / stride, 1)),
        m,
        v,
    ]


@operator("ApplyLars")
def lars(
    param: InOut, velocity: InOut, grad: Tensor,
    lr: Double, momentum: Double, weight_decay: Double, trust: Double, eps: Double,
) -> list[Array]:  # fmt: skip
    """LARS: `ApplyMomentum`, with `lr` times `trust * p / (g + weight_decay * p + eps)` for the
    norms p of the parameter and g of the gradient, unless one is 0"""
    _require_alike(param, velocity, grad)
    param, velocity, grad = promoted(param, velocity, grad)
    size, slope = _norm(param), _norm(grad)
    ratio = trust * size / (slope + weight_decay * size + eps)
    lr = lr * hlo.select((size > 0) & (slope > 0), ratio, 1)
    return sgd(param, velocity, grad, lr, momentum, weight_decay, ops.zeros_like(lr), False)


@operator("ClipGradNorm")
def clip_grad_norm(grad: InOut, max_norm: Double, norm: Out | None) -> list[Array]:
    """`torch.nn.utils.clip_grad_norm_`"""
    total = _norm(grad)
    grad, scale = promoted(
        grad, hlo.minimum(hlo.convert(max_norm, total.dtype) / (total + 1e-6), 1)
    )
    return [grad * scale, total]


@operator("ForeachNonFiniteCheckAndUnscale")
def check_and_unscale(
    grads: InOuts, found: InOut, inverse_scale: Tensor
) -> tuple[list[Array], Array]:
    """Multiplies each member by `inverse_scale`, and sets `found` to 1 if any was not finite"""
    is_finite = as_array(True)
    for grad in grads:
        is_finite &= ops.all(hlo.is_finite(grad), grad.axes)
    scale = reshaped(inverse_scale, ())
    unscaled = [hlo.multiply(*promoted(grad, scale)) for grad in grads]
    return unscaled, hlo.select(is_finite, reshaped(found, ()), 1)
