"""Where to cut a program into kernels.

A partition is a path through the program's steps, and the best is the shortest. Planning a segment takes a
while, so each starts with an optimistic guess, and only those on the path that looks best are planned.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from gemmweave.errors import ArgumentError, UnsupportedError
from gemmweave.ir.graph import Matmul, Output
from gemmweave.plan.chain.plan import MAX_STEPS
from gemmweave.plan.chain.tiling import WIDEST_SUMS
from gemmweave.plan.choices import Choices
from gemmweave.plan.cost import LAUNCH
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.memory import ceil_div
from gemmweave.plan.planner import Candidate, candidates, check_types, clocks
from gemmweave.plan.problem import Problem
from gemmweave.plan.program import Plan
from gemmweave.plan.segment import Intermediate, segment_of
from gemmweave.plan.steps import steps_of

MAX_COLUMNS = 2048  # of all layers of one kernel: more would save little traffic, and take long to compile
DOUBT = 0.01  # for each step: after each complete path guesses count this much more, so that the search ends soon
# A kernel's model hides traffic behind arithmetic, but they share L2 and the power limit. So this part of the time
# that an intermediate takes to write and read counts on top.
TOLL = 0.3


class Ranked(NamedTuple):
    problem: Problem
    rankings: list[list[Candidate]]  # of each kernel in turn, the fastest first
    tuned_for: tuple[int, ...] = ()  # a range of M, if the problem's pins are a saved tuning's

    @property
    def best(self) -> Plan:
        return Plan(self.problem, tuple(ranking[0].plan for ranking in self.rankings))

    @property
    def clocks(self) -> float:
        return plan_time(self.problem, self.best)


def partition(problem: Problem) -> Ranked:
    check_types(problem)
    if problem.options.plan:
        return Ranked(problem, [candidates(_segment(problem, steps, pins)) for steps, pins in _pinned(problem)])
    search = _Search(problem)
    while True:
        path = search.shortest_path()
        unplanned = [steps for steps in path if steps not in search.planned]
        if not unplanned:
            return Ranked(problem, [search.planned[steps] for steps in path])
        if all(map(search.plan, unplanned)):
            search.doubt *= 1 + DOUBT * max(len(search.steps), 10)


def reason_for_cut(problem: Problem, before: range, after: range) -> str:
    """Why two neighbouring segments are not one kernel."""
    if problem.options.plan:
        return "the plan pins this cut"
    if not _is_short(problem, range(before.start, after.stop)):
        return f"one kernel would have more than {MAX_COLUMNS} columns in all, and take long to compile"
    try:
        fused = _best_time(problem, range(before.start, after.stop))
    except UnsupportedError as error:
        return str(error)
    apart = _best_time(problem, before) + _best_time(problem, after)
    if fused < 1.02 * apart:
        return "one kernel would take about as long"
    few = ceil_div(problem.rows, 128) * problem.batches < problem.gpu.sms
    return (
        f"one kernel would take about {fused / apart:.2f} times as long" + few * ", with too few rows to fill the GPU"
    )


def plan_time(problem: Problem, plan: Plan) -> float:
    """At the sizes of `problem`, which need not be those that it was planned for."""
    return sum(segment_time(problem, *each) for each in zip(plan.steps, plan.segments, strict=True))


def segment_time(problem: Problem, steps: range, plan: KernelPlan) -> float:
    """In clocks, amid the range of M: a chain's time rises in steps, so the upper end would flatter it."""
    sized = replace(plan.problem, rows=_mean_rows(problem), batches=problem.batches)
    return clocks(replace(plan, problem=sized)) + _toll(problem, steps)


def _best_time(problem: Problem, steps: range) -> float:
    return segment_time(problem, steps, candidates(segment_of(problem, steps))[0].plan)


def _mean_rows(problem: Problem) -> int:
    return (problem.rows + (problem.fewest_rows or problem.rows)) // 2


def _crossing_bytes(problem: Problem, steps: range) -> int:
    """Of the intermediates that these steps write or read."""
    program = steps_of(problem.graph)
    values = (value for value, last in program.last_uses.items() if (program.homes[value] in steps) != (last in steps))
    return _mean_rows(problem) * problem.batches * sum(Intermediate(value).pitch_bytes for value in values)


