"""The chain kernel: shapes, plans, epilogues and batches."""

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir import ops
from tests.support.harness import ARCHS, FUSED, PATHS, Data, laid_out, operations_missing_from
from tests.support.programs import biased_chain, biased_integers, block, chain_arrays, relu_chain


@pytest.fixture
def bench(bench):
    bench.defaults = {"plan": FUSED}
    return bench


SMALL = {"warpgroups": 2, "stages": 2}  # the emulator's few SMs then go round every ring


@pytest.mark.parametrize("path", PATHS)
def test_every_path_is_exact(bench, path):
    bench.check(biased_chain, *biased_integers(Data(), 2100, [32, 96, 64, 24]), exact=True, plan=SMALL, **path)


@pytest.mark.parametrize("arch", ["sm_86", "sm_89", "sm_100", "sm_120"])
def test_other_architectures(bench, arch):
    bench.check(biased_chain, *biased_integers(Data(dtype="bf16"), 700, [48, 128, 40]), exact=True, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("widths", [[1, 1, 1], [13, 37, 3], [7, 250, 9, 5], [100, 20, 100], [40, 8, 136]], ids=str)
def test_widths_that_are_no_multiple_of_anything(bench, arch, widths):
    bench.check(biased_chain, *biased_integers(Data(), 150, widths), exact=True, arch=arch)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("widths", [[32, 256, 128, 64], [256, 128, 256], [256, 256, 192], [128] * 6], ids=str)
def test_the_widest_layers(bench, dtype, widths):
    bench.check(relu_chain, *chain_arrays(Data(dtype=dtype), 200, widths))


@pytest.mark.parametrize("m", [1, 10, 63, 64, 65, 1025])
def test_any_number_of_rows(bench, m):
    bench.check(relu_chain, *chain_arrays(Data(), m, [32, 64, 16]))


@pytest.mark.parametrize(
    "plan",
    [
        {"slice": 32},
        {"slice": 32, "overlap": True},
        {"slice": 48, "paired": [0], "overlap": True},
        {"slice": 256, "paired": [0, 1]},
        {"slice": 64, "paired": [1], "warp_rows": 32},
        {"warpgroups": 1, "stages": 1, "staging": 0},
        {"stages": 0},
        {"warpgroups": 1, "share": 2},
        {"warpgroups": 3, "stages": 3, "staging": 512},
    ],
    ids=str,
)
@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=pytest.mark.sweep)])
def test_pinned_plans(bench, arch, plan):
    bench.check(biased_chain, *biased_integers(Data(), 1100, [24, 136, 72, 48]), exact=True, arch=arch, plan=plan)


@pytest.mark.parametrize(
    ("widths", "paired"),
    [([576, 48, 256], []), ([16, 20, 8], []), ([16, 20, 8], [0]), ([16, 70, 8], [0])],
    ids=str,
)
def test_padding_never_reaches_the_next_layer(bench, widths, paired):
    def program(x, w1, w2):
        h = x @ w1.T
        return (gw.sigmoid(h) + 1 / gw.where(h == 0, 0, 1)) @ w2.T  # infinite in the padding, and only there

    y = bench.check(program, *chain_arrays(Data(), 70, widths), plan={"paired": paired})
    assert np.isfinite(y).all()


@pytest.mark.parametrize("arch", ARCHS)
def test_every_kind_of_operand(bench, arch):
    def program(x, w1, w2, number, single, column, row, matrix, wide):
        h = gw.maximum((x @ w1.T) * row + column, single) - matrix * number
        return (h @ w2.T + wide * row).to("fp32")

    data = Data()
    x, w1, w2 = data.integers(130, 24), data.integers(42, 24), data.integers(19, 42, density=0.2)
    operands = [data.integers(1, dtype="fp32"), data.integers(42), data.integers(130, 1, dtype="fp32")]
    operands += [data.integers(130, 42), data.integers(130, 19, dtype="fp32")]
    bench.check(program, x, w1, w2, 2, *operands, exact=True, arch=arch)


def test_a_vector_is_per_column_even_when_m_equals_n(bench):
    bench.check(biased_chain, *biased_integers(Data(), 32, [16, 32, 32]), exact=True)


ELEMENTWISE = {
    "arithmetic": lambda h: -(h - 1.5) * h / (2 + h * h),
    "relu": gw.relu,
    "leaky_relu": lambda h: gw.leaky_relu(h, 1.3),
    "gelu": gw.gelu,
    "gelu_tanh": lambda h: gw.gelu(h, approximate="tanh"),
    "gelus' gates": lambda h: ops.normal_cdf(h) + ops.gelu_tanh_gate(h),
    "quantising": lambda h: ops.quotient(h, 448) * ops.next_power_of_two(h),
    "silu": gw.silu,
    "sigmoid": gw.sigmoid,
    "tanh": gw.tanh,
    "exp": gw.exp,
    "roots": lambda h: gw.sqrt(gw.abs(h)) + gw.rsqrt(gw.square(h) + 1),
    "log": lambda h: gw.log(gw.abs(h)),
    "log1p": gw.log1p,
    "power": lambda h: ops.power(h, -1.7),
    "sin": gw.sin,
    "cos": gw.cos,
    "erf": gw.erf,
    "softplus": lambda h: gw.softplus(h, beta=3),
    "elu": gw.elu,
    "mish": gw.mish,
    "hardswish": gw.hardswish,
    "clamp": lambda h: gw.clamp(h, -1, 2) + gw.clamp(h, high=0.5),
    "extrema": lambda h: gw.maximum(h, -h) - gw.minimum(h, 1),
    "comparisons": lambda h: (h < 0) + 2 * (h <= 1) + 4 * (h > 2) + 8 * (h >= -1) + 16 * (h == 0) + 32 * (h != 1),
    "where": lambda h: gw.where(h > 1, h, float("-inf")),
    "rounding": lambda h: h.to("fp16") * 3,
}


