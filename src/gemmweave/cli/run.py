"""`gemmweave run`: compile, run, check, time."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gemmweave.cli import data
from gemmweave.cli.job import Job
from gemmweave.emulator import find_compiler
from gemmweave.errors import ArgumentError, DeviceError, UnsupportedError
from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Graph
from gemmweave.ir.tolerance import Verdict, judge
from gemmweave.progress import progress
from gemmweave.runtime import cuda, timing
from gemmweave.runtime.buffers import Buffer

EMULATED_ROWS, EMULATED_FLOPS = 2048, 2 * 10**9  # a few seconds
CHECKED_AT_ONCE = 4096  # rows: the float64 reference of a large M would not fit in memory

Results = Sequence[Numbers]


def run_job(job: Job, asked: str, inputs: Path | None, output: Path | None, sized: bool) -> bool:
    """Returns whether the result is right. `sized` says that the user chose M or the batch."""
    if inputs and sized:
        raise ArgumentError("--m and --batch cannot go with --inputs, whose arrays have their own sizes")
    device, note = _choose_device(asked)
    job = data.with_arrays_from(job.on("auto"), inputs) if inputs else job.on("auto")
    if output:
        data.check_destination(output)
    _say("program", f"{job.trace.graph.name}, {_sizes(job)}, " + (f"data from {inputs}" if inputs else "random data"))
    _compile(job, required=asked != "cpu")

    whole = job
    if device == "emulator" and not (asked == "emulator" and (sized or inputs)):
        job = _capped(job)
        note += f"; M is capped at {job.m}" if job is not whole else ""
    job = job if inputs else data.with_random_arrays(job)
    _say("device", note)
    results, verdict, seconds = _run_and_judge(job, device)

    if verdict.mismatches:
        _say("check", f"FAILED: {verdict.mismatches} of {verdict.elements} elements are outside rounding of float64")
    else:
        _say("check", f"passed: all {verdict.elements} elements are within rounding of float64")
    _say("error", f"at most {verdict.max_error:.3g}, on values up to {verdict.max_value:.3g}")
    aside = "" if device == "cuda" else " (on the CPU, which says nothing of a GPU's speed)"
    _say("time", f"{seconds * 1e6:.2f} us, {job.flops / max(seconds, 1e-12) / 1e12:.3g} TFLOP/s{aside}")
    if output and not verdict.mismatches:
        completed = inputs is not None and job.m < whole.m
        data.save(output, whole() if completed else results)
        _say("saved", f"{output}" + (f", with all {whole.m} rows computed by NumPy" if completed else ""))
    return not verdict.mismatches


def _say(label: str, text: str) -> None:
    print(f"{label:9}{text}", flush=True)


def _sizes(job: Job) -> str:
    if phases := job.trace.phases:
        return f"M={job.m}, {len(phases)} phases" if job.row_axes else f"{len(phases)} phases"
    (geometry,) = job.geometries
    return f"M={geometry.rows}" + (f", batch {geometry.batches}" if geometry.batches > 1 else "")


def _choose_device(asked: str) -> tuple[str, str]:
    """The device to run on, and what to tell the user of it."""
    missing = cuda.why_no_gpu() if asked in ("auto", "cuda") else None
    if asked == "cuda" and missing:
        raise DeviceError(f"--device cuda needs a GPU, but {missing}; use --device emulator or cpu")
    if asked in ("auto", "cuda") and not missing:
        return "cuda", cuda.card(0).name
    why = f"no GPU ({missing}), so " if missing else ""
    if asked == "emulator" or (asked == "auto" and find_compiler()):
        return "emulator", f"{why}the generated kernel runs on the emulator"
    return "cpu", f"{why}NumPy computes the result, and the kernel is not run"


def _compile(job: Job, required: bool) -> None:
    started = time.perf_counter()
    try:
        plan = job.compile().plan
    except UnsupportedError as error:
        if required:
            raise
        _say("kernel", f"none: {error}")
        return
    count, instruction, seconds = len(plan.kernels), plan.problem.gpu.instruction.name, time.perf_counter() - started
    _say("kernel", f"{count} {instruction} kernel{'s' if count > 1 else ''} for {plan.arch}, ready in {seconds:.1f} s")


def _capped(job: Job) -> Job:
    """The job on as many of its rows as the emulator runs in a few seconds."""
    share = min(EMULATED_ROWS / max(job.total_rows, 1), EMULATED_FLOPS / max(job.flops, 1))
    return job.first_rows(max(1, round(job.m * share))) if share < 1 and job.row_axes else job


def _run_and_judge(job: Job, device: str) -> tuple[Results, Verdict, float]:
    """Each phase is timed by itself, and judged on what the earlier ones gave."""
    verdicts, times = list[Verdict](), list[float]()

    def run(phase: Job) -> Results:
        results, seconds = _on_gpu(phase) if device == "cuda" else _on_host(phase, emulated=device == "emulator")
        verdicts.append(_judge(phase, results))
        times.append(seconds)
        return results

    results = (job.on("emulator") if device == "emulator" else job).by_phase(run)
    return results, sum(verdicts, Verdict()), sum(times)


def _on_host(job: Job, emulated: bool) -> tuple[Results, float]:
    if emulated:
        with progress("compiling for the emulator", shown="always"):
            job.compile()  # which is not to be timed
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def _on_gpu(job: Job) -> tuple[Results, float]:
    device = cuda.cuda_device(0)
    with timing.new_stream(device) as stream:
        first = job.given({name: Buffer.upload(device, array, stream) for name, array in job.arrays.items()})
        outs = first()
        copies = timing.cold_copies(list(first.arguments.values()))
        jobs = [job.given(dict(zip(job.arguments, copy, strict=True))) for copy in copies]
        microseconds = timing.microseconds(stream, [partial(each, out=outs) for each in jobs])
        return [out.download() for out in outs], microseconds / 1e6


def _goes_by_row(graph: Graph) -> bool:
    """Whether some rows of the arguments give the same rows of each result, wherever they stand among the others."""
    are_plain = all(each.is_plain and each.merged is None and len(each.value.shape) > 1 for each in graph.outputs)
    return are_plain and not (graph.is_routed or graph.has_tall_blocks)


def _judge(job: Job, results: Results) -> Verdict:
    """Checks against float64. Where the rows are independent, it does so a few thousand at a time."""
    graph, precision = job.calls[0].graph, job.function._options.precision
    if job.m <= CHECKED_AT_ONCE or not _goes_by_row(graph):
        return judge(graph, list(job.arguments.values()), results, precision)

    def some_rows(start: int) -> Verdict:
        rows = slice(start, start + CHECKED_AT_ONCE)
        pairs = zip(graph.outputs, results, strict=True)
        parts = [result[..., rows] if output.transposed else result[..., rows, :] for output, result in pairs]
        return judge(graph, list(job.rows(rows.start, rows.stop).arguments.values()), parts, precision)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return sum(pool.map(some_rows, range(0, job.m, CHECKED_AT_ONCE)), Verdict())
