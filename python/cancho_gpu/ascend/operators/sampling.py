"""Random numbers, dropout and the sampling of tokens.

A draw depends only on `seed` and the output's shape and type. The generator is `cg.random`'s, so
the numbers are not those of another library. A tensor that is a parameter broadcasts to `out`.
"""

from __future__ import annotations

import math

import ml_dtypes

from cancho_gpu import hlo, ops, random
from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.effects import require_all
from cancho_gpu.ascend.failures import require
from cancho_gpu.ascend.kinds import Double, InOut, Integer, Ints, Out, OutputSpec, Tensor
from cancho_gpu.ascend.positional import (
    expanded,
    length,
    named,
    numbered_axes,
    promoted,
    shape_of,
    type_of,
)
from cancho_gpu.ascend.table import elementwise, operator
from cancho_gpu.ascend.variants import variant
from cancho_gpu.diagnostics import listed
from cancho_gpu.ir.types import F32, I64, DType
from cancho_gpu.ops.precision import real, widened


def _lengths(out: OutputSpec) -> dict[str, int]:
    return dict(zip(numbered_axes(len(out.shape)), out.shape, strict=True))


def _drawn_type(out: OutputSpec) -> DType:
    return out.dtype.compute if out.dtype.is_float else F32


def _spread(out: OutputSpec, *parameters: Array) -> list[Array]:
    """Parameters in the type that is drawn. Those that are tensors get the output's shape."""
    converted = [hlo.convert(x, _drawn_type(out)) for x in parameters]
    return [expanded(x, out.shape) if x.axes else x for x in converted]


def _unit(seed: Array, out: OutputSpec) -> Array:
    return random.uniform(random.key(seed), _drawn_type(out), **_lengths(out))


def _require_probability(p: Array, name: str = "p") -> None:
    require_all((p >= 0) & (p <= 1), f"`{name}` must be from 0 to 1")


@operator("Uniform")
def uniform(out: Out, low: Double, high: Double, seed: Integer) -> Array:
    """Uniform, from `low` to below `high`"""
    low, high = _spread(out, low, high)
    require_all((low <= high) & hlo.is_finite(high - low), "`low` to `high` is no finite range")
    return random.uniform(random.key(seed), out.dtype, low, high, **_lengths(out))


variant("InplaceUniform", uniform)
variant("InplaceUniformTensor", uniform, low=Tensor, high=Tensor)


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """The ends of the range in which a type holds every whole number, within that of i64."""
    if dtype.is_float:
        most = 2 ** (ml_dtypes.finfo(dtype.numpy).nmant + 1)  # type: ignore[no-untyped-call]
        return -most, most
    return int(dtype.lowest), int(min(dtype.highest, I64.highest))


@operator("RandInt")
def randint(low: Integer, high: Integer, seed: Integer, out: Out) -> Array:
    """Uniform integers, from `low` to below `high`"""
    least, most = _whole_numbers(out.dtype)
    low, high = (expanded(hlo.convert(x, I64), out.shape if x.axes else ()) for x in (low, high))
    require_all(low < high, "`low` must be below `high`")
    require_all((low >= least) & (high - 1 <= most), f"{out.dtype} cannot hold the whole range")
    return random.randint(random.key(seed), low, high, I64, **_lengths(out))


variant("InplaceRandom", randint, "out low high seed")
variant("InplaceRandomTensor", randint, "out low high seed", low=Tensor, high=Tensor)


@operator("Randperm")
def randperm(n: int, seed: Integer, out: Out) -> Array:
    """The integers from 0 to below `n`, in any order"""
    require(n >= 0, f"there is no order of {n} integers")
    require(n - 1 <= _whole_numbers(out.dtype)[1], f"{out.dtype} cannot hold {n - 1}")
    return random.permutation(random.key(seed), place=n)


@operator("Normal")
def normal(out: Out, mean: Double, std: Double, seed: Integer) -> Array:
    """The normal distribution"""
    require_all(std >= 0, "`std` must not be negative")
    mean, std = _spread(out, mean, std)
    return random.normal(random.key(seed), _drawn_type(out), **_lengths(out)) * std + mean


variant("InplaceNormal", normal)
variant("InplaceNormalTensor", normal, mean=Tensor, std=Tensor)
variant("NormalFloatFloat", normal, "mean std seed out")
variant("NormalFloatTensor", normal, "mean std seed out", std=Tensor)
variant("NormalTensorFloat", normal, "mean std seed out", mean=Tensor)
variant("NormalTensorTensor", normal, "mean std seed out", mean=Tensor, std=Tensor)


