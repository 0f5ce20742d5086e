"""Where to cut a program into kernels.

A partition is a path through the program's steps, and the best is the shortest. Planning a segment takes a while, so
each starts with an optimistic guess, and only those on the path that looks best are planned. That repeats until the
best path has no guess left in it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gemmweave.errors import ArgumentError, UnsupportedError
from gemmweave.ir.dtypes import FP32, Numbers
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import Apply, Cast, Contract
from gemmweave.kernels.families import clocks_of, plans_for
from gemmweave.kernels.planning.levels import once_per_graph
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.plan import KernelPlan
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import ceil_div
from gemmweave.partition.cost import exposed_traffic, optimistic_clocks
from gemmweave.partition.plan import Plan
from gemmweave.partition.segment import problem_of
from gemmweave.partition.steps import steps_of
from gemmweave.progress import progress
from gemmweave.target.costs import costs_for
from gemmweave.target.instructions import WIDEST_MMA, first_architecture_with

# In one kernel. More would save little traffic, take long to compile, and outgrow the instruction cache:
# twelve GELU layers of 128 take 220 us as one kernel on an H100, and 170 us as two.
MAX_STEPS, MAX_COLUMNS = 24, 2048
FEW_ARRAYS = 12  # of one step, which any kernel has room for
LAST_RESORT = 1e9  # clocks, for a cut that is made only where nothing else fits
DOUBT_PER_STEP = 0.01  # after each complete path, guesses count this much more, so that the search ends soon


class Candidate(NamedTuple):
    clocks: float
    plan: KernelPlan


class Ranked(NamedTuple):
    problem: Problem
    rankings: list[list[Candidate]]  # of each kernel in turn, the fastest first
    tuned_for: tuple[int, ...] = ()  # a range of M, if the problem's pins are a saved tuning's

    @property
    def best(self) -> Plan:
        return Plan(self.problem, tuple(ranking[0].plan for ranking in self.rankings))

    @property
    def clocks(self) -> float:
        return sum(ranking[0].clocks for ranking in self.rankings)


class Rated(NamedTuple):
    plans: list[KernelPlan]
    clocks: Numbers  # a row for each plan, and a column for each size


def partition(problem: Problem) -> Ranked:
    """The best cuts at the problem's very sizes, and every plan for each segment."""
    search, rankings = Search(problem, np.array([problem.rows], float)), []
    for steps in search.best_path(0):
        plans, clocks = search.planned[steps]
        rankings.append(sorted(map(Candidate, clocks[:, 0].tolist(), plans), key=lambda each: each.clocks))
    return Ranked(problem, rankings)


def least_clocks(problem: Problem, of_segment: Callable[[Problem], float]) -> float:
    """The time of the best cuts, given that of a segment's best plan, which other programs may have asked for too."""

    def rated(problem: Problem, steps: range, pins: Mapping[str, Any], rows: Numbers) -> Rated:
        traffic = exposed_traffic(problem, steps, rows * problem.batches, costs_for(problem.gpu.arch))
        return Rated([], np.array([of_segment(_segment(problem, steps, pins)) + traffic]))

    search = Search(problem, np.array([problem.rows], float), rated)
    return sum(float(search.planned[steps].clocks.min()) for steps in search.best_path(0))


def reason_for_cut(problem: Problem, before: range, after: range) -> str:
    """Why two neighbouring segments are not one kernel."""

    def best_clocks(steps: range) -> float:
        return float(_rated(problem, steps, {}, np.array([problem.rows], float)).clocks.min())

    both = range(before.start, after.stop)
    if problem.options.plan:
        return "the plan pins this cut"
    if _columns(problem, both) > MAX_COLUMNS:
        return "one kernel would outgrow the instruction cache, and take long to compile"
    try:
        ratio = best_clocks(both) / (best_clocks(before) + best_clocks(after))
    except UnsupportedError as error:
        return str(error)
    if ratio < 1.02:
        return "one kernel would take about as long"
    few = ceil_div(problem.rows, 128) * problem.batches < problem.gpu.sms
    cause = ", with too few rows to fill the GPU" if few else ""
    return f"one kernel would take about {ratio:.2f} times as long{cause}"


def _check_types(problem: Problem) -> None:
    graph, gpu = problem.graph, problem.gpu
    typed = [(load.label, load.dtype) for load in graph.loads]
    typed += [("a .to", node.dtype) for node in graph.nodes if isinstance(node, Cast)]
    typed += [("an output", output.dtype) for output in graph.outputs]
    typed = [(name, dtype) for name, dtype in typed if dtype is not FP32]  # which only tensor cores may lack
    for name, dtype in (*typed, *(("an operand of a matmul", each.dtype) for each in graph.factors)):
        if gpu.version < (needed := first_architecture_with(dtype)):
            raise UnsupportedError(f"{name} is {dtype}, which needs sm_{needed} or later, and arch is {gpu.arch}")


def _segment(problem: Problem, steps: range, pins: Mapping[str, Any]) -> Problem:
    if len(steps) > MAX_STEPS:
        raise UnsupportedError(f"a kernel holds at most {MAX_STEPS} matmuls and norms")
    return replace(problem_of(problem, steps), options=replace(problem.options, plan=pins))


def _rated(problem: Problem, steps: range, pins: Mapping[str, Any], rows: Numbers) -> Rated:
    plans, cost = plans_for(_segment(problem, steps, pins)), costs_for(problem.gpu.arch)
    clocks = np.array([clocks_of(plan, rows, cost) for plan in plans])
    return Rated(plans, clocks + exposed_traffic(problem, steps, rows * problem.batches, cost))


