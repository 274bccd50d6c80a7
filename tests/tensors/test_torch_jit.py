"""`cg.jit` functions within PyTorch's autograd and compiler, held to PyTorch's own arithmetic."""

import copy
import types

import numpy as np
import pytest
import torch
from support.backends import GPUS
from support.tools import refused
from torch.autograd import forward_ad
from torch.nn import functional

import cancho_gpu as cg
from cancho_gpu import hlo, ops


@cg.jit(x="row? d", w="d")
def gated(x, w, gain=2.0):
    return hlo.tanh(x * w) * gain


def gated_in_torch(x, w, gain=2.0):
    return (x * w).tanh() * gain


def inputs(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=dtype, requires_grad=True) for s in shapes]


def assert_agree(ours, theirs, tensors):
    found, expected = ours(*tensors), theirs(*tensors)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), tensors) for y in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("rows", [0, 3])
def test_values_and_gradients(rows):
    assert_agree(gated, gated_in_torch, inputs((rows, 4), 4))


@pytest.mark.long
def test_forward_mode_and_second_order():
    tensors = inputs((3, 4), 4)
    assert torch.autograd.gradcheck(gated, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(gated, tensors, check_fwd_over_rev=True)


@pytest.mark.long
def test_function_transforms():
    x, w, batch = (each.detach() for each in inputs((3, 4), 4, (2, 3, 4)))
    for transformed in (
        lambda f: torch.func.jvp(f, (x, w), (x, w)),
        lambda f: torch.func.hessian(lambda w: f(x, w).sum())(w),
        lambda f: torch.func.vmap(torch.func.grad(lambda w, x: f(x, w).sum()), (None, 0))(w, batch),
    ):
        torch.testing.assert_close(transformed(gated), transformed(gated_in_torch))


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_trees_integers_and_results_that_are_not_used(device):
    @cg.jit(x="row d", p="d", device=device)
    def function(x, p, rate):
        normed = ops.layer_norm(x, "d", p["gain"], p["bias"]) * rate
        return {"y": normed, "best": x.argmax("d"), "unused": hlo.sqrt(x * 0), "same": x}

    def ours(x, gain, bias):
        found = function(x, {"gain": gain, "bias": bias}, np.float32(0.5))
        assert torch.equal(found["best"].long(), x.argmax(1))
        return found["y"] + found["same"]

    def theirs(x, gain, bias):
        return functional.layer_norm(x, [8], gain, bias) * 0.5 + x

    assert_agree(ours, theirs, inputs((3, 8), 8, 8, dtype=torch.float32))


@pytest.mark.long
def test_the_gradient_is_of_the_call_that_was_made():
    gain, (x,) = 2.0, inputs(3)
    y = cg.jit(lambda x: x * x * gain, x="n")(x)
    gain = 5.0
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 4 * x)
    y = gated(held := inputs((3, 4))[0] * 1, *inputs(4))
    held.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_no_derivative_is_dropped():
    kernel = cg.parse("algo twice in x: f64[4] out y: f64[4] { store load x * 2 -> y }")
    x, w = inputs((3, 4), 4)
    refused("derivative", cg.jit(lambda w: hlo.custom_call(kernel, w).sum(), w="d")(w).backward)
    refused("type", gated.record(x, w), x, w)
    refused("type", cg.jit(lambda x: x * hlo.constant(w, "d"), x="row d"), x)
    refused("type", gated, x, cg.asarray(w.detach()))
    with forward_ad.dual_level():
        refused("type", kernel, forward_ad.make_dual(w.detach(), w.detach()))


@pytest.mark.long
@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_one_compiled_graph_serves_any_number_of_rows(compiler):
    torch.compiler.reset()
    ours = torch.compile(
        lambda x, w, gain: gated(x.sin(), w, gain=gain) + 1,
        backend=compiler,
        fullgraph=True,
        dynamic=True,
    )
    for rows, gain, stance in (
        (3, 0.5, "default"),
        (5, 0.5, "fail_on_recompile"),
        (5, 3.0, "default"),
    ):
        with torch.compiler.set_stance(stance):
            assert_agree(
                lambda x, w, gain=gain: ours(x, w, gain),
                lambda x, w, gain=gain: gated_in_torch(x.sin(), w, gain) + 1,
                inputs((rows, 4), 4),
            )


@pytest.mark.long
def test_a_rate_and_a_key_of_numpys_join_the_graph():
    torch.compiler.reset()
    drop = cg.jit(lambda key, x, rate: cg.random.dropout(key, x, rate), x="n")

    def function(key, x, rate):
        return drop(key, x.sin(), rate) + 1

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for seed, rate, stance in ((0, 0.5, "default"), (1, 0.25, "fail_on_recompile")):
        key, rate = cg.random.key(seed), np.float32(rate)
        mask = drop(key, torch.ones(50, dtype=torch.float64), rate)
        with torch.compiler.set_stance(stance):
            assert_agree(lambda x: compiled(key, x, rate), lambda x: x.sin() * mask + 1, inputs(50))  # noqa: B023


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_trace_does_not_keep_the_examples_result():
    traced = torch.jit.trace(lambda x, w: gated(x, w), (torch.ones(2, 4), torch.ones(4)))
    assert_agree(traced, gated_in_torch, inputs((3, 4), 4, dtype=torch.float32))


@pytest.mark.long
def test_autograd_sees_that_a_donated_tensor_has_changed():
    (x,), factor = inputs(3), torch.ones(3, dtype=torch.float64)
    y = x * factor
    assert (
        cg.jit(lambda x: hlo.dynamic_update_slice(x, 9, n=0), x="n", donate="x")(factor) is factor
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class Block(torch.nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0, dtype=torch.float64))
        self.step = cg.jit(lambda x, p: {"y": x * p["w"] * sign, "n": x.argmax()}, x="r d", p="d")

    def forward(self, x):
        return self.step(x, {"w": self.weight})["y"]


@pytest.mark.long
def test_modules_are_copied_compiled_and_exported():
    torch.compiler.reset()
    (x,) = inputs((3, 4))
    for sign in (1, -1):
        block = copy.deepcopy(Block(sign))
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        assert_agree(lambda x, _: compiled(x), lambda x, w: x * w * sign, [x, block.weight])  # noqa: B023
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), x * block.weight * sign)
    exported = torch.export.export(block, (x.detach(),)).module()
    assert_agree(exported, lambda x: -x * block.weight, [x])


@pytest.mark.long
def test_an_object_breaks_the_graph_and_is_still_keyed_by_value():
    torch.compiler.reset()
    scale, (x,) = cg.jit(lambda x, s: x * s.gain, x="n"), inputs(3)
    settings = types.SimpleNamespace()
    compiled = torch.compile(lambda x: scale(x.sin(), settings) + 1, backend="aot_eager")
    for settings.gain in (2.0, 3.0):
        assert_agree(compiled, lambda x: x.sin() * settings.gain + 1, [x])
    with pytest.raises(Exception, match="takes only tensors"):
        torch.compile(lambda x: scale(x, settings), backend="eager", fullgraph=True)(x)
