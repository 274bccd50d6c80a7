import numpy as np
import pytest
from support.arrays import NUMPY, assert_close, assert_same, f32, f64, normal
from support.backends import ALWAYS, ROTATED, Backend
from support.packing import e2m1, e4m3, random_packed

import cancho_gpu as cg
from cancho_gpu.ir.packed import PACKED

BOTH = """
algo both(m, n, k, A, B)
  in a: A[m, k]  in b: B[k, n]  in bt: B[n, k]
  out y: f32[m, n]  out z: f32[m, n]
{
  store matmul load a load b -> y
  store matmul_nt(load a, load bt) -> z
}
"""

LINEAR = """
algo linear(n, k, W, bm, bn)
  dyn rows
  in x: f32[rows, k]  in w: W[n, k]
  out y: f32[rows, n]
{
  grid j over cdiv(n, bn), i over cdiv(rows, bm)
  store matmul_nt(load x[i * bm, 0 ; bm, k] else 0, load w[j * bn, 0 ; bn, k] else 0) -> y[i * bm, j * bn] clip
}
"""


@pytest.mark.parametrize(
    ("m", "n", "k", "left", "right"),
    [
        (1, 1, 1, "f32", "f32"),
        (1, 67, 130, "f32", "f16"),
        (3, 1, 50, "f16", "f32"),
        (4, 10, 257, "bf16", "bf16"),
        (13, 17, 5, "f16", "f16"),
        (7, 81, 600, "f32", "bf16"),
        (64, 64, 64, "f16", "f16"),
        (50, 300, 33, "f32", "f32"),
        (200, 260, 9, "f32", "f32"),
    ],
)
@pytest.mark.one_gpu
def test_products(backend, m, n, k, left, right):
    a, b = normal(m, k, dtype=left), normal(k, n, dtype=right, seed=1)
    for found in backend(BOTH, m=m, n=n, k=k, A=left, B=right)(a, b, b.T):
        assert_close(found, f64(a) @ f64(b))


@pytest.mark.not_on("emu-metal", "metal", "webgpu")
def test_f64_products(backend):
    run = backend("""algo wide in a: f64[9, 40] in b: f32[21, 40] out y: f64[9, 21] out z: f64[1, 21] {
        store matmul_nt load a load b -> y
        store matmul_nt load a[0, 0 ; 1, 40] load b -> z }""")
    a, b = normal(9, 40, dtype="f64"), normal(21, 40)
    y, z = run(a, b)
    assert_close(y, a @ f64(b).T, 1e-14)
    assert_close(z, a[:1] @ f64(b).T, 1e-14)


@pytest.mark.parametrize(
    ("n", "k", "dtype", "bm", "bn", "tier"),
    [
        (70, 66, "bf16", 16, 64, "exact"),
        (70, 66, "bf16", 16, 64, "fast"),
        (96, 35, "bf16", 1, 32, "fast"),
        (64, 2100, "f16", 8, 64, "exact"),
        (45, 40, "f32", 4, 24, "exact"),
    ],
)
@pytest.mark.one_gpu
def test_weights_in_the_back_ends_layout(backend, n, k, dtype, bm, bn, tier):
    w, x = normal(n, k, dtype=dtype), normal(23, k, seed=1)
    run = backend(LINEAR, math=tier, weights={"w": w}, n=n, k=k, W=dtype, bm=bm, bn=bn)
    whole = run(x)
    assert_close(whole, f64(x) @ f64(w).T, 2e-6 if tier == "exact" else 2**-8)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 17):
        assert_same(run(x[:rows]), whole[:rows])


ADDED = """
algo added(n, k, X, W, bm, bn)
  dyn rows
  in x: X[rows, k]  in c: f32[rows, n]  in w: W[n, k]
  out y: f32[rows, n]
{
  grid j over cdiv(n, bn), i over cdiv(rows, bm)
  let sums = load c[i * bm, j * bn ; bm, bn] else 0
  store for p in 0 .. 2 with sums {
    yield sums + matmul_nt(load x[i * bm, p * (k / 2) ; bm, k / 2] else 0, load w[j * bn, p * (k / 2) ; bn, k / 2] else 0)
  } -> y[i * bm, j * bn] clip
}
schedule added for nvidia-ada { threads 256 }
"""
ONLY_ON_CUDA = pytest.mark.not_on("wasm", *ROTATED, *(x for x in ALWAYS if not x.endswith("cuda")))
TILES = [(16, 32), (64, 64), (128, 128), (24, 40), (9, 16)]


