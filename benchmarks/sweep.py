"""Checks and times a workload's candidate plans, to see how well the planner's cost model ranks them."""

import argparse
import json
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import gemmweave as gw
from benchmarks.forms import Workload
from benchmarks.measure import Captured, Case
from benchmarks.workloads import select
from gemmweave.codegen.generate import generate
from gemmweave.plan.planner import candidates
from gemmweave.runtime.cuda import card
from gemmweave.runtime.nvrtc import compile_kernel


def best_plans(workload: Workload, inputs: Sequence[Any], count: int, pins: Mapping[str, Any]) -> list[gw.Plan]:
    """The best plans of one kernel, unless the pins cut the program. Then only the last kernel varies."""
    plan = gw.fuse(workload.program, **workload.options, plan={"cuts": [], **pins}).compile(*inputs).plan
    *others, last = plan.segments
    return [gw.Plan(plan.problem, (*others, each.plan)) for each in candidates(last.problem)[:count]]


def time_plans(case: Case, plans: Sequence[gw.Plan], pause: float = 0.05) -> Iterator[dict[str, Any]]:
    with multiprocessing.get_context("fork").Pool() as pool:  # fills the disk cache
        binaries = pool.starmap(compile_kernel, [(generate(plan)[-1], card(0).version) for plan in plans], chunksize=1)
    for rank, (plan, binary) in enumerate(zip(plans, binaries, strict=True)):
        choices = plan.choices
        row = {"name": case.workload.name, "rank": rank, "plan": choices, "registers": binary.registers}
        if binary.flaw:
            yield row | {"flaw": binary.flaw}
            continue
        captured = Captured(gw.fuse(case.workload.program, **case.workload.options, plan=choices), case.copies)
        yield row | {
            "microseconds": captured.microseconds(pause),
            "mismatches": case.mismatches(captured.results),
        }
        del captured
        torch.cuda.empty_cache()


def summary(rows: Sequence[Mapping[str, Any]], shown: int = 3) -> str:
    timed = [row for row in rows if "microseconds" in row]
    wrong = sum(row["mismatches"] > 0 for row in timed)
    lines = [f"{rows[0]['name']}: {len(timed)} timed, {len(rows) - len(timed)} flawed, {wrong} wrong"]
    for row in [*timed[:1], *sorted(timed, key=lambda row: row["microseconds"])[:shown]]:
        lines.append(f"  {row['microseconds']:8.2f} us  rank {row['rank']:<3} {list(row['plan'].values())}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("workloads", nargs="*", help="by default, all")
    parser.add_argument("--count", type=int, default=32, help="of the cost model's best plans")
    parser.add_argument("--pin", type=json.loads, default={}, help="fields of the plan, as JSON")
    parser.add_argument("--output", type=Path, help="a file to append each plan's figures to, as JSON lines")
    options = parser.parse_args()
    for workload in select(options.workloads):
        case = Case(workload)
        rows = list(time_plans(case, best_plans(workload, case.inputs, options.count, options.pin)))
        print(summary(rows), flush=True)
        if options.output:
            with options.output.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    main()
