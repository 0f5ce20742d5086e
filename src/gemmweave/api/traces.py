"""The traces of one function, and the choice among them for a call."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

from gemmweave.api.arguments import Value, described
from gemmweave.errors import ArgumentError
from gemmweave.frontend.guards import Guard
from gemmweave.frontend.recorder import Caller
from gemmweave.frontend.signature import Signature
from gemmweave.frontend.trace import Trace, shapes_of, trace
from gemmweave.ir.graph import Graph
from gemmweave.ir.spec import Spec
from gemmweave.runtime.arrays import Array
from gemmweave.runtime.geometry import specs_for
from gemmweave.transforms.lower import lower
from gemmweave.tune.data import Blank

T = TypeVar("T")

REMEMBERED = 256  # entries in each cache. They are bounded, since a server may pass a new M on every call
REMEMBERED_PER_KIND = 64
CHANGES_BEFORE_A_WARNING = 8


class Choice(NamedTuple):
    """What follows from a call's types and shapes."""

    graph: Graph  # lowered
    outputs: list[Spec]


class Traces:
    """A trace serves all sizes that the function did not read. It is lowered again for each set of widths."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._traces_of_kind: Callable[[Hashable], list[Trace]] = lists()
        # By a trace's fingerprint, so that equal traces share their graphs, and so their kernels.
        self._lowered: Callable[[Hashable], list[Graph]] = lists()
        self._outputs = lru_cache(REMEMBERED)(lambda graph, shapes: specs_for(graph, dict(shapes)))
        self._changes: Counter[str] = Counter()
        self._lock = threading.RLock()  # so that threads which call at once share one graph, and so its kernels

    def find(self, values: Sequence[Value], caller: Caller | None = None) -> Trace:
        """Traces the function, unless an earlier trace still holds. The caller is by default the arrays' library."""
        caller = caller or caller_of(values)
        with self._lock:
            traces = self._traces_of_kind((caller.autocast(), caller.trains, *map(_kind, values)))
            taking = [each for each in traces if each.dialect in (None, caller.dialect) and each.takes(values)]
            chosen = next((each for each in taking if not each.changed()), None)
            if chosen is None:
                self._count_change(taking[0].changed() if taking else None)
                chosen = remember(traces, trace(self._signature, list(map(described, values)), caller))
        return chosen

    def choose(self, values: Sequence[Value], chosen: Trace | None = None) -> Choice:
        """The trace, lowered for these arguments. It must have one phase."""
        chosen, shapes = chosen or self.find(values), shapes_of(values)
        assert not chosen.phases
        with self._lock:
            graphs = self._lowered(chosen.fingerprint)
            graph = next((each for each in graphs if each.accepts(shapes)), None)
            graph = graph or remember(graphs, lower(chosen.graph, shapes))
        return Choice(graph, self._outputs(graph, tuple(shapes.items())))

    def _count_change(self, guard: Guard | None) -> None:
        if guard:
            self._changes[guard.name] += 1
            if self._changes[guard.name] == CHANGES_BEFORE_A_WARNING:
                warnings.warn(
                    f"{self._signature.name} reads `{guard.name}`, which keeps changing. Each new value costs a trace, "
                    "and perhaps a kernel: pass a number that changes as an argument",
                    stacklevel=2,
                )


class FixedTrace(Traces):
    """One trace, which no Python value can change any more."""

    def __init__(self, signature: Signature, fixed: Trace) -> None:
        super().__init__(signature)
        self._fixed = fixed

    def find(self, values: Sequence[Value], caller: Caller | None = None) -> Trace:
        graph = self._fixed.graph
        for each in graph.arguments:
            given = values[each.index]
            if _kind(given) != (each.dtype, len(each.shape)) or not each.accepts(getattr(given, "shape", ())):
                sizes = ", ".join(str(size) if isinstance(size, int) else "any" for size in each.shape)
                raise ArgumentError(
                    f"{graph.name} was traced for other types or widths: `{each.name}` was {each.dtype} of shape "
                    f"({sizes}), and is now {described(given)}; trace it again"
                )
        if not self._fixed.takes(values):
            raise ArgumentError(f"{graph.name} was traced for other numbers, or for sizes above 1; trace it again")
        return self._fixed


def caller_of(values: Sequence[Value]) -> Caller:
    lead = next((each for each in values if isinstance(each, Array)), None)
    return Caller(partial(lead.library.autocast, lead.device), lead.library.dialect) if lead else Caller()


def lists() -> Callable[[Hashable], list[T]]:
    """A function that gives each key a list of its own, as a bounded defaultdict would."""
    return lru_cache(REMEMBERED)(lambda key: [])


def remember(newest_first: list[T], item: T) -> T:
    newest_first[:] = [item, *newest_first[: REMEMBERED_PER_KIND - 1]]
    return item


def _kind(value: Value) -> Hashable:
    """What a trace fixes of an argument: an array's type and rank, that a number is one, or any other value."""
    if isinstance(value, Array | Spec | Blank):
        return value.dtype, len(value.shape)
    return float if isinstance(value, float) else value
