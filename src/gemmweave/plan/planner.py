"""Candidates, then cost, then the ranking."""

from dataclasses import dataclass, fields
from typing import Any

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import BF16
from gemmweave.ir.graph import Cast, Load
from gemmweave.plan.chain.cost import clocks
from gemmweave.plan.chain.plan import ChainPlan
from gemmweave.plan.chain.search import chain_plans
from gemmweave.plan.problem import Problem

KernelPlan = ChainPlan


@dataclass(frozen=True, repr=False)
class Plan:
    """The kernels that compute a program, in launch order."""

    kernels: tuple[KernelPlan, ...]

    @property
    def arch(self) -> str:
        return self.kernels[0].problem.gpu.arch

    @property
    def spare_registers(self) -> int:
        """A thread's, by the planner's estimate, in the tightest kernel."""
        return min(kernel.register_limit - kernel.registers for kernel in self.kernels)

    def __repr__(self) -> str:
        return f"Plan({self.arch}, {[choices_of(kernel) for kernel in self.kernels]})"


def choices_of(kernel: KernelPlan) -> dict[str, Any]:
    """Given as `plan=`, these reproduce the kernel."""
    return {each.name: getattr(kernel, each.name) for each in fields(kernel) if each.name != "problem"}


def ranked_plans(problem: Problem) -> list[Plan]:
    """Every plan that fits, the fastest first. Raises if there is none."""
    _check_types(problem)
    return [Plan((kernel,)) for kernel in sorted(chain_plans(problem), key=clocks)]


def _check_types(problem: Problem) -> None:
    graph, gpu = problem.graph, problem.gpu
    typed = [(node.label, node.dtype) for node in graph.nodes if isinstance(node, Load)]
    typed += [("a .to", node.dtype) for node in graph.nodes if isinstance(node, Cast)]
    typed += [("an output", output.dtype) for output in graph.outputs]
    for name, dtype in typed:
        if (dtype is BF16 and not gpu.has_bf16) or (dtype.is_fp8 and not gpu.has_fp8):
            needed = "sm_89" if dtype.is_fp8 else "sm_80"
            raise UnsupportedError(f"{name} is {dtype}, which needs {needed} or later, and arch is {gpu.arch}")
