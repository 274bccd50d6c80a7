"""Random numbers, held to SciPy's distributions by the Kolmogorov-Smirnov test."""

import numpy as np
import torch
from scipy import stats

from ascend.oracles import assert_close, booleans, case, uniform

DRAWS = (50, 80)
WIDE = (torch.float32, torch.float16)


def assert_drawn_from(x, distribution):
    """Each element's place in its distribution is even on [0, 1]. A whole number's is spread at
    random over the step that the distribution takes there."""
    x = x.double().numpy()
    places = distribution.cdf(x)
    if hasattr(distribution, "pmf"):
        assert (distribution.pmf(x) > 0).all()
        places = places - distribution.pmf(x) * np.random.default_rng(0).random(x.shape)
    assert stats.kstest(places.ravel(), "uniform").pvalue > 1e-4


def drawn(name, distribution, dtype=torch.float64, written="out", **arguments):
    """A case whose output follows the distribution that is made from its other arguments."""

    def judge(found, _, values):
        given = (np.asarray(values[key]) for key in arguments)
        assert_drawn_from(found[written], distribution(*given))

    case(
        name, lambda: torch.empty(DRAWS, dtype=dtype), judge=judge, dtypes=WIDE, seed=7, **arguments
    )


def each_column(low, high):
    return uniform(low, high, DRAWS[1:])


def between(low, high):
    return stats.uniform(low, high - low)


drawn("Uniform", between, low=-2.0, high=3.0)
drawn("InplaceUniformTensor", between, low=each_column(-2, 0), high=each_column(1, 3))
drawn("RandInt", stats.randint, torch.int64, low=-3, high=9)
drawn("RandInt", stats.randint, low=2, high=5)
drawn("Normal", stats.norm, mean=1.0, std=2.0)
drawn("NormalTensorTensor", stats.norm, mean=each_column(-9, 9), std=uniform(1, 3, DRAWS))
drawn("LogNormal", lambda mean, std: stats.lognorm(std, scale=np.exp(mean)), mean=1.0, std=0.5)
drawn("Exponential", lambda rate: stats.expon(scale=1 / rate), rate=2.5)
drawn("Geometric", stats.geom, p=0.25)
drawn("Geometric", stats.geom, torch.int32, p=1.0)
drawn("Cauchy", stats.cauchy, median=1.0, scale=2.0)
for rate in (3.5, 40.25):
    drawn("Poisson", stats.poisson, torch.int32, rate=rate)
drawn(
    "SampleGamma",
    lambda alpha, scale: stats.gamma(alpha, scale=scale),
    alpha=each_column(0.5, 4),
    scale=2.0,
)
drawn("Bernoulli", stats.bernoulli, p=0.25)
drawn("BernoulliTensor", stats.bernoulli, torch.bool, p=each_column(0, 1))
drawn(
    "DropoutGenMask",
    lambda _, p: stats.bernoulli(1 - p),
    torch.uint8,
    "mask",
    shape=list(DRAWS),
    p=0.25,
)
drawn(
    "DropoutGenMaskV2Tensor",
    lambda _, p: stats.bernoulli(1 - p),
    torch.bool,
    "mask",
    x=DRAWS,
    p=0.25,
)


def judge_shares(found, _, values):
    alpha = values["alpha"].numpy()
    assert_close(found["out"].sum(-1), torch.ones(2000))
    for share, own in zip(found["out"].T, alpha, strict=True):
        assert_drawn_from(share, stats.beta(own, alpha.sum() - own))


case(
    "SampleDirichlet",
    lambda: torch.empty(2000, 3),
    judge=judge_shares,
    dtypes=(torch.float32,),
    alpha=torch.tensor([0.5, 1, 3]),
    seed=7,
)


def judge_order(found, expected, _):
    assert_close(found["out"].sort().values, expected["out"])
    assert stats.spearmanr(found["out"], expected["out"]).pvalue > 1e-4


case("Randperm", lambda n: torch.arange(n), judge=judge_order, n=100, seed=7)


def by_weights(weights):
    return stats.rv_discrete(values=(range(len(weights)), (weights / weights.sum()).numpy()))


def judge_choices(found, _, values):
    for row, weights in zip(found["out"], values["weights"], strict=True):
        assert_drawn_from(row, by_weights(weights))


for name, samples in (("Multinomial", 2000), ("MultinomialTensor", torch.tensor([2000]))):
    case(
        name,
        lambda: torch.empty(2, 2000).long(),
        judge=judge_choices,
        weights=torch.tensor([[0, 1, 0, 3, 2], [4, 0.5, 1, 1, 0]]).double(),
        samples=samples,
        seed=7,
    )


def masked(x, mask, p):
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - p))


def judge_dropout(found, _, values):
    assert_drawn_from(found["mask"], stats.bernoulli(1 - values["p"]))
    assert_close(found["out"], masked(values["x"], found["mask"], values["p"]))


case("DropoutDoMask", masked, mask=booleans(), p=0.25)
case("Dropout", lambda x: (x, x.bool()), judge=judge_dropout, x=DRAWS, p=0.25, seed=7)


def rrelu(x, low, high):
    out = torch.nn.functional.rrelu(x, low, high)
    return out / x, out


def judge_slopes(found, _, values):
    x, noise = values["x"], found["noise"]
    assert (noise[x > 0] == 1).all()
    assert_drawn_from(noise[x <= 0], between(values["low"], values["high"]))
    assert_close(found.get("out", found["x"]), x * noise)


for name, oracle in (
    ("RReluWithNoise", rrelu),
    ("InplaceRReluWithNoise", lambda x, low, high: rrelu(x, low, high)[::-1]),
):
    slopes = {"low": 0.125, "high": 0.5, "seed": 7}
    case(
        name, oracle, judge=judge_slopes, dtypes=(torch.float32,), x=DRAWS, training=True, **slopes
    )
    case(name, oracle, training=False, **slopes)


def likeliest(logits, top_k, top_p):
    """Cuts from the unlikely end, while what is cut sums to at most `1 - top_p`."""
    if top_k > 0:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    rising, order = logits.sort()
    is_cut = rising.softmax(-1).cumsum(-1) <= 1 - top_p
    return logits.masked_fill(is_cut.scatter(-1, order, is_cut), -torch.inf)


def judge_tokens(found, _, values):
    logits = likeliest(values["logits"][0], values["top_k"], values["top_p"])
    assert_drawn_from(found["out"], by_weights(logits.softmax(-1)))


def distinct_logits(draw):
    return draw.permutation(36).reshape(3, 12).double() / 16


for top_k, top_p in ((5, 0.7), (0, 0.5), (3, 1.0)):
    case("ApplyTopKTopP", likeliest, logits=distinct_logits, top_k=top_k, top_p=top_p)
case(
    "TopKTopPSample",
    lambda: torch.empty(2000).long(),
    judge=judge_tokens,
    logits=lambda draw: distinct_logits(draw)[0].repeat(2000, 1),
    top_k=6,
    top_p=0.8,
    seed=7,
)