@operator("LogNormal")
def log_normal(out: Out, mean: Double, std: Double, seed: Integer) -> Array:
    """The exponential of `Normal`"""
    return hlo.exponential(normal(out, mean, std, seed))


@operator("Exponential")
def exponential(out: Out, rate: Double, seed: Integer) -> Array:
    """The exponential distribution, whose mean is `1 / rate`"""
    require_all(rate > 0, "`rate` must be positive")
    return -hlo.log_plus_one(-_unit(seed, out)) / _spread(out, rate)[0]


@operator("Geometric")
def geometric(out: Out, p: Double, seed: Integer) -> Array:
    """The number of trials up to and with the first success"""
    require_all((p > 0) & (p <= 1), "`p` must be above 0, and at most 1")
    failures = hlo.log_plus_one(-_unit(seed, out)) / hlo.log_plus_one(-_spread(out, p)[0])
    return hlo.convert(hlo.floor(failures) + 1, out.dtype)


@operator("Cauchy")
def cauchy(out: Out, median: Double, scale: Double, seed: Integer) -> Array:
    """The Cauchy distribution"""
    require_all(scale > 0, "`scale` must be positive")
    median, scale = _spread(out, median, scale)
    return hlo.tan((_unit(seed, out) - 0.5) * math.pi) * scale + median


@operator("Poisson")
def poisson(out: Out, rate: Double, seed: Integer) -> Array:
    """The Poisson distribution"""
    require_all((rate >= 0) & (rate <= 1e9), "`rate` must be from 0 to 1e9")
    return random.poisson(random.key(seed), rate, **_lengths(out))


def _concentrations(alpha: Array) -> Array:
    require_all((alpha > 0) & hlo.is_finite(real(alpha)), "`alpha` must be positive and finite")
    return real(alpha)


@operator("SampleGamma")
def gamma(alpha: Tensor, scale: Double, seed: Integer, out: Out) -> Array:
    """The gamma distribution, whose mean is `alpha * scale`"""
    require_all(scale > 0, "`scale` must be positive")
    alpha, scale = _spread(out, _concentrations(alpha), scale)
    return random.gamma(random.key(seed), alpha, **_lengths(out)) * scale


@operator("SampleDirichlet")
def dirichlet(alpha: Tensor, seed: Integer, out: Out) -> Array:
    """The Dirichlet distribution along the last dimension"""
    alpha = named(expanded(_concentrations(alpha), out.shape), "... share")
    return random.dirichlet(random.key(seed), alpha, "share")


@operator("Bernoulli")
def bernoulli(out: Out, p: Double, seed: Integer) -> Array:
    """1 with probability `p`, or else 0"""
    _require_probability(p)
    return random.bernoulli(random.key(seed), _spread(out, p)[0], **_lengths(out))


variant("InplaceBernoulli", bernoulli)
variant("BernoulliTensor InplaceBernoulliTensor", bernoulli, p=Tensor)


@operator("Multinomial")
def multinomial(weights: Tensor, samples: int, seed: Integer, out: Out) -> Array:
    """`torch.multinomial`, with replacement"""
    require(samples >= 0, f"there cannot be {samples} samples")
    weights = named(real(weights), "... choice")
    # A parallel sum may rise by a rounding at a weight of 0, which must never be chosen.
    edges = ops.cummax(hlo.select(weights > 0, ops.cumsum(weights, "choice"), 0), "choice")
    total = ops.max(edges, "choice")
    require_all(weights >= 0, "a weight is negative or NaN")
    require_all((total > 0) & hlo.is_finite(total), "a row's sum is not positive and finite")
    rows = {axis: length(total, axis) for axis in total.axes}
    points = random.uniform(random.key(seed), type_of(total), 0, total, **rows, sample=samples)
    return ops.searchsorted(edges, points, "choice", "right")


@operator("MultinomialTensor")
def multinomial_of_tensor(weights: Tensor, samples: Tensor, seed: Integer, out: Out) -> Array:
    """`Multinomial`. `samples` must hold the last length of `out`"""
    count = out.shape[-1] if out.shape else 1
    require_all(samples == count, f"`samples` must be {count}, as `out` has room for")
    return multinomial(weights, count, seed, out)


