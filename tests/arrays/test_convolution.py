"""Convolutions of few channels, whose windows are copied, against PyTorch's."""

import pytest
import torch
from support.arrays import assert_close, normal
from torch.nn import functional

import cancho_gpu as cg

# The image's spatial lengths, the kernel's, and the stride, padding and dilation.
FORMS = {
    "shared rows": ((9, 67), (5, 3), (2, 2), (2, 1), (1, 1)),
    "shared rows, dilated": ((6, 40), (3, 2), (1, 1), (0, 0), (1, 3)),
    "shared planes": ((4, 3, 33), (3, 2, 2), (1, 2, 1), (1, 0, 1), (1, 1, 1)),
    "patches": ((13, 15), (4, 5), (4, 5), (0, 0), (1, 1)),
    "small": ((7, 6), (3, 3), (1, 1), (1, 2), (2, 1)),
    "one axis": ((50,), (5,), (3,), (2,), (2,)),
}


def check(form, layout, device="cpu", *, with_gradients=False):
    image, taps, *options = FORMS[form]
    spatial = ["d", "h", "w"][-len(image) :]
    x, w = normal(2, 3, *image), normal(16, 3, *taps)
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w)]
    expected = getattr(functional, f"conv{len(image)}d")(*tensors, None, *options)
    expected = [expected.detach(), *torch.autograd.grad(expected, tensors, expected)]

    def conv(x, w):
        return cg.ops.conv(x, w, "c", None, *(dict(zip(spatial, o, strict=True)) for o in options))

    def function(x, w):
        if not with_gradients:
            return [conv(x, w)]
        y, pullback = cg.vjp(conv, x, w)
        return y, *pullback(y)

    axes = ["c", *spatial]
    if layout == "channels last":
        axes = [*spatial, "c"]
        x, w, *expected = (torch.as_tensor(a).movedim(1, -1) for a in (x, w, *expected))
    axes = " ".join(axes)
    found = cg.jit(function, x=f"n? {axes}", w=f"o {axes}", device=device)(x, w)
    for ours, theirs in zip(found, expected, strict=False):
        assert_close(ours, theirs)


def test_a_stem():
    check("shared rows", "planar")


@pytest.mark.parametrize(
    ("ours", "theirs", "axes"),
    [(cg.ops.conv, functional.conv1d, "o c"), (cg.ops.conv_transpose, functional.conv_transpose1d, "c o")],
)  # fmt: skip
def test_a_signal_of_any_length_needs_a_weight_of_a_fixed_one(ours, theirs, axes):
    w = normal(2, 2, 3)
    with pytest.raises(cg.Refusal, match="unless written like `t=3`"):
        cg.jit(ours, x="c t?", weight=f"{axes} t")(normal(2, 9), w, "c")
    function = cg.jit(ours, x="c t?", weight=f"{axes} t=3")
    for x in (normal(2, 9), normal(2, 20)):
        assert_close(function(x, w, "c"), theirs(torch.tensor(x), torch.tensor(w)))


@pytest.mark.long
@pytest.mark.parametrize("layout", ["planar", "channels last"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_its_gradients(form, layout):
    check(form, layout, with_gradients=True)


@pytest.mark.long
@pytest.mark.parametrize("form", ["shared rows", "small"])
def test_every_device(form, device):
    check(form, "planar", device)