@pytest.mark.parametrize(
    ("left", "right", "bm", "bn"),
    [
        ("bf16", "bf16", 16, 32),
        ("bf16", "q4_k", 16, 32),
        ("f32", "nvfp4", 24, 40),
        *(
            pytest.param("bf16", name, *TILES[n % len(TILES)], marks=pytest.mark.long)
            for n, name in enumerate(["f16", *PACKED])
        ),
        pytest.param("f16", "nvfp4", 16, 64, marks=pytest.mark.long),
        pytest.param("f16", "f16", 9, 16, marks=pytest.mark.long),
    ],
)
@ONLY_ON_CUDA
def test_a_long_k_in_ragged_tiles_with_an_addend(backend, left, right, bm, bn):
    rows, n, k = bm + 3, bn + 5, 2560
    x, c = normal(rows, k, dtype=left), normal(rows, n, seed=1)
    if right in PACKED:
        w, values = random_packed(right, n, k, largest=8, least=0.25)
    else:
        w = values = normal(n, k, dtype=right)
    run = backend(ADDED, math="fast", weights={"w": w}, n=n, k=k, X=left, W=right, bm=bm, bn=bn)
    assert_close(run(x, c), f64(c) + f64(x) @ f64(values).T, 2**-8)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "k", "bm", "bn", "threads"),
    [
        ("q4_k", 256, 16, 32, 256),
        ("q6_k", 768, 32, 16, 96),
        ("q5_0", 192, 16, 64, 32),
        ("q4_0", 160, 16, 32, 128),
        ("nvfp4", 384, 130, 24, 192),
    ],
)
@ONLY_ON_CUDA
def test_packed_weights_with_a_short_k_or_odd_warps(backend, name, k, bm, bn, threads):
    (w, values), x = random_packed(name, 37, k, largest=8, least=0.25), normal(bm + 1, k)
    text = f"{LINEAR} schedule linear for nvidia-ada {{ threads {threads} }}"
    run = backend(text, math="fast", weights={"w": w}, n=37, k=k, W=name, bm=bm, bn=bn)
    assert_close(run(x), f64(x) @ f64(values).T, 2**-8)


@pytest.mark.parametrize("name", ["mxfp8", pytest.param("nvfp4", marks=pytest.mark.long)])
@ONLY_ON_CUDA
def test_every_small_float_reaches_the_tensor_cores_exactly(backend, name):
    """Row r of the weights is all one value, which has r as its fp8 code or scale."""
    every = np.arange(256, dtype=np.uint8)[:, None]
    if name == "mxfp8":
        w = cg.Packed(name, every.repeat(64, 1), np.full((256, 2), 124, np.uint8))
        values = e4m3(every) / 8
    else:
        codes = (every + every // 16) % 16
        w = cg.Packed(name, (codes * 17).repeat(32, 1), every.repeat(4, 1))
        values = e2m1(codes) * e4m3(every)
    run = backend(LINEAR, math="fast", weights={"w": w}, n=256, k=64, W=name, bm=16, bn=64)
    assert_same(run(np.eye(64, dtype=np.float32)), values.T.repeat(64, 0))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(32, 32, 16, "f16"), (64, 48, 32, "bf16"), (5, 9, 7, "f32")]
)
def test_mma_in_all_four_orientations(backend, m, n, k, dtype):
    run = backend(
        """
    algo four(m, n, k, T)
      in a: f32[m, k]  in at: f32[k, m]  in b: f32[k, n]  in bt: f32[n, k]  in c: f32[m, n]
      out y: f32[m, n]  out peak: f32[m]
    {
      let sum = add_window zeros f32[m, n] @frag c[0, 0]
      let sum = mma sum stage T load a stage T load bt
      let sum = mma_nn(sum * 2, stage(T, load a), stage(T, load b))
      let sum = mma_tn sum stage T load at stage T load b
      let sum = mma_tt sum stage T load at stage T load bt
      store rowmax &sum -> peak
      store spill sum -> y
    }
    schedule four for nvidia-ada { threads 128, warps 2 2, pad 8 }""",
        m=m,
        n=n,
        k=k,
        T=dtype,
    )
    a, b, c = normal(m, k), normal(k, n, seed=1), normal(m, n, seed=2)
    y, peak = run(a, a.T, b, b.T, c)
    expected = 2 * f64(c) + 5 * f64(a.astype(NUMPY[dtype])) @ f64(b.astype(NUMPY[dtype]))
    assert_close(y, expected)
    assert_close(peak, expected.max(1))


