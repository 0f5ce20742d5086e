"""A fused function: traced once for each kind of arguments, compiled once for each layout."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, fields
from typing import Any, overload

from gemmweave.api.arguments import (
    Value,
    given_outs,
    lead_array,
    out_names,
    read_arguments,
    read_max_m,
    read_outs,
    wanting_gradients,
)
from gemmweave.api.compiled import Compiled
from gemmweave.api.copies import deep_copy, portable
from gemmweave.api.dispatcher import Dispatcher, untraced
from gemmweave.api.kernels import Kernels
from gemmweave.api.phases import Call, Phases
from gemmweave.api.traces import FixedTrace, Traces, caller_of, lists, remember
from gemmweave.api.training import Step
from gemmweave.errors import ArgumentError
from gemmweave.frontend.config import read_config
from gemmweave.frontend.signature import Signature
from gemmweave.frontend.trace import Trace
from gemmweave.frontend.vjp import VectorJacobianProduct
from gemmweave.ir.meaning import evaluate
from gemmweave.ir.spec import Spec
from gemmweave.kernels.planning.options import Options
from gemmweave.progress import progress
from gemmweave.runtime.aliasing import check_overlap
from gemmweave.runtime.arrays import HOST, Array, Library
from gemmweave.runtime.launcher import native
from gemmweave.runtime.libraries import library_of
from gemmweave.runtime.remembered import remembered_clocks
from gemmweave.runtime.route import Example, route_to_phases


class Fused(Dispatcher):
    """A fused function. Call it with arrays. `out=` takes the arrays to write into."""

    _is_part = False  # of another function, whose call the library's tracers have seen

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not callable(function):
            raise ArgumentError(f"gw.fuse got a {type(function).__name__}; give it a function, and options by keyword")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._signature = Signature(function)
        self._traces, self._kernels = Traces(self._signature), Kernels(options)
        self._phases: Callable[[str], list[Phases]] = lists()  # by a trace's fingerprint
        self._steps: Callable[[Hashable], list[Step]] = lists()  # by a trace, and the arguments that need a gradient
        self._lock = threading.RLock()  # so that threads share those, and their kernels

    def __repr__(self) -> str:
        return f"<fused {self._signature.name}{self._signature.python}>"

    @untraced
    def _call_slowly(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Makes a call that no route serves. If the arrays' library is tracing, it has to see the call."""
        for argument in self._signature.flatten(args, kwargs):
            if (library := library_of(argument)) and library.is_recording(argument, self._is_part):
                return library.record(self, args, kwargs | {"out": out})
        with progress(self._signature.name):
            return self._run(args, kwargs, out)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """Checks everything, with the reasons, computes the results, and learns a route if it can."""
        arguments = self._signature.flatten(args, kwargs)
        values = read_arguments(self._signature, arguments)
        lead = lead_array(self._signature, values)
        if lead is None or any(isinstance(value, Spec) for value in values):
            raise ArgumentError(f"{self._signature.name} needs arrays to compute with; a gw.Spec serves only compile()")
        wanted = wanting_gradients(arguments)
        trace = self._traces.find(values, caller_of(values)._replace(trains=bool(wanted)))
        places, names = self._signature.places(arguments, len(args), kwargs), self._signature.names(values)
        example = Example(trace, trace.graph, arguments, places, values, names, defaults=self._signature.defaults)
        runs_in_numpy = lead.device == HOST and self._options.device == "auto"
        is_mixed = any(isinstance(each, Array) and each.library is not lead.library for each in values)
        like = next(argument for argument, value in zip(arguments, values, strict=True) if value is lead)

        def allocated(specs: Sequence[Spec]) -> tuple[Any, ...]:
            return tuple(lead.library.allocator(like, spec)(like, *spec.shape) for spec in specs)

        if wanted:
            if is_mixed:
                raise ArgumentError(f"{names[wanted[0]]} requires a gradient, so all arrays must be of its library")
            step = self._step(trace, wanted, values)
            train = functools.partial(_train, lead.library, step, names[wanted[0]])
            if not runs_in_numpy:
                example = example._replace(trace=step.trace, graph=step.trace.graph, wanted=wanted)
                self._kernels.remember(route_to_phases(example, train))
            return trace.returned(train(arguments, out))
        if trace.phases:
            phases = self._phases_of(trace)
            phases.check(values, out)
            if is_mixed and out is None:  # a phase would allocate like its own first array
                return trace.returned(phases.run(arguments, allocated(phases.outputs(values))))
            results = phases.run(arguments, None if out is None else given_outs(trace.graph, out))
            if not runs_in_numpy:
                self._kernels.remember(route_to_phases(example, phases.run))
            return trace.returned(results)

        graph, specs = self._traces.choose(values, trace)
        if out is None:
            results = allocated(specs)
            outs = [lead.library.read(result, "the output") for result in results]
        else:
            outs = read_outs(graph, out, specs, lead)
            results = given_outs(graph, out)

        if runs_in_numpy:
            numbers = [value.as_numpy() if isinstance(value, Array) else value for value in values]
            for array, result in zip(outs, evaluate(graph, numbers, self._options.tf32), strict=True):
                array.as_numpy()[...] = result
            return trace.returned(results)

        if out is not None:
            check_overlap(graph, values, outs, out_names(graph))
        # C compares only spans, so an `out` that interleaves with an input comes here even if its route is known.
        known = () if out is None else tuple(route for route in self._kernels.routes if route.trace is trace)
        if native().dispatch_checked(known, args, kwargs, results) is None:
            names = [*names, *out_names(graph)]
            example = example._replace(graph=graph, results=results, outs=outs, names=names, allocates=out is None)
            route = self._kernels.learn(example)
            if route and native().dispatch_checked((route,), args, kwargs, results) is None:
                raise ArgumentError(f"{graph.name}: an argument's shape or strides changed during the call")
        return trace.returned(results)

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        """Plans and compiles for these arrays or Specs. Takes the options of `fuse` too. Needs no GPU.

        With `max_m`, it builds the kernels for every M up to that one, in parallel, so that no later call waits.
        """
        parameters = self._signature.python.parameters
        option_names = {each.name for each in fields(Options)} - set(parameters)
        if changes := {name: kwargs.pop(name) for name in option_names & kwargs.keys()}:
            return self._with_options(**changes).compile(*args, **kwargs)
        out, max_m = kwargs.pop("out", None), None if "max_m" in parameters else kwargs.pop("max_m", None)
        values = self._read(args, kwargs)
        with progress(self._signature.name):
            lead, trace = lead_array(self._signature, values), self._traces.find(values)
            outs = read_outs(trace.graph, out, self._outputs(values, trace), lead) if out is not None and lead else ()
            compiled = Compiled(self, values, outs, caller_of(values), lead, read_max_m(max_m))
        compiled._wanted = wanting_gradients(self._signature.flatten(args, kwargs))
        return compiled

    def outputs(self, *args: Any, **kwargs: Any) -> list[Spec]:
        """What a call with these arrays or Specs would return. Nothing is compiled."""
        values = self._read(args, kwargs)
        return self._outputs(values, self._traces.find(values))

    def _outputs(self, values: Sequence[Value], trace: Trace) -> list[Spec]:
        if trace.phases:
            return self._phases_of(trace).outputs(values)
        return list(self._traces.choose(values, trace).outputs)

    def _calls(self, trace: Trace, values: Sequence[Value], outs: Sequence[Value] = ()) -> list[Call]:
        """The call of each phase. `outs` has the layouts of the results, unless the call allocates those."""
        if trace.phases:
            return list(self._phases_of(trace).calls(values, outs))
        graph, specs = self._traces.choose(values, trace)
        return [Call(self, graph, values, outs or specs)]

    def _phases_of(self, trace: Trace) -> Phases:
        with self._lock:
            phases = self._phases(trace.fingerprint)
            return phases[0] if phases else remember(phases, Phases(trace, self._options, self._part))

    def _step(self, trace: Trace, wanted: tuple[int, ...], values: Sequence[Value]) -> Step:
        with self._lock:
            steps = self._steps((trace, wanted))
            step = next((each for each in steps if each.trace.takes(values)), None)
            return step or remember(steps, Step(trace, wanted, values, self._options, self._part))

    def _part(self, trace: Trace, options: Options) -> "TracedFunction":
        """A function for a phase or a pass of this one. It takes this one's tunings."""
        part = TracedFunction(trace, options)
        self._kernels.share_tunings(part._kernels)
        return part

    def _clocks(self, values: Sequence[Value], lead: Array | None) -> float:
        """What the cost model expects a call to take. Nothing is compiled."""
        total = 0.0
        for call in self._calls(self._traces.find(values), values):
            executable, geometry = call.function._kernels.prepare(call.graph, call.values, call.outs, lead)
            problem = executable.problem(geometry).at(max(geometry.rows, 1), max(geometry.batches, 1))
            total += call.chunks * len(geometry.launches) * remembered_clocks(problem)
        return total

    def _with_options(self, **changes: Any) -> "Fused":
        return Fused(self._function, self._options.changed(**changes))

    def _read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Value]:
        return read_arguments(self._signature, self._signature.flatten(args, kwargs))

    # A copy is the function and its options. It finds its kernels in the cache on disk.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fused":
        twin = memo[id(self)] = Fused.__new__(Fused)  # first, since a bound method's object may hold this
        twin.__setstate__((deep_copy(self._function, memo), asdict(self._options), self._kernels.tuned))
        return twin

    def __copy__(self) -> "Fused":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name, module = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, name, None) is self:
            return name  # a decorated function is pickled by its name, as a plain one is
        return object.__new__, (Fused,), (portable(self._function), asdict(self._options), self._kernels.tuned)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, options, tuned = state
        Fused.__init__(self, function, Options(**options))
        self._kernels.tuned += tuned


