"""Some consecutive steps of a program, as a graph of their own for one kernel to compute."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from gemmweave.ir.dtypes import FP32, DType
from gemmweave.ir.graph import Argument, Cast, Graph, Node, Operand, Output, Pattern, Port, ancestors
from gemmweave.ir.views import View
from gemmweave.plan.memory import padded
from gemmweave.plan.problem import Layout, Problem
from gemmweave.plan.steps import steps_of


class Intermediate(NamedTuple):
    """A value that one kernel leaves in the workspace for later ones. Only a `.to` rounds it."""

    value: Node

    @property
    def dtype(self) -> DType:
        return self.value.dtype if isinstance(self.value, Cast) else FP32

    @property
    def pitch_bytes(self) -> int:
        """Rows are aligned for TMA, and long ones to whole lines of the cache."""
        size = self.value.width * self.dtype.size
        return padded(size, 128 if size > 512 else 16)


@dataclass(frozen=True, eq=False, repr=False)
class Segment(Graph):
    whole: Graph
    steps: range
    origins: Mapping[Port, Port | Intermediate]  # of the ports that are not the program's own

    @cached_property
    def patterns(self) -> Mapping[Argument, Pattern]:
        """Which axes vary is the whole program's to say."""
        return {load.argument: self.whole.patterns.get(load.argument, (None, None, load.width)) for load in self.loads}


def segment_of(problem: Problem, steps: range) -> Problem:
    graph, program = problem.graph, steps_of(problem.graph)
    if len(steps) == len(program):
        return problem
    homes, origins = program.homes, dict[Port, Port | Intermediate]()
    numbers = {value: number for number, value in enumerate(sorted(program.last_uses, key=homes.__getitem__))}
    returned = [output for output in graph.outputs if homes[output] in steps]
    passed_on = [value for value in numbers if homes[value] in steps and program.last_uses[value] >= steps.stop]

    def is_earlier(node: Node) -> bool:
        return homes.get(node, steps.start) < steps.start

    copies: dict[Node, Node] = {}
    for node in ancestors([*(output.value for output in returned), *passed_on], is_earlier):
        if is_earlier(node):
            argument = Argument(-1, f"t{numbers[node]}", Intermediate(node).dtype, (2, 2, node.width))
            copies[node] = load = Operand(argument.shape, argument, View.whole(3))
            origins[load] = Intermediate(node)
        else:
            copies[node] = _with_inputs(node, copies)

    outputs = []
    for output in returned:
        outputs.append(replace(output, value=copies[output.value], name=graph.name_of(output)))
        origins[outputs[-1]] = output
    for value in passed_on:
        copy = copies[value]
        unrounded = copy.value if isinstance(copy, Cast) else copy
        outputs.append(Output(unrounded, Intermediate(value).dtype, name=f"t{numbers[value]}"))
        origins[outputs[-1]] = Intermediate(value)

    segment = Segment(f"{graph.name}_{steps.start}", tuple(outputs), True, graph.inspected, graph, steps, origins)
    layouts = {port: _layout(problem, origins.get(port, port)) for port in segment.ports}
    return replace(problem, graph=segment, layouts=layouts)


def _with_inputs(node: Node, copies: Mapping[Node, Node]) -> Node:
    def copied(member: Any) -> Any:
        return tuple(map(copied, member)) if isinstance(member, tuple) else copies.get(member, member)

    return type(node)(*(copied(getattr(node, each.name)) for each in fields(node))) if node.inputs else node


def _layout(problem: Problem, origin: Port | Intermediate) -> Layout:
    if isinstance(origin, Intermediate):
        return Layout("row", 16) if origin.value.width else Layout()
    return problem.layouts[origin]
