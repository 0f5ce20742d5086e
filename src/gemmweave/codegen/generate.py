"""A plan's kernels, in launch order."""

from gemmweave.codegen.chain import chain_kernel
from gemmweave.codegen.gemm import gemm_kernel, sums_kernel
from gemmweave.codegen.recipe import Kernel
from gemmweave.plan.chain.plan import ChainPlan
from gemmweave.plan.gemm.plan import GemmPlan, SumsPlan
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.planner import Plan


def generate(plan: Plan) -> tuple[Kernel, ...]:
    def one(kernel: KernelPlan) -> Kernel:
        match kernel:
            case ChainPlan():
                return chain_kernel(kernel)
            case GemmPlan():
                return gemm_kernel(kernel, plan.scratch)
            case SumsPlan():
                return sums_kernel(kernel, plan.scratch)
        raise AssertionError(f"{type(kernel).__name__} has no code generator")

    return tuple(map(one, plan.kernels))
