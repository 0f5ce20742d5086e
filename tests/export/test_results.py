"""Exports give the NumPy meaning, through their C API."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.compat.cublaslt import Epilog
from gemmweave.ir.dtypes import DTYPES, FP32
from tests.support import programs
from tests.support.epilogues import assert_real, run_program
from tests.support.harness import Data, laid_out, poisoned, wide
from tests.support.norms import after_a_matmul, arguments_for, assert_accurate, constant_rows, difficult_rows
from tests.support.projects import ExportBench, needs_onednn
from tests.support.random_programs import random_chain, random_gemm, random_program, seeds
from tests.support.special_values import all_pairs, assert_one_meaning, every_operation


def gelu_with_aux(x, w, b):
    z = x @ w.T + b
    return gw.gelu(z, approximate="tanh"), z


def gated_fp8(x, gate, up, s_gate, s_up, s_out):
    return (gw.silu(x @ gate.T * s_gate) * (x @ up.T * s_up) * s_out).to("e4m3")


def test_a_config_serves_any_m_batch_and_first_k(exports, data, tmp_path):
    epilogue = {"tp": "LeakyRelu", "bias": {"addbias": True}, "args": [["float", "slope", 0.5]]}
    layers = [{"mnk": [300, n, k], "epilogue": epilogue} for k, n in ((32, 96), (96, 24))]
    (tmp_path / "chain.json").write_text(json.dumps(layers))

    def arrays(m, k, batch):
        x, w0, b0, w1, b1 = programs.biased_integers(data, m, [k, 96, 24], (batch,))
        return x, w0, b0[:, 0], w1, b1[:, 0]

    library = exports.export(gw.load(tmp_path / "chain.json"), *arrays(300, 32, 1))
    for sizes in ((300, 32, 1), (1, 32, 1), (70, 32, 3), (20_000, 32, 1), (130, 200, 2), (65, 13, 1), (9, 0, 2)):
        given = arrays(*sizes)
        y = poisoned((sizes[2], sizes[0], 24), np.float16)
        exports.run(library, given, (y,))
        x, w0, b0, w1, b1 = given
        np.testing.assert_array_equal(y, gw.fuse(programs.biased_chain)(x, w0, b0[:, None], w1, b1[:, None]))


@pytest.mark.sample(0)
def test_a_pinned_plan_whose_sums_start_from_a_bias(exports, data):
    arrays = programs.biased_integers(data, 450, [40, 328, 24])
    library = exports.export(programs.biased_chain, *arrays, plan={"warpgroups": 3, "streamed": [], "cuts": []})
    assert "which the sums start from" in library.compiled.explain()
    exports.check(library, *arrays, exact=True)


def test_a_gated_fp8_gemm(exports):
    data = Data(dtype="e4m3")
    x, gate, up = data.normal(150, 256), data.normal(80, 256), data.normal(80, 256)
    library = exports.export(gated_fp8, x, gate, up, 0.06, 0.03, 8.0)
    exports.check(library, x, gate, up, 0.06, 0.03, 8.0)
    assert np.abs(wide(exports.check(library, x[:7], gate, up, 0.1, 0.2, 900.0))).max() == 448


@pytest.mark.sample(0)
@pytest.mark.parametrize("order", [pytest.param("row", marks=pytest.mark.sweep), "col"])
def test_gelu_with_bias_and_aux_in_either_layout_with_a_padded_pitch(exports, data, order):
    def outs(m, order):
        return poisoned((m, 72), np.float16, order=order), poisoned((m, 72), np.float16, order=order, pad=8)

    x, w, b = data.normal(104, 64), data.weight(72, 64), data.normal(72)
    library = exports.export(gelu_with_aux, x, w, b, out=outs(104, order))
    for m, layout in ((104, "row"), (104, "col"), (33, order)):
        exports.check(library, x[:m], w, b, out=outs(m, layout))

    ones, bias = np.eye(1, 64, dtype=np.float16), np.full(72, -4, np.float16)
    y, aux = exports.check(library, ones, ones.repeat(72, 0), bias, out=outs(1, order))
    assert (aux == -3).all() and (y == np.float16(-0.003637)).all()


def test_norms_residuals_and_reductions(exports):
    def program(x, gamma, beta, w1, b1, w2, b2, eps):
        y = x + gw.rms_norm(gw.relu(gw.layer_norm(x, gamma, beta) @ w1.T + b1) @ w2.T + b2, eps=eps)
        return y, y.sum(-1), y.sum(-2), gw.absmax(y)

    data = Data(dtype="bf16")
    rest = [data.normal(48), data.normal(48), data.weight(96, 48), data.normal(96), data.weight(48, 96)]
    rest += [data.normal(48), 0.25]
    library = exports.export(program, data.normal(2, 50, 48), *rest)
    for shape in ((2, 50), (1, 3), (5, 1), (3, 0), (0, 4)):
        exports.check(library, data.normal(*shape, 48), *rest)
    x = data.normal(2, 50, 48)
    x[1, 3, 5] = np.nan
    y, *_, most = exports.check(library, x, *rest)
    assert np.isnan(wide(y)).sum() == 48 and np.isnan(most)


@pytest.mark.sample(0)
def test_a_backward_pass(exports, data):
    backward = gw.vjp(lambda x, a, bias, b: gw.gelu(x @ a.T + bias) @ b.T, ("x", "a", "bias", "b"))._function

    def program(x, a, bias, b, dy):
        return backward(x, a, bias, b, grad=dy)

    rest = data.weight(48, 32), data.normal(48), data.weight(16, 48)
    library = exports.export(program, data.normal(2, 500, 32), *rest, data.normal(2, 500, 16))
    for shape, skipped in (((2, 500), 0), ((3, 78), 8), ((1, 1), 0), ((3, 0), 0)):
        x = data.normal(*shape, 32)[:, skipped:]
        exports.check(library, x, *rest, data.normal(*x.shape[:2], 16))


def test_views_leading_axes_and_any_strides(exports, data):
    def program(x, w, residual, by_row):
        return (x[..., 1:, :] @ w[:, 8:24].mT) * (x[..., 1:, :] @ w[:, :32:2].mT) + residual * by_row[:, None]

    def arrays(outer, batch, **layout):
        made = [
            data.integers(*shape) for shape in ((outer, batch, 6, 40), (batch, 32, 40), (outer, batch, 5, 16), (5,))
        ]
        return [laid_out(each, **layout) for each in made]

    library = exports.export(program, *arrays(2, 3))
    for sizes, layout in (
        ((2, 3), {}),
        ((1, 1), {}),
        ((4, 2), {"order": "col", "pad": 1}),
        ((3, 2), {"step": 3, "shift": 1}),
    ):
        exports.check(library, *arrays(*sizes, **layout), exact=True, out_layout=layout)
    x, w, residual, by_row = arrays(2, 3)
    exports.check(library, x[::-1], np.broadcast_to(w[:1], w.shape), residual, by_row, exact=True, out=residual)


def test_every_operation_agrees_on_special_values(exports):
    fused = gw.fuse(every_operation, plan={"tile_m": 64, "tile_n": 16})  # nvcc takes minutes over some other plans
    assert_one_meaning(exports, exports.export(fused, *all_pairs()))


@pytest.mark.sample(1)
@pytest.mark.parametrize("width", [96, 5000])
def test_norms_of_constant_rows_large_means_and_outliers(exports, width):
    constant, difficult = arguments_for(constant_rows(width)), arguments_for(difficult_rows(width))
    library = exports.export(after_a_matmul, *constant)
    assert not exports.check(library, *constant).any()
    assert_accurate(exports.check(library, *difficult), difficult[0])


@pytest.mark.sample(0)
@needs_onednn
def test_conversions_round_as_numpy_does(tmp_path):
    narrow = [each for each in DTYPES if each is not FP32]

    def program(x, w, values, *stored):
        zero = x @ w.T
        return *((values + zero).to(each) for each in narrow), *((each + zero).to("fp32") for each in stored)

    # Every value of each type, and for fp32 also those around each tie.
    stored = [
        np.resize(np.arange(1 << 8 * each.size, dtype=f"u{each.size}"), (3 << 14, 16)).view(each.numpy)
        for each in narrow
    ]
    bits = (np.arange(1 << 18, dtype=np.uint32) << 14)[:, None] + np.array([0x0FFF, 0x1000, 0x1001], np.uint32)
    bits[::2] -= 0x1000
    arrays = np.zeros((1, 8), np.float16), np.zeros((16, 8), np.float16), bits.view(np.float32).reshape(-1, 16), *stored
    bench, expected = ExportBench("onednn", tmp_path), gw.fuse(program)(*arrays)
    outs = tuple(np.zeros_like(each) for each in expected)
    bench.run(bench.export(program, *arrays), arrays, outs)
    with np.errstate(invalid="ignore"):
        for got, wanted in zip(outs, expected, strict=True):
            np.testing.assert_array_equal(wide(got), wide(wanted))


@needs_onednn
def test_bad_arguments_are_named_and_nothing_is_written(data, tmp_path):
    x, w, b = data.normal(20, 64), data.weight(64, 64), data.normal(64)
    library = ExportBench("onednn", tmp_path).export(gelu_with_aux, x, w, b)
    both = poisoned((20, 128), np.float16)
    y, aux = both[:, :64], both[:, 64:]

    def refusal(change=lambda args: None, workspace=None):
        change(args := library.args(x, w, b, out=(y, aux)))
        return library.status(args, workspace)

    assert refusal(lambda args: setattr(args, "m", -1)) == (1, "m is -1; it must be from 0 to 2^31 - 1024")
    assert refusal(lambda args: setattr(args.w, "data", None)) == (1, "w.data is null")
    assert "b.data is not aligned" in refusal(lambda args: setattr(args.b, "data", args.b.data + 1))[1]
    assert refusal(lambda args: setattr(args.y0, "data", args.x.data)) == (1, "y0 overlaps x")
    assert refusal(lambda args: setattr(args.y1, "data", args.y1.data - 2)) == (1, "y0 overlaps y1")
    assert "strides of y1" in refusal(lambda args: args.y1.strides.__setitem__(0, 63))[1]
    assert "beyond all memory" in refusal(lambda args: args.x.strides.__setitem__(0, 1 << 60))[1]
    assert refusal(workspace=16)[0] == 2
    on_y = ctypes.byref(library.args(x, w, b, out=(y, aux))), None, ctypes.c_void_p(y.ctypes.data)
    assert library.c.it_run(*on_y, ctypes.c_size_t(1 << 20)) == 1 and b"workspace overlaps" in library.c.it_last_error()
    assert library.c.it_run(None, None, None, ctypes.c_size_t(0)) == 1
    assert np.isnan(both).all()
    assert refusal()[0] == 0 and not np.isnan(both).any()


@pytest.mark.sample(0)
@needs_onednn
def test_threads_share_a_library_while_their_sizes_come_and_go(data, tmp_path):
    x, *weights = programs.biased_integers(data, 100, [24, 40, 8])
    library = ExportBench("onednn", tmp_path).export(programs.biased_chain, x, *weights)
    expected = gw.fuse(programs.biased_chain)(x, *weights)

    def is_right(m):
        library(x[:m], *weights, out=[y := poisoned((m, 8), np.float16)])
        return np.array_equal(y, expected[:m])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [*range(1, 101)] * 3))


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", seeds(1, 40))
@pytest.mark.parametrize("kind", [random_chain, random_gemm, random_program])
def test_a_random_program(exports, kind, seed):
    program, arrays, options = kind(seed)
    layout = options.pop("out_layout", None)
    library = exports.export(program, *arrays, fast_accum=options.get("fast_accum", False))
    exports.check(library, *arrays, exact=True, out_layout=layout)


# These have every operation that the others are made of.
QUICK_EPILOGS = {"DRELU_BGRAD", "BGRADA"}


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "epilog",
    [each if each.name in QUICK_EPILOGS else pytest.param(each, marks=pytest.mark.sweep) for each in Epilog],
    ids=lambda each: each.name,
)
def test_cublaslts_epilogues_give_the_real_results(exports, epilog):
    results = run_program(exports, epilog, lambda function, args, outs: exports.export(function, *args, out=outs))
    assert_real(epilog, results)


@pytest.mark.sample(0)
def test_an_encoding_and_slices_beside_matmuls(exports, data):
    def program(x, w, v):
        encoding = gw.concat([x, *(wave(x * 2.0**power) for power in (0, 9) for wave in (gw.sin, gw.cos))])
        gate, up = (encoding @ w.T).chunk(2, -1)
        return gw.concat([gw.mish(gate) * up, encoding]) @ v.T

    arrays = data.normal(70, 3, dtype="fp32"), data.weight(64, 15), data.weight(8, 47)
    exports.check(exports.export(program, *arrays), *arrays)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda x, w: x * 2, "has no matmul"),
        (lambda x, w: gw.softmax(x @ w.T), "has softmax"),
        (lambda x, w: (x @ w.T).argmax(-1), "has an array of int64"),
        (lambda x, w: (x @ w.T).long() * 0.5, "has a cast to int64"),
        (lambda x, w: gw.logsumexp(x @ w.T), "has logsumexp"),
        (lambda x, w: (x @ w.T).flatten(), "has a result that is reshaped"),
    ],
)
def test_what_an_export_cannot_hold_is_refused_by_name(plans_only, tmp_path, program, cause):
    compiled = gw.fuse(program).compile(gw.Spec((64, 32), "fp16"), gw.Spec((300, 32), "fp16"))
    with pytest.raises(gw.UnsupportedError, match=cause):
        compiled.export(tmp_path / "project", "onednn")
    assert not (tmp_path / "project").exists()
