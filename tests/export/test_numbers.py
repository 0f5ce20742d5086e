"""Exports of fp32 operands, and of scaled FP8 ones."""

import json

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir.dtypes import E8M0, TF32
from gemmweave.ir.tolerance import estimates
from tests.support import scaling
from tests.support.harness import Data, graph_of, poisoned
from tests.support.programs import relu_chain
from tests.support.projects import build, emulated_sample, needs_nvcc, needs_onednn, run
from tests.support.scaling import ROWS, TILES, fake_quantized, uneven

FP32, BF16 = Data(dtype="fp32"), Data(dtype="bf16")
WHOLE_ROWS, WHOLE = (1, None), (None, None)


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def mlp(x, w, v):
    return gw.relu(x @ w.T) @ v.T


@pytest.mark.parametrize("tf32", [sweep(False), True])
def test_fp32_operands(exports, tf32):
    weights = FP32.weight(48, 70), FP32.weight(24, 48)
    library = exports.export(mlp, FP32.normal(90, 70), *weights, tf32=tf32)
    for m in (90, 1):
        exports.check(library, FP32.normal(m, 70), *weights)
    # These pass through both layers. In TF32 ties go to even, and a tiny number and NaN stay.
    x, y = np.zeros((5, 70), np.float32), poisoned((5, 24), np.float32)
    x[:, 0] = 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-20, 2**-100, np.nan
    exports.run(library, (x, np.eye(48, 70, dtype=np.float32), np.eye(24, 48, dtype=np.float32)), (y,))
    np.testing.assert_array_equal(y[:, 0], TF32.round(x[:, 0]) if tf32 else x[:, 0])


def by_rows(x, w, w_scales):
    codes, scales = gw.quantize(x, "e4m3", WHOLE_ROWS)
    return gw.dequantize(codes, scales, WHOLE_ROWS) @ gw.dequantize(w, w_scales, WHOLE_ROWS).T, scales


@pytest.mark.sweep
def test_scales_for_whole_rows_and_a_returned_maximum(exports):
    def program(x, w, w_scales):
        y, scales = by_rows(x, w, w_scales)
        return y, scales, y.amax(-1, keepdim=True)

    weight = uneven(BF16, 272, 96, block=WHOLE_ROWS)
    library = exports.export(program, BF16.normal(50, 96), *weight)
    for m in (50, 3):
        exports.check(library, BF16.normal(m, 96), *weight)


@pytest.mark.sweep
def test_results_may_gain_axes_of_one(exports):
    def program(x, w):
        y = x @ w.T
        return y[..., None, :], y.sum(-1, keepdim=True), y.sum(-2, keepdim=True), gw.absmax(y)[None, None]

    w = BF16.weight(272, 32)
    library = exports.export(program, BF16.normal(2, 50, 32), w)
    for shape in ((2, 50), (3, 7), (1, 1)):
        exports.check(library, BF16.normal(*shape, 32), w)


def config(folder):
    types = dict.fromkeys(("A_tp", "B_tp", "C_tp"), "fp32")
    layers = [{"mnk": [48, 32, 24], "epilogue": {"tp": "Gelu", "bias": {"addbias": True}}}, {"mnk": [48, 16, 32]}]
    (folder / "net.json").write_text(json.dumps([each | types for each in layers]))
    return gw.load(folder / "net.json"), [gw.Spec(shape, "fp32") for shape in ((48, 24), (32, 24), (32,), (16, 32))]


def weight_gradient(x, w, dy):
    return gw.vjp(lambda x, w: gw.gelu(x @ w.T), "w")._function(x, w, grad=dy)


def in_tiles(x, w):
    return fake_quantized(x, TILES) @ gw.dequantize(*gw.quantize(w, "e4m3", TILES, power_of_two=True), TILES).T


