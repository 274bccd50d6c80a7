"""`cg.grad` and its kin as a user meets them: their forms, rules of one's own, and refusals."""

import inspect

import numpy as np
import pytest
import torch
from support.arrays import assert_close, assert_same, f32, normal

import cancho_gpu as cg
from cancho_gpu import hlo, ops

CUBES = cg.parse("""
algo cube(n)
  in  x: f32[n]
  out y: f32[n]
{
  let t = load x[0 ; n]
  store &t * &t * t -> y[0]
}
schedule cube for cpu {}
""")
X = f32([1, -2, 3])


def cube(x):
    return hlo.custom_call(CUBES, x)


def total(function):
    return lambda x: ops.sum(function(x), "d")


def test_trees_positions_and_extra_results():
    def loss(weights, scale, x):
        return ops.sum(weights["a"] * x * x, "d") * scale + weights["b"][0], x + 1

    @cg.jit(a="d", x="d")
    def both(a, x):
        weights = {"a": a, "b": [2.0, a]}
        return cg.value_and_grad(loss, (0, -1), has_aux=True)(weights, 3, x)

    (value, extra), (of_weights, of_x) = both(X, X + 1)
    assert value == 3 * (X * (X + 1) ** 2).sum() + 2
    assert_same(extra, X + 2), assert_same(of_x, 6 * X * (X + 1))
    assert_same(of_weights["a"], 3 * (X + 1) ** 2)
    assert of_weights["b"][0] == 1
    assert_same(of_weights["b"][1], np.zeros(3))


def test_a_kernel_with_a_rule_has_both_modes_and_a_second_derivative():
    own = cg.custom_vjp(cube, lambda g, y, x: g * 3 * x * x)

    @cg.jit(x="d")
    def derivatives(x):
        gradient = cg.grad(total(own))
        return gradient(x), cg.jvp(own, (x,), (x,))[1], cg.grad(total(gradient))(x)

    for found, expected in zip(derivatives(X), (3 * X**2, 3 * X**3, 6 * X), strict=True):
        assert_same(found, expected)


def test_what_is_stopped_or_not_selected_gives_no_gradient_and_no_nan():
    def loss(x):
        return ops.where(x > 0, hlo.sqrt(x), 0) + x * cg.stop_gradient(cube(x))

    expected = X**3 + np.where(X > 0, 0.5 / np.sqrt(abs(X)), 0)
    assert_close(cg.jit(cg.grad(total(loss)), x="d")(X), expected)


def without_rule(x):
    return cube(x)


def through_bits(x):
    return hlo.bitcast_convert(hlo.bitcast_convert(x, "i32") + 1, "f32")


def in_a_loop(x):
    return hlo.fori_loop(0, 3, lambda _, y: hlo.custom_call(CUBES, y), x)


def with_captured(x):
    return cg.custom_vjp(lambda y: y * x, lambda g, *_: g)(x)


def with_wrong_axes(x):
    return cg.custom_vjp(cube, lambda g, *_: g.rename(d="e"))(x)


@pytest.mark.parametrize(
    ("function", "at", "message"),
    [
        (without_rule, cube, "this kernel has no derivative"),
        (through_bits, through_bits, "made from another's bits"),
        (in_a_loop, in_a_loop, "this kernel has no derivative"),
        (with_captured, with_captured, "uses an array that it does not take"),
        (with_wrong_axes, with_wrong_axes, "as the gradient of"),
    ],
)
@pytest.mark.parametrize("mode", [cg.grad, lambda f: lambda x: cg.jvp(f, (x,), (x,))])
def test_what_has_no_derivative_is_refused_at_its_line(function, at, message, mode):
    with pytest.raises(cg.Refusal, match=message) as refused:
        cg.jit(mode(total(function)), x="d").record(X)
    assert refused.value.rule == "derivative"
    assert f"test_differentiating.py:{inspect.getsourcelines(at)[1] + 1}" in str(refused.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cg.grad(hlo.sine)(x), "of one float"),
        (lambda x: cg.grad(total(abs))(hlo.convert(x, "i32")), "with respect to floats"),
        (lambda x: cg.grad(total(abs), 1)(x), "has 1 positional"),
        (lambda x: cg.grad(total(abs), has_aux=True)(x), "must return a pair"),
        (lambda x: cg.vjp(abs, x)[1](x.rename(d="e")), "must be alike"),
        (lambda x: cg.jvp(abs, x, x), "a tuple of primals"),
    ],
)
def test_a_wrong_form_is_refused(function, message):
    with pytest.raises(cg.Refusal, match=message):
        cg.jit(function, x="d").record(X)


def gradient_kernels(function):
    def pulled(x, g, labels):
        y, pullback = cg.vjp(lambda x: function(x, labels), x)
        return pullback(g if y.ndim == 2 else hlo.slice(g, d=0))

    x, jitted = normal(64, 256), cg.jit(pulled, x="row d", g="row d", labels="row")
    return jitted.record(x, x, np.zeros(64, np.int32)).chx()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: ops.softmax(x, "d"),
        lambda x, _: ops.log_softmax(x, "d"),
        lambda x, _: ops.layer_norm(x, "d"),
        lambda x, _: ops.rms_norm(x, "d"),
        lambda x, labels: ops.cross_entropy(x, labels, "d"),
    ],
)
def test_a_gradient_over_rows_is_one_kernel(function):
    assert len(gradient_kernels(function)) == 1


def test_large_products_are_right_with_edges_and_an_update():
    """Their factors are stored first, and the weight's gradient shares the update's kernel."""

    @cg.jit(x="n? t d", w="d e")
    def step(x, w):
        return w - cg.grad(lambda w: ops.sum(hlo.tanh(ops.matmul(x * x, w, "d")), "n t e"))(w)

    x, w = normal(3, 70, 50) / 4, normal(50, 130) / 4
    squares = torch.from_numpy(x).double() ** 2
    gradient = torch.func.grad(lambda w: (squares @ w).tanh().sum())(torch.from_numpy(w).double())
    assert_close(step(x, w), w - gradient.numpy())
    assert len(step.chx()) <= 3
