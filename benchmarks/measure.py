"""The method: CUDA graphs over rotating inputs, and a check of every result that is timed."""

import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import gemmweave as gw
from benchmarks.forms import Tensors, Workload, from_recipe, normal
from gemmweave.runtime.timing import MIN_CALLS, REPLAYS, copies_for_cold_cache

PAUSE = 0.2  # seconds, for the card's power state to settle
ROUNDS = 3  # contenders take turns, since that state drifts


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs an NVIDIA GPU and a CUDA build of PyTorch")


def workers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))  # CUDA does not survive a fork


def compile_ahead(workloads: Sequence[Workload]) -> None:
    """Fills the disk cache on all cores, so that the card does not stand idle between the timings."""
    with workers() as pool:
        list(pool.map(_compile, [each.recipe for each in workloads]))


def _compile(recipe: Mapping[str, Any]) -> None:
    workload = from_recipe(recipe)
    gw.fuse(workload.program, **workload.options).compile(*workload.inputs())


def as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


class QueuedCalls:
    """Calls of a function, each on the next copy of the inputs."""

    def __init__(self, function: Callable[..., Any], copies: Sequence[Tensors]) -> None:
        self._function, self._turns = function, list(copies) * math.ceil(MIN_CALLS / len(copies))
        self.results = as_tuple(function(*copies[0]))

    def replay(self) -> None:
        for inputs in self._turns:
            self.results = as_tuple(self._function(*inputs))

    def microseconds(self, pause: float = PAUSE, replays: int = REPLAYS) -> float:
        for result in self.results:
            result.reshape(-1).view(torch.uint8).fill_(0xFF)  # NaN in every type
        torch.cuda.synchronize()
        time.sleep(pause)
        times = []
        for _ in range(replays):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            self.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return statistics.median(times) * 1000 / len(self._turns)


class CapturedCalls(QueuedCalls):
    """The same in a CUDA graph, so that the host's time stays out of it."""

    def __init__(self, function: Callable[..., Any], copies: Sequence[Tensors]) -> None:
        super().__init__(function, copies)
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0] / 2:  # a graph cannot use what is cached
            torch.cuda.empty_cache()
        self._graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also collect garbage and empty the allocator, which takes longer than the rest.
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            try:
                super().replay()
            finally:
                self._graph.capture_end()

    def replay(self) -> None:
        self._graph.replay()


class Case:
    """A workload's inputs, enough copies of them to keep L2 cold, and its reference results."""

    def __init__(self, workload: Workload, copies: int | None = None) -> None:
        torch.manual_seed(0)
        self.workload, self.inputs = workload, workload.inputs()
        self.input_bytes = sum(each.nbytes for each in self.inputs)
        count = copies or copies_for_cold_cache(self.input_bytes)
        self.copies = [self.inputs, *([each.clone() for each in self.inputs] for _ in range(count - 1))]
        self._expected = as_tuple(workload.reference(*self.inputs))

    def mismatches(self, results: Sequence[torch.Tensor], extra_roundings: int = 0) -> int:
        """The number of elements that are too far from the reference. A NaN counts.

        An element may be off by one epsilon of its own value. Each rounding on the way to it, the workload's and
        `extra_roundings` more, adds two epsilons of its row's RMS, or of the whole tensor's if that is larger.
        """
        wrong = 0
        for result, expected in zip(results, self._expected, strict=True):
            eps = torch.finfo(result.dtype).eps
            rms = expected.square().mean(-1, keepdim=True).clamp(min=expected.square().mean()).sqrt()
            inherited = min(eps, torch.finfo(torch.bfloat16).eps) * 2 * (self.workload.roundings + extra_roundings)
            if self.workload.fp8:
                inherited *= 4  # FP8 tensor cores truncate every term to 14 bits
            wrong += int((~((result.float() - expected).abs() <= eps * expected.abs() + inherited * rms)).sum())
        return wrong


class Comparison:
    """The microseconds that gemmweave and its peers take on one case. A peer with a wrong result is left out."""

    def __init__(
        self, case: Case, fused: Callable[..., Any], peers: Mapping[str, Callable[..., Any]], pause: float = PAUSE
    ) -> None:
        workload = case.workload
        functions = {"gemmweave": fused, **peers} | ({"bare": workload.bare} if workload.bare else {})
        contenders = {name: CapturedCalls(function, case.copies) for name, function in functions.items()}
        rounds = [{name: each.microseconds(pause) for name, each in contenders.items()} for _ in range(ROUNDS)]
        times = {name: statistics.median(each[name] for each in rounds) for name in contenders}

        results = contenders["gemmweave"].results
        self.ours, self.bare = times["gemmweave"], times.get("bare")
        self.mismatches, self.output_bytes = case.mismatches(results), sum(each.nbytes for each in results)
        # PyTorch also rounds after a matmul, and again between an activation and a gate.
        wrong = [name for name in peers if case.mismatches(contenders[name].results, workload.roundings + 2)]
        if wrong:
            print(f"{workload.name}: left out for a wrong result: {', '.join(wrong)}", file=sys.stderr)
        self.peers = {name: times[name] for name in peers if name not in wrong}


@dataclass(frozen=True)
class Ceilings:
    """The rates that cuBLAS, an elementwise pass and a tiny kernel reach on this card, in this run."""

    tflops: float
    fp8_tflops: float
    terabytes_per_second: float
    launch_microseconds: float

    def floor(self, workload: Workload, nbytes: int) -> float:
        rate = self.fp8_tflops if workload.fp8 else self.tflops
        return max(workload.flops / rate / 1e6, nbytes / self.terabytes_per_second / 1e6, self.launch_microseconds)


def measure_ceilings() -> Ceilings:
    def best_time(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
        count = copies_for_cold_cache(sum(each.nbytes for each in inputs))
        captured = CapturedCalls(function, [[each.clone() for each in inputs] for _ in range(count)])
        return min(captured.microseconds() for _ in range(2))

    m, n, k, one = 4096, 8192, 4096, torch.ones((), device="cuda")
    a, b = normal(m, k, dtype=torch.bfloat16), normal(n, k, dtype=torch.bfloat16)
    tflops = 2 * m * n * k / best_time(lambda a, b: a @ b.T, a, b) / 1e6
    fp8_tflops = tflops
    if torch.cuda.get_device_capability() >= (8, 9):
        fp8_inputs = (each.to(torch.float8_e4m3fn) for each in (a, b))
        scaled_mm = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16, use_fast_accum=True)
        fp8_tflops = 2 * m * n * k / best_time(lambda a, b: scaled_mm(a, b.T), *fp8_inputs) / 1e6
    large = normal(1 << 28, dtype=torch.half)
    bandwidth = 2 * large.nbytes / best_time(torch.relu, large) / 1e6
    return Ceilings(tflops, fp8_tflops, bandwidth, launch_microseconds=best_time(torch.relu, large[:32]))
