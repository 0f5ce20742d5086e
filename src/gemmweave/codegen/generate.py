"""A plan's kernels, in launch order."""

from gemmweave.codegen.chain import chain_kernel
from gemmweave.codegen.recipe import Kernel
from gemmweave.plan.planner import Plan


def generate(plan: Plan) -> tuple[Kernel, ...]:
    return tuple(chain_kernel(kernel) for kernel in plan.kernels)
