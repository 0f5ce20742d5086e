"""What programs mean on the host, against arithmetic written out here, and the judge that holds kernels to it."""

import math

import ml_dtypes
import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir import ops
from gemmweave.ir.tolerance import judge
from tests.support.harness import Data, graph_of, operations_missing_from, wide
from tests.support.programs import block

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def elementwise(function, values, dtype="fp32"):
    """`function` of fp32 values, which reach it as the bias of a zero product."""
    values = np.asarray(values, np.float32)
    x, w = np.zeros((1, 1), np.float16), np.zeros((len(values), 1), np.float16)
    return gw.fuse(lambda x, w, v: function(x @ w.T + v).to(dtype))(x, w, values)[0]


def gelu(v):
    return v * math.erfc(-v / math.sqrt(2)) / 2


def gelu_tanh(v):
    return v * (1 + math.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2


# These pass a NaN on.
ARITHMETIC = {
    "add": (lambda v: 1 + v + v, lambda v: 1 + 2 * v),
    "subtract": (lambda v: (3 - v) - 1, lambda v: 2 - v),
    "multiply": (lambda v: np.float32(3) * v * v, lambda v: 3 * v * v),
    "divide": (lambda v: 2 / (v + 20) / 4, lambda v: 0.5 / (v + 20)),
    "negate": (lambda v: -v, lambda v: -v),
    "relu": (gw.relu, lambda v: max(v, 0)),
    "leaky_relu": (gw.leaky_relu, lambda v: v if v > 0 else v / 100),
    "steep leaky_relu": (lambda v: gw.leaky_relu(v, slope=1.3), lambda v: v if v > 0 else 1.3 * v),
    "gelu": (gw.gelu, gelu),
    "gelu by tanh": (lambda v: gw.gelu(v, approximate="tanh"), gelu_tanh),
    "quotient": (lambda v: ops.quotient(v, 3), lambda v: v / 3),
    "next_power_of_two": (ops.next_power_of_two, lambda v: 2 ** math.ceil(math.log2(v)) if v > 0 else v),
    "normal_cdf": (ops.normal_cdf, lambda v: math.erfc(-v / math.sqrt(2)) / 2),
    "gate of the tanh gelu": (lambda v: ops.gelu_tanh_gate(v) * v, gelu_tanh),
    "silu": (gw.silu, lambda v: v / (1 + math.exp(-v))),
    "sigmoid": (gw.sigmoid, lambda v: (1 + math.tanh(v / 2)) / 2),
    "tanh": (gw.tanh, math.tanh),
    "exp": (gw.exp, math.exp),
    "abs": (gw.abs, abs),
    "square": (gw.square, lambda v: v * v),
    "sqrt": (lambda v: gw.sqrt(v + 10), lambda v: math.sqrt(v + 10)),
    "rsqrt": (lambda v: gw.rsqrt(v + 11), lambda v: (v + 11) ** -0.5),
    "log": (lambda v: gw.log(v + 11), lambda v: math.log(v + 11)),
    "log1p": (lambda v: gw.log1p(v / 16), lambda v: math.log1p(v / 16)),
    "power": (lambda v: ops.power(v + 10, 1.5), lambda v: (v + 10) ** 1.5),
    "sin": (gw.sin, math.sin),
    "cos": (gw.cos, math.cos),
    "erf": (gw.erf, math.erf),
    "erf near zero": (lambda v: gw.erf(v / 4096), lambda v: math.erf(v / 4096)),
    "softplus": (gw.softplus, lambda v: math.log1p(math.exp(v))),
    "steep softplus": (lambda v: gw.softplus(v, 2, 3), lambda v: v if v > 1.5 else math.log1p(math.exp(2 * v)) / 2),
    "elu": (lambda v: gw.elu(v, alpha=2), lambda v: v if v > 0 else 2 * math.expm1(v)),
    "mish": (gw.mish, lambda v: v * math.tanh(math.log1p(math.exp(v)))),
    "hardswish": (gw.hardswish, lambda v: v * min(max(v + 3, 0), 6) / 6),
    "clamp": (lambda v: gw.clamp(v, -1, 6), lambda v: min(max(v, -1), 6)),
    "clamp above": (lambda v: gw.clamp(v, high=6), lambda v: min(v, 6)),
    "maximum": (lambda v: gw.maximum(1, v), lambda v: max(1, v)),
    "minimum": (lambda v: gw.minimum(v, 1), lambda v: min(v, 1)),
}
CHOICES = {
    "<": (lambda v: v < 1,) * 2,
    "<=": (lambda v: v <= 1,) * 2,
    ">": (lambda v: v > 1,) * 2,
    ">=": (lambda v: v >= 1,) * 2,
    "==": (lambda v: v == 1,) * 2,
    "!=": (lambda v: v != 1,) * 2,
    "masks add up": (lambda v: (v > 0) + (v > 1),) * 2,
    "where": (lambda v: gw.where(v > 1, v, -2), lambda v: v if v > 1 else -2),
    "where not zero": (lambda v: gw.where(v, 1, 2), lambda v: 1 if v else 2),
}


def test_no_operation_is_left_out():
    assert operations_missing_from([traced for traced, _ in (ARITHMETIC | CHOICES).values()]) == []


@pytest.mark.parametrize("name", ARITHMETIC | CHOICES)
def test_every_elementwise_operation(name):
    traced, plain = (ARITHMETIC | CHOICES)[name]
    points = [step / 8 for step in range(-80, 81)]
    np.testing.assert_allclose(elementwise(traced, points), [float(plain(v)) for v in points], rtol=2e-6, atol=1e-9)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_nan_propagates(name):
    assert np.isnan(elementwise(ARITHMETIC[name][0], [np.nan, 1])).tolist() == [True, False]


def test_activations_at_known_points():
    assert elementwise(gw.gelu, [-3]) == pytest.approx([-0.004050], abs=1e-6)
    assert elementwise(lambda v: gw.gelu(v, "tanh"), [-3]) == pytest.approx([-0.003637], abs=1e-6)
    assert elementwise(lambda v: gw.leaky_relu(v, 1.3), [2, -2]) == pytest.approx([2, -2.6])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", [gw.gelu, lambda v: gw.gelu(v, "tanh"), gw.silu])
def test_activations_survive_huge_values_quietly(function):
    assert elementwise(function, [-(2.0**100), -200, 200, 2.0**100]).tolist() == [0, 0, 200, 2.0**100]


def test_a_nan_stays_in_its_row():
    x, w = Data().normal(6, 8), Data().normal(8, 8)
    x[3, 2] = np.nan
    y = gw.fuse(lambda x, w: gw.relu(gw.relu(x @ w.T) @ w.T))(x, w)
    assert np.isnan(y).sum(-1).tolist() == [0, 0, 0, 8, 0, 0]


# Rounding


@pytest.mark.parametrize(
    ("dtype", "values", "rounded"),
    [
        ("e4m3", [1000, 465, -1000, np.inf, np.nan], [448, 448, -448, 448, np.nan]),
        ("e5m2", [1e6, -61440, -np.inf, np.nan], [57344, -57344, -57344, np.nan]),
        ("fp16", [65519, 65520, -1e6], [65504, np.inf, -np.inf]),
        ("fp16", [2049, 2051, 2.0**-24, 2.0**-25], [2048, 2052, 2.0**-24, 0]),
        ("bf16", [257, 259], [256, 260]),
        ("e4m3", [17, 19, 2.0**-9], [16, 20, 2.0**-9]),
        ("e5m2", [9, 11], [8, 12]),
    ],
)
def test_casts_round_to_even_and_only_fp8_saturates(dtype, values, rounded):
    np.testing.assert_array_equal(wide(elementwise(lambda v: v, values, dtype)), rounded)


def test_a_cast_in_the_middle_rounds_there():
    assert elementwise(lambda v: v.to("e4m3") + 0.25, [17, 1000]).tolist() == [16.25, 448.25]


def test_sums_and_arithmetic_are_fp32():
    ones = np.ones((1, 4099), np.float16)
    assert gw.fuse(lambda x, w: x @ w.T * 100 - 409000)(ones, ones).item() == 900


def test_a_long_fp8_sum_loses_nothing():
    x = np.ones((1, 16384), E4M3)
    x[0, 0] = 256
    assert gw.fuse(lambda x, w: (x @ w.T).to("fp32"))(x, x).item() == 81919


@pytest.mark.parametrize(("dtype", "rounded"), [(np.float16, 2048), (BF16, 2048), (E4M3, 448)])
def test_a_computed_left_operand_is_rounded_to_its_weights_type_for_that_use_only(dtype, rounded):
    @gw.fuse
    def program(x, a, b):
        h = x @ a.T + 2048
        return (h @ b.T).to("fp32"), h.to("fp32")

    one = np.ones((1, 1), np.float16)
    assert [each.item() for each in program(one, one, one.astype(dtype))] == [rounded, 2049]


def test_gated_scales_stay_separate():
    one = np.ones((1, 1), E4M3)
    gated = gw.fuse(lambda x, gate, up, a, b: (gw.silu(x @ gate.T * a) * (x @ up.T * b)).to("fp32"))
    assert gated(one, one, one, 2, 0.5).item() == pytest.approx(0.8808, abs=1e-4)


@pytest.mark.parametrize(
    ("x_type", "w_type", "result"),
    [(np.float16, np.float16, np.float16), (BF16, BF16, BF16), (E4M3, E4M3, BF16), (E5M2, E4M3, BF16)],
)
def test_an_output_takes_the_first_left_operands_type(x_type, w_type, result):
    y = gw.fuse(lambda x, w, b: b + x @ w.T)(np.ones((2, 4), x_type), np.ones((3, 4), w_type), np.ones(3, np.float32))
    assert y.dtype == result
    assert (wide(y) == 5).all()


def test_an_fp32_input_is_converted_only_where_asked():
    x, w = np.full((1, 1), 257, np.float32), np.ones((1, 1), BF16)
    y = gw.fuse(lambda x, w: x.to(w.dtype) @ w.T - x)(x, w)
    assert (y.dtype, y.item()) == (BF16, -1)


def test_to_sets_an_outputs_type_even_where_it_changes_nothing():
    x, c = np.ones((2, 2), np.float16), np.full((2, 2), 2049, np.float32)
    results = gw.fuse(lambda x, c: (x @ x, c, c.to("fp32"), c.to("fp32").T))(x, c)
    assert [float(each[0, 0]) for each in results] == [2, 2048, 2049, 2049]


def test_empty_axes():
    fused, bias = gw.fuse(lambda x, w, b: gw.relu(x @ w.T + b)), np.array([-1, 2], np.float16)
    assert fused(np.ones((0, 4), np.float16), np.ones((2, 4), np.float16), bias).shape == (0, 2)
    assert fused(np.ones((1, 0), np.float16), np.ones((2, 0), np.float16), bias).tolist() == [[0, 2]]


# Norms and reductions


def test_norms():
    data = Data()
    x, w, scale, shift = data.normal(2, 5, 16), data.weight(12, 16), data.normal(12), data.normal(12)

    @gw.fuse
    def norms(x, w, scale, shift, eps):
        z = x @ w.T + 3
        results = gw.layer_norm(z), gw.layer_norm(z, scale, shift, eps), gw.rms_norm(z), gw.rms_norm(z, scale, eps)
        return [each.to("fp32") for each in results]

    z = wide(x) @ wide(w).T + 3
    mean, variance, square = z.mean(-1)[..., None], z.var(-1)[..., None], (z**2).mean(-1)[..., None]
    expected = [
        (z - mean) / np.sqrt(variance + 1e-5),
        (z - mean) / np.sqrt(variance + 0.5) * scale + shift,
        z / np.sqrt(square + 1e-5),
        z / np.sqrt(square + 0.5) * scale,
    ]
    np.testing.assert_allclose(norms(x, w, scale, shift, 0.5), expected, atol=3e-6)


def test_a_constant_row_normalises_to_zero():
    assert elementwise(gw.layer_norm, [7, 7, 7, 7]).tolist() == [0, 0, 0, 0]


@gw.fuse
def reductions(x, w):
    z = x @ w.T * 1001
    return gw.absmax(z), z.sum(-1), z.sum(axis=-2)


@pytest.mark.parametrize("leading", [(5,), (2, 5), (0,)])
def test_reductions_are_fp32_and_see_unrounded_values(leading):
    x, w = Data().integers(*leading, 8), Data(1).integers(3, 8)
    z = wide(x) @ wide(w).T * 1001
    for got, wanted in zip(reductions(x, w), [np.abs(z).max(initial=0), z.sum(-1), z.sum(-2)], strict=True):
        assert (got.dtype, got.shape) == (np.float32, wanted.shape)
        np.testing.assert_array_equal(got, wanted)


def test_absmax_passes_a_nan_on():
    x = np.array([[1], [np.nan], [5]], np.float16)
    assert np.isnan(reductions(x, x[:1])[0])


# The judge


class Case:
    """A residual block whose sizes end in partial tiles."""

    def __init__(self, dtype):
        data = Data(dtype=dtype)
        self.arguments = [
            data.normal(70, 40),
            data.weight(72, 40),
            data.normal(72),
            data.weight(40, 72),
            data.normal(40),
        ]
        self.right = gw.fuse(block)(*self.arguments)

    def verdict(self, result):
        return judge(graph_of(gw.fuse(block), *self.arguments), self.arguments, [result])


@pytest.fixture(params=["fp16", "bf16"])
def case(request):
    return Case(request.param)


def test_the_judge_accepts_the_result_of_other_arithmetic(case):
    x, w1, b1, w2, b2 = map(wide, case.arguments)
    hidden = wide(np.vectorize(gelu)(x @ w1.T + b1).astype(case.right.dtype))
    for result in (case.right, (x + hidden @ w2.T + b2).astype(case.right.dtype)):
        verdict = case.verdict(result)
        assert (verdict.elements, verdict.mismatches) == (70 * 40, 0)


@pytest.mark.parametrize("direction", [-1, 1])
def test_the_judge_finds_one_element_that_is_a_few_roundings_off(case, direction):
    wrong = case.right.copy()
    step = float(ml_dtypes.finfo(wrong.dtype).eps) * max(abs(float(wrong[33, 7])), 1)
    wrong[33, 7] = float(wrong[33, 7]) + 4 * direction * step
    assert case.verdict(wrong).mismatches == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_judge_finds_one_element_that_is_not_finite(case, value):
    wrong = case.right.copy()
    wrong[-1, -1] = value
    verdict = case.verdict(wrong)
    assert (verdict.mismatches, verdict.max_error) == (1, np.inf)


def test_the_judge_finds_wrong_edges(case):
    repeated_row = np.concatenate([case.right[:-1], case.right[-2:-1]])
    assert 35 <= case.verdict(repeated_row).mismatches <= 40
    x, w1, b1, w2, b2 = case.arguments
    last_term_lost = gw.fuse(block)(x, w1[:-1], b1[:-1], w2[:, :-1], b2)
    assert case.verdict(last_term_lost).mismatches > 100
    assert case.verdict(case.right[:-1]).mismatches == case.right.size


def test_the_judge_wants_a_nan_where_one_belongs(case):
    case.arguments[0][3, 0] = np.nan
    assert case.verdict(case.right).mismatches == 40
    assert case.verdict(gw.fuse(block)(*case.arguments)).mismatches == 0


def test_the_judge_tells_the_two_gelus_apart():
    arguments = [Data().normal(64, 32), Data(1).weight(32, 32)]
    graph = graph_of(gw.fuse(lambda x, w: gw.gelu(x @ w.T)), *arguments)
    by_tanh = gw.fuse(lambda x, w: gw.gelu(x @ w.T, "tanh"))(*arguments)
    assert judge(graph, arguments, [by_tanh]).mismatches > 100


def test_the_judge_refuses_sums_kept_in_fp16():
    x, w = Data().normal(16, 512), Data(1).weight(16, 512)
    total = np.zeros((16, 16), np.float16)
    for k in range(0, 512, 16):
        total = (total + wide(x[:, k : k + 16]) @ wide(w[:, k : k + 16]).T).astype(np.float16)
    assert judge(graph_of(gw.fuse(lambda x, w: x @ w.T), x, w), [x, w], [total]).mismatches > 64


def test_the_judge_checks_reductions():
    arguments = [Data().normal(50, 8), Data(1).normal(3, 8)]
    graph, right = graph_of(reductions, *arguments), reductions(*arguments)
    assert judge(graph, arguments, right).mismatches == 0
    assert judge(graph, arguments, [right[0] * np.float32(1.001), *right[1:]]).mismatches == 1
    assert judge(graph, arguments, [*right[:2], reductions(arguments[0][:-1], arguments[1])[2]]).mismatches == 3
