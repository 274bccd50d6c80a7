"""Grouped products.

The rows of x [M, K] are in consecutive groups, and each group has its own matrix in `weight` [G, K,
N]. `sizes` lists how many rows each has; `ends` lists the running sums of those. Both are given at
run time, so new groups compile nothing. Integers are summed exactly, in i32. The `WeightNz` forms
take ordinary tensors, and collectives deal out equal shares of rows.
"""

from __future__ import annotations

from typing import NamedTuple

from cancho_gpu import hlo, ops
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import CollectiveKind, exchange, require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Group, InOut, Integers, Out, Stored, Tensor, Tensors
from cancho_gpu.ascend.operators.activations import swiglu
from cancho_gpu.ascend.operators.products import contracted
from cancho_gpu.ascend.positional import expanded, filled, length, named, shape_of, type_of
from cancho_gpu.ascend.quantizing import by_rows, exact_product, scaled, shifted
from cancho_gpu.ascend.table import operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.ir.types import I32, I64
from cancho_gpu.ops.precision import real


def _groups_at(ends: Array, places: Array) -> Array:
    """The group that each place is in. One beyond the last end is in the last."""
    return hlo.minimum(ops.searchsorted(ends, places, "group", "right"), length(ends, "group") - 1)


class RowGroups(NamedTuple):
    """Consecutive groups that make up the rows of a matrix. Its arrays are i32, along `group`."""

    sizes: Array
    ends: Array
    rows: int

    @classmethod
    def of_sizes(cls, sizes: Array, x: Array) -> RowGroups:
        sizes = named(sizes, "group")
        return cls._checked(sizes, ops.cumsum(sizes, "group"), x, "sizes must add up to")

    @classmethod
    def of_ends(cls, ends: Array, x: Array) -> RowGroups:
        ends = named(ends, "group")
        sizes = ops.diff(hlo.pad(ends, 0, group=(1, 0)), "group")
        return cls._checked(sizes, ends, x, "ends must rise to")

    @classmethod
    def _checked(cls, sizes: Array, ends: Array, x: Array, rule: str) -> RowGroups:
        rows, count = length(named(x, "row column"), "row"), length(sizes, "group")
        require(count, "there must be a group")
        is_fit = (sizes >= 0) & (sizes <= rows) & (hlo.slice(ends, group=count - 1) == rows)
        require_all(is_fit, f"the groups' {rule} the {rows} rows, and no size may be negative")
        return cls(hlo.convert(sizes, I32), hlo.convert(ends, I32), rows)

    def of_rows(self) -> Array:
        """The group of each row."""
        return _groups_at(self.ends, hlo.iota(row=self.rows))

    def product(self, x: Array, weight: Array) -> Array:
        """Each group of x's rows times its matrix of `weight`, as [row, column].

        Each group is padded to whole blocks of the mean group's size, and one batched product does
        them all. So however uneven the groups are, there are fewer than two blocks for each.
        """
        x, weight = named(x, "row inner"), named(weight, "group inner column")
        count = length(self.sizes, "group")
        require(length(weight, "group") == count, f"{count} groups need as many matrices")
        if not self.rows:
            return named(filled([0, length(weight, "column")], 0, type_of(x).compute), "row column")
        height = -(-self.rows // count)
        blocks = (self.rows + count * (height - 1)) // height
        padded = (self.sizes + (height - 1)) / height * height
        padded_ends = ops.cumsum(padded, "group")
        shifts = (padded_ends - padded) - (self.ends - self.sizes)  # from a row to its place

        firsts = hlo.iota(block=blocks) * height
        owners = _groups_at(padded_ends, firsts)
        starts = firsts - hlo.gather(shifts, group=owners)
        sources = hlo.broadcast_in_dim(hlo.iota(line=height), block=blocks) + starts
        left, right = hlo.gather(x, row=sources), hlo.gather(weight, group=owners)
        products = exact_product(lambda a, b: contracted(a, b, ["inner"]), left, right)

        places = hlo.iota(row=self.rows) + hlo.gather(shifts, group=self.of_rows())
        products = hlo.transpose(products, "block line column")
        return hlo.gather(hlo.reshape(products, "block line", place=None), place=places)


@operator("GroupedMatmul")
def grouped_matmul(x: Stored, weight: Stored, sizes: Integers, out: Out) -> Array:
    """Each group of rows times its matrix"""
    return RowGroups.of_sizes(sizes, x).product(x, weight)


@operator("GroupedMatmulWeightList")
def grouped_matmul_of_list(x: Stored, weights: Tensors, sizes: Integers, out: Out) -> Array:
    """`GroupedMatmul`, with a list of matrices"""
    require(weights, "`weights` is empty")
    stacked = ops.stack([named(each, "inner column") for each in weights], "group")
    return grouped_matmul(x, stacked, sizes, out)


@operator("GroupedMatmulAdd")
def grouped_matmul_add(x: Stored, weight: Stored, y: Tensor, sizes: Integers, out: Out) -> Array:
    """`GroupedMatmul` plus y"""
    return shifted(grouped_matmul(x, weight, sizes, out), y)


def _scaled_product(x: Array, weight: Array, scale: Array, ends: Array) -> Array:
    groups = RowGroups.of_ends(ends, x)
    product = groups.product(x, weight)
    count, _, columns = shape_of(weight)
    scale = named(expanded(scale, [count, columns]), "group column")
    return scaled(product, hlo.gather(scale, group=groups.of_rows()))


@operator("QuantGroupedMatmulDequant")
def quantized_grouped_matmul(
    x: Stored, weight: Stored, scale: Tensor, ends: Integers, out: Out
) -> Array:
    """Each group of rows times its matrix, times its row of `scale` [G, N]"""
    return _scaled_product(x, weight, scale, ends)


@operator("QuantGroupedMatmulInplaceAdd")
def add_quantized_grouped_matmul(
    x: Stored, weight: Stored, scale: Tensor, ends: Integers, total: InOut
) -> Array:
    """Adds `QuantGroupedMatmulDequant` to `total`"""
    return shifted(_scaled_product(x, weight, scale, ends), total)


@operator("GroupedMatmulSwigluQuant")
def grouped_swiglu(x: Stored, weight: Stored, ends: Integers, out: Out, scales: Out) -> list[Array]:
    """`SwiGluQuant` of each group of rows times its matrix"""
    product = RowGroups.of_ends(ends, x).product(x, weight)
    return by_rows(swiglu(real(product), out), out, scales)


@operator("GroupedBiasAddGrad")
def group_sums(grad_out: Tensor, bounds: Tensor, grad_bias: Out) -> Array:
    """The sum of each group of rows. `bounds` is 0 and then the groups' ends"""
    require(type_of(bounds).is_integer, f"`bounds` holds integers, not {type_of(bounds)}")
    bounds, rows = hlo.convert(named(bounds, "group"), I64), named(grad_out, "row column")
    count = length(bounds, "group") - 1
    require(count > 0, "there must be a group")
    require_all(hlo.slice(bounds, group=0) == 0, "the first bound must be 0")
    groups = RowGroups.of_ends(hlo.slice(bounds, group=(1, count + 1)), rows)
    zeros = named(filled([count, length(rows, "column")], 0, type_of(rows)), "group column")
    return hlo.scatter(zeros, rows, "add", group=groups.of_rows())


@operator("GroupedMatMulAllReduce")
def grouped_matmul_all_reduce(
    x: Stored, weight: Stored, ends: Integers, comm: Group, out: Out
) -> Array:
    """The ranks' sum of each group of rows times its matrix. One matrix [K, N] serves all"""
    weight = expanded(weight, [*shape_of(ends), *shape_of(weight)]) if weight.ndim == 2 else weight
    return exchange(CollectiveKind.ALL_REDUCE, RowGroups.of_ends(ends, x).product(x, weight), comm)


@operator("GroupedMatMulAlltoAllv")
def grouped_matmul_all_to_all(
    x: Stored, weight: Stored, sizes: Integers, comm: Group, out: Out
) -> Array:
    """This rank's share of every rank's `GroupedMatmul`, joined"""
    return exchange(CollectiveKind.ALL_TO_ALL, grouped_matmul(x, weight, sizes, out), comm)


@operator("AlltoAllvGroupedMatMul")
def all_to_all_grouped_matmul(
    x: Tensor, weight: Stored, sizes: Integers, comm: Group, out: Out
) -> Array:
    """`GroupedMatmul` of this rank's share of every rank's x, joined"""
    received = exchange(CollectiveKind.ALL_TO_ALL, named(x, "row inner"), comm)
    return grouped_matmul(received, weight, sizes, out)


variant(
    "GroupedMatmulV2 GroupedMatmulV3 GroupedMatmulV4 GroupedMatmulV5 GroupedMatmulWeightNz",
    grouped_matmul,
)
variant("GroupedMatmulAddV2", grouped_matmul_add)
variant("QuantGroupedMatmulDequantWeightNZ", quantized_grouped_matmul)
variant(
    "GroupedMatmulSwigluQuantV2 GroupedMatmulSwigluQuantWeightNZ"
    " GroupedMatmulSwigluQuantWeightNzV2",
    grouped_swiglu,
)
variant("GroupedBiasAddGradV2", group_sums)
