"""A training step of a fused function: a forward pass that saves some values, and backward passes that read them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache, cached_property
from typing import Any, NamedTuple

from gemmweave.api.arguments import Value, described
from gemmweave.errors import ProgramError
from gemmweave.frontend.trace import Trace, shapes_of
from gemmweave.ir.graph import Graph, Output, fingerprint
from gemmweave.ir.nodes import Contract, Load, OuterSum
from gemmweave.ir.routing import Routed
from gemmweave.ir.shapes import Dim
from gemmweave.ir.spec import Spec
from gemmweave.ir.views import View
from gemmweave.kernels.planning.options import Options
from gemmweave.runtime.arrays import Array
from gemmweave.runtime.remembered import remembered
from gemmweave.target.instructions import WIDEST_MMA
from gemmweave.transforms.arguments import specialize
from gemmweave.transforms.gradient import NO_GRAD_REFUSAL, check_differentiable, fixed_axes
from gemmweave.transforms.saving import Differentiated, Saving

USUAL_ROWS = 1 << 16  # what to save is decided for this many, so that it does not depend on the first call's
WORTH_THE_MEMORY = 1.05  # what saving more must gain
CLEARLY_MORE = 1.1  # multiplying, which spares the cost model the question

Flags = tuple[bool, ...]


class Saved(Enum):
    """What a backward pass does with the arrays that the forward pass saved."""

    IGNORES = "ignores"  # it reads only arguments and gradients, and so has a gradient itself
    KEEPS = "keeps"
    SPENDS = "spends"  # it may write over them


class Pass(NamedTuple):
    """A fused function on numbered slots."""

    function: Any
    targets: Sequence[int]  # forward: the saved values among its results. Backward: the argument of each result
    passed_on: Sequence[int] = ()  # the slots that follow the function's results, as a residual's gradient does

    def __call__(self, slots: Any) -> tuple[Any, ...]:
        return *self.function(*self.function.inputs(slots)), *(slots[slot] for slot in self.passed_on)


class Step:
    """It serves the calls that `trace` takes, in which the arguments at the `wanted` places need a gradient.

    The slots are the flat arguments, then a gradient for each result, and then the saved arrays.
    """

    def __init__(
        self,
        trace: Trace,
        wanted: tuple[int, ...],
        values: Sequence[Value],
        options: Options,
        fused: Callable[[Trace, Options], Any],
    ) -> None:
        if trace.written is None:
            raise ProgramError(NO_GRAD_REFUSAL)
        shapes, self.count = shapes_of(values), len(values)
        graph = specialize(trace.written, fixed_axes([each.value for each in trace.written.outputs], shapes), shapes)
        self.trace = replace(trace, graph=graph, phases=(), is_gradient=True)
        self._whole, self._options, self._fused = Differentiated(graph, self.count, wanted), options, fused
        for argument in self._whole.arguments:
            check_differentiable(argument)
        self.wanted, self.differentiable = wanted, self._whole.differentiable
        self._saving = self._fastest(values)
        self.forward = self._forward(self._saving)
        self.backward: Callable[[Flags, tuple[int, ...], Saved], Pass | None] = cache(self._backward_for)

    @cached_property
    def needed_later(self) -> list[int]:
        """The arguments that any backward pass may read."""
        savings = self._saving, Saving.NOTHING
        graphs = (self._whole.backward(each, self.differentiable, self.wanted)[0] for each in savings)
        return sorted({slot for graph in graphs for slot in graph.slots_read if slot < self.count})

    def passes(self, values: Sequence[Value], use: Saved) -> list[tuple[Pass, list[Value]]]:
        """Both passes of a step in which every result has a gradient, each with Specs for its inputs."""
        return self._passes(self.forward, self.backward(self.differentiable, self.wanted, use), values)

    def _backward_for(self, given: Flags, wanted: tuple[int, ...], use: Saved) -> Pass | None:
        own = (index for index, place in enumerate(self.forward.targets) if place >= len(given))  # and not a result
        spent = frozenset(self.count + len(given) + index for index in own if use is Saved.SPENDS)
        return self._backward(Saving.NOTHING if use is Saved.IGNORES else self._saving, given, wanted, spent)

    def _forward(self, saving: Saving) -> Pass:
        graph, places = self._whole.forward(saving)
        return self._pass(graph, self.count, places, keeps_pins=not places)

    def _backward(
        self, saving: Saving, given: Flags, wanted: tuple[int, ...], spent: frozenset[int] = frozenset()
    ) -> Pass | None:
        graph, arguments = self._whole.backward(saving, given, wanted)
        if not arguments:
            return None
        outputs = dict(zip(arguments, graph.outputs, strict=True))
        copies = {place: slot for place, y in outputs.items() if (slot := _copied_slot(y)) is not None}
        if len(copies) == len(outputs):  # a function needs a result
            copies = {}
        computed = {place: y for place, y in outputs.items() if place not in copies}
        graph = replace(graph, outputs=tuple(computed.values()), spent=spent)
        slot_count = self.count + len(given) + len(self._whole.saved(saving))
        return self._pass(graph, slot_count, [*computed, *copies])._replace(passed_on=list(copies.values()))

    def _pass(self, graph: Graph, slot_count: int, targets: Sequence[int], keeps_pins: bool = False) -> Pass:
        trace = Trace.of(graph, slot_count, is_gradient=True)
        function = self._fused(trace, self._options if keeps_pins else self._options.changed(plan={}))
        return Pass(function, targets)

    def _passes(self, forward: Pass, backward: Pass | None, values: Sequence[Value]) -> list[tuple[Pass, list[Value]]]:
        slots: list[Value] = list(map(described, values))
        arrays = forward.function.outputs(*forward.function.inputs(slots))
        slots += [*arrays[: len(self.differentiable)], *(arrays[place] for place in forward.targets)]
        return [(each, each.function.inputs(slots)) for each in (forward, backward) if each]

    def _fastest(self, values: Sequence[Value]) -> Saving:
        """What to save, by the cost model's time for the whole step."""
        if self._options.recompute == "all":
            return Saving.NOTHING
        # Experts' backward GEMMs make the activations again at no cost that shows, and their rows are many.
        is_routed = any(isinstance(node, Routed) for node in self.trace.graph.nodes)
        keeps_activations = self._options.recompute == "auto" and not is_routed
        saved, layers = self._whole.saved, Saving.LAYERS if keeps_activations else Saving.PRODUCTS
        larger = Saving.GRADIENTS if saved(Saving.GRADIENTS) else layers
        if saved(larger) == saved(Saving.SMALL):
            return Saving.SMALL
        if larger is layers and self._large_products(Saving.SMALL) > CLEARLY_MORE * self._large_products(larger):
            return larger
        lead, usual = next((each for each in values if isinstance(each, Array)), None), self._at_usual_rows(values)

        def clocks(saving: Saving) -> float:
            backward = self._backward(saving, self.differentiable, self.wanted)
            passes = self._passes(self._forward(saving), backward, usual)
            return float(sum(each.function._clocks(inputs, lead) for each, inputs in passes))

        gpu = self._forward(Saving.NOTHING).function._kernels.target(lead).gpu(self._options.arch)
        key = [fingerprint(self.trace.graph), repr((self.wanted, gpu, self._options))]
        is_worth_it = remembered(key, lambda: clocks(larger) * WORTH_THE_MEMORY < clocks(Saving.SMALL))
        return larger if is_worth_it else Saving.SMALL

    def _large_products(self, saving: Saving) -> int:
        """A step's multiplications for each row, in layers that are too large to be made again on the chip."""
        backward, _ = self._whole.backward(saving, self.differentiable, self.wanted)
        nodes = (*self.trace.graph.nodes, *backward.nodes)
        sides = [node.right.shape[-2:] for node in nodes if isinstance(node, Contract)]
        sides += [node.shape[-2:] for node in nodes if isinstance(node, OuterSum)]
        return sum(k * n for k, n in sides if isinstance(k, int) and isinstance(n, int) and min(k, n) > WIDEST_MMA)

    def _at_usual_rows(self, values: Sequence[Value]) -> list[Value]:
        graph, usual = self.trace.graph, list[Value](map(described, values))
        most_axes = max(sum(isinstance(size, Dim) for size in node.shape) for node in graph.nodes)
        size = round(USUAL_ROWS ** (1 / max(most_axes, 1)))
        for each in graph.arguments:
            usual[each.index] = Spec([size if isinstance(own, Dim) else own for own in each.shape], each.dtype)
        return usual


def _copied_slot(output: Output) -> int | None:
    load = output.value
    if isinstance(load, Load) and load.dtype is output.dtype and load.view == View.whole(len(load.argument.shape)):
        return load.argument.index
    return None
