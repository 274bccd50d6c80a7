"""The bytes and operations that a profile gives a launch, against counts made by formula."""

import numpy as np
from support.tools import refused, specialize

from cancho_gpu.ir.index import Var
from cancho_gpu.ir.packed import PACKED
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.ir.types import F16, F32
from cancho_gpu.models.library import template
from cancho_gpu.runtime.devices.registry import open_device
from cancho_gpu.runtime.plans import Launch, PlanSpec
from cancho_gpu.runtime.profiling.work import count, picked_from


def work_of(name, constants, tiles, **given):
    kernel = template(name)
    function = kernel.function(kernel.constants(constants), TARGETS["cpu"], tiles)
    contents = {t: np.array(given[t.name], np.int32) for t in picked_from(function)}
    return count(function, {var: given[var.name] for var in function.dyn}, contents)


def test_packed_weights_count_once_as_stored_and_padding_not_at_all():
    for tiles in ({"bm": 128, "bn": 64}, {"bm": 2, "bn": 32}):
        work = work_of("linear_add", {"n": 100, "k": 256, "W": "q4_k"}, tiles, rows=5)
        assert work.bytes == 100 * 144 + 4 * (5 * 256 + 100 + 2 * 5 * 100)
        assert work.operations[PACKED["q4_k"]] == 2 * 5 * 100 * 256
    assert work_of("linear_add", {"n": 100, "k": 256, "W": "f16"}, tiles, rows=0).bytes == 0


def test_only_the_experts_that_have_rows_count():
    constants = {"experts": 50, "n": 64, "k": 32, "W": "f16", "X": "f32"}
    routes = {
        "pairs": 9,
        "groups": 4,
        "expert_ids": [3, 7, 40, 41],
        "group_starts": [0, 1, 7, 9, 9],
    }
    work = work_of("expert_linear", constants, {"bm": 4, "bn": 32}, **routes)
    assert work.bytes == 3 * 64 * 32 * 2 + 4 * (9 * 32 + 9 * 64 + 4 + 5)
    assert work.operations == {F16: 2 * 9 * 64 * 32}


def test_only_the_pages_that_are_visited_count():
    def attention(past, window):
        constants = {"kv_heads": 1, "group": 2, "d": 16, "layers": 3, "page": 64, "KV": "f16"}
        sizes = {
            "tokens": 1,
            "blocks": 1,
            "sequences": 1,
            "table_width": 8,
            "pages": 99,
            "layer": 1,
        }
        picks = {
            "block_starts": [0, 1],
            "block_past_lens": [past],
            "block_seq_ids": [0],
            "page_tables": [range(8)],
        }
        constants |= {"scale": 1, "window": window, "Y": "f32"}
        return work_of("attention", constants, {"bq": 16}, **sizes, **picks)

    page, others = 64 * 16 * 2, 2 * 2 * 16 * 4 + 4 * 4
    assert attention(191, 1000).bytes == 3 * (2 * page + 4) + others
    assert attention(159, 10).bytes == page + page // 2 + 4 + others
    assert set(attention(159, 10).operations) == {F32}


def test_a_trace_has_each_launch_in_order_and_changes_nothing():
    kernel = specialize(
        "algo k dyn n inout y: f32[n] { grid i over n store load y[i ; 1] + 1 -> y[i] }"
    )
    device, size = open_device("cpu", 2), Var("n")
    y = device.zeros(F32, 1000)
    launches = [Launch(kernel._function(device.target), [y], {"n": n}) for n in (size, 0, size)]
    plan = PlanSpec([size], launches).load(device, "exact")
    intervals = np.full((3, 2, 2), -1)
    plan.trace([1000], intervals)
    first, empty, last = (launch[launch > 0] for launch in intervals)
    assert first.max() <= last.min() and not empty.size and intervals.min() == 0
    seen = intervals.copy()
    plan.run([1000])
    y.buffer.read(0, values := np.empty(1000, np.float32))
    assert (values == 4).all() and (seen == intervals).all()
    refused("usage", plan.trace, [1000], np.zeros((3, 1, 2), np.int64))


def test_a_loop_of_billions_of_turns_is_counted_from_a_sample():
    text = """algo pairs dyn n in x: f32[n] out y: f32[n] {
      grid i over n
      let sum = zeros f32[1]
      store for j in 0 .. i with sum { yield sum + load x[j ; 1] } -> y[i]
    }"""
    function, n = specialize(text)._function(TARGETS["cpu"]), 100_000
    work = count(function, {function.dyn[0]: n}, {})
    assert work.is_estimate
    assert work.bytes == 2 * 4 * n
    assert abs(work.operations[F32] / (n * (n - 1) / 2) - 1) < 1e-3