def _pinned(problem: Problem) -> list[tuple[range, Mapping[str, Any]]]:
    """Each segment with its pins. A field means nothing until its kernel is known, so any pin fixes the cuts."""
    pins, count = dict(problem.options.plan), len(steps_of(problem.graph))
    (cuts,) = Pins(pins).subset("cuts", usual=[()], legal=range(1, count))
    segments = [range(*ends) for ends in pairwise((0, *cuts, count))]
    kernels = pins.pop("kernels", [{} for _ in segments])
    pins.pop("cuts", None)
    listed = isinstance(kernels, list | tuple) and all(isinstance(each, Mapping) for each in kernels)
    if not listed or len(kernels) != len(segments):
        raise ArgumentError(f"plan: kernels is {kernels!r}; use a list of {len(segments)} dicts, one for each kernel")
    return [(steps, pins | dict(own)) for steps, own in zip(segments, kernels, strict=True)]


class Search:
    """The best cuts for any of these numbers of rows. What is planned for one of them serves the others too."""

    def __init__(self, problem: Problem, rows: Numbers, rated: Callable[..., Rated] = _rated) -> None:
        _check_types(problem)
        self._rated = rated
        self._problem, self._rows, self._count = problem, rows, len(steps_of(problem.graph))
        self.planned: dict[range, Rated] = {}
        self._guesses: dict[range, Numbers] = {}
        if problem.options.plan:
            self.planned = {steps: rated(problem, steps, pins, rows) for steps, pins in _pinned(problem)}
            return
        segments = (range(start, stop) for stop in range(self._count + 1) for start in range(stop)[-MAX_STEPS:])
        short = (steps for steps in segments if _columns(problem, steps) <= MAX_COLUMNS)
        self._guesses = {steps: optimistic_clocks(problem, steps, rows, costs_for(problem.gpu.arch)) for steps in short}

    def best_path(self, size: int) -> list[range]:
        """The segments for the size at this index."""
        if self._problem.options.plan:
            return list(self.planned)
        doubt = 1.0
        while True:
            path = self._shortest_path(size, doubt)
            unplanned = [steps for steps in path if steps not in self.planned]
            if not unplanned:
                return path
            if all(map(self._plan, unplanned)):
                doubt *= 1 + DOUBT_PER_STEP * max(self._count, 10)

    def _plan(self, steps: range) -> bool:
        """Whether a kernel can do these steps. If not, it is taken that none can do more."""
        if steps in self._guesses and steps not in self.planned:
            try:
                with progress(f"planning step {steps.stop} of {self._count}"):
                    self.planned[steps] = self._rated(self._problem, steps, {}, self._rows)
            except UnsupportedError as error:
                if len(steps) == 1:
                    raise _with_advice(error, problem_of(self._problem, steps).graph) from None
                self._guesses = {each: guess for each, guess in self._guesses.items() if not _covers(each, steps)}
                # The cause is mostly two wide layers side by side, and finding them rules out far more.
                for start in steps[: len(steps) - 2]:
                    self._plan(range(start, start + 3))
        return steps in self.planned

    def _shortest_path(self, size: int, doubt: float) -> list[range]:
        best: dict[int, tuple[float, list[range]]] = {0: (0, [])}
        for steps, guess in self._guesses.items():  # in the order of their ends
            clocks, path = best[steps.start]
            clocks += self.planned[steps].clocks[:, size].min() if steps in self.planned else guess[size] * doubt
            clocks += LAST_RESORT if _starts_by_quantizing(self._problem.graph, steps) else 0
            if steps.stop not in best or clocks < best[steps.stop][0]:
                best[steps.stop] = clocks, [*path, steps]
        return best[self._count][1]


def _with_advice(error: UnsupportedError, step: Graph) -> UnsupportedError:
    """No cut can help a single step. Each array of its epilogue takes registers, so their number may be the cause."""
    if (count := len(step.loads) + len(step.outputs)) <= FEW_ARRAYS:
        return error
    return UnsupportedError(f"{error}. One step has {count} operands and results; move some to another fused function")


def _columns(problem: Problem, steps: range) -> float:
    """A measure of these steps' code: their columns, where those with a long epilogue count for more.

    A wide layer is a loop, so it counts as no more than a narrow one.
    """
    return sum(_step_columns(problem.graph)[steps.start : steps.stop])


@once_per_graph
def _step_columns(graph: Graph) -> list[float]:
    whole, instructions = steps_of(graph), Counter[int]()
    for node, step in whole.homes.items():
        instructions[step] += node.op.cost if isinstance(node, Apply) else 0
    # A term of a sum has nothing else in its step, and shares the epilogue of the last.
    members = Counter(whole.homes.values())
    return [
        min(anchor.width, WIDEST_MMA) * min(max(instructions[step], 4) / 5, 4)
        if isinstance(anchor, Contract) and members[step] > 1
        else 0
        for step, anchor in enumerate(whole.anchors)
    ]


def _starts_by_quantizing(graph: Graph, steps: range) -> bool:
    """Whether these steps would quantise a value in a pass of their own, though the kernel before has made it."""
    first = steps_of(graph).anchors[steps.start]
    return steps.start > 0 and isinstance(first, Output) and first.is_quantized


def _covers(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop
