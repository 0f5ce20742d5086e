"""Times many plans of many shapes, for benchmarks/fit.py. All cores compile, and they take turns at the card.

A kernel serves any M, so each is timed at several. The plans are those that the present model likes, and others at
random that it thinks not much worse: its mistakes matter only among those.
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
import torch
from filelock import FileLock

import gemmweave as gw
from benchmarks.forms import Workload, from_recipe
from benchmarks.measure import Case, as_tuple, workers
from gemmweave.kernels.planning.problem import Problem
from gemmweave.partition.repertoire import repertoire
from gemmweave.partition.search import Rated, Search
from gemmweave.partition.sizes import band_of
from gemmweave.partition.steps import steps_of
from gemmweave.runtime import cuda, timing
from gemmweave.target.architectures import Gpu

VERSION = 1
PLANS, SIZES, REPLAYS = 14, 7, 3  # for each shape
NEAR = (1.05, 1.12, 1.25, 1.5)  # times the best plan's clocks: each plan is drawn from within one of these
MOST_FLOPS = 3e11

Record = dict[str, Any]  # a workload's recipe, its sizes, and each plan with its microseconds at those


def problem_of(workload: Workload, gpu: Gpu) -> Problem:
    """What the planner is given for the band that the workload's M lies in."""
    fused = gw.fuse(workload.program, **workload.options)
    values = fused._read(workload.specs(), {})
    graph, outs = fused._traces.choose(values)
    executable, geometry = fused._kernels.prepare(graph, values, outs, lead=None)
    low, high = band_of(geometry.rows)
    return replace(executable.problem(geometry), gpu=gpu, rows=high, fewest_rows=low)


def read(path: Path) -> dict[str, Any]:
    document = json.loads(gzip.decompress(path.read_bytes()))
    if document["version"] != VERSION:
        raise SystemExit(f"{path} has version {document['version']}, and this reads {VERSION}")
    return document


def collect(workloads: Sequence[Workload], seconds: float, path: Path) -> None:
    """Adds to the file what can be timed in so many seconds. Every result is checked."""
    card = asdict(cuda.card(0))
    document = read(path) if path.exists() else {"version": VERSION, "card": card, "records": []}
    if document["card"] != card:
        raise SystemExit(f"{path} has timings of another card; name another file")
    failures = []
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, workers() as pool:
        task = partial(_time_plans, lock=Path(folder, "card"), deadline=time.time() + seconds)
        futures = {pool.submit(task, each.recipe): each for each in workloads}
        for future in as_completed(futures):
            if error := future.exception():
                failures.append(f"{futures[future].description}: {error!r}")
                print(failures[-1], file=sys.stderr)
            elif record := future.result():
                document["records"].append(record)
                path.write_bytes(gzip.compress(json.dumps(document).encode(), mtime=0))
                print(f"{len(record['plans'])} plans of {futures[future].description}", file=sys.stderr)
    if failures:
        raise SystemExit("\n".join(["These failed, and were left out:", *failures]))


def _time_plans(recipe: Mapping[str, Any], lock: Path, deadline: float) -> Record | None:
    if time.time() > deadline:
        return None
    workload, rng = from_recipe(recipe), random.Random(json.dumps(recipe))
    problem = problem_of(workload, cuda.card(0).gpu(workload.options.get("arch")))
    low = max(problem.fewest_rows // 2, 2)
    high = max(min(problem.rows, int(recipe["m"] * MOST_FLOPS / workload.flops)), recipe["m"])
    drawn = (round(low * (high / low) ** ((place + rng.random()) / (SIZES - 1))) for place in range(SIZES - 1))
    sizes = sorted({max(recipe["m"], 2), *drawn})  # a single row may have other layouts
    shapes = [workload.at(m) for m in sizes]

    examples, functions = [each.specs() for each in shapes], []
    if "arch" in workload.options:  # with Specs, that would be compiled for another card
        with FileLock(lock):
            examples = [shapes[0].inputs()]
    for plan in _plans(problem, sizes, rng):
        if time.time() > deadline:
            break
        fused = gw.fuse(workload.program, **{**workload.options, "plan": plan})
        with suppress(gw.UnsupportedError, gw.CompileError):
            variants = [fused.compile(*each)._variant for each in examples]
            if not any(binary.flaw for binary in variants[0].binaries):
                functions.append((plan, fused))

    record: Record = {"recipe": recipe, "sizes": sizes, "plans": [plan for plan, _ in functions]}
    record["microseconds"] = [[] for _ in functions]
    for shape in shapes if functions else ():
        with FileLock(lock), torch.cuda.stream(stream := torch.cuda.Stream()):
            case = Case(shape)
            turns = list(zip(functions, record["microseconds"], strict=True))
            rng.shuffle(turns)  # the first ones find the card cooler
            for (plan, fused), times in turns:
                outs = fused(*case.inputs)
                for out in as_tuple(outs):
                    out.reshape(-1).view(torch.uint8).fill_(0xFF)
                calls = [partial(fused, *copy, out=outs) for copy in case.copies]
                times.append(round(timing.microseconds(stream.cuda_stream, calls, REPLAYS), 2))
                if case.mismatches(as_tuple(outs)):
                    raise gw.DeviceError(f"a wrong result at M={shape.recipe['m']}, with {plan}")
            del case, calls, outs
            torch.cuda.empty_cache()
    return record if functions else None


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
