"""Block-scaled FP8: scales in the mainloop, and quantising in the kernel that makes the value."""

import ml_dtypes
import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import Data, laid_out, wide
from tests.support.scaling import (
    BLOCKS,
    ROWS,
    TILES,
    experts,
    fake_quantized,
    linear,
    product,
    quantized,
    restored,
    swiglu,
    uneven,
)

E4M3 = ml_dtypes.float8_e4m3fn
ARCHS = pytest.mark.parametrize("arch", ["sm_90", "sm_89"])


@pytest.fixture
def data():
    return Data(dtype="bf16")


def kernels_of(program, *arguments):
    return [each.name.partition("_")[0] for each in gw.fuse(program).compile(*arguments).plan.generate()]


def gated(x, x_scales, gate, up):
    rows = gw.dequantize(x, x_scales, ROWS)
    return gw.silu(rows @ gw.dequantize(*gate, TILES).T) * (rows @ gw.dequantize(*up, TILES).T)


@pytest.mark.parametrize(
    "options",
    [
        {"plan": {"schedule": "cooperative", "warpgroups": 2, "tile_m": 128, "tile_n": 128, "cluster_m": 2}},
        {"plan": {"schedule": "pingpong", "tile_m": 64, "tile_n": 48, "split_k": 2}},
        {"plan": {"swap": True, "tile_m": 32, "tile_n": 64, "stream_k": 2}},
        {"copy": "cp_async"},
        {"arch": "sm_89"},
    ],
    ids=["cooperative", "pingpong", "swapped", "multistage", "sm_89"],
)
def test_every_pipeline_scales_its_sums(bench, data, options):
    x = uneven(data, 140, 720, block=ROWS)
    bench.check(gated, *x, uneven(data, 200, 720), uneven(data, 200, 720, dtype="e4m3"), **options)


@pytest.mark.parametrize(("left", "right"), [(TILES, ROWS), ((1, None), TILES), (ROWS, (None, None))], ids=str)
def test_each_side_has_blocks_of_its_own(bench, data, left, right):
    def program(x, w):
        return (gw.dequantize(*x, left) @ gw.dequantize(*w, right).T).float()

    x, w = uneven(data, 2, 150, 256, block=left, dtype="e5m2"), uneven(data, 140, 256, block=right)
    np.testing.assert_allclose(bench.check(program, x, w), restored(*x, left) @ restored(*w, right).T, atol=0.02)


def test_scales_may_be_e8m0_at_any_strides_and_the_weight_transposed(bench, data):
    def program(x, x_scales, w, w_scales):
        return gw.dequantize(x, x_scales, ROWS) @ gw.dequantize(w, w_scales, TILES)

    (x, x_scales), (w, w_scales) = uneven(data, 40, 300, block=ROWS), uneven(data, 300, 136, power_of_two=True)
    bench.check(
        program, x, laid_out(x_scales, "col", pad=3), w, laid_out(w_scales.astype(ml_dtypes.float8_e8m0fnu), step=2)
    )


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_codes_and_scales_are_those_of_a_plain_loop(bench, data, block, power_of_two):
    x = data.normal(131, 300, scale=3)
    got = bench.check(lambda x: gw.quantize(x, "e4m3", block, power_of_two), x)
    for ours, wanted in zip(got, quantized(x, block, power_of_two=power_of_two), strict=True):
        np.testing.assert_array_equal(wide(ours), wide(wanted))


@pytest.mark.parametrize("lanes", [16, 32, 128])
@pytest.mark.parametrize("width", [72, 512])
def test_a_norm_quantises_with_any_number_of_lanes(bench, data, lanes, width):
    bench.check(
        lambda x, g: gw.quantize(gw.rms_norm(x, g), "e5m2", ROWS),
        data.normal(9, width),
        data.normal(width),
        plan={"lanes": lanes},
    )


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (256, {"plan": {"staging": 2048}}),
        (200, {"plan": {"staging": 0}}),
        (130, {"plan": {"cuts": []}, "arch": "sm_80"}),
    ],
    ids=["tma", "direct", "mma.sync"],
)
def test_an_epilogue_quantises(bench, data, width, options):
    def program(x, w, bias):
        return gw.quantize(gw.exp(x @ w.T + bias), "e4m3", ROWS)

    options |= {"arch": "sm_89"} if "arch" in options else {}
    bench.check(program, data.normal(70, 64), data.weight(width, 64), data.normal(width) - 8, **options)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_dequantised_value_is_an_ordinary_one(bench, data, block):
    codes, scales = uneven(data, 2, 130, 200, block=block)
    got = bench.check(lambda codes, scales: gw.dequantize(codes, scales, block) * 2, codes, scales)
    np.testing.assert_array_equal(got, 2 * restored(codes, scales, block).astype(np.float32))


