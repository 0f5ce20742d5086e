"""Runs a program of several phases. Each is a fused function of its own, and their temporaries are plain arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gemmweave.api.arguments import Value, given_outs, out_names, read_outs
from gemmweave.api.chunks import ChunkedPhase
from gemmweave.errors import ArgumentError
from gemmweave.frontend.trace import Trace, shapes_of
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Weight
from gemmweave.ir.routing import Routed
from gemmweave.ir.shapes import concrete
from gemmweave.ir.spec import Spec
from gemmweave.kernels.planning.options import Options
from gemmweave.runtime.aliasing import check_apart
from gemmweave.runtime.arrays import Array, Library
from gemmweave.runtime.libraries import library_of


class _Phase(NamedTuple):
    function: Any
    targets: tuple[int, ...]
    chunked: ChunkedPhase | None

    def chunk_count(self, inputs: Sequence[Any], library: Library | None) -> int:
        return len(self.chunked.chunks(inputs)) if self.chunked and (not library or library.has_views) else 1

    def run(self, inputs: Sequence[Any], given: Mapping[int, Any], library: Library, like: Any) -> Sequence[Any]:
        """The results, in the given arrays where their slots have one."""

        def array_for(slot: int) -> Any:
            if slot in given:
                return given[slot]
            spec = self.function.outputs(*inputs)[self.targets.index(slot)]
            return library.empty(spec, like, *spec.shape)

        if self.chunked and self.chunk_count(inputs, library) > 1:
            return self.chunked.run(inputs, array_for)
        out = None if given.keys().isdisjoint(self.targets) else list(map(array_for, self.targets))
        results: Sequence[Any] = self.function(*inputs, out=out)
        return results


class Call(NamedTuple):
    """One phase's part in a call, with a Spec for each array that an earlier one makes. Most calls have one part."""

    function: Any
    graph: Graph  # lowered
    values: Sequence[Any]
    outs: Sequence[Any]  # the layouts of its results
    rows_per_m: int = 1  # 0 if its rows do not change with M, as a weight's do not. Routed rows are several a token
    chunks: int = 1  # if there are several, this is the call for the first
    place: int = 0  # of its phase, among the program's
    targets: tuple[int, ...] = ()  # the slots of that phase's results


