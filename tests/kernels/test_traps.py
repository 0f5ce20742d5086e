"""Small inputs that have broken similar products, each with its right result."""

import numpy as np
import pytest
from harness import ARCHS, Data, laid_out, poisoned
from programs import biased_chain, biased_integers, block, chain_arrays, relu_chain

import gemmweave as gw

ONE = np.ones((1, 1), np.float16)


def column(*values):
    return np.array(values, np.float16)[:, None]


@pytest.mark.parametrize("arch", ARCHS)
def test_activations_at_known_points(bench, arch):
    def program(x, w):
        h = x @ w @ w
        return tuple(each.to("fp32") for each in (gw.leaky_relu(h, 1.3), gw.gelu(h), gw.gelu(h, approximate="tanh")))

    leaky, erf, tanh = bench.check(program, column(2, -2, -3), ONE, arch=arch)
    assert leaky[:2, 0] == pytest.approx([2, -2.6])
    assert erf[2, 0] == pytest.approx(-0.004050, abs=5e-7)
    assert tanh[2, 0] == pytest.approx(-0.003637, abs=5e-7)


def test_casts_to_fp8_saturate(bench):
    y = bench.check(lambda x, w: (x @ w @ w).to("e4m3"), column(1000, 465, -1000), ONE)
    assert y.astype(np.float32)[:, 0].tolist() == [448, 448, -448]


@pytest.mark.parametrize("arch", ARCHS)
def test_a_nan_stays_in_its_row_through_relu(bench, arch):
    x, *weights = chain_arrays(Data(), 20, [24, 40, 16])
    x[3, 7] = np.nan
    y = bench.check(relu_chain, x, *weights, arch=arch)
    assert np.isnan(y[3]).all()
    assert not np.isnan(np.delete(y, 3, axis=0)).any()


@pytest.mark.parametrize("arch", ARCHS)
def test_an_empty_k_gives_the_activated_bias(bench, arch):
    bench.check(biased_chain, *biased_integers(Data(), 5, [0, 24, 8]), exact=True, arch=arch)
    x, w1, b1, w2, b2 = biased_integers(Data(), 5, [8, 0, 8])
    y = bench.check(biased_chain, x, w1, b1, w2, b2, exact=True, arch=arch)
    assert (y == np.where(b2 < 0, b2 / 2, b2)).all()


def test_no_rows(bench):
    assert bench.check(relu_chain, *chain_arrays(Data(), 0, [16, 32, 8])).shape == (0, 8)


def test_an_axis_of_size_one_may_have_any_stride(bench):
    x, *weights = chain_arrays(Data(), 1, [16, 32, 1])
    bench.check(relu_chain, np.ndarray((1, 16), x.dtype, x, 0, (6, 2)), *weights)


def test_views_that_interleave_in_one_buffer(bench):
    data = Data()
    buffer = laid_out(data.normal(128, 128, scale=0.2))
    bench.check(relu_chain, buffer[:64, :64], buffer[64:, :64], buffer[64:, 64:], out=buffer[:64, 64:])


@pytest.mark.parametrize("arch", ARCHS)
def test_out_as_the_residual(bench, arch):
    data = Data()
    x, w1, w2 = chain_arrays(data, 900, [32, 64, 32])
    residual = data.normal(900, 32)
    bench.check(lambda x, w1, w2, r: gw.relu(x @ w1.T) @ w2.T + r, x, w1, w2, residual, out=residual, arch=arch)
    bench.check(block, x, w1, data.normal(64), w2, data.normal(32), out=x, arch=arch)


def test_any_other_overlap_is_refused_and_writes_nothing(bench):
    data = Data()
    buffer, w = data.normal(65, 64), data.weight(64, 64)
    before = buffer.copy()
    with pytest.raises(gw.ArgumentError, match="out overlaps x"):
        bench.run(bench.fuse(relu_chain), (buffer[:64], w, w), (buffer[1:],))
    with pytest.raises(gw.ArgumentError, match="out overlaps weights0"):
        bench.run(bench.fuse(relu_chain), (buffer[:64], w, w), (w,))
    assert np.array_equal(buffer, before)


def test_results_are_the_same_from_run_to_run(bench):
    fused, arrays = bench.fuse(relu_chain), chain_arrays(Data(), 600, [64, 128, 32])
    outs = [poisoned((600, 32), np.float16) for _ in range(2)]
    for out, completion in zip(outs, ("late", "early"), strict=True):
        bench.run(fused, arrays, (out,), completion)
    assert np.array_equal(*outs)
