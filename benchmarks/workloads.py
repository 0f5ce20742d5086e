"""The workloads, and the figures recorded for other tools."""

import random

from benchmarks.forms import BF16, FP16, Workload, chain, convnext, fp8, gated_mlp, gelu_aux, gemm, mlp, swiglu

ALLOWANCE = 1.03  # a row may take this times as long as its best peer
LEAD = 1.2  # but a wide chain must be this times as fast

EX44, NGP = [32, 256, 128, 64], [32, 64, 64, 16]
NERF = [64, 256, 256, 256, 256, 4]
WIDE_ROWS = [  # the form, a name, its arguments, the recorded peers, the target
    (mlp, "block96", (401408, [96, 384, 96], FP16, "GELU"), {"PyTorch": 326, "Triton": 211}, 105),
    (mlp, "block128", (200704, [128, 512, 128], BF16, "GELU"), {"PyTorch": 211, "Triton": 150}, 95),
    (mlp, "block256", (50176, [256, 1024, 256], BF16, "GELU"), {"PyTorch": 124, "Triton": 144}, 90),
    (gated_mlp, "transition", (147456, 128, 512), {"PyTorch": 354, "Triton": 131}, 100),
    (mlp, "dlrm", (65536, [13, 512, 256, 128], FP16, "ReLU on every layer"), {"PyTorch": 133}, 48),
    (mlp, "nerf", (1 << 18, NERF, FP16, "ReLU"), {"PyTorch": 483, "Triton": 278}, 180),
]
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
    *(
        form(name, *sizes, recorded=recorded, limit=min(recorded.values()) / LEAD, target=target)
        for form, name, sizes, recorded, target in WIDE_ROWS
    ),
    convnext("convnext", 200704, 128),
    gated_mlp("ffn", 4096, 4096, 14336, recorded={"PyTorch": 2050}, target=1880),
    gemm("gemm", 4096, 4096, 4096, recorded={"PyTorch": 176}, target=174),
    gelu_aux("gelu-aux", 16384, 1024, 4096, recorded={"cuBLASLt": 239}, target=205),
    swiglu("gated", 4096, 4096, 14336, recorded={"PyTorch": 1416}, target=1230),
    *(fp8(name, *sizes, recorded={"PyTorch": peer}, target=target) for name, sizes, peer, target in FP8_ROWS),
    # Without fast_accum a row may take 8% longer, as cuBLASLt does.
    *(
        fp8(f"{name}/promoted", *sizes, fast=False, limit=1.08 * ALLOWANCE * peer, target=1.08 * target)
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
    gemm("gemm/sm_80", 4096, 4096, 4096, limit=305, target=305, options=AMPERE),  # 450 TFLOP/s
]


def random_workloads(count: int, seed: int) -> list[Workload]:
    """Other shapes of the same kinds, each of 0.2 to 100 GFLOP."""
    choose, found = random.Random(seed), list[Workload]()

    def size(low: int, high: int, unit: int = 1) -> int:
        return unit * round(low * (high / low) ** choose.random() / unit)

    while len(found) < count:
        name, rows, c = f"random{len(found)}", size(2000, 1 << 20), size(32, 256, 16)
        sizes, dtype = (size(1, 16384), size(256, 8192, 64), size(256, 8192, 64)), choose.choice([FP16, BF16])
        narrow = [size(16, 256, 8) for _ in range(choose.randint(3, 6))]
        workload = [
            gemm(name, *sizes),
            chain(name, rows, narrow),
            swiglu(name, *sizes),
            mlp(name, rows, [c, size(2 * c, 8 * c, 32), c], dtype, "GELU"),
            fp8(name, *sizes, gated=choose.random() < 0.5, fast=choose.random() < 0.5),
            mlp(name, rows, [size(16, 512, 8) for _ in narrow], dtype, "ReLU"),
            gelu_aux(name, *sizes),
            gated_mlp(name, rows, c, size(2 * c, 4 * c, 32)),
        ][len(found) % 8]
        if 2e8 < workload.flops < 1e11:
            found.append(workload)
    return found


def select(names: list[str], among: list[Workload] = WORKLOADS) -> list[Workload]:
    known = {workload.name: workload for workload in among}
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"unknown workload {unknown[0]!r}; use any of {', '.join(known)}")
    return [known[name] for name in names or known]
