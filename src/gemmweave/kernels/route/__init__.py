"""The route kernel, which sorts a router's ids by their experts. include/route/kernel.cuh has the method."""

from dataclasses import dataclass, replace

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Load
from gemmweave.ir.routing import Part, Routed
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.codegen.text import call_with, closure
from gemmweave.kernels.family import Description, Family
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.plan import ALL_ROWS, Grid, KernelPlan, Scratch
from gemmweave.kernels.planning.problem import Problem
from gemmweave.target.costs import Clocks, Costs

# Each part's row, column and value.
_OF_EXPERT = {Part.ENDS: "0, expert, end", Part.COUNTS: "0, expert, count"}
_OF_CHOICE = {
    Part.TOKENS: "row, 0, is_chosen ? token : -1",
    Part.SLOTS: "row, 0, is_chosen ? slot : -1",
    Part.PLACES: "token, slot, is_chosen ? row : -1",
}


@dataclass(frozen=True, repr=False, kw_only=True)
class RoutePlan(KernelPlan):
    blocks: int
    warps: int

    only_counts = False
    registers = 48

    @property
    def sort(self) -> Routed:
        return next(node for node in self.problem.graph.nodes if isinstance(node, Routed))

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def grid(self) -> Grid:
        return Grid(ALL_ROWS, tiles_across=self.blocks, max_blocks=self.blocks, is_exact=1)

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.warps + 1) * (self.sort.experts + 1)

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        counts = Scratch(self.problem.graph, fixed_bytes=4 * self.blocks * (self.sort.experts + 1))
        return (counts,) if self.blocks > 1 else ()

    def kernels(self) -> tuple[KernelPlan, ...]:
        return (CountPlan(problem=self.problem, **self.choices), self) if self.blocks > 1 else (self,)


class CountPlan(RoutePlan):
    """The kernel before it, which leaves each block's counts."""

    only_counts = True


def refusal(graph: Graph) -> str | None:
    return None if all(isinstance(y.value, Routed) for y in graph.outputs) else "a route kernel only sorts ids"


def plans(problem: Problem, pins: Pins) -> list[RoutePlan]:
    most = RoutePlan(problem=problem, blocks=1, warps=16)
    while most.shortage():
        most = replace(most, warps=most.warps // 2)
    (warps,) = pins.integer("warps", usual=[most.warps], legal=range(1, most.warps + 1))
    return [
        replace(most, blocks=each, warps=warps) for each in pins.integer("blocks", (1, 16, 64, 128), range(1, 1025))
    ]


def clocks(plan: RoutePlan, rows: Numbers, cost: Costs) -> Clocks:
    steps = np.ceil(rows * plan.sort.ids.width / plan.blocks / plan.threads)
    walk = cost.round_of_loads * np.ceil(steps / 4) + cost.ranking * steps
    others = cost.round_of_loads * np.ceil(plan.blocks / 16) if plan.blocks > 1 else 0
    return cost.rows_start + (walk if plan.only_counts else 2 * walk + others)


def emit(plan: RoutePlan, source: KernelSource) -> None:
    ids, parameters = plan.sort.ids, source.parameters
    assert isinstance(ids, Load)
    source.constants("plan", "", threads=plan.threads, blocks=plan.blocks, experts=plan.sort.experts, k=ids.width)
    sort = f"gw::Sort<Plan, {ids.dtype.cuda}>(p.size, {parameters.tensor(ids)})"
    scratch = parameters.scratch(*plan.scratch) if plan.scratch else "nullptr"
    if plan.only_counts:
        source.body = [f"{sort}.leave_counts({scratch});"]
        return

    def stores(places: dict[Part, str]) -> list[str]:
        parts = {y: y.value.part for y in plan.problem.graph.outputs if isinstance(y.value, Routed)}
        return [
            f"gw::store_index({parameters.tensor(y)}, {places[part]});" for y, part in parts.items() if part in places
        ]

    of_expert = closure("int expert, int count, int end", stores(_OF_EXPERT))
    of_choice = closure("int token, int slot, int row, bool is_chosen", stores(_OF_CHOICE))
    source.body = call_with(f"{sort}.finish", [scratch], of_expert, of_choice)


def describe(plan: RoutePlan, outline: Outline) -> Description:
    job = "count each expert's ids" if plan.only_counts else f"sort the ids among {plan.sort.experts} experts"
    return [("blocks", f"{plan.blocks}, whose {plan.warps} warps {job}")]


FAMILY = Family("route", RoutePlan, refusal=refusal, plans=plans, clocks=clocks, emit=emit, describe=describe)