def _toll(problem: Problem, steps: range) -> float:
    return TOLL * _crossing_bytes(problem, steps) / problem.gpu.bytes_a_clock


def _segment(problem: Problem, steps: range, pins: Mapping[str, Any]) -> Problem:
    return replace(segment_of(problem, steps), options=replace(problem.options, plan=pins))


def _pinned(problem: Problem) -> list[tuple[range, Mapping[str, Any]]]:
    """A kernel's fields mean nothing until its steps are known, so any pin fixes the cuts: by default, none."""
    pins, count = dict(problem.options.plan), len(steps_of(problem.graph))
    (cuts,) = Choices(pins).subset("cuts", [()], range(1, count))
    segments = [range(*ends) for ends in pairwise((0, *cuts, count))]
    kernels = pins.pop("kernels", [{}] * len(segments))
    pins.pop("cuts", None)
    listed = isinstance(kernels, list | tuple) and all(isinstance(each, Mapping) for each in kernels)
    if not listed or len(kernels) != len(segments):
        raise ArgumentError(f"plan: kernels is {kernels!r}; use a list of {len(segments)} dicts, one for each kernel")
    return [(steps, pins | dict(own)) for steps, own in zip(segments, kernels, strict=True)]


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.steps = problem, steps_of(problem.graph)
        self.planned: dict[range, list[Candidate]] = {}
        self.doubt = 1.0
        count = len(self.steps)
        segments = (range(start, stop) for stop in range(count + 1) for start in range(max(0, stop - MAX_STEPS), stop))
        self._guesses = {steps: self._guess(steps) for steps in segments if _is_short(problem, steps)}
        self._times: dict[range, float] = {}

    def plan(self, steps: range) -> bool:
        """Whether a kernel can do these steps. If not, it is taken that none can do more."""
        if steps in self._guesses and steps not in self.planned:
            try:
                self.planned[steps] = candidates(segment_of(self.problem, steps))
                self._times[steps] = segment_time(self.problem, steps, self.planned[steps][0].plan)
            except UnsupportedError:
                if len(steps) == 1:
                    raise
                self._guesses = {each: guess for each, guess in self._guesses.items() if not _covers(each, steps)}
                # The cause is mostly two wide layers side by side, and finding them rules out far more.
                for start in steps[: len(steps) - 2]:
                    self.plan(range(start, start + 3))
        return steps in self.planned

    def shortest_path(self) -> list[range]:
        best: dict[int, tuple[float, list[range]]] = {0: (0, [])}
        for steps, guess in self._guesses.items():  # in the order of their ends
            time, path = best[steps.start]
            time += self._times.get(steps, guess * self.doubt)
            if steps.stop not in best or time < best[steps.stop][0]:
                best[steps.stop] = time, [*path, steps]
        return best[len(self.steps)][1]

    def _guess(self, steps: range) -> float:
        """A launch, and then the tensor cores or memory at full speed."""
        problem, gpu, program = self.problem, self.problem.gpu, self.steps
        matmuls = [each for each in program.anchors[steps.start : steps.stop] if isinstance(each, Matmul)]
        weights = sum(each.weight.nbytes for each in matmuls)
        a_gemm = len(matmuls) == len(steps) and len({(each.left, each.width) for each in matmuls}) == 1
        rows = _mean_rows(problem) * problem.batches
        # A chain's tile of rows stays on one SM, and has 64 rows at least.
        rows_an_sm = rows / gpu.sms if a_gemm else 64 * ceil_div(rows, 64 * gpu.sms)
        outputs = (each for each in problem.graph.outputs if program.homes[each] in steps and not each.reduction)
        memory = _crossing_bytes(problem, steps) + rows * sum(map(_row_bytes, outputs)) + weights
        work = max(weights * rows_an_sm / gpu.flops_a_clock, memory / gpu.bytes_a_clock)
        return LAUNCH + work + _toll(problem, steps)


def _is_short(problem: Problem, steps: range) -> bool:
    """A wide layer is a loop, so it counts as no more than a narrow one."""
    anchors = steps_of(problem.graph).anchors[steps.start : steps.stop]
    return sum(min(each.width, WIDEST_SUMS) for each in anchors if isinstance(each, Matmul)) <= MAX_COLUMNS


def _covers(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def _row_bytes(output: Output) -> int:
    return output.value.width * output.dtype.size
