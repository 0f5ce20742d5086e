"""Some consecutive steps of a program, as a graph of their own for one kernel to compute."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmweave.ir.dtypes import DType
from gemmweave.ir.graph import Graph, Output, Port
from gemmweave.ir.nodes import Argument, Cast, Load, Node
from gemmweave.ir.shapes import Dim, SymbolicShape
from gemmweave.ir.views import View
from gemmweave.kernels.planning.problem import PADDED, Layout, Problem
from gemmweave.kernels.planning.tiles import pitch_bytes
from gemmweave.partition.steps import steps_of
from gemmweave.transforms.rewrite import moved, rewrite_nodes

WORKSPACE = -1  # the index of the argument that an intermediate is loaded from


class Intermediate(NamedTuple):
    """A value that one kernel leaves in the workspace for later ones. Only a `.to` rounds it."""

    value: Node

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def pitch_bytes(self) -> int:
        return pitch_bytes(self.value)

    def fits_in(self, port: Load | Output) -> bool:
        """Kernels may write an intermediate's padding, so it must have none."""
        return port.dtype is self.dtype and port.cols == self.value.width == self.pitch_bytes / self.dtype.size

    def load(self, name: str) -> Load:
        """How a later kernel reads it: it has all the batches and rows of the call."""
        shape = Dim.of(WORKSPACE, 0), Dim.of(WORKSPACE, 1), self.value.width
        return Load(Argument(WORKSPACE, name, self.dtype, shape), View.whole(3))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Segment(Graph):
    steps: range
    origins: Mapping[Port, Port | Intermediate]  # of the ports that are not the program's own


def problem_of(problem: Problem, steps: range) -> Problem:
    """The problem of the kernel that does these steps. Values that cross its ends become loads and outputs."""
    graph, whole = problem.graph, steps_of(problem.graph)
    if len(steps) == len(whole):
        return problem
    homes = whole.homes
    names = {value: f"t{number}" for number, value in enumerate(sorted(whole.last_uses, key=homes.__getitem__))}
    returned = [output for output in graph.outputs if homes[output] in steps]
    passed_on = [value for value in names if homes[value] in steps and whole.last_uses[value] >= steps.stop]
    passed_on = [value for value in passed_on if not output_holding(problem, value)]
    received = {value: Intermediate(value).load(names[value]) for value in names if homes[value] < steps.start}
    roots = [root for each in returned for root in (each.anchor, each.value)]
    new = rewrite_nodes([*roots, *passed_on], given=received)

    origins: dict[Port, Port | Intermediate] = {
        load: output_holding(problem, value) or Intermediate(value) for value, load in received.items()
    }
    outputs: dict[Output, Port | Intermediate] = {
        replace(moved(output, new), name=graph.name_of(output)): output for output in returned
    }
    for value in passed_on:
        unrounded = new[value].inputs[0] if isinstance(value, Cast) else new[value]  # the store rounds it
        outputs[Output(unrounded, value.dtype, name=names[value])] = Intermediate(value)
    origins.update(outputs.items())

    segment = Segment(f"{graph.name}_{steps.start}", tuple(outputs), steps=steps, origins=origins)
    layouts = {port: _layout(problem, origins.get(port, port)) for port in segment.ports}
    return replace(problem, graph=segment, layouts=layouts)


def output_holding(problem: Problem, value: Node) -> Output | None:
    """An output that is this rounded value, so that later kernels can read it there, as from the workspace."""
    if not isinstance(value, Cast):
        return None
    homes = steps_of(problem.graph).homes
    same = (y for y in problem.graph.outputs if y.value is value.value and y.dtype is value.dtype)
    return next((y for y in same if homes[y] == homes[value] and problem.is_contiguous(y, 16)), None)


def spare_ports(problem: Problem) -> list[Load | Output]:
    """The arrays that can stand in for the workspace while they are idle. Each has all of the call's rows."""
    graph = problem.graph
    if not graph.spent:
        return []
    readers = Counter(load.argument.index for load in graph.loads)
    spent = (each for each in graph.loads if each.argument.index in graph.spent and readers[each.argument.index] == 1)
    shapes: dict[Load | Output, SymbolicShape] = {
        each: each.shape for each in spent if each.by_row and not (each.view.expands or each.lookups)
    }
    shapes |= {y: y.value.shape for y in graph.outputs if y.is_plain and not y.transposed}
    rank = max(len(node.shape) for node in graph.nodes)
    whole = (port for port, shape in shapes.items() if len(shape) == rank and 1 not in shape)
    return [port for port in whole if problem.is_contiguous(port, 16)]


def _layout(problem: Problem, origin: Port | Intermediate) -> Layout:
    if isinstance(origin, Intermediate):
        return PADDED if origin.value.width and origin.dtype.is_float else Layout()
    return problem.layouts[origin]
