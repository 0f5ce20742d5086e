"""Which kernels a CUDA export holds: for each architecture, a few cases that together serve every call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from gemmweave.codegen.recipe import RUN_TIME, Field, FieldKind, Kernel
from gemmweave.errors import UnsupportedError
from gemmweave.export.subject import Subject
from gemmweave.ir.graph import Output
from gemmweave.plan.gemm.search import MAX_SPLIT_SCRATCH
from gemmweave.plan.gpus import GPUS, Gpu
from gemmweave.plan.partition import plan_time
from gemmweave.plan.problem import Layout, Options
from gemmweave.plan.steps import steps_of
from gemmweave.runtime.device import Target
from gemmweave.runtime.executable import BATCH_RANGES, ROW_RANGES, Executable, Variant, sizes_of
from gemmweave.runtime.launcher import Sizes
from gemmweave.runtime.nvrtc import Binary
from gemmweave.tune.saved import Entry, entries_for, recall

# Beside the compiled and the tuned sizes. Every kernel adds most of a second to the build.
ROWS = (1 << 20, 16, 1024, 16384, 128)
MOST_KERNELS = 24  # beyond which a case takes no more of those
WORTH_A_KERNEL = 1.03


class Launched(NamedTuple):
    """A kernel, with where its parameters come from."""

    source: str
    fields: tuple[Field, ...]


class Listed(NamedTuple):
    """A plan, as the tables of launcher.h need it."""

    kernels: Mapping[Launched, Kernel] | Sequence[Launched]
    scratch: Sequence[Sequence[int]]
    intermediate_bytes: int
    tuned: bool


@dataclass(frozen=True)
class Case:
    name: str
    purpose: str
    layouts: Sequence[Layout]
    depth: int | None  # the only K that it serves; 0 if K is no run-time size
    plans: Sequence[Listed]
    ranges: Sequence[tuple[Sizes, int]]  # each with its place among the plans
    kernels: Mapping[Launched, Kernel]

    @property
    def shared_bytes(self) -> int:
        return max(kernel.shared_bytes for kernel in self.kernels.values())


class _Unchecked(Target):
    """For kernels whose speed matters less than the time to compile each for its spills."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def gpu(self, arch: str | None) -> Gpu:
        return self._gpu

    def compile(self, kernel: Kernel) -> Binary:
        return Binary(b"")


