"""The result of `compile`."""

import os
from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from gemmweave.api.arguments import Value, described, read_sizes
from gemmweave.api.dispatcher import Dispatcher, untraced
from gemmweave.api.explain import explain, explain_step
from gemmweave.api.traces import caller_of
from gemmweave.api.tuning import tune_each, tuners_for
from gemmweave.errors import ArgumentError
from gemmweave.frontend.recorder import Caller
from gemmweave.ir.dtypes import BF16, FP16, FP32
from gemmweave.ir.graph import Graph
from gemmweave.ir.spec import Spec
from gemmweave.partition.plan import PhasedPlan, Plan
from gemmweave.progress import progress
from gemmweave.runtime.arrays import Array
from gemmweave.runtime.variants import Variant
from gemmweave.tune.data import Blank, fixed_m
from gemmweave.tune.tuner import Tuning


def _frozen(caller: Caller) -> Caller:
    """The caller as it is now, which a copy of a compiled function is traced for."""
    return caller._replace(autocast=partial(copy, caller.autocast()))


class Compiled(Dispatcher):
    """A fused function, with the kernels that it has for one set of arguments. Call it as you would the function."""

    _wanted: tuple[int, ...] = ()  # the arguments that needed a gradient when it was compiled

    def __init__(self, function: Any, graph: Graph, values: Sequence[Value], outs: Sequence[Any], lead: Array | None):
        self._function, self._arguments = function, list(map(described, values))
        self._kernels, self._caller = function._kernels, _frozen(caller_of(values))
        self._values = [Blank.of(each) if isinstance(each, Array | Spec) else each for each in values]
        self._outs = list(map(Blank.of, outs))
        self._executable, self._geometry = self._kernels.prepare(graph, values, outs, lead)
        self._variant: Variant = self._executable.variant(self._geometry)
        self.tunings: list[Tuning] = []  # what `tune` has found

    def __repr__(self) -> str:
        return f"<compiled {self._executable.graph.name}: {self.plan}>"

    def _fused(self) -> Any:
        return self._function

    @untraced
    def _call_slowly(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function._call_slowly(*args, **kwargs)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._function, self._arguments, self._values, self._outs, self._caller

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """A copy is compiled again, for the same layouts, and for the GPU at hand."""
        function, arguments, values, outs, caller = state
        trace = function._traces.find(arguments, caller)
        Compiled.__init__(self, function, function._traces.choose(arguments, trace).graph, values, outs, lead=None)
        self._arguments, self._caller = arguments, caller

    @property
    def plan(self) -> Plan:
        """The frozen choices for each of its kernels."""
        return self._variant.plan

    @property
    def source(self) -> str:
        """The generated CUDA C++."""
        return "\n".join(kernel.source for kernel in self._variant.kernels)

    def explain(self, backward: bool = False) -> str:
        """What was fused, and how: tiles, copies, shared memory and registers.

        With `backward`, the same for a training step. It has the gradients of the arguments that required one, or else
        of all that can have one.
        """
        with progress(self._function._signature.name):
            return self._explain_step() if backward else self._explain()

    def _explain_step(self) -> str:
        function, values = self._function, self._arguments
        floats = (at for at, each in enumerate(values) if isinstance(each, Spec) and each.dtype in (FP16, BF16, FP32))
        trace = function._traces.find(values, self._caller._replace(trains=True))
        return explain_step(function._step(trace, self._wanted or tuple(floats), values), values)

    def _explain(self) -> str:
        return explain(self._variant, self._geometry)

    def tune(
        self,
        m: int | Iterable[int] | None = None,
        *,
        budget: float | None = None,
        output: str | os.PathLike[str] | None = None,
        quiet: bool = False,
    ) -> Self:
        """Times other plans on arrays of its own, saves the fastest, and uses it from now on.

        `m` gives other numbers of rows than the compiled one. `budget` is in seconds, for all of them together.
        `output` names another file than the usual tuning file.
        """
        function, old = self._function, self._executable
        tuners = tuners_for(old.graph, self._values, self._outs, function._options, old.target, m)
        for tuning, entry in tune_each(tuners, budget, output, quiet):
            self.tunings.append(tuning)
            self._kernels.adopt(entry)
            self._executable = self._kernels.executable(old.graph, old.layouts, old.target)
            self._variant = self._executable.variant(self._geometry)
        return self

    def export(
        self,
        folder: str | os.PathLike[str],
        target: str = "cuda",
        *,
        name: str | None = None,
        arch: str | Iterable[str] | None = None,
        m: int | Iterable[int] | None = None,
    ) -> None:
        """Writes a CMake project that needs neither Python nor gemmweave. The target is "cuda" or "onednn".

        `name` prefixes its functions. For CUDA, `arch` limits the architectures, and `m` gives further numbers of
        rows to plan kernels for.
        """
        from gemmweave.export import export

        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise ArgumentError(f"the folder is {folder!r}; give a path")
        function = self._function
        archs = [] if arch is None else [arch] if isinstance(arch, str) or not isinstance(arch, Iterable) else [*arch]
        for each in archs:
            function._options.changed(arch=each or "")  # raises for an unknown one, and for None
        subject, request = self._to_export(archs, read_sizes(m))
        with progress(f"{function._signature.name}: exporting"):
            export(subject, Path(folder), target, name, request)

    def _to_export(self, archs: Sequence[str], rows: Sequence[int]) -> tuple[Any, Any]:
        from gemmweave.export import Request, Subject

        function, executable = self._function, self._executable
        subject = Subject(executable.graph, self._values, self._outs, getattr(function._function, "config", None))
        return subject, Request(function._options, executable.target, self._kernels.tuned, archs, rows)


class CompiledPhases(Compiled):
    """The same for a program of several phases, each of which is compiled by itself."""

    def __init__(
        self,
        function: Any,
        values: Sequence[Value],
        outs: Sequence[Any],
        lead: Array | None,
        caller: Caller,
        max_m: object,
    ):
        self._function, self._arguments, self._caller = function, list(map(described, values)), _frozen(caller)
        self._kernels, self._trace = function._kernels, function._traces.find(values, caller)
        self._outs = [Blank.of(each) if isinstance(each, Array) else each for each in outs]
        calls = list(function._phases_of(self._trace).calls(values, outs))
        if max_m is not None and not any(call.rows_per_m for call in calls):
            raise fixed_m(self._trace.graph)
        self._parts: list[tuple[Compiled, int]] = []
        for call in calls:
            most = call.rows_per_m * int(max_m) if call.rows_per_m > 1 and isinstance(max_m, Integral) else max_m
            compiled = call.function._compile(call.values, lead, call.outs, most if call.rows_per_m else None)
            self._parts.append((compiled, call.rows_per_m))
        self._chunks = [each.chunks for each in calls]
        self.tunings = []

    def __repr__(self) -> str:
        return f"<compiled {self._trace.graph.name}: {self.plan}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._function, self._arguments, self._outs, self._caller

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, arguments, outs, caller = state
        CompiledPhases.__init__(self, function, arguments, outs, None, caller, max_m=None)

    @property
    def plan(self) -> Plan:
        plans = tuple(part.plan for part, _ in self._parts)
        return PhasedPlan(plans[-1].problem, tuple(each for plan in plans for each in plan.main_kernels), plans)

    @property
    def source(self) -> str:
        return "\n".join(part.source for part, _ in self._parts)

    def _explain(self) -> str:
        heading = (
            f"{self._trace.graph.name} runs in {len(self._parts)} phases, with {len(self.plan.kernels)} kernels. "
            "Each temporary is an array that one phase writes and later ones read."
        )
        parts = [
            (f"In {count} chunks of the classes, of which this is the first: " if count > 1 else "") + part.explain()
            for (part, _), count in zip(self._parts, self._chunks, strict=True)
        ]
        return "\n\n".join([heading, *parts])

    def tune(
        self,
        m: int | Iterable[int] | None = None,
        *,
        budget: float | None = None,
        output: str | os.PathLike[str] | None = None,
        quiet: bool = False,
    ) -> Self:
        """Tunes the phases that multiply, or else all. They share the budget."""
        chosen = [each for each in self._parts if each[0].plan.problem.graph.matmuls] or self._parts
        share = budget / len(chosen) if isinstance(budget, int | float) else budget
        for part, rows_per_m in chosen:
            before, sizes = len(part.tunings), [rows_per_m * each for each in read_sizes(m) if rows_per_m]
            part.tune(sizes or None, budget=share, output=output, quiet=quiet)
            self.tunings += part.tunings[before:]
            for entry in (each for each in list(part._kernels.tuned) if each not in self._kernels.tuned):
                self._kernels.adopt(entry)
        return self

    def _to_export(self, archs: Sequence[str], rows: Sequence[int]) -> tuple[Any, Any]:
        from gemmweave.export import Phase, Subject

        phases, slots = [], dict[int, Any]()
        for (part, rows_per_m), phase in zip(self._parts, self._trace.phases, strict=True):
            subject, request = part._to_export(archs, [rows_per_m * each for each in rows if rows_per_m])
            phases.append(Phase(subject, phase.targets, request))
            slots |= {slot: each for slot, each in enumerate(subject.values) if each is not None}
            slots.update(zip(phase.targets, subject.outs, strict=True))
        count, graph = len(self._arguments), self._trace.graph
        outs = [slots[count + index] for index in range(len(graph.outputs))]
        return Subject(graph, list(map(slots.get, range(count))), outs, phases=phases), phases[-1].request