X, W = BF16.normal(48, 208), uneven(BF16, 144, 208)
ROUTE = np.zeros((48, 2), np.int32), FP32.normal(48, 2)
PROGRAMS = {
    "linear": (scaling.linear, X, *W),
    "experts": (scaling.experts, X[:, :128].copy(), uneven(BF16, 3, 256, 128), uneven(BF16, 3, 128, 128), *ROUTE),
    "tiles": (in_tiles, BF16.normal(150, 208), BF16.normal(144, 208)),
    "a 16-bit x": (lambda x, w, scales: x @ gw.dequantize(w, scales, TILES).T, X, *W),
    "quantised blocks": (lambda x, w: gw.quantize(x @ w.T, "e5m2", ROWS, power_of_two=True), X, BF16.weight(144, 208)),
    "quantised rows": (lambda x, w: gw.quantize(x @ w.T, "e4m3", WHOLE_ROWS), X, BF16.weight(400, 208)),
    "one scale": (lambda x, w: fake_quantized(x, WHOLE) @ w.T, X, W[0]),
    "fp32 groups": (
        lambda x, w, ends: x @ w[gw.groups(ends)].T,
        FP32.normal(48, 40),
        FP32.normal(3, 24, 40),
        np.arange(3, dtype=np.int32),
    ),
    "an fp32 gradient": (weight_gradient, FP32.normal(48, 40), FP32.weight(24, 40), FP32.normal(48, 24)),
}
PLACES = ["emulator", pytest.param("gpu", marks=[pytest.mark.gpu, needs_nvcc])]


def sample_of(function, arguments, place, folder, **options):
    compiled = function.compile(*arguments, **options, arch="sm_90" if place == "emulator" else None)
    compiled.export(folder, "onednn" if place == "onednn" else "cuda", arch=compiled.plan.arch)
    return emulated_sample(folder, 90) if place == "emulator" else build(folder) / "sample"


@pytest.fixture
def place(request, few_kernels):
    if request.param != "gpu":
        request.getfixturevalue("plans_only")
    return request.param


@pytest.mark.sample(0)
@pytest.mark.parametrize("place", PLACES, indirect=True)
@pytest.mark.parametrize("name", [each if each == "linear" else sweep(each) for each in PROGRAMS])
def test_a_sample_judges_scales_and_tf32(tmp_path, name, place):
    function, *arguments = PROGRAMS[name]
    sample = sample_of(gw.fuse(function), arguments, place, tmp_path, tf32="fp32" in name)
    for sizes in [()] if name == "tiles" else [(1,), (131,)]:  # blocks of 128 rows fix M
        assert run(sample, *sizes, cwd=tmp_path).count("total err: 0 /") == 2


@pytest.mark.sweep
@pytest.mark.parametrize("place", [*PLACES, pytest.param("onednn", marks=needs_onednn)], indirect=True)
@pytest.mark.parametrize("tf32", [False, True])
def test_the_sample_of_an_fp32_config_passes_at_any_first_k(tmp_path, place, tf32):
    sample = sample_of(*config(tmp_path), place, tmp_path / "out", tf32=tf32)
    for sizes in ((48, 24, 1), (70, 100, 2), (5, 13, 1)):
        assert run(sample, *sizes, cwd=tmp_path).endswith("passed\n")


ALLOWANCES = """
#include <cstdio>
#include "sample/check.hpp"
#include "sample/reference.hpp"

int main() {
  const int64_t shapes[][2] = {%s};
  std::vector<std::vector<char>> arrays;
  std::vector<Port> all;
  for (const Type type : {%s}) {
    const auto [rows, cols] = shapes[all.size()];
    char* const data = arrays.emplace_back(rows * cols * 4).data();
    float number;
    for (int64_t i = 0; i < rows * cols && std::scanf("%%a", &number) == 1; ++i) store(type, data, i, number);
    all.push_back(Port::of(Port::weight, type, data, 0, {}, cols, 1, rows, cols));
  }
  all.resize(all.size() + 2, all[0]);  // for the results, of which only the type is read
  reference::Ports ports = {all.data(), 0, false};
  probed(reference::program, ports);
  for (const auto& [index, result] : ports.stored) {
    for (const auto [value, slack] : result.elements) std::printf("%%.17g %%.17g\\n", value, slack);
  }
}
"""


