"""The gemm kernel: schedules, types, epilogues, reductions and layouts."""

import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import ARCHS, PATHS, Data, laid_out
from tests.support.programs import gated, gated_integers, linear, linear_integers

FP8_ARCHS = ["sm_90", "sm_89"]


def plan(schedule, warpgroups, tile_m, tile_n, **more):
    pins = {"swap": False, "cluster_m": 1, "cluster_n": 1, "split_k": 1, "stages": 3}
    return pins | {"schedule": schedule, "warpgroups": warpgroups, "tile_m": tile_m, "tile_n": tile_n} | more


def describe(pins):
    return "-".join(str(value) for value in pins.values())


HOPPER_PLANS = [
    plan("cooperative", 1, 64, 16),
    plan("cooperative", 2, 128, 128, cluster_m=2),
    plan("cooperative", 2, 256, 48, cluster_n=2, band=1),
    plan("cooperative", 3, 192, 32, staging=0),
    plan("cooperative", 1, 64, 64, cluster_m=2, cluster_n=2, band=2),
    plan("cooperative", 2, 128, 32, split_k=2, cluster_n=2),
    plan("pingpong", 2, 64, 112, stages=2),
    plan("pingpong", 2, 128, 64, cluster_m=2),
    plan("pingpong", 2, 64, 32, split_k=3, stages=5),
    plan("cooperative", 1, 16, 64, swap=True, split_k=3),
    plan("cooperative", 2, 48, 128, swap=True, cluster_n=2, staging=1024),
    plan("pingpong", 2, 32, 64, swap=True, cluster_m=2),
    plan("cooperative", 2, 128, 32, stream_k=1, cluster_m=2),
    plan("pingpong", 2, 64, 48, stream_k=1),
    plan("multistage", 2, 128, 64),
    plan("multistage", 1, 64, 32, stages=2, split_k=2),
]
MMA_SYNC_PLANS = [
    plan("multistage", 2, 128, 128, stages=2),
    plan("multistage", 1, 16, 64, split_k=3, stages=4),
    plan("multistage", 1, 64, 96, blocks_per_sm=1),
    plan("multistage", 1, 64, 32, blocks_per_sm=1, stream_k=1),
]
PLANS = [
    *(pytest.param("sm_90", pins, id=describe(pins)) for pins in HOPPER_PLANS),
    *(pytest.param("sm_89", pins, id=f"sm_89-{describe(pins)}") for pins in MMA_SYNC_PLANS),
]


@pytest.mark.sample(None)
@pytest.mark.parametrize("path", PATHS)
def test_every_path_is_exact(bench, path):
    bench.check(linear, *linear_integers(Data(), 300, 280, 328), exact=True, **path)


@pytest.mark.parametrize("arch", ["sm_86", "sm_100", "sm_120"])
def test_other_architectures(bench, arch):
    bench.check(gated, *gated_integers(Data(dtype="bf16"), 200, 136, 264), exact=True, arch=arch)


@pytest.mark.parametrize(("arch", "pins"), PLANS)
def test_every_schedule_on_a_gated_gemm(bench, arch, pins):
    bench.check(gated, *gated_integers(Data(), 410, 264, 328), exact=True, arch=arch, plan=pins)


@pytest.mark.parametrize(("arch", "pins"), PLANS)
def test_every_schedule_with_promoted_fp8(bench, arch, pins):
    bench.check(linear, *linear_integers(Data(dtype="e4m3"), 270, 200, 400), exact=True, arch=arch, plan=pins)


@pytest.mark.parametrize(("arch", "pins"), PLANS[1::2])
def test_every_schedule_column_major(bench, arch, pins):
    arrays = [laid_out(each, "col") for each in gated_integers(Data(dtype="bf16"), 264, 136, 200)]
    bench.check(gated, *arrays, exact=True, out_layout={"order": "col"}, arch=arch, plan=pins)


@pytest.mark.parametrize(
    "pins", [plan("cooperative", 2, 128, 256, cluster_m=2), plan("pingpong", 2, 128, 176)], ids=describe
)
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_the_largest_tiles(bench, dtype, pins):
    bench.check(linear, *linear_integers(Data(dtype=dtype), 520, 528, 272), exact=True, fast_accum=True, plan=pins)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 384, 1024), (7, 3, 13), (65, 129, 33), (130, 50, 250), (5, 8, 0)], ids=str
)
def test_odd_sizes(bench, arch, sizes):
    bench.check(gated, *gated_integers(Data(), *sizes), exact=True, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "layout", [{"pad": 8}, {"pad": 2}, {"shift": 1}, {"step": 2}, {"order": "col", "pad": 1}], ids=str
)
def test_any_layout(bench, arch, layout):
    arrays = [laid_out(each, **layout) for each in linear_integers(Data(), 136, 72, 200)]
    bench.check(linear, *arrays, exact=True, out_layout=layout, arch=arch)


@pytest.mark.parametrize("path", PATHS)
def test_ragged_sizes_in_padded_buffers(bench, path):
    arrays = [laid_out(each, pad=-each.shape[-1] % 8) for each in linear_integers(Data(), 150, 77, 333)]
    bench.check(linear, *arrays, exact=True, out_layout={"pad": 3}, **path)


def test_gate_and_up_in_different_orders(bench):
    x, gate, up, *biases = gated_integers(Data(), 70, 48, 96)
    bench.check(gated, x, laid_out(gate, "col"), up, *biases, exact=True)


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_halves_of_one_weight_and_both_branches_returned(bench, arch):
    def program(x, w):
        n = w.shape[0] // 2
        gate, up = x @ w[:n].T, x @ w[n:].T
        return gw.silu(gate) * up, gate.to("fp32"), up

    data = Data()
    bench.check(program, data.normal(150, 136), data.weight(176, 136), arch=arch)


