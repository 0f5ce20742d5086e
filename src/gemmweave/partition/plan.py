"""The plan of a whole program: its kernels, and the workspace that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from gemmweave.ir.dtypes import FP32, UINT8
from gemmweave.ir.graph import Graph, Output, Port
from gemmweave.ir.nodes import Over
from gemmweave.kernels.codegen.parameters import Location
from gemmweave.kernels.codegen.recipe import Kernel
from gemmweave.kernels.families import generate
from gemmweave.kernels.planning.plan import KernelPlan, Scratch
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import padded
from gemmweave.partition.intermediates import Intermediates
from gemmweave.partition.segment import Segment
from gemmweave.partition.steps import steps_of

MOST_PARTIAL_BYTES = 128 << 20
FEW_BYTES = 64  # of a row's partial results, which may grow with M
ROUND_UNIT = 256  # rows, so that a round starts as aligned as its array
ROUND_BYTES = 64 << 20  # of intermediates, for each kernel that a round launches: a launch then costs little
FEWEST_ROWS = 4096  # that are worth reading the weights and adding to their gradients once more
MOST_TOTAL_BYTES = 32 << 20


@dataclass(frozen=True, repr=False)
class Plan:
    problem: Problem
    main_kernels: tuple[KernelPlan, ...]  # one for each segment

    @property
    def arch(self) -> str:
        return self.problem.gpu.arch

    @property
    def kernels(self) -> tuple[KernelPlan, ...]:
        """The plans of all its kernels, in launch order."""
        return tuple(kernel for main in self.main_kernels for kernel in main.kernels())

    @cached_property
    def steps(self) -> tuple[range, ...]:
        """The steps of each segment."""
        graphs = (main.problem.graph for main in self.main_kernels)
        return tuple(each.steps if isinstance(each, Segment) else range(len(steps_of(each))) for each in graphs)

    @property
    def choices(self) -> dict[str, Any]:
        """The fields that, given as `plan=`, reproduce the plan."""
        if len(self.main_kernels) == 1:
            return self.main_kernels[0].choices
        cuts = [each.start for each in self.steps[1:]]
        return {"cuts": cuts, "kernels": [each.choices for each in self.main_kernels]}

    def __repr__(self) -> str:
        return f"Plan({self.arch}, {self.choices})"

    def generate(self) -> tuple[Kernel, ...]:
        return tuple(generate(each, placement=self) for each in self.kernels)

    @cached_property
    def _intermediates(self) -> Intermediates:
        return Intermediates(self.problem, [main.problem.graph for main in self.main_kernels])

    def locate(self, graph: Graph, port: Port) -> Location:
        return self._intermediates.locate(graph, port)

    @property
    def intermediate_bytes(self) -> int:
        """The workspace that the intermediates take, for each row of each batch."""
        return self._intermediates.bytes

    @cached_property
    def scratch(self) -> tuple[Scratch, ...]:
        """The rest of the workspace. Each segment's regions take the place of those of the one before."""
        own = (each._replace(restarts=at == 0) for main in self.main_kernels for at, each in enumerate(main.scratch))
        return *(self._totals.values() if self.round_rows else ()), *own

    def scratch_index(self, graph: Graph, region: Scratch) -> int:
        """Two segments may each have a region for one owner, such as an input that both realign."""
        owners = [(main.problem.graph, each.owner) for main in self.main_kernels for each in main.scratch]
        totals = [(graph, each.owner) for each in self._totals.values()] if self.round_rows else []
        return [*totals, *owners].index((graph, region.owner))

    @cached_property
    def round_rows(self) -> int:
        """How many rows the kernels are launched for at a time, or 0 for all.

        Each tile of a wide row leaves a partial result, which for a vocabulary is kilobytes a row. And
        gradients pass on whole hidden layers, or all logits. Either would make the workspace grow with M.
        """
        if self.problem.graph.is_routed or self.problem.graph.has_tall_blocks or not self._can_take_rounds():
            return 0
        regions = (each for main in self.main_kernels for each in main.scratch)
        partial = sum(each.unit_bytes for each in regions if isinstance(each.owner, Output) and each.owner.has_rows)
        limits = [MOST_PARTIAL_BYTES // partial] if partial > FEW_BYTES else []
        if self.intermediate_bytes and (limits or not all(y.has_rows for y in self.problem.graph.outputs)):
            limits.append(max(ROUND_BYTES * len(self.kernels) // self.intermediate_bytes, FEWEST_ROWS))
        return padded(min(limits), ROUND_UNIT) if limits else 0

    def _can_take_rounds(self) -> bool:
        """A sum over all rows must stay fp32 between rounds: in a small region of its own, or as the output."""
        sums = (y for main in self.main_kernels for y in main.problem.graph.outputs if not y.has_rows)
        return (
            all(y.over is Over.LEADING and (y in self._totals or y.dtype is FP32) for y in sums)
            and sum(each.fixed_bytes for each in self._totals.values()) <= MOST_TOTAL_BYTES
            and all(each.dtype is not UINT8 for each in self.problem.graph.ports)
        )

    @cached_property
    def _totals(self) -> Mapping[Output, Scratch]:
        return {y: region for each in self.kernels for y, region in each.totals.items()}

    def workspace_bytes(self, rows: int, batches: int) -> int:
        """The size of the workspace, without the gaps that align its regions."""
        if self.round_rows:
            rows = min(rows, self.round_rows)
            batches = min(batches, self.round_rows // max(rows, 1))
        scratch = (sum(region.bytes(rows, batches) for region in main.scratch) for main in self.main_kernels)
        totals = sum(each.fixed_bytes for each in self._totals.values()) if self.round_rows else 0
        return self.intermediate_bytes * rows * batches + totals + max(scratch)


@dataclass(frozen=True, repr=False)
class PhasedPlan(Plan):
    """The plans of a program's phases, seen as one."""

    phases: tuple[Plan, ...]

    @classmethod
    def of(cls, phases: Sequence[Plan]) -> Self:
        return cls(phases[-1].problem, tuple(each for plan in phases for each in plan.main_kernels), tuple(phases))

    @property
    def choices(self) -> dict[str, Any]:
        return {"phases": [each.choices for each in self.phases]}

    def generate(self) -> tuple[Kernel, ...]:
        return tuple(kernel for each in self.phases for kernel in each.generate())
