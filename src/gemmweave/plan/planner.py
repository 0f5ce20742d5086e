"""Candidates, then cost, then the ranking."""

from dataclasses import dataclass

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import BF16
from gemmweave.ir.graph import Cast, Load
from gemmweave.plan.chain import cost as chain_cost
from gemmweave.plan.chain.search import chain_plans
from gemmweave.plan.gemm import cost as gemm_cost
from gemmweave.plan.gemm.search import gemm_plans, is_gemm
from gemmweave.plan.kernel import KernelPlan, Scratch
from gemmweave.plan.problem import Problem


@dataclass(frozen=True, repr=False)
class Plan:
    """The kernels that compute a program, in launch order."""

    kernels: tuple[KernelPlan, ...]

    @property
    def arch(self) -> str:
        return self.kernels[0].problem.gpu.arch

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        """The regions of a call's workspace."""
        return tuple(dict.fromkeys(region for kernel in self.kernels for region in kernel.scratch))

    @property
    def spare_registers(self) -> int:
        """A thread's, by the planner's estimate, in the main kernel."""
        return self.kernels[0].register_limit - self.kernels[0].registers

    def __repr__(self) -> str:
        return f"Plan({self.arch}, {[kernel.choices for kernel in self.kernels]})"


def ranked_plans(problem: Problem) -> list[Plan]:
    """Every plan that fits, the fastest first. Raises if there is none."""
    _check_types(problem)
    if is_gemm(problem.graph):
        return [Plan(gemm.kernels()) for gemm in sorted(gemm_plans(problem), key=gemm_cost.clocks)]
    return [Plan((chain,)) for chain in sorted(chain_plans(problem), key=chain_cost.clocks)]


def _check_types(problem: Problem) -> None:
    graph, gpu = problem.graph, problem.gpu
    typed = [(node.label, node.dtype) for node in graph.nodes if isinstance(node, Load)]
    typed += [("a .to", node.dtype) for node in graph.nodes if isinstance(node, Cast)]
    typed += [("an output", output.dtype) for output in graph.outputs]
    for name, dtype in typed:
        if (dtype is BF16 and not gpu.has_bf16) or (dtype.is_fp8 and not gpu.has_fp8):
            needed = "sm_89" if dtype.is_fp8 else "sm_80"
            raise UnsupportedError(f"{name} is {dtype}, which needs {needed} or later, and arch is {gpu.arch}")
