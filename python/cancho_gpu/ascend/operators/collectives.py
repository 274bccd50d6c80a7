"""Products fused with collectives.

`comm` is from libhccl, or null for one rank. Every collective cuts and joins the first dimension,
in equal shares. `weight` is [K, N], and may hold integers; `bias`, `scale` and `offset` are [N].
"""

from __future__ import annotations

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import CollectiveKind, exchange
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Group, Out, Tensor
from cancho_gpu.ascend.operators.products import contracted
from cancho_gpu.ascend.positional import expanded, named, type_of
from cancho_gpu.ascend.quantizing import exact_product, rounded, summable
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import in_place, variant
from cancho_gpu.ops.precision import affine, real

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = CollectiveKind


def _of_columns(vector: Array | None) -> Array | None:
    return None if vector is None else real(named(vector, "n"))


def _product(x: Array, weight: Array) -> Array:
    """`x @ weight` as floats. Integers are summed exactly, in i32."""
    x, weight = named(x, "... m inner"), named(weight, "inner n")
    return real(exact_product(lambda a, b: contracted(a, b, ["inner"]), x, weight))


def _collected(
    kind: CollectiveKind,
    comm: Group,
    x: Array,
    weight: Array,
    scale: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """The collective of the scaled product, to which the bias is added once."""
    own = affine(_product(x, weight), _of_columns(scale), None)
    return affine(exchange(kind, own, comm), None, _of_columns(bias))


def _of_collected(
    kind: CollectiveKind,
    comm: Group,
    x: Array,
    weight: Array,
    scale: Array | None,
    bias: Array | None,
) -> Array:
    """The scaled product of the collective of x, with its bias."""
    product = _product(exchange(kind, named(x, "... m k"), comm), weight)
    return affine(product, _of_columns(scale), _of_columns(bias))


def _add_rms_norm(x: Array, residual: Array, gamma: Array, eps: float) -> list[Array]:
    x = named(x, "... n")
    total = x + named(hlo.convert(expanded(residual, x.shape), type_of(x)), "... n")
    return [ops.rms_norm(total, "n", _of_columns(gamma), eps), total]


@operator("MatmulAllReduce")
def matmul_all_reduce(
    x: Tensor, weight: Tensor, bias: Tensor | None, comm: Group, out: Out
) -> Array:
    """The ranks' sum of `x @ weight`, plus `bias`"""
    return _collected(ALL_REDUCE, comm, x, weight, bias=bias)


@operator("MatmulReduceScatter")
def matmul_reduce_scatter(
    x: Tensor, weight: Tensor, bias: Tensor | None, comm: Group, out: Out
) -> Array:
    """This rank's share of `MatmulAllReduce`"""
    return _collected(REDUCE_SCATTER, comm, x, weight, bias=bias)


@operator("MatmulAllGather")
def matmul_all_gather(
    x: Tensor, weight: Tensor, bias: Tensor | None, comm: Group, out: Out
) -> Array:
    """Every rank's `x @ weight`, joined, plus `bias`"""
    return _collected(ALL_GATHER, comm, x, weight, bias=bias)


@operator("MatmulAlltoAll")
def matmul_all_to_all(
    x: Tensor, weight: Tensor, bias: Tensor | None, comm: Group, out: Out
) -> Array:
    """This rank's share of every rank's `x @ weight`, joined, plus `bias`"""
    return _collected(ALL_TO_ALL, comm, x, weight, bias=bias)


@operator("AllGatherMatmul")
def all_gather_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, comm: Group, out: Out
) -> Array:
    """Every rank's `x`, joined, times `weight`, plus `bias`"""
    return _of_collected(ALL_GATHER, comm, x, weight, None, bias)


@operator("AlltoAllMatmul")
def all_to_all_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None, comm: Group, out: Out
) -> Array:
    """This rank's share of every rank's `x`, joined, times `weight`, plus `bias`"""
    return _of_collected(ALL_TO_ALL, comm, x, weight, None, bias)


@operator("QuantMatmulAllReduce")
def quant_matmul_all_reduce(
    x: Tensor, weight: Tensor, scale: Tensor, comm: Group, out: Out
) -> Array:
    """The ranks' sum of `(x @ weight) * scale`"""
    return _collected(ALL_REDUCE, comm, x, weight, scale)


