"""CUDA exports of several phases, and of experts. Their samples run on the emulator too."""

import numpy as np
import pytest

import gemmweave as gw
from tests.support.experts import moe, moe_arrays
from tests.support.harness import Data, poisoned, wide
from tests.support.projects import ExportBench, build, emulated_sample, needs_nvcc, run

DATA = Data()


def biased_experts(x, w, b, ids, weights, shared):
    by = gw.route(ids, len(w))
    return by.combine(gw.gelu(by.dispatch(x) @ w[by].T + b[by]), weights) + x @ shared.T, by.counts


def grouped(x, w, scale, ends):
    by = gw.groups(ends)
    return gw.sigmoid(x @ w[by] * scale[by])


def scaled_weight(x, w, scale):
    return x @ (w * scale).to("fp16").T


X, _, W, _, IDS, WEIGHTS = moe_arrays(DATA, tokens=48, hidden=64)
PROGRAMS = {
    "experts": (biased_experts, (X, W, DATA.normal(5, 64), IDS, WEIGHTS, DATA.weight(64, 64))),
    "groups": (grouped, (X, W, DATA.normal(5), np.arange(5, dtype=np.int32))),
    "a computed weight": (scaled_weight, (X, DATA.weight(48, 64), 0.5)),
}


@pytest.mark.usefixtures("plans_only", "few_kernels")
@pytest.mark.parametrize(
    ("name", "version"),
    [("experts", 90), *(pytest.param(name, 80, marks=pytest.mark.sweep) for name in PROGRAMS)],
)
def test_a_sample_passes_on_the_emulator_at_any_m(tmp_path, name, version):
    function, arguments = PROGRAMS[name]
    gw.fuse(function, arch=f"sm_{version}").compile(*arguments).export(tmp_path, name="it")
    sample = emulated_sample(tmp_path, version)
    for m in (1, 21):
        assert run(sample, m, cwd=tmp_path).count("total err: 0 /") == 2


@needs_nvcc
@pytest.mark.usefixtures("few_kernels")
@pytest.mark.parametrize(
    "runs", [pytest.param(False, marks=pytest.mark.sweep), pytest.param(True, marks=pytest.mark.gpu)]
)
def test_an_expert_layer_builds_with_nvcc(tmp_path, runs):
    compiled = gw.fuse(moe).compile(*moe_arrays(DATA))
    compiled.export(tmp_path, arch=compiled.plan.arch)
    sample = build(tmp_path) / "sample"
    assert sample.is_file() and (not runs or "passed" in run(sample, 3000, cwd=tmp_path))


@needs_nvcc
@pytest.mark.gpu
def test_an_exported_expert_layer_gives_pythons_result(tmp_path):
    exports = ExportBench("cuda", tmp_path)
    library = exports.export(moe, *moe_arrays(DATA))
    for tokens in (1, 40, 3000):
        arrays, y = moe_arrays(DATA, tokens), poisoned((tokens, 64), np.float16)
        exports.run(library, arrays, (y,))
        np.testing.assert_allclose(wide(y), wide(gw.fuse(moe)(*arrays)), rtol=4e-3, atol=4e-3)


@pytest.mark.usefixtures("plans_only")
def test_what_an_export_of_experts_cannot_hold_is_named(tmp_path):
    function, arguments = PROGRAMS["groups"]
    with pytest.raises(gw.UnsupportedError, match="groups of rows, which an export for oneDNN cannot hold"):
        gw.fuse(function).compile(*arguments).export(tmp_path, "onednn")
    with pytest.raises(gw.UnsupportedError, match="the gradient of experts"):
        gw.vjp(function, "w").compile(*arguments, grad=X).export(tmp_path)
