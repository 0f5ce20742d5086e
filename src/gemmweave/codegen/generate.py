"""A plan's kernels, in launch order."""

from gemmweave.codegen.chain import chain_kernel
from gemmweave.codegen.gemm import gemm_kernel
from gemmweave.codegen.recipe import Kernel
from gemmweave.codegen.rows import rows_kernel
from gemmweave.codegen.sums import sums_kernel
from gemmweave.plan.chain.plan import ChainPlan
from gemmweave.plan.gemm.plan import GemmPlan
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.program import Plan
from gemmweave.plan.rows import RowsPlan
from gemmweave.plan.sums import SumsPlan


def generate(plan: Plan) -> tuple[Kernel, ...]:
    def one(kernel: KernelPlan) -> Kernel:
        match kernel:
            case ChainPlan():
                return chain_kernel(kernel, plan)
            case GemmPlan():
                return gemm_kernel(kernel, plan)
            case RowsPlan():
                return rows_kernel(kernel, plan)
            case SumsPlan():
                return sums_kernel(kernel, plan)
        raise AssertionError(f"{type(kernel).__name__} has no code generator")

    return tuple(map(one, plan.kernels))