class Phases:
    def __init__(self, trace: Trace, options: Options, fused: Callable[[Trace, Options], Any]) -> None:
        self._graph, self._phases = trace.graph, list[_Phase]()
        for phase, pins in zip(trace.phases, _pins(trace, options.plan), strict=True):
            own = options.changed(plan=pins)
            chunked = ChunkedPhase(phase, own, fused) if phase.chunks else None
            self._phases.append(_Phase(fused(Trace(phase.graph), own), phase.targets, chunked))
        first = min(slot for phase in self._phases for slot in phase.targets)
        self._returned = range(first, first + len(trace.graph.outputs))
        last_use = {
            slot: at for at, each in enumerate(trace.phases) for slot in (*each.targets, *each.graph.slots_read)
        }
        temporaries = [slot for slot in last_use if slot >= self._returned.stop]
        self._spent = [[slot for slot in temporaries if last_use[slot] == at] for at in range(len(self._phases))]
        self._lead = trace.graph.arguments[0].index
        self._writes_last = self._phases[-1].targets == tuple(self._returned) and not self._phases[-1].chunked

    def run(self, arguments: Sequence[Any], outs: tuple[Any, ...] | None) -> tuple[Any, ...]:
        """Makes a call whose flat arguments select this program's trace."""
        slots, like = dict(enumerate(arguments)), arguments[self._lead]
        library = library_of(like)
        assert library
        library.check_temporaries(like)
        given = {} if outs is None else dict(zip(self._returned, given_outs(self._graph, outs), strict=True))
        if given and not self._writes_last:
            self.check([self._read(each) for each in arguments], outs)
        for phase, spent in zip(self._phases, self._spent, strict=True):
            slots.update(zip(phase.targets, phase.run(phase.function.inputs(slots), given, library, like), strict=True))
            for slot in spent:  # so that the next phase's arrays can have its memory
                del slots[slot]
        return tuple(slots[slot] for slot in self._returned)

    def run_by(self, call: Callable[[Any, list[Any]], Sequence[Any]], arguments: Sequence[Any]) -> list[Any]:
        """The results, where `call` gives those of a phase's function for its inputs. No phase runs in chunks."""
        slots = dict(enumerate(arguments))
        for phase in self._phases:
            slots.update(zip(phase.targets, call(phase.function, phase.function.inputs(slots)), strict=True))
        return [slots[slot] for slot in self._returned]

    def check(self, values: Sequence[Any], out: Any) -> None:
        """Raises before any phase has written, if one cannot run or `out` is wrong."""
        specs = self.outputs(values)
        if out is not None:
            outs = read_outs(self._graph, out, specs, values[self._lead])
            if not self._writes_last:
                read = {each.name: values[each.index] for each in self._graph.arguments}
                check_apart(dict(zip(out_names(self._graph), outs, strict=True)), read)

    def outputs(self, values: Sequence[Value]) -> list[Spec]:
        slots, _ = self._choose(values)
        return [slots[slot] for slot in self._returned]

    def calls(self, values: Sequence[Value], outs: Sequence[Any] = ()) -> Iterator[Call]:
        """`outs` has the layouts of the program's results, unless the call allocates those."""
        slots, graphs = self._choose(values)
        written = slots | dict(zip(self._returned, outs, strict=False))
        weights = {load.argument.index for graph in graphs for load in graph.loads if isinstance(load, Weight)}
        shapes = shapes_of(values)
        ids = (concrete(node.ids.shape, shapes) for node in self._graph.nodes if isinstance(node, Routed))
        choices = {tokens * k: k for tokens, k in ids if tokens}  # by the number of routed rows
        for place, (phase, graph) in enumerate(zip(self._phases, graphs, strict=True)):
            rows = {slots[each.index].shape[axis] for each, axis in graph.row_axes.items()}
            follows_m = bool(rows) and weights.isdisjoint(phase.targets)
            inputs, lead = phase.function.inputs(slots), values[self._lead]
            count = phase.chunk_count(inputs, lead.library if isinstance(lead, Array) else None)
            if phase.chunked and count > 1:
                function, inputs = phase.chunked.first_call(inputs, [slots[slot] for slot in phase.targets])
                calls, rows_per_m = function._calls(function.trace, inputs), 0
            else:
                calls = [Call(phase.function, graph, inputs, [written[slot] for slot in phase.targets])]
                rows_per_m = follows_m * choices.get(max(rows, default=0), 1)
            for call in calls:
                yield call._replace(rows_per_m=rows_per_m, chunks=count, place=place, targets=phase.targets)

    def _choose(self, values: Sequence[Value]) -> tuple[dict[int, Any], list[Graph]]:
        """What each slot holds, with a Spec for an array that a phase makes, and each phase's lowered graph."""
        slots: dict[int, Any] = dict(enumerate(values))
        graphs = []
        for phase in self._phases:
            choice = phase.function._traces.choose(phase.function.inputs(slots))
            slots.update(zip(phase.targets, choice.outputs, strict=True))
            graphs.append(choice.graph)
        return slots, graphs

    @staticmethod
    def _read(argument: Any) -> Array | Any:
        library = library_of(argument)
        return library.read(argument, "an argument") if library else argument


def _pins(trace: Trace, plan: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """Each phase's pins. Those that name no phase are for the phases that multiply."""
    if "phases" not in plan:
        return [plan if phase.graph.matmuls else {} for phase in trace.phases]
    pins, count = plan["phases"], len(trace.phases)
    if len(plan) > 1 or not isinstance(pins, list | tuple) or len(pins) != count:
        raise ArgumentError(f"plan is {dict(plan)!r}; give only phases, as a list of {count} dicts, one for each phase")
    return pins
