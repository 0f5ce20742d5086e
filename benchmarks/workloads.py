"""The workloads, their peers, and the figures recorded for other tools."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

import gemmweave as gw

Tensors = list[torch.Tensor]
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


EX44, NGP = [32, 256, 128, 64], [32, 64, 64, 16]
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
]


def select(names: list[str], among: list[Workload] = WORKLOADS) -> list[Workload]:
    known = {workload.name: workload for workload in among}
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"unknown workload {unknown[0]!r}; use any of {', '.join(known)}")
    return [known[name] for name in names or known]
