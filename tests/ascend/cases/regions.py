"""Boxes and regions of interest. PyTorch lacks these, so the oracles are made of what it has."""

import math

import torch
from torch.nn import functional

from ascend.oracles import case, integers

X, OUT = (2, 3, 7, 9), (5, 3, 2, 3)


def _boxes(count, low=0, high=6):
    def draw_boxes(draw):
        corners = draw.integers(4 * low, 4 * high, count, 2)
        return torch.cat([corners, corners + draw.integers(1, 32, count, 2)], 1).double() / 4

    return draw_boxes


def _iou(boxes, others):
    """By counting the cells, a quarter wide, that the boxes cover."""
    cells = torch.cartesian_prod(*[torch.arange(0.125, 14, 0.25)] * 2)
    first, second = (
        ((each[..., None, :2] < cells) & (cells < each[..., None, 2:])).all(-1)
        for each in (boxes, others)
    )
    return (first & second).sum(-1).double() / (first | second).sum(-1)


def _complete_iou(boxes, others):
    corners = torch.stack([boxes, others]).unflatten(-1, (2, 2))
    centres, sides = corners.mean(2), corners.diff(dim=2).squeeze(2)
    hull = corners.amax((0, 2)) - corners.amin((0, 2))
    angles = (sides[..., 0] / sides[..., 1]).atan()
    skew, iou = 4 / math.pi**2 * (angles[0] - angles[1]) ** 2, _iou(boxes, others)
    distance = (centres[0] - centres[1]).norm(dim=-1) / hull.norm(dim=-1)
    return iou - distance**2 - skew / (1 - iou + skew) * skew


def _nms(boxes, scores, threshold):
    kept = []
    for at in scores.argsort(descending=True, stable=True).tolist():
        if not (_iou(boxes[kept], boxes[at]) > threshold).any():
            kept.append(at)
    return torch.tensor(kept + [0] * (len(boxes) - len(kept))), torch.tensor([len(kept)])


case("Iou", _iou, boxes=_boxes(20), others=_boxes(20))
case("CIoU", _complete_iou, boxes=_boxes(20), others=_boxes(20))
case("NonMaxSuppression", _nms, boxes=_boxes(40), scores=(40,), threshold=0.26171875)


def _regions(draw):
    """Some reach beyond the image, and the last lies outside it."""
    boxes = _boxes(5, -3, 8)(draw) + torch.tensor([0, 0, 0, 0, 16])[:, None]
    return torch.cat([draw.integers(0, 2, 5, 1), boxes], 1)


def _rotated_regions(draw):
    return torch.cat([draw.integers(0, 2, 5, 1), draw.uniform(0, 9, 5, 4), draw.normal(5, 1)], 1)


def _aligned(image, centre, sides, angle, ratio):
    """Samples a region on an `affine_grid`, and pools the samples."""
    bins, size = OUT[2:], torch.tensor(image.shape[1:]).flip(0)
    steps = zip(sides.flip(0), bins, strict=True)
    points = [n * (ratio if ratio > 0 else math.ceil(side / n)) for side, n in steps]
    turn = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()]).view(2, 2)
    theta = torch.cat([turn * sides / 2, centre[:, None]], 1)
    places = functional.affine_grid(theta[None], [1, 1, *points], False)
    samples = functional.grid_sample(
        image[None], places * 2 / (size - 1) - 1, padding_mode="border", align_corners=True
    )
    is_near = ((places >= -1) & (places <= size)).all(-1)
    return functional.adaptive_avg_pool2d(samples * is_near, bins)[0]


def _roi_align(x, regions, scale, sampling_ratio):
    sides = ((regions[:, 3:] - regions[:, 1:3]) * scale).clamp(min=1)
    centres = regions[:, 1:3] * scale + sides / 2
    rotated = torch.cat([regions[:, :1], centres, sides, regions[:, :1] * 0], 1)
    return _rotated_roi_align(x, rotated, 1, sampling_ratio)


def _rotated_roi_align(x, regions, scale, sampling_ratio):
    return torch.stack([
        _aligned(x[int(row[0])], row[1:3] * scale, (row[3:5] * scale).clamp(min=1), row[5], sampling_ratio)
        for row in regions
    ])  # fmt: skip


for ratio in (2, 0):
    given = {"x": X, "scale": 0.8125, "sampling_ratio": ratio, "out": OUT}
    case("RoiAlign", _roi_align, regions=_regions, **given)
    case("RoiAlignRotated", _rotated_roi_align, regions=_rotated_regions, **given)


def _roi_pool(x, regions, scale):
    """Adaptive pooling of each region's crop, from an image with a margin that never wins."""
    margin, results = 40, []
    padded = functional.pad(x, [margin] * 4, value=-math.inf)
    for number, *box in regions.tolist():
        x1, y1, x2, y2 = (
            int(math.copysign(abs(each) * scale + 0.5, each)) + margin for each in box
        )
        crop = padded[int(number), :, y1 : y2 + 1, x1 : x2 + 1]
        values, at = functional.adaptive_max_pool2d(crop, OUT[2:], return_indices=True)
        rows, columns = at // crop.shape[2] + y1 - margin, at % crop.shape[2] + x1 - margin
        places = torch.where(values.isinf(), -1, rows * x.shape[3] + columns)
        results.append((values.nan_to_num(neginf=0), places))
    return [torch.stack(each) for each in zip(*results, strict=True)]


def _roi_pool_gradient(grad_out, regions, indices):
    images = functional.one_hot(regions[:, 0].long(), X[0]).double()
    pixels = functional.one_hot(indices + 1, X[2] * X[3] + 1)[..., 1:].double()
    return torch.einsum("kcij,kn,kcijp->ncp", grad_out, images, pixels).reshape(X)


case("RoiPoolingWithArgMax", _roi_pool, x=X, regions=_regions, scale=0.75)
case(
    "RoiPoolingGradWithArgMax",
    _roi_pool_gradient,
    grad_out=OUT,
    regions=_regions,
    indices=integers(-1, 12, OUT),
)
