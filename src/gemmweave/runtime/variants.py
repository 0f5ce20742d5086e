"""From ranked plans to compiled kernels."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gemmweave.kernels.codegen.recipe import Kernel
from gemmweave.kernels.planning.plan import KernelPlan
from gemmweave.partition.plan import Plan
from gemmweave.partition.search import Candidate, Ranked
from gemmweave.progress import progress
from gemmweave.runtime.device import Target
from gemmweave.runtime.nvrtc import Binary

ATTEMPTS = 6


@dataclass(frozen=True, eq=False)
class Variant:
    """The compiled kernels of one plan."""

    plan: Plan
    kernels: tuple[Kernel, ...]
    binaries: tuple[Binary, ...]
    tuned_for: tuple[int, ...]  # a range of M, if the plan is a saved tuning's


def compile_each(choices: Sequence[Ranked], target: Target) -> list[Variant]:
    """A variant for each. The first choices' kernels are compiled together, and one that several share only once."""
    binaries: dict[str, Binary] = {}
    _compile([kernel for ranked in choices for kernel in ranked.best.generate()], target, binaries)
    return [_best_without_flaws(ranked, target, binaries) for ranked in choices]


def _compile(kernels: Iterable[Kernel], target: Target, binaries: dict[str, Binary]) -> None:
    new = {kernel.source: kernel for kernel in kernels if kernel.source not in binaries}
    with progress("compiling kernels", len(new)) as task, ThreadPoolExecutor(os.cpu_count()) as pool:
        for source, binary in zip(new, pool.map(target.compile, new.values()), strict=True):
            binaries[source] = binary
            task.done += 1


def _best_without_flaws(ranked: Ranked, target: Target, binaries: dict[str, Binary]) -> Variant:
    """Registers are only estimated, so the first choice may spill. Then the next ones are compiled too."""
    problem, rankings, tuned_for = ranked
    tried: set[KernelPlan] = set()
    for _ in range(ATTEMPTS):
        plan = Plan(problem, tuple(ranking[0].plan for ranking in rankings))
        kernels = plan.generate()
        _compile(kernels, target, binaries)
        variant = Variant(plan, kernels, tuple(binaries[kernel.source] for kernel in kernels), tuned_for)
        slowdowns = {each: binary.slowdown for each, binary in zip(plan.kernels, variant.binaries, strict=True)}
        rankings = [_reranked(ranking, slowdowns[ranking[0].plan], tried) for ranking in rankings]
        tried.update(plan.main_kernels)
        if tuple(ranking[0].plan for ranking in rankings) == plan.main_kernels:
            break
    return variant  # if a flaw remains, `explain` names it


def _reranked(ranking: list[Candidate], slowdown: float, tried: set[KernelPlan]) -> list[Candidate]:
    """The ranking, given what the compiler said of its first plan. If that spills, so would any with no more room."""
    (clocks, first), *others = ranking
    if slowdown == 1 or first in tried:
        return ranking
    roomier = (each for each in others if each.plan in tried or each.plan.spare_registers > first.spare_registers)
    return sorted([Candidate(clocks * slowdown, first), *roomier], key=lambda each: each.clocks)
