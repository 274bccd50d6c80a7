"""The lightning indexer, which scores keys for sparse attention."""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.positional import named
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import backward, variant


@operator("LightningIndexer")
def indexer_scores(query: Tensor, key: Tensor, weights: Tensor, out: Out) -> Array:
    """The sum over heads of `weights * relu(query · key)`, as [queries, keys]. `query` and `key`
    are [tokens, heads, width], and `weights` is [queries, heads]"""
    query, key = named(query, "query head width"), named(key, "key head width")
    scores = ops.relu(ops.matmul(query, key, "width")) * named(weights, "query head")
    return hlo.transpose(ops.sum(scores, "head"), "query key")


backward("LightningIndexerGrad", indexer_scores, "grad_out query key grad_weights")


@operator("DenseLightningIndexerSoftmaxLse")
def normalised_scores(scores: Tensor, lse: Out, probabilities: Out | None) -> tuple[Array, Array]:
    """`logsumexp` and `softmax` over the last dimension"""
    scores = named(scores, "... key")
    return ops.logsumexp(scores, "key"), ops.softmax(scores, "key")


@operator("DenseLightningIndexerGradKLLoss")
def divergence_gradient(scores: Tensor, target: Tensor, out: Out) -> Array:
    """The gradient for `scores` of the summed `kl_div(log_softmax(scores), target)`"""
    scores, target = named(scores, "... key"), named(target, "... key")
    return ops.softmax(scores, "key") * ops.sum(target, "key") - target


variant("SparseLightningIndexerGradKLLoss", divergence_gradient)
