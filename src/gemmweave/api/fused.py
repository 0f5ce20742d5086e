"""A fused function: traced once for each kind of arguments, compiled once for each layout."""

import functools
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar, overload

from gemmweave.api.arguments import Value, described, lead_array, out_names, read_arguments, read_outs
from gemmweave.api.compiled import Compiled
from gemmweave.api.traceable import register, traceable, untraced
from gemmweave.errors import ArgumentError
from gemmweave.frontend.config import read_config
from gemmweave.frontend.trace import Program
from gemmweave.ir.graph import Graph
from gemmweave.ir.meaning import evaluate
from gemmweave.ir.spec import Spec
from gemmweave.plan.problem import Layout, Options
from gemmweave.runtime import cuda
from gemmweave.runtime.aliasing import check_overlap
from gemmweave.runtime.arrays import HOST, Array
from gemmweave.runtime.device import Device, Target
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.geometry import Geometry, fold, output_specs
from gemmweave.runtime.launcher import Dispatcher, native
from gemmweave.runtime.route import Example, Route, learn_route
from gemmweave.tune.saved import Entry, recall

T = TypeVar("T")

REMEMBERED_CALLS = 256
REMEMBERED_GRAPHS = 64
REMEMBERED_ROUTES = 64
_NO_GPU = Target()


@dataclass(frozen=True)
class _Call:
    """What follows from the arguments' types, shapes and devices."""

    graph: Graph
    outputs: list[Spec]


