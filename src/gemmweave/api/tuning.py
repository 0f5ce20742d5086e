"""`Compiled.tune`: the sizes, the budget, what is shown and what is saved."""

import math
import numbers
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gemmweave.api.phases import Call
from gemmweave.errors import ArgumentError, DeviceError
from gemmweave.partition.sizes import ROW_RANGES
from gemmweave.progress import progress
from gemmweave.runtime import cuda
from gemmweave.runtime.device import Device, Target
from gemmweave.tune import saved
from gemmweave.tune.data import at_m
from gemmweave.tune.tuner import Tuner, Tuning

SECONDS_PER_SIZE = 20


def sizes_between(low: int, high: int) -> list[int]:
    """One M for each range that is tuned on its own."""
    return [*(end for end in ROW_RANGES[:-1] if low <= end < high), high]


def tuners_for(call: Call, target: Target, sizes: Sequence[int]) -> list[Tuner]:
    """A tuner for each range of M that has one of the sizes, at the largest. Without any, one for the call's own M."""
    graph, values, outs, options = call.graph, call.values, call.outs, call.function._options
    if not isinstance(target, Device):
        reason = cuda.why_no_gpu() or f"this was compiled for {options.arch}, which is not the GPU at hand"
        raise DeviceError(f"tuning needs the GPU that it is for, but {reason}")
    cases = [at_m(graph, values, outs, each) for each in sorted(sizes)] or [(list(values), list(outs))]
    tuners = [Tuner(graph, *case, options, target) for case in cases]
    if any(0 in out.shape for _, outs in cases for out in outs) or not all(each.geometry.rows for each in tuners):
        raise ArgumentError(f"{graph.name} has an empty result, so there is nothing to tune")
    return list({(each.problem.rows, each.problem.batches): each for each in tuners}.values())


def tune_each(
    tuners: list[Tuner], budget: float | None, output: str | os.PathLike[str] | None, quiet: bool
) -> Iterator[tuple[Tuning, saved.Entry]]:
    """Saves each result as soon as it is known, and that of an interrupted search too."""
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < budget < math.inf):
        raise ArgumentError(f"budget is {budget!r}; give a number of seconds above 0")
    if not isinstance(output, str | os.PathLike | None):
        raise ArgumentError(f"output is {output!r}; give a file's path")
    path, found = Path(output) if output else saved.tuning_file(), list[Tuning]()
    deadline = time.monotonic() + (budget or SECONDS_PER_SIZE * len(tuners))
    try:
        while tuners:
            # A tuner leaves the list, so that its arrays are freed before the next one makes its own.
            seconds, tuner = (deadline - time.monotonic()) / len(tuners), tuners.pop(0)
            earlier = saved.saved_plan(path, tuner.problem, tuner.device.name)
            try:
                title = f"{tuner.problem.graph.name}, M={tuner.geometry.rows}: timing plans"
                with progress(title, shown="never" if quiet else "always") as task:
                    tuner.run(seconds if budget else min(seconds, SECONDS_PER_SIZE), earlier, task)
            except KeyboardInterrupt:
                yield from _keep(tuner, path, found)
                raise
            yield from _keep(tuner, path, found)
    finally:
        if found and not quiet:
            print(_table(found, path))


def _keep(tuner: Tuner, path: Path, found: list[Tuning]) -> Iterator[tuple[Tuning, saved.Entry]]:
    if outcome := tuner.outcome():
        found.append(outcome[0])
        saved.save(path, outcome[1])
        yield outcome


def _table(found: Sequence[Tuning], path: Path) -> str:
    lines = [f"{'M':>9}  {'default us':>11}  {'best us':>11}  {'speed-up':>8}  {'timed':>5}  changes"]
    for each in found:
        default = each.timed[0][0]
        changes = ", ".join(f"{name}={value}" for name, value in each.plan.items() if default.get(name) != value)
        figures = f"{each.default:11.2f}  {each.best:11.2f}  {each.default / each.best:8.2f}  {len(each.timed):5}"
        lines.append(f"{each.m:9}  {figures}  {changes or 'none'}")
    hint = "" if path.resolve() == saved.tuning_file().resolve() else ". Other runs use it if GEMMWEAVE_TUNING names it"
    return "\n".join([*lines, f"Saved in {path}{hint}"])
