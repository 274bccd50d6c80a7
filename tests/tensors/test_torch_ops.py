"""Kernels as custom operators, held to PyTorch's own arithmetic and autograd."""

import math

import pytest
import torch
from support.plans import CENTRE, SEEDED
from support.tools import refused, specialize

import cancho_gpu as cg

FORWARD = """algo gate(k) dyn rows, a: f32 in x: f32[rows, k] in g: f32[rows, k] out y: f32[rows, k] {
  grid i over rows
  store exp(load x[i, 0 ; 1, k] * a) * load g[i, 0 ; 1, k] -> y[i, 0]
}"""
BACKWARD = """algo gate_back(k) dyn rows, a: f32
  in dy: f32[rows, k] in x: f32[rows, k] in y: f32[rows, k] out grad_g: f32[rows, k] out dx: f32[rows, k]
{
  grid i over rows
  store load dy[i, 0 ; 1, k] * load y[i, 0 ; 1, k] * a -> dx[i, 0]
  store load dy[i, 0 ; 1, k] * exp(load x[i, 0 ; 1, k] * a) -> grad_g[i, 0]
}"""
SUM = "algo total(k) dyn rows in x: f32[rows, k] out y: f32[rows] { grid i over rows store rowsum load x[i, 0 ; 1, k] -> y[i] }"
SPREAD = "algo spread(k) dyn rows in dy: f32[rows] out dx: f32[rows, k] { grid i over rows store zeros(f32[1, k]) + load dy[i ; 1] -> dx[i, 0] }"
BUMP = "algo bump(by) dyn n inout x: f32[n] { grid i over n store load x[i ; 1] + by -> x[i] }"


@pytest.fixture(scope="module")
def gate():
    return cg.torch_op("cancho_test::gate", cg.parse(FORWARD), cg.parse(BACKWARD))


def inputs(rows):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, 8, generator=generator, requires_grad=True) for _ in range(2)]


def assert_agree(ours, theirs, tensors):
    found, expected = ours(*tensors), theirs(*tensors)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in (found, expected)))


@pytest.mark.parametrize("rows", [0, 3])
def test_values_and_gradients(gate, rows):
    assert_agree(lambda x, g: gate(x, g, a=0.5), lambda x, g: (x * 0.5).exp() * g, inputs(rows))
    x, g = (each.detach() for each in inputs(rows))
    assert torch.equal(torch.ops.cancho_test.gate(x, g, 0.0), g)
    refused("type", gate, x.double(), g, 1.0)


