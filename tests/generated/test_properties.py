"""A few cases of each property. `make fuzz` runs many more."""

from collections import Counter

import pytest
from support.backends import EMULATORS, GPUS

import cancho_gpu as cg
from generated import mutations, strictness
from generated.fuzz import outcomes


def tally(name, number, count):
    return Counter(outcome for _, outcome in outcomes(name, number, count))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(("shard", "count"), [(0, 9), (2, 3), long(0, 40), long(1, 40)])
def test_every_back_end_gives_the_interpreters_result(shard, count):
    everywhere = ["cpu", *EMULATORS, *(name for name in GPUS if name == "webgpu")]
    assert tally("agreement", shard, count)[f"agreed on {', '.join(everywhere)}"] >= count * 2 / 3


@pytest.mark.parametrize(("shard", "count"), [(0, 2), long(1, 30)])
def test_every_back_end_gives_the_same_bits_in_strict_math(shard, count):
    everywhere = ["cpu", *EMULATORS, *strictness.OTHERS]
    assert tally("strictness", shard, count)[f"agreed on {', '.join(everywhere)}"] >= count * 2 / 3


def test_bounds_and_races_are_those_that_brute_force_finds():
    found = tally("verdicts", 0, 250)
    assert min(found["safe"], found["bounds"], found["race"]) >= 25


@pytest.mark.parametrize("count", [300, long(600)])
def test_damaged_text_is_refused_or_compiled(count):
    found = tally("mutations", 0, count)
    assert min(found["emitted"], found["refused: syntax"]) >= count / 10
    assert len(found) >= 10


def test_the_texts_to_damage_are_sound():
    for text, constants in mutations.originals():
        cg.parse(text).specialize(**constants)
