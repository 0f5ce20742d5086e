"""The source of the kernel that finishes a `.sum`."""

from gemmweave.codegen.file import KernelFile
from gemmweave.codegen.recipe import Kernel
from gemmweave.plan.program import Plan
from gemmweave.plan.sums import SumsPlan


def sums_kernel(plan: SumsPlan, program: Plan) -> Kernel:
    file, output = KernelFile(plan, "sums", program), plan.reduced.output
    part = plan.reduced.piece if plan.by_row else 16
    file.constants("plan", warps=4 * plan.warpgroups, n=output.value.width, part=part, by_row=plan.by_row)
    assert plan.reduced.scratch
    arguments = f"p.size, {file.parameters.scratch(plan.reduced.scratch)}, {file.parameters.tensor(output)}"
    return file.finish([f"gw::finish_sums<Plan>({arguments});"], [])
