"""The C API of a program of several phases. Their temporaries lie at the start of the workspace."""

from collections.abc import Iterator
from typing import Any

from gemmweave.export.interface import Array, Interface, broadcast, default_strides
from gemmweave.ir.nodes import Argument
from gemmweave.ir.shapes import Dim
from gemmweave.runtime.geometry import output_shapes
from gemmweave.transforms.sizes import axes_of_m


class _Rows(str):
    """The name of a run-time size, of which a route makes multiples."""

    def __mul__(self, factor: Any) -> str:
        return self if factor == 1 else f"{self} * {factor}"

    __rmul__ = __mul__


class PhasedInterface(Interface):
    """Its one run-time size is m."""

    def _run_time_axes(self) -> dict[tuple[Argument, int], str]:
        alike = axes_of_m(self._graph)
        # A phase may have fixed it, as it does a size of 1.
        lowered = (each for phase in self._subject.phases for each in phase.subject.graph.arguments)
        sizes = [own.shape[axis] for own in lowered for each, axis in alike if each.index == own.index]
        return dict.fromkeys(alike, _Rows("m")) if all(isinstance(each, Dim) for each in sizes) else {}

    @property
    def usual(self) -> dict[str, int]:
        return {
            "m": max(self.sizes.get("m", 1), 1),
            "k": self._subject.values[self._arguments[0].index].shape[-1],
            "batch": 1,
        }

    def _outputs(self) -> Iterator[Array]:
        """Follows the shapes through the phases, and notes each one's ports on the way."""
        slots, graph = dict(self._inputs), self._graph
        returned = dict(enumerate(graph.outputs, min(slot for each in self._subject.phases for slot in each.targets)))
        for subject, targets, _ in self._subject.phases:
            given: dict[int, Any] = {slot: each.symbolic for slot, each in slots.items()}
            shapes: Any = output_shapes(subject.graph, {slot: each.shape for slot, each in given.items()}, broadcast)
            for slot, blank, shape in zip(targets, subject.outs, shapes, strict=True):
                name = self._names.give(slot, graph.name_of(returned[slot]) if slot in returned else f"temporary{slot}")
                slots[slot] = Array(name, blank.dtype, shape, default_strides(blank, shape), output=True)
            self.phases.append(self._phase(subject.graph, slots, [slots[slot] for slot in targets]))
        self.temporaries = [each for slot, each in slots.items() if each.output and slot not in returned]
        return (slots[slot] for slot in returned)
