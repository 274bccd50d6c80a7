"""Windows, edges, picks and rearrangements."""

import math

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, f32, f64, i32, normal
from support.tools import ROOT


def test_a_row_peak_for_any_size(backend):
    run = backend((ROOT / "examples/row_peak.chx").read_text())
    for rows, n in [(0, 5), (1, 1), (3, 255), (2, 256), (5, 1000)]:
        x = -np.abs(normal(rows, n))
        assert_same(run(x), x.max(1))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "i8"])
def test_ragged_loads_on_every_side(backend, dtype):
    outside, result = (-7, "i8") if dtype == "i8" else (0.1, "f32")
    run = backend(f"""algo edges dyn r, c, top, left, limit in x: {dtype}[r, c]
        out y: {result}[6, 40] out z: {result}[6, 40] out t: {result}[40, 6] {{
        store load x[top - 3, left - 20 ; 6, 40] else {outside} -> y
        store load x[top - 3, left - 20 ; 6, 40] upto [r, limit] else 0 -> z
        store transpose(load x[top - 3, left - 20 ; 6, 40] else {outside}) -> t }}""")
    for r, c, top, left, limit in [
        (4, 21, 2, 17, 9),
        (9, 64, 3, 20, 99),
        (9, 64, 9, 52, 33),
        (0, 3, 0, 0, 0),
        (5, 5, 2**31 - 1, 2**31 - 1, 4),
    ]:
        x = (normal(r, c) * 9).astype(normal(1, dtype=dtype).dtype)
        rows, columns = np.indices((6, 40)) + np.array([top - 3, left - 20])[:, None, None]
        inside = (rows >= 0) & (rows < r) & (columns >= 0) & (columns < c)
        expected = np.full((6, 40), outside, np.float32)
        expected[inside] = x[rows[inside], columns[inside]]
        y, z, t = run(x, top=top, left=left, limit=limit)
        assert_same(y, expected)
        assert_same(t, expected.T)
        assert_same(z, np.where(inside & (columns < limit), expected, 0))


def test_clipped_stores_leave_the_rest_alone(backend):
    run = backend("""algo clipped dyn r, c, left, rows inout y: f32[r, c] inout z: f16[r, c] {
        store iota(f32[8, 32], 1) -> y[-1, left - 5] upto [rows, c] clip
        store cast(f16, iota(f32[8, 1], 0)) -> z[-1, left - 5] clip }""")
    for r, c, left, rows in [(5, 20, 0, 9), (12, 64, 13, 3), (12, 37, 9, 0), (3, 3, 99, 3)]:
        y, z = run(
            np.full((r, c), -1, np.float32), np.full((r, c), -1, np.float16), left=left, rows=rows
        )
        down, across = np.indices((r, c)) + np.array([1, 5 - left])[:, None, None]
        assert_same(
            y, np.where((down < min(8, rows + 1)) & (across >= 0) & (across < 32), across, -1)
        )
        assert_same(z, np.where((down < 8) & (across == 0), down, -1))


def test_a_three_axis_grid_and_lower_rank_windows(backend):
    run = backend("""algo axes dyn n in x: f32[2, n, 4, 3, 5] out y: f32[4, n, 2, 3, 5] {
        grid a over 2, b over n, c over 4
        store load x[a, b, c, 0, 0 ; 3, 5] -> y[c, b, a, 0, 0] }""")
    x = normal(2, 3, 4, 3, 5)
    assert_same(run(x), x.transpose(2, 1, 0, 3, 4))


def test_picks_truncate_and_clamp(backend):
    run = backend("""algo picks dyn n require n >= 1 in f: f32[2, 4] in w: i32[4, 2] in table: f32[n, 3] out y: f32[2, 8, 3] {
        grid i over 8
        pick a under n from f[i]
        store load table[a, 0 ; 1, 3] -> y[0, i, 0]
        for once in 0 .. 1 {
          pick b under n from w[div(i, 2), mod(i, 2)]
          store load table[b, 0 ; 1, 3] -> y[1, i, 0]
        } }""")
    table = normal(5, 3)
    y = run(
        f32([[2.9, -3, math.nan, 1e30], [4, 5, -math.inf, 0.5]]),
        i32([[2, -3], [0, 2**31 - 1], [4, 5], [-(2**31), 0]]),
        table,
    )
    assert_same(y, [table[[2, 0, 0, 4, 4, 4, 0, 0]]] * 2)


def test_a_value_read_in_an_offset_is_clamped_once_for_all_instances(backend):
    run = backend("""algo shifted in at: i32[1] in x: f32[20] out y: f32[6] out z: f32[6] {
        grid i over 3
        store load x[at[0] + i * 2 ; 2] -> y[i * 2]
        store load x[15 - at[0] * 3 + i * 2 ; 2] -> z[i * 2] }""")
    x = f32(range(20))
    for at, forwards, backwards in [(3, 3, 6), (14, 14, 0), (99, 14, 0), (-5, 0, 12)]:
        y, z = run(i32([at]), x)
        assert_same(y, x[forwards : forwards + 6])
        assert_same(z, x[backwards : backwards + 6])


def test_gather_clamps_its_rows(backend):
    run = backend("""algo rows in a: f32[4, 21] in b: f32[4, 1] in ix: f32[1, 6] out y: f32[6, 21] out z: f32[6, 1] {
        store gather (load a * 2) load ix -> y
        store gather load b load ix -> z }""")
    a, b = normal(4, 21), normal(4, 1)
    y, z = run(a, b, f32([[1.9, -1, 7, math.nan, 3, 2]]))
    assert_same(y, 2 * a[[1, 0, 3, 0, 3, 2]])
    assert_same(z, b[[1, 0, 3, 0, 3, 2]])


