"""What the plans of the kernels that multiply have in common."""

from dataclasses import dataclass, field

from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Over
from gemmweave.kernels.planning.outputs import FinishPlan, Reduction
from gemmweave.kernels.planning.plan import ADDED_LATER, KernelPlan, Scratch
from gemmweave.kernels.planning.realign import RealignPlan, region_of


@dataclass(frozen=True, repr=False, kw_only=True)
class MatmulPlan(KernelPlan):
    warpgroups: int = 1  # not counting a producer
    blocks_per_sm: int = 1
    realign: str = field(default="none", metadata=ADDED_LATER)  # which operands `problem` has aligned copies of
    stage_rows: bool = field(default=False, metadata=ADDED_LATER)  # unaligned outputs go through `staging` too

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        raise NotImplementedError

    def reduction(self, output: Output, part_cols: int) -> Reduction:
        return Reduction(output, part_cols, most_parts=self.grid.max_blocks * 4 * self.warpgroups)

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return *map(region_of, self.problem.realigned), *(each.scratch for each in self.reductions if each.scratch)

    def kernels(self) -> tuple[KernelPlan, ...]:
        before = [RealignPlan(problem=self.problem)] if self.problem.realigned else []
        partial = (each for each in self.reductions if each.output.over not in (None, Over.ALL))
        return *before, self, *(FinishPlan(problem=self.problem, reduction=each) for each in partial)

    def wgmma_obstacle(self, columns: int) -> str | None:
        if self.problem.gpu.has_wgmma and columns // 2 + 26 > self.launch_registers:
            return f"ptxas needs each wgmma to fit a thread's registers at launch, and {columns} columns do not"
        return None
