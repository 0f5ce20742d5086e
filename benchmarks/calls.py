"""The host's time for a call with new pointers and a new M, beside a bare launch, and the time to the first call."""

import ctypes
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from torch.nn import functional

import gemmweave as gw
from benchmarks import steps
from benchmarks.forms import FP16, Tensors, mlp
from benchmarks.measure import Case, require_gpu
from benchmarks.report import table_header, table_row
from benchmarks.training import errors
from benchmarks.workloads import EX44
from gemmweave.runtime import cuda
from gemmweave.runtime.nvrtc import compile_kernel

CALLS, ROUNDS = 100, 101  # few enough calls in a row that the launch queue never fills
STEPS = 20  # the same, with several kernels in each
BARE_LAUNCH = "An empty kernel, through cuda-bindings"

FIRST_CALL = """
import time, torch
shapes = [(15000, 32), (256, 32), (128, 256), (64, 128)]
x, *weights = (torch.ones(shape, device="cuda", dtype=torch.half) / shape[1] for shape in shapes)
torch.cuda.synchronize()
started = time.perf_counter()
import gemmweave as gw
y = gw.fuse(lambda x, a, b, c: gw.relu(gw.relu(x @ a.T) @ b.T) @ c.T)(x, *weights)
torch.cuda.synchronize()
print(time.perf_counter() - started)
assert bool((y == 1 / 32).all())
"""


def bare_launch() -> Callable[[], None]:
    """A function that launches an empty kernel CALLS times through cuda-bindings, with its arguments prebuilt."""
    source = 'extern "C" __global__ void empty(void*) {}'
    kernel: Any = SimpleNamespace(name="empty", source=source, headers={}, arch="", shared_bytes=0)
    device = cuda.cuda_device(torch.cuda.current_device())
    function = driver.CUfunction(device.function(kernel, compile_kernel(kernel, device.card.version)))
    parameters = (ctypes.c_void_p * 2)()
    parameters[0] = ctypes.addressof(parameters) + 8
    launch, stream = driver.cuLaunchKernel, driver.CUstream(torch.cuda.current_stream().cuda_stream)

    def run() -> None:
        address = ctypes.addressof(parameters)
        for _ in range(CALLS):
            (status,) = launch(function, 1, 1, 1, 32, 1, 1, 0, stream, address, 0)
        assert not status

    return run


def host_times() -> dict[str, float]:
    workloads = [mlp("call", m, EX44, FP16, "ReLU") for m in random.Random(0).sample(range(1, 4097), CALLS)]
    fused, cases = gw.fuse(workloads[0].program), [Case(each, copies=1) for each in workloads]
    calls: list[Tensors] = [[*case.inputs, fused(*case.inputs)] for case in cases]

    def with_out() -> None:
        for x, w1, b1, w2, b2, w3, b3, y in calls:
            fused(x, w1, b1, w2, b2, w3, b3, out=y)

    def without_out() -> None:
        for x, w1, b1, w2, b2, w3, b3, _ in calls:
            fused(x, w1, b1, w2, b2, w3, b3)

    def linear() -> None:
        for x, w1, b1, *_ in calls:
            functional.linear(x, w1, b1)

    runs = {
        BARE_LAUNCH: bare_launch(),
        "With `out=`, under `no_grad`": torch.no_grad()(with_out),
        "With `out=`": with_out,
        "Without `out=`": without_out,
        "One `F.linear` with a bias": linear,
    }
    for *_, y in calls:
        y.fill_(torch.nan)
    rounds = [{name: _microseconds(run) for name, run in runs.items()} for _ in range(ROUNDS)]
    for case, (*inputs, y) in zip(cases, calls, strict=True):
        if case.mismatches([y]) or case.mismatches([fused(*inputs)]):
            raise SystemExit(f"a wrong result at {case.workload.description}")
    return {name: statistics.median(each[name] for each in rounds) for name in runs}


def training_times() -> dict[str, float]:
    """Each pass of a training step through autograd, fused and in PyTorch's own layers."""
    step = steps.mlp("step", 256, EX44, FP16, "ReLU", biases=True)
    leaves, (dy,) = [each.requires_grad_() for each in step.arguments()], step.given()

    def passes(function: Callable[..., Any]) -> tuple[float, float]:
        results: Tensors = []
        forward = _microseconds(lambda: results.extend(function(*leaves) for _ in range(STEPS)), STEPS)
        return forward, _microseconds(lambda: [torch.autograd.grad(y, leaves, dy) for y in results], STEPS)

    functions = {"": gw.fuse(step.function), ", in PyTorch's layers": step.function}
    ours, theirs = (torch.autograd.grad(each(*leaves), leaves, dy) for each in functions.values())
    if max(errors(ours, [each.float() for each in theirs])) > 0.05:
        raise SystemExit("a wrong gradient")
    rounds = [{suffix: passes(each) for suffix, each in functions.items()} for _ in range(ROUNDS)]
    return {
        f"Training, {name}{suffix}": statistics.median(each[suffix][index] for each in rounds)
        for index, name in enumerate(("forward", "backward"))
        for suffix in functions
    }


def _microseconds(run: Callable[[], object], calls: int = CALLS) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    return (time.perf_counter() - started) * 1e6 / calls


def first_call_seconds() -> float:
    """The time to import and call once, in the second of two new processes, which finds the kernel cache warm."""
    runs = [subprocess.run([sys.executable, "-c", FIRST_CALL], stdout=subprocess.PIPE, check=True) for _ in range(2)]
    return float(runs[-1].stdout)


def main() -> None:
    require_gpu()
    times = host_times() | training_times()
    print(f"{torch.cuda.get_device_name()}: the host's time for a call of three layers with biases\n")
    print(table_header("Call", "Microseconds", "Times a bare launch"))
    for name, microseconds in times.items():
        print(table_row(name, f"{microseconds:.1f}", f"{microseconds / times[BARE_LAUNCH]:.2f}"), flush=True)
    print(f"\n`import gemmweave` and the first call take {first_call_seconds():.2f} s.")


if __name__ == "__main__":
    main()