def test_opcheck(gate):
    torch.library.opcheck(gate, (*inputs(3), 0.5))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)]
)
def test_one_compiled_graph_serves_any_number_of_rows(gate, compiler):
    ours = torch.compile(
        lambda x, g: gate(x.sin(), g, 0.5) + 1, backend=compiler, fullgraph=True, dynamic=True
    )
    for rows, stance in ((3, "default"), (5, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_agree(ours, lambda x, g: (x.sin() * 0.5).exp() * g + 1, inputs(rows))


def test_a_backward_kernel_gets_the_sizes_that_only_the_forward_one_saw():
    total = cg.torch_op("cancho_test::total", cg.parse(SUM), cg.parse(SPREAD))
    assert_agree(total, lambda x: x.sum(1), inputs(3)[:1])
    torch.library.opcheck(total, inputs(3)[:1])


def test_an_operator_may_update_in_place():
    bump, x = cg.torch_op("cancho_test::bump", specialize(BUMP, by=2)), torch.zeros(3)
    assert bump(x) is None
    assert x.tolist() == [2, 2, 2]
    torch.library.opcheck(bump, (x,))
    cg.torch_op("cancho_test::bump_by", cg.parse(BUMP))(x, 2.0)
    cg.torch_op("cancho_test::bump_two", cg.parse(BUMP), constants={"by": 2})(x)
    assert x.tolist() == [6, 6, 6]


def test_a_gradient_that_is_left_out_is_refused_when_it_is_needed():
    half = BACKWARD.replace("out grad_g: f32[rows, k]", "").rsplit("store", 1)[0] + "}"
    gate, (x, g) = cg.torch_op("cancho_test::half", cg.parse(FORWARD), cg.parse(half)), inputs(3)
    gate(x, g.detach(), 1.0).sum().backward()
    refused("usage", gate(x, g, 1.0).sum().backward)


def test_wrong_operators():
    forward, name = cg.parse(FORWARD), "cancho_test::wrong"
    refused("usage", cg.torch_op, "gate", forward)
    refused("usage", cg.torch_op, name, FORWARD)
    refused("usage", cg.torch_op, name, forward, constants=[1])
    refused("usage", cg.torch_op, name, forward, cg.parse(BACKWARD.replace("dy:", "dz:")))
    refused("usage", cg.torch_op, name, cg.parse(BUMP), cg.parse(SPREAD))
    refused(
        "unbound", cg.torch_op, name, forward, cg.parse(BACKWARD.replace("a: f32", "a: f32, b"))
    )


def test_a_plan_is_an_operator():
    centre = cg.torch_op("cancho_test::centre", cg.parse(CENTRE))
    x = inputs(3)[0].detach()[:, :5].contiguous()
    torch.testing.assert_close(centre(x, gain=2.0), (x - (x * x).mean(1, keepdim=True)) * 2)
    torch.library.opcheck(centre, (x, 2.0))


def test_a_gradient_may_be_a_sum():
    forward = """algo take(v, d) dyn n in w: f32[v, d] in ids: i32[n] out y: f32[n, d] {
        grid t over n pick r under v from ids[t] store load w[r, 0 ; 1, d] -> y[t, 0] }"""
    backward = """algo take_back(v, d) dyn n in dy: f32[n, d] in w: f32[v, d] in ids: i32[n] out dw: f32[v, d] {
        grid t over n pick r under v from ids[t] store load dy[t, 0 ; 1, d] -> dw[r, 0] add }"""
    take = cg.torch_op("cancho_test::take", cg.parse(forward), cg.parse(backward))
    ids = torch.tensor([2, 0, 2, 2, 4], dtype=torch.int32)
    assert_agree(lambda w: take(w, ids) ** 2, lambda w: w[ids] ** 2, inputs(5)[:1])


def test_seeds_bools_and_fp8():
    seeded = cg.torch_op("cancho_test::seeded", cg.parse(SEEDED))
    mask, x = torch.tensor([True, False]), torch.tensor([1.0, -3.0]).to(torch.float8_e4m3fn)
    for y, half, positive in (
        seeded(mask, x, seed=-1, offset=-2),  # an operator's integers are signed
        cg.parse(SEEDED)(mask, x, seed=2**64 - 1, offset=-2),
    ):
        assert y.tolist() == [2**64 - 3, 0]
        assert (half.dtype, half.float().tolist()) == (torch.float8_e5m2, [0.5, -1.5])
        assert (positive.dtype, positive.tolist()) == (torch.bool, [True, False])


SCALE = """algo scale(k) dyn rows in x: f32[rows, k] in w: f32[k] out y: f32[rows, k] {
  grid i over rows store load x[i, 0 ; 1, k] * reshape(load w, [1, k]) -> y[i, 0] }"""
SCALE_BACK = """
algo rows_back(k) dyn rows in dy: f32[rows, k] in x: f32[rows, k] in w: f32[k]
  out dx: f32[rows, k] out terms: f32[rows, k] {
  grid i over rows
  store load dy[i, 0 ; 1, k] * reshape(load w, [1, k]) -> dx[i, 0]
  store load dy[i, 0 ; 1, k] * load x[i, 0 ; 1, k] -> terms[i, 0] }
algo columns(k) dyn rows in terms: f32[rows, k] out dw: f32[k] {
  let sum = zeros f32[1, k]
  store for r in 0 .. rows with sum { yield sum + load terms[r, 0 ; 1, k] } -> dw }
plan scale_back(k) dyn rows in dy: f32[rows, k] in x: f32[rows, k] in w: f32[k]
  out dx: f32[rows, k] out dw: f32[k] {
  temp terms: f32[rows, k]
  rows_back(dy, x, w -> dx, terms)
  columns(terms -> dw) }"""


@pytest.mark.parametrize("batch", [None, "rows"])
def test_a_plan_as_the_backward_with_leading_batch_axes(batch):
    name = f"cancho_test::scale_{batch}"
    scale = cg.torch_op(name, cg.parse(SCALE), cg.parse(SCALE_BACK), batch=batch)
    w = inputs(1)[0][0].detach().requires_grad_()
    for shape in ((12,), (2, 6), (2, 3, 2), (0, 3), (3, 0)):
        x = inputs(math.prod(shape))[0].detach().reshape(*shape, 8).requires_grad_()
        assert_agree(scale, torch.mul, [x, w])
        assert_agree(lambda x, w: scale(x.transpose(0, -2), w).transpose(0, -2), torch.mul, [x, w])
    refused("shape", scale, torch.ones(2, 3, 8), torch.ones(5, 8))


@pytest.mark.long
@pytest.mark.parametrize("batch", [None, "rows"])
def test_batches_compile(batch):
    name = f"cancho_test::compiled_{batch}"
    scale = cg.torch_op(name, cg.parse(SCALE), cg.parse(SCALE_BACK), batch=batch)
    x = inputs(6)[0].detach().reshape(2, 3, 8).requires_grad_()
    torch.library.opcheck(scale, (x, x[0, 0].detach().requires_grad_()))


def test_a_batch_is_not_mixed():
    centre = cg.torch_op("cancho_test::columns", cg.parse(SCALE_BACK, entry="columns"))
    x = inputs(6)[0].detach().reshape(2, 3, 8)
    torch.testing.assert_close(centre(x), x.sum(1))
    for batch in ("rows", "k"):
        program = cg.parse(SCALE_BACK, entry="columns")
        refused("usage", cg.torch_op, "cancho_test::wrong", program, batch=batch)


@pytest.mark.parametrize("batch", [None, "n"])
def test_a_batch_is_updated_in_place(batch):
    bump = cg.torch_op(f"cancho_test::bump_{batch}", specialize(BUMP, by=2), batch=batch)
    x = torch.zeros(2, 4)
    bump(x[:, :3])
    assert x.tolist() == [[2, 2, 2, 0]] * 2


def test_a_tangent_is_refused(gate):
    x, g = (each.detach() for each in inputs(3))
    refused("derivative", torch.func.jvp, lambda x: gate(x, g, 1.0), (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        refused("derivative", torch.ops.cancho_test.gate, dual, g, 1.0)
        torch.testing.assert_close(gate(x, g, 0.0), g)


def test_a_gradient_does_not_pass_an_update_in_place():
    add = "algo add(n) in x: f32[n] inout y: f32[n] { store load x + load y -> y }"
    add, needed = cg.torch_op("cancho_test::add", cg.parse(add)), torch.ones(4, requires_grad=True)
    refused("derivative", add, torch.ones(4), needed * 1)
    refused("derivative", add, needed, torch.ones(4))
    with torch.no_grad():
        add(torch.ones(4), needed)
    assert needed.tolist() == [2] * 4


def test_a_result_whose_gradient_the_backward_kernel_does_not_read():
    forward = "algo f(n) in x: f32[n] out y: f32[n] out z: f32[n] { store load x * 2 -> y store load x * 3 -> z }"
    backward = "algo b(n) in dy: f32[n] out dx: f32[n] { store load dy * 2 -> dx }"
    two = cg.torch_op("cancho_test::two", cg.parse(forward), cg.parse(backward))
    x = torch.ones(4, requires_grad=True)
    assert_agree(lambda x: two(x)[0], lambda x: x * 2, [x])
    refused("derivative", sum(two(x)).sum().backward)
    both = "algo b(n) in dy: f32[n] in dz: f32[n] out dx: f32[n] { store load dy * 2 + load dz * 3 -> dx }"
    both = cg.torch_op("cancho_test::both", cg.parse(forward), cg.parse(both))
    assert_agree(lambda x: both(x)[1], lambda x: x * 3, [x])
