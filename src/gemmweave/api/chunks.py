"""Runs a phase over a chunk of a vocabulary at a time. transforms/chunks.py says why."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from gemmweave.api.arguments import Value, described
from gemmweave.frontend.trace import Given, Trace
from gemmweave.ir.shapes import concrete
from gemmweave.ir.spec import Spec
from gemmweave.kernels.planning.options import Options
from gemmweave.transforms.chunks import for_one_chunk
from gemmweave.transforms.phases import Phase

# The logits in one chunk, by the option `recompute`. Each chunk reads and writes the sums once more.
MOST_LOGITS = {"auto": 1 << 28, "activations": 1 << 28, "all": 1 << 25}
NARROWEST = 256


class ChunkedPhase:
    def __init__(self, phase: Phase, options: Options, fused: Callable[[Trace, Options], Any]) -> None:
        assert phase.chunks
        self._phase, self._chunks, self._options, self._fused = phase, phase.chunks, options, fused
        self._function_for: Callable[[int], Any] = cache(self._new_function)

    def chunks(self, inputs: Sequence[Any]) -> list[range]:
        """All but the last have one width, a power of two, so few kernels serve every M."""
        graph = self._phase.graph
        shapes = {each.index: tuple(inputs[each.index].shape) for each in graph.arguments}
        rows = math.prod(concrete(graph.outputs[0].leading, shapes))
        most = max(MOST_LOGITS[self._options.recompute] // max(rows, 1), NARROWEST)
        starts = range(0, self._chunks.classes - NARROWEST, 1 << most.bit_length() - 1)
        return [range(*each) for each in pairwise([*starts, self._chunks.classes])]

    def first_call(self, values: Sequence[Value], outputs: Sequence[Spec]) -> tuple[Any, list[Value]]:
        """The function for the first of several chunks, and its inputs as Specs."""
        count = len(self.chunks(values)[0])

        def narrowed(slot: int, value: Value) -> Value:
            spec, axis = described(value), self._chunks.axes.get(slot)
            if axis is None or not isinstance(spec, Spec):
                return value
            return Spec((*spec.shape[:axis], count, *spec.shape[axis + 1 :]), spec.dtype, spec.order)

        sums = (None if slot in self._chunks.axes else y for slot, y in zip(self._phase.targets, outputs, strict=True))
        return self._function_for(count), [*map(narrowed, range(len(values)), values), Given(0), *sums]

    def run(self, inputs: Sequence[Any], array_for: Callable[[int], Any]) -> list[Any]:
        """The results. `array_for` gives an array to write a slot's into."""
        results = {slot: array_for(slot) for slot in self._phase.targets}
        for chunk in self.chunks(inputs):
            function = self._function_for(len(chunk))
            sums = [None if slot in self._chunks.axes else each for slot, each in results.items()]
            if function.trace.phases:  # which cannot write over what they read
                results |= {slot: array_for(slot) for slot in results if slot not in self._chunks.axes}
            function(*self._cut(dict(enumerate(inputs)), chunk), chunk.start, *sums, out=self._cut(results, chunk))
        return list(results.values())

    def _cut(self, slots: Mapping[int, Any], chunk: range) -> list[Any]:
        def cut(array: Any, axis: int | None) -> Any:
            if array is None or axis is None:
                return array
            return array[(*[slice(None)] * axis, slice(chunk.start, chunk.stop))]

        return [cut(each, self._chunks.axes.get(slot)) for slot, each in slots.items()]

    def _new_function(self, count: int) -> Any:
        graph = for_one_chunk(self._phase.graph, self._phase.targets, self._chunks, count)
        trace = Trace.of(graph, max(graph.slots_read) + 1, is_gradient=True, is_chunk=True)
        return self._fused(trace, self._options)