def test_a_tiled_gemm_carries_its_fragment(backend):
    run = backend(
        """
    algo gemm(m, n, k)
      in a: f16[m, k]  in b: f16[n, k]  out c: f32[m, n]
      tile bm, bn, bk
    {
      grid i over m / bm, j over n / bn
      let sum = zeros f32[bm, bn] @frag
      let sum = for p in 0 .. k / bk with sum {
        yield mma sum load a[i * bm, p * bk ; bm, bk] @shared load b[j * bn, p * bk ; bn, bk] @shared
      }
      store sum -> c[i * bm, j * bn]
    }
    schedule gemm for nvidia-ada { threads 256, warps 2 4, bm 128, bn 128, bk 32 }""",
        m=256,
        n=128,
        k=96,
    )
    a, b = normal(256, 96, dtype="f16"), normal(128, 96, dtype="f16")
    assert_close(run(a, b), f64(a) @ f64(b).T)


def test_a_borrowed_addend_is_left_as_it_was(backend):
    run = backend("""algo keep in a: f16[16, 16] out y: f32[2, 16, 16] {
        let s = stage f16 load a
        let once = mma zeros f32[16, 16] @frag &s &s
        let later = &once + 1
        let twice = mma once &s &s
        drop s
        store twice -> y[0, 0, 0]
        store later -> y[1, 0, 0] }""")
    a = normal(16, 16, dtype="f16")
    assert_close(run(a), [2 * f64(a) @ f64(a).T, f64(a) @ f64(a).T + 1])


def test_attention_gives_zeros_for_a_fully_masked_row(backend):
    run = backend("""algo masked in q: f32[9, 24] in k: f32[37, 24] in v: f32[37, 20] in seen: u8[9, 37] out y: f32[9, 20] {
        let scores = where(load seen > 0, matmul_nt load q load k, -inf)
        let weights = exp(scores - max(rowmax &scores, -3e38))
        let total = max(rowsum &weights, 1e-30)
        store matmul weights load v / total -> y }""")
    q, k, v, seen = normal(9, 24), normal(37, 24), normal(37, 20), normal(9, 37) > 0
    seen[4] = False
    weights = np.exp(f64(q) @ f64(k).T) * seen
    y = run(q, k, v, seen.astype(np.uint8))
    assert not y[4].any()
    assert_close(y, weights @ f64(v) / np.maximum(weights.sum(1, keepdims=True), 1e-30))


