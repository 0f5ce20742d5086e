"""Times many plans of many shapes, for benchmarks/fit.py. All cores compile, and they take turns at the card.

A kernel serves any M, so each is timed at several. The plans are those that the present model likes, and others at
random that it thinks not much worse: its mistakes matter only among those. They run on the tuner's own arrays, and
so are checked against float64.
"""

import gzip
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import gemmweave as gw
from benchmarks import families  # noqa: F401  It registers its forms, which a recipe may name
from benchmarks.forms import Program, from_recipe
from benchmarks.measure import workers
from gemmweave.api.arguments import laid_out
from gemmweave.api.phases import Call
from gemmweave.kernels.planning.problem import Problem
from gemmweave.partition.repertoire import repertoire
from gemmweave.partition.search import Rated, Search
from gemmweave.partition.sizes import band_of
from gemmweave.partition.steps import steps_of
from gemmweave.runtime import cuda
from gemmweave.runtime.device import Device
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.geometry import fold
from gemmweave.target.architectures import Gpu
from gemmweave.tune.data import Data, at_m
from gemmweave.tune.trial import trial_on

VERSION = 1
PLANS, SIZES, REPLAYS = 14, 7, 3  # for each shape
NEAR = (1.05, 1.12, 1.25, 1.5)  # times the best plan's clocks: each plan is drawn from within one of these
MOST_FLOPS = 3e11

# A program's recipe, which of its phases this is (by default the first), that phase's numbers of rows, and each plan
# with its microseconds at those.
Record = dict[str, Any]


def calls_of(program: Program) -> list[Call]:
    fused = gw.fuse(program.program, **program.options)
    values = fused._read(program.specs(), {})
    return fused._calls(fused._traces.find(values), values)


def problem_of(call: Call, gpu: Gpu) -> Problem:
    """What the planner is given for the band that the call's rows lie in."""
    executable, geometry = call.function._kernels.prepare(call.graph, call.values, call.outs, lead=None)
    low, high = band_of(geometry.rows)
    return replace(executable.problem(geometry), gpu=gpu, rows=high, fewest_rows=low)


def read(path: Path) -> dict[str, Any]:
    document = json.loads(gzip.decompress(path.read_bytes()))
    if document["version"] != VERSION:
        raise SystemExit(f"{path} has version {document['version']}, and this reads {VERSION}")
    return document


def collect(programs: Sequence[Program], seconds: float, path: Path) -> None:
    """Adds to the file what can be timed in so many seconds, and is not yet in it."""
    card = asdict(cuda.card(0))
    document = read(path) if path.exists() else {"version": VERSION, "card": card, "records": []}
    if document["card"] != card:
        raise SystemExit(f"{path} has timings of another card; name another file")
    failures, timed = [], {json.dumps(each["recipe"]) for each in document["records"]}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, workers() as pool:
        task = partial(_on_the_card, lock=Path(folder, "card"), deadline=time.time() + seconds)
        futures = {pool.submit(task, each.recipe): each for each in programs if json.dumps(each.recipe) not in timed}
        for future in as_completed(futures):
            if error := future.exception():
                failures.append(f"{futures[future].description}: {error!r}")
                print(failures[-1], file=sys.stderr)
            elif records := future.result():
                document["records"] += records
                path.write_bytes(gzip.compress(json.dumps(document).encode(), mtime=0))
                count = sum(len(each["plans"]) for each in records)
                print(f"{count} plans of {futures[future].description}", file=sys.stderr)
    if failures:
        raise SystemExit("\n".join(["These failed, and were left out:", *failures]))


def _on_the_card(recipe: Mapping[str, Any], lock: Path, deadline: float) -> list[Record]:
    return list(time_plans(recipe, cuda.cuda_device(0), lock, deadline)) if time.time() < deadline else []


def time_plans(recipe: Mapping[str, Any], device: Device, lock: Path, deadline: float) -> Iterator[Record]:
    """A record for each of the program's phases whose rows follow M. A wrong result raises."""
    program, rng = from_recipe(recipe), random.Random(json.dumps(recipe))
    for phase, call in enumerate(calls_of(program)):
        if not (call.rows_per_m and call.graph.row_axes) or time.time() > deadline:
            continue
        problem = problem_of(call, device.gpu(program.options.get("arch")))
        sizes = _sizes(call, problem, program.flops, rng)
        cases = [_Case(call, rows, device) for rows in sizes]
        plans = [plan for plan in _plans(problem, sizes, rng) if time.time() < deadline and _builds(plan, cases)]
        if plans:
            times = zip(*(each.microseconds(plans, lock, rng) for each in cases), strict=True)
            yield {"recipe": recipe, "phase": phase, "sizes": sizes, "plans": plans, "microseconds": list(times)}