def test_no_operation_is_left_out():
    assert operations_missing_from(ELEMENTWISE.values()) == []


@pytest.mark.parametrize("arch", ["sm_90", "sm_75"])
def test_every_elementwise_operation_over_its_range(bench, arch):
    def program(x, w1, w2):
        h = x @ w1.T @ w2.T
        return tuple(operation(h).to("fp32") for operation in ELEMENTWISE.values())

    magnitudes = np.concatenate([np.linspace(0, 8, 1025), np.geomspace(1e-4, 60, 511)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float16).reshape(-1, 16)
    x[3, 5] = np.nan
    identity = np.eye(16, dtype=np.float16)
    bench.check(program, x, identity, identity, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_residual_block(bench, arch):
    data = Data()
    arrays = (
        data.normal(300, 40),
        data.weight(160, 40),
        data.normal(160),
        data.weight(40, 160),
        data.normal(40),
    )
    bench.check(block, *arrays, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_gating_skips_and_hidden_outputs(bench, arch):
    def program(x, gate, up, inner, down, skip):
        h = gw.relu(x @ gate.T) * (x @ up.T)
        deeper = h + h @ inner.T  # h is rounded for the matmul only
        return deeper @ down.T + x @ skip.T, h

    data = Data()
    weights = (data.integers(n, k, density=0.1) for n, k in [(48, 32), (48, 32), (48, 48), (24, 48), (24, 32)])
    bench.check(program, data.integers(200, 32), *weights, exact=True, arch=arch)


def test_an_input_that_is_computed_first(bench):
    def program(x, scale, w):
        return gw.relu((x * scale) @ w.T) @ w.T  # and a weight that two layers share

    data = Data()
    bench.check(program, data.normal(90, 40, dtype="fp32"), data.normal(40), data.weight(40, 40))


def test_slices_of_one_weight(bench):
    def program(x, w, stack):
        n = w.shape[0] // 2
        return (gw.silu(x @ w[:n].T) * (x @ w[n:].T)) @ stack[1, ::2].T

    data = Data()
    bench.check(program, data.normal(90, 32), data.weight(80, 32), data.weight(2, 32, 40))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("batch", "m"), [(3, 330), (21, 9)])
def test_per_batch_weights_and_biases(bench, path, batch, m):
    bench.check(biased_chain, *biased_integers(Data(), m, [32, 48, 16], (batch,)), exact=True, plan=SMALL, **path)


@pytest.mark.parametrize("shared", [[0], [1, 3], [1, 2, 4], [1, 2, 3, 4]], ids=str)
def test_some_operands_shared_over_the_batch(bench, shared):
    arrays = biased_integers(Data(), 70, [32, 48, 16], (5,))
    bench.check(biased_chain, *(each[0] if at in shared else each for at, each in enumerate(arrays)), exact=True)


def test_leading_axes_of_any_strides(bench):
    data = Data()
    _, *parameters = biased_integers(data, 1, [16, 32, 16])
    x = data.integers(3, 4, 6, 10, 16)
    for view in (
        x,
        x[0, :, :, :7],
        x[:, ::2, :5, :7],
        x.transpose(2, 0, 1, 3, 4),
        x[0, 0, 0, 0],
        x[:, :, :, :1],
    ):
        bench.check(biased_chain, view, *parameters, exact=True)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "layout",
    [
        {"pad": 8},
        {"pad": 2},
        {"pad": 1},
        {"shift": 1},
        {"step": 2},
        {"order": "col"},
        {"order": "col", "pad": 2},
    ],
    ids=str,
)
def test_any_layout(bench, arch, layout):
    arrays = [laid_out(each, **layout) for each in biased_integers(Data(), 136, [40, 96, 64, 48])]
    bench.check(biased_chain, *arrays, exact=True, out_layout=layout, arch=arch)


@pytest.mark.parametrize("path", PATHS)
def test_ragged_widths_in_padded_buffers(bench, path):
    """Every kind of copy then clips in the middle of its 16-byte pieces."""
    arrays = [laid_out(each, pad=-each.shape[-1] % 8) for each in biased_integers(Data(), 99, [13, 37, 21])]
    bench.check(biased_chain, *arrays, exact=True, out_layout={"pad": 3}, **path)


def test_reversed_and_repeated_rows(bench):
    x, w1, b1, w2, b2 = biased_integers(Data(), 80, [16, 32, 16])
    bench.check(biased_chain, x[::-1], w1[:, ::-1], b1[::-1], w2, b2, exact=True)
    repeated = np.ndarray(x.shape, x.dtype, x, 0, (0, 2))
    bench.check(biased_chain, repeated, w1, b1, w2, b2, exact=True)


@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32", "e4m3", "e5m2"])
@pytest.mark.parametrize("staging", [0, 4096])
def test_output_types(bench, dtype, order, staging):
    def program(x, *parameters):
        return biased_chain(x, *parameters).to(dtype)

    arrays = biased_integers(Data(), 144, [16, 32, 96])
    bench.check(program, *arrays, exact=True, out_layout={"order": order}, plan={"staging": staging})


def test_a_transposed_result(bench):
    assert bench.check(lambda x, a, b: (x @ a.T @ b.T).T, *chain_arrays(Data(), 72, [16, 32, 24])).shape == (
        24,
        72,
    )


def test_twelve_layers(bench):
    bench.check(relu_chain, *chain_arrays(Data(), 100, [32] * 13))