@pytest.mark.parametrize(
    ("name", "scale", "group"), [("fp4", "i8", 16), ("q4", "f16", 32), ("i8", "f32", 3)]
)
def test_dequantising(backend, name, scale, group):
    import ml_dtypes

    rows, columns, random = 43, 96, np.random.default_rng(0)
    codes = random.integers(-128, 128, (rows, columns // (1 if name == "i8" else 2)), np.int8)
    nibbles = np.stack([codes & 15, codes >> 4 & 15], -1).reshape(rows, -1).astype(np.uint8)
    scales = factors = normal(rows, columns // group, dtype=scale)
    if name == "fp4":
        scales = np.arange(rows * 6).astype(np.int8).reshape(rows, 6)  # every E4M3 value
        factors = scales.view(ml_dtypes.float8_e4m3fn)
    values = {"fp4": nibbles.view(ml_dtypes.float4_e2m1fn), "q4": nibbles - 8.0, "i8": codes}[name]
    gains, x = normal(rows), normal(1, columns)
    w, y = (
        backend(f"""algo unpack in q: i8{list(codes.shape)} in s: {scale}{list(scales.shape)} in g: f32[{rows}]
        in x: f32[1, {columns}] out w: f32[{rows}, {columns}] out y: f32[1, {rows}] {{
        store dequant_{name} load q load s load g {group} -> w
        store matmul_nt(load x, dequant_{name}(load q, load s, load g, {group})) -> y }}""")(
            codes, scales, gains, x
        )
    )
    expected = f32(f64(values) * np.repeat(f64(factors), group, 1)) * gains[:, None]
    assert_same(w, expected)
    assert_close(y, f64(x) @ f64(expected).T)


def test_a_tile_behind_a_factor_keeps_its_own_type(backend):
    x, b = normal(32, 16) * 1e6, normal(32, 32, dtype="f16")
    y = backend("""algo k in x: f32[32, 16] in b: f16[32, 32] out y: f32[32, 32] {
        let wide = concat(load x, load x, 1)
        store matmul(cast(f16, wide * 0.0009765625), load b) -> y }""")(x, b)
    assert_close(y, f64((np.hstack([x, x]) / 1024).astype(np.float16)) @ f64(b))


@pytest.mark.parametrize("device", ["cpu", pytest.param("neon", marks=pytest.mark.long)])
def test_a_loop_of_products_with_picked_matrices(device, monkeypatch, tmp_path):
    """The second is picked only after the first product, which therefore cannot prefetch it."""
    run = Backend(device, monkeypatch, tmp_path)("""algo picked dyn n in x: f32[7, 5] in u: f16[4, 5, 48]
        in v: f32[4, 48, 16] in ids: i32[n, 2] out y: f32[7, 16] {
        let sum = zeros f32[7, 16]
        store for j in 0 .. n with sum {
          pick p under 4 from ids[j, 0]
          let t = matmul(load x, load u[p, 0, 0 ; 5, 48])
          pick q under 4 from ids[j, 1]
          yield sum + matmul(t, load v[q, 0, 0 ; 48, 16])
        } -> y }""")
    x, u, v = normal(7, 5), normal(4, 5, 48, seed=1).astype(np.float16), normal(4, 48, 16, seed=2)
    ids = np.array([[3, 0], [1, 1], [0, 2]], np.int32)
    assert_close(run(x, u, v, ids), sum(f64(x) @ f64(u[p]) @ f64(v[q]) for p, q in ids))


@pytest.mark.not_on("emu-metal", "metal", "webgpu")
def test_a_kernel_of_only_f64_multiplies_and_chooses(backend):
    """On x86 such a kernel has half as many lanes."""
    run = backend("""algo wide in a: f64[15, 37] in b: f64[37, 21] out y: f64[15, 21] out z: f64[15] {
      let p = matmul(load a, load b)
      store rowsum(where(&p > 0, &p, 0)) -> z
      store p -> y
    }""")
    a, b = normal(15, 37, dtype="f64"), normal(37, 21, dtype="f64")
    y, z = run(a, b)
    assert_close(y, a @ b, 1e-14)
    assert_close(z, np.maximum(a @ b, 0).sum(1), 1e-14)


SHARED_RIGHT = """
algo shared_right(n, k)
  dyn rows
  in x: f32[rows, k]  in b: f32[k, n]  in bt: f32[n, k]
  out y: f32[rows, n]
{
  grid i over cdiv(rows, 16), j over cdiv(n, 72)
  let first = matmul_nt(load x[i * 16, 0 ; 16, k] else 0, load bt[j * 72, 0 ; 72, k] else 0)
  let second = matmul(load x[i * 16, 0 ; 16, k] else 0, load b[0, j * 72 ; k, 72] else 0)
  store first - second -> y[i * 16, j * 72] clip
}
"""


@pytest.mark.one_gpu
def test_instances_that_share_a_right_factor(backend):
    """A CPU's thread keeps its panels, until the columns or the call are others."""
    run = backend(SHARED_RIGHT, n=260, k=20)
    for rows in (70, 3):
        x, b, bt = normal(rows, 20), normal(20, 260) + rows, normal(260, 20) - rows
        assert_close(run(x, b, bt), f64(x) @ (f64(bt).T - f64(b)))
