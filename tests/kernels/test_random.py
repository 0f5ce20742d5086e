"""Seeded random programs: shapes, types, strides, epilogues and plans. Integers make the results exact."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from harness import ARCHS, Data, laid_out

import gemmweave as gw
from gemmweave.plan.gpus import GPUS
from gemmweave.plan.planner import ranked_plans

EPILOGUES = [
    lambda h, operand: h + operand,
    lambda h, operand: gw.relu(h - operand),
    lambda h, operand: gw.leaky_relu(h * operand, 0.5),
    lambda h, operand: gw.where(h > operand, h, -1),
    lambda h, operand: gw.maximum(h, operand),
]


def random_layout(choose):
    aligned = choose.random() < 0.6
    return {
        "order": choose.choice(["row", "row", "col"]),
        "pad": choose.choice([0, 16] if aligned else [0, 1, 2, 8]),
        "shift": 0 if aligned else choose.choice([0, 1, 2]),
        "step": 1 if aligned else choose.choice([1, 1, 1, 3]),
    }


def random_chain(seed):
    choose = random.Random(seed)
    arch = ARCHS[seed % 3]
    data = Data(seed, "fp16" if arch == "sm_75" else choose.choice(["fp16", "bf16"]))
    unit, most = choose.choice([1, 8, 16]), {"sm_75": 64, "sm_80": 112, "sm_90": 128}[arch]
    widths = [unit * choose.randint(1, most // unit) for _ in range(choose.randint(3, 5))]
    m, batch = (
        choose.choice([choose.randint(1, 70), choose.randint(70, 700)]),
        choose.choice([(), (), (2,), (5,)]),
    )

    def some_batch():
        return choose.choice([(), batch])

    arrays = [data.integers(*batch, m, widths[0])]
    for k, n in pairwise(widths):
        shape = (*some_batch(), *choose.choice([(1, n), (m, 1), (m, n), (1, 1)]))
        arrays += [
            data.integers(*some_batch(), n, k, density=4 / k),
            data.integers(*shape, dtype=choose.choice([None, "fp32"])),
        ]
    epilogues = [choose.choice(EPILOGUES) for _ in widths[1:]]
    out_type = choose.choice([data.dtype, "fp32"])

    def program(x, *parameters):
        for epilogue, w, operand in zip(epilogues, parameters[::2], parameters[1::2], strict=True):
            x = gw.clamp(epilogue(x @ w.mT, operand), -64, 64)
        return x.to(out_type)

    pins = {
        "warpgroups": choose.randint(1, 2),
        "slice": choose.choice([16, 32, 64]),
        "stages": choose.randint(1, 2),
    }
    pins |= {
        "overlap": choose.random() < 0.5,
        "paired": [each for each in range(len(widths) - 2) if choose.random() < 0.4],
    }
    plan = {name: value for name, value in pins.items() if choose.random() < 0.5}
    options = {
        "arch": arch,
        "copy": choose.choice(["auto", "auto", "sync"]),
        "plan": plan,
        "out_layout": random_layout(choose),
    }
    return program, [laid_out(each, **random_layout(choose)) for each in arrays], options


def random_gemm(seed):
    choose = random.Random(seed)
    arch = ["sm_90", "sm_90", "sm_89", "sm_90", "sm_80", "sm_75"][seed % 6]
    types = {"sm_75": ["fp16"], "sm_80": ["fp16", "bf16"]}.get(arch, ["fp16", "bf16", "e4m3", "e5m2"])
    data, tidy = Data(seed, choose.choice(types)), choose.random() < 0.6
    n, k = (16 * choose.randint(1, 24) if tidy else choose.randint(1, 300) for _ in range(2))
    m, batch = choose.choice([choose.randint(1, 70), 16 * choose.randint(1, 30)]), choose.choice([(), (), (3,)])
    weights = [
        data.integers(*choose.choice([(), batch]), n, k, density=0.3) for _ in range(choose.choice([1, 1, 2, 3]))
    ]
    operand = data.integers(*choose.choice([(), batch]), *choose.choice([(1, n), (m, 1), (m, n), (1, 1)]), dtype="fp32")
    epilogue, out_type = choose.choice(EPILOGUES), choose.choice([*types, "fp32"])
    extra = choose.choice(
        [None, None, None, gw.absmax, lambda z: z.sum(-1), lambda z: z.sum(-2), lambda z: z.to("fp32")]
    )

    def program(x, operand, first, *others):
        z = epilogue(x @ first.mT, operand)
        for w in others:
            z = gw.clamp(z, -2, 2) * (x @ w.mT)
        return (z.to(out_type), extra(z)) if extra else z.to(out_type)

    def layout():
        return {"order": choose.choice(["row", "row", "row", "col"])} if tidy else random_layout(choose)

    arrays = [laid_out(each, **layout()) for each in (data.integers(*batch, m, k), operand, *weights)]
    options = {"arch": arch, "copy": choose.choice(["auto"] * 5 + ["sync"]), "fast_accum": choose.random() < 0.5}
    # Any of the planner's candidates, not only the one that it likes best.
    problem = gw.fuse(program, **options, device="emulator").compile(*arrays).plan.kernels[0].problem
    candidate = choose.choice(ranked_plans(replace(problem, gpu=GPUS[arch]))).kernels[0]
    pins = {name: value for name, value in candidate.choices.items() if name not in ("staging", "stages")}
    return program, arrays, options | {"plan": pins, "out_layout": layout()}


def seeds(in_ci, in_all):
    return [*range(in_ci), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(in_ci, in_all))]


@pytest.mark.parametrize("seed", seeds(36, 400))
def test_a_random_chain(bench, seed):
    program, arrays, options = random_chain(seed)
    bench.check(program, *arrays, exact=True, **options)


@pytest.mark.parametrize("seed", seeds(48, 400))
def test_a_random_gemm(bench, seed):
    program, arrays, options = random_gemm(seed)
    bench.check(program, *arrays, exact=True, **options)
