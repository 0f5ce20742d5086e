"""A spread of default plans must compile cleanly: a spill or a serialised wgmma is right, but slow."""

import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

import gemmweave as gw
from gemmweave.runtime.nvrtc import INCLUDE, compile_kernel
from gemmweave.target.architectures import GPUS
from tests.support import scaling
from tests.support.experts import moe
from tests.support.harness import packaged
from tests.support.programs import block, chain_specs, gated, linear, relu_chain
from tests.support.projects import needs_nvcc, run


def specs(dtype, *shapes):
    return [gw.Spec(shape, dtype) for shape in shapes]


def leaky_chain(x, *weights, slope=1.3):
    for w in weights:
        x = gw.leaky_relu(x @ w.T, slope)
    return x


def everything(x, w, b, c, rows):
    z = x @ w.T * rows + b
    return gw.gelu(z) + c, z.to("fp32"), gw.absmax(z), z.sum(0)


def fp8_gated(x, gate, up, scale):
    return (gw.silu(x @ gate.T * scale) * (x @ up.T)).to("e4m3")


def encoded(x, w, v):
    parts = [gw.clamp(x, high=1), gw.clamp(x, low=-1), *(wave(x * 4) for wave in (gw.sin, gw.cos))]  # a table with inf
    return gw.softplus(gw.concat(parts) @ w.T) @ v.T


def router(x, w):
    return gw.topk(gw.softmax(x @ w.T), 8)


def head(h, w, labels):
    return gw.logsumexp(h @ w.T), (h @ w.T).argmax(-1), ((h @ w.T) * (labels[:, None] > 0)).sum(-1)


def experts(tokens, dtype="bf16"):
    by_choice = gw.Spec((tokens, 8), "int64"), gw.Spec((tokens, 8), "fp32")
    return moe, [*specs(dtype, (tokens, 2048), (128, 768, 2048), (128, 768, 2048), (128, 2048, 768)), *by_choice]


ANYWHERE = {
    "experts": experts(8192, "fp16"),
    "narrow chain": (relu_chain, chain_specs(1 << 22, [32, 64, 64, 16])),
    "ragged chain": (relu_chain, chain_specs(5000, [13, 100, 37, 3])),
    "linear": (linear, specs("fp16", (4096, 1024), (4096, 1024), (4096,))),
    "one row": (linear, specs("fp16", (1, 7168), (384, 7168), (384,))),
    "ragged gemm": (linear, specs("fp16", (1000, 999), (777, 999), (777,))),
}
ON_HOPPER = {
    "experts, decoding": experts(4),
    "three wide layers": (leaky_chain, chain_specs(1 << 20, [32, 256, 128, 64])),
    "three wide layers, few rows": (leaky_chain, chain_specs(1024, [32, 256, 128, 64])),
    "five layers": (relu_chain, chain_specs(1 << 20, [128] * 6, "bf16")),
    "the widest layers": (relu_chain, chain_specs(1 << 16, [256, 256, 192])),
    "streamed layers": (relu_chain, chain_specs(1 << 18, [64, 256, 256, 256, 256, 4])),
    "a wide block": (block, specs("bf16", (1 << 16, 256), (1024, 256), (1024,), (256, 1024), (256,))),
    "slices in a loop that overlap": (block, specs("bf16", (1 << 18, 128), (512, 128), (512,), (128, 512), (128,))),
    "residual block": (block, specs("bf16", (1 << 18, 96), (384, 96), (384,), (96, 384), (96,))),
    "an encoding": (encoded, specs("fp16", (1 << 18, 3), (64, 12), (16, 64))),
    "a router": (router, specs("fp16", (1 << 16, 2048), (64, 2048))),
    "a vocabulary": (head, [*specs("fp16", (8192, 2048), (50257, 2048)), gw.Spec((8192,), "int64")]),
    "gated": (gated, specs("bf16", (4096, 4096), (14336, 4096), (14336, 4096), (14336,), (14336,))),
    "a crowded epilogue": (everything, specs("bf16", (8192, 2048), (2048, 2048), (2048,), (8192, 2048), (8192, 1))),
    "block scales": (
        scaling.swiglu,
        [*specs("bf16", (4096, 2048), (2048,)), *[(*specs("e4m3", (2048, 2048)), *specs("fp32", (16, 16)))] * 3],
    ),
    "fp32": (block, specs("fp32", (1 << 16, 96), (128, 96), (128,), (96, 128), (96,))),
    "fp32 gemm": (linear, specs("fp32", (4096, 1024), (4096, 1024), (4096,))),
    "promoted FP8": (fp8_gated, [*specs("e4m3", (4096, 4096), (14336, 4096), (14336, 4096)), 0.5]),
    "promoted FP8, few rows": (fp8_gated, [*specs("e4m3", (16, 4096), (14336, 4096), (14336, 4096)), 0.5]),
}
CASES = [
    *((name, arch) for name in ANYWHERE for arch in ("sm_75", "sm_90")),
    *(pytest.param(name, "sm_80", marks=pytest.mark.sweep) for name in ANYWHERE),
    *((name, arch) for name in ("narrow chain", "linear") for arch in ("sm_86", "sm_89", "sm_100", "sm_120")),
    *((name, "sm_90") for name in ON_HOPPER),
    ("three wide layers", "sm_80"),
    ("a router", "sm_75"),
    ("a vocabulary", "sm_80"),
    ("fp32 gemm", "sm_80"),
    ("promoted FP8", "sm_89"),
    ("promoted FP8", "sm_120"),
]


