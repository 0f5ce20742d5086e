"""Plans for the rows kernel, which does norms and elementwise steps that fit no GEMM."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gemmweave.ir.graph import Graph, Norm, ancestors
from gemmweave.plan.choices import Choices
from gemmweave.plan.cost import LAUNCH, bytes_a_row, joined
from gemmweave.plan.kernel import Grid, KernelPlan
from gemmweave.plan.memory import ceil_div
from gemmweave.plan.problem import Problem
from gemmweave.plan.stages import Stage, make_stage

SPAN = 8  # columns that a thread takes at a time
LATENCY = 600  # of a round of loads
WITHIN_A_WARP = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True, repr=False)
class RowsPlan(KernelPlan):
    lanes: int  # threads that share a row: part of a warp, or the whole block

    @property
    def choices(self) -> dict[str, object]:
        return {"lanes": self.lanes}

    @cached_property
    def measures(self) -> Mapping[Norm, Stage]:
        """What each norm's moments are taken of. Nothing is kept from one pass over a row to the next."""
        norms = (node for node in self.problem.graph.nodes if isinstance(node, Norm))
        return {norm: make_stage(norm.width, ancestors([norm.value]), kept=[norm.value]) for norm in norms}

    @cached_property
    def stage(self) -> Stage:
        graph = self.problem.graph
        return make_stage(graph.outputs[0].value.width, graph.nodes, outputs=graph.outputs)

    @property
    def grid(self) -> Grid:
        return Grid(self.threads // self.lanes, 1, 64 * self.problem.gpu.sms)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.threads // 32

    @property
    def registers(self) -> int:
        return min(32 + 2 * SPAN * len(self.stage.operands), self.register_limit)


def is_rows(graph: Graph) -> bool:
    """No matmul or reduction, and one width."""
    widths = {output.value.width for output in graph.outputs}
    widths |= {node.width for node in graph.nodes if isinstance(node, Norm)}
    return not graph.matmuls and not any(output.reduction for output in graph.outputs) and len(widths) == 1


def rows_plans(problem: Problem) -> list[RowsPlan]:
    choices = Choices(problem.options.plan)
    lanes = choices.integer("lanes", (*WITHIN_A_WARP, 128, 256, 512), (*WITHIN_A_WARP, 128, 256, 512, 1024))
    choices.finish("rows")
    return [RowsPlan(problem, max(each // 128, 1), 1, each) for each in lanes]


def clocks(plan: RowsPlan) -> float:
    problem, gpu = plan.problem, plan.problem.gpu
    rows, spans = problem.rows * problem.batches, ceil_div(plan.stage.width, SPAN * plan.lanes)
    passes = 1 + sum(1 + norm.centered for norm in plan.measures)
    waves = ceil_div(rows * plan.lanes, gpu.sms * gpu.threads_an_sm // 2)
    latency = waves * (LATENCY * ceil_div(spans, 2) + 40 * passes * (spans + 2 + 2 * (plan.lanes > 32)))
    # With too few lanes a warp's loads scatter, and with too many spans a row leaves L1 between its passes.
    waste = max(1, min(8, ceil_div(plan.stage.width, SPAN)) / plan.lanes) * (1 + 0.05 * max(0, spans - 4))
    return LAUNCH + joined(latency, waste * rows * sum(bytes_a_row(problem.graph)) / gpu.bytes_a_clock, order=4)
