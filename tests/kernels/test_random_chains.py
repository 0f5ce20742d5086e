"""Seeded random chains: shapes, types, strides, epilogues and plans. Integers make the results exact."""

import random
from itertools import pairwise

import pytest
from harness import ARCHS, Data, laid_out

import gemmweave as gw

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


@pytest.mark.parametrize(
    "seed", [*range(36), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(36, 600))]
)
def test_a_random_chain(bench, seed):
    program, arrays, options = random_chain(seed)
    bench.check(program, *arrays, exact=True, **options)