def kernels_for(name, arch):
    program, arguments = (ANYWHERE | ON_HOPPER)[name]
    return gw.fuse(program).compile(*arguments, arch=arch).plan.generate()


def compiled_for(name, arch):
    return [compile_kernel(kernel, GPUS[arch].version) for kernel in kernels_for(name, arch)]


@pytest.mark.sample(12)
@pytest.mark.parametrize(("name", "arch"), CASES)
def test_no_spill_and_no_serialised_wgmma(name, arch):
    for binary in compiled_for(name, arch):
        assert binary.registers, "ptxas's report is missing, so nothing was checked"
        assert binary.flaw is None


@pytest.mark.sample(3)
@needs_nvcc
@pytest.mark.parametrize("name", ANYWHERE | ON_HOPPER)
def test_nvcc_takes_the_same_kernels(name, tmp_path):
    """It compiles exports. Unlike NVRTC, it keeps whatever is not marked for the device on the host."""
    for kernel in kernels_for(name, "sm_90"):
        for path, text in {"kernel.cu": kernel.source, **kernel.headers}.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)
        run("nvcc", "-ptx", "-arch=sm_90a", "-std=c++17", "-I.", f"-I{INCLUDE}", "kernel.cu", cwd=tmp_path)
        assert f".entry {kernel.name}" in (tmp_path / "kernel.ptx").read_text()


def test_the_gate_sees_a_kernel_that_is_short_of_registers():
    plan = gw.fuse(relu_chain).compile(*chain_specs(1 << 20, [128] * 6), arch="sm_90").plan
    (kernel,) = plan.generate()
    bounds = f"__launch_bounds__({kernel.threads}, "
    assert bounds in kernel.source
    starved = replace(
        kernel, text=kernel.text._replace(entry=kernel.text.entry.replace(bounds, "__launch_bounds__(1024, "))
    )
    assert compile_kernel(starved, 90).flaw


@pytest.mark.parametrize(
    "use",
    [
        "gw::ptx::mma<float, float>(nullptr, nullptr, nullptr);",
        "gw::ptx::mma<gw::f16, gw::bf16>(nullptr, nullptr, nullptr);",
        "gw::ptx::Wgmma<64, gw::e4m3, gw::f16> instruction;",
        "gw::Fragment<gw::int32, 16, 32> left;",
    ],
)
def test_types_without_an_instruction_do_not_compile(use):
    source = f"#define GW_ARCH 90\n#include <mma/multiply.cuh>\n__global__ void kernel() {{ {use} }}"
    with pytest.raises(gw.CompileError, match="no tensor-core instruction takes this"):
        compile_kernel(SimpleNamespace(name="kernel", source=source, headers={}, arch="sm_90"), 90)


def test_a_card_that_is_newer_than_nvrtc():
    (kernel,) = gw.fuse(relu_chain).compile(*chain_specs(16, [16, 16]), arch="sm_120").plan.generate()
    assert "for 'sm_120'" in compile_kernel(kernel, 129).report
    with pytest.raises(gw.CompileError, match="cannot compile for sm_990; install a later"):
        compile_kernel(kernel, 990)


@pytest.mark.parametrize(
    ("name", "arch", "instructions"),
    [
        ("three wide layers", "sm_90", ["HGMMA", "UTMALDG", "UTMASTG"]),
        ("promoted FP8", "sm_90", ["QGMMA", "UTMALDG", "USETMAXREG"]),
        ("linear", "sm_80", ["HMMA.16816", "LDGSTS"]),
        ("linear", "sm_75", ["HMMA.1688"]),
    ],
)
def test_the_machine_code_has_the_instructions_meant(name, arch, instructions, tmp_path):
    code = machine_code(compiled_for(name, arch)[0], tmp_path)
    assert [each for each in instructions if each not in code] == []


def test_no_activation_branches_for_each_element(tmp_path):
    def program(x, w):
        return sum(each(x @ w.T) for each in (gw.softplus, gw.elu, gw.mish, gw.erf, gw.tanh, gw.log, gw.log1p))

    compiled = gw.fuse(program, arch="sm_90", plan={"schedule": "pingpong", "tile_m": 64, "tile_n": 64})
    (binary,) = compiled.compile(*specs("bf16", (4096, 64), (64, 64)))._phases[0].variant.binaries
    assert machine_code(binary, tmp_path).count("BSSY") < 32  # a thread's elements


def machine_code(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.image)
    command = [packaged("nvidia", "*/bin/nvdisasm") or shutil.which("nvdisasm"), "-c", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
