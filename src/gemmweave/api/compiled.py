"""The result of `compile`."""

import os
from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from gemmweave.api.arguments import Value, described, laid_out, read_sizes
from gemmweave.api.dispatcher import Dispatcher, untraced
from gemmweave.api.explain import explain, explain_step
from gemmweave.api.kernels import Kernels
from gemmweave.api.phases import Call
from gemmweave.api.tuning import tune_each, tuners_for
from gemmweave.errors import ArgumentError
from gemmweave.frontend.recorder import Caller
from gemmweave.ir.dtypes import BF16, FP16, FP32
from gemmweave.ir.spec import Spec
from gemmweave.partition.plan import PhasedPlan, Plan
from gemmweave.progress import progress
from gemmweave.runtime.arrays import Array
from gemmweave.runtime.variants import Variant
from gemmweave.transforms.sizes import axes_of_m
from gemmweave.tune.data import fixed_m
from gemmweave.tune.tuner import Tuning


class _CompiledPhase:
    """One phase's kernels, for one call. It keeps the layouts of the call's arrays, and not their memory."""

    def __init__(self, call: Call, lead: Array | None, max_m: int | None) -> None:
        self.call = call._replace(values=list(map(laid_out, call.values)), outs=list(map(laid_out, call.outs)))
        self.kernels: Kernels = call.function._kernels
        if max_m and call.rows_per_m:
            self.kernels.build_ahead(call.graph, self.call.values, self.call.outs, lead, call.rows_per_m * max_m)
        self.executable, self.geometry = self.kernels.prepare(call.graph, call.values, call.outs, lead)
        self.variant: Variant = self.executable.variant(self.geometry)

    def rows(self, sizes: Sequence[int]) -> list[int]:
        """Its own rows in calls of these M. There are none if they do not change."""
        return [self.call.rows_per_m * m for m in sizes if self.call.rows_per_m]

    def choose_again(self) -> None:
        old = self.executable
        self.executable = self.kernels.executable(old.graph, old.layouts, old.target)
        self.variant = self.executable.variant(self.geometry)


class Compiled(Dispatcher):
    """A fused function, with the kernels that it has for one set of arguments. Call it as you would the function."""

    _wanted: tuple[int, ...] = ()  # the arguments that needed a gradient when it was compiled

    def __init__(
        self,
        function: Any,
        values: Sequence[Value],
        outs: Sequence[Value],
        caller: Caller,
        lead: Array | None = None,
        max_m: int | None = None,
    ) -> None:
        """`outs` has the layouts of the results, or is empty for those that a call would allocate."""
        self._function, self._kernels = function, function._kernels
        self._values, self._outs = list(map(laid_out, values)), list(map(laid_out, outs))
        self._caller = caller._replace(autocast=partial(copy, caller.autocast()))  # as it is now, for a later copy
        self._trace = function._traces.find(values, caller)
        calls = function._calls(self._trace, values, outs)
        if max_m:
            self._check_that_m_can_change(calls)
        self._phases = [_CompiledPhase(call, lead, max_m) for call in calls]
        self.tunings: list[Tuning] = []  # what `tune` has found

    def _check_that_m_can_change(self, calls: Sequence[Call]) -> None:
        graph, lowered = self._trace.graph, {each.index: each for each in calls[0].graph.arguments}
        axes = [(each.index, axis) for each, axis in axes_of_m(graph)]
        is_one_row = axes and all(self._values[index].shape[axis] == 1 for index, axis in axes)
        if is_one_row and (self._trace.phases or any(lowered[index].shape[axis] == 1 for index, axis in axes)):
            raise ArgumentError(
                f"max_m needs an example of 2 rows or more for {graph.name}, since one row does not show which arrays "
                "grow with M and which are broadcast"
            )
        if not any(call.rows_per_m for call in calls):
            raise fixed_m(graph)

    def __repr__(self) -> str:
        return f"<compiled {self._trace.graph.name}: {self.plan}>"

    def _fused(self) -> Any:
        return self._function

    @untraced
    def _call_slowly(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function._call_slowly(*args, **kwargs)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._function, self._values, self._outs, self._caller

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """A copy is compiled again, for the same layouts, and for the GPU at hand."""
        Compiled.__init__(self, *state)

    @property
    def _arguments(self) -> list[Value]:
        return list(map(described, self._values))

    @property
    def plan(self) -> Plan:
        """The frozen choices for each of its kernels."""
        if not self._trace.phases:
            return self._phases[0].variant.plan
        # The work on one chunk of a vocabulary may have phases of its own.
        groups = ([each.variant.plan for each in own] for _, own in groupby(self._phases, lambda each: each.call.place))
        return PhasedPlan.of([plans[0] if len(plans) == 1 else PhasedPlan.of(plans) for plans in groups])

    @property
    def source(self) -> str:
        """The generated CUDA C++."""
        return "\n".join(kernel.source for phase in self._phases for kernel in phase.variant.kernels)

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
        heading = (
            f"{self._trace.graph.name} runs in {len(self._phases)} phases, with {len(self.plan.kernels)} kernels. "
            "Each temporary is an array that one phase writes and later ones read."
        )
        parts = [heading] if self._trace.phases else []
        for each in self._phases:
            chunks = f"In {each.call.chunks} chunks of the classes, of which this is the first: "
            parts.append((chunks if each.call.chunks > 1 else "") + explain(each.variant, each.geometry))
        return "\n\n".join(parts)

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
        `output` names another file than the usual tuning file. Of several phases, those that multiply are tuned.
        """
        sizes = read_sizes(m)
        if sizes and not any(each.call.rows_per_m for each in self._phases):
            raise fixed_m(self._trace.graph)
        chosen = [each for each in self._phases if each.call.graph.matmuls] or self._phases
        tuners = [tuner for each in chosen for tuner in tuners_for(each.call, each.executable.target, each.rows(sizes))]
        for tuning, entry in tune_each(tuners, budget, output, quiet):
            self.tunings.append(tuning)
            self._kernels.adopt(entry)
            for each in self._phases:
                each.choose_again()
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

    def _to_export(self, archs: Sequence[str], sizes: Sequence[int]) -> tuple[Any, Any]:
        from gemmweave.export import Phase, Request, Subject

        phases = []
        for each in self._phases:
            call, kernels, config = each.call, each.kernels, getattr(each.call.function._function, "config", None)
            request = Request(kernels.options, each.executable.target, kernels.tuned, archs, each.rows(sizes))
            phases.append(Phase(Subject(call.graph, call.values, call.outs, config), call.targets, request))
        if not self._trace.phases:
            return phases[0].subject, phases[0].request
        return Subject.of_phases(self._trace.graph, len(self._values), phases), phases[-1].request
