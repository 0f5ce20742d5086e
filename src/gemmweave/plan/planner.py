"""The plans of one kernel: candidates, then cost, then the ranking."""

from typing import NamedTuple

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import BF16
from gemmweave.ir.graph import Cast, Load
from gemmweave.plan import rows
from gemmweave.plan.chain import cost as chain_cost
from gemmweave.plan.chain.plan import ChainPlan
from gemmweave.plan.chain.search import chain_plans
from gemmweave.plan.gemm import cost as gemm_cost
from gemmweave.plan.gemm.plan import GemmPlan
from gemmweave.plan.gemm.search import gemm_plans, is_gemm
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.problem import Problem


class Candidate(NamedTuple):
    clocks: float
    plan: KernelPlan


def candidates(problem: Problem) -> list[Candidate]:
    """Every plan that fits, the fastest first. Raises if there is none."""
    graph = problem.graph
    plans_of = gemm_plans if is_gemm(graph) else rows.rows_plans if rows.is_rows(graph) else chain_plans
    return sorted((Candidate(clocks(plan), plan) for plan in plans_of(problem)), key=lambda each: each.clocks)


def clocks(plan: KernelPlan) -> float:
    if isinstance(plan, GemmPlan):
        return gemm_cost.clocks(plan)
    if isinstance(plan, ChainPlan):
        return chain_cost.clocks(plan)
    assert isinstance(plan, rows.RowsPlan)
    return rows.clocks(plan)


def check_types(problem: Problem) -> None:
    graph, gpu = problem.graph, problem.gpu
    typed = [(node.label, node.dtype) for node in graph.nodes if isinstance(node, Load)]
    typed += [("a .to", node.dtype) for node in graph.nodes if isinstance(node, Cast)]
    typed += [("an output", output.dtype) for output in graph.outputs]
    for name, dtype in typed:
        if (dtype is BF16 and not gpu.has_bf16) or (dtype.is_fp8 and not gpu.has_fp8):
            needed = "sm_89" if dtype.is_fp8 else "sm_80"
            raise UnsupportedError(f"{name} is {dtype}, which needs {needed} or later, and arch is {gpu.arch}")
