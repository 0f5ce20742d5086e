"""Fits the planner's cost model to timings, and writes src/gemmweave/target/fitted/ARCH.json.

With --collect it first times plans on the card at hand. Without, it needs no GPU.
"""

import argparse
import json
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

from benchmarks import collect, families, sweep
from benchmarks.forms import Program, from_recipe
from benchmarks.measure import require_gpu
from benchmarks.workloads import AMPERE, WORKLOADS
from gemmweave.errors import UnsupportedError
from gemmweave.partition.cost import plan_clocks
from gemmweave.partition.plan import Plan
from gemmweave.partition.search import partition
from gemmweave.runtime import cuda
from gemmweave.target import costs
from gemmweave.target.architectures import DEFAULT_ARCH
from gemmweave.target.cards import Card
from gemmweave.target.costs import CLOCKS_PER_MICROSECOND, Costs

TIMINGS = Path(__file__).parent / "timings"
FIRST_SEED = 100  # the sweep's earlier ones stay unseen
RANKING = 3  # how much more an error counts between two plans of one shape than one that all its plans share
CHOOSING = 15  # how much more the loss from choosing the wrong plan counts
TIE = 0.015  # between two modelled times
# Toward the present costs, so that one moves only on clear evidence. Otherwise each fit would flip some near ties.
PULL = 1 / 1200  # for each timing
EMPHASIS = 6  # on the benchmark's own workloads, which are common shapes
NAMED = [*WORKLOADS, *families.WORKLOADS]
STEP = 1e-4


class Shape(NamedTuple):
    description: str
    rows: Any
    emphasis: Any  # for each number of rows
    plans: list[Plan]
    clocks: Any  # measured: a row for each plan, and a column for each number of rows


def shapes_in(document: dict[str, Any]) -> list[Shape]:
    card, shapes = Card(**document["card"]), []
    for record in document["records"]:
        workload = from_recipe(record["recipe"])
        call = collect.calls_of(workload)[record.get("phase", 0)]
        problem = collect.problem_of(call, card.gpu(workload.options.get("arch"))).at(min(record["sizes"]), 1)
        plans, times = [], []
        for pins, microseconds in zip(record["plans"], record["microseconds"], strict=True):
            with suppress(UnsupportedError):  # the planner may have stopped offering it
                plans.append(partition(replace(problem, options=problem.options.changed(plan=pins))).best)
                times.append(microseconds)
        rows = np.array(record["sizes"], float)
        is_named = any(each.name == workload.name for each in NAMED)
        emphasis = np.where(rows == workload.recipe["m"], EMPHASIS if is_named else 1, 1)
        shapes.append(Shape(workload.description, rows, emphasis, plans, np.array(times) * CLOCKS_PER_MICROSECOND))
    return shapes


def log_errors(shape: Shape, cost: Costs, count: int = 1) -> Any:
    """By set of costs, plan and size. Each cost may be a column of `count` values."""
    size = (count, len(shape.rows))
    modelled = [np.broadcast_to(plan_clocks(plan, shape.rows, 1, cost), size) for plan in shape.plans]
    return np.log(np.stack(modelled, 1) / shape.clocks)


def expected_loss(shape: Shape, errors: Any) -> Any:
    """How much slower than the best plan the model's choice is. Near ties count as tosses, which makes it smooth."""
    losses = np.log(shape.clocks / shape.clocks.min(0))
    return (softmax(-(losses + errors) / TIE, axis=1) * losses).sum(1)


def fit(shapes: Sequence[Shape], present: Costs, evaluations: int = 30) -> Costs:
    """Least squares on the logarithms of costs and times, with less weight on a plan the slower it is."""
    names, start = list(asdict(present)), np.log(list(asdict(present).values()))
    pull = PULL * sum(shape.clocks.size for shape in shapes)

    def residuals(sets: Any) -> Any:
        cost, parts = Costs(**dict(zip(names, np.exp(sets).T[:, :, None], strict=True))), [pull * (sets - start)]
        for shape in shapes:
            errors, weights = log_errors(shape, cost, len(sets)), (shape.clocks.min(0) / shape.clocks) ** 2
            shared = (errors * weights).sum(1, keepdims=True) / weights.sum(0)
            parts.append((shape.emphasis * weights * (shared + RANKING * (errors - shared))).reshape(len(sets), -1))
            parts.append(shape.emphasis * CHOOSING * expected_loss(shape, errors))
        return np.concatenate(parts, 1)

    def jacobian(point: Any) -> Any:
        base, *moved = residuals(point + STEP * np.eye(len(names) + 1, len(names), -1))
        return (np.array(moved) - base).T / STEP

    found = least_squares(
        lambda point: residuals(point[None])[0], start, jacobian, loss="soft_l1", f_scale=0.15, max_nfev=evaluations
    )
    return Costs(**{name: float(f"{value:.3g}") for name, value in zip(names, np.exp(found.x), strict=True)})


def quality(shapes: Sequence[Shape], cost: Costs) -> str:
    errors = [log_errors(shape, cost)[0] for shape in shapes]
    losses = []
    for shape, error in zip(shapes, errors, strict=True):
        chosen = (shape.clocks * np.exp(error)).argmin(0)
        losses += list(shape.clocks[chosen, range(len(chosen))] / shape.clocks.min(0) - 1)
    typical = np.median(np.abs(np.concatenate([each.ravel() for each in errors])))
    return (
        f"the median error is {typical:.1%}; the plan that it picks is {np.mean(losses):.1%} slower than the best one "
        f"timed on average, and {np.quantile(losses, 0.95):.1%} at the 95th percentile"
    )


def programs_to_time(seed: int) -> list[Program]:
    """The benchmark's workloads, and then for five seeds the other families' programs and the sweep's.

    A few take the mma.sync plans, which a Hopper card can time too.
    """
    rng, programs = random.Random(seed), list[Program](NAMED if seed == FIRST_SEED else ())
    for own in range(seed, seed + 5):
        drawn = [workload for _, workload in rng.sample(sweep.draw(own), 80)]
        drawn[::12] = [each if each.fp8 else from_recipe({**each.recipe, "options": AMPERE}) for each in drawn[::12]]
        programs += [*families.draw(own), *drawn]
    return programs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--collect", type=float, metavar="SECONDS", help="time plans for about so long first")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="of the shapes to time")
    parser.add_argument("--timings", type=Path, help="by default, benchmarks/timings/ARCH.json.gz")
    options = parser.parse_args()
    arch = DEFAULT_ARCH if cuda.why_no_gpu() else cuda.card(0).gpu(None).arch
    path = options.timings or TIMINGS / f"{arch}.json.gz"
    if options.collect:
        require_gpu()
        collect.collect(programs_to_time(options.seed), options.collect, path)
    if not path.exists():
        raise SystemExit(f"there are no timings in {path}; pass --collect SECONDS on the card")

    document = collect.read(path)
    arch, shapes = Card(**document["card"]).gpu(None).arch, shapes_in(document)
    print(f"{sum(each.clocks.size for each in shapes)} timings of {len(shapes)} shapes")
    print(f"Before, {quality(shapes, costs.costs_for(arch))}.")
    fitted = fit(shapes, costs.costs_for(arch))
    print(f"Now {quality(shapes, fitted)}.")
    written = {"version": costs.VERSION, "card": document["card"]["name"], "costs": asdict(fitted)}
    (costs.FITTED / f"{arch}.json").write_text(json.dumps(written, indent=1) + "\n")


if __name__ == "__main__":
    main()
