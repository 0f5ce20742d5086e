"""fp32 operands: split into three products by default, and rounded to TF32 by choice."""

import math

import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import FUSED, Data, laid_out, wide

BOTH = pytest.mark.parametrize("tf32", [False, True], ids=["split", "tf32"])
GEMM, CHAIN = {"split_k": 1}, {"warp_rows": 16}
KERNELS = pytest.mark.parametrize(
    "options",
    [{"plan": GEMM}, {"plan": CHAIN}, {"plan": GEMM, "arch": "sm_80"}],
    ids=["gemm", "chain", "sm_80"],
)


@pytest.fixture
def data():
    return Data(dtype="fp32")


def product(x, w):
    return x @ w.T


def gated(x, gate, up, bias):
    return gw.silu(x @ gate.T) * (x @ up.T + bias)


def mlp(x, w1, b1, w2, b2):
    return gw.relu(x @ w1.T + b1) @ w2.T + b2


def error(got, exact):
    return np.linalg.norm(wide(got) - exact) / np.linalg.norm(exact)


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"plan": {"schedule": "cooperative", "warpgroups": 2, "tile_m": 128, "tile_n": 80, "cluster_m": 2}},
        {"plan": {"schedule": "pingpong", "tile_m": 64, "tile_n": 48, "split_k": 2}},
        {"plan": {"swap": True, "tile_m": 48, "tile_k": 16}},
        {"copy": "cp_async", "plan": GEMM},
        {"arch": "sm_80", "plan": GEMM},
    ],
    ids=["cooperative", "pingpong", "swapped", "multistage", "sm_80"],
)
def test_every_pipeline(bench, data, options, tf32):
    x, gate, up = data.normal(150, 100), data.weight(88, 100), data.weight(88, 100)
    bench.check(gated, x, gate, up, data.normal(88), tf32=tf32, **options)


@BOTH
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_operands_may_lie_by_columns_or_unaligned(bench, data, arch, tf32):
    x, w = data.normal(72, 70), data.weight(40, 70)
    pins = GEMM | {"realign": "none"}
    bench.check(product, laid_out(x, "col"), laid_out(w, "col"), tf32=tf32, arch=arch, plan=pins)
    bench.check(product, laid_out(x, shift=1), laid_out(w, step=2), tf32=tf32, arch=arch, plan=pins)


@BOTH
@pytest.mark.parametrize(
    ("k", "options"),
    [
        (40, {"plan": FUSED}),
        (13, {"plan": {"paired": [0]}}),
        (260, {"plan": {"deep": True, "slice": 32}}),
        (24, {"plan": {"stages": 0, "streamed": [0, 1]}, "arch": "sm_80"}),
    ],
    ids=["resident", "paired", "deep", "sm_80"],
)
def test_chains(bench, data, k, options, tf32):
    weights = data.weight(56, k), data.normal(56), data.weight(20, 56), data.normal(20)
    bench.check(mlp, data.normal(70, k), *weights, tf32=tf32, **options)


@BOTH
def test_sums_of_operands_are_not_rounded(bench, data, tf32):
    bench.check(lambda x, w: (x @ w.T, x.sum(-1), w.sum(-1)), data.normal(70, 96), data.weight(48, 96), tf32=tf32)


@pytest.mark.sample(2)
@BOTH
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_gradients(bench, data, arch, tf32):
    arguments = data.normal(100, 40), data.weight(264, 40), data.normal(264), data.weight(260, 264), data.normal(260)
    backward = gw.vjp(mlp, ("x", "w1", "b1", "w2", "b2"))
    bench.check(backward, *arguments, keywords={"grad": data.normal(100, 260)}, tf32=tf32, arch=arch)


@pytest.mark.sample(1)
@BOTH
def test_experts_and_their_gradients(bench, data, tf32):
    def layer(x, up, down, ids):
        by = gw.route(ids, experts=len(up))
        return by.combine(gw.silu(by.dispatch(x) @ up[by].T) @ down[by].T)

    arguments = (
        data.normal(50, 40),
        data.weight(3, 24, 40),
        data.weight(3, 40, 24),
        data.random.integers(3, size=(50, 2)),
    )
    bench.check(layer, *arguments, tf32=tf32)
    bench.check(gw.vjp(layer, ("x", "up", "down")), *arguments, keywords={"grad": data.normal(50, 40)}, tf32=tf32)


@KERNELS
def test_tf32_rounds_and_does_not_truncate(bench, options):
    x, ones = np.full((8, 1024), 1 + 3 * 2.0**-12, np.float32), np.ones((16, 1024), np.float32)
    for left, right in ((x, ones), (ones, x)):
        assert (bench.check(product, left, right, **options) == 1024.75).all()
        assert (bench.check(product, left, right, tf32=True, exact=True, **options) == 1025).all()


@KERNELS
def test_tf32_rounds_ties_to_even(bench, options):
    x, identity = np.tile(1 + np.arange(32, dtype=np.float32) * 2**-11, (8, 1)), np.eye(32, dtype=np.float32)
    assert (
        bench.check(product, x, identity, tf32=True, exact=True, **options)[0, :4] == 1 + np.array([0, 0, 1, 2]) / 1024
    ).all()
    bench.check(product, identity, x, tf32=True, exact=True, **options)


@KERNELS
def test_an_infinity_stays_one_though_its_residual_is_nan(bench, data, options):
    x, w = data.normal(8, 64), data.normal(16, 64)
    x[1, 3], x[2, 40], w[5, 7], w[6, 3], w[7, 3], w[8, 3] = np.inf, np.nan, -np.inf, 0, 1, 1 - 2**-20
    got = bench.check(product, x, w, **options)
    assert got[1, 7] == got[1, 8] == np.inf and np.isnan(got[1, 6]) and np.isnan(got[2]).all() and np.isinf(got[0, 5])


@KERNELS
@pytest.mark.parametrize(("left", "right"), [(1, 1), (1e-36, 1e30), (1e30, 1e-36), (5e37, 1e-3), (1e-3, 5e37)])
def test_the_error_is_that_of_fp32_over_its_whole_range(bench, data, options, left, right):
    x, w = data.normal(32, 256, scale=left), data.normal(32, 256, scale=right)
    if max(left, right) > 1e37:
        (x if left > right else w)[0, 0] = np.finfo(np.float32).max
    exact, by_fma = wide(x) @ wide(w).T, np.zeros((32, 32), np.float32)
    for k in range(256):
        by_fma = (by_fma + np.outer(wide(x[:, k]), w[:, k])).astype(np.float32)
    assert error(bench.check(product, x, w, **options), exact) < 1.5 * error(by_fma, exact)


@pytest.mark.parametrize("scale", [0.1, 1, 4])
def test_gelu_is_as_accurate_as_the_products(bench, data, scale):
    x = data.normal(64, 32, scale=scale)
    exact = wide(x) * np.vectorize(math.erfc)(-wide(x) / math.sqrt(2)) / 2
    assert error(bench.check(lambda x, w: gw.gelu(x @ w.T), x, np.eye(32, dtype=np.float32)), exact) < 2e-7


def test_turing_refuses_it_by_name(data):
    with pytest.raises(gw.UnsupportedError, match="is fp32, which needs sm_80 or later, and arch is sm_75"):
        gw.fuse(product, arch="sm_75").compile(data.normal(8, 8), data.normal(8, 8))
