"""Seeded random programs: shapes, types, strides, epilogues and plans. Integers make the results exact."""

import os
import random
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import pytest

import gemmweave as gw
from gemmweave.kernels.families import plans_for
from gemmweave.partition.search import partition
from gemmweave.target.architectures import GPUS
from tests.support.harness import ARCHS, FUSED, Data, laid_out, problem_of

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


def random_chain(seed, fp32=False):
    choose = random.Random(seed)
    arch = ARCHS[seed % (2 if fp32 else 3)]
    data = Data(seed, "fp32" if fp32 else "fp16" if arch == "sm_75" else choose.choice(["fp16", "bf16"]))
    unit, most = choose.choice([1, 8, 16]), 48 if fp32 else {"sm_75": 64, "sm_80": 112, "sm_90": 128}[arch]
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
    plan = FUSED | {name: value for name, value in pins.items() if choose.random() < 0.5}
    options = {
        "arch": arch,
        "copy": choose.choice(["auto", "auto", "sync"]),
        "plan": plan,
        "out_layout": random_layout(choose),
    }
    arrays = [laid_out(each, **random_layout(choose)) for each in arrays]
    if options["copy"] == "auto":
        plan |= choose.choice([{}, {}, {"realign": "none"}, {"realign": "weights"}, {"realign": "all"}])
    if choose.random() < 0.5:  # room to store unaligned rows through
        plan["staging"] = 2048
    return program, arrays, options


def random_gemm(seed, fp32=False):
    choose = random.Random(seed)
    arch = ["sm_90", "sm_90", "sm_89", "sm_90", "sm_80", "sm_120" if fp32 else "sm_75"][seed % 6]
    types = {"sm_75": ["fp16"], "sm_80": ["fp16", "bf16"]}.get(arch, ["fp16", "bf16", "e4m3", "e5m2"])
    data, tidy = Data(seed, "fp32" if fp32 else choose.choice(types)), choose.random() < 0.6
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

    # Some on Hopper add the product of another input, of another K, which may be scaled.
    term, factor = [], None
    if seed % 12 in (1, 6):
        depth, factor = 16 * choose.randint(1, 8) if tidy else choose.randint(1, 130), choose.choice([None, 0.5])
        weights, term = weights[:1], [data.integers(*batch, m, depth), data.integers(n, depth, density=0.3)]

    def program(x, operand, first, *others):
        z = x @ first.mT
        if term:
            t, b = others
            z, others = z + (t @ b.T * factor if factor else t @ b.T), ()
        z = epilogue(z, operand)
        for w in others:
            z = gw.clamp(z, -2, 2) * (x @ w.mT)
        return (z.to(out_type), extra(z)) if extra else z.to(out_type)

    def layout():
        return {"order": choose.choice(["row", "row", "row", "col"])} if tidy else random_layout(choose)

    arrays = [laid_out(each, **layout()) for each in (data.integers(*batch, m, k), operand, *weights, *term)]
    options = {
        "arch": arch,
        "copy": choose.choice(["auto"] * 5 + ["sync"]),
        "tf32" if fp32 else "fast_accum": choose.random() < 0.5,
    }
    # Any of the planner's candidates, not only the one that it likes best.
    problem = replace(problem_of(gw.fuse(program, **options), *arrays), gpu=GPUS[arch])
    candidates = []
    if seed % 5 == 3:  # the planner offers stream-K only for a longer K than these
        with suppress(gw.UnsupportedError):
            candidates = plans_for(replace(problem, options=problem.options.changed(plan={"stream_k": 1})))
    try:
        choices = choose.choice(candidates or plans_for(problem)).choices
    except gw.UnsupportedError:
        assert fp32 and term  # only a chain can add some of these up, and where none fits the planner cuts
        choices = {}
    pins = {name: value for name, value in choices.items() if name not in ("staging", "stages")}
    return program, arrays, options | {"plan": pins, "out_layout": layout()}


def random_program(seed):
    """Up to 12 layers of up to 2048 columns, in any types, with gates, norms, residuals, skips and hidden outputs."""
    choose, data = random.Random(seed), Data(seed)
    arch = ["sm_90", "sm_90", "sm_89", "sm_90", "sm_80", "sm_75"][seed % 6]
    types = {"sm_75": ["fp16"], "sm_80": ["fp16", "bf16"]}.get(arch, ["fp16", "bf16", "bf16", "e4m3", "e5m2"])
    unit, m = choose.choice([1, 16, 16]), choose.choice([choose.randint(1, 70), choose.randint(70, 300)])

    def some_width():
        return -(-round(2 ** choose.choice([choose.uniform(0, 11), choose.uniform(4, 9)])) // unit) * unit

    widths, x_type = [some_width()], choose.choice(types)
    arrays, layers = [data.integers(m, widths[0], dtype=x_type)], []
    for depth in range(choose.randint(1, 12)):
        earlier, join = (
            choose.randint(max(0, depth - 2), depth),
            choose.choice(["", "", "", "gate", "skip", "residual"]),
        )
        widths.append(widths[earlier] if join == "residual" else some_width())
        for source in [depth, *{"gate": [depth], "skip": [earlier]}.get(join, [])]:
            dtype = choose.choice(types) if source else x_type
            arrays.append(data.integers(widths[-1], widths[source], dtype=dtype, density=3 / widths[source]))
        arrays.append(data.integers(widths[-1], dtype="fp32"))
        norm = choose.choice([None] * 6 + [gw.layer_norm, gw.rms_norm])
        layers.append((join, earlier, norm, choose.random() < 0.1))
    out_type = choose.choice([*types, "fp32"])

    def program(x, *parameters):
        values, returned, rest = [x], [], iter(parameters)
        for join, earlier, norm, shown in layers:
            z = values[-1] @ next(rest).T
            if join == "gate":
                z = gw.clamp(z, -1, 2) * (values[-1] @ next(rest).T)
            elif join:
                z = z + (values[earlier] @ next(rest).T if join == "skip" else values[earlier])
            z = z + next(rest)
            if norm:  # and back to integers
                z = sum(norm(z) > level for level in (-1.1371, -0.3719, 0.2137, 0.8713)) - 2
            values.append(gw.clamp(z, -6, 6))
            returned += [values[-1].to("fp32")] * shown
        return values[-1].to(out_type), *returned

    # The planner's choice for these few rows, or any of its better candidates for many.
    options = {"arch": arch, "fast_accum": choose.random() < 0.5}
    if choose.random() < 0.75:
        problem = problem_of(gw.fuse(program, **options), *arrays)
        rankings = partition(replace(problem.at(1 << 18, 1), gpu=GPUS[arch])).rankings
        options["plan"] = gw.Plan(problem, tuple(choose.choice(each[:40]).plan for each in rankings)).choices
    return program, arrays, options


def seeds(in_ci, in_all):
    """SWEEP_SCALE=3 makes the sweep three times as long."""
    in_all *= int(os.environ.get("SWEEP_SCALE", "1"))
    return [*range(in_ci), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(in_ci, in_all))]
