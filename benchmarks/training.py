"""Checks and times training steps beside eager PyTorch and torch.compile, with the memory that each takes."""

import argparse
import gc
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gemmweave as gw
from benchmarks.measure import ROUNDS, CapturedCalls, QueuedCalls, require_gpu, workers
from benchmarks.report import table_header, table_row
from benchmarks.steps import STEPS, Step, eikonal, random_steps
from gemmweave.runtime.timing import REPLAYS, copies_for_cold_cache


def contenders(step: Step, compiles: bool) -> dict[str, Callable[..., Any]]:
    torch.set_float32_matmul_precision("high" if step.options.get("tf32") else "highest")
    found = {"gemmweave": gw.fuse(step.function, **step.options), "eager": step.unfused or step.function, **step.peers}
    if compiles and step.differentiate is not eikonal:  # it has no second derivative
        found["torch.compile"] = torch.compile(found["eager"], dynamic=False)
    return found


def errors(gradients: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> list[float]:
    """The norm of each one's error, over its own. A rounding can move a ReLU's kink, so single elements say little."""
    return [float((got.float() - wanted).norm() / wanted.norm()) for got, wanted in zip(gradients, exact, strict=True)]


def megabytes(run: Callable[[], Any]) -> float:
    """The peak of a second run, beyond what is allocated before it."""
    run()
    gc.collect()  # or an earlier step's garbage, freed meanwhile, would hide a part of the peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def measure(step: Step, compiles: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    arguments = step.arguments()
    inputs = [*arguments, *step.given()]
    runs = {name: partial(step.run, each, len(arguments)) for name, each in contenders(step, compiles).items()}
    exact = step.run(
        step.exact or step.function,
        len(arguments),
        *(each.to(step.exact_type) if each.is_floating_point() else each for each in inputs),
    )
    peaks = {name: megabytes(partial(run, *inputs)) for name, run in runs.items()}
    count = copies_for_cold_cache(sum(each.nbytes for each in inputs))
    copies = [inputs, *([each.clone() for each in inputs] for _ in range(count - 1))]

    # A loss's eight calls take a sixth of a second, and need no graph. Liger's reads a count back, and allows none.
    kind, replays = (QueuedCalls, 1) if step.flops > 5e12 else (CapturedCalls, REPLAYS)
    calls = {name: kind(run, copies) for name, run in runs.items()}
    rounds = [{name: each.microseconds(replays=replays) for name, each in calls.items()} for _ in range(ROUNDS)]
    wrong = {name: errors(each.results, exact) for name, each in calls.items()}
    return {
        "name": step.name,
        "description": step.description,
        "microseconds": {name: statistics.median(each[name] for each in rounds) for name in runs},
        "megabytes": peaks,
        "errors": wrong,
        "is_right": all(
            ours <= step.most_error * eager for ours, eager in zip(wrong["gemmweave"], wrong["eager"], strict=True)
        ),
        "recorded": dict(step.recorded),
    }


def markdown(rows: Sequence[dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], name: str) -> str:
        return f"{row['microseconds'][name]:.0f} ({row['megabytes'][name]:.0f})" if name in row["microseconds"] else ""

    peers = list(dict.fromkeys(name for row in rows for name in row["microseconds"]))[1:]
    lines = [table_header("Step", "Shape", "gemmweave", *peers, "Recorded")]
    for row in rows:
        ours = f"**{cell(row, 'gemmweave')}**" if row["is_right"] else "WRONG"
        recorded = ", ".join(f"{time} ({name})" for name, time in row["recorded"].items())
        lines.append(table_row(row["name"], row["description"], ours, *(cell(row, each) for each in peers), recorded))
    return "\n".join(lines)


def _compile(name: str, options: argparse.Namespace) -> None:
    """Fills the disk caches, ours and PyTorch's."""
    (step,) = (each for each in _steps(options) if each.name == name)
    arguments = step.arguments()
    for function in (each for key, each in contenders(step, options.compile).items() if key != "eager"):
        step.run(function, len(arguments), *arguments, *step.given())


def _steps(options: argparse.Namespace) -> list[Step]:
    steps: list[Step] = options.draw(options.count, options.seed)
    if unknown := set(options.steps) - {each.name for each in steps}:
        raise SystemExit(f"unknown step {unknown.pop()!r}; use any of {', '.join(each.name for each in steps)}")
    return [each for each in steps if each.name in options.steps or not options.steps]


def _training_steps(count: int, seed: int | None) -> list[Step]:
    return STEPS if seed is None else random_steps(count, seed)


def main(name: str, description: str, draw: Callable[[int, int | None], list[Step]]) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.set_defaults(draw=draw)
    parser.add_argument("steps", nargs="*", help="by default, all")
    parser.add_argument("--seed", type=int, help="take random ones of this seed instead")
    parser.add_argument("--count", type=int, default=16, help="how many random ones")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave torch.compile out")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="the folder for the results")
    options = parser.parse_args()
    require_gpu()
    options.output.mkdir(parents=True, exist_ok=True)

    with workers() as pool:
        list(pool.map(partial(_compile, options=options), [each.name for each in _steps(options)]))
    run: dict[str, Any] = {"version": 1, "card": torch.cuda.get_device_name(), "rows": []}
    for step in _steps(options):
        torch.compiler.reset()
        torch.cuda.empty_cache()
        run["rows"].append(measure(step, options.compile))
        (options.output / f"{name}.json").write_text(json.dumps(run, indent=1) + "\n")
    print(f"{run['card']}. Microseconds, and in brackets the peak of memory in MB.\n\n{markdown(run['rows'])}")
    return int(not all(row["is_right"] for row in run["rows"]))


if __name__ == "__main__":
    sys.exit(main("training", __doc__, _training_steps))