@operator("DropoutGenMask")
def dropout_mask(shape: Ints, p: Double, seed: Integer, mask: Out) -> Array:
    """An element for each of `shape`: 0 with probability `p`, or else 1"""
    is_fit = math.prod(shape) == math.prod(mask.shape)
    require(is_fit, f"`mask` needs an element for each of the shape {listed(shape)}")
    return ~bernoulli(mask, p, seed)


variant("DropoutGenMaskV2", dropout_mask)


@operator("DropoutGenMaskV2Tensor")
def dropout_mask_like(x: Tensor, p: Double, seed: Integer, mask: Out) -> Array:
    """`DropoutGenMask`, for the shape of x"""
    return dropout_mask(shape_of(x), p, seed, mask)


@elementwise("DropoutDoMask", floats=True)
def apply_dropout_mask(x: Tensor, mask: Tensor, p: Double, out: Out) -> Array:
    """`x / (1 - p)` where `mask` is not 0, and 0 elsewhere"""
    _require_probability(p)
    return hlo.select((mask != 0) & (p < 1), x / (1 - p), 0)


variant("DropoutBackward", apply_dropout_mask)


@operator("Dropout")
def dropout(x: Tensor, p: Double, seed: Integer, out: Out, mask: Out | None) -> list[Array]:
    """`DropoutGenMask` and `DropoutDoMask`"""
    x, p = promoted(widened(x), p)
    is_kept = dropout_mask_like(x, p, seed, OutputSpec(type_of(x), shape_of(x)))
    return [apply_dropout_mask(x, hlo.convert(is_kept, type_of(x)), p, out), is_kept]


variant("DropoutV3", dropout)


@operator("RReluWithNoise")
def rrelu(
    x: Tensor, noise: Out | None, low: Double, high: Double, training: bool, seed: Integer, out: Out
) -> list[Array]:
    """`torch.nn.functional.rrelu`. `noise` gets what each element was multiplied by"""
    x, low, high = promoted(widened(x), low, high)
    drawn = uniform(OutputSpec(type_of(x), shape_of(x)), low, high, seed)
    slopes = hlo.select(x > 0, 1, drawn if training else (low + high) / 2)
    return [slopes, x * slopes]


@operator("InplaceRReluWithNoise")
def rrelu_in_place(
    x: InOut, noise: Out | None, low: Double, high: Double, training: bool, seed: Integer
) -> list[Array]:
    """`RReluWithNoise`, written over `x`"""
    return rrelu(x, noise, low, high, training, seed, OutputSpec(type_of(x), shape_of(x)))[::-1]


def _likeliest(logits: Array, top_k: int, top_p: Array) -> tuple[Array, Array]:
    """The `top_k` greatest logits, with -inf for those beyond `top_p`, and their tokens."""
    _require_probability(top_p, "top_p")
    vocabulary = length(logits, "token")
    require(vocabulary > 0, "`logits` has no token")
    count = min(top_k, vocabulary) if top_k > 0 else vocabulary
    best, tokens = (named(each, "... rank") for each in ops.top_k(logits, "token", count))
    before = hlo.pad(ops.cumsum(ops.softmax(best, "rank"), "rank"), 0, rank=(1, -1))
    is_cut = (before >= hlo.convert(top_p, type_of(best))) & (top_p < 1)
    return hlo.select(is_cut & (hlo.iota(rank=count) > 0), -math.inf, best), tokens


@operator("ApplyTopKTopP")
def top_k_top_p(logits: Tensor, top_k: int, top_p: Double, out: Out) -> Array:
    """Keeps the `top_k` greatest of each row, or all unless it is positive, and then the fewest of
    those whose softmax sums to `top_p`. The others become -inf"""
    logits = named(widened(logits), "... token")
    best, tokens = _likeliest(logits, top_k, top_p)
    return hlo.scatter(ops.full_like(logits, -math.inf), best, token=tokens)


@operator("TopKTopPSample")
def sample_token(logits: Tensor, top_k: int, top_p: Double, seed: Integer, out: Out) -> Array:
    """A token for each row, drawn by the softmax of `ApplyTopKTopP`"""
    best, tokens = _likeliest(named(widened(logits), "... token"), top_k, top_p)
    return hlo.gather(tokens, rank=random.categorical(random.key(seed), best, "rank"))


variant("TopKTopPSampleV2", sample_token)