@traceable
class Fused(Dispatcher):
    """Call it with arrays. `out=` takes the arrays to write into."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not callable(function):
            raise ArgumentError(f"gw.fuse got a {type(function).__name__}; give it a function, and options by keyword")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._program = Program(function)
        self._key = register(self, self._program.name)
        self._graphs: dict[Hashable, list[Graph]] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._routes: list[tuple[Route, ...]] = [()]  # the newest first, in a cell that each Compiled shares
        self._executables: dict[Hashable, Executable] = {}
        self._tuned: list[Entry] = []
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<fused {self._program.name}{self._program.signature}>"

    @untraced
    def _call_slowly(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """For a call that no route serves: checks everything, with the reasons, and learns one if it can."""
        arguments = self._program.flatten(args, kwargs)
        values = read_arguments(self._program, arguments)
        lead = lead_array(self._program, values)
        if lead is None or any(isinstance(value, Spec) for value in values):
            raise ArgumentError(f"{self._program.name} needs arrays to compute with; a gw.Spec serves only compile()")
        call = self._call_for(values)
        if out is None:
            like = next(argument for argument, value in zip(arguments, values, strict=True) if value is lead)
            results = tuple(lead.library.allocator(lead, spec)(like, *spec.shape) for spec in call.outputs)
            outs = [lead.library.read(result, "the output") for result in results]
        else:
            outs = read_outs(call.graph, out, call.outputs, lead)
            results = tuple(out) if isinstance(out, tuple | list) else (out,)

        if lead.device == HOST and self._options.device == "auto":
            numbers = [value.as_numpy() if isinstance(value, Array) else value for value in values]
            for array, result in zip(outs, evaluate(call.graph, numbers), strict=True):
                array.as_numpy()[...] = result
        else:
            if out is not None:
                check_overlap(call.graph, _laid(values), outs, out_names(call.graph))
            # Outputs whose spans meet an input's always come here, though a route may be known.
            if out is None or native().dispatch(self._routes[0], args, kwargs, results) is None:
                names = [*map(self._program.name_of, range(len(values))), *out_names(call.graph)]
                places = self._program.places(len(args), kwargs)
                route = self._learn(Example(call.graph, arguments, places, values, results, outs, names, out is None))
                if route and native().dispatch((route,), args, kwargs, results) is None:
                    raise ArgumentError(f"{call.graph.name}: an argument's shape or strides changed during the call")
        return results if call.graph.returns_tuple else results[0]

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        """Plans and compiles for these arrays or Specs. Takes the options of `fuse` too. Needs no GPU."""
        option_names = {each.name for each in fields(Options)} - set(self._program.signature.parameters)
        if changes := {name: kwargs.pop(name) for name in option_names & kwargs.keys()}:
            return self._with_options(**changes).compile(*args, **kwargs)
        out = kwargs.pop("out", None)
        values = read_arguments(self._program, self._program.flatten(args, kwargs))
        lead, call = lead_array(self._program, values), self._call_for(values)
        outs = call.outputs if out is None or lead is None else read_outs(call.graph, out, call.outputs, lead)
        executable, geometry = self._prepare(call.graph, values, outs, self._target(lead))
        return Compiled(self, values, outs, executable, geometry)

    def outputs(self, *args: Any, **kwargs: Any) -> list[Spec]:
        """What a call with these arrays or Specs would return. Nothing is compiled."""
        return list(self._call_for(read_arguments(self._program, self._program.flatten(args, kwargs))).outputs)

    def _with_options(self, **changes: Any) -> "Fused":
        return Fused(self._function, self._options.changed(**changes))

    def _graph(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph that these arguments select."""
        return self._call_for(read_arguments(self._program, self._program.flatten(args, kwargs))).graph

    def _learn(self, example: Example) -> Route | None:
        """Loads the kernels, and remembers a route to them. An empty call needs neither, and is finished here."""
        graph, (lead, like) = example.graph, example.lead
        executable, geometry = self._prepare(graph, example.values, example.outs, self._target(lead))
        if 0 in (geometry.rows, geometry.batches) or all(output.value.width == 0 for output in graph.outputs):
            assert isinstance(executable.target, Device)
            for array in (array for array in example.outs if 0 not in array.shape):  # a reduction of nothing
                executable.target.zero(array, 0 if lead.device == HOST else lead.library.stream(like))
            if lead.library.finish:
                lead.library.finish(like)
            return None
        executable.load(geometry)
        route = learn_route(example, executable, geometry)
        with self._lock:
            others = (each for each in self._routes[0][: REMEMBERED_ROUTES - 1] if each.key != route.key)
            self._routes[0] = (route, *others)
        return route

    def _prepare(
        self, graph: Graph, values: Sequence[Value], outs: Sequence[Array | Spec], target: Target
    ) -> tuple[Executable, Geometry]:
        geometry = fold(graph, _laid(values), outs)
        layouts = geometry.layouts([each.address if isinstance(each, Array) else 0 for each in (*values, *outs)])
        return self._executable(graph, layouts, target), geometry

    def _executable(self, graph: Graph, layouts: Sequence[Layout], target: Target) -> Executable:
        tuned = functools.partial(recall, recent=self._tuned)
        make = functools.partial(Executable, graph, layouts, self._options, target, tuned)
        return self._remember(self._executables, (graph, layouts, target), make)

    def _adopt(self, entry: Entry) -> None:
        """From now on, plans are chosen again with this tuning, whichever file it went to."""
        with self._lock:
            self._tuned.append(entry)
            self._executables.clear()
            self._routes[0] = ()

    def _target(self, lead: Array | None) -> Target:
        if lead is not None and lead.device != HOST:
            if self._options.device == "emulator":
                raise ArgumentError(f"device='emulator' takes host arrays, and these are on {lead.place}")
            device = cuda.cuda_device(lead.device)
        elif self._options.device == "emulator":
            from gemmweave.emulator import emulator

            return emulator()
        elif cuda.why_no_gpu():
            return _NO_GPU
        else:
            device = cuda.cuda_device(cuda.current_ordinal())
            # Without GPU arrays, another architecture is meant for another card.
            return device if self._options.arch in (None, device.gpu(None).arch) else _NO_GPU
        return device

    def _call_for(self, values: Sequence[Value]) -> _Call:
        key = tuple((value.shape, value.dtype) if isinstance(value, Array | Spec) else _kind(value) for value in values)

        def make() -> _Call:
            graph = self._graph_for(values)
            return _Call(graph, output_specs(graph, _laid(values)))

        return self._remember(self._calls, key, make)

    def _graph_for(self, values: Sequence[Value]) -> Graph:
        laid = _laid(values)
        graphs = self._remember(self._graphs, tuple(map(_kind, values)), list)
        for graph in graphs:
            if graph.accepts({index: array.shape for index, array in laid.items()}):
                return graph
        graph = self._program.trace(list(map(described, values)))
        graphs[:] = [graph, *graphs[: REMEMBERED_GRAPHS - 1]]
        return graph

    def _remember(self, memo: dict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
        """Bounded, since a server may pass a new M on every call."""
        found = memo.get(key)
        if found is None:
            made = make()
            with self._lock:
                if len(memo) >= REMEMBERED_CALLS:
                    del memo[next(iter(memo))]
                found = memo.setdefault(key, made)
        return found


def _kind(value: Value) -> Hashable:
    if isinstance(value, Array | Spec):
        return value.dtype, len(value.shape)
    return float if isinstance(value, float) else value


def _laid(values: Sequence[Value]) -> Mapping[int, Any]:
    return {index: value for index, value in enumerate(values) if isinstance(value, Array | Spec)}


@overload
def fuse(function: Callable[..., Any], /, **options: Any) -> Fused: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Turns a function of matrix algebra into fused kernels. Use it as `@fuse` or `@fuse(options)`.

    The options are `arch`, `copy`, `fast_accum`, `device` and `plan`.
    """
    chosen = Options().changed(**options)
    return functools.partial(Fused, options=chosen) if function is None else Fused(function, chosen)


def load(path: str | os.PathLike[str], **options: Any) -> Fused:
    """The fused function that a JSON config describes. The options are those of `fuse`."""
    return Fused(read_config(path).function(), Options().changed(**options))