def test_batches_may_share_their_scales(bench, data):
    codes, scales = uneven(data, 2, 130, 128)
    shared = np.broadcast_to(scales[0], scales.shape)
    bench.check(lambda codes, scales: gw.dequantize(codes, scales, TILES), codes, shared, exact=True)


@ARCHS
def test_a_swiglu_block(bench, data, arch):
    weights = uneven(data, 256, 200), uneven(data, 256, 200), uneven(data, 200, 256)
    assert (
        bench.check(swiglu, data.normal(2, 20, 200), data.normal(200), *weights, arch=arch).dtype == ml_dtypes.bfloat16
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize(("arch", "hidden"), [("sm_90", 128), ("sm_90", 80), ("sm_89", 128)])
def test_experts(bench, data, arch, hidden):
    weights = uneven(data, 3, 2 * hidden, 144), uneven(data, 3, 144, hidden)
    ids = data.random.integers(-1, 3, size=(45, 2))
    bench.check(experts, data.normal(45, 144), *weights, ids, data.normal(45, 2), arch=arch)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w, by: fake_quantized(x) @ w[1, 128:].T,
        lambda x, w, by: fake_quantized(x) @ w[1].T[:, 128:],
        lambda x, w, by: (fake_quantized(x.view(2, 10, 256)).reshape(20, 256) @ w.transpose(1, 2))[1, :, 128:],
        lambda x, w, by: fake_quantized(x) @ w[:, 128:][by].T,
        lambda x, w, by: (
            fake_quantized(x)[:, :128] @ w[1, 128:, :128].T + fake_quantized(x)[:, 128:] @ w[by][128:, 128:].T
        ),
    ],
    ids=["a slice", "of a transpose", "reshaped", "of experts", "along K"],
)
def test_views_take_their_scales_along(data, program):
    def of_arrays(x, codes, scales, ends):
        return program(x, gw.dequantize(codes, scales, TILES), gw.groups(ends)).float()

    x, w = data.normal(20, 256), uneven(data, 2, 256, 256)
    wanted = restored(*quantized(x, ROWS), ROWS) @ restored(*w, TILES)[1, 128:].T
    np.testing.assert_allclose(gw.fuse(of_arrays)(x, *w, np.array([0, 20], np.int32)), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("message", "program"),
    [
        ("block is \\(1, 64\\); use one of", lambda x, w, s: gw.quantize(x, "e4m3", (1, 64))),
        ("dtype is bf16; use 'e4m3' or 'e5m2'", lambda x, w, s: gw.quantize(x, "bf16", ROWS)),
        ("the codes `s` are fp32", lambda x, w, s: gw.dequantize(s, w, TILES)),
        ("its scales must have \\(256, 2\\); `s` has \\(2, 2\\)", lambda x, w, s: gw.dequantize(w, s, ROWS)),
        ("`s` must have \\(256, 1\\)", lambda x, w, s: gw.dequantize(w, s, (1, None))),
        ("slice starts within a block", lambda x, w, s: fake_quantized(x) @ gw.dequantize(w, s, TILES)[100:].T),
        ("change within 128 of K", lambda x, w, s: fake_quantized(x).T @ fake_quantized(x)),
        ("e8m0 can only be read", lambda x, w, s: s.to("e8m0")),
    ],
)
def test_mistakes_are_refused_by_name(data, message, program):
    with pytest.raises(gw.ProgramError, match=message):
        gw.fuse(program)(data.normal(8, 256), *uneven(data, 256, 256))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_gradients_pass_through_quantising_and_not_into_block_scales(data, block):
    x, w, dy = data.normal(20, 256), data.weight(136, 256, dtype="fp32"), data.normal(20, 136)
    (dw,) = gw.vjp(lambda x, w: fake_quantized(x) @ fake_quantized(w, block).T, "w")(x, w, grad=dy)
    wanted = wide(dy).T @ restored(*quantized(x, ROWS), ROWS)
    assert np.linalg.norm(dw - wanted) < 2**-8 * np.linalg.norm(wanted)
    with pytest.raises(gw.ProgramError, match="the block scales `w_scales` have no gradient; detach them"):
        gw.vjp(linear, "w_scales")(x, *quantized(w, TILES), grad=dy)


