"""Which kernels a CUDA export holds: for each architecture, a few cases that together serve every call.

An export cannot compile when it meets a new layout, as a fused function does. So it holds cases from the fastest to the
most general, and a call takes the first that suits its arrays and its card. Beside the layouts that were
compiled for, a config needs any K in its first layer, which example 44 takes at run time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from gemmweave.errors import UnsupportedError
from gemmweave.export.ranges import Ranges, spread
from gemmweave.export.subject import Subject
from gemmweave.ir.graph import Output
from gemmweave.kernels.codegen.recipe import RUN_TIME, Field, FieldKind, Kernel
from gemmweave.kernels.planning.options import Options
from gemmweave.kernels.planning.problem import Layout
from gemmweave.partition.sizes import BATCH_RANGES, ROW_RANGES
from gemmweave.partition.steps import steps_of
from gemmweave.runtime.device import Target
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.nvrtc import Binary
from gemmweave.runtime.variants import Variant
from gemmweave.target.architectures import GPUS, Gpu
from gemmweave.tune.saved import Entry, entries_for, recall

MANY = ROW_RANGES[-1]
ROWS = (MANY, 16, 1024, 16384, 128)  # values of M to try, in this order, beside the compiled and the tuned ones
PURPOSES = {  # of each case, by its name
    "compiled": "The layouts that were compiled for.",
    "any_k": "Any other K0.",
    "compact": "Cards with less shared memory.",
    "aligned": "A kernel for each matmul.",
    "general": "Any strides and alignment, at a fraction of the speed.",
}


@dataclass(frozen=True)
class Case:
    """Kernels for all sizes, and what they need of a call."""

    name: str
    layouts: Sequence[Layout]
    depth: int | None  # the only K that it serves; 0 if K is no run-time size
    ranges: Ranges

    @property
    def variants(self) -> list[Variant]:
        return list(dict.fromkeys(variant for _, variant in self.ranges))

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for variant in self.variants for kernel in variant.kernels]

    @property
    def shared_bytes(self) -> int:
        return max(kernel.shared_bytes for kernel in self.kernels)


class _Unchecked(Target):
    """A target that compiles nothing, for kernels whose speed is not worth the time to check each for spills."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def gpu(self, arch: str | None) -> Gpu:
        return self._gpu

    def compile(self, kernel: Kernel) -> Binary:
        return Binary(b"")


class Request(NamedTuple):
    """What a CUDA export's kernels are planned for."""

    options: Options
    target: Target
    tuned: Sequence[Entry]
    archs: Sequence[str]  # none stands for all that can run the program
    rows: Sequence[int]  # beside the compiled M


