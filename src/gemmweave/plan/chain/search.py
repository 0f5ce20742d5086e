"""The chain plans that fit a problem."""

from dataclasses import replace
from itertools import product
from typing import Any

from gemmweave.errors import UnsupportedError
from gemmweave.plan.chain.plan import ChainPlan, feeds
from gemmweave.plan.choices import Choices
from gemmweave.plan.cost import bytes_a_row
from gemmweave.plan.gpus import KIB
from gemmweave.plan.memory import can_tma_store, ceil_div
from gemmweave.plan.problem import Problem
from gemmweave.plan.stages import stages_of

# On an SM. Fewer leave device memory idle, and twice as many make it 5% slower (measured on an H100).
BYTES_IN_FLIGHT = 24 * KIB
BYTES_A_SHARE = 160 * KIB  # enough to pay for starting a block


def chain_plans(problem: Problem) -> list[ChainPlan]:
    _check_covered(problem)
    choices = Choices(problem.options.plan)
    shapes = _shapes(problem, choices)
    staged = any(can_tma_store(problem, output) for output in problem.graph.outputs)
    stages = choices.integer("stages", (0, 1, 2, 3, 4), range(17))
    stagings = choices.integer("staging", (0, KIB, 2 * KIB) if staged else (0,), range(16 * KIB + 1))
    choices.finish("chain")

    lean: dict[str, Any] = {"stages": stages[0], "staging": stagings[0]}
    leanest = [ChainPlan(problem, *shape, **lean) for shape in shapes]
    distinct = {(*shape[:4], plan.layers): plan for shape, plan in zip(shapes[::-1], leanest[::-1], strict=True)}
    plans = [_with_buffers(plan, stages, stagings) for plan in distinct.values() if not plan.shortage()]
    if not plans:
        nearest = min(
            leanest, key=lambda plan: (plan.registers > plan.register_limit, plan.shared_bytes, plan.registers)
        )
        remedy = (
            "pin fewer fields"
            if problem.options.plan
            else "no kernel streams or cuts a chain yet, so call its layers apart"
        )
        raise UnsupportedError(f"the chain kernel does not fit: {nearest.shortage()}; {remedy}")
    return plans


def _shapes(problem: Problem, choices: Choices) -> list[tuple[Any, ...]]:
    """ChainPlan's fields, up to `overlap`."""
    gpu, pins = problem.gpu, problem.options.plan
    tiles_an_sm = ceil_div(ceil_div(problem.rows, 64) * problem.batches, gpu.sms)
    usual_share = ceil_div(BYTES_A_SHARE, 64 * max(sum(bytes_a_row(problem.graph)), 1))
    blocks = [
        (warpgroups, blocks_per_sm, share)
        for warpgroups in choices.integer("warpgroups", range(1, min(tiles_an_sm, 6) + 1), range(1, 9))
        for blocks_per_sm in choices.integer("blocks_per_sm", (1, 2, 4) if problem.batches > 1 else (1, 2), range(1, 9))
        for share in choices.integer("share", (0, usual_share), range(1 << 16))
        # Several blocks on an SM pay only where blocks load weights often: one computes while another waits.
        if "share" in pins or not share or (blocks_per_sm > 1 and tiles_an_sm > 8 * share)
        if "blocks_per_sm" in pins
        or blocks_per_sm == 1
        or ((share or problem.batches > 1) and warpgroups * blocks_per_sm <= 6)
    ]
    layers = product(
        choices.integer("warp_rows", (16, 32) if tiles_an_sm > 1 else (16,), (16, 32, 64)),
        choices.integer("slice", (32, 64, 128, 256), range(16, 257, 16)),
        _pairings(problem, choices),
        choices.flag("overlap", (False, True) if gpu.has_wgmma else (False,)),
    )
    return [(*block, *layer) for block, layer in product(blocks, layers)]


def _with_buffers(lean: ChainPlan, stages: list[int], stagings: list[int]) -> ChainPlan:
    """Buffers only cost shared memory, so a shape takes the best that fit."""
    rows = lean.warpgroups * lean.blocks_per_sm * lean.tile_rows
    a_stage = rows * sum(each.width * each.dtype.size for each in lean.inputs)
    rounds = ceil_div(lean.problem.rows * lean.problem.batches, rows * lean.problem.gpu.sms)
    ideal = min(ceil_div(BYTES_IN_FLIGHT, max(a_stage, 1)), rounds)

    def preference(pair: tuple[int, int]) -> tuple[float, ...]:
        depth, staging = pair
        if rounds == 1:
            return depth == 0, depth, staging  # with nothing to overlap, staging only adds latency
        return depth == 0, staging == 0, abs(depth - ideal), -staging

    options = sorted(product(stages, stagings), key=preference)
    plans = (replace(lean, stages=depth, staging=staging) for depth, staging in options)
    return next(plan for plan in plans if not plan.shortage())


def _pairings(problem: Problem, choices: Choices) -> list[tuple[int, ...]]:
    """No layer, the widest ones that do not touch, or all that can."""
    stages = stages_of(problem.graph)
    able = [index for index in range(len(stages)) if feeds(stages, index)]
    apart: list[int] = []
    for index in sorted(able, key=lambda index: -stages[index].width):
        if index - 1 not in apart and index + 1 not in apart:
            apart.append(index)
    return choices.subset("paired", list(dict.fromkeys([(), tuple(sorted(apart)), tuple(able)])), able)


def _check_covered(problem: Problem) -> None:
    for matmul in problem.graph.matmuls:
        if matmul.weight.dtype.is_fp8:
            raise UnsupportedError(f"{matmul.weight.label} is {matmul.weight.dtype}; no kernel covers FP8 chains yet")
    for output in problem.graph.outputs:
        if output.reduction:
            name = "absmax" if output.reduction == "absmax" else ".sum"
            raise UnsupportedError(f"no kernel covers {name} in a chain yet")