def _sizes(call: Call, problem: Problem, flops: int, rng: random.Random) -> list[int]:
    """The call's own rows, and others across their band. Groups get no more, since their reference does not repeat."""
    own = max(fold(call.graph, call.values, call.outs).rows, 2)  # a single row may have other layouts
    high = own if call.graph.is_routed else max(min(problem.rows, int(own * MOST_FLOPS / flops)), own)
    low = max(min(problem.fewest_rows, high // 4) // 2, 2)
    drawn = (round(low * (high / low) ** ((place + rng.random()) / (SIZES - 1))) for place in range(SIZES - 1))
    return sorted({own, *(max(rows // call.rows_per_m, 2) * call.rows_per_m for rows in drawn)})


class _Case:
    """A phase, with so many rows."""

    def __init__(self, call: Call, rows: int, device: Device) -> None:
        self._graph, self._options, self._device = call.graph, call.function._options, device
        self._values, self._outs = at_m(
            call.graph, *(list(map(laid_out, each)) for each in (call.values, call.outs)), rows
        )
        self.geometry = fold(call.graph, self._values, self._outs)
        self._layouts = self.geometry.layouts([0] * (len(self._values) + len(self._outs)))
        self._executables: dict[str, Executable] = {}

    def executable(self, plan: Mapping[str, Any]) -> Executable:
        if (key := json.dumps(plan)) not in self._executables:
            options = self._options.changed(plan=plan)
            self._executables[key] = Executable(self._graph, self._layouts, options, self._device)
        return self._executables[key]

    def microseconds(self, plans: Sequence[Mapping[str, Any]], lock: Path, rng: random.Random) -> list[float]:
        """Each plan's time. The results are checked after the card has passed to the next process."""
        data = Data(self._graph, self._values, self._outs, self._options.precision, scale=1)
        turns = rng.sample(range(len(plans)), len(plans))  # the first ones find the card cooler
        with FileLock(lock), trial_on(self._device, data, self.geometry) as trial:
            outcomes = {turn: trial.run(self.executable(plans[turn]), REPLAYS) for turn in turns}
            del trial  # and its arrays, whose freeing would disturb the next one's timings
        for turn, (_, results) in outcomes.items():
            if not data.is_right(results):
                raise gw.DeviceError(f"a wrong result with {self.geometry.rows} rows and {plans[turn]}")
        return [round(outcomes[turn][0], 2) for turn in range(len(plans))]


def _builds(plan: Mapping[str, Any], cases: Sequence[_Case]) -> bool:
    """Compiles the plan, and says whether it suits every size and has no spill."""
    with suppress(gw.UnsupportedError, gw.CompileError):
        variants = (each.executable(plan).variant(each.geometry) for each in cases)
        return not any(binary.flaw for each in variants for binary in each.binaries)
    return False


def _plans(problem: Problem, sizes: list[int], rng: random.Random) -> Iterator[dict[str, Any]]:
    """The default plans, and then others with the model's own cuts, with none, and with all."""
    rows, own = np.array(sizes, float), sizes.index(min(sizes, key=lambda m: abs(m - problem.rows / 2)))
    searches = [Search(problem, rows)]
    path = searches[0].best_path(own)
    for cuts in ([], list(range(1, len(steps_of(problem.graph))))):
        if cuts != [steps.start for steps in path[1:]]:
            with suppress(gw.UnsupportedError):
                searches.append(Search(replace(problem, options=problem.options.changed(plan={"cuts": cuts})), rows))
    tables = [[search.planned[steps] for steps in search.best_path(own)] for search in searches]
    cuts = [[steps.start for steps in search.best_path(own)[1:]] for search in searches]

    def near_best(rated: Rated, size: int, near: float) -> dict[str, Any]:
        clocks = rated.clocks[:, size]
        return rated.plans[rng.choice(np.flatnonzero(clocks <= near * clocks.min()))].choices

    defaults = [
        {"cuts": [steps.start for steps in plan.steps[1:]], "kernels": [each.choices for each in plan.main_kernels]}
        for _, plan in repertoire(problem)
    ]
    seen = [each for place, each in enumerate(defaults) if each not in defaults[:place]][:3]
    yield from seen
    kernels, odds = sum(len(each["kernels"]) for each in seen), [1 / len(each) ** 2 for each in tables]
    for attempt in range(10 * PLANS):
        (which,) = [attempt] if attempt < len(tables) else rng.choices(range(len(tables)), odds)
        size, near = rng.randrange(len(sizes)), 1 if attempt < len(tables) + 3 else rng.choice(NEAR)
        plan = {"cuts": cuts[which], "kernels": [near_best(rated, size, near) for rated in tables[which]]}
        if plan not in seen and kernels < PLANS:
            seen.append(plan)
            kernels += len(tables[which])
            yield plan
