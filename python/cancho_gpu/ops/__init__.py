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
from cancho_gpu.ops.cumulative import cummax, cummin, cumprod, cumsum
from cancho_gpu.ops.embeddings import embedding, rope
from cancho_gpu.ops.norms import batch_norm, group_norm, layer_norm, rms_norm
from cancho_gpu.ops.probabilities import cross_entropy, log_softmax, logsumexp, softmax
from cancho_gpu.ops.products import matmul
from cancho_gpu.ops.rearranging import (
    diagonal,
    diff,
    full_like,
    ones_like,
    repeat,
    roll,
    split,
    stack,
    tile,
    zeros_like,
)
from cancho_gpu.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, std, sum, var
from cancho_gpu.ops.resizing import resize
from cancho_gpu.ops.selecting import clip, isinf, isnan, one_hot, searchsorted, tril, triu, where
from cancho_gpu.ops.sorting import top_k
from cancho_gpu.ops.windows import avg_pool, conv, conv_transpose, max_pool

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "attention",
    "avg_pool",
    "batch_norm",
    "clip",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "diagonal",
    "diff",
    "elu",
    "embedding",
    "full_like",
    "gelu",
    "group_norm",
    "hardswish",
    "isinf",
    "isnan",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "max_pool",
    "mean",
    "min",
    "mish",
    "one_hot",
    "ones_like",
    "prod",
    "relu",
    "repeat",
    "resize",
    "rms_norm",
    "roll",
    "rope",
    "searchsorted",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "split",
    "stack",
    "std",
    "sum",
    "swiglu",
    "tile",
    "top_k",
    "tril",
    "triu",
    "var",
    "where",
    "zeros_like",
]
