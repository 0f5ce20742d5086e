"""Chains beyond what registers and shared memory hold: slices, the weight ring, deep inputs, norms and cuts."""

from itertools import pairwise

import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import ARCHS, FUSED, PATHS, Data, laid_out
from tests.support.programs import (
    biased_chain,
    biased_integers,
    forms,
    gated_integers,
    linear,
    linear_integers,
    relu_chain,
    swiglu_mlp,
)

STREAMED = {"streamed": [0, 1], "warpgroups": 2}


def form_arrays(shapes, dtype):
    data, m = Data(dtype=dtype), shapes[0][0]
    return [
        data.weight(*shape) if len(shape) == 2 and shape[0] != m else data.normal(*shape) if shape else 0.5
        for shape in shapes
    ]


@pytest.mark.parametrize("name", forms(0))
def test_each_form_with_its_plan_for_many_rows(bench, name):
    program, shapes, dtype = forms(1 << 18)[name]
    specs = (gw.Spec(shape, dtype) if shape else 0.5 for shape in shapes)
    plan = gw.fuse(program).compile(*specs, plan=FUSED).plan
    bench.check(program, *form_arrays(forms(301)[name][1], dtype), plan=plan.choices)


@pytest.mark.parametrize("path", PATHS)
def test_streaming_on_every_path(bench, path):
    bench.check(biased_chain, *biased_integers(Data(), 1100, [48, 584, 72]), exact=True, plan=STREAMED, **path)


@pytest.mark.parametrize(
    "plan",
    [
        {"slice": 64, "overlap": True, "stagger": False, "cluster": 1},
        {"slice": 128, "overlap": True, "parked": True, "cluster": 2},
        {"slice": 64, "stagger": True, "warpgroups": 3, "cluster": 2},
        {"slice": 128, "stagger": False, "slots": 2, "warpgroups": 1},
        {"slice": 32, "warp_rows": 32, "streamed": [1], "stages": 0},
        {"slice": 64, "streamed": [0], "parked": True},
        {"slice": 64, "streamed": [], "overlap": True},
    ],
    ids=str,
)
def test_pinned_plans_of_a_wide_layer(bench, plan):
    bench.check(biased_chain, *biased_integers(Data(), 1100, [80, 456, 40]), exact=True, plan=STREAMED | plan)


def starting_biases(program, *arrays, **options):
    return gw.fuse(program, **options).compile(*arrays).explain().count("which the sums start from")


@pytest.mark.parametrize(
    ("arch", "pins"),
    [
        ("sm_90", {"paired": [0], "parked": True, "streamed": [0, 1, 2], "stagger": False, "cluster": 2}),
        ("sm_90", {"paired": [0], "overlap": True, "slice": 32, "streamed": []}),
        ("sm_80", {"paired": [0], "streamed": []}),
        ("sm_75", {"paired": [0], "streamed": [0, 1]}),
    ],
    ids=str,
)
def test_sums_that_start_from_their_bias(bench, arch, pins):
    """Only the first layer's can: the second's are running, and the third's are an output."""
    arrays, options = biased_integers(Data(), 450, [40, 328, 24, 8], (2,)), {"plan": pins | {"warpgroups": 3}}
    bench.check(biased_chain, *arrays, exact=True, arch=arch, **options)
    assert starting_biases(biased_chain, *arrays, arch=arch, **options) == 1


@pytest.mark.parametrize(
    ("hidden", "count"),
    [
        pytest.param(lambda z, u, b, c: gw.clamp(b + z, -2, 2) * (u + c), 2, id="gated"),
        pytest.param(lambda z, u, b, c: gw.clamp(z + b, -2, 2) * (u + b) + c, 0, id="a bias used twice"),
        pytest.param(lambda z, u, b, c: gw.maximum(z + b, z) * (u - c), 0, id="sums used twice"),
    ],
)
def test_only_a_bias_that_nothing_else_needs_starts_the_sums(bench, hidden, count):
    def program(x, gate, up, b, c, down):
        return (gw.clamp(hidden(x @ gate.T, x @ up.T, b, c), -9, 9) @ down.T).to("fp32")

    data, options = Data(), {"plan": {"warpgroups": 3, "streamed": []}}
    arrays = [*gated_integers(data, 300, 40, 32), data.integers(8, 40)]
    arrays[3][5] = np.inf
    bench.check(program, *arrays, exact=True, **options)
    assert starting_biases(program, *arrays, **options) == count