def _train(library: Library, step: Step, name: str, arguments: Sequence[Any], out: Any) -> tuple[Any, ...]:
    if out is not None:
        raise ArgumentError(f"{name} requires a gradient, and out= has none; leave that out, or use no_grad")
    return library.train(step, arguments)


class TracedFunction(Fused):
    """A function that is one trace, such as a phase of a program. It takes None for what the trace does not read."""

    _is_part = True

    def __init__(self, trace: Trace, options: Options) -> None:
        super().__init__(lambda *arguments: None, options)
        self.trace, self._traces = trace, FixedTrace(self._signature, trace)
        read = (trace.written or trace.graph).slots_read
        self._reads = [slot if slot in read else None for slot in range(max(read) + 1)]

    def inputs(self, slots: Any) -> list[Any]:
        """Its arguments, from a list or a dict of the numbered arrays that it shares with other parts."""
        return [None if slot is None else slots[slot] for slot in self._reads]


@overload
def fuse(function: Callable[..., Any], /, **options: Any) -> Fused: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Turns a function of matrix algebra into fused kernels. Use it as `@fuse` or `@fuse(options)`.

    The options are `arch`, `copy`, `fast_accum`, `tf32`, `recompute`, `device` and `plan`.
    """
    chosen = Options().changed(**options)
    if isinstance(function, Dispatcher):  # one that is fused already keeps the options that are not given
        return function._fused()._with_options(**options)
    return functools.partial(fuse, **options) if function is None else Fused(function, chosen)


def vjp(function: Callable[..., Any], wrt: str | Sequence[str], grad_name: str = "grad") -> Fused:
    """The backward pass of a function, as a fused function with the same options.

    It takes the function's arguments, and the gradients of its results by the keyword `grad_name`. It returns a tuple
    with the gradient of each parameter that `wrt` names.
    """
    forward = function._fused() if isinstance(function, Dispatcher) else Fused(function, Options())
    return Fused(VectorJacobianProduct(forward._function, wrt, grad_name), forward._options.changed(plan={}))


def load(path: str | os.PathLike[str], **options: Any) -> Fused:
    """The fused function that a JSON config describes. The options are those of `fuse`."""
    return Fused(read_config(path).function(), Options().changed(**options))
