"""Where the values between a program's kernels lie: in the workspace, or in an array that is idle meanwhile."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product

from gemmweave.ir.graph import Graph, Output, Port
from gemmweave.kernels.codegen.parameters import Location
from gemmweave.kernels.planning.problem import Problem
from gemmweave.partition.segment import Intermediate, Segment, spare_ports
from gemmweave.partition.steps import may_overwrite


class Intermediates:
    def __init__(self, problem: Problem, segments: Sequence[Graph]) -> None:
        self._problem, self._segments = problem, segments

    def locate(self, graph: Graph, port: Port) -> Location:
        """Where a segment finds one of its ports: among the program's own, or in the workspace."""
        origin = _origin(graph, port)
        if isinstance(origin, Intermediate) and origin not in self._lodged:
            return Location(self._starts[origin], origin.pitch_bytes)
        return Location(self._problem.graph.ports.index(self._lodged.get(origin, origin)))

    @cached_property
    def bytes(self) -> int:
        """The workspace that they take, for each row of each batch."""
        return max((start + each.pitch_bytes for each, start in self._starts.items()), default=0)

    @cached_property
    def _lives(self) -> Mapping[Port | Intermediate, range]:
        """The segments from the first to the last that reads or writes each array."""
        lives: dict[Port | Intermediate, range] = {}
        for index, graph in enumerate(self._segments):
            for each in (_origin(graph, port) for port in graph.ports):
                lives[each] = range(lives[each].start if each in lives else index, index + 1)
        return lives

    @cached_property
    def _lodged(self) -> Mapping[Port | Intermediate, Port]:
        """The intermediates that lie in a spent argument after its last use, or in an output before its first."""
        lives, lodged = self._lives, dict[Port | Intermediate, Port]()
        free = {
            port: range(lives[port].start) if isinstance(port, Output) else range(lives[port].stop, len(self._segments))
            for port in spare_ports(self._problem)
        }
        for each, life in lives.items():
            hosts = (port for port, span in free.items() if life.start in span and life[-1] in span)
            if isinstance(each, Intermediate) and (host := next(filter(each.fits_in, hosts), None)):
                lodged[each], free[host] = host, range(life.stop, free[host].stop)
        return lodged

    @cached_property
    def _starts(self) -> Mapping[Intermediate, int]:
        """Where each of the others starts within a row's bytes: at the first place that no live one has."""
        starts: dict[Intermediate, int] = {}
        for new, life in self._lives.items():
            if not isinstance(new, Intermediate) or new in self._lodged:
                continue
            start, old = 0, self._overwritten.get(new)
            for other in sorted((each for each in starts if life.start in self._lives[each]), key=starts.__getitem__):
                if start + new.pitch_bytes > starts[other]:
                    start = starts[other] + other.pitch_bytes
            starts[new] = starts[old] if old and old in starts else start
        return starts

    @cached_property
    def _overwritten(self) -> Mapping[Port | Intermediate, Intermediate]:
        """The intermediates that a kernel can write over one that it is the last to read, each with that one."""
        found: dict[Port | Intermediate, Intermediate] = {}
        for index, graph in enumerate(self._segments):
            for output, load in product(graph.outputs, graph.loads):
                new, old = _origin(graph, output), _origin(graph, load)
                if not isinstance(old, Intermediate) or self._lives[old][-1] > index or old in found.values():
                    continue
                if (load.dtype, load.width) == (output.dtype, output.cols) and may_overwrite(graph, output, load):
                    found.setdefault(new, old)
        return found


def _origin(graph: Graph, port: Port) -> Port | Intermediate:
    return graph.origins.get(port, port) if isinstance(graph, Segment) else port
