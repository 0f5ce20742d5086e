"""Profiles rows of the benchmarks in Nsight Compute, and prints how busy each kernel keeps the card's units."""

import argparse
import csv
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gemmweave as gw
from benchmarks import experts, formats
from benchmarks.forms import Workload
from benchmarks.measure import require_gpu
from benchmarks.report import table_header, table_row
from benchmarks.steps import STEPS, Step
from benchmarks.workloads import WORKLOADS, select

ROWS: list[Workload | Step] = [*WORKLOADS, *STEPS, *experts.LAYERS, *formats.STEPS]
NANOSECONDS, HERTZ = "gpu__time_duration.sum", "sm__cycles_elapsed.avg.per_second"
UNITS = {
    title: f"{counter}.avg.pct_of_peak_sustained_elapsed"
    for title, counter in {
        "Tensor cores": "sm__pipe_tensor_cycles_active",
        "Warp schedulers": "sm__issue_active",
        "Special functions": "sm__inst_executed_pipe_xu",
        "L2": "lts__throughput",
        "Memory": "gpu__dram_throughput",
    }.items()
}
MARKER = "spin_kernel"  # torch.cuda._sleep's. It comes before each row's kernels, from whichever thread they launch


def call_of(row: Workload | Step) -> Callable[[], Any]:
    if isinstance(row, Workload):
        return partial(gw.fuse(row.program, **row.options), *row.inputs())
    arguments = row.arguments()
    return partial(row.run, gw.fuse(row.function, **row.options), len(arguments), *arguments, *row.given())


def launch(rows: Sequence[Workload | Step]) -> None:
    """What runs under the profiler, which sees only each row's second call."""
    for row in rows:
        print(f"profiling {row.name}", file=sys.stderr)
        call = call_of(row)
        call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            torch.cuda._sleep(1)
            call()
            torch.cuda.synchronize()
        del call
        torch.cuda.empty_cache()  # the profiler saves all allocated memory to replay a kernel


def table(names: Sequence[str], log: str) -> Iterator[str]:
    """A line for each launch in the profiler's CSV, which has one for each of a launch's metrics."""
    launches: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for line in csv.DictReader(each for each in log.splitlines() if each.startswith('"')):
        launches[line["ID"], line["Kernel Name"]][line["Metric Name"]] = float(line["Metric Value"].replace(",", ""))
    yield table_header("Row", "Kernel", "Microseconds", "GHz", *UNITS)
    row = -1
    for (_, kernel), found in launches.items():
        if MARKER in kernel:
            row += 1
        else:
            times = f"{found[NANOSECONDS] / 1000:.1f}", f"{found[HERTZ] / 1e9:.2f}"
            yield table_row(names[row], kernel[:40], *times, *(f"{found[each]:.0f}%" for each in UNITS.values()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiles", description=__doc__)
    parser.add_argument("rows", nargs="+", help="workloads, training steps, expert layers or formats, by name")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="the folder for the results")
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows = select(options.rows, ROWS)
    require_gpu()
    if options.profiled:
        launch(rows)
        return

    options.output.mkdir(parents=True, exist_ok=True)
    log, metrics = options.output / "profiles.csv", ",".join([NANOSECONDS, HERTZ, *UNITS.values()])
    profiler = ["ncu", "--clock-control", "none", "--profile-from-start", "off", "--metrics", metrics]
    profiler += ["--csv", "--print-units", "base", "--log-file", str(log)]
    if subprocess.run([*profiler, sys.executable, "-m", "benchmarks.profiles", "--profiled", *options.rows]).returncode:
        raise SystemExit(f"the profiler failed; {log} has its messages")
    print(torch.cuda.get_device_name(), *table(options.rows, log.read_text()), sep="\n")


if __name__ == "__main__":
    main()
