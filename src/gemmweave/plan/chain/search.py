"""The chain plans that fit a problem."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from gemmweave.errors import UnsupportedError
from gemmweave.plan.chain.plan import ChainPlan, feeds
from gemmweave.plan.choices import Choices
from gemmweave.plan.gpus import KIB
from gemmweave.plan.memory import can_tma_store
from gemmweave.plan.problem import Problem
from gemmweave.plan.stages import stages_of


def chain_plans(problem: Problem) -> list[ChainPlan]:
    _check_covered(problem)
    gpu, choices = problem.gpu, Choices(problem.options.plan)
    batched = any(map(problem.graph.by_batch, problem.graph.loads))
    staged = any(can_tma_store(problem, output) for output in problem.graph.outputs)
    shapes = product(
        choices.integer("warpgroups", (1, 2, 3, 4, 5, 6), range(1, 9)),
        choices.integer("blocks_per_sm", (1, 2, 4) if batched and problem.batches > 1 else (1,), range(1, 9)),
        choices.integer("warp_rows", (16, 32), (16, 32, 64)),
        choices.integer("slice", (32, 64, 128, 256), range(16, 257, 16)),
        _pairings(problem, choices),
        choices.flag("overlap", (False, True) if gpu.has_wgmma else (False,)),
    )
    # Deeper buffers only cost shared memory, so each shape takes the first of these that fits.
    buffers = sorted(
        product(
            choices.integer("stages", (0, 1, 2, 3, 4), range(17)),
            choices.integer("staging", (0, KIB, 2 * KIB, 4 * KIB) if staged else (0,), range(16 * KIB + 1)),
        ),
        key=lambda pair: (-min(pair[0], 1), -min(pair[1], KIB), -min(pair[0], 2), -pair[1], -pair[0]),
    )
    choices.finish("chain")

    leanest: list[ChainPlan] = []
    plans: dict[object, ChainPlan] = {}
    for shape in shapes:
        lean = ChainPlan(problem, *shape, *buffers[-1])
        leanest.append(lean)
        key = (*shape[:3], lean.layers)
        if key not in plans and not _obstacle(lean):
            plans[key] = next(_with_buffers(lean, buffers))
    if not plans:
        raise UnsupportedError(
            str(_obstacle(min(leanest, key=lambda plan: (plan.shared_bytes, plan.registers))))
        )
    return list(plans.values())


def _with_buffers(lean: ChainPlan, buffers: list[tuple[int, int]]) -> Iterator[ChainPlan]:
    limit = lean.problem.gpu.shared_limit(lean.blocks_per_sm)
    for stages, staging in buffers:
        plan = replace(lean, stages=stages, staging=staging)
        if plan.shared_bytes <= limit:
            yield plan


def _pairings(problem: Problem, choices: Choices) -> list[tuple[int, ...]]:
    """No layer, the widest ones that do not touch, or all that can."""
    stages = stages_of(problem.graph)
    able = [index for index in range(len(stages)) if feeds(stages, index)]
    apart: list[int] = []
    for index in sorted(able, key=lambda index: -stages[index].width):
        if index - 1 not in apart and index + 1 not in apart:
            apart.append(index)
    return choices.subset("paired", list(dict.fromkeys([(), tuple(sorted(apart)), tuple(able)])), able)


def _obstacle(plan: ChainPlan) -> str | None:
    gpu, threads = plan.problem.gpu, plan.threads * plan.blocks_per_sm
    if threads > gpu.threads_an_sm:
        return (
            f"the chain kernel would need {threads} threads on an SM, and {gpu.arch} has {gpu.threads_an_sm}"
        )
    if plan.registers > plan.register_limit:
        return (
            f"the chain kernel would need about {plan.registers} registers a thread, and has "
            f"{plan.register_limit}; no kernel covers layers this wide yet"
        )
    if plan.shared_bytes > gpu.shared_limit(plan.blocks_per_sm):
        return (
            f"the chain kernel would need {plan.shared_bytes} bytes of shared memory for its weights, and "
            f"{gpu.arch} has {gpu.shared_limit(plan.blocks_per_sm)}; no kernel streams a chain's weights yet"
        )
    return None


def _check_covered(problem: Problem) -> None:
    for matmul in problem.graph.matmuls:
        if matmul.weight.dtype.is_fp8:
            raise UnsupportedError(
                f"{matmul.weight.label} is {matmul.weight.dtype}; no kernel covers FP8 chains yet"
            )
    for output in problem.graph.outputs:
        if output.reduction:
            name = "absmax" if output.reduction == "absmax" else ".sum"
            raise UnsupportedError(f"no kernel covers {name} in a chain yet")
