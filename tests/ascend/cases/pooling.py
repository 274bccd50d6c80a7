"""Pooling."""

import torch
from torch.nn import functional

from ascend.oracles import case, integers, uniform

SHAPES = {1: (2, 3, 9), 2: (2, 3, 7, 6), 3: (1, 2, 5, 4, 6)}
ADAPTED = {2: (2, 3, 3, 8), 3: (1, 2, 3, 2, 4)}
WINDOWS = {
    1: {"kernel": 3, "stride": 2, "padding": 1},
    2: {"kernel": [3, 2], "stride": [2, 1], "padding": [1, 0]},
    3: {"kernel": [3, 2, 2], "stride": [2], "padding": [1, 0, 1]},
}


def _function(name, x):
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _tied(shape):
    """Few values, so that windows have ties, with -inf and NaN among them."""
    values = torch.tensor([-torch.inf] * 3 + [-1, 0, 1] * 2 + [torch.nan], dtype=torch.float64)
    return lambda draw: values[draw.integers(0, len(values), *shape)]


def _maxima(x, kernel, stride, padding, dilation=None, ceil_mode=False):
    options = stride, padding or 0, dilation or 1, ceil_mode
    return _function("max_pool", x)(x, kernel, *options, return_indices=True)


def _max_pool(x, kernel, stride, padding, dilation=None, ceil_mode=False):
    return _maxima(x, kernel, stride, padding, dilation, ceil_mode)[0]


def _avg_pool(x, kernel, stride, padding):
    return _function("avg_pool", x)(x, kernel, stride, padding, count_include_pad=False)


def _gradient(forward, x, grad_out):
    return torch.autograd.grad(forward(x.requires_grad_()), x, grad_out)[0]


def _pool_gradient(pool):
    return lambda x, grad_out, kernel, stride, padding: _gradient(
        lambda x: pool(x, kernel, stride, padding), x, grad_out
    )


for rank, shape in SHAPES.items():
    case(f"MaxPool{rank}d", _max_pool, x=shape, **WINDOWS[rank])
    case(f"AvgPool{rank}d", _avg_pool, x=shape, **WINDOWS[rank])
for name, pool in (("Max", _max_pool), ("Avg", _avg_pool)):
    pooled = dict.fromkeys(("result", "grad_out"), (2, 3, 4, 5))
    case(f"{name}Pool2dBackward", _pool_gradient(pool), x=SHAPES[2], **pooled, **WINDOWS[2])

# With `ceil_mode` the rows gain no window, which would start in the padding, and the columns one.
CEILED = {"kernel": [2, 3], "stride": [2], "padding": [1, 0], "dilation": [1], "ceil_mode": True}
DILATED = {"kernel": [2], "stride": None, "padding": None, "dilation": [3, 2], "ceil_mode": False}
VOLUME = WINDOWS[3] | {"dilation": None, "ceil_mode": True}
for settings in (CEILED, DILATED):
    case("MaxPool", _max_pool, x=SHAPES[2], **settings)
    case("MaxPool2dWithMask", _maxima, x=_tied(SHAPES[2]), **settings)
case("MaxPool", _max_pool, x=SHAPES[3], **VOLUME)
case("MaxPool3dWithArgmax", _maxima, x=SHAPES[3], **VOLUME)


def _indexed_gradient(grad_out, x, indices, kernel, stride, padding, dilation, ceil_mode):
    function = getattr(torch.ops.aten, f"max_pool{x.ndim - 2}d_with_indices_backward")
    return function(grad_out, x, kernel, stride, padding, dilation or 1, ceil_mode, indices)


def _indices(pool, shape, **settings):
    return lambda draw: pool(draw.normal(*shape), **settings)[1]


for name, rank, settings in (("2dWithMask", 2, CEILED), ("3dWithArgmax", 3, VOLUME)):
    case(
        f"MaxPool{name}Backward",
        _indexed_gradient,
        grad_out=tuple(_max_pool(torch.zeros(SHAPES[rank]), **settings).shape),
        x=SHAPES[rank],
        indices=_indices(_maxima, SHAPES[rank], **settings),
        **settings,
    )


def _adaptive_maxima(x, out):
    return _function("adaptive_max_pool", x)(x, out[2:], return_indices=True)


for rank, adapted in ADAPTED.items():
    case(
        f"AdaptiveAvgPool{rank}d",
        lambda x, out: _function("adaptive_avg_pool", x)(x, out[2:]),
        x=SHAPES[rank],
        out=adapted,
    )
    case(
        f"AdaptiveMaxPool{rank}dBackward",
        getattr(torch.ops.aten, f"adaptive_max_pool{rank}d_backward"),
        grad_out=adapted,
        x=SHAPES[rank],
        indices=_indices(_adaptive_maxima, SHAPES[rank], out=adapted),
    )
case("AdaptiveMaxPool2d", _adaptive_maxima, x=_tied(SHAPES[2]), out=ADAPTED[2])
case("AdaptiveMaxPool3d", lambda x, out: _adaptive_maxima(x, out)[0], x=SHAPES[3], out=ADAPTED[3])
case("GlobalAveragePool", lambda x: functional.adaptive_avg_pool2d(x, 1), x=SHAPES[2])
case("GlobalMaxPool", lambda x: functional.adaptive_max_pool3d(x, 1), x=SHAPES[3])
for p, x in ((2.0, SHAPES[2]), (1.5, uniform(0, 2, SHAPES[2][1:]))):
    case("LpPool2d", functional.lp_pool2d, x=x, p=p, kernel=[3, 2], stride=[2, 1])


def _distinct(limit, *shape):
    """Indices for two channels."""
    count = torch.Size(shape).numel()
    return lambda draw: torch.stack([draw.permutation(limit)[:count] for _ in range(2)]).reshape(
        1, 2, *shape
    )


def _unpool(x, indices, size):
    return getattr(torch.ops.aten, f"max_unpool{len(size)}d")(
        x, indices, size, *[[1] * 3, [0] * 3] * (len(size) == 3)
    )


PLANE = {"x": (1, 2, 2, 3), "height": 4, "width": 5}
SPACE = {"x": (1, 2, 2, 1, 3), "size": [3, 2, 4]}
case(
    "MaxUnpool2d",
    lambda x, indices: _unpool(x, indices, [4, 5]),
    indices=_distinct(20, 2, 3),
    **PLANE,
)
case("MaxUnpool3d", _unpool, indices=_distinct(24, 2, 1, 3), **SPACE)
for rank, size, given in ((2, [4, 5], PLANE), (3, [3, 2, 4], SPACE)):
    case(
        f"MaxUnpool{rank}dBackward",
        lambda grad_out, x, indices, size=size: _gradient(
            lambda x: _unpool(x, indices, size), x, grad_out
        ),
        grad_out=(1, 2, *size),
        indices=integers(0, 20, given["x"]),
        **given,
    )
