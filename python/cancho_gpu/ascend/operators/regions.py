"""Boxes and regions of interest.

A box is a row `[x1, y1, x2, y2]`. A region is a box after the number of its image in x
`[n, c, h, w]`; times `scale`, it is in pixels. It is cut into as many bins as `out`
`[region, c, rows, columns]` has. A `sampling_ratio` that is not positive takes a sample for each
pixel of a bin, and then a region's sides may not exceed the image's diagonal.
"""

from __future__ import annotations

import math

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array, as_array, with_axes
from cancho_gpu.ascend.effects import checked_indices, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.images import (
    by_axis,
    floats,
    greatest_with_place,
    image,
    merged_pixels,
    pixel_numbers,
    require_shape,
    zeros_for,
)
from cancho_gpu.ascend.kinds import Double, Out, OutputSpec, Tensor
from cancho_gpu.ascend.positional import filled, length, named, promoted, reshaped, type_of
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant

_RESULT = ("region", "c", "bin_h", "bin_w")


def _columns(rows: Array, axis: str, count: int) -> list[Array]:
    rows = named(floats(rows), f"{axis} column")
    require(length(rows, "column") == count, f"each {axis} needs {count} numbers")
    return [hlo.slice(rows, column=at) for at in range(count)]


def _overlap(first: list[Array], second: list[Array]) -> Array:
    """The area of boxes' intersection over that of their union, or 0 if they have none."""
    width, height = (
        ops.relu(hlo.minimum(first[at + 2], second[at + 2]) - hlo.maximum(first[at], second[at]))
        for at in (0, 1)
    )
    one, other = ((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (first, second))
    union = one + other - width * height
    return hlo.select(union <= 0, 0, width * height / union)


def _pairs(boxes: Array, others: Array) -> list[list[Array]]:
    require_shape("others", others.shape, boxes.shape)
    return [_columns(each, "box", 4) for each in promoted(boxes, others)]


@operator("Iou")
def iou(boxes: Tensor, others: Tensor, out: Out) -> Array:
    """The intersection over the union, of each box and the other in the same row"""
    return _overlap(*_pairs(boxes, others))


@operator("CIoU")
def complete_iou(boxes: Tensor, others: Tensor, out: Out) -> Array:
    """The diagonal of `torchvision.ops.complete_box_iou`: `Iou`, less penalties for the distance
    between the centres and for unlike proportions"""
    first, second = _pairs(boxes, others)
    overlap = _overlap(first, second)
    apart = [(first[at] + first[at + 2] - (second[at] + second[at + 2])) / 2 for at in (0, 1)]
    hull = [
        hlo.maximum(first[at + 2], second[at + 2]) - hlo.minimum(first[at], second[at])
        for at in (0, 1)
    ]
    distance, diagonal = (across**2 + down**2 for across, down in (apart, hull))
    one, other = (hlo.atan2(x2 - x1, y2 - y1) for x1, y1, x2, y2 in (first, second))
    skew = ((one - other) * (2 / math.pi)) ** 2
    off_centre = hlo.select(diagonal == 0, 0, distance / diagonal)
    return overlap - off_centre - hlo.select(skew == 0, 0, skew**2 / (1 - overlap + skew))


@operator("NonMaxSuppression")
def non_maximum_suppression(
    boxes: Tensor, scores: Tensor, threshold: Double, kept: Out, count: Out | None
) -> list[Array]:
    """`torchvision.ops.nms`. `kept` is filled up with zeros, and `count` gets the number kept"""
    columns = _columns(boxes, "box", 4)
    require_shape("scores", scores.shape, boxes.shape[:1])
    require(len(kept.shape) == 1, "`kept` must be a vector")
    (room,), total = kept.shape, length(columns[0], "box")
    result = named(filled([room], 0, type_of(as_array(0))), "place")
    if not total:
        return [result, as_array(0)]
    order = hlo.argsort(named(scores, "box"), "box", descending=True)
    *columns, threshold = promoted(*(hlo.gather(each, box=order) for each in columns), threshold)

    def suppress(at: Array, is_kept: Array) -> Array:
        is_near = _overlap(columns, [hlo.gather(each, box=at) for each in columns]) > threshold
        return is_kept & ~(is_near & (hlo.iota(box=total) > at) & hlo.gather(is_kept, box=at))

    is_kept = hlo.fori_loop(0, total, suppress, ops.ones_like(order, "bool"))
    found = ops.sum(is_kept, "box")
    if room < total:
        require_all(found <= room, f"there are more than {room} results")
    places = hlo.select(is_kept, ops.cumsum(is_kept, "box") - 1, room)
    return [hlo.scatter(result, order, place=places), found]


variant("Nms", non_maximum_suppression)


def _regions(x: Array, regions: Array, count: int) -> list[Array]:
    """The numbers of the regions' images, and then their other columns."""
    numbers, *columns = _columns(regions, "region", count)
    require_all(numbers == hlo.floor(numbers), "the number of a region's image must be whole")
    numbers = checked_indices(hlo.convert(numbers, "i32"), length(x, "n"))
    return [numbers, *(hlo.convert(each, type_of(x)) for each in columns)]


def _images(x: Array) -> Array:
    return image(named(floats(x), "n c h w"), 2)


def _bins(x: Array, regions: Array, out: OutputSpec) -> dict[str, int]:
    require_shape("out", out.shape, (*regions.shape[:1], x.shape[1], *out.shape[-2:]))
    return by_axis("out", out.shape[-2:], 2)


def _aligned(
    x: Array,
    numbers: Array,
    centre: dict[str, Array],
    sides: dict[str, Array],
    angle: Array | None,
    bins: dict[str, int],
    ratio: int,
) -> Array:
    """The means of bilinear samples, spread evenly over each bin of each region."""
    diagonal = math.hypot(length(x, "h"), length(x, "w"))
    most = {axis: ratio if ratio > 0 else math.ceil(diagonal / n) for axis, n in bins.items()}
    points = {f"bin_{a}": n for a, n in bins.items()} | {f"sample_{a}": n for a, n in most.items()}
    offsets, counts, masks = {}, [], []
    for axis, side in sides.items():
        step = side / bins[axis]
        count = ops.full_like(step, ratio) if ratio > 0 else hlo.ceil(step)
        if ratio <= 0:
            require_all(count <= most[axis], "a region's side exceeds the image's diagonal")
        bin_, sample = (
            hlo.iota(type_of(x), **{name: points[name]})
            for name in (f"bin_{axis}", f"sample_{axis}")
        )
        spread = hlo.broadcast_in_dim(count, **points)
        offsets[axis] = ((sample + 0.5) / spread + bin_) * step - side / 2
        counts.append(count)
        masks.append(sample < spread)
    if angle is not None:
        cosine, sine, down, across = hlo.cosine(angle), hlo.sine(angle), offsets["h"], offsets["w"]
        offsets = {"h": down * cosine - across * sine, "w": down * sine + across * cosine}
    places = {axis: offsets[axis] + centre[axis] for axis in "hw"}
    samples = ops.map_coordinates(x, {"n": numbers} | places, mode="edge")
    for mask, (axis, place) in zip(masks, places.items(), strict=True):
        samples = hlo.select(mask & ~((place < -1) | (place > length(x, axis))), samples, 0)
    return with_axes(ops.sum(samples, "sample_h sample_w") / (counts[0] * counts[1]), _RESULT)


@operator("RoiAlign")
def roi_align(x: Tensor, regions: Tensor, scale: Double, sampling_ratio: int, out: Out) -> Array:
    """`torchvision.ops.roi_align`, not `aligned`"""
    x, scale = _images(x), hlo.convert(scale, type_of(x))
    numbers, x1, y1, x2, y2 = _regions(x, regions, 5)
    sides = {"h": hlo.maximum((y2 - y1) * scale, 1), "w": hlo.maximum((x2 - x1) * scale, 1)}
    centre = {"h": y1 * scale + sides["h"] / 2, "w": x1 * scale + sides["w"] / 2}
    return _aligned(x, numbers, centre, sides, None, _bins(x, regions, out), sampling_ratio)


@operator("RoiAlignRotated")
def rotated_roi_align(
    x: Tensor, regions: Tensor, scale: Double, sampling_ratio: int, out: Out
) -> Array:
    """`RoiAlign` of regions `[image, centre x, centre y, width, height, angle]`. The angle is in
    radians, anticlockwise when y points down"""
    x, scale = _images(x), hlo.convert(scale, type_of(x))
    numbers, across, down, width, height, angle = _regions(x, regions, 6)
    sides = {"h": hlo.maximum(height * scale, 1), "w": hlo.maximum(width * scale, 1)}
    centre = {"h": down * scale, "w": across * scale}
    return _aligned(x, numbers, centre, sides, angle, _bins(x, regions, out), sampling_ratio)


variant("RoiAlignV2", roi_align)
backward("RoiAlignV2Backward", roi_align, "grad_out regions scale sampling_ratio grad_x")
backward("RoiAlignRotatedGrad", rotated_roi_align, "grad_out regions scale sampling_ratio grad_x")


@operator("RoiPoolingWithArgMax")
def roi_pool(
    x: Tensor, regions: Tensor, scale: Double, out: Out, indices: Out | None
) -> list[Array]:
    """`torchvision.ops.roi_pool`, with each maximum's place in its channel. An empty bin gives 0,
    at -1"""
    x, scale = _images(x), hlo.convert(scale, type_of(x))
    numbers, *corners = _regions(x, regions, 5)
    x1, y1, x2, y2 = (hlo.round_nearest_afz(each * scale) for each in corners)
    bins, values, places = _bins(x, regions, out), hlo.gather(x, n=numbers), pixel_numbers(x, 2)
    for axis, first, last in (("w", x1, x2), ("h", y1, y2)):
        count, side = bins[axis], hlo.maximum(last - first + 1, 1)
        values = hlo.broadcast_in_dim(values, **{f"bin_{axis}": count})
        bin_ = hlo.iota(type_of(x), **{f"bin_{axis}": count})
        pixel = hlo.iota(type_of(x), **{axis: length(x, axis)})
        # The pixels that a bin touches, found without the rounding of a division.
        lead = (with_axes(pixel, values._lengths) - first) * count
        lead -= with_axes(side, values._lengths) * bin_
        places = hlo.select((lead > -count) & (lead < side), with_axes(places, values._lengths), -1)
        values, places = greatest_with_place(values, places, [axis])
    return [with_axes(each, _RESULT) for each in (hlo.select(places < 0, 0, values), places)]


@operator("RoiPoolingGradWithArgMax")
def roi_pool_backward(grad_out: Tensor, regions: Tensor, indices: Tensor, grad_x: Out) -> Array:
    """The gradient of `RoiPoolingWithArgMax`, from its indices"""
    x = _images(hlo.convert(zeros_for(grad_x), type_of(grad_out)))
    grad_out = named(grad_out, " ".join(_RESULT))
    require_shape("grad_out", grad_out.shape, (*regions.shape[:1], x.shape[1], *grad_out.shape[2:]))
    require_shape("indices", indices.shape, grad_out.shape)
    zeros, indices = merged_pixels(x, 2), named(indices, " ".join(_RESULT))
    is_empty = indices + 1 == 0
    places = checked_indices(hlo.select(is_empty, 0, indices), length(zeros, "pixel"))
    numbers, updates = _regions(x, regions, 5)[0], hlo.select(is_empty, 0, grad_out)
    return reshaped(hlo.scatter(zeros, updates, "add", n=numbers, pixel=places), grad_x.shape)
