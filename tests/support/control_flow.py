"""An array program with a scan, a branch, a loop and a scatter, as the stored formats hold it."""

import numpy as np

import cancho_gpu as cg
from cancho_gpu import hlo


@cg.jit(counts="bin", numbers="t?", donate="counts")
def tally(counts, numbers):
    """Counts positive numbers by the steps in which Collatz's rule takes them to 1."""

    def turn(state):
        return hlo.select((state[0] & 1) == 1, state[0] * 3 + 1, state[0] / 2), state[1] + 1

    def step(counts, n):
        steps = hlo.cond(
            n > 0, lambda: hlo.while_loop(lambda s: s[0] != 1, turn, (n, 0))[1], lambda: -1
        )
        return hlo.scatter(counts, 1, "add", bin=steps), steps

    return hlo.scan(step, counts, numbers)


NUMBERS = np.array([1, 0, 6, 27, 3, -4, 6], np.int32)
STEPS = [0, -1, 8, 111, 7, -1, 8]  # OEIS A006577
COUNTS = [1, 0, 0, 0, 0, 0, 0, 1, 2, 0]


def recorded_tally():
    return tally.record(np.zeros(10, np.int32), NUMBERS)


def assert_bundle_tallies(bundle):
    counts, steps = np.zeros(10, np.int32), np.zeros(7, np.int32)
    bundle.run("tally", [counts, NUMBERS, steps], 7)
    assert (counts.tolist(), steps.tolist()) == (COUNTS, STEPS)
