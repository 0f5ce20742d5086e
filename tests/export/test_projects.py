"""Exported projects build by their README's steps, and their samples can fail."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

import gemmweave as gw
from gemmweave.target.architectures import GPUS
from tests.support import programs
from tests.support.projects import ONEDNN, build, build_parent, needs_nvcc, needs_onednn, run

USER = Path(__file__).with_name("example44_user.cu")
RESULTS = "-128\n-192\n"


@pytest.fixture
def example44(tmp_path):
    epilogue = {
        "tp": "LeakyRelu",
        "bias": {"addbias": False, "bias_tp": "mat"},
        "args": [["float", "leaky_alpha", 1.3]],
    }
    layers = {
        str(at): {"mnk": [15000, *nk], "epilogue": epilogue} for at, nk in enumerate([(256, 32), (128, 256), (64, 128)])
    }
    (tmp_path / "config.json").write_text(json.dumps(layers))
    return gw.load(tmp_path / "config.json").compile(*programs.chain_specs(15000, [32, 256, 128, 64]))


def tapered(x, gate, up, down, scale):
    y = gw.layer_norm((gw.silu(x @ gate.mT) * gw.gelu(x @ up.mT)).to("e4m3") @ down.T * scale)
    return y.T, y.sum(-2), gw.absmax(y)


def compiled_tapered(**options):
    specs = [gw.Spec(shape, "e4m3") for shape in ((2, 200, 64), (2, 96, 64), (96, 64), (48, 96))]
    return gw.fuse(tapered).compile(*specs, 0.5, **options)


@needs_nvcc
@pytest.mark.parametrize("kernels", ["few", "all"])
@pytest.mark.sweep
def test_example_44s_steps_and_its_callers_build_for_several_architectures(request, example44, tmp_path, kernels):
    if kernels == "few":
        request.getfixturevalue("few_kernels")
    versions = ["75", "90"] if kernels == "few" else ["75", "80", "90"]
    example44.export(project := tmp_path / "out", arch=[f"sm_{each}" for each in versions])
    built = build(project, f"-DGPU_ARCHS={';'.join(versions)}")
    run("nvcc", USER, f"-I{project}", "libconfig_cuda.a", "-o", "user", cwd=built)
    assert "libcuda.so" not in run("ldd", "sample", "user", cwd=built)


@needs_nvcc
@pytest.mark.parametrize(
    "run_it", [pytest.param(False, marks=pytest.mark.sweep), pytest.param(True, marks=pytest.mark.gpu)]
)
def test_one_api_compiles_on_its_own(few_kernels, example44, tmp_path, run_it):
    example44.export(tmp_path, arch="sm_80")
    shutil.copy(USER, tmp_path)
    run("nvcc", "-arch=sm_80", USER.name, "one_api.cu", "-o", "user", cwd=tmp_path)
    assert run("./user", cwd=tmp_path) == RESULTS if run_it else (tmp_path / "user").exists()


@needs_nvcc
@pytest.mark.sweep
def test_two_cuda_exports_link_into_one_program(few_kernels, tmp_path):
    def first(x, w):  # its kernel has a table of constants
        return gw.concat([x[:, :2], x[:, 2:4] * 2]) @ w[:, :4].T

    for name, program in (("first", first), ("second", programs.product)):
        compiled = gw.fuse(program).compile(*programs.chain_specs(64, [64, 64], "e4m3"))
        compiled.export(tmp_path / name, name=name, arch=["sm_89", "sm_120"] if name == "first" else "sm_100")
    (tmp_path / "user.c").write_text(
        '#include <stdio.h>\n#include "first_api.h"\n#include "second_api.h"\n'
        "int main(void) {\n  first_args a = first_default_args(-1);\n  second_args b = second_default_args(1);\n"
        "  if (!first_run(&a, 0, 0, 0) || !second_run(&b, 0, 0, 0)) return 1;\n"
        '  printf("%s\\n%s\\n", first_last_error(), second_last_error());\n}\n'
    )
    projects = {"first": "first_cuda", "second": "second_cuda"}
    built = build_parent(tmp_path, projects, "add_executable(user user.c)", options=["-DGPU_ARCHS=89;100;120"])
    assert run("./user", cwd=built).splitlines() == ["m is -1; it must be from 0 to 2^31 - 1024", "x.data is null"]


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("archs", ["90", "75;80"])
def test_the_cuda_sample_passes(example44, tmp_path, archs):
    example44.export(project := tmp_path / "out", arch=[f"sm_{each}" for each in archs.split(";")])
    built = build(project, f"-DGPU_ARCHS={archs}")
    for sizes in ((1024, 32, 1), (777, 104, 3), (50, 13, 2)):
        assert run("./sample", *sizes, cwd=built).count(f"total err: 0 / {sizes[0] * sizes[2] * 64}") == 2


@pytest.mark.parametrize(
    "target", [pytest.param("onednn", marks=needs_onednn), pytest.param("cuda", marks=[pytest.mark.gpu, needs_nvcc])]
)
def test_a_sample_passes_and_can_fail(tmp_path, target):
    compiled_tapered().export(tmp_path, target, arch="sm_90")
    built = build(tmp_path)
    assert "total err: 0 / 19297\npassed" in run("./sample", cwd=built)
    assert "total err: 0 / 193\npassed" in run("./sample", 1, 64, 2, cwd=built)
    assert "K0 is fixed at 64" in run("./sample", 8, 32, cwd=built, expect=2)
    assert "give a whole number" in run("./sample", "8x", cwd=built, expect=2)

    reference = tmp_path / "sample" / "reference.hpp"
    right = reference.read_text()
    for wrong in ("std::exp(-2 * x)", "not_a_number"):
        reference.write_text(right.replace("std::exp(-x)", wrong))
        assert "FAILED" in run("./sample", cwd=build(tmp_path), expect=1)


@pytest.mark.sample(0)
@needs_onednn
def test_onednn_computes_in_fp32_whatever_the_processs_default(tmp_path):
    compiled_tapered().export(tmp_path, "onednn")
    loose = os.environ | {"ONEDNN_DEFAULT_FPMATH_MODE": "BF16", "ONEDNN_VERBOSE": "1"}
    report = run("./sample", 8, 64, 1, cwd=build(tmp_path), env=loose)
    assert ",matmul," in report and "fpmath:bf16" not in report


def test_the_samples_check_allows_a_constant_row_no_error(tmp_path):
    compiled_tapered().export(tmp_path, "onednn")
    (tmp_path / "slack.cpp").write_text(
        '#include <cstdio>\n#include "sample/estimate.hpp"\n'
        "int main() {\n  reference::Value row(1, 96);\n  for (auto& each : row.elements) each.value = 3.3f;\n"
        '  const auto [value, slack] = layer_norm(row, 1e-12f).at(0, 0);\n  printf("%g %g", value, slack);\n}\n'
    )
    run("c++", "-std=c++17", "slack.cpp", "-o", "slack", cwd=tmp_path)
    assert run("./slack", cwd=tmp_path) == "0 0"


@pytest.mark.sample(1)
@pytest.mark.parametrize(("arch", "later"), [("sm_80", "sm_86"), ("sm_100", "sm_120")])
def test_code_fits_the_later_cards_that_it_runs_on(plans_only, example44, tmp_path, arch, later):
    gemm = gw.fuse(programs.product).compile(*programs.chain_specs(8192, [4096, 4096]), arch=arch)
    for name, compiled in {"config": example44, "function": gemm}.items():
        compiled.export(tmp_path / name, arch=arch)
        cases = (tmp_path / name / "kernels" / arch / "cases.cuh").read_text()
        *_, fast, general = map(int, re.findall(r"::layouts, \w+, (\d+),", cases))
        assert max(fast, general) <= GPUS[later].shared_per_block


@pytest.mark.sycl
def test_the_sycl_build_runs_on_the_default_device(tmp_path):
    compiled_tapered().export(tmp_path, "onednn")
    assert shutil.which("icpx") and "DNNLROOT" in os.environ, "see the SYCL section of docs/export.md"
    built = build(tmp_path, "-DTAPERED_SYCL=ON", "-DCMAKE_CXX_COMPILER=icpx", f"-DCMAKE_PREFIX_PATH={ONEDNN}")
    report = run("./sample", cwd=built)
    print(report)
    assert "on SYCL" in report and "total err: 0 / 19297\npassed" in report