def test_lora_trains_on_a_quantised_weight(bench, data):
    def lora(x, w, w_scales, a, b):
        return x @ gw.dequantize(w, w_scales, TILES).T + (x @ a.T) @ b.T

    arguments = data.normal(40, 144), *uneven(data, 136, 144), data.weight(8, 144), data.weight(136, 8)
    bench.check(lora, *arguments)
    bench.check(gw.vjp(lora, ("x", "a", "b")), *arguments, keywords={"grad": data.normal(40, 136)})


@pytest.mark.usefixtures("plans_only")
@pytest.mark.parametrize("rows", [16, 4096])
def test_no_pass_lies_between_the_gemms(rows):
    def weight(*shape):
        return gw.Spec(shape, "e4m3"), gw.Spec((*shape[:-2], shape[-2] // 128, shape[-1] // 128), "fp32")

    x, gain = gw.Spec((rows, 2048), "bf16"), gw.Spec((2048,), "bf16")
    dense = weight(12288, 2048), weight(12288, 2048), weight(2048, 12288)
    assert kernels_of(swiglu, x, gain, *dense) == ["rows", "gemm", "gemm"]
    routed = weight(128, 1536, 2048), weight(128, 2048, 768), gw.Spec((rows, 8), "int64"), gw.Spec((rows, 8), "bf16")
    assert [each for each in kernels_of(experts, x, *routed) if each != "route"] == ["rows", "gemm", "gemm", "rows"]


@pytest.mark.usefixtures("plans_only")
def test_ampere_refuses_it_by_name(data):
    with pytest.raises(gw.UnsupportedError, match="e4m3, which needs sm_89 or later, and arch is sm_80"):
        gw.fuse(linear, arch="sm_80").compile(data.normal(8, 128), *uneven(data, 8, 128))


# Inputs that broke similar kernels.


def ones(rows, k, scales):
    return np.ones((rows, k), E4M3), np.array(scales, np.float32)


def test_a_block_of_zeros_does_not_divide_by_zero(bench):
    x = np.repeat(np.array([[0, 3.5]], ml_dtypes.bfloat16), 128, -1)
    assert (bench.check(linear, x, *ones(8, 256, [[1, 1]])) == 448).all()


def test_a_tiny_block_has_the_least_scale(bench):
    codes, scales = bench.check(lambda x: gw.quantize(x, "e4m3", ROWS), np.full((1, 128), 1e-37, np.float32))
    assert not wide(codes).any() and scales[0, 0] == np.float32(1e-12) / np.float32(448)


def test_a_tiny_scale_is_not_lost(bench):
    got = bench.check(
        lambda x, w, s: linear(x, w, s).float(), np.ones((1, 128), ml_dtypes.bfloat16), *ones(8, 128, [[1e-23]])
    )
    np.testing.assert_allclose(got, 1.28e-21, rtol=1e-6)


def test_partial_blocks_have_their_own_scales(bench):
    got = bench.check(product, *ones(1, 192, [[1, 1]]), *ones(130, 192, [[1, 2], [4, 8]]))
    assert got[0].tolist() == [256] * 128 + [1024] * 2


@pytest.mark.parametrize("order", ["row", "col"])
def test_scales_are_read_by_their_strides(bench, order):
    w, scales = ones(256, 256, [[1, 2], [4, 8]])
    got = bench.check(product, *ones(1, 256, [[1, 1]]), w, laid_out(scales, order))
    assert got[0].tolist() == [384] * 128 + [1536] * 128


def test_a_block_that_is_not_finite_spoils_only_itself(bench, data):
    x = data.normal(3, 256)
    x[0, 5], x[1, 200] = np.inf, np.nan
    got = wide(bench.check(fake_quantized, x))
    assert np.isnan(got[0, :128]).all() and np.isnan(got[1, 128:]).all() and np.isfinite(got).sum() == 512