def requantized(x, x_scales, w, w_scales):
    return gw.quantize(scaling.product(x, x_scales, w, w_scales), "e4m3", ROWS)


def tied(data):
    w = data.weight(256, 8)
    return relu_chain, data.normal(3, 8), data.weight(8, 8), w, w.T.copy()


MLP = mlp, FP32.normal(3, 70), FP32.weight(48, 70), FP32.weight(24, 48)


@pytest.mark.usefixtures("plans_only", "few_kernels")
@pytest.mark.parametrize(
    ("program", "options"),
    [
        sweep(MLP, {}),
        (MLP, {"tf32": True}),
        ((requantized, *uneven(BF16, 3, 208, block=ROWS), *W), {"fast_accum": True}),
        (tied(BF16), {}),
        sweep(tied(FP32), {"tf32": True}),
    ],
    ids=["split", "tf32", "block scales", "tied", "tied in tf32"],
)
def test_the_samples_allowance_is_pythons(tmp_path, program, options):
    function, *arrays = program
    fused = gw.fuse(function, arch="sm_90", **options)
    fused.compile(*arrays).export(tmp_path)
    graph = graph_of(fused, *arrays)
    loaded = [arrays[each.argument.index] for each in graph.ports[: len(arrays)]]
    shapes = ", ".join(f"{{{len(each)}, {each.shape[1]}}}" for each in loaded)
    types = ", ".join(f"Type::{each.dtype}" for each in graph.ports[: len(arrays)])
    (tmp_path / "allowances.cpp").write_text(ALLOWANCES % (shapes, types))
    (tmp_path / "numbers").write_text(" ".join(float(number).hex() for each in loaded for number in each.flat))
    run("c++", "-std=c++17", "-pthread", "allowances.cpp", "-o", "allowances", cwd=tmp_path)
    got = np.loadtxt(run("sh", "-c", "./allowances < numbers", cwd=tmp_path).splitlines())
    found = estimates(graph, arrays, fused._options.precision, probed=True)
    wanted = [np.stack(each, -1).reshape(-1, 2) for each in found]
    np.testing.assert_allclose(got, np.concatenate(wanted), rtol=1e-6)


@pytest.mark.usefixtures("plans_only")
def test_scales_that_an_export_cannot_hold_are_named(tmp_path):
    linear = gw.fuse(scaling.linear)
    with pytest.raises(gw.UnsupportedError, match="block scales, which an export for oneDNN cannot hold"):
        linear.compile(X, *W).export(tmp_path, "onednn")
    with pytest.raises(gw.UnsupportedError, match="scales of e8m0.*convert them to fp32"):
        linear.compile(X, W[0], E8M0.round(W[1])).export(tmp_path)


FOLDING = """
#include <cstdio>
#include "support/arguments.hpp"
int main() {
  Args args = default_args(2);
  args.scales.strides[0] = 0;
  const auto call = call_of(args).folded();
  std::printf("%ld x %ld", call.batches(), call.rows());
}
"""


def test_batches_that_share_blocks_of_128_rows_keep_their_rows(tmp_path, plans_only, few_kernels):
    """As 512 rows, they would read four rows of the two rows of scales."""
    fused = gw.fuse(lambda x, scales, w: gw.dequantize(x, scales, TILES) @ w.T, arch="sm_90")
    specs = gw.Spec((2, 256, 128), "e4m3"), gw.Spec((2, 2, 1), "fp32"), gw.Spec((128, 128), "e4m3")
    fused.compile(*specs).export(tmp_path, arch="sm_90")
    (tmp_path / "folding.cpp").write_text(FOLDING)
    (tmp_path / "cuda_runtime_api.h").write_text("using cudaStream_t = void*;")
    run("c++", "-std=c++17", "-I.", "folding.cpp", "-o", "folding", cwd=tmp_path)
    assert run(tmp_path / "folding", cwd=tmp_path) == "2 x 256"
