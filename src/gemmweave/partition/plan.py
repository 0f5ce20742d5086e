"""The plan of a whole program: its kernels, and the workspace that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.graph import Graph, Output, Port
from gemmweave.kernels.codegen.parameters import Location
from gemmweave.kernels.codegen.recipe import Kernel
from gemmweave.kernels.families import generate
from gemmweave.kernels.planning.plan import KernelPlan, Scratch
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import padded
from gemmweave.partition.segment import Intermediate, Segment, spare_ports
from gemmweave.partition.steps import steps_of

MOST_PARTIAL_BYTES = 128 << 20
FEW_BYTES = 64  # of a row's partial results, which may grow with M
ROUND_UNIT = 256  # rows, so that a round starts as aligned as its array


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

    def locate(self, graph: Graph, port: Port) -> Location:
        origin = _origin(graph, port)
        if isinstance(origin, Intermediate) and origin not in self._lodged:
            return Location(self._intermediates[origin], origin.pitch_bytes)
        return Location(self.problem.graph.ports.index(self._lodged.get(origin, origin)))

    @cached_property
    def intermediate_bytes(self) -> int:
        """The workspace that the intermediates take, for each row of each batch."""
        return max((start + each.pitch_bytes for each, start in self._intermediates.items()), default=0)

    @cached_property
    def scratch(self) -> tuple[Scratch, ...]:
        """The rest of the workspace. Each segment's regions take the place of those of the one before."""
        return tuple(
            region._replace(restarts=index == 0)
            for main in self.main_kernels
            for index, region in enumerate(main.scratch)
        )

    def scratch_index(self, region: Scratch) -> int:
        return [each.owner for each in self.scratch].index(region.owner)

    @cached_property
    def round_rows(self) -> int:
        """How many rows the kernels are launched for at a time, or 0 for all.

        Each tile of a wide row leaves a partial result, which for a vocabulary is kilobytes a row.
        """
        graph = self.problem.graph
        per_row = sum(each.unit_bytes for each in self.scratch if isinstance(each.owner, Output))
        are_apart = all(y.has_rows for y in graph.outputs) and all(each.dtype is not UINT8 for each in graph.ports)
        return padded(MOST_PARTIAL_BYTES // per_row or 1, ROUND_UNIT) if per_row > FEW_BYTES and are_apart else 0

    def workspace_bytes(self, rows: int, batches: int) -> int:
        """The size of the workspace, without the gaps that align its regions."""
        if self.round_rows:
            rows = min(rows, self.round_rows)
            batches = min(batches, self.round_rows // max(rows, 1))
        scratch = (sum(region.bytes(rows, batches) for region in main.scratch) for main in self.main_kernels)
        return self.intermediate_bytes * rows * batches + max(scratch)

    @cached_property
    def _lives(self) -> Mapping[Port | Intermediate, range]:
        """The segments from the first to the last that reads or writes each array."""
        lives: dict[Port | Intermediate, range] = {}
        for index, graph in enumerate(main.problem.graph for main in self.main_kernels):
            for each in (_origin(graph, port) for port in graph.ports):
                lives[each] = range(lives[each].start if each in lives else index, index + 1)
        return lives

    @cached_property
    def _lodged(self) -> Mapping[Port | Intermediate, Port]:
        """The intermediates that lie in a spent argument after its last use, or in an output before its first."""
        lives, lodged = self._lives, dict[Port | Intermediate, Port]()
        free = {
            port: range(lives[port].start) if isinstance(port, Output) else range(lives[port].stop, len(self.steps))
            for port in spare_ports(self.problem)
        }
        for each, life in lives.items():
            hosts = (port for port, span in free.items() if life.start in span and life[-1] in span)
            if isinstance(each, Intermediate) and (host := next(filter(each.fits_in, hosts), None)):
                lodged[each], free[host] = host, range(life.stop, free[host].stop)
        return lodged

    @cached_property
    def _intermediates(self) -> Mapping[Intermediate, int]:
        """Where each of the others starts within a row's bytes: at the first place that no live one has."""
        starts: dict[Intermediate, int] = {}
        for new, life in self._lives.items():
            if isinstance(new, Intermediate) and new not in self._lodged:
                start = 0
                for other in sorted(
                    (each for each in starts if life.start in self._lives[each]), key=starts.__getitem__
                ):
                    if start + new.pitch_bytes > starts[other]:
                        start = starts[other] + other.pitch_bytes
                starts[new] = start
        return starts


def _origin(graph: Graph, port: Port) -> Port | Intermediate:
    return graph.origins.get(port, port) if isinstance(graph, Segment) else port


@dataclass(frozen=True, repr=False)
class PhasedPlan(Plan):
    """The plans of a program's phases, seen as one."""

    phases: tuple[Plan, ...]

    @property
    def choices(self) -> dict[str, Any]:
        return {"phases": [each.choices for each in self.phases]}
