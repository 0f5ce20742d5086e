"""The workloads, their peers, and the figures recorded for other tools."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

import gemmweave as gw

Tensors = list[torch.Tensor]
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
ALLOWANCE = 1.03  # "required" is this times the best recorded peer


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    program: Callable[..., Any]  # for gw.fuse
    inputs: Callable[[], Tensors]
    reference: Callable[..., Any]  # takes the inputs as they are, and computes in fp32
    peers: Mapping[str, Callable[..., Any]]  # in PyTorch; the first is also given to torch.compile
    flops: int
    # Microseconds on an H100 80GB HBM3 with CUDA 13.0, PyTorch 2.11 and Triton 3.6. They are not run here.
    recorded: Mapping[str, float]
    target: float
    bare: Callable[..., Any] | None = None  # cuBLASLt on the matmul alone
    roundings: int = 1  # to 16 bits, between the inputs and an output
    fp8: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    limit: float | None = None  # in place of the recorded peers'

    @property
    def required(self) -> float:
        return self.limit or ALLOWANCE * min(self.recorded.values())


def normal(*shape: int, dtype: torch.dtype, scale: float = 1) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def weight(n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    return normal(n, k, dtype=dtype, scale=(2 / k) ** 0.5)


def chain(name: str, m: int, widths: list[int], slope: float | None = None, **figures: Any) -> Workload:
    """With a slope, a leaky ReLU on every layer. Without, a ReLU between the layers."""

    def layers(multiply: Callable[..., Any], ops: Any, x: Any, weights: Any, slope: Any) -> Any:
        for index, w in enumerate(weights):
            x = multiply(x, w)
            x = ops.leaky_relu(x, slope) if slope is not None else ops.relu(x) if index + 1 < len(weights) else x
        return x

    def program(x: Any, *weights: Any, slope: float | None = slope) -> Any:  # a run-time slope, as a config's is
        return layers(lambda x, w: x @ w.T, gw, x, weights, slope)

    def eager(x: Any, *weights: Any) -> Any:
        return layers(functional.linear, functional, x, weights, slope)

    def reference(x: Any, *weights: Any) -> Any:
        return layers(lambda x, w: x.half().float() @ w.float().T, functional, x, weights, slope)

    zeros: dict[int, torch.Tensor] = {}

    def epilogues(x: Any, *weights: Any) -> Any:
        for w in weights[:-1]:
            if len(w) not in zeros:
                zeros[len(w)] = w.new_zeros(len(w))
            x = torch._addmm_activation(zeros[len(w)], x, w.T)
        return x @ weights[-1].T

    return Workload(
        name=name,
        description=f"M={m}, {'-'.join(map(str, widths))}, fp16, {'leaky ReLU' if slope else 'ReLU'}",
        program=program,
        inputs=lambda: [
            normal(m, widths[0], dtype=torch.half),
            *(weight(n, k, torch.half) for k, n in pairwise(widths)),
        ],
        reference=reference,
        peers={"eager": eager} if slope else {"eager": eager, "cuBLASLt epilogues": epilogues},
        flops=2 * m * sum(k * n for k, n in pairwise(widths)),
        roundings=len(widths) - 1,
        **figures,
    )


def gemm(name: str, m: int, k: int, n: int, **figures: Any) -> Workload:
    return Workload(
        name=name,
        description=f"M={m}, {k}-{n}, bf16",
        program=lambda x, w: x @ w.T,
        inputs=lambda: [normal(m, k, dtype=BF16), weight(n, k, BF16)],
        reference=product,
        peers={"eager": functional.linear},
        flops=2 * m * n * k,
        **figures,
    )


def gelu_aux(name: str, m: int, k: int, n: int, **figures: Any) -> Workload:
    def both(gelu: Callable[..., Any], z: Any) -> Any:
        return gelu(z, approximate="tanh"), z

    return Workload(
        name=name,
        description=f"M={m}, {k}-{n}, bf16, bias, tanh GELU and its input",
        program=lambda x, w, b: both(gw.gelu, x @ w.T + b),
        inputs=lambda: [normal(m, k, dtype=BF16), weight(n, k, BF16), normal(n, dtype=BF16)],
        reference=lambda x, w, b: both(functional.gelu, product(x, w) + b),
        peers={"eager": lambda x, w, b: both(functional.gelu, functional.linear(x, w, b))},
        bare=lambda x, w, b: x @ w.T,
        flops=2 * m * n * k,
        **figures,
    )


def swiglu(name: str, m: int, k: int, n: int, **figures: Any) -> Workload:
    return Workload(
        name=name,
        description=f"M={m}, {k}-2x{n}, bf16, SwiGLU",
        program=lambda x, w: gw.silu(x @ w[:n].T) * (x @ w[n:].T),
        inputs=lambda: [normal(m, k, dtype=BF16), weight(2 * n, k, BF16)],
        reference=lambda x, w: gate(product(x, w)),
        peers={"eager": lambda x, w: gate(x @ w.T)},
        bare=lambda x, w: x @ w.T,
        flops=4 * m * n * k,
        **figures,
    )


def fp8(name: str, m: int, k: int, n: int, gated: bool, fast: bool = True, **figures: Any) -> Workload:
    """Per-tensor scales on the device. Plain: a bias and bf16 out. Gated: SwiGLU and e4m3 out."""

    def inputs() -> Tensors:
        scales = [torch.full((), value, device="cuda") for value in (1.0, k**-0.5)]
        last = torch.full((), 8.0, device="cuda") if gated else normal(n, dtype=BF16)
        return [normal(m, k, dtype=E4M3), normal(2 * n if gated else n, k, dtype=E4M3), *scales, last]

    def program(x: Any, w: Any, sx: Any, sw: Any, last: Any) -> Any:
        if not gated:
            return x @ w.T * (sx * sw) + last
        return (gw.silu(x @ w[:n].T * (sx * sw)) * (x @ w[n:].T * (sx * sw)) * last).to("e4m3")

    def reference(x: Any, w: Any, sx: Any, sw: Any, last: Any) -> Any:
        sums = product(x, w) * sx * sw
        return (gate(sums) * last).clamp(-448, 448) if gated else sums + last

    def bare(x: Any, w: Any, sx: Any, sw: Any, last: Any) -> Any:
        return torch._scaled_mm(x, w.T, sx, sw, None if gated else last, out_dtype=BF16, use_fast_accum=fast)

    def eager(*inputs: Any) -> Any:
        return (gate(bare(*inputs)) * inputs[-1]).clamp(-448, 448).to(E4M3) if gated else bare(*inputs)

    form = f"2x{n}, e4m3, SwiGLU" if gated else f"{n}, e4m3 to bf16, bias"
    return Workload(
        name=name,
        description=f"M={m}, {k}-{form}" + ("" if fast else ", promoted"),
        program=program,
        inputs=inputs,
        reference=reference,
        peers={"eager": eager},
        bare=bare if gated else None,
        flops=2 * m * n * k * (2 if gated else 1),
        fp8=True,
        options={"fast_accum": fast},
        **figures,
    )


def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x.float() @ w.float().T


def gate(sums: torch.Tensor) -> torch.Tensor:
    gates, ups = sums.chunk(2, -1)
    return functional.silu(gates) * ups


EX44, NGP = [32, 256, 128, 64], [32, 64, 64, 16]
FP8_ROWS = [  # name, (M, K, N, gated), PyTorch's time, the target
    ("fp8-16", (16, 4096, 6144, False), 13.6, 11.5),
    ("fp8-256", (256, 4096, 6144, False), 15.5, 14.5),
    ("fp8-4096", (4096, 4096, 6144, False), 145, 142),
    ("fp8-gated-16", (16, 4096, 14336, True), 46.1, 42),
    ("fp8-gated-256", (256, 4096, 14336, True), 67.6, 52),
    ("fp8-gated-4096", (4096, 4096, 14336, True), 749, 645),
]
AMPERE = {"arch": "sm_80"}

WORKLOADS = [
    chain("ex44-1k", 1024, EX44, 1.3, recorded={"PyTorch": 11.3, "Example 44": 18.2, "Triton": 4.1}, target=3.5),
    chain(
        "ex44-15k",
        15000,
        EX44,
        1.3,
        recorded={"PyTorch": 24.5, "Example 44": 21.0, "Triton": 6.8},
        target=5.5,
    ),
    chain("ex44-1m", 1 << 20, EX44, 1.3, recorded={"PyTorch": 612, "Example 44": 649, "Triton": 183}, target=145),
    chain("ngp", 1 << 22, NGP, recorded={"PyTorch": 846, "tiny-cuda-nn": 194, "Triton": 151}, target=142),
    chain("w64", 1 << 21, [64] * 6, recorded={"PyTorch": 950, "tiny-cuda-nn": 301, "Triton": 191}, target=185),
    chain("w128", 1 << 20, [128] * 6, recorded={"PyTorch": 1051, "tiny-cuda-nn": 688, "Triton": 327}, target=230),
    gemm("gemm", 4096, 4096, 4096, recorded={"PyTorch": 176}, target=174),
    gelu_aux("gelu-aux", 16384, 1024, 4096, recorded={"cuBLASLt": 239}, target=205),
    swiglu("gated", 4096, 4096, 14336, recorded={"PyTorch": 1416}, target=1230),
    *(fp8(name, *sizes, recorded={"PyTorch": peer}, target=target) for name, sizes, peer, target in FP8_ROWS),
    # Without fast_accum a row may take 8% longer, as cuBLASLt does.
    *(
        fp8(f"{name}/promoted", *sizes, fast=False, recorded={}, limit=1.08 * ALLOWANCE * peer, target=1.08 * target)
        for name, sizes, peer, target in FP8_ROWS
    ),
    # The mma.sync kernels, beside the peers that use mma.sync too.
    chain(
        "ex44-1m/sm_80",
        1 << 20,
        EX44,
        1.3,
        recorded={"Example 44": 649},
        limit=300,
        target=300,
        options=AMPERE,
    ),
    chain("ngp/sm_80", 1 << 22, NGP, recorded={"tiny-cuda-nn": 194}, limit=195, target=195, options=AMPERE),
    gemm("gemm/sm_80", 4096, 4096, 4096, recorded={}, limit=305, target=305, options=AMPERE),  # 450 TFLOP/s
]


def select(names: list[str], among: list[Workload] = WORKLOADS) -> list[Workload]:
    known = {workload.name: workload for workload in among}
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"unknown workload {unknown[0]!r}; use any of {', '.join(known)}")
    return [known[name] for name in names or known]
