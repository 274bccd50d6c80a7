"""The operators of neural networks, written once over `cg.hlo`.

They work within `cg.jit`, and directly on tensors that have named axes. Narrow floats are computed
in f32 and rounded once.
"""

from cancho_gpu.ops.activations import (
    elu,
    gelu,
    hardswish,
    leaky_relu,
    mish,
    relu,
    sigmoid,
    silu,
    softplus,
    swiglu,
)
from cancho_gpu.ops.attending import attention
from cancho_gpu.ops.cumulative import cumsum
from cancho_gpu.ops.embeddings import embedding, rope
from cancho_gpu.ops.norms import batch_norm, group_norm, layer_norm, rms_norm
from cancho_gpu.ops.probabilities import cross_entropy, log_softmax, softmax
from cancho_gpu.ops.products import matmul
from cancho_gpu.ops.reductions import argmax, max, mean, sum
from cancho_gpu.ops.sorting import top_k
from cancho_gpu.ops.windows import avg_pool, conv, max_pool

__all__ = [
    "argmax",
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "cross_entropy",
    "cumsum",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "hardswish",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "matmul",
    "max",
    "max_pool",
    "mean",
    "mish",
    "relu",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sum",
    "swiglu",
    "top_k",
]