def test_gather_of_wide_rows(backend):
    run = backend(
        "algo rows in a: f32[16, 64] in ix: f32[1, 8] out y: f32[8, 64] { store gather load a load ix -> y }"
    )
    rows = [15, 0, 3, 3, 9, 1, 14, 2]
    assert_same(run(normal(16, 64), f32([rows])), normal(16, 64)[rows])


def test_rearranging_computed_tiles(backend):
    run = backend("""algo moves in x: f32[6, 35]
        out t: f32[35, 6] out r: f32[3, 7, 10] out s: f32[3, 2, 17] out wide: f32[6, 37] out tall: f32[12, 35] {
        let a = cumsum(load x)
        store transpose(&a) -> t
        store reshape(&a, [3, 7, 10]) -> r
        for j in 0 .. 3 { store slice(&a, [j + 1, j * 9 ; 2, 17]) -> s[j, 0, 0] }
        store concat(reshape(rowmax &a, [6, 1]), concat(&a, iota(f32[6, 1], 0), 1), 1) -> wide
        store concat(load x, a, 0) -> tall }""")
    x = np.round(normal(6, 35) * 9)
    a = x.cumsum(1)
    t, r, s, wide, tall = run(x)
    assert_same(t, a.T)
    assert_same(r, a.reshape(3, 7, 10))
    assert_same(s, [a[j + 1 : j + 3, j * 9 : j * 9 + 17] for j in range(3)])
    assert_same(wide, np.column_stack([a.max(1), a, range(6)]))
    assert_same(tall, np.concatenate([x, a]))


def test_a_tile_keeps_its_values_when_its_tensor_is_stored_to(backend):
    run = backend("""algo hazards inout a: f32[300] inout b: f32[24, 24] out c: f32[300] {
        let before = load a * 1
        store load a[0 ; 299] -> a[1]
        store load a + 1 -> a
        store before + load a[0 ; 1] -> c
        store transpose(load b) -> b
        let first = load b[0, 0 ; 1, 24]
        for j in 0 .. 24 { store load b[j, 0 ; 1, 24] + &first -> b[j, 0] }
        drop first }""")
    a, b = normal(300), normal(24, 24)
    found = run(a.copy(), b.copy())
    assert_same(found[0], np.concatenate([a[:1], a[:-1]]) + 1)
    assert_same(found[1], b.T + b.T[0])
    assert_same(found[2], a + (a[0] + 1))


def test_chunk_gives_each_instance_its_own_columns(backend):
    run = backend("""algo chunked in x: f32[3, 64] in w: f32[1, 64] out y: f32[3, 64] {
        let t = load x
        store (t - rowsum &t) * load w -> y }
        schedule chunked for nvidia-ada { threads 32, chunk 16 }""")
    x, w = normal(3, 64), normal(1, 64)
    pieces = f64(x).reshape(3, 4, 16)
    assert_close(run(x, w), (pieces - pieces.sum(2, keepdims=True)).reshape(3, 64) * w)


def test_tiles_too_large_for_registers_or_shared_memory(backend):
    run = backend("""algo large in x: f32[2, 300, 520] out y: f32[2, 520, 300] {
        grid i over 2
        store transpose(cumsum(load x[i, 0, 0 ; 300, 520])) -> y[i, 0, 0] }
        schedule large for nvidia-ada { threads 96 }
        schedule large for apple-m-series { threads 96 }""")
    x = np.round(normal(2, 300, 520))
    assert_same(run(x), x.cumsum(2).transpose(0, 2, 1))


@pytest.mark.not_on("neon", "webgpu", "wasm")  # arrays go through a pipe; no buffer is that large
@pytest.mark.one_gpu
def test_offsets_past_two_to_the_31(backend):
    run = backend("""algo far dyn n require n >= 1 in x: i8[65537, 32768] in same: i8[n, 32768] out y: i8[2, 2, 32768] {
        grid i over 2
        store load x[i * 65536, 0 ; 1, 32768] -> y[0, i, 0]
        store load same[n - 1, 0 ; 1, 32768] -> y[1, i, 0] }""")
    x = np.zeros((65537, 32768), np.int8)  # only the pages that are touched take memory
    x[-1] = np.arange(32768) % 251
    assert_same(run(x, x), [[x[0], x[-1]], [x[-1], x[-1]]])


def test_arrays_need_no_alignment(backend):
    run = backend(
        "algo twice in x: bf16[1024] out y: bf16[1024] { store cast(bf16, load x * 2) -> y }"
    )
    x, y = normal(1025, dtype="bf16"), normal(1025, dtype="bf16")
    for start in (0, 1):
        window = slice(start, start + 1024)
        assert_same(run(x[window], out=y[window]), f64(x[window]) * 2)


@pytest.mark.parametrize(("dtype", "width"), [("f16", 2), ("i8", 4)])
def test_rows_of_four_bytes(backend, dtype, width):
    kind = f"{dtype}[1024, {width}]"
    run = backend(f"algo twice in x: {kind} out y: {kind} {{ store load x * 2 -> y }}")
    x = (normal(1024, width) * 9).astype(normal(1, dtype=dtype).dtype)
    assert_same(run(x), x * 2)
