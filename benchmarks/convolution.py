"""Convolutions in PyTorch's default NCHW layout on two CPU threads, in turn with PyTorch.

Both sides take the weight as an argument, and allocate their results.
"""

from functools import partial

import numpy as np
import torch
from torch.nn import functional
from versus_torch import alternate, normal

import cancho_gpu as cg

# The image's shape, the weight's, the stride and the padding.
CASES = {
    "ResNet's stem": ((1, 3, 224, 224), (64, 3, 7, 7), 2, 3),
    "ResNet's stem, batch 8": ((8, 3, 224, 224), (64, 3, 7, 7), 2, 3),
    "MobileNet's stem, batch 8": ((8, 3, 224, 224), (32, 3, 3, 3), 2, 1),
    "VGG's stem": ((1, 3, 224, 224), (64, 3, 3, 3), 1, 1),
    "ViT's patches": ((1, 3, 224, 224), (768, 3, 16, 16), 16, 0),
    "3 × 3, 16 channels": ((8, 16, 32, 32), (16, 16, 3, 3), 1, 1),
    "3 × 3, 64 channels": ((1, 64, 56, 56), (64, 64, 3, 3), 1, 1),
}


def conv(x: cg.Array, weight: cg.Array, stride: int, padding: int) -> cg.Array:
    return cg.ops.conv(x, weight, "c", stride=stride, padding=padding)


def main() -> None:
    torch.set_num_threads(2)
    compiled = cg.jit(conv, x="n c h w", weight="o c h w", threads=2)
    print("| Convolution | ms | PyTorch | Ratio |\n|---|---|---|---|")
    for name, (image, weight, *options) in CASES.items():
        arrays = [torch.from_numpy(normal(*shape)) for shape in (image, weight)]
        own = partial(compiled, *arrays, *options)
        peer = partial(functional.conv2d, *arrays, None, *options)
        np.testing.assert_allclose(own(), peer(), rtol=1e-3, atol=1e-3)
        mine, theirs = (seconds * 1e3 for seconds in alternate(own, peer))
        print(f"| {name} | {mine:.2f} | {theirs:.2f} | {theirs / mine:.2f} |", flush=True)


if __name__ == "__main__":
    main()
