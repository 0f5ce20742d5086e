"""Outputs that are reductions: their scratch memory, and the kernel that finishes a `.sum`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gemmweave.ir.graph import Output
from gemmweave.plan.kernel import ALL_ROWS, Grid, KernelPlan, Scratch
from gemmweave.plan.memory import ceil_div
from gemmweave.plan.problem import Problem


class Reduced(NamedTuple):
    """See include/reductions.cuh."""

    output: Output
    piece: int  # the columns of each patch that is written to it

    @property
    def scratch(self) -> Scratch | None:
        n = self.output.value.width
        if self.output.reduction == "packbits":
            return None
        if self.output.reduction == "absmax":
            return Scratch(self.output, fixed_bytes=16)
        if self.output.reduction == "row_sums":
            return Scratch(self.output, unit_bytes=4 * ceil_div(n, self.piece))
        return Scratch(self.output, unit_bytes=4 * n, unit_rows=16)


@dataclass(frozen=True, repr=False)
class SumsPlan(KernelPlan):
    """See include/sums/kernel.cuh."""

    reduced: Reduced

    @property
    def choices(self) -> dict[str, object]:
        return {}

    @property
    def by_row(self) -> bool:
        return self.reduced.output.reduction == "row_sums"

    @property
    def grid(self) -> Grid:
        rows, across = (32, 1) if self.by_row else (ALL_ROWS, max(1, ceil_div(self.reduced.output.value.width, 32)))
        return Grid(rows, across, self.problem.gpu.sms * self.blocks_per_sm)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.threads


def finishing_kernels(problem: Problem, reductions: Iterable[Reduced]) -> tuple[SumsPlan, ...]:
    return tuple(
        SumsPlan(problem, 4, 2, each) for each in reductions if each.output.reduction in ("row_sums", "column_sums")
    )
