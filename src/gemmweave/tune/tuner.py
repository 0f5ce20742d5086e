"""Finds the fastest plan for one size: compiles in parallel, and checks and times one plan at a time."""

import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from gemmweave.errors import ArgumentError, DeviceError, Error
from gemmweave.ir.graph import Graph
from gemmweave.kernels.planning.options import Options
from gemmweave.progress import Task
from gemmweave.runtime.device import Device
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.geometry import fold
from gemmweave.tune.data import Blank, Data
from gemmweave.tune.saved import Entry, entry_for
from gemmweave.tune.search import Choices, choices_of, neighbours, pinned, proposals
from gemmweave.tune.trial import Trial, trial_on

PROPOSALS, NEIGHBOURS, FINALISTS = 32, 10, 3
QUICK, CAREFUL, ROUNDS = 3, 5, 3  # replays of a first timing and of a final one, and the turns of the final
SCALES = (1, 2**-4, 2**-8)  # of the random inputs, tried in turn
GAIN = 1.01  # what a plan must win by to replace the default: less is noise


@dataclass(frozen=True)
class Tuning:
    """What tuning found for one size. Times are in microseconds."""

    m: int
    default: float
    best: float
    plan: Choices
    timed: Sequence[tuple[Choices, float]] = field(repr=False)  # every plan that was right, the default first


class _Contender(NamedTuple):
    choices: Choices
    executable: Executable
    microseconds: float


_Build = tuple[Choices, Future[Executable | None]]


class Tuner:
    """The search at one size.

    It times the default plan, the saved one, the cost model's proposals, and then the neighbours of the fastest so
    far. All of those timings are quick, so the best few are timed again with care before one is chosen.
    """

    def __init__(self, graph: Graph, values: Sequence[Any], outs: Sequence[Blank], options: Options, device: Device):
        self.device, self.geometry, self._values, self._outs = device, fold(graph, values, outs), values, outs
        layouts = self.geometry.layouts([getattr(each, "address", 0) for each in (*values, *outs)])
        self._default = Executable(graph, layouts, options, device)
        self.problem = self._default.problem(self.geometry)
        self._contenders: list[_Contender] = []
        self._finalists: list[_Contender] = []
        self._tried: set[str] = set()
        self._has_outcome = False

    def run(self, seconds: float, saved: Choices | None, task: Task) -> None:
        """However it ends, `outcome` then has the best that was found. An earlier winner is always timed again."""
        deadline, problem = time.monotonic() + seconds, self.problem.at(self.geometry.rows, self.geometry.batches)
        self._pool, self._task = ThreadPoolExecutor(len(os.sched_getaffinity(0))), task
        try:
            default = self._pool.submit(self._default.variant, self.geometry)
            earlier = self._compile([saved] if saved else [], 1)
            proposed = self._compile(proposals(problem, PROPOSALS), PROPOSALS)
            with self._fair_trial() as (trial, microseconds):
                self._contenders = [_Contender(choices_of(default.result().plan), self._default, microseconds)]
                self._tried = {_text(self._contenders[0].choices)}
                self._race(trial, earlier, deadline=None)
                self._has_outcome = True
                self._race(trial, proposed, deadline)
                best, *others = (each.choices for each in self._ranked()[: 1 + FINALISTS])
                if time.monotonic() < deadline:
                    nearby = self._compile(neighbours(best, others, problem.options.plan), NEIGHBOURS)
                    self._race(trial, nearby, deadline)
                self._final(trial)
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _fair_trial(self) -> Iterator[tuple[Trial, float]]:
        """A trial whose data does not overflow with the user's scalars, and the default plan's time in it."""
        problem = self.problem
        for scale in SCALES:
            self._data = Data(problem.graph, self._values, self._outs, problem.options.precision, scale)
            with trial_on(self.device, self._data, self.geometry) as trial:
                try:
                    microseconds = self._time(trial, self._default, QUICK)
                except _WrongResult:
                    if not self._data.overflows():
                        raise
                    continue
                yield trial, microseconds
                return
        raise ArgumentError(f"{problem.graph.name} overflows fp32 on random data; tune it with smaller scalars")

    def outcome(self) -> tuple[Tuning, Entry] | None:
        """The best so far. It is None until the saved plan has been timed, so a worse one never replaces that."""
        if not self._has_outcome:
            return None
        default, *others = self._finalists or self._contenders
        best = min([default, *others], key=lambda each: each.microseconds * (1 if each is default else GAIN))
        timed = [(each.choices, each.microseconds) for each in self._contenders]
        tuning = Tuning(self.geometry.rows, default.microseconds, best.microseconds, best.choices, timed)
        figures = {"tuned_at": tuning.m, "microseconds": round(tuning.best, 2), "default": round(tuning.default, 2)}
        return tuning, entry_for(self.problem, self.device.name, best.choices, **figures)

    def _compile(self, plans: Iterable[Choices], most: int) -> list[_Build]:
        """Starts to compile the first `most` of the plans that have not been tried."""
        fresh = {_text(choices): choices for choices in plans if _text(choices) not in self._tried}
        return [(choices, self._pool.submit(self._build, choices)) for choices in list(fresh.values())[:most]]

    def _build(self, choices: Choices) -> Executable | None:
        """The compiled plan, or None if it does not fit or spills."""
        with suppress(Error):
            options = pinned(self.problem, choices).options
            executable = Executable(self.problem.graph, self._default.layouts, options, self.device)
            return None if any(each.flaw for each in executable.variant(self.geometry).binaries) else executable
        return None

    def _race(self, trial: Trial, builds: Sequence[_Build], deadline: float | None) -> None:
        """Times each plan once it is compiled, until the deadline. Those that are right become contenders."""
        total = len(self._tried | {_text(choices) for choices, _ in builds})
        for choices, build in builds:
            try:
                executable = build.result(deadline and deadline - time.monotonic())
            except TimeoutError:
                return
            if deadline and time.monotonic() > deadline:
                return
            if executable and _text(choices) not in self._tried:
                try:
                    self._contenders.append(_Contender(choices, executable, self._time(trial, executable, QUICK)))
                except _WrongResult as error:
                    warnings.warn(f"{error}, so it was dropped", stacklevel=1)
            self._tried.add(_text(choices))
            self._task.done, self._task.total = len(self._tried), total

    def _final(self, trial: Trial) -> None:
        """The best few and the default take turns, since a card's speed drifts with its power state."""
        default, *_ = self._contenders
        finalists = [default, *(each for each in self._ranked()[:FINALISTS] if each is not default)]
        rounds = [[self._time(trial, each.executable, CAREFUL) for each in finalists] for _ in range(ROUNDS)]
        times = map(median, zip(*rounds, strict=True))
        self._finalists = [each._replace(microseconds=next(times)) for each in finalists]

    def _ranked(self) -> list[_Contender]:
        return sorted(self._contenders, key=lambda each: each.microseconds)

    def _time(self, trial: Trial, executable: Executable, replays: int) -> float:
        microseconds, results = trial.run(executable, replays)
        if not self._data.is_right(results):
            plan = executable.variant(self.geometry).plan
            raise _WrongResult(f"{self.problem.graph.name} gave a wrong result with {plan}")
        return microseconds


class _WrongResult(DeviceError):
    """A plan's result failed the check."""


def _text(choices: Choices) -> str:
    return json.dumps(choices, sort_keys=True)