class Catalog:
    def __init__(
        self, subject: Subject, options: Options, target: Target, tuned: Sequence[Entry], rows: Sequence[int]
    ) -> None:
        self.gpu, self._options, self._target, self._tuned = target.gpu(options.arch), options, target, tuned
        self._rows, self._batches = [subject.geometry.rows or 1, *rows], subject.geometry.batches or 1
        self._subject = subject.packed(max(self._batches, 2)) if subject.config else subject
        self._depth = subject.config.layers[0].k if subject.config else 0
        # Code for sm_80 also runs on sm_86 and sm_89, which have less shared memory.
        small = GPUS["sm_86"] if self.gpu.arch == "sm_80" else self.gpu
        self._portable = replace(self.gpu, shared_a_block=small.shared_a_block, shared_an_sm=small.shared_an_sm)
        self._free = replace(options, plan={}, copy="auto")

    def fused(self) -> list[Case]:
        subject, ranges = self._subject, list[tuple[Sizes, Variant]]()
        if subject.config:  # tuning and plans for one batch are those of the config without one
            ranges += self._as_compiled(subject.packed(None), [1], ROWS)
            ranges += self._as_compiled(subject, BATCH_RANGES[1:], ROWS[:1])
        else:
            batched = self._batches > 1 or any(map(subject.graph.by_batch, subject.graph.loads))
            ranges += self._as_compiled(subject, BATCH_RANGES if batched else [], ROWS)
        cases = [self._case("compiled", "The layouts that were compiled for.", subject.layouts, self._depth, ranges)]
        cuts = [steps.start for steps in max(ranges, key=lambda each: each[0].max_rows)[1].plan.steps[1:]]
        if subject.config:
            cases.append(self._single("any_k", "Any other K0.", self._with_aligned_k(), cuts, checked=True))
        elif cases[0].shared_bytes > self._portable.shared_a_block:
            cases.append(self._single("compact", "Cards with less shared memory.", subject.layouts, None))
        return [*cases, self._general(cuts if subject.config else None)]

    def unfused(self) -> list[Case]:
        subject, cuts = self._subject, list(range(1, len(steps_of(self._subject.graph))))
        layouts = self._with_aligned_k()
        options = replace(self._free, plan=self._pins(cuts))
        executable = Executable(subject.graph, layouts, options, _Unchecked(self._portable))
        ranges = self._spread(
            executable, subject, [], [(self._rows[0], 1 if subject.config else self._batches)], ROWS[::2][:2]
        )
        return [self._case("aligned", "A kernel for each matmul.", layouts, None, ranges), self._general(cuts)]

    def _as_compiled(
        self, subject: Subject, batches: Sequence[int], rows: Sequence[int]
    ) -> list[tuple[Sizes, Variant]]:
        tuned = partial(recall, recent=self._tuned)
        executable = Executable(subject.graph, subject.layouts, self._options, self._target, tuned)
        entries = entries_for(executable.problem(subject.geometry), self._target.name, self._tuned)
        sizes = [(each, subject.geometry.batches or 1) for each in self._rows]
        sizes += [(each["m"][1], each["batch"]) for each in entries]
        return self._spread(executable, subject, batches, sizes, rows)

    def _spread(
        self,
        executable: Executable,
        subject: Subject,
        batches: Sequence[int],
        sizes: Sequence[tuple[int, int]],
        more_rows: Sequence[int],
    ) -> list[tuple[Sizes, Variant]]:
        """Plans for `sizes`, and for those of `more_rows` that gain by it. Each other range takes the best of them."""

        def cell(rows: int, count: int) -> Sizes:
            return sizes_of(rows, count) if batches else sizes_of(rows, 1)._replace(max_batches=sizes_of(1, 1 << 40)[3])

        def time(variant: Variant, rows: int, count: int) -> float:
            plan, problem = variant.plan, executable.problem(replace(subject.geometry, rows=rows, batches=count))
            splits = any(each.choices.get("split_k", 1) > 1 for each in plan.segments)
            wasteful = splits and sum(each.bytes(problem.rows, count) for each in plan.scratch) > MAX_SPLIT_SCRATCH
            return plan_time(problem, plan) * (1000 if wasteful else 1)

        def variant(rows: int, count: int) -> Variant:
            return executable.variant(replace(subject.geometry, rows=rows, batches=count))

        own, usual = {cell(*each): variant(*each) for each in sizes}, sizes[0][1]
        for rows in more_rows if subject.graph.row_axes else ():
            if cell(rows, usual) not in own and sum(len(each.kernels) for each in own.values()) < MOST_KERNELS:
                new = variant(rows, usual)
                if min(time(each, rows, usual) for each in own.values()) > WORTH_A_KERNEL * time(new, rows, usual):
                    own[cell(rows, usual)] = new

        ranges, distinct = [], {tuple(each.source for each in variant.kernels): variant for variant in own.values()}
        for count in batches or [usual]:
            choices = []
            for rows in ROW_RANGES:
                best = own.get(cell(rows, count)) or min(distinct.values(), key=partial(time, rows=rows, count=count))
                choices.append((cell(rows, count), distinct[tuple(each.source for each in best.kernels)]))
            for _, group in groupby(choices, lambda each: id(each[1])):
                (first, chosen), *others = group
                ranges.append((first._replace(max_rows=[(first, chosen), *others][-1][0].max_rows), chosen))
        return ranges

    def _general(self, cuts: list[int] | None) -> Case:
        layouts = [Layout()] * len(self._subject.layouts)
        return self._single("general", "Any strides and alignment, at a fraction of the speed.", layouts, cuts)

    def _single(
        self, name: str, purpose: str, layouts: Sequence[Layout], cuts: list[int] | None, checked: bool = False
    ) -> Case:
        """One plan for all sizes. In a config it takes K0 from the call."""
        subject = self._subject
        target = self._target if checked and self._portable == self.gpu else _Unchecked(self._portable)
        geometry = replace(subject.geometry, rows=max(self._rows[0], 16384 * (not checked)), batches=self._batches)

        def planned(pins: Mapping[str, Any]) -> Variant:
            return Executable(subject.graph, layouts, replace(self._free, plan=pins), target).variant(geometry)

        try:
            variant = planned({} if cuts is None else self._pins(cuts))
        except UnsupportedError:
            variant = planned(self._pins(range(1, len(steps_of(subject.graph)))))
        everything = sizes_of(0, 0)._replace(max_rows=sizes_of(1 << 40, 0)[1], max_batches=sizes_of(0, 1 << 40)[3])
        return self._case(name, purpose, layouts, None, [(everything, variant)])

    def _pins(self, cuts: Sequence[int]) -> dict[str, Any]:
        """These cuts, with K from the call in the kernels that multiply x. None splits K: it serves any M."""
        first = len(self._subject.deep_loads) - 1
        return {"cuts": list(cuts), "kernels": [{"run_time_k": True} if start < first else {} for start in (0, *cuts)]}

    def _with_aligned_k(self) -> list[Layout]:
        subject = self._subject
        pairs = zip(subject.graph.ports, subject.layouts, strict=True)
        return [
            Layout("row", 16) if port in subject.deep_loads and each.order == "row" else each for port, each in pairs
        ]

    def _case(
        self,
        name: str,
        purpose: str,
        layouts: Sequence[Layout],
        depth: int | None,
        ranges: Sequence[tuple[Sizes, Variant]],
    ) -> Case:
        ports, kernels = self._subject.graph.ports, dict[Launched, Kernel]()
        deep = {index for index, port in enumerate(ports) if depth is None and port in self._subject.deep_loads}
        plans: dict[int, Listed] = {}
        for _, variant in ranges:
            launched = [Launched(each.source, tuple(_with_run_time_k(each.fields, deep))) for each in variant.kernels]
            kernels |= zip(launched, variant.kernels, strict=True)
            scratch = [list(map(int, region[1:])) for region in variant.plan.scratch]
            plans[id(variant)] = Listed(launched, scratch, variant.plan.intermediate_bytes, bool(variant.tuned_for))
        # No kernel assumes anything of a reduction's memory.
        tested = [
            Layout() if isinstance(port, Output) and port.reduction else each
            for port, each in zip(ports, layouts, strict=True)
        ]
        places = [(sizes, list(plans).index(id(variant))) for sizes, variant in ranges]
        return Case(name, purpose, tested, depth, list(plans.values()), places, kernels)


def _with_run_time_k(fields: Sequence[Field], ports: set[int]) -> Iterator[Field]:
    for field in fields:
        mapped = field.kind == FieldKind.TENSOR_MAP and not field.pitch and field.port in ports
        yield field._replace(cols=RUN_TIME) if ports and (mapped or field.kind == FieldKind.DEPTH) else field