@pytest.mark.parametrize("streamed", [[], [0, 1]], ids=str)
@pytest.mark.parametrize(("k", "columns"), [(64, 64), (64, 128), (128, 64), (128, 128)])
def test_a_left_operand_in_registers_outlives_a_loop_of_slices(bench, k, columns, streamed):
    """These are the shapes in which ptxas 13.0 would overwrite it."""
    plan = {"slice": columns, "paired": [0], "parked": False, "overlap": False, "streamed": streamed, "warpgroups": 2}
    bench.check(biased_chain, *biased_integers(Data(), 300, [k, 384, columns]), exact=True, plan=plan)


@pytest.mark.parametrize("copy", ["tma", "cp_async", "sync"])
def test_a_computed_left_operand_is_parked(bench, copy):
    plan = {"parked": True, "paired": [1], "warpgroups": 2}
    bench.check(biased_chain, *biased_integers(Data(), 700, [24, 88, 320, 40]), exact=True, copy=copy, plan=plan)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("streamed", [[], [0]], ids=str)
def test_a_deep_input_in_several_passes(bench, arch, streamed):
    plan = {"deep": True, "slice": 32, "streamed": streamed}
    bench.check(biased_chain, *biased_integers(Data(), 700, [330, 40, 70]), exact=True, arch=arch, plan=plan)


@pytest.mark.parametrize("hidden", [64, 224, 320])
def test_a_streamed_layer_that_is_paired_and_overlapped(bench, hidden):
    """NVVM 13.0 once inverted the test of its loaders' loop, and the kernel hung."""
    plan = {"streamed": [0, 1], "paired": [0], "overlap": True, "slice": 32, "cluster": 1, "stagger": False}
    bench.check(biased_chain, *biased_integers(Data(), 300, [112, hidden, 112]), exact=True, plan=plan)


@pytest.mark.parametrize("streamed", [[], [0, 1, 2]])
def test_tiles_that_are_padded_to_whole_lines(bench, streamed):
    plan = {"whole_lines": True, "streamed": streamed, "stages": 2}
    bench.check(biased_chain, *biased_integers(Data(), 300, [72, 136, 40, 24]), exact=True, plan=plan)


def test_one_kernel_serves_every_run_time_k(bench):
    sources = set()
    for k in (8, 64, 200, 1000):
        arrays = biased_integers(Data(), 300, [k, 64, 24])
        bench.check(biased_chain, *arrays, exact=True, plan={"run_time_k": True})
        plan = {"run_time_k": True, "warpgroups": 2, "slice": 64, "paired": [], "stagger": False, "cluster": 1}
        sources.add(
            bench.fuse(
                biased_chain, plan=plan | {"stages": 2, "slots": 4, "staging": 0, "warp_rows": 16, "overlap": False}
            )
            .compile(*arrays)
            .source
        )
    assert len(sources) == 1


@pytest.mark.parametrize("arch", ARCHS)
def test_one_gemm_kernel_serves_every_run_time_k(bench, arch):
    plan, sources = {"run_time_k": True}, set()
    for k in (200, 8, 64, 1000):
        arrays = linear_integers(Data(), 150, 72, k)
        compiled = bench.fuse(linear, arch=arch, plan=plan).compile(*arrays)
        plan = compiled.plan.choices
        bench.check(linear, *arrays, exact=True, arch=arch, plan=plan)
        sources.add(compiled.source)
    assert len(sources) == 1


@pytest.mark.parametrize("arch", ARCHS)
def test_column_major_everywhere(bench, arch):
    arrays = [laid_out(each, "col") for each in biased_integers(Data(), 264, [304, 64, 520, 56])]
    plan = {"streamed": [0, 1, 2], "deep": True}
    bench.check(biased_chain, *arrays, exact=True, out_layout={"order": "col"}, arch=arch, plan=plan)


@pytest.mark.parametrize("streamed", [[0, 1], [1]], ids=str)
def test_per_batch_weights_stream(bench, streamed):
    arrays = biased_integers(Data(), 150, [32, 320, 24], (7,))
    bench.check(biased_chain, *arrays, exact=True, plan={"streamed": streamed})