@pytest.mark.parametrize(("arch", "swap"), [("sm_90", False), ("sm_90", True), ("sm_80", False), ("sm_75", False)])
def test_every_kind_of_operand(bench, arch, swap):
    def program(x, w, c, alpha, beta, single, column, wide_column, row):
        return (alpha * (x @ w.T) * row * wide_column + beta * c - column + single).to("fp32")

    data = Data()
    operands = [
        data.integers(1, dtype="fp32"),
        data.integers(104),
        data.integers(104, dtype="fp32"),
        data.integers(90, 1),
    ]
    arrays = data.integers(90, 72), data.integers(104, 72), data.integers(90, 104), 2, 0.5, *operands
    bench.check(program, *arrays, exact=True, arch=arch, plan={"swap": swap})


@pytest.mark.parametrize("arch", FP8_ARCHS)
@pytest.mark.parametrize(
    "types",
    [("e4m3", "e4m3", "e4m3"), ("e4m3", "e5m2", "fp16"), ("e5m2", "e4m3", "e5m2"), ("e5m2", "e5m2", "fp32")],
    ids=str,
)
@pytest.mark.parametrize("fast_accum", [False, True])
def test_fp8_with_every_kind_of_scale(bench, arch, types, fast_accum):
    def program(x, gate, up, s_rows, s_gate, s_up, s_out):
        return (gw.silu(x @ gate.T * s_rows * s_gate) * (x @ up.T * s_up) * s_out).to(types[2])

    data = Data(dtype="fp32")
    arrays = data.normal(100, 528, dtype=types[0]), *(data.normal(96, 528, dtype=types[1]) for _ in range(2))
    scales = data.normal(100, 1), data.normal(96, scale=0.05), data.normal(1), 3.0
    bench.check(program, *arrays, *scales, arch=arch, fast_accum=fast_accum)


@pytest.mark.parametrize("arch", FP8_ARCHS)
def test_fp8_in_any_order(bench, arch):
    arrays = [laid_out(each, "col") for each in linear_integers(Data(dtype="e4m3"), 48, 80, 144)]
    bench.check(linear, *arrays, exact=True, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("shared", [[], [0], [1], [1, 2]], ids=str)
def test_batches(bench, arch, shared):
    arrays = linear_integers(Data(), 70, 40, 136, batch=(5,))
    arrays = [each[0] if at in shared else each for at, each in enumerate(arrays)]
    bench.check(linear, *arrays, exact=True, arch=arch, plan={"split_k": 2} if shared == [1] else {})


def reductions(x, w, b):
    z = x @ w.mT + b
    return z, gw.absmax(z), z.sum(-1), z.sum(-2)


@pytest.mark.parametrize(
    ("arch", "pins"), [("sm_75", {}), *(each for each in PLANS[::2] if not each.values[1]["swap"])]
)
def test_reductions(bench, arch, pins):
    bench.check(reductions, *linear_integers(Data(), 300, 150, 200, batch=(2,)), exact=True, arch=arch, plan=pins)


@pytest.mark.parametrize("sizes", [(1, 40, 16), (0, 40, 16), (9, 0, 16)], ids=str)
def test_reductions_of_one_row_and_of_nothing(bench, sizes):
    x, w, b = linear_integers(Data(), *sizes, batch=(3,))
    bench.check(reductions, x, w[0], b[0], exact=True)


@pytest.mark.parametrize("swap", [False, True])
def test_absmax_ignores_padding_and_keeps_nan(bench, swap):
    def program(x, w):
        return gw.absmax(x @ w.T - 100)

    x, w = np.ones((20, 32), np.float16), np.full((24, 32), 3, np.float16)
    assert bench.check(program, x, w, plan={"swap": swap}) == 4
    x[7, 1] = np.nan
    assert np.isnan(bench.check(program, x, w, plan={"swap": swap}))


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
@pytest.mark.parametrize(("n", "pad"), [(256, 0), (200, 0), (100, 4), (98, 0), (99, 0), (48, 0)])
def test_a_residual_in_runs_of_every_length(bench, data, arch, n, pad):
    def program(x, w, c):
        return x @ w.T + c

    c = laid_out(data.normal(150, n, scale=30), pad=pad)
    bench.check(program, data.integers(150, 32), data.integers(n, 32), c, exact=True, arch=arch)


def test_pins_go_to_the_family_that_has_those_fields(bench, data):
    def program(x, w):
        return gw.relu(x @ w.T)

    x, w = data.integers(70, 64), data.integers(48, 64)
    bench.check(program, x, w, exact=True, plan={"slice": 32})
    assert gw.fuse(program).compile(x, w, plan={"slice": 32}).plan.choices["slice"] == 32
    assert "tile_m" in gw.fuse(program).compile(x, w, plan={"stages": 2}).plan.choices
    with pytest.raises(gw.ArgumentError, match="the gemm kernel has no field 'slice'"):
        gw.fuse(program).compile(x, w, plan={"slice": 32, "tile_m": 64})


def test_an_epilogue_may_read_many_matrices(bench, data):
    matrices = [data.integers(20, 40, dtype="fp32") for _ in range(16)]
    bench.check(lambda x, w, rest: sum(rest, x @ w.T), data.integers(20, 8), data.integers(40, 8), matrices, exact=True)


@pytest.mark.usefixtures("plans_only")
def test_a_pin_that_needs_small_tiles_gets_them():
    specs = gw.Spec((65536, 1024), "bf16"), gw.Spec((4096, 1024), "bf16")
    assert gw.fuse(lambda x, w: x @ w.T, plan={"stages": 12}).compile(*specs).plan.choices["stages"] == 12
