"""What is exported: a graph, with the arguments that it was compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from gemmweave.frontend.config import Chain
from gemmweave.frontend.signature import Signature
from gemmweave.frontend.trace import shapes_of, trace
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Load
from gemmweave.ir.spec import Spec
from gemmweave.kernels.planning.problem import Layout
from gemmweave.runtime.geometry import Geometry, fold, output_specs
from gemmweave.transforms.lower import lower
from gemmweave.tune.data import Blank, at_m


class Phase(NamedTuple):
    subject: "Subject"  # whose values are numbered by their slots
    targets: tuple[int, ...]
    request: Any  # its own pins, tunings and sizes


@dataclass(frozen=True)
class Subject:
    graph: Graph  # lowered, unless it has phases
    values: Sequence[Any]  # a Blank for each array
    outs: Sequence[Blank]
    config: Chain | None = None
    phases: Sequence[Phase] = ()

    @classmethod
    def of_phases(cls, graph: Graph, argument_count: int, phases: Sequence[Phase]) -> Self:
        slots: dict[int, Any] = {}
        for subject, targets, _ in phases:
            slots |= {slot: each for slot, each in enumerate(subject.values) if each is not None}
            slots.update(zip(targets, subject.outs, strict=True))
        outs = [slots[argument_count + index] for index in range(len(graph.outputs))]
        return cls(graph, list(map(slots.get, range(argument_count))), outs, phases=phases)

    @cached_property
    def geometry(self) -> Geometry:
        return fold(self.graph, self.values, self.outs)

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """The ports' layouts, at several rows: a single one would hide what its pitch does to alignment."""
        if self.geometry.rows <= 1 and self.graph.row_axes:
            return Subject(self.graph, *at_m(self.graph, self.values, self.outs, 16)).layouts
        return self.geometry.layouts([getattr(each, "address", 0) for each in (*self.values, *self.outs)])

    @cached_property
    def deep_loads(self) -> frozenset[Load]:
        """The loads whose width is a config's first K, which example 44 takes at run time."""
        first = self.graph.factors[0] if self.config else None
        weights = [matmul.weight for matmul in self.graph.matmuls if matmul.left is first]
        return frozenset([first, *weights]) if isinstance(first, Load) else frozenset()

    def packed(self, batch: int | None) -> Self:
        """The config with packed arrays, as example 44 has them. Each batch has its own weights and biases."""
        assert self.config
        specs = self.config.specs(max(self.geometry.rows, 2), batch)
        arguments = [*specs.values(), *self.values[len(specs) :]]
        graph = lower(trace(Signature(self.config.function()), arguments).graph, shapes_of(arguments))
        values = [Blank.of(each) if isinstance(each, Spec) else each for each in arguments]
        return replace(self, graph=graph, values=values, outs=list(map(Blank.of, output_specs(graph, arguments))))
