"""What operators on images refuse, and what they make of empty and degenerate input."""

import pytest
import torch

from ascend import client
from ascend.client import AclError
from cancho_gpu.ascend import operators  # noqa: F401 - it fills the table
from cancho_gpu.ascend.table import OPERATORS

pytestmark = pytest.mark.long
INVALID_ARGUMENT = 161002
ones, tensor = torch.ones, torch.tensor
X, POOLED = ones(1, 2, 4, 4), ones(1, 2, 2, 2)
PLACES = POOLED.long()


def run(name, *arguments):
    names = [each.name for each in OPERATORS[name].parameters]
    return client.run(name, dict(zip(names, arguments, strict=True)))


def convolving(weight, bias=None, padding=0, extra=None, groups=1, transposed=False):
    return "Convolution", X, weight, bias, [1], [padding], [1], transposed, extra, groups, POOLED, 0


def aligning(*region, ratio=2):
    return "RoiAlign", X, tensor([region]), 1.0, ratio, POOLED


REFUSED = {
    "x has 2 channels, but needs 3": convolving(ones(2, 3, 3, 3)),
    "3 channels make no 2 groups": convolving(ones(3, 1, 3, 3), groups=2),
    "make no 0 groups": convolving(ones(2, 2, 3, 3), groups=0),
    "a window of 5 exceeds a length of 4": convolving(ones(2, 2, 5, 5)),
    "`bias` has the shape": convolving(ones(2, 2, 3, 3), ones(3)),
    "only a transposed": convolving(ones(2, 2, 3, 3), extra=[1]),
    "below the stride": convolving(ones(2, 2, 3, 3), extra=[1], transposed=True),
    "leaves no result": convolving(ones(2, 2, 3, 3), padding=3, transposed=True),
    "1 to 3 spatial dimensions": convolving(ones(2, 2)),
    "`stride` must be at least 1": ("MaxPool2d", X, [2], [0], [0], POOLED),
    "`kernel` needs 1 or 2 numbers": ("AvgPool2d", X, [2, 2, 2], None, None, POOLED),
    "more than half": ("MaxPool2d", X, [2], [2], [2], POOLED),
    "takes floats": ("AvgPool2d", X.int(), [2], None, None, POOLED),
    "`out` has the shape": ("AdaptiveAvgPool2d", X, ones(1, 3, 2, 2)),
    "has no pixels": ("UpsampleNearest2d", ones(1, 2, 0, 4), POOLED),
    "`grad_out` has the shape": (
        "MaxPool2dWithIndicesBackward", POOLED, X, PLACES, [2], [2], [0], [2], False, X,
    ),
    "outside a dimension of length 16": ("MaxUnpool2d", POOLED, PLACES * 16, 4, 4, X),
    "`scale_h` must be 0 or 2": ("UpsampleBicubic2dBackward", X, [4, 4], [2, 2], False, 3.0, 0.0, POOLED),
    "`padding` is 0 to 2": ("GridSampler2D", X, POOLED, 0, 3, False, POOLED),
    "`grid` has the shape": ("GridSampler2D", X, ones(1, 2, 2, 3), 0, 0, False, POOLED),
    "outside a dimension of length 1": aligning(1.0, 0, 0, 2, 2),
    "must be whole": aligning(0.5, 0, 0, 2, 2),
    "exceeds the image's diagonal": aligning(0.0, 0, 0, 9, 2, ratio=0),
    "needs 5 numbers": aligning(0.0, 0, 2, 2),
    "more than 1 results": ("Nms", torch.eye(2, 4), ones(2), 0.5, ones(1).long(), None),
}  # fmt: skip


@pytest.mark.parametrize("words", REFUSED)
def test_bad_input_is_refused(acl, words):
    with pytest.raises(AclError, match=words) as raised:
        run(*REFUSED[words])
    assert raised.value.status == INVALID_ARGUMENT


def test_no_boxes_leave_none(acl):
    found = run("Nms", ones(0, 4), ones(0), 0.5, ones(2).long(), ones(1).long())
    assert (found["kept"].tolist(), found["count"].tolist()) == ([0, 0], [0])


def test_no_regions_give_a_gradient_of_zeros(acl):
    found = run("RoiAlignV2Backward", ones(0, 2, 2, 2), ones(0, 5), 1.0, 2, X)
    assert not found["grad_x"].any()


def test_equal_boxes_overlap_wholly_unless_they_are_points(acl):
    boxes = tensor([[1.0, 2, 4, 4], [3, 3, 3, 3]])
    assert run("CIoU", boxes, boxes, ones(2))["out"].tolist() == [1, 0]


def test_a_grid_that_is_far_outside_reads_zeros(acl):
    grid = tensor([torch.inf, 0, 0, -torch.inf, 1e30, 0, -3e9, 0]).view(1, 2, 2, 2)
    assert not run("GridSampler2D", X, grid, 0, 0, False, POOLED)["out"].any()