@operator("QuantReduceScatter")
def quant_reduce_scatter(x: Tensor, weight: Tensor, scale: Tensor, comm: Group, out: Out) -> Array:
    """This rank's share of `QuantMatmulAllReduce`"""
    return _collected(REDUCE_SCATTER, comm, x, weight, scale)


@operator("QuantMatmulAlltoAll")
def quant_matmul_all_to_all(
    x: Tensor, weight: Tensor, scale: Tensor, comm: Group, out: Out
) -> Array:
    """This rank's share of every rank's `(x @ weight) * scale`, joined"""
    return _collected(ALL_TO_ALL, comm, x, weight, scale)


@operator("AlltoAllQuantMatmul")
def all_to_all_quant_matmul(
    x: Tensor, weight: Tensor, scale: Tensor, comm: Group, out: Out
) -> Array:
    """This rank's share of every rank's `x`, joined, times `weight`, times `scale`"""
    return _of_collected(ALL_TO_ALL, comm, x, weight, scale, None)


@operator("WeightQuantMatmulAllReduce")
def weight_quant_matmul_all_reduce(
    x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None, comm: Group, out: Out
) -> Array:
    """The ranks' sum of `x @ ((weight - offset) * scale)`"""
    centred = affine(
        real(named(weight, "k n")), None, None if offset is None else _of_columns(-real(offset))
    )
    return _collected(ALL_REDUCE, comm, x, centred, scale)


@operator("QuantMatmulAllReduceAddRmsNorm")
def matmul_all_reduce_add_rms_norm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    residual: Tensor,
    gamma: Tensor,
    eps: float,
    comm: Group,
    out: Out,
    total: Out | None,
) -> list[Array]:
    """`total` is `residual` plus `QuantMatmulAllReduce`, and `out` its RMS norm"""
    return _add_rms_norm(_collected(ALL_REDUCE, comm, x, weight, scale), residual, gamma, eps)


@operator("QuantAllReduce")
def quant_all_reduce(x: Tensor, comm: Group, out: Out) -> Array:
    """The ranks' sum of quantised tensors that share a scale. It saturates in a narrow `out`"""
    total = exchange(ALL_REDUCE, summable(named(x, "m ...")), comm)
    if type_of(total).is_float or out.dtype.is_float or out.dtype.size >= 4:
        return total
    return rounded(real(total), out)


@operator("MoeDistributeDispatch")
def all_to_all(x: Tensor, comm: Group, out: Out) -> Array:
    """Sends `x[r]` of [ranks, capacity, width] to rank r, and puts what r sends in `out[r]`"""
    require(x.axes, "`x` needs a dimension to share")
    return exchange(ALL_TO_ALL, x, comm)


@operator("MoeDistributeCombineAddRmsNorm")
def all_to_all_add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, eps: float, comm: Group, out: Out, total: Out | None
) -> list[Array]:
    """`total` is `residual` plus `MoeDistributeCombine`, and `out` its RMS norm"""
    return _add_rms_norm(all_to_all(x, comm, out), residual, gamma, eps)


variant("MatmulAllReduceV2", matmul_all_reduce)
variant("MatmulReduceScatterV2", matmul_reduce_scatter)
variant("AllGatherMatmulV2", all_gather_matmul)
variant(
    "QuantMatmulAllReduceV2 QuantMatmulAllReduceV3 QuantMatmulAllReduceV4", quant_matmul_all_reduce
)
variant("QuantMatmulReduceSumWeightNz", quant_matmul_all_reduce)
variant("WeightQuantMatmulAllReduceAddRmsNorm", matmul_all_reduce_add_rms_norm)
variant("MatmulAllReduceAddRmsNorm", matmul_all_reduce_add_rms_norm, scale=None)
in_place("InplaceQuantMatmulAllReduceAddRmsNorm", matmul_all_reduce_add_rms_norm)
in_place(
    "InplaceMatmulAllReduceAddRmsNorm InplaceWeightQuantMatmulAllReduceAddRmsNorm",
    matmul_all_reduce_add_rms_norm,
    scale=None,
)
variant(
    "MoeDistributeDispatchV2 MoeDistributeDispatchV3 MoeDistributeDispatchV4 MoeDistributeCombine"
    " MoeDistributeCombineV2 MoeDistributeCombineV3 MoeDistributeCombineV4",
    all_to_all,
)
variant("MoeDistributeCombineAddRmsNormV2", all_to_all_add_rms_norm)
