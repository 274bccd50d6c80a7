"""Checks the properties on numbered shards of cases. The same numbers always give the same cases."""

import argparse
import collections
import faulthandler
import gc
import hashlib
import multiprocessing
import os
import tempfile
import time
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from generated import agreement, mutations, strictness, verdicts
from generated.recipes import Shard, smallest


class Property(NamedTuple):
    """Its module makes a case of a recipe, and of many cases a function that checks each."""

    module: ModuleType
    count: int  # cases in a shard
    steps: int
    shards: int  # in a whole run
    noun: str


# A whole run has 5,000 distinct verdicts, and as many programs that every back end can run.
PROPERTIES = {
    "verdicts": Property(verdicts, 250, 4, 24, "verdicts"),
    "agreement": Property(agreement, 100, 5, 70, "programs"),
    "strictness": Property(strictness, 50, 5, 20, "programs in strict math"),
    "mutations": Property(mutations, 1080, 4, 100, "damaged texts"),
}
_SHARD_SECONDS = 4 * 3600  # after which it counts as hung


def outcomes(name, number, count=None, steps=None):
    """The cases of a shard that pass, with what came of each. Then it raises the first failure."""
    module, usual_count, usual_steps, *_ = PROPERTIES[name]
    shard = Shard(number, count or usual_count, steps or usual_steps)
    recipes, failures = shard.recipes(), []
    for recipe, (case, outcome) in zip(recipes, list(_attempts(module, recipes)), strict=True):
        if isinstance(outcome, Exception):
            failures.append((recipe, case, outcome))
        else:
            yield case, outcome
    if failures:
        error = _shrunk(module, shard, *failures[0])
        for _, case, other in failures[1:]:
            error.add_note(f"also, not shrunk: {type(other).__name__}: {other}\n{case}")
        raise error


def _attempts(module, recipes):
    cases = [module.make(recipe) for recipe in recipes]
    with tempfile.TemporaryDirectory() as folder:
        check = module.checker(cases, Path(folder))
        for case in cases:
            try:
                yield case, check(case)
            except Exception as error:
                yield case, error


def _shrunk(module, shard, recipe, case, error):
    failures = {recipe: (case, error)}

    def fails(smaller):
        (failures[smaller],) = _attempts(module, [smaller])
        return type(failures[smaller][1]) is type(error)

    shortest, its_error = failures[smallest(recipe, fails)]
    its_error.add_note(f"in shard {shard.number} of {module.__name__}:\n{shortest}")
    return its_error


def _start_worker():
    gc.set_threshold(100_000)
    faulthandler.enable()
    faulthandler.dump_traceback_later(_SHARD_SECONDS, exit=True)
    # Most of WebGPU's time is Mesa's, which optimises each shader for its one small launch.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    os.environ.setdefault("LP_NATIVE_VECTOR_WIDTH", "128")
    os.environ.setdefault("MESA_SHADER_CACHE_DISABLE", "true")


def _run_shard(job):
    """What came of each case, by a digest of its text, and the report of a failure or None."""
    seen = {}
    with tempfile.TemporaryDirectory() as os.environ["CANCHO_GPU_CACHE"]:
        try:
            for case, outcome in outcomes(*job):
                seen[hashlib.sha256(ascii(case.text).encode()).digest()] = outcome
        except Exception:
            return seen, traceback.format_exc(limit=-4)
    return seen, None


def _run_apart(job):
    """Runs a shard in a process of its own, so that a crash ends no other."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker) as process:
        try:
            return process.submit(_run_shard, job).result()
        except BrokenExecutor:
            return {}, f"shard {job[1]} of {job[0]} crashed or hung"


def _cpu_seconds():
    return sum(os.times()[:4])


def _run_property(name, numbers, jobs, steps):
    """Prints its progress and then a tally. Returns the number of shards that failed."""
    seen, failed, start, used = {}, 0, time.monotonic(), _cpu_seconds()
    noun = PROPERTIES[name].noun
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(_run_apart, [(name, number, None, steps) for number in numbers])
        for number, (found, failure) in zip(numbers, results, strict=True):
            seen |= found
            if failure:
                failed += 1
                print(failure)
            cost = f"{time.monotonic() - start:.0f} s, {_cpu_seconds() - used:.0f} s of CPU"
            print(f"{name}: shard {number}, {len(seen):,} {noun} so far, {cost}", flush=True)
    print(f"{name}: {len(seen):,} distinct {noun} passed; {failed} of {len(numbers)} shards failed")
    for outcome, count in collections.Counter(seen.values()).most_common():
        print(f"{count:9,} {outcome}", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PROPERTIES, action="append")
    parser.add_argument("--shards", nargs=2, type=int, metavar=("FIRST", "END"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to run at once")
    parser.add_argument("--steps", type=int, help="the most top-level statements of a case")
    options, failed = parser.parse_args(), 0
    for name in options.only or PROPERTIES:
        numbers = range(*options.shards or [PROPERTIES[name].shards])
        failed += _run_property(name, numbers, options.jobs, options.steps)
    raise SystemExit(f"{failed} shards failed" if failed else 0)


if __name__ == "__main__":
    main()