class Catalog:
    """Plans the cases of one architecture."""

    def __init__(self, subject: Subject, request: Request) -> None:
        self._options, self._target, self._tuned, _, rows = request
        self.gpu = self._target.gpu(self._options.arch)
        self._rows, self._batches = [subject.geometry.rows or 1, *rows], subject.geometry.batches or 1
        self._subject = subject.packed(max(self._batches, 2)) if subject.config else subject
        self._depth = subject.config.layers[0].k if subject.config else 0
        # Code also runs on later cards, and some have less shared memory: sm_86 than sm_80, and sm_120 than sm_100.
        later = [each for each in GPUS.values() if each.version > self.gpu.version and self.gpu.runs_on_later_cards]
        small = min([self.gpu, *later], key=lambda each: each.shared_per_block)
        self._portable = replace(self.gpu, shared_per_block=small.shared_per_block, shared_per_sm=small.shared_per_sm)

    def fused(self) -> list[Case]:
        """The library's cases, the fastest first."""
        subject = self._subject
        if subject.config:  # the plans and the tuning for one batch are those of the config without one
            ranges = self._as_compiled(subject.packed(batch=None), ROWS, batch_ranges=BATCH_RANGES[:1])
            ranges += self._as_compiled(subject, [MANY], batch_ranges=BATCH_RANGES[1:])
        else:
            batched = self._batches > 1 or any(load.by_batch for load in subject.graph.loads)
            ranges = self._as_compiled(subject, ROWS, batch_ranges=BATCH_RANGES if batched else ())
        compiled = self._case("compiled", subject.layouts, ranges, depth=self._depth)

        if subject.config:
            cuts = [steps.start for steps in ranges[-1][1].plan.steps[1:]]
            target = self._target if self._portable == self.gpu else _Unchecked(self._portable)
            any_k = self._free_case("any_k", self._with_aligned_k(), cuts, more_rows=[MANY], target=target)
            return [compiled, any_k, self._general(cuts)]
        if compiled.shared_bytes > self._portable.shared_per_block:
            compact = self._free_case("compact", subject.layouts, cuts=None, more_rows=[MANY])
            return [compiled, compact, self._general(cuts=None)]
        return [compiled, self._general(cuts=None)]

    def unfused(self) -> list[Case]:
        """The cases with a kernel for each step, which the sample times beside the fused ones."""
        cuts = self._every_cut()
        aligned = self._free_case("aligned", self._with_aligned_k(), cuts, more_rows=[MANY, 1024])
        return [aligned, self._general(cuts)]

    def _as_compiled(self, subject: Subject, more_rows: Sequence[int], batch_ranges: Sequence[int]) -> Ranges:
        tuned = partial(recall, recent=self._tuned)
        executable = Executable(subject.graph, subject.layouts, self._options, self._target, tuned)
        entries = entries_for(executable.problem(subject.geometry), self._target.name, self._tuned)
        sizes = [(rows, subject.geometry.batches or 1) for rows in self._rows]
        sizes += [(each["m"][1] or 1, each["batch"] or 1) for each in entries]
        return spread(executable, subject.geometry, sizes, more_rows, batch_ranges)

    def _general(self, cuts: list[int] | None) -> Case:
        layouts = [Layout()] * len(self._subject.layouts)
        return self._free_case("general", layouts, cuts, more_rows=[])

    def _free_case(
        self,
        name: str,
        layouts: Sequence[Layout],
        cuts: list[int] | None,
        more_rows: Sequence[int],
        target: Target | None = None,
    ) -> Case:
        """A case that is free of the user's pins, and of a config's K0. Without `more_rows` it has one plan."""
        subject, sizes = self._subject, [(self._rows[0] if more_rows else MANY, self._batches)]

        def planned(pins: Mapping[str, Any]) -> Case:
            options = replace(self._options, plan=pins, copy="auto")
            executable = Executable(subject.graph, layouts, options, target or _Unchecked(self._portable))
            ranges = spread(executable, subject.geometry, sizes, more_rows)
            return self._case(name, layouts, self._with_run_time_k(ranges), depth=None)

        try:
            return planned({} if cuts is None else self._pins(cuts))
        except UnsupportedError:
            return planned(self._pins(self._every_cut()))

    def _every_cut(self) -> list[int]:
        graph = self._subject.graph
        return list(range(1, len(steps_of(graph)))) if graph.factors else []

    def _pins(self, cuts: list[int]) -> dict[str, Any]:
        """The pins for these cuts, with K from the call in the kernels that multiply a config's x."""
        first = len(self._subject.deep_loads) - 1
        return {"cuts": cuts, "kernels": [{"run_time_k": True} if start < first else {} for start in (0, *cuts)]}

    def _with_aligned_k(self) -> list[Layout]:
        subject = self._subject
        pairs = zip(subject.graph.ports, subject.layouts, strict=True)
        return [
            Layout("row", 16) if port in subject.deep_loads and each.order == "row" else each for port, each in pairs
        ]

    def _case(self, name: str, layouts: Sequence[Layout], ranges: Ranges, depth: int | None) -> Case:
        # A reduction is written an element at a time, so any layout suits it.
        pairs = zip(self._subject.graph.ports, layouts, strict=True)
        needed = [Layout() if isinstance(y, Output) and y.over and not y.is_outer_sum else own for y, own in pairs]
        return Case(name, needed, depth, ranges)

    def _with_run_time_k(self, ranges: Ranges) -> Ranges:
        """The same kernels, with recipes that take a config's first K from the call."""
        ports = {self._subject.graph.ports.index(load) for load in self._subject.deep_loads}

        def field(old: Field) -> Field:
            mapped = old.kind == FieldKind.TENSOR_MAP and not old.pitch and old.port in ports
            return old._replace(cols=RUN_TIME) if ports and (mapped or old.kind == FieldKind.DEPTH) else old

        @cache  # ranges that shared a variant still do
        def variant(old: Variant) -> Variant:
            kernels = (replace(each, fields=tuple(map(field, each.fields))) for each in old.kernels)
            return replace(old, kernels=tuple(kernels))

        return [(sizes, variant(old)) for sizes, old in ranges]
