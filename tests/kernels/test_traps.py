"""Small inputs that have broken similar products, each with its right result."""

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.emulator import emulator
from tests.support.harness import ARCHS, FUSED, Data, laid_out, poisoned
from tests.support.programs import (
    biased_chain,
    biased_integers,
    block,
    chain_arrays,
    linear,
    linear_integers,
    relu_chain,
)

pytestmark = pytest.mark.sample(None)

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


@pytest.mark.parametrize("plan", [{}, FUSED], ids=["default", "fused"])
def test_ten_rows_through_wide_layers(bench, plan):
    bench.check(relu_chain, *chain_arrays(Data(), 10, [768, 256, 128]), plan=plan)


def test_no_rows(bench):
    assert bench.check(relu_chain, *chain_arrays(Data(), 0, [16, 32, 8])).shape == (0, 8)


def test_no_rows_launch_nothing():
    fused, (x, *weights) = gw.fuse(relu_chain, device="emulator"), chain_arrays(Data(), 4, [16, 32, 8])
    before = emulator().launches
    assert [len(fused(rows, *weights)) for rows in (x[:0], x, x[:0])] == [0, 4, 0]
    assert emulator().launches - before == 1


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


@pytest.mark.parametrize("arch", ["sm_90", "sm_89"])
def test_fp8_sums_are_promoted(bench, arch):
    x = Data(dtype="e4m3").integers(1, 16384)
    x[...], x[0, 0] = 1, 256
    y = bench.check(lambda x, w: (x @ w.T).to("fp32"), x, x, arch=arch, plan={"split_k": 1})
    assert abs(y.item() - 81919) <= 128


def test_the_emulator_loses_small_fp8_terms_without_promotion():
    """Or the test above would prove nothing there."""
    x = Data(dtype="e4m3").integers(1, 2048)
    x[...], x[0, 0] = 1, 256
    fused = gw.fuse(lambda x, w: (x @ w.T).to("fp32"), device="emulator", fast_accum=True, plan={"split_k": 1})
    assert fused(x, x).item() == 65536


def test_gate_and_up_keep_their_own_scales(bench):
    def program(x, gate, up, s_gate, s_up):
        return (gw.silu(x @ gate.T * s_gate) * (x @ up.T * s_up)).to("fp32")

    one = ONE.astype(Data(dtype="e4m3").integers().dtype)
    assert bench.check(program, one, one, one, 2, 0.5).item() == pytest.approx(0.8808, abs=5e-5)


def test_a_pre_activation_with_a_pitch_of_its_own(bench):
    def program(x, w, b):
        z = x @ w.T + b
        return gw.gelu(z), z

    x, w, b = np.full((24, 16), 0.25, np.float16), np.full((32, 16), 0.25, np.float16), np.full(32, -4, np.float16)
    y, aux = bench.check(program, x, w, b, out=(poisoned((24, 32), np.float16), poisoned((24, 32), np.float16, pad=8)))
    assert (aux == -3).all()
    assert (y == np.float16(-0.004050)).all()


def test_fp8_row_scales_at_a_ragged_edge(bench):
    m, k, n = (8352, 4096, 1536) if bench.device == "gpu" else (160, 256, 96)
    data = Data(dtype="e4m3")
    arrays = data.normal(m, k), data.normal(n, k), data.normal(m, 1, dtype="fp32"), data.normal(n, dtype="fp32")
    bench.check(lambda x, w, rows, columns: x @ w.T * rows * columns, *arrays)


def test_a_gemm_on_quarters_of_one_buffer(bench):
    half = 512 if bench.device == "gpu" else 128
    buffer = laid_out(Data().normal(2 * half, 2 * half))
    bench.check(lambda x, w: x @ w.T, buffer[:half, :half], buffer[half:, half:], out=buffer[:half, half:])


@pytest.mark.parametrize("arch", ARCHS)
def test_a_gemm_may_overwrite_c_but_not_x(bench, arch):
    x, w, _ = linear_integers(Data(), 200, 96, 96)
    c = Data(1).integers(200, 96)
    bench.check(linear, x, w, c, out=c, exact=True, arch=arch)
    with pytest.raises(gw.ArgumentError, match="out overlaps x"):
        bench.run(bench.fuse(linear, arch=arch), (x, w, c), (x,))


def test_split_k_gives_the_same_bits_whoever_finishes_last(bench):
    data = Data()
    fused = bench.fuse(lambda x, w: (x @ w.T).to("fp32"), plan={"split_k": 7})
    arrays, outs = (data.normal(1, 7168), data.normal(384, 7168)), [poisoned((1, 384), np.float32) for _ in range(2)]
    for out, completion in zip(outs, ("late", "early"), strict=True):
        bench.run(fused, arrays, (out,), completion)
    assert np.array_equal(*outs)
