"""The list of kernel families, and the choice among them."""

from typing import Any

import numpy as np

from gemmweave.errors import ArgumentError, UnsupportedError, suggest
from gemmweave.ir.dtypes import Numbers
from gemmweave.kernels import backward, chain, gemm, realign, route, rows, sums
from gemmweave.kernels.codegen.parameters import Placement
from gemmweave.kernels.codegen.recipe import Kernel
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.family import Family
from gemmweave.kernels.planning.plan import KernelPlan
from gemmweave.kernels.planning.problem import Problem
from gemmweave.target.costs import Clocks, Costs

# A segment goes to the first family that does not refuse it and that has all the pinned fields. So the more general
# families come later, and a stored tuning keeps its family when a new one is put in front.
FAMILIES: tuple[Family[Any], ...] = (
    realign.FAMILY,
    sums.FAMILY,
    sums.PARTS,
    route.FAMILY,
    gemm.FAMILY,
    gemm.OUTER,
    backward.FAMILY,
    rows.FAMILY,
    chain.FAMILY,
)


def family_of(plan: KernelPlan) -> Family[Any]:
    return next(family for family in FAMILIES if isinstance(plan, family.plan_type))


def plans_for(problem: Problem) -> list[KernelPlan]:
    """Every plan for one kernel that does the whole problem. Raises if there is none."""
    pins = problem.options.plan
    able = [family for family in FAMILIES if not family.refusal(problem.graph)]
    if not able:
        raise UnsupportedError(FAMILIES[-1].refusal(problem.graph))
    fitting = [family for family in able if set(pins) <= set(family.plan_type.field_names())]
    if not fitting:
        family = max(able, key=lambda family: len(set(pins) & set(family.plan_type.field_names())))
        known = family.plan_type.field_names()
        name = next(name for name in pins if name not in known)
        raise ArgumentError(f"plan: the {family.name} kernel has no field {name!r}; {suggest(name, known)}")
    plans: list[KernelPlan] = []
    for family in fitting:
        is_last = family is fitting[-1] or not family.has_rivals(problem.graph)
        try:
            plans += family.plans(problem, family.plan_type.completed(pins))
        except UnsupportedError:
            if is_last and not plans:
                raise
        if is_last:
            break
    return plans


def clocks_of(plan: KernelPlan, rows: Numbers, cost: Costs) -> Clocks:
    """The time of a plan's kernel and its helpers, with each of these numbers of rows."""
    return sum((family_of(each).clocks(each, rows, cost) for each in plan.kernels()), np.zeros(()))


def generate(plan: KernelPlan, placement: Placement) -> Kernel:
    family = family_of(plan)
    source = KernelSource(plan, family.name, placement)
    family.emit(plan, source)
    return source.kernel()