@pytest.mark.parametrize("arch", ["sm_90", "sm_89"])
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("widths", [[48, 80, 24], [400, 64, 608, 40]], ids=str)
def test_fp8_chains(bench, arch, fast_accum, widths):
    def program(x, *weights):
        for w in weights:
            x = gw.clamp(x @ w.T * 2, -8, 8)
        return x

    data = Data(dtype="e4m3")
    weights = [data.integers(n, k, density=4 / k) for k, n in pairwise(widths)]
    x = data.integers(200, widths[0], dtype="e5m2")
    bench.check(program, x, *weights, exact=True, arch=arch, fast_accum=fast_accum, plan=FUSED)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("cuts", [[], [1, 2, 3]], ids=["fused", "apart"])
def test_norms_keep_their_digits_under_a_large_mean(bench, arch, cuts):
    def program(x, w1, w2, eps):
        return gw.rms_norm(gw.layer_norm(x @ w1.T + 1000, eps=eps) @ w2.T).to("fp32")

    data = Data()
    arrays = data.normal(150, 24), data.weight(77, 24), data.weight(21, 77), 1e-3
    y = bench.check(program, *arrays, arch=arch, plan={"cuts": cuts})
    np.testing.assert_allclose(y, gw.fuse(program)(*arrays), atol=5e-3)


@pytest.mark.parametrize(("width", "lanes"), [(5, 1), (100, 4), (1000, 32), (3001, 256)])
def test_the_rows_kernel(bench, width, lanes):
    def program(x, gamma, row, w):
        h = gw.rms_norm(gw.layer_norm(x * row, gamma) + 1)
        return h.to("fp32"), h @ w.T

    data, plan = Data(), {"cuts": [2], "kernels": [{"lanes": lanes}, {}]}
    arrays = data.normal(2, 35, width), data.normal(width), data.normal(35, 1, dtype="fp32"), data.weight(8, width)
    bench.check(program, *arrays, plan=plan)


@pytest.mark.parametrize(("arch", "width"), [("sm_86", 50_000), ("sm_90", 33_000), ("sm_75", 33_000)])
def test_a_long_row_waits_in_shared_memory_as_far_as_it_fits(bench, data, arch, width):
    program, x = lambda x, scale: gw.log_softmax(x * scale), data.normal(5, width)
    bench.check(program, x, data.normal(5, 1), arch=arch)
    assert ("gw::KeptRow" in gw.fuse(program).compile(x, x[:, :1], arch=arch).source) == (arch != "sm_75")


@pytest.mark.parametrize("cuts", [[], [1], [1, 2]], ids=str)
def test_a_computed_column_is_broadcast(bench, cuts):
    def program(x, gate, w):
        return gw.relu(x @ gate.T) * (x @ w.T) @ w

    data = Data()
    arrays = data.integers(90, 32), data.integers(1, 32, density=0.2), data.integers(40, 32, density=0.1)
    bench.check(program, *arrays, exact=True, plan={"cuts": cuts})


@pytest.mark.parametrize("cuts", [[], [1]], ids=str)
def test_reductions_of_any_layer(bench, cuts):
    def program(x, w1, w2):
        h = gw.relu(x @ w1.T)
        y = h @ w2.T
        return y, gw.absmax(h), h.sum(-2), y.sum(-1), gw.absmax(y)

    data = Data()
    arrays = data.integers(333, 24), data.integers(300, 24, density=0.2), data.integers(20, 300, density=0.02)
    bench.check(program, *arrays, exact=True, plan={"cuts": cuts})


@pytest.mark.sample(1)
@pytest.mark.parametrize("arch", ARCHS)
def test_layers_too_large_to_fuse(bench, arch):
    data = Data()
    arrays = data.normal(2, 40, 520), data.weight(700, 520), data.weight(700, 520), data.weight(520, 700)
    assert len(bench.fuse(swiglu_mlp, arch=arch).compile(*arrays).plan.main_kernels) == 2
    bench.check(swiglu_mlp, *arrays, arch=arch)


def test_64_layers(bench):
    data = Data()
    shuffles = [np.eye(32, dtype=np.float16)[data.random.permutation(32)] for _ in range(64)]
    bench.check(relu_chain, data.integers(100, 32), *shuffles, exact=True)
