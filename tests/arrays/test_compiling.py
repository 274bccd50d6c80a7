"""How many kernels a program becomes, their text, their memory, and what is compiled when."""

import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
from support.bundles import INVALID, Opened, failure, invoke

import cancho_gpu as cg
from cancho_gpu import hlo, ops

X, W = (np.random.default_rng(n).standard_normal((n, 300), np.float32) for n in (5, 300))
FUSED = {
    "add and norm": (lambda x, w: (h := x + 1, ops.rms_norm(h, "d", hlo.slice(w, e=0))), 1),
    "bias and gelu": (lambda x, w: ops.gelu(x + hlo.slice(w, e=0)), 1),
    "masked softmax": (lambda x, w: ops.softmax(x, "d", x > 0), 1),
    "layer norm": (lambda x, w: ops.layer_norm(x, "d"), 1),
    "gated products": (
        lambda x, w: ops.swiglu(ops.matmul(x, w, "d"), ops.matmul(x, w * 2, "d")),
        1,
    ),
    "two layers": (lambda x, w: x + ops.matmul(ops.relu(ops.matmul(x, w, "d")), w, "e"), 2),
    "attention": (lambda x, w: ops.attention(x, w, hlo.slice(w, d=(0, 64)), "e", "d"), 3),
    "sort": (lambda x, w: hlo.sort(x, "d"), 4),
}


@pytest.mark.parametrize(
    ("name", "axes"),
    [*((name, "t? d") for name in FUSED), *((name, "t? d?") for name in [*FUSED][:4])],
)
def test_few_kernels_whose_text_passes_check(name, axes, tmp_path):
    program = cg.jit(FUSED[name][0], x=axes, w="e d").record(X, W)
    for target in ("cpu", "nvidia-ada", "apple-m-series"):
        texts = program.chx(target)
        assert len(texts) == FUSED[name][1]
        for text in texts:
            (path := tmp_path / "k.chx").write_text(text)
            assert invoke("check", path)[0] == 0


def test_an_array_that_only_its_own_kernel_reads_is_not_stored():
    function = cg.jit(lambda x, w: [(y := ops.matmul(x, w, "d")) + 1, y * 2], x="t d", w="e d")
    y = X.astype(float) @ W.T
    np.testing.assert_allclose(function(X, W), [y + 1, y * 2], atol=1e-3)
    (text,) = function.chx()
    assert text.count("store ") == 2


def test_the_text_can_be_edited_and_put_back():
    (text,) = cg.jit(lambda x: hlo.tanh(x) + 1, x="t? d").record(X).chx()
    edited = cg.parse(text.replace("tanh(", "exp(")).specialize()
    found = cg.jit(lambda x: -hlo.custom_call(edited, x), x="t? d")(X)
    np.testing.assert_allclose(found, -np.exp(X) - 1, rtol=1e-6)


def deep(x, w, layers=6, bump=0):
    for layer in range(layers):
        x = ops.matmul(hlo.tanh(x), w, "d").rename(e="d") / (17 + layer + bump * (layer == 2))
    return x


def deep_in_numpy(x, layers=6):
    for layer in range(layers):
        x = np.tanh(x.astype(float)) @ W.T / (17 + layer)
    return x


def test_a_chain_is_one_plan_on_two_buffers():
    run = cg.jit(deep, x="t? d", w="e d").record(X, W).compile()
    for x in (X[:1], X, X[:2]):
        np.testing.assert_allclose(run(x, W), deep_in_numpy(x), atol=1e-5)
    assert len(run._recording.native) == 6
    assert [buffer.size for buffer in run._buffers._needed_bytes] == [X.nbytes] * 2


def test_long_chains_many_operands_stencils_and_long_sums():
    def function(x, parts, long):
        y = sum(parts)
        for _ in range(400):
            y = y * 0.5 + 1
        for _ in range(12):
            x = hlo.slice(x, d=(1, x.size("d"))) - hlo.slice(x, d=(0, x.size("d") - 1))
        return sum(parts) + y, x, ops.argmax(long, "n")

    run = cg.jit(function, x="d", parts="d", long="n")
    total, differences, place = run(X[0], list(W[:40]), W.ravel())
    np.testing.assert_allclose(total, W[:40].sum(0, float) + 2, atol=1e-4)
    np.testing.assert_array_equal(differences, np.diff(X[0], 12))
    assert place == W.argmax()
    assert max(text.count("\n  in ") for text in run.chx()) <= 28


def test_a_large_product_has_its_rows_gathered_first_but_reads_a_chosen_matrix_in_place():
    def of_rows(x, at):
        return ops.matmul(hlo.gather(x, row=at), x.rename(row="column"), "d")

    def of_matrices(x, at):
        return ops.matmul(hlo.gather(x, matrix=at), x.rename(matrix="n", row="column"), "d")

    x = np.random.default_rng(0).integers(-9, 9, (2, 64, 64)).astype(np.float32)
    rows, matrices = np.arange(64, dtype=np.int32) // 2, np.array([1, 1], np.int32)
    run = cg.jit(of_rows, x="row d", at="n")
    np.testing.assert_array_equal(run(x[0], rows), x[0, rows] @ x[0].T)
    assert len(run.chx()) == 2
    run = cg.jit(of_matrices, x="matrix row d", at="n")
    np.testing.assert_array_equal(run(x, matrices), x[matrices] @ x.swapaxes(1, 2))
    assert len(run.chx()) == 1


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts the C compiler's runs, which wait while `hold` exists."""
    script, log = tmp_path / "cc", tmp_path / "log"
    wait = f'while [ -e "{tmp_path}/hold" ]; do sleep 0.05; done'
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) echo >> "{log}"; {wait};; esac\nexec cc "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    log.touch()
    return lambda: len(log.read_text())


def test_only_what_has_changed_is_compiled_again(compilations):
    counts = []
    for bump in (0, 0, 100):
        cg.jit(deep, x="t? d", w="e d")(X, W, 4, bump)
        counts.append(compilations())
    assert counts == [4, 4, 5]


def test_a_time_budget(compilations, tmp_path):
    (tmp_path / "hold").touch()
    program = cg.jit(lambda x: x + 1, x="t? d").record(X)
    with pytest.raises(cg.Refusal, match="ran out, with 0 of 1 kernels"):
        program.compile(seconds=0.3)
    (tmp_path / "hold").unlink()
    np.testing.assert_array_equal(program.compile(seconds=120)(X), X + 1)


def test_an_endless_loop_can_be_cancelled():
    result = cg.jit(lambda n: hlo.while_loop(lambda n: n == n, lambda n: n + 1, n))(
        cg.asarray(np.int32(0))
    )
    time.sleep(0.05)
    result.cancel()
    with pytest.raises(CancelledError):
        result.numpy()


def test_a_bundle(tmp_path):
    program = cg.jit(lambda x: deep(x, hlo.constant(W, "e d"), 3), x="t? d").record(X)
    with pytest.raises(cg.Refusal, match="grow with `t`"):
        program.build(tmp_path / "b")
    program.build(tmp_path / "b", most={"t": 4})
    with Opened(tmp_path / "b") as bundle:
        name = bundle.listed("plan_at", 0)[0].decode()
        bundle.run(name, [X[:3], y := np.empty((3, 300), np.float32)], 3)
        assert "t <= 4" in failure(INVALID, bundle.run, name, [X, X.copy()], 5)
    np.testing.assert_allclose(y, deep_in_numpy(X[:3], 3), atol=1e-5)
